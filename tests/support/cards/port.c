// Ports, and the paths between them.
//
// An InfiniBand port is made from Soft-RoCE's IPv4 address a.b.c.d: its GID is fe80::a.b.c.d, and its LID is c.d.
#include "card.h"

#include <endian.h>

enum { FULL_PKEY = 0xffff, LIMITED_PKEY = 0x7fff, GIDS_SEARCHED = 16 };

static const uint8_t IPV4_PREFIX[12] = {[10] = 0xff, 0xff};
static const uint8_t SUBNET_PREFIX[12] = {0xfe, 0x80};

static bool is_ipv4(const union ibv_gid *gid) { return memcmp(gid->raw, IPV4_PREFIX, sizeof IPV4_PREFIX) == 0; }

static bool find_ipv4(struct ibv_context *context, uint32_t port, struct ibv_gid_entry *entry) {
    for (uint32_t index = 0; index < GIDS_SEARCHED; index++) {
        if (!REAL(_ibv_query_gid_ex)(context, port, index, entry, 0, sizeof *entry) && is_ipv4(&entry->gid)) return true;
    }
    return false;
}

static int infiniband_gid(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry) {
    if (index > 0 || !find_ipv4(context, port, entry)) return ENODATA;
    memcpy(entry->gid.raw, SUBNET_PREFIX, sizeof SUBNET_PREFIX);
    entry->gid_index = 0;
    entry->gid_type = IBV_GID_TYPE_IB;
    entry->ndev_ifindex = 0;
    return 0;
}

EXPORT int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
                             uint32_t flags, size_t size) {
    if (!card.query_gid_ex) return EOPNOTSUPP;
    if (card.infiniband) return infiniband_gid(context, port, index, entry);
    return REAL(_ibv_query_gid_ex)(context, port, index, entry, flags, size);
}

EXPORT int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    if (!card.infiniband) return REAL(ibv_query_gid)(context, port, index, gid);
    struct ibv_gid_entry entry;
    *gid = infiniband_gid(context, port, index, &entry) ? (union ibv_gid){0} : entry.gid;
    return 0;
}

EXPORT int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey) {
    if (!card.limited_pkey) return REAL(ibv_query_pkey)(context, port, index, pkey);
    if (index > 1) return -1;
    *pkey = htobe16(index == 0 ? LIMITED_PKEY : FULL_PKEY);
    return 0;
}

static __typeof__(((struct verbs_context *)0)->query_port) rxe_query_port;

static int query_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *port, size_t size) {
    int error = rxe_query_port(context, number, port, size);
    if (error) return error;
    if (card.limited_pkey) port->pkey_tbl_len = 2;
    if (card.infiniband) {
        struct ibv_gid_entry own;
        port->link_layer = IBV_LINK_LAYER_INFINIBAND;
        port->gid_tbl_len = 1;
        port->lid = find_ipv4(context, number, &own) ? (own.gid.raw[14] << 8 | own.gid.raw[15]) + card.lid_offset : 0;
        port->flags = card.grh_required ? IBV_QPF_GRH_REQUIRED : 0;
    }
    return 0;
}

void adopt_ports(struct ibv_context *context) {
    rxe_query_port = verbs_get_ctx(context)->query_port;
    verbs_get_ctx(context)->query_port = query_port;
}

// Makes an InfiniBand path one that Soft-RoCE can follow. Those from librdmacm are so already.
int translate_path(struct ibv_context *context, struct ibv_ah_attr *path) {
    if (!card.infiniband || (path->is_global && is_ipv4(&path->grh.dgid))) return 0;
    if (path->is_global ? path->grh.sgid_index != 0 : card.grh_required) return refuse(EINVAL);
    struct ibv_gid_entry own;
    if (!find_ipv4(context, path->port_num, &own)) return ENETUNREACH;
    uint16_t host = path->dlid - card.lid_offset;
    path->grh = (struct ibv_global_route){.dgid = own.gid, .sgid_index = own.gid_index, .hop_limit = 64};
    path->grh.dgid.raw[14] = host >> 8;
    path->grh.dgid.raw[15] = host & 0xff;
    path->is_global = 1;
    path->dlid = 0;
    return 0;
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *asked) {
    struct ibv_ah_attr path = *asked;
    int error = translate_path(pd->context, &path);
    if (error) {
        errno = error;
        return NULL;
    }
    return REAL(ibv_create_ah)(pd, &path);
}
