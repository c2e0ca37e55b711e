// A profiler of the usual kind, which counts calls to MPI_Allreduce and MPI_Sendrecv. With GPU defined, it also has
// the MPI claim to take GPU buffers.
#include <mpi.h>
#include <stdio.h>

static int reductions, exchanges;

int MPI_Allreduce(const void *input, void *output, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    reductions++;
    return PMPI_Allreduce(input, output, count, type, op, comm);
}

int MPI_Sendrecv(const void *out, int out_count, MPI_Datatype out_type, int to, int out_tag, void *in, int in_count,
                 MPI_Datatype in_type, int from, int in_tag, MPI_Comm comm, MPI_Status *status) {
    exchanges++;
    return PMPI_Sendrecv(out, out_count, out_type, to, out_tag, in, in_count, in_type, from, in_tag, comm, status);
}

int MPI_Finalize(void) {
    printf("profiled %d reductions and %d exchanges\n", reductions, exchanges);
    return PMPI_Finalize();
}

#ifdef GPU
int MPIX_Query_cuda_support(void) { return 1; }
#endif
