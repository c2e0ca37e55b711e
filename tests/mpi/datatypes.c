// Random datatypes from every constructor, in messages and in collectives, against the MPI's own MPI_Pack.
//
//     datatypes ROUNDS        on two or more ranks; rank 0 prints "all passed"
#include "check.h"

enum { MOST = 4, HALF = 1 << 18, LONGEST = 1 << 18 };
static int rank, ranks;
static unsigned long state;
// Elements begin in the middle, since displacements may be negative.
static char source[2 * HALF], target[2 * HALF], expected[2 * HALF], packed[LONGEST], received[LONGEST];

// Every rank draws the same numbers.
static int draw(int least, int most) {
    state = state * 6364136223846793005UL + 1442695040888963407UL;
    return least + (int)(state >> 33) % (most - least + 1);
}

static int is_derived(MPI_Datatype type) {
    int combiner;
#if MPI_VERSION >= 4
    MPI_Count unused;
    MPI_Type_get_envelope_c(type, &unused, &unused, &unused, &unused, &combiner);
#else
    int unused;
    MPI_Type_get_envelope(type, &unused, &unused, &unused, &combiner);
#endif
    return combiner != MPI_COMBINER_NAMED && combiner != MPI_COMBINER_F90_REAL;
}

static void release(MPI_Datatype type) {
    if (is_derived(type)) MPI_Type_free(&type);
}

// From an element's address to just past all that belongs to it.
static MPI_Aint reach(MPI_Datatype type, int count) {
    MPI_Aint lower, extent, true_lower, true_extent;
    MPI_Type_get_extent(type, &lower, &extent);
    MPI_Type_get_true_extent(type, &true_lower, &true_extent);
    return labs(true_lower) + true_extent + count * labs(extent);
}

// Its bounds are its true ones and perhaps a gap, so that no two of its elements overlap.
static MPI_Datatype bounded(MPI_Datatype type) {
    MPI_Aint lower, extent;
    MPI_Datatype resized;
    MPI_Type_get_true_extent(type, &lower, &extent);
    MPI_Type_create_resized(type, lower, extent + 8 * draw(0, 1), &resized);
    release(type);
    return resized;
}

#if MPI_VERSION >= 4
// The constructor for large counts, half of the time.
#define EITHER(narrow, wide) (draw(0, 1) ? (narrow) : (wide))
#else
#define EITHER(narrow, wide) (narrow)
#endif

static MPI_Datatype random_type(int depth) {
    MPI_Datatype made, types[MOST];
    if (depth == 0) {
        MPI_Datatype named[] = {MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_SHORT_INT, MPI_DOUBLE_INT, MPI_2INT, MPI_INT};
        int pick = draw(0, 6);
        if (pick == 6) MPI_Type_create_f90_real(10, MPI_UNDEFINED, &named[6]);
        return named[pick];
    }
    MPI_Datatype old = random_type(depth - 1);
    MPI_Aint lower, extent, bytes[MOST];
    MPI_Type_get_extent(old, &lower, &extent);
    int count = draw(1, MOST), len = draw(1, 3), gap = draw(0, 1), turn = draw(0, count - 1);
    int stride = (len + gap) * (draw(0, 3) ? 1 : -1), order = draw(0, 1) ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    int lens[MOST], at[MOST], sizes[MOST], starts[MOST], parts[MOST], ways[MOST], blocks[MOST], grid[MOST];
    MPI_Count wide_lens[MOST], wide_at[MOST], wide_bytes[MOST], wide_sizes[MOST], wide_starts[MOST], wide_parts[MOST];
    int processes = 1, axes = count < 3 ? count : 3;
    for (int i = 0; i < count; i++) {
        wide_lens[i] = lens[i] = gap && i > 0 ? draw(0, len) : len;
        wide_at[i] = at[i] = ((i + turn) % count - 1) * (len + gap);
        wide_bytes[i] = bytes[i] = at[i] * extent;
        wide_sizes[i] = sizes[i] = draw(2, 5);
        wide_starts[i] = starts[i] = draw(0, sizes[i] - 1);
        wide_parts[i] = parts[i] = draw(1, sizes[i] - starts[i]);
        ways[i] = (int[]){MPI_DISTRIBUTE_NONE, MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC}[draw(0, 2)];
        grid[i] = ways[i] == MPI_DISTRIBUTE_NONE ? 1 : 2;
        blocks[i] = ways[i] == MPI_DISTRIBUTE_CYCLIC && sizes[i] > 2 && draw(0, 1) ? 2 : MPI_DISTRIBUTE_DFLT_DARG;
        if (i < axes) processes *= grid[i];
    }
    (void)wide_lens, (void)wide_at, (void)wide_bytes, (void)wide_sizes, (void)wide_starts, (void)wide_parts;
    int process = draw(0, processes - 1);
    switch (draw(0, 10)) {
    case 0: MPI_Type_dup(old, &made); break;
    case 1: EITHER(MPI_Type_contiguous(count, old, &made), MPI_Type_contiguous_c(count, old, &made)); break;
    case 2:
        EITHER(MPI_Type_vector(count * 3, len, stride, old, &made), MPI_Type_vector_c(count * 3, len, stride, old, &made));
        break;
    case 3:
        EITHER(MPI_Type_create_hvector(count, len, stride * extent, old, &made),
               MPI_Type_create_hvector_c(count, len, stride * extent, old, &made));
        break;
    case 4:
        EITHER(MPI_Type_indexed(count, lens, at, old, &made), MPI_Type_indexed_c(count, wide_lens, wide_at, old, &made));
        break;
    case 5:
        EITHER(MPI_Type_create_hindexed(count, lens, bytes, old, &made),
               MPI_Type_create_hindexed_c(count, wide_lens, wide_bytes, old, &made));
        break;
    case 6:
        EITHER(MPI_Type_create_indexed_block(count, len, at, old, &made),
               MPI_Type_create_indexed_block_c(count, len, wide_at, old, &made));
        break;
    case 7:
        EITHER(MPI_Type_create_hindexed_block(count, len, bytes, old, &made),
               MPI_Type_create_hindexed_block_c(count, len, wide_bytes, old, &made));
        break;
    case 8:
        EITHER(MPI_Type_create_subarray(axes, sizes, parts, starts, order, old, &made),
               MPI_Type_create_subarray_c(axes, wide_sizes, wide_parts, wide_starts, order, old, &made));
        break;
    case 9:
        EITHER(MPI_Type_create_darray(processes, process, axes, sizes, ways, blocks, grid, order, old, &made),
               MPI_Type_create_darray_c(processes, process, axes, wide_sizes, ways, blocks, grid, order, old, &made));
        break;
    default: {
        MPI_Aint end = 0;
        for (int i = 0; i < count; i++) {
            types[i] = i % 2 ? random_type(depth - 1) : old;
            MPI_Type_get_extent(types[i], &lower, &extent);
            wide_bytes[i] = bytes[i] = end - lower;
            end += lens[i] * extent + 8 * gap;
        }
        EITHER(MPI_Type_create_struct(count, lens, bytes, types, &made),
               MPI_Type_create_struct_c(count, wide_lens, wide_bytes, types, &made));
        for (int i = 1; i < count; i += 2) release(types[i]);
    }
    }
    release(old);
    return bounded(made);
}

static void check(MPI_Datatype type, int count, int round) {
    int size, position = 0, next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks, root = round % ranks;
    MPI_Type_size(type, &size);
    MPI_Aint span = reach(type, count);
    if (span > HALF || (long)size * count > LONGEST) return;
    int len = size * count;
    char *from = source + HALF, *to = target + HALF;
    MPI_Pack(from, count, type, packed, LONGEST, &position, WORLD);
    memset(expected + HALF - span, 0, 2 * span);
    position = 0;
    MPI_Unpack(packed, len, &position, expected + HALF, count, type, WORLD);

    MPI_Sendrecv(from, count, type, next, 0, received, len, MPI_PACKED, last, 0, WORLD, MPI_STATUS_IGNORE);
    REQUIRE(memcmp(received, packed, len) == 0);

    // The datatype is freed before its receive can end, and its elements are given by their addresses.
    MPI_Datatype absolute;
    MPI_Request request;
    MPI_Aint address;
    memset(to - span, 0, 2 * span);
    MPI_Get_address(to, &address);
    MPI_Type_create_hindexed(1, &count, &address, type, &absolute);
    MPI_Type_commit(&absolute);
    MPI_Irecv(MPI_BOTTOM, 1, absolute, last, 1, WORLD, &request);
    MPI_Type_free(&absolute);
    MPI_Send(packed, len, MPI_PACKED, next, 1, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    REQUIRE(memcmp(to - span, expected + HALF - span, 2 * span) == 0);

    memset(to - span, 0, 2 * span);
    MPI_Bcast(rank == root ? from : to, count, type, root, WORLD);
    REQUIRE(rank == root || memcmp(to - span, expected + HALF - span, 2 * span) == 0);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    REQUIRE(argc == 2);
    for (int i = 0; i < 2 * HALF; i++) source[i] = (char)draw(1, 255);
    for (int round = 0; round < atoi(argv[1]); round++) {
        state = round;
        MPI_Datatype type = random_type(round % 4);
        if (is_derived(type)) MPI_Type_commit(&type);
        check(type, 1, round);
        check(type, draw(0, 7) ? draw(2, 20) : draw(500, 4000), round);
        release(type);
    }
    if (rank == 0) puts("all passed");
    MPI_Finalize();
    return 0;
}
