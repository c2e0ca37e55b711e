//! The thread that covers for an absent caller.
//!
//! While the caller makes passes it *watches*: it naps, and asks for a thorough pass now and then, so that the caller
//! needs no clock. When a whole nap goes by without a pass it *covers*: it makes the passes itself, and between them
//! sleeps on the adapter's sockets, until the caller makes one again.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::baton::Baton;
use super::turns::Turns;
use super::{Bell, Handler, State, release};
use crate::os::fork::CloseOnFork;
use crate::os::thread::spawn_without_signals;
use crate::types::Error;

const FIRST_NAP: Duration = Duration::from_millis(1);
/// Naps double up to this while the caller stays, since each wake-up takes some microseconds from its core.
const LONGEST_NAP: Duration = Duration::from_millis(4);
/// A caller that shares its core is off it for a whole turn of the others, and is not absent for that. Covering for it
/// would only take the core from another caller, who would then look absent too. So a nap lasts several such turns.
const TURNS_PER_NAP: u32 = 8;
const LONGEST_CROWDED_NAP: Duration = Duration::from_millis(64);

/// What callers and the helper tell each other without the lock.
#[derive(Default)]
pub(super) struct Signals {
    /// Counts the callers' passes.
    passes: AtomicU32,
    thorough: AtomicBool,
    /// A caller that has given its core away is not absent.
    yielding: AtomicBool,
    /// How long it has lately waited to get the core back, in microseconds.
    turn: AtomicU32,
    summoned: AtomicBool,
    /// Whether a kick has gone unanswered.
    kicked: AtomicBool,
    stopping: AtomicBool,
    /// Wakes the helper. A simulation has neither.
    doorbell: Option<Bell>,
}

impl Signals {
    pub fn real() -> Result<Self, Error> {
        Ok(Self { doorbell: Some(Bell::new()?), ..Self::default() })
    }

    /// Counts a caller's pass, under the lock, and says whether it must be thorough.
    #[inline(always)]
    pub fn begin_pass(&self) -> bool {
        self.passes.store(self.passes.load(Relaxed).wrapping_add(1), Relaxed);
        let thorough = self.wants_thorough_pass();
        if thorough {
            self.thorough.store(false, Relaxed);
        }
        thorough || (cfg!(feature = "sim") && self.doorbell.is_none())
    }

    #[inline(always)]
    pub fn wants_thorough_pass(&self) -> bool {
        self.thorough.load(Relaxed)
    }

    /// A caller that is idle enough to yield has time for a thorough pass afterwards.
    #[cold]
    pub fn while_yielding(&self, yield_core: fn()) {
        // A simulation waits for no other thread.
        if cfg!(feature = "sim") && self.doorbell.is_none() {
            return;
        }
        self.yielding.store(true, Relaxed);
        yield_core();
        self.yielding.store(false, Relaxed);
        self.thorough.store(true, Relaxed);
    }

    /// Tells the helper how long the calling thread has lately been kept off its core.
    #[cold]
    pub fn report_turn(&self, turns: &mut Turns) {
        if let Some(turn) = self.doorbell.as_ref().and_then(|_| turns.measure()) {
            self.turn.fetch_max(turn.min(LONGEST_CROWDED_NAP).as_micros() as u32, Relaxed);
        }
    }

    /// The least nap that the callers' latest turns call for. It halves with each nap, unless they go on as long.
    fn crowded_nap(&self) -> Duration {
        let turn = self.turn.load(Relaxed);
        self.turn.store(turn / 2, Relaxed);
        LONGEST_CROWDED_NAP.min(Duration::from_micros(turn.into()) * TURNS_PER_NAP)
    }

    /// Has the helper cover at once.
    pub fn summon(&self) {
        self.summoned.store(true, SeqCst);
        self.kick();
    }

    /// Has the helper go back to watching.
    pub fn dismiss(&self) {
        self.summoned.store(false, SeqCst);
        self.passes.fetch_add(1, SeqCst);
        self.kick();
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.kick();
    }

    pub fn kick(&self) {
        if let Some(doorbell) = self.doorbell.as_ref().filter(|_| !self.kicked.swap(true, SeqCst)) {
            doorbell.ring();
        }
    }

    /// Sleeps until a kick, until `sockets` is readable, or for `limit`. True for a kick.
    fn sleep(&self, sockets: Option<&CloseOnFork<OwnedFd>>, limit: Option<Duration>) -> bool {
        let Some(doorbell) = &self.doorbell else { return false };
        let files = [doorbell.as_fd(), sockets.map_or(doorbell.as_fd(), AsFd::as_fd)];
        let mut files = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        if poll(&mut files[..1 + usize::from(sockets.is_some())], limit.as_ref()).is_err() {
            thread::sleep(FIRST_NAP);
        }
        let kicked = !files[0].revents().is_empty();
        if kicked {
            doorbell.silence();
            self.kicked.store(false, SeqCst);
        }
        kicked
    }
}

pub(super) fn spawn<H: Handler>(baton: Arc<Baton<State<H>>>, signals: Arc<Signals>) -> Result<JoinHandle<()>, Error> {
    let sockets = baton.take().adapter.descriptor();
    let run = move || {
        while let Some(passes) = watch(&signals) {
            cover(&baton, &signals, sockets.as_deref(), passes);
        }
    };
    spawn_without_signals("hawser", run)
}

/// Returns the count of passes once the caller is away, or `None` when the engine is closing.
fn watch(signals: &Signals) -> Option<u32> {
    let mut nap = FIRST_NAP;
    while !signals.stopping.load(SeqCst) {
        let passes = signals.passes.load(SeqCst);
        if signals.summoned.swap(false, SeqCst) {
            return Some(signals.passes.load(SeqCst));
        }
        signals.thorough.store(true, Relaxed);
        if !signals.sleep(None, Some(nap.max(signals.crowded_nap()))) {
            if signals.passes.load(SeqCst) == passes && !signals.yielding.load(Relaxed) {
                return Some(passes);
            }
            nap = LONGEST_NAP.min(nap * 2);
        }
    }
    None
}

fn cover<H: Handler>(baton: &Baton<State<H>>, signals: &Signals, sockets: Option<&CloseOnFork<OwnedFd>>, passes: u32) {
    let needed = || signals.passes.load(SeqCst) == passes && !signals.stopping.load(SeqCst);
    while needed() {
        let mut state = baton.borrow();
        if !needed() {
            return;
        }
        signals.thorough.store(false, Relaxed);
        let limit = state.cover();
        release(state);
        signals.sleep(sockets, limit);
    }
}
