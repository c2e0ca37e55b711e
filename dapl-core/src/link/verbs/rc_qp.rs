//! A reliable connected queue pair, from its creation until it is ready to send.

use std::sync::Arc;

use rdma_mummy_sys::*;

use super::Device;
use super::budget::MAX_INLINE;
use super::memory::Zone;
use super::object::Object;
use super::pairs::{PairHandle, Place, modify, state};
use super::send_queue::SendQueue;
use crate::types::{EpId, Error, Position, QpInfo, ReadLimits};

/// Cards do not report how much they take inline, so these are tried in turn. They suit mlx5; irdma and bnxt_re; hns.
const INLINE_SIZES: [u32; 4] = [MAX_INLINE as u32, 96, 32, 0];

pub(crate) struct RcQp {
    handle: PairHandle,
    /// The index of its device.
    device: usize,
    pub(super) zone: Arc<Zone>,
    /// The most bytes that can be sent inline, which may be none.
    pub(super) inline: usize,
    reads: ReadLimits,
    /// The number of its first packet.
    psn: u32,
    /// Once it is connected.
    pub(super) peer_gid: [u8; 16],
    /// The number of the peer's first packet.
    pub(super) first_receive: Position,
}

/// How a queue pair reaches its peer.
pub(crate) struct Path {
    pub(super) address: ibv_ah_attr,
    pub(super) mtu: ibv_mtu::Type,
    pub(super) pkey_index: u16,
    pub(super) peer_number: u32,
    pub(super) receive_psn: u32,
    pub(super) send_psn: u32,
}

impl RcQp {
    pub(super) fn new(device: &mut Device, ep: EpId, zone: u32, reads: ReadLimits) -> Result<Self, Error> {
        use ibv_qp_attr_mask as Field;
        let place = device.find_place(zone, 1)?;
        let (qp, granted) = create_with_most_inline(device, &place)?;
        let port = &device.port;
        let mut access = ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        if port.limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE {
            access |= ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC;
        }
        let (pkey_index, port_num, qp_access_flags) = (port.pkey_index, port.id.number, access.0);
        let init = ibv_qp_attr { pkey_index, port_num, qp_access_flags, ..state(ibv_qp_state::IBV_QPS_INIT) };
        modify(&qp, init, Field::IBV_QP_PKEY_INDEX | Field::IBV_QP_PORT | Field::IBV_QP_ACCESS_FLAGS)
            .map_err(Error::system("initialise a queue pair"))?;

        let within = |wanted: u8, limit: i32| i32::from(wanted).min(limit) as u8;
        let reads = ReadLimits {
            incoming: within(reads.incoming, port.limits.max_qp_rd_atom),
            outgoing: within(reads.outgoing, port.limits.max_qp_init_rd_atom),
        };
        // Some providers count what they grant in units smaller than a request.
        let depth = granted.max_send_wr.min(device.budget.send_depth as u32);
        Ok(Self {
            psn: getrandom::u32().map_err(Error::system("draw a packet number"))? >> 8,
            handle: device.adopt(&place, Arc::new(qp), ep, SendQueue::new(depth))?,
            device: device.index,
            zone: place.zone,
            inline: MAX_INLINE.min(granted.max_inline_data as usize),
            reads,
            peer_gid: [0; 16],
            first_receive: Position::default(),
        })
    }

    /// What the peer must know, with the port's addresses as they are now.
    pub fn info(&self, device: &Device) -> QpInfo {
        QpInfo {
            qpn: self.number().into(),
            psn: self.psn.into(),
            reads_in: self.reads.incoming,
            reads_out: self.reads.outgoing,
            ..device.port.qp_info()
        }
    }

    /// Once it is connected, these are the limits in force.
    #[inline]
    pub fn reads(&self) -> ReadLimits {
        self.reads
    }

    #[inline]
    pub fn number(&self) -> u32 {
        self.handle.number()
    }

    /// The index of its device.
    #[inline]
    pub fn device(&self) -> usize {
        self.device
    }

    pub(super) fn raw(&self) -> &Object<ibv_qp> {
        &self.handle.qp
    }

    /// Its place among its device's queue pairs.
    #[inline]
    pub(super) fn index(&self) -> usize {
        self.handle.index
    }

    /// Whether it can take another work request, if need be after a poll.
    #[inline]
    pub(super) fn has_room(&self, device: &mut Device) -> bool {
        device.has_room(self.index())
    }

    /// Makes it ready to receive from `peer` and to send to it.
    pub fn connect(&mut self, device: &mut Device, peer: &QpInfo) -> Result<(), Error> {
        let path = Path {
            address: device.port.path_to(peer.gid, peer.lid.get(), peer.needs_grh()),
            mtu: device.port.mtu.min(peer.mtu).into(),
            pkey_index: device.port.pkey_index,
            peer_number: peer.qpn.get(),
            receive_psn: peer.psn.get(),
            send_psn: self.psn,
        };
        let reads = ReadLimits { outgoing: self.reads.outgoing.min(peer.reads_in), ..self.reads };
        self.connect_along(device, &path, reads)
    }

    /// As [`connect`](Self::connect), with `reads` no higher than [its own](Self::reads).
    pub fn connect_along(&mut self, device: &mut Device, path: &Path, reads: ReadLimits) -> Result<(), Error> {
        use ibv_qp_attr_mask as Field;
        device.check_port()?;
        self.reads = reads;
        // SAFETY: any 16 bytes are a GID.
        self.peer_gid = unsafe { path.address.grh.dgid.raw };
        self.first_receive = Position::new(path.receive_psn);
        let sends = &mut device.pairs[self.handle.index].sends;
        sends.next_packet = path.send_psn;
        // The least MTU, of 256 bytes, has the code 1.
        sends.mtu_shift = path.mtu as u8 + 7;
        let (qp, tuning, retries) = (&self.handle.qp, device.port.tuning, device.port.retries);
        let receiving = ibv_qp_attr {
            path_mtu: path.mtu,
            pkey_index: path.pkey_index,
            dest_qp_num: path.peer_number,
            rq_psn: path.receive_psn,
            max_dest_rd_atomic: reads.incoming,
            min_rnr_timer: tuning.rnr_pause,
            ah_attr: path.address,
            ..state(ibv_qp_state::IBV_QPS_RTR)
        };
        let fields = Field::IBV_QP_AV | Field::IBV_QP_PATH_MTU | Field::IBV_QP_DEST_QPN | Field::IBV_QP_RQ_PSN;
        let fields = fields | Field::IBV_QP_MAX_DEST_RD_ATOMIC | Field::IBV_QP_MIN_RNR_TIMER | Field::IBV_QP_PKEY_INDEX;
        modify(qp, receiving, fields).map_err(Error::system("find a path to the other side's RDMA port"))?;
        let pair = &mut device.pairs[self.handle.index];
        pair.was_connected = true;
        pair.may_receive = device.budget.has_srq;

        let sending = ibv_qp_attr {
            sq_psn: path.send_psn,
            timeout: retries.timeout,
            retry_cnt: retries.count,
            rnr_retry: tuning.rnr_retries,
            max_rd_atomic: reads.outgoing,
            ..state(ibv_qp_state::IBV_QPS_RTS)
        };
        let fields = Field::IBV_QP_SQ_PSN | Field::IBV_QP_TIMEOUT | Field::IBV_QP_RETRY_CNT | Field::IBV_QP_RNR_RETRY;
        modify(qp, sending, fields | Field::IBV_QP_MAX_QP_RD_ATOMIC)
            .map_err(Error::system("make a queue pair ready to send"))
    }

    /// Asks the peer's card for an answer, which [`probe_outcome`](super::probe_outcome) reads.
    pub fn probe(&self, device: &mut Device) -> Result<(), Error> {
        device.post_probe(self.index()).map_err(Error::system("post a work request"))
    }
}

/// Returns the queue pair, and the capacities that the card has granted.
fn create_with_most_inline(device: &mut Device, place: &Place) -> Result<(Object<ibv_qp>, ibv_qp_cap), Error> {
    let max_send_wr = device.budget.send_depth as u32;
    let create = |max_inline_data| {
        let cap = ibv_qp_cap { max_send_wr, max_send_sge: 1, max_inline_data, ..place.attributes.cap };
        let mut attributes = ibv_qp_init_attr { cap, qp_type: ibv_qp_type::IBV_QPT_RC, ..place.attributes };
        // SAFETY: the place holds the domain and the queues, and the new object holds them as parents.
        let qp = unsafe {
            let raw = ibv_create_qp(place.zone.domain.raw(), &mut attributes);
            Object::new("create a queue pair", raw, ibv_destroy_qp, &place.parents)?
        };
        Ok((qp, attributes.cap))
    };
    if let Some(size) = device.inline_size {
        return create(size);
    }
    let [larger @ .., smallest] = INLINE_SIZES;
    let found = larger.into_iter().find_map(|size| Some((size, create(size).ok()?)));
    let (size, created) = found.map_or_else(|| create(smallest).map(|created| (smallest, created)), Ok)?;
    device.inline_size = Some(size);
    Ok(created)
}
