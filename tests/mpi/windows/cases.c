#include "windows.h"
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { TURNS = 20, ROW = 3000 };

struct counters {
    long tickets, swapped, locked, copy;
    long double sum;
    int row[ROW];
};

#define AT(field) place(window, 0, offsetof(struct counters, field))

// Makes `TURNS` additions to each counter of rank 0, but for those that need a lock of their own.
static void *add_atomically(void *argument) {
    const struct window *window = argument;
    MPI_Win handle = window->handle;
    long one = 1, ticket, last_ticket = -1, seen = 0, expected, next;
    long double half = 0.5;
    int ones[ROW];
    for (int i = 0; i < ROW; i++) ones[i] = 1;
    for (int turn = 0; turn < TURNS; turn++) {
        MPI_Accumulate(ones, ROW, MPI_INT, 0, AT(row), ROW, MPI_INT, MPI_SUM, handle);
        MPI_Accumulate(&half, 1, MPI_LONG_DOUBLE, 0, AT(sum), 1, MPI_LONG_DOUBLE, MPI_SUM, handle);
        MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, AT(tickets), MPI_SUM, handle);
        do {
            expected = seen, next = seen + 1;
            // Programs often give one buffer for both.
            MPI_Compare_and_swap(&next, &seen, &seen, MPI_LONG, 0, AT(swapped), handle);
            MPI_Win_flush(0, handle);
        } while (seen != expected);
        REQUIRE(ticket > last_ticket);
        last_ticket = ticket;
    }
    return NULL;
}

static void check_sums(const struct window *window, int adders) {
    const struct counters *counters = (void *)window->memory;
    MPI_Barrier(window->comm);
    if (window->rank != 0) return;
    REQUIRE(counters->tickets == adders * TURNS && counters->swapped == adders * TURNS);
    REQUIRE(counters->sum == 0.5 * adders * TURNS);
    for (int i = 0; i < ROW; i++) REQUIRE(counters->row[i] == adders * TURNS);
}

void contend(MPI_Comm comm, enum flavor flavor) {
    struct window opened = open_window(comm, flavor, sizeof(struct counters), 1), *window = &opened;
    MPI_Win handle = window->handle;
    long pair[2];
    MPI_Win_lock_all(0, handle);
    add_atomically(window);
    MPI_Win_unlock_all(handle);
    // A writer changes two words in two steps, and no reader may see them differ.
    for (int turn = 0; turn < 2 * TURNS; turn++) {
        MPI_Win_lock(turn % 2 ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, 0, 0, handle);
        MPI_Get(pair, 2, MPI_LONG, 0, AT(locked), 2, MPI_LONG, handle);
        MPI_Win_flush(0, handle);
        REQUIRE(pair[0]++ == pair[1]);
        if (turn % 2) {
            MPI_Put(pair, 1, MPI_LONG, 0, AT(locked), 1, MPI_LONG, handle);
            MPI_Win_flush(0, handle);
            MPI_Put(pair, 1, MPI_LONG, 0, AT(copy), 1, MPI_LONG, handle);
        }
        MPI_Win_unlock(0, handle);
    }
    check_sums(window, window->ranks);
    REQUIRE(window->rank != 0 || ((struct counters *)window->memory)->locked == window->ranks * TURNS);
    close_window(window);
}

static void threads_on_one(enum flavor flavor) {
    struct window window = open_window(WORLD, flavor, sizeof(struct counters), 1);
    pthread_t threads[3];
    MPI_Win_lock_all(0, window.handle);
    for (int i = 0; i < LENGTH(threads); i++) REQUIRE(pthread_create(&threads[i], NULL, add_atomically, &window) == 0);
    for (int i = 0; i < LENGTH(threads); i++) REQUIRE(pthread_join(threads[i], NULL) == 0);
    MPI_Win_unlock_all(window.handle);
    check_sums(&window, LENGTH(threads) * window.ranks);
    close_window(&window);
}

// Rank 1 makes an epoch on rank 0 with every kind of operation, and its last put sets `copy`.
static void work_on_rank_0(const struct window *window) {
    long one = 1;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window->handle);
    add_atomically((void *)window);
    MPI_Put(&one, 1, MPI_LONG, 0, AT(copy), 1, MPI_LONG, window->handle);
    MPI_Win_unlock(0, window->handle);
}

static void computing_target(enum flavor flavor) {
    struct window window = open_window(WORLD, flavor, sizeof(struct counters), 1);
    if (window.rank == 1) work_on_rank_0(&window);
    while (window.rank == 0 && atomic_load((atomic_long *)&((struct counters *)window.memory)->copy) == 0) {}
    check_sums(&window, 1);
    close_window(&window);
}

static bool is_stopped(int pid) {
    char path[32], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    REQUIRE(file && fscanf(file, "%*d %*s %c", &state) == 1 && fclose(file) == 0);
    return state == 'T';
}

// Not even a thread of the target's runs.
static void stopped_target(enum flavor flavor) {
    struct window window = open_window(WORLD, flavor, sizeof(struct counters), 1);
    int pid = getpid();
    MPI_Bcast(&pid, 1, MPI_INT, 0, WORLD);
    if (window.rank == 0) raise(SIGSTOP);
    if (window.rank == 1) {
        while (!is_stopped(pid)) usleep(1000);
        work_on_rank_0(&window);
        kill(pid, SIGCONT);
    }
    check_sums(&window, 1);
    close_window(&window);
}

static void flush_each_operation(const struct window *window) {
    MPI_Win handle = window->handle;
    MPI_Aint at = place(window, 0, 0);
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, handle);
    for (long turn = 0; turn < 500; turn++) {
        long pair[2] = {turn, -turn}, doubled = 2 * turn, three = 3, earlier[2], found[2];
        MPI_Put(pair, 2, MPI_LONG, 0, at, 2, MPI_LONG, handle);
        MPI_Win_flush(0, handle);
        MPI_Fetch_and_op(&turn, &earlier[0], MPI_LONG, 0, at, MPI_SUM, handle);
        MPI_Win_flush(0, handle);
        MPI_Compare_and_swap(&three, &doubled, &earlier[1], MPI_LONG, 0, at, handle);
        MPI_Win_flush(0, handle);
        MPI_Get(found, 2, MPI_LONG, 0, at, 2, MPI_LONG, handle);
        MPI_Win_flush(0, handle);
        REQUIRE(earlier[0] == turn && earlier[1] == doubled && found[0] == three && found[1] == -turn);
    }
    MPI_Win_unlock(0, handle);
}

// `longs` is a copy of rank 0's memory.
static void add_long_and_strided(const struct window *window, const long *longs) {
    enum { COUNT = 20000, STRIDE = 3, ROUNDS = 5 };
    static long found[COUNT];
    MPI_Aint at = place(window, 0, 0);
    MPI_Datatype strided;
    MPI_Type_vector(COUNT, 1, STRIDE, MPI_LONG, &strided);
    MPI_Type_commit(&strided);
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window->handle);
    for (int round = 1; round <= ROUNDS; round++) {
        MPI_Accumulate(longs, COUNT * STRIDE, MPI_LONG, 0, at, COUNT * STRIDE, MPI_LONG, MPI_SUM, window->handle);
        MPI_Get_accumulate(longs, COUNT, MPI_LONG, found, COUNT, MPI_LONG, 0, at, 1, strided, MPI_SUM, window->handle);
        MPI_Win_flush(0, window->handle);
        for (int i = 0; i < COUNT; i++) REQUIRE(found[i] == (round + 1) * longs[STRIDE * i] + (round - 1) * longs[i]);
    }
    MPI_Win_unlock(0, window->handle);
    MPI_Type_free(&strided);
}

// Rank 0 waits in a barrier for long enough to notice that it is being worked on.
static void waiting_target(enum flavor flavor) {
    enum { LONGS = 700000, EPOCHS = 10 };
    struct window window = open_window(WORLD, flavor, LONGS * sizeof(long), 1);
    long *longs = malloc(LONGS * sizeof(long));
    REQUIRE(longs);
    for (int epoch = 0; epoch < EPOCHS && window.rank == 1; epoch++) work_on_rank_0(&window);
    check_sums(&window, EPOCHS);
    MPI_Barrier(WORLD);
    if (window.rank == 1) flush_each_operation(&window);
    for (int epoch = 0; epoch < 4 && window.rank == 1; epoch++) {
        for (int i = 0; i < LONGS; i++) longs[i] = epoch + i;
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window.handle);
        MPI_Put(longs, LONGS, MPI_LONG, 0, place(&window, 0, 0), LONGS, MPI_LONG, window.handle);
        MPI_Win_flush(0, window.handle);
        memset(longs, 0, LONGS * sizeof(long));
        MPI_Get(longs, LONGS, MPI_LONG, 0, place(&window, 0, 0), LONGS, MPI_LONG, window.handle);
        MPI_Win_unlock(0, window.handle);
        for (int i = 0; i < LONGS; i++) REQUIRE(longs[i] == epoch + i);
    }
    if (window.rank == 1) add_long_and_strided(&window, longs);
    free(longs);
    close_window(&window);
}

// Both ranks work at once, so short operations change their way on the go. They must keep their order.
static void bursts(enum flavor flavor) {
    enum { BURST = 3000 };
    struct window window = open_window(WORLD, flavor, sizeof(int), 1);
    int numbers[BURST], earlier[BURST], other = !window.rank;
    MPI_Win_lock(MPI_LOCK_SHARED, other, 0, window.handle);
    for (int i = 0; i < BURST; i++) {
        numbers[i] = i + 1;
        MPI_Fetch_and_op(&numbers[i], &earlier[i], MPI_INT, other, window.starts[other], MPI_REPLACE, window.handle);
    }
    MPI_Win_unlock(other, window.handle);
    for (int i = 0; i < BURST; i++) REQUIRE(earlier[i] == i);
    close_window(&window);
}

static int read_size(MPI_Win handle, int key, void *size, void *unused) {
    MPI_Aint *attribute;
    int found;
    (void)key, (void)unused;
    MPI_Win_get_attr(handle, MPI_WIN_SIZE, &attribute, &found);
    *(MPI_Aint *)size = *attribute;
    return MPI_SUCCESS;
}

static void attributes(enum flavor flavor) {
    const int flavors[] = {MPI_WIN_FLAVOR_CREATE, MPI_WIN_FLAVOR_ALLOCATE, MPI_WIN_FLAVOR_DYNAMIC};
    struct window window = open_window(WORLD, flavor, 200, 8);
    int *number, found, status;
    MPI_Aint *size;
    void *base;
    MPI_Win_get_attr(window.handle, MPI_WIN_CREATE_FLAVOR, &number, &found);
    REQUIRE(found && *number == flavors[flavor]);
    MPI_Win_get_attr(window.handle, MPI_WIN_DISP_UNIT, &number, &found);
    REQUIRE(found && *number == window.unit);
    MPI_Win_get_attr(window.handle, MPI_WIN_BASE, &base, &found);
    REQUIRE(found && base == (flavor == DYNAMIC ? MPI_BOTTOM : window.memory));
    MPI_Win_get_attr(window.handle, MPI_WIN_SIZE, &size, &found);
    REQUIRE(found && *size == (flavor == DYNAMIC ? 0 : 200));
    MPI_Group group, world;
    MPI_Win_get_group(window.handle, &group);
    MPI_Comm_group(WORLD, &world);
    MPI_Group_compare(group, world, &status);
    REQUIRE(status == MPI_IDENT);
    MPI_Group_free(&group);
    MPI_Group_free(&world);
    int key;
    MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, read_size, &key, NULL);
    MPI_Aint size_when_freed = -1;
    MPI_Win_set_attr(window.handle, key, &size_when_freed);
    MPI_Win_fence(0, window.handle);
    MPI_Put("\t", 1, MPI_CHAR, !window.rank, place(&window, !window.rank, 192), 1, MPI_CHAR, window.handle);
    MPI_Win_fence(0, window.handle);
    if (fork() == 0) _exit(window.memory[192]);
    REQUIRE(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) == '\t');
    close_window(&window);
    REQUIRE(size_when_freed == (flavor == DYNAMIC ? 0 : 200));
}

// Lines that name Hawser's shared memory.
static int count_segments(void) {
    char line[512];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    REQUIRE(maps);
    while (fgets(line, sizeof line, maps)) count += strstr(line, "memfd:hawser") != NULL;
    fclose(maps);
    return count;
}

// Each rank's size differs. The last is too large for the memory that windows have in common, but only at rank 1.
static void many_windows(enum flavor flavor) {
    enum { WINDOWS = 40, LARGE = 16 << 20 };
    struct window windows[WINDOWS], first = open_window(WORLD, flavor, 8, 1);
    int rank = first.rank, segments = count_segments();
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < WINDOWS; i++) {
            MPI_Aint size = i == WINDOWS - 1 && rank == 1 ? LARGE : i == 0 ? 300000 : 1000 * i + rank;
            REQUIRE(i < WINDOWS - 1 || count_segments() <= segments);
            windows[i] = open_window(WORLD, flavor, size, 1);
            memset(windows[i].memory, i + 1, size);
        }
        for (int i = 0; i < WINDOWS; i++) {
            char found = 0;
            MPI_Win_fence(0, windows[i].handle);
            MPI_Get(&found, 1, MPI_CHAR, !rank, place(&windows[i], !rank, 999), 1, MPI_CHAR, windows[i].handle);
            MPI_Win_fence(0, windows[i].handle);
            REQUIRE(found == i + 1);
        }
        for (int i = 0; i < WINDOWS; i++) close_window(&windows[(7 * i) % WINDOWS]);
    }
    // Programs rely on the zeroes that an MPI's new shared memory happens to have.
    char *memory;
    MPI_Win handle;
    MPI_Win_allocate(1 << 20, 1, MPI_INFO_NULL, WORLD, &memory, &handle);
    for (int i = 0; i < 1 << 20; i++) REQUIRE(memory[i] == 0);
    MPI_Win_free(&handle);
    close_window(&first);
}

static int put_and_flush(MPI_Win handle, int rank, MPI_Aint at, MPI_Op op) {
    long word = 1;
    int code = op == MPI_OP_NULL ? MPI_Put(&word, 1, MPI_LONG, rank, at, 1, MPI_LONG, handle)
                                 : MPI_Accumulate(&word, 1, MPI_LONG, rank, at, 1, MPI_LONG, op, handle);
    return class_of(code == MPI_SUCCESS ? MPI_Win_flush(rank, handle) : code);
}

// An address where the target has no memory is an error, in an operation on a neighbour, a distant rank or oneself.
static void unmapped_address(enum flavor flavor) {
    enum { REGIONS = 300, HOLE = 1 << 20 };
    static long regions[REGIONS][2];
    if (flavor != DYNAMIC) return;
    struct window window = open_window(WORLD, flavor, 64, 1);
    char *hole = mmap(NULL, HOLE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    // Later mappings do not fit in the page that is left out.
    REQUIRE(munmap(hole + HOLE / 2, getpagesize()) == 0);
    MPI_Aint places[2] = {(MPI_Aint)(hole + HOLE / 2), (MPI_Aint)regions};
    MPI_Bcast(places, 2, MPI_AINT, 1, WORLD);
    MPI_Win_set_errhandler(window.handle, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, window.handle);
    for (int round = 0; round < 2; round++) {
        REQUIRE(put_and_flush(window.handle, 1, 8, MPI_OP_NULL) == MPI_ERR_RMA_RANGE);
        REQUIRE(put_and_flush(window.handle, 1, places[0], MPI_OP_NULL) == MPI_ERR_RMA_RANGE);
        REQUIRE(put_and_flush(window.handle, 1, places[0], MPI_SUM) == MPI_ERR_RMA_RANGE);
        // These are more than a rank lists for its neighbours.
        for (int i = 0; i < REGIONS && round == 0; i++)
            REQUIRE(MPI_Win_attach(window.handle, regions[i], sizeof(long)) == MPI_SUCCESS);
        MPI_Barrier(WORLD);
    }
    for (int i = 0; i < REGIONS; i++)
        REQUIRE(put_and_flush(window.handle, 1, places[1] + i * sizeof *regions, MPI_SUM) == MPI_SUCCESS);
    MPI_Win_unlock_all(window.handle);
    MPI_Barrier(WORLD);
    for (int i = 0; i < REGIONS; i++) {
        REQUIRE(regions[i][0] == (window.rank == 1 ? 2 : 0));
        REQUIRE(MPI_Win_detach(window.handle, regions[i]) == MPI_SUCCESS);
    }
    close_window(&window);
}

// It breaks the standard, but MPICH and Open MPI's pt2pt component allow it.
static void memory_not_offered(enum flavor flavor) {
    static long outside;
    if (flavor != DYNAMIC) return;
    struct window window = open_window(WORLD, flavor, 64, 1);
    MPI_Aint at = (MPI_Aint)&outside;
    MPI_Bcast(&at, 1, MPI_AINT, 1, WORLD);
    MPI_Win_lock_all(0, window.handle);
    REQUIRE(put_and_flush(window.handle, 1, at, MPI_SUM) == MPI_SUCCESS);
    MPI_Win_unlock_all(window.handle);
    close_window(&window);
    REQUIRE(outside == (window.rank == 1 ? 2 : 0));
}

static void memory_freed_first(enum flavor unused) {
    enum { SIZE = 1 << 20 };
    MPI_Win handle;
    long one = 1, *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    (void)unused;
    MPI_Win_create(memory, SIZE, 1, MPI_INFO_NULL, WORLD, &handle);
    MPI_Win_fence(0, handle);
    MPI_Accumulate(&one, 1, MPI_LONG, 0, 0, 1, MPI_LONG, MPI_SUM, handle);
    MPI_Win_fence(0, handle);
    REQUIRE(munmap(memory, SIZE) == 0);
    MPI_Win_free(&handle);
}

#define OBSERVE(call) printf("observed in flavor %d: %s gives class %d\n", flavor, #call, class_of(call))

// The window must stay usable.
static void errors(enum flavor flavor) {
    struct window window = open_window(WORLD, flavor, 64, 1);
    MPI_Win handle = window.handle;
    MPI_Aint at = place(&window, 1, 0);
    MPI_Datatype uncommitted;
    long word = 5;
    MPI_Win_set_errhandler(handle, MPI_ERRORS_RETURN);
    MPI_Type_contiguous(1, MPI_LONG, &uncommitted);
    if (window.rank == 0) {
        if (flavor != ALLOCATED) {
            OBSERVE(MPI_Put(&word, 1, MPI_LONG, 1, at, 1, MPI_LONG, handle));
            OBSERVE(MPI_Win_unlock(1, handle));
            OBSERVE(MPI_Win_complete(handle));
        }
        if (flavor == CREATED) OBSERVE(MPI_Win_attach(handle, &word, sizeof word));
        OBSERVE(MPI_Win_lock(12345, 1, 0, handle));
        OBSERVE(MPI_Win_lock(MPI_LOCK_SHARED, 99, 0, handle));
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, handle);
        OBSERVE(MPI_Put(&word, 1, MPI_LONG, 99, at, 1, MPI_LONG, handle));
        OBSERVE(MPI_Put(&word, -1, MPI_LONG, 1, at, 1, MPI_LONG, handle));
        OBSERVE(MPI_Get(&word, 1, MPI_LONG, 1, at, -1, MPI_LONG, handle));
        OBSERVE(MPI_Get(&word, 1, uncommitted, 1, at, 1, MPI_LONG, handle));
        OBSERVE(MPI_Get(&word, 1, MPI_LONG, 1, at, 1, MPI_DATATYPE_NULL, handle));
        OBSERVE(MPI_Accumulate(&word, 1, MPI_LONG, 1, at, 1, MPI_LONG, MPI_OP_NULL, handle));
        OBSERVE(MPI_Put(&word, 1, MPI_LONG, MPI_PROC_NULL, 0, 1, MPI_LONG, handle));
        if (flavor != DYNAMIC) OBSERVE(MPI_Put(&word, 1, MPI_LONG, 1, -8, 1, MPI_LONG, handle));
#ifdef OPEN_MPI
        if (flavor == CREATED) OBSERVE(MPI_Put(&word, 1, MPI_LONG, 1, 60, 1, MPI_LONG, handle));
        OBSERVE(MPI_Accumulate(&word, 1, MPI_DOUBLE, 1, at, 1, MPI_DOUBLE, MPI_BAND, handle));
        if (flavor == DYNAMIC) OBSERVE(MPI_Put(&word, 1, MPI_LONG, 1, at + 16384, 1, MPI_LONG, handle));
        if (flavor == DYNAMIC) OBSERVE(MPI_Win_detach(handle, &word));
#endif
        REQUIRE(MPI_Put(&word, 1, MPI_LONG, 1, at, 1, MPI_LONG, handle) == MPI_SUCCESS);
        REQUIRE(MPI_Win_unlock(1, handle) == MPI_SUCCESS);
    }
    MPI_Barrier(WORLD);
    REQUIRE(window.rank != 1 || *(long *)window.memory == word);
    // A lock ends the epoch of a fence.
    MPI_Win_fence(0, handle);
    if (window.rank == 0 && flavor != ALLOCATED) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, handle);
        MPI_Win_unlock(1, handle);
        OBSERVE(MPI_Get(&word, 1, MPI_LONG, 1, at, 1, MPI_LONG, handle));
    }
    MPI_Win_fence(0, handle);
    if (window.rank == 0) OBSERVE(MPI_Win_complete(handle));
    MPI_Type_free(&uncommitted);
    close_window(&window);
}

// Open MPI lets a program free a window that it has posted. Nothing of that epoch may stay behind.
static void left_posted(enum flavor flavor) {
    enum { WARM_UP = 50, WINDOWS = 400, LEAST_LEAK = 32 };
    MPI_Group all;
    long before = 0;
    if (flavor != ALLOCATED) return;
    MPI_Comm_group(WORLD, &all);
    for (int i = 0; i < WARM_UP + WINDOWS; i++) {
        if (i == WARM_UP) before = mallinfo2().uordblks;
        struct window window = open_window(WORLD, flavor, 8, 1);
        MPI_Win_post(all, 0, window.handle);
        close_window(&window);
    }
    long growth = mallinfo2().uordblks - before;
    printf("grew by %ld bytes\n", growth);
    REQUIRE(growth < WINDOWS * LEAST_LEAK);
}

static void print_error(int code) {
    char text[MPI_MAX_ERROR_STRING];
    int len;
    REQUIRE(code != MPI_SUCCESS);
    MPI_Error_string(code, text, &len);
    puts(text);
}

// Rank 1 dies holding rank 0's lock.
static void dead_peer(enum flavor flavor) {
    struct window window = open_window(WORLD, flavor, 64, 1);
    MPI_Win handle = window.handle;
    long word;
    int code;
    MPI_Win_set_errhandler(handle, MPI_ERRORS_RETURN);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, !window.rank, 0, handle);
    MPI_Barrier(WORLD);
    if (window.rank == 1) _exit(0);
    do code = MPI_Get(&word, 1, MPI_LONG, 1, 0, 1, MPI_LONG, handle);
    while (code == MPI_SUCCESS && (code = MPI_Win_flush(1, handle)) == MPI_SUCCESS);
    print_error(code);
    MPI_Win_unlock(1, handle);
    print_error(MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, handle));
    print_error(MPI_Win_fence(0, handle));
    fflush(stdout);
    _exit(0);
}

// On two hosts of two ranks. Rank 3 dies reading rank 0, whose neighbour has never talked to it and wants to write.
static void dead_reader(enum flavor flavor) {
    struct window window = open_window(WORLD, flavor, 64, 1);
    MPI_Win_set_errhandler(window.handle, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (window.rank == 3) MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window.handle);
    MPI_Barrier(WORLD);
    if (window.rank == 1) print_error(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.handle));
    // The others stay until rank 1 has gone.
    else if (window.rank != 3) MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
    fflush(stdout);
    _exit(0);
}

bool run_case(const char *name) {
#define CASE(function) {#function, function}
    const struct {
        const char *name;
        void (*run)(enum flavor);
    } cases[] = {CASE(threads_on_one), CASE(computing_target),   CASE(stopped_target), CASE(waiting_target),
                 CASE(attributes),     CASE(memory_freed_first), CASE(errors),         CASE(dead_peer),
                 CASE(bursts),         CASE(many_windows),       CASE(unmapped_address), CASE(memory_not_offered),
                 CASE(left_posted),    CASE(dead_reader)};
    for (int i = 0; i < LENGTH(cases); i++) {
        if (strcmp(name, cases[i].name) != 0) continue;
        for (int flavor = 0; flavor < FLAVORS; flavor++) cases[i].run(flavor);
        return true;
    }
    return false;
}
