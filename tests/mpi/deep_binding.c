// As a program, it links no MPI and loads two copies of itself as a library, the first with RTLD_DEEPBIND. That one
// sends, and the other receives.
#ifndef LIBRARY
#define _GNU_SOURCE
#include <dlfcn.h>

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    void *deep = dlopen(argv[1], RTLD_NOW | RTLD_DEEPBIND), *plain = dlopen(argv[2], RTLD_NOW);
    if (!deep || !plain) return 2;
    return ((int (*)(void *))dlsym(plain, "run"))(dlsym(deep, "send_rank"));
}
#else
#include <mpi.h>
#include <stddef.h>

void send_rank(int rank) { MPI_Send(&rank, 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD); }

int run(void (*send)(int)) {
    int rank, theirs;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    send(rank);
    MPI_Recv(&theirs, 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Finalize();
    return theirs != 1 - rank;
}
#endif
