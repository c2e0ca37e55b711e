/* Connecting, and peers that fail. */
#include "fixture.h"

static hawser_peer_info query(hawser_endpoint *endpoint, hawser_peer peer)
{
    hawser_peer_info info;
    OK(hawser_peer_query(endpoint, peer, &info));
    return info;
}

void test_connect_all(void)
{
    char in[5];
    pid_t victim;
    open_pair();
    hawser_peer peers[] = {a.peer, peer_at(a.endpoint, a.endpoint), start_victim(a.endpoint, &victim)};
    EQUAL(query(a.endpoint, a.peer).state, HAWSER_STATE_IDLE);
    OK(hawser_connect_all(a.endpoint, peers, 2, HAWSER_FOREVER, CONTEXT(1)));
    DONE(a, 1);
    hawser_peer_info info = query(a.endpoint, a.peer);
    CHECK(info.state == HAWSER_STATE_CONNECTED && info.failure == HAWSER_OK && info.sent.messages == 0);
    EQUAL(info.link, strcmp(getenv("HAWSER_LINKS"), "shm") == 0 ? HAWSER_LINK_SHM : HAWSER_LINK_TCP);

    OK(hawser_inject(a.endpoint, a.peer, 1, "hello", 5));
    OK(hawser_receive(b.endpoint, b.peer, 1, 0, in, 5, NULL));
    RECEIVED(b, 0);
    hawser_traffic sent = query(a.endpoint, a.peer).sent, received = query(b.endpoint, b.peer).received;
    CHECK(sent.messages == 1 && sent.bytes == 5 && received.messages == 1 && received.bytes == 5);

    kill_victim(victim);
    OK(hawser_connect_all(a.endpoint, peers, 3, PATIENCE_MS, CONTEXT(2)));
    hawser_event event;
    do
        OK(hawser_wait(a.endpoint, PATIENCE_MS, &event, 1, &(size_t){0}));
    while (event.kind != HAWSER_EVENT_DONE);
    CHECK(event.context == CONTEXT(2) && event.result == HAWSER_PEER_UNREACHABLE);
    EQUAL(query(a.endpoint, peers[2]).state, HAWSER_STATE_FAILED);
}

void test_killed_peer(void)
{
    char in;
    pid_t victim;
    open_pair();
    hawser_peer doomed = start_victim(a.endpoint, &victim);
    OK(hawser_receive(a.endpoint, HAWSER_ANY_PEER, 1, 0, &in, 1, CONTEXT(1)));
    OK(hawser_receive(a.endpoint, doomed, 2, 0, &in, 1, CONTEXT(2)));
    OK(hawser_send(a.endpoint, doomed, 3, "x", 1, HAWSER_DELIVERED, CONTEXT(3)));
    DONE(a, 3);
    kill_victim(victim);

    EQUAL(EVENT(a.endpoint, HAWSER_EVENT_RECEIVED, CONTEXT(2), HAWSER_PEER_BROKEN).peer, doomed);
    SAYS("lost its connection");
    EQUAL(EVENT(a.endpoint, HAWSER_EVENT_PEER_FAILED, NULL, HAWSER_PEER_BROKEN).peer, doomed);
    EQUAL(query(a.endpoint, doomed).failure, HAWSER_PEER_BROKEN);

    OK(hawser_inject(b.endpoint, b.peer, 1, "y", 1));
    EQUAL(RECEIVED(a, 1).peer, a.peer);

    OK(hawser_send(a.endpoint, doomed, 3, "x", 1, HAWSER_BUFFERED, CONTEXT(4)));
    EQUAL(EVENT(a.endpoint, HAWSER_EVENT_DONE, CONTEXT(4), HAWSER_PEER_UNREACHABLE).peer, doomed);
    EQUAL(hawser_inject(a.endpoint, doomed, 3, "x", 1), HAWSER_PEER_UNREACHABLE);
}

void test_departed_peer(void)
{
    char in;
    open_pair();
    OK(hawser_receive(a.endpoint, a.peer, 1, 0, &in, 1, CONTEXT(1)));
    OK(hawser_inject(b.endpoint, b.peer, 1, "z", 1));
    OK(hawser_endpoint_close(b.endpoint));
    b.endpoint = NULL;
    RECEIVED(a, 1);
    EQUAL(EVENT(a.endpoint, HAWSER_EVENT_PEER_FAILED, NULL, HAWSER_PEER_CLOSED).peer, a.peer);
    EQUAL(hawser_inject(a.endpoint, a.peer, 1, "x", 1), HAWSER_PEER_CLOSED);
}
