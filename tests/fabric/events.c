/* Event queues, wait descriptors and poll sets. */
#include "fixture.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <unistd.h>

static struct fid_eq *open_eq(void)
{
    struct fid_eq *eq;
    OK(fi_eq_open(a.fabric, &(struct fi_eq_attr){.flags = FI_WRITE, .wait_obj = FI_WAIT_FD}, &eq, NULL));
    return eq;
}

static void *write_event(void *eq)
{
    EQUAL(fi_eq_write(eq, FI_NOTIFY, &(struct fi_eq_entry){.data = 2}, sizeof(struct fi_eq_entry), 0),
          sizeof(struct fi_eq_entry));
    return NULL;
}

void test_event_queue(void)
{
    a = open_node((struct options){0});
    struct fid_eq *eq = open_eq();
    uint32_t kind;
    char text[8];
    EQUAL(fi_eq_read(eq, &kind, text, sizeof text, 0), -FI_EAGAIN);
    EQUAL(fi_eq_sread(eq, &kind, text, sizeof text, 1, 0), -FI_EAGAIN);
    EQUAL(fi_eq_write(eq, 77, "event", 6, 0), 6);
    EQUAL(fi_eq_readerr(eq, &(struct fi_eq_err_entry){0}, 0), -FI_EAGAIN);
    EQUAL(fi_eq_read(eq, &kind, text, sizeof text, FI_PEEK), 6);
    CHECK(kind == 77 && !strcmp(text, "event"));
    /* A reader may want only the kind. */
    EQUAL(fi_eq_read(eq, &kind, NULL, 0, 0), 0);

    pthread_t writer;
    OK(pthread_create(&writer, NULL, write_event, eq));
    EQUAL(announced(eq, FI_NOTIFY).data, 2);
    OK(pthread_join(writer, NULL));
    OK(fi_close(&eq->fid));
}

void test_insertions_and_registrations_are_announced(void)
{
    a = open_node((struct options){0});
    struct fid_eq *eq = open_eq();
    struct fid_av *av;
    char names[3][NAME_LEN] = {0};
    fi_addr_t addresses[3];
    memcpy(names[0], a.name, NAME_LEN), memcpy(names[2], a.name, NAME_LEN);
    OK(fi_av_open(a.domain, &(struct fi_av_attr){.flags = FI_EVENT}, &av, NULL));
    EQUAL(fi_av_insert(av, names, 3, addresses, 0, names), -FI_ENOEQ);
    OK(fi_av_bind(av, &eq->fid, 0));
    OK(fi_av_insert(av, names, 3, addresses, 0, names));

    struct fi_eq_err_entry error = {0};
    EQUAL(fi_eq_read(eq, &(uint32_t){0}, NULL, 0, 0), -FI_EAVAIL);
    EQUAL(fi_eq_readerr(eq, &error, 0), sizeof error);
    CHECK(error.fid == &av->fid && error.context == names && error.data == 1 && error.err == FI_EINVAL);
    CHECK(strstr(fi_eq_strerror(eq, error.prov_errno, error.err_data, NULL, 0), "not a Hawser address"));
    struct fi_eq_entry entry = announced(eq, FI_AV_COMPLETE);
    CHECK(entry.fid == &av->fid && entry.context == names && entry.data == 2 && addresses[2] == 1);
    EQUAL(fi_close(&eq->fid), -FI_EBUSY);
    OK(fi_close(&av->fid));

    struct fid_domain *domain;
    struct fid_mr *mr;
    OK(fi_domain(a.fabric, a.info, &domain, NULL));
    OK(fi_domain_bind(domain, &eq->fid, FI_REG_MR));
    OK(fi_mr_reg(domain, names, sizeof names, FI_REMOTE_READ, 0, 1, 0, &mr, addresses));
    entry = announced(eq, FI_MR_COMPLETE);
    CHECK(entry.fid == &mr->fid && entry.context == addresses);
    OK(fi_close(&mr->fid));
    OK(fi_close(&domain->fid));
    OK(fi_close(&eq->fid));
}

static int epoll;

static void watch(struct fid *object)
{
    int descriptor;
    enum fi_wait_obj kind;
    OK(fi_control(object, FI_GETWAITOBJ, &kind));
    EQUAL(kind, FI_WAIT_FD);
    OK(fi_control(object, FI_GETWAIT, &descriptor));
    OK(epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, &(struct epoll_event){EPOLLIN, {object}}));
}

/* The one object whose descriptor is readable within `timeout`, or null. */
static void *readable(int timeout)
{
    struct epoll_event events[2];
    int count = epoll_wait(epoll, events, 2, timeout);
    CHECK(count == 0 || count == 1);
    return count ? events[0].data.ptr : NULL;
}

/* b makes no call while it sleeps, not even to accept the connection. */
void test_epoll_wakes_for_each_queue_alone(void)
{
    open_pair((struct options){0});
    epoll = epoll_create1(0);
    struct fid *queues[] = {&b.rx->fid, &b.tx->fid};
    watch(queues[0]), watch(queues[1]);
    char *out = patterned(LONG_LEN, 1), *in = malloc(LONG_LEN);
    for (int round = 0; round < 100; round++) {
        size_t len = round == 50 ? LONG_LEN : 8;
        OK(fi_trecv(b.ep, in, len, NULL, b.peer, 1, 0, in));
        OK(fi_trywait(b.fabric, queues, 2));
        EQUAL(readable(0), NULL);
        OK(fi_tsend(a.ep, out, len, NULL, a.peer, 1, NULL));
        EQUAL(readable(PATIENCE_MS), queues[0]);
        EQUAL(fi_trywait(b.fabric, queues, 2), -FI_EAGAIN);
        EQUAL(completed(b.rx, in).len, len);
        CHECK(has_pattern(in, len, 1));
        completed(a.tx, NULL);
    }

    /* A signal is not lost, whether it comes before the caller decides to sleep or after. */
    OK(fi_cq_signal(b.tx));
    EQUAL(fi_trywait(b.fabric, queues, 2), -FI_EAGAIN);
    OK(fi_trywait(b.fabric, queues, 2));
    OK(fi_cq_signal(b.tx));
    EQUAL(readable(0), queues[1]);
}

void test_epoll_wakes_for_counters_and_events(void)
{
    open_pair((struct options){.counters = true});
    struct fid_eq *eq = open_eq();
    struct fid *objects[] = {&a.received->fid, &eq->fid};
    epoll = epoll_create1(0);
    watch(objects[0]), watch(objects[1]);
    OK(fi_recv(a.ep, NULL, 0, NULL, a.peer, NULL));
    OK(fi_trywait(a.fabric, objects, 2));
    OK(fi_inject(b.ep, NULL, 0, b.peer));
    EQUAL(readable(PATIENCE_MS), objects[0]);
    EQUAL(fi_trywait(a.fabric, objects, 2), -FI_EAGAIN);
    OK(fi_trywait(a.fabric, objects, 2));
    EQUAL(readable(0), NULL);

    write_event(eq);
    EQUAL(readable(0), objects[1]);
    EQUAL(fi_trywait(a.fabric, objects, 2), -FI_EAGAIN);
    announced(eq, FI_NOTIFY);
    OK(fi_trywait(a.fabric, objects, 2));
    EQUAL(readable(0), NULL);
    OK(fi_close(&eq->fid));

    struct fid_cq *polled;
    OK(fi_cq_open(a.domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_NONE}, &polled, NULL));
    EQUAL(fi_control(&polled->fid, FI_GETWAIT, &(int){0}), -FI_ENODATA);
    EQUAL(fi_trywait(a.fabric, (struct fid *[]){&polled->fid}, 1), -FI_EINVAL);
    EQUAL(fi_trywait(a.fabric, (struct fid *[]){&a.av->fid}, 1), -FI_EINVAL);
    OK(fi_close(&polled->fid));
}

void test_poll_set(void)
{
    open_pair((struct options){.counters = true});
    struct fid_poll *set;
    struct fid_cq *idle;
    void *contexts[3];
    b.rx->fid.context = CONTEXT(1), b.received->fid.context = CONTEXT(2);
    OK(fi_cq_open(b.domain, &(struct fi_cq_attr){0}, &idle, CONTEXT(3)));
    OK(fi_poll_open(b.domain, &(struct fi_poll_attr){0}, &set));
    OK(fi_poll_add(set, &idle->fid, 0));
    OK(fi_poll_add(set, &b.rx->fid, 0));
    OK(fi_poll_add(set, &b.received->fid, 0));
    EQUAL(fi_poll_add(set, &a.rx->fid, 0), -FI_EDOMAIN);
    EQUAL(fi_poll(set, contexts, 3), 0);

    OK(fi_recv(b.ep, NULL, 0, NULL, b.peer, NULL));
    OK(fi_inject(a.ep, NULL, 0, a.peer));
    int count;
    while (!(count = fi_poll(set, contexts, 3)))
        ;
    CHECK(count == 2 && contexts[0] == CONTEXT(1) && contexts[1] == CONTEXT(2));
    EQUAL(fi_poll(set, contexts, 3), 1);
    completed(b.rx, NULL);
    EQUAL(fi_poll(set, contexts, 3), 0);

    EQUAL(fi_close(&idle->fid), -FI_EBUSY);
    OK(fi_poll_del(set, &idle->fid, 0));
    OK(fi_close(&idle->fid));
    OK(fi_close(&set->fid));
}
