//! Run with `RUSTFLAGS="--cfg loom" cargo test -p dapl-core --lib loom`.
//!
//! Loom fails a model if two threads reach the value without one's unlock being ordered before the other's lock.

use std::sync::atomic::Ordering::SeqCst;

use loom::sync::Arc;
use loom::sync::atomic::fence;
use loom::thread;

use super::BiasedLock;
use super::fence::{AsymmetricFence, Fenced};

#[derive(Clone, Copy, PartialEq)]
enum Kernel {
    Fences(Fenced),
    DeniedFromTheStart,
}

impl Kernel {
    fn fence(self) {
        if self != Self::DeniedFromTheStart {
            fence(SeqCst);
        }
    }
}

impl AsymmetricFence for Kernel {
    fn register(&self) -> bool {
        *self != Self::DeniedFromTheStart
    }

    fn light(&self) {
        self.fence();
    }

    fn heavy(&self) -> Fenced {
        self.fence();
        match *self {
            Self::Fences(fenced) => fenced,
            Self::DeniedFromTheStart => panic!("a lock without a fence was biased"),
        }
    }
}

type Lock = BiasedLock<u32, Kernel>;

/// The first thread earns the bias and locks twice more, while a rival locks twice.
fn contend(kernel: Kernel, rival: fn(&Lock)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(move || {
        let lock = Arc::new(Lock::with_fence(0, kernel));
        assert_eq!(lock.lock().is_biased(), kernel != Kernel::DeniedFromTheStart);
        let theirs = Arc::clone(&lock);
        let thread = thread::spawn(move || (0..2).for_each(|_| rival(&theirs)));
        (0..2).for_each(|_| *lock.lock() += 1);
        thread.join().unwrap();
        assert_eq!(*lock.lock(), 4);
    });
}

#[test]
fn the_helper_revokes_the_bias() {
    contend(Kernel::Fences(Fenced::Quickly), |lock| *lock.lock_unbiased() += 1);
}

#[test]
fn the_bias_passes_to_another_caller() {
    contend(Kernel::Fences(Fenced::Quickly), |lock| *lock.lock() += 1);
}

#[test]
fn a_slow_fence_ends_the_bias_for_good() {
    contend(Kernel::Fences(Fenced::Slowly), |lock| {
        let mut guard = lock.lock();
        assert!(!guard.is_biased());
        *guard += 1;
    });
}

#[test]
fn with_no_fence_from_the_start_it_is_a_mutex() {
    contend(Kernel::DeniedFromTheStart, |lock| *lock.lock() += 1);
}
