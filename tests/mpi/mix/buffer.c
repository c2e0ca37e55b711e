// Messages in memory: what they hold, and where.
#include "mix.h"

enum { GUARD = 0xa5, MARGIN = 64 };

// The pattern repeats at no power of two, so a misplaced piece shows.
static unsigned char byte_of(uint64_t seed, int at) { return seed + at % 251 + at / 65521; }

static Layout senders_layout(Content content) { return random_layout(&(Random){content.seed}, content.leaf_kind); }

// Every order of magnitude is as likely as another, and lengths near a power of two are common.
Content random_content(Random *plan, int most_bytes) {
    Content content = {.seed = draw(plan), .leaf_kind = below(plan, LEAF_KINDS)};
    int power = 1 << below(plan, one_in(plan, 12) ? 22 : 16);
    int wanted = one_in(plan, 2) ? below(plan, power) : power + 8 - below(plan, power < 64 ? 8 : 72);
#if defined MPICH_NUMVERSION || defined MPI_ABI_VERSION
    // MPICH fails a message whose fragments end inside an element.
    if (content.leaf_kind >= FIRST_MIXED_LEAF) wanted %= 4096;
#endif
    Layout layout = senders_layout(content);
    content.size = (wanted < most_bytes ? wanted : most_bytes) / layout.size * layout.size;
    free_layout(&layout);
    return content;
}

static Buffer *allocate(Content content, Layout layout, int count) {
    MPI_Aint lowest = 0, highest = 0;
    for (int i = 0; i < layout.size; i++) {
        if (layout.offsets[i] < lowest) lowest = layout.offsets[i];
        if (layout.offsets[i] > highest) highest = layout.offsets[i];
    }
    MPI_Aint before = MARGIN + (-lowest + 7) / 8 * 8;
    Buffer *buffer = malloc(sizeof *buffer);
    *buffer = (Buffer){.count = count, .type = layout.type, .content = content, .layout = layout};
    buffer->memory_size = before + count * layout.extent + highest + MARGIN;
    buffer->memory = malloc(buffer->memory_size);
    REQUIRE(buffer->memory);
    buffer->address = buffer->origin = buffer->memory + before;
    return buffer;
}

// At times, describes the same memory by absolute addresses, or by a datatype that can be freed early.
static Buffer *redescribed(Buffer *buffer, Random *random) {
    if (one_in(random, 10)) {
        MPI_Aint absolute;
        MPI_Get_address(buffer->origin, &absolute);
        MPI_Type_create_hindexed(1, &buffer->count, &absolute, buffer->layout.type, &buffer->type);
        MPI_Type_commit(&buffer->type);
        buffer->address = MPI_BOTTOM;
        buffer->count = 1;
    } else if (one_in(random, 5)) {
        MPI_Type_dup(buffer->layout.type, &buffer->type);
    }
    return buffer;
}

// Writes what the buffer's memory holds when the message is in it.
static void paint(const Buffer *buffer, unsigned char *memory) {
    const Layout *layout = &buffer->layout;
    memset(memory, GUARD, buffer->memory_size);
    unsigned char *item = memory + (buffer->origin - buffer->memory);
    for (int at = 0; at < buffer->content.size; item += layout->extent)
        for (int i = 0; i < layout->size && at < buffer->content.size; i++, at++)
            item[layout->offsets[i]] = byte_of(buffer->content.seed, at);
}

void refill(Buffer *buffer, uint64_t seed) {
    buffer->content.seed = seed;
    paint(buffer, buffer->memory);
}

void blank(Buffer *buffer, uint64_t seed) {
    buffer->content.seed = seed;
    memset(buffer->memory, GUARD, buffer->memory_size);
}

Buffer *outgoing(Content content) {
    Layout layout = senders_layout(content);
    Buffer *buffer = redescribed(allocate(content, layout, content.size / layout.size), &(Random){~content.seed});
    refill(buffer, content.seed);
    return buffer;
}

Buffer *incoming(Content content, Random *random) {
    Layout layout = random_layout(random, content.leaf_kind);
    int count = (content.size + layout.size - 1) / layout.size + (one_in(random, 3) ? below(random, 9) : 0);
    Buffer *buffer = redescribed(allocate(content, layout, count), random);
    blank(buffer, content.seed);
    return buffer;
}

Buffer *plain_bytes(Content content) {
    Buffer *buffer = allocate(content, leaf_layout(BYTE_LEAF), content.size);
    blank(buffer, content.seed);
    return buffer;
}

void verify(const Buffer *buffer) {
    unsigned char *expected = malloc(buffer->memory_size);
    paint(buffer, expected);
    bool intact = memcmp(expected, buffer->memory, buffer->memory_size) == 0;
    if (!intact) {
        size_t at = 0;
        while (expected[at] == buffer->memory[at]) at++;
        fprintf(stderr, "a message of %d bytes, in items of %d with extent %ld, has %#x for %#x at offset %ld\n",
                buffer->content.size, buffer->layout.size, (long)buffer->layout.extent, buffer->memory[at],
                expected[at], (long)(buffer->memory + at - buffer->origin));
    }
    REQUIRE(intact);
    free(expected);
}

void verify_length(const Buffer *buffer, const MPI_Status *status) {
    int size = buffer->content.size, item = buffer->layout.size;
    REQUIRE(count_of(status, buffer->layout.type) == (size % item ? MPI_UNDEFINED : size / item));
    REQUIRE(count_of(status, MPI_BYTE) == size);
}

void forget_type(Buffer *buffer) {
    if (buffer->type != buffer->layout.type) MPI_Type_free(&buffer->type);
    buffer->type = buffer->layout.type;
}

// A send that was called complete too early would deliver the zeros.
void release(Buffer *buffer) {
    explicit_bzero(buffer->memory, buffer->memory_size);
    forget_type(buffer);
    free_layout(&buffer->layout);
    free(buffer->memory);
    free(buffer);
}
