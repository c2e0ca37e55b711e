#include "fixture.h"

struct node a, b;

static void bind_queue(struct node *node, struct options options, uint64_t side, struct fid_cq **cq)
{
    struct fi_cq_attr attr = {.size = 4, .format = options.format ?: FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    OK(fi_cq_open(node->domain, &attr, cq, NULL));
    OK(fi_ep_bind(node->ep, &(*cq)->fid, side | options.bind_flags));
}

static void bind_counter(struct node *node, uint64_t flag, struct fid_cntr **counter)
{
    OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, counter, NULL));
    OK(fi_ep_bind(node->ep, &(*counter)->fid, flag));
}

struct node open_node(struct options options)
{
    struct node node = {0};
    struct fi_info *hints = fi_allocinfo();
    hints->caps = options.caps;
    hints->tx_attr->op_flags = options.tx_flags;
    hints->rx_attr->op_flags = options.rx_flags;
    hints->domain_attr->threading = options.threading ?: FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = options.mr_mode;
    if (options.key) {
        hints->ep_attr->auth_key = (uint8_t *)strdup(options.key);
        hints->ep_attr->auth_key_size = strlen(options.key);
    }
    OK(fi_getinfo(API, options.node, NULL, options.node ? FI_SOURCE : 0, hints, &node.info));
    fi_freeinfo(hints);

    OK(fi_fabric(node.info->fabric_attr, &node.fabric, NULL));
    OK(fi_domain(node.fabric, node.info, &node.domain, NULL));
    OK(fi_av_open(node.domain, &(struct fi_av_attr){.type = options.av_type}, &node.av, NULL));
    OK(fi_endpoint(node.domain, node.info, &node.ep, NULL));
    OK(fi_ep_bind(node.ep, &node.av->fid, 0));
    bind_queue(&node, options, FI_TRANSMIT, &node.tx);
    bind_queue(&node, options, FI_RECV, &node.rx);
    if (options.counters) {
        bind_counter(&node, FI_SEND, &node.sent), bind_counter(&node, FI_RECV, &node.received);
        bind_counter(&node, FI_READ, &node.reads), bind_counter(&node, FI_REMOTE_READ, &node.read);
        bind_counter(&node, FI_WRITE, &node.writes), bind_counter(&node, FI_REMOTE_WRITE, &node.written);
    }
    if (options.events) {
        OK(fi_eq_open(node.fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &node.eq, NULL));
        OK(fi_ep_bind(node.ep, &node.eq->fid, 0));
    }
    OK(fi_enable(node.ep));
    OK(fi_getname(&node.ep->fid, node.name, &(size_t){NAME_LEN}));
    return node;
}

void close_node(struct node *node)
{
    void *objects[] = {node->ep, node->sent, node->received, node->reads, node->writes, node->read, node->written,
                       node->tx, node->rx, node->av, node->domain, node->eq, node->fabric};
    for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
        if (objects[i])
            OK(fi_close(objects[i]));
    fi_freeinfo(node->info);
    *node = (struct node){0};
}

fi_addr_t insert(struct node *node, const char *name)
{
    fi_addr_t address;
    EQUAL(fi_av_insert(node->av, name, 1, &address, 0, NULL), 1);
    return address;
}

void open_pair(struct options options)
{
    a = open_node(options);
    b = open_node(options);
    a.peer = insert(&a, b.name);
    b.peer = insert(&b, a.name);
}

struct fi_cq_tagged_entry completed(struct fid_cq *cq, void *context)
{
    struct fi_cq_tagged_entry entry = {0};
    EQUAL(fi_cq_sread(cq, &entry, 1, NULL, PATIENCE_MS), 1);
    EQUAL(entry.op_context, context);
    return entry;
}

struct fi_cq_err_entry failed(struct fid_cq *cq, void *context, int error)
{
    struct fi_cq_err_entry entry = {0};
    EQUAL(fi_cq_sread(cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, PATIENCE_MS), -FI_EAVAIL);
    EQUAL(fi_cq_readerr(cq, &entry, 0), 1);
    EQUAL(entry.op_context, context);
    EQUAL(entry.err, error);
    return entry;
}

struct fi_eq_entry announced(struct fid_eq *eq, uint32_t kind)
{
    struct fi_eq_entry entry;
    uint32_t actual;
    EQUAL(fi_eq_sread(eq, &actual, &entry, sizeof entry, PATIENCE_MS, 0), sizeof entry);
    EQUAL(actual, kind);
    return entry;
}

void expect_empty(struct fid_cq *cq)
{
    EQUAL(fi_cq_read(cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);
}

void settle(void)
{
    struct fi_msg_tagged marker = {.addr = FI_ADDR_UNSPEC, .tag = 0x5e771e, .context = &marker};
    OK(fi_trecvmsg(b.ep, &marker, FI_COMPLETION));
    OK(fi_tinject(a.ep, NULL, 0, a.peer, marker.tag));
    completed(b.rx, &marker);
}

void tear_down(void)
{
    close_node(&a);
    close_node(&b);
}

/* libfabric keeps none. */
const char *last_error(void)
{
    return "";
}
