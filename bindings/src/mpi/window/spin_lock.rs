//! A lock in shared memory for short critical sections. It survives the death of its holder.

use std::hint::spin_loop;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};
use std::{io, thread};

use libc::pid_t;

/// A few microseconds. After that the holder has probably lost its core.
const SPINS_BEFORE_YIELD: u32 = 128;
/// A holder that takes longer is checked for being alive.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

/// Holds the process id of its holder, or 0. Zeroed memory is an open lock.
#[repr(transparent)]
pub struct SpinLock(AtomicI32);

pub struct Guard<'a>(&'a SpinLock);

impl SpinLock {
    /// `pid` is the caller's. It must wait for nothing while it holds the lock.
    #[inline(always)]
    pub fn lock(&self, pid: pid_t) -> Guard<'_> {
        if self.0.compare_exchange(0, pid, Acquire, Relaxed).is_err() {
            self.wait(pid);
        }
        Guard(self)
    }

    #[cold]
    fn wait(&self, pid: pid_t) {
        let mut spins = 0;
        let mut held_since: Option<(pid_t, Instant)> = None;
        loop {
            let holder = self.0.load(Relaxed);
            let is_abandoned = || held_since.is_some_and(|(by, since)| by == holder && since.elapsed() > LONGEST_HOLD);
            // A dead holder's operation may have taken effect in part.
            if (holder == 0 || (is_abandoned() && has_died(holder)))
                && self.0.compare_exchange(holder, pid, Acquire, Relaxed).is_ok()
            {
                return;
            }
            if spins < SPINS_BEFORE_YIELD {
                spins += 1;
                spin_loop();
            } else {
                held_since = held_since.filter(|&(by, _)| by == holder).or_else(|| Some((holder, Instant::now())));
                thread::yield_now();
            }
        }
    }
}

fn has_died(pid: pid_t) -> bool {
    // SAFETY: signal 0 is never delivered.
    unsafe { libc::kill(pid, 0) != 0 && io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH) }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.0.store(0, Release);
    }
}

#[test]
fn a_lock_is_taken_from_a_holder_that_has_died() {
    let mut child = std::process::Command::new("true").spawn().unwrap();
    child.wait().unwrap();
    let lock = SpinLock(child.id().cast_signed().into());
    let guard = lock.lock(1);
    assert_eq!(lock.0.load(Relaxed), 1);
    drop(guard);
    assert_eq!(lock.0.load(Relaxed), 0);
}
