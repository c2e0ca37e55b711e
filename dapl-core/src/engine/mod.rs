//! The engine: one adapter and the handler installed on it, driven by whichever thread holds them.
//!
//! The caller drives, by [`Engine::poll`] or [`Engine::wait`]. A helper thread takes over when the caller has been
//! away for a few milliseconds, so that nothing accepted is stranded and peers are always answered.

mod adapter;
mod baton;
mod bell;
mod handler;
mod helper;
mod idle;
mod state;
mod turns;

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use adapter::{Adapter, Sent};
use baton::{Baton, Held};
pub use bell::Bell;
use crossbeam_utils::sync::Parker;
pub use handler::Handler;
use helper::Signals;
pub use idle::{relax, serves_peers};
pub use state::State;

pub use crate::cm::MAX_UNPROVEN;
#[cfg(feature = "sim")]
pub use crate::cm::forger::Forger;
#[cfg(all(feature = "sim", feature = "verbs"))]
pub use crate::cm::rdmacm::fuzzing::fuzz_rdmacm_handshake;
pub use crate::link::qp::Loan;
pub use crate::link::shm::{Chime, SegmentFile, SharedSegment};
pub use crate::link::{Grant, Head, WHOLE_BODY};
use crate::os::fork::Generation;
use crate::os::thread::this_thread;
use crate::settings::Settings;
use crate::types::Error;
pub use crate::types::{Buffer, CrId, EpId, Event, Layout, PeerId, PspId, Target};

/// How long a waiter polls in vain before it sleeps. Waking costs a tenth of this.
const SPIN: Duration = Duration::from_micros(500);
const POLLS_PER_CLOCK_READ: u32 = 64;

/// Owns an [`Adapter`] and a [`Handler`]. Dropping it ends the helper thread and disconnects everything.
pub struct Engine<H: Handler> {
    baton: ManuallyDrop<Arc<Baton<State<H>>>>,
    signals: Arc<Signals>,
    helper: Option<JoinHandle<()>>,
    born: Generation,
}

/// The engine, locked.
pub struct Guard<'a, H: Handler>(ManuallyDrop<Held<'a, State<H>>>);

impl<H: Handler> Engine<H> {
    /// Opens an adapter on the links that `settings` allows.
    pub fn open(settings: &Settings, handler: H) -> Result<Self, Error> {
        let mut engine = Self::new(Adapter::open(settings)?, handler, Signals::real()?);
        engine.helper = Some(helper::spawn(Arc::clone(&engine.baton), Arc::clone(&engine.signals))?);
        Ok(engine)
    }

    /// Opens an adapter on a new host of `network`. It has no helper thread, so nothing may [`wait`](Self::wait).
    #[cfg(feature = "sim")]
    pub fn simulated(network: &crate::sim::Network, handler: H) -> Self {
        Self::new(Adapter::simulated(network), handler, Signals::default())
    }

    /// Opens an adapter on real links, but like a [simulated](Self::simulated) one, with no helper thread.
    #[cfg(feature = "sim")]
    pub fn unattended(settings: &Settings, handler: H) -> Result<Self, Error> {
        Ok(Self::new(Adapter::open(settings)?, handler, Signals::default()))
    }

    fn new(adapter: Adapter, handler: H, signals: Signals) -> Self {
        let signals = Arc::new(signals);
        let baton = Arc::new(Baton::new(State::new(adapter, handler, Arc::clone(&signals))));
        Self { baton: ManuallyDrop::new(baton), signals, helper: None, born: Generation::current() }
    }

    /// Whether this process is a forked child of the one that opened the engine, and so must leave it alone.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.born.is_inherited()
    }

    /// Whether this thread has the lock or is taking it. An exit handler must ask, since a signal's may call `exit`.
    pub fn is_locked_here(&self) -> bool {
        self.baton.is_taken_here()
    }

    /// Locks the engine. That takes no locked instruction on a thread that keeps doing it.
    ///
    /// # Panics
    /// If the engine [is inherited](Self::is_inherited). A thread that holds the lock already panics or deadlocks.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, H> {
        assert!(!self.is_inherited(), "a forked child cannot use its parent's Hawser objects");
        Guard(ManuallyDrop::new(self.baton.take()))
    }

    /// Asks `ready`, and if it has nothing, makes one pass and asks again.
    ///
    /// A thread that has long polled in vain gives its core away here.
    #[inline(always)]
    pub fn poll<T>(&self, mut ready: impl FnMut(&mut State<H>) -> Option<T>) -> Option<T> {
        self.poll_noting_work(&mut ready).ok()
    }

    /// The error says whether anything happened since an error last said so.
    #[inline(always)]
    fn poll_noting_work<T>(&self, ready: &mut impl FnMut(&mut State<H>) -> Option<T>) -> Result<T, bool> {
        let mut state = self.lock();
        let mut found = if state.is_due() { None } else { ready(&mut state) };
        if found.is_none() {
            state.progress();
            found = ready(&mut state);
        }
        if let Some(found) = found {
            (state.worked, state.vain_polls) = (true, 0);
            return Ok(found);
        }
        state.vain_polls += 1;
        if state.vain_polls < idle::POLLS_PER_COUNT {
            return Err(false);
        }
        state.vain_polls = 0;
        let worked = std::mem::take(&mut state.worked);
        if worked && std::mem::take(&mut state.served) {
            idle::note_served();
        }
        drop(state);
        if idle::is_time_to_yield(worked) {
            self.signals.while_yielding(idle::yield_core);
        }
        Err(worked)
    }

    /// Polls, then sleeps, until `ready` has something or `deadline` passes.
    ///
    /// `ready` is asked again after every pass that does something, and after [`State::notify`].
    #[inline]
    pub fn wait<T>(&self, deadline: Option<Instant>, mut ready: impl FnMut(&mut State<H>) -> Option<T>) -> Option<T> {
        let mut idle_since = None;
        loop {
            for _ in 0..POLLS_PER_CLOCK_READ {
                match self.poll_noting_work(&mut ready) {
                    Ok(found) => return Some(found),
                    Err(true) => idle_since = None,
                    Err(false) => {}
                }
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| deadline <= now) {
                return None;
            }
            if now - *idle_since.get_or_insert(now) >= SPIN
                && let found @ Some(_) = self.sleep(deadline.map(|deadline| deadline - now), &mut ready)
            {
                return found;
            }
        }
    }

    /// Asks `ready`, and if it has nothing, sleeps until something happens or for `limit`. The helper makes the passes.
    pub fn sleep<T>(&self, limit: Option<Duration>, ready: impl FnOnce(&mut State<H>) -> Option<T>) -> Option<T> {
        let mut state = self.lock();
        // A task that the helper has woken may wait on the helper's own thread, and then nobody would cover.
        if self.runs_on_helper() {
            state.progress();
            return ready(&mut state);
        }
        let found = ready(&mut state);
        if found.is_none() {
            let parker = Parker::new();
            state.add_sleeper(parker.unparker().clone());
            drop(state);
            limit.map_or_else(|| parker.park(), |limit| parker.park_timeout(limit));
        }
        found
    }

    fn runs_on_helper(&self) -> bool {
        self.helper.as_ref().is_some_and(|helper| helper.as_pthread_t() == this_thread())
    }
}

impl<H: Handler> Drop for Engine<H> {
    fn drop(&mut self) {
        let (joinable, helper) = (!self.runs_on_helper(), self.helper.take());
        if self.is_inherited() {
            return std::mem::forget(helper);
        }
        self.signals.stop();
        // The last owner may be a task that the helper has just woken.
        if let Some(helper) = helper.filter(|_| joinable) {
            // A helper that panicked has said so already.
            let _ = helper.join();
        }
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.baton) };
    }
}

impl<H: Handler> Deref for Guard<'_, H> {
    type Target = State<H>;

    #[inline(always)]
    fn deref(&self) -> &State<H> {
        &self.0
    }
}

impl<H: Handler> DerefMut for Guard<'_, H> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State<H> {
        &mut self.0
    }
}

impl<H: Handler> Drop for Guard<'_, H> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut state = unsafe { ManuallyDrop::take(&mut self.0) };
        state.leave();
        release(state);
    }
}

/// Wakers run after the lock is free, since one may poll its task there and then.
#[inline(always)]
fn release<H: Handler>(mut state: Held<'_, State<H>>) {
    let wakers = state.handler.take_wakers();
    drop(state);
    if let Some(wakers) = wakers {
        wakers.into_iter().for_each(Waker::wake);
    }
}
