/* Connects two DAT endpoints, writes to the other's memory, and says so with a message.
 *
 *     cc -o dat_rdma dat_rdma.c -ldat2
 *     hawser run -- ./dat_rdma hawser-shm
 *
 * Nothing here is Hawser's own: the adapter may be any that dat.conf names. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <dat2/udat.h>

#define TEN_SECONDS 10000000
#define CHECK(call) check(call, #call)

/* One end of the connection. A real program would have each in a process of its own. */
struct side {
    DAT_EVD_HANDLE evd;
    DAT_EP_HANDLE ep;
    DAT_LMR_HANDLE lmr;
    DAT_LMR_TRIPLET local;
    DAT_RMR_TRIPLET remote;
    char memory[64];
};

static void check(DAT_RETURN status, const char *call)
{
    const char *type = "", *subtype = "";
    if (status != DAT_SUCCESS) {
        dat_strerror(status, &type, &subtype);
        fprintf(stderr, "%s: %s %s\n", call, type, subtype);
        exit(1);
    }
}

static DAT_EVENT_DATA expect(DAT_EVD_HANDLE evd, DAT_EVENT_NUMBER wanted)
{
    DAT_EVENT event;
    DAT_COUNT more;
    CHECK(dat_evd_wait(evd, TEN_SECONDS, 1, &event, &more));
    if (event.event_number != wanted ||
        (wanted == DAT_DTO_COMPLETION_EVENT && event.event_data.dto_completion_event_data.status != DAT_DTO_SUCCESS)) {
        fprintf(stderr, "got event %#x, not a successful %#x\n", event.event_number, wanted);
        exit(1);
    }
    return event.event_data;
}

static void open_side(struct side *side, DAT_IA_HANDLE ia, DAT_PZ_HANDLE pz)
{
    DAT_REGION_DESCRIPTION region = {.for_va = side->memory};
    DAT_EVD_FLAGS streams = DAT_EVD_CR_FLAG | DAT_EVD_CONNECTION_FLAG | DAT_EVD_DTO_FLAG;
    CHECK(dat_evd_create(ia, 8, DAT_HANDLE_NULL, streams, &side->evd));
    CHECK(dat_ep_create(ia, pz, side->evd, side->evd, side->evd, NULL, &side->ep));
    CHECK(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, region, sizeof side->memory, pz, DAT_MEM_PRIV_ALL_FLAG,
                         DAT_VA_TYPE_VA, &side->lmr, &side->local.lmr_context, &side->remote.rmr_context, NULL, NULL));
    side->local.virtual_address = side->remote.virtual_address = (uintptr_t)side->memory;
    side->local.segment_length = side->remote.segment_length = sizeof side->memory;
}

static void close_side(struct side *side)
{
    CHECK(dat_ep_free(side->ep));
    CHECK(dat_lmr_free(side->lmr));
    CHECK(dat_evd_free(side->evd));
}

int main(int argc, char **argv)
{
    struct side client = {.memory = "written from afar"}, server = {0};
    DAT_EVD_HANDLE async_evd = DAT_HANDLE_NULL;
    DAT_DTO_COOKIE cookie = {.as_64 = 0};
    DAT_IA_HANDLE ia;
    DAT_IA_ATTR attributes;
    DAT_PZ_HANDLE pz;
    DAT_PSP_HANDLE psp;
    DAT_CONN_QUAL qualifier;
    DAT_RMR_TRIPLET target;

    CHECK(dat_ia_open(argc > 1 ? argv[1] : "hawser-shm", 8, &async_evd, &ia));
    CHECK(dat_ia_query(ia, NULL, DAT_IA_FIELD_IA_ADDRESS_PTR, &attributes, 0, NULL));
    CHECK(dat_pz_create(ia, &pz));
    open_side(&client, ia, pz);
    open_side(&server, ia, pz);

    /* The server's accept tells the client where to write. */
    CHECK(dat_psp_create_any(ia, &qualifier, server.evd, DAT_PSP_CONSUMER_FLAG, &psp));
    CHECK(dat_ep_post_recv(server.ep, 0, NULL, cookie, DAT_COMPLETION_DEFAULT_FLAG));
    CHECK(dat_ep_connect(client.ep, attributes.ia_address_ptr, qualifier, TEN_SECONDS, 0, NULL, DAT_QOS_BEST_EFFORT,
                         DAT_CONNECT_DEFAULT_FLAG));
    DAT_CR_HANDLE request = expect(server.evd, DAT_CONNECTION_REQUEST_EVENT).cr_arrival_event_data.cr_handle;
    CHECK(dat_cr_accept(request, server.ep, sizeof server.remote, &server.remote));
    memcpy(&target, expect(client.evd, DAT_CONNECTION_EVENT_ESTABLISHED).connect_event_data.private_data, sizeof target);
    expect(server.evd, DAT_CONNECTION_EVENT_ESTABLISHED);

    /* A write is in place before a later message arrives, and a graceful disconnect lets both finish. */
    CHECK(dat_ep_post_rdma_write(client.ep, 1, &client.local, cookie, &target, DAT_COMPLETION_SUPPRESS_FLAG));
    CHECK(dat_ep_post_send(client.ep, 0, NULL, cookie, DAT_COMPLETION_SUPPRESS_FLAG));
    CHECK(dat_ep_disconnect(client.ep, DAT_CLOSE_GRACEFUL_FLAG));
    expect(server.evd, DAT_DTO_COMPLETION_EVENT);
    printf("the server's memory now says: %s\n", server.memory);
    expect(server.evd, DAT_CONNECTION_EVENT_DISCONNECTED);
    expect(client.evd, DAT_CONNECTION_EVENT_DISCONNECTED);

    CHECK(dat_psp_free(psp));
    close_side(&client);
    close_side(&server);
    CHECK(dat_pz_free(pz));
    CHECK(dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG));
    return 0;
}
