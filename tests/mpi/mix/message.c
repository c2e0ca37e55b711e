// One message, by any send, probe and receive.
#include <limits.h>

#include "mix.h"

enum { SHARED_TAGS = 3, FRESH_TAGS = 16000, LONGEST_BUFFERED = 32 << 10 };

// Half of them lie at the top of the MPI's range.
int fresh_tag(Episode *episode) {
    int serial = episode->tags++ % FRESH_TAGS;
    return one_in(&episode->plan, 2) ? SHARED_TAGS + serial : tag_limit - serial;
}

// Calls the one of four functions that belongs to the message's mode.
#define IN_MODE(standard, synchronous, buffered, ready, ...)                                                           \
    (message->mode == STANDARD      ? EITHER(&episode->own, standard, __VA_ARGS__)                                     \
     : message->mode == SYNCHRONOUS ? EITHER(&episode->own, synchronous, __VA_ARGS__)                                  \
     : message->mode == BUFFERED    ? EITHER(&episode->own, buffered, __VA_ARGS__)                                     \
                                    : EITHER(&episode->own, ready, __VA_ARGS__))

static void send_message(Episode *episode, const Message *message) {
    Buffer *out = outgoing(message->content);
    Expected expected = {.kind = SENT, .buffer = out, .persistent = message->send_form == PERSISTENT};
    MPI_Request request;
    episode->sends++;
#define ARGUMENTS out->address, out->count, out->type, message->to, message->tag, episode->comm
    if (message->send_form == BLOCKING) {
        IN_MODE(Send, Ssend, Bsend, Rsend, ARGUMENTS);
        check_completion(expected, NULL);
        return;
    }
    if (message->send_form == IMMEDIATE) {
        IN_MODE(Isend, Issend, Ibsend, Irsend, ARGUMENTS, &request);
        forget_type(out);
    } else {
        IN_MODE(Send_init, Ssend_init, Bsend_init, Rsend_init, ARGUMENTS, &request);
        MPI_Start(&request);
    }
#undef ARGUMENTS
    if (message->abandoned) {
        MPI_Request_free(&request);
        REQUIRE(request == MPI_REQUEST_NULL);
        episode->abandoned[episode->abandoned_count - 1] = out;
    } else {
        add_pending(&episode->pending, request, expected);
    }
}

void receive_message(Episode *episode, const Message *message) {
    int source = message->any_source ? MPI_ANY_SOURCE : message->from;
    int tag = message->any_tag ? MPI_ANY_TAG : message->tag;
    MPI_Comm comm = episode->comm;
    Random *own = &episode->own;
    bool is_matched = message->probe == MPROBE || message->probe == IMPROBE;
    Buffer *in = incoming(message->content, own);
    Expected expected = {.kind = RECEIVED, .buffer = in, .source = message->from, .tag = message->tag};
    MPI_Message matched;
    MPI_Request request;
    MPI_Status status;

    int found = 0;
    if (message->probe == PROBE) MPI_Probe(source, tag, comm, &status);
    if (message->probe == MPROBE) MPI_Mprobe(source, tag, comm, &matched, &status);
    while (message->probe == IPROBE && !found) MPI_Iprobe(source, tag, comm, &found, &status);
    while (message->probe == IMPROBE && !found) MPI_Improbe(source, tag, comm, &found, &matched, &status);
    if (message->probe != NO_PROBE) {
        REQUIRE(status.MPI_SOURCE == message->from && status.MPI_TAG == message->tag);
        verify_length(in, &status);
    }

    if (message->receive_form == BLOCKING) {
        if (is_matched) EITHER(own, Mrecv, in->address, in->count, in->type, &matched, &status);
        else EITHER(own, Recv, in->address, in->count, in->type, source, tag, comm, &status);
        check_completion(expected, &status);
    } else {
        bool persists = message->receive_form == PERSISTENT && !is_matched;
        expected.persistent = persists;
        if (is_matched) EITHER(own, Imrecv, in->address, in->count, in->type, &matched, &request);
        else if (!persists) EITHER(own, Irecv, in->address, in->count, in->type, source, tag, comm, &request);
        else EITHER(own, Recv_init, in->address, in->count, in->type, source, tag, comm, &request);
        if (persists) MPI_Start(&request);
        else forget_type(in);
        add_pending(&episode->pending, request, expected);
    }
    if (is_matched) REQUIRE(matched == MPI_MESSAGE_NULL);
}

void message_step(Episode *episode) {
    Random *plan = &episode->plan;
    Message message = {0};
    message.from = below(plan, episode->ranks);
    message.to = one_in(plan, 2) ? below(plan, episode->ranks) : (message.from + 1) % episode->ranks;
    message.mode = one_in(plan, 2) ? STANDARD : below(plan, MODES);
    message.content = random_content(plan, message.mode == BUFFERED ? LONGEST_BUFFERED : INT_MAX);
    message.send_form = below(plan, FORMS);
    message.receive_form = below(plan, FORMS);
    message.probe = one_in(plan, 2) || message.mode == READY ? NO_PROBE : below(plan, PROBES);

    bool to_self = message.from == message.to;

    // Each wildcard is used only where it can match no other message.
    bool late = episode->reorders && message.mode != READY && one_in(plan, 2);
    message.any_source = one_in(plan, 4) && !episode->names_sources;
    message.any_tag = !message.any_source && !episode->reorders && one_in(plan, 3);
    message.tag = late || message.any_source || one_in(plan, 2) ? fresh_tag(episode) : below(plan, SHARED_TAGS);

    // Whichever end goes first must not block, unless another rank is there to answer it.
    bool receives_first = message.mode == READY || (to_self && !late && !message.probe && one_in(plan, 2));
    if (receives_first && message.receive_form == BLOCKING) message.receive_form = IMMEDIATE;
    if (!receives_first && (late || to_self) && message.send_form == BLOCKING && message.mode != BUFFERED)
        message.send_form = IMMEDIATE;
    message.abandoned = message.send_form == IMMEDIATE && one_in(plan, 10);
    if (message.abandoned) episode->abandoned[episode->abandoned_count++] = NULL;

    bool sends = episode->rank == message.from, receives = episode->rank == message.to;
    if (receives && receives_first) receive_message(episode, &message);
    if (message.mode == READY && !to_self) {
        int posted = fresh_tag(episode);
        if (receives) MPI_Send(NULL, 0, MPI_BYTE, message.from, posted, episode->comm);
        if (sends) MPI_Recv(NULL, 0, MPI_BYTE, message.to, posted, episode->comm, MPI_STATUS_IGNORE);
    }
    if (sends) send_message(episode, &message);
    if (receives && late) episode->late[episode->late_count++] = message;
    else if (receives && !receives_first) receive_message(episode, &message);
}
