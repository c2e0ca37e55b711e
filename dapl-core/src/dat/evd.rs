//! The event dispatcher.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::provider::{Device, Entry};
use super::{Cr, EvdId, Event, Ia};
use crate::Error;
use crate::evd::{Consumer, ring};

const HAS_WAITER: Error = Error::InvalidState("another thread is waiting on this EVD");

/// An event dispatcher: a bounded queue of [`Event`]s. Clones share the queue.
///
/// Any number of endpoints and service points may report to one EVD, and any thread may take from it. An event that
/// finds it full is lost, and the IA's [async EVD](Ia::async_evd) says so; a connection request that finds it full is
/// refused.
#[derive(Clone, Debug)]
pub struct Evd(Arc<Queue>);

#[derive(Debug)]
struct Queue {
    device: Arc<Device>,
    id: EvdId,
    entries: Consumer<Entry>,
    has_waiter: AtomicBool,
}

/// What [`Evd::wait`] found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Waited {
    /// The oldest event, or `None` if the time ran out before the threshold was reached.
    pub event: Option<Event>,
    /// How many events are still queued.
    pub nmore: usize,
}

impl Evd {
    /// The largest capacity.
    pub const MAX_CAPACITY: usize = (1 << 20) - 1;

    /// Makes an EVD that holds up to `capacity` events.
    ///
    /// # Errors
    /// Unless the capacity is from 1 to [`Evd::MAX_CAPACITY`].
    pub fn new(ia: &Ia, capacity: usize) -> Result<Self, Error> {
        Self::on(&ia.device, capacity)
    }

    pub(super) fn on(device: &Arc<Device>, capacity: usize) -> Result<Self, Error> {
        check_count("an EVD's capacity", capacity, Self::MAX_CAPACITY)?;
        let (producer, entries) = ring(capacity);
        let id = device.with(|state| Ok(state.handler.dispatchers.insert(producer)))?;
        Ok(Self(Arc::new(Queue { device: Arc::clone(device), id, entries, has_waiter: AtomicBool::new(false) })))
    }

    /// The name by which [`Event::Overflow`] knows this EVD.
    pub fn id(&self) -> EvdId {
        self.0.id
    }

    /// The most events that it holds.
    pub fn capacity(&self) -> usize {
        self.0.entries.capacity()
    }

    /// Removes the oldest event, taking no lock. If there is none, makes one pass over the links and looks again.
    ///
    /// # Errors
    /// [`Error::InvalidState`] while a thread is in [`Evd::wait`], or if this is an async EVD that has overflowed.
    pub fn dequeue(&self) -> Result<Option<Event>, Error> {
        let queue = &*self.0;
        let engine = queue.device.engine()?;
        if queue.has_waiter.load(Ordering::Relaxed) {
            return Err(HAS_WAITER);
        }
        let entry = queue.entries.pop().map(Ok).or_else(|| {
            engine.poll(|state| queue.entries.pop().map(Ok).or_else(|| state.handler.dispatchers.fault(queue.id)))
        });
        Ok(entry.transpose()?.map(|entry| queue.event(entry)))
    }

    /// Waits until `threshold` events are queued, and removes the oldest. If `timeout` passes first, removes none.
    ///
    /// # Errors
    /// [`Error::InvalidParameter`] unless the threshold is from 1 to the capacity; otherwise as [`Evd::dequeue`].
    pub fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<Waited, Error> {
        let queue = &*self.0;
        let engine = queue.device.engine()?;
        if queue.has_waiter.swap(true, Ordering::Acquire) {
            return Err(HAS_WAITER);
        }
        let entry = queue.take_at(threshold).or_else(|| {
            let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
            engine
                .wait(deadline, |state| queue.take_at(threshold).or_else(|| state.handler.dispatchers.fault(queue.id)))
        });
        let nmore = queue.entries.len();
        queue.has_waiter.store(false, Ordering::Release);
        Ok(Waited { event: entry.transpose()?.map(|entry| queue.event(entry)), nmore })
    }

    /// Changes the capacity and keeps the queued events.
    ///
    /// # Errors
    /// [`Error::InvalidParameter`] unless the capacity is from 1 to [`Evd::MAX_CAPACITY`]; [`Error::InvalidState`] if
    /// more events than that are queued, or while a thread is in [`Evd::wait`].
    pub fn resize(&self, capacity: usize) -> Result<(), Error> {
        check_count("an EVD's capacity", capacity, Self::MAX_CAPACITY)?;
        let queue = &*self.0;
        queue.device.with(|state| {
            if queue.has_waiter.load(Ordering::Relaxed) {
                return Err(HAS_WAITER);
            }
            state.handler.dispatchers.resize(queue.id, capacity)
        })
    }

    /// Checks that objects of `device` may report here.
    pub(super) fn serve(&self, device: &Arc<Device>) -> Result<EvdId, Error> {
        device.admit(&self.0.device, "EVD")?;
        Ok(self.id())
    }
}

impl Queue {
    /// The threshold is checked at every look, since a resize may slip in as the wait begins.
    fn take_at(&self, threshold: usize) -> Option<Result<Entry, Error>> {
        match check_count("the threshold on this EVD", threshold, self.entries.capacity()) {
            Err(error) => Some(Err(error)),
            Ok(()) if self.entries.len() < threshold => None,
            Ok(()) => self.entries.pop().map(Ok),
        }
    }

    /// Must be called without the engine's lock, which a [`Cr`] takes when it is dropped.
    fn event(&self, entry: Entry) -> Event {
        match entry {
            Entry::Completion(completion) => Event::Completion(completion),
            Entry::Request(request) => Event::Request(Cr { device: Arc::clone(&self.device), request }),
            Entry::Connection { ep, event } => Event::Connection { ep, event },
            Entry::Peer { ep, peer, event } => Event::Peer { ep, peer, event },
            Entry::Overflow { evd } => Event::Overflow { evd },
            Entry::Device(event) => Event::Device(event),
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.device.release(|state| {
            state.handler.dispatchers.remove(self.id);
            while let Some(entry) = self.entries.pop() {
                if let Entry::Request(request) = entry {
                    state.adapter.refuse(request.cr);
                }
            }
        });
    }
}

fn check_count(what: &str, count: usize, limit: usize) -> Result<(), Error> {
    if (1..=limit).contains(&count) {
        return Ok(());
    }
    Err(Error::InvalidParameter(format!("{what} must be from 1 to {limit}, not {count}")))
}
