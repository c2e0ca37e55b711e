//! Receive queues, which are kept filled with slots.
//!
//! A zone's queue pairs share one. It cannot serve all zones, since Soft-RoCE checks a receive's memory against its
//! queue pair's protection domain. On a card with no shared receive queues, each queue pair has a short one of its own.

use std::sync::Arc;
use std::{io, ptr};

use rdma_mummy_sys::*;
use slab::Slab;

use super::memory::Zone;
use super::object::{Object, check, zeroed};
use super::slots::{SLOT, Slots};
use crate::types::Error;
use crate::types::buffer::Span;

/// Marks the work-request id of a receive, whose low 16 bits are its slot, and the rest its queue's index.
pub(super) const RECEIVE: u64 = 1 << 63;
/// Receives are given back this many at a time, or fewer if there are few.
const REPOST_BATCH: usize = 16;

#[derive(Default)]
pub(super) struct Receives {
    queues: Slab<ReceiveQueue>,
    /// The slots of all the queues.
    count: usize,
}

struct ReceiveQueue {
    /// Dropped before the slots that it fills.
    owner: Owner,
    slots: Slots,
}

enum Owner {
    Shared(Arc<Object<ibv_srq>>),
    Pair(Arc<Object<ibv_qp>>),
}

impl Receives {
    pub fn count(&self) -> usize {
        self.count
    }

    /// Makes an empty shared queue that can grow to `capacity`, and returns its index.
    pub fn add_shared(&mut self, zone: &Arc<Zone>, capacity: usize) -> Result<usize, Error> {
        let attr = ibv_srq_attr { max_wr: capacity as u32, max_sge: 1, srq_limit: 0 };
        // SAFETY: the zone holds the domain, and the new queue holds the zone as a parent.
        let queue = unsafe {
            let raw = ibv_create_srq(zone.domain.raw(), &mut ibv_srq_init_attr { attr, ..zeroed() });
            Object::new("create a shared receive queue", raw, ibv_destroy_srq, &[zone.clone() as _])?
        };
        Ok(self.queues.insert(ReceiveQueue { owner: Owner::Shared(Arc::new(queue)), slots: Slots::default() }))
    }

    /// Takes charge of a queue pair's own empty queue, and returns its index.
    pub fn add_own(&mut self, qp: &Arc<Object<ibv_qp>>) -> usize {
        self.queues.insert(ReceiveQueue { owner: Owner::Pair(Arc::clone(qp)), slots: Slots::default() })
    }

    pub fn shared(&self, index: usize) -> Option<&Arc<Object<ibv_srq>>> {
        match &self.queues[index].owner {
            Owner::Shared(queue) => Some(queue),
            Owner::Pair(_) => None,
        }
    }

    pub fn depth(&self, index: usize) -> usize {
        self.queues[index].slots.len()
    }

    /// Posts `count` more receives.
    pub fn grow(&mut self, index: usize, zone: &Zone, count: usize) -> Result<(), Error> {
        let queue = &mut self.queues[index];
        queue.slots.grow(zone, count)?;
        self.count += count;
        while !queue.slots.free.is_empty() {
            queue.post(index).map_err(Error::system("post receives"))?;
        }
        Ok(())
    }

    pub fn remove(&mut self, index: usize) {
        self.count -= self.queues.remove(index).slots.len();
    }

    #[inline]
    fn start(&self, completion: &ibv_wc) -> *mut u8 {
        self.queues[queue_index(completion)].slots.start(completion.wr_id as u16)
    }

    /// The first bytes of a successful receive's slot, whether or not it brought so many.
    #[inline]
    pub fn front<const LEN: usize>(&self, completion: &ibv_wc) -> [u8; LEN] {
        const { assert!(LEN <= SLOT) };
        // SAFETY: the device has given the slot back, and all of a slot is mapped.
        unsafe { self.start(completion).cast::<[u8; LEN]>().read() }
    }

    /// The bytes that a successful receive brought from `offset` on, until it is given back.
    #[inline]
    pub fn arrival(&self, completion: &ibv_wc, offset: usize) -> Span<'_> {
        let len = SLOT.min(completion.byte_len as usize);
        let offset = offset.min(len);
        // SAFETY: `post` gave the receive its slot as its id, and the device does not write it again until `recycle`,
        // which needs `&mut self`. The offset and the length are cut to the slot.
        unsafe { Span::new(self.start(completion).add(offset), len - offset) }
    }

    /// Zeroes the first `len` bytes of a successful receive.
    pub fn blank(&mut self, completion: &ibv_wc, len: usize) {
        // SAFETY: the device has given the slot back, and the length is kept within it.
        unsafe { self.start(completion).write_bytes(0, len.min(SLOT)) };
    }

    /// Gives a completion's slot back, if it has one.
    #[inline]
    pub fn recycle(&mut self, completion: &ibv_wc) {
        let index = queue_index(completion);
        if completion.wr_id & RECEIVE != 0
            && let Some(queue) = self.queues.get_mut(index)
        {
            // A queue pair that has failed would flush the slot again, for ever.
            if completion.status == ibv_wc_status::IBV_WC_WR_FLUSH_ERR && matches!(queue.owner, Owner::Pair(_)) {
                return;
            }
            queue.slots.free.push(completion.wr_id as u16);
            if queue.slots.free.len() >= REPOST_BATCH.min(queue.slots.len() / 4)
                && let Err(error) = queue.post(index)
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
    /// Posts a batch of the free slots.
    fn post(&mut self, index: usize) -> io::Result<()> {
        let free = &self.slots.free;
        let batch = &free[free.len().saturating_sub(REPOST_BATCH)..];
        let mut requests: [(ibv_recv_wr, ibv_sge); REPOST_BATCH] = std::array::from_fn(|_| (zeroed(), zeroed()));
        let mut first = ptr::null_mut();
        for ((request, sge), &slot) in requests.iter_mut().zip(batch) {
            *sge = self.slots.sge(slot);
            let wr_id = RECEIVE | (index as u64) << u16::BITS | u64::from(slot);
            *request = ibv_recv_wr { wr_id, next: first, sg_list: sge, num_sge: 1 };
            first = request;
        }
        self.slots.free.truncate(free.len() - batch.len());
        // SAFETY: the chain lives through the call, and names registered slots that nothing else uses.
        check(unsafe {
            match &self.owner {
                Owner::Shared(queue) => ibv_post_srq_recv(queue.raw(), first, &mut ptr::null_mut()),
                Owner::Pair(qp) => ibv_post_recv(qp.raw(), first, &mut ptr::null_mut()),
            }
        })
    }
}
