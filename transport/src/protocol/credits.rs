//! Flow control for the messages of one connection.
//!
//! A sender spends credits, and its receiver returns them in the headers that go the other way. While the receiver's
//! early messages exceed their budget, it *withholds* the credits of new ones until messages are consumed. MPI may
//! wait for the last message first, so a receiver that keeps waiting and matches nothing returns them anyway.

use std::time::Duration;

use dapl_core::engine::Adapter;

use super::wire::Kind;
use super::{Chore, Protocol};
use crate::FailureKind;
use crate::limits::PEER_WINDOW;
use crate::raw::Sink;

/// The bytes that one credit stands for.
pub(super) const UNIT: usize = 64;
const WINDOW: u32 = (PEER_WINDOW / UNIT) as u32;
/// What a closing sender may spend beyond its window: enough for the copies that its backlog can hold.
const OVERDRAFT: u32 = 2 * WINDOW;
/// No sender that keeps to its credits is owed more, its last message being the longest allowed.
const MOST_WITHHELD: u32 = WINDOW + OVERDRAFT + 2 * WINDOW;
const STALL_PERIOD: Duration = Duration::from_millis(20);
/// The empty polls without a match that show a caller to be waiting, not just passing by.
const WAITING: u32 = 32;

/// What a message costs whose eager body is `len` bytes: about the memory that it takes if it is early.
#[inline(always)]
pub(super) fn cost(len: usize) -> u32 {
    2 + (len / UNIT) as u32
}

#[derive(Debug)]
pub(super) struct Credits {
    /// This side may send while it is positive.
    balance: i64,
    /// To be returned.
    owed: u32,
    withheld: u32,
    /// Whether a message of this peer has been matched since the last check for stalls.
    matched: bool,
    is_overdrawn: bool,
    /// The empty polls of all the periods since one was, so that a caller who polls rarely is heard in the end.
    vain_polls: u32,
}

impl Credits {
    pub const FRESH: Self =
        Self { balance: WINDOW as i64, owed: 0, withheld: 0, matched: false, is_overdrawn: false, vain_polls: 0 };

    #[inline(always)]
    pub fn can_spend(&self) -> bool {
        self.balance > 0
    }

    #[inline(always)]
    pub fn spend(&mut self, cost: u32) {
        self.balance -= i64::from(cost);
    }

    /// Lets a sender that is closing send all that it has accepted.
    pub fn overdraw(&mut self) {
        if !std::mem::replace(&mut self.is_overdrawn, true) {
            self.balance += i64::from(OVERDRAFT);
        }
    }

    /// True if there were any.
    #[inline(always)]
    pub fn earn(&mut self, credits: u16) -> bool {
        self.balance += i64::from(credits);
        credits > 0
    }

    /// The credits for the next header.
    #[inline(always)]
    pub fn take_owed(&mut self) -> u16 {
        let credits = self.owed.min(u16::MAX.into());
        self.owed -= credits;
        credits as u16
    }

    /// A message has been matched. True if that makes the debt worth a message of its own.
    #[inline(always)]
    pub fn matched(&mut self, cost: u32) -> bool {
        self.matched = true;
        self.owe(cost)
    }

    /// True if this makes the debt worth a message of its own.
    #[inline(always)]
    fn owe(&mut self, cost: u32) -> bool {
        let before = self.owed;
        self.owed = before.saturating_add(cost);
        before < WINDOW / 2 && self.owed >= WINDOW / 2
    }
}

impl<S: Sink> Protocol<S> {
    /// Credits have come for a backlog, or many are owed.
    #[cold]
    pub(super) fn note_credits(&mut self, peer: u32) {
        self.chores.push_back(Chore::Backlog { peer });
        if self.peers[peer as usize].credits.owed >= WINDOW / 2 {
            self.chores.push_back(Chore::Credits { peer });
        }
    }

    /// A message has been matched on arrival.
    #[inline(always)]
    pub(super) fn credit_matched(&mut self, peer: u32, cost: u32) {
        if self.peers[peer as usize].credits.matched(cost) {
            self.chores.push_back(Chore::Credits { peer });
        }
    }

    /// A message has been stored, within the budget or not.
    #[inline(always)]
    pub(super) fn credit_stored(&mut self, peer: u32, cost: u32, within_budget: bool) {
        let credits = &mut self.peers[peer as usize].credits;
        if !within_budget {
            if credits.withheld == 0 {
                self.chores.push_back(Chore::WatchForStalls);
            }
            credits.withheld = credits.withheld.saturating_add(cost);
        } else if credits.owe(cost) {
            self.chores.push_back(Chore::Credits { peer });
        }
    }

    /// A stored message has been matched.
    #[inline(always)]
    pub(super) fn credit_consumed(&mut self, peer: u32, cost: u32) {
        let credits = &mut self.peers[peer as usize].credits;
        let freed = cost.min(credits.withheld);
        credits.withheld -= freed;
        self.credit_matched(peer, freed);
    }

    pub(super) fn watch_for_stalls(&mut self, adapter: &mut Adapter) {
        if self.stall_check.is_none() {
            let time = adapter.now() + STALL_PERIOD;
            self.stall_check = Some(time);
            self.vain_polls = 0;
            adapter.wake_at(time);
        }
    }

    pub(super) fn relieve_stalls(&mut self, adapter: &mut Adapter) {
        if self.stall_check.take_if(|time| *time <= adapter.now()).is_none() {
            return;
        }
        let flooding = self.peers.iter().filter(|(_, peer)| peer.credits.withheld > MOST_WITHHELD);
        for index in flooding.map(|(index, _)| index as u32).collect::<Vec<_>>() {
            self.fail(adapter, index, FailureKind::Faulty, "it sent far more than its credits allowed");
        }
        let mut any_withheld = false;
        for (_, peer) in self.peers.iter_mut().filter(|(_, peer)| peer.credits.withheld > 0) {
            let credits = &mut peer.credits;
            let starved = !std::mem::take(&mut credits.matched);
            credits.vain_polls = if starved { credits.vain_polls.saturating_add(self.vain_polls) } else { 0 };
            if starved && (credits.vain_polls >= WAITING || self.sink.has_waiters()) {
                credits.vain_polls = 0;
                let withheld = std::mem::take(&mut credits.withheld);
                credits.owe(withheld);
                peer.signal(adapter, Kind::Credits, None);
            } else {
                any_withheld = true;
            }
        }
        if any_withheld {
            self.watch_for_stalls(adapter);
        }
    }
}
