// Random datatypes, from every constructor.
#include "mix.h"

enum { MOST_BLOCKS = 5, DEEPEST = 3 };

static void append(Layout *layout, MPI_Aint offset, int bytes) {
    layout->offsets = realloc(layout->offsets, (layout->size + bytes) * sizeof *layout->offsets);
    for (int i = 0; i < bytes; i++) layout->offsets[layout->size++] = offset + i;
}

// Appends `count` items of `part`, the first of them at `offset`.
static void place(Layout *layout, const Layout *part, MPI_Aint offset, int count) {
    layout->offsets = realloc(layout->offsets, (layout->size + count * part->size + 1) * sizeof *layout->offsets);
    for (int item = 0; item < count; item++)
        for (int i = 0; i < part->size; i++)
            layout->offsets[layout->size++] = offset + item * part->extent + part->offsets[i];
}

static void resize(MPI_Datatype *type, MPI_Aint lower, MPI_Aint extent) {
    MPI_Datatype old = *type;
    MPI_Type_create_resized(old, lower, extent, type);
    MPI_Type_free(&old);
}

// Gives the type an extent under which its items do not overlap.
static Layout finished(Layout layout) {
    MPI_Aint lower, true_lower, true_extent;
    MPI_Type_get_extent(layout.type, &lower, &layout.extent);
    MPI_Type_get_true_extent(layout.type, &true_lower, &true_extent);
    if (true_extent > layout.extent) {
        layout.extent = (true_extent + 7) / 8 * 8;
        resize(&layout.type, true_lower, layout.extent);
    }
    return layout;
}

Layout leaf_layout(int kind) {
    Layout layout = {.type = (MPI_Datatype[]){MPI_BYTE, MPI_SHORT, MPI_INT, MPI_INT64_T, MPI_SHORT_INT, MPI_LONG_INT,
                                              MPI_DATATYPE_NULL}[kind]};
    if (layout.type == MPI_SHORT_INT) {
        append(&layout, 0, 2);
        append(&layout, 4, 4);
    } else if (layout.type == MPI_DATATYPE_NULL) {
        MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_CHAR, MPI_INT64_T},
                               &layout.type);
        append(&layout, 0, 1);
        append(&layout, 8, 8);
    } else {
        int size;
        MPI_Type_size(layout.type, &size);
        append(&layout, 0, size);
    }
    return finished(layout);
}

static Layout contiguous(Random *random, const Layout *part) {
    Layout layout = {0};
    int count = 1 + below(random, MOST_BLOCKS);
    MPI_Type_contiguous(count, part->type, &layout.type);
    place(&layout, part, 0, count);
    return layout;
}

// Open MPI takes a stride of one byte backwards for its default stride, so a backward one always has a gap.
static Layout vector(Random *random, const Layout *part) {
    Layout layout = {0};
    int count = 1 + below(random, MOST_BLOCKS), length = 1 + below(random, 3);
    int stride = one_in(random, 5) ? -length - 1 : length + below(random, 3);
    if (one_in(random, 2)) EITHER(random, Type_vector, count, length, stride, part->type, &layout.type);
    else EITHER(random, Type_create_hvector, count, length, stride * part->extent, part->type, &layout.type);
    for (int block = 0; block < count; block++) place(&layout, part, block * stride * part->extent, length);
    return layout;
}

// Its blocks may be in any order, and may leave no gap even so.
static Layout indexed(Random *random, const Layout *part) {
    Layout layout = {0};
    int count = 1 + below(random, MOST_BLOCKS), order[MOST_BLOCKS], lengths[MOST_BLOCKS], starts[MOST_BLOCKS];
    MPI_Aint offsets[MOST_BLOCKS];
    MPI_Datatype types[MOST_BLOCKS];
    int constructor = below(random, 5), first_length = 1 + below(random, 3), end = below(random, 2);
    bool uniform = constructor < 2, gaps = one_in(random, 2), ascending = one_in(random, 3);
    shuffle(random, order, count);
    for (int i = 0; i < count; i++) {
        int block = ascending ? i : order[i];
        lengths[block] = uniform || i == 0 ? first_length : below(random, 4);
        starts[block] = end;
        offsets[block] = end * part->extent;
        types[block] = part->type;
        end += lengths[block] + (gaps ? below(random, 3) : 0);
    }
    switch (constructor) {
    case 0: MPI_Type_create_indexed_block(count, first_length, starts, part->type, &layout.type); break;
    case 1: MPI_Type_create_hindexed_block(count, first_length, offsets, part->type, &layout.type); break;
    case 2: MPI_Type_indexed(count, lengths, starts, part->type, &layout.type); break;
    case 3: MPI_Type_create_hindexed(count, lengths, offsets, part->type, &layout.type); break;
    default: MPI_Type_create_struct(count, lengths, offsets, types, &layout.type);
    }
    for (int block = 0; block < count; block++) place(&layout, part, offsets[block], lengths[block]);
    return layout;
}

// Two dimensions, the slower first.
static Layout subarray(Random *random, const Layout *part) {
    Layout layout = {0};
    int sizes[2], lengths[2], starts[2];
    for (int i = 0; i < 2; i++) {
        sizes[i] = 1 + below(random, 4);
        lengths[i] = 1 + below(random, sizes[i]);
        starts[i] = below(random, sizes[i] - lengths[i] + 1);
    }
    if (one_in(random, 2)) {
        MPI_Type_create_subarray(2, sizes, lengths, starts, MPI_ORDER_C, part->type, &layout.type);
    } else {
        MPI_Type_create_subarray(2, (int[]){sizes[1], sizes[0]}, (int[]){lengths[1], lengths[0]},
                                 (int[]){starts[1], starts[0]}, MPI_ORDER_FORTRAN, part->type, &layout.type);
    }
    for (int row = starts[0]; row < starts[0] + lengths[0]; row++)
        place(&layout, part, (row * sizes[1] + starts[1]) * part->extent, lengths[1]);
    return layout;
}

// The share of one of 2 x 2 processes: rows in blocks, columns in cycles.
static Layout darray(Random *random, const Layout *part) {
    Layout layout = {0};
    int rows = 2 + below(random, 3), columns = 3 + below(random, 4), cycle = 1 + below(random, 2);
    int process = below(random, 4), rows_each = (rows + 1) / 2;
    MPI_Type_create_darray(4, process, 2, (int[]){rows, columns}, (int[]){MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC},
                           (int[]){MPI_DISTRIBUTE_DFLT_DARG, cycle}, (int[]){2, 2}, MPI_ORDER_C, part->type,
                           &layout.type);
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++)
            if (row / rows_each == process / 2 && column / cycle % 2 == process % 2)
                place(&layout, part, (row * columns + column) * part->extent, 1);
    return layout;
}

// A matrix by columns, whose type has a smaller extent than its data.
static Layout transposed(Random *random, const Layout *part) {
    Layout layout = {0};
    int rows = 2 + below(random, 3), columns = 2 + below(random, 3);
    MPI_Datatype column;
    MPI_Type_vector(rows, 1, columns, part->type, &column);
    resize(&column, 0, part->extent);
    MPI_Type_contiguous(columns, column, &layout.type);
    MPI_Type_free(&column);
    for (int i = 0; i < rows * columns; i++) place(&layout, part, (i % rows * columns + i / rows) * part->extent, 1);
    return layout;
}

static Layout alias(Random *random, const Layout *part) {
    Layout layout = {0};
    if (one_in(random, 2)) MPI_Type_dup(part->type, &layout.type);
    else MPI_Type_create_resized(part->type, -8 * below(random, 2), part->extent + 8 * below(random, 3), &layout.type);
    place(&layout, part, 0, 1);
    return layout;
}

Layout random_layout(Random *random, int leaf_kind) {
    static Layout (*const CONSTRUCTORS[])(Random *, const Layout *) = {contiguous, vector, indexed,    indexed,
                                                                       subarray,   darray, transposed, alias};
    Layout layout = leaf_layout(leaf_kind);
    for (int depth = one_in(random, 2) ? 0 : 1 + below(random, DEEPEST); depth > 0; depth--) {
        Layout part = layout;
        layout = finished(CONSTRUCTORS[below(random, LENGTH(CONSTRUCTORS))](random, &part));
        free_layout(&part);
    }
    MPI_Type_commit(&layout.type);
    return layout;
}

void free_layout(Layout *layout) {
    const MPI_Datatype named[] = {MPI_BYTE, MPI_SHORT, MPI_INT, MPI_INT64_T, MPI_SHORT_INT, MPI_LONG_INT};
    bool derived = true;
    for (int i = 0; i < LENGTH(named); i++) derived &= layout->type != named[i];
    if (derived) MPI_Type_free(&layout->type);
    free(layout->offsets);
}
