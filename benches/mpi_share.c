// Preloaded into an MPI program, prints the share of the time between MPI_Init and MPI_Finalize that each rank spends
// in MPI's communication calls.
#include <stdio.h>
#include <time.h>

static double started, inside;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Every argument of these calls is an integer or a pointer, and none has over 12, so one signature passes them all on.
#define PARAMETERS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l
#define TIMED(name)                                                    \
    int PMPI_##name(PARAMETERS);                                       \
    int MPI_##name(PARAMETERS) {                                       \
        double before = now();                                         \
        int result = PMPI_##name(a, b, c, d, e, f, g, h, i, j, k, l);  \
        inside += now() - before;                                      \
        return result;                                                 \
    }

TIMED(Send) TIMED(Bsend) TIMED(Isend) TIMED(Recv) TIMED(Irecv) TIMED(Sendrecv) TIMED(Probe) TIMED(Iprobe)
TIMED(Start) TIMED(Startall) TIMED(Test) TIMED(Testany) TIMED(Wait) TIMED(Waitall) TIMED(Waitany) TIMED(Waitsome)
TIMED(Barrier) TIMED(Bcast) TIMED(Reduce) TIMED(Allreduce) TIMED(Iallreduce) TIMED(Scan)
TIMED(Gather) TIMED(Gatherv) TIMED(Scatter) TIMED(Scatterv) TIMED(Allgather) TIMED(Allgatherv)
TIMED(Alltoall) TIMED(Alltoallv)

int PMPI_Init(int *count, char ***arguments);
int PMPI_Init_thread(int *count, char ***arguments, int required, int *provided);
int PMPI_Finalize(void);

int MPI_Init(int *count, char ***arguments) {
    int result = PMPI_Init(count, arguments);
    started = now();
    return result;
}

int MPI_Init_thread(int *count, char ***arguments, int required, int *provided) {
    int result = PMPI_Init_thread(count, arguments, required, provided);
    started = now();
    return result;
}

int MPI_Finalize(void) {
    printf("\nMPI_SHARE %f\n", inside / (now() - started));
    fflush(stdout);
    return PMPI_Finalize();
}
