/* Calls that must be refused, and must then have done nothing. */
#include "fixture.h"

#include <sys/wait.h>
#include <unistd.h>

void test_bad_arguments(void)
{
    static char bytes[HAWSER_MAX_INJECT + 1];
    hawser_address addresses[2] = {0};
    hawser_peer peers[2] = {7, 7};
    hawser_event event;
    size_t count;
    CHECK(*hawser_last_error() == '\0');
    open_pair();

    REFUSED(hawser_endpoint_open(NULL), "null");
    REFUSED(hawser_endpoint_address(NULL, addresses), "endpoint is null");
    REFUSED(hawser_endpoint_address(a.endpoint, NULL), "output is null");
    OK(hawser_endpoint_address(b.endpoint, &addresses[0]));
    REFUSED(hawser_insert(a.endpoint, addresses, 2, peers), "not a Hawser address");
    CHECK(peers[0] == 7 && peers[1] == 7);
    REFUSED(hawser_insert(a.endpoint, NULL, 1, peers), "null");
    REFUSED(hawser_insert(a.endpoint, addresses, -1, peers), "negative");
    OK(hawser_insert(a.endpoint, NULL, 0, NULL));

    const hawser_peer strangers[] = {b.peer, UINT64_MAX, a.peer + 1000};
    for (int i = 0; i < 3; i++) {
        REFUSED(hawser_inject(a.endpoint, strangers[i], 1, bytes, 1), "does not belong");
        REFUSED(hawser_send(a.endpoint, strangers[i], 1, bytes, 1, HAWSER_BUFFERED, NULL), "does not belong");
        REFUSED(hawser_receive(a.endpoint, strangers[i], 1, 0, bytes, 1, NULL), "does not belong");
        REFUSED(hawser_probe(a.endpoint, strangers[i], 1, 0, &(hawser_message){0}), "does not belong");
        REFUSED(hawser_peer_query(a.endpoint, strangers[i], &(hawser_peer_info){0}), "does not belong");
        REFUSED(hawser_connect_all(a.endpoint, &strangers[i], 1, 0, NULL), "does not belong");
    }
    REFUSED(hawser_inject(a.endpoint, HAWSER_ANY_PEER, 1, bytes, 1), "does not belong");
    REFUSED(hawser_inject(NULL, a.peer, 1, bytes, 1), "endpoint is null");
    REFUSED(hawser_inject(a.endpoint, a.peer, 1, NULL, 1), "null");
    REFUSED(hawser_inject(a.endpoint, a.peer, 1, bytes, sizeof bytes), "at most 8192");
    REFUSED(hawser_send(a.endpoint, a.peer, 1, bytes, -1, HAWSER_BUFFERED, NULL), "negative");
    REFUSED(hawser_send(a.endpoint, a.peer, 1, bytes, 1, 99, NULL), "hawser_completion");
    REFUSED(hawser_send(a.endpoint, a.peer, 1, bytes, 1, HAWSER_BUFFERED, HAWSER_SILENT), "one-sided");
    REFUSED(hawser_connect_all(a.endpoint, &a.peer, 1, 0, HAWSER_SILENT), "one-sided");
    REFUSED(hawser_receive(a.endpoint, a.peer, 1, 0, NULL, 1, NULL), "null");
    REFUSED(hawser_claim(a.endpoint, a.peer, 1, 0, NULL), "null");
    EQUAL(hawser_receive_claimed(a.endpoint, 12345, bytes, 1, NULL) == HAWSER_OK, false);
    REFUSED(hawser_cancel(NULL, NULL), "null");
    REFUSED(hawser_poll(a.endpoint, NULL, 1, &count), "null");
    REFUSED(hawser_poll(a.endpoint, &event, 1, NULL), "null");
    REFUSED(hawser_wait(a.endpoint, HAWSER_FOREVER, &event, 0, &count), "room");
    EQUAL(events_waiting(a.endpoint), 0);
}

void test_settings(void)
{
    char value[8];
    hawser_endpoint *untouched = CONTEXT(7);
    setenv("HAWSER_LINKS", " TCP, shm,", true);
    OK(hawser_setting("HAWSER_LINKS", value, sizeof value));
    CHECK(strcmp(value, "tcp,shm") == 0);
    REFUSED(hawser_setting("HAWSER_LINKS", value, sizeof value - 1), "does not fit");
    REFUSED(hawser_setting("HAWSER_LINK", value, sizeof value), "no setting");
    REFUSED(hawser_setting(NULL, value, sizeof value), "null");

    setenv("HAWSER_LINKS", "pigeon", true);
    EQUAL(hawser_endpoint_open(&untouched), HAWSER_BAD_SETTING);
    SAYS("HAWSER_LINKS=\"pigeon\"");
    CHECK(untouched == CONTEXT(7));
}

void test_forked_child(void)
{
    int status;
    open_pair();
    OK(hawser_send(a.endpoint, a.peer, 1, NULL, 0, HAWSER_DELIVERED, NULL));
    DONE(a, 0);
    if (fork() == 0) {
        EQUAL(hawser_inject(a.endpoint, a.peer, 1, NULL, 0), HAWSER_CLOSED);
        OK(hawser_endpoint_close(a.endpoint));
        _exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    OK(hawser_send(a.endpoint, a.peer, 1, NULL, 0, HAWSER_DELIVERED, NULL));
    DONE(a, 0);
}
