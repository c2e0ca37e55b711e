// Checks what MPI promises of a transport, on any even number of ranks. Ranks work in pairs, 0 with 1 and
// so on, except in the wildcard, collective and window checks.
//
//     conformance [CHECK...]        the default is every check but "threads"
//
// Rank 0 prints "passed CHECK" for each. "threads" asks for MPI_THREAD_MULTIPLE, so it runs in a job of its own.
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define REQUIRE(condition) ((condition) ? (void)0 : fail(#condition, __func__, __LINE__))

enum { LONGEST = (4 << 20) + 1, GUARD = 0xa5 };
// One size for each protocol: inline, eager, and rendezvous.
static const int SIZES[] = {8, 3000, 40000, 1 << 20};
static int rank, ranks, partner, leads;

static void fail(const char *condition, const char *check, int line) {
    fprintf(stderr, "rank %d: %s, line %d: %s is false\n", rank, check, line, condition);
    MPI_Abort(WORLD, 3);
}

// The pattern repeats at no power of two, so a misplaced fragment shows.
static unsigned char byte_of(int seed, int at) { return seed * 31 + at % 251 + at / 65521; }

static unsigned char *blank(int size) {
    unsigned char *bytes = malloc(size + 1);
    REQUIRE(bytes);
    return memset(bytes, GUARD, size + 1);
}

static unsigned char *filled(int size, int seed) {
    unsigned char *bytes = blank(size);
    for (int i = 0; i < size; i++) bytes[i] = byte_of(seed, i);
    return bytes;
}

// Checks the pattern and the byte after it, and frees the buffer.
static void consume(unsigned char *bytes, int size, int seed) {
    for (int i = 0; i < size; i++) REQUIRE(bytes[i] == byte_of(seed, i));
    REQUIRE(bytes[size] == GUARD);
    free(bytes);
}

static int count_of(const MPI_Status *status) {
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return count;
}

static void send_pattern(int size, int seed, int to, int tag, MPI_Comm comm) {
    unsigned char *bytes = filled(size, seed);
    MPI_Send(bytes, size, MPI_BYTE, to, tag, comm);
    free(bytes);
}

static MPI_Status receive_pattern(int size, int seed, int from, int tag, MPI_Comm comm) {
    MPI_Status status;
    unsigned char *bytes = blank(size);
    MPI_Recv(bytes, size, MPI_BYTE, from, tag, comm, &status);
    REQUIRE(count_of(&status) == size);
    consume(bytes, size, seed);
    return status;
}

// Messages do not overtake, so whatever `peer` sent before this has arrived.
static void meet(int peer) {
    MPI_Sendrecv(NULL, 0, MPI_BYTE, peer, 9999, NULL, 0, MPI_BYTE, peer, 9999, WORLD, MPI_STATUS_IGNORE);
}

// Both ways at once: first into a receive that waits, then ahead of its receive.
static void exchange(int peer, int size) {
    MPI_Request request;
    unsigned char *in = blank(size), *out = filled(size, size + rank);
    MPI_Irecv(in, size, MPI_BYTE, peer, 1, WORLD, &request);
    meet(peer);
    MPI_Send(out, size, MPI_BYTE, peer, 1, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    consume(in, size, size + peer);

    MPI_Isend(out, size, MPI_BYTE, peer, 2, WORLD, &request);
    meet(peer);
    receive_pattern(size, size + peer, peer, 2, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    free(out);
}

// A protocol boundary is a power of two, perhaps less a header. Those of up to 64 bytes are straddled.
static void sizes(void) {
    for (int size = 0; size <= 300; size++) exchange(partner, size);
    for (int power = 512; power < LONGEST; power *= 2)
        for (int header = 0; header <= (power <= 256 << 10 ? 64 : 0); header += 8)
            for (int step = -1; step <= 1; step++) exchange(partner, power - header + step);
}

static void self(void) {
    for (int i = 0; i < LENGTH(SIZES); i++) exchange(rank, SIZES[i]);
}

// Short messages stay behind the long ones sent before them.
static void ordering(void) {
    enum { MESSAGES = 48 };
    MPI_Request requests[MESSAGES];
    unsigned char *out[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        int size = SIZES[i * 3 % LENGTH(SIZES)];
        out[i] = filled(size, i);
        MPI_Isend(out[i], size, MPI_BYTE, partner, i % 3, WORLD, &requests[i]);
    }
    for (int i = 0; i < MESSAGES; i++) {
        int source = i % 2 ? partner : MPI_ANY_SOURCE;
        REQUIRE(receive_pattern(SIZES[i * 3 % LENGTH(SIZES)], i, source, MPI_ANY_TAG, WORLD).MPI_TAG == i % 3);
    }
    MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < MESSAGES; i++) free(out[i]);
}

// The receiver wants the last message first.
static void backlog(void) {
    enum { MESSAGES = 20000 };
    static MPI_Request requests[MESSAGES];
    static int values[MESSAGES];
    for (int tag = 0; tag < MESSAGES && leads; tag++) {
        values[tag] = ~tag;
        MPI_Isend(&values[tag], 1, MPI_INT, partner, tag, WORLD, &requests[tag]);
    }
    if (leads) MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < MESSAGES && !leads; i++) {
        int tag = (i + MESSAGES - 1) % MESSAGES;
        MPI_Recv(&values[tag], 1, MPI_INT, partner, tag, WORLD, MPI_STATUS_IGNORE);
        REQUIRE(values[tag] == ~tag);
    }
}

static void wildcards(void) {
    enum { EACH = 50 };
    for (int i = 0; i < EACH && rank != 0; i++) MPI_Send((int[]){rank, i}, 2, MPI_INT, 0, i, WORLD);
    int *next = calloc(ranks, sizeof *next);
    for (int i = 0; i < EACH * (ranks - 1) && rank == 0; i++) {
        int message[2];
        MPI_Status status;
        MPI_Recv(message, 2, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        REQUIRE(status.MPI_SOURCE == message[0] && status.MPI_TAG == message[1]);
        REQUIRE(message[1] == next[message[0]]++);
    }
    free(next);
}

// A wildcard takes nothing from another communicator.
static void communicators(void) {
    MPI_Comm other;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &other);
    unsigned char *out = filled(8, 1);
    MPI_Isend(out, 8, MPI_BYTE, partner, 0, other, &request);
    if (leads) send_pattern(8, 2, partner, 0, WORLD);
    else receive_pattern(8, 2, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD);
    receive_pattern(8, 1, MPI_ANY_SOURCE, MPI_ANY_TAG, other);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Comm_free(&other);
    free(out);
}

static void probe(void) {
    for (int i = 0; i < LENGTH(SIZES); i++) {
        int size = SIZES[i], found;
        if (leads) {
            send_pattern(size, 1, partner, 5, WORLD);
            send_pattern(size, 2, partner, 6, WORLD);
            continue;
        }
        MPI_Status status;
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        REQUIRE(status.MPI_SOURCE == partner && status.MPI_TAG == 5 && count_of(&status) == size);
        MPI_Iprobe(partner, 7, WORLD, &found, &status);
        REQUIRE(!found);
        receive_pattern(size, 1, partner, 5, WORLD);

        MPI_Message message;
        MPI_Mprobe(partner, 6, WORLD, &message, &status);
        REQUIRE(count_of(&status) == size);
        unsigned char *in = blank(size);
        MPI_Mrecv(in, size, MPI_BYTE, &message, &status);
        REQUIRE(status.MPI_SOURCE == partner && status.MPI_TAG == 6);
        consume(in, size, 2);
    }
}

// A message that MPI_Mprobe took is hidden from later receives.
static void claim(void) {
    MPI_Request requests[2];
    MPI_Message message;
    unsigned char *first = filled(8, 1), *second = filled(8, 2), *in = blank(8);
    MPI_Isend(first, 8, MPI_BYTE, partner, 0, WORLD, &requests[0]);
    MPI_Isend(second, 8, MPI_BYTE, partner, 0, WORLD, &requests[1]);
    MPI_Mprobe(partner, 0, WORLD, &message, MPI_STATUS_IGNORE);
    receive_pattern(8, 2, partner, 0, WORLD);
    MPI_Mrecv(in, 8, MPI_BYTE, &message, MPI_STATUS_IGNORE);
    consume(in, 8, 1);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    free(first);
    free(second);
}

static void cancel(void) {
    int cancelled, value = -1;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&value, 1, MPI_INT, partner, 8, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    REQUIRE(cancelled);
    meet(partner);
    if (leads) send_pattern(4, 8, partner, 8, WORLD);
    else receive_pattern(4, 8, partner, 8, WORLD);
    REQUIRE(value == -1);
}

static void ssend(void) {
    for (int i = 0; i < LENGTH(SIZES); i++) {
        int size = SIZES[i], done;
        MPI_Request request;
        unsigned char *out = filled(size, i);
        MPI_Issend(out, size, MPI_BYTE, partner, 3, WORLD, &request);
        meet(partner);
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        REQUIRE(!done);
        meet(partner);
        receive_pattern(size, i, partner, 3, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        free(out);
    }
}

// The receive fails, nothing is written past its buffer, and the next message is unharmed.
static void truncation(void) {
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    for (int i = 0; i < LENGTH(SIZES); i++) {
        int size = SIZES[i], class;
        if (leads) {
            send_pattern(size, i, partner, 0, comm);
            send_pattern(size, i + 1, partner, 0, comm);
            continue;
        }
        unsigned char *in = blank(size);
        MPI_Error_class(MPI_Recv(in, size / 2, MPI_BYTE, partner, 0, comm, MPI_STATUS_IGNORE), &class);
        REQUIRE(class == MPI_ERR_TRUNCATE);
        for (int at = size / 2; at <= size; at++) REQUIRE(in[at] == GUARD);
        free(in);
        receive_pattern(size, i + 1, partner, 0, comm);
    }
    MPI_Comm_free(&comm);
}

static void datatypes(void) {
    enum { BLOCKS = 30000 };
    static int out[2 * BLOCKS], in[2 * BLOCKS];
    MPI_Datatype every_other;
    MPI_Type_vector(BLOCKS, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    for (int i = 0; i < 2 * BLOCKS; i++) out[i] = i + rank;
    MPI_Sendrecv(out, 1, every_other, partner, 0, in + 1, 1, every_other, partner, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < 2 * BLOCKS; i += 2) REQUIRE(in[i] == 0 && in[i + 1] == i + partner);
    MPI_Type_free(&every_other);
}

static void collectives(void) {
    for (int i = 0; i < LENGTH(SIZES); i++) {
        int size = SIZES[i], root = i % ranks, words = size / sizeof(int);
        unsigned char *bytes = rank == root ? filled(size, i) : blank(size);
        MPI_Bcast(bytes, size, MPI_BYTE, root, WORLD);
        consume(bytes, size, i);

        int *out = (int *)blank(size * ranks), *in = (int *)blank(size * ranks);
        for (int at = 0; at < words * ranks; at++) out[at] = at + rank;
        MPI_Allreduce(out, in, words, MPI_INT, MPI_SUM, WORLD);
        for (int at = 0; at < words; at++) REQUIRE(in[at] == at * ranks + ranks * (ranks - 1) / 2);
        MPI_Alltoall(out, words, MPI_INT, in, words, MPI_INT, WORLD);
        for (int at = 0; at < words * ranks; at++) REQUIRE(in[at] == rank * words + at % words + at / words);
        MPI_Request request;
        MPI_Iallgather(out, words, MPI_INT, in, words, MPI_INT, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int at = 0; at < words * ranks; at++) REQUIRE(in[at] == at % words + at / words);
        free(out);
        free(in);
    }
}

// Slot 0 of each window takes a put; slot 1 of rank 0's is a counter.
static void use_window(MPI_Win window, long *slots) {
    long mine = rank, one = 1, seen;
    slots[0] = slots[1] = 0;
    MPI_Win_fence(0, window);
    MPI_Put(&mine, 1, MPI_LONG, (rank + 1) % ranks, 0, 1, MPI_LONG, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    REQUIRE(slots[0] == (rank + ranks - 1) % ranks);

    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Fetch_and_op(&one, &seen, MPI_LONG, 0, 1, MPI_SUM, window);
    MPI_Win_unlock(0, window);
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Get(&seen, 1, MPI_LONG, 0, 1, 1, MPI_LONG, window);
    MPI_Win_unlock(0, window);
    REQUIRE(seen == ranks);
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
}

static void windows(void) {
    _Alignas(64) long own[2];
    long *allocated;
    MPI_Win window;
    MPI_Win_create(own, sizeof own, sizeof *own, MPI_INFO_NULL, WORLD, &window);
    use_window(window, own);
    MPI_Win_allocate(sizeof own, sizeof *own, MPI_INFO_NULL, WORLD, &allocated, &window);
    use_window(window, allocated);
}

static void shared_windows(void) {
    MPI_Comm node;
    MPI_Win window;
    MPI_Aint size;
    int *mine, *first, place, neighbours, unit;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &place);
    MPI_Comm_size(node, &neighbours);
    MPI_Win_allocate_shared(sizeof *mine, sizeof *mine, MPI_INFO_NULL, node, &mine, &window);
    MPI_Win_shared_query(window, 0, &size, &unit, &first);
    *mine = place + 1;
    MPI_Win_fence(0, window);
    for (int i = 0; i < neighbours; i++) REQUIRE(first[i] == i + 1);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    MPI_Comm_free(&node);
}

static void *converse(void *argument) {
    int tag = *(int *)argument;
    for (int turn = 0; turn < 40; turn++) {
        int size = SIZES[turn / 2 % LENGTH(SIZES)];
        if (turn % 2 == leads) send_pattern(size, turn + tag, partner, tag, WORLD);
        else receive_pattern(size, turn + tag, partner, tag, WORLD);
    }
    return NULL;
}

static void threads(void) {
    int tags[] = {1, 2, 3}, level;
    pthread_t workers[LENGTH(tags)];
    MPI_Query_thread(&level);
    REQUIRE(level == MPI_THREAD_MULTIPLE);
    for (int i = 0; i < LENGTH(tags); i++) REQUIRE(pthread_create(&workers[i], NULL, converse, &tags[i]) == 0);
    for (int i = 0; i < LENGTH(tags); i++) pthread_join(workers[i], NULL);
}

#define CHECK(function) {#function, function}
static const struct {
    const char *name;
    void (*run)(void);
} CHECKS[] = {
    CHECK(sizes), CHECK(self), CHECK(ordering), CHECK(backlog), CHECK(wildcards), CHECK(communicators),
    CHECK(probe), CHECK(claim), CHECK(cancel), CHECK(ssend), CHECK(truncation), CHECK(datatypes),
    CHECK(collectives), CHECK(windows), CHECK(shared_windows), CHECK(threads),
};

static int is_named(const char *check, char **arguments) {
    while (*arguments && strcmp(*arguments, check) != 0) arguments++;
    return *arguments != NULL;
}

int main(int argc, char **argv) {
    int provided, passed = 0;
    MPI_Init_thread(NULL, NULL, is_named("threads", argv + 1) ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    REQUIRE(ranks % 2 == 0);
    partner = rank ^ 1;
    leads = rank < partner;

    for (int i = 0; i < LENGTH(CHECKS); i++) {
        if (argc > 1 ? !is_named(CHECKS[i].name, argv + 1) : CHECKS[i].run == threads) continue;
        CHECKS[i].run();
        MPI_Barrier(WORLD);
        if (rank == 0) printf("passed %s\n", CHECKS[i].name);
        fflush(stdout);
        passed++;
    }
    REQUIRE(argc == 1 || passed == argc - 1);
    if (rank == 0) puts("all passed");
    MPI_Finalize();
    return 0;
}
