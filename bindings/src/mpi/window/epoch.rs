//! Which epochs this process has open on a window, and so which members it may access.
//!
//! The hosts differ in how much of the standard they enforce, and programs rely on that. Hawser refuses no more than
//! the host would.

#![deny(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};

use zerocopy::TryFromBytes;

use super::constants::is_open_mpi;
use super::lock::Mode;
use super::messages::Tag;
use super::{Flavor, Member, Outcome, Stop, Window, serve_peers};
use crate::mpi::abi::Class;
use crate::mpi::request::RequestId;

#[derive(Default)]
pub struct Epochs {
    /// Whether a fence has begun an epoch.
    pub is_fenced: AtomicBool,
    pub is_started: AtomicBool,
    pub is_all_locked: AtomicBool,
    /// How many members `MPI_Win_lock` has locked.
    pub locks: AtomicU32,
    /// The ranks that `MPI_Win_start` named.
    pub started: Mutex<Vec<usize>>,
    /// In an exposure epoch, the receives that end when its origins complete.
    pub posted: Mutex<Option<Vec<RequestId>>>,
}

/// This process's access to one member.
#[derive(Default)]
pub struct TargetEpoch {
    state: AtomicU8,
    /// How many more shared locks it has taken while it had one, as Open MPI allows.
    pub nested_locks: AtomicU32,
}

#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum State {
    Closed,
    Shared,
    Exclusive,
    /// Locked with `MPI_MODE_NOCHECK`.
    Unchecked,
    Started,
    /// The first operation takes the shared lock.
    LockIsDue,
    /// The first operation waits for the member to post.
    PostIsDue,
    /// Another thread is doing one of those two.
    Opening,
}

/// What an operation may expect of its target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Synchronization {
    /// It will wait in the next fence for as long as the origin does.
    Fence,
    /// It will wait for the origin to complete, which should not wait for it.
    Start,
    /// Nothing.
    Passive,
}

impl TargetEpoch {
    #[inline(always)]
    pub fn get(&self) -> State {
        State::try_read_from_bytes(&[self.state.load(Acquire)]).unwrap_or(State::Closed)
    }

    #[inline(always)]
    pub fn set(&self, state: State) {
        self.state.store(state as u8, Release);
    }

    /// False if it was not in the first state.
    pub fn change(&self, from: State, to: State) -> bool {
        self.state.compare_exchange(from as u8, to as u8, AcqRel, Acquire).is_ok()
    }
}

impl Epochs {
    #[inline(always)]
    pub fn is_passive(&self) -> bool {
        self.is_all_locked.load(Relaxed) || self.locks.load(Relaxed) > 0
    }

    /// Whether an access epoch is open, other than a fence's.
    pub fn has_access(&self) -> bool {
        self.is_passive() || self.is_started.load(Relaxed)
    }

    /// Another kind of epoch begins. Under Open MPI that of a fence goes on, as not all its components may end it.
    pub fn leave_fence(&self) {
        if !is_open_mpi() {
            self.is_fenced.store(false, Relaxed);
        }
    }
}

/// Refuses the call unless it `is_in_order`.
#[inline(always)]
pub fn demand(is_in_order: bool) -> Outcome {
    if is_in_order { Ok(()) } else { Err(Stop::Refused(Class::RmaSync)) }
}

impl Window {
    /// As [`demand`], for a call that could go ahead. Open MPI lets it, in a window that is allocated on one host.
    #[inline(always)]
    pub(super) fn expect(&self, is_in_order: bool) -> Outcome {
        demand(is_in_order || (is_open_mpi() && self.flavor == Flavor::Allocated && !self.has_distant_members))
    }

    /// Checks that an epoch allows an operation on `target`, and does what opening it has left undone.
    #[inline(always)]
    pub(super) fn admit(&self, target: &Member) -> Outcome<Synchronization> {
        match target.epoch.get() {
            State::Shared | State::Exclusive | State::Unchecked => Ok(Synchronization::Passive),
            State::Started => Ok(Synchronization::Start),
            State::Closed if self.epochs.is_fenced.load(Relaxed) => Ok(Synchronization::Fence),
            // MPICH does not look whether the target is in the group.
            State::Closed => self.expect(self.epochs.is_started.load(Relaxed)).map(|()| Synchronization::Passive),
            State::LockIsDue | State::PostIsDue | State::Opening => self.finish_opening(target),
        }
    }

    #[cold]
    fn finish_opening(&self, target: &Member) -> Outcome<Synchronization> {
        let epoch = &target.epoch;
        if epoch.change(State::LockIsDue, State::Opening) {
            let outcome = self.acquire(target, Mode::Shared);
            epoch.set(if outcome.is_ok() { State::Shared } else { State::LockIsDue });
            outcome?;
        } else if epoch.change(State::PostIsDue, State::Opening) {
            let result = self.messages.receive::<()>(target.rank, Tag::Posted);
            epoch.set(State::Started);
            result?;
        }
        while epoch.get() == State::Opening {
            serve_peers();
        }
        self.admit(target)
    }
}
