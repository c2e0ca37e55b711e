// An array of requests of all kinds, completed by the whole family of waits and tests.
#include "mix.h"

void add_pending(Pending *pending, MPI_Request request, Expected expected) {
    REQUIRE(pending->count < MOST_PENDING);
    // Every request must survive a trip through Fortran's integers.
#ifdef MPI_ABI_VERSION
    REQUIRE(MPI_Request_fromint(MPI_Request_toint(request)) == request);
#else
    REQUIRE(MPI_Request_f2c(MPI_Request_c2f(request)) == request);
#endif
    pending->requests[pending->count] = request;
    pending->expected[pending->count] = expected;
    pending->done[pending->count++] = expected.kind == NOTHING;
}

// `status` is null if the call ignored it.
void check_completion(Expected expected, const MPI_Status *status) {
    if (status && expected.kind == RECEIVED)
        REQUIRE(status->MPI_SOURCE == expected.source && status->MPI_TAG == expected.tag);
    if (status && expected.kind == GENERALIZED) REQUIRE(count_of(status, MPI_BYTE) == GENERALIZED_BYTES);
    if (status && (expected.kind == RECEIVED || expected.kind == CANCELLED))
        REQUIRE(was_cancelled(status) == (expected.kind == CANCELLED));
    if (status && expected.kind == RECEIVED) verify_length(expected.buffer, status);
    if (status && expected.kind == FROM_NOBODY) REQUIRE(count_of(status, MPI_INT) == 0);
    if (expected.kind == SUMMED) REQUIRE(*expected.sum == expected.tag);
    free(expected.sum);
    if (expected.buffer) {
        verify(expected.buffer);
        release(expected.buffer);
    }
}

static void completed(Pending *pending, int index, const MPI_Status *status) {
    REQUIRE(index >= 0 && index < pending->count && !pending->done[index]);
    REQUIRE((pending->requests[index] != MPI_REQUEST_NULL) == pending->expected[index].persistent);
    pending->done[index] = true;
    check_completion(pending->expected[index], status);
}

static bool all_done(const Pending *pending) {
    bool all = true;
    for (int i = 0; i < pending->count; i++) all &= pending->done[i];
    return all;
}

static void one(Pending *pending, bool waits, MPI_Status *status, Random *random) {
    int index = below(random, pending->count), flag = 1;
    MPI_Request *request = &pending->requests[index];
    // MPICH loses the status of a persistent request that is asked for it.
    if (!waits && !pending->expected[index].persistent && one_in(random, 2)) {
        MPI_Request_get_status(*request, &flag, status ? status : MPI_STATUS_IGNORE);
        if (!flag) return;
        MPI_Test(request, &flag, status ? status : MPI_STATUS_IGNORE);
        REQUIRE(flag);
    } else if (waits) {
        MPI_Wait(request, status ? status : MPI_STATUS_IGNORE);
    } else {
        MPI_Test(request, &flag, status ? status : MPI_STATUS_IGNORE);
    }
    if (!pending->done[index]) {
        if (flag) completed(pending, index, status);
        return;
    }
    REQUIRE(flag);
    if (status) REQUIRE(status->MPI_SOURCE == MPI_ANY_SOURCE && status->MPI_TAG == MPI_ANY_TAG);
}

static void any(Pending *pending, bool waits, MPI_Status *status) {
    int index, flag = 1;
    if (waits) MPI_Waitany(pending->count, pending->requests, &index, status ? status : MPI_STATUS_IGNORE);
    else MPI_Testany(pending->count, pending->requests, &index, &flag, status ? status : MPI_STATUS_IGNORE);
    if (all_done(pending)) REQUIRE(flag && index == MPI_UNDEFINED);
    else if (flag) completed(pending, index, status);
    else REQUIRE(index == MPI_UNDEFINED);
}

static void some(Pending *pending, bool waits, MPI_Status *statuses) {
    int count, indices[MOST_PENDING];
    (waits ? MPI_Waitsome : MPI_Testsome)(pending->count, pending->requests, &count, indices,
                                          statuses ? statuses : MPI_STATUSES_IGNORE);
    REQUIRE(all_done(pending) ? count == MPI_UNDEFINED : count >= waits);
    for (int i = 0; i < count; i++) completed(pending, indices[i], statuses ? &statuses[i] : NULL);
}

static void all(Pending *pending, bool waits, MPI_Status *statuses) {
    int flag = 1;
    MPI_Request before[MOST_PENDING];
    memcpy(before, pending->requests, sizeof before);
    if (waits) MPI_Waitall(pending->count, pending->requests, statuses ? statuses : MPI_STATUSES_IGNORE);
    else MPI_Testall(pending->count, pending->requests, &flag, statuses ? statuses : MPI_STATUSES_IGNORE);
    if (!flag) REQUIRE(memcmp(before, pending->requests, sizeof before) == 0);
    for (int i = 0; i < pending->count && flag; i++)
        if (!pending->done[i]) completed(pending, i, statuses ? &statuses[i] : NULL);
}

static void advance(Pending *pending, bool waits, Random *random) {
    MPI_Status room[MOST_PENDING], *statuses = one_in(random, 4) ? NULL : room;
    memset(room, 0x5a, sizeof room);
    int family = below(random, 8);
    if (family < 3 && pending->count > 0) one(pending, waits, statuses, random);
    else if (family < 6) any(pending, waits, statuses);
    else if (family == 6) some(pending, waits, statuses);
    else all(pending, waits, statuses);
}

void test_pending(Pending *pending, Random *random) { advance(pending, false, random); }

void complete_pending(Pending *pending, Random *random) {
    bool may_wait = !one_in(random, 4);
    while (!all_done(pending)) advance(pending, may_wait && one_in(random, 2), random);
    advance(pending, one_in(random, 2), random);
    for (int i = 0; i < pending->count; i++) {
        if (pending->expected[i].persistent) MPI_Request_free(&pending->requests[i]);
        REQUIRE(pending->requests[i] == MPI_REQUEST_NULL);
    }
    pending->count = 0;
}
