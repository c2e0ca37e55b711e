// Collectives as real programs use them, within the standard or not.
//
//     collective_cases CASE...        on two to eight ranks; rank 0 prints "passed CASE" for each
#include <float.h>
#include <pthread.h>
#include <sys/resource.h>

#include "check.h"
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#define EACH(i, count) for (int i = 0; i < (count); i++)
enum { MOST_RANKS = 8, UNTOUCHED = -7, MIB = 1 << 20 };
static int rank, ranks, last;
// Each case gets a fresh duplicate of the world, whose errors return.
static MPI_Comm comm;

static void add_up(MPI_Comm on) {
    int one = 1, sum = 0, size;
    MPI_Comm_size(on, &size);
    REQUIRE(MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, on) == MPI_SUCCESS && sum == size);
}

static long peak_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

static int mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    int lines = 0;
    for (int c; (c = getc(maps)) != EOF;) lines += c == '\n';
    fclose(maps);
    return lines;
}

// Each rank's block has room for two ints, and one is sent.
#define HALF_FILLED(call, wanted, value)                                                                               \
    do {                                                                                                               \
        EACH(i, 2 * ranks) in[i] = UNTOUCHED;                                                                          \
        REQUIRE((call) == MPI_SUCCESS);                                                                                \
        EACH(peer, wanted) REQUIRE(in[2 * peer] == (value) && in[2 * peer + 1] == UNTOUCHED);                          \
    } while (0)

static void generous_counts(void) {
    int out[MOST_RANKS], in[2 * MOST_RANKS], ones[MOST_RANKS], twos[MOST_RANKS], at[MOST_RANKS], twice[MOST_RANKS];
    EACH(peer, ranks) out[peer] = 100 * rank + peer, ones[peer] = 1, twos[peer] = 2, at[peer] = peer, twice[peer] = 2 * peer;
    int gathered = rank == 0 ? ranks : 0;
    HALF_FILLED(MPI_Gather(out, 1, MPI_INT, in, 2, MPI_INT, 0, comm), gathered, 100 * peer);
    HALF_FILLED(MPI_Gatherv(out, 1, MPI_INT, in, twos, twice, MPI_INT, 0, comm), gathered, 100 * peer);
    HALF_FILLED(MPI_Scatter(out, 1, MPI_INT, in, 2, MPI_INT, 0, comm), 1, rank);
    HALF_FILLED(MPI_Scatterv(out, ones, at, MPI_INT, in, 2, MPI_INT, 0, comm), 1, rank);
    HALF_FILLED(MPI_Bcast(rank == 0 ? out + 1 : in, rank == 0 ? 1 : 2, MPI_INT, 0, comm), rank != 0, 1);
    HALF_FILLED(MPI_Allgather(out, 1, MPI_INT, in, 2, MPI_INT, comm), ranks, 100 * peer);
    HALF_FILLED(MPI_Allgatherv(out, 1, MPI_INT, in, twos, twice, MPI_INT, comm), ranks, 100 * peer);
    twos[rank] = 1;
    HALF_FILLED(MPI_Alltoallv(out, ones, at, MPI_INT, in, twos, twice, MPI_INT, comm), ranks, 100 * peer + rank);
}

// Between hosts, ranks forward shares of so long a broadcast, and cannot if they disagree on its length.
static void long_generous_broadcast(void) {
    enum { SENT = 100000, ROOM = 120000 };
    static int data[ROOM];
    EACH(i, SENT) data[i] = rank == 0 ? i : UNTOUCHED;
    if (MPI_Bcast(data, rank == 0 ? SENT : ROOM, MPI_INT, 0, comm) == MPI_SUCCESS) EACH(i, SENT) REQUIRE(data[i] == i);
}

static void truncation(void) {
    int out[2] = {rank, rank}, in[MOST_RANKS + 1], ones[MOST_RANKS], at[MOST_RANKS];
    EACH(peer, ranks) ones[peer] = 1, at[peer] = peer;
    in[ranks] = UNTOUCHED;
    int code = MPI_Gatherv(out, rank == last ? 2 : 1, MPI_INT, in, ones, at, MPI_INT, 0, comm);
    REQUIRE(class_of(code) == (rank == 0 ? MPI_ERR_TRUNCATE : MPI_SUCCESS) && in[ranks] == UNTOUCHED);
    add_up(comm);
}

static void empty_calls_of_one_rank(void) {
    int a = 0, b = 0, zeros[MOST_RANKS] = {0};
    if (rank == 0) {
        MPI_Bcast(&a, 0, MPI_INT, 0, comm);
        MPI_Reduce(&a, &b, 0, MPI_INT, MPI_SUM, last, comm);
        MPI_Allreduce(&a, &b, 0, MPI_INT, MPI_SUM, comm);
        MPI_Gather(&a, 0, MPI_INT, &b, 0, MPI_INT, last, comm);
        MPI_Scatter(&a, 0, MPI_INT, &b, 0, MPI_INT, 0, comm);
        MPI_Allgather(&a, 0, MPI_INT, &b, 0, MPI_INT, comm);
        MPI_Allgatherv(&a, 0, MPI_INT, &b, zeros, zeros, MPI_INT, comm);
        MPI_Alltoall(&a, 0, MPI_INT, &b, 0, MPI_INT, comm);
        MPI_Reduce_scatter(&a, &b, zeros, MPI_INT, MPI_SUM, comm);
    }
    add_up(comm);
    // A rank with no part in a sparse call leaves it out, and makes the next.
    MPI_Comm lonely;
    int ones[MOST_RANKS], at[MOST_RANKS], all[MOST_RANKS];
    EACH(peer, ranks) ones[peer] = 1, at[peer] = peer;
    MPI_Dist_graph_create_adjacent(comm, 0, &a, ones, 0, &b, ones, MPI_INFO_NULL, false, &lonely);
    if (rank == 0) {
        MPI_Gatherv(&a, 0, MPI_INT, &b, zeros, zeros, MPI_INT, 0, lonely);
        MPI_Scatterv(&a, zeros, zeros, MPI_INT, &b, 0, MPI_INT, 0, lonely);
        MPI_Scatterv(&a, zeros, zeros, MPI_INT, &b, 0, MPI_INT, last, lonely);
        MPI_Alltoallv(&a, zeros, zeros, MPI_INT, &b, zeros, zeros, MPI_INT, lonely);
        MPI_Neighbor_allgather(&a, 1, MPI_INT, &b, 1, MPI_INT, lonely);
    }
    add_up(lonely);
    MPI_Gatherv(&rank, 1, MPI_INT, all, ones, at, MPI_INT, 0, lonely);
    EACH(peer, rank == 0 ? ranks : 0) REQUIRE(all[peer] == peer);
    MPI_Scatterv(all, ones, at, MPI_INT, &b, 1, MPI_INT, 0, lonely);
    REQUIRE(b == rank);
    MPI_Comm_free(&lonely);
}

static void tell(int to) { MPI_Send(NULL, 0, MPI_INT, to, 0, WORLD); }
static void hear(int from) { MPI_Recv(NULL, 0, MPI_INT, from, 0, WORLD, MPI_STATUS_IGNORE); }

// The last rank joins only once rank 0 has left them all. They are more than shared memory has room for.
static void root_runs_ahead(void) {
    enum { CALLS = 300 };
    int ones[MOST_RANKS], at[MOST_RANKS], all[MOST_RANKS], values[20];
    EACH(peer, ranks) ones[peer] = 1, at[peer] = peer;
    if (rank == last) hear(0);
    EACH(call, CALLS) {
        EACH(peer, ranks) all[peer] = call + peer;
        values[0] = values[19] = rank == 0 ? call : UNTOUCHED;
        if (call % 3 == 0) MPI_Bcast(values, 1, MPI_INT, 0, comm);
        if (call % 3 == 1) MPI_Bcast(values, 20, MPI_INT, 0, comm);
        if (call % 3 == 2) MPI_Scatterv(all, ones, at, MPI_INT, values, 1, MPI_INT, 0, comm);
        REQUIRE(call % 3 == 2 ? values[0] == call + rank : values[call % 3 * 19] == call);
    }
    if (rank == 0) tell(last);
    add_up(comm);
}

// Each call's last rank to come is one that the others have no need to wait for.
static void nobody_waits_needlessly(void) {
    static int in[2000], out[2000];
    int counts[MOST_RANKS], at[MOST_RANKS];
    EACH(peer, ranks) counts[peer] = peer != last, at[peer] = peer;
    if (rank == last) hear(0);
    MPI_Gatherv(&rank, counts[rank], MPI_INT, out, counts, at, MPI_INT, 0, comm);
    if (rank == 0) tell(last), hear(last);
    in[1999] = 1;
    MPI_Reduce(in, out, 2000, MPI_INT, MPI_SUM, 0, comm);
    if (rank == last) tell(0);
    REQUIRE(rank != 0 || out[1999] == ranks);
}

// What each family of MPIs lets pass at one rank.
static void lapses_of_the_root(void) {
    int all[MOST_RANKS];
#ifdef OPEN_MPI
    MPI_Datatype uncommitted;
    MPI_Type_contiguous(1, MPI_INT, &uncommitted);
    REQUIRE(MPI_Gather(&rank, 1, MPI_INT, all, 1, uncommitted, 0, comm) == MPI_SUCCESS);
    MPI_Type_free(&uncommitted);
#else
    REQUIRE(MPI_Gather(&rank, rank != 0, MPI_INT, all, 1, MPI_INT, 0, comm) == MPI_SUCCESS);
#endif
    REQUIRE(rank != 0 || all[last] == last);
    int code = MPI_Gather(&rank, 1, MPI_INT, all, rank == 0 ? -1 : 1, MPI_INT, 0, comm);
    REQUIRE(class_of(code) == (rank == 0 ? MPI_ERR_COUNT : MPI_SUCCESS));
    EACH(call, 300) add_up(comm);
    if (rank == last) REQUIRE(class_of(MPI_Bcast(all, 1, MPI_INT, -5, comm)) == MPI_ERR_ROOT);
    all[0] = rank;
    REQUIRE(MPI_Bcast(all, 1, MPI_INT, last, comm) == MPI_SUCCESS && all[0] == last);
}

static void *broadcast_long(void *on) {
    char *bytes = memset(malloc(8 * MIB), rank == 0, 8 * MIB);
    MPI_Bcast(bytes, 8 * MIB, MPI_BYTE, 0, *(MPI_Comm *)on);
    REQUIRE(bytes[0] == 1 && memcmp(bytes, bytes + 1, 8 * MIB - 1) == 0);
    free(bytes);
    return NULL;
}

// One of rank 0's threads fills all its shared buffers for a broadcast that the others join last.
static void threads_wait_for_each_other(void) {
    enum { COUNT = MIB / 2 };
    MPI_Comm other;
    pthread_t thread;
    int *values = malloc(COUNT * sizeof(int));
    MPI_Comm_dup(comm, &other);
    if (rank == 0) pthread_create(&thread, NULL, broadcast_long, &other);
    EACH(round, 4) {
        EACH(i, COUNT) values[i] = i + rank;
        MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, comm);
        EACH(i, COUNT) REQUIRE(values[i] == ranks * i + ranks * last / 2);
        EACH(call, 50) add_up(comm);
    }
    if (rank == 0) pthread_join(thread, NULL);
    else broadcast_long(&other);
    MPI_Comm_free(&other);
    free(values);
}

// Rows and columns take turns, so that each rank's shared memory serves groups of different members.
static void overlapping_communicators(void) {
    MPI_Comm parts[3];
    MPI_Comm_split(comm, rank / 2, rank, &parts[0]);
    MPI_Comm_split(comm, rank % 2, rank, &parts[1]);
    MPI_Comm_split(comm, 0, -rank, &parts[2]);
    EACH(round, 150) {
        int value = rank + round;
        add_up(parts[round % 3]);
        MPI_Bcast(&value, 1, MPI_INT, 0, parts[2]);
        REQUIRE(value == last + round);
    }
    EACH(i, 3) MPI_Comm_free(&parts[i]);
}

static void communicators_cost_nothing(void) {
    enum { MOST = 10000, LONG_USERS = 100 };
    static MPI_Comm copies[MOST];
    // Making them takes long on many ranks, and MPICH has room for about 2,000.
    int count = getenv("COMMUNICATORS") ? atoi(getenv("COMMUNICATORS")) : 50;
    REQUIRE(count >= 20 && count <= MOST);
    char *bytes = memset(malloc(4 * MIB), 1, 4 * MIB);
    EACH(i, count) MPI_Comm_dup(comm, &copies[i]);
    // This touches whatever memory all communicators share.
    EACH(i, 3) MPI_Bcast(bytes, 4 * MIB, MPI_BYTE, 0, comm);
    EACH(i, 200) add_up(comm);
    MPI_Allreduce(MPI_IN_PLACE, bytes, 4 * MIB, MPI_BYTE, MPI_BOR, comm);
    long kib = peak_kib();
    int mapped = mappings();
    EACH(i, count) add_up(copies[i]);
    EACH(i, count < LONG_USERS ? 20 : LONG_USERS) MPI_Bcast(bytes, 4 * MIB, MPI_BYTE, 0, copies[i]);
    // A connection may be opened meanwhile.
    REQUIRE(peak_kib() - kib <= 4 * count + 2048 && mappings() - mapped <= 4 * ranks);
    EACH(i, count) MPI_Comm_free(&copies[i]);
    free(bytes);
}

static void datatypes_are_not_copied(void) {
    enum { COUNT = 2 * MIB };
    struct item { double value; int index, tag; } *items = malloc(COUNT * sizeof *items);
    EACH(fields, 2) {
        MPI_Datatype bare, type;
        MPI_Type_create_struct(2, (int[]){1, 2 - fields}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_DOUBLE, MPI_INT}, &bare);
        MPI_Type_create_resized(bare, 0, sizeof *items, &type);
        MPI_Type_commit(&type);
        EACH(i, COUNT) items[i] = (struct item){rank + i, rank - i, rank};
        long kib = peak_kib();
        MPI_Bcast(items, COUNT, type, 0, comm);
        REQUIRE(peak_kib() - kib < 12 << 10);
        EACH(i, COUNT) REQUIRE(items[i].value == i && items[i].index == -i && items[i].tag == fields * rank);
        MPI_Type_free(&bare), MPI_Type_free(&type);
    }
    EACH(i, COUNT) items[i] = (struct item){(i + rank) % ranks, rank, rank};
    long kib = peak_kib();
    MPI_Allreduce(MPI_IN_PLACE, items, COUNT, MPI_DOUBLE_INT, MPI_MAXLOC, comm);
    REQUIRE(peak_kib() - kib < 12 << 10);
    EACH(i, COUNT) REQUIRE(items[i].value == last && (i + items[i].index) % ranks == last && items[i].tag == rank);
    kib = peak_kib();
    MPI_Request request;
    int each = COUNT / ranks * sizeof *items;
    EACH(peer, ranks) ((char *)items)[peer * each] = 10 * rank + peer;
    MPI_Ialltoall(MPI_IN_PLACE, 0, MPI_BYTE, items, each, MPI_BYTE, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    REQUIRE(peak_kib() - kib < each / 1024 + (8 << 10));
    EACH(peer, ranks) REQUIRE(((char *)items)[peer * each] == 10 * peer + rank);
    free(items);
}

static void fortran_kinds(void) {
    double values[3] = {rank, rank + 1, rank + 2};
    MPI_Datatype real, three;
    MPI_Type_create_f90_real(10, MPI_UNDEFINED, &real);
    MPI_Type_contiguous(3, real, &three);
    MPI_Type_commit(&three);
    REQUIRE(MPI_Bcast(values, 1, three, last, comm) == MPI_SUCCESS && values[2] == last + 2);
    MPI_Type_free(&three);
}

// In Open MPI, MPI_IN_PLACE is the address 1.
static void empty_block_at_address_one(void) {
    int value = rank, zeros[MOST_RANKS] = {0}, ones[MOST_RANKS], sent[MOST_RANKS] = {0}, received[MOST_RANKS] = {0};
    MPI_Datatype ints[MOST_RANKS];
    EACH(peer, ranks) ones[peer] = 1, ints[peer] = MPI_INT;
    sent[0] = rank == last, received[last] = rank == 0;
    REQUIRE(MPI_Alltoallw(rank == last ? &value : NULL, sent, rank == last ? zeros : ones, ints,
                          rank == 0 ? &value : NULL, received, rank == 0 ? zeros : ones, ints, comm) == MPI_SUCCESS);
    REQUIRE(value == (rank == 0 ? last : rank));
}

#define REFUSED(call, class) (REQUIRE(class_of(call) == (class)), add_up(comm))

static void bad_arguments(void) {
    int out[4 * MOST_RANKS] = {0}, in[4 * MOST_RANKS], ones[MOST_RANKS], at[MOST_RANKS];
    MPI_Datatype uncommitted, dense;
    EACH(peer, ranks) ones[peer] = 1, at[peer] = peer;
    MPI_Type_vector(2, 1, 2, MPI_INT, &uncommitted);
    MPI_Type_contiguous(2, MPI_INT, &dense);
    REFUSED(MPI_Bcast(in, 1, uncommitted, 0, comm), MPI_ERR_TYPE);
    REFUSED(MPI_Bcast(in, 1, dense, 0, comm), MPI_ERR_TYPE);
    REFUSED(MPI_Bcast(in, 1, MPI_DATATYPE_NULL, 0, comm), MPI_ERR_TYPE);
    REFUSED(MPI_Bcast(in, -1, MPI_INT, 0, comm), MPI_ERR_COUNT);
    REFUSED(MPI_Bcast(in, 1, MPI_INT, ranks, comm), MPI_ERR_ROOT);
    REFUSED(MPI_Gather(out, 1, uncommitted, in, 2, MPI_INT, 0, comm), MPI_ERR_TYPE);
    REFUSED(MPI_Alltoall(out, 1, uncommitted, in, 2, MPI_INT, comm), MPI_ERR_TYPE);
    REFUSED(MPI_Alltoallv(out, ones, at, uncommitted, in, ones, at, MPI_2INT, comm), MPI_ERR_TYPE);
    REFUSED(MPI_Allreduce(out, in, 1, MPI_INT, MPI_OP_NULL, comm), MPI_ERR_OP);
    REFUSED(MPI_Allreduce(out, in, 1, MPI_DOUBLE, MPI_BAND, comm), MPI_ERR_OP);
    // Open MPI reports this one to the world.
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    REFUSED(MPI_Allreduce(out, out, 2, MPI_INT, MPI_SUM, comm), MPI_ERR_BUFFER);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    MPI_Type_commit(&uncommitted);
    REQUIRE(MPI_Bcast(in, 1, uncommitted, 0, comm) == MPI_SUCCESS);
    MPI_Type_free(&uncommitted), MPI_Type_free(&dense);
}

// An element is the digits of a number and ten to the power of their count, and may have a gap between the two.
static pthread_t caller;
static void append_digits(void *in, void *inout, int *count, MPI_Datatype *type) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(*type, &lower, &extent);
    int stride = extent / sizeof(long), power = stride - 1;
    REQUIRE(pthread_equal(pthread_self(), caller));
    for (long *left = in, *right = inout; right < (long *)inout + *count * stride; left += stride, right += stride) {
        right[0] += left[0] * right[power];
        right[power] *= left[power];
    }
}

// What appending the digits of the first `folded` ranks gives for element `index`.
static long digits_of(int folded, int index) {
    return folded == 0 ? 0 : 10 * digits_of(folded - 1, index) + (folded - 1 + index) % 10;
}

static void user_operations(void) {
    MPI_Op op;
    caller = pthread_self();
    MPI_Op_create(append_digits, false, &op);
    EACH(trial, 4) {
        int stride = 2 + trial % 2, each = trial < 2 ? 1 : 1000 / ranks, count = each * ranks;
        long *in = malloc(count * stride * sizeof(long)), *out = malloc(count * stride * sizeof(long));
        MPI_Datatype type;
        MPI_Type_vector(2, 1, stride - 1, MPI_LONG, &type);
        MPI_Type_commit(&type);
        EACH(call, 5) {
            EACH(i, count * stride) in[i] = out[i] = i % stride == 0 ? (rank + i / stride) % 10 : i % stride == stride - 1 ? 10 : -rank;
            if (call == 0) MPI_Allreduce(MPI_IN_PLACE, out, count, type, op, comm);
            if (call == 1) MPI_Reduce(in, out, count, type, op, last, comm);
            if (call == 2) MPI_Scan(in, out, count, type, op, comm);
            if (call == 3) MPI_Exscan(in, out, count, type, op, comm);
            if (call == 4) MPI_Reduce_scatter_block(MPI_IN_PLACE, out, each, type, op, comm);
            int folded = (int[]){ranks, rank == last ? ranks : 0, rank + 1, rank, ranks}[call];
            EACH(i, folded == 0 ? 0 : call == 4 ? each : count) {
                REQUIRE(out[i * stride] == digits_of(folded, call == 4 ? rank * each + i : i));
                REQUIRE(stride == 2 || out[i * stride + 1] == -rank);
            }
        }
        MPI_Type_free(&type);
        free(in), free(out);
    }
    MPI_Op_free(&op);
}

// Completes one request, in each of the ways that there are.
enum { WAYS = 9 };
static void complete_by(int way, MPI_Request *request) {
    for (int done = 0, index; !done;) {
        if (way == 0) done = MPI_Wait(request, MPI_STATUS_IGNORE) == MPI_SUCCESS;
        if (way == 1) done = MPI_Waitall(1, request, (MPI_Status[1]){0}) == MPI_SUCCESS;
        if (way == 2) done = MPI_Waitany(1, request, &index, MPI_STATUS_IGNORE) == MPI_SUCCESS;
        if (way == 3) MPI_Waitsome(1, request, &done, &index, (MPI_Status[1]){0});
        if (way == 4) MPI_Test(request, &done, MPI_STATUS_IGNORE);
        if (way == 5) MPI_Testall(1, request, &done, (MPI_Status[1]){0});
        if (way == 6) MPI_Testany(1, request, &index, &done, MPI_STATUS_IGNORE);
        if (way == 7) MPI_Testsome(1, request, &done, &index, (MPI_Status[1]){0});
        if (way == 8) MPI_Request_get_status(*request, &done, MPI_STATUS_IGNORE);
    }
}

static int count_deletion(MPI_Datatype type, int key, void *deletions, void *extra) {
    (void)type, (void)key, (void)extra;
    ++*(int *)deletions;
    return MPI_SUCCESS;
}

// The operation and the datatype are freed at once. Rank 0 blocks in a call of the MPI's own before it waits, and the
// others only afterwards.
static void user_operations_with_requests(void) {
    int key, deletions = 0;
    caller = pthread_self();
    MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, count_deletion, &key, NULL);
    EACH(way, WAYS) {
        long digits[] = {(rank + way) % 10, UNTOUCHED, 10};
        MPI_Op op;
        MPI_Comm copy;
        MPI_Datatype type;
        MPI_Request request;
        MPI_Op_create(append_digits, false, &op);
        MPI_Type_vector(2, 1, 2, MPI_LONG, &type);
        MPI_Type_commit(&type);
        MPI_Type_set_attr(type, key, &deletions);
        MPI_Iallreduce(MPI_IN_PLACE, digits, 1, type, op, comm, &request);
        MPI_Op_free(&op), MPI_Type_free(&type);
        REQUIRE(op == MPI_OP_NULL && type == MPI_DATATYPE_NULL);
        if (rank == 0) MPI_Comm_dup(comm, &copy);
        complete_by(way, &request);
        REQUIRE(digits[0] == digits_of(ranks, way) && digits[1] == UNTOUCHED);
        if (rank != 0) MPI_Comm_dup(comm, &copy);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Comm_free(&copy);
    }
    REQUIRE(deletions == WAYS);
    MPI_Type_free_keyval(&key);
}

// The vector is a key and its payload, so it may not be cut.
static void keep_greater(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)type;
    if (*(double *)in > *(double *)inout) memcpy(inout, in, *count * sizeof(double));
}

static void operation_on_whole_vectors(void) {
    enum { COUNT = 1500, LONG_COUNT = 100000 };
    static double values[LONG_COUNT];
    MPI_Op op;
    MPI_Op_create(keep_greater, true, &op);
    for (int count = 3; count <= COUNT; count += 499) {
        EACH(i, count) values[i] = i == 0 ? rank : -rank;
        MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, op, comm);
        EACH(i, count) REQUIRE(values[i] == (i == 0 ? last : -last));
    }
    // No MPI cuts the vector of a reduce, however long.
    EACH(i, LONG_COUNT) values[i] = i == 0 ? rank : -rank;
    MPI_Reduce(rank == 0 ? MPI_IN_PLACE : values, values, LONG_COUNT, MPI_DOUBLE, op, 0, comm);
    EACH(i, rank == 0 ? LONG_COUNT : 0) REQUIRE(values[i] == (i == 0 ? last : -last));
    MPI_Op_free(&op);
}

static void wide_and_short_floats(void) {
    long double sum = 1 + rank * LDBL_EPSILON * 16;
    struct { long double value; int index; } best[2] = {{rank, rank}, {-rank, rank}};
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG_DOUBLE, MPI_SUM, comm);
    REQUIRE(sum == ranks + ranks * last * LDBL_EPSILON * 8);
    MPI_Allreduce(MPI_IN_PLACE, best, 2, MPI_LONG_DOUBLE_INT, MPI_MAXLOC, comm);
    REQUIRE(best[0].value == last && best[0].index == last && best[1].index == 0);
#ifdef MPIX_C_BF16
#define MPIX_BFLOAT16 MPIX_C_BF16
#endif
#ifdef MPIX_BFLOAT16
    // The upper half of a float: 1.5 on the first rank, and 2 on the last.
    unsigned short upper = rank == 0 ? 0x3fc0 : rank == last ? 0x4000 : 0;
    REQUIRE(MPI_Allreduce(MPI_IN_PLACE, &upper, 1, MPIX_BFLOAT16, MPI_SUM, comm) == MPI_SUCCESS && upper == 0x4060);
#endif
#if defined MPIX_C_FLOAT16 && defined __FLT16_MAX__
    _Float16 half = rank + 0.5;
    if (MPIX_C_FLOAT16 == MPI_DATATYPE_NULL) return;
    REQUIRE(MPI_Allreduce(MPI_IN_PLACE, &half, 1, MPIX_C_FLOAT16, MPI_SUM, comm) == MPI_SUCCESS && half == ranks * ranks / 2.0);
#endif
}

// Block `i` of `sources` must hold what that rank sent as its block `theirs[i]`.
static void check_neighbors(MPI_Comm on, int count, const int *sources, const int *theirs) {
    int out[4], in[8], ones[] = {1, 1, 1, 1}, at[] = {0, 1, 2, 3}, spread[] = {6, 4, 2, 0};
    MPI_Aint bytes[] = {0, 4, 8, 12};
    MPI_Datatype ints[] = {MPI_INT, MPI_INT, MPI_INT, MPI_INT};
    EACH(i, 4) out[i] = 10 * rank + i;
    EACH(call, 5) {
        EACH(i, 8) in[i] = UNTOUCHED;
        if (call == 0) MPI_Neighbor_allgather(out, 1, MPI_INT, in, 1, MPI_INT, on);
        if (call == 1) MPI_Neighbor_allgatherv(out, 1, MPI_INT, in, ones, spread, MPI_INT, on);
        if (call == 2) MPI_Neighbor_alltoall(out, 1, MPI_INT, in, 1, MPI_INT, on);
        if (call == 3) MPI_Neighbor_alltoallv(out, ones, at, MPI_INT, in, ones, spread, MPI_INT, on);
        if (call == 4) MPI_Neighbor_alltoallw(out, ones, bytes, ints, in, ones, bytes, ints, on);
        EACH(i, count) {
            int expected = sources[i] == MPI_PROC_NULL ? UNTOUCHED : 10 * sources[i] + (call < 2 ? 0 : theirs[i]);
            REQUIRE(in[call % 2 ? spread[i] : i] == expected);
        }
    }
    MPI_Comm_free(&on);
}

static void neighbors(void) {
    MPI_Comm made;
    int before = (rank + last) % ranks, after = (rank + 1) % ranks, index[MOST_RANKS], edges[MOST_RANKS], sources[4];
    EACH(periodic, 2) {
        MPI_Cart_create(comm, 2, (int[]){ranks, 1}, (int[]){periodic, periodic}, false, &made);
        EACH(axis, 2) MPI_Cart_shift(made, axis, 1, &sources[2 * axis], &sources[2 * axis + 1]);
        check_neighbors(made, 4, sources, (int[]){1, 0, 3, 2});
    }
    EACH(peer, ranks) index[peer] = peer + 1, edges[peer] = last - peer;
    MPI_Graph_create(comm, ranks, index, edges, false, &made);
    check_neighbors(made, 1, &edges[rank], (int[]){0});
    // Rank 0 has no source, and the last no destination.
    MPI_Dist_graph_create_adjacent(comm, rank > 0, &before, &rank, rank < last, &after, &rank, MPI_INFO_NULL, false, &made);
    check_neighbors(made, rank > 0, &before, (int[]){0});
}

// Several are under way at once, and outlive their datatype and their communicator.
static void immediate_calls(void) {
    enum { CALLS = 20 };
    int sums[CALLS], spaced[] = {rank, UNTOUCHED, rank};
    MPI_Request requests[CALLS + 1];
    MPI_Datatype vector;
    MPI_Comm brief;
    MPI_Comm_dup(comm, &brief);
    MPI_Type_vector(2, 1, 2, MPI_INT, &vector);
    MPI_Type_commit(&vector);
    if (rank == last) hear(0);
    EACH(i, CALLS) sums[i] = i, MPI_Iallreduce(MPI_IN_PLACE, &sums[i], 1, MPI_INT, MPI_SUM, i % 2 ? brief : comm, &requests[i]);
    MPI_Ibcast(spaced, 1, vector, last, brief, &requests[CALLS]);
    MPI_Type_free(&vector);
    MPI_Comm_free(&brief);
    if (rank == 0) tell(last);
    add_up(comm);
    MPI_Waitall(CALLS + 1, requests, MPI_STATUSES_IGNORE);
    EACH(i, CALLS) REQUIRE(sums[i] == i * ranks);
    REQUIRE(spaced[0] == last && spaced[1] == UNTOUCHED && spaced[2] == last);
}

// No rank calls MPI until it sees the result, which the MPIs alone would never give it.
static void progress_while_computing(void) {
    enum { COUNT = MIB };
    int *in = malloc(COUNT * sizeof(int)), *out = calloc(COUNT, sizeof(int));
    MPI_Request request;
    EACH(i, COUNT) in[i] = 1;
    MPI_Iallreduce(in, out, COUNT, MPI_INT, MPI_SUM, comm, &request);
    EACH(i, COUNT) while (((volatile int *)out)[i] != ranks) usleep(1000);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    free(in), free(out);
}

#if HAS_MPI_4_CALLS
static void persistent_calls(void) {
    int value = 0, sum, copy;
    MPI_Request requests[3];
    MPI_Allreduce_init(&value, &sum, 1, MPI_INT, MPI_SUM, comm, MPI_INFO_NULL, &requests[0]);
    MPI_Bcast_init(&copy, 1, MPI_INT, 0, comm, MPI_INFO_NULL, &requests[1]);
    MPI_Bcast_init(NULL, 0, MPI_INT, 0, comm, MPI_INFO_NULL, &requests[2]);
    EACH(round, 20) {
        value = round, copy = round + rank;
        EACH(i, 3) MPI_Start(&requests[(i + rank) % 3]);
        add_up(comm);
        MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        REQUIRE(sum == round * ranks && copy == round);
    }
    EACH(i, 3) MPI_Request_free(&requests[i]);

    long digits[2];
    struct { double value; int index; } best;
    MPI_Op op;
    MPI_Datatype two;
    caller = pthread_self();
    MPI_Op_create(append_digits, false, &op);
    MPI_Type_contiguous(2, MPI_LONG, &two);
    MPI_Type_commit(&two);
    MPI_Scan_init(MPI_IN_PLACE, digits, 1, two, op, comm, MPI_INFO_NULL, &requests[0]);
    MPI_Allreduce_init(MPI_IN_PLACE, &best, 1, MPI_DOUBLE_INT, MPI_MINLOC, comm, MPI_INFO_NULL, &requests[1]);
    MPI_Op_free(&op), MPI_Type_free(&two);
    EACH(round, ranks) {
        digits[0] = (rank + round) % 10, digits[1] = 10;
        best.value = rank != round, best.index = rank;
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        REQUIRE(digits[0] == digits_of(rank + 1, round) && best.index == round);
    }
    EACH(i, 2) MPI_Request_free(&requests[i]);

    int in[2 * MOST_RANKS], twos[MOST_RANKS], at[MOST_RANKS];
    EACH(peer, ranks) twos[peer] = 2, at[peer] = 2 * peer;
    MPI_Allgatherv_init(&value, 1, MPI_INT, in, twos, at, MPI_INT, comm, MPI_INFO_NULL, requests);
    value = rank;
    HALF_FILLED((MPI_Start(requests), MPI_Wait(requests, MPI_STATUS_IGNORE)), ranks, peer);
    MPI_Request_free(requests);
}
#endif

#define CASE(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} CASES[] = {
    // These two come first, since they measure the peak of memory.
    CASE(communicators_cost_nothing),
    CASE(datatypes_are_not_copied),
    CASE(generous_counts),
    CASE(long_generous_broadcast),
    CASE(truncation),
    CASE(empty_calls_of_one_rank),
    CASE(root_runs_ahead),
    CASE(threads_wait_for_each_other),
    CASE(overlapping_communicators),
    CASE(fortran_kinds),
    CASE(empty_block_at_address_one),
    CASE(bad_arguments),
    CASE(nobody_waits_needlessly),
    CASE(lapses_of_the_root),
    CASE(user_operations),
    CASE(user_operations_with_requests),
    CASE(operation_on_whole_vectors),
    CASE(wide_and_short_floats),
    CASE(neighbors),
    CASE(immediate_calls),
    CASE(progress_while_computing),
#if HAS_MPI_4_CALLS
    CASE(persistent_calls),
#endif
};

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    REQUIRE(provided == MPI_THREAD_MULTIPLE && ranks >= 2 && ranks <= MOST_RANKS);
    last = ranks - 1;
    for (int argument = 1; argument < argc; argument++) {
        EACH(i, LENGTH(CASES)) {
            if (strcmp(argv[argument], CASES[i].name) != 0 && strcmp(argv[argument], "all") != 0) continue;
            MPI_Comm_dup(WORLD, &comm);
            MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
            CASES[i].run();
            MPI_Comm_free(&comm);
            MPI_Barrier(WORLD);
            if (rank == 0) printf("passed %s\n", CASES[i].name), fflush(stdout);
        }
    }
    if (rank == 0) puts("all passed");
    MPI_Finalize();
    return 0;
}
