/* Every rank of a job adds up a slice of an integral, and an allreduce gives them all pi.
 *
 *     cc allreduce.c $(pkg-config --cflags --libs hawser) -o allreduce && mpiexec -n 4 ./allreduce
 */
#include <hawser.h>
#include <stdio.h>
#include <stdlib.h>

enum { STEPS = 100000 };

static void check(hawser_result result)
{
    if (result != HAWSER_OK) {
        fprintf(stderr, "allreduce: %s\n", hawser_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    hawser_job job;
    check(hawser_join(&job));

    double area = 0;
    for (size_t step = job.rank; step < STEPS; step += job.size) {
        double x = ((double)step + 0.5) / STEPS;
        area += 4 / (1 + x * x) / STEPS;
    }

    const hawser_operator sum = {.reduction = HAWSER_SUM, .datatype = HAWSER_F64};
    check(hawser_allreduce(job.world, &area, &area, sizeof area, &sum, HAWSER_BLOCKING));
    printf("rank %zu of %zu: pi is %.8f\n", job.rank, job.size, area);
    check(hawser_leave(&job));
    return EXIT_SUCCESS;
}
