//! Decides when a polling thread yields its core.
//!
//! Empty polls are counted by thread, not by engine, since one loop may poll several. A thread whose yields find nobody
//! else to run yields ever more rarely. One that shares its core yields almost at once.

#![deny(unsafe_code)]

use std::cell::Cell;

use super::preemption::Usage;

/// Bounds on the empty polls between two yields.
pub(super) const MIN_POLLS: u32 = 6;
const MAX_POLLS: u32 = 2046;

struct Idleness {
    empty_polls: Cell<u32>,
    limit: Cell<u32>,
    /// The thread's count of preemptions after its last yield.
    preemptions: Cell<u32>,
    has_served: Cell<bool>,
}

thread_local! {
    static IDLENESS: Idleness = const {
        Idleness {
            empty_polls: Cell::new(0),
            limit: Cell::new(MIN_POLLS),
            preemptions: Cell::new(0),
            has_served: Cell::new(false),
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

/// For a thread that polls something other than an engine: counts a few empty polls, the `first` of a wait or not, and
/// gives the core away if it is time.
#[inline]
pub fn relax(first: bool) {
    if count(2, first) == 0 {
        yield_core();
    }
}

#[cold]
pub(super) fn note_served() {
    IDLENESS.with(|idleness| idleness.has_served.set(true));
}

/// Runs `poll`, and says whether any engine that it polled in vain has lately served a peer.
pub fn serves_peers(poll: impl FnOnce()) -> bool {
    IDLENESS.with(|idleness| idleness.has_served.set(false));
    poll();
    IDLENESS.with(|idleness| idleness.has_served.get())
}

/// Yields, and learns from the outcome how soon to do it again.
#[cold]
pub(super) fn yield_core() {
    std::thread::yield_now();
    IDLENESS.with(|idleness| {
        let preemptions = Usage::now().preemptions;
        let is_crowded = idleness.preemptions.replace(preemptions) != preemptions;
        let limit = if is_crowded { idleness.limit.get() / 4 } else { idleness.limit.get() * 2 };
        // Engines count polls in twos. An odd number of those has two engines that are polled in turn both yield.
        idleness.limit.set((limit & !1 | 2).clamp(MIN_POLLS, MAX_POLLS));
        idleness.empty_polls.set(0);
    });
}
