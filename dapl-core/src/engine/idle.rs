//! When a poller gives its core away.
//!
//! Idleness is counted by thread, not by engine, since one loop may poll several. A thread whose yields find nobody
//! else to run yields ever more rarely; one that shares its core yields almost at once.

use std::cell::Cell;

use super::turns::Usage;

/// Reaching a thread's own data takes a call, which the poll that follows a completion is spared.
pub(super) const POLLS_PER_COUNT: u8 = 2;
/// Bounds on the counts between yields. They stay odd, so that two engines polled in turn both get some.
const FEWEST: u32 = 3;
const MOST: u32 = 1023;

struct Idleness {
    polls: Cell<u32>,
    limit: Cell<u32>,
    switches: Cell<u32>,
    has_served: Cell<bool>,
}

thread_local! {
    static IDLENESS: Idleness = const {
        Idleness { polls: Cell::new(0), limit: Cell::new(FEWEST), switches: Cell::new(0), has_served: Cell::new(false) }
    };
}

/// Counts some polls that found nothing. `worked` if their engine has done anything since the last count.
#[inline(always)]
pub(super) fn is_time_to_yield(worked: bool) -> bool {
    IDLENESS.with(|idleness| {
        idleness.polls.set(if worked { 0 } else { idleness.polls.get() + 1 });
        idleness.polls.get() >= idleness.limit.get()
    })
}

/// For a thread that polls something other than an engine: counts a few empty polls, the `first` of a wait or not, and
/// gives the core away if it is time.
#[inline]
pub fn relax(first: bool) {
    if is_time_to_yield(first) {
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

pub(super) fn yield_core() {
    std::thread::yield_now();
    IDLENESS.with(|Idleness { polls, limit, switches, .. }| {
        let count = Usage::now().preemptions;
        let crowded = switches.replace(count) != count;
        limit.set((if crowded { limit.get() / 4 } else { limit.get() * 2 } | 1).clamp(FEWEST, MOST));
        polls.set(0);
    });
}
