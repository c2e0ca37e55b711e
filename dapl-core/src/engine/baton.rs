//! A lock that is free for the thread that keeps taking it.
//!
//! The *favoured* thread marks its seat busy with a plain store, and checks that it is still favoured. Any other
//! thread takes a mutex, withdraws the favour, makes every running thread of the process execute a fence with
//! `membarrier`, and waits for the seat to empty. So the rare side pays. Where `membarrier` is denied nobody is
//! favoured, and every thread takes the mutex to sit down.

use std::cell::{Cell, UnsafeCell};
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
/// The seat of whoever is not favoured. It is the favoured one while nobody is.
const GUEST: usize = 0;
/// Bounds on the takes in a row that earn the favour. The price doubles whenever callers compete for it.
const LOWEST_PRICE: u32 = 16;
const HIGHEST_PRICE: u32 = 1 << 14;

thread_local! {
    /// Whether the thread may have some baton's mutex.
    static CONTENDING: Cell<bool> = const { Cell::new(false) };
}

pub(super) struct Baton<T> {
    favoured: AtomicUsize,
    seats: [Seat; SEATS],
    /// The thread that sat down last.
    sitter: AtomicUsize,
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
    seat: &'a Seat,
    /// It is released by the thread that took it, and shared only as the value may be.
    marker: PhantomData<*mut T>,
}

// SAFETY: the value is reached only through `Held`, of which there is one at a time.
unsafe impl<T: Send> Sync for Baton<T> {}

/// Never 0, and unique among living threads.
#[inline(always)]
fn this_thread() -> usize {
    let id: usize;
    // SAFETY: each reads the thread pointer, which the platform's ABI keeps there; a call would cost as much as the lock.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) id, options(pure, nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) id, options(pure, nomem, nostack, preserves_flags));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        {
            id = libc::pthread_self() as usize;
        }
    }
    id
}

impl<T> Baton<T> {
    pub fn new(value: T) -> Self {
        let can_favour = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        let rivalry = Mutex::new(Rivalry { can_favour, latest: 0, streak: 0, price: LOWEST_PRICE });
        let (seats, sitter) = Default::default();
        Self { favoured: AtomicUsize::new(GUEST), seats, sitter, rivalry, value: UnsafeCell::new(value) }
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
                return self.held(seat);
            }
            seat.busy.store(false, Release);
        }
        self.held(self.take_slowly(me))
    }

    /// Whether this thread holds it or is taking it, as it may be when a signal's handler runs.
    pub fn is_taken_here(&self) -> bool {
        let is_mine =
            |seat: &Seat, thread: &AtomicUsize| seat.busy.load(Acquire) && thread.load(Relaxed) == this_thread();
        CONTENDING.get()
            || is_mine(&self.seats[GUEST], &self.sitter)
            || self.seats.iter().any(|seat| is_mine(seat, &seat.thread))
    }

    /// Takes it without competing for the favour.
    pub fn borrow(&self) -> Held<'_, T> {
        let (mut rivalry, _) = self.exclude_others(this_thread());
        rivalry.streak = 0;
        self.held(self.sit(GUEST))
    }

    #[inline(always)]
    fn held<'a>(&'a self, seat: &'a Seat) -> Held<'a, T> {
        Held { baton: self, seat, marker: PhantomData }
    }

    #[cold]
    fn take_slowly(&self, me: usize) -> &Seat {
        CONTENDING.set(true);
        let seat = self.contend(me);
        CONTENDING.set(false);
        seat
    }

    fn contend(&self, me: usize) -> &Seat {
        let (mut rivalry, ousted) = self.exclude_others(me);
        if ousted {
            rivalry.price = HIGHEST_PRICE.min(rivalry.price * 2);
        }
        rivalry.streak = if rivalry.latest == me { rivalry.streak.saturating_add(1) } else { 1 };
        rivalry.latest = me;
        let is_available = |index: &usize| [me, 0].contains(&self.seats[*index].thread.load(Relaxed));
        if rivalry.can_favour
            && rivalry.streak >= rivalry.price
            && let Some(index) = (GUEST + 1..SEATS).find(is_available)
        {
            self.seats[index].thread.store(me, Relaxed);
            self.favoured.store(index, Relaxed);
            return self.sit(index);
        }
        self.sit(GUEST)
    }

    /// For a thread that has the mutex, once all seats are empty.
    fn sit(&self, index: usize) -> &Seat {
        self.sitter.store(this_thread(), Relaxed);
        self.seats[index].busy.store(true, Release);
        &self.seats[index]
    }

    /// Waits until all seats are empty. Also says whether a thread lost the favour.
    fn exclude_others(&self, me: usize) -> (MutexGuard<'_, Rivalry>, bool) {
        let mut rivalry = self.rivalry.lock().unwrap_or_else(PoisonError::into_inner);
        let favoured = self.favoured.load(Relaxed);
        let seat = &self.seats[favoured];
        if favoured != GUEST {
            assert!(seat.thread.load(Relaxed) != me || !seat.busy.load(Relaxed), "the engine is locked twice");
            self.favoured.store(GUEST, SeqCst);
            if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
                // Forbidden after the start. No processor keeps a store to itself across a scheduler tick.
                rivalry.can_favour = false;
                thread::sleep(Duration::from_millis(20));
            }
        }
        let backoff = crossbeam_utils::Backoff::new();
        while seat.busy.load(Acquire) {
            if backoff.is_completed() { thread::sleep(Duration::from_micros(20)) } else { backoff.snooze() }
        }
        (rivalry, favoured != GUEST)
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
        self.seat.busy.store(false, Release);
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
        assert!(held.seat.thread.load(Relaxed) != 0, "membarrier is denied here");
        baton.take();
    }
}
