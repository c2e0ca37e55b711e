// Prints the rate, in MB/s, at which rank 0 sends 64 MiB messages to rank 1: that of the first, and of the next four.
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { LEN = 64 << 20 };

static double rate(int rank, char *bytes, int count) {
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (int i = 0; i < count; i++) {
        if (rank == 0) MPI_Send(bytes, LEN, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        if (rank == 1) MPI_Recv(bytes, LEN, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    return 1e-6 * LEN * count / (MPI_Wtime() - began);
}

int main(int count, char **arguments) {
    static char bytes[LEN];
    int rank;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    memset(bytes, 1, LEN);
    double first = rate(rank, bytes, 1), later = rate(rank, bytes, 4);
    if (rank == 0) printf("%6.1f %6.1f\n", first, later);
    MPI_Finalize();
}
