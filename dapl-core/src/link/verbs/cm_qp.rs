//! The UD queue pair that carries `ucm`'s messages, with its own buffers and completion queue.

use std::collections::{HashMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use memmap2::MmapRaw;
use rdma_mummy_sys::*;

use super::Device;
use super::budget::lockable;
use super::events::CompletionQueue;
use super::memory::{DEFAULT_ZONE, Registration, Zone};
use super::object::zeroed;
use super::receives::RECEIVE;
use super::slots::map_buffers;
use super::ud_qp::{AddressHandle, GRH_LEN, UdQp};
use crate::link::{DatagramQp, Resources};
use crate::types::{Error, Token, UdAddress};

/// "HWCM". If another program's queue pair gets the number in a stale address, it ignores these datagrams.
const QKEY: u32 = 0x4857_434d;
const SLOT: usize = 512;
const MAX_RECEIVES: usize = 512;
const RECEIVES_PER_SEND: usize = 8;
/// Datagrams that wait for a send slot. More are dropped, and their senders repeat them.
const MAX_WAITING: usize = 1 << 14;
const MAX_PATHS: usize = 1 << 12;
/// How long the last datagrams have to leave. It waits for the local device only.
const LINGER: Duration = Duration::from_millis(100);

pub(crate) struct CmQp {
    /// Dropped before the paths that its sends name.
    qp: UdQp,
    zone: Arc<Zone>,
    completions: CompletionQueue,
    /// The send slots, and then the receive slots.
    memory: Arc<MmapRaw>,
    registration: Arc<Registration>,
    max_len: usize,
    /// For each send slot, the path of the datagram in it.
    sending: Vec<Option<Arc<AddressHandle>>>,
    waiting: VecDeque<PendingSend>,
    /// By the peer's GID and LID, so the ranks of a host share one, and by this side's GID index.
    paths: HashMap<([u8; 16], u16, u8), Arc<AddressHandle>>,
    /// The slots and lengths of datagrams that are polled and not yet taken.
    arrived: VecDeque<(usize, usize)>,
}

struct PendingSend {
    path: Arc<AddressHandle>,
    qpn: u32,
    datagram: Vec<u8>,
}

impl CmQp {
    pub fn open(resources: &mut Resources) -> Result<Self, Error> {
        let device = resources.require_device()?;
        let (zone, port) = (device.zone(DEFAULT_ZONE)?, &device.port);
        let most = port.limits.max_qp_wr.min(port.limits.max_cqe / 2) as usize;
        let receives = (lockable() / 8 / SLOT).clamp(1, MAX_RECEIVES).min(most);
        let sends = receives.div_ceil(RECEIVES_PER_SEND);
        let memory = map_buffers((sends + receives) * SLOT)?;
        let registration = Arc::new(Registration::of_buffers(&zone.domain, &memory)?);
        let completions = CompletionQueue::new(port, sends + receives)?;
        let (max_send_wr, max_recv_wr) = (sends as u32, receives as u32);
        let cap = ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
        let queue = completions.queue.raw();
        let attributes = ibv_qp_init_attr { send_cq: queue, recv_cq: queue, cap, ..zeroed() };
        // SAFETY: the completion queue is among the parents.
        let qp =
            unsafe { UdQp::new(port, &zone, attributes, QKEY, &[completions.queue.clone(), registration.clone()]) }?;
        let (max_len, sending) = ((SLOT - GRH_LEN).min(128 << port.mtu), vec![None; sends]);
        let (waiting, paths, arrived) = Default::default();
        let cm_qp = Self { qp, zone, completions, memory, registration, max_len, sending, waiting, paths, arrived };
        cm_qp.completions.arm();
        (sends..sends + receives).try_for_each(|slot| cm_qp.post_receive(slot))?;
        resources.net.watch_file(cm_qp.completions.file.as_fd(), Token::VerbsManager)?;
        Ok(cm_qp)
    }

    fn path(&mut self, device: &Device, to: &UdAddress) -> Result<Arc<AddressHandle>, Error> {
        let port = (to.gid, to.lid.get(), device.port.gid_index);
        if let Some(path) = self.paths.get(&port) {
            return Ok(Arc::clone(path));
        }
        if self.paths.len() >= MAX_PATHS {
            self.paths.clear();
        }
        // An address does not say whether its port needs the global header, and no port minds it.
        let path = Arc::new(AddressHandle::new(&device.port, &self.zone, to, true)?);
        Ok(Arc::clone(self.paths.entry(port).or_insert(path)))
    }

    /// Empties the completion queue, and fills the send slots that this frees. Whatever it finds has made `file`
    /// readable, unless `receive` is the caller.
    fn reap(&mut self) {
        let mut completion: ibv_wc = zeroed();
        // SAFETY: the queue is alive, and there is room for the one completion that is asked for.
        while unsafe { ibv_poll_cq(self.completions.queue.raw(), 1, &mut completion) } == 1 {
            let slot = (completion.wr_id & !RECEIVE) as usize;
            match (completion.wr_id & RECEIVE != 0, completion.status) {
                (true, ibv_wc_status::IBV_WC_SUCCESS) => self.arrived.push_back((slot, completion.byte_len as usize)),
                // The queue pair is dead, and would flush the slot again for ever.
                (true, ibv_wc_status::IBV_WC_WR_FLUSH_ERR) => {}
                (true, _) => self.arrived.push_back((slot, 0)),
                (false, ibv_wc_status::IBV_WC_SUCCESS | ibv_wc_status::IBV_WC_WR_FLUSH_ERR) => {
                    self.sending[slot] = None
                }
                (false, status) => {
                    self.sending[slot] = None;
                    let (vendor, resumed) = (completion.vendor_err, self.qp.resume());
                    tracing::warn!("a datagram failed: status {status}, vendor code {vendor:#x}; resumed: {resumed:?}");
                }
            }
        }
        while let Some(slot) = self.free_slot()
            && let Some(send) = self.waiting.pop_front()
        {
            if let Err(error) = self.post_send(slot, send) {
                tracing::debug!("{error}");
            }
        }
    }

    fn free_slot(&self) -> Option<usize> {
        self.sending.iter().position(Option::is_none)
    }

    fn post_send(&mut self, slot: usize, PendingSend { path, qpn, datagram }: PendingSend) -> Result<(), Error> {
        let mut source = [self.registration.sge(self.start(slot), datagram.len())];
        // SAFETY: `send` has checked that the datagram fits a slot, and this one is free. `sending` keeps the slot and
        // the path until the send completes.
        unsafe {
            ptr::copy_nonoverlapping(datagram.as_ptr(), self.start(slot), datagram.len());
            self.qp.send(slot as u64, &mut source, &path, qpn).map_err(Error::system("send a datagram"))?;
        }
        self.sending[slot] = Some(path);
        Ok(())
    }

    fn post_receive(&self, slot: usize) -> Result<(), Error> {
        let mut destination = [self.registration.sge(self.start(slot), SLOT)];
        // SAFETY: the queue pair keeps the memory, and the slot is not read until it completes.
        unsafe { self.qp.post_receive(RECEIVE | slot as u64, &mut destination) }
            .map_err(Error::system("post a receive for datagrams"))
    }

    fn start(&self, slot: usize) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(slot * SLOT)
    }
}

impl DatagramQp for CmQp {
    fn address(&self) -> UdAddress {
        self.qp.address()
    }

    fn max_len(&self) -> usize {
        self.max_len
    }

    fn send(&mut self, resources: &mut Resources, to: &UdAddress, datagram: Vec<u8>) -> Result<(), Error> {
        if datagram.len() > self.max_len {
            return Err(Error::InvalidParameter(format!("a datagram holds at most {} bytes", self.max_len)));
        }
        let send = PendingSend { path: self.path(resources.require_device()?, to)?, qpn: to.qpn(), datagram };
        if self.free_slot().is_none() {
            self.reap();
        }
        match self.free_slot() {
            Some(slot) => return self.post_send(slot, send),
            None if self.waiting.len() < MAX_WAITING => self.waiting.push_back(send),
            None => {}
        }
        Ok(())
    }

    fn receive(&mut self, mut take: impl FnMut(&[u8])) {
        self.completions.acknowledge();
        self.completions.arm();
        self.reap();
        while let Some((slot, len)) = self.arrived.pop_front() {
            // SAFETY: the device has given the slot back, and the length is within it.
            let received = unsafe { slice::from_raw_parts(self.start(slot), len.min(SLOT)) };
            received.get(GRH_LEN..).into_iter().for_each(&mut take);
            if let Err(error) = self.post_receive(slot) {
                tracing::warn!("{error}");
            }
        }
    }
}

impl Drop for CmQp {
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        while self.sending.iter().any(Option::is_some) && Instant::now() < deadline {
            self.reap();
            thread::yield_now();
        }
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn a_burst_longer_than_the_send_queue_arrives_whole() {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    let mut resources = Resources::new(crate::os::Net::Os(crate::os::Os::new(&Default::default()).unwrap()));
    resources.devices = crate::link::Devices::open(&Default::default(), &mut resources.net).unwrap();
    let mut cm_qp = CmQp::open(&mut resources).unwrap();
    let sent: Vec<_> = (0..4 * cm_qp.sending.len()).map(|index| vec![index as u8; cm_qp.max_len()]).collect();
    for datagram in &sent {
        cm_qp.send(&mut resources, &cm_qp.address(), datagram.clone()).unwrap();
    }
    let mut received = Vec::new();
    while received.len() < sent.len() {
        let limit = Timespec { tv_sec: 30, tv_nsec: 0 };
        assert_eq!(poll(&mut [PollFd::new(&cm_qp.completions.file, PollFlags::IN)], Some(&limit)), Ok(1), "no wake-up");
        cm_qp.receive(|datagram| received.push(datagram.to_vec()));
    }
    assert_eq!(received, sent);
    assert!(cm_qp.send(&mut resources, &cm_qp.address(), vec![0; cm_qp.max_len() + 1]).is_err());
}
