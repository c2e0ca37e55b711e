//! An adapter's RDMA device: what all its queue pairs share.

use std::collections::VecDeque;
use std::mem::{self, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, mpsc};

use foldhash::HashMap;
use rdma_mummy_sys::*;

use super::events::{CompletionQueue, DeviceEvents};
use super::memory::{HOME, Memory, Zone};
use super::object::{Object, check};
use super::pair::SEND_DEPTH;
use super::slots::{Receives, Slots, receive_count};
use super::{Pair, Port, Registration};
use crate::settings::VerbsSettings;
use crate::types::{EpId, Error, ReadLimits, Rights};

const POLL_BATCH: usize = 32;

pub(crate) struct Device {
    pub port: Port,
    pub completions: CompletionQueue,
    pub events: DeviceEvents,
    pub(super) receives: Receives,
    pub(super) sends: Slots,
    pub(super) memory: Memory,
    /// By queue-pair number.
    owners: HashMap<u32, EpId>,
    /// Queue pairs made ahead of their connections, with the read limits that were asked for.
    prepared: HashMap<EpId, (Pair, ReadLimits)>,
    /// Queue pairs made ahead for whichever connections come next, in the home zone and with default read limits.
    stock: Vec<Pair>,
    /// Polled and not yet handled, oldest first.
    pending: VecDeque<ibv_wc>,
    /// Arrivals that overtook their connection's handshake.
    early: Vec<ibv_wc>,
    /// Queue pairs that were dropped. Their completions must leave the queue before their numbers are used again.
    dropped: (mpsc::Sender<Object<ibv_qp>>, mpsc::Receiver<Object<ibv_qp>>),
}

impl Device {
    pub fn open(settings: &VerbsSettings) -> Result<Self, Error> {
        let port = Port::choose(settings)?;
        let count = receive_count(&port.limits);
        let sends = Slots::new(count / 2)?;
        let home = Zone::new(&port, &sends, HOME)?;
        let receives = Receives::new(count);
        let completions = CompletionQueue::new(&port, count + 8 * SEND_DEPTH)?;
        let events = DeviceEvents::new(&port)?;
        let memory = Memory::new(&port, home);
        let (owners, prepared, stock, pending, early) = Default::default();
        let dropped = mpsc::channel();
        Ok(Self {
            port,
            completions,
            events,
            receives,
            sends,
            memory,
            owners,
            prepared,
            stock,
            pending,
            early,
            dropped,
        })
    }

    pub fn zone(&mut self, number: u32) -> Result<Arc<Zone>, Error> {
        self.memory.zone(&self.port, &self.sends, number)
    }

    /// A queue pair for `ep`, ready to be connected.
    pub fn create_pair(&mut self, ep: EpId, zone: u32, reads: ReadLimits) -> Result<Pair, Error> {
        if let Some((pair, _)) =
            self.prepared.remove(&ep).filter(|(pair, asked)| (pair.zone.number, *asked) == (zone, reads))
        {
            return Ok(pair);
        }
        if let Some(pair) = self.stock.pop_if(|_| (zone, reads) == (HOME, ReadLimits::default())) {
            self.assign(pair.number(), ep);
            return Ok(pair);
        }
        self.create_new_pair(ep, zone, reads)
    }

    /// Makes sure that the next `count` connections with default attributes get queue pairs.
    pub fn stock_pairs(&mut self, count: usize) -> Result<(), Error> {
        while self.stock.len() < count {
            let pair = self.create_new_pair(EpId::default(), HOME, ReadLimits::default())?;
            self.stock.push(pair);
        }
        Ok(())
    }

    fn create_new_pair(&mut self, ep: EpId, zone: u32, reads: ReadLimits) -> Result<Pair, Error> {
        loop {
            match self.try_create_pair(ep, zone, reads) {
                // Its queues count as locked memory.
                Err(error) if self.memory.cache.evict_for(0, &error) => {}
                result => return result,
            }
        }
    }

    /// Makes the queue pair that the next [`create_pair`](Self::create_pair) with these arguments gives.
    pub fn prepare_pair(&mut self, ep: EpId, zone: u32, reads: ReadLimits) -> Result<(), Error> {
        self.create_pair(ep, zone, reads).map(|pair| _ = self.prepared.insert(ep, (pair, reads)))
    }

    pub fn discard_prepared(&mut self, ep: EpId) {
        self.prepared.remove(&ep);
        self.bury();
    }

    fn try_create_pair(&mut self, ep: EpId, zone: u32, reads: ReadLimits) -> Result<Pair, Error> {
        let (zone, receives) = self.make_room(zone)?;
        let pair = Pair::new(self, zone, &receives, reads, self.dropped.0.clone())?;
        self.assign(pair.number(), ep);
        Ok(pair)
    }

    /// Prepares for one more queue pair in `zone`, and gives the queue that it is to receive from.
    pub(super) fn make_room(&mut self, zone: u32) -> Result<(Arc<Zone>, Arc<Object<ibv_srq>>), Error> {
        self.bury();
        let zone = self.zone(zone)?;
        let receives = self.receives.queue_for(&zone)?;
        // When a queue pair fails, even its unsignalled work completes.
        let needed = self.receives.count() + (self.owners.len() + 1) * SEND_DEPTH;
        if needed > self.completions.queue.field(|queue| queue.cqe) as usize {
            let size = (2 * needed).min(self.port.limits.max_cqe as usize).max(needed);
            // SAFETY: the queue is alive, and no other thread uses it.
            let resized = check(unsafe { ibv_resize_cq(self.completions.queue.raw(), size as i32) });
            resized.map_err(Error::system("grow the completion queue for another connection"))?;
        }
        Ok((zone, receives))
    }

    /// Has the completions of a new queue pair go to `ep`.
    pub(super) fn assign(&mut self, queue_pair: u32, ep: EpId) {
        self.owners.insert(queue_pair, ep);
    }

    /// Destroys a queue pair that is stopped.
    pub(super) fn retire(&mut self, queue_pair: Object<ibv_qp>) {
        // It cannot fail, as the receiver is here.
        let _ = self.dropped.0.send(queue_pair);
        self.bury();
    }

    /// Registers a region of the consumer's.
    ///
    /// # Safety
    /// The memory stays mapped and writable for as long as the registration lives.
    pub unsafe fn register(
        &mut self,
        zone: u32,
        start: *mut u8,
        len: usize,
        rights: Rights,
    ) -> Result<Arc<Registration>, Error> {
        let zone = self.zone(zone)?;
        // SAFETY: the caller's word.
        unsafe { self.memory.register(&self.port, &zone, start, len, rights) }
    }

    /// Follows the drop of what [`register`](Self::register) gave.
    pub fn deregistered(&mut self, zone: u32, start: *mut u8) {
        self.memory.forget(zone, start);
    }

    /// Rings when the program has unmapped much, which [`unpin_unmapped`](Self::unpin_unmapped) then frees.
    pub fn unmapping_bell(&self) -> Option<BorrowedFd<'_>> {
        self.memory.cache.bell()
    }

    pub fn unpin_unmapped(&mut self) {
        self.memory.cache.tidy();
    }

    #[inline]
    pub fn is_in_use(&self) -> bool {
        !self.owners.is_empty()
    }

    pub fn owner(&self, queue_pair: u32) -> Option<EpId> {
        self.owners.get(&queue_pair).copied()
    }

    pub fn all_owners(&self) -> Vec<EpId> {
        self.owners.values().copied().collect()
    }

    /// Polls a batch of completions. True if there may be more.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let mut batch = [MaybeUninit::<ibv_wc>::uninit(); POLL_BATCH];
        // SAFETY: the batch has room for as many as are asked for. A failure is also a device event.
        let count = unsafe { ibv_poll_cq(self.completions.queue.raw(), POLL_BATCH as i32, batch.as_mut_ptr().cast()) };
        // SAFETY: the call filled so many.
        self.pending
            .extend(batch[..count.max(0) as usize].iter().map(|completion| unsafe { completion.assume_init() }));
        count == POLL_BATCH as i32
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The oldest polled completion, which must be given to [`recycle`](Self::recycle) or [`hold`](Self::hold).
    #[inline]
    pub fn next_completion(&mut self) -> Option<ibv_wc> {
        self.pending.pop_front()
    }

    #[inline]
    pub fn recycle(&mut self, completion: &ibv_wc) {
        self.receives.recycle(completion);
    }

    /// Keeps a completion until its connection opens.
    pub fn hold(&mut self, completion: ibv_wc) {
        self.early.push(completion);
        self.bury();
    }

    /// A connection has opened, so what was held is looked at again.
    pub fn release_held(&mut self) {
        self.early.drain(..).rev().for_each(|completion| self.pending.push_front(completion));
    }

    /// Destroys the queue pairs that were dropped. Afterwards they touch no memory.
    pub fn bury(&mut self) {
        while let Ok(queue_pair) = self.dropped.1.try_recv() {
            let number = queue_pair.field(|queue_pair| queue_pair.qp_num);
            // Some drivers discard a destroyed pair's completions, and with them receive slots.
            while self.poll() {}
            drop(queue_pair);
            while self.poll() {}
            self.owners.remove(&number);
            let mut lives = |completion: &ibv_wc| {
                if completion.qp_num == number {
                    self.receives.recycle(completion);
                }
                completion.qp_num != number
            };
            self.pending.retain(&mut lives);
            self.early = mem::take(&mut self.early).into_iter().filter(lives).collect();
        }
    }
}
