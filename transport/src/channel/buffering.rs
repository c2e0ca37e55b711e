//! Pulling an unmatched rendezvous message into the receiver's own memory, so that its send can complete.
//!
//! Some programs rely on long sends that complete before they are received, as when two ranks both send first. Sending
//! those eagerly would cost every program a second copy. So they stay rendezvous messages, and are buffered only once
//! the receiver has waited for something else for about as long as that copy takes.
#![expect(unsafe_code, reason = "it lends its own memory to a pull")]

use std::time::Duration;

use dapl_core::engine::{Adapter, Buffer, is_crowded};
use slab::Slab;

use super::pull::Rendezvous;
use super::{Channels, Deferred, Progress, Token, TransferError};
use crate::types::PeerIndex;
use crate::types::limits::EARLY_BUDGET;

const SHORTEST_DELAY: Duration = Duration::from_micros(100);
/// After this a message is buffered even if nobody polls, since the receiver may be blocked in another library.
/// Beyond the budget for early messages, one more is buffered in each such period.
const LONGEST_DELAY: Duration = Duration::from_millis(20);
/// A slow copy's speed.
const BYTES_PER_MICROSECOND: usize = 4000;
/// A receiver that takes turns on its core spends most of a wait off it, at no cost. It waits this many times as long.
const CROWDED_PATIENCE: u32 = 16;
/// So many empty polls show that the receiver is waiting, and has time for the copy.
const POLLS_BEFORE_BUFFERING: u64 = 8;

/// A domain's early messages that may be buffered, or have been.
#[derive(Default)]
pub(super) struct Buffering {
    messages: Slab<Message>,
    /// The memory that those take.
    bytes: usize,
    next_check: Option<Duration>,
    next_beyond_budget: Duration,
    /// The domain's count of empty polls at the last check.
    empty_polls_at_check: u64,
}

enum Message {
    /// Its body is at the sender. `since` is set at the end of the pass that brought it.
    Waiting {
        peer: PeerIndex,
        rendezvous: Rendezvous,
        since: Option<Duration>,
        empty_polls_before: u64,
    },
    /// Its body is coming into `bytes`, and then goes to the receive that has matched it meanwhile.
    Pulling {
        bytes: Vec<u8>,
        receive: Option<(Buffer, Option<Token>)>,
    },
    Ended {
        bytes: Vec<u8>,
        result: Result<(), TransferError>,
    },
}

impl Channels {
    /// Keeps an RTS that no receive has matched, and gives its number here.
    pub(super) fn buffer_later(&mut self, peer: PeerIndex, rendezvous: Rendezvous) -> u32 {
        let empty_polls_before = self.empty_polls;
        let number =
            self.buffering.messages.insert(Message::Waiting { peer, rendezvous, since: None, empty_polls_before });
        self.defer(peer, Deferred::WatchUnmatched(number));
        number as u32
    }

    /// Notes when a message came, and makes sure of a check soon.
    pub(super) fn watch_unmatched(&mut self, adapter: &mut Adapter, number: usize) {
        let Some(Message::Waiting { since, .. }) = self.buffering.messages.get_mut(number) else { return };
        let check = *since.insert(adapter.now()) + SHORTEST_DELAY;
        if self.buffering.next_check.is_none_or(|time| time > check) {
            self.buffering.next_check = Some(check);
            adapter.wake_at(check);
        }
    }

    /// The RTS of a message whose body is still at its sender.
    pub(super) fn unbuffered(&self, number: u32) -> Option<Rendezvous> {
        match self.buffering.messages[number as usize] {
            Message::Waiting { rendezvous, .. } => Some(rendezvous),
            _ => None,
        }
    }

    /// Drops a message, and gives its RTS if its body is still at the sender.
    pub(super) fn drop_buffered(&mut self, peer: PeerIndex, number: u32) -> Option<Rendezvous> {
        let rendezvous = self.unbuffered(number);
        if rendezvous.is_some() {
            self.buffering.messages.remove(number as usize);
        } else {
            let _ = self.receive_buffered(peer, number, Buffer::empty(), None);
        }
        rendezvous
    }

    /// Gives a message to its receive, from wherever its body is by now.
    #[inline(never)]
    pub(super) fn receive_buffered(
        &mut self,
        peer: PeerIndex,
        number: u32,
        into: Buffer,
        token: Option<Token>,
    ) -> Progress {
        if let Message::Pulling { receive, .. } = &mut self.buffering.messages[number as usize] {
            *receive = Some((into, token));
            return Progress::Pending;
        }
        match self.buffering.messages.remove(number as usize) {
            Message::Waiting { rendezvous, .. } => self.pull(peer, rendezvous, into, token),
            Message::Ended { bytes, result } => self.deliver_buffered(peer, &bytes, result, into, token),
            Message::Pulling { .. } => {}
        }
        Progress::Pending
    }

    /// The pull of a message into the receiver's own memory has ended.
    pub(super) fn buffering_ended(&mut self, peer: PeerIndex, number: u32, result: Result<(), TransferError>) {
        let message = &mut self.buffering.messages[number as usize];
        let Message::Pulling { bytes, receive } = message else { return };
        let bytes = std::mem::take(bytes);
        match receive.take() {
            Some((into, token)) => {
                self.buffering.messages.remove(number as usize);
                self.deliver_buffered(peer, &bytes, result, into, token);
            }
            None => *message = Message::Ended { bytes, result },
        }
    }

    fn deliver_buffered(
        &mut self,
        peer: PeerIndex,
        bytes: &[u8],
        result: Result<(), TransferError>,
        mut into: Buffer,
        token: Option<Token>,
    ) {
        self.buffering.bytes -= bytes.len();
        if result.is_ok() {
            into.copy_from_slice(bytes);
        }
        self.complete(peer, token, result);
    }

    /// If it is time, buffers the messages that have waited long enough, and sets a timer for the others.
    pub fn buffer_unmatched(&mut self, adapter: &mut Adapter) {
        let now = adapter.now();
        if self.buffering.next_check.is_none_or(|time| time > now) {
            return;
        }
        let is_still_waiting =
            self.empty_polls > std::mem::replace(&mut self.buffering.empty_polls_at_check, self.empty_polls);
        let patience = if is_crowded() { CROWDED_PATIENCE } else { 1 };
        let mut due = Vec::new();
        let mut next_check = None::<Duration>;
        for (number, message) in &mut self.buffering.messages {
            let Message::Waiting { peer, rendezvous, since, empty_polls_before } = message else { continue };
            let waited = now - *since.get_or_insert(now);
            let copy_time = Duration::from_micros((rendezvous.len / BYTES_PER_MICROSECOND) as u64).max(SHORTEST_DELAY);
            let is_receiver_waiting =
                is_still_waiting && self.empty_polls - *empty_polls_before >= POLLS_BEFORE_BUFFERING;
            let is_ripe = waited >= LONGEST_DELAY || (is_receiver_waiting && waited >= copy_time * patience);
            let is_within_budget = self.buffering.bytes < EARLY_BUDGET;
            if is_ripe && (is_within_budget || (is_receiver_waiting && now >= self.buffering.next_beyond_budget)) {
                self.buffering.bytes += rendezvous.len;
                self.buffering.next_beyond_budget = now + LONGEST_DELAY;
                due.push((number, *peer, *rendezvous));
            } else {
                // The pauses double, so that a receiver that computes is seldom disturbed.
                let check = now + waited.max(copy_time).min(LONGEST_DELAY);
                next_check = Some(next_check.map_or(check, |earliest| earliest.min(check)));
            }
        }
        self.buffering.next_check = next_check;
        if let Some(time) = next_check {
            adapter.wake_at(time);
        }
        for (number, peer, rendezvous) in due {
            let mut bytes = vec![0; rendezvous.len];
            // SAFETY: the table keeps `bytes`, and does not touch them, until `buffering_ended` is told of this pull's end.
            let into = unsafe { Buffer::new(bytes.as_mut_ptr(), bytes.len()) };
            self.buffering.messages[number] = Message::Pulling { bytes, receive: None };
            self.pull(peer, rendezvous, into, Some(Token::Buffering(number as u32)));
        }
    }
}
