#define _GNU_SOURCE
#include "harness.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

struct side a, b;

void same(long long actual, long long expected, const char *what, const char *file, int line)
{
    if (actual == expected)
        return;
    fprintf(stderr, "%s:%d: %s is %lld, not %lld; last error: %s\n", file, line, what, actual, expected,
            hawser_last_error());
    _exit(1);
}

hawser_endpoint *open_endpoint(void)
{
    hawser_endpoint *endpoint;
    OK(hawser_endpoint_open(&endpoint));
    return endpoint;
}

hawser_peer peer_at(hawser_endpoint *from, hawser_endpoint *to)
{
    hawser_address address;
    hawser_peer peer;
    OK(hawser_endpoint_address(to, &address));
    OK(hawser_insert(from, &address, 1, &peer));
    return peer;
}

void open_pair(void)
{
    a.endpoint = open_endpoint();
    b.endpoint = open_endpoint();
    a.peer = peer_at(a.endpoint, b.endpoint);
    b.peer = peer_at(b.endpoint, a.endpoint);
}

hawser_peer start_victim(hawser_endpoint *from, pid_t *victim)
{
    hawser_address address;
    hawser_peer peer;
    int ends[2];
    OK(pipe(ends));
    CHECK((*victim = fork()) >= 0);
    if (*victim == 0) {
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        OK(hawser_endpoint_address(open_endpoint(), &address));
        EQUAL(write(ends[1], &address, sizeof address), sizeof address);
        for (;;)
            pause();
    }
    close(ends[1]);
    EQUAL(read(ends[0], &address, sizeof address), sizeof address);
    OK(hawser_insert(from, &address, 1, &peer));
    return peer;
}

void kill_victim(pid_t victim)
{
    OK(kill(victim, SIGKILL));
    EQUAL(waitpid(victim, NULL, 0), victim);
}

hawser_event next_event(hawser_endpoint *endpoint, hawser_event_kind kind, void *context, hawser_result result,
                        const char *file, int line)
{
    hawser_event event;
    size_t count;
    same(hawser_wait(endpoint, PATIENCE_MS, &event, 1, &count), HAWSER_OK, "the wait", file, line);
    same(count, 1, "the count", file, line);
    same(event.kind, kind, "the kind", file, line);
    same((uintptr_t)event.context, (uintptr_t)context, "the context", file, line);
    same(event.result, result, "the result", file, line);
    return event;
}

size_t events_waiting(hawser_endpoint *endpoint)
{
    hawser_event events[64];
    size_t count;
    OK(hawser_poll(endpoint, events, 64, &count));
    return count;
}

static char pattern(size_t at, unsigned seed)
{
    return at * 31 + (at >> 9) + seed;
}

char *patterned(size_t len, unsigned seed)
{
    char *bytes = malloc(len + 1);
    for (size_t at = 0; at < len; at++)
        bytes[at] = pattern(at, seed);
    return bytes;
}

bool has_pattern(const char *bytes, size_t len, unsigned seed)
{
    for (size_t at = 0; at < len; at++)
        if (bytes[at] != pattern(at, seed))
            return false;
    return true;
}

int main(int argc, char **argv)
{
    EQUAL(argc, 2);
    void (*test)(void) = dlsym(RTLD_DEFAULT, argv[1]);
    CHECK(test);
    test();
    OK(hawser_endpoint_close(a.endpoint));
    OK(hawser_endpoint_close(b.endpoint));
}
