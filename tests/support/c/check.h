/* What the C test programs share. A case is a function named test_*, and a failed check ends the process. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define PATIENCE_MS 30000
#define LONG_LEN (3 * 1024 * 1024 + 5) /* long enough for a rendezvous on every link */
#define CONTEXT(n) ((void *)(uintptr_t)(n))

#define EQUAL(actual, expected) check_equal((long long)(actual), (long long)(expected), #actual, __FILE__, __LINE__)
#define OK(call) EQUAL(call, 0)
#define CHECK(condition) EQUAL(!!(condition), true)
void check_equal(long long actual, long long expected, const char *what, const char *file, int line);

/* Bytes that depend on their position and on `seed`. */
char *patterned(size_t len, unsigned seed);
bool has_pattern(const char *bytes, size_t len, unsigned seed);

/* These repeat `round`, which must not wait, and check what it costs the calling thread. */
void check_no_allocation(void (*round)(void));
void check_no_system_call(void (*round)(void));

/* What this process has posted on the bench of cards, or 0 without that. */
long work_requests(void);

/* Each program defines these two. The first runs after the case, and the second explains a failed check. */
void tear_down(void);
const char *last_error(void);
