// Episodes, and their steps other than a single message.
#include <limits.h>

#include "mix.h"

// Every rank sends to the one a fixed distance on.
typedef struct {
    int to, from, tag;
    Content out, in;
} Shift;

static Shift random_shift(Episode *episode, int distance, int most_bytes) {
    Shift shift = {.to = (episode->rank + distance) % episode->ranks, .tag = fresh_tag(episode)};
    shift.from = (episode->rank + episode->ranks - distance) % episode->ranks;
    shift.out = shift.in = random_content(&episode->plan, most_bytes);
    episode->sends++;
    return shift;
}

// The two buffers of a shift. Each rank sends other bytes.
static void prepare(const Episode *episode, const Shift *shift, int turn, Buffer *out, Buffer *in) {
    refill(out, shift->out.seed + episode->rank + 7 * turn);
    blank(in, shift->in.seed + shift->from + 7 * turn);
}

static Expected arrival(const Shift *shift, Buffer *in) {
    return (Expected){.kind = RECEIVED, .buffer = in, .source = shift->from, .tag = shift->tag};
}

static void sendrecv(Episode *episode) {
    Shift shift = random_shift(episode, below(&episode->plan, episode->ranks), INT_MAX);
    Buffer *out = outgoing(shift.out), *in = incoming(shift.in, &episode->own);
    MPI_Status status;
    prepare(episode, &shift, 0, out, in);
    EITHER(&episode->own, Sendrecv, out->address, out->count, out->type, shift.to, shift.tag, in->address, in->count,
           in->type, shift.from, shift.tag, episode->comm, &status);
    check_completion(arrival(&shift, in), &status);
    release(out);
}

static void sendrecv_replace(Episode *episode) {
    Shift shift = random_shift(episode, below(&episode->plan, episode->ranks), INT_MAX);
    Buffer *both = outgoing(shift.out);
    MPI_Status status;
    refill(both, shift.out.seed + episode->rank);
    EITHER(&episode->own, Sendrecv_replace, both->address, both->count, both->type, shift.to, shift.tag, shift.from,
           shift.tag, episode->comm, &status);
    both->content.seed = shift.in.seed + shift.from;
    check_completion(arrival(&shift, both), &status);
}

#if HAS_MPI_4_CALLS
// MPICH leaves the status of these calls empty, and 4.0 frees a derived datatype once too often.
static void isendrecv(Episode *episode) {
    Shift shift = random_shift(episode, below(&episode->plan, episode->ranks), INT_MAX);
    Buffer *out = plain_bytes(shift.out), *in = plain_bytes(shift.in);
    MPI_Request request;
    prepare(episode, &shift, 0, out, in);
    if (one_in(&episode->own, 2)) {
        EITHER(&episode->own, Isendrecv, out->address, out->count, out->type, shift.to, shift.tag, in->address,
               in->count, in->type, shift.from, shift.tag, episode->comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        check_completion((Expected){.kind = DELIVERED, .buffer = in}, NULL);
        release(out);
    } else {
        EITHER(&episode->own, Isendrecv_replace, out->address, out->count, out->type, shift.to, shift.tag, shift.from,
               shift.tag, episode->comm, &request);
        out->content.seed = in->content.seed;
        add_pending(&episode->pending, request, (Expected){.kind = DELIVERED, .buffer = out});
        release(in);
    }
}
#endif

// The standard lets this deadlock, but no MPI does for a short message.
static void all_send_first(Episode *episode) {
    if (episode->ranks == 1) return;
    Shift shift = random_shift(episode, 1, 200);
    Buffer *out = outgoing(shift.out), *in = incoming(shift.in, &episode->own);
    MPI_Status status;
    prepare(episode, &shift, 0, out, in);
    MPI_Send(out->address, out->count, out->type, shift.to, shift.tag, episode->comm);
    release(out);
    MPI_Recv(in->address, in->count, in->type, shift.from, shift.tag, episode->comm, &status);
    check_completion(arrival(&shift, in), &status);
}

static void restart(Episode *episode) {
    Shift shift = random_shift(episode, below(&episode->plan, episode->ranks), 256 << 10);
    Buffer *out = outgoing(shift.out), *in = incoming(shift.in, &episode->own);
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Recv_init(in->address, in->count, in->type, shift.from, shift.tag, episode->comm, &requests[0]);
    (one_in(&episode->own, 2) ? MPI_Send_init : MPI_Ssend_init)(out->address, out->count, out->type, shift.to,
                                                                shift.tag, episode->comm, &requests[1]);
    forget_type(in);
    forget_type(out);
    for (int turn = 0; turn < 3; turn++) {
        prepare(episode, &shift, turn, out, in);
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, statuses);
        REQUIRE(statuses[0].MPI_SOURCE == shift.from && statuses[0].MPI_TAG == shift.tag);
        verify_length(in, &statuses[0]);
        verify(in);
    }
    for (int i = 0; i < 2; i++) add_pending(&episode->pending, requests[i], (Expected){.persistent = true});
    release(in);
    release(out);
}

// Each sender's messages arrive in order, whatever the wildcards.
static void fan_in(Episode *episode) {
    if (episode->reorders || episode->names_sources) return;
    int root = below(&episode->plan, episode->ranks), each = 1 + below(&episode->plan, 40), next[episode->ranks];
    memset(next, 0, sizeof next);
    for (int i = 0; i < each && episode->rank != root; i++, episode->sends++)
        MPI_Send((int[]){episode->rank, i}, 2, MPI_INT, root, i % 3, episode->comm);
    for (int i = 0; i < each * (episode->ranks - 1) && episode->rank == root; i++) {
        int message[2];
        MPI_Status status;
        MPI_Recv(message, 2, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, episode->comm, &status);
        REQUIRE(status.MPI_SOURCE == message[0] && status.MPI_TAG == message[1] % 3);
        REQUIRE(message[1] == next[message[0]]++);
    }
    MPI_Barrier(episode->comm);
}

static void collective(Episode *episode) {
    int base = below(&episode->plan, 1000), ranks = episode->ranks, *sum = malloc(sizeof *sum);
    Expected expected = {.kind = SUMMED, .sum = sum, .tag = ranks * base + ranks * (ranks - 1) / 2};
    MPI_Request request;
    *sum = base + episode->rank;
    if (one_in(&episode->plan, 3)) {
        MPI_Allreduce(MPI_IN_PLACE, sum, 1, MPI_INT, MPI_SUM, episode->comm);
        check_completion(expected, NULL);
    } else {
        MPI_Iallreduce(MPI_IN_PLACE, sum, 1, MPI_INT, MPI_SUM, episode->comm, &request);
        add_pending(&episode->pending, request, expected);
    }
}

static int query_generalized(void *state, MPI_Status *status) {
    (void)state;
    MPI_Status_set_cancelled(status, 0);
    return MPI_Status_set_elements(status, MPI_BYTE, GENERALIZED_BYTES);
}

static int free_generalized(void *state) { return (void)state, MPI_SUCCESS; }
static int cancel_generalized(void *state, int complete) { return (void)state, (void)complete, MPI_SUCCESS; }

static void generalized(Episode *episode) {
    MPI_Request request;
    MPI_Grequest_start(query_generalized, free_generalized, cancel_generalized, NULL, &request);
    MPI_Grequest_complete(request);
    add_pending(&episode->pending, request, (Expected){.kind = GENERALIZED});
}

static void nobody(Episode *episode) {
    static int unused;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Message message;
    MPI_Status status;
    switch (below(&episode->own, 4)) {
    case 0: add_pending(&episode->pending, request, (Expected){.kind = NOTHING}); break;
    case 1:
        MPI_Isend(&unused, 1, MPI_INT, MPI_PROC_NULL, 0, episode->comm, &request);
        add_pending(&episode->pending, request, (Expected){.kind = SENT});
        break;
    case 2:
        MPI_Irecv(&unused, 1, MPI_INT, MPI_PROC_NULL, 0, episode->comm, &request);
        add_pending(&episode->pending, request, (Expected){.kind = FROM_NOBODY});
        break;
    default:
        MPI_Mprobe(MPI_PROC_NULL, 0, episode->comm, &message, &status);
        REQUIRE(message == MPI_MESSAGE_NO_PROC);
        MPI_Mrecv(&unused, 1, MPI_INT, &message, &status);
        REQUIRE(status.MPI_SOURCE == MPI_PROC_NULL && status.MPI_TAG == MPI_ANY_TAG && message == MPI_MESSAGE_NULL);
    }
}

static void cancel_receive(Episode *episode) {
    int tag = fresh_tag(episode), found;
    int source = one_in(&episode->own, 2) ? MPI_ANY_SOURCE : below(&episode->own, episode->ranks);
    Buffer *in = incoming((Content){.size = 0}, &episode->own);
    MPI_Request request;
    MPI_Iprobe(source, tag, episode->comm, &found, MPI_STATUS_IGNORE);
    REQUIRE(!found);
    MPI_Irecv(in->address, in->count, in->type, source, tag, episode->comm, &request);
    MPI_Cancel(&request);
    add_pending(&episode->pending, request, (Expected){.kind = CANCELLED, .buffer = in});
}

// Either the cancellation succeeds or the message arrives.
static void cancel_send(Episode *episode) {
    int from = below(&episode->plan, episode->ranks), to = (from + 1) % episode->ranks;
    int tag = fresh_tag(episode), verdict_tag = fresh_tag(episode), value = tag, cancelled, found;
    MPI_Request request;
    MPI_Status status;
    if (from == to) return;
    if (episode->rank == from) {
        MPI_Isend(&value, 1, MPI_INT, to, tag, episode->comm, &request);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        cancelled = was_cancelled(&status);
        MPI_Send(&cancelled, 1, MPI_INT, to, verdict_tag, episode->comm);
    } else if (episode->rank == to) {
        MPI_Recv(&cancelled, 1, MPI_INT, from, verdict_tag, episode->comm, MPI_STATUS_IGNORE);
        value = -1;
        if (cancelled) MPI_Iprobe(from, tag, episode->comm, &found, MPI_STATUS_IGNORE);
        else MPI_Recv(&value, 1, MPI_INT, from, tag, episode->comm, MPI_STATUS_IGNORE);
        REQUIRE(cancelled ? !found : value == tag);
    }
}

// A synchronous send stays incomplete until its receive is posted.
static void unanswered(Episode *episode) {
    Shift shift = random_shift(episode, below(&episode->plan, episode->ranks), 64 << 10);
    Buffer *out = outgoing(shift.out), *in = incoming(shift.in, &episode->own);
    MPI_Request request;
    MPI_Status status;
    int done;
    prepare(episode, &shift, 0, out, in);
    MPI_Issend(out->address, out->count, out->type, shift.to, shift.tag, episode->comm, &request);
    MPI_Probe(shift.from, shift.tag, episode->comm, &status);
    MPI_Barrier(episode->comm);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    REQUIRE(!done);
    MPI_Barrier(episode->comm);
    MPI_Recv(in->address, in->count, in->type, shift.from, shift.tag, episode->comm, &status);
    check_completion(arrival(&shift, in), &status);
    add_pending(&episode->pending, request, (Expected){.kind = SENT, .buffer = out});
}

// The error reaches the handler once, and nothing is written past the buffer.
static void truncation(Episode *episode) {
    int from = below(&episode->plan, episode->ranks), to = (from + 1) % episode->ranks, tag = fresh_tag(episode);
    char bytes[200] = {0};
    int room = 1 + below(&episode->plan, sizeof bytes - 1);
    MPI_Request request;
    MPI_Status status;
    if (from == to) return;
    if (episode->rank == from) MPI_Send(memset(bytes, 1, sizeof bytes), sizeof bytes, MPI_BYTE, to, tag, episode->comm);
    if (episode->rank != to) return;
    truncations = 0;
    // Some MPICHs give the errors of a wait to the world's handler, which a session lacks.
    if (!has_world || one_in(&episode->own, 2)) {
        MPI_Recv(bytes, room, MPI_BYTE, from, tag, episode->comm, &status);
    } else {
        MPI_Irecv(bytes, room, MPI_BYTE, from, tag, episode->comm, &request);
        MPI_Wait(&request, &status);
    }
    REQUIRE(truncations == 1 && bytes[room] == 0);
    truncations = -1;
}

static void (*const STEPS[])(Episode *) = {
    sendrecv, sendrecv_replace, all_send_first, restart,     fan_in,     collective, collective,   generalized,
    nobody,   cancel_receive,   cancel_send,    unanswered, truncation,
#if HAS_MPI_4_CALLS
    isendrecv,
#endif
};

void run_episode(Episode *episode, bool frees) {
    Random *plan = &episode->plan;
    episode->reorders = one_in(plan, 2);
    episode->late_count = episode->abandoned_count = 0;
    for (int steps = 1 + below(plan, MOST_STEPS); steps > 0; steps--) {
        if (one_in(plan, 3)) STEPS[below(plan, LENGTH(STEPS))](episode);
        else message_step(episode);
        if (one_in(&episode->own, 4)) test_pending(&episode->pending, &episode->own);
    }

    int order[MOST_STEPS];
    shuffle(&episode->own, order, episode->late_count);
    for (int i = 0; i < episode->late_count; i++) receive_message(episode, &episode->late[order[i]]);

    // Only messages outlive their communicator here.
    bool collects = episode->abandoned_count > 0;
    for (int i = 0; i < episode->pending.count; i++) collects |= episode->pending.expected[i].kind == SUMMED;
    bool frees_early = frees && !collects;
#ifdef I_MPI_VERSION
    // It can crash when a message completes on a freed communicator.
    frees_early = false;
#endif
    if (frees_early) MPI_Comm_free(&episode->comm);
    complete_pending(&episode->pending, &episode->own);
    // Only their receivers know when the abandoned sends are over.
    if (episode->abandoned_count > 0) MPI_Barrier(episode->comm);
    for (int i = 0; i < episode->abandoned_count; i++)
        if (episode->abandoned[i]) release(episode->abandoned[i]);
    if (frees && !frees_early) MPI_Comm_free(&episode->comm);
}
