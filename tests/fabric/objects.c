/* Discovery, and the objects' own calls. */
#include "fixture.h"

static struct fi_info *hints;

static int ask(struct fi_info **info)
{
    int code = fi_getinfo(API, NULL, NULL, 0, hints, info);
    fi_freeinfo(hints);
    hints = fi_allocinfo();
    return code;
}

#define REFUSES(hint) (hints->hint, EQUAL(ask(&info), -FI_ENODATA))

void test_getinfo(void)
{
    struct fi_info *info;
    uint64_t always = FI_SEND | FI_RECV | FI_MULTI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM;
    OK(ask(&info));
    CHECK(!info->next); /* no utility provider has layered itself on top */
    OK(strcmp(info->fabric_attr->prov_name, "hawser"));
    uint64_t one_sided = FI_RMA | FI_ATOMIC | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    EQUAL(info->caps, always | FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | one_sided | FI_RMA_EVENT | FI_FENCE |
                          FI_COLLECTIVE);
    CHECK(info->src_addr && info->src_addrlen == NAME_LEN && !info->dest_addr);
    CHECK(info->mode == 0 && info->domain_attr->mr_mode == 0 && info->ep_attr->type == FI_EP_RDM);
    EQUAL(info->domain_attr->threading, FI_THREAD_SAFE);
    EQUAL(info->domain_attr->av_type, FI_AV_UNSPEC); /* told of a table, programs assume that they know its indices */
    EQUAL(info->domain_attr->data_progress, FI_PROGRESS_AUTO);

    CHECK(info->ep_attr->max_order_raw_size && info->ep_attr->max_order_war_size && info->ep_attr->max_order_waw_size);
    size_t ordered = info->ep_attr->max_order_war_size;

    /* An answer serves as hints. */
    fi_freeinfo(hints);
    hints = info;
    OK(ask(&info));
    fi_freeinfo(info);

    hints->caps = FI_TAGGED;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->tx_attr->op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
    hints->ep_attr->mem_tag_format = 0x30ff;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->av_type = FI_AV_MAP;
    hints->domain_attr->mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    OK(ask(&info));
    EQUAL(info->caps, always | FI_TAGGED);
    EQUAL(info->tx_attr->op_flags, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    EQUAL(info->ep_attr->mem_tag_format, 0x30ff);
    EQUAL(info->domain_attr->threading, FI_THREAD_DOMAIN);
    EQUAL(info->domain_attr->data_progress, FI_PROGRESS_MANUAL);
    EQUAL(info->domain_attr->av_type, FI_AV_MAP);
    CHECK(info->mode == 0 && info->domain_attr->mr_mode == 0);
    size_t inject_size = info->tx_attr->inject_size;
    fi_freeinfo(info);

    /* Intel MPI asks for an interface from before registration modes were bits. */
    OK(fi_getinfo(FI_VERSION(1, 4), NULL, NULL, 0, NULL, &info));
    EQUAL(info->domain_attr->mr_mode, FI_MR_SCALABLE);
    fi_freeinfo(info);

    /* A family's directions are all granted unless some are named. */
    hints->caps = FI_MSG | FI_RMA | FI_REMOTE_WRITE;
    OK(ask(&info));
    EQUAL(info->caps, always | FI_MSG | FI_RMA | FI_REMOTE_WRITE);
    EQUAL(info->tx_attr->caps, FI_MSG | FI_RMA | FI_SEND);
    fi_freeinfo(info);

    REFUSES(caps = FI_RMA | FI_RMA_PMEM);
    REFUSES(caps = FI_TAGGED | FI_HMEM);
    REFUSES(caps = FI_MSG | FI_SOURCE | FI_SOURCE_ERR);
    REFUSES(addr_format = FI_SOCKADDR_IN);
    REFUSES(ep_attr->type = FI_EP_MSG);
    REFUSES(ep_attr->type = FI_EP_DGRAM);
    REFUSES(tx_attr->inject_size = inject_size + 1);
    REFUSES(tx_attr->msg_order = FI_ORDER_WAR);
    REFUSES(tx_attr->msg_order = FI_ORDER_RAR);
    REFUSES(tx_attr->rma_iov_limit = 2);
    REFUSES(ep_attr->max_order_war_size = ordered + 1);
    REFUSES(tx_attr->op_flags = FI_COMMIT_COMPLETE);
    REFUSES(domain_attr->cq_data_size = 9);
    REFUSES(domain_attr->name = strdup("eth0"));
    hints->caps = FI_MSG | FI_RECV;
    REFUSES(tx_attr->caps = FI_SEND);
}

/* Asks for one more than the plain answer has, and for the most that there is. */
#define NEVER_LESS(field)                                                                                              \
    for (int most = 0; most < 2; most++) {                                                                             \
        __typeof__(plain->field) wanted = most ? ~(__typeof__(wanted))0 : plain->field + 1;                            \
        hints->field = wanted;                                                                                         \
        int code = ask(&info);                                                                                         \
        CHECK(code == -FI_ENODATA || (code == 0 && info->field >= wanted));                                            \
        if (code == 0)                                                                                                 \
            fi_freeinfo(info);                                                                                         \
    }

void test_no_hint_is_lowered(void)
{
    struct fi_info *plain, *info;
    OK(ask(&plain));
    NEVER_LESS(tx_attr->inject_size) NEVER_LESS(tx_attr->size) NEVER_LESS(tx_attr->iov_limit)
    NEVER_LESS(tx_attr->rma_iov_limit) NEVER_LESS(tx_attr->tclass) NEVER_LESS(tx_attr->comp_order)
    NEVER_LESS(rx_attr->total_buffered_recv) NEVER_LESS(rx_attr->size) NEVER_LESS(rx_attr->iov_limit)
    NEVER_LESS(rx_attr->comp_order)
    NEVER_LESS(ep_attr->protocol) NEVER_LESS(ep_attr->protocol_version) NEVER_LESS(ep_attr->max_msg_size)
    NEVER_LESS(ep_attr->max_order_raw_size) NEVER_LESS(ep_attr->max_order_war_size)
    NEVER_LESS(ep_attr->max_order_waw_size) NEVER_LESS(ep_attr->mem_tag_format) NEVER_LESS(ep_attr->tx_ctx_cnt)
    NEVER_LESS(ep_attr->rx_ctx_cnt) NEVER_LESS(ep_attr->auth_key_size)
    NEVER_LESS(domain_attr->mr_key_size) NEVER_LESS(domain_attr->cq_data_size) NEVER_LESS(domain_attr->cq_cnt)
    NEVER_LESS(domain_attr->ep_cnt) NEVER_LESS(domain_attr->tx_ctx_cnt) NEVER_LESS(domain_attr->rx_ctx_cnt)
    NEVER_LESS(domain_attr->max_ep_tx_ctx) NEVER_LESS(domain_attr->max_ep_rx_ctx)
    NEVER_LESS(domain_attr->max_ep_stx_ctx) NEVER_LESS(domain_attr->max_ep_srx_ctx) NEVER_LESS(domain_attr->cntr_cnt)
    NEVER_LESS(domain_attr->mr_iov_limit) NEVER_LESS(domain_attr->auth_key_size) NEVER_LESS(domain_attr->max_err_data)
    NEVER_LESS(domain_attr->mr_cnt) NEVER_LESS(domain_attr->tclass)
    NEVER_LESS(fabric_attr->prov_version)
    fi_freeinfo(plain);

    REFUSES(tx_attr->tclass = fi_tc_dscp_set(46));
    a = open_node((struct options){0});
    hints->tx_attr->tclass = FI_TC_LOW_LATENCY;
    hints->domain_attr->mr_mode = FI_MR_BASIC | FI_MR_LOCAL;
    hints->domain_attr->domain = a.domain;
    hints->fabric_attr->fabric = a.fabric;
    OK(ask(&info));
    CHECK(info->tx_attr->tclass == FI_TC_LOW_LATENCY && info->domain_attr->mr_mode == FI_MR_BASIC);
    CHECK(info->domain_attr->domain == a.domain && info->fabric_attr->fabric == a.fabric);
    fi_freeinfo(info);
    REFUSES(domain_attr->domain = &(struct fid_domain){0});
    REFUSES(fabric_attr->fabric = &(struct fid_fabric){0});
    REFUSES(handle = &a.ep->fid);
}

void test_no_provider(void)
{
    struct fi_info *info;
    EQUAL(ask(&info), -FI_ENODATA);
    EQUAL(ask(&info), -FI_ENODATA);
}

void test_address_vector(void)
{
    open_pair((struct options){0});
    char names[3][NAME_LEN] = {0}, name[NAME_LEN + 1] = {0}, text[256];
    fi_addr_t addresses[3];
    int errors[3];
    memcpy(names[0], a.name, NAME_LEN), memcpy(names[2], b.name, NAME_LEN);
    EQUAL(fi_av_insert(a.av, names, 3, addresses, FI_SYNC_ERR, errors), 2);
    CHECK(addresses[0] == 1 && addresses[1] == FI_ADDR_NOTAVAIL && addresses[2] == 2);
    CHECK(errors[0] == 0 && errors[1] == FI_EINVAL && errors[2] == 0);
    EQUAL(fi_av_insert(a.av, a.name, 1, NULL, 0, NULL), 1);

    size_t len = 8;
    OK(fi_av_lookup(a.av, 3, name, &len));
    CHECK(len == NAME_LEN && name[8] == 0 && name[9] == 0);
    OK(fi_av_lookup(a.av, 3, name, &len));
    OK(memcmp(name, a.name, NAME_LEN));

    OK(fi_av_remove(a.av, (fi_addr_t[]){2, 1}, 2, 0));
    EQUAL(fi_av_lookup(a.av, 2, name, &len), -FI_EINVAL);
    EQUAL(fi_av_remove(a.av, &(fi_addr_t){2}, 1, 0), -FI_EINVAL);
    EQUAL(insert(&a, b.name), 1);

    len = 7;
    OK(strcmp(fi_av_straddr(a.av, b.name, text, &len), "hawser"));
    CHECK(len > 7 && len <= sizeof text);
    EQUAL(strlen(fi_av_straddr(a.av, b.name, text, &len)) + 1, len);

    len = 0;
    EQUAL(fi_getname(&a.ep->fid, NULL, &len), -FI_ETOOSMALL);
    EQUAL(len, NAME_LEN);
}

void test_misuse(void)
{
    open_pair((struct options){.counters = true});
    void *in_use[] = {a.tx, a.sent, a.av, a.domain, a.fabric};
    for (int i = 0; i < 5; i++)
        EQUAL(fi_close(in_use[i]), -FI_EBUSY);

    struct fid_ep *ep;
    OK(fi_endpoint(a.domain, a.info, &ep, NULL));
    EQUAL(fi_enable(ep), -FI_ENOAV);
    EQUAL(fi_ep_bind(ep, &b.av->fid, 0), -FI_EDOMAIN);
    EQUAL(fi_ep_bind(ep, &a.domain->fid, 0), -FI_EINVAL);
    OK(fi_ep_bind(ep, &a.av->fid, 0));
    EQUAL(fi_enable(ep), -FI_ENOCQ);
    EQUAL(fi_inject(ep, "", 0, a.peer), -FI_EOPBADSTATE);
    EQUAL(fi_recv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL), -FI_EOPBADSTATE);
    OK(fi_ep_bind(ep, &a.tx->fid, FI_TRANSMIT | FI_RECV));
    EQUAL(fi_ep_bind(ep, &a.rx->fid, FI_RECV), -FI_EINVAL);
    OK(fi_enable(ep));
    EQUAL(fi_ep_bind(ep, &a.sent->fid, FI_SEND), -FI_EOPBADSTATE);
    EQUAL(fi_inject(ep, "", 0, 77), -FI_EINVAL);
    EQUAL(fi_inject(ep, NULL, 1, a.peer), -FI_EFAULT);
    EQUAL(fi_recvv(ep, &(struct iovec){NULL, 1}, NULL, 1, a.peer, NULL), -FI_EFAULT);
    EQUAL(fi_send(ep, "", 0, NULL, FI_ADDR_UNSPEC, NULL), -FI_EINVAL);
    EQUAL(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &(size_t){0}, sizeof(size_t)), -FI_ENOPROTOOPT);
    EQUAL(fi_connect(ep, b.name, NULL, 0), -FI_ENOSYS);
    OK(fi_close(&ep->fid));

    struct fid_av *av;
    struct fid_cq *cq;
    EQUAL(fi_av_open(a.domain, &(struct fi_av_attr){.name = "shared", .flags = FI_READ}, &av, NULL), -FI_ENOSYS);
    EQUAL(fi_cq_open(a.domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_MUTEX_COND}, &cq, NULL), -FI_ENOSYS);

    struct fid_mr *mr;
    OK(fi_mr_reg(a.domain, a.name, NAME_LEN, FI_SEND | FI_RECV, 0, 42, 0, &mr, NULL));
    CHECK(fi_mr_key(mr) == 42 && !fi_mr_desc(mr));
    OK(fi_mr_enable(mr));
    OK(fi_close(&mr->fid));
}
