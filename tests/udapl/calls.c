/* The calls that uDAPL's own programs do not make, or do not make wrongly. Usage: calls ADAPTER */

#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <dat2/udat.h>
#include <dat2/dat_ib_extensions.h>

#define PATIENCE 30000000
#define IS(found, wanted) is((uint64_t)(found), (uint64_t)(wanted), #found, __LINE__)
#define OK(call) IS(call, DAT_SUCCESS)
#define FAILS(call, type) IS(DAT_GET_TYPE(call), type)

static char *adapter;
static DAT_IA_HANDLE ia;
static DAT_EVD_HANDLE async_evd;
static DAT_PZ_HANDLE pz;
static DAT_IA_ATTR attributes;
static const DAT_DTO_COOKIE cookie = {.as_64 = 7};

static void is(uint64_t found, uint64_t wanted, const char *what, int line)
{
    if (found != wanted) {
        fprintf(stderr, "line %d: %s is %#llx, not %#llx\n", line, what, (long long)found, (long long)wanted);
        exit(1);
    }
}

static void open_ia(void)
{
    async_evd = DAT_HANDLE_NULL;
    OK(dat_ia_open(adapter, 8, &async_evd, &ia));
    OK(dat_ia_query(ia, NULL, DAT_IA_FIELD_ALL, &attributes, 0, NULL));
    OK(dat_pz_create(ia, &pz));
}

static DAT_EVD_HANDLE new_evd(DAT_CNO_HANDLE cno)
{
    DAT_EVD_HANDLE evd;
    OK(dat_evd_create(ia, 8, cno, DAT_EVD_SOFTWARE_FLAG | DAT_EVD_CR_FLAG | DAT_EVD_DTO_FLAG | DAT_EVD_CONNECTION_FLAG, &evd));
    return evd;
}

static DAT_EP_HANDLE new_ep(DAT_EVD_HANDLE evd)
{
    DAT_EP_HANDLE ep;
    OK(dat_ep_create(ia, pz, evd, evd, evd, NULL, &ep));
    return ep;
}

static DAT_LMR_TRIPLET new_lmr(DAT_PZ_HANDLE zone, DAT_MEM_PRIV_FLAGS privileges, DAT_LMR_HANDLE *lmr)
{
    static char memory[16];
    DAT_LMR_TRIPLET all = {(uintptr_t)memory, sizeof memory, 0};
    OK(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = memory}, sizeof memory, zone,
                      privileges, DAT_VA_TYPE_VA, lmr, &all.lmr_context, NULL, NULL, NULL));
    return all;
}

static DAT_EVENT_DATA next(DAT_EVD_HANDLE evd, DAT_EVENT_NUMBER wanted)
{
    DAT_EVENT event;
    DAT_COUNT more;
    OK(dat_evd_wait(evd, PATIENCE, 1, &event, &more));
    IS(event.event_number, wanted);
    IS(event.evd_handle, evd);
    return event.event_data;
}

static DAT_EP_STATE state(DAT_EP_HANDLE ep)
{
    DAT_EP_STATE found;
    OK(dat_ep_get_status(ep, &found, NULL, NULL));
    return found;
}

static DAT_RETURN dial(DAT_EP_HANDLE ep, DAT_CONN_QUAL qualifier)
{
    return dat_ep_connect(ep, attributes.ia_address_ptr, qualifier, PATIENCE, 3, "hi", 0, 0);
}

static DAT_RETURN post(DAT_EVD_HANDLE evd)
{
    return dat_evd_post_se(evd, &(DAT_EVENT){DAT_SOFTWARE_EVENT, .event_data.software_event_data.pointer = &ia});
}

static void bad_handles(void)
{
    DAT_EVD_HANDLE evd = new_evd(NULL), freed = new_evd(NULL), out;
    DAT_EP_HANDLE ep = new_ep(evd);
    DAT_LMR_HANDLE lmr;
    DAT_HANDLE_TYPE type;
    DAT_EVENT event;
    DAT_COUNT count;
    DAT_UINT64 counter;
    new_lmr(pz, DAT_MEM_PRIV_ALL_FLAG, &lmr);
    OK(dat_evd_free(freed));
    /* A new object does not take the freed one's handle. */
    new_evd(NULL);

    DAT_HANDLE bad[] = {NULL, freed, lmr};
    for (int i = 0; i < 3; i++) {
        DAT_HANDLE h = bad[i];
        DAT_RETURN results[] = {
            dat_ia_query(h, NULL, 0, NULL, 0, NULL), dat_ia_close(h, 0), dat_pz_create(h, &out),
            dat_pz_free(h), dat_pz_query(h, DAT_PZ_FIELD_ALL, &(DAT_PZ_PARAM){0}),
            dat_evd_free(h), dat_evd_dequeue(h, &event), dat_evd_wait(h, 1, 1, &event, &count), dat_evd_resize(h, 9),
            dat_evd_enable(h), dat_evd_set_unwaitable(h), dat_evd_modify_cno(h, NULL), post(h),
            dat_evd_query(h, DAT_EVD_FIELD_ALL, &(DAT_EVD_PARAM){0}),
            dat_cno_free(h), dat_cno_wait(h, 1, &out), dat_cno_modify_agent(h, DAT_OS_WAIT_PROXY_AGENT_NULL),
            dat_ep_free(h), dat_ep_reset(h), dat_ep_disconnect(h, 0), dial(h, 5000), dat_ep_get_status(h, NULL, NULL, NULL),
            dat_ep_dup_connect(ep, h, 1, 0, NULL, 0), dat_ep_modify(h, 0, &(DAT_EP_PARAM){0}),
            dat_ep_post_send(h, 0, NULL, cookie, 0), dat_ep_post_recv(h, 0, NULL, cookie, 0),
            dat_ep_post_rdma_read(h, 0, NULL, cookie, &(DAT_RMR_TRIPLET){0}, 0),
            dat_ep_post_rdma_write(h, 0, NULL, cookie, &(DAT_RMR_TRIPLET){0}, 0),
            dat_ib_post_fetch_and_add(h, 1, NULL, cookie, NULL, 0), dat_ib_query_counters(h, 0, &counter, 0),
            dat_cr_accept(h, ep, 0, NULL), dat_cr_reject(h, 0, NULL), dat_cr_query(h, DAT_CR_FIELD_ALL, &(DAT_CR_PARAM){0}),
            dat_psp_free(h), dat_rsp_free(h), dat_psp_create(ia, 5000, h, 0, &out), dat_rsp_create(ia, 5000, h, evd, &out),
            dat_srq_free(h), dat_srq_resize(h, 1), dat_srq_post_recv(h, 0, NULL, cookie),
            dat_ep_create_with_srq(ia, pz, evd, evd, evd, h, NULL, &out), dat_lmr_free(h == lmr ? pz : h),
        };
        for (size_t call = 0; call < sizeof results / sizeof *results; call++)
            IS(call << 32 | DAT_GET_TYPE(results[call]), call << 32 | DAT_INVALID_HANDLE);
    }
    FAILS(dat_get_handle_type(freed, &type), DAT_INVALID_HANDLE);
    /* An IA's handle is a small number, and the other is no handle at all. */
    IS(dat_ep_create(ia, ia, evd, evd, evd, NULL, &out), DAT_CLASS_ERROR | DAT_INVALID_HANDLE | DAT_INVALID_HANDLE_PZ);
    IS(DAT_GET_SUBTYPE(dat_ep_create(ia, pz, (char *)evd + 8, evd, evd, NULL, &out)), DAT_INVALID_HANDLE_EVD_RECV);
    IS(DAT_GET_SUBTYPE(dat_ep_create(ia, pz, evd, evd, async_evd, NULL, &out)), DAT_INVALID_HANDLE_EVD_CONN);

    FAILS(dat_evd_free(evd), DAT_INVALID_STATE);
    FAILS(dat_evd_free(async_evd), DAT_INVALID_STATE);
    FAILS(dat_pz_free(pz), DAT_INVALID_STATE);
    FAILS(dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG), DAT_INVALID_STATE);
    FAILS(dat_rmr_create(pz, &out), DAT_NOT_IMPLEMENTED);
    FAILS(dat_ib_collective_barrier(ep, cookie, 0), DAT_NOT_IMPLEMENTED);

    OK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
    FAILS(dat_ep_free(ep), DAT_INVALID_HANDLE);
    FAILS(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG), DAT_INVALID_HANDLE);
    open_ia();
}

static void bad_segments(void)
{
    DAT_EP_HANDLE ep = new_ep(new_evd(NULL));
    DAT_PZ_HANDLE other;
    DAT_LMR_HANDLE lmr;
    OK(dat_pz_create(ia, &other));
    DAT_LMR_TRIPLET foreign = new_lmr(other, DAT_MEM_PRIV_ALL_FLAG, &lmr);
    DAT_LMR_TRIPLET source = new_lmr(pz, DAT_MEM_PRIV_LOCAL_READ_FLAG, &lmr);
    DAT_LMR_TRIPLET good = new_lmr(pz, DAT_MEM_PRIV_ALL_FLAG, &lmr), before = good, beyond = good;
    before.virtual_address--;
    beyond.segment_length++;
    FAILS(dat_ep_post_recv(ep, 1, &foreign, cookie, 0), DAT_PROTECTION_VIOLATION);
    FAILS(dat_ep_post_recv(ep, 1, &source, cookie, 0), DAT_PRIVILEGES_VIOLATION);
    FAILS(dat_ep_post_recv(ep, 1, &before, cookie, 0), DAT_INVALID_PARAMETER);
    FAILS(dat_ep_post_recv(ep, -1, &good, cookie, 0), DAT_INVALID_PARAMETER);
    FAILS(dat_ep_post_recv(ep, 1, NULL, cookie, 0), DAT_INVALID_PARAMETER);
    FAILS(dat_lmr_sync_rdma_read(ia, &beyond, 1), DAT_INVALID_PARAMETER);
    OK(dat_lmr_sync_rdma_write(ia, &good, 1));
    IS(DAT_GET_SUBTYPE(dat_ep_post_send(ep, 1, &good, cookie, 0)), DAT_INVALID_STATE_EP_UNCONNECTED);

    DAT_UINT64 bytes;
    OK(dat_ep_post_recv(ep, 1, &good, cookie, 0));
    for (int reset = 0; reset < 2; reset++) {
        OK(dat_ib_query_counters(ep, DCNT_EP_POST_RECV_DATA, &bytes, 1));
        IS(bytes, reset ? 0 : good.segment_length);
    }
    OK(dat_lmr_free(lmr));
    FAILS(dat_ep_post_recv(ep, 1, &good, cookie, 0), DAT_PRIVILEGES_VIOLATION);
}

static void queries(void)
{
    DAT_LMR_HANDLE lmr, twin;
    DAT_LMR_TRIPLET all = new_lmr(pz, DAT_MEM_PRIV_ALL_FLAG, &lmr);
    DAT_LMR_PARAM region;
    OK(dat_lmr_create(ia, DAT_MEM_TYPE_LMR, (DAT_REGION_DESCRIPTION){.for_lmr_handle = lmr}, 0, pz,
                      DAT_MEM_PRIV_READ_FLAG, DAT_VA_TYPE_VA, &twin, NULL, NULL, NULL, NULL));
    OK(dat_lmr_query(twin, DAT_LMR_FIELD_ALL, &region));
    IS(region.ia_handle, ia);
    IS(region.registered_address, all.virtual_address);
    IS(region.length, all.segment_length);

    DAT_SRQ_HANDLE srq;
    DAT_SRQ_PARAM queue;
    OK(dat_srq_create(ia, pz, &(DAT_SRQ_ATTR){.max_recv_dtos = 1, .max_recv_iov = 1}, &srq));
    OK(dat_srq_post_recv(srq, 1, &all, cookie));
    FAILS(dat_srq_post_recv(srq, 1, &all, cookie), DAT_INSUFFICIENT_RESOURCES);
    OK(dat_srq_resize(srq, 5));
    OK(dat_srq_query(srq, DAT_SRQ_FIELD_ALL, &queue));
    IS(queue.max_recv_dtos, 5);
    IS(queue.available_dto_count, 1);

    DAT_CONTEXT context;
    DAT_HANDLE_TYPE type;
    OK(dat_set_consumer_context(ia, cookie));
    OK(dat_get_consumer_context(ia, &context));
    IS(context.as_64, cookie.as_64);
    OK(dat_get_handle_type(srq, &type));
    IS(type, DAT_HANDLE_TYPE_SRQ);

    DAT_IA_HANDLE looked;
    DAT_PROVIDER_ATTR provider;
    OK(dat_ib_open_query(adapter, &looked, 0, NULL, DAT_PROVIDER_FIELD_ALL, &provider));
    IS(strcmp(provider.provider_name, adapter), 0);
    OK(dat_ib_close_query(looked));
}

static void note(DAT_PVOID where, DAT_EVD_HANDLE evd) { *(_Atomic DAT_EVD_HANDLE *)where = evd; }

static void *wait_in_vain(void *evd)
{
    DAT_EVENT event;
    DAT_COUNT more;
    FAILS(dat_evd_wait(evd, PATIENCE, 1, &event, &more), DAT_ABORT);
    return NULL;
}

static void notification(void)
{
    _Atomic DAT_EVD_HANDLE noted = NULL;
    DAT_CNO_HANDLE cno;
    DAT_EVD_HANDLE found;
    DAT_EVENT event;
    DAT_COUNT more;
    OK(dat_cno_create(ia, (DAT_OS_WAIT_PROXY_AGENT){&noted, note}, &cno));
    DAT_EVD_HANDLE evd = new_evd(cno);
    FAILS(dat_cno_free(cno), DAT_INVALID_STATE);
    FAILS(dat_cno_wait(cno, 0, &found), DAT_QUEUE_EMPTY);
    OK(post(evd));
    IS(noted, evd);
    OK(dat_cno_wait(cno, 0, &found));
    IS(found, evd);
    FAILS(dat_evd_wait(evd, 0, 2, &event, &more), DAT_TIMEOUT_EXPIRED);
    IS(more, 1);
    OK(dat_evd_set_unwaitable(evd));
    FAILS(dat_evd_wait(evd, 0, 1, &event, &more), DAT_INVALID_STATE);
    OK(dat_evd_clear_unwaitable(evd));
    IS(next(evd, DAT_SOFTWARE_EVENT).software_event_data.pointer, &ia);

    pthread_t waiter;
    IS(pthread_create(&waiter, NULL, wait_in_vain, evd), 0);
    while (dat_evd_dequeue(evd, &event) == DAT_QUEUE_EMPTY)
        sched_yield();
    OK(dat_evd_free(evd));
    OK(dat_cno_free(cno));
    IS(pthread_join(waiter, NULL), 0);
}

static _Atomic pid_t cno_waiter;

static void *wait_for_no_trigger(void *cno)
{
    DAT_EVD_HANDLE found;
    cno_waiter = syscall(SYS_gettid);
    FAILS(dat_cno_wait(cno, PATIENCE, &found), DAT_ABORT);
    return NULL;
}

/* Only a thread that is parked is in ppoll, or in a futex call with a time limit. */
static int is_parked(pid_t thread)
{
    char path[64];
    long call = 0;
    unsigned long limit = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/syscall", thread);
    FILE *file = fopen(path, "r");
    IS(file != NULL, 1);
    int fields = fscanf(file, "%ld %*x %*x %*x %lx", &call, &limit);
    fclose(file);
    return fields == 2 && (call == SYS_ppoll || (call == SYS_futex && limit != 0));
}

static void closing_an_ia_that_shares_its_async_evd(void)
{
    DAT_IA_HANDLE second;
    DAT_CNO_HANDLE cno;
    pthread_t waiter;
    OK(dat_ia_open(adapter, 8, &async_evd, &second));
    OK(dat_cno_create(second, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    IS(pthread_create(&waiter, NULL, wait_for_no_trigger, cno), 0);
    while (!cno_waiter || !is_parked(cno_waiter))
        sched_yield();
    OK(dat_ia_close(second, DAT_CLOSE_ABRUPT_FLAG));
    IS(pthread_join(waiter, NULL), 0);
    OK(post(new_evd(NULL)));
}

static void reserved_service_point(void)
{
    /* No port has this number. */
    const DAT_CONN_QUAL qualifier = 1ULL << 40;
    DAT_EVD_HANDLE near = new_evd(NULL), far = new_evd(NULL);
    DAT_EP_HANDLE client = new_ep(near), server = new_ep(far);
    DAT_RSP_HANDLE rsp;
    DAT_EP_PARAM found;
    OK(dat_rsp_create(ia, qualifier, server, far, &rsp));
    IS(state(server), DAT_EP_STATE_RESERVED);
    FAILS(dat_ep_free(server), DAT_INVALID_STATE);
    OK(dial(client, qualifier));
    DAT_CR_ARRIVAL_EVENT_DATA arrival = next(far, DAT_CONNECTION_REQUEST_EVENT).cr_arrival_event_data;
    IS(arrival.sp_handle.rsp_handle, rsp);
    IS(arrival.conn_qual, qualifier);
    FAILS(dat_cr_accept(arrival.cr_handle, NULL, 257, &attributes), DAT_INVALID_PARAMETER);
    OK(dat_cr_accept(arrival.cr_handle, NULL, 0, NULL));
    FAILS(dat_cr_reject(arrival.cr_handle, 0, NULL), DAT_INVALID_HANDLE);
    IS(next(far, DAT_CONNECTION_EVENT_ESTABLISHED).connect_event_data.ep_handle, server);
    next(near, DAT_CONNECTION_EVENT_ESTABLISHED);
    OK(dat_ep_query(client, DAT_EP_FIELD_ALL, &found));
    IS(found.remote_port_qual, qualifier);
    OK(dat_ep_query(server, DAT_EP_FIELD_ALL, &found));
    IS(found.local_port_qual, qualifier);
    IS(((struct sockaddr_in *)found.remote_ia_address_ptr)->sin_addr.s_addr, htonl(INADDR_LOOPBACK));
}

static void providers_endpoints(void)
{
    DAT_EVD_HANDLE near = new_evd(NULL), far = new_evd(NULL);
    DAT_EP_HANDLE first = new_ep(near), second = new_ep(near);
    DAT_PSP_HANDLE psp, twin;
    DAT_CONN_QUAL qualifier;
    DAT_CR_PARAM request;
    OK(dat_psp_create_any(ia, &qualifier, far, DAT_PSP_PROVIDER_FLAG, &psp));
    FAILS(dat_psp_create(ia, qualifier, far, DAT_PSP_CONSUMER_FLAG, &twin), DAT_CONN_QUAL_IN_USE);
    OK(dial(first, qualifier));
    DAT_CR_HANDLE cr = next(far, DAT_CONNECTION_REQUEST_EVENT).cr_arrival_event_data.cr_handle;
    OK(dat_cr_query(cr, DAT_CR_FIELD_ALL, &request));
    IS(state(request.local_ep_handle), DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING);
    FAILS(dat_cr_accept(cr, NULL, 0, NULL), DAT_INVALID_STATE);
    DAT_EP_PARAM parts = {.pz_handle = pz, .connect_evd_handle = far, .ep_attr.max_rdma_read_out = 3};
    DAT_EP_PARAM_MASK mask = DAT_EP_FIELD_PZ_HANDLE | DAT_EP_FIELD_CONNECT_EVD_HANDLE | DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_OUT;
    OK(dat_ep_modify(request.local_ep_handle, mask, &parts));
    OK(dat_ep_query(request.local_ep_handle, DAT_EP_FIELD_ALL, &parts));
    IS(parts.ep_attr.max_rdma_read_out, 3);
    IS(parts.ep_attr.max_rdma_read_in, attributes.max_rdma_read_per_ep_in);
    OK(dat_cr_accept(cr, NULL, 0, NULL));
    next(far, DAT_CONNECTION_EVENT_ESTABLISHED);
    next(near, DAT_CONNECTION_EVENT_ESTABLISHED);

    OK(dat_ep_dup_connect(second, first, PATIENCE, 0, NULL, 0));
    cr = next(far, DAT_CONNECTION_REQUEST_EVENT).cr_arrival_event_data.cr_handle;
    OK(dat_cr_query(cr, DAT_CR_FIELD_ALL, &request));
    OK(dat_cr_reject(cr, 3, "no"));
    FAILS(dat_ep_free(request.local_ep_handle), DAT_INVALID_HANDLE);
    IS(strcmp(next(near, DAT_CONNECTION_EVENT_PEER_REJECTED).connect_event_data.private_data, "no"), 0);
    OK(dat_ep_reset(second));
    IS(state(second), DAT_EP_STATE_UNCONNECTED);
}

static void the_atomic_privilege_allows_no_read_and_no_write(void)
{
    static uint64_t word = 40;
    for (int writes = 0; writes < 2; writes++) {
        DAT_EVD_HANDLE near = new_evd(NULL), far = new_evd(NULL);
        DAT_EP_HANDLE ep = new_ep(near);
        DAT_PSP_HANDLE psp;
        DAT_CONN_QUAL qualifier;
        OK(dat_psp_create_any(ia, &qualifier, far, DAT_PSP_CONSUMER_FLAG, &psp));
        OK(dial(ep, qualifier));
        OK(dat_cr_accept(next(far, DAT_CONNECTION_REQUEST_EVENT).cr_arrival_event_data.cr_handle, new_ep(far), 0, NULL));
        next(near, DAT_CONNECTION_EVENT_ESTABLISHED);

        DAT_LMR_HANDLE lmr;
        DAT_LMR_TRIPLET local = new_lmr(pz, DAT_MEM_PRIV_ALL_FLAG, &lmr);
        DAT_RMR_TRIPLET remote = {(uintptr_t)&word, sizeof word, 0};
        local.segment_length = sizeof word;
        OK(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = &word}, sizeof word, pz,
                          (DAT_MEM_PRIV_FLAGS)DAT_IB_MEM_PRIV_REMOTE_ATOMIC, DAT_VA_TYPE_VA, &lmr, NULL,
                          &remote.rmr_context, NULL, NULL));
        OK((writes ? dat_ep_post_rdma_write : dat_ep_post_rdma_read)(ep, 1, &local, cookie, &remote, 0));
        IS(next(near, DAT_DTO_COMPLETION_EVENT).dto_completion_event_data.status, DAT_DTO_ERR_REMOTE_ACCESS);
        IS(word, 40);
    }
}

static void a_child_opens_its_own(void)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        open_ia();
        providers_endpoints();
        _exit(0);
    }
    IS(waitpid(child, &status, 0), child);
    IS(status, 0);
}

int main(int argc, char **argv)
{
    void (*cases[])(void) = {bad_handles, bad_segments, queries, notification, reserved_service_point,
                             providers_endpoints, closing_an_ia_that_shares_its_async_evd, a_child_opens_its_own,
                             the_atomic_privilege_allows_no_read_and_no_write};
    IS(argc, 2);
    adapter = argv[1];
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        open_ia();
        cases[i]();
        OK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
    }
    puts("all passed");
    return 0;
}
