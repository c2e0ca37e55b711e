//! Threads of Hawser's own.

use std::mem::MaybeUninit;
use std::os::unix::thread::RawPthread;
use std::ptr;
use std::thread::{Builder, JoinHandle};

use crate::types::Error;

/// Starts a thread that never takes a signal that was meant for the program.
pub fn spawn_without_signals(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled by a call before another reads it, and none can fail with these arguments.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let started = Builder::new().name(name.into()).spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        started.map_err(Error::system("start a thread"))
    }
}

/// Asks for the shortest time slice, which gives this thread no more time. Linux 6.12 and later then let it preempt a
/// thread that computes as soon as it wakes, and not when that one's slice of some milliseconds ends.
pub(crate) fn request_short_slice() {
    const NANOSECONDS: u64 = 100_000;
    let size = size_of::<libc::sched_attr>();
    // SAFETY: zeroes are valid attributes, which the first call fills for the second to read.
    unsafe {
        let mut attributes: libc::sched_attr = MaybeUninit::zeroed().assume_init();
        let is_known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        if is_known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Names the calling thread. On a C program's main thread, `std::thread::current` makes a handle that valgrind reports.
pub(crate) fn this_thread() -> RawPthread {
    // SAFETY: `pthread_self` takes no argument and cannot fail.
    unsafe { libc::pthread_self() as RawPthread }
}
