/* Regions, RMA and atomics. Node a is the initiator, and b makes no call unless a case says so. */
#include "fixture.h"

#include <complex.h>

#define KEY 0xfedcba9876543210
#define BOTH (FI_REMOTE_READ | FI_REMOTE_WRITE)

static struct fid_mr *offer(void *start, size_t len, uint64_t access, uint64_t key)
{
    struct fid_mr *mr;
    OK(fi_mr_reg(b.domain, start, len, access, 0, key, 0, &mr, NULL));
    return mr;
}

static void done(void *context, uint64_t flags)
{
    EQUAL(completed(a.tx, context).flags, flags);
}

void test_rma_forms(void)
{
    open_pair((struct options){0});
    char memory[33] = "................................", in[33] = {0};
    struct fid_mr *mr = offer(memory, 32, BOTH, KEY);
    EQUAL(fi_mr_key(mr), KEY);
    struct iovec out[] = {{"cd", 2}, {"", 0}, {"ef", 2}};
    struct fi_rma_iov at = {.addr = 6, .len = 4, .key = KEY};
    struct fi_msg_rma msg = {out, NULL, 3, a.peer, &at, 1, CONTEXT(3), 0};

    OK(fi_write(a.ep, "ab", 2, NULL, a.peer, 0, KEY, CONTEXT(1)));
    done(CONTEXT(1), FI_RMA | FI_WRITE);
    OK(fi_writev(a.ep, out, NULL, 3, a.peer, 2, KEY, CONTEXT(2)));
    done(CONTEXT(2), FI_RMA | FI_WRITE);
    OK(fi_writemsg(a.ep, &msg, FI_INJECT));
    done(CONTEXT(3), FI_RMA | FI_WRITE);
    OK(memcmp(memory, "abcdefcdef.", 11));

    /* An inject copies and has no entry, and a read sees the writes before it. */
    char word[] = "gh";
    OK(fi_inject_write(a.ep, word, 2, a.peer, 30, KEY));
    word[0] = 0;
    OK(fi_read(a.ep, in, 32, NULL, a.peer, 0, KEY, in));
    done(in, FI_RMA | FI_READ);
    OK(strcmp(in, "abcdefcdef....................gh"));

    struct iovec swapped[] = {{in + 2, 2}, {in, 2}};
    OK(fi_readv(a.ep, swapped, NULL, 2, a.peer, 0, KEY, in));
    done(in, FI_RMA | FI_READ);
    OK(memcmp(in, "cdab", 4));
    msg.msg_iov = swapped, msg.iov_count = 2;
    OK(fi_readmsg(a.ep, &msg, 0));
    done(CONTEXT(3), FI_RMA | FI_READ);
    OK(memcmp(in, "efcd", 4));

    at.len = 3;
    EQUAL(fi_readmsg(a.ep, &msg, 0), -FI_EINVAL);
    at.len = 4, msg.rma_iov_count = 2;
    EQUAL(fi_writemsg(a.ep, &msg, 0), -FI_EINVAL);
    EQUAL(fi_inject_write(a.ep, in, a.info->tx_attr->inject_size + 1, a.peer, 0, KEY), -FI_EMSGSIZE);
    expect_empty(a.tx), expect_empty(b.rx);
    OK(fi_close(&mr->fid));
}

/* The target has not inserted the initiator, as with an OpenSHMEM context. */
void test_long_rma_from_a_stranger(void)
{
    a = open_node((struct options){.caps = FI_RMA | FI_READ | FI_WRITE});
    b = open_node((struct options){.caps = FI_RMA | BOTH});
    a.peer = insert(&a, b.name);
    char *out = patterned(LONG_LEN, 3), *memory = calloc(1, LONG_LEN), *in = malloc(LONG_LEN);
    struct fid_mr *mr = offer(memory, LONG_LEN, BOTH, 0);
    OK(fi_write(a.ep, out, LONG_LEN, NULL, a.peer, 0, 0, out));
    completed(a.tx, out);
    CHECK(has_pattern(memory, LONG_LEN, 3));
    OK(fi_read(a.ep, in, LONG_LEN, NULL, a.peer, 0, 0, in));
    completed(a.tx, in);
    CHECK(has_pattern(in, LONG_LEN, 3));
    OK(fi_close(&mr->fid));
}

void test_addressing(void)
{
    open_pair((struct options){.mr_mode = FI_MR_BASIC});
    long cells[2] = {0};
    struct fid_mr *first = offer(cells, 8, BOTH, 1), *second = offer(cells + 1, 8, BOTH, 1);
    CHECK(fi_mr_key(first) != fi_mr_key(second));
    OK(fi_write(a.ep, &(long){5}, 8, NULL, a.peer, (uintptr_t)(cells + 1), fi_mr_key(second), NULL));
    completed(a.tx, NULL);
    EQUAL(cells[1], 5);
    OK(fi_close(&first->fid)), OK(fi_close(&second->fid));
    close_node(&a), close_node(&b);

    /* With offsets, a region that starts at zero has the same effect. MPICH's dynamic windows are such. */
    open_pair((struct options){0});
    first = offer(NULL, UINTPTR_MAX, BOTH, 1);
    OK(fi_write(a.ep, &(long){6}, 8, NULL, a.peer, (uintptr_t)cells, 1, NULL));
    completed(a.tx, NULL);
    EQUAL(cells[0], 6);
    EQUAL(fi_mr_reg(b.domain, cells, 8, BOTH, 0, 1, 0, &second, NULL), -FI_ENOKEY);
    EQUAL(fi_mr_reg(b.domain, cells, 8, BOTH, 4, 2, 0, &second, NULL), -FI_EINVAL);
    second = offer(cells, 8, FI_SEND | FI_READ, 1);
    OK(fi_close(&first->fid)), OK(fi_close(&second->fid));
}

void test_refusals(void)
{
    open_pair((struct options){.counters = true});
    long cell = 7, in = 0;
    struct fid_mr *readable = offer(&cell, 8, FI_REMOTE_READ, 1), *writable = offer(&cell, 8, FI_REMOTE_WRITE, 2);
    OK(fi_write(a.ep, &in, 8, NULL, a.peer, 0, 1, CONTEXT(1)));
    struct fi_cq_err_entry error = failed(a.tx, CONTEXT(1), FI_EACCES);
    EQUAL(error.flags, FI_RMA | FI_WRITE);
    OK(strncmp(fi_cq_strerror(a.tx, error.prov_errno, error.err_data, NULL, 0), "fi_addr 0: ", 11));
    OK(fi_read(a.ep, &in, 8, NULL, a.peer, 0, 2, CONTEXT(2)));
    failed(a.tx, CONTEXT(2), FI_EACCES);
    OK(fi_inject_write(a.ep, &in, 8, a.peer, 1, 2));
    failed(a.tx, NULL, FI_EACCES);
    OK(fi_close(&writable->fid));
    OK(fi_atomic(a.ep, &cell, 1, NULL, a.peer, 0, 2, FI_INT64, FI_SUM, CONTEXT(3)));
    failed(a.tx, CONTEXT(3), FI_ENOKEY);
    CHECK(cell == 7 && in == 0);
    CHECK(fi_cntr_readerr(a.writes) == 3 && fi_cntr_readerr(a.reads) == 1 && fi_cntr_read(b.written) == 0);

    /* The connection is none the worse. */
    OK(fi_read(a.ep, &in, 8, NULL, a.peer, 0, 1, &in));
    completed(a.tx, &in);
    EQUAL(in, 7);
    OK(fi_close(&readable->fid));
}

void test_remote_data(void)
{
    open_pair((struct options){.caps = FI_RMA | FI_SOURCE, .bind_flags = FI_SELECTIVE_COMPLETION});
    char memory[4] = {0};
    struct fid_mr *mr = offer(memory, 4, BOTH, KEY);
    struct fi_msg_rma msg = {&(struct iovec){"d", 1}, NULL, 1, a.peer, &(struct fi_rma_iov){3, 1, KEY}, 1, NULL, ~2ull};
    OK(fi_writemsg(a.ep, &msg, 0));
    OK(fi_writedata(a.ep, "ab", 2, NULL, ~0ull, a.peer, 0, KEY, NULL));
    OK(fi_inject_writedata(a.ep, "c", 1, ~1ull, a.peer, 2, KEY));
    OK(fi_writemsg(a.ep, &msg, FI_REMOTE_CQ_DATA));
    for (uint64_t i = 0; i < 3; i++) {
        struct fi_cq_tagged_entry entry;
        fi_addr_t source;
        EQUAL(fi_cq_sreadfrom(b.rx, &entry, 1, &source, NULL, PATIENCE_MS), 1);
        EQUAL(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
        CHECK(entry.data == ~i && entry.len == (i ? 1u : 2u) && !entry.op_context && source == b.peer);
    }
    OK(memcmp(memory, "abcd", 4));
    expect_empty(b.rx), expect_empty(a.tx);
    OK(fi_close(&mr->fid));
}

/* OpenSHMEM's quiet and wait_until rest on these. */
void test_one_sided_counters(void)
{
    open_pair((struct options){.counters = true, .bind_flags = FI_SELECTIVE_COMPLETION});
    long cell = 0, one = 1, in[3];
    struct fid_mr *mr = offer(&cell, 8, BOTH, KEY);
    struct fid_cntr *changes;
    OK(fi_cntr_open(b.domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &changes, NULL));
    OK(fi_mr_bind(mr, &changes->fid, FI_REMOTE_WRITE));
    OK(fi_mr_bind(mr, &b.ep->fid, 0));
    OK(fi_mr_enable(mr));

    OK(fi_inject_write(a.ep, &one, 8, a.peer, 0, KEY));
    OK(fi_inject_atomic(a.ep, &one, 1, a.peer, 0, KEY, FI_INT64, FI_SUM));
    OK(fi_cntr_wait(a.writes, 2, PATIENCE_MS));
    EQUAL(cell, 2);
    OK(fi_fetch_atomic(a.ep, &one, 1, NULL, in, NULL, a.peer, 0, KEY, FI_INT64, FI_SUM, NULL));
    OK(fi_fetch_atomic(a.ep, NULL, 1, NULL, in + 1, NULL, a.peer, 0, KEY, FI_INT64, FI_ATOMIC_READ, NULL));
    OK(fi_read(a.ep, in + 2, 8, NULL, a.peer, 0, KEY, NULL));
    OK(fi_cntr_wait(changes, 3, PATIENCE_MS));
    OK(fi_cntr_wait(a.reads, 3, PATIENCE_MS));
    OK(fi_cntr_wait(b.read, 3, PATIENCE_MS));
    CHECK(in[0] == 2 && in[1] == 3 && in[2] == 3);
    CHECK(fi_cntr_read(changes) == 3 && fi_cntr_read(b.written) == 2 && fi_cntr_read(a.writes) == 2);
    CHECK(fi_cntr_read(a.sent) == 0 && fi_cntr_read(b.received) == 0);
    expect_empty(a.tx);

    EQUAL(fi_close(&changes->fid), -FI_EBUSY);
    OK(fi_close(&mr->fid));
    OK(fi_close(&changes->fid));
}

void test_atomic_forms(void)
{
    open_pair((struct options){0});
    int32_t cells[3] = {1, 2, 3}, in[3], tens[] = {10, 20, 30};
    struct fid_mr *mr = offer(cells, sizeof cells, BOTH, KEY);
    struct fi_ioc operand[] = {{tens + 2, 1}, {tens, 2}}, result[] = {{in + 1, 2}, {in, 1}}, compare = {in, 3};
    struct fi_rma_ioc at = {.count = 3, .key = KEY};
    struct fi_msg_atomic msg = {operand, NULL, 2, a.peer, &at, 1, FI_INT32, FI_SUM, &msg, 0};
#define HOLDS(array, ...) OK(memcmp(array, (int32_t[]){__VA_ARGS__}, sizeof array))

    OK(fi_atomic(a.ep, tens, 2, NULL, a.peer, 4, KEY, FI_INT32, FI_PROD, NULL));
    done(NULL, FI_ATOMIC | FI_WRITE);
    HOLDS(cells, 1, 20, 60);
    OK(fi_atomicv(a.ep, operand, NULL, 2, a.peer, 0, KEY, FI_INT32, FI_MIN, NULL));
    done(NULL, FI_ATOMIC | FI_WRITE);
    OK(fi_atomicmsg(a.ep, &msg, 0));
    done(&msg, FI_ATOMIC | FI_WRITE);
    HOLDS(cells, 31, 20, 40);

    OK(fi_fetch_atomicv(a.ep, operand, NULL, 2, result, NULL, 2, a.peer, 0, KEY, FI_INT32, FI_ATOMIC_WRITE, NULL));
    done(NULL, FI_ATOMIC | FI_READ);
    HOLDS(in, 40, 31, 20);
    OK(fi_fetch_atomicmsg(a.ep, &msg, result, NULL, 2, 0));
    done(&msg, FI_ATOMIC | FI_READ);
    HOLDS(in, 20, 30, 10), HOLDS(cells, 60, 20, 40);

    OK(fi_compare_atomic(a.ep, tens, 3, NULL, (int32_t[]){60, 0, 40}, NULL, in, NULL, a.peer, 0, KEY, FI_INT32,
                         FI_CSWAP, NULL));
    done(NULL, FI_ATOMIC | FI_READ);
    HOLDS(in, 60, 20, 40), HOLDS(cells, 10, 20, 30);
    OK(fi_compare_atomicv(a.ep, operand, NULL, 2, &compare, NULL, 1, result, NULL, 2, a.peer, 0, KEY, FI_INT32,
                          FI_CSWAP_NE, NULL));
    done(NULL, FI_ATOMIC | FI_READ);
    HOLDS(in, 30, 10, 20), HOLDS(cells, 30, 20, 20);
    msg.op = FI_MSWAP, compare.addr = (int32_t[]){0, ~0, 0};
    OK(fi_compare_atomicmsg(a.ep, &msg, &compare, NULL, 1, result, NULL, 2, 0));
    done(&msg, FI_ATOMIC | FI_READ);
    HOLDS(cells, 30, 10, 20);

    EQUAL(fi_atomicmsg(a.ep, &msg, 0), -FI_EOPNOTSUPP);
    msg.op = FI_SUM;
    EQUAL(fi_atomicmsg(a.ep, &msg, FI_REMOTE_CQ_DATA), -FI_EBADFLAGS);
    EQUAL(fi_atomicmsg(a.ep, &msg, FI_TAGGED), -FI_EBADFLAGS);
    EQUAL(fi_fetch_atomicmsg(a.ep, &msg, result, NULL, 1, 0), -FI_EINVAL);
    at.count = 2;
    EQUAL(fi_atomicmsg(a.ep, &msg, 0), -FI_EINVAL);
    EQUAL(fi_atomic(a.ep, tens, SIZE_MAX / 4 + 2, NULL, a.peer, 0, KEY, FI_INT32, FI_SUM, NULL), -FI_EMSGSIZE);
    expect_empty(a.tx);
    OK(fi_close(&mr->fid));
}

/* The value after one operation on `cell`. */
#define AFTER(type, datatype, op, cell, operand, compare) ({                                                        \
    type value = cell, in;                                                                                          \
    struct fid_mr *mr = offer(&value, sizeof value, BOTH, KEY);                                                     \
    OK(op >= FI_CSWAP ? fi_compare_atomic(a.ep, &(type){operand}, 1, NULL, &(type){compare}, NULL, &in, NULL,       \
                                          a.peer, 0, KEY, datatype, op, NULL)                                       \
                      : fi_fetch_atomic(a.ep, &(type){operand}, 1, NULL, &in, NULL, a.peer, 0, KEY, datatype, op,   \
                                        NULL));                                                                     \
    completed(a.tx, NULL);                                                                                          \
    CHECK(in == (type)(cell));                                                                                      \
    OK(fi_close(&mr->fid));                                                                                         \
    value; })

void test_each_operation_and_type_has_its_meaning(void)
{
    open_pair((struct options){0});
    /* For 6 at the target and an operand of 3, then for 0 and 3; the swaps compare with 5, 6 and 7. */
    int plain[][2] = {[FI_MIN] = {3, 0}, [FI_MAX] = {6, 3}, [FI_SUM] = {9, 3}, [FI_PROD] = {18, 0}, [FI_LOR] = {1, 1},
                      [FI_LAND] = {1, 0}, [FI_BOR] = {7, 3}, [FI_BAND] = {2, 0}, [FI_LXOR] = {0, 1},
                      [FI_BXOR] = {5, 3}, [FI_ATOMIC_READ] = {6, 0}, [FI_ATOMIC_WRITE] = {3, 3}};
    int swaps[][3] = {[FI_CSWAP] = {6, 3, 6}, [FI_CSWAP_NE] = {3, 6, 3}, [FI_CSWAP_LE] = {3, 3, 6},
                      [FI_CSWAP_LT] = {3, 6, 6}, [FI_CSWAP_GE] = {6, 3, 3}, [FI_CSWAP_GT] = {6, 6, 3},
                      [FI_MSWAP] = {3, 2, 3}};
    for (enum fi_op op = FI_MIN; op < FI_CSWAP; op++)
        for (int i = 0; i < 2; i++)
            EQUAL(AFTER(int, FI_INT32, op, i ? 0 : 6, 3, 0), plain[op][i]);
    for (enum fi_op op = FI_CSWAP; op <= FI_MSWAP; op++)
        for (int i = 0; i < 3; i++)
            EQUAL(AFTER(int, FI_INT32, op, 6, 3, 5 + i), swaps[op][i]);

#define ORDERS(type, datatype) CHECK(AFTER(type, datatype, FI_MAX, -1, 1, 0) == ((type)-1 > 1 ? (type)-1 : 1))
    ORDERS(int8_t, FI_INT8), ORDERS(uint8_t, FI_UINT8), ORDERS(int16_t, FI_INT16), ORDERS(uint16_t, FI_UINT16);
    ORDERS(int32_t, FI_INT32), ORDERS(uint32_t, FI_UINT32), ORDERS(int64_t, FI_INT64), ORDERS(uint64_t, FI_UINT64);
    ORDERS(__int128, FI_INT128), ORDERS(unsigned __int128, FI_UINT128);
    CHECK(AFTER(float, FI_FLOAT, FI_SUM, 1.5, 1, 0) == 2.5 && AFTER(double, FI_DOUBLE, FI_SUM, 1.5, 1, 0) == 2.5);
    CHECK(AFTER(float complex, FI_FLOAT_COMPLEX, FI_PROD, 1 + I, 2 * I, 0) == -2 + 2 * I);
    CHECK(AFTER(double complex, FI_DOUBLE_COMPLEX, FI_PROD, 1 + I, 2 * I, 0) == -2 + 2 * I);
}

void test_atomic_queries(void)
{
    a = open_node((struct options){0});
    size_t count = 0;
    struct fi_atomic_attr attr;
    OK(fi_atomicvalid(a.ep, FI_DOUBLE, FI_SUM, &count));
    OK(fi_query_atomic(a.domain, FI_DOUBLE, FI_SUM, &attr, 0));
    CHECK(count == 2048 && attr.count == count && attr.size == 8);
    OK(fi_fetch_atomicvalid(a.ep, FI_FLOAT, FI_ATOMIC_READ, &count));
    OK(fi_compare_atomicvalid(a.ep, FI_INT32, FI_MSWAP, &count));
    OK(fi_query_atomic(a.domain, FI_UINT8, FI_CSWAP_GT, &attr, FI_COMPARE_ATOMIC));
    EQUAL(fi_atomicvalid(a.ep, FI_INT32, FI_ATOMIC_READ, &count), -FI_EOPNOTSUPP);
    EQUAL(fi_atomicvalid(a.ep, FI_FLOAT, FI_BOR, &count), -FI_EOPNOTSUPP);
    EQUAL(fi_atomicvalid(a.ep, FI_LONG_DOUBLE, FI_SUM, &count), -FI_EOPNOTSUPP);
    EQUAL(fi_fetch_atomicvalid(a.ep, FI_INT32, FI_CSWAP, &count), -FI_EOPNOTSUPP);
    EQUAL(fi_compare_atomicvalid(a.ep, FI_INT32, FI_SUM, &count), -FI_EOPNOTSUPP);
    EQUAL(fi_query_atomic(a.domain, FI_INT32, FI_SUM, &attr, FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC), -FI_EBADFLAGS);
}

/* Each fenced operation would otherwise overtake the long one before it. */
void test_fence(void)
{
    open_pair((struct options){.bind_flags = FI_SELECTIVE_COMPLETION});
    char *out = patterned(LONG_LEN, 4), *memory = calloc(1, LONG_LEN), *in = malloc(LONG_LEN);
    struct fid_mr *mr = offer(memory, LONG_LEN, BOTH, KEY);
    OK(fi_recvmsg(b.ep, &(struct fi_msg){.addr = b.peer}, FI_COMPLETION));
    OK(fi_write(a.ep, out, LONG_LEN, NULL, a.peer, 0, KEY, NULL));
    ssize_t code;
    while ((code = fi_sendmsg(a.ep, &(struct fi_msg){.addr = a.peer}, FI_FENCE)) == -FI_EAGAIN)
        fi_cq_read(a.tx, NULL, 0);
    OK(code);
    completed(b.rx, NULL);
    CHECK(has_pattern(memory, LONG_LEN, 4));

    struct fi_rma_iov end = {LONG_LEN - 4, 4, KEY};
    struct fi_msg_rma overwrite = {&(struct iovec){"last", 4}, NULL, 1, a.peer, &end, 1, NULL, 0};
    OK(fi_read(a.ep, in, LONG_LEN, NULL, a.peer, 0, KEY, NULL));
    while ((code = fi_writemsg(a.ep, &overwrite, FI_FENCE | FI_COMPLETION)) == -FI_EAGAIN)
        fi_cq_read(a.tx, NULL, 0);
    OK(code);
    completed(a.tx, NULL);
    CHECK(has_pattern(in, LONG_LEN, 4) && !memcmp(memory + end.addr, "last", 4));
    OK(fi_close(&mr->fid));
}

/* Only on the bench of cards. */
void test_rma_by_the_card(void)
{
    enum { LEN = 64 << 10 };
    char *memory = calloc(1, LEN), *in = calloc(1, LEN), *out = patterned(LEN, 1);
    open_pair((struct options){.mr_mode = FI_MR_ALLOCATED});
    EQUAL(b.info->domain_attr->mr_mode, FI_MR_ALLOCATED);
    struct fid_mr *mr = offer(memory, LEN, BOTH, KEY);
    for (int i = 0; i < 2; i++)
        OK(fi_write(a.ep, out, 1, NULL, a.peer, 0, KEY, out)), done(out, FI_RMA | FI_WRITE);

    long before = work_requests();
    OK(fi_write(a.ep, out, 8, NULL, a.peer, 0, KEY, out)), done(out, FI_RMA | FI_WRITE);
    OK(fi_write(a.ep, out, LEN, NULL, a.peer, 0, KEY, out)), done(out, FI_RMA | FI_WRITE);
    OK(fi_read(a.ep, in, LEN, NULL, a.peer, 0, KEY, in)), done(in, FI_RMA | FI_READ);
    EQUAL(work_requests() - before, 3);
    CHECK(has_pattern(in, LEN, 1));

    /* Injects are copied, even those that must wait for room in the card's queue. */
    for (int i = 0; i < 300; i++) {
        memset(out, i, 200);
        OK(fi_inject_write(a.ep, out, 200, a.peer, 200 * i, KEY));
    }
    OK(fi_read(a.ep, in, LEN, NULL, a.peer, 0, KEY, in)), done(in, FI_RMA | FI_READ);
    for (int i = 0; i < 300 * 200; i++)
        EQUAL(in[i], (char)(i / 200));

    /* A counter that comes late misses nothing after that. */
    struct fid_cntr *counter;
    OK(fi_cntr_open(b.domain, &(struct fi_cntr_attr){0}, &counter, NULL));
    OK(fi_mr_bind(mr, &counter->fid, FI_REMOTE_WRITE));
    for (int i = 0; i < 4; i++)
        OK(fi_write(a.ep, out, 8, NULL, a.peer, 0, KEY, out)), done(out, FI_RMA | FI_WRITE);
    EQUAL(fi_cntr_read(counter), 4);
    OK(fi_close(&mr->fid)), OK(fi_close(&counter->fid));
}
