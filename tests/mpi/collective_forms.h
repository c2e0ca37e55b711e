// Included first, it turns each blocking collective of a program into its immediate form and a wait, or with
// -DPERSISTENT, into one run of its persistent form.
#include <mpi.h>

static inline int complete(int code, MPI_Request *request) {
    if (code != MPI_SUCCESS) return code;
#ifdef PERSISTENT
    MPI_Start(request);
    code = MPI_Wait(request, MPI_STATUS_IGNORE);
    MPI_Request_free(request);
    return code;
#else
    return MPI_Wait(request, MPI_STATUS_IGNORE);
#endif
}

#define THROUGH(call, ...) ({ MPI_Request request_; complete(call(__VA_ARGS__, &request_), &request_); })
#ifdef PERSISTENT
#define FORM(immediate, persistent, ...) THROUGH(persistent, __VA_ARGS__, MPI_INFO_NULL)
#else
#define FORM(immediate, persistent, ...) THROUGH(immediate, __VA_ARGS__)
#endif

#define MPI_Barrier(...) FORM(MPI_Ibarrier, MPI_Barrier_init, __VA_ARGS__)
#define MPI_Bcast(...) FORM(MPI_Ibcast, MPI_Bcast_init, __VA_ARGS__)
#define MPI_Reduce(...) FORM(MPI_Ireduce, MPI_Reduce_init, __VA_ARGS__)
#define MPI_Allreduce(...) FORM(MPI_Iallreduce, MPI_Allreduce_init, __VA_ARGS__)
#define MPI_Reduce_scatter(...) FORM(MPI_Ireduce_scatter, MPI_Reduce_scatter_init, __VA_ARGS__)
#define MPI_Reduce_scatter_block(...) FORM(MPI_Ireduce_scatter_block, MPI_Reduce_scatter_block_init, __VA_ARGS__)
#define MPI_Scan(...) FORM(MPI_Iscan, MPI_Scan_init, __VA_ARGS__)
#define MPI_Exscan(...) FORM(MPI_Iexscan, MPI_Exscan_init, __VA_ARGS__)
#define MPI_Gather(...) FORM(MPI_Igather, MPI_Gather_init, __VA_ARGS__)
#define MPI_Gatherv(...) FORM(MPI_Igatherv, MPI_Gatherv_init, __VA_ARGS__)
#define MPI_Scatter(...) FORM(MPI_Iscatter, MPI_Scatter_init, __VA_ARGS__)
#define MPI_Scatterv(...) FORM(MPI_Iscatterv, MPI_Scatterv_init, __VA_ARGS__)
#define MPI_Allgather(...) FORM(MPI_Iallgather, MPI_Allgather_init, __VA_ARGS__)
#define MPI_Allgatherv(...) FORM(MPI_Iallgatherv, MPI_Allgatherv_init, __VA_ARGS__)
#define MPI_Alltoall(...) FORM(MPI_Ialltoall, MPI_Alltoall_init, __VA_ARGS__)
#define MPI_Alltoallv(...) FORM(MPI_Ialltoallv, MPI_Alltoallv_init, __VA_ARGS__)
#define MPI_Alltoallw(...) FORM(MPI_Ialltoallw, MPI_Alltoallw_init, __VA_ARGS__)
#define MPI_Neighbor_allgather(...) FORM(MPI_Ineighbor_allgather, MPI_Neighbor_allgather_init, __VA_ARGS__)
#define MPI_Neighbor_allgatherv(...) FORM(MPI_Ineighbor_allgatherv, MPI_Neighbor_allgatherv_init, __VA_ARGS__)
#define MPI_Neighbor_alltoall(...) FORM(MPI_Ineighbor_alltoall, MPI_Neighbor_alltoall_init, __VA_ARGS__)
#define MPI_Neighbor_alltoallv(...) FORM(MPI_Ineighbor_alltoallv, MPI_Neighbor_alltoallv_init, __VA_ARGS__)
#define MPI_Neighbor_alltoallw(...) FORM(MPI_Ineighbor_alltoallw, MPI_Neighbor_alltoallw_init, __VA_ARGS__)
