/* Sends, receives and events. */
#include "fixture.h"

#include <pthread.h>

static hawser_message probed(__typeof__(hawser_probe) look, uint64_t tag)
{
    hawser_message message;
    hawser_result result;
    while ((result = look(b.endpoint, HAWSER_ANY_PEER, tag, 0, &message)) == HAWSER_TRY_AGAIN) {}
    OK(result);
    return message;
}

void test_messages(void)
{
    const size_t lengths[] = {0, 1, 33, HAWSER_MAX_INJECT, 100000, LONG_LEN};
    char *in = malloc(LONG_LEN);
    open_pair();
    for (unsigned i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        OK(hawser_receive(b.endpoint, i % 2 ? b.peer : HAWSER_ANY_PEER, 0x100, 0xff, in, LONG_LEN, CONTEXT(1)));
        OK(hawser_send(a.endpoint, a.peer, 0x100 + i, patterned(lengths[i], i), lengths[i], HAWSER_BUFFERED, CONTEXT(2)));
        hawser_event event = RECEIVED(b, 1);
        CHECK(event.peer == b.peer && event.tag == 0x100 + i && event.length == lengths[i]);
        CHECK(has_pattern(in, lengths[i], i));
        DONE(a, 2);
    }
    OK(hawser_inject(a.endpoint, peer_at(a.endpoint, a.endpoint), UINT64_MAX, NULL, 0));
    OK(hawser_receive(a.endpoint, HAWSER_ANY_PEER, UINT64_MAX, 0, NULL, 0, NULL));
    EQUAL(RECEIVED(a, 0).length, 0);
    EQUAL(hawser_wait(a.endpoint, 1, &(hawser_event){0}, 1, &(size_t){0}), HAWSER_TIMED_OUT);
}

void test_completions(void)
{
    char in;
    open_pair();
    OK(hawser_send(a.endpoint, a.peer, 1, "m", 1, HAWSER_MATCHED, CONTEXT(1)));
    OK(hawser_send(a.endpoint, a.peer, 2, "d", 1, HAWSER_DELIVERED, CONTEXT(2)));
    DONE(a, 2);
    OK(hawser_probe(b.endpoint, b.peer, 2, 0, &(hawser_message){0}));
    EQUAL(events_waiting(a.endpoint), 0);
    OK(hawser_receive(b.endpoint, b.peer, 1, 0, &in, 1, NULL));
    DONE(a, 1);
}

/* A failure ends its batch, so that the last error is its own. */
void test_truncation(void)
{
    char in[3][4] = {0};
    hawser_event events[3];
    size_t count;
    open_pair();
    OK(hawser_inject(a.endpoint, a.peer, 0, "ab", 2));
    OK(hawser_inject(a.endpoint, a.peer, 1, "too long", 8));
    OK(hawser_inject(a.endpoint, a.peer, 2, "cd", 2));
    probed(hawser_probe, 2);
    for (int i = 0; i < 3; i++)
        OK(hawser_receive(b.endpoint, b.peer, i, 0, in[i], 3, CONTEXT(i)));
    OK(hawser_poll(b.endpoint, events, 3, &count));
    CHECK(count == 2 && events[0].result == HAWSER_OK && events[1].result == HAWSER_TRUNCATED && events[1].length == 8);
    SAYS("8 bytes");
    CHECK(strcmp(in[1], "too") == 0);
    RECEIVED(b, 2);
}

void test_probe_and_claim(void)
{
    char *in = malloc(LONG_LEN);
    open_pair();
    EQUAL(hawser_probe(b.endpoint, b.peer, 5, 0, &(hawser_message){0}), HAWSER_TRY_AGAIN);
    OK(hawser_send(a.endpoint, a.peer, 5, patterned(LONG_LEN, 1), LONG_LEN, HAWSER_BUFFERED, CONTEXT(1)));
    hawser_message message = probed(hawser_probe, 5);
    CHECK(message.peer == b.peer && message.tag == 5 && message.length == LONG_LEN);
    REFUSED(hawser_receive_claimed(b.endpoint, message.claim, in, LONG_LEN, NULL), "hawser_claim");

    message = probed(hawser_claim, 5);
    EQUAL(hawser_probe(b.endpoint, b.peer, 5, 0, &(hawser_message){0}), HAWSER_TRY_AGAIN);
    OK(hawser_receive_claimed(b.endpoint, message.claim, in, LONG_LEN, CONTEXT(2)));
    CHECK(has_pattern(in, RECEIVED(b, 2).length, 1));
    DONE(a, 1);
    EQUAL(hawser_receive_claimed(b.endpoint, message.claim, in, LONG_LEN, NULL), HAWSER_INVALID_ARGUMENT);
}

void test_cancel(void)
{
    char in[2] = {0};
    open_pair();
    OK(hawser_receive(b.endpoint, b.peer, 1, 0, &in[0], 1, CONTEXT(1)));
    OK(hawser_receive(b.endpoint, b.peer, 1, 0, &in[1], 1, CONTEXT(2)));
    OK(hawser_cancel(b.endpoint, CONTEXT(1)));
    EVENT(b.endpoint, HAWSER_EVENT_RECEIVED, CONTEXT(1), HAWSER_CANCELED);
    OK(hawser_inject(a.endpoint, a.peer, 1, "x", 1));
    RECEIVED(b, 2);
    CHECK(in[0] == 0 && in[1] == 'x');
    OK(hawser_cancel(b.endpoint, CONTEXT(2)));
    EQUAL(events_waiting(b.endpoint), 0);
}

void test_back_pressure(void)
{
    long block[HAWSER_MAX_INJECT / sizeof(long)] = {0}, sent = 0;
    hawser_result result;
    open_pair();
    while ((result = hawser_inject(a.endpoint, a.peer, 1, block, sizeof block)) == HAWSER_OK)
        block[0] = ++sent;
    EQUAL(result, HAWSER_TRY_AGAIN);
    for (long i = 0; i < sent; i++) {
        OK(hawser_receive(b.endpoint, b.peer, 1, 0, block, sizeof block, NULL));
        RECEIVED(b, 0);
        EQUAL(block[0], i);
    }
    OK(hawser_inject(a.endpoint, a.peer, 1, block, sizeof block));
}

enum { THREADS = 3, EACH = 200 };
static long arrived[THREADS][EACH];

static void *post_and_send(void *argument)
{
    uintptr_t thread = (uintptr_t)argument;
    for (long i = 0; i < EACH; i++) {
        OK(hawser_receive(b.endpoint, b.peer, thread, 0, &arrived[thread][i], sizeof i, NULL));
        OK(hawser_inject(a.endpoint, a.peer, thread, &i, sizeof i));
    }
    return NULL;
}

void test_threads(void)
{
    pthread_t threads[THREADS];
    open_pair();
    for (int i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, post_and_send, CONTEXT(i)));
    for (int i = 0; i < THREADS * EACH; i++)
        RECEIVED(b, 0);
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
    for (int i = 0; i < THREADS * EACH; i++)
        EQUAL(arrived[i / EACH][i % EACH], i % EACH);
}
