//     mix SEED ROUNDS [single | serialized | multiple | sessions]
//
// It runs on any number of ranks. A round is a few episodes on one communicator. Under `serialized` each round has a
// new thread, and under `multiple` three threads run rounds at once. At the end rank 0 prints a lower bound on the
// job's sends, leaving out those on merged communicators.
#include <pthread.h>

#include "mix.h"

enum { THREADS = 3, ATTACHED = 64 << 20 };

int tag_limit = 32767;
bool has_world;
_Thread_local int truncations = -1;

typedef struct {
    MPI_Comm comm;
    Random plan;
    int rounds, tags;
    long sends;
} Worker;

static MPI_Errhandler handler;

static void note_error(MPI_Comm *comm, int *code, ...) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    (void)comm;
    MPI_Error_string(*code, text, &length);
    if (truncations < 0 || class_of(*code) != MPI_ERR_TRUNCATE) fail(text, __FILE__, __LINE__);
    truncations++;
}

static void run_round(Worker *worker) {
    Random plan = {draw(&worker->plan)};
    MPI_Comm comm = worker->comm;
    bool bridged = false;
    for (int depth = below(&plan, 3); depth > 0 && comm != MPI_COMM_NULL; depth--) {
        MPI_Comm parent = comm;
        comm = derive_communicator(parent, &plan, &bridged);
        if (parent != worker->comm) MPI_Comm_free(&parent);
    }
    if (comm == MPI_COMM_NULL) return;

    bool derived = comm != worker->comm;
    Episode episode = {.comm = comm, .plan = plan, .tags = derived ? 0 : worker->tags};
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Comm_rank(comm, &episode.rank);
    MPI_Comm_size(comm, &episode.ranks);
#if defined MPICH_NUMVERSION && MPICH_NUMVERSION < 40100000 && !defined I_MPI_VERSION
    // MPICH 4.0 loses messages on a communicator of one, or crashes.
    if (derived && episode.ranks == 1) {
        MPI_Comm_free(&comm);
        return;
    }
#endif
#if (defined MPICH_NUMVERSION && MPICH_NUMVERSION >= 50000000) || defined MPI_ABI_VERSION
    // What comes of an intercommunicator stays with the MPI. Over UCX, MPICH 5.0 never gives a receive from any source
    // a message that has already come from another host.
    episode.names_sources = bridged;
#endif
    episode.own.state = draw(&episode.plan) ^ episode.rank;
    for (int left = 1 + below(&episode.plan, 3); left > 0; left--) run_episode(&episode, derived && left == 1);
    if (!derived) worker->tags = episode.tags;
    if (!bridged) worker->sends += episode.sends;
}

static void *work(void *argument) {
    Worker *worker = argument;
    for (int round = 0; round < worker->rounds; round++) run_round(worker);
    return NULL;
}

static long run_serialized(Worker worker) {
    int rounds = worker.rounds;
    worker.rounds = 1;
    for (int round = 0; round < rounds; round++) {
        pthread_t thread;
        REQUIRE(pthread_create(&thread, NULL, work, &worker) == 0);
        pthread_join(thread, NULL);
    }
    return worker.sends;
}

static long run_multiple(Worker first) {
    Worker workers[THREADS];
    pthread_t threads[THREADS];
    long sends = share_communicator(first.comm, THREADS, draw(&first.plan));
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (Worker){.plan = {draw(&first.plan)}, .rounds = first.rounds};
        MPI_Comm_dup(first.comm, &workers[i].comm);
    }
    for (int i = 0; i < THREADS; i++) REQUIRE(pthread_create(&threads[i], NULL, work, &workers[i]) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS; i++) {
        MPI_Comm_free(&workers[i].comm);
        sends += workers[i].sends;
    }
    return sends;
}

static void run(Worker worker, int level) {
    void *attached = malloc(ATTACHED), *detached;
    int rank, size;
    MPI_Buffer_attach(attached, ATTACHED);
    if (level == MPI_THREAD_MULTIPLE) worker.sends = run_multiple(worker);
    else if (level == MPI_THREAD_SERIALIZED) worker.sends = run_serialized(worker);
    else work(&worker);
    MPI_Buffer_detach(&detached, &size);
    REQUIRE(detached == attached && size == ATTACHED);
    free(attached);

    MPI_Allreduce(MPI_IN_PLACE, &worker.sends, 1, MPI_LONG, MPI_SUM, worker.comm);
    MPI_Comm_rank(worker.comm, &rank);
    if (rank == 0) printf("passed, with at least %ld sends\n", worker.sends);
}

static void run_in_world(Worker worker, int level) {
    int provided, *limit, found;
    MPI_Init_thread(NULL, NULL, level, &provided);
    REQUIRE(provided >= level);
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &limit, &found);
    tag_limit = *limit;
    has_world = true;
    MPI_Comm_create_errhandler(note_error, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
    worker.comm = WORLD;
    run(worker, level);
    MPI_Errhandler_free(&handler);
    MPI_Finalize();
}

static void run_in_session(Worker worker) {
#if HAS_MPI_4_CALLS
    MPI_Session session;
    MPI_Group group;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "mix", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &worker.comm);
    MPI_Group_free(&group);
    MPI_Comm_create_errhandler(note_error, &handler);
    run(worker, MPI_THREAD_SINGLE);
    MPI_Errhandler_free(&handler);
    MPI_Comm_free(&worker.comm);
    MPI_Session_finalize(&session);
#else
    (void)worker;
    REQUIRE(!"this MPI has sessions");
#endif
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3 || argc == 4);
    Worker worker = {.plan = {strtoull(argv[1], NULL, 10)}, .rounds = atoi(argv[2])};
    const char *start = argc == 4 ? argv[3] : "single";
    if (strcmp(start, "single") == 0) run_in_world(worker, MPI_THREAD_SINGLE);
    else if (strcmp(start, "serialized") == 0) run_in_world(worker, MPI_THREAD_SERIALIZED);
    else if (strcmp(start, "multiple") == 0) run_in_world(worker, MPI_THREAD_MULTIPLE);
    else if (strcmp(start, "sessions") == 0) run_in_session(worker);
    else REQUIRE(!"the third argument is known");
    return 0;
}
