//! The producing ends of an IA's EVDs: signalling, and the reporting of overflow.

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use slotmap::SlotMap;

use super::notifiers::Notifiers;
use super::{CnoKey, IaId};
use crate::dat::{EvdId, Event};
use crate::evd::Producer;
use crate::sync::thread_id;
use crate::types::{CrId, DeviceEvent, EpId, Error};

/// An [`Event`] as the ring holds it: with no handle, which would keep its own IA alive.
pub(in crate::dat) enum Entry {
    /// Any but a request.
    Event(Event),
    Request(Box<CrRecord>),
}

#[derive(Debug)]
pub(in crate::dat) struct CrRecord {
    pub cr: CrId,
    pub qualifier: u16,
    pub is_datagram: bool,
    pub private_data: Vec<u8>,
    pub requester: Option<SocketAddr>,
    pub reserved: Option<EpId>,
}

/// Who may wait on an EVD. Its handle reads this without the lock.
#[derive(Debug, Default)]
pub(in crate::dat) struct WaitState {
    /// The id of the thread that waits on it, or 0.
    pub waiter: AtomicUsize,
    pub is_aborted: AtomicBool,
    /// Odd while it is unwaitable. A count, so that a waiter notices even if it is waitable again when it wakes.
    pub waitable_changes: AtomicU32,
}

#[derive(Default)]
pub(in crate::dat) struct Dispatchers {
    rings: SlotMap<EvdId, Dispatcher>,
    pub notifiers: Notifiers,
    /// Whether an event has come that another thread may be waiting for.
    pub(super) has_news: bool,
}

struct Dispatcher {
    producer: Producer<Entry>,
    wait_state: Arc<WaitState>,
    owner: IaId,
    cno: Option<CnoKey>,
    is_enabled: bool,
    /// A signalled event has come since a waiter last looked.
    has_signal: bool,
    /// The last event was lost. A run of losses is reported once, and on the async EVD it never ends.
    overflowing: bool,
}

impl Dispatchers {
    /// With no `owner`, it is a new IA's async EVD.
    pub fn insert(&mut self, producer: Producer<Entry>, wait_state: Arc<WaitState>, owner: Option<IaId>) -> EvdId {
        self.rings.insert_with_key(|id| {
            let owner = owner.unwrap_or(IaId(id));
            Dispatcher {
                producer,
                wait_state,
                owner,
                cno: None,
                is_enabled: true,
                has_signal: false,
                overflowing: false,
            }
        })
    }

    pub fn remove(&mut self, evd: EvdId) {
        self.set_cno(evd, None);
        self.rings.remove(evd);
    }

    pub fn resize(&mut self, evd: EvdId, capacity: usize) -> Result<(), Error> {
        let resized = self.rings[evd].producer.resize(capacity);
        // A waiter that has just begun must check its threshold again.
        self.rings[evd].has_signal = true;
        resized.map_err(|_| Error::InvalidState("the EVD holds more events than the new capacity; dequeue some first"))
    }

    pub fn set_cno(&mut self, evd: EvdId, cno: Option<CnoKey>) {
        let old = mem::replace(&mut self.rings[evd].cno, cno);
        self.notifiers.detach(old.filter(|_| old != cno), evd);
    }

    pub fn is_enabled(&mut self, evd: EvdId) -> &mut bool {
        &mut self.rings[evd].is_enabled
    }

    pub fn take_signal(&mut self, evd: EvdId) -> bool {
        mem::take(&mut self.rings[evd].has_signal)
    }

    /// Why `evd` will never deliver another event, if that is so.
    pub fn fault<T>(&self, evd: EvdId) -> Option<Result<T, Error>> {
        let ring = &self.rings[evd];
        (ring.overflowing && ring.owner == IaId(evd))
            .then_some(Err(Error::InvalidState("the async EVD overflowed, so errors have gone unreported")))
    }

    pub(super) fn abort(&mut self, owner: IaId) {
        self.rings
            .values()
            .filter(|ring| ring.owner == owner)
            .for_each(|ring| ring.wait_state.is_aborted.store(true, Relaxed));
        self.notifiers.abort_all(owner);
    }

    pub(super) fn broadcast(&mut self, event: &DeviceEvent) {
        let listeners: Vec<_> =
            self.rings.iter().filter(|(id, ring)| ring.owner == IaId(*id)).map(|(id, _)| id).collect();
        listeners.into_iter().for_each(|evd| self.post(evd, Event::Device(event.clone())));
    }

    pub fn post(&mut self, evd: EvdId, event: Event) {
        self.offer(evd, Entry::Event(event), true);
    }

    /// Queues `entry`, and tells whether there was room. If not, that is an overflow.
    #[inline(always)]
    pub fn offer(&mut self, evd: EvdId, entry: Entry, is_signalled: bool) -> bool {
        let queued = self.try_offer(evd, entry, is_signalled);
        if !queued {
            self.overflow(evd);
        }
        queued
    }

    /// As [`offer`](Self::offer), but a full EVD is no overflow, since the caller reports it.
    #[inline(always)]
    pub fn try_offer(&mut self, evd: EvdId, entry: Entry, is_signalled: bool) -> bool {
        // An endpoint may have no EVD. The async EVD goes with the last `Ia` handle, which other objects may outlive.
        let Some(ring) = self.rings.get_mut(evd) else { return false };
        if (ring.overflowing && ring.owner == IaId(evd)) || ring.producer.push(entry).is_err() {
            return false;
        }
        ring.overflowing = false;
        ring.has_signal |= is_signalled;
        if is_signalled {
            match (ring.wait_state.waiter.load(Relaxed), ring.cno) {
                (0, Some(cno)) if ring.is_enabled => {
                    self.notifiers.trigger(cno, evd);
                    self.has_news = true;
                }
                (0, _) => {}
                (waiter, _) => self.has_news |= waiter != thread_id(),
            }
        }
        true
    }

    #[cold]
    fn overflow(&mut self, evd: EvdId) {
        let Some(ring) = self.rings.get_mut(evd).filter(|ring| !ring.overflowing) else { return };
        ring.overflowing = true;
        self.has_news = true;
        let (capacity, IaId(async_evd)) = (ring.producer.capacity(), ring.owner);
        tracing::warn!("an EVD of {capacity} events is full and is losing events; enlarge it or dequeue sooner");
        self.post(async_evd, Event::Overflow { evd });
    }
}
