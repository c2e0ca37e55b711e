//! One slot for each request, which its operation completes into. All of it lives under the domain's lock.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use slab::Slab;

use super::peers::Failures;
use super::region::RegionLogs;
use crate::raw::{EndpointId, RmaAccess, Sink};
use crate::{Error, PeerFailure, Status};

/// One completion. Only a message that was received has a status.
pub(super) type Outcome = Result<Option<Status>, Error>;

/// The index of one operation's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SlotId(usize);

#[derive(Default)]
enum Owner {
    #[default]
    Polling,
    Waiting(Waker),
    /// The request was dropped, and left the memory that the operation may still touch.
    Dropped {
        _buffer: Box<dyn Send>,
    },
}

#[derive(Default)]
struct Slot {
    owner: Owner,
    /// What a multi-receive buffer has taken in so far.
    earlier: VecDeque<Outcome>,
    last: Option<Outcome>,
}

#[derive(Default)]
pub(super) struct Slots {
    slots: Slab<Slot>,
    /// How many owners are `Waiting`.
    sleepers: usize,
    to_wake: Vec<Waker>,
    pub region_logs: RegionLogs,
    pub failures: Failures,
}

impl Slots {
    #[inline]
    pub fn open(&mut self) -> SlotId {
        SlotId(self.slots.insert(Slot::default()))
    }

    /// Whether a completion is waiting.
    pub fn is_ready(&self, slot_id: SlotId) -> bool {
        let slot = &self.slots[slot_id.0];
        slot.last.is_some() || !slot.earlier.is_empty()
    }

    /// Takes a completion that is not the operation's last.
    pub fn take_earlier(&mut self, slot_id: SlotId) -> Option<Outcome> {
        self.slots[slot_id.0].earlier.pop_front()
    }

    /// Takes the operation's last completion, and frees the slot.
    #[inline]
    pub fn take_last(&mut self, slot_id: SlotId) -> Option<Outcome> {
        self.slots[slot_id.0].last.as_ref()?;
        self.slots.remove(slot_id.0).last
    }

    /// Arranges for `waker` to be woken by the next completion. Returns the waker it displaces, to be dropped outside
    /// the lock, since dropping one may run any code.
    #[must_use]
    pub fn wake_later(&mut self, slot_id: SlotId, waker: Waker) -> Option<Waker> {
        self.sleepers += 1;
        self.replace_owner(slot_id, Owner::Waiting(waker))
    }

    /// Keeps `buffer` until the operation ends, and then frees the slot. Returns a waker as `wake_later` does.
    #[must_use]
    pub fn abandon(&mut self, slot_id: SlotId, buffer: Box<dyn Send>) -> Option<Waker> {
        match self.take_last(slot_id) {
            Some(_) => None,
            None => self.replace_owner(slot_id, Owner::Dropped { _buffer: buffer }),
        }
    }

    #[inline]
    pub fn complete(&mut self, slot_id: SlotId, outcome: Outcome, last: bool) {
        let slot = &mut self.slots[slot_id.0];
        if last {
            slot.last = Some(outcome);
        } else {
            slot.earlier.push_back(outcome);
        }
        if !matches!(slot.owner, Owner::Polling) {
            self.notify_owner(slot_id, last);
        }
    }

    fn notify_owner(&mut self, slot_id: SlotId, last: bool) {
        if !matches!(self.slots[slot_id.0].owner, Owner::Dropped { .. }) {
            let waker = self.replace_owner(slot_id, Owner::Polling);
            self.to_wake.extend(waker);
        } else if last {
            self.slots.remove(slot_id.0);
        }
    }

    fn replace_owner(&mut self, slot_id: SlotId, owner: Owner) -> Option<Waker> {
        match mem::replace(&mut self.slots[slot_id.0].owner, owner) {
            Owner::Waiting(waker) => {
                self.sleepers -= 1;
                Some(waker)
            }
            Owner::Polling | Owner::Dropped { .. } => None,
        }
    }
}

impl Sink for Slots {
    type Context = SlotId;

    fn cancel_key(slot_id: &SlotId) -> u64 {
        slot_id.0 as u64
    }

    #[inline]
    fn sent(&mut self, slot_id: SlotId, result: Result<(), Error>) {
        self.complete(slot_id, result.map(|()| None), true);
    }

    #[inline]
    fn received(&mut self, slot_id: SlotId, status: Option<&Status>, result: Result<(), Error>, last: bool) {
        // A cancelled multi-receive buffer ends only with the last message that is landing in it.
        if last || !matches!(result, Err(Error::Canceled)) {
            self.complete(slot_id, result.map(|()| status.copied()), last);
        }
    }

    #[inline]
    fn accessed(&mut self, access: &RmaAccess) {
        self.region_logs.add(access);
    }

    #[inline]
    fn take_wakers(&mut self) -> Option<Vec<Waker>> {
        (!self.to_wake.is_empty()).then(|| mem::take(&mut self.to_wake))
    }

    fn peer_failed(&mut self, _: EndpointId, failure: &Arc<PeerFailure>) {
        self.failures.push(failure);
    }

    fn has_waiters(&self) -> bool {
        self.sleepers > 0
    }
}
