/* Regions, puts, gets and atomics. Side b is the target, and is not polled unless a case says so. */
#include "fixture.h"

#define READ_WRITE (HAWSER_REGION_READ | HAWSER_REGION_WRITE)
#define FLUSH() hawser_flush(a.endpoint, a.peer, PATIENCE_MS)

static hawser_place expose(void *start, size_t length, uint32_t flags)
{
    hawser_place place = {0};
    OK(hawser_region_open(b.endpoint, start, length, flags, 77, CONTEXT(9), &place.key));
    return place;
}

void test_put_and_get(void)
{
    char *region = calloc(1, LONG_LEN), *in = calloc(1, LONG_LEN);
    size_t unfinished;
    hawser_region_counters counters;
    open_pair();
    hawser_place place = expose(region, LONG_LEN, READ_WRITE | HAWSER_REGION_KEY);
    EQUAL(place.key, 77);
    EQUAL(hawser_region_open(b.endpoint, in, 1, HAWSER_REGION_KEY, 77, NULL, &(uint64_t){0}), HAWSER_KEY_IN_USE);

    OK(hawser_put(a.endpoint, a.peer, place, patterned(LONG_LEN, 3), LONG_LEN, CONTEXT(1)));
    OK(hawser_unfinished(a.endpoint, a.peer, &unfinished));
    EQUAL(unfinished, 1);
    DONE(a, 1);
    CHECK(has_pattern(region, LONG_LEN, 3));

    OK(hawser_get(a.endpoint, a.peer, place, in, LONG_LEN, HAWSER_SILENT));
    OK(hawser_fence(a.endpoint, a.peer, PATIENCE_MS));
    OK(hawser_put_inject(a.endpoint, a.peer, (hawser_place){place.key, 5}, "new", 4));
    OK(hawser_flush(a.endpoint, HAWSER_ANY_PEER, PATIENCE_MS));
    CHECK(has_pattern(in, LONG_LEN, 3) && strcmp(region + 5, "new") == 0);
    EQUAL(events_waiting(a.endpoint), 0);
    OK(hawser_region_query(b.endpoint, place.key, &counters));
    CHECK(counters.writes == 2 && counters.reads == 1);
}

void test_vectors(void)
{
    char region[8] = {0}, front[3] = {0}, back[4] = {0};
    open_pair();
    hawser_place place = expose(NULL, SIZE_MAX, READ_WRITE | HAWSER_REGION_VIRTUAL);
    place.address = (uintptr_t)region;
    OK(hawser_putv(a.endpoint, a.peer, place, (hawser_run[]){{"abc", 3}, {NULL, 0}, {"de", 2}}, 3, HAWSER_SILENT));
    OK(hawser_getv(a.endpoint, a.peer, place, (hawser_run[]){{front, 2}, {back, 3}}, 2, HAWSER_SILENT));
    OK(FLUSH());
    CHECK(strcmp(region, "abcde") == 0 && strcmp(front, "ab") == 0 && strcmp(back, "cde") == 0);
}

void test_notify(void)
{
    char region[4] = {0};
    open_pair();
    OK(hawser_put_notify(a.endpoint, a.peer, expose(region, 4, HAWSER_REGION_WRITE), "abc", 3, 42, CONTEXT(1)));
    hawser_event event = EVENT(b.endpoint, HAWSER_EVENT_NOTIFIED, CONTEXT(9), HAWSER_OK);
    CHECK(event.peer == b.peer && event.tag == 42 && event.length == 3 && strcmp(region, "abc") == 0);
    DONE(a, 1);
}

/* Each operation meets elements below, at and above its compare value, so that no two give the same. */
void test_atomics(void)
{
    enum { N = 5, OPS = HAWSER_ATOMIC_MASKED_SWAP + 1 };
    const int32_t start[N] = {0, 5, 6, 12, 0}, operand[N] = {3, 3, 3, 0, 0}, compare[N] = {5, 5, 5, 5, 5};
    const int32_t expected[OPS][N] = {
        [HAWSER_ATOMIC_MIN] = {0, 3, 3, 0, 0},         [HAWSER_ATOMIC_MAX] = {3, 5, 6, 12, 0},
        [HAWSER_ATOMIC_SUM] = {3, 8, 9, 12, 0},        [HAWSER_ATOMIC_PROD] = {0, 15, 18, 0, 0},
        [HAWSER_ATOMIC_LOGICAL_OR] = {1, 1, 1, 1, 0},  [HAWSER_ATOMIC_LOGICAL_AND] = {0, 1, 1, 0, 0},
        [HAWSER_ATOMIC_BIT_OR] = {3, 7, 7, 12, 0},     [HAWSER_ATOMIC_BIT_AND] = {0, 1, 2, 0, 0},
        [HAWSER_ATOMIC_LOGICAL_XOR] = {1, 0, 0, 1, 0}, [HAWSER_ATOMIC_BIT_XOR] = {3, 6, 5, 12, 0},
        [HAWSER_ATOMIC_READ] = {0, 5, 6, 12, 0},       [HAWSER_ATOMIC_WRITE] = {3, 3, 3, 0, 0},
        [HAWSER_ATOMIC_SWAP_IF_EQ] = {0, 3, 6, 12, 0}, [HAWSER_ATOMIC_SWAP_IF_NE] = {3, 5, 3, 0, 0},
        [HAWSER_ATOMIC_SWAP_IF_LE] = {0, 3, 3, 0, 0},  [HAWSER_ATOMIC_SWAP_IF_LT] = {0, 5, 3, 0, 0},
        [HAWSER_ATOMIC_SWAP_IF_GE] = {3, 3, 6, 12, 0}, [HAWSER_ATOMIC_SWAP_IF_GT] = {3, 5, 6, 12, 0},
        [HAWSER_ATOMIC_MASKED_SWAP] = {1, 1, 3, 8, 0},
    };
    int32_t region[N], earlier[N];
    double sum = 1.5;
    open_pair();
    hawser_place place = expose(region, sizeof region, READ_WRITE);
    for (hawser_atomic_op op = 0; op < (hawser_atomic_op)OPS; op++) {
        memcpy(region, start, sizeof start);
        memset(earlier, -1, sizeof earlier);
        OK(hawser_atomic(a.endpoint, a.peer, place, op, HAWSER_I32, operand, compare, earlier, sizeof start, NULL));
        DONE(a, 0);
        EQUAL(memcmp(earlier, start, sizeof start) || memcmp(region, expected[op], sizeof start) ? (int)op : -1, -1);
    }
    place = expose(&sum, sizeof sum, HAWSER_REGION_WRITE);
    OK(hawser_atomic(a.endpoint, a.peer, place, HAWSER_ATOMIC_SUM, HAWSER_F64, &(double){2}, NULL, NULL, 8, NULL));
    DONE(a, 0);
    CHECK(sum == 3.5);
}

void test_refusals(void)
{
    char region[4] = "old";
    open_pair();
    hawser_place readable = expose(region, 4, HAWSER_REGION_READ), writable = expose(region, 4, HAWSER_REGION_WRITE);
    OK(hawser_put(a.endpoint, a.peer, readable, "new", 4, CONTEXT(1)));
    EQUAL(EVENT(a.endpoint, HAWSER_EVENT_DONE, CONTEXT(1), HAWSER_NO_RIGHT).peer, a.peer);

    OK(hawser_put_inject(a.endpoint, a.peer, writable, "longer", 7));
    OK(hawser_flush(a.endpoint, peer_at(a.endpoint, a.endpoint), PATIENCE_MS));
    EQUAL(FLUSH(), HAWSER_OUT_OF_BOUNDS);
    SAYS("7 bytes");
    OK(FLUSH());

    OK(hawser_region_close(b.endpoint, writable.key));
    OK(hawser_put_inject(a.endpoint, a.peer, writable, "new", 4));
    EQUAL(FLUSH(), HAWSER_UNKNOWN_KEY);
    CHECK(strcmp(region, "old") == 0);
    REFUSED(hawser_region_close(b.endpoint, writable.key), "no open region");
}

void test_killed_target(void)
{
    pid_t victim;
    a.endpoint = open_endpoint();
    a.peer = start_victim(a.endpoint, &victim);
    kill_victim(victim);
    OK(hawser_put_inject(a.endpoint, a.peer, (hawser_place){0}, "x", 1));
    EQUAL(FLUSH(), HAWSER_PEER_UNREACHABLE);
}

static hawser_result atomic(hawser_atomic_op op, hawser_datatype datatype, void *operand, size_t length)
{
    return hawser_atomic(a.endpoint, a.peer, (hawser_place){0}, op, datatype, operand, NULL, NULL, length, NULL);
}

void test_bad_one_sided_arguments(void)
{
    static char bytes[HAWSER_MAX_ATOMIC + 1];
    const hawser_place place = {0};
    uint64_t key;
    open_pair();
    REFUSED(hawser_region_open(a.endpoint, NULL, 1, READ_WRITE, 0, NULL, &key), "null");
    REFUSED(hawser_region_open(a.endpoint, bytes, -8, READ_WRITE, 0, NULL, &key), "negative");
    REFUSED(hawser_region_open(a.endpoint, bytes, 1, 1 << 20, 0, NULL, &key), "flag");
    REFUSED(hawser_region_query(a.endpoint, 1, &(hawser_region_counters){0}), "no open region");
    REFUSED(hawser_put(a.endpoint, b.peer, place, bytes, 1, NULL), "does not belong");
    REFUSED(hawser_put_inject(a.endpoint, a.peer, place, bytes, HAWSER_MAX_INJECT + 1), "at most");
    REFUSED(hawser_get(a.endpoint, a.peer, place, NULL, 1, NULL), "null");
    REFUSED(hawser_getv(a.endpoint, a.peer, place, &(hawser_run){NULL, 1}, 1, NULL), "null");
    REFUSED(hawser_fence(a.endpoint, b.peer, 0), "does not belong");
    REFUSED(hawser_flush(a.endpoint, b.peer, 0), "does not belong");
    REFUSED(atomic(99, HAWSER_I8, bytes, 1), "hawser_atomic_op");
    REFUSED(atomic(HAWSER_ATOMIC_SUM, -1, bytes, 1), "hawser_datatype");
    REFUSED(atomic(HAWSER_ATOMIC_SUM, HAWSER_I8, NULL, 1), "null");
    REFUSED(atomic(HAWSER_ATOMIC_SWAP_IF_EQ, HAWSER_I8, bytes, 1), "null");
    REFUSED(atomic(HAWSER_ATOMIC_READ, HAWSER_I8, NULL, 1), "result");
    REFUSED(atomic(HAWSER_ATOMIC_SUM, HAWSER_I8, bytes, sizeof bytes), "at most");
    EQUAL(atomic(HAWSER_ATOMIC_SUM, HAWSER_I32, bytes, 3), HAWSER_INVALID_ARGUMENT);
    EQUAL(atomic(HAWSER_ATOMIC_BIT_OR, HAWSER_F32, bytes, 4), HAWSER_INVALID_ARGUMENT);
    EQUAL(events_waiting(a.endpoint), 0);
}

void test_uncounted(void)
{
    enum { LEN = 64 << 10 };
    char *region = calloc(1, LEN), *in = calloc(1, LEN);
    open_pair();
    hawser_place place = expose(region, LEN, READ_WRITE | HAWSER_REGION_UNCOUNTED);
    for (int i = 0; i < 2; i++)
        OK(hawser_put_inject(a.endpoint, a.peer, place, "x", 1)), OK(FLUSH());

    long before = work_requests();
    OK(hawser_put_inject(a.endpoint, a.peer, place, "8 bytes", 8)), OK(FLUSH());
    OK(strcmp(region, "8 bytes"));
    OK(hawser_put(a.endpoint, a.peer, place, patterned(LEN, 1), LEN, HAWSER_SILENT)), OK(FLUSH());
    OK(hawser_get(a.endpoint, a.peer, place, in, LEN, HAWSER_SILENT)), OK(FLUSH());
    CHECK(has_pattern(in, LEN, 1));
    EQUAL(work_requests() - before, getenv("TEST_CARD") ? 3 : 0);
    REFUSED(hawser_region_query(b.endpoint, place.key, &(hawser_region_counters){0}), "UNCOUNTED");
    OK(hawser_region_close(b.endpoint, place.key));
}
