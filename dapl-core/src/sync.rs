//! What the lock and the rings are built from: loom's primitives under the model checker, and the real ones otherwise.

#[cfg(all(test, loom))]
pub(crate) use model::*;
#[cfg(not(all(test, loom)))]
pub(crate) use real::*;

#[cfg(not(all(test, loom)))]
mod real {
    pub use std::cell::Cell;
    pub use std::sync::{Mutex, MutexGuard, atomic};
    use std::time::Duration;

    /// [`std::cell::UnsafeCell`] behind loom's interface.
    pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub fn new(value: T) -> Self {
            Self(std::cell::UnsafeCell::new(value))
        }

        #[inline(always)]
        pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
            read(self.0.get())
        }

        #[inline(always)]
        pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
            write(self.0.get())
        }
    }

    /// Names the calling thread among those alive. It is a multiple of 4, and never 0.
    #[inline(always)]
    pub fn thread_id() -> usize {
        let id: usize;
        // SAFETY: it only reads the thread pointer, where the platform's ABI keeps it.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("mov {}, fs:0", out(reg) id, options(pure, nomem, nostack, preserves_flags));
        }
        // SAFETY: it only reads the thread pointer's register.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            std::arch::asm!("mrs {}, tpidr_el0", out(reg) id, options(pure, nomem, nostack, preserves_flags));
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        {
            thread_local!(static ANCHOR: u32 = const { 0 });
            id = ANCHOR.with(|anchor| std::ptr::from_ref(anchor).addr());
        }
        id
    }

    /// Waits for another thread of this process, which may need this core to get on.
    pub fn spin_until(mut is_done: impl FnMut() -> bool) {
        let backoff = crossbeam_utils::Backoff::new();
        while !is_done() {
            if backoff.is_completed() { std::thread::sleep(Duration::from_micros(20)) } else { backoff.snooze() }
        }
    }
}

#[cfg(all(test, loom))]
mod model {
    pub use loom::cell::{Cell, UnsafeCell};
    pub use loom::sync::{Mutex, MutexGuard, atomic};

    pub fn thread_id() -> usize {
        loom::lazy_static! {
            static ref THREADS: std::sync::atomic::AtomicUsize = 0.into();
        }
        loom::thread_local! {
            static ID: usize = 4 + THREADS.fetch_add(4, std::sync::atomic::Ordering::Relaxed);
        }
        ID.with(|id| *id)
    }

    pub fn spin_until(mut is_done: impl FnMut() -> bool) {
        while !is_done() {
            loom::thread::yield_now();
        }
    }
}
