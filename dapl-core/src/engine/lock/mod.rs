//! A biased lock: the thread that keeps taking it needs no locked instruction.
//!
//! That thread marks its own slot as held with a plain store, and then checks that the lock is still biased to it. Any
//! other thread takes a mutex, revokes the bias, and then waits until the slot is not held. This is Dekker's
//! algorithm, which needs a fence between each side's store and its load. The revoker pays for both, by making every
//! thread of the process execute one: see [`fence`].
//!
//! A lock whose fence has once been slow is never biased again, and is then a plain mutex.

pub(super) mod fence;
#[cfg(all(test, loom))]
mod loom_tests;
#[cfg(all(test, not(loom)))]
mod tests;

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use fence::{AsymmetricFence, Fenced, Membarrier};

use crate::sync::atomic::{AtomicU8, AtomicUsize};
use crate::sync::{Mutex, MutexGuard, UnsafeCell, spin_until, thread_id};

/// One for each value of the bias, so that indexing needs no check.
const SLOTS: usize = if cfg!(all(test, loom)) { 3 } else { 256 };
/// The bias while no thread has it, and the slot of whoever then holds the lock.
const UNBIASED: u8 = 0;

/// Set in a slot while its thread holds the lock. The other bits are a [`thread_id`].
const HELD: usize = 1;
/// Always set in the [`UNBIASED`] slot, so that its last holder does not take it for its own.
const SHARED: usize = 2;

/// Bounds on the locks in a row that earn the bias. The number doubles when a caller revokes a bias that has not paid
/// for its fence, and otherwise halves.
const MIN_STREAK: u32 = if cfg!(all(test, loom)) { 1 } else { 16 };
const MAX_STREAK: u32 = 1 << 14;
/// A bias has paid if it lasted this many times as long as its revocation.
const PAYING_RATIO: u32 = 32;

thread_local! {
    /// Whether this thread may hold the mutex of some lock.
    static IN_SLOW_PATH: Cell<bool> = const { Cell::new(false) };
}

/// A lock that the thread which keeps taking it takes with no locked instruction.
pub struct BiasedLock<T, F = Membarrier> {
    /// The slot of the thread to which the lock is biased.
    bias: AtomicU8,
    /// A thread keeps its slot for good. One that has not yet noticed a revocation then overwrites nobody else's.
    slots: [AtomicUsize; SLOTS],
    arbiter: Mutex<Arbiter>,
    fence: F,
    value: UnsafeCell<T>,
}

/// Decides who gets the bias.
struct Arbiter {
    may_bias: bool,
    /// The thread that locked last, and how many times in a row.
    latest: usize,
    streak: u32,
    needed_streak: u32,
    biased_at: Instant,
}

/// A [`BiasedLock`], held.
pub struct LockGuard<'a, T, F = Membarrier> {
    lock: &'a BiasedLock<T, F>,
    slot: &'a AtomicUsize,
    /// Only the thread that locked may write to its slot.
    not_send: PhantomData<*mut T>,
}

// SAFETY: the value is reached only through a `LockGuard`, of which there is one at a time.
unsafe impl<T: Send, F: Sync> Sync for BiasedLock<T, F> {}

impl<T> BiasedLock<T> {
    /// Guards `value`.
    pub fn new(value: T) -> Self {
        Self::with_fence(value, Membarrier)
    }
}

impl<T, F: AsymmetricFence> BiasedLock<T, F> {
    fn with_fence(value: T, fence: F) -> Self {
        let may_bias = fence.register();
        let arbiter = Arbiter { may_bias, latest: 0, streak: 0, needed_streak: MIN_STREAK, biased_at: Instant::now() };
        Self {
            bias: AtomicU8::new(UNBIASED),
            slots: std::array::from_fn(|_| AtomicUsize::new(0)),
            arbiter: Mutex::new(arbiter),
            fence,
            value: UnsafeCell::new(value),
        }
    }

    /// Locks it.
    ///
    /// # Panics
    /// A thread that holds the lock already panics or deadlocks.
    #[inline(always)]
    pub fn lock(&self) -> LockGuard<'_, T, F> {
        match self.lock_if_biased() {
            Some(guard) => guard,
            None => self.guard(self.lock_slowly()),
        }
    }

    /// Locks, if the lock is biased to this thread.
    #[inline(always)]
    pub fn lock_if_biased(&self) -> Option<LockGuard<'_, T, F>> {
        let me = thread_id();
        let bias = self.bias.load(Relaxed);
        let slot = self.slot(bias);
        if slot.load(Relaxed) != me {
            cold_path();
            return None;
        }
        slot.store(me | HELD, Relaxed);
        self.fence.light();
        // Only this thread gives itself the bias, so if it still has it, no other has locked in between.
        if self.bias.load(Relaxed) != bias {
            cold_path();
            slot.store(me, Release);
            return None;
        }
        Some(self.guard(slot))
    }

    /// Locks without competing for the bias, as the helper thread does.
    pub fn lock_unbiased(&self) -> LockGuard<'_, T, F> {
        let me = thread_id();
        let mut arbiter = self.arbiter();
        self.exclude_others(&mut arbiter, me);
        arbiter.streak = 0;
        self.guard(self.hold_unbiased(me))
    }

    /// Whether this thread holds the lock or is taking it, as it may be when a signal's handler runs.
    pub fn is_locked_here(&self) -> bool {
        IN_SLOW_PATH.get() || self.slots.iter().any(|slot| slot.load(Relaxed) & !SHARED == thread_id() | HELD)
    }

    #[inline(always)]
    fn slot(&self, bias: u8) -> &AtomicUsize {
        &self.slots[usize::from(bias)]
    }

    #[inline(always)]
    fn guard<'a>(&'a self, slot: &'a AtomicUsize) -> LockGuard<'a, T, F> {
        LockGuard { lock: self, slot, not_send: PhantomData }
    }

    fn arbiter(&self) -> MutexGuard<'_, Arbiter> {
        self.arbiter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    #[inline(never)]
    fn lock_slowly(&self) -> &AtomicUsize {
        IN_SLOW_PATH.set(true);
        let slot = self.compete(thread_id());
        IN_SLOW_PATH.set(false);
        slot
    }

    /// Takes the lock under the mutex, and the bias too if this thread has earned it.
    fn compete(&self, me: usize) -> &AtomicUsize {
        let mut arbiter = self.arbiter();
        let revoked_at = (self.bias.load(Relaxed) != UNBIASED).then(Instant::now);
        self.exclude_others(&mut arbiter, me);
        if let Some(revoked_at) = revoked_at {
            // A model must not depend on the clock.
            let has_paid =
                !cfg!(all(test, loom)) && revoked_at - arbiter.biased_at > revoked_at.elapsed() * PAYING_RATIO;
            let needed = if has_paid { arbiter.needed_streak / 2 } else { arbiter.needed_streak * 2 };
            arbiter.needed_streak = needed.clamp(MIN_STREAK, MAX_STREAK);
        }
        arbiter.streak = if arbiter.latest == me { arbiter.streak.saturating_add(1) } else { 1 };
        arbiter.latest = me;

        let is_available = |index: &usize| [me, 0].contains(&self.slots[*index].load(Relaxed));
        if arbiter.may_bias
            && arbiter.streak >= arbiter.needed_streak
            && let Some(index) = (1..SLOTS).find(is_available)
        {
            self.slots[index].store(me | HELD, Relaxed);
            self.bias.store(index as u8, Relaxed);
            arbiter.biased_at = Instant::now();
            return &self.slots[index];
        }
        self.hold_unbiased(me)
    }

    /// The caller holds the mutex, and has excluded all others.
    fn hold_unbiased(&self, me: usize) -> &AtomicUsize {
        let slot = self.slot(UNBIASED);
        slot.store(me | SHARED | HELD, Relaxed);
        slot
    }

    /// Waits until no thread holds the lock, and none can take it without the mutex.
    fn exclude_others(&self, arbiter: &mut Arbiter, me: usize) {
        let bias = self.bias.load(Relaxed);
        if bias != UNBIASED {
            self.bias.store(UNBIASED, Relaxed);
            arbiter.may_bias = self.fence.heavy() == Fenced::Quickly;
            await_release(self.slot(bias), me);
        }
        await_release(self.slot(UNBIASED), me);
    }
}

/// Tells the compiler that a branch is rare.
#[cold]
#[inline(always)]
fn cold_path() {}

fn await_release(slot: &AtomicUsize, me: usize) {
    assert!(slot.load(Relaxed) & !SHARED != me | HELD, "the engine is locked twice");
    spin_until(|| slot.load(Acquire) & HELD == 0);
}

impl<T, F> LockGuard<'_, T, F> {
    /// Whether the lock is biased to this thread. If so, no other is waiting for it.
    #[inline(always)]
    pub fn is_biased(&self) -> bool {
        self.lock.bias.load(Relaxed) != UNBIASED
    }
}

impl<T, F> Deref for LockGuard<'_, T, F> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: no other guard exists, and the borrow of this one keeps out `deref_mut`.
        self.lock.value.with(|value| unsafe { &*value })
    }
}

impl<T, F> DerefMut for LockGuard<'_, T, F> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: no other guard exists, and this one is borrowed exclusively.
        self.lock.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T, F> Drop for LockGuard<'_, T, F> {
    #[inline(always)]
    fn drop(&mut self) {
        self.slot.store(self.slot.load(Relaxed) & !HELD, Release);
    }
}
