//! Groups, and their collectives.

use std::sync::Arc;
use std::time::Duration;

use dapl_core::engine::{SegmentFile, SharedSegment, WaitPolicy};

use super::{Access, Agreement, Collective, Domain, EndpointId, Group, Plan, Sink};
use crate::collective::{Fault, Membership, Messenger, Runner, Schedule};
use crate::types::{Error, Peer};

impl<S: Sink> Access<'_, S> {
    /// Makes a group of inserted peers, in rank order, with the endpoint's own among them. It sends nothing, and other
    /// members may begin calls before this one has made it.
    ///
    /// Every member gives the same members and `id`, which together name the group. So ids need only differ between
    /// groups of the same members, and that of a failed group is never used again with them.
    pub fn group(&mut self, endpoint: EndpointId, members: &[Peer], id: u64) -> Result<Group, Error> {
        self.post(|worker, adapter| {
            let membership = Membership::new(&worker.pool, endpoint, members.into(), id, Agreement::Strict)?;
            worker.collectives.add_group(adapter, &mut worker.pool, membership).map(Group::new)
        })
    }

    /// As [`group`](Self::group), for some or all members of a `parent` that has [shared its
    /// memory](Domain::share_memory). The new group uses that memory, and so never needs any set-up.
    ///
    /// No two subgroups of the same members may ever have the same `id`.
    pub fn subgroup(
        &mut self,
        parent: &Group,
        members: &Arc<[Peer]>,
        id: u64,
        agreement: Agreement,
    ) -> Result<Group, Error> {
        self.post(|worker, adapter| {
            let membership = parent.membership.subset(&worker.pool, members, id, agreement)?;
            worker.collectives.add_group(adapter, &mut worker.pool, membership).map(|added| parent.subgroup(added))
        })
    }

    /// Fails a group at every member, for one that cannot make the next call. To the others it is lost.
    pub fn abandon_group(&mut self, group: &Group) {
        self.fail_group(&group.membership, Fault::lost(group.rank()), Some("it abandoned the group"));
    }

    fn fail_group(&mut self, membership: &Membership, fault: Fault, cause: Option<&str>) {
        self.post(|worker, adapter| worker.collectives.fail_group(adapter, &mut worker.pool, membership, fault, cause));
    }

    /// Starts a collective, which completes through [`Sink::sent`]. Any number may be under way on a group.
    ///
    /// Its errors are those of [`Domain::collective`].
    ///
    /// # Safety
    /// The group is this domain's. Until the completion, any thread may read the collective's input, write its output
    /// and call its operator, and nothing else writes to either buffer or reads the output.
    pub unsafe fn start_collective(
        &mut self,
        group: &mut Group,
        collective: &Collective<'_>,
        timeout: Option<Duration>,
        context: S::Context,
    ) -> Result<(), Error> {
        // SAFETY: the caller vouches for the buffers and the operator until the run completes.
        let start = unsafe { group.start(collective) }?;
        self.post(
            #[inline(always)]
            |worker, adapter| worker.start_collective(adapter, start, timeout, context),
        )
    }

    /// Starts one run of a plan, which completes through [`Sink::sent`].
    ///
    /// # Safety
    /// As for [`start_collective`](Self::start_collective). Until the completion the plan is kept, and not started again.
    pub unsafe fn start_plan(&mut self, plan: &Plan, context: S::Context) -> Result<(), Error> {
        // SAFETY: the caller keeps the plan and its buffers until the run completes.
        let start = unsafe { plan.start() };
        self.post(|worker, adapter| worker.start_collective(adapter, start, None, context))
    }
}

impl<S: Sink> Domain<S> {
    /// Makes a collective call, and returns when this member's part is over. Threads may call on different groups at once.
    ///
    /// Within a host it runs in shared memory, which a group's first such call sets up. There a call that does not wait
    /// long allocates nothing, and does not take the domain's lock.
    ///
    /// # Errors
    ///
    /// After [`Error::InvalidArgument`] nothing has happened, and after [`Error::Truncated`] the call has run. Any other
    /// error fails the group for good, at every member: [`Error::TimedOut`] once the policy's time has run out, and
    /// [`Error::Member`] for what another member did.
    ///
    /// # Safety
    /// The group is this domain's. Until this returns, any thread may read the collective's input, write its output and
    /// call its operator, and nothing else writes to either buffer or reads the output.
    #[inline(always)]
    pub unsafe fn collective(
        &self,
        group: &mut Group,
        collective: &Collective<'_>,
        policy: WaitPolicy<'_>,
    ) -> Result<(), Error> {
        assert!(!self.is_inherited(), "a forked child cannot use its parent's Hawser objects");
        let is_strict = group.membership.agreement == Agreement::Strict;
        if is_strict {
            group.membership.history.calls.begin(collective.to_words());
        }
        // SAFETY: the caller vouches for the buffers and the operator until this returns.
        let result = unsafe { if group.try_short(collective) { Ok(()) } else { group.run(self, collective, policy) } };
        if is_strict { self.end_strict_call(&group.membership, result) } else { result }
    }

    /// Sets up the group's shared memory on each host now, for its [subgroups](Access::subgroup) to use. Every member
    /// calls it, as it would a blocking collective.
    pub fn share_memory(&self, group: &mut Group, policy: WaitPolicy<'_>) -> Result<(), Error> {
        group.share_memory(self, policy)
    }
}

impl<S: Sink> Runner for Domain<S> {
    fn start(&self, membership: &Arc<Membership>, tag: u64, schedule: Schedule) -> Result<usize, Error> {
        self.with(|access| {
            access.post(|worker, adapter| {
                worker.collectives.start_run(adapter, &mut worker.pool, (membership, tag), schedule, None, None)
            })
        })
    }

    fn take_result(&self, run: usize) -> Option<Result<(), Error>> {
        self.with(|access| access.0.handler.collectives.take_result(run))
    }

    fn probe(&self, membership: &Membership, rank: u32, tag: u64) -> Option<usize> {
        self.with(|access| access.0.handler.collectives.probe(membership, rank, tag))
    }

    fn check_member(&self, membership: &Membership, rank: u32) -> Result<(), String> {
        self.with(|access| access.post(|worker, adapter| membership.watch(adapter, &mut worker.pool, rank)))
    }

    fn fail_group(&self, membership: &Membership, fault: Fault, cause: Option<&str>) {
        self.with(|access| access.fail_group(membership, fault, cause));
    }
}

impl<S: Sink> Messenger for Domain<S> {
    fn progress(&self) -> bool {
        Domain::progress(self)
    }

    fn finish(&self, run: usize, policy: &mut WaitPolicy<'_>) -> Option<Result<(), Error>> {
        self.wait_with(policy, |access| access.0.handler.collectives.take_result(run))
    }

    fn pass_segment(&self, to: Peer, file: &SegmentFile) -> Result<u64, Error> {
        self.with(|access| access.pass_segment(to, file))
    }

    fn attach_segment(&self, from: Peer, key: u64, len: usize) -> Result<SharedSegment, Error> {
        self.with(|access| access.attach_segment(from, key, len))
    }
}
