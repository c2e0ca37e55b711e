// How the bench gets between a program and libibverbs, and what it says of a device.
#include "card.h"

#include <dlfcn.h>

#define LIBIBVERBS "libibverbs.so.1"
#define LOWER(value, limit) ((value) = (value) < (limit) ? (value) : (limit))

struct ibv_context_ops rxe;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

typedef void *open_library(const char *, int);

static open_library *real_dlopen(void) { return (open_library *)dlsym(RTLD_NEXT, "dlopen"); }

void *real_function(const char *name) {
    static void *_Atomic library;
    if (!library) library = real_dlopen()(LIBIBVERBS, RTLD_LAZY);
    return dlsym(library, name);
}

__attribute__((noinline)) static const char *own_path(void) {
    Dl_info own;
    dladdr(own_path, &own);
    return own.dli_fname;
}

// Hawser looks its calls up in the handle of libibverbs, which preloading alone does not affect. So it is given the
// bench's handle, where a lookup that fails goes on to libibverbs. The call is a tail call, since dlopen searches the
// paths of its caller.
EXPORT void *dlopen(const char *path, int flags) {
    return real_dlopen()(path && strcmp(path, LIBIBVERBS) == 0 ? own_path() : path, flags);
}

EXPORT struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = REAL(ibv_get_device_list)(count);
    for (struct ibv_device **device = list; device && *device; device++) (*device)->transport_type = card.transport;
    return list;
}

static void describe(struct ibv_device_attr *device) {
    LOWER(device->max_qp, card.max_qp);
    LOWER(device->max_qp_wr, card.max_qp_wr);
    LOWER(device->max_sge, card.max_sge);
    LOWER(device->max_sge_rd, card.max_sge);
    LOWER(device->max_cqe, card.max_cqe);
    LOWER(device->max_qp_rd_atom, card.max_qp_rd_atom);
    LOWER(device->max_qp_init_rd_atom, card.max_qp_rd_atom);
    LOWER(device->max_srq_wr, card.max_srq_wr);
    // Soft-RoCE's own would tell Hawser not to wait for the event, and not to try windows.
    if (card.last_wqe || card.refuses_windows) device->vendor_id = 0;
    if (!card.max_srq_wr) device->max_srq = device->max_srq_sge = 0;
    if (!card.atomics) device->atomic_cap = IBV_ATOMIC_NONE;
    if (card.windows < 2) device->device_cap_flags &= ~(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
    if (card.windows < 1) {
        device->device_cap_flags &= ~IBV_DEVICE_MEM_WINDOW;
        device->max_mw = 0;
    }
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device) {
    int error = REAL(ibv_query_device)(context, device);
    if (!error) describe(device);
    return error;
}

static __typeof__(((struct verbs_context *)0)->query_device_ex) rxe_query_device_ex;

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *device, size_t size) {
    int error = rxe_query_device_ex(context, input, device, size);
    if (!error) describe(&device->orig_attr);
    return error;
}

// The calls that verbs.h makes inline go through the context, so they are replaced there.
EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (!context) return NULL;
    rxe = context->ops;
    rxe_query_device_ex = verbs_get_ctx(context)->query_device_ex;
    verbs_get_ctx(context)->query_device_ex = query_device_ex;
    adopt_ports(context);
    adopt_queues(context);
    adopt_memory(context);
    adopt_events(context);
    return context;
}

EXPORT int ibv_close_device(struct ibv_context *context) {
    release_events(context);
    return REAL(ibv_close_device)(context);
}

// As in libibverbs, it is too late once memory has been registered.
EXPORT int ibv_fork_init(void) {
    if (!card.copy_on_fork && !counts.fork_inits && counts.registrations) return refuse(EINVAL);
    counts.fork_inits++;
    return 0;
}

EXPORT enum ibv_fork_status ibv_is_fork_initialized(void) {
    if (card.copy_on_fork) return IBV_FORK_UNNEEDED;
    return counts.fork_inits ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}
