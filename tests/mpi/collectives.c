// Checks MPI's blocking collectives against a plain model, on two ranks or more.
//
//     collectives [CHECK...]        the default is every check that Hawser should carry in full
//
// Rank 0 prints "all passed" at the end. The other checks run only when they are named.
#include <complex.h>
#include <float.h>
#include <mpi.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define REQUIRE(condition) ((condition) ? (void)0 : fail(#condition, __func__, __LINE__))
#define EACH(index, count) for (int index = 0; index < (count); index++)

enum { MOST_RANKS = 16, HOLE = -1 };
static MPI_Comm comm = WORLD;
static int rank, ranks;
static char doing[128];

static void fail(const char *condition, const char *check, int line) {
    fprintf(stderr, "rank %d: %s, line %d, %s: %s is false\n", rank, check, line, doing, condition);
    MPI_Abort(WORLD, 3);
}

static void use(MPI_Comm next) {
    comm = next;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &ranks);
    REQUIRE(ranks <= MOST_RANKS);
}

// Five ways to lay out an even number of ints, which all have the same signature.
enum layout { PLAIN, PAIRED, STRIDED, SWAPPED, SHIFTED, LAYOUTS };
static MPI_Datatype types[LAYOUTS] = {MPI_INT};

static void make_types(void) {
    MPI_Type_contiguous(2, MPI_INT, &types[PAIRED]);
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &types[STRIDED]);
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &types[SWAPPED]);
    MPI_Type_create_indexed_block(1, 1, (int[]){1}, MPI_INT, &types[SHIFTED]);
    for (int layout = PAIRED; layout < LAYOUTS; layout++) MPI_Type_commit(&types[layout]);
}

static int elements(enum layout layout, int ints) { return layout == PAIRED || layout == SWAPPED ? ints / 2 : ints; }

static int place(enum layout layout, int i) {
    return layout == STRIDED ? 2 * i : layout == SWAPPED ? i ^ 1 : layout == SHIFTED ? i + 1 : i;
}

// A buffer with a block for each rank, and what it should hold in the end, holes included.
struct buffer {
    enum layout layout;
    MPI_Datatype type, each[MOST_RANKS];
    int ints[MOST_RANKS], first[MOST_RANKS], counts[MOST_RANKS], at[MOST_RANKS], bytes_at[MOST_RANKS];
    int length, *data, *model;
};

// Varied blocks go in reverse order, with gaps.
static struct buffer make_buffer(enum layout layout, int blocks, const int *ints, bool varied) {
    struct buffer b = {.layout = layout, .type = types[layout]};
    int end = 0;
    EACH(turn, blocks) {
        int block = varied ? blocks - 1 - turn : turn;
        end += varied ? 2 : 0;
        b.ints[block] = ints[block], b.first[block] = end, b.each[block] = b.type;
        b.counts[block] = elements(layout, ints[block]), b.at[block] = elements(layout, end);
        b.bytes_at[block] = end * sizeof(int) * (layout == STRIDED ? 2 : 1);
        end += ints[block];
    }
    b.length = 2 * end + 2;
    b.data = memset(malloc(b.length * sizeof(int)), HOLE, b.length * sizeof(int));
    b.model = memset(malloc(b.length * sizeof(int)), HOLE, b.length * sizeof(int));
    return b;
}

static void write_block(const struct buffer *b, int *memory, int block, int from, int to) {
    EACH(i, b->ints[block]) memory[place(b->layout, b->first[block] + i)] = (from * MOST_RANKS + to) * 1000003 + i;
}

static void expect(struct buffer *b, int block, int from, int to) { write_block(b, b->model, block, from, to); }

static void fill(struct buffer *b, int block, int from, int to) {
    write_block(b, b->data, block, from, to);
    expect(b, block, from, to);
}

static void settle(struct buffer *b, const char *call) {
    if (memcmp(b->data, b->model, b->length * sizeof(int)) != 0) fail("data == model", call, __LINE__);
    free(b->data);
    free(b->model);
}

// One way to make each call. Some ranks' varied blocks are empty.
struct trial {
    int ints, root;
    bool varied, in_place;
    enum layout own, whole;
};

static int ints_of(struct trial t, int seed) { return t.varied ? t.ints * (seed % 3) : t.ints; }

static struct buffer make_whole(struct trial t, enum layout layout, int seed) {
    int ints[MOST_RANKS];
    EACH(peer, ranks) ints[peer] = ints_of(t, peer + seed);
    return make_buffer(layout, ranks, ints, t.varied);
}

static struct buffer make_own(struct trial t) { return make_buffer(t.own, 1, (int[]){ints_of(t, rank + 1)}, false); }

static void broadcast(struct trial t) {
    struct buffer b = make_buffer(t.own, 1, &t.ints, false);
    (rank == t.root ? fill : expect)(&b, 0, t.root, 0);
    MPI_Bcast(b.data, b.counts[0], b.type, t.root, comm);
    settle(&b, __func__);
}

// Arguments that do not matter at a rank are null there.
static void gather(struct trial t) {
    struct buffer own = make_own(t), all = make_whole(t, t.whole, 1);
    bool root = rank == t.root, in_place = root && t.in_place;
    fill(&own, 0, rank, 0);
    EACH(peer, root ? ranks : 0) (in_place && peer == rank ? fill : expect)(&all, peer, peer, 0);
    void *input = in_place ? MPI_IN_PLACE : own.data, *output = root ? all.data : NULL;
    MPI_Datatype sent = in_place ? MPI_DATATYPE_NULL : own.type, received = root ? all.type : MPI_DATATYPE_NULL;
    if (t.varied)
        MPI_Gatherv(input, own.counts[0], sent, output, root ? all.counts : NULL, root ? all.at : NULL, received, t.root,
                    comm);
    else MPI_Gather(input, own.counts[0], sent, output, root ? all.counts[0] : -1, received, t.root, comm);
    settle(&own, __func__), settle(&all, __func__);
}

static void scatter(struct trial t) {
    struct buffer own = make_own(t), all = make_whole(t, t.whole, 1);
    bool root = rank == t.root, in_place = root && t.in_place;
    EACH(peer, ranks) fill(&all, peer, 0, peer);
    if (!in_place) expect(&own, 0, 0, rank);
    void *input = root ? all.data : NULL, *output = in_place ? MPI_IN_PLACE : own.data;
    MPI_Datatype sent = root ? all.type : MPI_DATATYPE_NULL, received = in_place ? MPI_DATATYPE_NULL : own.type;
    if (t.varied)
        MPI_Scatterv(input, root ? all.counts : NULL, root ? all.at : NULL, sent, output, own.counts[0], received,
                     t.root, comm);
    else MPI_Scatter(input, root ? all.counts[0] : -1, sent, output, own.counts[0], received, t.root, comm);
    settle(&own, __func__), settle(&all, __func__);
}

static void allgather(struct trial t) {
    struct buffer own = make_own(t), all = make_whole(t, t.whole, 1);
    fill(&own, 0, rank, 0);
    EACH(peer, ranks) (t.in_place && peer == rank ? fill : expect)(&all, peer, peer, 0);
    void *input = t.in_place ? MPI_IN_PLACE : own.data;
    if (t.varied) MPI_Allgatherv(input, own.counts[0], own.type, all.data, all.counts, all.at, all.type, comm);
    else MPI_Allgather(input, own.counts[0], own.type, all.data, all.counts[0], all.type, comm);
    settle(&own, __func__), settle(&all, __func__);
}

static void alltoall(struct trial t) {
    struct buffer out = make_whole(t, t.own, rank), in = make_whole(t, t.whole, rank);
    EACH(peer, ranks) fill(t.in_place ? &in : &out, peer, rank, peer), expect(&in, peer, peer, rank);
    void *input = t.in_place ? MPI_IN_PLACE : out.data;
    if (!t.varied) MPI_Alltoall(input, out.counts[0], out.type, in.data, in.counts[0], in.type, comm);
    else if (t.root % 2) MPI_Alltoallv(input, out.counts, out.at, out.type, in.data, in.counts, in.at, in.type, comm);
    else MPI_Alltoallw(input, out.counts, out.bytes_at, out.each, in.data, in.counts, in.bytes_at, in.each, comm);
    settle(&out, __func__), settle(&in, __func__);
}

static void move(int ints, int rounds) {
    EACH(round, rounds) EACH(form, 4) {
        struct trial t = {ints, round % ranks, form & 1, form & 2, (rank + round) % LAYOUTS, (2 * rank + 3 * round) % LAYOUTS};
        snprintf(doing, sizeof doing, "%d ints, round %d, form %d", ints, round, form);
        broadcast(t), gather(t), scatter(t), allgather(t), alltoall(t);
    }
}

static void movers(void) { move(0, 1), move(2, LAYOUTS), move(1002, LAYOUTS), move(70002, 2); }

// A graph over the world, with loops and double edges, in which some pairs have none.
static MPI_Comm graph;
struct neighbors {
    int count, rank[MOST_RANKS];
    // Which of the edges between the two ranks each one is.
    int copy[MOST_RANKS];
};

static struct neighbors neighbors(bool incoming) {
    struct neighbors n = {0};
    EACH(peer, ranks) {
        int from = incoming ? peer : rank, to = incoming ? rank : peer;
        EACH(copy, (from + 2 * to + from * to + 1) % (2 * ranks > MOST_RANKS ? 2 : 3)) {
            n.rank[n.count] = peer;
            n.copy[n.count++] = copy;
        }
    }
    return n;
}

static void make_graph(void) {
    struct neighbors in = neighbors(true), out = neighbors(false);
    MPI_Dist_graph_create_adjacent(WORLD, in.count, in.rank, in.copy, out.count, out.rank, out.copy, MPI_INFO_NULL, false,
                                   &graph);
}

static void neighbor_allgather(struct trial t) {
    struct neighbors sources = neighbors(true);
    int ints[MOST_RANKS] = {0};
    EACH(i, sources.count) ints[i] = ints_of(t, sources.rank[i] + 1);
    struct buffer own = make_own(t), in = make_buffer(t.whole, sources.count, ints, t.varied);
    fill(&own, 0, rank, 0);
    EACH(i, sources.count) expect(&in, i, sources.rank[i], 0);
    if (t.varied) MPI_Neighbor_allgatherv(own.data, own.counts[0], own.type, in.data, in.counts, in.at, in.type, graph);
    else MPI_Neighbor_allgather(own.data, own.counts[0], own.type, in.data, in.counts[0], in.type, graph);
    settle(&own, __func__), settle(&in, __func__);
}

static struct buffer make_edges(struct trial t, enum layout layout, const struct neighbors *n, MPI_Aint *bytes_at) {
    int ints[MOST_RANKS] = {0};
    EACH(i, n->count) ints[i] = ints_of(t, rank + n->rank[i] + n->copy[i]);
    struct buffer b = make_buffer(layout, n->count, ints, t.varied);
    EACH(i, n->count) bytes_at[i] = b.bytes_at[i];
    return b;
}

static void neighbor_alltoall(struct trial t) {
    struct neighbors from = neighbors(true), to = neighbors(false);
    MPI_Aint out_at[MOST_RANKS], in_at[MOST_RANKS];
    struct buffer out = make_edges(t, t.own, &to, out_at), in = make_edges(t, t.whole, &from, in_at);
    EACH(i, to.count) fill(&out, i, rank + MOST_RANKS * to.copy[i], to.rank[i]);
    EACH(i, from.count) expect(&in, i, from.rank[i] + MOST_RANKS * from.copy[i], rank);
    if (!t.varied) MPI_Neighbor_alltoall(out.data, out.counts[0], out.type, in.data, in.counts[0], in.type, graph);
    else if (t.root % 2) MPI_Neighbor_alltoallv(out.data, out.counts, out.at, out.type, in.data, in.counts, in.at, in.type, graph);
    else MPI_Neighbor_alltoallw(out.data, out.counts, out_at, out.each, in.data, in.counts, in_at, in.each, graph);
    settle(&out, __func__), settle(&in, __func__);
}

static void neighborhoods(void) {
    EACH(size, 3) EACH(round, size < 2 ? LAYOUTS : 2) EACH(varied, 2) {
        struct trial t = {(int[]){2, 1002, 70002}[size], round, varied, false, (rank + round) % LAYOUTS, (2 * rank + 3 * round) % LAYOUTS};
        snprintf(doing, sizeof doing, "%d ints, round %d, varied %d", t.ints, round, varied);
        neighbor_allgather(t), neighbor_alltoall(t);
    }
}

static void absolute_addresses(void) {
    int values[2] = {rank, -rank};
    MPI_Aint addresses[2];
    MPI_Datatype absolute;
    EACH(i, 2) MPI_Get_address(&values[1 - i], &addresses[i]);
    MPI_Type_create_hindexed_block(2, 1, addresses, MPI_INT, &absolute);
    MPI_Type_commit(&absolute);
    if (rank == 0) MPI_Bcast(values, 2, MPI_INT, 1, comm);
    else MPI_Bcast(MPI_BOTTOM, 1, absolute, 1, comm);
    REQUIRE(values[0] == (rank == 0 ? -1 : 1) && values[1] == -values[0]);
    MPI_Type_free(&absolute);
}

static long term(int from, int i) { return (long)from * from + i % 1009; }

static bool is_sum(const long *sums, int count, int first, int senders) {
    EACH(i, count) {
        long sum = 0;
        EACH(from, senders) sum += term(from, first + i);
        if (sums[i] != sum) return false;
    }
    return true;
}

// What is reduced, and how. The first two differ in whose operation adds them. A hole is the program's to keep.
enum element { LONG, OWN_LONG, LINE, WIDE, LOCATED, WIDE_LOCATED, ELEMENTS };
// It is no union, since GCC may copy one through the long double in it, which loses bytes.
struct any {
    long number;
    // The function x -> slope * x + offset. Composing two of them does not commute.
    struct line { unsigned long slope, hole, offset; } line;
    long double wide;
    struct { double value; int index, hole; } located;
    struct { long double value; int index, hole; } wide_located;
};
static struct { MPI_Datatype type; MPI_Op op; int offset, extent; } reduced[ELEMENTS];
static _Thread_local bool is_programs_thread;

static void *field(enum element element, struct any *e) { return (char *)e + reduced[element].offset; }

static struct any operand(enum element element, int from, int i) {
    struct any e = {0};
    int hole = HOLE - rank, value = (from * (i + 1) + i) % 3;
    switch (element) {
    case LINE: e.line = (struct line){2 * (from + i) + 3, hole, from ^ i}; break;
    case WIDE: e.wide = 1 + term(from, i) * 16 * LDBL_EPSILON; break;
    case LOCATED: e.located.value = value, e.located.index = ranks - from, e.located.hole = hole; break;
    case WIDE_LOCATED: e.wide_located.value = value, e.wide_located.index = ranks - from, e.wide_located.hole = hole; break;
    default: e.number = term(from, i);
    }
    return e;
}

static void compose(const struct line *left, struct line *right) {
    right->offset += left->offset * right->slope;
    right->slope *= left->slope;
}

// Of equal values, that of the higher rank has the lower index.
static struct any combined(enum element element, struct any left, struct any right) {
    switch (element) {
    case LINE: compose(&left.line, &right.line); break;
    case WIDE: right.wide += left.wide; break;
    case LOCATED: return left.located.value > right.located.value ? left : right;
    case WIDE_LOCATED: return left.wide_located.value < right.wide_located.value ? left : right;
    default: right.number += left.number;
    }
    return right;
}

// Whether `results` are the elements from `first` on, of so many ranks.
static bool is_reduced(enum element element, const char *results, int count, int first, int senders) {
    EACH(i, count) {
        struct any wanted = operand(element, 0, first + i), found = {0};
        for (int from = 1; from < senders; from++) wanted = combined(element, wanted, operand(element, from, first + i));
        memcpy(field(element, &found), results + i * reduced[element].extent, reduced[element].extent);
        bool is_right = element == WIDE ? found.wide == wanted.wide
                      : element == WIDE_LOCATED ? found.wide_located.value == wanted.wide_located.value &&
                                                  found.wide_located.index == wanted.wide_located.index &&
                                                  found.wide_located.hole == wanted.wide_located.hole
                      : memcmp(field(element, &found), field(element, &wanted), reduced[element].extent) == 0;
        if (!is_right) return false;
    }
    return true;
}

static void own_function(void *left, void *right, int *count, MPI_Datatype *type) {
    REQUIRE(is_programs_thread && (*type == MPI_LONG || *type == reduced[LINE].type));
    EACH(i, *count) {
        if (*type == MPI_LONG) ((long *)right)[i] += ((long *)left)[i];
        else compose((struct line *)left + i, (struct line *)right + i);
    }
}

#define FIELD(name) offsetof(struct any, name), sizeof((struct any){0}.name)

static void make_elements(void) {
    MPI_Datatype line;
    MPI_Op add, after;
    MPI_Type_vector(2, 1, 2, MPI_UNSIGNED_LONG, &line);
    MPI_Type_commit(&line);
    MPI_Op_create(own_function, true, &add);
    MPI_Op_create(own_function, false, &after);
    memcpy(reduced, (typeof(reduced)){
        [LONG] = {MPI_LONG, MPI_SUM, FIELD(number)},
        [OWN_LONG] = {MPI_LONG, add, FIELD(number)},
        [LINE] = {line, after, FIELD(line)},
        [WIDE] = {MPI_LONG_DOUBLE, MPI_SUM, FIELD(wide)},
        [LOCATED] = {MPI_DOUBLE_INT, MPI_MAXLOC, FIELD(located)},
        [WIDE_LOCATED] = {MPI_LONG_DOUBLE_INT, MPI_MINLOC, FIELD(wide_located)},
    }, sizeof reduced);
    is_programs_thread = true;
}

static void reduce(enum element element, int count, int root, bool in_place) {
    int counts[MOST_RANKS], first = 0, total = count * ranks, extent = reduced[element].extent;
    MPI_Datatype type = reduced[element].type;
    MPI_Op op = reduced[element].op;
    char *mine = malloc((total + 1) * extent), *out = malloc((total + 1) * extent);
    void *input = in_place ? MPI_IN_PLACE : mine;
    snprintf(doing, sizeof doing, "%d of element %d, in place %d", count, element, in_place);
    EACH(i, total) memcpy(mine + i * extent, field(element, (struct any[]){operand(element, rank, i)}), extent);
#define AFRESH(call) (memcpy(out, mine, total * extent), (call))
    AFRESH(MPI_Allreduce(input, out, count, type, op, comm));
    REQUIRE(is_reduced(element, out, count, 0, ranks));
    AFRESH(MPI_Reduce(rank == root ? input : mine, rank == root ? out : NULL, count, type, op, root, comm));
    REQUIRE(rank != root || is_reduced(element, out, count, 0, ranks));
    AFRESH(MPI_Scan(input, out, count, type, op, comm));
    REQUIRE(is_reduced(element, out, count, 0, rank + 1));
    AFRESH(MPI_Exscan(input, rank || in_place ? out : NULL, count, type, op, comm));
    REQUIRE(rank == 0 || is_reduced(element, out, count, 0, rank));
    AFRESH(MPI_Reduce_scatter_block(input, out, count, type, op, comm));
    REQUIRE(is_reduced(element, out, count, rank * count, ranks));
    EACH(peer, ranks) counts[peer] = count * ((peer + 2) % 3) / 2, first += peer < rank ? counts[peer] : 0;
    AFRESH(MPI_Reduce_scatter(input, out, counts, type, op, comm));
    REQUIRE(is_reduced(element, out, counts[rank], first, ranks));
    free(mine), free(out);
}

static void reductions(void) {
    const int counts[] = {0, 1, 333, 40001};
    EACH(element, ELEMENTS) EACH(i, LENGTH(counts)) EACH(in_place, 2) {
        reduce(element, counts[i] - (i == 3 && in_place), (i + in_place) % ranks, in_place);
    }
}

// Reduces elements that are `value` of `from` and `i`, and compares with `combined` of `a` and `b`.
#define OPERATION(T, datatype, value, op, combined, same)               \
    do {                                                                \
        T mine[6], all[6];                                              \
        snprintf(doing, sizeof doing, #datatype " " #op);               \
        EACH(i, 6) { int from = rank; mine[i] = value; }                \
        MPI_Allreduce(mine, all, 6, datatype, op, comm);                \
        EACH(i, 6) {                                                    \
            int from = 0;                                               \
            T a = value, b;                                             \
            for (from = 1; from < ranks; from++) b = value, a = combined; \
            b = all[i];                                                 \
            REQUIRE(same);                                              \
        }                                                               \
    } while (0)
#define SMALL ((from * (i + 1) + i) % 4 - 1)
#define SCALAR(T, datatype, op, combined) OPERATION(T, datatype, (T)SMALL, op, combined, a == b)
#define ORDERED(T, datatype) \
    SCALAR(T, datatype, MPI_SUM, a + b); SCALAR(T, datatype, MPI_MIN, a < b ? a : b); SCALAR(T, datatype, MPI_MAX, a > b ? a : b)
#define LOGICAL(T, datatype) \
    SCALAR(T, datatype, MPI_LAND, a && b); SCALAR(T, datatype, MPI_LOR, a || b); SCALAR(T, datatype, MPI_LXOR, !a != !b)
#define BITWISE(T, datatype) \
    SCALAR(T, datatype, MPI_BAND, a & b); SCALAR(T, datatype, MPI_BOR, a | b); SCALAR(T, datatype, MPI_BXOR, a ^ b)
#define COMPLEX(T, datatype) OPERATION(T, datatype, SMALL + I * (from % 2), MPI_PROD, a * b, a == b)
#define LOCATION(V, X, datatype, op, better) \
    do { typedef struct { V value; X index; } pair; \
         OPERATION(pair, datatype, ((pair){SMALL / 2, from}), op, b.value better a.value ? b : a, a.value == b.value && a.index == b.index); \
    } while (0)
#define PAIR(V, X, datatype) LOCATION(V, X, datatype, MPI_MINLOC, <); LOCATION(V, X, datatype, MPI_MAXLOC, >)

static void operations(void) {
    ORDERED(signed char, MPI_SIGNED_CHAR); ORDERED(unsigned char, MPI_UNSIGNED_CHAR);
    ORDERED(short, MPI_SHORT); ORDERED(unsigned short, MPI_UNSIGNED_SHORT);
    ORDERED(int, MPI_INT); ORDERED(unsigned, MPI_UNSIGNED);
    ORDERED(long, MPI_LONG); ORDERED(unsigned long, MPI_UNSIGNED_LONG);
    ORDERED(long long, MPI_LONG_LONG); ORDERED(unsigned long long, MPI_UNSIGNED_LONG_LONG);
    ORDERED(int8_t, MPI_INT8_T); ORDERED(uint8_t, MPI_UINT8_T); ORDERED(int16_t, MPI_INT16_T); ORDERED(uint16_t, MPI_UINT16_T);
    ORDERED(int32_t, MPI_INT32_T); ORDERED(uint32_t, MPI_UINT32_T); ORDERED(int64_t, MPI_INT64_T); ORDERED(uint64_t, MPI_UINT64_T);
    ORDERED(MPI_Aint, MPI_AINT); ORDERED(MPI_Offset, MPI_OFFSET); ORDERED(MPI_Count, MPI_COUNT);
    ORDERED(int8_t, MPI_INTEGER1); ORDERED(int16_t, MPI_INTEGER2); ORDERED(int32_t, MPI_INTEGER4); ORDERED(int64_t, MPI_INTEGER8);
    ORDERED(MPI_Fint, MPI_INTEGER);
    ORDERED(float, MPI_FLOAT); ORDERED(float, MPI_REAL); ORDERED(float, MPI_REAL4);
    ORDERED(double, MPI_DOUBLE); ORDERED(double, MPI_DOUBLE_PRECISION); ORDERED(double, MPI_REAL8);
    ORDERED(long double, MPI_LONG_DOUBLE); SCALAR(long double, MPI_LONG_DOUBLE, MPI_PROD, a * b);
    COMPLEX(long double complex, MPI_C_LONG_DOUBLE_COMPLEX); PAIR(long double, int, MPI_LONG_DOUBLE_INT);
    OPERATION(long double complex, MPI_C_LONG_DOUBLE_COMPLEX, SMALL + I * from, MPI_SUM, a + b, a == b);
    SCALAR(int, MPI_INT, MPI_PROD, a * b); SCALAR(double, MPI_DOUBLE, MPI_PROD, a * b);
    LOGICAL(int, MPI_INT); LOGICAL(bool, MPI_C_BOOL); LOGICAL(bool, MPI_CXX_BOOL);
    BITWISE(long, MPI_LONG); BITWISE(unsigned char, MPI_BYTE);
    COMPLEX(float complex, MPI_C_FLOAT_COMPLEX); COMPLEX(double complex, MPI_C_DOUBLE_COMPLEX);
    COMPLEX(float complex, MPI_CXX_FLOAT_COMPLEX); COMPLEX(double complex, MPI_CXX_DOUBLE_COMPLEX);
    COMPLEX(float complex, MPI_COMPLEX); COMPLEX(double complex, MPI_DOUBLE_COMPLEX);
    COMPLEX(float complex, MPI_COMPLEX8); COMPLEX(double complex, MPI_COMPLEX16);
    PAIR(short, int, MPI_SHORT_INT); PAIR(int, int, MPI_2INT); PAIR(long, int, MPI_LONG_INT);
    PAIR(float, int, MPI_FLOAT_INT); PAIR(double, int, MPI_DOUBLE_INT);
    PAIR(MPI_Fint, MPI_Fint, MPI_2INTEGER); PAIR(float, float, MPI_2REAL); PAIR(double, double, MPI_2DOUBLE_PRECISION);
}

// What lies in a pair's padding is the program's.
static void padding(void) {
    struct { double value; int index, mine; } all[MOST_RANKS], own;
#define KEEPS_PADDING(call) do { \
        EACH(i, ranks) all[i].value = -rank, all[i].index = all[i].mine = rank; \
        own.mine = -7 - rank, call; \
        REQUIRE(own.value == 0 && own.index == 0 && own.mine == -7 - rank); \
    } while (0)
    KEEPS_PADDING(MPI_Allreduce(all, &own, 1, MPI_DOUBLE_INT, MPI_MAXLOC, comm));
    KEEPS_PADDING(MPI_Scan(all, &own, 1, MPI_DOUBLE_INT, MPI_MAXLOC, comm));
    KEEPS_PADDING(MPI_Reduce_scatter_block(all, &own, 1, MPI_DOUBLE_INT, MPI_MAXLOC, comm));
    EACH(root, ranks) KEEPS_PADDING((own.value = own.index = 0, MPI_Reduce(all, &own, 1, MPI_DOUBLE_INT, MPI_MAXLOC, root, comm)));
}

// Each rank gives its buffer's size as the receive count, and is sent less. No MPI's blocking call lets that be nothing.
static void roomy_scatter(void) {
    int counts[MOST_RANKS], at[MOST_RANKS], all[2 * MOST_RANKS];
#ifdef THROUGH
    int least = 0;
#else
    int least = 1;
#endif
    EACH(peer, ranks) counts[peer] = least + (peer + 2) % (3 - least), at[peer] = 2 * peer, all[2 * peer] = all[2 * peer + 1] = peer;
    EACH(strided, 2) {
        int own[8];
        memset(own, HOLE, sizeof own);
        MPI_Scatterv(all, counts, at, MPI_INT, own, 4, types[strided ? STRIDED : PLAIN], 0, comm);
        EACH(i, 8) REQUIRE(own[i] == (i % (1 + strided) == 0 && i / (1 + strided) < counts[rank] ? rank : HOLE));
    }
}

// The groups' shared memory shows in the process's map.
static int shared_mappings(void) {
    char line[512];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) count += strstr(line, "/memfd:") != NULL;
    fclose(maps);
    return count;
}

// Each communicator leaves a different rank out and has another order, and MPI soon reuses its handle.
static void communicators(void) {
    enum { ROUNDS = 24, WARM = 8 };
    int world_rank = rank, world = ranks, mappings = 0;
    EACH(round, ROUNDS) {
        MPI_Comm part, copy;
        bool out = world > 2 && world_rank == round % world;
        if (round == WARM) mappings = shared_mappings();
        MPI_Comm_split(WORLD, out ? MPI_UNDEFINED : 0, round % 2 ? -world_rank : world_rank, &part);
        if (out) continue;
        use(part), reduce(LONG, 3, round % ranks, false);
        MPI_Comm_dup(part, &copy);
        MPI_Comm_free(&part);
        use(copy), move(2, round < 2), MPI_Barrier(copy);
        MPI_Comm_free(&copy);
    }
    use(WORLD);
    REQUIRE(shared_mappings() < mappings + (ROUNDS - WARM) / 2);
}

// Rank 1 reaches the barrier only if rank 0's MPI answers it from inside the barrier.
static void progress(void) {
    int value = 0;
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 0) MPI_Irecv(&value, 1, MPI_INT, 1, 0, comm, &request);
    MPI_Barrier(comm);
    if (rank == 1) MPI_Ssend(&(int){7}, 1, MPI_INT, 0, 0, comm);
    MPI_Barrier(comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    REQUIRE(rank != 0 || value == 7);
}

static void *converse(void *own) {
    EACH(round, 50) {
        long sum, mine = term(rank, round);
        MPI_Allreduce(&mine, &sum, 1, MPI_LONG, MPI_SUM, *(MPI_Comm *)own);
        REQUIRE(is_sum(&sum, 1, round, ranks));
    }
    return NULL;
}

static void threads(void) {
    MPI_Comm copies[3];
    pthread_t running[LENGTH(copies)];
    EACH(i, LENGTH(copies)) MPI_Comm_dup(comm, &copies[i]);
    EACH(i, LENGTH(copies)) REQUIRE(pthread_create(&running[i], NULL, converse, &copies[i]) == 0);
    EACH(i, LENGTH(copies)) pthread_join(running[i], NULL), MPI_Comm_free(&copies[i]);
}

static int errors, last_error;

static unsigned long seed;
static int draw(int bound) {
    seed = seed * 6364136223846793005UL + 1442695040888963407UL;
    return (seed >> 33) % bound;
}

// Random calls of every kind follow each other on random communicators, with no barrier between. SEED picks them.
static void mixed(void) {
    MPI_Comm comms[4] = {WORLD};
    int world_rank = rank;
    seed = getenv("SEED") ? strtoul(getenv("SEED"), NULL, 10) : 1;
    MPI_Comm_dup(WORLD, &comms[1]);
    MPI_Comm_split(WORLD, 0, -rank, &comms[2]);
    MPI_Comm_split(WORLD, ranks > 3 && rank % 2, rank, &comms[3]);
    EACH(step, 200) {
        use(comms[draw(LENGTH(comms))]);
        int longest = (int[]){8, 8, 100, 100, 3000, 3000, 20000}[draw(7)], ints = 2 * draw(longest);
        int root = draw(1000) % ranks, varied = draw(2), in_place = draw(2), own = draw(1000), whole = draw(1000);
        enum element element = draw(ELEMENTS);
        struct trial t = {ints, root, varied, in_place, (own + world_rank) % LAYOUTS, (whole + world_rank) % LAYOUTS};
        snprintf(doing, sizeof doing, "step %d", step);
        switch (draw(11)) {
        case 0: broadcast(t); break;
        case 1: gather(t); break;
        case 2: scatter(t); break;
        case 3: allgather(t); break;
        case 4: alltoall(t); break;
        case 5: MPI_Barrier(comm); break;
        case 6: use(graph), neighbor_allgather(t); break;
        case 7: use(graph), t.root = own, neighbor_alltoall(t); break;
        default: reduce(element, ints / 4, root, in_place);
        }
    }
    use(WORLD);
    for (int i = 1; i < LENGTH(comms); i++) MPI_Comm_free(&comms[i]);
}

static void note_error(MPI_Comm *where, int *code, ...) {
    REQUIRE(*where == comm);
    errors++, last_error = *code;
}

static void note_errors(void) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(note_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
}

static int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static void keep_left(void *left, void *right, int *count, MPI_Datatype *type) {
    (void)type;
    memcpy(right, left, *count * sizeof(int));
}

// Hawser must carry none of these. Rank 0 alone makes the invalid calls, on a communicator that is still unused.
static void declined(void) {
    MPI_Comm fresh, half, bridge;
    MPI_Op op;
    int one = 1, sum;
    MPI_Comm_dup(WORLD, &fresh);
    use(fresh), note_errors();
    if (rank == 0) {
        REQUIRE(class_of(MPI_Bcast(&one, 1, MPI_INT, ranks, comm)) == MPI_ERR_ROOT);
        REQUIRE(class_of(MPI_Bcast(&one, -1, MPI_INT, 0, comm)) == MPI_ERR_COUNT);
        REQUIRE(class_of(MPI_Allgather(&one, 1, MPI_DATATYPE_NULL, &sum, 1, MPI_INT, comm)) == MPI_ERR_TYPE);
        REQUIRE(class_of(MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_OP_NULL, comm)) == MPI_ERR_OP);
        REQUIRE(class_of(MPI_Allreduce(&one, &sum, 1, MPI_FLOAT, MPI_BAND, comm)) == MPI_ERR_OP);
        REQUIRE(errors == 5);
    }

    // Gathering these operands would take too much memory.
    enum { COUNT = 6 << 20 };
    MPI_Request request;
    int *values = calloc(COUNT, sizeof *values);
    values[COUNT - 1] = rank + 1;
    MPI_Op_create(keep_left, false, &op);
    MPI_Iallreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, op, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    REQUIRE(values[COUNT - 1] == 1);
    free(values);

    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_SELF);
    REQUIRE(sum == 1);

    MPI_Comm_split(comm, rank == 0, 0, &half);
    MPI_Intercomm_create(half, 0, comm, rank == 0, 0, &bridge);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, bridge);
    REQUIRE(sum == (rank == 0 ? ranks - 1 : 1));
    use(WORLD);
}

static int count_ranks(MPI_Comm dying, int key, void *value, void *extra) {
    int one = 1, size;
    (void)key, (void)value, (void)extra;
    MPI_Comm_size(dying, &size);
    MPI_Allreduce(MPI_IN_PLACE, &one, 1, MPI_INT, MPI_SUM, dying);
    REQUIRE(one == size);
    return MPI_SUCCESS;
}

// A communicator's last collective is in a callback, and the next one, of another size, takes its handle.
static void callbacks(void) {
    int key, world_rank = rank;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, count_ranks, &key, NULL);
    EACH(round, 6) {
        MPI_Comm part;
        MPI_Comm_split(WORLD, round % 2 && world_rank == 0, 0, &part);
        MPI_Comm_set_attr(part, key, NULL);
        use(part), reduce(LONG, 3, 0, false);
        MPI_Comm_free(&part);
    }
    use(WORLD);
}

// The last rank vanishes. The others print their error, and leave without the finalization that it would hang.
static void dying(void) {
    char text[MPI_MAX_ERROR_STRING];
    int one = 1, length;
    note_errors();
    MPI_Barrier(comm);
    if (rank == ranks - 1) _exit(0);
    int code = MPI_Allreduce(MPI_IN_PLACE, &one, 1, MPI_INT, MPI_SUM, comm);
    REQUIRE(errors == 1 && code == last_error && class_of(code) == MPI_ERR_OTHER);
    MPI_Error_string(code, text, &length);
    puts(text);
    fflush(stdout);
    _exit(0);
}

#define CHECK(name, by_default) {#name, name, by_default}
static const struct {
    const char *name;
    void (*run)(void);
    bool by_default;
} CHECKS[] = {
    CHECK(movers, true),        CHECK(absolute_addresses, true), CHECK(reductions, true),
    CHECK(operations, true),    CHECK(communicators, true),      CHECK(progress, true),
    CHECK(threads, true),       CHECK(declined, false),          CHECK(dying, false),
    CHECK(padding, true),       CHECK(roomy_scatter, true),      CHECK(callbacks, false),
    CHECK(mixed, true),         CHECK(neighborhoods, true),
};

int main(int argc, char **argv) {
    int level, ran = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    use(WORLD);
    REQUIRE(level == MPI_THREAD_MULTIPLE && ranks >= 2);
    make_types(), make_graph(), make_elements();
    EACH(check, LENGTH(CHECKS)) {
        bool wanted = argc == 1 && CHECKS[check].by_default;
        EACH(i, argc - 1) wanted |= strcmp(argv[i + 1], CHECKS[check].name) == 0;
        if (wanted) CHECKS[check].run(), ran++;
    }
    REQUIRE(argc == 1 || ran == argc - 1);
    for (int layout = PAIRED; layout < LAYOUTS; layout++) MPI_Type_free(&types[layout]);
    MPI_Type_free(&reduced[LINE].type), MPI_Op_free(&reduced[LINE].op), MPI_Op_free(&reduced[OWN_LONG].op);
    MPI_Comm_free(&graph);
    if (rank == 0) puts("all passed");
    return MPI_Finalize();
}
