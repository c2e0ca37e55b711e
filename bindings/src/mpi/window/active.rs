//! Synchronisation in which the target takes part: fences, and post, start, complete and wait.

use std::ffi::c_int;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use hawser_transport::Error;
use hawser_transport::raw::{Buffer, Collective};

use super::constants::{self, check_assertion, is_open_mpi};
use super::epoch::{State, demand};
use super::messages::{self, Tag};
use super::{Member, Outcome, Stop, Window, entry, locked, prepare_to_block, require};
use crate::mpi::abi::{Class, Handle, RawHandle, SUCCESS, UNDEFINED};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::host;
use crate::mpi::job::{self, Access};

host::functions! {
    Group_size(group: Handle, size: *mut c_int);
    Group_translate_ranks(from: Handle, count: c_int, ranks: *const c_int, to: Handle, translated: *mut c_int);
}

pub fn entries() -> Vec<Entry> {
    entries![
        Win_fence => fence::<c_int>,
        Win_post => post::<c_int>,
        Win_start => start::<c_int>,
        Win_complete => complete::<c_int>,
        Win_wait => wait::<c_int>,
        Win_test => test,
    ]
}

entry! {
    #[before_host = prepare_to_block]
    fn fence = Win_fence(assertion: c_int, window: RawHandle) on window { window.fence(assertion) }
    fn post = Win_post(group: RawHandle, assertion: c_int, window: RawHandle) on window {
        window.post(group.get(), assertion)
    }
    #[before_host = prepare_to_block]
    fn start = Win_start(group: RawHandle, assertion: c_int, window: RawHandle) on window {
        window.start(group.get(), assertion)
    }
    #[before_host = prepare_to_block]
    fn complete = Win_complete(window: RawHandle) on window { window.complete() }
    #[before_host = prepare_to_block]
    fn wait = Win_wait(window: RawHandle) on window { window.wait() }
}

unsafe extern "C-unwind" fn test(window: RawHandle, flag: *mut c_int) -> c_int {
    host::functions! {
        Win_test(window: Handle, flag: *mut c_int);
    }
    /// Programs take a barrier to have delivered what was sent before it, and MPICH answers this call before it polls.
    /// One poll may take just one message.
    const POLLS_TO_CATCH_UP: usize = 4;
    let attempt = |window: &Window| {
        require(!flag.is_null())?;
        // SAFETY: the standard lets the call write the flag.
        window.test().map(|has_ended| unsafe { flag.write(has_ended.into()) })
    };
    let host = || {
        (0..POLLS_TO_CATCH_UP).for_each(|_| job::get().poll_host());
        // SAFETY: these are the program's own arguments.
        unsafe { Win_test(window.get(), flag) }
    };
    // SAFETY: the thread is in this call.
    unsafe { super::carry("MPI_Win_test", window.get(), attempt, host) }
}

impl Window {
    fn fence(&self, assertion: c_int) -> Outcome {
        let modes = constants::get();
        check_assertion(assertion, modes.no_store | modes.no_put | modes.no_precede | modes.no_succeed)?;
        self.expect(!self.epochs.has_access())?;
        self.epochs.is_fenced.store(assertion & modes.no_succeed == 0, Relaxed);
        self.flush_together()
    }

    /// Waits until the operations of all members have taken effect.
    pub(super) fn flush_together(&self) -> Outcome {
        let job = job::get();
        // The others wait for this member, whatever has become of its operations.
        let flushed = self.flush(None);
        let mut group = locked(&self.group);
        // SAFETY: the group is this domain's, and a barrier has no buffers.
        job.with_wait_policy(|policy| unsafe { job.domain.collective(&mut group, &Collective::Barrier, policy) })?;
        flushed
    }

    /// The ranks in the window of the members of `group`.
    fn ranks_of(&self, group: Handle) -> Outcome<Vec<usize>> {
        require(group.0 != 0 && group != constants::get().group_null)?;
        // SAFETY: the host checks the group, and the output is writable.
        let size = host::output(|size| unsafe { Group_size(group, size) }).ok_or(Stop::Declined)?;
        let (ranks, mut translated) = (Vec::from_iter(0..size), vec![UNDEFINED; size as usize]);
        // SAFETY: both groups are live, and both arrays have an item for each rank.
        let mut translate =
            || unsafe { Group_translate_ranks(group, size, ranks.as_ptr(), self.host_group, translated.as_mut_ptr()) };
        require(size == 0 || translate() == SUCCESS)?;
        translated.into_iter().map(|rank| rank.try_into().map_err(|_| Stop::Refused(Class::Group))).collect()
    }

    fn post(&self, group: Handle, assertion: c_int) -> Outcome {
        let modes = constants::get();
        check_assertion(assertion, modes.no_check | modes.no_store | modes.no_put)?;
        let origins = self.ranks_of(group)?;
        let mut posted = locked(&self.epochs.posted);
        demand(posted.is_none())?;
        *posted = Some(job::get().domain.with(|access| {
            origins.iter().map(|&rank| self.messages.expect(access, rank, Tag::Completed, Buffer::empty())).collect()
        }));
        if assertion & modes.no_check == 0 {
            origins.iter().try_for_each(|&rank| self.messages.send(rank, Tag::Posted, &()))?;
        }
        Ok(())
    }

    fn start(&self, group: Handle, assertion: c_int) -> Outcome {
        let no_check = constants::get().no_check;
        check_assertion(assertion, no_check)?;
        let targets = self.ranks_of(group)?;
        demand(!self.epochs.has_access())?;
        self.epochs.leave_fence();
        self.epochs.is_started.store(true, Relaxed);
        let state = if assertion & no_check == 0 { State::PostIsDue } else { State::Started };
        targets.iter().for_each(|&rank| self.members[rank].epoch.set(state));
        *locked(&self.epochs.started) = targets;
        Ok(())
    }

    fn complete(&self) -> Outcome {
        demand(self.epochs.is_started.swap(false, Relaxed) || is_open_mpi())?;
        let mut targets = mem::take(&mut *locked(&self.epochs.started));
        // A target that has posted need not wait for one that has not.
        targets.sort_by_key(|&rank| self.members[rank].epoch.get() != State::Started);
        let mut outcome = Ok(());
        for rank in targets {
            outcome = outcome.and(self.complete_at(&self.members[rank]));
            self.members[rank].epoch.set(State::Closed);
        }
        outcome.and(self.flush_local(None))
    }

    /// The message follows the writes on their way, and so need not wait for their replies.
    fn complete_at(&self, target: &Member) -> Outcome {
        self.admit(target)?;
        let (rank, peer) = (Some(target.rank), self.messages.peers[target.rank]);
        let cannot_overtake = |access: &mut Access<'_>| {
            self.ledger.unfinished(rank) == 0 || !matches!(access.fence(peer), Err(Error::TryAgain))
        };
        if self.ledger.unfinished(rank) > 0 {
            job::get().wait(|access| cannot_overtake(access).then_some(()));
        }
        Ok(self.messages.send(target.rank, Tag::Completed, &())?)
    }

    fn wait(&self) -> Outcome {
        let receives = locked(&self.epochs.posted).take().ok_or(Stop::Refused(Class::RmaSync))?;
        let mut result = Ok(());
        for id in receives {
            result = result.and(messages::finish(id));
        }
        Ok(result?)
    }

    /// Whether the exposure epoch has now ended.
    fn test(&self) -> Outcome<bool> {
        let job = job::get();
        let posted = locked(&self.epochs.posted);
        let receives = posted.as_deref().ok_or(Stop::Refused(Class::RmaSync))?;
        let found =
            job.domain.poll_all(|access| receives.iter().all(|&id| access.sink()[id].pending == 0).then_some(()));
        drop(posted);
        job.tick();
        found.map_or(Ok(false), |()| self.wait().map(|()| true))
    }
}
