/* Which receive takes which message; probes and cancellation. */
#include "fixture.h"

/* The first byte of the message that this receive of b's takes. */
static char take(fi_addr_t source, uint64_t tag, uint64_t ignore)
{
    char in = 0;
    OK(fi_trecv(b.ep, &in, 1, NULL, source, tag, ignore, &in));
    completed(b.rx, &in);
    return in;
}

static ssize_t probe(uint64_t tag, void *context, uint64_t flags)
{
    return fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = b.peer, .tag = tag, .context = context}, flags);
}

void test_tag_matching(void)
{
    open_pair((struct options){0});
    OK(fi_inject(a.ep, "u", 1, a.peer));
    OK(fi_tinject(a.ep, "a", 1, a.peer, 0x11));
    OK(fi_tinject(a.ep, "b", 1, a.peer, 0x21));
    OK(fi_tinject(a.ep, "c", 1, a.peer, 0x22));
    OK(fi_tinject(a.ep, "d", 1, a.peer, 0x22));
    EQUAL(take(b.peer, 0x22, 0), 'c');
    EQUAL(take(b.peer, 0x2f, 0x0f), 'b');
    EQUAL(take(FI_ADDR_UNSPEC, 0, ~0ull), 'a');
    EQUAL(take(FI_ADDR_UNSPEC, 0, ~0ull), 'd');
}

void test_directed_receive(void)
{
    open_pair((struct options){.caps = FI_TAGGED | FI_DIRECTED_RECV});
    struct node c = open_node((struct options){0});
    OK(fi_tinject(a.ep, "a", 1, a.peer, 1));
    settle();
    OK(fi_tinject(c.ep, "c", 1, insert(&c, b.name), 1));
    EQUAL(take(insert(&b, c.name), 1, 0), 'c');
    EQUAL(take(b.peer, 1, 0), 'a');
    close_node(&c);
}

void test_undirected_receive_ignores_source(void)
{
    open_pair((struct options){.caps = FI_TAGGED});
    OK(fi_tinject(a.ep, "a", 1, a.peer, 1));
    EQUAL(take(12345, 1, 0), 'a');
}

void test_message_before_its_address(void)
{
    a = open_node((struct options){0});
    b = open_node((struct options){0});
    a.peer = insert(&a, b.name);
    OK(fi_tinject(a.ep, "a", 1, a.peer, 1));
    settle();
    EQUAL(take(insert(&b, a.name), 1, 0), 'a');
}

void test_removed_index_is_reused(void)
{
    open_pair((struct options){.av_type = FI_AV_TABLE});
    struct node c = open_node((struct options){0});
    OK(fi_tinject(a.ep, "b", 1, a.peer, 1));
    OK(fi_av_remove(a.av, &a.peer, 1, 0));
    EQUAL(fi_tinject(a.ep, "x", 1, a.peer, 1), -FI_EINVAL);
    EQUAL(insert(&a, c.name), a.peer);
    OK(fi_tinject(a.ep, "c", 1, a.peer, 1));

    char in = 0;
    OK(fi_trecv(c.ep, &in, 1, NULL, FI_ADDR_UNSPEC, 1, 0, &in));
    completed(c.rx, &in);
    EQUAL(in, 'c');
    EQUAL(take(b.peer, 1, 0), 'b');
    close_node(&c);
}

void test_cancel(void)
{
    open_pair((struct options){0});
    char in[2] = {0};
    OK(fi_trecv(b.ep, &in[0], 1, NULL, b.peer, 1, 0, &in[0]));
    OK(fi_trecv(b.ep, &in[1], 1, NULL, b.peer, 1, 0, &in[1]));
    OK(fi_cancel(&b.ep->fid, &in[0]));
    EQUAL(failed(b.rx, &in[0], FI_ECANCELED).flags, FI_RECV | FI_TAGGED);
    OK(fi_tinject(a.ep, "a", 1, a.peer, 1));
    completed(b.rx, &in[1]);
    CHECK(in[0] == 0 && in[1] == 'a');
    EQUAL(fi_cancel(&b.ep->fid, &in[1]), -FI_ENOENT);
    expect_empty(b.rx);
}

void test_peek(void)
{
    open_pair((struct options){0});
    OK(probe(1, CONTEXT(1), FI_PEEK));
    failed(b.rx, CONTEXT(1), FI_ENOMSG);
    OK(fi_tinjectdata(a.ep, "a", 1, 77, a.peer, 1));
    /* Probing alone must bring the message in. */
    do
        OK(probe(1, CONTEXT(1), FI_PEEK));
    while (fi_cq_readerr(b.rx, &(struct fi_cq_err_entry){0}, 0) == 1);
    completed(b.rx, CONTEXT(1));
    for (int i = 0; i < 2; i++) {
        OK(probe(1, CONTEXT(2), FI_PEEK));
        struct fi_cq_tagged_entry entry = completed(b.rx, CONTEXT(2));
        EQUAL(entry.flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
        CHECK(entry.len == 1 && entry.tag == 1 && entry.data == 77 && !entry.buf);
    }
    EQUAL(take(b.peer, 1, 0), 'a');
}

void test_claim(void)
{
    open_pair((struct options){0});
    size_t lens[] = {10, LONG_LEN};
    for (int i = 0; i < 2; i++) {
        char *out = patterned(lens[i], i), *in = malloc(lens[i]);
        struct fi_context context;
        OK(fi_tsend(a.ep, out, lens[i], NULL, a.peer, 1, out));
        OK(fi_tinject(a.ep, "z", 1, a.peer, 1));
        settle();
        OK(probe(1, &context, FI_PEEK | FI_CLAIM));
        EQUAL(completed(b.rx, &context).len, lens[i]);
        EQUAL(take(b.peer, 1, 0), 'z');

        /* The context alone names the message, as Open MPI assumes. */
        struct fi_msg_tagged msg = {&(struct iovec){in, lens[i]}, NULL, 1, 999, 0, 0, &context, 0};
        OK(fi_trecvmsg(b.ep, &msg, FI_CLAIM));
        EQUAL(completed(b.rx, &context).tag, 1);
        CHECK(has_pattern(in, lens[i], i));
        completed(a.tx, out);
        EQUAL(fi_trecvmsg(b.ep, &msg, FI_CLAIM), -FI_EINVAL);
    }
    EQUAL(probe(1, NULL, FI_PEEK | FI_CLAIM), -FI_EINVAL);
}

void test_discard(void)
{
    open_pair((struct options){0});
    char *out = patterned(LONG_LEN, 0);
    struct fi_context context;
    OK(fi_tinject(a.ep, "a", 1, a.peer, 1));
    OK(fi_tsend(a.ep, out, LONG_LEN, NULL, a.peer, 1, out));
    OK(fi_tinject(a.ep, "c", 1, a.peer, 1));
    settle();
    OK(probe(1, &context, FI_PEEK | FI_DISCARD));
    EQUAL(completed(b.rx, &context).len, 1);
    OK(probe(1, &context, FI_PEEK | FI_CLAIM));
    EQUAL(completed(b.rx, &context).len, LONG_LEN);
    OK(probe(1, &context, FI_CLAIM | FI_DISCARD));
    completed(b.rx, &context);
    completed(a.tx, out);
    EQUAL(take(b.peer, 1, 0), 'c');
}
