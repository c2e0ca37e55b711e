// Collectives as real programs use them, within the standard or not. Open MPI alone gives the same values.
//
//     collective_cases CASE...        on two to eight ranks; rank 0 prints "passed CASE" for each
#include <pthread.h>
#include <sys/resource.h>

#include "check.h"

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
    EACH(round, 300) {
        int value = rank + round;
        add_up(parts[round % 3]);
        MPI_Bcast(&value, 1, MPI_INT, 0, parts[2]);
        REQUIRE(value == last + round);
    }
    EACH(i, 3) MPI_Comm_free(&parts[i]);
}

static void communicators_cost_nothing(void) {
    enum { COMMUNICATORS = 1000, LONG_USERS = 20 };
    static MPI_Comm copies[COMMUNICATORS];
    char *bytes = memset(malloc(4 * MIB), 1, 4 * MIB);
    EACH(i, COMMUNICATORS) MPI_Comm_dup(comm, &copies[i]);
    // This touches whatever memory all communicators share.
    EACH(i, 3) MPI_Bcast(bytes, 4 * MIB, MPI_BYTE, 0, comm);
    EACH(i, 200) add_up(comm);
    long kib = peak_kib();
    int mapped = mappings();
    EACH(i, COMMUNICATORS) add_up(copies[i]);
    EACH(i, LONG_USERS) MPI_Bcast(bytes, 4 * MIB, MPI_BYTE, 0, copies[i]);
    // A connection may be opened meanwhile.
    REQUIRE(peak_kib() - kib < 4 * COMMUNICATORS + 4096 && mappings() - mapped <= 4 * ranks);
    EACH(i, COMMUNICATORS) MPI_Comm_free(&copies[i]);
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

#define CASE(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} CASES[] = {
    // These two come first, since they measure the peak of memory.
    CASE(communicators_cost_nothing),
    CASE(datatypes_are_not_copied),
    CASE(generous_counts),
    CASE(truncation),
    CASE(empty_calls_of_one_rank),
    CASE(root_runs_ahead),
    CASE(threads_wait_for_each_other),
    CASE(overlapping_communicators),
    CASE(fortran_kinds),
    CASE(empty_block_at_address_one),
    CASE(bad_arguments),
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
