// Uses MPI as mpi4py does. As a program, it links no MPI and loads its argument locally. As that library, it calls the
// large-count collectives wherever some library defines them.
#ifndef LIBRARY
#include <dlfcn.h>

int main(int argc, char **argv) {
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW | RTLD_LOCAL) : 0;
    return library ? ((int (*)(void))dlsym(library, "run"))() : 2;
}
#else
#include <mpi.h>

__attribute__((weak)) int MPI_Allgatherv_c(const void *, MPI_Count, MPI_Datatype, void *, const MPI_Count *,
                                           const MPI_Aint *, MPI_Datatype, MPI_Comm);

// On two ranks.
int run(void) {
    int rank, all[2], class;
    MPI_Init(NULL, NULL);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const MPI_Count counts[] = {1, 1};
    MPI_Allgatherv_c(&rank, 1, MPI_INT, all, counts, (MPI_Aint[]){1, 0}, MPI_INT, MPI_COMM_WORLD);
    int code = MPI_Allgatherv_c(&rank, 1, MPI_INT, all, counts, (MPI_Aint[]){1L << 40, 0}, MPI_INT, MPI_COMM_WORLD);
    MPI_Error_class(code, &class);
    MPI_Finalize();
    return !(all[0] == 1 && all[1] == 0 && class == MPI_ERR_COUNT);
}
#endif
