// MPI workloads for comparing transports.
// Usage: mpi_bench pair|sizes|patterns|threads|onesided|windows|busy|overlap|collectives|varied|wireup
// Rank 0 prints "RESULT name cost distance" lines. Costs are microseconds, except where the name
// ends in _mib. Distance is a cache line's travel time between two ranks while the cost was
// measured, or 0 with more ranks. Received data is checked.
#include <fcntl.h>
#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
enum { WINDOW = 64, BATCHES = 7, MAX_BYTES = 4 << 20, WORDS_PER_LINE = 8, ROW_WORDS = 72 };
static const double BATCH_SECONDS = 0.02;

typedef void workload(int size);
static int rank, ranks;
static long *out, *in, round_number;
static MPI_Win exposed;
static MPI_Request standing[2];
static MPI_Datatype column;
static MPI_Comm ring;
static MPI_Op own_sum;
static int *counts, *offsets;
static atomic_long *shared_line;

static void require(int ok, const char *what) {
    if (ok) return;
    fprintf(stderr, "rank %d: wrong data in %s\n", rank, what);
    MPI_Abort(WORLD, 3);
}

static void result(const char *name, double cost, double distance) {
    if (rank == 0) printf("RESULT %s %.4f %.4f\n", name, cost, distance);
    fflush(stdout);
}

static void share_a_line(void) {
    char name[32];
    snprintf(name, sizeof name, "/mpi_bench-%d", getpid());
    MPI_Bcast(name, sizeof name, MPI_CHAR, 0, WORLD);
    int fd = shm_open(name, O_RDWR | O_CREAT, 0600);
    require(fd >= 0 && ftruncate(fd, sizeof *shared_line) == 0, "shm_open");
    shared_line = mmap(NULL, sizeof *shared_line, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    MPI_Barrier(WORLD);
    shm_unlink(name);
}

static double distance(void) {
    enum { TRIPS = 2000 };
    static long turn;
    if (!shared_line) return 0;
    MPI_Barrier(WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < TRIPS; i++, turn += 2) {
        while (atomic_load_explicit(shared_line, memory_order_acquire) != turn + rank) {}
        atomic_store_explicit(shared_line, turn + rank + 1, memory_order_release);
    }
    return (MPI_Wtime() - start) * 1e6 / TRIPS / 2;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// Seconds that the slowest rank took for `repeats` rounds.
static double batch(workload *work, int size, long repeats) {
    MPI_Barrier(WORLD);
    double seconds = -MPI_Wtime();
    for (long i = 0; i < repeats; i++, round_number++) work(size);
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

// Reports the median batch, per operation.
static void measure(const char *name, workload *work, int size, int operations) {
    long repeats = 1;
    double seconds[BATCHES], distances[BATCHES];
    batch(work, size, 1);
    while (batch(work, size, repeats) < BATCH_SECONDS) repeats *= 2;
    for (int i = 0; i < BATCHES; i++) {
        seconds[i] = batch(work, size, repeats);
        distances[i] = distance();
    }
    qsort(seconds, BATCHES, sizeof *seconds, ascending);
    qsort(distances, BATCHES, sizeof *distances, ascending);
    result(name, seconds[BATCHES / 2] * 1e6 / repeats / operations, distances[BATCHES / 2]);
}

// The sender writes every cache line and the receiver reads it, as an application does.
static void ping_pong(int bytes) {
    int words = bytes / sizeof(long);
    for (int sender = 0; sender < 2; sender++) {
        if (rank == sender) {
            for (int i = 0; i < words; i += WORDS_PER_LINE) out[i] = round_number + i;
            MPI_Send(out, bytes, MPI_BYTE, !rank, 1, WORLD);
        } else {
            long wrong = 0;
            MPI_Recv(in, bytes, MPI_BYTE, !rank, 1, WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < words; i += WORDS_PER_LINE) wrong |= in[i] ^ (round_number + i);
            require(!wrong, "ping_pong");
        }
    }
}

static int window_of(int bytes) { return MAX_BYTES / bytes < WINDOW ? MAX_BYTES / bytes : WINDOW; }

// A window of one-way messages with distinct buffers, then one acknowledgement.
static void stream(int bytes) {
    MPI_Request requests[WINDOW];
    int words = bytes / sizeof(long), window = window_of(bytes);
    for (int i = 0; i < window; i++) {
        if (rank == 0) {
            out[i * words] = out[(i + 1) * words - 1] = round_number + i;
            MPI_Isend(out + i * words, bytes, MPI_BYTE, 1, 2, WORLD, &requests[i]);
        } else {
            MPI_Irecv(in + i * words, bytes, MPI_BYTE, 0, 2, WORLD, &requests[i]);
        }
    }
    MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_BYTE, 1, 3, WORLD, MPI_STATUS_IGNORE);
        return;
    }
    for (int i = 0; i < window; i++)
        require(in[i * words] == round_number + i && in[(i + 1) * words - 1] == round_number + i, "stream");
    MPI_Send(NULL, 0, MPI_BYTE, 0, 3, WORLD);
}

// Early messages with distinct tags, received newest first.
static void deep_queue(int depth) {
    MPI_Request *requests = malloc(depth * sizeof *requests);
    for (int tag = 0; tag < depth && rank == 0; tag++) {
        out[tag] = round_number + tag;
        MPI_Isend(&out[tag], 1, MPI_LONG, 1, tag, WORLD, &requests[tag]);
    }
    for (int tag = depth - 1; tag >= 0 && rank == 1; tag--) {
        MPI_Recv(in, 1, MPI_LONG, 0, tag, WORLD, MPI_STATUS_IGNORE);
        require(*in == round_number + tag, "deep_queue");
    }
    if (rank == 0) MPI_Waitall(depth, requests, MPI_STATUSES_IGNORE);
    MPI_Barrier(WORLD);
    free(requests);
}

static int left(void) { return (rank + ranks - 1) % ranks; }
static int right(void) { return (rank + 1) % ranks; }

static void fill(long *words, int bytes) {
    for (int i = 0; i < bytes / (int)sizeof(long); i += WORDS_PER_LINE) words[i] = round_number + i;
}

static void check(const long *words, int bytes, const char *what) {
    long wrong = 0;
    for (int i = 0; i < bytes / (int)sizeof(long); i += WORDS_PER_LINE) wrong |= words[i] ^ (round_number + i);
    require(!wrong, what);
}

// Every rank trades a face with both neighbours at once, as a stencil code does.
static void halo(int bytes) {
    MPI_Request requests[4];
    int words = bytes / sizeof(long);
    MPI_Irecv(in, bytes, MPI_BYTE, left(), 5, WORLD, &requests[0]);
    MPI_Irecv(in + words, bytes, MPI_BYTE, right(), 6, WORLD, &requests[1]);
    fill(out, bytes), fill(out + words, bytes);
    MPI_Isend(out, bytes, MPI_BYTE, right(), 5, WORLD, &requests[2]);
    MPI_Isend(out + words, bytes, MPI_BYTE, left(), 6, WORLD, &requests[3]);
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    check(in, bytes, "halo"), check(in + words, bytes, "halo");
}

static void shift(int bytes) {
    fill(out, bytes);
    MPI_Sendrecv(out, bytes, MPI_BYTE, right(), 7, in, bytes, MPI_BYTE, left(), 7, WORLD, MPI_STATUS_IGNORE);
    check(in, bytes, "shift");
}

static void persistent_shift(int bytes) {
    fill(out, bytes);
    MPI_Startall(2, standing);
    MPI_Waitall(2, standing, MPI_STATUSES_IGNORE);
    check(in, bytes, "persistent_shift");
}

// One column of a matrix, described by a datatype.
static void column_shift(int rows) {
    for (int i = 0; i < rows; i++) out[i * ROW_WORDS] = round_number + i;
    MPI_Sendrecv(out, 1, column, right(), 9, in, 1, column, left(), 9, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < rows; i++) require(in[i * ROW_WORDS] == round_number + i, "column_shift");
}

// Rank 0 answers whoever asks, learning each length by a probe, as a task farm does.
static void farm(int bytes) {
    if (rank != 0) {
        fill(out, bytes);
        MPI_Send(out, bytes, MPI_BYTE, 0, 10, WORLD);
        MPI_Recv(in, 1, MPI_LONG, 0, 11, WORLD, MPI_STATUS_IGNORE);
        require(*in == *out, "farm");
        return;
    }
    for (int asked = 1, length; asked < ranks; asked++) {
        MPI_Status status;
        MPI_Probe(MPI_ANY_SOURCE, 10, WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &length);
        MPI_Recv(in, length, MPI_BYTE, status.MPI_SOURCE, 10, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(in, 1, MPI_LONG, status.MPI_SOURCE, 11, WORLD);
    }
}

// A poll that finds nothing, as codes make between units of work.
static void vain_probe(int unused) {
    int found;
    (void)unused;
    MPI_Iprobe(MPI_ANY_SOURCE, 12, WORLD, &found, MPI_STATUS_IGNORE);
    require(!found, "vain_probe");
}

static void dot_product(int unused) {
    MPI_Request request;
    double mine = round_number + rank, sum;
    (void)unused;
    MPI_Iallreduce(&mine, &sum, 1, MPI_DOUBLE, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    require(sum == (double)round_number * ranks + ranks * (ranks - 1) / 2, "dot_product");
}

// A library duplicates its communicator, uses it once and frees it.
static void brief_communicator(int unused) {
    MPI_Comm copy;
    int one = 1, sum;
    (void)unused;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, copy);
    MPI_Comm_free(&copy);
    require(sum == ranks, "brief_communicator");
}

// Rank 0 writes to rank 1's window and reads it back, while rank 1 waits inside MPI.
static void put_get(int bytes) {
    int last = bytes / sizeof(long) - 1;
    if (rank != 0) return;
    out[0] = out[last] = round_number;
    MPI_Put(out, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, exposed);
    MPI_Win_flush(1, exposed);
    MPI_Get(in, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, exposed);
    MPI_Win_flush(1, exposed);
    require(in[0] == round_number && in[last] == round_number, "put_get");
}

static void fetch_add(int unused) {
    static long expected;
    long one = 1, before;
    (void)unused;
    if (rank != 0) return;
    MPI_Fetch_and_op(&one, &before, MPI_LONG, 1, 0, MPI_SUM, exposed);
    MPI_Win_flush(1, exposed);
    require(before == expected++, "fetch_add");
}

static void barrier(int unused) {
    (void)unused;
    MPI_Barrier(WORLD);
}

// Sets both ends of this rank's addends, and gives their count.
static int fill_addends(int bytes) {
    double *mine = (double *)out;
    int count = bytes / sizeof(double);
    mine[0] = mine[count - 1] = round_number + rank;
    return count;
}

static void check_sums(int count, int addends, const char *what) {
    const double *sum = (double *)in;
    double expected = (double)round_number * addends + addends * (addends - 1) / 2;
    require(sum[0] == expected && sum[count - 1] == expected, what);
}

static void allreduce(int bytes) {
    int count = fill_addends(bytes);
    MPI_Allreduce(out, in, count, MPI_DOUBLE, MPI_SUM, WORLD);
    check_sums(count, ranks, "allreduce");
}

static void broadcast(int bytes) {
    int root = round_number % ranks, last = bytes / sizeof(long) - 1;
    if (rank == root) in[0] = in[last] = round_number;
    MPI_Bcast(in, bytes, MPI_BYTE, root, WORLD);
    require(in[0] == round_number && in[last] == round_number, "broadcast");
}

static void alltoall(int bytes) {
    int words = bytes / sizeof(long);
    for (int peer = 0; peer < ranks; peer++) out[peer * words] = round_number + rank * ranks + peer;
    MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, WORLD);
    for (int peer = 0; peer < ranks; peer++)
        require(in[peer * words] == round_number + peer * ranks + rank, "alltoall");
}

static void immediate_allreduce(int bytes) {
    MPI_Request request;
    int count = fill_addends(bytes);
    MPI_Iallreduce(out, in, count, MPI_DOUBLE, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    check_sums(count, ranks, "immediate_allreduce");
}

static void add_doubles(void *left, void *right, int *count, MPI_Datatype *unused) {
    (void)unused;
    for (int i = 0; i < *count; i++) ((double *)right)[i] += ((double *)left)[i];
}

static void own_allreduce(int bytes) {
    int count = fill_addends(bytes);
    MPI_Allreduce(out, in, count, MPI_DOUBLE, own_sum, WORLD);
    check_sums(count, ranks, "own_allreduce");
}

static void scan(int bytes) {
    int count = fill_addends(bytes);
    MPI_Scan(out, in, count, MPI_DOUBLE, MPI_SUM, WORLD);
    check_sums(count, rank + 1, "scan");
}

// Blocks of so many bytes, with a gap between neighbours.
static int lay_out_blocks(int bytes) {
    int words = bytes / sizeof(long);
    for (int peer = 0; peer < ranks; peer++) {
        counts[peer] = words;
        offsets[peer] = peer * (words + WORDS_PER_LINE);
    }
    return words;
}

static void reduce_scatter(int bytes) {
    double *mine = (double *)out;
    int count = lay_out_blocks(bytes);
    for (int peer = 0; peer < ranks; peer++) mine[peer * count] = mine[(peer + 1) * count - 1] = round_number + rank;
    MPI_Reduce_scatter(out, in, counts, MPI_DOUBLE, MPI_SUM, WORLD);
    check_sums(count, ranks, "reduce_scatter");
}

// The root changes, so that no rank can run ahead of the others.
static void gatherv(int bytes) {
    int root = round_number % ranks, words = lay_out_blocks(bytes);
    fill(out, bytes);
    MPI_Gatherv(out, words, MPI_LONG, in, counts, offsets, MPI_LONG, root, WORLD);
    for (int peer = 0; peer < ranks && rank == root; peer++) check(in + offsets[peer], bytes, "gatherv");
}

static void alltoallv(int bytes) {
    lay_out_blocks(bytes);
    for (int peer = 0; peer < ranks; peer++) fill(out + offsets[peer], bytes);
    MPI_Alltoallv(out, counts, offsets, MPI_LONG, in, counts, offsets, MPI_LONG, WORLD);
    for (int peer = 0; peer < ranks; peer++) check(in + offsets[peer], bytes, "alltoallv");
}

static void neighbor_alltoall(int bytes) {
    int words = bytes / sizeof(long);
    fill(out, bytes), fill(out + words, bytes);
    MPI_Neighbor_alltoall(out, words, MPI_LONG, in, words, MPI_LONG, ring);
    check(in, bytes, "neighbor_alltoall"), check(in + words, bytes, "neighbor_alltoall");
}

// Each thread of a rank has a communicator of its own, and talks to the same thread of the other rank.
enum { THREADS = 2, THREAD_ROUNDS = 1024 };
static MPI_Comm thread_comms[THREADS];

static void *thread_ping_pong(void *comm) {
    for (long i = 0, word; i < 2 * THREAD_ROUNDS; i++) {
        if (rank == i % 2) {
            MPI_Send(&i, 1, MPI_LONG, !rank, 1, *(MPI_Comm *)comm);
        } else {
            MPI_Recv(&word, 1, MPI_LONG, !rank, 1, *(MPI_Comm *)comm, MPI_STATUS_IGNORE);
            require(word == i, "thread_ping_pong");
        }
    }
    return NULL;
}

static void *thread_stream(void *comm) {
    MPI_Request requests[WINDOW];
    long words[WINDOW];
    for (long first = 0; first < THREAD_ROUNDS; first += WINDOW) {
        for (int i = 0; i < WINDOW; i++) {
            words[i] = rank == 0 ? first + i : -1;
            if (rank == 0) MPI_Isend(&words[i], 1, MPI_LONG, 1, 2, *(MPI_Comm *)comm, &requests[i]);
            else MPI_Irecv(&words[i], 1, MPI_LONG, 0, 2, *(MPI_Comm *)comm, &requests[i]);
        }
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < WINDOW; i++) require(words[i] == first + i, "thread_stream");
        if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, 3, *(MPI_Comm *)comm, MPI_STATUS_IGNORE);
        else MPI_Send(NULL, 0, MPI_BYTE, 0, 3, *(MPI_Comm *)comm);
    }
    return NULL;
}

static void *thread_allreduce(void *comm) {
    for (long i = 0, sum; i < THREAD_ROUNDS; i++) {
        MPI_Allreduce(&i, &sum, 1, MPI_LONG, MPI_SUM, *(MPI_Comm *)comm);
        require(sum == i * ranks, "thread_allreduce");
    }
    return NULL;
}

static void *(*thread_work)(void *comm);

static void in_threads(int count) {
    pthread_t threads[THREADS];
    for (int i = 0; i < count; i++)
        require(pthread_create(&threads[i], NULL, thread_work, &thread_comms[i]) == 0, "pthread_create");
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

// Point-to-point between every pair, so that each connection is really made.
static void mesh(int bytes) {
    MPI_Request *requests = malloc(2 * ranks * sizeof *requests);
    int words = bytes / sizeof(long);
    for (int peer = 0; peer < ranks; peer++) {
        out[peer * words] = round_number + rank * ranks + peer;
        MPI_Irecv(in + peer * words, bytes, MPI_BYTE, peer, 4, WORLD, &requests[2 * peer]);
        MPI_Isend(out + peer * words, bytes, MPI_BYTE, peer, 4, WORLD, &requests[2 * peer + 1]);
    }
    MPI_Waitall(2 * ranks, requests, MPI_STATUSES_IGNORE);
    for (int peer = 0; peer < ranks; peer++)
        require(in[peer * words] == round_number + peer * ranks + rank, "mesh");
    free(requests);
}

// This process's proportional share of resident memory, averaged over the ranks.
static double mean_memory_mib(void) {
    char line[128];
    double kib = 0;
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    while (fgets(line, sizeof line, file) && sscanf(line, "Pss: %lf", &kib) != 1) {}
    fclose(file);
    MPI_Allreduce(MPI_IN_PLACE, &kib, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    return kib / 1024 / ranks;
}

static void pair_suite(void) {
    measure("pingpong_8", ping_pong, 8, 2);
    measure("pingpong_1k", ping_pong, 1 << 10, 2);
    measure("pingpong_16k", ping_pong, 16 << 10, 2);
    measure("pingpong_256k", ping_pong, 256 << 10, 2);
    measure("pingpong_4m", ping_pong, 4 << 20, 2);
    measure("stream_8", stream, 8, window_of(8));
    measure("stream_4k", stream, 4 << 10, window_of(4 << 10));
    measure("stream_1m", stream, 1 << 20, window_of(1 << 20));
    measure("deep_queue", deep_queue, 4096, 4096);
}

static void pattern_suite(void) {
    measure("halo_256", halo, 256, 1);
    measure("halo_8k", halo, 8 << 10, 1);
    measure("halo_512k", halo, 512 << 10, 1);
    measure("shift_8", shift, 8, 1);
    MPI_Recv_init(in, 2 << 10, MPI_BYTE, left(), 8, WORLD, &standing[0]);
    MPI_Send_init(out, 2 << 10, MPI_BYTE, right(), 8, WORLD, &standing[1]);
    measure("persistent_2k", persistent_shift, 2 << 10, 1);
    MPI_Request_free(&standing[0]), MPI_Request_free(&standing[1]);
    MPI_Type_vector(4096, 1, ROW_WORDS, MPI_LONG, &column);
    MPI_Type_commit(&column);
    measure("column_32k", column_shift, 4096, 1);
    MPI_Type_free(&column);
    measure("farm_64", farm, 64, 1);
    measure("vain_probe", vain_probe, 0, 1);
    measure("iallreduce_8", dot_product, 0, 1);
    measure("brief_comm", brief_communicator, 0, 1);
}

static void sizes_suite(void) {
    static const int sizes[] = {8, 32, 128, 512, 2 << 10, 8 << 10, 32 << 10, 128 << 10, 512 << 10, 1 << 20, MAX_BYTES};
    char name[32];
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        snprintf(name, sizeof name, "pingpong_%d", sizes[i]);
        measure(name, ping_pong, sizes[i], 2);
        snprintf(name, sizeof name, "stream_%d", sizes[i]);
        measure(name, stream, sizes[i], window_of(sizes[i]));
    }
}

// The window is the program's own memory, so no MPI can bypass its transport.
static void one_sided_suite(void) {
    MPI_Win_create(in, MAX_BYTES, 1, MPI_INFO_NULL, WORLD, &exposed);
    MPI_Win_lock_all(0, exposed);
    measure("fetch_add", fetch_add, 0, 1);
    measure("put_get_8", put_get, 8, 2);
    measure("put_get_1m", put_get, 1 << 20, 2);
    MPI_Win_unlock_all(exposed);
    MPI_Win_free(&exposed);
}

static void brief_window(int is_allocated) {
    MPI_Win window;
    void *memory;
    if (is_allocated) MPI_Win_allocate(64 << 10, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    else MPI_Win_create(in, 64 << 10, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_free(&window);
}

// In these, each rank works on the other at the same time.
static void fenced_put(int bytes) {
    MPI_Put(out, bytes, MPI_BYTE, !rank, 0, bytes, MPI_BYTE, exposed);
    MPI_Win_fence(0, exposed);
}

static MPI_Group other_rank;

static void posted_put(int bytes) {
    MPI_Win_post(other_rank, 0, exposed);
    MPI_Win_start(other_rank, 0, exposed);
    MPI_Put(out, bytes, MPI_BYTE, !rank, 0, bytes, MPI_BYTE, exposed);
    MPI_Win_complete(exposed);
    MPI_Win_wait(exposed);
}

static void locked_put(int bytes) {
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, !rank, 0, exposed);
    MPI_Put(out, bytes, MPI_BYTE, !rank, 0, bytes, MPI_BYTE, exposed);
    MPI_Win_unlock(!rank, exposed);
}

static void put_burst(int count) {
    for (int i = 0; i < count; i++) MPI_Put(out + i, 1, MPI_LONG, !rank, i * sizeof(long), 1, MPI_LONG, exposed);
    MPI_Win_flush(!rank, exposed);
}

static void add_array(int count) {
    MPI_Accumulate(out, count, MPI_LONG, !rank, 0, count, MPI_LONG, MPI_SUM, exposed);
    MPI_Win_flush(!rank, exposed);
}

static void get_column(int count) {
    MPI_Get(out, count, MPI_LONG, !rank, 0, 1, column, exposed);
    MPI_Win_flush(!rank, exposed);
}

static void measure_window(const char *flavor, const char *name, workload *work, int size) {
    char row[32];
    snprintf(row, sizeof row, "%s_%s", flavor, name);
    measure(row, work, size, 1);
}

// Each kind of epoch, on a window of the program's own memory and on one that MPI allocates.
static void window_suite(void) {
    enum { ROWS = 1024 };
    MPI_Group everyone;
    MPI_Comm_group(WORLD, &everyone);
    MPI_Group_excl(everyone, 1, &rank, &other_rank);
    MPI_Type_vector(ROWS, 1, WORDS_PER_LINE, MPI_LONG, &column);
    MPI_Type_commit(&column);
    for (int is_allocated = 0; is_allocated < 2; is_allocated++) {
        const char *flavor = is_allocated ? "alloc" : "own";
        void *memory;
        measure_window(flavor, "brief", brief_window, is_allocated);
        if (is_allocated) MPI_Win_allocate(1 << 20, 1, MPI_INFO_NULL, WORLD, &memory, &exposed);
        else MPI_Win_create(in, 1 << 20, 1, MPI_INFO_NULL, WORLD, &exposed);
        MPI_Win_fence(0, exposed);
        measure_window(flavor, "fence", fenced_put, 8);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, exposed);
        measure_window(flavor, "pscw", posted_put, 8);
        measure_window(flavor, "lock", locked_put, 8);
        MPI_Win_lock_all(0, exposed);
        measure_window(flavor, "burst", put_burst, 100);
        measure_window(flavor, "add_256k", add_array, 32 << 10);
        measure_window(flavor, "column", get_column, ROWS);
        MPI_Win_unlock_all(exposed);
        MPI_Win_free(&exposed);
    }
}

// The median time of a put and flush that comes just after rank 1 has left MPI to compute.
static double first_busy_put(void) {
    enum { TRIALS = 15, BARRIERS = 1000, PAUSE_MICROSECONDS = 100 };
    double costs[TRIALS];
    for (int trial = 0; trial < TRIALS; trial++) {
        for (int i = 0; i < BARRIERS; i++) MPI_Barrier(WORLD);
        double end = MPI_Wtime() + 0.02;
        while (rank == 1 && MPI_Wtime() < end) {}
        usleep(PAUSE_MICROSECONDS);
        costs[trial] = -MPI_Wtime();
        if (rank == 0) MPI_Put(out, 8, MPI_BYTE, 1, 0, 8, MPI_BYTE, exposed);
        MPI_Win_flush(1, exposed);
        costs[trial] += MPI_Wtime();
    }
    qsort(costs, TRIALS, sizeof *costs, ascending);
    return costs[TRIALS / 2];
}

// Rank 1 computes for five seconds. Rank 0 reports the median put and flush of that time, each after a pause.
static void busy_suite(void) {
    enum { SECONDS = 5, MOST = 2000, PAUSE_MICROSECONDS = 2000 };
    static double costs[MOST];
    int count = 0;
    MPI_Win_create(in, MAX_BYTES, 1, MPI_INFO_NULL, WORLD, &exposed);
    MPI_Win_lock_all(0, exposed);
    put_get(8);
    result("first_busy_put", first_busy_put() * 1e6, 0);
    MPI_Barrier(WORLD);
    double end = MPI_Wtime() + SECONDS;
    while (rank == 1 && MPI_Wtime() < end) {}
    while (rank == 0 && count < MOST && MPI_Wtime() < end - 0.1) {
        usleep(PAUSE_MICROSECONDS);
        double start = MPI_Wtime();
        MPI_Put(out, 8, MPI_BYTE, 1, 0, 8, MPI_BYTE, exposed);
        MPI_Win_flush(1, exposed);
        costs[count++] = MPI_Wtime() - start;
    }
    MPI_Win_unlock_all(exposed);
    MPI_Win_free(&exposed);
    qsort(costs, count, sizeof *costs, ascending);
    result("busy_put", costs[count / 2] * 1e6, 0);
}

// The ranks start a long sum and sleep for 100 ms. What is left of it then is the cost.
static void overlap_suite(void) {
    enum { TRIALS = 9, ASLEEP_MICROSECONDS = 100000 };
    double costs[TRIALS];
    int complete = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        MPI_Request request;
        int flag;
        MPI_Barrier(WORLD);
        MPI_Iallreduce(out, in, MAX_BYTES / sizeof(double), MPI_DOUBLE, MPI_SUM, WORLD, &request);
        usleep(ASLEEP_MICROSECONDS);
        double start = MPI_Wtime();
        MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        costs[trial] = MPI_Wtime() - start;
        complete += flag;
    }
    qsort(costs, TRIALS, sizeof *costs, ascending);
    result("iallreduce_left", costs[TRIALS / 2] * 1e6, 0);
    if (rank == 0) printf("%d of %d sums were complete at the first test\n", complete, TRIALS);
}

static void collective_suite(void) {
    measure("barrier", barrier, 0, 1);
    measure("allreduce_8", allreduce, 8, 1);
    measure("allreduce_64k", allreduce, 64 << 10, 1);
    measure("allreduce_4m", allreduce, 4 << 20, 1);
    measure("broadcast_1m", broadcast, 1 << 20, 1);
    measure("alltoall_1k", alltoall, 1 << 10, 1);
}

// Collectives with a count for each rank, with neighbours, with a request, or with the program's own operation.
static void varied_suite(void) {
    int is_periodic = 1;
    counts = malloc(ranks * sizeof *counts);
    offsets = malloc(ranks * sizeof *offsets);
    MPI_Cart_create(WORLD, 1, &ranks, &is_periodic, 0, &ring);
    MPI_Op_create(add_doubles, 1, &own_sum);
    measure("gatherv_64", gatherv, 64, 1);
    measure("gatherv_16k", gatherv, 16 << 10, 1);
    measure("alltoallv_64", alltoallv, 64, 1);
    measure("alltoallv_16k", alltoallv, 16 << 10, 1);
    measure("neighbor_256", neighbor_alltoall, 256, 1);
    measure("iallreduce_1m", immediate_allreduce, 1 << 20, 1);
    measure("redscatter_4k", reduce_scatter, 4 << 10, 1);
    measure("scan_8", scan, 8, 1);
    measure("user_op_8", own_allreduce, 8, 1);
    measure("user_op_64k", own_allreduce, 64 << 10, 1);
    MPI_Op_free(&own_sum);
    MPI_Comm_free(&ring);
    free(counts), free(offsets);
}

// A cost is the time of one operation of any thread, so threads that do not hinder each other halve it.
static void thread_suite(void) {
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &thread_comms[i]);
    thread_work = thread_ping_pong;
    measure("pingpong_8_x1", in_threads, 1, 2 * THREAD_ROUNDS);
    measure("pingpong_8_x2", in_threads, THREADS, THREADS * 2 * THREAD_ROUNDS);
    thread_work = thread_stream;
    measure("stream_8_x2", in_threads, THREADS, THREADS * THREAD_ROUNDS);
    thread_work = thread_allreduce;
    measure("allreduce_8_x2", in_threads, THREADS, THREADS * THREAD_ROUNDS);
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&thread_comms[i]);
}

static void wireup_suite(void) {
    result("first_mesh", batch(mesh, 1 << 10, 1) * 1e6, 0);
    round_number++;
    result("later_mesh", batch(mesh, 1 << 10, 20) * 1e6 / 20, 0);
    result("memory_mib", mean_memory_mib(), 0);
}

int main(int argc, char **argv) {
    const char *suite = argc == 2 ? argv[1] : "";
    int thread_level = MPI_THREAD_SINGLE;
    if (strcmp(suite, "threads") == 0) MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &thread_level);
    else MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    out = aligned_alloc(4096, MAX_BYTES);
    in = aligned_alloc(4096, MAX_BYTES);
    if (strcmp(suite, "wireup") == 0) {
        wireup_suite();
    } else {
        if (ranks == 2) share_a_line();
        memset(out, 0, MAX_BYTES);
        memset(in, 0, MAX_BYTES);
        if (strcmp(suite, "pair") == 0 && ranks == 2) pair_suite();
        else if (strcmp(suite, "sizes") == 0 && ranks == 2) sizes_suite();
        else if (strcmp(suite, "patterns") == 0) pattern_suite();
        else if (strcmp(suite, "onesided") == 0 && ranks == 2) one_sided_suite();
        else if (strcmp(suite, "windows") == 0 && ranks == 2) window_suite();
        else if (strcmp(suite, "busy") == 0 && ranks == 2) busy_suite();
        else if (strcmp(suite, "overlap") == 0) overlap_suite();
        else if (strcmp(suite, "collectives") == 0) collective_suite();
        else if (strcmp(suite, "varied") == 0) varied_suite();
        else if (strcmp(suite, "threads") == 0 && ranks == 2 && thread_level == MPI_THREAD_MULTIPLE) thread_suite();
        else MPI_Abort(WORLD, 2);
    }
    MPI_Finalize();
    return 0;
}
