//! A lock that is free for the thread that keeps taking it.
//!
//! The *favoured* thread marks its seat busy with a plain store, and checks that it is still favoured. Any other
//! thread takes a mutex, withdraws the favour, makes every running thread of the process execute a fence with
//! `membarrier`, and waits for the seat to empty. So the rare side pays. Where `membarrier` is denied nobody is
//! favoured, and this is a mutex.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// A seat is one thread's for good, so that a thread that lost the favour unawares writes to nobody else's flag.
const SEATS: usize = 16;
/// The seat that no thread has.
const NOBODY: usize = 0;
/// Bounds on the takes in a row that earn the favour. The price doubles whenever callers compete for it.
const LOWEST_PRICE: u32 = 16;
const HIGHEST_PRICE: u32 = 1 << 14;

pub(super) struct Baton<T> {
    favoured: AtomicUsize,
    seats: [Seat; SEATS],
    rivalry: Mutex<Rivalry>,
    value: UnsafeCell<T>,
}

#[derive(Default)]
struct Seat {
    thread: AtomicUsize,
    busy: AtomicBool,
}

struct Rivalry {
    can_favour: bool,
    latest: usize,
    streak: u32,
    price: u32,
}

pub(super) struct Held<'a, T> {
    baton: &'a Baton<T>,
    hold: Hold<'a>,
    value: PhantomData<&'a mut T>,
}

enum Hold<'a> {
    Seat(&'a Seat),
    Mutex { _guard: MutexGuard<'a, Rivalry> },
}

// SAFETY: the value is reached only through `Held`, of which there is one at a time.
unsafe impl<T: Send> Sync for Baton<T> {}

/// Never 0, and unique among living threads.
#[inline(always)]
fn this_thread() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

impl<T> Baton<T> {
    pub fn new(value: T) -> Self {
        let can_favour = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        let rivalry = Mutex::new(Rivalry { can_favour, latest: 0, streak: 0, price: LOWEST_PRICE });
        Self { favoured: AtomicUsize::new(NOBODY), seats: Default::default(), rivalry, value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn take(&self) -> Held<'_, T> {
        let me = this_thread();
        let favoured = self.favoured.load(Relaxed);
        let seat = &self.seats[favoured % SEATS];
        if seat.thread.load(Relaxed) == me && !seat.busy.load(Relaxed) {
            seat.busy.store(true, Relaxed);
            // A rival's `membarrier` turns this into a real fence.
            compiler_fence(SeqCst);
            if self.favoured.load(Acquire) == favoured {
                return self.held(Hold::Seat(seat));
            }
            seat.busy.store(false, Release);
        }
        self.held(self.take_slowly(me))
    }

    /// Takes it without competing for the favour.
    pub fn borrow(&self) -> Held<'_, T> {
        let (mut rivalry, _) = self.exclude_others(this_thread());
        rivalry.streak = 0;
        self.held(Hold::Mutex { _guard: rivalry })
    }

    #[inline(always)]
    fn held<'a>(&'a self, hold: Hold<'a>) -> Held<'a, T> {
        Held { baton: self, hold, value: PhantomData }
    }

    #[cold]
    fn take_slowly(&self, me: usize) -> Hold<'_> {
        let (mut rivalry, ousted) = self.exclude_others(me);
        if ousted {
            rivalry.price = HIGHEST_PRICE.min(rivalry.price * 2);
        }
        rivalry.streak = if rivalry.latest == me { rivalry.streak.saturating_add(1) } else { 1 };
        rivalry.latest = me;
        let is_available = |index: &usize| [me, 0].contains(&self.seats[*index].thread.load(Relaxed));
        if rivalry.can_favour
            && rivalry.streak >= rivalry.price
            && let Some(index) = (NOBODY + 1..SEATS).find(is_available)
        {
            let seat = &self.seats[index];
            seat.thread.store(me, Relaxed);
            seat.busy.store(true, Relaxed);
            self.favoured.store(index, Relaxed);
            return Hold::Seat(seat);
        }
        Hold::Mutex { _guard: rivalry }
    }

    /// Also says whether a thread lost the favour.
    fn exclude_others(&self, me: usize) -> (MutexGuard<'_, Rivalry>, bool) {
        let mut rivalry = self.rivalry.lock().unwrap_or_else(PoisonError::into_inner);
        let favoured = self.favoured.load(Relaxed);
        if favoured != NOBODY {
            let seat = &self.seats[favoured];
            assert!(seat.thread.load(Relaxed) != me || !seat.busy.load(Relaxed), "the engine is locked twice");
            self.favoured.store(NOBODY, SeqCst);
            if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
                // Forbidden after the start. No processor keeps a store to itself across a scheduler tick.
                rivalry.can_favour = false;
                thread::sleep(Duration::from_millis(20));
            }
            let backoff = crossbeam_utils::Backoff::new();
            while seat.busy.load(Acquire) {
                if backoff.is_completed() { thread::sleep(Duration::from_micros(20)) } else { backoff.snooze() }
            }
        }
        (rivalry, favoured != NOBODY)
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only `Held`.
        unsafe { &*self.baton.value.get() }
    }
}

impl<T> DerefMut for Held<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only `Held`.
        unsafe { &mut *self.baton.value.get() }
    }
}

impl<T> Drop for Held<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Hold::Seat(seat) = self.hold {
            seat.busy.store(false, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_while_the_favour_changes_hands() {
        const TAKES: u64 = 500_000;
        let baton = Baton::new(0u64);
        let bump = |mut held: Held<'_, u64>| *held = std::hint::black_box(*held) + 1;
        let borrows = thread::scope(|scope| {
            let callers = [(); 2].map(|()| scope.spawn(|| (0..TAKES).for_each(|_| bump(baton.take()))));
            let mut borrows = 0;
            while !callers.iter().all(|caller| caller.is_finished()) {
                bump(baton.borrow());
                borrows += 1;
                thread::yield_now();
            }
            borrows
        });
        assert_eq!(*baton.take(), 2 * TAKES + borrows);
    }

    #[test]
    #[should_panic = "locked twice"]
    fn a_favoured_thread_cannot_take_it_twice() {
        let baton = Baton::new(());
        (0..LOWEST_PRICE).for_each(|_| drop(baton.take()));
        let held = baton.take();
        assert!(matches!(held.hold, Hold::Seat(_)), "membarrier is denied here");
        baton.take();
    }
}
