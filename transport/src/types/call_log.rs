//! The last few collective calls on a group.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const KEPT: usize = 8;

/// What its owner needs to describe one call later.
pub type CallWords = [u64; 3];

/// Written by the one thread that is making a call on the group, and read by any.
#[derive(Debug, Default)]
pub struct CallLog {
    begun: AtomicU64,
    ended: AtomicU64,
    /// Call number `n` is at `n % KEPT`.
    recent: [[AtomicU64; 3]; KEPT],
}

impl CallLog {
    /// Counts a call, which is under way until [`end`](Self::end).
    #[inline(always)]
    pub fn begin(&self, words: CallWords) {
        let number = self.begun.load(Relaxed) + 1;
        for (place, word) in self.recent[number as usize % KEPT].iter().zip(words) {
            place.store(word, Release);
        }
        self.begun.store(number, Release);
    }

    /// The latest call has returned.
    #[inline(always)]
    pub fn end(&self) {
        self.ended.store(self.begun.load(Relaxed), Relaxed);
    }

    /// The latest call was refused, and so does not count.
    pub fn retract(&self) {
        self.begun.store(self.begun.load(Relaxed) - 1, Release);
    }

    /// Whether a thread is in a call.
    pub fn is_in_call(&self) -> bool {
        self.ended.load(Relaxed) != self.begun.load(Relaxed)
    }

    /// How many calls there have been, and the last few, oldest first.
    pub fn read(&self) -> (u64, Vec<CallWords>) {
        let calls = self.begun.load(Acquire);
        let words = |number: u64| self.recent[number as usize % KEPT].each_ref().map(|word| word.load(Acquire));
        let mut recent: Vec<_> = (1..=calls).rev().take(KEPT).map(words).collect();
        // Each call since has overwritten one, and another may be doing so, or have done so and been retracted.
        let overwritten = self.begun.load(Acquire).saturating_sub(calls) as usize + 1;
        recent.truncate(KEPT.saturating_sub(overwritten));
        recent.reverse();
        (calls, recent)
    }
}
