//! An endpoint's posted receives and early messages.

use dapl_core::engine::{Buffer, Grant, WHOLE_BODY};
use foldhash::HashMap;
use slab::Slab;

use super::credits::{UNIT, cost};
use super::receive::Delivery;
use crate::matching::{Early, Envelope, Key, Pattern, Posted};
use crate::{Label, Peer, Selector, Status};

pub(super) struct Inbox<C> {
    /// Untagged, then tagged.
    pub posted: [Posted<Receive<C>>; 2],
    early: [Early<Stored<C>>; 2],
    /// Early messages that are set aside, by the number of their claim.
    pub claimed: HashMap<u32, Stored<C>>,
    pub next_claim: u32,
    pub shelves: Slab<Shelf<C>>,
    /// The credits that the early messages cost.
    early_cost: usize,
}

pub(super) enum Receive<C> {
    One(Buffer, C),
    /// The index of a shelf.
    Many(usize),
}

/// A multi-receive buffer.
pub(super) struct Shelf<C> {
    pub context: C,
    pub memory: Buffer,
    pub used: usize,
    pub min_free: usize,
    /// Messages on their way into it.
    pub filling: usize,
    /// Whether it takes further messages.
    pub open: bool,
}

/// What is known of a message before its bytes.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub source: Peer,
    pub label: Label,
    pub len: usize,
}

pub(super) struct Stored<C> {
    pub arrival: Arrival,
    pub body: StoredBody<C>,
}

pub(super) enum StoredBody<C> {
    Short([u8; WHOLE_BODY]),
    Copied(Buffer),
    /// Still at the peer.
    Offered {
        grant: Grant,
        generation: u32,
        ticket: u32,
        wants_ack: bool,
    },
    /// Still in the buffer of a send to self, which has this context.
    Own(Buffer, C),
}

/// What [`Inbox::take_receive`] found.
pub(super) enum Taken<C> {
    Receive(Buffer, Delivery<C>),
    /// A multi-receive buffer with this context has no room for the message, and is finished with. Ask again.
    Spent(Option<C>),
}

impl Arrival {
    #[inline(always)]
    fn envelope(&self) -> (usize, Envelope) {
        (self.label.tag.is_some().into(), Envelope { source: self.source.index, tag: self.label.tag.unwrap_or(0) })
    }

    /// The status of putting it in `room` bytes at `offset`.
    #[inline(always)]
    pub fn status(&self, room: usize, offset: usize) -> Status {
        Status { source: self.source, label: self.label, len: self.len.min(room), message_len: self.len, offset }
    }
}

impl<C> Stored<C> {
    #[inline(always)]
    pub fn cost(&self) -> u32 {
        cost(if matches!(self.body, StoredBody::Short(_) | StoredBody::Copied(_)) { self.arrival.len } else { 0 })
    }
}

/// Which queue a selector searches, and for what.
#[inline(always)]
pub(super) fn pattern(Selector { source, tag, ignore }: Selector) -> (usize, Pattern) {
    (tag.is_some().into(), Pattern { source: source.map(|peer| peer.index), tag: tag.unwrap_or(0), ignore })
}

impl<C> Default for Inbox<C> {
    fn default() -> Self {
        let (posted, early, claimed, shelves) = Default::default();
        Self { posted, early, claimed, next_claim: 0, shelves, early_cost: 0 }
    }
}

impl<C: Copy> Inbox<C> {
    pub fn early_bytes(&self) -> usize {
        self.early_cost * UNIT
    }

    /// The unmatched receives: each one's queue and key, its pattern, and its context.
    pub fn receives(&self) -> impl Iterator<Item = ((usize, Key), Pattern, C)> {
        self.posted.iter().enumerate().flat_map(move |(queue, posted)| {
            posted.iter().map(move |(key, &pattern, receive)| match *receive {
                Receive::One(_, context) => ((queue, key), pattern, context),
                Receive::Many(shelf) => ((queue, key), pattern, self.shelves[shelf].context),
            })
        })
    }

    /// The oldest receive that matches, if it is quickly found and is one buffer with room for the message.
    #[inline(always)]
    pub fn take_plain_receive(&mut self, arrival: &Arrival) -> Option<(Buffer, C)> {
        let (queue, envelope) = arrival.envelope();
        let posted = &mut self.posted[queue];
        let key = posted.find_quickly(envelope)?;
        let fits = matches!(posted.get_mut(key), Receive::One(buffer, _) if buffer.len() >= arrival.len);
        if fits && let Receive::One(buffer, context) = posted.remove(key) { Some((buffer, context)) } else { None }
    }

    /// Whether no early message could match, which is quickly known.
    #[inline(always)]
    pub fn has_none_early(&self, selector: Selector) -> bool {
        self.early[pattern(selector).0].is_empty()
    }

    /// The oldest receive that matches.
    #[inline(always)]
    pub fn take_receive(&mut self, arrival: &Arrival) -> Option<Taken<C>> {
        let (queue, envelope) = arrival.envelope();
        let key = self.posted[queue].find(envelope)?;
        if let Receive::Many(shelf) = *self.posted[queue].get_mut(key) {
            return Some(self.take_from_posted_shelf(queue, key, shelf, arrival));
        }
        let Receive::One(buffer, context) = self.posted[queue].remove(key) else { return None };
        let delivery = Delivery { context, status: arrival.status(buffer.len(), 0), shelf: None };
        Some(Taken::Receive(buffer, delivery))
    }

    #[inline(never)]
    fn take_from_posted_shelf(&mut self, queue: usize, key: Key, shelf: usize, arrival: &Arrival) -> Taken<C> {
        let taken = self.take_from_shelf(shelf, arrival);
        if !self.is_open(shelf) {
            self.posted[queue].remove(key);
        }
        taken
    }

    pub fn is_open(&self, shelf: usize) -> bool {
        self.shelves.get(shelf).is_some_and(|shelf| shelf.open)
    }

    /// A message is cut only if it is too long for the whole buffer.
    pub fn take_from_shelf(&mut self, index: usize, arrival: &Arrival) -> Taken<C> {
        let shelf = &mut self.shelves[index];
        let room = shelf.memory.len() - shelf.used;
        let Some(start) = shelf.memory.contiguous().filter(|_| arrival.len <= room || shelf.used == 0) else {
            return Taken::Spent(self.close_shelf(index));
        };
        let status = arrival.status(room, shelf.used);
        shelf.used += status.len;
        shelf.filling += 1;
        shelf.open = room - status.len >= shelf.min_free.max(1);
        // SAFETY: an unused part of the shelf's memory, which is not given back until this delivery has finished.
        let buffer = unsafe { Buffer::new(start.wrapping_add(status.offset), status.len) };
        Taken::Receive(buffer, Delivery { context: shelf.context, status, shelf: Some(index as u32) })
    }

    /// Stops a shelf from taking messages. Gives its context if none is on its way in, so that it is finished.
    pub fn close_shelf(&mut self, index: usize) -> Option<C> {
        self.shelves[index].open = false;
        (self.shelves[index].filling == 0).then(|| self.shelves.remove(index).context)
    }

    /// A delivery into a shelf has finished. True if the shelf has too.
    pub fn shelved(&mut self, index: usize) -> bool {
        let shelf = &mut self.shelves[index];
        shelf.filling -= 1;
        !shelf.open && self.close_shelf(index).is_some()
    }

    #[inline(always)]
    pub fn store(&mut self, stored: Stored<C>) {
        let (queue, envelope) = stored.arrival.envelope();
        self.early_cost += stored.cost() as usize;
        self.early[queue].push(envelope, stored);
    }

    #[inline(always)]
    pub fn peek(&mut self, selector: Selector) -> Option<Arrival> {
        let (queue, pattern) = pattern(selector);
        self.early[queue].find(pattern).map(|key| self.early[queue].get(key).arrival)
    }

    /// The oldest early message that matches.
    #[inline(always)]
    pub fn take_early(&mut self, selector: Selector) -> Option<Stored<C>> {
        let (queue, pattern) = pattern(selector);
        let stored = self.early[queue].find(pattern).map(|key| self.early[queue].remove(key))?;
        self.early_cost -= stored.cost() as usize;
        Some(stored)
    }

    /// Any early or claimed message.
    pub fn take_any(&mut self) -> Option<Stored<C>> {
        let early = [Selector::untagged(), Selector::tagged(0).ignoring(u64::MAX)];
        early
            .into_iter()
            .find_map(|any| self.take_early(any))
            .or_else(|| Some(self.claimed.extract_if(|_, _| true).next()?.1))
    }

    /// The contexts of the sends to self that no receive has taken.
    pub fn waiting_senders(&self) -> impl Iterator<Item = C> {
        let early = self.early.iter().flat_map(|queue| queue.iter().map(|(_, _, stored)| stored));
        early.chain(self.claimed.values()).filter_map(|stored| match stored.body {
            StoredBody::Own(_, context) => Some(context),
            _ => None,
        })
    }
}
