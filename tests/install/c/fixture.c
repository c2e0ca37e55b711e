#include "fixture.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

struct side a, b;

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
    check_equal(hawser_wait(endpoint, PATIENCE_MS, &event, 1, &count), HAWSER_OK, "the wait", file, line);
    check_equal(count, 1, "the count", file, line);
    check_equal(event.kind, kind, "the kind", file, line);
    check_equal((uintptr_t)event.context, (uintptr_t)context, "the context", file, line);
    check_equal(event.result, result, "the result", file, line);
    return event;
}

size_t events_waiting(hawser_endpoint *endpoint)
{
    hawser_event events[64];
    size_t count;
    OK(hawser_poll(endpoint, events, 64, &count));
    return count;
}

void tear_down(void)
{
    OK(hawser_endpoint_close(a.endpoint));
    OK(hawser_endpoint_close(b.endpoint));
}

const char *last_error(void)
{
    return hawser_last_error();
}
