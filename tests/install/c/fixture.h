/* Endpoints of hawser.h, for the cases. */
#pragma once

#include "check.h"

#include <hawser.h>
#include <sys/types.h>

#define SAYS(words) CHECK(strstr(hawser_last_error(), words))
#define REFUSED(call, words) (EQUAL(call, HAWSER_INVALID_ARGUMENT), SAYS(words))

struct side {
    hawser_endpoint *endpoint;
    hawser_peer peer;
};

/* Two endpoints, each the other's peer. They are closed after the case. */
extern struct side a, b;
void open_pair(void);

hawser_endpoint *open_endpoint(void);
hawser_peer peer_at(hawser_endpoint *from, hawser_endpoint *to);

/* Starts a process that opens an endpoint and waits to be killed, and gives that endpoint as a peer of `from`. */
hawser_peer start_victim(hawser_endpoint *from, pid_t *victim);
void kill_victim(pid_t victim);

/* The next event, which must be as the arguments say. */
#define EVENT(endpoint, kind, context, result) next_event(endpoint, kind, context, result, __FILE__, __LINE__)
#define DONE(side, context) EVENT((side).endpoint, HAWSER_EVENT_DONE, CONTEXT(context), HAWSER_OK)
#define RECEIVED(side, context) EVENT((side).endpoint, HAWSER_EVENT_RECEIVED, CONTEXT(context), HAWSER_OK)
hawser_event next_event(hawser_endpoint *, hawser_event_kind, void *, hawser_result, const char *file, int line);
size_t events_waiting(hawser_endpoint *endpoint);
