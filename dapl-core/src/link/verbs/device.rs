//! One port of an RDMA device, as an adapter uses it: what all its queue pairs share.

use std::collections::VecDeque;
use std::mem::{self, MaybeUninit};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};

use foldhash::HashMap;
use rdma_mummy_sys::*;
use slab::Slab;

use super::budget::{Budget, lockable};
use super::events::{AsyncEvent, CompletionQueue, DeviceEvents};
use super::memory::{DEFAULT_ZONE, Memory, Zone};
use super::object::Object;
use super::pairs::{Pair, ZoneQueues};
use super::receives::Receives;
use super::send_queue::{Chain, RELIABLE};
use super::survey::open_port;
use super::{Port, RcQp, Registration};
use crate::link::{End, UsablePort};
use crate::os::Net;
use crate::settings::Settings;
use crate::types::{DeviceEvent, DtoError, EpId, Error, PortInfo, Privileges, ReadLimits, Token};

const POLL_BATCH: usize = 32;

pub(crate) struct Device {
    /// Its place among its adapter's [`Devices`](crate::link::Devices).
    pub(super) index: usize,
    pub(super) port: Port,
    settings: Settings,
    pub(super) budget: Budget,
    /// The inline size that the card has agreed to be asked for.
    pub(super) inline_size: Option<u32>,
    /// Whether it tells how far a queue pair has received, once that has been tried.
    pub(super) reports_positions: Option<bool>,
    pub(super) is_port_down: bool,
    pub(super) completions: CompletionQueue,
    pub(super) events: DeviceEvents,
    /// Why it can be used no more, if so.
    pub(super) failure: Option<String>,
    /// Read and not yet handled.
    unhandled: VecDeque<AsyncEvent>,
    /// Queue pairs made ahead of their connections, with the read limits that were asked for.
    prepared: HashMap<EpId, (RcQp, ReadLimits)>,
    /// Queue pairs made ahead for whichever connections come next, in the default zone and with default read limits.
    reserved: Vec<RcQp>,
    pub(super) pairs: Slab<Pair>,
    pub(super) by_number: HashMap<u32, usize>,
    /// Queue pairs that were dropped. Their completions must leave the queue before their numbers are used again.
    pub(super) dropped: (mpsc::Sender<usize>, mpsc::Receiver<usize>),
    /// Connected queue pairs that were dropped while the port was down. They are reset, and destroyed once it is up.
    pub(super) awaiting_port: Vec<Arc<Object<ibv_qp>>>,
    pub(super) receives: Receives,
    pub(super) zones: Slab<ZoneQueues>,
    pub(super) memory: Memory,
    pub(super) chain: Box<Chain>,
    /// Of all reliable queue pairs.
    pub(super) sends_in_flight: usize,
    /// The entries of the completion queue that single queue pairs keep for their sends.
    pub(super) reserved_completions: usize,
    /// Polled and not yet handled, oldest first.
    pending: VecDeque<ibv_wc>,
    /// Arrivals that overtook their connection's handshake.
    early: Vec<ibv_wc>,
}

impl Device {
    pub fn open(port: &UsablePort, settings: &Settings, index: usize) -> Result<Self, Error> {
        let port = open_port(port, settings)?;
        let budget = Budget::new(&port.limits, lockable());
        Ok(Self {
            index,
            settings: settings.clone(),
            budget,
            inline_size: None,
            reports_positions: None,
            is_port_down: false,
            completions: CompletionQueue::new(&port, budget.completions)?,
            events: DeviceEvents::new(&port)?,
            failure: None,
            unhandled: VecDeque::new(),
            prepared: HashMap::default(),
            reserved: Vec::new(),
            pairs: Slab::new(),
            by_number: HashMap::default(),
            dropped: mpsc::channel(),
            awaiting_port: Vec::new(),
            receives: Receives::default(),
            zones: Slab::new(),
            memory: Memory::new(&port, Zone::new(&port, DEFAULT_ZONE)?),
            chain: Chain::new(),
            sends_in_flight: 0,
            reserved_completions: 0,
            pending: VecDeque::new(),
            early: Vec::new(),
            port,
        })
    }

    pub fn describe(&self) -> String {
        self.port.to_string()
    }

    /// Its port as it is now, which may differ from how it was found.
    pub fn port_info(&self) -> PortInfo {
        self.port.info
    }

    /// In bytes.
    pub fn mtu(&self) -> usize {
        128 << self.port.mtu
    }

    /// Has `net` report [`Token::Completions`] and [`Token::Device`].
    pub fn watch(&self, net: &mut Net) -> Result<(), Error> {
        net.watch_file(self.completions.file.as_fd(), Token::Completions(self.index))?;
        net.watch_file(self.events.file.as_fd(), Token::Device)?;
        // All the caches of a process share this one.
        let unmaps = self.memory.cache.unmap_eventfd().filter(|_| self.index == 0);
        unmaps.map_or(Ok(()), |eventfd| net.watch_eventfd(eventfd, Token::Device))
    }

    /// Makes the descriptor of [`Token::Completions`] unreadable again.
    pub fn acknowledge_completions(&self) {
        self.completions.acknowledge();
    }

    /// Makes those of [`Token::Device`] unreadable again. [`handle_events`](Self::handle_events) must follow.
    pub fn read_descriptors(&mut self) {
        self.memory.cache.unpin_unmapped();
        self.read_events();
    }

    pub(super) fn read_events(&mut self) {
        while let Some(event) = self.events.next() {
            match event {
                AsyncEvent::Drained { number } => {
                    if let Some(&index) = self.by_number.get(&number) {
                        self.pairs[index].may_receive = false;
                    }
                }
                event => {
                    if let AsyncEvent::Device(failure @ DeviceEvent::Failed(_)) = &event {
                        self.failure = Some(failure.to_string());
                    }
                    self.unhandled.push_back(event);
                }
            }
        }
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        !self.unhandled.is_empty()
    }

    /// Returns the endpoints whose queue pairs the device has given up, and what happened to the device as a whole.
    pub fn handle_events(&mut self, net: &mut Net) -> (Vec<(EpId, End)>, Vec<DeviceEvent>) {
        let (mut failed, mut events) = (Vec::new(), Vec::new());
        while let Some(event) = self.unhandled.pop_front() {
            match event {
                AsyncEvent::Drained { .. } => {}
                AsyncEvent::QueuePair { number, status, cause } => {
                    failed.extend(self.owner(number).map(|ep| (ep, End::local(status, cause))));
                }
                AsyncEvent::Device(event) => {
                    self.report(&event);
                    if matches!(event, DeviceEvent::Failed(_)) {
                        // Those of a device that is unplugged stay readable for ever.
                        net.unwatch_file(self.completions.file.as_fd());
                        net.unwatch_file(self.events.file.as_fd());
                        let end = || End::remote(DtoError::Transport, event.to_string());
                        failed.extend(self.pairs.iter().map(|(_, pair)| (pair.ep, end())));
                    }
                    events.push(event);
                }
            }
        }
        (failed, events)
    }

    /// Reads the port again, and logs the event. Any container that starts changes the GID table, which is no news.
    fn report(&mut self, event: &DeviceEvent) {
        if matches!(event, DeviceEvent::PortDown | DeviceEvent::PortUp) {
            self.is_port_down = *event == DeviceEvent::PortDown;
        }
        if !self.is_port_down {
            self.awaiting_port.clear();
        }
        let has_changed = self.port.refresh(&self.settings);
        if has_changed || !matches!(event, DeviceEvent::PortChanged(_)) {
            tracing::warn!("{}: {event}", self.port.id);
        }
    }

    /// Has the next completion make its descriptor readable. False if there are some already.
    pub fn arm(&mut self) -> bool {
        if !self.is_in_use() {
            return true;
        }
        self.destroy_dropped();
        self.completions.arm();
        while self.poll() {}
        self.pending.is_empty() && !self.has_events()
    }

    pub(super) fn zone(&mut self, number: u32) -> Result<Arc<Zone>, Error> {
        self.memory.zone(&self.port, number)
    }

    pub(super) fn check_working(&self) -> Result<(), Error> {
        self.failure.clone().map_or(Ok(()), |failure| Err(Error::LinkUnavailable(failure)))
    }

    /// Fails while its port is down. The kernel would otherwise block for a second, in search of the neighbour.
    pub fn check_port(&self) -> Result<(), Error> {
        let down = || Error::system("use its RDMA port")(std::io::ErrorKind::NetworkDown);
        if self.is_port_down { Err(down()) } else { Ok(()) }
    }

    /// A queue pair for `ep`, ready to be connected.
    pub fn create_qp(&mut self, ep: EpId, zone: u32, reads: ReadLimits) -> Result<RcQp, Error> {
        self.check_working()?;
        if let Some((qp, _)) = self.prepared.remove(&ep).filter(|(qp, asked)| (qp.zone.number, *asked) == (zone, reads))
        {
            return Ok(qp);
        }
        if let Some(qp) = self.reserved.pop_if(|_| (zone, reads) == (DEFAULT_ZONE, ReadLimits::default())) {
            self.pairs[qp.index()].ep = ep;
            return Ok(qp);
        }
        self.create_new_qp(ep, zone, reads)
    }

    /// Makes sure that the next `count` connections with default attributes get queue pairs.
    pub fn reserve_qps(&mut self, count: usize) -> Result<(), Error> {
        // A failed device is not short of them: waiting would only delay the turn to another.
        while self.reserved.len() < count && self.failure.is_none() {
            let qp = self.create_new_qp(EpId::default(), DEFAULT_ZONE, ReadLimits::default())?;
            self.reserved.push(qp);
        }
        Ok(())
    }

    fn create_new_qp(&mut self, ep: EpId, zone: u32, reads: ReadLimits) -> Result<RcQp, Error> {
        loop {
            match RcQp::new(self, ep, zone, reads) {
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

    /// Registers a region of the consumer's.
    ///
    /// # Safety
    /// The memory stays mapped and writable for as long as the registration lives.
    pub unsafe fn register(
        &mut self,
        zone: u32,
        start: *mut u8,
        len: usize,
        privileges: Privileges,
    ) -> Result<Arc<Registration>, Error> {
        let zone = self.zone(zone)?;
        // SAFETY: `Memory::register` has the same requirement as this function.
        unsafe { self.memory.register(&self.port, &zone, start, len, privileges) }
    }

    /// The device's key for the region that the adapter calls `key`. The first call pins it, if it can.
    ///
    /// # Safety
    /// The memory stays mapped until [`revoke_region`](Self::revoke_region).
    pub unsafe fn grant_region(&mut self, key: u32, memory: (*mut u8, usize), privileges: Privileges) -> Option<u32> {
        let zone = self.zone(DEFAULT_ZONE).ok()?;
        // SAFETY: `Memory::grant_region` has the same requirement as this function.
        unsafe { self.memory.grant_region(&zone, key, memory, privileges) }
    }

    pub fn revoke_region(&mut self, key: u32, start: *mut u8) {
        self.memory.revoke_region(key, start);
    }

    /// Follows the drop of what [`register`](Self::register) gave.
    pub fn deregistered(&mut self, zone: u32, start: *mut u8) {
        self.memory.forget(zone, start);
    }

    /// Whether passes must look at it.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        !self.pairs.is_empty() || self.has_events()
    }

    #[inline]
    pub fn owner(&self, qp: u32) -> Option<EpId> {
        self.by_number.get(&qp).map(|&index| self.pairs[index].ep)
    }

    /// Polls a batch of completions. True if there may be more.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let mut batch = [MaybeUninit::<ibv_wc>::uninit(); POLL_BATCH];
        // SAFETY: the batch has room for as many as are asked for. A failure is also a device event.
        let count = unsafe { ibv_poll_cq(self.completions.queue.raw(), POLL_BATCH as i32, batch.as_mut_ptr().cast()) };
        for completion in &batch[..count.max(0) as usize] {
            // SAFETY: the call has filled the first `count`.
            let completion = unsafe { completion.assume_init_ref() };
            if completion.wr_id & RELIABLE == 0 || self.reap(completion) {
                self.pending.push_back(*completion);
            }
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

    /// Forgets all that is known of a queue pair that is destroyed, so that its number can be used again.
    pub(super) fn discard_completions(&mut self, number: u32) {
        let mut lives = |completion: &ibv_wc| {
            if completion.qp_num == number {
                self.receives.recycle(completion);
            }
            completion.qp_num != number
        };
        self.pending.retain(&mut lives);
        self.early = mem::take(&mut self.early).into_iter().filter(lives).collect();
        self.unhandled.retain(|event| !matches!(event, AsyncEvent::QueuePair { number: its, .. } if *its == number));
    }
}
