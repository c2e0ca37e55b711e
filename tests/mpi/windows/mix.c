// In each epoch every rank works on a slice of its own in every rank's window. Origin and target derive the same plan
// from the seed, and each checks its side, down to the elements that the datatypes skip.
#include "windows.h"
#include <complex.h>

enum { SLICE = 1 << 20, EPOCHS = 6, UNTOUCHED = 77 };
enum group { INTEGER, REAL, COMPLEX, PAIR };
enum call { PUT, GET, ACCUMULATE, GET_ACCUMULATE, FETCH_AND_OP, COMPARE_AND_SWAP, CALLS };
enum synchronization { FENCE, START, LOCK, LOCK_ALL, SYNCHRONIZATIONS };
enum role { ORIGIN, RESULT, TARGET, ROLES };

struct element {
    MPI_Datatype type;
    enum group group;
    int extent;
    void (*set)(void *, int);
    bool (*equal)(const void *, const void *);
};

#define NUMBER(name, type, value) \
    static void set_##name(void *at, int n) { *(type *)at = value; } \
    static bool equal_##name(const void *a, const void *b) { return *(type *)a == *(type *)b; }
#define PAIR_OF(name, type) \
    struct name { type value; int index; }; \
    static void set_##name(void *at, int n) { *(struct name *)at = (struct name){n / 2, n}; } \
    static bool equal_##name(const void *a, const void *b) { \
        const struct name *left = a, *right = b; \
        return left->value == right->value && left->index == right->index; \
    }
#define ELEMENT(name, type, handle, group) {handle, group, sizeof(type), set_##name, equal_##name}

NUMBER(byte, unsigned char, n)
NUMBER(short, short, n)
NUMBER(int, int, n)
NUMBER(long, long, (long)n << 20)
NUMBER(float, float, n)
NUMBER(double, double, n / 4.0)
NUMBER(long_double, long double, n)
NUMBER(complex, double complex, n + I)
PAIR_OF(int_int, int)
PAIR_OF(short_int, short)
PAIR_OF(double_int, double)

// Some elements of an array, in the order in which a datatype has them.
struct layout {
    MPI_Datatype type;
    int count, span, *indices;
    bool is_derived;
};

struct plan {
    uint64_t seed;
    struct element element;
    enum call call;
    MPI_Op op;
    int len;
    bool has_request, is_large;
    struct layout layouts[ROLES];
    char *origin, *result, compare[16];
    MPI_Request request;
};

// SplitMix64.
static uint64_t scramble(uint64_t bits) {
    bits += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static int below(uint64_t *state, int limit) { return (*state = scramble(*state)) % limit; }

static int first_value(const struct plan *plan, enum role role, int index) {
    return role == RESULT ? UNTOUCHED : scramble(plan->seed + 2 * index + (role == TARGET)) % 6;
}

static struct layout make_layout(uint64_t *random, MPI_Datatype type, int len, bool is_plain) {
    struct layout layout = {type, len, len, calloc(len + 1, sizeof(int)), false};
    int shape = is_plain || len == 0 ? 0 : below(random, 5), block = below(random, 2) || len % 4 || len == 0 ? 1 : len / 4;
    int blocks = len / block, *starts = calloc(blocks + 1, sizeof(int));
    REQUIRE(layout.indices && starts);
    for (int i = 0; i < blocks; i++) {
        int ragged = (blocks - 1 - i) * (block + 1) + (i % 3 == 0);
        starts[i] = shape < 2 ? i * block : shape == 4 ? ragged : i * (block + 1);
    }
    for (int i = 0; i < len; i++) layout.indices[i] = starts[i / block] + i % block;
    if (shape == 1) MPI_Type_contiguous(len, type, &layout.type);
    if (shape == 2) MPI_Type_vector(blocks, block, block + 1, type, &layout.type);
    if (shape == 4) MPI_Type_create_indexed_block(blocks, block, starts, type, &layout.type);
    if (shape == 3) {
        MPI_Datatype row;
        MPI_Aint lower_bound, extent;
        MPI_Type_get_extent(type, &lower_bound, &extent);
        MPI_Type_contiguous(block, type, &row);
        MPI_Type_create_resized(row, 0, (block + 1) * extent, &layout.type);
        MPI_Type_free(&row);
    }
    if (shape > 0) {
        MPI_Type_commit(&layout.type);
        layout.count = shape == 3 ? blocks : 1;
        layout.is_derived = true;
    }
    layout.span = len + blocks + 1;
    free(starts);
    return layout;
}

static MPI_Op choose_op(uint64_t *random, enum group group, bool fetches) {
    MPI_Op numeric[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR};
    int choice = below(random, 5);
    if (choice == 0) return MPI_REPLACE;
    if (choice == 1 && fetches) return MPI_NO_OP;
    if (group == PAIR) return below(random, 2) ? MPI_MINLOC : MPI_MAXLOC;
    return numeric[below(random, group == INTEGER ? LENGTH(numeric) : group == REAL ? 4 : 2)];
}

static struct plan make_plan(uint64_t epoch, int origin, int target, bool is_passive) {
    const struct element elements[] = {
        ELEMENT(byte, char, MPI_UNSIGNED_CHAR, INTEGER),
        ELEMENT(short, short, MPI_SHORT, INTEGER),
        ELEMENT(int, int, MPI_INT, INTEGER),
        ELEMENT(long, long, MPI_LONG, INTEGER),
        ELEMENT(float, float, MPI_FLOAT, REAL),
        ELEMENT(double, double, MPI_DOUBLE, REAL),
        ELEMENT(long_double, long double, MPI_LONG_DOUBLE, REAL),
        ELEMENT(complex, double complex, MPI_C_DOUBLE_COMPLEX, COMPLEX),
        ELEMENT(int_int, struct int_int, MPI_2INT, PAIR),
        ELEMENT(short_int, struct short_int, MPI_SHORT_INT, PAIR),
        ELEMENT(double_int, struct double_int, MPI_DOUBLE_INT, PAIR),
    };
    const int lens[] = {0, 1, 1, 3, 8, 60, 700, 4100, 20000};
    uint64_t random = scramble(epoch + origin) + target;
    struct plan plan = {.seed = scramble(random), .call = below(&random, CALLS), .request = MPI_REQUEST_NULL};
    bool is_single = plan.call >= FETCH_AND_OP;
    plan.element = elements[below(&random, plan.call == COMPARE_AND_SWAP ? 4 : LENGTH(elements))];
    plan.op = choose_op(&random, plan.element.group, plan.call != ACCUMULATE);
    if (plan.call == PUT || plan.call == GET) plan.op = plan.call == PUT ? MPI_REPLACE : MPI_NO_OP;
    plan.len = is_single ? 1 : lens[below(&random, LENGTH(lens))];
    plan.has_request = is_passive && !is_single && below(&random, 3) == 0;
    plan.is_large = below(&random, 2);
    plan.element.set(plan.compare, below(&random, 2) ? first_value(&plan, TARGET, 0) : UNTOUCHED);
    for (int role = 0; role < ROLES; role++)
        plan.layouts[role] = make_layout(&random, plan.element.type, plan.len, is_single);
    return plan;
}

static void fill(const struct plan *plan, enum role role, char *array) {
    for (int i = 0; i < plan->layouts[role].span; i++)
        plan->element.set(array + i * plan->element.extent, first_value(plan, role, i));
}

static char *filled(const struct plan *plan, enum role role) {
    char *array = calloc(plan->layouts[role].span, plan->element.extent);
    REQUIRE(array);
    fill(plan, role, array);
    return array;
}

// Works out element by element what the array of `role` must hold after the operation.
static void check(const struct plan *plan, enum role role, const char *found) {
    char *arrays[ROLES] = {filled(plan, ORIGIN), filled(plan, RESULT), filled(plan, TARGET)};
    int extent = plan->element.extent;
    for (int i = 0; i < plan->len; i++) {
        char *at[ROLES];
        for (int each = 0; each < ROLES; each++) at[each] = arrays[each] + plan->layouts[each].indices[i] * extent;
        if (plan->call != PUT && plan->call != ACCUMULATE) memcpy(at[RESULT], at[TARGET], extent);
        if (role != TARGET) continue;
        if (plan->call == COMPARE_AND_SWAP) {
            if (plan->element.equal(at[TARGET], plan->compare)) memcpy(at[TARGET], at[ORIGIN], extent);
        } else if (plan->op == MPI_REPLACE) memcpy(at[TARGET], at[ORIGIN], extent);
        else if (plan->op != MPI_NO_OP) MPI_Reduce_local(at[ORIGIN], at[TARGET], 1, plan->element.type, plan->op);
    }
    for (int i = 0; i < plan->layouts[role].span; i++) {
        if (plan->element.equal(found + i * extent, arrays[role] + i * extent)) continue;
        fprintf(stderr, "call %d on %d elements of %d bytes: element %d of role %d is wrong\n", plan->call, plan->len,
                extent, i, role);
        fail("the operation has had its effect", __FILE__, __LINE__);
    }
    for (int each = 0; each < ROLES; each++) free(arrays[each]);
}

static void free_types(struct plan *plan) {
    for (int role = 0; role < ROLES; role++)
        if (plan->layouts[role].is_derived) MPI_Type_free(&plan->layouts[role].type);
}

static void free_plan(struct plan *plan) {
    for (int role = 0; role < ROLES; role++) free(plan->layouts[role].indices);
    free(plan->origin);
    free(plan->result);
}

#if HAS_LARGE_COUNTS
#define SIZED(name, ...) (plan->is_large ? name##_c(__VA_ARGS__) : name(__VA_ARGS__))
#else
#define SIZED(name, ...) name(__VA_ARGS__)
#endif
#define CALL(name, request_form, ...) \
    (plan->has_request ? SIZED(request_form, __VA_ARGS__, handle, &plan->request) : SIZED(name, __VA_ARGS__, handle))
#define TYPED(role) plan->layouts[role].count, plan->layouts[role].type

// The datatypes are freed while the operation is under way.
static void issue(struct plan *plan, const struct window *window, int target) {
    MPI_Win handle = window->handle;
    MPI_Aint at = place(window, target, (MPI_Aint)window->rank * SLICE);
    MPI_Datatype type = plan->element.type;
    char *origin = plan->origin = filled(plan, ORIGIN), *result = plan->result = filled(plan, RESULT);
    switch (plan->call) {
    case PUT: CALL(MPI_Put, MPI_Rput, origin, TYPED(ORIGIN), target, at, TYPED(TARGET)); break;
    case GET: CALL(MPI_Get, MPI_Rget, result, TYPED(RESULT), target, at, TYPED(TARGET)); break;
    case ACCUMULATE:
        CALL(MPI_Accumulate, MPI_Raccumulate, origin, TYPED(ORIGIN), target, at, TYPED(TARGET), plan->op);
        break;
    case GET_ACCUMULATE:
        CALL(MPI_Get_accumulate, MPI_Rget_accumulate, origin, TYPED(ORIGIN), result, TYPED(RESULT), target, at,
             TYPED(TARGET), plan->op);
        break;
    case FETCH_AND_OP: MPI_Fetch_and_op(origin, result, type, target, at, plan->op, handle); break;
    default: MPI_Compare_and_swap(origin, plan->compare, result, type, target, at, handle);
    }
    free_types(plan);
}

// Once an operation is complete at its origin, the result is there and the operand may be overwritten.
static void use_buffers(struct plan *plan) {
    check(plan, RESULT, plan->result);
    memset(plan->origin, -1, plan->layouts[ORIGIN].span * plan->element.extent);
}

static void complete_early(struct plan *plan, MPI_Win handle, int target, uint64_t *random) {
    int how = below(random, 6);
    if (plan->has_request) MPI_Wait(&plan->request, MPI_STATUS_IGNORE);
    else if (how == 0) MPI_Win_flush(target, handle);
    else if (how == 1) MPI_Win_flush_local(target, handle);
    else if (how == 2) MPI_Win_flush_all(handle);
    else if (how == 3) MPI_Win_flush_local_all(handle);
    else return;
    use_buffers(plan);
}

static void run_epoch(const struct window *window, uint64_t seed) {
    uint64_t shared = seed, own = scramble(seed) + window->rank;
    enum synchronization kind = below(&shared, SYNCHRONIZATIONS);
    bool is_passive = kind >= LOCK;
    int ranks = window->ranks, no_check = below(&shared, 3) == 0 ? MPI_MODE_NOCHECK : 0, has_ended = false;
    MPI_Win handle = window->handle;
    MPI_Group all;
    struct plan incoming[ranks], outgoing[ranks];
    MPI_Win_get_group(handle, &all);
    for (int other = 0; other < ranks; other++) {
        incoming[other] = make_plan(seed, other, window->rank, is_passive);
        outgoing[other] = make_plan(seed, window->rank, other, is_passive);
        free_types(&incoming[other]);
        fill(&incoming[other], TARGET, window->memory + (size_t)other * SLICE);
    }

    if (kind == FENCE) MPI_Win_fence(MPI_MODE_NOPRECEDE, handle);
    if (kind == START) MPI_Win_post(all, no_check, handle);
    if (is_passive || (kind == START && no_check)) MPI_Barrier(window->comm);
    if (kind == START) MPI_Win_start(all, no_check, handle);
    if (kind == LOCK_ALL) MPI_Win_lock_all(no_check, handle);
    // So that some targets are outside MPI, and some wait inside.
    if (below(&own, 3) == 0) usleep(2000);
    for (int step = 0; step < ranks; step++) {
        int target = (window->rank + step) % ranks;
        if (kind == LOCK) MPI_Win_lock(below(&own, 2) ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, target, 0, handle);
        issue(&outgoing[target], window, target);
        if (is_passive) complete_early(&outgoing[target], handle, target, &own);
        if (kind == LOCK) MPI_Win_unlock(target, handle);
    }
    if (kind == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, handle);
    if (kind == START) MPI_Win_complete(handle);
    if (kind == LOCK_ALL) MPI_Win_unlock_all(handle);
    for (int target = 0; target < ranks; target++) use_buffers(&outgoing[target]);
    if (kind == START && below(&own, 2)) MPI_Win_wait(handle);
    else while (kind == START && !has_ended) MPI_Win_test(handle, &has_ended);
    if (is_passive) MPI_Barrier(window->comm);

    for (int other = 0; other < ranks; other++) {
        check(&incoming[other], TARGET, window->memory + (size_t)other * SLICE);
        free_plan(&incoming[other]);
        free_plan(&outgoing[other]);
    }
    MPI_Group_free(&all);
}

long mix(MPI_Comm parent, uint64_t seed, int rounds) {
    long operations = 0;
    int rank, ranks;
    MPI_Comm_rank(parent, &rank);
    MPI_Comm_size(parent, &ranks);
    for (int round = 0; round < rounds; round++) {
        MPI_Comm comm;
        int left_out = below(&seed, 2 * ranks), order = below(&seed, 2) ? 1 : -1, unit = 1 << below(&seed, 5);
        MPI_Comm_split(parent, ranks > 2 && rank == left_out ? MPI_UNDEFINED : 0, order * rank, &comm);
        if (comm == MPI_COMM_NULL) continue;
        struct window window = open_window(comm, round % FLAVORS, (MPI_Aint)ranks * SLICE, unit);
        for (int epoch = 0; epoch < EPOCHS; epoch++) run_epoch(&window, scramble(seed ^ (epoch + 1)));
        operations += EPOCHS * window.ranks;
        close_window(&window);
        if (round < FLAVORS) contend(comm, round);
        MPI_Comm_free(&comm);
    }
    return operations;
}
