//! An adapter's RDMA device: what all its queue pairs share.

use std::collections::VecDeque;
use std::mem::{self, MaybeUninit};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};

use foldhash::HashMap;
use rdma_mummy_sys::*;

use super::events::{AsyncEvent, CompletionQueue, DeviceEvents};
use super::memory::{DEFAULT_ZONE, Memory, Zone};
use super::object::{Object, check};
use super::rc_qp::SEND_DEPTH;
use super::slots::{Receives, Slots, receive_count};
use super::{Port, RcQp, Registration};
use crate::link::End;
use crate::os::Net;
use crate::settings::VerbsSettings;
use crate::types::{DeviceEvent, DtoError, EpId, Error, ReadLimits, Rights, Token};

const POLL_BATCH: usize = 32;

pub(crate) struct Device {
    pub(super) port: Port,
    pub(super) completions: CompletionQueue,
    events: DeviceEvents,
    pub(super) receives: Receives,
    pub(super) sends: Slots,
    pub(super) memory: Memory,
    /// By queue-pair number.
    owners: HashMap<u32, EpId>,
    /// Queue pairs made ahead of their connections, with the read limits that were asked for.
    prepared: HashMap<EpId, (RcQp, ReadLimits)>,
    /// Queue pairs made ahead for whichever connections come next, in the default zone and with default read limits.
    reserved: Vec<RcQp>,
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
        let default_zone = Zone::new(&port, &sends, DEFAULT_ZONE)?;
        let receives = Receives::new(count);
        let completions = CompletionQueue::new(&port, count + 8 * SEND_DEPTH)?;
        let events = DeviceEvents::new(&port)?;
        let memory = Memory::new(&port, default_zone);
        Ok(Self {
            port,
            completions,
            events,
            receives,
            sends,
            memory,
            owners: HashMap::default(),
            prepared: HashMap::default(),
            reserved: Vec::new(),
            pending: VecDeque::new(),
            early: Vec::new(),
            dropped: mpsc::channel(),
        })
    }

    pub fn describe(&self) -> String {
        self.port.to_string()
    }

    /// In bytes.
    pub fn mtu(&self) -> usize {
        128 << self.port.mtu
    }

    /// Has `net` report [`Token::Device`] whenever [`handle_events`](Self::handle_events) has something to do.
    pub fn watch(&self, net: &mut Net) -> Result<(), Error> {
        net.watch_file(self.completions.file.as_fd(), Token::Device)?;
        net.watch_file(self.events.file.as_fd(), Token::Device)?;
        self.memory.cache.unmap_eventfd().map_or(Ok(()), |eventfd| net.watch_eventfd(eventfd, Token::Device))
    }

    /// Returns the endpoints whose queue pairs the device has given up, and what happened to the device as a whole.
    pub fn handle_events(&mut self) -> (Vec<(EpId, End)>, Vec<DeviceEvent>) {
        self.memory.cache.unpin_unmapped();
        self.completions.acknowledge();
        let (mut failed, mut events) = (Vec::new(), Vec::new());
        while let Some(event) = self.events.next() {
            match event {
                AsyncEvent::QueuePair { number, status, cause } => {
                    failed.extend(self.owner(number).map(|ep| (ep, End::local(status, cause))));
                }
                AsyncEvent::Device(event) => {
                    tracing::warn!("{}:{}: {event}", self.port.name, self.port.number);
                    if matches!(event, DeviceEvent::Failed(_)) {
                        let end = || End::remote(DtoError::Transport, event.to_string());
                        failed.extend(self.owners.values().map(|&ep| (ep, end())));
                    }
                    events.push(event);
                }
            }
        }
        (failed, events)
    }

    /// Has the next completion make its descriptor readable. False if there are some already.
    pub fn arm(&mut self) -> bool {
        if !self.is_in_use() {
            return true;
        }
        self.destroy_dropped();
        self.completions.arm();
        self.poll();
        self.pending.is_empty()
    }

    pub(super) fn zone(&mut self, number: u32) -> Result<Arc<Zone>, Error> {
        self.memory.zone(&self.port, &self.sends, number)
    }

    /// A queue pair for `ep`, ready to be connected.
    pub fn create_qp(&mut self, ep: EpId, zone: u32, reads: ReadLimits) -> Result<RcQp, Error> {
        if let Some((qp, _)) = self.prepared.remove(&ep).filter(|(qp, asked)| (qp.zone.number, *asked) == (zone, reads))
        {
            return Ok(qp);
        }
        if let Some(qp) = self.reserved.pop_if(|_| (zone, reads) == (DEFAULT_ZONE, ReadLimits::default())) {
            self.assign(qp.number(), ep);
            return Ok(qp);
        }
        self.create_new_qp(ep, zone, reads)
    }

    /// Makes sure that the next `count` connections with default attributes get queue pairs.
    pub fn reserve_qps(&mut self, count: usize) -> Result<(), Error> {
        while self.reserved.len() < count {
            let qp = self.create_new_qp(EpId::default(), DEFAULT_ZONE, ReadLimits::default())?;
            self.reserved.push(qp);
        }
        Ok(())
    }

    fn create_new_qp(&mut self, ep: EpId, zone: u32, reads: ReadLimits) -> Result<RcQp, Error> {
        loop {
            match self.try_create_qp(ep, zone, reads) {
                // A queue pair's queues count as locked memory, so evicting from the cache may make room.
                Err(error) if self.memory.cache.evict_for(0, &error) => {}
                result => return result,
            }
        }
    }

    /// Makes the queue pair that the next [`create_qp`](Self::create_qp) with these arguments gives.
    pub fn prepare_qp(&mut self, ep: EpId, zone: u32, reads: ReadLimits) -> Result<(), Error> {
        let qp = self.create_qp(ep, zone, reads)?;
        self.prepared.insert(ep, (qp, reads));
        Ok(())
    }

    pub fn discard_prepared(&mut self, ep: EpId) {
        self.prepared.remove(&ep);
        self.destroy_dropped();
    }

    fn try_create_qp(&mut self, ep: EpId, zone: u32, reads: ReadLimits) -> Result<RcQp, Error> {
        let (zone, receives) = self.reserve_queues(zone)?;
        let qp = RcQp::new(self, zone, &receives, reads, self.dropped.0.clone())?;
        self.assign(qp.number(), ep);
        Ok(qp)
    }

    /// Prepares for one more queue pair in `zone`, and gives the queue that it is to receive from.
    pub(super) fn reserve_queues(&mut self, zone: u32) -> Result<(Arc<Zone>, Arc<Object<ibv_srq>>), Error> {
        self.destroy_dropped();
        let zone = self.zone(zone)?;
        let receives = self.receives.queue_for(&zone)?;
        // When a queue pair fails, even its unsignalled work completes.
        let needed = self.receives.count() + (self.owners.len() + 1) * SEND_DEPTH;
        if needed > self.completions.queue.field(|queue| queue.cqe) as usize {
            let size = (2 * needed).min(self.port.limits.max_cqe as usize).max(needed);
            // SAFETY: `self` holds the queue, and `&mut self` keeps other threads from polling it.
            let resized = check(unsafe { ibv_resize_cq(self.completions.queue.raw(), size as i32) });
            resized.map_err(Error::system("grow the completion queue for another connection"))?;
        }
        Ok((zone, receives))
    }

    /// Has the completions of a new queue pair go to `ep`.
    pub(super) fn assign(&mut self, qp: u32, ep: EpId) {
        self.owners.insert(qp, ep);
    }

    /// Destroys a queue pair that is stopped.
    pub(super) fn retire(&mut self, qp: Object<ibv_qp>) {
        // It cannot fail, as the receiver is here.
        let _ = self.dropped.0.send(qp);
        self.destroy_dropped();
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
        // SAFETY: `Memory::register` has the same requirement as this function.
        unsafe { self.memory.register(&self.port, &zone, start, len, rights) }
    }

    /// Follows the drop of what [`register`](Self::register) gave.
    pub fn deregistered(&mut self, zone: u32, start: *mut u8) {
        self.memory.forget(zone, start);
    }

    #[inline]
    pub fn is_in_use(&self) -> bool {
        !self.owners.is_empty()
    }

    pub fn owner(&self, qp: u32) -> Option<EpId> {
        self.owners.get(&qp).copied()
    }

    /// Polls a batch of completions. True if there may be more.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let mut batch = [MaybeUninit::<ibv_wc>::uninit(); POLL_BATCH];
        // SAFETY: the batch has room for as many as are asked for. A failure is also a device event.
        let count = unsafe { ibv_poll_cq(self.completions.queue.raw(), POLL_BATCH as i32, batch.as_mut_ptr().cast()) };
        for completion in &batch[..count.max(0) as usize] {
            // SAFETY: the call has filled the first `count`.
            self.pending.push_back(unsafe { completion.assume_init() });
        }
        count == POLL_BATCH as i32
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
        self.destroy_dropped();
    }

    /// A connection has opened, so what was held is looked at again.
    pub fn release_held(&mut self) {
        self.early.drain(..).rev().for_each(|completion| self.pending.push_front(completion));
    }

    /// Destroys the queue pairs that were dropped. Afterwards they touch no memory.
    pub fn destroy_dropped(&mut self) {
        while let Ok(qp) = self.dropped.1.try_recv() {
            let number = qp.field(|qp| qp.qp_num);
            // Some drivers discard a destroyed pair's completions, and with them receive slots.
            while self.poll() {}
            drop(qp);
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
