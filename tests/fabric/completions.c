/* Queues and counters: what is reported, when, and to which thread. */
#define _GNU_SOURCE
#include "fixture.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

static ssize_t send_empty(uint64_t tag, void *context, uint64_t flags)
{
    return fi_tsendmsg(a.ep, &(struct fi_msg_tagged){.addr = a.peer, .tag = tag, .context = context}, flags);
}

static ssize_t receive_empty(uint64_t tag, void *context, uint64_t flags)
{
    return fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = b.peer, .tag = tag, .context = context}, flags);
}

void test_selective_completion(void)
{
    open_pair((struct options){.bind_flags = FI_SELECTIVE_COMPLETION});
    OK(fi_trecv(b.ep, NULL, 0, NULL, b.peer, 1, 0, CONTEXT(1)));
    OK(receive_empty(1, CONTEXT(2), 0));
    OK(receive_empty(1, CONTEXT(3), FI_COMPLETION));
    OK(receive_empty(1, CONTEXT(4), 0));
    OK(fi_tsend(a.ep, NULL, 0, NULL, a.peer, 1, CONTEXT(1)));
    OK(send_empty(1, CONTEXT(2), 0));
    OK(send_empty(1, CONTEXT(3), FI_COMPLETION));
    OK(fi_tinject(a.ep, "too long", 8, a.peer, 1));
    completed(a.tx, CONTEXT(3));
    completed(b.rx, CONTEXT(3));
    failed(b.rx, CONTEXT(4), FI_ETRUNC);
    expect_empty(a.tx);
}

void test_default_flags(void)
{
    uint64_t flags = FI_COMPLETION | FI_MATCH_COMPLETE;
    open_pair((struct options){.bind_flags = FI_SELECTIVE_COMPLETION, .tx_flags = flags, .rx_flags = FI_COMPLETION});
    OK(send_empty(2, CONTEXT(2), 0));
    OK(fi_tsend(a.ep, NULL, 0, NULL, a.peer, 1, CONTEXT(1)));
    settle();
    expect_empty(a.tx);
    OK(fi_trecv(b.ep, NULL, 0, NULL, b.peer, 1, 0, CONTEXT(1)));
    completed(b.rx, CONTEXT(1));
    completed(a.tx, CONTEXT(1));

    uint64_t current = FI_TRANSMIT;
    OK(fi_control(&a.ep->fid, FI_GETOPSFLAG, &current));
    EQUAL(current, flags);
    OK(fi_control(&a.ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_TRANSMIT}));
    OK(fi_tsend(a.ep, NULL, 0, NULL, a.peer, 3, CONTEXT(3)));
    settle();
    expect_empty(a.tx);

    char in[256];
    OK(fi_control(&b.ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_RECV | FI_COMPLETION | FI_MULTI_RECV}));
    OK(fi_recv(b.ep, in, sizeof in, NULL, b.peer, in));
    for (int i = 0; i < 2; i++) {
        OK(fi_inject(a.ep, "8 bytes", 8, a.peer));
        EQUAL(completed(b.rx, in).buf, in + 8 * i);
    }
}

void test_completion_levels(void)
{
    open_pair((struct options){0});
    OK(send_empty(1, CONTEXT(1), FI_INJECT_COMPLETE));
    completed(a.tx, CONTEXT(1));

    /* These need no receive, and once they complete the message is there. */
    uint64_t levels[] = {FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_DELIVERY_COMPLETE | FI_INJECT};
    for (int i = 0; i < 3; i++) {
        OK(send_empty(2, CONTEXT(2), levels[i]));
        completed(a.tx, CONTEXT(2));
        OK(receive_empty(2, CONTEXT(2), FI_PEEK | FI_DISCARD));
        completed(b.rx, CONTEXT(2));
    }

    OK(send_empty(3, CONTEXT(3), FI_MATCH_COMPLETE));
    OK(send_empty(4, CONTEXT(4), FI_DELIVERY_COMPLETE));
    completed(a.tx, CONTEXT(4));
    expect_empty(a.tx);
    OK(receive_empty(3, CONTEXT(3), 0));
    completed(a.tx, CONTEXT(3));
    EQUAL(send_empty(5, NULL, FI_TRIGGER), -FI_EBADFLAGS);
}

void test_formats(void)
{
    size_t sizes[] = {
        [FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
        [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
        [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
        [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
    };
    for (int format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
        open_pair((struct options){.format = format});
        char in[3], zeros[sizeof(struct fi_cq_tagged_entry)] = {0};
        for (int i = 0; i < 3; i++)
            OK(fi_tinjectdata(a.ep, "x", 1, 70 + i, a.peer, 80 + i));
        settle();
        for (int i = 0; i < 3; i++)
            OK(fi_trecv(b.ep, &in[i], 1, NULL, b.peer, 0, ~0ull, &in[i]));

        struct fi_cq_tagged_entry room[4] = {0};
        char *entries = (char *)room;
        size_t size = sizes[format];
        fi_addr_t sources[3] = {0};
        EQUAL(fi_cq_read(b.rx, NULL, 0), 0);
        EQUAL(fi_cq_read(b.rx, entries, 2), 2);
        OK(memcmp(entries + 2 * size, zeros, size));
        EQUAL(fi_cq_readfrom(b.rx, entries + 2 * size, 2, sources), 1);
        CHECK(sources[0] == FI_ADDR_NOTAVAIL && sources[1] == 0);
        for (int i = 0; i < 3; i++) {
            uint64_t flags = FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA;
            struct fi_cq_tagged_entry expected = {&in[i], flags, 1, NULL, 70 + i, 80 + i};
            OK(memcmp(entries + i * size, &expected, size));
        }
        close_node(&a), close_node(&b);
    }
}

void test_queue_outgrows_its_size(void)
{
    open_pair((struct options){0});
    for (int i = 0; i < 20000; i++) {
        OK(receive_empty(1, CONTEXT(i), 0));
        OK(send_empty(1, CONTEXT(0), 0));
    }
    for (int i = 0; i < 20000; i++)
        completed(a.tx, CONTEXT(0));
    for (int i = 0; i < 20000; i++)
        completed(b.rx, CONTEXT(i));
}

void test_failures_keep_their_place(void)
{
    open_pair((struct options){0});
    for (int i = 0; i < 3; i++)
        OK(fi_tinject(a.ep, "x", i == 1, a.peer, 1));
    settle();
    for (int i = 0; i < 3; i++)
        OK(receive_empty(1, CONTEXT(i), 0));
    struct fi_cq_tagged_entry entries[3];
    EQUAL(fi_cq_readerr(b.rx, &(struct fi_cq_err_entry){0}, 0), -FI_EAGAIN);
    EQUAL(fi_cq_read(b.rx, entries, 3), 1);
    failed(b.rx, CONTEXT(1), FI_ETRUNC);
    completed(b.rx, CONTEXT(2));
}

/* A thread that makes one blocking call. */
struct sleeper {
    pthread_t thread;
    atomic_int id;
    ssize_t (*call)(void);
};

static void *run_sleeper(void *argument)
{
    struct sleeper *sleeper = argument;
    sleeper->id = gettid();
    return (void *)sleeper->call();
}

/* Returns once the kernel has put the thread to sleep, or it has ended. */
static void fall_asleep(struct sleeper *sleeper, ssize_t (*call)(void))
{
    *sleeper = (struct sleeper){.call = call};
    OK(pthread_create(&sleeper->thread, NULL, run_sleeper, sleeper));
    while (!sleeper->id)
        sched_yield();
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", sleeper->id);
    for (FILE *file; state != 'S' && (file = fopen(path, "r")); fclose(file), sched_yield())
        fscanf(file, "%*d %*s %c", &state);
}

static ssize_t wake(struct sleeper *sleeper)
{
    void *result;
    OK(pthread_join(sleeper->thread, &result));
    return (ssize_t)result;
}

static ssize_t read_for_ever(void)
{
    return fi_cq_sread(b.rx, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1);
}

void test_blocking_read(void)
{
    open_pair((struct options){.threading = FI_THREAD_SAFE});
    struct sleeper reader;
    EQUAL(fi_cq_sread(b.rx, &(struct fi_cq_tagged_entry){0}, 1, NULL, 0), -FI_EAGAIN);
    EQUAL(fi_cq_sreadfrom(b.rx, &(struct fi_cq_tagged_entry){0}, 1, &(fi_addr_t){0}, NULL, 5), -FI_EAGAIN);

    /* Woken by the link. */
    OK(receive_empty(1, NULL, 0));
    fall_asleep(&reader, read_for_ever);
    OK(send_empty(1, NULL, 0));
    EQUAL(wake(&reader), 1);

    /* Woken by what another thread's call completes: a receive, a probe and a cancellation. */
    OK(send_empty(1, NULL, 0));
    settle();
    fall_asleep(&reader, read_for_ever);
    OK(receive_empty(1, NULL, 0));
    EQUAL(wake(&reader), 1);

    fall_asleep(&reader, read_for_ever);
    OK(receive_empty(1, NULL, FI_PEEK));
    EQUAL(wake(&reader), -FI_EAVAIL);
    failed(b.rx, NULL, FI_ENOMSG);

    OK(receive_empty(1, &reader, 0));
    fall_asleep(&reader, read_for_ever);
    OK(fi_cancel(&b.ep->fid, &reader));
    EQUAL(wake(&reader), -FI_EAVAIL);
}

void test_signal(void)
{
    open_pair((struct options){.threading = FI_THREAD_SAFE});
    struct sleeper reader;
    OK(fi_cq_signal(b.rx));
    EQUAL(read_for_ever(), -FI_EAGAIN);

    fall_asleep(&reader, read_for_ever);
    OK(fi_cq_signal(b.rx));
    EQUAL(wake(&reader), -FI_EAGAIN);

    /* A signal is used up by the read that it ends. */
    OK(receive_empty(1, NULL, 0));
    fall_asleep(&reader, read_for_ever);
    OK(send_empty(1, NULL, 0));
    EQUAL(wake(&reader), 1);
}

void test_counters(void)
{
    open_pair((struct options){.counters = true, .bind_flags = FI_SELECTIVE_COMPLETION});
    for (int i = 0; i < 3; i++)
        OK(receive_empty(1, CONTEXT(i), 0));
    OK(fi_tinject(a.ep, "too long", 8, a.peer, 1));
    while (fi_cntr_readerr(b.received) == 0)
        ;
    OK(send_empty(1, NULL, 0));
    OK(fi_tinject(a.ep, NULL, 0, a.peer, 1));
    while (fi_cntr_read(b.received) < 2)
        ;
    OK(fi_cntr_wait(a.sent, 3, -1));
    CHECK(fi_cntr_read(a.sent) == 3 && fi_cntr_readerr(a.sent) == 0 && fi_cntr_read(a.received) == 0);
    CHECK(fi_cntr_read(b.received) == 2 && fi_cntr_readerr(b.received) == 1);
    expect_empty(a.tx);

    OK(fi_cntr_set(a.sent, 10) || fi_cntr_add(a.sent, 5) || fi_cntr_seterr(a.sent, 20) || fi_cntr_adderr(a.sent, 1));
    CHECK(fi_cntr_read(a.sent) == 15 && fi_cntr_readerr(a.sent) == 21);
}

static ssize_t wait_for_two(void)
{
    return fi_cntr_wait(b.received, 2, -1);
}

void test_counter_wait(void)
{
    open_pair((struct options){.counters = true, .threading = FI_THREAD_SAFE});
    struct sleeper waiter;
    EQUAL(fi_cntr_wait(b.received, 1, 0), -FI_ETIMEDOUT);
    EQUAL(fi_cntr_wait(b.received, 1, 5), -FI_ETIMEDOUT);

    OK(receive_empty(1, NULL, 0));
    fall_asleep(&waiter, wait_for_two);
    OK(fi_tinject(a.ep, "too long", 8, a.peer, 1));
    EQUAL(wake(&waiter), -FI_EAVAIL);

    OK(receive_empty(1, NULL, 0));
    fall_asleep(&waiter, wait_for_two);
    OK(send_empty(1, NULL, 0));
    OK(fi_cntr_wait(b.received, 1, -1));
    OK(fi_cntr_add(b.received, 1));
    OK(wake(&waiter));
}

/* OpenSHMEM reads the count of failures and then waits. One that comes between the two must end the wait. */
void test_counter_wait_reports_an_earlier_failure_once(void)
{
    open_pair((struct options){.counters = true});
    OK(fi_write(a.ep, "no such key", 8, NULL, a.peer, 0, 7, CONTEXT(1)));
    failed(a.tx, CONTEXT(1), FI_ENOKEY);
    OK(fi_cntr_wait(a.writes, 0, 0));
    EQUAL(fi_cntr_wait(a.writes, 1, PATIENCE_MS), -FI_EAVAIL);
    EQUAL(fi_cntr_wait(a.writes, 1, 0), -FI_ETIMEDOUT);

    OK(fi_cntr_adderr(a.writes, 1));
    EQUAL(fi_cntr_readerr(a.writes), 2);
    EQUAL(fi_cntr_wait(a.writes, 1, 0), -FI_ETIMEDOUT);
    OK(fi_cntr_seterr(a.writes, 0));
    EQUAL(fi_cntr_wait(a.writes, 1, 0), -FI_ETIMEDOUT);
}

enum { THREADS = 4, ROUNDS = 300 };

/* Reads both queues, for whichever thread, until `pending` is zero. Each context is such a count. */
static void finish(atomic_int *pending)
{
    struct fid_cq *queues[] = {a.tx, b.rx};
    for (int turn = 0; *pending; turn ^= 1) {
        struct fi_cq_tagged_entry entries[4];
        ssize_t count = fi_cq_read(queues[turn], entries, 4);
        CHECK(count > 0 || count == -FI_EAGAIN);
        while (count-- > 0)
            --*(atomic_int *)entries[count].op_context;
    }
}

static void *exchange(void *argument)
{
    uint64_t tag = (uintptr_t)argument;
    fi_addr_t to = insert(&a, b.name);
    for (int round = 0; round < ROUNDS; round++) {
        size_t len = round % 50 ? 64 : 300000;
        char *out = patterned(len, tag + round), *in = malloc(len);
        atomic_int pending = 2;
        OK(fi_tsend(a.ep, out, len, NULL, to, tag, &pending));
        OK(fi_trecv(b.ep, in, len, NULL, b.peer, tag, 0, &pending));
        finish(&pending);
        CHECK(has_pattern(in, len, tag + round));
        free(out), free(in);
    }
    return NULL;
}

void test_threads(void)
{
    open_pair((struct options){.threading = FI_THREAD_SAFE, .counters = true});
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, exchange, CONTEXT(i)));
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
    EQUAL(fi_cntr_read(b.received), THREADS * ROUNDS);
}
