// What the self-checking MPI programs share.
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define REQUIRE(condition) ((condition) ? (void)0 : fail(#condition, __FILE__, __LINE__))

// Open MPI 5 has sessions and MPI_Isendrecv, but no large counts, so it claims only MPI 3.1.
#define HAS_LARGE_COUNTS (MPI_VERSION >= 4)
#define HAS_MPI_4_CALLS (MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5)

// It does not call MPI_Abort, which a program with only sessions or past MPI_Finalize cannot.
static inline void fail(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
    _exit(3);
}

static inline int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static inline int count_of(const MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

static inline bool was_cancelled(const MPI_Status *status) {
    int cancelled;
    MPI_Test_cancelled(status, &cancelled);
    return cancelled;
}
