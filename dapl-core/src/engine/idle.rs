//! Decides when a polling thread yields its core.
//!
//! Empty polls are counted by thread, not by engine, since one loop may poll several. A thread whose yields find nobody
//! else to run yields ever more rarely. One that shares its core yields after each empty poll.

#![deny(unsafe_code)]

use std::cell::Cell;

use super::preemption::Usage;
use crate::os::crowding::{is_crowded, set_crowded};
use crate::os::placement;

/// The polls that a wait makes before it counts any, unless the process is crowded.
pub(super) const FIRST_POLLS: u32 = 6;
/// The most empty polls between two yields.
const MAX_POLLS: u32 = 2048;
/// Asking the kernel whether others ran costs a third of a switch to them. So a crowded thread asks only after this
/// many yields.
const YIELDS_PER_REVIEW: u32 = 64;
/// The core is shared if at least one yield in so many gives it away.
const YIELDS_PER_PREEMPTION: u32 = 8;
/// A caller that polls without waiting may have work of its own. Between its yields it makes at least this fraction of
/// the polls that it has made in vain, so yields that bring nothing soon cost it little.
const VAIN_POLLS_PER_POLL: u32 = 16;

#[derive(Clone, Copy)]
struct Idleness {
    /// Empty polls since the last work, and since the last work or yield.
    vain_polls: u32,
    unyielded_polls: u32,
    /// How many of the latter a wait makes.
    limit: u32,
    /// The yields since the last review, and the thread's count of preemptions then.
    yields: u32,
    preemptions: u32,
}

thread_local! {
    static IDLENESS: Cell<Idleness> = const { Cell::new(Idleness::NEW) };
}

/// It borrows nothing, since a signal's handler may exit, and so wait, in the middle of it.
#[inline(always)]
fn update<T>(change: impl FnOnce(&mut Idleness) -> T) -> T {
    IDLENESS.with(|cell| {
        let mut idleness = cell.get();
        let result = change(&mut idleness);
        cell.set(idleness);
        result
    })
}

/// How many polls a wait begins with.
#[inline(always)]
pub(super) fn first_polls() -> u32 {
    if is_crowded() { 1 } else { FIRST_POLLS }
}

/// Counts the `polls` of a wait, which were empty unless they `had_work`. Returns how many may follow before a yield.
#[inline(always)]
pub(super) fn count_waiting(polls: u32, had_work: bool) -> u32 {
    update(|idleness| {
        idleness.count(polls, had_work);
        idleness.limit.saturating_sub(idleness.unyielded_polls)
    })
}

/// The same for a caller that does not wait.
#[inline(always)]
pub(super) fn count_polling(polls: u32, had_work: bool) -> u32 {
    update(|idleness| idleness.count_polling(polls, had_work))
}

/// Yields, and now and then learns from the outcome how soon to do it again. True if it did that too.
///
/// It is inlined, since after a switch the processor mispredicts every return.
#[inline(always)]
pub fn yield_core() -> bool {
    let is_review_due = update(Idleness::count_yield);
    rustix::thread::sched_yield();
    if is_review_due {
        review();
    }
    is_review_due
}

#[cold]
fn review() {
    update(|idleness| {
        idleness.review(Usage::now().preemptions);
        set_crowded(idleness.is_crowded());
    });
    if is_crowded() {
        placement::go_home();
    }
}

impl Idleness {
    const NEW: Self = Self { vain_polls: 0, unyielded_polls: 0, limit: 16, yields: 0, preemptions: 0 };

    fn is_crowded(&self) -> bool {
        self.limit == 1
    }

    #[inline(always)]
    fn count(&mut self, polls: u32, had_work: bool) {
        if had_work {
            self.vain_polls = 0;
            self.unyielded_polls = 0;
        } else {
            self.vain_polls = self.vain_polls.saturating_add(polls);
            self.unyielded_polls = self.unyielded_polls.saturating_add(polls);
        }
    }

    #[inline(always)]
    fn count_polling(&mut self, polls: u32, had_work: bool) -> u32 {
        self.count(polls, had_work);
        (self.vain_polls / VAIN_POLLS_PER_POLL).clamp(self.limit, MAX_POLLS).saturating_sub(self.unyielded_polls)
    }

    /// True if a review is due.
    #[inline(always)]
    fn count_yield(&mut self) -> bool {
        self.unyielded_polls = 0;
        self.yields += 1;
        !self.is_crowded() || self.yields >= YIELDS_PER_REVIEW
    }

    fn review(&mut self, preemptions: u32) {
        let is_shared = preemptions.wrapping_sub(self.preemptions) >= self.yields.div_ceil(YIELDS_PER_PREEMPTION);
        self.limit = if is_shared { self.limit / 4 } else { self.limit * 2 }.clamp(1, MAX_POLLS);
        self.yields = 0;
        self.preemptions = preemptions;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// Makes `yields`, of which `switches` says whether each gives the core away. Returns how many were reviewed.
    fn make_yields(idleness: &mut Idleness, yields: u32, switches: bool) -> u32 {
        let mut reviews = 0;
        for _ in 0..yields {
            if idleness.count_yield() {
                idleness.review(idleness.preemptions + u32::from(switches) * idleness.yields);
                reviews += 1;
            }
        }
        reviews
    }

    #[test]
    fn a_thread_learns_that_its_core_is_shared_and_that_it_no_longer_is() {
        let mut idleness = Idleness::NEW;
        make_yields(&mut idleness, 2, true);
        assert!(idleness.is_crowded());
        assert_eq!(make_yields(&mut idleness, 10 * YIELDS_PER_REVIEW, true), 10);
        make_yields(&mut idleness, YIELDS_PER_REVIEW + 10, false);
        assert_eq!(idleness.limit, MAX_POLLS);
        make_yields(&mut idleness, 1, true);
        assert!(!idleness.is_crowded(), "the helper thread may have taken one turn");
    }

    #[test]
    fn polls_that_stay_vain_yield_ever_more_rarely_until_there_is_work() {
        let mut idleness = Idleness::NEW;
        make_yields(&mut idleness, 2, true);
        let yields_in = |idleness: &mut Idleness, polls: u32| {
            let mut yields = 0;
            for _ in 0..polls {
                if idleness.count_polling(1, false) == 0 {
                    make_yields(idleness, 1, true);
                    yields += 1;
                }
            }
            yields
        };
        assert_eq!(yields_in(&mut idleness, 30), 30);
        assert!(yields_in(&mut idleness, 100_000) < 200);
        idleness.count_polling(1, true);
        assert_eq!(yields_in(&mut idleness, 30), 30);
    }
}
