//! When a rank polls its mailboxes, and when an origin counts on that.
//!
//! A rank looks at them in each call on a window and after each vain poll. In a long wait it spins on them if a
//! neighbour has asked for that. An origin cannot know when a target will next look, so it waits for no longer than
//! cross-memory attach would have taken, and backs off from a target that has not answered.

#![deny(unsafe_code)]

use std::hint::spin_loop;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use super::node::{Neighbour, Node};
use crate::mpi::job::Job;

pub type Nanoseconds = u32;

/// Values of a [`PollingState`].
const IDLE: u32 = 0;
const WANTED: u32 = 1;
const POLLING: u32 = 2;

/// Longer than a rank that is polling looks away.
const POLLING_PATIENCE: Nanoseconds = 50_000;
/// On a crowded node the target must first get a core, which is worth waiting for only in place of so much work.
const MIN_CROWDED_COST: Nanoseconds = 20_000;
/// A target that has stopped polling is likely to compute next.
const BACKOFF_AFTER_POLLING: Nanoseconds = 20_000;
/// With it, a target that never answers costs its origins under 1%.
const MAX_PENALTY: u32 = 256;

/// A wait looks at its own condition again after so many vain looks at the mailboxes, or after so long.
const VAIN_LOOKS: u32 = 64;
const LONGEST_ROUND: Duration = Duration::from_micros(100);
const LOOKS_PER_PASS: u32 = 8;
/// Some milliseconds. A wait that has had no command for so many rounds stops polling, so that it can sleep.
const MOST_VAIN_ROUNDS: u32 = 1000;

/// Set by the first window in which neighbours may send commands.
static NODE: OnceLock<&'static Node> = OnceLock::new();
static IS_POLLING: AtomicBool = AtomicBool::new(false);
/// Threads may lose each other's counts, which is harmless.
static VAIN_ROUNDS: AtomicU32 = AtomicU32::new(0);

/// Tells a rank's neighbours whether it spins on its mailboxes, and it whether they would like that. It is only a hint.
#[repr(transparent)]
pub struct PollingState(AtomicU32);

/// An origin's record of one target. Threads may lose each other's changes, which is harmless.
#[derive(Default)]
pub struct Backoff {
    /// Doubles with each command that is not answered, and halves with each that is.
    penalty: AtomicU32,
    /// The time to spend on cross-memory attach before the next try.
    remaining: AtomicU32,
}

impl Neighbour {
    /// How long to wait for a command that would save `cost`. `None` if it is not worth sending.
    #[inline(always)]
    pub fn patience(&self, cost: impl FnOnce() -> Nanoseconds, is_crowded: bool) -> Option<Nanoseconds> {
        if self.is_polling() {
            self.backoff.remaining.store(BACKOFF_AFTER_POLLING, Relaxed);
            return Some(POLLING_PATIENCE);
        }
        let cost = cost();
        let remaining = self.backoff.remaining.load(Relaxed);
        self.backoff.remaining.store(remaining.saturating_sub(cost), Relaxed);
        (remaining < cost && (!is_crowded || cost >= MIN_CROWDED_COST)).then_some(cost)
    }

    /// Whether it spins on its mailboxes, with nothing else to do. If not, it is asked to.
    #[inline(always)]
    pub fn is_polling(&self) -> bool {
        let state = &self.header.polling.0.0;
        let found = state.load(Relaxed);
        if found == IDLE {
            state.store(WANTED, Relaxed);
        }
        found == POLLING
    }

    #[inline(always)]
    pub fn note_answer(&self) {
        self.backoff.penalty.store(self.backoff.penalty.load(Relaxed) / 2, Relaxed);
    }

    #[cold]
    pub fn note_timeout(&self, patience: Nanoseconds) {
        let penalty = (2 * self.backoff.penalty.load(Relaxed)).clamp(2, MAX_PENALTY);
        self.backoff.penalty.store(penalty, Relaxed);
        self.backoff.remaining.store(patience.saturating_mul(penalty), Relaxed);
        // If it says that it is polling, it has lost its core.
        self.header.polling.0.0.store(WANTED, Relaxed);
    }

    /// It has sent a command, so it is in MPI and looks at its own mailboxes.
    #[inline(always)]
    pub fn note_activity(&self) {
        self.backoff.remaining.store(0, Relaxed);
    }
}

/// From now on this rank looks at its mailboxes.
pub(super) fn enable(node: &'static Node) {
    NODE.get_or_init(|| node);
}

/// Runs the commands that are posted. True if there were any.
#[inline(always)]
pub fn run_commands() -> bool {
    NODE.get().is_some_and(|node| node.run_commands())
}

#[inline(always)]
pub fn has_command() -> bool {
    NODE.get().is_some_and(|node| node.has_command())
}

#[inline(always)]
pub fn is_polling() -> bool {
    IS_POLLING.load(Relaxed)
}

/// For the hook of a long wait, which must call [`stop`] when it ends. True if the wait must stay awake.
pub fn start_if_wanted() -> bool {
    let Some(node) = NODE.get() else { return false };
    let state = &node.own().header.polling.0.0;
    if node.is_crowded {
        return node.run_commands();
    }
    if state.load(Relaxed) == WANTED {
        VAIN_ROUNDS.store(0, Relaxed);
        IS_POLLING.store(true, Relaxed);
        state.store(POLLING, Relaxed);
    }
    is_polling()
}

/// For the hook of a wait that is polling. Runs commands while they keep coming, and until a message does.
pub fn poll(job: &Job) {
    let Some(node) = NODE.get() else { return };
    let start = Instant::now();
    let mut looks = 0;
    while looks < VAIN_LOOKS {
        looks += 1;
        if node.run_commands() {
            looks = 0;
            VAIN_ROUNDS.store(0, Relaxed);
            if start.elapsed() > LONGEST_ROUND {
                return;
            }
        }
        if looks.is_multiple_of(LOOKS_PER_PASS) && job.domain.progress() {
            return;
        }
        spin_loop();
    }
    let rounds = VAIN_ROUNDS.load(Relaxed) + 1;
    VAIN_ROUNDS.store(rounds, Relaxed);
    if rounds >= MOST_VAIN_ROUNDS {
        stop();
    }
}

/// A command that is posted just now is withdrawn by its origin.
#[inline(always)]
pub fn stop() {
    if is_polling()
        && let Some(node) = NODE.get()
    {
        IS_POLLING.store(false, Relaxed);
        node.own().header.polling.0.0.store(IDLE, Relaxed);
    }
}
