/* Groups. Each member is a thread with an endpoint of its own. */
#include "fixture.h"

#include <pthread.h>
#include <stdatomic.h>

enum { SIZE = 3 };
static const hawser_operator SUM = {.reduction = HAWSER_SUM, .datatype = HAWSER_I32};

struct member {
    int rank;
    hawser_endpoint *endpoint;
    hawser_peer peers[SIZE];
    hawser_group *group;
    void *context;
};

static void run_members(void *(*work)(void *), void *context)
{
    struct member members[SIZE];
    pthread_t threads[SIZE];
    for (int i = 0; i < SIZE; i++)
        members[i] = (struct member){.rank = i, .endpoint = open_endpoint(), .context = context};
    for (struct member *m = members; m < members + SIZE; m++) {
        for (int i = 0; i < SIZE; i++)
            m->peers[i] = peer_at(m->endpoint, members[i].endpoint);
        OK(hawser_group_open(m->endpoint, m->peers, SIZE, 1, &m->group));
        OK(pthread_create(&threads[m->rank], NULL, work, m));
    }
    for (int i = 0; i < SIZE; i++)
        OK(pthread_join(threads[i], NULL));
    for (int i = 0; i < SIZE; i++) {
        OK(hawser_group_close(members[i].group));
        OK(hawser_endpoint_close(members[i].endpoint));
    }
}

/* Makes a call in the member's manner, and sees it to its end. */
#define CALL(name, ...) \
    (OK(name(m->group, ##__VA_ARGS__, m->context)), m->context == HAWSER_BLOCKING ? (void)0 : (void)DONE(*m, m->context))
#define HOLDS(array, ...) CHECK(memcmp(array, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})) == 0)

/* Associative, and far from commutative. */
static void keep_right(void *out, const void *left, const void *right, size_t count, void *data)
{
    CHECK(left && data == CONTEXT(8));
    memmove(out, right, count * sizeof(int));
}

static void *make_every_call(void *argument)
{
    struct member *m = argument;
    const int r = m->rank, in[SIZE] = {10 * r + 1, 10 * r + 2, 10 * r + 3}, one = sizeof(int);
    const hawser_block reversed[SIZE] = {{2 * one, one}, {one, one}, {0, one}};
    int out[SIZE] = {r};
    hawser_group_info info;
    OK(hawser_group_query(m->group, &info));
    CHECK(info.rank == (size_t)r && info.size == SIZE);

    CALL(hawser_barrier);
    CALL(hawser_broadcast, 2, out, one), HOLDS(out, 2);
    CALL(hawser_gather, 1, in, r == 1 ? out : NULL, one), r == 1 ? HOLDS(out, 1, 11, 21) : (void)0;
    CALL(hawser_gatherv, 1, in, one, out, r == 1 ? reversed : NULL), r == 1 ? HOLDS(out, 21, 11, 1) : (void)0;
    CALL(hawser_scatter, 1, r == 1 ? in : NULL, out, one), HOLDS(out, 11 + r);
    CALL(hawser_scatterv, 1, in, r == 1 ? reversed : NULL, out, one), HOLDS(out, 13 - r);
    CALL(hawser_allgather, in, out, one), HOLDS(out, 1, 11, 21);
    CALL(hawser_allgatherv, in, out, reversed), HOLDS(out, 21, 11, 1);
    CALL(hawser_alltoall, in, out, one), HOLDS(out, 1 + r, 11 + r, 21 + r);
    CALL(hawser_alltoallv, in, reversed, out, reversed), HOLDS(out, 23 - r, 13 - r, 3 - r);
    CALL(hawser_reduce, 0, in, r == 0 ? out : NULL, sizeof in, &SUM), r == 0 ? HOLDS(out, 33, 36, 39) : (void)0;
    CALL(hawser_allreduce, in, out, sizeof in, &SUM), HOLDS(out, 33, 36, 39);
    CALL(hawser_scan, in, out, one, &SUM), HOLDS(out, (r + 1) * (5 * r + 1));
    CALL(hawser_exclusive_scan, in, r ? out : NULL, one, &SUM), r ? HOLDS(out, r * (5 * r - 4)) : (void)0;
    CALL(hawser_reduce_scatter, in, out, one, &SUM), HOLDS(out, 33 + 3 * r);
    CALL(hawser_reduce_scatterv, in, reversed, out, &SUM), HOLDS(out, 39 - 3 * r);

    const hawser_operator last = {.combine = keep_right, .data = CONTEXT(8), .element_size = one};
    CALL(hawser_allreduce, in, out, sizeof in, &last), HOLDS(out, 21, 22, 23);

    uint16_t halves[2] = {0x3c00, 0x3f80}; /* 1 in each format */
    CALL(hawser_allreduce, halves, halves, 2, &(hawser_operator){.reduction = HAWSER_SUM, .datatype = HAWSER_F16});
    CALL(hawser_allreduce, halves + 1, halves + 1, 2, &(hawser_operator){.reduction = HAWSER_SUM, .datatype = HAWSER_BF16});
    CHECK(halves[0] == 0x4200 && halves[1] == 0x4040);
    return NULL;
}

void test_blocking_collectives(void)
{
    run_members(make_every_call, HAWSER_BLOCKING);
}

void test_started_collectives(void)
{
    run_members(make_every_call, CONTEXT(5));
}

static atomic_bool has_idled;

static void note_idling(void *flag)
{
    *(atomic_bool *)flag = true;
}

/* Member 2 stays away from the second barrier, for which member 0 has no patience. */
static void *outstay_patience(void *argument)
{
    struct member *m = argument;
    CALL(hawser_barrier);
    if (m->rank == 0) {
        OK(hawser_group_set_idle(m->group, note_idling, &has_idled));
        OK(hawser_group_set_timeout(m->group, 200));
        EQUAL(hawser_barrier(m->group, HAWSER_BLOCKING), HAWSER_TIMED_OUT);
        CHECK(has_idled);
    } else if (m->rank == 1) {
        EQUAL(hawser_barrier(m->group, HAWSER_BLOCKING), HAWSER_MEMBER_TIMED_OUT);
        EQUAL(hawser_last_error_peer(), m->peers[0]);
    }
    return NULL;
}

void test_collective_timeout(void)
{
    run_members(outstay_patience, HAWSER_BLOCKING);
}

void test_killed_member(void)
{
    pid_t victim;
    hawser_group *group;
    a.endpoint = open_endpoint();
    hawser_peer members[] = {peer_at(a.endpoint, a.endpoint), start_victim(a.endpoint, &victim)};
    OK(hawser_group_open(a.endpoint, members, 2, 1, &group));
    kill_victim(victim);
    EQUAL(hawser_barrier(group, HAWSER_BLOCKING), HAWSER_MEMBER_LOST);
    EQUAL(hawser_last_error_peer(), members[1]);
    SAYS("member 1");
    OK(hawser_group_close(group));
}

void test_bad_collective_arguments(void)
{
    int value = 0;
    hawser_group *group;
    open_pair();
    hawser_peer own = peer_at(a.endpoint, a.endpoint);
    EQUAL(hawser_group_open(a.endpoint, &a.peer, 1, 1, &group), HAWSER_INVALID_ARGUMENT);
    EQUAL(hawser_group_open(a.endpoint, (hawser_peer[]){own, own}, 2, 1, &group), HAWSER_INVALID_ARGUMENT);
    EQUAL(hawser_group_open(a.endpoint, (hawser_peer[]){own, b.peer}, 2, 1, &group), HAWSER_INVALID_ARGUMENT);
    EQUAL(hawser_group_open(a.endpoint, NULL, 0, 1, &group), HAWSER_INVALID_ARGUMENT);
    OK(hawser_group_open(a.endpoint, &own, 1, 1, &group));

    REFUSED(hawser_barrier(NULL, HAWSER_BLOCKING), "group is null");
    REFUSED(hawser_broadcast(group, 1, &value, 4, HAWSER_BLOCKING), "root");
    REFUSED(hawser_broadcast(group, 0, NULL, 4, NULL), "null");
    REFUSED(hawser_broadcast(group, 0, &value, -1, NULL), "TiB");
    REFUSED(hawser_gather(group, 0, &value, NULL, 4, NULL), "null");
    REFUSED(hawser_allgatherv(group, &value, &value, NULL, NULL), "null");
    REFUSED(hawser_allreduce(group, &value, &value, 4, NULL, NULL), "operator is null");
    REFUSED(hawser_allreduce(group, &value, &value, 3, &SUM, NULL), "whole number");
    REFUSED(hawser_allreduce(group, &value, &value, 4, &(hawser_operator){.reduction = 99}, NULL), "hawser_reduction");
    const hawser_operator senseless[] = {{.reduction = HAWSER_BIT_OR, .datatype = HAWSER_F32}, {.combine = keep_right}};
    for (int i = 0; i < 2; i++)
        EQUAL(hawser_allreduce(group, &value, &value, 4, &senseless[i], NULL), HAWSER_INVALID_ARGUMENT);
    REFUSED(hawser_endpoint_close(a.endpoint), "open groups");

    OK(hawser_barrier(group, HAWSER_BLOCKING));
    EQUAL(events_waiting(a.endpoint), 0);
    OK(hawser_group_close(group));
    OK(hawser_group_close(NULL));
}
