// Sessions that end in a different order at each of two ranks. A world begins inside the first.
#include <mpi.h>

#include "check.h"

static void exchange(MPI_Comm comm) {
    int rank, theirs;
    MPI_Comm_rank(comm, &rank);
    MPI_Sendrecv(&rank, 1, MPI_INT, 1 - rank, 0, &theirs, 1, MPI_INT, 1 - rank, 0, comm, MPI_STATUS_IGNORE);
    REQUIRE(theirs == 1 - rank);
}

// Gives this process's rank.
static int exchange_in(MPI_Session session, const char *name) {
    int rank;
    MPI_Group group;
    MPI_Comm comm;
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Group_rank(group, &rank);
    MPI_Comm_create_from_group(group, name, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    exchange(comm);
    MPI_Comm_free(&comm);
    MPI_Group_free(&group);
    return rank;
}

int main(void) {
    MPI_Session first, second;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &first);
    int rank = exchange_in(first, "first");
    MPI_Init(NULL, NULL);
    exchange(MPI_COMM_WORLD);
    if (rank == 0) MPI_Session_finalize(&first);
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &second);
    if (rank == 1) MPI_Session_finalize(&first);
    exchange_in(second, "second");
    MPI_Session_finalize(&second);
    return MPI_Finalize();
}
