//! The event dispatcher.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::provider::{Entry, IaId, SharedEngine, WaitState};
use super::{Cno, Cr, EvdCounters, EvdId, Event, Ia};
use crate::evd::{Consumer, ring};
use crate::sync::thread_id;
use crate::types::Error;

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
    engine: Arc<SharedEngine>,
    id: EvdId,
    entries: Consumer<Entry>,
    wait_state: Arc<WaitState>,
    cno: Mutex<Option<Cno>>,
    counts: Counts,
}

#[derive(Debug, Default)]
struct Counts {
    waits: Count,
    blocked_waits: Count,
    found: Count,
    not_found: Count,
}

/// Counts without a locked instruction.
#[derive(Debug, Default)]
struct Count(AtomicU64);

impl Count {
    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn add_one(&self) {
        self.0.store(self.get() + 1, Ordering::Relaxed);
    }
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
        Self::on(&ia.engine, Some(ia.id()), capacity)
    }

    pub(super) fn on(engine: &Arc<SharedEngine>, owner: Option<IaId>, capacity: usize) -> Result<Self, Error> {
        check_count("an EVD's capacity", capacity, Self::MAX_CAPACITY)?;
        let (producer, entries) = ring(capacity);
        let wait_state = Arc::default();
        let id = engine.with(|state| Ok(state.handler.dispatchers.insert(producer, Arc::clone(&wait_state), owner)))?;
        let engine = Arc::clone(engine);
        Ok(Self(Arc::new(Queue { engine, id, entries, wait_state, cno: Mutex::new(None), counts: Counts::default() })))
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
        let engine = queue.engine.get()?;
        if queue.wait_state.waiter.load(Ordering::Relaxed) != 0 {
            return Err(HAS_WAITER);
        }
        let entry = queue.entries.pop().map(Ok).or_else(|| {
            engine.poll(
                #[inline(always)]
                |state| queue.entries.pop().map(Ok).or_else(|| state.handler.dispatchers.fault(queue.id)),
            )
        });
        if entry.is_some() { &queue.counts.found } else { &queue.counts.not_found }.add_one();
        Ok(entry.transpose()?.map(|entry| queue.event(entry)))
    }

    /// Waits until `threshold` events are queued, and removes the oldest. If `timeout` passes first, removes none.
    ///
    /// # Errors
    /// [`Error::InvalidParameter`] unless the threshold is from 1 to the capacity; [`Error::Unwaitable`];
    /// [`Error::Aborted`]; otherwise as [`Evd::dequeue`].
    pub fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<Waited, Error> {
        let queue = &*self.0;
        let engine = queue.engine.get()?;
        if queue.wait_state.waiter.compare_exchange(0, thread_id(), Ordering::Acquire, Ordering::Relaxed).is_err() {
            return Err(HAS_WAITER);
        }
        queue.counts.waits.add_one();
        let waitable_changes = queue.wait_state.waitable_changes.load(Ordering::Relaxed);
        let entry = queue.interruption(waitable_changes).or_else(|| queue.take_at(threshold)).or_else(|| {
            queue.counts.blocked_waits.add_one();
            engine.wait(deadline_after(timeout), |state| {
                let dispatchers = &mut state.handler.dispatchers;
                let signalled = || dispatchers.take_signal(queue.id).then(|| queue.take_at(threshold))?;
                queue.interruption(waitable_changes).or_else(signalled).or_else(|| dispatchers.fault(queue.id))
            })
        });
        let nmore = queue.entries.len();
        queue.wait_state.waiter.store(0, Ordering::Release);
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
        queue.engine.with(|state| {
            if queue.wait_state.waiter.load(Ordering::Relaxed) != 0 {
                return Err(HAS_WAITER);
            }
            state.handler.dispatchers.resize(queue.id, capacity)
        })
    }

    /// Queues an [`Event::Software`].
    ///
    /// # Errors
    /// [`Error::QueueFull`], which is no overflow.
    pub fn post(&self, value: u64) -> Result<(), Error> {
        self.0.engine.with(|state| {
            let queued = state.handler.dispatchers.try_offer(self.id(), Entry::Event(Event::Software(value)), true);
            state.notify();
            queued.then_some(()).ok_or(Error::QueueFull("EVD"))
        })
    }

    /// While it is not waitable every wait fails with [`Error::Unwaitable`], also one that has begun. Dequeues still work.
    pub fn set_waitable(&self, is_waitable: bool) {
        self.0.engine.unless_forked(|state| {
            self.0.wait_state.waitable_changes.fetch_add((is_waitable != self.is_waitable()).into(), Ordering::Relaxed);
            state.notify();
        });
    }

    /// Whether waits are allowed.
    pub fn is_waitable(&self) -> bool {
        self.0.wait_state.waitable_changes.load(Ordering::Relaxed).is_multiple_of(2)
    }

    /// Fails every wait, now and later, with [`Error::Aborted`].
    pub fn abort(&self) {
        self.0.wait_state.is_aborted.store(true, Ordering::Relaxed);
        self.0.engine.unless_forked(|state| state.notify());
    }

    /// Has later events trigger `cno`, or none.
    ///
    /// # Errors
    /// If `cno` belongs to another IA.
    pub fn set_cno(&self, cno: Option<&Cno>) -> Result<(), Error> {
        let key = cno.map(|cno| cno.id_for(&self.0.engine)).transpose()?;
        let mut attached = self.0.cno.lock().unwrap_or_else(PoisonError::into_inner);
        self.0.engine.unless_forked(|state| state.handler.dispatchers.set_cno(self.id(), key));
        *attached = cno.cloned();
        Ok(())
    }

    /// While it is disabled its events trigger no CNO. Nothing else changes.
    pub fn set_enabled(&self, is_enabled: bool) {
        self.0.engine.unless_forked(|state| *state.handler.dispatchers.is_enabled(self.id()) = is_enabled);
    }

    /// Whether its events may trigger a CNO.
    pub fn is_enabled(&self) -> bool {
        self.0.engine.with(|state| Ok(*state.handler.dispatchers.is_enabled(self.id()))).unwrap_or(false)
    }

    /// How it has been used.
    pub fn counters(&self) -> EvdCounters {
        let Counts { waits, blocked_waits, found, not_found } = &self.0.counts;
        EvdCounters {
            waits: waits.get(),
            blocked_waits: blocked_waits.get(),
            found: found.get(),
            not_found: not_found.get(),
        }
    }

    /// Checks that objects of `engine` may report here.
    pub(super) fn id_for(&self, engine: &Arc<SharedEngine>) -> Result<EvdId, Error> {
        engine.check_same(&self.0.engine, "EVD")?;
        Ok(self.id())
    }
}

impl Queue {
    /// Why a wait that began at this count of changes must end, if it must.
    fn interruption(&self, waitable_changes: u32) -> Option<Result<Entry, Error>> {
        if self.wait_state.is_aborted.load(Ordering::Relaxed) {
            return Some(Err(Error::Aborted));
        }
        (!waitable_changes.is_multiple_of(2)
            || self.wait_state.waitable_changes.load(Ordering::Relaxed) != waitable_changes)
            .then_some(Err(Error::Unwaitable))
    }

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
            Entry::Event(event) => event,
            Entry::Request(request) => Event::Request(Cr { engine: Arc::clone(&self.engine), request }),
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.engine.unless_forked(|state| {
            state.handler.dispatchers.remove(self.id);
            while let Some(entry) = self.entries.pop() {
                if let Entry::Request(request) = entry {
                    state.handler.refuse(&mut state.adapter, &request);
                }
            }
        });
    }
}

pub(super) fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}

pub(super) fn check_count(what: &str, count: usize, limit: usize) -> Result<(), Error> {
    if (1..=limit).contains(&count) {
        return Ok(());
    }
    Err(Error::InvalidParameter(format!("{what} must be from 1 to {limit}, not {count}")))
}
