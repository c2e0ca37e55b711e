//! Synchronisation in which the target takes part: fences, and post, start, complete and wait.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use hawser_transport::Error;
use hawser_transport::raw::{Buffer, Collective, Sink};

use super::constants::{self, check_assertion, is_open_mpi};
use super::epoch::{Exposure, State, check_sync};
use super::messages::{self, Tag};
use super::{Member, Outcome, Stop, Window, entry, locked, polling, prepare_to_block, require};
use crate::mpi::abi::{Class, Handle, RawHandle, SUCCESS, UNDEFINED};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::host;
use crate::mpi::job::{self, Access};
use crate::mpi::request::{RequestId, Requests};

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
        self.check_sync_leniently(!self.epochs.has_access())?;
        self.epochs.has_been_active.store(true, Relaxed);
        self.epochs.is_fenced.store(assertion & modes.no_succeed == 0, Relaxed);
        self.fences.begin(Default::default());
        let outcome = self.flush_together();
        self.fences.end();
        outcome
    }

    /// Waits until the operations of all members have taken effect.
    pub(super) fn flush_together(&self) -> Outcome {
        let job = job::get();
        // The others wait for this member, whatever has become of its operations.
        let flushed = self.wait_for_replies(None);
        let mut group = locked(&self.group);
        // SAFETY: the group is this domain's, and a barrier has no buffers.
        job.with_wait_policy(|policy| unsafe { job.domain.collective(&mut group, &Collective::Barrier, policy) })?;
        flushed
    }

    /// Replaces `ranks` with those in the window of the members of `group`.
    fn translate(&self, group: Handle, ranks: &mut Vec<usize>) -> Outcome {
        const BATCH: usize = 16;
        require(group.0 != 0 && group != constants::get().group_null)?;
        // SAFETY: the host checks the group, and the output is writable.
        let size = host::output(|size| unsafe { Group_size(group, size) }).ok_or(Stop::Declined)?;
        ranks.clear();
        for first in (0..size).step_by(BATCH) {
            let from: [c_int; BATCH] = std::array::from_fn(|index| first + index as c_int);
            let mut to = [UNDEFINED; BATCH];
            let count = (size - first).min(BATCH as c_int);
            // SAFETY: both groups are live, and both arrays have so many items.
            let code =
                unsafe { Group_translate_ranks(group, count, from.as_ptr(), self.host_group.0, to.as_mut_ptr()) };
            require(code == SUCCESS)?;
            for &rank in &to[..count as usize] {
                ranks.push(rank.try_into().map_err(|_| Stop::Refused(Class::Group))?);
            }
        }
        Ok(())
    }

    fn post(&self, group: Handle, assertion: c_int) -> Outcome {
        let modes = constants::get();
        check_assertion(assertion, modes.no_check | modes.no_store | modes.no_put)?;
        let Exposure { is_open, origins, receives } = &mut *locked(&self.epochs.exposure);
        self.translate(group, origins)?;
        check_sync(!*is_open)?;
        *is_open = true;
        // The origins are waiting for these, so they go first.
        let mut sent = Ok(());
        if assertion & modes.no_check == 0 {
            sent = origins.iter().try_for_each(|&rank| self.messages.send(rank, Tag::Posted, &()));
        }
        job::get().domain.with(|access| {
            let expect = |&rank: &usize| self.messages.expect(access, rank, Tag::Completed, Buffer::empty());
            receives.extend(origins.iter().map(expect));
        });
        Ok(sent?)
    }

    fn start(&self, group: Handle, assertion: c_int) -> Outcome {
        let no_check = constants::get().no_check;
        check_assertion(assertion, no_check)?;
        check_sync(!self.epochs.has_access())?;
        let mut targets = locked(&self.epochs.started);
        self.translate(group, &mut targets).inspect_err(|_| targets.clear())?;
        self.epochs.leave_fence();
        self.epochs.is_started.store(true, Relaxed);
        self.epochs.has_been_active.store(true, Relaxed);
        let state = if assertion & no_check == 0 { State::PostIsDue } else { State::Started };
        targets.iter().for_each(|&rank| self.members[rank].epoch.set(state));
        Ok(())
    }

    fn complete(&self) -> Outcome {
        let is_tolerated = || is_open_mpi() && !self.epochs.has_been_active.load(Relaxed);
        check_sync(self.epochs.is_started.load(Relaxed) || is_tolerated())?;
        self.epochs.is_started.store(false, Relaxed);
        let mut targets = locked(&self.epochs.started);
        // A target that has posted need not wait for one that has not.
        targets.sort_by_key(|&rank| self.members[rank].epoch.get() != State::Started);
        let mut outcome = Ok(());
        for rank in targets.drain(..) {
            outcome = outcome.and(self.complete_at(&self.members[rank]));
            self.members[rank].epoch.set(State::Closed);
        }
        // The link may be holding the last message back for more, and the program may compute next.
        if self.has_distant_members {
            job::get().domain.progress();
        }
        outcome.and(self.flush_local(None))
    }

    /// The message follows the writes on their way, and so need not wait for their replies.
    fn complete_at(&self, target: &Member) -> Outcome {
        self.access_epoch(target)?;
        let (rank, peer) = (Some(target.rank), self.messages.peers[target.rank]);
        let cannot_overtake = |access: &mut Access<'_>| {
            self.ledger.unfinished(rank) == 0 || !matches!(access.fence(peer), Err(Error::TryAgain))
        };
        if self.ledger.unfinished(rank) > 0 {
            job::get().wait(|access| cannot_overtake(access).then_some(()));
        }
        Ok(self.messages.send(target.rank, Tag::Completed, &())?)
    }

    /// Waits for another member's message. That member may be waiting for a command first, which a short wait ignores.
    pub(super) fn finish_receive(&self, id: RequestId) -> Result<(), Error> {
        /// Some microseconds.
        const POLLS: usize = 128;
        if self.uses_mailboxes && !self.node.is_crowded {
            (0..POLLS).find_map(|_| job::get().poll(|access| (access.sink()[id].pending == 0).then_some(())));
        }
        messages::finish(id)
    }

    fn wait(&self) -> Outcome {
        let mut exposure = locked(&self.epochs.exposure);
        check_sync(exposure.is_open)?;
        exposure.is_open = false;
        let mut result = Ok(());
        for id in exposure.receives.drain(..) {
            result = result.and(self.finish_receive(id));
        }
        Ok(result?)
    }

    /// Frees what epochs that the program has left open still hold, once every member has begun to free the window.
    pub(super) fn abandon_epochs(&self) {
        let job = job::get();
        job.take_arrivals();
        for id in locked(&self.epochs.exposure).receives.drain(..) {
            job.domain.with(|access| access.cancel(job.endpoint, Requests::cancel_key(&id)));
            // Nobody is left to hear how it ended.
            let _ = messages::finish(id);
        }
        self.messages.discard_unmatched();
    }

    /// Whether the exposure epoch has now ended.
    fn test(&self) -> Outcome<bool> {
        let job = job::get();
        let exposure = locked(&self.epochs.exposure);
        check_sync(exposure.is_open)?;
        let have_ended = |access: &mut Access<'_>| exposure.receives.iter().all(|&id| access.sink()[id].pending == 0);
        let found = job.domain.poll_all(|access| have_ended(access).then_some(()));
        drop(exposure);
        polling::run_commands();
        job.tick();
        found.map_or(Ok(false), |()| self.wait().map(|()| true))
    }
}
