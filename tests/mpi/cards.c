/* A little of everything on two ranks, for the bench of cards. With an argument, a put must be one work request. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"

#define LONGEST (300 << 10)

static const int LENGTHS[] = {8, 300, 9000, 64 << 10, LONGEST};
static int rank, size, next, previous;
static char *out, *in;

static int is_filled(const char *bytes, int len, char byte)
{
    return bytes[0] == byte && memcmp(bytes, bytes + 1, len - 1) == 0;
}

static void messages(void)
{
    for (int i = 0; i < 5; i++) {
        memset(out, rank + i, LENGTHS[i]);
        MPI_Sendrecv(out, LENGTHS[i], MPI_BYTE, next, 0, in, LENGTHS[i], MPI_BYTE, previous, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        REQUIRE(is_filled(in, LENGTHS[i], previous + i));
    }
    int sum;
    MPI_Allreduce(&size, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    REQUIRE(sum == size * size);
}

static long work_requests(void)
{
    long (*count)(const char *) = dlsym(RTLD_DEFAULT, "card_count");
    return count("work_requests");
}

/* Rank 0 puts and gets, while rank 1 waits outside MPI for the last put. */
static void window(int is_counted)
{
    volatile char *memory = calloc(1, LONGEST + 1);
    MPI_Win win;
    MPI_Win_create((char *)memory, LONGEST + 1, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    MPI_Win_lock_all(0, win);
    for (int i = 0; i < 3 && rank == 0; i++) {
        MPI_Put(out, 1, MPI_BYTE, 1, 0, 1, MPI_BYTE, win);
        MPI_Win_flush(1, win);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    long at_start = work_requests();
    if (rank == 0) {
        for (int i = 0; i < 5; i++) {
            memset(out, 10 + i, LENGTHS[i]);
            long before = work_requests();
            MPI_Put(out, LENGTHS[i], MPI_BYTE, 1, 0, LENGTHS[i], MPI_BYTE, win);
            MPI_Win_flush(1, win);
            REQUIRE(!is_counted || work_requests() == before + 1);
            MPI_Get(in, LENGTHS[i], MPI_BYTE, 1, 0, LENGTHS[i], MPI_BYTE, win);
            MPI_Win_flush(1, win);
            REQUIRE(!is_counted || work_requests() == before + 2);
            REQUIRE(is_filled(in, LENGTHS[i], 10 + i));
        }
        MPI_Put(out, 1, MPI_BYTE, 1, LONGEST, 1, MPI_BYTE, win);
        MPI_Win_flush(1, win);
    } else if (rank == 1) {
        while (!memory[LONGEST])
            sched_yield();
        REQUIRE(!is_counted || work_requests() == at_start);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    next = (rank + 1) % size, previous = (rank + size - 1) % size;
    out = malloc(LONGEST), in = malloc(LONGEST);
    messages();
    window(argc > 1);
    if (rank == 0)
        puts("all passed");
    return MPI_Finalize();
}
