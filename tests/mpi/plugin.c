// Uses MPI as mpi4py does. As a program, it links no MPI and loads its argument locally. As that library, it uses a
// large-count call only if some library defines it. The program also fetches a function before MPI starts, as ctypes can.
#ifndef LIBRARY
#include <dlfcn.h>

int main(int argc, char **argv) {
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW | RTLD_LOCAL) : 0;
    return library ? ((int (*)(void *))dlsym(library, "run"))(dlsym(library, "MPI_Ssend")) : 2;
}
#else
#include <mpi.h>

#if MPI_VERSION < 4
int MPI_Send_c(const void *, MPI_Count, MPI_Datatype, int, int, MPI_Comm);
#endif
#pragma weak MPI_Send_c

// On two ranks.
int run(__typeof__(MPI_Ssend) *fetched_send) {
    int rank, value = 0;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) MPI_Recv(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else if (MPI_Send_c) MPI_Send_c(&rank, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    else MPI_Send(&rank, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    if (rank == 0) fetched_send(0, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
    else MPI_Recv(0, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Bcast(&value, 1, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Finalize();
    return value != 1;
}
#endif
