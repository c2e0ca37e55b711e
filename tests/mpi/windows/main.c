#include "windows.h"
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

enum { THREADS = 3 };

struct window open_window(MPI_Comm comm, enum flavor flavor, MPI_Aint size, int unit) {
    struct window window = {.comm = comm, .flavor = flavor, .unit = flavor == DYNAMIC ? 1 : unit};
    MPI_Aint start = 0;
    MPI_Comm_rank(comm, &window.rank);
    MPI_Comm_size(comm, &window.ranks);
    if (flavor == ALLOCATED) MPI_Win_allocate(size, unit, MPI_INFO_NULL, comm, &window.memory, &window.handle);
    else REQUIRE(window.memory = aligned_alloc(64, (size + 63) / 64 * 64));
    if (flavor == CREATED) MPI_Win_create(window.memory, size, unit, MPI_INFO_NULL, comm, &window.handle);
    if (flavor == DYNAMIC) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &window.handle);
        MPI_Win_attach(window.handle, window.memory, size);
        MPI_Get_address(window.memory, &start);
    }
    memset(window.memory, 0, size);
    REQUIRE(window.starts = calloc(window.ranks, sizeof start));
    MPI_Allgather(&start, 1, MPI_AINT, window.starts, 1, MPI_AINT, comm);
    return window;
}

void close_window(struct window *window) {
    MPI_Barrier(window->comm);
    if (window->flavor == DYNAMIC) MPI_Win_detach(window->handle, window->memory);
    MPI_Win_free(&window->handle);
    REQUIRE(window->handle == MPI_WIN_NULL);
    if (window->flavor != ALLOCATED) free(window->memory);
    free(window->starts);
}

// As a container's filter does.
static void forbid(unsigned call) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {LENGTH(steps), steps};
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}

struct worker {
    pthread_t thread;
    MPI_Comm comm;
    uint64_t seed;
    int rounds;
    long operations;
};

static void *work(void *argument) {
    struct worker *worker = argument;
    worker->operations = mix(worker->comm, worker->seed, worker->rounds);
    return NULL;
}

// Each thread has windows of its own.
static long mix_in_threads(uint64_t seed, int rounds) {
    struct worker workers[THREADS];
    long operations = 0;
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){.seed = seed * THREADS + i, .rounds = rounds};
        MPI_Comm_dup(WORLD, &workers[i].comm);
    }
    for (int i = 0; i < THREADS; i++) REQUIRE(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
    for (int i = 0; i < THREADS; i++) {
        REQUIRE(pthread_join(workers[i].thread, NULL) == 0);
        operations += workers[i].operations;
    }
    return operations;
}

int main(int argc, char **argv) {
    const char *variant = argc > 4 ? argv[4] : "";
    bool has_threads = strcmp(variant, "threads") == 0 || (argc == 2 && strcmp(argv[1], "threads_on_one") == 0);
    int rank, provided;
    MPI_Init_thread(NULL, NULL, has_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    if (argc == 2) {
        REQUIRE(run_case(argv[1]));
        if (rank == 0) printf("passed %s\n", argv[1]);
    } else {
        REQUIRE(argc >= 4 && strcmp(argv[1], "mix") == 0);
        uint64_t seed = strtoull(argv[2], NULL, 0);
        // Rank 0 cannot read other processes. The others can, and find out in mid-operation that they cannot write.
        if (strcmp(variant, "forbidden") == 0) forbid(rank == 0 ? SYS_process_vm_readv : SYS_process_vm_writev);
        long operations = has_threads ? mix_in_threads(seed, atoi(argv[3])) : mix(WORLD, seed, atoi(argv[3]));
        MPI_Allreduce(MPI_IN_PLACE, &operations, 1, MPI_LONG, MPI_SUM, WORLD);
        if (rank == 0) printf("passed, with at least %ld operations\n", operations);
    }
    MPI_Finalize();
    return 0;
}
