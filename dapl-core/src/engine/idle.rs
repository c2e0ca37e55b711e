//! Decides when a polling thread yields its core.
//!
//! Empty polls are counted by thread, not by engine, since one loop may poll several. A thread whose yields find nobody
//! else to run yields ever more rarely. One that shares its core yields almost at once.

#![deny(unsafe_code)]

use std::cell::Cell;

use super::preemption::Usage;

/// Bounds on the empty polls between two yields.
pub(super) const MIN_POLLS: u32 = 6;
const MAX_POLLS: u32 = 2048;

struct Idleness {
    empty_polls: Cell<u32>,
    limit: Cell<u32>,
    /// The thread's count of preemptions after its last yield.
    preemptions: Cell<u32>,
}

thread_local! {
    static IDLENESS: Idleness = const {
        Idleness {
            empty_polls: Cell::new(0),
            limit: Cell::new(MIN_POLLS),
            preemptions: Cell::new(0),
        }
    };
}

/// Counts `polls` empty polls, from zero if work came before them. Returns how many more may pass before a yield.
#[inline(always)]
pub(super) fn count(polls: u32, follows_work: bool) -> u32 {
    IDLENESS.with(|idleness| {
        let earlier = if follows_work { 0 } else { idleness.empty_polls.get() };
        idleness.empty_polls.set(earlier.saturating_add(polls));
        idleness.limit.get().saturating_sub(idleness.empty_polls.get())
    })
}

/// Yields, and learns from the outcome how soon to do it again.
#[cold]
pub(super) fn yield_core() {
    std::thread::yield_now();
    IDLENESS.with(|idleness| {
        let preemptions = Usage::now().preemptions;
        let is_crowded = idleness.preemptions.replace(preemptions) != preemptions;
        let limit = if is_crowded { idleness.limit.get() / 4 } else { idleness.limit.get() * 2 };
        idleness.limit.set(limit.clamp(MIN_POLLS, MAX_POLLS));
        idleness.empty_polls.set(0);
    });
}
