//! Synchronisation in which the target takes no part: locks and flushes.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::constants::{self, check_assertion, is_open_mpi};
use super::epoch::{State, check_sync};
use super::lock::Mode;
use super::{Member, Outcome, Window, entry, require};
use crate::mpi::abi::RawHandle;
use crate::mpi::entry::{Entry, entries};

pub fn entries() -> Vec<Entry> {
    entries![
        Win_lock => lock::<c_int>,
        Win_unlock => unlock::<c_int>,
        Win_lock_all => lock_all::<c_int>,
        Win_unlock_all => unlock_all::<c_int>,
        Win_flush => flush::<c_int>,
        Win_flush_local => flush_local::<c_int>,
        Win_flush_all => flush_all::<c_int>,
        Win_flush_local_all => flush_local_all::<c_int>,
        Win_sync => sync::<c_int>,
    ]
}

entry! {
    #[target = rank]
    fn lock = Win_lock(kind: c_int, rank: c_int, assertion: c_int, window: RawHandle) on window {
        window.lock(kind, rank, assertion)
    }
    fn unlock = Win_unlock(rank: c_int, window: RawHandle) on window {
        window.member(rank)?.map_or(Ok(()), |target| window.unlock(target))
    }
    fn lock_all = Win_lock_all(assertion: c_int, window: RawHandle) on window { window.lock_all(assertion) }
    fn unlock_all = Win_unlock_all(window: RawHandle) on window { window.unlock_all() }
    fn flush = Win_flush(rank: c_int, window: RawHandle) on window {
        let Some(target) = window.member(rank)? else { return Ok(()) };
        window.check_passive()?;
        window.flush(Some(target.rank))
    }
    fn flush_local = Win_flush_local(rank: c_int, window: RawHandle) on window {
        let Some(target) = window.member(rank)? else { return Ok(()) };
        window.check_passive()?;
        window.flush_local(Some(target.rank))
    }
    fn flush_all = Win_flush_all(window: RawHandle) on window {
        window.check_passive()?;
        window.flush(None)
    }
    fn flush_local_all = Win_flush_local_all(window: RawHandle) on window {
        window.check_passive()?;
        window.flush_local(None)
    }
    fn sync = Win_sync(window: RawHandle) on window {
        window.count_idle_call();
        fence(SeqCst);
        Ok(())
    }
}

impl Window {
    #[inline(always)]
    fn check_passive(&self) -> Outcome {
        self.check_sync_leniently(self.epochs.is_passive())
    }

    fn lock(&self, kind: c_int, rank: c_int, assertion: c_int) -> Outcome {
        let constants = constants::get();
        require(kind == constants.lock_shared || kind == constants.lock_exclusive)?;
        check_assertion(assertion, constants.no_check)?;
        let Some(target) = self.member(rank)? else { return Ok(()) };
        let mode = if kind == constants.lock_shared { Mode::Shared } else { Mode::Exclusive };
        check_sync(!self.epochs.is_started.load(Relaxed))?;
        if target.epoch.get() != State::Closed {
            check_sync(is_open_mpi() && mode == Mode::Shared && self.epochs.is_all_locked.load(Relaxed))?;
            target.epoch.nested_locks.fetch_add(1, Relaxed);
            return Ok(());
        }
        self.epochs.leave_fence();
        self.open(target, (assertion & constants.no_check == 0).then_some(mode))?;
        self.epochs.locks.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Begins the access to `target`. With no mode, the program has promised that there is no conflict.
    fn open(&self, target: &Member, mode: Option<Mode>) -> Outcome {
        let outcome = mode.map_or(Ok(()), |mode| self.acquire(target, mode));
        target.epoch.set(match mode {
            _ if outcome.is_err() => State::Closed,
            Some(Mode::Shared) => State::Shared,
            Some(Mode::Exclusive) => State::Exclusive,
            None => State::Unchecked,
        });
        outcome
    }

    /// Ends the access to `target`.
    fn close(&self, target: &Member) -> Outcome {
        let outcome = match target.epoch.get() {
            State::Shared => self.release(target, Mode::Shared),
            State::Exclusive => self.release(target, Mode::Exclusive),
            _ => Ok(()),
        };
        target.epoch.set(State::Closed);
        outcome
    }

    /// Releasing a lock orders memory as a flush does, unless the lock on `locked` was never really taken.
    #[inline(always)]
    fn flush_before_unlock(&self, locked: &Member, rank: Option<usize>) -> Outcome {
        if locked.epoch.get() == State::Unchecked { self.flush(rank) } else { self.wait_for_replies(rank) }
    }

    fn unlock(&self, target: &Member) -> Outcome {
        if target.epoch.nested_locks.load(Relaxed) > 0 {
            target.epoch.nested_locks.fetch_sub(1, Relaxed);
            return self.flush(Some(target.rank));
        }
        let is_locked = matches!(target.epoch.get(), State::Shared | State::Exclusive | State::Unchecked);
        check_sync(is_locked && !self.epochs.is_all_locked.load(Relaxed))?;
        self.epochs.locks.fetch_sub(1, Relaxed);
        let rank = Some(target.rank);
        // A request to release the lock cannot overtake writes that have been copied, so it can leave with them.
        if target.local.is_none() && self.ledger.unfinished(rank) > 0 && self.ledger.borrowing(rank) == 0 {
            return self.close(target).and(self.flush(rank));
        }
        self.flush_before_unlock(target, rank).and(self.close(target))
    }

    /// A distant member is locked by the first operation on it, so that no connection is made in vain.
    fn lock_all(&self, assertion: c_int) -> Outcome {
        let no_check = constants::get().no_check;
        check_assertion(assertion, no_check)?;
        check_sync(!self.epochs.has_access())?;
        self.epochs.leave_fence();
        self.epochs.is_all_locked.store(true, Relaxed);
        let mode = (assertion & no_check == 0).then_some(Mode::Shared);
        for target in &self.members {
            if mode.is_some() && target.local.is_none() {
                target.epoch.set(State::LockIsDue);
            } else {
                self.open(target, mode)?;
            }
        }
        Ok(())
    }

    fn unlock_all(&self) -> Outcome {
        check_sync(self.epochs.is_all_locked.load(Relaxed))?;
        let mut outcome = self.flush_before_unlock(self.own(), None);
        for target in &self.members {
            outcome = outcome.and(self.close(target));
        }
        self.epochs.is_all_locked.store(false, Relaxed);
        outcome
    }
}
