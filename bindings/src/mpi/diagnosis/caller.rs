//! What each thread that calls MPI is doing. Only that thread writes its record, and any may read it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use hawser_diagnosis::WaitKind;
use hawser_transport::raw::activity::{self, Stack};

use super::calls;
use crate::mpi::interface::ThreadRecord;
use crate::mpi::report::Tally;
use crate::mpi::{host, job};

/// A thread walks its stack before it blocks in the host, and while it polls in vain. That takes microseconds, so it is
/// done once in so many nanoseconds, with a burst allowed.
const WALK_PERIOD: u64 = 2_000_000;
const WALK_BURST: u64 = 32;

/// By the address of the thread's [`ThreadRecord`]. A new thread that gets an old one's stack gets its record too.
static CALLERS: Mutex<BTreeMap<usize, &'static Caller>> = Mutex::new(BTreeMap::new());
/// The first thread's word of recent calls, which unlike the others' lasts as long as the process.
static FIRST_THREADS_CALLS: OnceLock<&'static AtomicU64> = OnceLock::new();

thread_local! {
    static CURRENT: Cell<Option<&'static Caller>> = const { Cell::new(None) };
}

#[derive(Default)]
pub struct Caller {
    thread: AtomicU32,
    /// Its recent calls, as of its latest long wait.
    recent: AtomicU64,
    /// How many calls deep it is in the host, the outermost of them, and when that began, on the coarse clock.
    host_depth: AtomicU32,
    host_call: AtomicUsize,
    host_began: AtomicU64,
    /// Whether that call is known to involve only ranks of this job.
    is_within_job: AtomicBool,
    /// Its stack in some such call, and when that began.
    stack: Mutex<(Stack, u64)>,
    next_walk: AtomicU64,
    /// There is one if there is to be a report.
    pub tally: Option<Box<Tally>>,
}

/// A call that is blocked in the host.
pub struct HostCall {
    pub number: usize,
    pub kind: WaitKind,
    pub seconds: f64,
    /// It is empty if the thread makes such calls too often.
    pub stack: Stack,
}

/// While it lives, the thread's latest call counts as blocked in the host.
#[must_use]
pub struct InHost(&'static Caller);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It lasts only as long as the calling thread.
fn own_record() -> *const ThreadRecord {
    host::PRELOAD.get().map_or(ptr::null(), |preload| (preload.thread_record)())
}

fn own_recent_calls() -> u64 {
    // SAFETY: the record lasts as long as its thread, which is this one.
    unsafe { own_record().as_ref() }.map_or(0, |record| record.recent.load(Relaxed))
}

impl Caller {
    /// That of the calling thread.
    #[inline]
    pub fn current() -> &'static Self {
        CURRENT.get().unwrap_or_else(Self::register)
    }

    #[cold]
    fn register() -> &'static Self {
        let tally = || job::running()?.report.as_ref().map(|_| Box::default());
        let new = || &*Box::leak(Box::new(Self { tally: tally(), ..Self::default() }));
        let caller = *lock(&CALLERS).entry(own_record().addr()).or_insert_with(new);
        caller.thread.store(activity::this_thread(), Relaxed);
        // SAFETY: the thread is alive, and so has its record.
        if let (Some(tally), Some(record)) = (&caller.tally, unsafe { own_record().as_ref() }) {
            record.skips.store(ptr::from_ref(&tally.skips).cast_mut(), Relaxed);
        }
        CURRENT.set(Some(caller));
        caller
    }

    /// Those of all threads, past ones too.
    pub fn all() -> Vec<&'static Self> {
        lock(&CALLERS).values().copied().collect()
    }

    /// If the calling thread is the process's first, its recent calls can be read at any time from now on.
    pub(super) fn note_first_thread() {
        // SAFETY: the first thread's own variables are never freed, even if it exits.
        if let (true, Some(record)) = (activity::this_thread() == std::process::id(), unsafe { own_record().as_ref() })
        {
            FIRST_THREADS_CALLS.get_or_init(|| &record.recent);
        }
        Self::current().note_recent_calls();
    }

    pub(super) fn thread(&self) -> u32 {
        self.thread.load(Relaxed)
    }

    pub(super) fn note_recent_calls(&self) {
        self.recent.store(own_recent_calls(), Relaxed);
    }

    /// The names of its last few calls, newest first.
    pub(super) fn recent_calls(&self) -> impl Iterator<Item = &'static str> {
        let live = FIRST_THREADS_CALLS.get().filter(|_| self.thread() == std::process::id());
        calls::numbers(live.copied().unwrap_or(&self.recent).load(Relaxed)).filter_map(calls::name)
    }

    pub(super) fn note_stack(&self) {
        *lock(&self.stack) = (Stack::capture(), self.host_began.load(Relaxed));
    }

    pub(super) fn note_stack_if_due(&self) {
        let now = activity::coarse_nanoseconds();
        let due = self.next_walk.load(Relaxed).max(now.saturating_sub(WALK_BURST * WALK_PERIOD));
        if due <= now {
            self.next_walk.store(due + WALK_PERIOD, Relaxed);
            self.note_stack();
        }
    }

    /// The stack that it last noted.
    pub(super) fn stack(&self) -> Stack {
        lock(&self.stack).0.clone()
    }

    pub(super) fn enter_host(&self, number: usize) {
        let depth = self.host_depth.load(Relaxed);
        if depth == 0 {
            let now = activity::coarse_nanoseconds();
            self.host_call.store(number, Relaxed);
            self.is_within_job.store(false, Relaxed);
            // It tells one call from the next, even within a tick.
            self.host_began.store(now.max(self.host_began.load(Relaxed) + 1), Relaxed);
            self.note_stack_if_due();
        }
        self.host_depth.store(depth + 1, Relaxed);
    }

    /// The constructor that the thread is in involves only ranks of this job. Any other may be waiting for another job.
    pub fn note_call_within_job(&self) {
        if self.host_depth.load(Relaxed) == 1 {
            self.is_within_job.store(true, Relaxed);
        }
    }

    pub(super) fn leave_host(&self) {
        self.host_depth.store(self.host_depth.load(Relaxed).saturating_sub(1), Relaxed);
    }

    /// The call in which it is in the host, if it is.
    pub(super) fn host_call(&self) -> Option<HostCall> {
        let began = self.host_began.load(Relaxed);
        let (stack, walked) = lock(&self.stack).clone();
        let number = self.host_call.load(Relaxed);
        let kind = calls::traits(number).in_host.filter(|_| self.is_within_job.load(Relaxed));
        (self.host_depth.load(Relaxed) > 0).then(|| HostCall {
            number,
            kind: kind.unwrap_or(WaitKind::Mpi),
            seconds: activity::coarse_nanoseconds().saturating_sub(began) as f64 / 1e9,
            stack: if walked == began { stack } else { Stack::default() },
        })
    }
}

impl InHost {
    pub fn enter() -> Self {
        let caller = Caller::current();
        caller.enter_host(own_recent_calls() as usize % calls::COUNT);
        Self(caller)
    }
}

impl Drop for InHost {
    fn drop(&mut self) {
        self.0.leave_host();
    }
}
