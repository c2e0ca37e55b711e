/* Endpoints of libfabric, for the cases. */
#pragma once

#include "check.h"

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>

#define API FI_VERSION(1, 17)
#define NAME_LEN 56

/* Zero gives every capability, tagged entries and no counters. */
struct options {
    uint64_t caps, tx_flags, rx_flags, bind_flags;
    enum fi_cq_format format;
    enum fi_av_type av_type;
    enum fi_threading threading;
    int mr_mode;
    bool counters, events;
    const char *node, *key; /* where to listen, at a free port; and the auth_key */
};

/* An endpoint on a domain of its own, so that traffic between two nodes crosses a real link. */
struct node {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *eq;
    struct fid_av *av;
    struct fid_cq *tx, *rx;
    struct fid_cntr *sent, *received, *reads, *writes;
    struct fid_cntr *read, *written; /* by peers */
    struct fid_ep *ep;
    char name[NAME_LEN];
    fi_addr_t peer;
};

struct node open_node(struct options options);
void close_node(struct node *node);
fi_addr_t insert(struct node *node, const char *name);

/* Two nodes, each the other's peer. They are closed after the case. */
extern struct node a, b;
void open_pair(struct options options);

/* The next entry, which must be a success, or a failure with `error`, for `context`. */
struct fi_cq_tagged_entry completed(struct fid_cq *cq, void *context);
struct fi_cq_err_entry failed(struct fid_cq *cq, void *context, int error);
void expect_empty(struct fid_cq *cq);

/* The next event, which must be of `kind`. */
struct fi_eq_entry announced(struct fid_eq *eq, uint32_t kind);

/* Returns once b has seen all that a has sent. It leaves no entry. */
void settle(void);
