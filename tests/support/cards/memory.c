// Registrations and memory windows, and how many bytes they open to peers.
#include "card.h"

enum { REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };

// A registration with remote rights, or a bound window.
static struct exposure {
    struct exposure *next;
    const void *object;
    // Of a window.
    struct ibv_qp *qp;
    uint32_t rkey;
    size_t len;
} *exposures;

static void expose(struct exposure exposure) {
    exposure.next = exposures;
    exposures = malloc(sizeof exposure);
    *exposures = exposure;
    counts.exposed_bytes += exposure.len;
    if (counts.exposed_bytes > counts.most_exposed_bytes) counts.most_exposed_bytes = counts.exposed_bytes;
}

// Ends those of an object, of a queue pair, or with a key.
static void withdraw(const void *object, const struct ibv_qp *qp, const uint32_t *rkey) {
    for (struct exposure **link = &exposures, *at; (at = *link);) {
        if (at->object == object || (qp && at->qp == qp) || (rkey && at->qp && at->rkey == *rkey)) {
            counts.exposed_bytes -= at->len;
            *link = at->next;
            free(at);
        } else {
            link = &at->next;
        }
    }
}

void window_bound(struct ibv_qp *qp, const struct ibv_send_wr *bind) {
    size_t len = bind->bind_mw.bind_info.length;
    expose((struct exposure){.object = bind->bind_mw.mw, .qp = qp, .rkey = bind->bind_mw.rkey, .len = len});
}

void window_invalidated(uint32_t rkey) { withdraw(NULL, NULL, &rkey); }

void windows_lost(struct ibv_qp *qp) { withdraw(NULL, qp, NULL); }

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
    if (len > (size_t)card.max_registration) return refuse_object(ENOMEM);
    struct ibv_mr *mr = REAL(ibv_reg_mr)(pd, start, len, access);
    if (!mr) return NULL;
    counts.registrations++;
    counts.registered_bytes += len;
    pthread_mutex_lock(&lock);
    if (access & REMOTE) expose((struct exposure){.object = mr, .len = len});
    pthread_mutex_unlock(&lock);
    return mr;
}

EXPORT int ibv_dereg_mr(struct ibv_mr *mr) {
    size_t len = mr->length;
    pthread_mutex_lock(&lock);
    int error = REAL(ibv_dereg_mr)(mr);
    if (!error) {
        counts.registered_bytes -= len;
        withdraw(mr, NULL, NULL);
    }
    pthread_mutex_unlock(&lock);
    return error;
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type) {
    if (type > card.windows || card.refuses_windows) return refuse_object(EOPNOTSUPP);
    counts.windows++;
    return rxe.alloc_mw(pd, type);
}

static int dealloc_mw(struct ibv_mw *mw) {
    pthread_mutex_lock(&lock);
    int error = rxe.dealloc_mw(mw);
    if (!error) withdraw(mw, NULL, NULL);
    pthread_mutex_unlock(&lock);
    return error;
}

void adopt_memory(struct ibv_context *context) {
    context->ops.alloc_mw = alloc_mw;
    context->ops.dealloc_mw = dealloc_mw;
}
