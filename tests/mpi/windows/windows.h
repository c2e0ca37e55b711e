// Checks MPI's windows.
//
//     windows mix SEED ROUNDS [threads|forbidden]    a random mix of windows, epochs, operations and datatypes
//     windows CASE                                   one of cases.c
#pragma once

#include "../check.h"
#include <stdint.h>

enum flavor { CREATED, ALLOCATED, DYNAMIC, FLAVORS };

struct window {
    MPI_Win handle;
    MPI_Comm comm;
    int rank, ranks;
    enum flavor flavor;
    char *memory;
    // By rank: the displacement of its first byte, and its unit.
    MPI_Aint *starts;
    int unit;
};

// Its memory is zeroed.
struct window open_window(MPI_Comm comm, enum flavor flavor, MPI_Aint size, int unit);
void close_window(struct window *window);

static inline MPI_Aint place(const struct window *window, int rank, MPI_Aint offset) {
    return window->starts[rank] + offset / window->unit;
}

// Returns how many operations this rank has made.
long mix(MPI_Comm comm, uint64_t seed, int rounds);
void contend(MPI_Comm comm, enum flavor flavor);
// False if there is no such case.
bool run_case(const char *name);
