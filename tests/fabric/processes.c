/* Ends of life: closing, forking, exiting and dying. */
#include "fixture.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* Forks into a parent with node a and a child with node b, each the other's peer. Returns as fork does. */
static pid_t split(void)
{
    int sockets[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    pid_t child = fork();
    CHECK(child >= 0);
    if (!child)
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    struct node *node = child ? &a : &b;
    char name[NAME_LEN];
    *node = open_node((struct options){0});
    close(sockets[!!child]);
    EQUAL(write(sockets[!child], node->name, NAME_LEN), NAME_LEN);
    EQUAL(read(sockets[!child], name, NAME_LEN), NAME_LEN);
    node->peer = insert(node, name);
    return child;
}

static void expect_status(pid_t child, int expected)
{
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, expected);
}

void test_closing_is_silent(void)
{
    open_pair((struct options){0});
    OK(fi_trecv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
    OK(fi_close(&b.ep->fid));
    b.ep = NULL;
    expect_empty(b.rx);
}

/* As when one MPI rank finalizes while another still listens for it. */
void test_closed_peer(void)
{
    open_pair((struct options){0});
    settle();
    OK(fi_trecv(b.ep, NULL, 0, NULL, b.peer, 1, 0, CONTEXT(1)));
    close_node(&a);
    OK(fi_tsendmsg(b.ep, &(struct fi_msg_tagged){.addr = b.peer}, FI_MATCH_COMPLETE));
    failed(b.tx, NULL, FI_ESHUTDOWN);

    OK(fi_trecv(b.ep, NULL, 0, NULL, b.peer, 1, 0, CONTEXT(2)));
    OK(fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = b.peer, .context = CONTEXT(3)}, FI_PEEK));
    failed(b.rx, CONTEXT(3), FI_ENOMSG);
    for (int i = 1; i <= 2; i++) {
        OK(fi_cancel(&b.ep->fid, CONTEXT(i)));
        failed(b.rx, CONTEXT(i), FI_ECANCELED);
    }
    EQUAL(fi_cancel(&b.ep->fid, CONTEXT(1)), -FI_ENOENT);
}

void test_forked_child_is_harmless(void)
{
    open_pair((struct options){.counters = true});
    settle();
    pid_t child = fork();
    if (!child) {
        EQUAL(fi_tinject(a.ep, "c", 1, a.peer, 1), -FI_EOPBADSTATE);
        EQUAL(fi_trecv(b.ep, NULL, 0, NULL, b.peer, 1, 0, NULL), -FI_EOPBADSTATE);
        EQUAL(fi_cq_read(b.rx, &(struct fi_cq_tagged_entry){0}, 1), -FI_EOPBADSTATE);
        EQUAL(fi_cntr_read(b.received), 0);
        OK(fi_close(&a.ep->fid));
        OK(fi_close(&a.domain->fid));
        /* Domains of its own work, and exit finds b's still open. */
        open_pair((struct options){0});
        settle();
        exit(0);
    }
    expect_status(child, 0);
    char in = 0;
    OK(fi_tinject(a.ep, "p", 1, a.peer, 1));
    OK(fi_trecv(b.ep, &in, 1, NULL, b.peer, 1, 0, &in));
    completed(b.rx, &in);
    EQUAL(in, 'p');
}

static void insert_junk(void)
{
    fi_addr_t none;
    EQUAL(fi_av_insert(a.av, (char[NAME_LEN]){0}, 1, &none, 0, NULL), 0);
}

/* Exit handlers run after the thread's own storage has been destroyed. */
void test_warning_at_exit(void)
{
    a = open_node((struct options){0});
    insert_junk();
    atexit(insert_junk);
    exit(0);
}

/* The child exits at once, with no connection open yet and nothing closed. */
void test_exit_drains(void)
{
    enum { COUNT = 20 };
    pid_t child = split();
    if (!child) {
        for (int i = 0; i < COUNT; i++)
            OK(fi_tinject(b.ep, &i, sizeof i, b.peer, 1));
        exit(0);
    }
    expect_status(child, 0);
    for (int i = 0, in; i < COUNT; i++) {
        OK(fi_trecv(a.ep, &in, sizeof in, NULL, a.peer, 1, 0, &in));
        completed(a.rx, &in);
        EQUAL(in, i);
    }
}

/* A signal's handler calls exit inside a send. A domain's lock takes another form once one thread has used it a lot. */
void test_exit_from_inside_a_call(void)
{
    void *unreadable = mmap(NULL, 8, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int polls = 0; polls <= 1000; polls += 1000) {
        pid_t child = fork();
        if (!child) {
            open_pair((struct options){0});
            signal(SIGSEGV, exit);
            for (int i = 0; i < polls; i++)
                expect_empty(a.rx);
            fi_tinject(a.ep, unreadable, 8, a.peer, 1);
            _exit(1);
        }
        expect_status(child, W_EXITCODE(SIGSEGV, 0));
    }
}

/* Reads a failure that is the peer's, into the caller's buffer if there is one, and checks its text. */
static void expect_peer_failure(struct fid_cq *cq, void *context, char *buffer, size_t room)
{
    struct fi_cq_err_entry entry = {.err_data = buffer, .err_data_size = room};
    char text[512];
    EQUAL(fi_cq_sread(cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), -FI_EAVAIL);
    EQUAL(fi_cq_readerr(cq, &entry, 0), 1);
    EQUAL(entry.op_context, context);
    CHECK(entry.err == FI_ECONNRESET || entry.err == FI_EHOSTUNREACH || entry.err == FI_ECONNABORTED);
    EQUAL(fi_cq_strerror(cq, entry.prov_errno, entry.err_data, text, sizeof text), text);
    OK(strncmp(text, "fi_addr 0: ", 11));
    EQUAL(entry.err_data_size, strlen(text) + 1);
    CHECK(buffer ? entry.err_data == buffer && entry.err_data_size == room : entry.err_data_size > 20);
}

void test_killed_peer(void)
{
    pid_t child = split();
    if (!child)
        for (;;)
            pause();
    char *out = patterned(LONG_LEN, 0), short_text[16];
    OK(fi_tsendmsg(a.ep, &(struct fi_msg_tagged){.addr = a.peer}, FI_DELIVERY_COMPLETE));
    completed(a.tx, NULL);
    OK(fi_tsend(a.ep, out, LONG_LEN, NULL, a.peer, 1, out));
    OK(fi_trecv(a.ep, NULL, 0, NULL, a.peer, 1, 0, CONTEXT(1)));
    OK(kill(child, SIGKILL));
    expect_status(child, SIGKILL);
    expect_peer_failure(a.tx, out, NULL, 0);
    expect_peer_failure(a.rx, CONTEXT(1), short_text, sizeof short_text);

    /* Later operations are accepted, and fail the same way. */
    for (int i = 0; i < 2; i++) {
        OK(fi_tsend(a.ep, out, LONG_LEN, NULL, a.peer, 1, out));
        expect_peer_failure(a.tx, out, NULL, 0);
    }
    OK(fi_trecv(a.ep, NULL, 0, NULL, a.peer, 1, 0, CONTEXT(2)));
    expect_peer_failure(a.rx, CONTEXT(2), NULL, 0);

    /* Other peers are still served. */
    b = open_node((struct options){0});
    a.peer = insert(&a, b.name);
    settle();
}

/* Each form is the first operation on its peer, so it is accepted before anything is known of that. */
void test_injects_to_a_closed_endpoint(void)
{
    for (int form = 0; form < 6; form++) {
        open_pair((struct options){0});
        close_node(&b);
        switch (form) {
        case 0: OK(fi_inject(a.ep, "x", 1, a.peer)); break;
        case 1: OK(fi_injectdata(a.ep, "x", 1, 7, a.peer)); break;
        case 2: OK(fi_tinject(a.ep, "x", 1, a.peer, 1)); break;
        case 3: OK(fi_tinjectdata(a.ep, "x", 1, 7, a.peer, 1)); break;
        case 4: OK(fi_inject_write(a.ep, "x", 1, a.peer, 0, 0)); break;
        case 5: OK(fi_inject_atomic(a.ep, "x", 1, a.peer, 0, 0, FI_UINT8, FI_SUM)); break;
        }
        failed(a.tx, NULL, FI_EHOSTUNREACH);
        EQUAL(fi_inject(a.ep, "x", 1, a.peer), -FI_EHOSTUNREACH);
        expect_empty(a.tx);
        close_node(&a);
    }
}
