/* Address sets, groups and collectives, among three nodes whose calls one thread makes in turn. */
#include "fixture.h"

#include <rdma/fi_collective.h>

enum { N = 3, ROOT = 2 };
#define EACH(r) for (int r = 0; r < N; r++)

static struct node nodes[N];
static struct fid_mc *groups[N];

/* Each node inserts the three in another order, so that no address equals a rank everywhere. */
static fi_addr_t address(int at, int of)
{
    return (of + N - at) % N;
}

static struct fid_av_set *empty_set(struct node *node)
{
    struct fid_av_set *set;
    OK(fi_av_set(node->av, &(struct fi_av_set_attr){.start_addr = FI_ADDR_NOTAVAIL, .end_addr = FI_ADDR_NOTAVAIL}, &set,
                 NULL));
    return set;
}

/* Has node r join the first `count` nodes. */
static struct fid_mc *join(int r, int count, fi_addr_t parent)
{
    struct fid_av_set *set = empty_set(&nodes[r]);
    struct fid_mc *group;
    for (int member = 0; member < count; member++)
        OK(fi_av_set_insert(set, address(r, member)));
    OK(fi_join_collective(nodes[r].ep, parent, set, 0, &group, CONTEXT(r)));
    OK(fi_close(&set->fid));
    return group;
}

static void expect_joined(int r, struct fid_mc *group)
{
    struct fi_eq_entry entry = announced(nodes[r].eq, FI_JOIN_COMPLETE);
    CHECK(entry.fid == &group->fid && entry.context == CONTEXT(r));
}

static void form_group(void)
{
    EACH(r) nodes[r] = open_node((struct options){.caps = FI_COLLECTIVE, .events = true});
    EACH(r) EACH(i) insert(&nodes[r], nodes[(r + i) % N].name);
    EACH(r) {
        if (r > 0)
            EQUAL(fi_eq_read(nodes[0].eq, &(uint32_t){0}, NULL, 0, 0), -FI_EAGAIN);
        groups[r] = join(r, N, FI_ADDR_NOTAVAIL);
    }
    EACH(r) expect_joined(r, groups[r]);
}

static void leave(int r)
{
    if (groups[r])
        OK(fi_close(&groups[r]->fid));
    groups[r] = NULL;
    close_node(&nodes[r]);
}

/* Makes a call at each node r, with its `ep`, `group` and `root`, and waits for all. */
#define ALL(call)                                                                 \
    do {                                                                          \
        EACH(r) {                                                                 \
            struct fid_ep *ep = nodes[r].ep;                                      \
            fi_addr_t group = fi_mc_addr(groups[r]), root = address(r, ROOT);     \
            (void)root, OK(call);                                                 \
        }                                                                         \
        EACH(r) EQUAL(completed(nodes[r].tx, CONTEXT(r)).flags, FI_COLLECTIVE);   \
    } while (0)

void test_every_collective(void)
{
    form_group();
    int in[N][2 * N], out[N][2 * N];
    EACH(r) for (int i = 0; i < 2 * N; i++) in[r][i] = 10 * r + i;
#define GOT(r, ...) OK(memcmp(out[r], (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})))

    ALL(fi_barrier(ep, group, CONTEXT(r)));
    ALL(fi_barrier2(ep, group, 0, CONTEXT(r)));
    memcpy(out, in, sizeof in);
    ALL(fi_broadcast(ep, out[r], 2, NULL, group, root, FI_INT32, 0, CONTEXT(r)));
    EACH(r) GOT(r, 20, 21, 10 * r + 2);
    ALL(fi_allreduce(ep, in[r], 2, NULL, out[r], NULL, group, FI_INT32, FI_SUM, 0, CONTEXT(r)));
    EACH(r) GOT(r, 30, 33, 10 * r + 2);
    ALL(fi_reduce(ep, in[r], 2, NULL, r == ROOT ? out[r] : NULL, NULL, group, root, FI_INT32, FI_PROD, 0, CONTEXT(r)));
    GOT(ROOT, 0, 1 * 11 * 21);
    ALL(fi_reduce_scatter(ep, in[r], 2, NULL, out[r], NULL, group, FI_INT32, FI_MAX, 0, CONTEXT(r)));
    EACH(r) GOT(r, 20 + 2 * r, 21 + 2 * r);
    ALL(fi_gather(ep, in[r] + 1, 2, NULL, r == ROOT ? out[r] : NULL, NULL, group, root, FI_INT32, 0, CONTEXT(r)));
    GOT(ROOT, 1, 2, 11, 12, 21, 22);
    ALL(fi_allgather(ep, in[r], 2, NULL, out[r], NULL, group, FI_INT32, 0, CONTEXT(r)));
    EACH(r) GOT(r, 0, 1, 10, 11, 20, 21);
    ALL(fi_scatter(ep, r == ROOT ? in[r] : NULL, 2, NULL, out[r], NULL, group, root, FI_INT32, 0, CONTEXT(r)));
    EACH(r) GOT(r, 20 + 2 * r, 21 + 2 * r);
    ALL(fi_alltoall(ep, in[r], 2, NULL, out[r], NULL, group, FI_INT32, 0, CONTEXT(r)));
    EACH(r) GOT(r, 2 * r, 2 * r + 1, 10 + 2 * r, 11 + 2 * r, 20 + 2 * r, 21 + 2 * r);
    ALL(ep->collective->msg(ep, &(struct fi_msg_collective){&(struct fi_ioc){in[r], 2}, NULL, 1, group, root,
                                                            FI_ALLREDUCE, FI_INT32, FI_BXOR, CONTEXT(r)},
                            &(struct fi_ioc){out[r], 2}, NULL, 1, 0));
    EACH(r) GOT(r, 10 ^ 20, 1 ^ 11 ^ 21);

    long double wide[N][2] = {[ROOT] = {1.5, 2.5}};
    ALL(fi_broadcast(ep, wide[r], 2, NULL, group, root, FI_LONG_DOUBLE, 0, CONTEXT(r)));
    EACH(r) CHECK(wide[r][0] == 1.5 && wide[r][1] == 2.5);
    EACH(r) leave(r);
}

/* Calls on a group and on its twin are made in different orders, and still keep apart. */
void test_several_groups(void)
{
    form_group();
    struct fid_mc *twins[N], *pairs[N];
    EACH(r) twins[r] = join(r, N, fi_mc_addr(groups[r]));
    EACH(r) expect_joined(r, twins[r]);
    int sums[N][2];
    EACH(r) for (int turn = 0; turn < 2; turn++) {
        int which = (turn + r) % 2, *cell = &sums[r][which];
        *cell = which ? 100 : 1;
        fi_addr_t group = fi_mc_addr(which ? twins[r] : groups[r]);
        OK(fi_allreduce(nodes[r].ep, cell, 1, NULL, cell, NULL, group, FI_INT32, FI_SUM, 0, NULL));
    }
    EACH(r) completed(nodes[r].tx, NULL), completed(nodes[r].tx, NULL);
    EACH(r) CHECK(sums[r][0] == 3 && sums[r][1] == 300);

    /* The last node takes part in the division, and is left out of the result. */
    EACH(r) pairs[r] = join(r, 2, fi_mc_addr(groups[r]));
    EACH(r) expect_joined(r, pairs[r]);
    EACH(r) EQUAL(fi_barrier(nodes[r].ep, fi_mc_addr(pairs[r]), NULL), r < 2 ? 0 : -FI_EINVAL);
    completed(nodes[0].tx, NULL), completed(nodes[1].tx, NULL);
    EACH(r) OK(fi_close(&twins[r]->fid)), OK(fi_close(&pairs[r]->fid));
    EACH(r) leave(r);
}

void test_lost_member(void)
{
    form_group();
    leave(2);
    for (int r = 0; r < 2; r++)
        OK(fi_barrier(nodes[r].ep, fi_mc_addr(groups[r]), CONTEXT(r)));
    struct fi_cq_err_entry error = failed(nodes[0].tx, CONTEXT(0), FI_ECONNRESET);
    OK(strncmp(fi_cq_strerror(nodes[0].tx, error.prov_errno, error.err_data, NULL, 0), "fi_addr 2: ", 11));
    failed(nodes[1].tx, CONTEXT(1), FI_ECONNRESET);
    OK(fi_barrier(nodes[0].ep, fi_mc_addr(groups[0]), NULL));
    failed(nodes[0].tx, NULL, FI_ECONNRESET);

    /* A new group with it fails to form, and one without it forms. */
    struct fid_mc *doomed = join(0, N, FI_ADDR_NOTAVAIL);
    struct fi_eq_err_entry event = {0};
    EQUAL(fi_eq_sread(nodes[0].eq, &(uint32_t){0}, NULL, 0, PATIENCE_MS, 0), -FI_EAVAIL);
    EQUAL(fi_eq_readerr(nodes[0].eq, &event, 0), sizeof event);
    CHECK(event.fid == &doomed->fid && event.err == FI_ECONNRESET);
    OK(fi_close(&doomed->fid));
    for (int r = 0; r < 2; r++) {
        OK(fi_close(&groups[r]->fid));
        groups[r] = join(r, 2, FI_ADDR_NOTAVAIL);
    }
    expect_joined(0, groups[0]), expect_joined(1, groups[1]);
    leave(0), leave(1);
}

/* Whether `address` is in `set`, which is left as it was but for the order. */
static bool holds(struct fid_av_set *set, fi_addr_t address)
{
    bool held = fi_av_set_remove(set, address) == 0;
    if (held)
        OK(fi_av_set_insert(set, address));
    return held;
}

static unsigned members(struct fid_av_set *set)
{
    unsigned bits = 0;
    for (int i = 0; i < 8; i++)
        bits |= holds(set, i) << i;
    return bits;
}

void test_sets_and_queries(void)
{
    a = open_node((struct options){.events = true});
    b = open_node((struct options){0});
    for (int i = 0; i < 6; i++)
        insert(&a, i ? b.name : a.name);
    struct fid_av_set *all, *odd, *set = empty_set(&a), *foreign = empty_set(&b);
    OK(fi_av_set(a.av, &(struct fi_av_set_attr){.flags = FI_UNIVERSE | FI_BARRIER_SET}, &all, NULL));
    OK(fi_av_set(a.av, &(struct fi_av_set_attr){.start_addr = 1, .end_addr = 1ull << 50, .stride = 2}, &odd, NULL));
    CHECK(members(all) == 0x3f && members(odd) == 0x2a && members(set) == 0);
    OK(fi_av_set_insert(set, 0));
    EQUAL(fi_av_set_insert(set, 0), -FI_EINVAL);
    EQUAL(fi_av_set_insert(set, 6), -FI_EINVAL);
    OK(fi_av_set_union(set, odd));
    EQUAL(members(set), 0x2b);
    OK(fi_av_set_intersect(all, set));
    EQUAL(members(all), 0x2b);
    OK(fi_av_set_diff(set, odd));
    EQUAL(members(set), 1);
    EQUAL(fi_av_set_union(set, foreign), -FI_EDOMAIN);

    struct fid_mc *alone;
    fi_addr_t parent;
    int value = 1;
    OK(fi_av_set_addr(set, &parent));
    EQUAL(fi_join_collective(b.ep, parent, foreign, 0, &alone, NULL), -FI_ENOEQ);
    EQUAL(fi_join_collective(a.ep, parent, odd, 0, &alone, NULL), -FI_EINVAL);
    OK(fi_join_collective(a.ep, parent, set, 0, &alone, NULL));
    announced(a.eq, FI_JOIN_COMPLETE);
    fi_addr_t group = fi_mc_addr(alone);
    EQUAL(fi_barrier(a.ep, 0, NULL), -FI_EINVAL);
    EQUAL(fi_broadcast(a.ep, &value, 1, NULL, group, 1, FI_INT32, 0, NULL), -FI_EINVAL);
    EQUAL(fi_broadcast(a.ep, NULL, 1, NULL, group, 0, FI_INT32, 0, NULL), -FI_EFAULT);
    EQUAL(fi_broadcast(a.ep, &value, SIZE_MAX / 2, NULL, group, 0, FI_INT32, 0, NULL), -FI_EMSGSIZE);
    EQUAL(fi_allreduce(a.ep, &value, 1, NULL, &value, NULL, group, FI_FLOAT, FI_BOR, 0, NULL), -FI_EOPNOTSUPP);
    EQUAL(fi_close(&a.ep->fid), -FI_EBUSY);
    void *objects[] = {alone, all, odd, set, foreign};
    for (int i = 0; i < 5; i++)
        OK(fi_close(objects[i]));

    struct fi_collective_attr attr = {.op = FI_NOOP, .datatype = FI_VOID};
    OK(fi_query_collective(a.domain, FI_BARRIER, &attr, 0));
    EQUAL(fi_query_collective(a.domain, FI_GATHER, &attr, 0), -FI_EOPNOTSUPP);
    attr.datatype = FI_DOUBLE;
    OK(fi_query_collective(a.domain, FI_GATHER, &attr, 0));
    EQUAL(fi_query_collective(a.domain, FI_REDUCE, &attr, 0), -FI_EOPNOTSUPP);
    attr.op = FI_MIN;
    OK(fi_query_collective(a.domain, FI_REDUCE, &attr, 0));
    CHECK(attr.datatype_attr.size == 8 && attr.datatype_attr.count > 1 << 20 && attr.max_members > 1 << 20);
}
