//! Things to do at set times.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::Net;

/// A timer cannot be cancelled, so its owner must bear one that fires for an object which is gone.
pub(crate) struct Timers<T>(BinaryHeap<Reverse<(Duration, T)>>);

impl<T: Ord> Timers<T> {
    pub fn new() -> Self {
        Self(BinaryHeap::new())
    }

    pub fn set(&mut self, net: &Net, time: Duration, timer: T) {
        net.expect_pass_at(time);
        self.0.push(Reverse((time, timer)));
    }

    /// The time of the earliest.
    pub fn deadline(&self) -> Option<Duration> {
        self.0.peek().map(|Reverse((time, _))| *time)
    }

    pub fn pop_due(&mut self, now: Duration) -> Option<T> {
        self.deadline().filter(|time| *time <= now)?;
        self.0.pop().map(|Reverse((_, timer))| timer)
    }
}
