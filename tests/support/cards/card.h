// The bench of cards: a preloaded library that makes Soft-RoCE answer as another card does, and counts its work.
// docs/internals/cards.md says how to use it.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define EXPORT __attribute__((visibility("default")))

// What tells one card from another. A limit is never reported higher than Soft-RoCE's own.
#define TRAITS(X)                                                                                                      \
    X(rc)                /* has RC queue pairs */                                                                      \
    X(transport)         /* its ibv_transport_type */                                                                  \
    X(infiniband)        /* has LIDs, and one GID */                                                                   \
    X(lid_offset)        /* added to every LID, as by a new subnet manager */                                          \
    X(grh_required)      /* refuses a path with no global header */                                                    \
    X(limited_pkey)      /* the first P_Key is a limited member's, and the second a full one's */                      \
    X(max_inline)        /* refuses a queue pair that asks for more */                                                 \
    X(ignores_inline)    /* accepts any inline size, grants none, and ignores the flag */                              \
    X(max_qp)            /* these five are as in ibv_device_attr */                                                    \
    X(max_qp_wr)                                                                                                       \
    X(max_sge)                                                                                                         \
    X(max_cqe)                                                                                                         \
    X(max_qp_rd_atom)                                                                                                  \
    X(max_srq_wr)        /* 0 if it has no shared receive queues */                                                    \
    X(atomics)           /* has remote atomics */                                                                      \
    X(resize_cq)         /* has ibv_resize_cq */                                                                       \
    X(windows)           /* the highest type of memory window that it reports, or 0 */                                 \
    X(refuses_windows)   /* whatever it reports, its library has none, and no sends with invalidate */                 \
    X(max_window)        /* the most bytes that a window is bound to */                                                \
    X(with_inv_flag)     /* reports an invalidate by IBV_WC_WITH_INV */                                                \
    X(max_registration)  /* refuses to pin more bytes at once, as ulimit -l does */                                    \
    X(stale_psn)         /* ibv_query_qp repeats the first packet number that a queue pair was to expect */            \
    X(last_wqe)          /* raises IBV_EVENT_QP_LAST_WQE_REACHED */                                                    \
    X(late_ms)           /* how long the completions of a stopped queue pair, and that event, take */                  \
    X(copy_on_fork)      /* the kernel makes ibv_fork_init needless */                                                 \
    X(query_gid_ex)      /* rdma-core is 32 or later */

#define COUNTS(X)                                                                                                      \
    X(work_requests)     /* on send queues: the sum of the next six */                                                 \
    X(sends)                                                                                                           \
    X(writes)                                                                                                          \
    X(reads)                                                                                                           \
    X(atomics)                                                                                                         \
    X(binds)                                                                                                           \
    X(invalidates)                                                                                                     \
    X(probes)            /* writes of no bytes, which a timer posts */                                                 \
    X(signalled)                                                                                                       \
    X(doorbells)         /* calls of ibv_post_send */                                                                  \
    X(sent_bytes)                                                                                                      \
    X(receives)          /* posted */                                                                                  \
    X(lost_receives)     /* whose completions went with their queue pair */                                            \
    X(refusals)          /* calls that the card would not take */                                                      \
    X(queue_pairs)       /* ever made */                                                                               \
    X(registrations)     /* ever made */                                                                               \
    X(windows)           /* ever made */                                                                               \
    X(fork_inits)                                                                                                      \
    X(queue_entries)     /* now asked for, in send, receive and completion queues */                                   \
    X(registered_bytes)  /* now */                                                                                     \
    X(exposed_bytes)     /* now open to peers, by a registration or a window */                                        \
    X(most_exposed_bytes)

#define FIELD(name) _Atomic long name;
extern struct traits { TRAITS(FIELD) } card;
extern struct counts { COUNTS(FIELD) } counts;

// What tests call, through dlsym.
EXPORT long card_count(const char *name);
EXPORT void card_set(const char *traits);
EXPORT void card_raise(enum ibv_event_type port_event);

// libibverbs's own function of that name.
void *real_function(const char *name);
#define REAL(name) ((__typeof__(&name))real_function(#name))

// Soft-RoCE's entries in a context's table of calls.
extern struct ibv_context_ops rxe;

// Guards every list of the bench.
extern pthread_mutex_t lock;

static inline int refuse(int error) {
    counts.refusals++;
    return errno = error;
}

static inline void *refuse_object(int error) {
    refuse(error);
    return NULL;
}

// port.c
void adopt_ports(struct ibv_context *context);
int translate_path(struct ibv_context *context, struct ibv_ah_attr *path);

// queues.c
void adopt_queues(struct ibv_context *context);

// memory.c. The last three need the lock.
void adopt_memory(struct ibv_context *context);
void window_bound(struct ibv_qp *qp, const struct ibv_send_wr *bind);
void window_invalidated(uint32_t rkey);
void windows_lost(struct ibv_qp *qp);

// events.c. The last three need the lock.
long now_ms(void);
void adopt_events(struct ibv_context *context);
void release_events(struct ibv_context *context);
void raise_at(long due_ms, struct ibv_context *context, struct ibv_async_event event);
void cancel_events(struct ibv_qp *qp);
void swap_descriptors(struct ibv_context *context);

// Makes a call in which libibverbs hands the context's descriptor for events to the kernel.
#define WITH_RXE_EVENTS(context, call)                                                                                 \
    ({                                                                                                                 \
        pthread_mutex_lock(&lock);                                                                                     \
        swap_descriptors(context);                                                                                     \
        __auto_type result = call;                                                                                     \
        swap_descriptors(context);                                                                                     \
        pthread_mutex_unlock(&lock);                                                                                   \
        result;                                                                                                        \
    })
