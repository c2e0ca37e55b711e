/* What a short message costs. */
#include "fixture.h"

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

void test_no_allocation(void)
{
    open_pair();
    check_no_allocation(round_of_calls);
}

void test_no_system_call(void)
{
    open_pair();
    check_no_system_call(round_of_calls);
}
