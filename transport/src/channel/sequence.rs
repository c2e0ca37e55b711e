//! Counting frames across connections.
//!
//! When a pair connects again, each side says how many frames it has received, and the other goes on from there.
//!
//! A send is reported complete when its buffer is free, which may be before the peer has it. That is a *promise*. A
//! reset drops the frames that were kept, so the counts also show whether it lost one that had been promised.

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

    /// Counts a promised frame that was never sent, so that every later comparison shows a gap.
    pub fn mark_lost(&mut self) {
        self.count_sent();
        self.promise_all();
    }

    #[inline(always)]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    #[inline(always)]
    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn promised(&self) -> u64 {
        self.promised
    }

    /// The count of sent frames that has these low bits. Far fewer than 2³² are ever on their way.
    pub fn widen(&self, low_bits: u32) -> Option<u64> {
        self.sent.checked_sub((self.sent as u32).wrapping_sub(low_bits).into())
    }

    /// Takes back the numbers of `count` frames that the peer will never get. Their sends were reported as failed.
    pub fn forget_sent(&mut self, count: u64) {
        self.sent -= count;
    }

    /// Changes whenever a frame passes in either direction.
    pub fn activity(&self) -> u64 {
        self.sent.wrapping_add(self.received)
    }
}
