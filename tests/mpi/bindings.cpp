// What C++ programs do beyond C's, on two ranks that send two messages each: they start and end MPI in a static
// object, throw from an error handler, and may use the bindings that MPI 3 removed.
#include <mpi.h>

#include <stdexcept>

static struct Environment {
    Environment() { MPI_Init(nullptr, nullptr); }
    ~Environment() { MPI_Finalize(); }
} environment;

static void throw_error(MPI_Comm *, int *, ...) { throw std::runtime_error("MPI failed"); }

static bool truncation_throws(int other) {
    int pair[2] = {1, 2}, room;
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(throw_error, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    MPI_Errhandler_free(&handler);
    MPI_Send(pair, 2, MPI_INT, other, 0, MPI_COMM_WORLD);
    try {
        MPI_Recv(&room, 1, MPI_INT, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } catch (const std::runtime_error &) {
        return true;
    }
    return false;
}

static int exchange(int rank, int other) {
    int theirs;
#if OMPI_MAJOR_VERSION >= 5 || defined MPI_ABI_VERSION
    MPI_Sendrecv(&rank, 1, MPI_INT, other, 1, &theirs, 1, MPI_INT, other, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
#else
    MPI::Request requests[] = {MPI::COMM_WORLD.Irecv(&theirs, 1, MPI::INT, other, 1),
                               MPI::COMM_WORLD.Issend(&rank, 1, MPI::INT, other, 1)};
    MPI::Request::Waitall(2, requests);
#endif
    return theirs;
}

int main() {
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return truncation_throws(1 - rank) && exchange(rank, 1 - rank) == 1 - rank ? 0 : 1;
}
