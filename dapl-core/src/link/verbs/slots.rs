//! Bounce buffers: registered memory, cut into slots, that frames are copied through.
//!
//! They belong to the device, so their number does not grow with peers.

use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rdma_mummy_sys::*;
use slab::Slab;

use super::memory::{Registration, Zone};
use super::object::{Object, check, zeroed};
use crate::types::Error;
use crate::types::buffer::Span;

/// Room for the longest message that can be injected, and its frame's header.
pub(super) const SLOT: usize = (8 << 10) + 64;
/// Marks the work-request id of a receive, whose low 16 bits are its slot, and the rest its queue's index.
pub(super) const RECEIVE: u64 = 1 << 63;
const MAX_RECEIVES: usize = 256;
/// Receives are given back this many at a time, or fewer if there are few.
const REPOST_BATCH: usize = 16;

pub(super) struct Slots {
    pub memory: Arc<MmapRaw>,
    pub count: usize,
    /// Those that the device does not have.
    pub free: Vec<u16>,
}

impl Slots {
    pub fn new(count: usize) -> Result<Self, Error> {
        Ok(Self { memory: map_buffers(count * SLOT)?, count, free: (0..count as u16).collect() })
    }

    #[inline]
    pub fn start(&self, slot: u16) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(usize::from(slot) * SLOT)
    }
}

pub(super) fn map_buffers(len: usize) -> Result<Arc<MmapRaw>, Error> {
    let memory = MmapRaw::from(MmapOptions::new().len(len).map_anon().map_err(Error::system("map RDMA buffers"))?);
    // If this fails, a fork merely copies the buffers.
    let _ = memory.advise(Advice::DontFork);
    Ok(Arc::new(memory))
}

/// How many receive slots a zone has. They take at most a quarter of the memory that may be locked.
pub(super) fn receive_count(limits: &ibv_device_attr) -> usize {
    let lockable = rustix::process::getrlimit(rustix::process::Resource::Memlock).current.unwrap_or(u64::MAX);
    (lockable as usize / 4 / SLOT).clamp(2, MAX_RECEIVES).min(limits.max_srq_wr as usize)
}

/// A shared receive queue for each zone that has queue pairs.
///
/// One cannot serve all zones, since Soft-RoCE checks a receive's memory against its queue pair's protection domain.
pub(super) struct Receives {
    queues: Slab<ReceiveQueue>,
    depth: usize,
}

struct ReceiveQueue {
    queue: Arc<Object<ibv_srq>>,
    zone: Arc<Zone>,
    /// The work-request id of slot 0.
    first_id: u64,
    registration: Arc<Registration>,
    slots: Slots,
}

impl Receives {
    pub fn new(depth: usize) -> Self {
        Self { queues: Slab::new(), depth }
    }

    /// The slots of all the queues.
    pub fn count(&self) -> usize {
        self.queues.len() * self.depth
    }

    /// A queue that no queue pair uses lasts until another zone needs one, so that reconnecting is cheap.
    pub fn queue_for(&mut self, zone: &Arc<Zone>) -> Result<Arc<Object<ibv_srq>>, Error> {
        if let Some((_, found)) = self.queues.iter().find(|(_, receives)| receives.zone.number == zone.number) {
            return Ok(Arc::clone(&found.queue));
        }
        self.queues.retain(|_, receives| Arc::strong_count(&receives.queue) > 1);
        let entry = self.queues.vacant_entry();
        let receives = ReceiveQueue::new(zone, RECEIVE | (entry.key() as u64) << u16::BITS, self.depth)?;
        Ok(Arc::clone(&entry.insert(receives).queue))
    }

    /// The bytes that a successful receive brought, until it is given back.
    #[inline]
    pub fn arrival(&self, completion: &ibv_wc) -> Span<'_> {
        let start = self.queues[queue_index(completion)].slots.start(completion.wr_id as u16);
        // SAFETY: `post` gave the receive its slot as its id, and the device does not write it again until `recycle`,
        // which needs `&mut self`. The length is cut to the slot.
        unsafe { Span::new(start, SLOT.min(completion.byte_len as usize)) }
    }

    /// Zeroes the first `len` bytes of a successful receive.
    pub fn blank(&mut self, completion: &ibv_wc, len: usize) {
        let start = self.queues[queue_index(completion)].slots.start(completion.wr_id as u16);
        // SAFETY: the device has given the slot back, and the length is kept within it.
        unsafe { start.write_bytes(0, len.min(SLOT)) };
    }

    /// Gives a completion's slot back, if it has one.
    #[inline]
    pub fn recycle(&mut self, completion: &ibv_wc) {
        if completion.wr_id & RECEIVE != 0
            && let Some(receives) = self.queues.get_mut(queue_index(completion))
        {
            receives.slots.free.push(completion.wr_id as u16);
            if receives.slots.free.len() >= REPOST_BATCH.min(self.depth / 2)
                && let Err(error) = receives.post()
            {
                tracing::warn!("cannot post receives: {error}");
            }
        }
    }
}

#[inline]
fn queue_index(completion: &ibv_wc) -> usize {
    ((completion.wr_id & !RECEIVE) >> u16::BITS) as usize
}

impl ReceiveQueue {
    fn new(zone: &Arc<Zone>, first_id: u64, count: usize) -> Result<Self, Error> {
        let slots = Slots::new(count)?;
        let registration = Arc::new(Registration::of_buffers(&zone.domain, &slots.memory)?);
        let attr = ibv_srq_attr { max_wr: count as u32, max_sge: 1, srq_limit: 0 };
        // SAFETY: the registration is a parent, and so keeps both the domain and the memory that the queue will fill.
        let queue = unsafe {
            let raw = ibv_create_srq(zone.domain.raw(), &mut ibv_srq_init_attr { attr, ..zeroed() });
            Object::new("create a shared receive queue", raw, ibv_destroy_srq, &[registration.clone() as _])?
        };
        let mut receives = Self { queue: Arc::new(queue), zone: Arc::clone(zone), first_id, registration, slots };
        while !receives.slots.free.is_empty() {
            receives.post().map_err(Error::system("post receives"))?;
        }
        Ok(receives)
    }

    fn post(&mut self) -> std::io::Result<()> {
        let free = &self.slots.free;
        let batch = &free[free.len().saturating_sub(REPOST_BATCH)..];
        let mut requests: [(ibv_recv_wr, ibv_sge); REPOST_BATCH] = std::array::from_fn(|_| (zeroed(), zeroed()));
        let mut first = std::ptr::null_mut();
        for ((request, sge), &slot) in requests.iter_mut().zip(batch) {
            *sge = self.registration.sge(self.slots.start(slot), SLOT);
            *request = ibv_recv_wr { wr_id: self.first_id | u64::from(slot), next: first, sg_list: sge, num_sge: 1 };
            first = request;
        }
        self.slots.free.truncate(free.len() - batch.len());
        // SAFETY: the chain lives through the call, and names registered slots that nothing else uses.
        check(unsafe { ibv_post_srq_recv(self.queue.raw(), first, &mut std::ptr::null_mut()) })
    }
}
