/* What a short message costs. This file stands in for glibc's allocator, to count its calls. */
#include "harness.h"

void *__libc_malloc(size_t), *__libc_realloc(void *, size_t);

static _Thread_local size_t allocations;

void *malloc(size_t size)
{
    allocations++;
    return __libc_malloc(size);
}

void *realloc(void *old, size_t size)
{
    allocations++;
    return __libc_realloc(old, size);
}

static void round_of_calls(void)
{
    char in[2][8];
    OK(hawser_receive(b.endpoint, b.peer, 1, 0, in[0], 8, NULL));
    OK(hawser_receive(b.endpoint, HAWSER_ANY_PEER, 1, 0, in[1], 8, NULL));
    OK(hawser_inject(a.endpoint, a.peer, 1, "message", 8));
    OK(hawser_send(a.endpoint, a.peer, 1, "message", 8, HAWSER_BUFFERED, NULL));
    for (size_t events = 0; events < 3;)
        events += events_waiting(a.endpoint) + events_waiting(b.endpoint);
    EQUAL(hawser_probe(b.endpoint, b.peer, 1, 0, &(hawser_message){0}), HAWSER_TRY_AGAIN);
}

/* A helper thread that steps in may cause a few, so the bound is far below one a round rather than zero. */
void test_no_allocation(void)
{
    enum { ROUNDS = 10000 };
    open_pair();
    round_of_calls();
    CHECK(allocations > 0);
    allocations = 0;
    for (int i = 0; i < ROUNDS; i++)
        round_of_calls();
    EQUAL(allocations / (ROUNDS / 100), 0);
}
