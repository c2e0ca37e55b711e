/* A plain librdmacm peer that knows nothing of Hawser. It reports each step of one connection on a line.
 *
 *     plain connect|accept|reject IP PORT PRIVATE_DATA_IN_HEX
 *
 * It allows 2 incoming reads and 8 outgoing ones. Once connected it writes nothing to its peer, which succeeds only
 * if the two queue pairs agree on their path and packet numbers, and then waits to be disconnected. */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(call) ((call) < 0 ? (perror(#call), exit(1)) : (void)0)

enum { DEADLINE_SECONDS = 60, RESOLVE_MILLISECONDS = 10000, READS_IN = 2, READS_OUT = 8 };

static void report(const char *step, const struct rdma_cm_event *event) {
    const struct rdma_conn_param *peer = &event->param.conn;
    printf("%s status=%d in=%d out=%d local=%d remote=%d data=", step, event->status, peer->responder_resources,
           peer->initiator_depth, ntohs(rdma_get_src_port(event->id)), ntohs(rdma_get_dst_port(event->id)));
    for (int i = 0; i < peer->private_data_len; i++) printf("%02x", ((const uint8_t *)peer->private_data)[i]);
    putchar('\n');
}

static void create_queue_pair(struct rdma_cm_id *id) {
    struct ibv_qp_init_attr attributes = {.qp_type = IBV_QPT_RC, .cap = {4, 4, 1, 1, 0}};
    MUST(rdma_create_qp(id, NULL, &attributes));
}

static void write_nothing(struct rdma_cm_id *id) {
    struct ibv_wc completion;
    MUST(rdma_post_writev(id, NULL, NULL, 0, IBV_SEND_SIGNALED, 0, 0));
    MUST(rdma_get_send_comp(id, &completion));
    printf("wrote status=%d\n", completion.status);
}

int main(int argc, char **argv) {
    uint8_t data[UINT8_MAX];
    struct sockaddr_in address = {.sin_family = AF_INET};
    if (argc != 5 || inet_pton(AF_INET, argv[2], &address.sin_addr) != 1 || strlen(argv[4]) > 2 * sizeof data) {
        fputs("usage: plain connect|accept|reject IP PORT PRIVATE_DATA_IN_HEX\n", stderr);
        return 2;
    }
    address.sin_port = htons(atoi(argv[3]));
    struct rdma_conn_param own = {.private_data = data, .private_data_len = strlen(argv[4]) / 2, .retry_count = 7,
                                  .responder_resources = READS_IN, .initiator_depth = READS_OUT};
    for (int i = 0; i < own.private_data_len; i++) sscanf(argv[4] + 2 * i, "%2hhx", &data[i]);
    setlinebuf(stdout);
    alarm(DEADLINE_SECONDS);

    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *first;
    MUST(channel ? rdma_create_id(channel, &first, NULL, RDMA_PS_TCP) : -1);
    if (strcmp(argv[1], "connect") == 0) {
        MUST(rdma_resolve_addr(first, NULL, (struct sockaddr *)&address, RESOLVE_MILLISECONDS));
    } else {
        MUST(rdma_bind_addr(first, (struct sockaddr *)&address));
        MUST(rdma_listen(first, 1));
        printf("listening local=%d\n", ntohs(rdma_get_src_port(first)));
    }

    for (struct rdma_cm_event *event;; rdma_ack_cm_event(event)) {
        MUST(rdma_get_cm_event(channel, &event));
        switch (event->event) {
        case RDMA_CM_EVENT_ADDR_RESOLVED:
            MUST(rdma_resolve_route(event->id, RESOLVE_MILLISECONDS));
            break;
        case RDMA_CM_EVENT_ROUTE_RESOLVED:
            create_queue_pair(event->id);
            MUST(rdma_connect(event->id, &own));
            break;
        case RDMA_CM_EVENT_CONNECT_REQUEST:
            report("request", event);
            if (strcmp(argv[1], "reject") == 0) {
                MUST(rdma_reject(event->id, data, own.private_data_len));
                return 0;
            }
            create_queue_pair(event->id);
            if (own.initiator_depth > event->param.conn.initiator_depth)
                own.initiator_depth = event->param.conn.initiator_depth;
            MUST(rdma_accept(event->id, &own));
            break;
        case RDMA_CM_EVENT_ESTABLISHED:
            report("established", event);
            write_nothing(event->id);
            break;
        case RDMA_CM_EVENT_REJECTED:
            report("rejected", event);
            return 0;
        case RDMA_CM_EVENT_DISCONNECTED:
            report("disconnected", event);
            return 0;
        default:
            report(rdma_event_str(event->event), event);
            return 1;
        }
    }
}
