// The cards, as rdma-core 44 and Linux 6.1 drive them, and the choice among them by TEST_CARD.
#include "card.h"

#include <stdio.h>

struct traits card;
struct counts counts;

static const char SOFT_ROCE[] =
    "rc=1,max_inline=512,max_qp=1048576,max_qp_wr=1048576,max_sge=32,max_cqe=4194303,max_qp_rd_atom=128,"
    "max_srq_wr=1048576,atomics=1,resize_cq=1,windows=2,max_window=0x7fffffffffffffff,"
    "max_registration=0x7fffffffffffffff,copy_on_fork=1,query_gid_ex=1";

// How each differs from Soft-RoCE.
static const struct {
    const char *name, *traits;
} PROFILES[] = {
    {"rxe", ""},
    {"mlx5", "max_qp_wr=32768,max_sge=30,max_qp_rd_atom=16,max_srq_wr=32767,max_window=0x80000000,"
             "with_inv_flag=1,last_wqe=1,late_ms=20"},
    {"vf", "mlx5,infiniband=1,grh_required=1,limited_pkey=1"},
    {"irdma", "max_inline=101,max_qp_wr=4063,max_sge=13,max_srq_wr=0,atomics=0,windows=1,stale_psn=1"},
    {"bnxt_re", "max_inline=96,max_sge=6,max_qp_rd_atom=126,atomics=0,resize_cq=0,refuses_windows=1"},
    {"hns", "max_inline=32,max_qp_wr=32768,resize_cq=0,windows=1,last_wqe=1"},
    {"hfi1", "infiniband=1,ignores_inline=1,max_qp=16384,max_qp_wr=16383,max_qp_rd_atom=16,windows=0,last_wqe=1"},
    {"efa", "rc=0,transport=4,max_inline=32,max_sge=2,max_qp_rd_atom=0,max_srq_wr=0,atomics=0,resize_cq=0,windows=0"},
};

static _Noreturn void unknown(const char *kind, const char *name) {
    fprintf(stderr, "the bench of cards has no %s '%s'\n", kind, name);
    abort();
}

static void set_trait(const char *name, long value) {
#define SET(trait)                                                                                                     \
    if (strcmp(name, #trait) == 0) {                                                                                   \
        card.trait = value;                                                                                            \
        return;                                                                                                        \
    }
    TRAITS(SET)
    unknown("trait", name);
}

static void set_profile(const char *name) {
    for (size_t i = 0; i < sizeof PROFILES / sizeof *PROFILES; i++) {
        if (strcmp(name, PROFILES[i].name) == 0) {
            card_set(PROFILES[i].traits);
            return;
        }
    }
    unknown("profile", name);
}

// Takes profiles and assignments, as in "mlx5,max_cqe=256".
void card_set(const char *traits) {
    char *copy = strdup(traits), *rest;
    for (char *item = strtok_r(copy, ", ", &rest); item; item = strtok_r(NULL, ", ", &rest)) {
        char *equals = strchr(item, '=');
        if (equals) {
            *equals = 0;
            set_trait(item, strtol(equals + 1, NULL, 0));
        } else {
            set_profile(item);
        }
    }
    free(copy);
}

long card_count(const char *name) {
#define GET(count)                                                                                                     \
    if (strcmp(name, #count) == 0) return counts.count;
    COUNTS(GET)
    unknown("count", name);
}

__attribute__((constructor)) static void choose(void) {
    card_set(SOFT_ROCE);
    card_set(getenv("TEST_CARD") ?: "rxe");
}
