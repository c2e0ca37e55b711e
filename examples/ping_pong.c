/* Two processes bounce a message through hawser.h, and report its latency.
 *
 *     cc ping_pong.c $(pkg-config --cflags --libs hawser) -o ping_pong && ./ping_pong [ROUNDS]
 */
#define _POSIX_C_SOURCE 200809L
#include <hawser.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { BALL = 7 };

static void fail(const char *why)
{
    fprintf(stderr, "ping_pong: %s\n", why);
    exit(EXIT_FAILURE);
}

static void check(hawser_result result)
{
    if (result != HAWSER_OK)
        fail(hawser_last_error());
}

/* Each side has one operation under way at a time, so the next event is that one's. */
static void finish(hawser_endpoint *endpoint)
{
    hawser_event event;
    size_t count;
    check(hawser_wait(endpoint, HAWSER_FOREVER, &event, 1, &count));
    check(event.result);
}

/* A runtime would use its launcher's exchange here. An address holds a secret, so the channel must be private. */
static hawser_peer meet(hawser_endpoint *endpoint, int channel)
{
    hawser_address mine, theirs;
    hawser_peer peer;
    check(hawser_endpoint_address(endpoint, &mine));
    if (write(channel, &mine, sizeof mine) != sizeof mine || read(channel, &theirs, sizeof theirs) != sizeof theirs)
        fail("cannot exchange addresses");
    check(hawser_insert(endpoint, &theirs, 1, &peer));
    check(hawser_connect_all(endpoint, &peer, 1, 60000, NULL));
    finish(endpoint);
    return peer;
}

static void hit(hawser_endpoint *endpoint, hawser_peer peer, long ball)
{
    hawser_result result;
    size_t none;
    while ((result = hawser_inject(endpoint, peer, BALL, &ball, sizeof ball)) == HAWSER_TRY_AGAIN)
        check(hawser_poll(endpoint, NULL, 0, &none));
    check(result);
}

static void expect(hawser_endpoint *endpoint, hawser_peer peer, long expected)
{
    long ball;
    check(hawser_receive(endpoint, peer, BALL, 0, &ball, sizeof ball, NULL));
    finish(endpoint);
    if (ball != expected)
        fail("the wrong message came");
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void serve(hawser_endpoint *endpoint, hawser_peer peer, long rounds)
{
    static const char *const links[] = {"no link", "shm", "verbs", "tcp"};
    hawser_peer_info info;
    check(hawser_peer_query(endpoint, peer, &info));
    const char *link = links[info.link];

    double start = seconds();
    for (long round = 0; round < rounds; round++) {
        hit(endpoint, peer, round);
        expect(endpoint, peer, round);
    }
    double latency = (seconds() - start) / rounds / 2;
    check(hawser_peer_query(endpoint, peer, &info));
    printf("%" PRIu64 " round trips over %s, %.3f us each way\n", info.received.messages, link, latency * 1e6);
}

static void answer(hawser_endpoint *endpoint, hawser_peer peer, long rounds)
{
    for (long round = 0; round < rounds; round++) {
        expect(endpoint, peer, round);
        hit(endpoint, peer, round);
    }
}

int main(int argc, char **argv)
{
    long rounds = argc > 1 ? atol(argv[1]) : 100000;
    int channel[2], status = 0;
    if (rounds < 1)
        fail("usage: ping_pong [ROUNDS]");
    pid_t child = socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel) == 0 ? fork() : -1;
    if (child < 0)
        fail("cannot start the second process");
    close(channel[!child]);

    hawser_endpoint *endpoint;
    check(hawser_endpoint_open(&endpoint));
    hawser_peer peer = meet(endpoint, channel[!!child]);
    (child ? serve : answer)(endpoint, peer, rounds);
    check(hawser_endpoint_close(endpoint));

    if (child)
        waitpid(child, &status, 0);
    return status == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
