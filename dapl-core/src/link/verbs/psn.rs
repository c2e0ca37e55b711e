//! What packet sequence numbers tell of the writes that a stopped queue pair sent and received.

use rdma_mummy_sys::*;

use super::object::{check, zeroed};
use super::pairs::{modify, state};
use super::{Device, RcQp, VerbsPipe};
use crate::types::{Position, WriteFate};

/// With so many packets unfinished, and a longest work request before them, positions could wrap.
const MOST_PACKETS: u32 = 1 << (Position::BITS - 2);

/// How many sequence numbers a work request of `len` bytes takes, where a packet holds `1 << mtu_shift` bytes.
#[inline]
pub(super) fn packets(request: &ibv_send_wr, len: u32, mtu_shift: u8) -> u32 {
    match request.opcode {
        ibv_wr_opcode::IBV_WR_BIND_MW | ibv_wr_opcode::IBV_WR_LOCAL_INV => 0,
        _ => (len.saturating_sub(1) >> mtu_shift) + 1,
    }
}

impl RcQp {
    /// The number of the packet that it expects next, if its card says that this has moved. Some drivers only repeat
    /// the number that they were given.
    fn expected_packet(&self) -> Option<Position> {
        let (mut attributes, mut initial): (ibv_qp_attr, ibv_qp_init_attr) = (zeroed(), zeroed());
        let wanted = ibv_qp_attr_mask::IBV_QP_RQ_PSN.0 as i32;
        // SAFETY: the queue pair is alive, and the call only fills the two structures.
        check(unsafe { ibv_query_qp(self.raw().raw(), &mut attributes, wanted, &mut initial) }).ok()?;
        Some(Position::new(attributes.rq_psn)).filter(|expected| *expected != self.first_receive)
    }
}

impl VerbsPipe {
    /// Whether [`stop_receiving`](Self::stop_receiving) will have an answer. Something must have arrived already.
    pub fn reports_position(&self, device: &mut Device) -> bool {
        *device.reports_positions.get_or_insert_with(|| self.qp.expected_packet().is_some())
    }

    /// Stops the queue pair, and tells how far the peer's work had arrived.
    pub fn stop_receiving(&self) -> Option<Position> {
        modify(self.qp.raw(), state(ibv_qp_state::IBV_QPS_ERR), ibv_qp_attr_mask(0)).ok()?;
        self.qp.expected_packet()
    }

    /// The fate that each offloaded request which is wholly posted would have as a write, oldest first.
    pub fn fates(&self, device: &Device) -> Vec<WriteFate> {
        let next_packet = device.pairs[self.qp.index()].sends.next_packet;
        let is_ambiguous = self.held.front().is_some_and(|oldest| next_packet.wrapping_sub(oldest.end) >= MOST_PACKETS);
        let last_steps = self.held.iter().filter(|posted| posted.held.ends_request());
        last_steps
            .map(|posted| if is_ambiguous { WriteFate::Unknown } else { WriteFate::EndsAt(Position::new(posted.end)) })
            .collect()
    }
}
