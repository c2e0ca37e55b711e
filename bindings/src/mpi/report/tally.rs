//! One thread's calls, and their time.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use hawser_transport::raw::activity::{coarse_nanoseconds, nanoseconds};

use crate::mpi::diagnosis::calls;
use crate::mpi::interface::Skips;

/// So many calls of each kind are timed exactly. That takes longer than a short message, so later ones are sampled.
const TIMED_EXACTLY: u64 = 4096;
/// One in so many is then timed, if they do not block. It is a prime, so that it keeps in step with no loop.
const STRIDE: u8 = 61;

/// Only its own thread writes it, and so needs no locked instruction.
pub struct Tally {
    /// By the call's number: how many there were, with those that are yet to be skipped, and their nanoseconds.
    calls: [[AtomicU64; 2]; calls::COUNT],
    pub skips: Skips,
    /// A call that the host makes within another is part of that.
    depth: AtomicU64,
    began: AtomicU64,
}

/// How a call is timed.
enum Timing {
    Exact,
    /// For a call that may block, and so must not be missed. One of the kernel's ticks falls into it as often as it is
    /// long, so the sum is still right.
    ByTicks,
    /// It stands for the next few too.
    Sample,
}

#[inline(always)]
fn add(sum: &AtomicU64, amount: u64) -> u64 {
    let before = sum.load(Relaxed);
    sum.store(before.wrapping_add(amount), Relaxed);
    before
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            calls: [const { [const { AtomicU64::new(0) }; 2] }; calls::COUNT],
            skips: [const { AtomicU8::new(0) }; calls::COUNT],
            depth: AtomicU64::new(0),
            began: AtomicU64::new(0),
        }
    }
}

impl Tally {
    #[inline]
    fn timing(&self, number: usize) -> Timing {
        if self.calls[number][0].load(Relaxed) < TIMED_EXACTLY {
            Timing::Exact
        } else if calls::traits(number).is_immediate {
            Timing::Sample
        } else {
            Timing::ByTicks
        }
    }

    #[inline]
    pub fn enter(&self, number: usize) {
        if add(&self.depth, 1) == 0 {
            let now = if let Timing::ByTicks = self.timing(number) { coarse_nanoseconds() } else { nanoseconds() };
            self.began.store(now, Relaxed);
        }
    }

    #[inline]
    pub fn leave(&self, number: usize) {
        if add(&self.depth, u64::MAX) != 1 {
            return;
        }
        let began = self.began.load(Relaxed);
        let (calls, each) = match self.timing(number) {
            Timing::Exact => (1, nanoseconds() - began),
            Timing::ByTicks => (1, coarse_nanoseconds() - began),
            Timing::Sample => {
                self.skips[number].store(STRIDE - 1, Relaxed);
                // The calls that are skipped do not pay for reading the clock.
                let ended = nanoseconds();
                (STRIDE.into(), (ended - began).saturating_sub(nanoseconds() - ended))
            }
        };
        let [count, time] = &self.calls[number];
        add(count, calls);
        add(time, calls * each);
    }

    /// How many calls there were with this number, and their nanoseconds.
    pub(super) fn calls(&self, number: usize) -> [u64; 2] {
        let [count, time] = self.calls[number].each_ref().map(|sum| sum.load(Relaxed));
        [count.saturating_sub(self.skips[number].load(Relaxed).into()), time]
    }
}
