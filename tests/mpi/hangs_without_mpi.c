// A job of hawser.h in which rank 1 waits for the wrong tag. Each rank first prints its pid.
#include <hawser.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    hawser_job job;
    if (hawser_join(&job) != HAWSER_OK) return 1;
    printf("rank %zu has pid %d\n", job.rank, getpid());
    fflush(stdout);
    char byte = 0;
    if (job.rank == 0) hawser_inject(job.endpoint, job.peers[1], 7, &byte, 1);
    hawser_receive(job.endpoint, job.peers[1 - job.rank], 8, 0, &byte, 1, NULL);
    hawser_wait(job.endpoint, -1, &(hawser_event){0}, 1, &(size_t){0});
    return 1;
}
