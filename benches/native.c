// Eight-byte messages through hawser.h, with no MPI or libfabric in between. Usage: native line|pair|threads
// Prints "RESULT name cost" lines, in microseconds for one message.
//
//   line      two processes pass one cache line to and fro, which no transport can beat
//   pair      two processes: a ping-pong, and a stream with a window of receives posted
//   threads   one thread, then two, each streaming between two endpoints of its own
#define _GNU_SOURCE
#include <hawser.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { TAG = 7, WINDOW = 64, BATCHES = 9, ROUNDS = 100000, WINDOWS = 10000 };

typedef struct {
    hawser_endpoint *endpoint;
    hawser_peer peer;
} end;

static struct {
    _Alignas(128) atomic_long turn;
    _Alignas(128) hawser_address addresses[2];
    pthread_barrier_t both;
} *shared;
static int rank;

static void require(int ok, const char *what) {
    if (ok) return;
    fprintf(stderr, "native: %s\n", what);
    exit(EXIT_FAILURE);
}

static void check(hawser_result result) {
    if (result != HAWSER_OK) require(0, hawser_last_error());
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec * 1e-3;
}

// Keeps this thread on the nth core that the program may use.
static void pin(int nth) {
    static cpu_set_t allowed;
    cpu_set_t one;
    if (CPU_COUNT(&allowed) == 0) sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&one);
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && nth-- == 0) CPU_SET(core, &one);
    require(sched_setaffinity(0, sizeof one, &one) == 0, "it needs two cores");
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// The median batch, per message.
static double measure(void (*work)(end *), end *ends, int repeats, int messages) {
    double costs[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        double start = microseconds();
        for (int i = 0; i < repeats; i++) work(ends);
        costs[batch] = (microseconds() - start) / repeats / messages;
    }
    qsort(costs, BATCHES, sizeof *costs, ascending);
    return costs[BATCHES / 2];
}

static void result(const char *name, double cost) {
    if (rank == 0) printf("RESULT %s %.4f\n", name, cost);
}

static void send_word(end *from, long word) {
    size_t none;
    hawser_result sent;
    while ((sent = hawser_inject(from->endpoint, from->peer, TAG, &word, sizeof word)) == HAWSER_TRY_AGAIN)
        check(hawser_poll(from->endpoint, NULL, 0, &none));
    check(sent);
}

static void post(end *at, long *words, int count) {
    for (int i = 0; i < count; i++) check(hawser_receive(at->endpoint, at->peer, TAG, 0, &words[i], sizeof *words, NULL));
}

// Waits for posted words, which count up from 0.
static void take(end *at, const long *words, int count) {
    hawser_event events[WINDOW];
    for (size_t left = count, taken; left > 0; left -= taken) {
        check(hawser_poll(at->endpoint, events, left, &taken));
        if (taken > 0) check(events[taken - 1].result);
    }
    require(words[count - 1] == count - 1, "wrong data");
}

static void pass_line(end *unused) {
    static long turn;
    (void)unused;
    while (atomic_load_explicit(&shared->turn, memory_order_acquire) != turn + rank) {}
    atomic_store_explicit(&shared->turn, turn + rank + 1, memory_order_release);
    turn += 2;
}

static void ping_pong(end *mine) {
    long word = -1;
    if (rank == 0) send_word(mine, 0);
    post(mine, &word, 1);
    take(mine, &word, 1);
    if (rank == 1) send_word(mine, 0);
}

static void send_window(end *from) {
    for (long i = 0; i < WINDOW; i++) send_word(from, i);
}

static void stream(end *mine) {
    long words[WINDOW];
    if (rank == 0) {
        send_window(mine);
        return;
    }
    post(mine, words, WINDOW);
    take(mine, words, WINDOW);
}

static void stream_within(end *pair) {
    long words[WINDOW];
    post(&pair[1], words, WINDOW);
    send_window(&pair[0]);
    take(&pair[1], words, WINDOW);
}

static void open_end(end *it, hawser_address *address) {
    check(hawser_endpoint_open(&it->endpoint));
    check(hawser_endpoint_address(it->endpoint, address));
}

static void *drive_a_pair(void *cost) {
    end pair[2];
    hawser_address addresses[2];
    for (int i = 0; i < 2; i++) open_end(&pair[i], &addresses[i]);
    for (int i = 0; i < 2; i++) check(hawser_insert(pair[i].endpoint, &addresses[!i], 1, &pair[i].peer));
    *(double *)cost = measure(stream_within, pair, WINDOWS, WINDOW);
    for (int i = 0; i < 2; i++) check(hawser_endpoint_close(pair[i].endpoint));
    return NULL;
}

static void threads(void) {
    double alone, costs[2];
    pthread_t other;
    pin(1);
    drive_a_pair(&alone);
    require(pthread_create(&other, NULL, drive_a_pair, &costs[1]) == 0, "cannot start a thread");
    pin(0);
    drive_a_pair(&costs[0]);
    pthread_join(other, NULL);
    result("one_thread", alone);
    result("two_threads", 1 / (1 / costs[0] + 1 / costs[1]));
}

static void pair(void) {
    end mine;
    open_end(&mine, &shared->addresses[rank]);
    pthread_barrier_wait(&shared->both);
    check(hawser_insert(mine.endpoint, &shared->addresses[!rank], 1, &mine.peer));
    result("latency", measure(ping_pong, &mine, ROUNDS, 2));
    result("stream", measure(stream, &mine, WINDOWS, WINDOW));
    check(hawser_endpoint_close(mine.endpoint));
}

int main(int argc, char **argv) {
    const char *mode = argc == 2 ? argv[1] : "";
    if (strcmp(mode, "threads") == 0) return threads(), EXIT_SUCCESS;
    require(strcmp(mode, "line") == 0 || strcmp(mode, "pair") == 0, "usage: native line|pair|threads");

    pthread_barrierattr_t between_processes;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(shared != MAP_FAILED, "cannot map memory");
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->both, &between_processes, 2);
    pid_t child = fork();
    require(child >= 0, "cannot start the second process");
    pin(rank = child == 0);
    if (strcmp(mode, "line") == 0) result("latency", measure(pass_line, NULL, ROUNDS, 2));
    else pair();
    int status = 0;
    if (child > 0) waitpid(child, &status, 0);
    return status == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
