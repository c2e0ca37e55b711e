//! Whether some other thread could still end the waits of a rank's blocked ones.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use hawser_diagnosis::Rank;
use hawser_transport::status::Thread;

/// The threads that the host started as it began.
static HOSTS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
/// Whether the program may make a call while it is blocked in another.
static MAY_CALL_AT_ONCE: AtomicBool = AtomicBool::new(false);

/// Runs `start`, a call that starts the host. Unless the program `asks_for_threads`, it makes one call at a time.
pub fn starting_host(asks_for_threads: bool, start: impl FnOnce() -> c_int) -> c_int {
    if !asks_for_threads {
        return start();
    }
    MAY_CALL_AT_ONCE.store(true, Relaxed);
    let before = Thread::all();
    let code = start();
    let started = Thread::all().into_iter().filter(|thread| !before.contains(thread));
    HOSTS.lock().unwrap_or_else(PoisonError::into_inner).extend(started);
    code
}

/// Counts the program's threads that are neither `blocked` in a call, nor parked until another wakes them.
pub(super) fn count_free(rank: &mut Rank, blocked: &[u32]) {
    if !MAY_CALL_AT_ONCE.load(Relaxed) {
        return;
    }
    let hosts = HOSTS.lock().unwrap_or_else(PoisonError::into_inner);
    let is_other = |thread: &Thread| !blocked.contains(&thread.0) && !hosts.contains(thread) && !thread.is_hawsers();
    for thread in Thread::all().into_iter().filter(is_other) {
        match thread.time_if_parked() {
            Some(time) => rank.counters.parked_nanoseconds += time,
            None => rank.free_threads += 1,
        }
    }
}
