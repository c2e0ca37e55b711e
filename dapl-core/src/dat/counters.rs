//! What endpoints and EVDs have done since they were made.

use super::Operation;

/// A number of operations, and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// How many.
    pub count: u64,
    /// Their lengths, added up.
    pub bytes: u64,
}

impl Tally {
    pub(super) fn add(&mut self, len: usize) {
        *self = Self { count: self.count + 1, bytes: self.bytes.wrapping_add(len as u64) };
    }
}

/// What an endpoint has done, over all its connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EpCounters {
    /// Connections asked for.
    pub connects: u64,
    /// Disconnects asked for.
    pub disconnects: u64,
    /// Messages or datagrams that filled a receive.
    pub received: Tally,
    /// The peer's writes with immediate data.
    pub written: Tally,
    posted: [Tally; Operation::COUNT],
}

impl EpCounters {
    /// The operations of one kind that were posted.
    pub fn posted(&self, operation: Operation) -> Tally {
        self.posted[operation as usize]
    }

    pub(super) fn post(&mut self, operation: Operation, len: usize) {
        self.posted[operation as usize].add(len);
    }
}

/// An endpoint's operations that are posted and have not ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outstanding {
    /// Receives. Of an SRQ's, only one that a message is filling.
    pub receives: usize,
    /// Sends, reads, writes and atomics.
    pub requests: usize,
}

/// How an EVD has been used. Calls that threads make at the same moment may count as one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EvdCounters {
    /// Waits.
    pub waits: u64,
    /// Waits that did not find their threshold reached at once.
    pub blocked_waits: u64,
    /// Dequeues that found an event.
    pub found: u64,
    /// Dequeues that found none.
    pub not_found: u64,
}
