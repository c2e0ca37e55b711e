//! The queue pair of a datagram endpoint.
//!
//! It receives as a reliable queue pair does, into slots that hold any datagram. So none can fail the queue pair by its
//! length, which would cut off every other peer.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use memmap2::MmapRaw;
use rdma_mummy_sys::*;

use super::Device;
use super::memory::{Registration, Zone};
use super::pairs::PairHandle;
use super::receives::RECEIVE;
use super::send_queue::SendQueue;
use super::slots::map_buffers;
use super::status::{describe, dto_error, failure};
use super::ud_qp::{AddressHandle, GRH_LEN, UdQp};
use crate::link::End;
use crate::types::buffer::Span;
use crate::types::{Buffer, DtoError, EpId, Error, QpInfo, UdAddress};

/// uDAPL's.
const QKEY: u32 = 0x7865_4321;

pub(crate) struct UdEndpoint {
    /// Dropped before the paths that its sends name.
    qp: UdQp,
    handle: PairHandle,
    depth: usize,
    /// What a peer needs in order to send here.
    info: QpInfo,
    zone: Arc<Zone>,
    /// A ring of slots of one MTU each.
    memory: Arc<MmapRaw>,
    registration: Arc<Registration>,
    next_slot: usize,
    /// Unfinished sends, oldest first. The device has the first `posted`.
    sends: VecDeque<PendingSend>,
    posted: usize,
    /// A send has failed, so the device flushes all that it has.
    stalled: bool,
    /// By the peer's GID and LID, so the peers on one host share one, and by this side's GID index.
    paths: HashMap<([u8; 16], u16, u8), Weak<AddressHandle>>,
}

/// A peer's queue pair, resolved.
#[derive(Clone)]
pub(crate) struct Destination {
    path: Arc<AddressHandle>,
    pub address: UdAddress,
    /// The length of the longest datagram that both ports take.
    pub max_len: usize,
}

struct PendingSend {
    to: Destination,
    body: Buffer,
    cookie: u64,
}

fn bytes_in(mtu: u8) -> usize {
    128 << mtu
}

impl UdEndpoint {
    pub fn open(device: &mut Device, ep: EpId, zone: u32) -> Result<Self, Error> {
        let (depth, mtu) = (device.budget.send_depth, device.port.mtu);
        let mut place = device.find_place(zone, depth)?;
        let memory = map_buffers(depth * bytes_in(mtu))?;
        let registration = Arc::new(Registration::of_buffers(&place.zone.domain, &memory)?);
        place.attributes.cap.max_send_wr = depth as u32;
        place.attributes.cap.max_send_sge = 1;
        place.parents.push(registration.clone());
        // SAFETY: a place's parents hold the queues that it names.
        let qp = unsafe { UdQp::new(&device.port, &place.zone, place.attributes, QKEY, &place.parents) }?;
        let handle = device.adopt(&place, Arc::clone(&qp.qp), ep, SendQueue::default())?;
        device.pairs[handle.index].may_receive = device.budget.has_srq;
        Ok(Self {
            info: QpInfo { qpn: handle.number().into(), datagram: 1, ..device.port.qp_info() },
            qp,
            handle,
            depth,
            zone: place.zone,
            memory,
            registration,
            next_slot: 0,
            sends: VecDeque::new(),
            posted: 0,
            stalled: false,
            paths: HashMap::new(),
        })
    }

    /// What a peer needs in order to send here.
    pub fn info(&self) -> QpInfo {
        self.info
    }

    pub fn resolve(&mut self, device: &Device, peer: &QpInfo) -> Result<Destination, Error> {
        let port @ (gid, lid, _) = (peer.gid, peer.lid.get(), device.port.gid_index);
        let address = UdAddress::new(gid, lid, peer.qpn.get());
        let path = match self.paths.get(&port).and_then(Weak::upgrade) {
            Some(path) => path,
            None => Arc::new(AddressHandle::new(&device.port, &self.zone, &address, peer.needs_grh())?),
        };
        if self.paths.len() == self.paths.capacity() {
            self.paths.retain(|_, path| path.strong_count() > 0);
        }
        self.paths.insert(port, Arc::downgrade(&path));
        Ok(Destination { path, address, max_len: bytes_in(self.info.mtu.min(peer.mtu)) })
    }

    /// `body` is no longer than the destination allows. Sends are given to `finish` in order, once they end.
    pub fn send(&mut self, to: Destination, body: Buffer, cookie: u64, finish: impl FnMut(u64, Result<(), DtoError>)) {
        self.sends.push_back(PendingSend { to, body, cookie });
        self.post_waiting(finish);
    }

    fn post_waiting(&mut self, mut finish: impl FnMut(u64, Result<(), DtoError>)) {
        while self.posted < self.depth
            && !self.stalled
            && let Some(PendingSend { to, body, cookie }) = self.sends.get(self.posted)
        {
            let start = self.memory.as_mut_ptr().wrapping_add(self.next_slot * bytes_in(self.info.mtu));
            let len = body.len().min(bytes_in(self.info.mtu));
            let mut source = [self.registration.sge(start, len)];
            // SAFETY: fewer than `depth` sends are posted, so the ring's next slot is free, and `len` is within it.
            // The slot is not reused, and `sends` keeps the path, until this send completes.
            let sent = unsafe {
                body.gather(0, start, len);
                self.qp.send(0, &mut source[..len.min(1)], &to.path, to.address.qpn())
            };
            match sent {
                Ok(()) => {
                    self.posted += 1;
                    self.next_slot = (self.next_slot + 1) % self.depth;
                }
                // It gets another try when those before it have finished.
                Err(_) if self.posted > 0 => break,
                Err(error) => {
                    tracing::warn!("the device refused a datagram: {error}");
                    finish(*cookie, Err(DtoError::LocalEp));
                    self.sends.pop_front();
                }
            }
        }
    }

    /// Handles a completion of this queue pair. `take` is lent a datagram, behind its routing header.
    pub fn complete(
        &mut self,
        device: &mut Device,
        completion: &ibv_wc,
        take: impl FnOnce(Span<'_>),
        mut finish: impl FnMut(u64, Result<(), DtoError>),
    ) -> Result<(), End> {
        let succeeded = completion.status == ibv_wc_status::IBV_WC_SUCCESS;
        if completion.wr_id & RECEIVE != 0 {
            if succeeded {
                device.receives.blank(completion, unwritten(device, completion));
                take(device.receives.arrival(completion, 0));
            }
            device.recycle(completion);
            return Ok(());
        }
        let Some(PendingSend { cookie, .. }) = self.sends.pop_front_if(|_| self.posted > 0) else { return Ok(()) };
        self.posted -= 1;
        finish(cookie, if succeeded { Ok(()) } else { Err(dto_error(completion.status)) });
        if !succeeded && !std::mem::replace(&mut self.stalled, true) {
            tracing::warn!("a datagram failed: {}", describe(completion));
        }
        if self.stalled && self.posted == 0 {
            self.qp.resume().map_err(|_| failure(completion))?;
            self.stalled = false;
        }
        self.post_waiting(finish);
        Ok(())
    }

    /// Takes the queue pair down, and gives the cookies of its unfinished sends.
    pub fn close(self, device: &mut Device) -> Vec<u64> {
        drop(self.qp);
        drop(self.handle);
        device.destroy_dropped();
        self.sends.into_iter().map(|send| send.cookie).collect()
    }
}

/// How much of the routing header's room the device left as the slot's last message had it.
fn unwritten(device: &Device, completion: &ibv_wc) -> usize {
    const IPV4_HEADER_LEN: usize = 20;
    match device.port.gid().to_ipv4_mapped() {
        _ if completion.wc_flags & ibv_wc_flags::IBV_WC_GRH.0 == 0 => GRH_LEN,
        Some(_) => GRH_LEN - IPV4_HEADER_LEN,
        None => 0,
    }
}
