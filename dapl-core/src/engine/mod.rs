//! The engine: connections and transfers without the DAT objects' queues, for layers that bring their own.
//!
//! An [`Engine`] owns an [`Adapter`], which you call, and your [`Handler`], which it calls. One lock guards both.
//! Nothing happens except in a *pass*, which looks at the links once and gives the handler what it finds. The caller
//! makes passes by [`Engine::poll`] or [`Engine::wait`]. A helper thread makes them when the caller has been away for a
//! few milliseconds, so that nothing accepted is stranded and peers are always answered.
//!
//! # The order of calls
//!
//! 1. **Open.** [`Engine::open`] installs the handler. [`Engine::lock`] gives the adapter and the handler.
//! 2. **Listen.** [`Adapter::listen`] gives a qualifier. With [`Adapter::address`] and the secret, that makes the
//!    [`Target`] that peers need.
//! 3. **Connect.** The requester calls [`Adapter::create_ep`], then [`Adapter::connect`]. The listener's handler gets
//!    [`Event::Request`], and answers it once: by [`Adapter::accept`] on a new endpoint, [`Adapter::reject`] or
//!    [`Adapter::refuse`]. Each endpoint then gets one [`Event::Connection`], which is `Established` or a failure.
//! 4. **Send.** [`Adapter::inject`] copies a message, and [`Adapter::send`] may keep its buffer until an
//!    [`Event::Completion`]. For long data, one side calls [`Adapter::grant`] and sends the [`Grant`] in a message; the
//!    other calls [`Adapter::pull`]. Reads, writes and atomics need memory that the peer has
//!    [registered](Adapter::register).
//! 5. **Receive.** Messages reach [`Handler::arrived`] in order. It gets a [`Loan`] of the bytes where they lie, and
//!    copies them out or names a buffer for them. It cannot call the adapter; [`Handler::settle`] follows at the end of
//!    the pass, and can.
//! 6. **Close.** [`Adapter::disconnect`], the peer, or an error ends the connection. Every unfinished operation
//!    completes, and then comes exactly one more [`Event::Connection`]. [`Adapter::free_ep`] may be called at any time,
//!    and no event of that endpoint follows it.
//!
//! # Example
//!
//! An engine that connects to itself, and sends a word:
//!
//! ```
//! use std::time::{Duration, Instant};
//!
//! use dapl_core::engine::{Adapter, Buffer, Engine, Event, Handler, Head, Loan, Target};
//! use dapl_core::{ConnectionEvent, DtoError, LinkKind, Settings};
//!
//! const REQUESTER: u64 = 1;
//! const ACCEPTER: u64 = 2;
//!
//! struct LastWord(Option<u64>);
//!
//! impl Handler for LastWord {
//!     fn event(&mut self, adapter: &mut Adapter, event: Event) {
//!         match event {
//!             Event::Request { cr, .. } => {
//!                 let ep = adapter.create_ep(ACCEPTER, 0);
//!                 adapter.accept(cr, ep, &[]).expect("the endpoint is new");
//!             }
//!             Event::Connection { context: REQUESTER, ep, event: ConnectionEvent::Established(_) } => {
//!                 adapter.inject(ep, [42, 0, 0], &Buffer::from(Box::<[u8]>::default()));
//!             }
//!             _ => {}
//!         }
//!     }
//!
//!     fn arrived(&mut self, _: u64, head: &Head, _: &mut Loan<'_>) -> Result<(), DtoError> {
//!         self.0 = Some(head[0]);
//!         Ok(())
//!     }
//!
//!     fn landed(&mut self, _: u64, _: Buffer) {}
//! }
//!
//! let engine = Engine::open(&Settings::default().with_links(&[LinkKind::Shm]), LastWord(None))?;
//! {
//!     let adapter = &mut engine.lock().adapter;
//!     let secret = Some(adapter.new_secret()?);
//!     let (_, qualifier) = adapter.listen(None, secret, 0)?;
//!     let target = Target { address: adapter.address().clone(), qualifier, secret };
//!     let ep = adapter.create_ep(REQUESTER, 0);
//!     adapter.connect(ep, target, &[], None)?;
//! }
//! let deadline = Instant::now() + Duration::from_secs(60);
//! assert_eq!(engine.wait(Some(deadline), |state| state.handler.0), Some(42));
//! # Ok::<(), dapl_core::Error>(())
//! ```

pub mod activity;
mod adapter;
mod handler;
mod helper;
mod idle;
mod lock;
mod preemption;
mod state;
#[cfg(all(test, not(loom)))]
mod tests;
mod visitor;
mod wait;
mod wakeup;

use std::hint::spin_loop;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use adapter::{Adapter, Sent};
pub use handler::Handler;
use helper::Signals;
pub use idle::yield_core;
pub use lock::fence::prepare_process;
pub use lock::{BiasedLock, LockGuard};
pub use state::State;
pub use visitor::Visitor;
pub use wait::{Condition, Polled, WaitPolicy};
pub use wakeup::WakeupFd;

pub use crate::cm::MAX_UNPROVEN;
#[cfg(feature = "sim")]
pub use crate::cm::forger::Forger;
#[cfg(all(feature = "sim", feature = "verbs"))]
pub use crate::cm::rdmacm::fuzzing::fuzz_rdmacm_handshake;
pub use crate::link::qp::{Loan, Taken, WholeBody};
pub use crate::link::shm::{Futex, SegmentFile, SharedSegment};
pub use crate::link::{Grant, Head, WHOLE_BODY};
pub use crate::os::cross_memory;
pub use crate::os::crowding::is_crowded;
use crate::os::fork::Generation;
pub use crate::os::memory::is_accessible;
use crate::os::quota;
pub use crate::os::thread::spawn_without_signals;
use crate::os::thread::this_thread;
pub use crate::os::user_socket::UserListener;
pub use crate::os::{HostLock, WakeAddress};
use crate::settings::Settings;
use crate::types::Error;
pub use crate::types::{
    Buffer, CrId, EpId, Event, Grade, GradedPath, Layout, Path, PeerId, Position, PspId, Retired, Target, WriteFate,
};

/// Counting empty polls reaches the thread's own data, which takes a call. So an engine counts up to this many at once.
const MAX_POLLS_PER_COUNT: u32 = 32;
/// The most polls for one message, some microseconds' worth.
const MAX_POLLS_FOR_MESSAGE: u32 = 256;

/// Owns an [`Adapter`] and a [`Handler`]. Dropping it ends the helper thread and disconnects everything.
pub struct Engine<H: Handler> {
    /// A forked child must not drop the state, which would disconnect its parent's peers.
    lock: ManuallyDrop<Arc<BiasedLock<State<H>>>>,
    signals: Arc<Signals>,
    helper: Option<JoinHandle<()>>,
    born: Generation,
}

/// The engine, locked.
pub struct Guard<'a, H: Handler>(ManuallyDrop<LockGuard<'a, State<H>>>);

impl<H: Handler> Engine<H> {
    /// Opens an adapter on the links that `settings` allows.
    pub fn open(settings: &Settings, handler: H) -> Result<Self, Error> {
        quota::watch();
        let mut engine = Self::new(Adapter::open(settings)?, handler, Signals::for_helper()?);
        engine.helper = Some(helper::spawn(Arc::clone(&engine.lock), Arc::clone(&engine.signals))?);
        Ok(engine)
    }

    /// Opens an adapter on a new host of `network`. It has no helper thread, so nothing may [`wait`](Self::wait).
    #[cfg(feature = "sim")]
    pub fn simulated(network: &crate::sim::Network, handler: H) -> Self {
        Self::new(Adapter::simulated(network), handler, Signals::without_helper())
    }

    /// Opens an adapter on real links, but like a [simulated](Self::simulated) one, with no helper thread.
    #[cfg(feature = "sim")]
    pub fn unattended(settings: &Settings, handler: H) -> Result<Self, Error> {
        Ok(Self::new(Adapter::open(settings)?, handler, Signals::without_helper()))
    }

    fn new(adapter: Adapter, handler: H, signals: Signals) -> Self {
        activity::prepare();
        let signals = Arc::new(signals);
        let lock = Arc::new(BiasedLock::new(State::new(adapter, handler, Arc::clone(&signals))));
        Self { lock: ManuallyDrop::new(lock), signals, helper: None, born: Generation::current() }
    }

    /// Whether this process is a forked child of the one that opened the engine, and so must leave it alone.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.born.is_inherited()
    }

    /// Whether this thread has the lock or is taking it. An exit handler must ask, since a signal's may call `exit`.
    pub fn is_locked_here(&self) -> bool {
        self.lock.is_locked_here()
    }

    /// Locks the engine. That takes no locked instruction on a thread that keeps doing it.
    ///
    /// # Panics
    /// If the engine [is inherited](Self::is_inherited). A thread that holds the lock already panics or deadlocks.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, H> {
        assert!(!self.is_inherited(), "a forked child cannot use its parent's Hawser objects");
        Guard(ManuallyDrop::new(self.lock.lock()))
    }

    /// Runs `work` if locking takes no locked instruction, and otherwise returns false.
    ///
    /// Unlocking then wakes neither the helper nor a task, so `work` must leave nothing for a pass and complete nothing.
    #[inline(always)]
    pub fn try_with(&self, work: impl FnOnce(&mut State<H>) -> bool) -> bool {
        if self.is_inherited() {
            return false;
        }
        let Some(mut state) = self.lock.lock_if_biased() else { return false };
        work(&mut state)
    }

    /// Asks `ready`. If it has nothing, makes one pass, and asks again if that did anything.
    ///
    /// A thread that has long polled in vain yields its core here.
    #[inline(always)]
    pub fn poll<T>(&self, mut ready: impl FnMut(&mut State<H>) -> Option<T>) -> Option<T> {
        let mut state = self.lock();
        if let Some(found) = state.poll(&mut 1, &mut ready) {
            return Some(found);
        }
        let should_pause = state.should_pause();
        self.count_empty_poll(state);
        // The caller is likely to poll again, and each look takes back a cell that a sender is about to fill.
        if should_pause {
            spin_loop();
        }
        None
    }

    /// As [`poll`](Self::poll), but goes on while passes do something, so that `ready` sees all that had arrived.
    #[inline(always)]
    pub fn poll_all<T>(&self, mut ready: impl FnMut(&mut State<H>) -> Option<T>) -> Option<T> {
        /// More than a ring holds, so it only keeps a steady sender from holding the caller for ever.
        const MOST_PASSES: u32 = 1 << 16;
        let mut state = self.lock();
        if state.is_pass_due() {
            state.progress();
        }
        for _ in 0..MOST_PASSES {
            if let Some(found) = ready(&mut state) {
                state.note_work();
                return Some(found);
            }
            if !state.progress() {
                break;
            }
        }
        self.count_empty_poll(state);
        None
    }

    #[inline(always)]
    fn count_empty_poll(&self, mut state: Guard<'_, H>) {
        state.empty_polls += 1;
        if state.empty_polls >= state.polls_per_count {
            self.yield_if_idle(state);
        }
    }

    #[inline(never)]
    fn yield_if_idle(&self, mut state: Guard<'_, H>) {
        let polls = std::mem::take(&mut state.empty_polls);
        let has_worked = state.take_worked();
        activity::note_polls(has_worked);
        let until_yield = idle::count_polling(polls.into(), has_worked);
        // The thread may poll several engines in turn, so none takes all that is left.
        state.polls_per_count = (until_yield / 4).clamp(1, MAX_POLLS_PER_COUNT) as u8;
        drop(state);
        if until_yield == 0 {
            self.signals.yielding(idle::yield_core);
        }
    }

    /// Polls, then sleeps, until `ready` has something or `deadline` passes.
    #[inline(always)]
    pub fn wait<T>(&self, deadline: Option<Instant>, ready: impl FnMut(&mut State<H>) -> Option<T>) -> Option<T> {
        self.wait_with(&mut WaitPolicy::until(deadline), ready)
    }

    /// Polls, then sleeps, until `ready` has something or the policy's time runs out.
    ///
    /// `ready` is asked after every pass that does something, after [`State::notify`], and now and then while polling.
    #[inline(always)]
    pub fn wait_with<T>(
        &self,
        policy: &mut WaitPolicy<'_>,
        ready: impl FnMut(&mut State<H>) -> Option<T>,
    ) -> Option<T> {
        policy.wait(&mut EngineCondition { engine: self, ready })
    }

    /// Asks `ready`, and if it has nothing, sleeps until something happens or for `limit`.
    #[cold]
    fn sleep<T>(&self, mut limit: Option<Duration>, mut ready: impl FnMut(&mut State<H>) -> Option<T>) -> Option<T> {
        let mut state = self.lock();
        let found = ready(&mut state);
        // A task that the helper has woken may wait on the helper's own thread, and must then go on polling.
        if found.is_some() || limit == Some(Duration::ZERO) || self.runs_on_helper() {
            return found;
        }
        if state.may_watch() {
            let since = limit.map(|_| Instant::now());
            state = self.watch(state, limit);
            let has_made_pass = state.end_watch();
            let found = ready(&mut state);
            if found.is_some() || has_made_pass {
                return found;
            }
            // Polling would only compete with the thread that makes the passes now.
            limit = limit.zip(since).map(|(limit, since)| limit.saturating_sub(since.elapsed()));
        }
        let wakeups = state.add_sleeper();
        drop(state);
        self.signals.sleep_as_caller(wakeups, limit);
        None
    }

    /// Sleeps on the adapter's descriptor, and locks again.
    fn watch(&self, mut state: Guard<'_, H>, limit: Option<Duration>) -> Guard<'_, H> {
        let (sockets, until_alarm) = (state.adapter.descriptor(), state.begin_watch());
        state.unlock_without_waking();
        let limit = limit.into_iter().chain(until_alarm).min();
        if limit != Some(Duration::ZERO) {
            self.signals.sleep_as_watcher(sockets.as_deref().map(AsFd::as_fd), limit);
        }
        self.lock()
    }

    fn runs_on_helper(&self) -> bool {
        self.helper.as_ref().is_some_and(|helper| helper.as_pthread_t() == this_thread())
    }
}

impl<H: Handler> Drop for Engine<H> {
    fn drop(&mut self) {
        let runs_on_helper = self.runs_on_helper();
        let helper = self.helper.take();
        if self.is_inherited() {
            return std::mem::forget(helper);
        }
        self.signals.stop();
        // The last owner may be a task that the helper has just woken.
        if let Some(helper) = helper.filter(|_| !runs_on_helper) {
            // A helper that panicked has said so already.
            let _ = helper.join();
        }
        // SAFETY: this is the last use of the field, which has no destructor of its own.
        unsafe { ManuallyDrop::drop(&mut self.lock) };
    }
}

/// That `ready` has something.
struct EngineCondition<'a, H: Handler, F> {
    engine: &'a Engine<H>,
    ready: F,
}

impl<H: Handler, T, F: FnMut(&mut State<H>) -> Option<T>> Condition for EngineCondition<'_, H, F> {
    type Output = T;

    const MAY_MISS_WAKEUP: bool = false;

    #[inline(always)]
    fn poll(&mut self, mut spins: u32) -> Polled<T> {
        loop {
            let mut state = self.engine.lock();
            if let Some(found) = state.poll(&mut spins, &mut self.ready) {
                return Polled::Ready(found);
            }
            if spins == 0 {
                return if state.take_worked() { Polled::Progressed } else { Polled::Idle };
            }
        }
    }

    #[inline(always)]
    fn sleep(&mut self, limit: Option<Duration>) -> Option<T> {
        self.engine.sleep(limit, &mut self.ready)
    }

    #[inline(always)]
    fn yielding(&mut self, yield_core: fn() -> bool) {
        self.engine.signals.yielding(yield_core);
    }
}

impl<H: Handler> Guard<'_, H> {
    /// Spins briefly until a shm ring has an arrival, and offers it to `take` if it is a whole message.
    ///
    /// `take` gets what [`Handler::try_arrived`] would. False if it refuses, or if a pass has anything else to do first.
    #[inline(always)]
    pub fn await_message(&mut self, mut take: impl FnMut(&mut H, u64, &Head, WholeBody<'_>) -> bool) -> bool {
        let mut limit = 0;
        let mut polls = 0;
        while self.has_only_rings_to_poll() {
            let State { adapter, handler, .. } = &mut **self;
            let offered = adapter.offer_arrival(
                #[inline(always)]
                |context, head, body| take(handler, context, head, body),
            );
            if let Some(is_taken) = offered {
                self.note_work();
                return is_taken;
            }
            polls += 1;
            if polls == 1 {
                limit = idle::first_polls();
            } else if polls == idle::FIRST_POLLS {
                limit += polls_before_yield().min(MAX_POLLS_FOR_MESSAGE);
            }
            if polls == limit || !self.0.is_biased() {
                break;
            }
            spin_loop();
        }
        false
    }

    /// Unlocks for the thread that has just armed the adapter. A backlog that is stuck is no reason to wake itself.
    fn unlock_without_waking(self) {
        let mut guard = ManuallyDrop::new(self);
        // SAFETY: the guard is never dropped, so nothing reads the field again.
        unlock(unsafe { ManuallyDrop::take(&mut guard.0) });
    }

    /// Makes passes, and counts `passes` down, until `ready` has something or another thread may want the lock.
    #[inline(always)]
    fn poll<T>(&mut self, passes: &mut u32, ready: &mut impl FnMut(&mut State<H>) -> Option<T>) -> Option<T> {
        let mut must_ask = self.is_pass_due();
        if !must_ask && let Some(found) = ready(self) {
            self.note_work();
            return Some(found);
        }
        loop {
            let worked = self.progress();
            if (worked || must_ask)
                && let Some(found) = ready(self)
            {
                return Some(found);
            }
            must_ask = false;
            *passes -= 1;
            if *passes == 0 || !self.0.is_biased() {
                return None;
            }
            if !worked && self.should_pause() {
                spin_loop();
            }
        }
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
        // SAFETY: the guard is being dropped, so nothing reads the field again.
        let mut state = unsafe { ManuallyDrop::take(&mut self.0) };
        state.before_unlock();
        unlock(state);
    }
}

#[cold]
#[inline(never)]
fn polls_before_yield() -> u32 {
    idle::count_waiting(idle::FIRST_POLLS, true)
}

/// Wakers run after the lock is free, since one may poll its task there and then.
#[inline(always)]
fn unlock<H: Handler>(mut state: LockGuard<'_, State<H>>) {
    let wakers = state.handler.take_wakers();
    drop(state);
    if let Some(wakers) = wakers {
        wakers.into_iter().for_each(Waker::wake);
    }
}
