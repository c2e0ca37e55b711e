//! A reliable connected queue pair, from its creation until it is ready to send.

use std::mem::ManuallyDrop;
use std::sync::{Arc, mpsc};

use rdma_mummy_sys::*;

use super::Device;
use super::memory::Zone;
use super::object::{Object, check, zeroed};
use crate::settings::Tuning;
use crate::types::{Error, QpInfo, ReadLimits};

pub(super) const SEND_DEPTH: usize = 64;
/// Devices do not report how much they take inline, so these are tried in turn.
const INLINE_SIZES: [u32; 3] = [MAX_INLINE as u32, 64, 0];
pub(super) const MAX_INLINE: usize = 192;

pub(crate) struct RcQp {
    qp: ManuallyDrop<Object<ibv_qp>>,
    pub(super) zone: Arc<Zone>,
    pub(super) inline: usize,
    info: QpInfo,
    pub(super) tuning: Tuning,
    dropped: mpsc::Sender<Object<ibv_qp>>,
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
    pub(super) fn new(
        device: &Device,
        zone: Arc<Zone>,
        receives: &Arc<Object<ibv_srq>>,
        reads: ReadLimits,
        dropped: mpsc::Sender<Object<ibv_qp>>,
    ) -> Result<Self, Error> {
        let (port, completions) = (&device.port, &device.completions.queue);
        let create = |max_inline_data| {
            let cap = ibv_qp_cap {
                max_send_wr: SEND_DEPTH as u32,
                max_recv_wr: 0,
                max_send_sge: 1,
                max_recv_sge: 0,
                max_inline_data,
            };
            let (send_cq, recv_cq, srq, qp_type) =
                (completions.raw(), completions.raw(), receives.raw(), ibv_qp_type::IBV_QPT_RC);
            // SAFETY: the domain and both queues are borrowed here, and the new object holds them as parents.
            let qp = unsafe {
                let raw = ibv_create_qp(
                    zone.domain.raw(),
                    &mut ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, ..zeroed() },
                );
                Object::new(
                    "create a queue pair",
                    raw,
                    ibv_destroy_qp,
                    &[zone.clone(), completions.clone(), receives.clone()],
                )
            };
            qp.map(|qp| (qp, max_inline_data as usize))
        };
        let [most, some, none] = INLINE_SIZES;
        let (qp, inline) = create(most).or_else(|_| create(some)).or_else(|_| create(none))?;
        let within = |wanted: u8, limit: i32| i32::from(wanted).min(limit) as u8;
        let info = QpInfo {
            gid: port.gid.octets(),
            lid: port.lid.into(),
            qpn: qp.field(|qp| qp.qp_num).into(),
            psn: (getrandom::u32().map_err(Error::system("draw a packet number"))? >> 8).into(),
            mtu: port.mtu,
            reads_in: within(reads.incoming, port.limits.max_qp_rd_atom),
            reads_out: within(reads.outgoing, port.limits.max_qp_init_rd_atom),
            ..QpInfo::default()
        };
        let qp = Self { qp: ManuallyDrop::new(qp), zone, inline, info, tuning: port.tuning, dropped };

        let mut access = ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        if port.limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE {
            access |= ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC;
        }
        let (pkey_index, port_num, qp_access_flags) = (port.pkey_index, port.number, access.0);
        let fields =
            ibv_qp_attr_mask::IBV_QP_PKEY_INDEX | ibv_qp_attr_mask::IBV_QP_PORT | ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS;
        let init = ibv_qp_attr { pkey_index, port_num, qp_access_flags, ..state(ibv_qp_state::IBV_QPS_INIT) };
        qp.modify("initialise a queue pair", init, fields)?;
        Ok(qp)
    }

    /// Once it is connected, the read limits are those in force.
    pub fn info(&self) -> QpInfo {
        self.info
    }

    pub fn reads(&self) -> ReadLimits {
        ReadLimits { incoming: self.info.reads_in, outgoing: self.info.reads_out }
    }

    #[inline]
    pub fn number(&self) -> u32 {
        self.info.qpn.get()
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut ibv_qp {
        self.qp.raw()
    }

    /// Makes it ready to receive from `peer` and to send to it.
    pub fn connect(&mut self, device: &Device, peer: &QpInfo) -> Result<(), Error> {
        let path = Path {
            address: device.port.path_to(peer.gid, peer.lid.get()),
            mtu: self.info.mtu.min(peer.mtu).into(),
            pkey_index: device.port.pkey_index,
            peer_number: peer.qpn.get(),
            receive_psn: peer.psn.get(),
            send_psn: self.info.psn.get(),
        };
        self.connect_along(&path, ReadLimits { outgoing: self.info.reads_out.min(peer.reads_in), ..self.reads() })
    }

    /// As [`connect`](Self::connect), with `reads` no higher than [its own](Self::reads).
    pub fn connect_along(&mut self, path: &Path, reads: ReadLimits) -> Result<(), Error> {
        use ibv_qp_attr_mask as Field;
        self.info.reads_in = reads.incoming;
        self.info.reads_out = reads.outgoing;
        let receiving = ibv_qp_attr {
            path_mtu: path.mtu,
            pkey_index: path.pkey_index,
            dest_qp_num: path.peer_number,
            rq_psn: path.receive_psn,
            max_dest_rd_atomic: self.info.reads_in,
            min_rnr_timer: self.tuning.rnr_pause,
            ah_attr: path.address,
            ..state(ibv_qp_state::IBV_QPS_RTR)
        };
        let fields = Field::IBV_QP_AV | Field::IBV_QP_PATH_MTU | Field::IBV_QP_DEST_QPN | Field::IBV_QP_RQ_PSN;
        let fields = fields | Field::IBV_QP_MAX_DEST_RD_ATOMIC | Field::IBV_QP_MIN_RNR_TIMER | Field::IBV_QP_PKEY_INDEX;
        self.modify("find a path to the peer's RDMA port (see HAWSER_DEVICE and HAWSER_GID_INDEX)", receiving, fields)?;

        let sending = ibv_qp_attr {
            sq_psn: path.send_psn,
            timeout: self.tuning.ack_timeout,
            retry_cnt: self.tuning.ack_retries,
            rnr_retry: self.tuning.rnr_retries,
            max_rd_atomic: self.info.reads_out,
            ..state(ibv_qp_state::IBV_QPS_RTS)
        };
        let fields = Field::IBV_QP_SQ_PSN | Field::IBV_QP_TIMEOUT | Field::IBV_QP_RETRY_CNT | Field::IBV_QP_RNR_RETRY;
        self.modify("make a queue pair ready to send", sending, fields | Field::IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Moves it to the state in `attributes`, setting `fields` too.
    pub fn modify(
        &self,
        action: &'static str,
        mut attributes: ibv_qp_attr,
        fields: ibv_qp_attr_mask,
    ) -> Result<(), Error> {
        let fields = (fields | ibv_qp_attr_mask::IBV_QP_STATE).0 as i32;
        // SAFETY: `self` owns the queue pair, and the attributes hold no pointer.
        check(unsafe { ibv_modify_qp(self.raw(), &mut attributes, fields) }).map_err(Error::system(action))
    }
}

pub(super) fn state(qp_state: ibv_qp_state::Type) -> ibv_qp_attr {
    ibv_qp_attr { qp_state, ..zeroed() }
}

/// Stops the queue pair, and leaves it to [`Device::destroy_dropped`].
impl Drop for RcQp {
    fn drop(&mut self) {
        // It fails only on a dead device, which has stopped already.
        let _ = self.modify("stop a queue pair", state(ibv_qp_state::IBV_QPS_ERR), ibv_qp_attr_mask(0));
        // SAFETY: the field is not used again. If the device is gone, the failed send destroys the queue pair.
        let _ = self.dropped.send(unsafe { ManuallyDrop::take(&mut self.qp) });
    }
}
