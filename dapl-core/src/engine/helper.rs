//! The helper thread, which makes the passes while the caller is away.
//!
//! While the caller polls, the helper *stands by*: it naps, and before each nap asks for a full pass, so that the
//! caller needs no clock. If a whole nap goes by without that pass, it *takes over*: it makes the passes itself, and
//! between them sleeps on the adapter's sockets, until the caller makes one again. A caller that sleeps on them
//! itself, as the *watcher*, is not away.

#![deny(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::futex;

use super::lock::BiasedLock;
use super::{Handler, State, WakeupFd, unlock};
use crate::os::thread::{request_short_slice, spawn_without_signals};
use crate::types::Error;

const MIN_NAP: Duration = Duration::from_millis(1);
/// Naps double up to this while the caller stays, since each wake-up takes some microseconds from its core.
const MAX_NAP: Duration = Duration::from_millis(4);
/// The nap while peers may need answers, even on a shared core. Seeing that a caller has left takes up to two.
const SERVING_NAP: Duration = Duration::from_micros(400);
/// A caller that waits for its turn on a shared core is not away. Taking over would only take the core from another
/// caller, who would then look away too. So a nap lasts this many such waits.
const RUN_DELAYS_PER_NAP: u32 = 8;
const MAX_CROWDED_NAP: Duration = Duration::from_millis(64);

/// What callers and the helper tell each other without the lock.
#[derive(Default)]
pub(super) struct Signals {
    /// The one flag that every pass tests. It stays set while the helper has taken over, or if there is no helper.
    wants_full_pass: AtomicBool,
    /// Counts the callers' full passes.
    full_passes: AtomicU32,
    /// A caller that has yielded its core is not away.
    is_yielding: AtomicBool,
    /// Nor is one that is making connections, where a single call to a card can outlast a nap.
    is_connecting: AtomicBool,
    /// How long callers have lately waited to get their core back, in microseconds.
    run_delay: AtomicU32,
    serves_peers: AtomicBool,
    /// Whether the helper may be in a longer nap than [`SERVING_NAP`].
    naps_long: AtomicBool,
    wants_takeover: AtomicBool,
    wants_stop: AtomicBool,
    /// Whether `wakeup` is signalled, so that doing it again would waste a system call.
    is_woken: AtomicBool,
    /// `None` if there is no helper, as in a simulation.
    wakeup: Option<WakeupFd>,
    /// Whether the adapter is armed for the watcher.
    is_watched: AtomicBool,
    /// Whether the helper sleeps until that ends.
    is_parked: AtomicBool,
    watcher_wakeup: Option<WakeupFd>,
    /// A futex for callers that sleep in a wait. It counts the times that they were woken.
    wakeups: AtomicU32,
}

impl Signals {
    pub fn for_helper() -> Result<Self, Error> {
        Ok(Self { wakeup: Some(WakeupFd::new()?), watcher_wakeup: Some(WakeupFd::new()?), ..Self::default() })
    }

    #[cfg(feature = "sim")]
    pub fn without_helper() -> Self {
        Self { wants_full_pass: true.into(), ..Self::default() }
    }

    #[inline(always)]
    pub fn has_helper(&self) -> bool {
        self.wakeup.is_some()
    }

    #[inline(always)]
    pub fn wants_full_pass(&self) -> bool {
        self.wants_full_pass.load(Relaxed)
    }

    /// A caller begins a full pass, which shows the helper that it is not away.
    pub fn note_full_pass(&self) {
        self.wants_full_pass.store(false, SeqCst);
        self.full_passes.fetch_add(1, SeqCst);
    }

    /// Runs `yield_core`. It returns true if the caller has time for a full pass afterwards.
    #[inline(always)]
    pub fn yielding(&self, yield_core: fn() -> bool) {
        // A simulation waits for no other thread.
        if self.has_helper() {
            self.is_yielding.store(true, Relaxed);
            let has_time = yield_core();
            self.is_yielding.store(false, Relaxed);
            if has_time {
                self.wants_full_pass.store(true, Relaxed);
            }
        }
    }

    pub fn set_connecting(&self, is_connecting: bool) {
        self.is_connecting.store(is_connecting, Relaxed);
    }

    pub fn note_run_delay(&self, delay: Duration) {
        self.run_delay.fetch_max(delay.min(MAX_CROWDED_NAP).as_micros() as u32, Relaxed);
    }

    pub fn set_serves_peers(&self, serves_peers: bool) {
        if !self.serves_peers.swap(serves_peers, SeqCst) && serves_peers && self.naps_long.load(SeqCst) {
            self.wake_helper();
        }
    }

    /// Has the helper take over at once.
    pub fn request_takeover(&self) {
        self.wants_takeover.store(true, SeqCst);
        self.wake_helper();
    }

    /// Has the helper stand by again, after [`note_full_pass`](Self::note_full_pass).
    pub fn end_takeover(&self) {
        self.wants_takeover.store(false, SeqCst);
        self.wake_helper();
    }

    /// Keeps the helper from taking over. The next pass of any caller is a full one, and ends that.
    pub fn begin_watch(&self) {
        self.is_watched.store(true, SeqCst);
        self.wants_full_pass.store(true, Relaxed);
    }

    pub fn end_watch(&self) {
        self.is_watched.store(false, SeqCst);
        if self.is_parked.load(SeqCst) {
            self.wake_helper();
        }
    }

    /// Sleeps until the watcher is woken, until `sockets` is readable, or for `limit`.
    pub fn sleep_as_watcher(&self, sockets: Option<BorrowedFd<'_>>, limit: Option<Duration>) {
        if let Some(wakeup) = &self.watcher_wakeup {
            sleep_on(wakeup, sockets, limit);
        }
    }

    pub fn wake_watcher(&self) {
        self.watcher_wakeup.iter().for_each(WakeupFd::signal);
    }

    pub fn clear_watcher_wakeup(&self) {
        self.watcher_wakeup.iter().for_each(WakeupFd::clear);
    }

    /// Has the helper sleep for as long as the watcher does, so that an idle process makes no naps.
    fn park(&self) {
        self.is_parked.store(true, SeqCst);
        if self.is_watched.load(SeqCst) {
            self.sleep_as_helper(None, None);
        }
        self.is_parked.store(false, SeqCst);
    }

    pub fn stop(&self) {
        self.wants_stop.store(true, SeqCst);
        self.wake_helper();
    }

    pub fn wake_helper(&self) {
        if let Some(wakeup) = &self.wakeup
            && !self.is_woken.swap(true, SeqCst)
        {
            wakeup.signal();
        }
    }

    pub fn wakeups(&self) -> u32 {
        self.wakeups.load(Relaxed)
    }

    /// Sleeps for `limit`, or until there have been more than `wakeups`.
    pub fn sleep_as_caller(&self, wakeups: u32, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        // However it ends, the caller looks again.
        let _ = futex::wait(&self.wakeups, futex::Flags::PRIVATE, wakeups, limit.as_ref());
    }

    #[cold]
    pub fn wake_sleepers(&self) {
        self.wakeups.fetch_add(1, Relaxed);
        // If futexes are forbidden, nobody sleeps on one either.
        let _ = futex::wake(&self.wakeups, futex::Flags::PRIVATE, i32::MAX as u32);
    }

    /// The shortest nap that the callers' run delay allows. It halves with each nap, unless the delays go on.
    fn crowded_nap(&self) -> Duration {
        let delay = self.run_delay.load(Relaxed);
        self.run_delay.store(delay / 2, Relaxed);
        MAX_CROWDED_NAP.min(Duration::from_micros(delay.into()) * RUN_DELAYS_PER_NAP)
    }

    /// How long the helper is to nap, if `usual` would suit a caller with a core of its own and no peers to serve.
    fn begin_nap(&self, usual: Duration) -> Duration {
        self.naps_long.store(true, SeqCst);
        if self.serves_peers.load(SeqCst) {
            self.naps_long.store(false, SeqCst);
            return SERVING_NAP;
        }
        usual.max(self.crowded_nap())
    }

    /// Sleeps until the helper is woken, until `sockets` is readable, or for `limit`. True if it was woken.
    fn sleep_as_helper(&self, sockets: Option<BorrowedFd<'_>>, limit: Option<Duration>) -> bool {
        let Some(wakeup) = &self.wakeup else { return false };
        let is_woken = sleep_on(wakeup, sockets, limit);
        if is_woken {
            wakeup.clear();
            self.is_woken.store(false, SeqCst);
        }
        is_woken
    }
}

/// Sleeps until `wakeup` or `sockets` is readable, or for `limit`. True if `wakeup` is.
fn sleep_on(wakeup: &WakeupFd, sockets: Option<BorrowedFd<'_>>, limit: Option<Duration>) -> bool {
    let files = [Some(wakeup.as_fd()), sockets].into_iter().flatten();
    let mut files: arrayvec::ArrayVec<_, 2> = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect();
    let timeout = limit.and_then(|limit| Timespec::try_from(limit).ok());
    if poll(&mut files, timeout.as_ref()).is_err_and(|error| error != rustix::io::Errno::INTR) {
        thread::sleep(limit.map_or(MIN_NAP, |limit| limit.min(MIN_NAP)));
    }
    !files[0].revents().is_empty()
}

pub(super) fn spawn<H: Handler>(
    lock: Arc<BiasedLock<State<H>>>,
    signals: Arc<Signals>,
) -> Result<JoinHandle<()>, Error> {
    let sockets = lock.lock().adapter.descriptor();
    spawn_without_signals("hawser", move || {
        request_short_slice();
        while let Some(full_passes) = stand_by(&signals) {
            take_over(&lock, &signals, sockets.as_deref().map(AsFd::as_fd), full_passes);
        }
    })
}

/// Returns the count of full passes once the caller is away, or `None` when the engine is closing.
fn stand_by(signals: &Signals) -> Option<u32> {
    let mut nap = MIN_NAP;
    while !signals.wants_stop.load(SeqCst) {
        if signals.wants_takeover.swap(false, SeqCst) {
            return Some(signals.full_passes.load(SeqCst));
        }
        let full_passes = signals.full_passes.load(SeqCst);
        signals.wants_full_pass.store(true, SeqCst);
        if !signals.sleep_as_helper(None, Some(signals.begin_nap(nap))) {
            let is_occupied = signals.is_yielding.load(Relaxed) || signals.is_connecting.load(Relaxed);
            if signals.full_passes.load(SeqCst) == full_passes && !is_occupied {
                if !signals.is_watched.load(SeqCst) {
                    return Some(full_passes);
                }
                signals.park();
            }
            nap = MAX_NAP.min(nap * 2);
        }
    }
    None
}

/// Makes passes until a caller has made one.
fn take_over<H: Handler>(
    lock: &BiasedLock<State<H>>,
    signals: &Signals,
    sockets: Option<BorrowedFd<'_>>,
    full_passes: u32,
) {
    let is_needed = || {
        signals.full_passes.load(SeqCst) == full_passes
            && !signals.wants_stop.load(SeqCst)
            && !signals.is_watched.load(SeqCst)
    };
    while is_needed() {
        let mut state = lock.lock_unbiased();
        if !is_needed() {
            return;
        }
        signals.wants_full_pass.store(true, Relaxed);
        let limit = state.helper_pass();
        unlock(state);
        signals.sleep_as_helper(sockets, limit);
    }
}
