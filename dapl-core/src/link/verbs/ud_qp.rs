//! Unreliable datagram queue pairs, and the address handles that their sends name.

use std::sync::Arc;
use std::{io, ptr};

use rdma_mummy_sys::*;

use super::Port;
use super::memory::Zone;
use super::object::{Object, Parent, check, zeroed};
use super::pairs::{modify, state};
use crate::types::{Error, UdAddress};

/// Every receive begins with room for a global routing header, whether one came or not.
pub(crate) const GRH_LEN: usize = 40;

/// The path to a port. It must outlive the sends that name it.
pub(crate) struct AddressHandle(Object<ibv_ah>);

impl AddressHandle {
    /// On RoCE the kernel looks up the next hop, which for a host that is down takes a second and times out.
    pub fn new(port: &Port, zone: &Arc<Zone>, to: &UdAddress, needs_grh: bool) -> Result<Self, Error> {
        let action = "find a path to the peer's RDMA port (see HAWSER_DEVICE and HAWSER_GID_INDEX)";
        // SAFETY: the zone holds the domain, and the new handle holds the zone as a parent.
        unsafe {
            let raw = ibv_create_ah(zone.domain.raw(), &mut port.path_to(to.gid, to.lid.get(), needs_grh));
            Object::new(action, raw, ibv_destroy_ah, &[zone.clone() as _]).map(Self)
        }
    }
}

/// A UD queue pair that is ready to send. All its work is signalled.
pub(crate) struct UdQp {
    pub qp: Arc<Object<ibv_qp>>,
    address: UdAddress,
    qkey: u32,
}

impl UdQp {
    /// It hears only senders with the same `qkey`, whose top bit is clear.
    ///
    /// # Safety
    /// `parents` hold the queues that `attributes` name.
    pub unsafe fn new(
        port: &Port,
        zone: &Zone,
        attributes: ibv_qp_init_attr,
        qkey: u32,
        parents: &[Parent],
    ) -> Result<Self, Error> {
        use ibv_qp_attr_mask as Field;
        let mut attributes = ibv_qp_init_attr { qp_type: ibv_qp_type::IBV_QPT_UD, sq_sig_all: 1, ..attributes };
        let mut parents = parents.to_vec();
        parents.push(zone.domain.clone());
        // SAFETY: the domain and the queues are all among the new object's parents.
        let qp = unsafe {
            let raw = ibv_create_qp(zone.domain.raw(), &mut attributes);
            Object::new("create a datagram queue pair", raw, ibv_destroy_qp, &parents)?
        };
        let address = UdAddress::new(port.info.gid, port.lid, qp.field(|qp| qp.qp_num));
        let steps = [
            (ibv_qp_state::IBV_QPS_INIT, Field::IBV_QP_PKEY_INDEX | Field::IBV_QP_PORT | Field::IBV_QP_QKEY),
            (ibv_qp_state::IBV_QPS_RTR, Field(0)),
            (ibv_qp_state::IBV_QPS_RTS, Field::IBV_QP_SQ_PSN),
        ];
        for (qp_state, fields) in steps {
            let (pkey_index, port_num) = (port.pkey_index, port.id.number);
            let attributes = ibv_qp_attr { qp_state, pkey_index, port_num, qkey, ..zeroed() };
            modify(&qp, attributes, fields).map_err(Error::system("start a datagram queue pair"))?;
        }
        Ok(Self { qp: Arc::new(qp), address, qkey })
    }

    pub fn address(&self) -> UdAddress {
        self.address
    }

    /// # Safety
    /// `source` stays registered and unchanged, and `path` alive, until the completion with this `id`.
    pub unsafe fn send(&self, id: u64, source: &mut [ibv_sge], path: &AddressHandle, qpn: u32) -> io::Result<()> {
        let wr = wr_t { ud: ud_t { ah: path.0.raw(), remote_qpn: qpn, remote_qkey: self.qkey } };
        let (sg_list, num_sge, opcode) = (source.as_mut_ptr(), source.len() as i32, ibv_wr_opcode::IBV_WR_SEND);
        // SAFETY: the request outlives the call, and this function requires `source` and `path` to outlive the send.
        check(unsafe {
            let mut request = ibv_send_wr { wr_id: id, sg_list, num_sge, opcode, wr, ..zeroed() };
            ibv_post_send(self.qp.raw(), &mut request, &mut ptr::null_mut())
        })
    }

    /// # Safety
    /// `destination` stays registered, and nothing else uses it, until the completion with this `id`.
    pub unsafe fn post_receive(&self, id: u64, destination: &mut [ibv_sge]) -> io::Result<()> {
        let (sg_list, num_sge) = (destination.as_mut_ptr(), destination.len() as i32);
        let mut request = ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list, num_sge };
        // SAFETY: the request outlives the call, and this function requires `destination` to outlive the receive.
        check(unsafe { ibv_post_recv(self.qp.raw(), &mut request, &mut ptr::null_mut()) })
    }

    /// A send that fails stops the send queue, for every peer, until this is called.
    pub fn resume(&self) -> io::Result<()> {
        modify(&self.qp, state(ibv_qp_state::IBV_QPS_RTS), ibv_qp_attr_mask(0))
    }
}
