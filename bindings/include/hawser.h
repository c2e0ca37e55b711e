/* Hawser: reliable messages, one-sided operations and collectives over shared memory, RDMA and TCP.
 *
 * Rules for every call:
 * - A call that can fail gives a hawser_result, and hawser_last_error() then says why.
 * - Outputs come last, and are written only on success. A null pointer is refused, unless its length is 0.
 * - A call with a `context` posts an operation. If the call succeeds, the operation ends with exactly one event, and
 *   its buffers are Hawser's until then. If the call fails, there is no event.
 * - Any thread may make any call, but only one at a time on a group, and none on an object that is being closed.
 * - Timeouts are in milliseconds, and a negative one never ends.
 *
 * Build with `pkg-config --cflags --libs hawser`. */

#ifndef HAWSER_H
#define HAWSER_H

/* Generated from bindings/src/c by scripts/header. Do not edit. */

#include <stddef.h>
#include <stdint.h>

// The length of an address, in bytes.
#define HAWSER_ADDRESS_LENGTH 56

// A timeout that never ends, as any negative one.
#define HAWSER_FOREVER -1

// As the context of a one-sided operation: it is to have no event. If it fails, `hawser_flush` says so.
#define HAWSER_SILENT (void*)-1

// As the context of a collective: the call is to block until it ends, and give its result in place of an event.
#define HAWSER_BLOCKING (void*)-2

// The most bytes that can be injected at once.
#define HAWSER_MAX_INJECT 8192

// The most bytes that one atomic operation can change.
#define HAWSER_MAX_ATOMIC 16384

// A region's flag: peers may read it.
#define HAWSER_REGION_READ 1

// A region's flag: peers may write it.
#define HAWSER_REGION_WRITE 2

// A region's flag: peers name its bytes by their addresses here, and not by their offsets in it.
#define HAWSER_REGION_VIRTUAL 4

// A region's flag: its key is the one that the caller gives.
#define HAWSER_REGION_KEY 8

// A region's flag: it has no counters, so RDMA cards do its puts and gets by themselves. It may then be pinned, and
// the same pages must stay mapped there until it is closed.
#define HAWSER_REGION_UNCOUNTED 16

// How a call or an operation ended. Later versions may add failures.
typedef enum {
    // Success.
    HAWSER_OK = 0,
    // There is no room, or nothing to report, yet. Poll, then call again.
    HAWSER_TRY_AGAIN = 1,
    // An argument is null, out of range, or belongs to something else.
    HAWSER_INVALID_ARGUMENT = 2,
    // A `HAWSER_*` variable has a bad value.
    HAWSER_BAD_SETTING = 3,
    // The system or the device refused something.
    HAWSER_SYSTEM_ERROR = 4,
    // The time allowed has passed.
    HAWSER_TIMED_OUT = 5,
    // The message was longer than the buffer, which holds its start.
    HAWSER_TRUNCATED = 6,
    // The receive was canceled.
    HAWSER_CANCELED = 7,
    // The endpoint is closing, or belongs to the parent of this forked process.
    HAWSER_CLOSED = 8,
    // No connection to the peer could be made.
    HAWSER_PEER_UNREACHABLE = 9,
    // The peer died, no path reaches it, or a side gave up on a transfer. The next send connects again.
    HAWSER_PEER_BROKEN = 10,
    // The peer closed its endpoint.
    HAWSER_PEER_CLOSED = 11,
    // A failure lost a message that had been reported sent, so the peer is given up.
    HAWSER_PEER_MESSAGES_LOST = 12,
    // A bug in Hawser. The endpoint is best left alone.
    HAWSER_INTERNAL_ERROR = 13,
    // The target of a one-sided operation has no open region with that key.
    HAWSER_UNKNOWN_KEY = 14,
    // Some of the bytes lie outside the target's region.
    HAWSER_OUT_OF_BOUNDS = 15,
    // The rights of the target's region do not allow the operation.
    HAWSER_NO_RIGHT = 16,
    // An open region has the key that was asked for.
    HAWSER_KEY_IN_USE = 17,
    // A member of the group died, left or was out of reach while a collective needed it.
    HAWSER_MEMBER_LOST = 18,
    // Another member gave a collective up at its timeout.
    HAWSER_MEMBER_TIMED_OUT = 19,
    // Two members made calls that do not match.
    HAWSER_MEMBER_MISMATCH = 20,
    // The ranks of a job could not meet.
    HAWSER_JOIN_FAILED = 21,
} hawser_result;

// What an event tells of. Pass over any kind that you do not know.
typedef enum {
    // An operation other than a receive has ended.
    HAWSER_EVENT_DONE = 0,
    // A receive has ended.
    HAWSER_EVENT_RECEIVED = 1,
    // A peer has failed or left, as `result` says. It follows the events of the operations that this ended.
    HAWSER_EVENT_PEER_FAILED = 2,
    // A peer's `hawser_put_notify` has taken effect here. The context is the region's, and the tag is the put's.
    HAWSER_EVENT_NOTIFIED = 3,
} hawser_event_kind;

// When a send ends.
typedef enum {
    // When its buffer is free. The message arrives without further calls.
    HAWSER_BUFFERED = 0,
    // When the peer's endpoint has all of it.
    HAWSER_DELIVERED = 1,
    // When a receive has taken it.
    HAWSER_MATCHED = 2,
} hawser_completion;

// What an atomic operation does to each element.
typedef enum {
    HAWSER_ATOMIC_MIN,
    HAWSER_ATOMIC_MAX,
    HAWSER_ATOMIC_SUM,
    HAWSER_ATOMIC_PROD,
    HAWSER_ATOMIC_LOGICAL_OR,
    HAWSER_ATOMIC_LOGICAL_AND,
    HAWSER_ATOMIC_BIT_OR,
    HAWSER_ATOMIC_BIT_AND,
    HAWSER_ATOMIC_LOGICAL_XOR,
    HAWSER_ATOMIC_BIT_XOR,
    // Changes nothing, and takes no operand.
    HAWSER_ATOMIC_READ,
    // Stores the operand.
    HAWSER_ATOMIC_WRITE,
    // Stores the operand if `compare == element`. The next five are alike, with `compare` on the left.
    HAWSER_ATOMIC_SWAP_IF_EQ,
    HAWSER_ATOMIC_SWAP_IF_NE,
    HAWSER_ATOMIC_SWAP_IF_LE,
    HAWSER_ATOMIC_SWAP_IF_LT,
    HAWSER_ATOMIC_SWAP_IF_GE,
    HAWSER_ATOMIC_SWAP_IF_GT,
    // Stores those bits of the operand that are set in `compare`.
    HAWSER_ATOMIC_MASKED_SWAP,
} hawser_atomic_op;

// The type of an element. A pair is a C struct of a value and an index, and serves reductions alone.
typedef enum {
    HAWSER_I8,
    HAWSER_U8,
    HAWSER_I16,
    HAWSER_U16,
    HAWSER_I32,
    HAWSER_U32,
    HAWSER_I64,
    HAWSER_U64,
    HAWSER_I128,
    HAWSER_U128,
    // IEEE half precision.
    HAWSER_F16,
    // The upper half of a `float`.
    HAWSER_BF16,
    HAWSER_F32,
    HAWSER_F64,
    HAWSER_COMPLEX_F32,
    HAWSER_COMPLEX_F64,
    HAWSER_PAIR_I16_I32,
    HAWSER_PAIR_I32_I32,
    HAWSER_PAIR_I64_I32,
    HAWSER_PAIR_F32_I32,
    HAWSER_PAIR_F64_I32,
    HAWSER_PAIR_F32_F32,
    HAWSER_PAIR_F64_F64,
} hawser_datatype;

// How things stand with a peer.
typedef enum {
    // There is no connection. A send makes one.
    HAWSER_STATE_IDLE = 0,
    // A connection is being made.
    HAWSER_STATE_CONNECTING = 1,
    // A connection is open, or the peer is the endpoint itself.
    HAWSER_STATE_CONNECTED = 2,
    // The connection is closing in good order.
    HAWSER_STATE_CLOSING = 3,
    // The peer has failed or left, for good.
    HAWSER_STATE_FAILED = 4,
} hawser_peer_state;

// What carries a connection.
typedef enum {
    // Nothing: there is no connection, or the peer is the endpoint itself.
    HAWSER_LINK_NONE = 0,
    // Shared memory.
    HAWSER_LINK_SHM = 1,
    // InfiniBand or RoCE.
    HAWSER_LINK_VERBS = 2,
    // TCP.
    HAWSER_LINK_TCP = 3,
} hawser_link;

// A way of combining elements that Hawser has built in.
typedef enum {
    HAWSER_MIN,
    HAWSER_MAX,
    HAWSER_SUM,
    HAWSER_PROD,
    HAWSER_LOGICAL_AND,
    HAWSER_LOGICAL_OR,
    HAWSER_LOGICAL_XOR,
    HAWSER_BIT_AND,
    HAWSER_BIT_OR,
    HAWSER_BIT_XOR,
    // The pair with the lesser value, or of equals the lesser index.
    HAWSER_MINLOC,
    // The pair with the greater value, or of equals the lesser index.
    HAWSER_MAXLOC,
} hawser_reduction;

// A reliable, connectionless endpoint with one queue of events. Any number of threads may share it.
typedef struct hawser_endpoint hawser_endpoint;

// Endpoints that make collective calls together. One thread at a time may use it.
//
// All members make the same calls in the same order, and each call is `HAWSER_BLOCKING` at all of them or at none.
// After any failure but `HAWSER_INVALID_ARGUMENT`, every call on the group fails, at every member.
typedef struct hawser_group hawser_group;

// One member's part of a buffer. An array of them has one for each member, in any order and with any gaps.
typedef struct {
    // In bytes from the buffer's address.
    ptrdiff_t offset;
    // In bytes.
    size_t length;
} hawser_block;

// Where an endpoint is. It holds a secret, and whoever has it can connect. Its bytes mean the same on every host.
typedef struct {
    // Opaque.
    uint8_t bytes[HAWSER_ADDRESS_LENGTH];
} hawser_address;

// A remote endpoint, as one local endpoint knows it. It is never 0, and needs no freeing.
typedef uint64_t hawser_peer;

// The end of an operation, or news of a peer. Fields that do not apply are 0.
typedef struct {
    // What happened.
    hawser_event_kind kind;
    // How it went.
    hawser_result result;
    // The context that the operation was posted with.
    void *context;
    // The sender of the message or the put, or the peer that a failure names.
    hawser_peer peer;
    // The message's tag.
    uint64_t tag;
    // The message's length in bytes. With `HAWSER_TRUNCATED`, that is more than the buffer took.
    size_t length;
} hawser_event;

// What a thread does now and then while it is blocked in a collective. It may use Hawser, but not that group.
typedef void (*hawser_idle)(void *data);

// What a member knows of its group.
typedef struct {
    // Its place among the members.
    size_t rank;
    // How many members there are.
    size_t size;
    // The bytes that it has written to the memory that the members on its host share. Its peers' counters have the rest.
    uint64_t shared_bytes;
} hawser_group_info;

// This process's part in a parallel job. Only `hawser_leave` may change it, or close what it holds.
typedef struct {
    // This process's place among the peers.
    size_t rank;
    // How many ranks there are.
    size_t size;
    // Every rank in order, this one included.
    const hawser_peer *peers;
    // The endpoint that the peers belong to.
    hawser_endpoint *endpoint;
    // The group of all ranks. Its id is `UINT64_MAX`.
    hawser_group *world;
} hawser_job;

// A message that has arrived before any receive for it.
typedef struct {
    // Its sender.
    hawser_peer peer;
    // Its tag.
    uint64_t tag;
    // Its length in bytes.
    size_t length;
    // From `hawser_claim`, the right to receive it. From `hawser_probe`, 0.
    uint64_t claim;
} hawser_message;

// A place in a peer's region.
typedef struct {
    // The region's key.
    uint64_t key;
    // An offset in the region, or an address if it was opened with `HAWSER_REGION_VIRTUAL`.
    uint64_t address;
} hawser_place;

// One run of a vector's bytes. It has the layout of `struct iovec`.
typedef struct {
    // Its first byte.
    void *start;
    // How many bytes.
    size_t length;
} hawser_run;

// What has gone one way between an endpoint and a peer.
typedef struct {
    // How many messages.
    uint64_t messages;
    // Their bytes, headers left out.
    uint64_t bytes;
} hawser_traffic;

// What an endpoint knows of a peer.
typedef struct {
    // Its state.
    hawser_peer_state state;
    // Its link.
    hawser_link link;
    // Its latest failure, even if it has reconnected since, or `HAWSER_OK`.
    hawser_result failure;
    // What was sent to it.
    hawser_traffic sent;
    // What came from it.
    hawser_traffic received;
} hawser_peer_info;

// Sets `out[i]` to `left[i]` combined with `right[i]`, for `count` elements. `out` may be `left` or `right`.
//
// It must be associative. It may run on any thread, and must not call Hawser.
typedef void (*hawser_combine)(void *out, const void *left, const void *right, size_t count, void *data);

// How a reduction combines elements. Set the first two fields or the others, and leave the rest 0.
typedef struct {
    // The built-in way, if `combine` is null.
    hawser_reduction reduction;
    // Its elements.
    hawser_datatype datatype;
    // The caller's own way.
    hawser_combine combine;
    // What `combine` gets last.
    void *data;
    // The bytes of one of its elements.
    size_t element_size;
    // 0 if its elements must be combined in rank order.
    uint32_t commutative;
} hawser_operator;

// The operations of peers that have taken effect in a region. An atomic that fetches and writes counts as both.
typedef struct {
    // Gets, and atomics with a result.
    uint64_t reads;
    // Puts, and atomics other than `HAWSER_ATOMIC_READ`.
    uint64_t writes;
} hawser_region_counters;

// In place of a peer: any sender for a receive or a probe, and every target for a flush.
#define HAWSER_ANY_PEER 0

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Ends at no member before all have begun it.
//
// Like every collective, it ends with a `HAWSER_EVENT_DONE`, unless `context` is `HAWSER_BLOCKING`. Blocking calls are
// the quicker within a host. Any number of the others may be under way at once.
hawser_result hawser_barrier(hawser_group *group, void *context);

// Copies the root's buffer to the others'.
hawser_result hawser_broadcast(hawser_group *group, size_t root, void *buffer, size_t length, void *context);

// Puts each member's `length` bytes in the root's output, in rank order. Only the root needs one.
//
// The root works in place if its `input` is its own block of `output`.
hawser_result hawser_gather(hawser_group *group,
                            size_t root,
                            const void *input,
                            void *output,
                            size_t length,
                            void *context);

// As `hawser_gather`, with a length for each member. Only the root needs `blocks`, which divides its output.
hawser_result hawser_gatherv(hawser_group *group,
                             size_t root,
                             const void *input,
                             size_t length,
                             void *output,
                             const hawser_block *blocks,
                             void *context);

// Gives each member `length` bytes of the root's input, in rank order. Only the root needs one.
//
// The root works in place if its `output` is its own block of `input`.
hawser_result hawser_scatter(hawser_group *group,
                             size_t root,
                             const void *input,
                             void *output,
                             size_t length,
                             void *context);

// As `hawser_scatter`, with a length for each member. Only the root needs `blocks`, which divides its input.
hawser_result hawser_scatterv(hawser_group *group,
                              size_t root,
                              const void *input,
                              const hawser_block *blocks,
                              void *output,
                              size_t length,
                              void *context);

// Puts each member's `length` bytes in every output, in rank order.
//
// A member works in place if its `input` is its own block of `output`.
hawser_result hawser_allgather(hawser_group *group, const void *input, void *output, size_t length, void *context);

// As `hawser_allgather`, with a block of `output` for each member. All members give the same lengths.
hawser_result hawser_allgatherv(hawser_group *group,
                                const void *input,
                                void *output,
                                const hawser_block *blocks,
                                void *context);

// Puts block `j` of member `i`'s input in block `i` of member `j`'s output. Each block has `length` bytes.
//
// A member works in place if its `input` is its `output`.
hawser_result hawser_alltoall(hawser_group *group, const void *input, void *output, size_t length, void *context);

// As `hawser_alltoall`, with blocks of any lengths. In place, `sent` and `received` are alike.
hawser_result hawser_alltoallv(hawser_group *group,
                               const void *input,
                               const hawser_block *sent,
                               void *output,
                               const hawser_block *received,
                               void *context);

// The version of the library that is loaded, such as "0.1.0".
const char *hawser_version(void);

// Gives the value in force of the setting `name`, such as "HAWSER_LINKS", as `hawser info` shows it.
//
// It fails if `capacity` bytes do not hold the value and its terminator.
hawser_result hawser_setting(const char *name, char *value, size_t capacity);

// Opens an endpoint as the `HAWSER_*` variables say.
hawser_result hawser_endpoint_open(hawser_endpoint **endpoint);

// Cancels the endpoint's receives, waits up to 10 seconds for its peers to take what it has sent, and frees it.
//
// Its groups must be closed first. Every operation has then ended, and events that were not read are dropped. The
// endpoint is freed even if this gives `HAWSER_TIMED_OUT`. Closing null does nothing.
hawser_result hawser_endpoint_close(hawser_endpoint *endpoint);

// Gives the address that others need to reach the endpoint.
hawser_result hawser_endpoint_address(hawser_endpoint *endpoint, hawser_address *address);

// Makes progress without blocking, and gives up to `capacity` events, oldest first. `count` may be 0.
//
// An event with a failure is the last of its batch, and `hawser_last_error` then describes it.
hawser_result hawser_poll(hawser_endpoint *endpoint, hawser_event *events, size_t capacity, size_t *count);

// As `hawser_poll`, but blocks until there is an event, or fails with `HAWSER_TIMED_OUT`.
//
// It polls for half a millisecond, and then sleeps.
hawser_result hawser_wait(hawser_endpoint *endpoint,
                          int timeout_ms,
                          hawser_event *events,
                          size_t capacity,
                          size_t *count);

// Makes a group of `count` peers in rank order, the endpoint's own among them. It sends nothing, and never waits.
//
// Every member gives the same members and `id`, which together name the group. So ids need only differ between groups
// of the same members; never use that of a failed group again with them.
hawser_result hawser_group_open(hawser_endpoint *endpoint,
                                const hawser_peer *members,
                                size_t count,
                                uint64_t id,
                                hawser_group **group);

// Frees a group without waiting. Collectives that were started carry on, and slower members finish theirs.
//
// Closing null does nothing.
hawser_result hawser_group_close(hawser_group *group);

// Fails the group at every member, for one that cannot make the next call. The others get `HAWSER_MEMBER_LOST`.
hawser_result hawser_group_abandon(hawser_group *group);

// Limits how long each later collective of this member may wait. At first there is no limit.
//
// One that runs out fails with `HAWSER_TIMED_OUT`, and at the other members with `HAWSER_MEMBER_TIMED_OUT`.
hawser_result hawser_group_set_timeout(hawser_group *group, int timeout_ms);

// Has blocking collectives call `idle` once they have waited some microseconds, and then at least every millisecond.
//
// That lets a runtime keep its other traffic moving. Null stops it.
hawser_result hawser_group_set_idle(hawser_group *group, hawser_idle idle, void *data);

// Gives this member's rank, the group's size and a counter.
hawser_result hawser_group_query(const hawser_group *group, hawser_group_info *info);

// Opens an endpoint, and waits for the other ranks of the job to do so.
//
// They meet at `HAWSER_MEET` if that is set, and otherwise through the PMIx or PMI of the `mpiexec` or `srun` that
// started them, which serves each process once. A process that was started alone is a job of one. If several were
// started and they do not all meet within `HAWSER_JOIN_TIMEOUT`, it gives `HAWSER_JOIN_FAILED`.
hawser_result hawser_join(hawser_job *job);

// Closes the job's world and, as `hawser_endpoint_close` does, its endpoint. It does not wait for other ranks to finish.
//
// Other groups must be closed first. The job is left as zeros, and leaving such a job, or null, does nothing.
hawser_result hawser_leave(hawser_job *job);

// Sends a copy of up to `HAWSER_MAX_INJECT` bytes. The buffer is free at once, and there is no event.
//
// This is the quickest send. It gives `HAWSER_TRY_AGAIN` while too much is queued for the peer.
hawser_result hawser_inject(hawser_endpoint *endpoint,
                            hawser_peer peer,
                            uint64_t tag,
                            const void *buffer,
                            size_t length);

// Starts to send a message of any length. It ends with a `HAWSER_EVENT_DONE` when `completion` says.
//
// A long message stays with its sender until a receive matches it, whatever `completion` is.
hawser_result hawser_send(hawser_endpoint *endpoint,
                          hawser_peer peer,
                          uint64_t tag,
                          const void *buffer,
                          size_t length,
                          hawser_completion completion,
                          void *context);

// Starts to receive the oldest message from `peer`, or `HAWSER_ANY_PEER`, whose tag equals `tag` in all but the bits
// of `ignore`. It ends with a `HAWSER_EVENT_RECEIVED`.
//
// A receive that names a peer fails if that peer does.
hawser_result hawser_receive(hawser_endpoint *endpoint,
                             hawser_peer peer,
                             uint64_t tag,
                             uint64_t ignore,
                             void *buffer,
                             size_t capacity,
                             void *context);

// Ends one receive that was posted with `context` with `HAWSER_CANCELED`, unless a message has matched it.
//
// Either way the receive has its event, which tells what became of it.
hawser_result hawser_cancel(hawser_endpoint *endpoint, void *context);

// Makes progress, and describes the message that such a receive would take, or gives `HAWSER_TRY_AGAIN`.
hawser_result hawser_probe(hawser_endpoint *endpoint,
                           hawser_peer peer,
                           uint64_t tag,
                           uint64_t ignore,
                           hawser_message *message);

// As `hawser_probe`, and sets the message aside for `hawser_receive_claimed`, so that no other thread can take it.
hawser_result hawser_claim(hawser_endpoint *endpoint,
                           hawser_peer peer,
                           uint64_t tag,
                           uint64_t ignore,
                           hawser_message *message);

// Starts to receive a claimed message. It ends with a `HAWSER_EVENT_RECEIVED`.
hawser_result hawser_receive_claimed(hawser_endpoint *endpoint,
                                     uint64_t claim,
                                     void *buffer,
                                     size_t capacity,
                                     void *context);

// Starts to write `length` bytes to a peer's region.
//
// Like every one-sided operation, it ends with a `HAWSER_EVENT_DONE` once it has taken effect at its target or been
// refused there, unless `context` is `HAWSER_SILENT`.
hawser_result hawser_put(hawser_endpoint *endpoint,
                         hawser_peer peer,
                         hawser_place place,
                         const void *buffer,
                         size_t length,
                         void *context);

// As `hawser_put`, and then gives the target a `HAWSER_EVENT_NOTIFIED` with `tag`.
hawser_result hawser_put_notify(hawser_endpoint *endpoint,
                                hawser_peer peer,
                                hawser_place place,
                                const void *buffer,
                                size_t length,
                                uint64_t tag,
                                void *context);

// A silent put of a copy of up to `HAWSER_MAX_INJECT` bytes. It may give `HAWSER_TRY_AGAIN`, as `hawser_inject` does.
hawser_result hawser_put_inject(hawser_endpoint *endpoint,
                                hawser_peer peer,
                                hawser_place place,
                                const void *buffer,
                                size_t length);

// As `hawser_put`, from `count` runs in turn. The array itself is free at once.
hawser_result hawser_putv(hawser_endpoint *endpoint,
                          hawser_peer peer,
                          hawser_place place,
                          const hawser_run *runs,
                          size_t count,
                          void *context);

// Starts to read `length` bytes from a peer's region.
hawser_result hawser_get(hawser_endpoint *endpoint,
                         hawser_peer peer,
                         hawser_place place,
                         void *buffer,
                         size_t length,
                         void *context);

// As `hawser_get`, into `count` runs in turn. The array itself is free at once.
hawser_result hawser_getv(hawser_endpoint *endpoint,
                          hawser_peer peer,
                          hawser_place place,
                          const hawser_run *runs,
                          size_t count,
                          void *context);

// Starts to change `length` bytes of a peer's region, up to `HAWSER_MAX_ATOMIC`, each element atomically.
//
// `operand` and `compare` are read if `op` needs them, and are free at once, so this may give `HAWSER_TRY_AGAIN`.
// `result` takes the earlier values, unless it is null. Each is `length` bytes long.
hawser_result hawser_atomic(hawser_endpoint *endpoint,
                            hawser_peer peer,
                            hawser_place place,
                            hawser_atomic_op op,
                            hawser_datatype datatype,
                            const void *operand,
                            const void *compare,
                            void *result,
                            size_t length,
                            void *context);

// Waits until whatever goes to `peer` next, message or not, is sure to take effect after all that was posted to it.
//
// Behind puts and atomics alone there is seldom a wait.
hawser_result hawser_fence(hawser_endpoint *endpoint, hawser_peer peer, int timeout_ms);

// Waits until every one-sided operation to `peer`, or to all with `HAWSER_ANY_PEER`, has ended.
//
// It fails if a silent one has, once for each peer with such a failure since the last flush.
hawser_result hawser_flush(hawser_endpoint *endpoint, hawser_peer peer, int timeout_ms);

// Counts the one-sided operations to `peer`, or to all with `HAWSER_ANY_PEER`, that have not ended.
hawser_result hawser_unfinished(hawser_endpoint *endpoint, hawser_peer peer, size_t *count);

// Names the endpoints at `count` addresses, without connecting to them.
//
// The same address always gives the same peer, and the endpoint's own gives one for sends to itself.
hawser_result hawser_insert(hawser_endpoint *endpoint,
                            const hawser_address *addresses,
                            size_t count,
                            hawser_peer *peers);

// Connects to `count` peers at once, so that no later send waits for a connection. They need not call this too.
//
// It ends with one `HAWSER_EVENT_DONE`. If that has `HAWSER_PEER_UNREACHABLE`, `hawser_peer_query` tells which peers
// are not connected.
hawser_result hawser_connect_all(hawser_endpoint *endpoint,
                                 const hawser_peer *peers,
                                 size_t count,
                                 int timeout_ms,
                                 void *context);

// Gives a peer's state, link and counters.
hawser_result hawser_peer_query(hawser_endpoint *endpoint, hawser_peer peer, hawser_peer_info *info);

// Combines the members' inputs of `length` bytes into the root's output. Only the root needs one.
//
// This and the other reductions work in place where `input` is `output`. Floating-point results have the same bits
// at every member, and in every run with the same members on the same hosts.
hawser_result hawser_reduce(hawser_group *group,
                            size_t root,
                            const void *input,
                            void *output,
                            size_t length,
                            const hawser_operator *op,
                            void *context);

// Combines the members' inputs into every output.
hawser_result hawser_allreduce(hawser_group *group,
                               const void *input,
                               void *output,
                               size_t length,
                               const hawser_operator *op,
                               void *context);

// Gives each member the inputs up to its own, combined.
hawser_result hawser_scan(hawser_group *group,
                          const void *input,
                          void *output,
                          size_t length,
                          const hawser_operator *op,
                          void *context);

// Gives each member the inputs before its own, combined. The first member needs no output.
hawser_result hawser_exclusive_scan(hawser_group *group,
                                    const void *input,
                                    void *output,
                                    size_t length,
                                    const hawser_operator *op,
                                    void *context);

// Combines the members' inputs, which have `length` bytes for each member, and gives each member its block.
hawser_result hawser_reduce_scatter(hawser_group *group,
                                    const void *input,
                                    void *output,
                                    size_t length,
                                    const hawser_operator *op,
                                    void *context);

// As `hawser_reduce_scatter`, with a block of `input` for each member. All members give the same lengths.
hawser_result hawser_reduce_scatterv(hawser_group *group,
                                     const void *input,
                                     const hawser_block *blocks,
                                     void *output,
                                     const hawser_operator *op,
                                     void *context);

// Offers `length` bytes at `start` to the endpoint's peers, and gives the key that names them.
//
// `flags` are `HAWSER_REGION_*` bits, and `wanted_key` counts only with `HAWSER_REGION_KEY`. Null and `SIZE_MAX` span
// the address space; memory that this process could not touch is then `HAWSER_OUT_OF_BOUNDS`. Peers are served even
// while no thread here calls Hawser.
hawser_result hawser_region_open(hawser_endpoint *endpoint,
                                 void *start,
                                 size_t length,
                                 uint32_t flags,
                                 uint64_t wanted_key,
                                 void *context,
                                 uint64_t *key);

// Closes a region. It waits up to 10 seconds for operations under way, and afterwards no peer touches the memory.
hawser_result hawser_region_close(hawser_endpoint *endpoint, uint64_t key);

// Makes progress, and gives a region's counters. What the operations that they count wrote can then be read.
hawser_result hawser_region_query(hawser_endpoint *endpoint, uint64_t key, hawser_region_counters *counters);

// Describes the last failure on this thread: that of a call, or of the last event that a poll or a wait gave.
//
// The text is never null, and lasts until the thread's next call into Hawser.
const char *hawser_last_error(void);

// The peer that this thread's last failure names, such as a member that was lost, or 0.
hawser_peer hawser_last_error_peer(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* HAWSER_H */
