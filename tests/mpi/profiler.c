// A profiler of the usual kind, which counts calls to MPI_Allreduce. With GPU defined, it also has the MPI claim to
// take GPU buffers.
#include <mpi.h>
#include <stdio.h>

static int calls;

int MPI_Allreduce(const void *input, void *output, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    calls++;
    return PMPI_Allreduce(input, output, count, type, op, comm);
}

int MPI_Finalize(void) {
    printf("profiled %d\n", calls);
    return PMPI_Finalize();
}

#ifdef GPU
int MPIX_Query_cuda_support(void) { return 1; }
#endif
