/* What a short message costs. */
#include "fixture.h"

/* Polls both domains, as two ranks would, until `cq` has something. */
static void spin(struct fid_cq *cq, struct fid_cq *other, ssize_t expected)
{
    ssize_t result;
    do
        fi_cq_read(other, NULL, 0);
    while ((result = fi_cq_read(cq, &(struct fi_cq_tagged_entry){0}, 1)) == -FI_EAGAIN);
    EQUAL(result, expected);
}

/* The calls that an MPI makes for a send, an isend, a probe, a put, a get and an atomic. */
static void round_of_calls(void)
{
    char in[2][8];
    OK(fi_trecv(b.ep, in[0], 8, NULL, b.peer, 1, 0, NULL));
    OK(fi_trecv(b.ep, in[1], 8, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
    OK(fi_tinjectdata(a.ep, "message", 8, 0, a.peer, 1));
    OK(fi_tsenddata(a.ep, "message", 8, NULL, 0, a.peer, 1, NULL));
    spin(a.tx, b.tx, 1);
    spin(b.rx, a.rx, 1);
    spin(b.rx, a.rx, 1);
    OK(fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = b.peer}, FI_PEEK));
    EQUAL(fi_cq_readerr(b.rx, &(struct fi_cq_err_entry){0}, 0), 1);
    OK(fi_inject_write(a.ep, "a window", 8, a.peer, 0, 0));
    OK(fi_read(a.ep, in[0], 8, NULL, a.peer, 0, 0, NULL));
    OK(fi_fetch_atomic(a.ep, &(long){1}, 1, NULL, in[1], NULL, a.peer, 0, 0, FI_INT64, FI_SUM, NULL));
    spin(a.tx, b.tx, 1);
    spin(a.tx, b.tx, 1);
}

static void check_cost(void (*check)(void (*round)(void)))
{
    open_pair((struct options){0});
    struct fid_mr *mr;
    OK(fi_mr_reg(b.domain, &(long){0}, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &mr, NULL));
    check(round_of_calls);
    OK(fi_close(&mr->fid));
}

void test_no_allocation(void)
{
    check_cost(check_no_allocation);
}

void test_no_system_call(void)
{
    check_cost(check_no_system_call);
}
