// Jobs that hang in the ways that programs do, and some that only seem to. Each rank first prints its pid.
#include <pthread.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>

#include "check.h"

// Longer than a deadlock takes to be noticed with HAWSER_DEADLOCK_TIME=1.
static const double LONG = 2.5;

static int rank, size, value, result;
static char long_message[1 << 20];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void compute(double seconds) {
    for (double end = now() + seconds; now() < end;) {}
}

static void receive(int from, int tag) {
    MPI_Recv(&value, 1, MPI_INT, from, tag, WORLD, MPI_STATUS_IGNORE); // The tests look for this line.
}

static void sum(void) { MPI_Allreduce(&value, &result, 1, MPI_INT, MPI_SUM, WORLD); }

static void wrong_tag(void) {
    MPI_Request unrelated;
    value = 0x53454352;
    sum();
    if (rank == 0) MPI_Send(&value, 1, MPI_INT, 1, 7, WORLD);
    if (rank == 1) {
        MPI_Irecv(&result, 1, MPI_INT, size - 1, 99, WORLD, &unrelated);
        receive(0, 8);
    }
    sum();
}

static void cycle(void) { MPI_Ssend(long_message, sizeof long_message, MPI_BYTE, (rank + 1) % size, 0, WORLD); }

static void absent(void) {
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Comm_set_name(copy, "grid");
    if (rank == size - 1) compute(1000);
    MPI_Barrier(copy);
}

static void early_finalize(void) {
    if (rank != size - 1) MPI_Probe(size - 1, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
}

static void death(void) {
    sum();
    if (rank == size - 1) _exit(0);
    pause();
}

static void split(void) {
    MPI_Comm part;
    MPI_Request request;
    if (rank == 1) MPI_Comm_split(WORLD, 0, 0, &part);
    MPI_Ibarrier(WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void other_call(void) {
    if (rank == 2) MPI_Bcast(&value, 1, MPI_INT, 0, WORLD);
    else sum();
}

static void other_root(void) {
    MPI_Reduce(&value, &result, 1, MPI_INT, MPI_SUM, rank == 2 ? 2 : 0, WORLD);
    MPI_Barrier(WORLD);
}

// Each of these ends under the MPIs, and the reductions give these results.
static void tolerated(void) {
    MPI_Request request;
    MPI_Op any = rank == 2 ? MPI_MAX : MPI_BOR;
    value = rank == 1;
    for (int turn = 0; turn < 3; turn++) {
        result = 0;
        if (turn == 0) MPI_Allreduce(&value, &result, 1, MPI_INT, any, WORLD);
        if (turn == 1) MPI_Reduce(&value, &result, 1, MPI_INT, any, 0, WORLD);
        if (turn == 2) MPI_Iallreduce(&value, &result, 1, MPI_INT, any, WORLD, &request);
        if (turn == 2) MPI_Wait(&request, MPI_STATUS_IGNORE);
        REQUIRE(result == 1 || (turn == 1 && rank != 0));
    }
    MPI_Bcast(&value, 0, MPI_INT, rank % 2, WORLD);
    MPI_Reduce(&value, &result, 0, MPI_INT, MPI_SUM, rank % 2, WORLD);
    MPI_Bcast(&value, 1, MPI_INT, rank, WORLD);
}

static int send_at_last(MPI_Comm comm, int key, void *attribute, void *extra) {
    (void)comm, (void)key, (void)attribute, (void)extra;
    return MPI_Send(&value, 1, MPI_INT, 1, 0, WORLD);
}

// Rank 1 cannot reach MPI_Finalize before rank 0 is well inside it.
static void callback(void) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, send_at_last, &key, NULL);
    if (rank == 0) MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    if (rank == 1) receive(0, 0);
}

static int compute_and_send(MPI_Comm comm, int key, void *attribute, void *extra) {
    compute(LONG);
    return send_at_last(comm, key, attribute, extra);
}

static void slow_callback(void) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, compute_and_send, &key, NULL);
    if (rank == 0) MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    if (rank == 1) receive(0, 0);
}

static int copy_slowly(MPI_Comm comm, int key, void *extra, void *attribute, void *copy, int *is_copied) {
    (void)comm, (void)key, (void)extra, (void)attribute, (void)copy;
    usleep(LONG * 1e6);
    *is_copied = 0;
    return MPI_SUCCESS;
}

// Ranks 0 and 1 duplicate an intercommunicator. A callback holds that up, as a late rank of another job would.
static void slow_duplicate(void) {
    MPI_Comm both, copy;
    int key;
    if (rank < 2) {
        MPI_Intercomm_create(MPI_COMM_SELF, 0, WORLD, 1 - rank, 0, &both);
        MPI_Comm_create_keyval(copy_slowly, MPI_COMM_NULL_DELETE_FN, &key, NULL);
        MPI_Comm_set_attr(both, key, NULL);
        MPI_Comm_dup(both, &copy);
    }
    sum();
}

static void *send_when_posted(void *semaphore) {
    while (sem_wait(semaphore) != 0) {}
    MPI_Send(&result, 1, MPI_INT, 0, 0, WORLD);
    return NULL;
}

// A process outside the job wakes a thread of rank 1.
static void shared_semaphore(void) {
    if (rank == 1) {
        pthread_t thread;
        sem_t *semaphore = mmap(NULL, sizeof *semaphore, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        REQUIRE(semaphore != MAP_FAILED && sem_init(semaphore, 1, 0) == 0);
        if (fork() == 0) {
            usleep(LONG * 1e6);
            _exit(sem_post(semaphore));
        }
        pthread_create(&thread, NULL, send_when_posted, semaphore);
        sum();
        pthread_join(thread, NULL);
        wait(NULL);
    } else {
        receive(1, 0);
        sum();
    }
}

static void other_length(void) {
    long input = 0, output;
    MPI_Allreduce(&input, &output, 1, rank == 0 ? MPI_LONG : MPI_INT, MPI_SUM, WORLD);
}

// Rank 0 polls for so long, and then gives up and lets the others go on.
static void poll_for(double seconds) {
    if (rank == 0) {
        MPI_Request request;
        MPI_Irecv(&value, 1, MPI_INT, 1, 8, WORLD, &request);
        for (double end = now() + seconds; now() < end;) MPI_Test(&request, &result, MPI_STATUS_IGNORE);
        MPI_Cancel(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    sum();
}

static void polling(void) {
    while (rank == 1 && !result) MPI_Iprobe(2, 9, WORLD, &result, MPI_STATUS_IGNORE);
    poll_for(1000);
}

static void window(void) {
    MPI_Win window;
    MPI_Group all, origin;
    MPI_Win_create(&value, sizeof value, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Comm_group(WORLD, &all);
    MPI_Group_incl(all, 1, (int[]){1}, &origin);
    if (rank == 0) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    MPI_Barrier(WORLD);
    if (rank == 0) compute(1000);
    if (rank == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    if (rank == 2) MPI_Win_post(origin, 0, window);
    if (rank == 2) MPI_Win_wait(window);
    MPI_Win_fence(0, window);
}

static void *send_late(void *is_asleep) {
    if (is_asleep) usleep(LONG * 1e6);
    else compute(LONG);
    MPI_Send(&result, 1, MPI_INT, 0, 0, WORLD);
    return NULL;
}

// In each part, every rank's first thread is blocked but for at most one.
static void slow(void) {
    if (rank == 0) usleep(LONG * 1e6);
    sum();
    poll_for(LONG);
    for (long is_asleep = 0; is_asleep < 2; is_asleep++) {
        pthread_t thread;
        if (rank == 1) pthread_create(&thread, NULL, send_late, (void *)is_asleep);
        if (rank == 0) receive(1, 0);
        sum();
        if (rank == 1) pthread_join(thread, NULL);
    }
}

static void *receive_in_thread(void *unused) {
    receive((rank + 1) % size, 0);
    return unused;
}

// The first thread is in no call, and still cannot help.
static void joined_threads(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, receive_in_thread, NULL);
    pthread_join(thread, NULL);
}

static void unbalanced(void) {
    // So many are sampled, and must still be counted exactly.
    for (int probe = 0; probe < 5000; probe++) MPI_Iprobe(0, 1, WORLD, &result, MPI_STATUS_IGNORE);
    for (int step = 0; step < 10; step++) {
        if (rank == 2) usleep(100000);
        MPI_Sendrecv_replace(long_message, 3000, MPI_BYTE, (rank + 1) % size, 0, (rank + size - 1) % size, 0, WORLD,
                             MPI_STATUS_IGNORE);
        sum();
    }
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {CASE(wrong_tag),    CASE(cycle),   CASE(absent),     CASE(early_finalize),
                 CASE(death),        CASE(split),   CASE(other_call), CASE(other_root),
                 CASE(other_length), CASE(polling), CASE(tolerated),  CASE(joined_threads),
                 CASE(callback),     CASE(window),  CASE(slow),       CASE(unbalanced),
                 CASE(slow_callback), CASE(slow_duplicate), CASE(shared_semaphore)};
    int provided, chosen = 0;
    REQUIRE(argc > 1);
    while (chosen < LENGTH(cases) && strcmp(cases[chosen].name, argv[1]) != 0) chosen++;
    REQUIRE(chosen < LENGTH(cases));
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    printf("rank %d has pid %d\n", rank, getpid());
    fflush(stdout);
    cases[chosen].run();
    MPI_Finalize();
}
