// Asynchronous events that Soft-RoCE does not raise.
//
// A context's descriptor is replaced by an epoll set, of Soft-RoCE's descriptor and a timer for the bench's events.
#include "card.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

static struct source {
    struct source *next;
    struct ibv_context *context;
    int rxe_events, timer;
} *sources;

// Soonest first.
static struct pending {
    struct pending *next;
    struct ibv_context *context;
    struct ibv_async_event event;
    long due_ms;
} *pending;

long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static struct source **source_of(struct ibv_context *context) {
    struct source **link = &sources;
    while ((*link)->context != context) link = &(*link)->next;
    return link;
}

static struct pending **first_of(struct ibv_context *context) {
    struct pending **link = &pending;
    while (*link && (*link)->context != context) link = &(*link)->next;
    return link;
}

static void set_timer(struct ibv_context *context) {
    struct pending *first = *first_of(context);
    long due_ms = first ? first->due_ms : 0;
    struct itimerspec when = {.it_value = {due_ms / 1000, due_ms % 1000 * 1000000}};
    timerfd_settime((*source_of(context))->timer, TFD_TIMER_ABSTIME, &when, NULL);
}

static void drop(struct pending **link) {
    struct pending *dropped = *link;
    *link = dropped->next;
    set_timer(dropped->context);
    free(dropped);
}

void raise_at(long due_ms, struct ibv_context *context, struct ibv_async_event event) {
    struct pending **link = &pending, *raised = malloc(sizeof *raised);
    while (*link && (*link)->due_ms <= due_ms) link = &(*link)->next;
    *raised = (struct pending){*link, context, event, due_ms};
    *link = raised;
    set_timer(context);
}

void cancel_events(struct ibv_qp *qp) {
    for (struct pending **link = &pending; *link; link = &(*link)->next) {
        if ((*link)->event.element.qp == qp) return drop(link);
    }
}

void card_raise(enum ibv_event_type port_event) {
    pthread_mutex_lock(&lock);
    for (struct source *source = sources; source; source = source->next) {
        raise_at(now_ms(), source->context, (struct ibv_async_event){.element.port_num = 1, .event_type = port_event});
    }
    pthread_mutex_unlock(&lock);
}

void adopt_events(struct ibv_context *context) {
    struct source *source = malloc(sizeof *source);
    pthread_mutex_lock(&lock);
    *source = (struct source){sources, context, context->async_fd, timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)};
    sources = source;
    pthread_mutex_unlock(&lock);
    fcntl(source->rxe_events, F_SETFL, O_NONBLOCK);
    context->async_fd = epoll_create1(EPOLL_CLOEXEC);
    epoll_ctl(context->async_fd, EPOLL_CTL_ADD, source->rxe_events, &(struct epoll_event){.events = EPOLLIN});
    epoll_ctl(context->async_fd, EPOLL_CTL_ADD, source->timer, &(struct epoll_event){.events = EPOLLIN});
}

void swap_descriptors(struct ibv_context *context) {
    struct source *source = *source_of(context);
    int other = source->rxe_events;
    source->rxe_events = context->async_fd;
    context->async_fd = other;
}

void release_events(struct ibv_context *context) {
    pthread_mutex_lock(&lock);
    while (*first_of(context)) drop(first_of(context));
    struct source **link = source_of(context), *source = *link;
    *link = source->next;
    pthread_mutex_unlock(&lock);
    close(context->async_fd);
    close(source->timer);
    context->async_fd = source->rxe_events;
    free(source);
}

static bool next_event(struct ibv_context *context, struct ibv_async_event *event) {
    pthread_mutex_lock(&lock);
    struct pending **first = first_of(context);
    bool found = *first && (*first)->due_ms <= now_ms();
    if (found) {
        *event = (*first)->event;
        drop(first);
    }
    pthread_mutex_unlock(&lock);
    return found || WITH_RXE_EVENTS(context, REAL(ibv_get_async_event)(context, event)) == 0;
}

EXPORT int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    while (!next_event(context, event)) {
        if (fcntl(context->async_fd, F_GETFL) & O_NONBLOCK) {
            errno = EAGAIN;
            return -1;
        }
        poll(&(struct pollfd){.fd = context->async_fd, .events = POLLIN}, 1, -1);
    }
    return 0;
}

// Destroying a queue pair waits until as many events are acknowledged as the kernel raised, and no more.
EXPORT void ibv_ack_async_event(struct ibv_async_event *event) {
    if (event->event_type != IBV_EVENT_QP_LAST_WQE_REACHED || !card.last_wqe) REAL(ibv_ack_async_event)(event);
}
