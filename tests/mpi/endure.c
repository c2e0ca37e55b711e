//     endure PROGRESS STOP
//
// Rounds of messages of all sizes, collectives, puts and fetch-and-adds, in which every byte and every sum is checked.
// Rank 0 adds a byte to the file PROGRESS after each round, and the job ends once the file STOP exists.
#include <fcntl.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifndef LONGEST
#define LONGEST (1 << 19)
#endif

enum { MESSAGES = 6, ADDS = 8 };

static int rank, ranks;
static long round_number;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "rank %d, round %ld: wrong %s\n", rank, round_number, what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static uint64_t mix(uint64_t word) {
    word = (word ^ word >> 31) * 0x9e3779b97f4a7c15;
    return word ^ word >> 29;
}

// A number of words from 0 to LONGEST, on which all ranks agree. Each power of two is about as likely as the next.
static int length(int use) {
    uint64_t drawn = mix(round_number * 64 + use + 1);
    return drawn % LONGEST >> (drawn >> 40) % 20;
}

static uint64_t word_of(int source, int use, int index) {
    return mix((round_number * 64 + use) * ranks + source + 1) + index;
}

static void fill(uint64_t *words, int use) {
    for (int i = 0, count = length(use); i < count; i++) words[i] = word_of(rank, use, i);
}

static void verify(const uint64_t *words, int source, int use, const char *what) {
    for (int i = 0, count = length(use); i < count; i++) require(words[i] == word_of(source, use, i), what);
}

// All have one tag, so a message that is lost, repeated or overtaken shifts the rest.
static void exchange(uint64_t (*out)[LONGEST], uint64_t (*in)[LONGEST]) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    MPI_Request sends[MESSAGES];
    for (int use = 0; use < MESSAGES; use++) {
        fill(out[use], use);
        (use % 3 ? MPI_Isend : MPI_Issend)(out[use], length(use), MPI_UINT64_T, next, 0, MPI_COMM_WORLD, &sends[use]);
    }
    for (int use = 0, count; use < MESSAGES; use++) {
        MPI_Status status;
        MPI_Recv(in[use], LONGEST, MPI_UINT64_T, previous, 0, MPI_COMM_WORLD, &status);
        MPI_Get_count(&status, MPI_UINT64_T, &count);
        require(count == length(use), "length");
        verify(in[use], previous, use, "message");
    }
    for (int use = 0; use < MESSAGES; use++) MPI_Wait(&sends[use], MPI_STATUS_IGNORE);
}

static void combine(uint64_t *words) {
    enum { SUM = MESSAGES, BROADCAST };
    fill(words, SUM);
    MPI_Allreduce(MPI_IN_PLACE, words, length(SUM), MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    uint64_t first = 0;
    for (int source = 0; source < ranks; source++) first += word_of(source, SUM, 0);
    for (int i = 0, count = length(SUM); i < count; i++) require(words[i] == first + (uint64_t)i * ranks, "sum");

    fill(words, BROADCAST);
    MPI_Bcast(words, length(BROADCAST), MPI_UINT64_T, round_number % ranks, MPI_COMM_WORLD);
    verify(words, round_number % ranks, BROADCAST, "broadcast");
}

// Only one rank reaches each window, so it knows what each addition must fetch. The counter is the first word.
static void reach(MPI_Win window, uint64_t *out, uint64_t *in) {
    enum { PUT = MESSAGES + 2 };
    int next = (rank + 1) % ranks;
    uint64_t one = 1, fetched[ADDS];
    fill(out, PUT);
    MPI_Put(out, length(PUT), MPI_UINT64_T, next, 1, length(PUT), MPI_UINT64_T, window);
    for (int i = 0; i < ADDS; i++) MPI_Fetch_and_op(&one, &fetched[i], MPI_UINT64_T, next, 0, MPI_SUM, window);
    MPI_Win_flush(next, window);
    for (int i = 0; i < ADDS; i++) require(fetched[i] == (uint64_t)round_number * ADDS + i, "counter");
    MPI_Get(in, length(PUT), MPI_UINT64_T, next, 1, length(PUT), MPI_UINT64_T, window);
    MPI_Win_flush(next, window);
    verify(in, rank, PUT, "put or get");
}

int main(int count, char **arguments) {
    static uint64_t out[MESSAGES][LONGEST], in[MESSAGES][LONGEST], exposed[1 + LONGEST];
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(count == 3, "number of arguments");
    int progress = rank == 0 ? open(arguments[1], O_WRONLY | O_CREAT, 0600) : -1;
    MPI_Win window;
    MPI_Win_create(exposed, sizeof exposed, sizeof *exposed, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);

    for (int must_stop = 0; !must_stop; round_number++) {
        exchange(out, in);
        combine(out[0]);
        reach(window, out[0], in[0]);
        if (rank == 0) require(write(progress, ".", 1) == 1, "file");
        must_stop = access(arguments[2], F_OK) == 0;
        MPI_Bcast(&must_stop, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }

    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    require(exposed[0] == (uint64_t)round_number * ADDS, "total");
    if (rank == 0) printf("passed %ld rounds\n", round_number);
    MPI_Finalize();
}
