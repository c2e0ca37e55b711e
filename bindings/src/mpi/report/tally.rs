//! One thread's calls, their time, and the sizes of its messages.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hawser_transport::raw::activity::{coarse_nanoseconds, nanoseconds};

use crate::mpi::abi::{self, RawHandle};
use crate::mpi::datatype::{self, Datatype};
use crate::mpi::diagnosis::calls;

/// So many calls of each kind are timed exactly. Two exact readings take longer than a short message, so later calls
/// are timed by the kernel's ticks. A tick falls into a call as often as the call is long, so the sum is still right.
const TIMED_EXACTLY: u64 = 4096;

/// Only its own thread writes it, and so needs no locked instruction.
pub struct Tally {
    /// By the call's number: how many there were, and their nanoseconds.
    calls: [[AtomicU64; 2]; calls::COUNT],
    /// By the number of bits in their length.
    sizes: [AtomicU64; 65],
    /// A call that the host makes within another is part of that.
    depth: AtomicU64,
    began: AtomicU64,
}

#[inline(always)]
fn add(sum: &AtomicU64, amount: u64) -> u64 {
    let before = sum.load(Relaxed);
    sum.store(before.wrapping_add(amount), Relaxed);
    before
}

#[inline(always)]
fn clock(calls_so_far: u64) -> u64 {
    if calls_so_far < TIMED_EXACTLY { nanoseconds() } else { coarse_nanoseconds() }
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            calls: [const { [const { AtomicU64::new(0) }; 2] }; calls::COUNT],
            sizes: [const { AtomicU64::new(0) }; 65],
            depth: AtomicU64::new(0),
            began: AtomicU64::new(0),
        }
    }
}

impl Tally {
    #[inline]
    pub fn enter(&self, number: usize) {
        if add(&self.depth, 1) == 0 {
            self.began.store(clock(self.calls[number % calls::COUNT][0].load(Relaxed)), Relaxed);
        }
    }

    #[inline]
    pub fn leave(&self, number: usize) {
        if add(&self.depth, u64::MAX) == 1 {
            let [count, time] = &self.calls[number % calls::COUNT];
            add(time, clock(add(count, 1)).saturating_sub(self.began.load(Relaxed)));
        }
    }

    /// Counts the message of a call that has succeeded, from its first arguments.
    #[inline]
    pub fn count_send(&self, [_, count, handle, to]: [usize; 4], has_wide_counts: bool) {
        if to as c_int == abi::get().proc_null {
            return;
        }
        let count = if has_wide_counts { count as i64 } else { (count as c_int).into() };
        let handle = RawHandle::from_bits(handle).get();
        let by_size = || Datatype::find(handle).filter(|_| count > 0).map_or(0, |found| found.size * count as usize);
        self.count_message(datatype::contiguous(handle, count).unwrap_or_else(by_size));
    }

    #[inline]
    pub fn count_message(&self, len: usize) {
        add(&self.sizes[(usize::BITS - len.leading_zeros()) as usize], 1);
    }

    /// How many calls there were with this number, and their nanoseconds.
    pub(super) fn calls(&self, number: usize) -> [u64; 2] {
        self.calls[number].each_ref().map(|sum| sum.load(Relaxed))
    }

    pub(super) fn sizes(&self) -> impl Iterator<Item = u64> {
        self.sizes.iter().map(|count| count.load(Relaxed))
    }
}
