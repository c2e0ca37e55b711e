// The workloads of scripts/race, for two MPI ranks. Received data is checked.
// Rank 0 prints "RESULT name cost distance" lines, in microseconds. Distance is a cache line's
// travel time between the two ranks while the cost was measured.
#include <fcntl.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
enum { WINDOW = 64, BATCHES = 7, MAX_BYTES = 4 << 20, WORDS_PER_LINE = 8 };
static const double BATCH_SECONDS = 0.02;

typedef void workload(int size);
static int rank;
static long *out, *in, round_number;
static atomic_long *shared_line;

static void require(int ok, const char *what) {
    if (ok) return;
    fprintf(stderr, "rank %d: %s\n", rank, what);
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
    require(fd >= 0 && ftruncate(fd, sizeof *shared_line) == 0, "cannot share memory");
    shared_line = mmap(NULL, sizeof *shared_line, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(shared_line != MAP_FAILED, "cannot map shared memory");
    MPI_Barrier(WORLD);
    shm_unlink(name);
}

static double distance(void) {
    enum { TRIPS = 2000 };
    static long turn;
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
            require(!wrong, "wrong data in ping_pong");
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
        require(in[i * words] == round_number + i && in[(i + 1) * words - 1] == round_number + i,
                "wrong data in stream");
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
        require(*in == round_number + tag, "wrong data in deep_queue");
    }
    if (rank == 0) MPI_Waitall(depth, requests, MPI_STATUSES_IGNORE);
    MPI_Barrier(WORLD);
    free(requests);
}

int main(int argc, char **argv) {
    int ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    require(ranks == 2, "the workloads need two ranks");
    out = aligned_alloc(4096, MAX_BYTES);
    in = aligned_alloc(4096, MAX_BYTES);
    require(out && in, "out of memory");
    share_a_line();
    memset(out, 0, MAX_BYTES);
    memset(in, 0, MAX_BYTES);

    measure("pingpong_8", ping_pong, 8, 2);
    measure("pingpong_1k", ping_pong, 1 << 10, 2);
    measure("pingpong_16k", ping_pong, 16 << 10, 2);
    measure("pingpong_256k", ping_pong, 256 << 10, 2);
    measure("pingpong_4m", ping_pong, 4 << 20, 2);
    measure("stream_8", stream, 8, window_of(8));
    measure("stream_4k", stream, 4 << 10, window_of(4 << 10));
    measure("stream_1m", stream, 1 << 20, window_of(1 << 20));
    measure("deep_queue", deep_queue, 4096, 4096);
    MPI_Finalize();
    return 0;
}
