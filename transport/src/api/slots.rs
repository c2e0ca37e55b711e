//! Where completions wait for their owners. All of it lives under the domain's lock.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use slab::Slab;

use super::peers::Failures;
use super::region::Tallies;
use crate::raw::{EndpointId, RmaAccess, Sink};
use crate::{Error, PeerFailure, Status};

/// One completion. Only a message that was received has a status.
pub(super) type Outcome = Result<Option<Status>, Error>;

/// Names the slot of one operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket(usize);

#[derive(Default)]
enum Owner {
    #[default]
    Polling,
    Asleep(Waker),
    /// The request was dropped, and left the memory that the operation may still touch.
    Gone {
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
    /// How many owners are `Asleep`.
    sleepers: usize,
    due: Vec<Waker>,
    pub tallies: Tallies,
    pub failures: Failures,
}

impl Slots {
    #[inline]
    pub fn open(&mut self) -> Ticket {
        Ticket(self.slots.insert(Slot::default()))
    }

    /// Whether a completion is waiting.
    pub fn is_ready(&self, ticket: Ticket) -> bool {
        let slot = &self.slots[ticket.0];
        slot.last.is_some() || !slot.earlier.is_empty()
    }

    /// Takes a completion that is not the operation's last.
    pub fn take_earlier(&mut self, ticket: Ticket) -> Option<Outcome> {
        self.slots[ticket.0].earlier.pop_front()
    }

    /// Takes the operation's last completion, which spends the ticket.
    #[inline]
    pub fn take_last(&mut self, ticket: Ticket) -> Option<Outcome> {
        self.slots[ticket.0].last.as_ref()?;
        self.slots.remove(ticket.0).last
    }

    /// Arranges for `waker` to be woken by the next completion. Returns the waker it displaces, to be dropped outside
    /// the lock, since dropping one may run any code.
    #[must_use]
    pub fn wake_later(&mut self, ticket: Ticket, waker: Waker) -> Option<Waker> {
        self.sleepers += 1;
        self.replace_owner(ticket, Owner::Asleep(waker))
    }

    /// Keeps `buffer` until the operation ends, and spends the ticket. Returns a waker as `wake_later` does.
    #[must_use]
    pub fn abandon(&mut self, ticket: Ticket, buffer: impl Send + 'static) -> Option<Waker> {
        match self.take_last(ticket) {
            Some(_) => None,
            None => self.replace_owner(ticket, Owner::Gone { _buffer: Box::new(buffer) }),
        }
    }

    #[inline]
    pub fn complete(&mut self, ticket: Ticket, outcome: Outcome, last: bool) {
        let slot = &mut self.slots[ticket.0];
        if last {
            slot.last = Some(outcome);
        } else {
            slot.earlier.push_back(outcome);
        }
        if !matches!(slot.owner, Owner::Polling) {
            self.tell_owner(ticket, last);
        }
    }

    fn tell_owner(&mut self, ticket: Ticket, last: bool) {
        if !matches!(self.slots[ticket.0].owner, Owner::Gone { .. }) {
            let waker = self.replace_owner(ticket, Owner::Polling);
            self.due.extend(waker);
        } else if last {
            self.slots.remove(ticket.0);
        }
    }

    fn replace_owner(&mut self, ticket: Ticket, owner: Owner) -> Option<Waker> {
        match mem::replace(&mut self.slots[ticket.0].owner, owner) {
            Owner::Asleep(waker) => {
                self.sleepers -= 1;
                Some(waker)
            }
            Owner::Polling | Owner::Gone { .. } => None,
        }
    }
}

impl Sink for Slots {
    type Context = Ticket;

    fn cancel_key(ticket: &Ticket) -> u64 {
        ticket.0 as u64
    }

    #[inline]
    fn sent(&mut self, ticket: Ticket, result: Result<(), Error>) {
        self.complete(ticket, result.map(|()| None), true);
    }

    #[inline]
    fn received(&mut self, ticket: Ticket, status: Option<&Status>, result: Result<(), Error>, last: bool) {
        // A cancelled multi-receive buffer ends only with the last message that is landing in it.
        if last || !matches!(result, Err(Error::Canceled)) {
            self.complete(ticket, result.map(|()| status.copied()), last);
        }
    }

    #[inline]
    fn accessed(&mut self, access: &RmaAccess) {
        self.tallies.add(access);
    }

    #[inline]
    fn take_wakers(&mut self) -> Option<Vec<Waker>> {
        (!self.due.is_empty()).then(|| mem::take(&mut self.due))
    }

    fn peer_failed(&mut self, _: EndpointId, failure: &Arc<PeerFailure>) {
        self.failures.push(failure);
    }

    fn has_waiters(&self) -> bool {
        self.sleepers > 0
    }
}
