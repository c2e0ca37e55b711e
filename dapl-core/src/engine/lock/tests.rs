use std::thread;

use rustix::thread::sched_getaffinity;
use test_support::{forbid, in_own_process};

use super::*;

fn biased<T>(value: T) -> BiasedLock<T> {
    let lock = BiasedLock::new(value);
    (0..MIN_STREAK).for_each(|_| drop(lock.lock()));
    assert!(lock.lock().is_biased(), "membarrier is denied here");
    lock
}

#[test]
fn no_update_is_lost_while_the_bias_changes_hands() {
    const LOCKS: u64 = 500_000;
    let lock = BiasedLock::new(0u64);
    let bump = |mut guard: LockGuard<'_, u64>| *guard = std::hint::black_box(*guard) + 1;
    let by_helper = thread::scope(|scope| {
        let callers = [(); 2].map(|()| scope.spawn(|| (0..LOCKS).for_each(|_| bump(lock.lock()))));
        let mut count = 0;
        while !callers.iter().all(|caller| caller.is_finished()) {
            bump(lock.lock_unbiased());
            count += 1;
            thread::yield_now();
        }
        count
    });
    assert_eq!(*lock.lock(), 2 * LOCKS + by_helper);
}

#[test]
#[should_panic = "locked twice"]
fn the_biased_thread_cannot_lock_twice() {
    let lock = biased(());
    let _guard = lock.lock();
    lock.lock();
}

#[test]
fn a_thread_knows_whether_it_holds_the_lock() {
    for lock in [BiasedLock::new(()), biased(())] {
        let guard = lock.lock();
        assert!(lock.is_locked_here());
        thread::scope(|scope| _ = scope.spawn(|| assert!(!lock.is_locked_here())));
        drop(guard);
        assert!(!lock.is_locked_here());
    }
}

#[test]
fn a_thread_that_is_denied_membarrier_revokes_the_bias_and_keeps_its_affinity() {
    in_own_process(|| {
        let lock = biased(());
        forbid(&[libc::SYS_membarrier]);
        let revoke = || {
            let affinity = sched_getaffinity(None).unwrap();
            assert_eq!(Membarrier.heavy(), Fenced::Slowly);
            drop(lock.lock());
            assert_eq!(sched_getaffinity(None).unwrap(), affinity);
        };
        thread::scope(|scope| _ = scope.spawn(revoke));
        assert!((0..MAX_STREAK).all(|_| !lock.lock().is_biased()));
    });
}

#[test]
fn the_bias_of_a_thread_that_never_calls_again_is_revoked_with_no_help_from_the_kernel() {
    in_own_process(|| {
        let lock = biased(7);
        forbid(&[libc::SYS_membarrier, libc::SYS_sched_setaffinity]);
        assert_eq!(thread::scope(|scope| scope.spawn(|| *lock.lock()).join().unwrap()), 7);
        assert!((0..MAX_STREAK).all(|_| !lock.lock().is_biased()));
    });
}
