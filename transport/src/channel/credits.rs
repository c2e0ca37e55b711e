//! Flow control for messages. No other frame needs credits.
//!
//! A sender spends credits on each message, and the receiver returns them in batches. While the receiver's early
//! messages exceed their budget, it *withholds* the credits of new ones until receives take them. An MPI program may
//! wait for the last message first, so a receiver that keeps waiting and matches nothing returns them anyway.

use std::mem;
use std::ops::{AddAssign, SubAssign};
use std::time::Duration;

use dapl_core::engine::Adapter;

use super::{Channel, Channels, Deferred};
use crate::types::PeerIndex;
use crate::types::limits::PEER_WINDOW;
use crate::wire::Control;

/// The bytes that one credit stands for.
const CREDIT_BYTES: usize = 64;
const WINDOW: u64 = (PEER_WINDOW / CREDIT_BYTES) as u64;
/// So many owed credits are returned in a frame of their own.
const RETURN_AT: u64 = WINDOW / 2;
/// So many ride on a message that leaves anyway. Fewer do not, since that takes the message off the short path.
const PIGGYBACK_AT: u64 = WINDOW / 8;
/// What a closing sender may spend beyond its window: enough for the copies that its backlog can hold.
const OVERDRAFT: u64 = 2 * WINDOW;
/// A sender that keeps to its credits never has more withheld, even if its last message is the longest allowed.
const MOST_WITHHELD: u64 = WINDOW + OVERDRAFT + 2 * WINDOW;
const STALL_PERIOD: Duration = Duration::from_millis(20);
/// After so many polls without a match, the caller is waiting for something and not just making progress.
const POLLS_BEFORE_RELIEF: u64 = 32;

/// A number of credits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cost(u64);

impl Cost {
    pub const ZERO: Self = Self(0);
    pub const WINDOW: Self = Self(WINDOW);

    /// That of a message with `len` eager bytes: about the memory that it takes if it is early.
    #[inline(always)]
    pub fn of(len: usize) -> Self {
        Self(2 + (len / CREDIT_BYTES) as u64)
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.0 as usize * CREDIT_BYTES
    }
}

impl AddAssign for Cost {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        self.0 += other.0;
    }
}

impl SubAssign for Cost {
    #[inline(always)]
    fn sub_assign(&mut self, other: Self) {
        self.0 -= other.0;
    }
}

/// The credits of one channel, in both directions.
#[derive(Debug)]
pub(super) struct Credits {
    /// This side may send while it is positive.
    balance: i64,
    /// To be returned to the peer.
    owed: u64,
    withheld: u64,
    /// Whether a message of this peer has been matched since the last check for stalls.
    has_matched: bool,
    is_overdrawn: bool,
    /// The empty polls since one was. They add up over the checks, so that a caller who polls rarely counts too.
    empty_polls: u32,
}

impl Credits {
    pub const FULL: Self =
        Self { balance: WINDOW as i64, owed: 0, withheld: 0, has_matched: false, is_overdrawn: false, empty_polls: 0 };

    #[inline(always)]
    pub fn can_spend(&self) -> bool {
        self.balance > 0
    }

    #[inline(always)]
    pub fn spend(&mut self, cost: Cost) {
        self.balance -= cost.0 as i64;
    }

    /// The credits to return in the head of a message.
    #[inline(always)]
    pub fn take_piggyback(&mut self) -> u16 {
        if self.owed < PIGGYBACK_AT {
            return 0;
        }
        let credits = u16::try_from(self.owed).unwrap_or(u16::MAX);
        self.owed -= u64::from(credits);
        credits
    }

    /// A receive has taken a message. True if the owed credits are now due.
    #[inline(always)]
    pub fn matched(&mut self, cost: Cost) -> bool {
        self.has_matched = true;
        self.owe(cost)
    }

    #[inline(always)]
    fn owe(&mut self, cost: Cost) -> bool {
        self.owed += cost.0;
        self.owed >= RETURN_AT
    }
}

/// Looks now and then for senders whose credits a waiting receiver withholds.
#[derive(Default)]
pub(super) struct StallWatch {
    next_check: Option<Duration>,
    /// The domain's count of empty polls at the last check.
    empty_polls_before: u64,
}

impl StallWatch {
    pub fn start(&mut self, adapter: &mut Adapter, empty_polls: u64) {
        if self.next_check.is_none() {
            let time = adapter.now() + STALL_PERIOD;
            *self = Self { next_check: Some(time), empty_polls_before: empty_polls };
            adapter.wake_at(time);
        }
    }
}

impl Channel {
    /// Whether a send would wait for credits, and it is time to poll for some. A caller that only sends polls nowhere
    /// else, and a poll for every send would slow the receiver down.
    #[inline(always)]
    pub fn should_poll_for_credits(&self) -> bool {
        const SENDS_PER_POLL: usize = 64;
        !self.credits.can_spend() && self.backlog.len().is_multiple_of(SENDS_PER_POLL)
    }

    /// Lets a sender that is closing send all that it has accepted.
    pub fn overdraw_credits(&mut self) {
        if !mem::replace(&mut self.credits.is_overdrawn, true) {
            self.credits.balance += OVERDRAFT as i64;
        }
    }
}

impl Channels {
    pub(super) fn return_credits(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        let owed = &mut self[peer].credits.owed;
        let credits = u32::try_from(*owed).unwrap_or(u32::MAX);
        if credits > 0 {
            *owed -= u64::from(credits);
            self.send_control(adapter, peer, Control::Credits(credits));
        }
    }

    /// The peer has returned credits.
    #[inline(always)]
    pub fn credits_returned(&mut self, peer: PeerIndex, credits: u32) {
        if credits == 0 {
            return;
        }
        let channel = &mut self[peer];
        channel.credits.balance = channel.credits.balance.saturating_add(credits.into());
        if !channel.backlog.is_empty() {
            self.defer(peer, Deferred::Flush);
        }
    }

    #[cold]
    pub fn return_credits_later(&mut self, peer: PeerIndex) {
        let is_noted = matches!(self.deferred.back(), Some((last, Deferred::ReturnCredits)) if *last == peer);
        if !is_noted {
            self.defer(peer, Deferred::ReturnCredits);
        }
    }

    /// A message has been matched on arrival.
    #[inline(always)]
    pub fn message_matched(&mut self, peer: PeerIndex, cost: Cost) {
        if self[peer].credits.matched(cost) {
            self.return_credits_later(peer);
        }
    }

    /// A message has been stored as an early one, within the endpoint's budget or not.
    #[inline(always)]
    pub fn message_stored(&mut self, peer: PeerIndex, cost: Cost, is_within_budget: bool) {
        let credits = &mut self[peer].credits;
        if !is_within_budget {
            let is_first = credits.withheld == 0;
            credits.withheld += cost.0;
            if is_first {
                self.defer(peer, Deferred::WatchForStalls);
            }
        } else if credits.owe(cost) {
            self.return_credits_later(peer);
        }
    }

    /// A stored message has been matched or dropped.
    #[inline(always)]
    pub fn message_consumed(&mut self, peer: PeerIndex, cost: Cost) {
        let credits = &mut self[peer].credits;
        let freed = cost.0.min(credits.withheld);
        credits.withheld -= freed;
        self.message_matched(peer, Cost(freed));
    }

    /// If it is time, returns the credits that a waiting receiver withholds. `has_waiters` says that tasks wait without
    /// polling. Gives the peers that have sent far more than their credits allow.
    pub fn relieve_stalls(&mut self, adapter: &mut Adapter, has_waiters: bool) -> Vec<PeerIndex> {
        let mut flooding = Vec::new();
        if self.stalls.next_check.take_if(|time| *time <= adapter.now()).is_none() {
            return flooding;
        }
        let new_polls = self.empty_polls - self.stalls.empty_polls_before;
        for channel in self.channels.iter_mut().filter(|channel| channel.credits.withheld > 0) {
            let credits = &mut channel.credits;
            let is_stalled = !mem::take(&mut credits.has_matched);
            let empty_polls = if is_stalled { u64::from(credits.empty_polls) + new_polls } else { 0 };
            if credits.withheld > MOST_WITHHELD {
                flooding.push(channel.peer().index);
            } else if is_stalled && (empty_polls >= POLLS_BEFORE_RELIEF || has_waiters) {
                credits.empty_polls = 0;
                credits.owed += mem::take(&mut credits.withheld);
                self.deferred.push_back((channel.peer().index, Deferred::ReturnCredits));
            } else {
                credits.empty_polls = empty_polls as u32;
                self.stalls.start(adapter, self.empty_polls);
            }
        }
        flooding
    }
}
