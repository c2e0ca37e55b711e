/* Every form of send and receive. */
#include "fixture.h"

#define DATA 0xfedcba9876543210ull
#define TAG 0x8000000000000001ull

/* Checks the receive with context `n`, which took "message" into `in`. */
static void expect_message(int n, char *in, uint64_t flags)
{
    struct fi_cq_tagged_entry entry = completed(b.rx, CONTEXT(n));
    EQUAL(entry.flags, FI_RECV | flags);
    EQUAL(entry.len, 8);
    EQUAL(entry.data, flags & FI_REMOTE_CQ_DATA ? DATA : 0);
    EQUAL(entry.tag, flags & FI_TAGGED ? TAG : 0);
    OK(strcmp(in, "message"));
}

/* Five sends give entries, in any order, and the injects give none. */
static void expect_sends(uint64_t kind)
{
    for (int i = 0; i < 5; i++)
        EQUAL(completed(a.tx, CONTEXT(9)).flags, FI_SEND | kind);
    expect_empty(a.tx);
}

void test_untagged_forms(void)
{
    open_pair((struct options){0});
    char in[7][16] = {0};
    struct iovec out = {"message", 8}, second = {in[1], 16}, third = {in[2], 16};
    struct fi_msg msg = {.msg_iov = &out, .iov_count = 1, .addr = a.peer, .context = CONTEXT(9), .data = DATA};

    OK(fi_recv(b.ep, in[0], 16, NULL, b.peer, CONTEXT(0)));
    OK(fi_recvv(b.ep, &second, NULL, 1, FI_ADDR_UNSPEC, CONTEXT(1)));
    OK(fi_recvmsg(b.ep, &(struct fi_msg){.msg_iov = &third, .iov_count = 1, .addr = b.peer, .context = CONTEXT(2)}, 0));
    for (int i = 3; i < 7; i++)
        OK(fi_recv(b.ep, in[i], 16, NULL, FI_ADDR_UNSPEC, CONTEXT(i)));

    OK(fi_send(a.ep, "message", 8, NULL, a.peer, CONTEXT(9)));
    OK(fi_sendv(a.ep, &out, NULL, 1, a.peer, CONTEXT(9)));
    OK(fi_sendmsg(a.ep, &msg, FI_MORE));
    OK(fi_inject(a.ep, "message", 8, a.peer));
    OK(fi_senddata(a.ep, "message", 8, NULL, DATA, a.peer, CONTEXT(9)));
    OK(fi_sendmsg(a.ep, &msg, FI_REMOTE_CQ_DATA));
    OK(fi_injectdata(a.ep, "message", 8, DATA, a.peer));

    for (int i = 0; i < 7; i++)
        expect_message(i, in[i], FI_MSG | (i < 4 ? 0 : FI_REMOTE_CQ_DATA));
    expect_sends(FI_MSG);
}

void test_tagged_forms(void)
{
    open_pair((struct options){.av_type = FI_AV_MAP});
    char in[7][16] = {0};
    struct iovec out = {"message", 8}, second = {in[1], 16}, third = {in[2], 16};
    struct fi_msg_tagged msg = {&out, NULL, 1, a.peer, TAG, 0, CONTEXT(9), DATA};

    OK(fi_trecv(b.ep, in[0], 16, NULL, b.peer, TAG, 0, CONTEXT(0)));
    OK(fi_trecvv(b.ep, &second, NULL, 1, FI_ADDR_UNSPEC, 1, ~1ull, CONTEXT(1)));
    OK(fi_trecvmsg(b.ep, &(struct fi_msg_tagged){&third, NULL, 1, b.peer, 0, TAG, CONTEXT(2), 0}, 0));
    for (int i = 3; i < 7; i++)
        OK(fi_trecv(b.ep, in[i], 16, NULL, FI_ADDR_UNSPEC, TAG, 0, CONTEXT(i)));

    OK(fi_tsend(a.ep, "message", 8, NULL, a.peer, TAG, CONTEXT(9)));
    OK(fi_tsendv(a.ep, &out, NULL, 1, a.peer, TAG, CONTEXT(9)));
    OK(fi_tsendmsg(a.ep, &msg, 0));
    OK(fi_tinject(a.ep, "message", 8, a.peer, TAG));
    OK(fi_tsenddata(a.ep, "message", 8, NULL, DATA, a.peer, TAG, CONTEXT(9)));
    OK(fi_tsendmsg(a.ep, &msg, FI_REMOTE_CQ_DATA));
    OK(fi_tinjectdata(a.ep, "message", 8, DATA, a.peer, TAG));

    for (int i = 0; i < 7; i++)
        expect_message(i, in[i], FI_TAGGED | (i < 4 ? 0 : FI_REMOTE_CQ_DATA));
    expect_sends(FI_TAGGED);
}

/* Each size, with the receive posted first and with the message there first. */
void test_sizes(void)
{
    open_pair((struct options){0});
    for (size_t len = 0; len < LONG_LEN; len = len * 3 + 1)
        for (int early = 0; early < 2; early++) {
            char *out = patterned(len, early), *in = calloc(len + 1, 1);
            if (!early)
                OK(fi_trecv(b.ep, in, len, NULL, b.peer, 1, 0, in));
            OK(fi_tsend(a.ep, out, len, NULL, a.peer, 1, out));
            if (early) {
                settle();
                OK(fi_trecv(b.ep, in, len, NULL, b.peer, 1, 0, in));
            }
            EQUAL(completed(b.rx, in).len, len);
            completed(a.tx, out);
            CHECK(has_pattern(in, len, early) && in[len] == 0);
            free(out), free(in);
        }
}

/* Cuts `bytes` into `count` segments, placed in memory in reverse, and the first of them empty. */
static void cut(struct iovec *segments, size_t count, char *bytes, size_t len)
{
    for (size_t i = 0; i < count; i++) {
        size_t piece = i == 0 ? 0 : len / (count - i);
        len -= piece;
        segments[i] = (struct iovec){bytes + len, piece};
    }
}

void test_vectors(void)
{
    open_pair((struct options){0});
    size_t limit = a.info->tx_attr->iov_limit, lens[] = {100, 10000, LONG_LEN};
    struct iovec gather[limit + 1], scatter[3];
    for (int i = 0; i < 3; i++) {
        size_t len = lens[i];
        char *flat = patterned(len, i), *out = malloc(len), *in = malloc(len), *next = flat;
        cut(gather, limit, out, len);
        cut(scatter, 3, in, len);
        for (size_t s = 0; s < limit; next += gather[s++].iov_len)
            memcpy(gather[s].iov_base, next, gather[s].iov_len);
        OK(fi_trecvv(b.ep, scatter, NULL, 3, b.peer, 1, 0, in));
        OK(fi_tsendv(a.ep, gather, NULL, limit, a.peer, 1, out));
        /* The array itself is the caller's again at once. */
        memset(gather, 0, sizeof gather);
        EQUAL(completed(b.rx, in).len, len);
        completed(a.tx, out);
        OK(memcmp(scatter[1].iov_base, flat, scatter[1].iov_len));
        OK(memcmp(scatter[2].iov_base, flat + scatter[1].iov_len, scatter[2].iov_len));
    }
    EQUAL(fi_tsendv(a.ep, gather, NULL, limit + 1, a.peer, 1, NULL), -FI_EINVAL);
}

/* No connection is open yet, so these sends must wait in copies. */
void test_inject_copies(void)
{
    open_pair((struct options){0});
    size_t len = a.info->tx_attr->inject_size;
    char *first = patterned(len, 0), *second = patterned(len, 1), *in = malloc(len);
    struct iovec iov = {second, len};
    struct fi_msg msg = {.msg_iov = &iov, .iov_count = 1, .addr = a.peer, .context = second};
    OK(fi_inject(a.ep, first, len, a.peer));
    OK(fi_sendmsg(a.ep, &msg, FI_INJECT));
    memset(first, 0, len), memset(second, 0, len);
    for (int i = 0; i < 2; i++) {
        OK(fi_recv(b.ep, in, len, NULL, b.peer, in));
        completed(b.rx, in);
        CHECK(has_pattern(in, len, i));
    }
    completed(a.tx, second);

    iov.iov_len++;
    EQUAL(fi_inject(a.ep, first, len + 1, a.peer), -FI_EMSGSIZE);
    EQUAL(fi_sendmsg(a.ep, &msg, FI_INJECT), -FI_EMSGSIZE);
    expect_empty(a.tx);
}

void test_send_to_self(void)
{
    a = open_node((struct options){0});
    fi_addr_t self = insert(&a, a.name);
    char *out = patterned(LONG_LEN, 3), *in = malloc(LONG_LEN);
    OK(fi_tsend(a.ep, out, LONG_LEN, NULL, self, 1, out));
    OK(fi_trecv(a.ep, in, LONG_LEN, NULL, self, 1, 0, in));
    completed(a.rx, in);
    completed(a.tx, out);
    CHECK(has_pattern(in, LONG_LEN, 3));
}

void test_truncation(void)
{
    open_pair((struct options){0});
    size_t lens[] = {40, LONG_LEN};
    for (int i = 0; i < 2; i++) {
        size_t len = lens[i], room = len / 2;
        char *out = patterned(len, 0), *in = calloc(len, 1);
        OK(fi_trecv(b.ep, in, room, NULL, b.peer, 0, ~0ull, in));
        OK(fi_tsenddata(a.ep, out, len, NULL, DATA, a.peer, TAG, out));
        struct fi_cq_err_entry entry = failed(b.rx, in, FI_ETRUNC);
        EQUAL(entry.flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
        EQUAL(entry.len, room);
        EQUAL(entry.olen, len - room);
        CHECK(entry.tag == TAG && entry.data == DATA);
        CHECK(has_pattern(in, room, 0) && in[room] == 0 && in[len - 1] == 0);
        CHECK(strstr(fi_cq_strerror(b.rx, entry.prov_errno, entry.err_data, NULL, 0), "longer"));
        completed(a.tx, out);
    }
}

void test_multi_receive(void)
{
    open_pair((struct options){.bind_flags = FI_SELECTIVE_COMPLETION});
    size_t min_free = 100, read_back = 0;
    OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &min_free, sizeof min_free));
    OK(fi_getopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &read_back, &(size_t){sizeof read_back}));
    EQUAL(read_back, min_free);

    char in[256];
    struct iovec iov = {in, sizeof in};
    struct fi_msg msg = {.msg_iov = &iov, .iov_count = 1, .addr = FI_ADDR_UNSPEC, .context = in};
    OK(fi_recvmsg(b.ep, &msg, FI_MULTI_RECV | FI_COMPLETION));
    for (int i = 0; i < 6; i++)
        OK(fi_inject(a.ep, patterned(64, i), 64, a.peer));
    for (int i = 0; i < 3; i++) {
        struct fi_cq_tagged_entry entry = completed(b.rx, in);
        EQUAL(entry.flags, FI_RECV | FI_MSG | (i == 2 ? FI_MULTI_RECV : 0));
        EQUAL(entry.buf, in + 64 * i);
        CHECK(entry.len == 64 && has_pattern(entry.buf, 64, i));
    }

    /* Without FI_COMPLETION, only the buffer's release is reported. */
    settle();
    OK(fi_recvmsg(b.ep, &msg, FI_MULTI_RECV));
    CHECK(completed(b.rx, in).flags & FI_MULTI_RECV);
    CHECK(has_pattern(in, 64, 3) && has_pattern(in + 128, 64, 5));

    OK(fi_recvmsg(b.ep, &msg, FI_MULTI_RECV));
    OK(fi_cancel(&b.ep->fid, in));
    CHECK(failed(b.rx, in, FI_ECANCELED).flags & FI_MULTI_RECV);
}
