//! A static that the short path reads without asking whether it is set.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;

/// Set once, before the calls that read it are routed to Hawser, and never dropped.
pub struct Global<T>(UnsafeCell<MaybeUninit<T>>);

// SAFETY: `set` excludes every other access, and afterwards the value is only shared.
unsafe impl<T: Send + Sync> Sync for Global<T> {}

impl<T> Global<T> {
    pub const fn new() -> Self {
        Self(UnsafeCell::new(MaybeUninit::uninit()))
    }

    /// # Safety
    ///
    /// It is called once, and happens before every `get`.
    pub unsafe fn set(&self, value: T) -> &T {
        // SAFETY: nothing has a reference to the value yet.
        unsafe { (*self.0.get()).write(value) }
    }

    /// # Safety
    ///
    /// It has been set.
    #[inline(always)]
    pub unsafe fn get(&self) -> &T {
        // SAFETY: `set` has written the value, and nothing writes it again.
        unsafe { (*self.0.get()).assume_init_ref() }
    }
}
