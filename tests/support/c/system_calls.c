/* Counts a thread's system calls. A seccomp filter reports each one to a second thread, which lets it go ahead. */
#define _GNU_SOURCE
#include "check.h"

#include <errno.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A batch goes round a ring many times. */
enum { BATCH_ROUNDS = 1000 };

static atomic_int listener = -1, calls, latest_call;

static void *count_calls(void *unused)
{
    while (listener < 0)
        sched_yield();
    for (;;) {
        struct seccomp_notif call = {0};
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) {
            CHECK(errno == EINTR || errno == ENOENT);
            continue;
        }
        calls++;
        latest_call = call.data.nr;
        struct seccomp_notif_resp answer = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
    return unused;
}

static void start_counting(void)
{
    pthread_t counter;
    OK(pthread_create(&counter, NULL, count_calls, NULL));
    struct sock_filter report_all = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
    struct sock_fprog filter = {.len = 1, .filter = &report_all};
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
    CHECK(listener >= 0);

    /* This shows that calls are counted. */
    syscall(SYS_getppid);
    EQUAL(calls, 1);
}

/*
 * A caller looks at its sockets every few milliseconds, however many messages it sends. An optimised build gets
 * through a batch between two looks, so some batch must make no call at all.
 */
void check_no_system_call(void (*round)(void))
{
    round();
    start_counting();
    int fewest = INT_MAX;
    for (time_t start = time(NULL); fewest > 0 && time(NULL) - start < PATIENCE_MS / 1000;) {
        calls = 0;
        for (int i = 0; i < BATCH_ROUNDS; i++)
            round();
        if (calls < fewest)
            fewest = calls;
    }
    if (fewest > 0)
        fprintf(stderr, "the latest system call was number %d\n", latest_call);
    EQUAL(fewest, 0);
}
