/* Every pair of ranks exchanges a message. With an argument, no rank sends anything. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

static int lowest_free_descriptor(void) {
    int descriptor = dup(STDOUT_FILENO);
    close(descriptor);
    return descriptor;
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    int before = lowest_free_descriptor();
    int sent[size], received[size];
    MPI_Request requests[2 * size];
    for (int peer = 0; argc == 1 && peer < size; peer++) {
        sent[peer] = rank * size + peer;
        MPI_Irecv(&received[peer], 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[2 * peer]);
        MPI_Isend(&sent[peer], 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[2 * peer + 1]);
    }
    for (int peer = 0; argc == 1 && peer < size; peer++) {
        MPI_Waitall(2, &requests[2 * peer], MPI_STATUSES_IGNORE);
        if (received[peer] != peer * size + rank) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    printf("done, with %d more descriptors\n", lowest_free_descriptor() - before);
    return MPI_Finalize();
}
