// A random mix of MPI's point-to-point calls that checks every byte and status. See main.c for its arguments.
//
// The job runs episodes. In one, all ranks of a communicator draw the same list of steps, and each does its part of
// each step in order. So a blocking call cannot deadlock: its partner has only earlier steps to finish first.
#pragma once

#include <stdint.h>

#include "../check.h"

// SplitMix64.
typedef struct {
    uint64_t state;
} Random;

static inline uint64_t draw(Random *random) {
    uint64_t bits = random->state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static inline int below(Random *random, int bound) { return draw(random) % bound; }
static inline bool one_in(Random *random, int odds) { return below(random, odds) == 0; }

static inline void shuffle(Random *random, int *order, int count) {
    for (int i = 0; i < count; i++) {
        int other = below(random, i + 1);
        order[i] = other == i ? i : order[other];
        order[other] = i;
    }
}

// Calls MPI_NAME, or at random its large-count form.
#if HAS_LARGE_COUNTS
#define EITHER(random, name, ...) (one_in(random, 2) ? MPI_##name##_c(__VA_ARGS__) : MPI_##name(__VA_ARGS__))
#else
#define EITHER(random, name, ...) MPI_##name(__VA_ARGS__)
#endif

// layout.c

// A datatype, with its type map worked out apart from MPI.
typedef struct {
    MPI_Datatype type;
    MPI_Aint extent;
    int size;
    // Where each of its bytes lies, in the order in which they travel.
    MPI_Aint *offsets;
} Layout;

enum { BYTE_LEAF = 0, FIRST_MIXED_LEAF = 4, LEAF_KINDS = 7 };

// Layouts with the same kind of leaf have compatible signatures.
Layout random_layout(Random *random, int leaf_kind);
Layout leaf_layout(int leaf_kind);
void free_layout(Layout *layout);

// buffer.c

// What the two ends of a message agree on.
typedef struct {
    uint64_t seed;
    int leaf_kind;
    int size;
} Content;

// The arguments of a send or receive, and the memory behind them.
typedef struct {
    void *address;
    int count;
    MPI_Datatype type;
    Content content;
    Layout layout;
    unsigned char *memory, *origin;
    size_t memory_size;
} Buffer;

Content random_content(Random *plan, int most_bytes);
Buffer *outgoing(Content content);
// It has a layout of its own, and may have room to spare.
Buffer *incoming(Content content, Random *random);
// Either end of a message of MPI_BYTE.
Buffer *plain_bytes(Content content);
// Fills an outgoing buffer, or blanks an incoming one, for the message whose bytes follow from `seed`.
void refill(Buffer *buffer, uint64_t seed);
void blank(Buffer *buffer, uint64_t seed);
// Requires that the message is in place, and that no other byte has changed.
void verify(const Buffer *buffer);
void verify_length(const Buffer *buffer, const MPI_Status *status);
// Frees the datatype that a call was given, as a program may while the call is in progress.
void forget_type(Buffer *buffer);
void release(Buffer *buffer);

// pending.c

// What must hold once a request is complete.
typedef struct {
    enum { NOTHING, SENT, RECEIVED, DELIVERED, CANCELLED, FROM_NOBODY, SUMMED, GENERALIZED } kind;
    bool persistent;
    Buffer *buffer;
    int source, tag;
    // For SUMMED: the result, which must equal `tag`.
    int *sum;
} Expected;

enum { MOST_STEPS = 24, MOST_PENDING = 2 * MOST_STEPS, GENERALIZED_BYTES = 11 };

typedef struct {
    int count;
    MPI_Request requests[MOST_PENDING];
    Expected expected[MOST_PENDING];
    bool done[MOST_PENDING];
} Pending;

void add_pending(Pending *pending, MPI_Request request, Expected expected);
void check_completion(Expected expected, const MPI_Status *status);
void test_pending(Pending *pending, Random *random);
void complete_pending(Pending *pending, Random *random);

// message.c and steps.c

typedef struct {
    Content content;
    int from, to, tag;
    enum { STANDARD, SYNCHRONOUS, BUFFERED, READY, MODES } mode;
    enum { BLOCKING, IMMEDIATE, PERSISTENT, FORMS } send_form, receive_form;
    enum { NO_PROBE, PROBE, IPROBE, MPROBE, IMPROBE, PROBES } probe;
    bool any_source, any_tag;
    // The sender frees its request instead of completing it.
    bool abandoned;
} Message;

typedef struct {
    MPI_Comm comm;
    int rank, ranks;
    // All ranks draw the same from `plan`, and each its own from `own`.
    Random plan, own;
    // How many tags have been given out.
    int tags;
    // This rank's sends, or at least most of them.
    long sends;
    Pending pending;
    // Some receives are put off to the end, in another order. MPI_ANY_TAG would take their messages.
    bool reorders;
    // No receive that a message is meant for is from MPI_ANY_SOURCE.
    bool names_sources;
    int late_count;
    Message late[MOST_STEPS];
    // The buffers of abandoned sends, or null on the ranks that did not send them.
    int abandoned_count;
    Buffer *abandoned[MOST_STEPS];
} Episode;

extern int tag_limit;
extern bool has_world;
// How many truncations the thread's error handler has seen, or -1 where none may occur.
extern _Thread_local int truncations;

// A tag that no other message in flight has.
int fresh_tag(Episode *episode);
void message_step(Episode *episode);
void receive_message(Episode *episode, const Message *message);
// If `frees` is set, the communicator is freed, perhaps before its requests are complete.
void run_episode(Episode *episode, bool frees);

// communicator.c

// The result may be null on some ranks. `bridged` says whether it was merged from an inter-communicator.
MPI_Comm derive_communicator(MPI_Comm parent, Random *plan, bool *bridged);

// threads.c

// The threads of each rank compete for the messages of one communicator. Returns this rank's sends.
long share_communicator(MPI_Comm comm, int threads, uint64_t seed);
