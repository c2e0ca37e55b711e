#define _GNU_SOURCE
#include "check.h"

#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

void check_equal(long long actual, long long expected, const char *what, const char *file, int line)
{
    if (actual == expected)
        return;
    fprintf(stderr, "%s:%d: %s is %lld (%#llx), not %lld. %s\n", file, line, what, actual, actual, expected,
            last_error());
    _exit(1);
}

static char pattern(size_t position, unsigned seed)
{
    return (char)((position + seed) * 2654435761u >> 13);
}

char *patterned(size_t len, unsigned seed)
{
    char *bytes = malloc(len + 1);
    for (size_t i = 0; i < len; i++)
        bytes[i] = pattern(i, seed);
    return bytes;
}

bool has_pattern(const char *bytes, size_t len, unsigned seed)
{
    for (size_t i = 0; i < len; i++)
        if (bytes[i] != pattern(i, seed))
            return false;
    return true;
}

long work_requests(void)
{
    long (*count)(const char *) = dlsym(RTLD_DEFAULT, "card_count");
    return count ? count("work_requests") : 0;
}

int main(int argc, char **argv)
{
    EQUAL(argc, 2);
    void (*test)(void) = dlsym(RTLD_DEFAULT, argv[1]);
    CHECK(test);
    test();
    tear_down();
}
