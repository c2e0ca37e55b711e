//! Counting frames across connections.
//!
//! A send is reported complete when its buffer is free, which may be before the peer has it. That is a *promise*. When
//! a pair connects again, each side says how much it has promised and received, and so both learn whether the last
//! connection lost something that a caller believes to be sent.

use crate::wire::Counts;

/// Frames are numbered from 1 in each direction. The numbers are not sent: a connection keeps order, so both sides count.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sequence {
    sent: u64,
    /// The number of the last frame that was reported sent.
    promised: u64,
    received: u64,
}

impl Sequence {
    /// Gives the frame's number.
    #[inline(always)]
    pub fn count_sent(&mut self) -> u64 {
        self.sent += 1;
        self.sent
    }

    #[inline(always)]
    pub fn count_received(&mut self) {
        self.received += 1;
    }

    #[inline(always)]
    pub fn promise_all(&mut self) {
        self.promised = self.sent;
    }

    pub fn promise(&mut self, number: u64) {
        self.promised = self.promised.max(number);
    }

    /// Makes every later comparison show a gap.
    pub fn mark_lost(&mut self) {
        self.promised = u64::MAX;
    }

    pub fn counts(&self) -> Counts {
        Counts { promised: self.promised, received: self.received }
    }

    /// Whether either side lacks something that the other has promised.
    pub fn has_gap(&self, theirs: Counts) -> bool {
        theirs.promised > self.received || self.promised > theirs.received
    }

    /// Numbers the frames of a new connection from what the peer has received. The rest were reported as failed.
    pub fn resume(&mut self, theirs: Counts) {
        self.sent = theirs.received;
    }

    /// Changes whenever a frame passes in either direction.
    pub fn activity(&self) -> u64 {
        self.sent.wrapping_add(self.received)
    }
}
