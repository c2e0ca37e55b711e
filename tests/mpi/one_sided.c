// Checks MPI's one-sided operations on any number of ranks. Each rank works on the next one's window.
//
//     one_sided [CHECK...]        the default is every check
//
// Rank 0 prints "passed CHECK" for each. Windows are the program's own memory, so no MPI can bypass its transport.
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define REQUIRE(condition) ((condition) ? (void)0 : fail(#condition, __func__, __LINE__))

enum { WORDS = 1 << 16, TURNS = 20 };
static const int COUNTS[] = {1, 5, 600, WORDS};
static int rank, ranks, next, previous;
static _Alignas(64) long exposed[WORDS], mine[WORDS], fetched[WORDS];
static MPI_Win window;

static void fail(const char *condition, const char *check, int line) {
    fprintf(stderr, "rank %d: %s, line %d: %s is false\n", rank, check, line, condition);
    MPI_Abort(WORLD, 3);
}

static long word_of(int owner, int count, int at) { return (long)owner << 40 | (long)count << 20 | at; }

static void fill(int count) {
    for (int i = 0; i < count; i++) mine[i] = word_of(rank, count, i);
}

static void fences(void) {
    for (int size = 0; size < LENGTH(COUNTS); size++) {
        int count = COUNTS[size];
        fill(count);
        MPI_Win_fence(0, window);
        MPI_Put(mine, count, MPI_LONG, next, 0, count, MPI_LONG, window);
        MPI_Win_fence(0, window);
        MPI_Get(fetched, count, MPI_LONG, next, 0, count, MPI_LONG, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        for (int i = 0; i < count; i++) REQUIRE(exposed[i] == word_of(previous, count, i) && fetched[i] == mine[i]);
        REQUIRE(count == WORDS || exposed[count] == 0);
    }
}

// Every third word, between post and wait.
static void strides(void) {
    MPI_Group world, origin, target;
    MPI_Datatype thirds;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &previous, &origin);
    MPI_Group_incl(world, 1, &next, &target);
    MPI_Type_vector(100, 1, 3, MPI_LONG, &thirds);
    MPI_Type_commit(&thirds);
    fill(100);
    MPI_Win_post(origin, 0, window);
    MPI_Win_start(target, 0, window);
    MPI_Put(mine, 100, MPI_LONG, next, 0, 1, thirds, window);
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    for (int i = 0; i < 300; i++) REQUIRE(exposed[i] == (i % 3 ? 0 : word_of(previous, 100, i / 3)));
    MPI_Type_free(&thirds);
}

// An exclusive lock makes a get, an addition and a put one step.
static void locks(void) {
    for (int turn = 0; turn < TURNS; turn++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(fetched, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window);
        MPI_Win_flush(0, window);
        fetched[0]++;
        MPI_Put(fetched, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(WORLD);
    REQUIRE(rank != 0 || exposed[0] == TURNS * ranks);
}

static void atomics(void) {
    long one = 1, zero = 0, ticket = rank + 1, before, sum = 0, winners;
    MPI_Win_lock_all(0, window);
    for (int turn = 0; turn < TURNS; turn++) {
        MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
        sum += before;
    }
    // Open MPI 4.1.4 crashes, on any transport, if a rank does this to itself.
    if (rank != 0) MPI_Compare_and_swap(&ticket, &zero, &before, MPI_LONG, 0, 1, window);
    fill(3000);
    MPI_Accumulate(mine, 1, MPI_LONG, 0, 2, 1, MPI_LONG, MPI_MAX, window);
    MPI_Accumulate(mine + 1, 2999, MPI_LONG, 0, 3, 2999, MPI_LONG, MPI_MAX, window);
    MPI_Win_flush(0, window);
    winners = rank != 0 && before == 0;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &winners, 1, MPI_LONG, MPI_SUM, WORLD);
    MPI_Get_accumulate(NULL, 0, MPI_LONG, fetched, 3000, MPI_LONG, 0, 2, 3000, MPI_LONG, MPI_NO_OP, window);
    MPI_Win_unlock_all(window);
    REQUIRE(sum == TURNS * ranks * (TURNS * ranks - 1) / 2 && winners == 1);
    for (int i = 0; i < 3000; i++) REQUIRE(fetched[i] == word_of(ranks - 1, 3000, i));
}

static void dynamic(void) {
    MPI_Win attached;
    MPI_Aint here, there;
    long *memory = calloc(600, sizeof *memory);
    REQUIRE(memory);
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &attached);
    MPI_Win_attach(attached, memory, 600 * sizeof *memory);
    MPI_Get_address(memory, &here);
    MPI_Sendrecv(&here, 1, MPI_AINT, previous, 0, &there, 1, MPI_AINT, next, 0, WORLD, MPI_STATUS_IGNORE);
    fill(600);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, attached);
    MPI_Put(mine, 600, MPI_LONG, next, there, 600, MPI_LONG, attached);
    MPI_Win_unlock(next, attached);
    MPI_Barrier(WORLD);
    for (int i = 0; i < 600; i++) REQUIRE(memory[i] == word_of(previous, 600, i));
    MPI_Win_detach(attached, memory);
    MPI_Win_free(&attached);
    free(memory);
}

// Rank 1 makes no call until a second put has come, which leaves only when the first has been flushed.
static void busy_target(void) {
    long one = 1;
    MPI_Win_lock_all(0, window);
    MPI_Barrier(WORLD);
    for (int word = 0; word < 2 && rank == 0; word++) {
        MPI_Put(&one, 1, MPI_LONG, 1, word, 1, MPI_LONG, window);
        MPI_Win_flush(1, window);
    }
    while (rank == 1 && atomic_load((atomic_long *)&exposed[1]) == 0) {}
    REQUIRE(rank != 1 || exposed[0] == 1);
    MPI_Win_unlock_all(window);
}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*run)(void);
    } checks[] = {{"fences", fences},   {"strides", strides}, {"locks", locks},
                  {"atomics", atomics}, {"dynamic", dynamic}, {"busy_target", busy_target}};
    int passed = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    REQUIRE(ranks > 1);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    MPI_Win_create(exposed, sizeof exposed, sizeof *exposed, MPI_INFO_NULL, WORLD, &window);
    for (int i = 0; i < LENGTH(checks); i++) {
        int wanted = argc == 1;
        for (int named = 1; named < argc; named++) wanted |= strcmp(argv[named], checks[i].name) == 0;
        if (!wanted) continue;
        memset(exposed, 0, sizeof exposed);
        MPI_Barrier(WORLD);
        checks[i].run();
        MPI_Barrier(WORLD);
        if (rank == 0) printf("passed %s\n", checks[i].name);
        fflush(stdout);
        passed++;
    }
    REQUIRE(argc == 1 || passed == argc - 1);
    MPI_Win_free(&window);
    if (rank == 0) puts("all passed");
    MPI_Finalize();
    return 0;
}
