//! Which epochs this process has open on a window, and so which members it may access.
//!
//! The hosts differ in how much of the standard they enforce, and programs rely on that. Hawser refuses no more than
//! the host would.

#![deny(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};

use hawser_transport::raw::Buffer;
use zerocopy::TryFromBytes;

use super::constants::is_open_mpi;
use super::lock::Mode;
use super::messages::Tag;
use super::{Flavor, Member, Outcome, Stop, Window, serve_peers};
use crate::mpi::abi::Class;
use crate::mpi::job::{self, Access};
use crate::mpi::request::RequestId;

#[derive(Default)]
pub struct Epochs {
    /// Whether a fence has begun an epoch.
    pub is_fenced: AtomicBool,
    pub is_started: AtomicBool,
    /// Whether there has ever been a fence or a start.
    pub has_been_active: AtomicBool,
    pub is_all_locked: AtomicBool,
    /// How many members `MPI_Win_lock` has locked.
    pub locks: AtomicU32,
    /// The ranks that `MPI_Win_start` named.
    pub started: Mutex<Vec<usize>>,
    pub exposure: Mutex<Exposure>,
}

/// The epoch that `MPI_Win_post` begins.
#[derive(Default)]
pub struct Exposure {
    pub is_open: bool,
    pub origins: Vec<usize>,
    /// The receives that end when the origins complete.
    pub receives: Vec<RequestId>,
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

/// The kind of epoch that an operation is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Epoch {
    /// The origin will wait for the target in the next fence.
    Fence,
    /// The target may compute for as long as it likes.
    Other,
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

    /// Another kind of epoch begins.
    #[inline(always)]
    pub fn leave_fence(&self) {
        self.is_fenced.store(false, Relaxed);
    }
}

/// Refuses the call unless it `is_in_order`.
#[inline(always)]
pub fn check_sync(is_in_order: bool) -> Outcome {
    if is_in_order { Ok(()) } else { Err(Stop::Refused(Class::RmaSync)) }
}

impl Window {
    /// As [`check_sync`], for a call that could go ahead. Open MPI lets it, in a window that is allocated on one node.
    #[inline(always)]
    pub(super) fn check_sync_leniently(&self, is_in_order: bool) -> Outcome {
        check_sync(is_in_order || (is_open_mpi() && self.flavor == Flavor::Allocated && !self.has_distant_members))
    }

    /// Whether an epoch allows an operation on `target`, and has nothing left to do first.
    #[inline(always)]
    pub(super) fn is_accessible(&self, target: &Member) -> bool {
        let state = target.epoch.get();
        matches!(state, State::Shared | State::Exclusive | State::Unchecked | State::Started)
            || (state == State::Closed && self.epochs.is_fenced.load(Relaxed))
    }

    /// Checks that an epoch allows an operation on `target`, and does what opening it has left undone.
    #[inline(always)]
    pub(super) fn access_epoch(&self, target: &Member) -> Outcome<Epoch> {
        match target.epoch.get() {
            State::Shared | State::Exclusive | State::Unchecked | State::Started => Ok(Epoch::Other),
            State::Closed if self.epochs.is_fenced.load(Relaxed) => Ok(Epoch::Fence),
            // MPICH does not look whether the target is in the group.
            State::Closed => self.check_sync_leniently(self.epochs.is_started.load(Relaxed)).map(|()| Epoch::Other),
            State::LockIsDue | State::PostIsDue | State::Opening => self.finish_opening(target),
        }
    }

    #[cold]
    fn finish_opening(&self, target: &Member) -> Outcome<Epoch> {
        let epoch = &target.epoch;
        if epoch.change(State::LockIsDue, State::Opening) {
            let outcome = self.acquire(target, Mode::Shared);
            epoch.set(if outcome.is_ok() { State::Shared } else { State::LockIsDue });
            outcome?;
        } else if epoch.change(State::PostIsDue, State::Opening) {
            let expect =
                |access: &mut Access<'_>| self.messages.expect(access, target.rank, Tag::Posted, Buffer::empty());
            let result = self.finish_receive(job::get().domain.with(expect));
            epoch.set(State::Started);
            result?;
        }
        while epoch.get() == State::Opening {
            serve_peers();
        }
        self.access_epoch(target)
    }
}
