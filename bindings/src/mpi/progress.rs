//! Waiting for Hawser, while keeping the host's own work moving.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use hawser_transport::raw::{Short, WaitPolicy};

use super::abi::{self, Handle, RawHandle};
use super::entry::{self, Entry, entries};
use super::job::{self, Access, Job};
use super::request::Requests;
use super::window::polling;
use super::{collective, diagnosis, host, request};

/// Calls that start work which the host does later, and only while it is called.
const BACKGROUND_WORK: &str = "Comm_accept Comm_connect Comm_spawn Comm_spawn_multiple \
    Intercomm_create Intercomm_create_from_groups";
/// More of them, each with a `_c` form.
const COUNTED_BACKGROUND_WORK: &str = "Win_allocate_shared";

/// Other calls that stay with the host, and may block there until a peer makes them.
const BLOCKING: &str = "Comm_join Intercomm_merge File_open File_close File_sync File_set_size File_preallocate \
    File_set_info File_set_atomicity File_set_view File_seek_shared File_read_all_end File_write_all_end \
    File_read_at_all_end File_write_at_all_end File_read_ordered_end File_write_ordered_end";
/// More of them, each with a `_c` form.
const COUNTED_BLOCKING: &str = "File_read_all File_write_all File_read_at_all File_write_at_all File_read_ordered \
    File_write_ordered File_read_all_begin File_write_all_begin File_read_at_all_begin File_write_at_all_begin \
    File_read_ordered_begin File_write_ordered_begin";

/// The calls between two polls of a host that has been given no such work, and the most for one that has.
const IDLE_STRIDE: u32 = 1024;
const BUSY_STRIDE: u32 = 64;
/// A host with work is polled about this often, if the program makes calls as often.
const BUSY_INTERVAL: Duration = Duration::from_micros(10);

static IS_HOST_BUSY: AtomicBool = AtomicBool::new(false);
/// The calls until the next poll. Threads may lose each other's counts, which is harmless.
static COUNTDOWN: AtomicU32 = AtomicU32::new(IDLE_STRIDE);

/// The calls that always stay with the host, and may block there.
pub fn calls_left_to_host() -> impl Iterator<Item = &'static str> {
    [BACKGROUND_WORK, COUNTED_BACKGROUND_WORK, BLOCKING, COUNTED_BLOCKING].into_iter().flat_map(str::split_whitespace)
}

/// Starts to notice when the program gives the host work, or blocks in it.
pub fn watch_host(job: &Job) {
    extern "C" fn before_blocking() {
        job::get().before_blocking_in_host();
    }
    extern "C" fn before_background_work() {
        note_host_work();
        before_blocking();
    }
    let names = |plain: &'static str, counted: &'static str| {
        let counted = counted.split_whitespace().flat_map(|name| [name.into(), format!("{name}_c")]);
        plain.split_whitespace().map(String::from).chain(counted)
    };
    entry::watch(names(BACKGROUND_WORK, COUNTED_BACKGROUND_WORK), before_background_work);
    entry::watch(names(BLOCKING, COUNTED_BLOCKING), before_blocking);
    if !job.carries_collectives {
        // A call keeps its first watcher.
        entry::watch(collective::immediate_names(), note_host_work);
        entry::watch(collective::entries().into_iter().map(|(name, _)| name.into()), before_blocking);
    }
}

/// From now on a waiting rank stays awake, as it would without Hawser, and polls the host often.
pub extern "C" fn note_host_work() {
    if !IS_HOST_BUSY.load(Relaxed) {
        IS_HOST_BUSY.store(true, Relaxed);
        COUNTDOWN.store(0, Relaxed);
    }
}

impl Job {
    /// Polls, and in time sleeps, until `ready` has something.
    #[inline(always)]
    pub fn wait<T>(&self, ready: impl FnMut(&mut Access<'_>) -> Option<T>) -> T {
        self.tick();
        let found = self.with_wait_policy(
            #[inline(always)]
            |mut policy| self.domain.wait_with(&mut policy, ready),
        );
        found.expect("a wait without a deadline does not time out")
    }

    /// Runs a wait that has no deadline. If it is long, the host keeps moving and neighbours' commands are run.
    #[inline(always)]
    pub fn with_wait_policy<T>(&self, wait: impl FnOnce(WaitPolicy<'_>) -> T) -> T {
        let mut calls = 0u32;
        let mut hook = || {
            calls = calls.wrapping_add(1);
            self.tend_while_waiting(calls)
        };
        let result = wait(WaitPolicy::until(None).with_hook(Some(&mut hook)));
        polling::stop();
        result
    }

    fn tend_while_waiting(&self, calls: u32) -> bool {
        /// A wait that polls its mailboxes calls its hook so many times as often, which an idle host has no use for.
        const CALLS_PER_TENDING: u32 = 16;
        if polling::is_polling() {
            polling::poll(self);
            if !IS_HOST_BUSY.load(Relaxed) && !calls.is_multiple_of(CALLS_PER_TENDING) {
                return true;
            }
        }
        self.tend() | polling::start_if_wanted()
    }

    /// Makes one pass, unless `ready` has something at once.
    #[inline(always)]
    pub fn poll<T>(&self, ready: impl FnMut(&mut Access<'_>) -> Option<T>) -> Option<T> {
        let found = self.domain.poll(ready);
        if found.is_none() {
            polling::run_commands();
            self.tick();
        }
        found
    }

    /// The short path of [`poll`](Self::poll): true if the caller `has_nothing`, and a pass would change nothing.
    #[inline(always)]
    pub fn is_poll_vain(&self, has_nothing: impl FnOnce(&mut Short<'_, Requests>) -> bool) -> bool {
        let Some(left) = COUNTDOWN.load(Relaxed).checked_sub(1) else { return false };
        let is_vain = self.domain.try_short(
            #[inline(always)]
            |short| has_nothing(short) && !polling::has_command() && short.try_count_empty_poll(),
        );
        if is_vain {
            COUNTDOWN.store(left, Relaxed);
        }
        is_vain
    }

    /// Counts a call that may be one of many short ones, and now and then does what a long wait does.
    #[inline(always)]
    pub fn tick(&self) {
        match COUNTDOWN.load(Relaxed).checked_sub(1) {
            Some(left) => COUNTDOWN.store(left, Relaxed),
            None => self.end_stride(),
        }
    }

    #[cold]
    fn end_stride(&self) {
        static LAST: Mutex<Option<(Instant, u32)>> = Mutex::new(None);
        let mut stride = IDLE_STRIDE;
        if self.tend() {
            let (now, mut last) = (Instant::now(), LAST.lock().unwrap_or_else(PoisonError::into_inner));
            stride = last.filter(|&(then, _)| now - then < BUSY_INTERVAL).map_or(0, |(_, stride)| 2 * stride + 1);
            stride = stride.min(BUSY_STRIDE);
            *last = Some((now, stride));
        }
        COUNTDOWN.store(stride, Relaxed);
    }

    /// The hook of every long wait. It is called unlocked, and says whether the host may have work.
    pub fn tend(&self) -> bool {
        diagnosis::tend(self);
        request::search_for_dead_sources(self);
        request::fail_hopeless_receives(self);
        self.poll_host();
        IS_HOST_BUSY.load(Relaxed)
    }

    /// Makes the host progress, since a peer may be held up by what it has asked of this rank's.
    pub fn poll_host(&self) {
        let abi = abi::get();
        let ignore = ptr::without_provenance_mut(abi.status_ignore);
        // SAFETY: the thread is inside an MPI call. Nothing is sent on this communicator, so the probe makes progress.
        host::output::<c_int>(|found| unsafe { host::Iprobe(abi.any_source, 0, self.private, found, ignore) });
    }

    /// Runs a `barrier`, which programs take to deliver what was sent before it. So it begins once no message is held
    /// up by its connection, and afterwards the receives that are posted take what has arrived.
    #[inline(always)]
    pub fn delivering<T>(&self, barrier: impl FnOnce() -> T) -> T {
        let (is_connecting, has_requests) =
            self.domain.with(|access| (access.is_connecting(), access.sink().in_use > 0));
        if is_connecting {
            self.finish_connecting();
        }
        let result = barrier();
        if has_requests {
            self.take_arrivals();
        }
        result
    }

    #[inline(never)]
    pub fn take_arrivals(&self) {
        self.domain.poll_all(|_| None::<()>);
    }

    /// For a call that may block in the host. A peer may be waiting for one of this rank's requests meanwhile, so the
    /// helper thread takes over at once.
    #[inline(never)]
    pub fn before_blocking_in_host(&self) {
        self.domain.with(|access| {
            if access.sink().in_use > 0 {
                access.hand_over();
            }
        });
    }

    /// The same for a call that Hawser would have carried. It counts as blocked in the host while the result lives.
    #[inline(never)]
    pub fn enter_host(&self) -> diagnosis::InHost {
        self.before_blocking_in_host();
        diagnosis::InHost::enter()
    }

    /// Waits until no message is held up by its connection.
    #[cold]
    pub fn finish_connecting(&self) {
        self.wait(|access| (!access.is_connecting()).then_some(()));
    }
}

/// The entries for a job that leaves its collectives to the host.
pub fn entries_without_collectives() -> Vec<Entry> {
    unsafe extern "C-unwind" fn barrier(comm: RawHandle) -> c_int {
        host::functions! {
            Barrier(comm: Handle);
        }
        job::get().delivering(|| {
            job::get().before_blocking_in_host();
            // SAFETY: the host checks the handle.
            unsafe { Barrier(comm.get()) }
        })
    }
    entries![Barrier => barrier]
}
