// Heat flow on a periodic plate, by explicit time steps with a halo exchange before each.
//
//     mpicc -O2 -o halo halo.c -lm
//     hawser run -- mpiexec -n 4 ./halo [SIDE [STEPS]]
//
// Each rank owns a band of rows. The plate starts as a single Fourier mode, which every step
// shrinks by a known factor, so the answer is checked cell by cell against a formula.
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static const double TOLERANCE = 1e-9;

// Rows 1 to `rows` are this rank's; rows 0 and `rows + 1` are copies of its neighbours' edges.
struct band {
    int side, first_row, rows;
    int above, below;
};

static double mode(int side, int row, int column) {
    return sin(2 * M_PI * row / side + 1) * cos(2 * M_PI * column / side);
}

static void exchange_halos(const struct band *band, double *cells) {
    int n = band->side;
    MPI_Request requests[4];
    MPI_Irecv(cells, n, MPI_DOUBLE, band->above, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Irecv(cells + (band->rows + 1) * n, n, MPI_DOUBLE, band->below, 1, MPI_COMM_WORLD, &requests[1]);
    MPI_Isend(cells + band->rows * n, n, MPI_DOUBLE, band->below, 0, MPI_COMM_WORLD, &requests[2]);
    MPI_Isend(cells + n, n, MPI_DOUBLE, band->above, 1, MPI_COMM_WORLD, &requests[3]);
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
}

static void diffuse(const struct band *band, double rate, const double *restrict now, double *restrict next) {
    int n = band->side;
    for (int row = 1; row <= band->rows; row++) {
        const double *line = now + row * n;
        for (int i = 0; i < n; i++) {
            double around = line[i - n] + line[i + n] + line[i ? i - 1 : n - 1] + line[i + 1 < n ? i + 1 : 0];
            next[row * n + i] = line[i] + rate * (around - 4 * line[i]);
        }
    }
}

// The whole number in `text`, or 0.
static int number(const char *text) {
    char *end;
    long value = strtol(text, &end, 10);
    return *end || value < 0 || value > 1000000000 ? 0 : value;
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int side = argc > 1 ? number(argv[1]) : 32, steps = argc > 2 ? number(argv[2]) : 200000;
    if (argc > 3 || side < 3 || side < ranks || side > 30000 || steps < 1) {
        if (rank == 0) fprintf(stderr, "usage: halo [SIDE [STEPS]], with SIDE from 3 to 30000 and a row for each rank\n");
        MPI_Finalize();
        return 2;
    }

    struct band band = {.side = side, .first_row = rank * side / ranks};
    band.rows = (rank + 1) * side / ranks - band.first_row;
    band.above = (rank + ranks - 1) % ranks;
    band.below = (rank + 1) % ranks;
    double *now = calloc((band.rows + 2) * side, sizeof *now), *next = calloc((band.rows + 2) * side, sizeof *next);
    if (!now || !next) {
        perror("halo");
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    for (int i = 0; i < band.rows * side; i++) now[side + i] = mode(side, band.first_row + i / side, i % side);

    // The rate is stable, and slow enough that the plate keeps heat to check at the end.
    double loss = 4 - 4 * cos(2 * M_PI / side), rate = fmin(0.2, 0.5 / (loss * steps));

    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int step = 0; step < steps; step++) {
        exchange_halos(&band, now);
        diffuse(&band, rate, now, next);
        double *previous = now;
        now = next;
        next = previous;
    }
    double seconds = MPI_Wtime() - start;

    double remaining = pow(1 - rate * loss, steps);
    int wrong = 0;
    for (int i = 0; i < band.rows * side; i++)
        wrong += !(fabs(now[side + i] - remaining * mode(side, band.first_row + i / side, i % side)) < TOLERANCE);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0 && wrong) printf("WRONG ANSWER in %d cells\n", wrong);
    if (rank == 0 && !wrong)
        printf("%.3f s for %d steps of %d x %d cells on %d ranks; the answer is correct\n", seconds, steps, side, side,
               ranks);

    free(now);
    free(next);
    MPI_Finalize();
    return wrong != 0;
}
