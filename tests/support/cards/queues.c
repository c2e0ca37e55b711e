// Queue pairs, their work requests and their completions.
#include "card.h"

#include <search.h>

// No queue pair has this number, so what is sent to it is lost.
enum { NOBODY = 0xfffffe };

// The kernel's flag for an invalidate, which Soft-RoCE passes on as it is.
enum { RXE_WITH_INV = 1 << 2 };

struct pair {
    struct ibv_qp *qp;
    struct ibv_qp_cap granted;
    long entries;
    bool signals_all, is_limited_member;
    uint32_t first_rq_psn;
    // When the last completions of a stopped queue pair show, or 0.
    long drained_ms;
    // A card frees a send queue's entries only when a later completion is polled. Soft-RoCE frees them sooner.
    unsigned long posted, freed;
    // A ring with the value of `posted` at each signalled request.
    unsigned long *signalled, signals_posted, signals_polled;
};

// Completions taken from Soft-RoCE and not yet given to the program, oldest first.
static struct held {
    struct held *next;
    struct ibv_cq *cq;
    struct ibv_wc completion;
} *held;

static void *pairs;
static long live_pairs;

static int by_number(const void *left, const void *right) {
    const struct ibv_qp *a = ((const struct pair *)left)->qp, *b = ((const struct pair *)right)->qp;
    if (a->context != b->context) return a->context < b->context ? -1 : 1;
    return (int)a->qp_num - (int)b->qp_num;
}

static struct pair *find(struct ibv_context *context, uint32_t number) {
    struct ibv_qp qp = {.context = context, .qp_num = number};
    struct pair **found = tfind(&(struct pair){.qp = &qp}, &pairs, by_number);
    return found ? *found : NULL;
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *own, struct ibv_comp_channel *channel,
                                    int vector) {
    if (size > card.max_cqe) return refuse_object(EINVAL);
    struct ibv_cq *cq = WITH_RXE_EVENTS(context, REAL(ibv_create_cq)(context, size, own, channel, vector));
    if (cq) counts.queue_entries += cq->cqe;
    return cq;
}

EXPORT int ibv_resize_cq(struct ibv_cq *cq, int size) {
    if (!card.resize_cq) return refuse(EOPNOTSUPP);
    if (size > card.max_cqe) return refuse(EINVAL);
    counts.queue_entries -= cq->cqe;
    int error = REAL(ibv_resize_cq)(cq, size);
    counts.queue_entries += cq->cqe;
    return error;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *cq) {
    int size = cq->cqe, error = REAL(ibv_destroy_cq)(cq);
    if (!error) counts.queue_entries -= size;
    return error;
}

EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *asked) {
    if (!card.max_srq_wr) return refuse_object(EOPNOTSUPP);
    if (asked->attr.max_wr > card.max_srq_wr) return refuse_object(EINVAL);
    return WITH_RXE_EVENTS(pd->context, REAL(ibv_create_srq)(pd, asked));
}

static bool exceeds_limits(const struct ibv_qp_cap *cap) {
    return cap->max_send_wr > card.max_qp_wr || cap->max_recv_wr > card.max_qp_wr || cap->max_send_sge > card.max_sge ||
           cap->max_recv_sge > card.max_sge || (cap->max_inline_data > card.max_inline && !card.ignores_inline);
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes) {
    struct ibv_qp_cap granted = attributes->cap;
    if (attributes->qp_type == IBV_QPT_RC && !card.rc) return refuse_object(EOPNOTSUPP);
    if (exceeds_limits(&granted)) return refuse_object(EINVAL);
    if (live_pairs >= card.max_qp) return refuse_object(ENOMEM);
    if (card.ignores_inline) granted.max_inline_data = attributes->cap.max_inline_data = 0;
    struct ibv_qp *qp = WITH_RXE_EVENTS(pd->context, REAL(ibv_create_qp)(pd, attributes));
    if (!qp) return NULL;
    attributes->cap = granted;

    struct pair *pair = malloc(sizeof *pair);
    *pair = (struct pair){
        .qp = qp,
        .granted = granted,
        .entries = granted.max_send_wr + (attributes->srq ? 0 : granted.max_recv_wr),
        .signals_all = attributes->sq_sig_all,
        .signalled = calloc(granted.max_send_wr, sizeof *pair->signalled),
    };
    counts.queue_pairs++;
    counts.queue_entries += pair->entries;
    pthread_mutex_lock(&lock);
    live_pairs++;
    tsearch(pair, &pairs, by_number);
    pthread_mutex_unlock(&lock);
    return qp;
}

static void stop(struct pair *pair) {
    if (pair->drained_ms) return;
    pair->drained_ms = now_ms() + card.late_ms;
    struct ibv_async_event event = {.element.qp = pair->qp, .event_type = IBV_EVENT_QP_LAST_WQE_REACHED};
    if (card.last_wqe && pair->qp->srq) raise_at(pair->drained_ms, pair->qp->context, event);
}

EXPORT int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int fields, struct ibv_qp_init_attr *first) {
    int error = REAL(ibv_query_qp)(qp, attributes, fields, first);
    pthread_mutex_lock(&lock);
    if (!error && card.stale_psn) attributes->rq_psn = find(qp->context, qp->qp_num)->first_rq_psn;
    pthread_mutex_unlock(&lock);
    return error;
}

EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *asked, int fields) {
    struct ibv_qp_attr attributes = *asked;
    if (fields & IBV_QP_MAX_QP_RD_ATOMIC && attributes.max_rd_atomic > card.max_qp_rd_atom) return refuse(EINVAL);
    if (fields & IBV_QP_MAX_DEST_RD_ATOMIC && attributes.max_dest_rd_atomic > card.max_qp_rd_atom) return refuse(EINVAL);
    int error = fields & IBV_QP_AV ? translate_path(qp->context, &attributes.ah_attr) : 0;
    if (error) return error;

    pthread_mutex_lock(&lock);
    struct pair *pair = find(qp->context, qp->qp_num);
    if (fields & IBV_QP_PKEY_INDEX && card.limited_pkey) {
        pair->is_limited_member = attributes.pkey_index == 0;
        attributes.pkey_index = 0;
    }
    // Its peer has chosen as it has, and two limited members cannot talk.
    if (pair->is_limited_member) attributes.dest_qp_num = NOBODY;
    if (fields & IBV_QP_RQ_PSN) pair->first_rq_psn = attributes.rq_psn;
    error = REAL(ibv_modify_qp)(qp, &attributes, fields);
    if (!error && fields & IBV_QP_STATE && attributes.qp_state == IBV_QPS_ERR) stop(pair);
    pthread_mutex_unlock(&lock);
    return error;
}

static void hold_all(struct ibv_cq *cq) {
    struct held **end = &held;
    while (*end) end = &(*end)->next;
    for (struct ibv_wc completion; rxe.poll_cq(cq, 1, &completion) == 1; end = &(*end)->next) {
        *end = malloc(sizeof **end);
        **end = (struct held){NULL, cq, completion};
    }
}

static bool is_receive(const struct ibv_wc *completion) {
    return completion->status == IBV_WC_SUCCESS && completion->opcode & IBV_WC_RECV;
}

// As mlx5's provider does, it takes the queue pair's completions out of the queue.
EXPORT int ibv_destroy_qp(struct ibv_qp *qp) {
    pthread_mutex_lock(&lock);
    struct pair *pair = find(qp->context, qp->qp_num);
    struct ibv_qp was = *qp;
    tdelete(pair, &pairs, by_number);
    live_pairs--;
    cancel_events(qp);
    windows_lost(qp);
    pthread_mutex_unlock(&lock);
    counts.queue_entries -= pair->entries;
    free(pair->signalled);
    free(pair);

    int error = REAL(ibv_destroy_qp)(qp);
    if (!card.late_ms) return error;
    pthread_mutex_lock(&lock);
    hold_all(was.send_cq);
    hold_all(was.recv_cq);
    for (struct held **link = &held, *at; (at = *link);) {
        if (at->cq->context == was.context && at->completion.qp_num == was.qp_num) {
            counts.lost_receives += was.srq && is_receive(&at->completion);
            *link = at->next;
            free(at);
        } else {
            link = &at->next;
        }
    }
    pthread_mutex_unlock(&lock);
    return error;
}

static int take_held(struct ibv_cq *cq, int room, struct ibv_wc *completions) {
    int count = 0;
    long now = held ? now_ms() : 0;
    for (struct held **link = &held, *at; count < room && (at = *link);) {
        struct pair *pair = at->cq == cq ? find(cq->context, at->completion.qp_num) : NULL;
        if (at->cq == cq && (!pair || pair->drained_ms <= now)) {
            completions[count++] = at->completion;
            *link = at->next;
            free(at);
        } else {
            link = &at->next;
        }
    }
    return count;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *completions) {
    pthread_mutex_lock(&lock);
    if (card.late_ms) hold_all(cq);
    int count = card.late_ms ? take_held(cq, room, completions) : rxe.poll_cq(cq, room, completions);
    for (struct ibv_wc *completion = completions; completion < completions + count; completion++) {
        struct pair *pair = find(cq->context, completion->qp_num);
        if (is_receive(completion) && completion->wc_flags & RXE_WITH_INV) {
            window_invalidated(completion->invalidated_rkey);
            if (card.with_inv_flag) completion->wc_flags ^= RXE_WITH_INV | IBV_WC_WITH_INV;
        }
        if (!pair || is_receive(completion)) continue;
        if (completion->status == IBV_WC_SUCCESS) {
            pair->freed = pair->signalled[pair->signals_polled++ % pair->granted.max_send_wr];
        } else if (pair->qp->qp_type == IBV_QPT_RC) {
            pair->freed = pair->posted;
            stop(pair);
        }
    }
    pthread_mutex_unlock(&lock);
    return count;
}

static size_t length(const struct ibv_send_wr *request) {
    size_t len = 0;
    for (int i = 0; i < request->num_sge; i++) len += request->sg_list[i].length;
    return len;
}

static bool is_probe(const struct ibv_send_wr *request) {
    return request->opcode == IBV_WR_RDMA_WRITE && length(request) == 0;
}

static bool invalidates(void) { return card.windows == 2 && !card.refuses_windows; }

// The count that a request belongs to, or null if the card has no such request.
static _Atomic long *kind_of(const struct ibv_send_wr *request) {
    switch (request->opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM: return &counts.sends;
    case IBV_WR_SEND_WITH_INV: return invalidates() ? &counts.sends : NULL;
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM: return is_probe(request) ? &counts.probes : &counts.writes;
    case IBV_WR_RDMA_READ: return &counts.reads;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD: return card.atomics ? &counts.atomics : NULL;
    case IBV_WR_BIND_MW: return request->bind_mw.bind_info.length <= (size_t)card.max_window ? &counts.binds : NULL;
    case IBV_WR_LOCAL_INV: return invalidates() ? &counts.invalidates : NULL;
    default: return NULL;
    }
}

static int post_one(struct pair *pair, struct ibv_send_wr request) {
    _Atomic long *kind = kind_of(&request);
    if (!kind || request.num_sge > (int)pair->granted.max_send_sge) return refuse(EINVAL);
    if (pair->posted - pair->freed >= pair->granted.max_send_wr) return refuse(ENOMEM);
    if (request.send_flags & IBV_SEND_INLINE && card.ignores_inline) {
        if (length(&request) > 0 && request.sg_list->lkey == 0) return refuse(EINVAL);
        request.send_flags &= ~IBV_SEND_INLINE;
    }
    if (request.send_flags & IBV_SEND_INLINE && length(&request) > pair->granted.max_inline_data) return refuse(ENOMEM);
    request.next = NULL;
    int error = rxe.post_send(pair->qp, &request, &(struct ibv_send_wr *){NULL});
    if (error) return error;

    pair->posted++;
    counts.work_requests += kind != &counts.probes;
    ++*kind;
    if (kind == &counts.sends) counts.sent_bytes += length(&request);
    if (kind == &counts.binds) window_bound(pair->qp, &request);
    if (kind == &counts.invalidates) window_invalidated(request.invalidate_rkey);
    if (pair->signals_all || request.send_flags & IBV_SEND_SIGNALED) {
        pair->signalled[pair->signals_posted++ % pair->granted.max_send_wr] = pair->posted;
        counts.signalled++;
    }
    return 0;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    counts.doorbells++;
    pthread_mutex_lock(&lock);
    struct pair *pair = find(qp->context, qp->qp_num);
    int error = 0;
    while (request && !(error = post_one(pair, *request))) request = request->next;
    pthread_mutex_unlock(&lock);
    if (error) *refused = request;
    return error;
}

static void count_receives(const struct ibv_recv_wr *request) {
    for (; request; request = request->next) counts.receives++;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    count_receives(request);
    return rxe.post_recv(qp, request, refused);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    count_receives(request);
    return rxe.post_srq_recv(srq, request, refused);
}

void adopt_queues(struct ibv_context *context) {
    context->ops.poll_cq = poll_cq;
    context->ops.post_send = post_send;
    context->ops.post_recv = post_recv;
    context->ops.post_srq_recv = post_srq_recv;
}
