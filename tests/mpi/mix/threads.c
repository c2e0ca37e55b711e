// Threads that send and receive on one communicator at once.
#include <pthread.h>

#include "mix.h"

enum { EACH = 40, LONGEST = 20000 };

typedef struct {
    MPI_Comm comm;
    int number, to;
    Random random;
    // The main thread completes the sends.
    MPI_Request requests[EACH];
    int *messages[EACH];
    // How often each of the previous rank's messages came to this thread.
    int *arrivals;
} Competitor;

// A message holds its own serial number, over and over.
static void *compete(void *argument) {
    Competitor *self = argument;
    int *in = malloc(LONGEST * sizeof *in);
    for (int i = 0; i < EACH; i++) {
        int length = 1 + below(&self->random, one_in(&self->random, 4) ? LONGEST : 16), found = 0;
        self->messages[i] = malloc(length * sizeof(int));
        for (int at = 0; at < length; at++) self->messages[i][at] = self->number * EACH + i;
        MPI_Isend(self->messages[i], length, MPI_INT, self->to, length, self->comm, &self->requests[i]);

        MPI_Message message;
        MPI_Status status;
        int way = below(&self->random, 3);
        if (way == 0) MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, self->comm, &message, &status);
        while (way == 1 && !found) MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, self->comm, &found, &message, &status);
        if (way == 2) MPI_Recv(in, LONGEST, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, self->comm, &status);
        else MPI_Mrecv(in, count_of(&status, MPI_INT), MPI_INT, &message, &status);
        REQUIRE(count_of(&status, MPI_INT) == status.MPI_TAG);
        for (int at = 0; at < status.MPI_TAG; at++) REQUIRE(in[at] == in[0]);
        self->arrivals[in[0]]++;
    }
    free(in);
    return NULL;
}

long share_communicator(MPI_Comm comm, int threads, uint64_t seed) {
    int rank, ranks;
    Competitor competitors[threads];
    pthread_t handles[threads];
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &ranks);
    for (int i = 0; i < threads; i++) {
        competitors[i] = (Competitor){.comm = comm, .number = i, .to = (rank + 1) % ranks};
        competitors[i].random.state = seed + rank * threads + i;
        competitors[i].arrivals = calloc(threads * EACH, sizeof(int));
        REQUIRE(pthread_create(&handles[i], NULL, compete, &competitors[i]) == 0);
    }
    for (int i = 0; i < threads; i++) pthread_join(handles[i], NULL);
    for (int serial = 0; serial < threads * EACH; serial++) {
        int arrivals = 0;
        for (int i = 0; i < threads; i++) arrivals += competitors[i].arrivals[serial];
        REQUIRE(arrivals == 1);
    }
    for (int i = 0; i < threads; i++) {
        MPI_Status statuses[EACH];
        MPI_Waitall(EACH, competitors[i].requests, statuses);
        for (int message = 0; message < EACH; message++) free(competitors[i].messages[message]);
        free(competitors[i].arrivals);
    }
    return threads * EACH;
}
