//! How a peer calls a process's attention to a ring that it is not polling.

#![deny(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// A process's doorbell, in memory that its peers map.
#[repr(C, align(128))]
pub(crate) struct Doorbell {
    /// A bit for each group of rings that has something new.
    rung: AtomicU64,
    /// Not zero while the process waits on its sockets instead of polling.
    is_asleep: AtomicU64,
}

impl Doorbell {
    /// Sets `bit`. True if the owner must be woken as well.
    pub(super) fn ring(&self, bit: u64) -> bool {
        self.rung.fetch_or(bit, SeqCst) & bit == 0 && self.is_asleep.load(SeqCst) != 0
    }

    /// The same for a doorbell whose every ringer can wake the owner, so that only the first has to.
    pub(super) fn ring_first(&self, bit: u64) -> bool {
        self.rung.fetch_or(bit, SeqCst) == 0 && self.is_asleep.load(SeqCst) != 0
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.rung.load(Relaxed) != 0
    }

    /// Clears the bits, and returns them.
    pub(super) fn take(&self) -> u64 {
        self.rung.swap(0, SeqCst)
    }

    /// A sleeper must [`take`](Self::take) the bits afterwards, as those who set them may have seen it awake.
    pub(super) fn set_asleep(&self, is_asleep: bool) {
        self.is_asleep.store(is_asleep.into(), SeqCst);
    }
}

/// One side's request that the other ring its doorbell.
#[repr(transparent)]
pub(super) struct DoorbellRequest(AtomicU64);

impl DoorbellRequest {
    /// Asks for `bit` to be rung, or with 0, for none. True if that is a change.
    pub fn set(&self, bit: u64) -> bool {
        self.0.swap(bit, SeqCst) != bit
    }

    /// The bit to ring, if any.
    ///
    /// No fence comes before it, so a request made at this very moment is missed. Whoever makes one therefore looks
    /// again shortly afterwards.
    #[inline(always)]
    pub fn get(&self) -> Option<u64> {
        Some(self.0.load(Relaxed)).filter(|bit| *bit != 0)
    }
}
