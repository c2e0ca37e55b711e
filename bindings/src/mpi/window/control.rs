//! The words by which a member of a window is locked and attended to. The members on one host all map them.

use std::cell::UnsafeCell;
use std::hint::spin_loop;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;

use super::attention::Attention;
use super::mailbox::Mailbox;

/// Zeroed memory is one, once its owner has [initialised](Self::initialize) it.
#[repr(C)]
pub struct Control {
    /// Its window lock.
    pub lock: Alone<AtomicU64>,
    pub attention: Alone<Attention>,
    pub mailbox: Alone<Mailbox>,
    /// Whoever carries out an accumulate on its memory holds this, so that any operation on any type is atomic.
    accumulate: Alone<UnsafeCell<libc::pthread_mutex_t>>,
}

/// Some processors fetch cache lines in pairs.
#[repr(C, align(128))]
pub struct Alone<T>(pub T);

// SAFETY: the mutex is touched only through the C library, and the mailbox only in turns.
unsafe impl Sync for Control {}

/// Holds a member's accumulate lock.
pub struct Accumulating<'a>(&'a UnsafeCell<libc::pthread_mutex_t>);

impl Control {
    /// Makes the mutex one that processes share, and that a death releases. False if the system has no such mutexes.
    ///
    /// # Safety
    ///
    /// Nobody else uses it yet.
    pub unsafe fn initialize(&self) -> bool {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: each call is made only if the one before it has initialised its part.
        unsafe {
            libc::pthread_mutexattr_init(attributes) == 0
                && libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED) == 0
                && libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST) == 0
                && libc::pthread_mutex_init(self.accumulate.0.get(), attributes) == 0
        }
    }

    /// Takes the accumulate lock. Its holders wait for nothing.
    #[inline(always)]
    pub fn accumulate(&self) -> Accumulating<'_> {
        // SAFETY: the mutex was initialised before the window could be used.
        let code = unsafe { libc::pthread_mutex_trylock(self.accumulate.0.get()) };
        if code != 0 {
            self.contend(code);
        }
        Accumulating(&self.accumulate.0)
    }

    #[cold]
    fn contend(&self, mut code: libc::c_int) {
        /// Some microseconds in all, which is what sleeping would cost.
        const TRIES: usize = 32;
        const PAUSES_PER_TRY: usize = 8;
        let mutex = self.accumulate.0.get();
        for _ in 0..TRIES {
            if code == libc::EBUSY {
                (0..PAUSES_PER_TRY).for_each(|_| spin_loop());
                // SAFETY: it is initialised.
                code = unsafe { libc::pthread_mutex_trylock(mutex) };
            }
        }
        if code == libc::EBUSY {
            // SAFETY: it is initialised, and this thread does not hold it.
            code = unsafe { libc::pthread_mutex_lock(mutex) };
        }
        if code == libc::EOWNERDEAD {
            // SAFETY: this thread holds it now. The dead holder's operation may have taken effect in part.
            unsafe { libc::pthread_mutex_consistent(mutex) };
        }
    }
}

impl Drop for Accumulating<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this thread holds the mutex, and the guard cannot have moved to another.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }
}
