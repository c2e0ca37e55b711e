// Random communicators, from every constructor.
#include "mix.h"

// Some of the parent's ranks, in any order.
static MPI_Group random_group(MPI_Comm parent, int ranks, Random *plan) {
    int order[ranks];
    MPI_Group whole, part;
    shuffle(plan, order, ranks);
    MPI_Comm_group(parent, &whole);
    MPI_Group_incl(whole, ranks - below(plan, (ranks + 1) / 2), order, &part);
    MPI_Group_free(&whole);
    return part;
}

// Joins the parent's even ranks to its odd ones, and merges them.
static MPI_Comm merged(MPI_Comm parent, int rank) {
    MPI_Comm half, bridge, whole;
    int place, theirs;
    MPI_Comm_split(parent, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, parent, 1 - rank % 2, 1, &bridge);
    MPI_Comm_rank(bridge, &place);
    if (place == 0) {
        MPI_Sendrecv(&rank, 1, MPI_INT, 0, 0, &theirs, 1, MPI_INT, 0, 0, bridge, MPI_STATUS_IGNORE);
        REQUIRE(theirs == 1 - rank);
    }
    MPI_Intercomm_merge(bridge, rank % 2 == 0, &whole);
    MPI_Comm_free(&bridge);
    MPI_Comm_free(&half);
    return whole;
}

MPI_Comm derive_communicator(MPI_Comm parent, Random *plan, bool *bridged) {
    MPI_Comm comm = MPI_COMM_NULL, grid;
    MPI_Request request;
    int rank, ranks, member, dimensions[2] = {0, 0};
    MPI_Comm_rank(parent, &rank);
    MPI_Comm_size(parent, &ranks);
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks, one = 1;
    MPI_Group group = random_group(parent, ranks, plan);
    MPI_Group_rank(group, &member);
    // Open MPI's constructors send messages that a wildcard on the parent could take.
    MPI_Barrier(parent);

    switch (below(plan, 11)) {
    case 0: MPI_Comm_dup_with_info(parent, MPI_INFO_NULL, &comm); break;
    case 1:
        MPI_Comm_idup(parent, &comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        break;
    case 2: MPI_Comm_split(parent, rank % (1 + below(plan, 2)), -rank, &comm); break;
    case 3: MPI_Comm_split(parent, member == MPI_UNDEFINED ? MPI_UNDEFINED : 0, member, &comm); break;
    case 4: MPI_Comm_split_type(parent, MPI_COMM_TYPE_SHARED, -rank, MPI_INFO_NULL, &comm); break;
    case 5: MPI_Comm_create(parent, group, &comm); break;
    case 6:
        if (member != MPI_UNDEFINED) MPI_Comm_create_group(parent, group, 0, &comm);
        break;
    case 7:
        MPI_Dims_create(ranks, 2, dimensions);
        MPI_Cart_create(parent, 2, dimensions, (int[]){1, 0}, 1, &grid);
        MPI_Cart_sub(grid, (int[]){1, 0}, &comm);
        MPI_Comm_free(&grid);
        break;
    case 8:
        MPI_Dist_graph_create_adjacent(parent, 1, &previous, &one, 1, &next, &one, MPI_INFO_NULL, 0, &comm);
        break;
    case 9:
        if (ranks > 1) {
            comm = merged(parent, rank);
            *bridged = true;
            break;
        }
        // fall through
    default: MPI_Comm_dup(parent, &comm);
    }
    MPI_Group_free(&group);
    return comm;
}
