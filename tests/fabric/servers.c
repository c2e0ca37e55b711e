/* Addresses by node and service, keys, sources and domains. */
#include "fixture.h"

#include <stdio.h>

static struct fi_info *resolved(const char *node, const char *service, uint64_t flags)
{
    struct fi_info *info;
    OK(fi_getinfo(API, node, service, flags, NULL, &info));
    return info;
}

static const char *text_of(const void *name)
{
    static char text[128];
    return fi_av_straddr(a.av, name, text, &(size_t){sizeof text});
}

/* Opens b as a server on a free port of loopback, and gives that port. */
static const char *open_server(struct options options)
{
    static char service[8];
    options.node = "127.0.0.1";
    b = open_node(options);
    char text[128];
    strcpy(service, strrchr(fi_av_straddr(b.av, b.name, text, &(size_t){sizeof text}), ':') + 1);
    return service;
}

void test_resolution(void)
{
    a = open_node((struct options){0});
    struct fi_info *info = resolved("192.0.2.7", "4711", FI_NUMERICHOST);
    EQUAL(info->dest_addrlen, NAME_LEN);
    OK(strcmp(text_of(info->dest_addr), "hawser://192.0.2.7:4711"));
    OK(strcmp(text_of(info->src_addr), "hawser://0.0.0.0:0"));

    /* The hints' destination stands beside a named source. */
    struct fi_info *both;
    OK(fi_getinfo(API, NULL, "4712", FI_SOURCE, info, &both));
    OK(strcmp(text_of(both->src_addr), "hawser://0.0.0.0:4712"));
    OK(strcmp(text_of(both->dest_addr), "hawser://192.0.2.7:4711"));
    OK(strcmp(text_of(resolved("localhost", "1", 0)->dest_addr), "hawser://127.0.0.1:1"));
    OK(strcmp(text_of(resolved("2001:db8::1", "1", 0)->dest_addr), "hawser://[2001:db8::1]:1"));

    EQUAL(fi_getinfo(API, "localhost", "1", FI_NUMERICHOST, NULL, &both), -FI_ENODATA);
    EQUAL(fi_getinfo(API, "127.0.0.1", "65537", 0, NULL, &both), -FI_ENODATA);
    EQUAL(fi_getinfo(API, "127.0.0.1", "no such service", 0, NULL, &both), -FI_ENODATA);
    memcpy(info->src_addr, a.name, NAME_LEN);
    EQUAL(fi_getinfo(API, NULL, NULL, 0, info, &both), -FI_ENODATA);

    const char *expected[] = {"192.0.2.255:5000", "192.0.2.255:5001", "192.0.3.0:5000", "192.0.3.0:5001"};
    fi_addr_t addresses[4];
    char name[NAME_LEN];
    EQUAL(fi_av_insertsym(a.av, "192.0.2.255", 2, "5000", 2, addresses, 0, NULL), 4);
    for (int i = 0; i < 4; i++) {
        OK(fi_av_lookup(a.av, addresses[i], name, &(size_t){NAME_LEN}));
        OK(strcmp(text_of(name) + strlen("hawser://"), expected[i]));
    }
    EQUAL(fi_av_insertsym(a.av, "192.0.2.1", 1, "65535", 2, addresses, 0, NULL), 1);
    EQUAL(addresses[1], FI_ADDR_NOTAVAIL);
    EQUAL(fi_av_insertsym(a.av, "192.0.2.1", 1 << 20, "1", 1 << 20, NULL, 0, NULL), -FI_EINVAL);
}

/* The client knows only a node and a service, and its first message carries its own address. */
void test_client_and_server(void)
{
    const char *service = open_server((struct options){.caps = FI_MSG | FI_SOURCE});
    a = open_node((struct options){.caps = FI_MSG | FI_SOURCE});
    a.peer = insert(&a, resolved("localhost", service, 0)->dest_addr);

    char name[NAME_LEN], reply[6];
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    OK(fi_inject(a.ep, a.name, NAME_LEN, a.peer));
    OK(fi_recv(b.ep, name, NAME_LEN, NULL, FI_ADDR_UNSPEC, NULL));
    EQUAL(fi_cq_sreadfrom(b.rx, &entry, 1, &source, NULL, PATIENCE_MS), 1);
    EQUAL(source, FI_ADDR_NOTAVAIL);

    OK(fi_inject(b.ep, "hello", 6, insert(&b, name)));
    OK(fi_recv(a.ep, reply, sizeof reply, NULL, FI_ADDR_UNSPEC, NULL));
    EQUAL(fi_cq_sreadfrom(a.rx, &entry, 1, &source, NULL, PATIENCE_MS), 1);
    CHECK(source == a.peer && !strcmp(reply, "hello"));

    struct fid_ep *second;
    struct fi_info *same_port = resolved("127.0.0.1", service, FI_SOURCE);
    EQUAL(fi_endpoint(b.domain, same_port, &second, NULL), -FI_EADDRINUSE);
    EQUAL(fi_setname(&b.ep->fid, same_port->src_addr, NAME_LEN), -FI_EOPBADSTATE);

    /* Another endpoint can take the port once it is free. */
    OK(fi_endpoint(b.domain, a.info, &second, NULL));
    EQUAL(fi_setname(&second->fid, same_port->src_addr, NAME_LEN), -FI_EADDRINUSE);
    OK(fi_close(&b.ep->fid));
    b.ep = second;
    OK(fi_setname(&second->fid, same_port->src_addr, NAME_LEN));
    OK(fi_getname(&second->fid, name, &(size_t){NAME_LEN}));
    OK(strcmp(strrchr(text_of(name), ':') + 1, service));
}

/* A receive that names a server ends when that closes, or the next one's reply would pass it by. */
void test_restarted_server(void)
{
    const char *service = open_server((struct options){0});
    a = open_node((struct options){0});
    EQUAL(fi_av_insertsvc(a.av, "127.0.0.1", service, &a.peer, 0, NULL), 1);
    settle();
    OK(fi_trecv(a.ep, NULL, 0, NULL, a.peer, 1, 0, CONTEXT(1)));
    OK(fi_close(&b.ep->fid));
    failed(a.rx, CONTEXT(1), FI_ESHUTDOWN);

    OK(fi_endpoint(b.domain, resolved("127.0.0.1", service, FI_SOURCE), &b.ep, NULL));
    OK(fi_ep_bind(b.ep, &b.av->fid, 0));
    OK(fi_ep_bind(b.ep, &b.rx->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(b.ep));
    settle();
    OK(fi_trecv(a.ep, NULL, 0, NULL, a.peer, 1, 0, CONTEXT(2)));
    OK(fi_tinject(b.ep, NULL, 0, insert(&b, a.name), 1));
    completed(a.rx, CONTEXT(2));
}

void test_keys(void)
{
    const char *service = open_server((struct options){.key = "the right key"});
    const char *keys[] = {"the wrong key", NULL, "the right key"};
    OK(fi_trecv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, ~0ull, NULL));
    for (uint64_t i = 0; i < 3; i++) {
        close_node(&a);
        a = open_node((struct options){.key = keys[i], .tx_flags = FI_DELIVERY_COMPLETE});
        EQUAL(fi_av_insertsvc(a.av, "127.0.0.1", service, &a.peer, 0, NULL), 1);
        OK(fi_tsend(a.ep, NULL, 0, NULL, a.peer, i, NULL));
        if (i < 2)
            failed(a.tx, NULL, FI_EHOSTUNREACH);
    }
    completed(a.tx, NULL);
    EQUAL(completed(b.rx, NULL).tag, 2);
}

static fi_addr_t source_of_next(void)
{
    fi_addr_t source = 77;
    ssize_t count;
    OK(fi_tinject(a.ep, NULL, 0, a.peer, 1));
    OK(fi_trecv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
    while ((count = fi_cq_readfrom(b.rx, &(struct fi_cq_tagged_entry){0}, 1, &source)) == -FI_EAGAIN)
        fi_cq_read(a.tx, NULL, 0);
    EQUAL(count, 1);
    return source;
}

void test_sources_follow_the_address_vector(void)
{
    a = open_node((struct options){0});
    b = open_node((struct options){.caps = FI_TAGGED | FI_SOURCE});
    a.peer = insert(&a, b.name);
    insert(&b, b.name);
    EQUAL(source_of_next(), FI_ADDR_NOTAVAIL);
    fi_addr_t first = insert(&b, a.name), second = insert(&b, a.name);
    EQUAL(source_of_next(), first);
    OK(fi_av_remove(b.av, &first, 1, 0));
    EQUAL(source_of_next(), second);

    /* An endpoint knows the addresses that were there before it. */
    OK(fi_close(&b.ep->fid));
    OK(fi_endpoint(b.domain, b.info, &b.ep, NULL));
    OK(fi_ep_bind(b.ep, &b.av->fid, 0));
    OK(fi_ep_bind(b.ep, &b.rx->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(b.ep));
    OK(fi_getname(&b.ep->fid, b.name, &(size_t){NAME_LEN}));
    a.peer = insert(&a, b.name);
    EQUAL(source_of_next(), second);
    OK(fi_av_remove(b.av, &second, 1, 0));
    EQUAL(source_of_next(), FI_ADDR_NOTAVAIL);
}

/* The links allowed have no device. */
void test_one_domain(void)
{
    struct fi_info *info = resolved(NULL, NULL, 0);
    CHECK(!info->next && !info->nic);
    OK(strcmp(info->domain_attr->name, "hawser"));
}
