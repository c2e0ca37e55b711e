/* Stands in for glibc's allocator, to count its calls. */
#include "check.h"

#include <errno.h>

/* Each is long enough for the rare steps too, such as returning credits. */
enum { WARM_UP_ROUNDS = 10000, ROUNDS = 10000 };

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static _Thread_local size_t allocations;

void *malloc(size_t size)
{
    allocations++;
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    allocations++;
    return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
    allocations++;
    return __libc_realloc(old, size);
}

int posix_memalign(void **memory, size_t alignment, size_t size)
{
    allocations++;
    *memory = __libc_memalign(alignment, size);
    return *memory ? 0 : ENOMEM;
}

void check_no_allocation(void (*round)(void))
{
    allocations = 0;
    for (int i = 0; i < WARM_UP_ROUNDS; i++)
        round();
    /* Connecting allocates, which shows that Hawser's calls are counted. */
    CHECK(allocations > 0);

    allocations = 0;
    for (int i = 0; i < ROUNDS; i++)
        round();
    EQUAL(allocations, 0);
}
