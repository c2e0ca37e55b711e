//! What this process's threads are doing in Hawser, for `hawser status` to tell.
//!
//! Only slow paths record anything: a wait that already reads the clock, a run of empty polls, or a full pass.

#![deny(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use slab::Slab;

pub use crate::os::clock::{coarse_nanoseconds, nanoseconds};
pub use crate::os::stack::Stack;

/// Shorter waits are not counted.
const SHORTEST_COUNTED: Duration = Duration::from_micros(20);
/// A wait is listed after this long. Walking its stack then costs a thousandth of it.
const LONG: Duration = Duration::from_millis(10);
/// A thread that has made no call for so many nanoseconds is busy with something else.
const AWAY: u64 = 200_000_000;
/// Empty polls for so many nanoseconds are worth telling of.
const LONG_POLLING: u64 = 100_000_000;

static LONG_WAITS: Mutex<Slab<LongWait>> = Mutex::new(Slab::new());
/// Nanoseconds in waits, but for those that are listed.
static WAITED: AtomicU64 = AtomicU64::new(0);
/// Times on the coarse clock: of a recent call, of both ends of the latest run of empty polls, and of the end of the
/// latest long one.
static CALLED: AtomicU64 = AtomicU64::new(0);
static POLLING_BEGAN: AtomicU64 = AtomicU64::new(0);
static POLLED: AtomicU64 = AtomicU64::new(0);
static POLLED_LONG: AtomicU64 = AtomicU64::new(0);

/// A thread that has been blocked for a while.
#[derive(Clone)]
pub struct LongWait {
    /// The kernel's number for the thread.
    pub thread: u32,
    /// When it began to wait.
    pub began: Instant,
    /// Where it is.
    pub stack: Stack,
}

/// Times one wait, and lists it once it is long.
#[derive(Default)]
pub struct Stopwatch {
    /// When the wait began, and up to when it has been counted.
    times: Option<(Instant, Instant)>,
    /// Its key among the long waits.
    listed: Option<usize>,
    /// Whether it is listed or has slept, and so has more to count at its end.
    is_owing: bool,
}

impl Stopwatch {
    /// The wait has read the clock.
    pub fn tick(&mut self, now: Instant) {
        if self.listed.is_some() {
            return;
        }
        let (began, counted) = self.times.get_or_insert((now, now));
        if now - *counted < SHORTEST_COUNTED {
            return;
        }
        if now - *began < LONG {
            return count(now - std::mem::replace(counted, now));
        }
        let wait = LongWait { thread: this_thread(), began: *began, stack: Stack::capture() };
        // A forked child may have inherited the mutex locked. Anyone else tries again at the next tick.
        if let Ok(mut waits) = LONG_WAITS.try_lock() {
            // A listed wait is counted whole.
            WAITED.fetch_sub((*counted - *began).as_nanos() as u64, Relaxed);
            self.listed = Some(waits.insert(wait));
            self.is_owing = true;
        }
    }

    /// Shortens a sleep, so that the wait wakes in time to be listed.
    pub(super) fn limit_sleep(&mut self, limit: Option<Duration>) -> Option<Duration> {
        self.is_owing = true;
        if self.listed.is_some() { limit } else { Some(limit.map_or(LONG, |limit| limit.min(LONG))) }
    }

    #[cold]
    fn stop(&mut self) {
        match (self.listed, self.times) {
            (Some(key), _) => {
                let mut waits = LONG_WAITS.lock().unwrap_or_else(PoisonError::into_inner);
                count(waits.remove(key).began.elapsed());
            }
            (None, Some((_, counted))) => count(counted.elapsed()),
            (None, None) => {}
        }
        note_call();
    }
}

impl Drop for Stopwatch {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_owing {
            self.stop();
        }
    }
}

/// Makes room for a few long waits, so that a wait need not allocate.
pub(super) fn prepare() {
    if let Ok(mut waits) = LONG_WAITS.try_lock() {
        waits.reserve(4);
    }
}

fn count(time: Duration) {
    WAITED.fetch_add(time.as_nanos() as u64, Relaxed);
}

/// The kernel's number for the calling thread.
pub fn this_thread() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned()
}

/// The threads that have been blocked for a while, and the time that all have spent in waits so far.
pub fn waits() -> (Vec<LongWait>, Duration) {
    let waits = LONG_WAITS.lock().unwrap_or_else(PoisonError::into_inner);
    let unfinished: Duration = waits.iter().map(|(_, wait)| wait.began.elapsed()).sum();
    (waits.iter().map(|(_, wait)| wait.clone()).collect(), Duration::from_nanos(WAITED.load(Relaxed)) + unfinished)
}

/// The program is in a call. It is enough to say so every few milliseconds.
pub fn note_call() {
    CALLED.store(coarse_nanoseconds(), Relaxed);
}

/// Whether the program has made calls lately.
pub fn is_calling() -> bool {
    coarse_nanoseconds().saturating_sub(CALLED.load(Relaxed)) < AWAY
}

/// A caller has made some empty polls, and since the last of these notes may have `had_work`.
pub(super) fn note_polls(had_work: bool) {
    let (now, before) = (coarse_nanoseconds(), POLLED.load(Relaxed));
    if had_work || now.saturating_sub(before) > AWAY {
        POLLING_BEGAN.store(now, Relaxed);
    } else if now != before && now.saturating_sub(POLLING_BEGAN.load(Relaxed)) > LONG_POLLING {
        POLLED_LONG.store(now, Relaxed);
    }
    POLLED.store(now, Relaxed);
}

/// Whether a thread keeps polling in vain. Being asked is work too, so a run that has just ended counts.
pub fn is_polling() -> bool {
    coarse_nanoseconds().saturating_sub(POLLED_LONG.load(Relaxed)) < 2 * AWAY
}
