//! A member's handle on its group, and the way of one call through its stages.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;

use dapl_core::engine::WaitPolicy;

use super::caller::{Caller, Messenger, Stopped};
use super::membership::Membership;
use super::schedule::Schedule;
use super::shm::Attachment;
use super::stages::{Team, each_stage};
use super::{Agreement, Collective, algorithms, sharing};
use crate::types::{Error, Peer};

/// Endpoints that make collective calls together: the same calls, in the same order, and each blocking at all or at none.
///
/// Dropping it is local and never blocks. Calls that were started carry on, and slower members finish theirs.
pub struct Group {
    pub(crate) membership: Arc<Membership>,
    /// How many non-blocking calls and plans have been made.
    calls: u64,
    sharing: Sharing,
}

/// Whether the members on this host have a segment.
#[expect(clippy::large_enum_variant, reason = "a box would cost every short call a load")]
enum Sharing {
    /// The first blocking call will try to make one.
    Untried,
    Shared(Attachment),
    Unshared,
}

impl Sharing {
    #[inline(always)]
    fn attachment_for(&mut self, collective: &Collective<'_>) -> Option<&mut Attachment> {
        let Self::Shared(attachment) = self else { return None };
        attachment.can_run(collective).then_some(attachment)
    }

    fn set_up(&mut self, caller: &mut Caller<'_, '_>, team: Team<'_>) -> Result<(), Stopped> {
        if matches!(self, Self::Untried) {
            *self = sharing::set_up(caller, team)?.map_or(Self::Unshared, Self::Shared);
        }
        Ok(())
    }
}

impl Group {
    /// This member's place among the [`members`](Self::members).
    #[inline]
    pub fn rank(&self) -> usize {
        self.membership.rank
    }

    /// How many members it has.
    #[inline]
    pub fn size(&self) -> usize {
        self.membership.members.len()
    }

    /// Its members, by rank.
    pub fn members(&self) -> &[Peer] {
        &self.membership.members
    }

    /// The ranks of its members on this host, in order. They can share memory.
    pub fn local_ranks(&self) -> &[u32] {
        &self.membership.hosts.local
    }

    /// Whether the processes that share its memory on this host outnumber their cores.
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        matches!(&self.sharing, Sharing::Shared(attachment) if attachment.is_crowded())
    }

    /// The bytes that this member has written to its host's shared segment.
    pub fn shared_bytes(&self) -> u64 {
        if let Sharing::Shared(attachment) = &self.sharing { attachment.bytes_posted() } else { 0 }
    }

    pub(crate) fn new(membership: Arc<Membership>) -> Self {
        Self { membership, calls: 0, sharing: Sharing::Untried }
    }

    /// A group of some of this one's members, which uses this one's segment or none.
    pub(crate) fn subgroup(&self, membership: Arc<Membership>) -> Self {
        let attachment = match &self.sharing {
            Sharing::Shared(parent) if Arc::ptr_eq(&membership.hosts, &self.membership.hosts) => {
                Some(parent.duplicate())
            }
            Sharing::Shared(parent) if membership.hosts.local.len() > 1 => parent.subset(membership.local_members()),
            _ => None,
        };
        Self { membership, calls: 0, sharing: attachment.map_or(Sharing::Unshared, Sharing::Shared) }
    }

    /// Checks a call. Gives the error that it is to end with, if this member's own block does not fit.
    #[inline(always)]
    fn admit(&mut self, collective: &Collective<'_>) -> Result<Option<Error>, Error> {
        collective.check(self.rank(), self.size())?;
        let mismatch = collective.own_mismatch(self.rank());
        if mismatch.is_some() && self.membership.agreement == Agreement::Strict {
            return Err(Error::InvalidArgument("this member's own block has two different lengths"));
        }
        self.membership.check()?;
        let too_long = mismatch.filter(|(sent, expected)| sent > expected);
        Ok(too_long.map(|(message_len, buffer_len)| Error::Truncated { message_len, buffer_len }))
    }

    /// Makes this host's segment now, as a call of its own.
    pub(crate) fn share_memory(&mut self, messenger: &dyn Messenger, policy: WaitPolicy<'_>) -> Result<(), Error> {
        self.admit(&Collective::Barrier)?;
        let mut caller = Caller { messenger, membership: &self.membership, series: 0, policy, error: None };
        let result = self.sharing.set_up(&mut caller, Team::host(&self.membership.hosts, self.membership.rank));
        caller.conclude(result)
    }

    #[inline(always)]
    fn series(&self, collective: &Collective<'_>) -> usize {
        if self.membership.agreement == Agreement::Strict { 0 } else { collective.kind() }
    }

    /// True if the short path has made the call. Otherwise it must be [run](Self::run) next.
    ///
    /// # Safety
    /// The collective's buffers and operator are valid.
    #[inline(always)]
    pub(crate) unsafe fn try_short(&mut self, collective: &Collective<'_>) -> bool {
        if !matches!(collective, Collective::Barrier | Collective::Allreduce(_)) {
            return false;
        }
        let series = self.series(collective);
        let Self { membership, sharing: Sharing::Shared(attachment), .. } = self else { return false };
        let is_ready = membership.hosts.leaders.len() == 1
            && attachment.can_run(collective)
            && membership.failure.get().is_none()
            && collective.check(membership.rank, membership.members.len()).is_ok();
        // SAFETY: the call has just been checked, and the group has one host.
        is_ready && unsafe { attachment.try_short(membership, series, collective) }
    }

    /// Makes a blocking call.
    ///
    /// # Safety
    /// The collective's buffers and operator are valid, for any thread, until this returns.
    pub(crate) unsafe fn run(
        &mut self,
        messenger: &dyn Messenger,
        collective: &Collective<'_>,
        policy: WaitPolicy<'_>,
    ) -> Result<(), Error> {
        let error = self.admit(collective)?;
        let policy = policy.crowded(self.is_crowded());
        let series = self.series(collective);
        let Self { membership, sharing, .. } = self;
        let mut caller = Caller { messenger, membership, series, policy, error };
        let everyone = Team::everyone(&membership.hosts, membership.rank);
        // SAFETY: the call has been checked, an attachment is given only if it can run it, and the caller vouches
        // for the buffers.
        let result = unsafe {
            match sharing.attachment_for(collective) {
                Some(attachment) if everyone.is_host => attachment.run(&mut caller, everyone, collective),
                _ => run_stages(&mut caller, sharing, collective),
            }
        };
        caller.conclude(result)
    }

    /// Counts a non-blocking call, and gives its number and its steps.
    ///
    /// # Safety
    /// The collective's buffers and operator are valid, for any thread, until the schedule's run has ended.
    pub(crate) unsafe fn schedule(&mut self, collective: &Collective<'_>) -> Result<(u64, Schedule), Error> {
        if collective.operator().is_some_and(|operator| operator.needs_calling_thread()) {
            return Err(Error::InvalidArgument("only a blocking call can keep its operator on the calling thread"));
        }
        let truncation = self.admit(collective)?;
        self.calls += 1;
        // SAFETY: the schedule gets only the collective's buffers and operator, and scratch memory that it keeps.
        let mut schedule = unsafe { Schedule::new(self.membership.agreement) };
        schedule.truncation = truncation;
        let mut scratch = Vec::new();
        let Ok(()) =
            each_stage::<Infallible>(&self.membership.hosts, self.rank(), collective, &mut scratch, |team, stage| {
                algorithms::write(&mut schedule, team, stage);
                Ok(())
            });
        schedule.scratch.append(&mut scratch);
        Ok((self.calls, schedule))
    }

    /// Works out a collective once, for [`Access::start_plan`](crate::raw::Access::start_plan) to run any number of
    /// times. Making a plan counts as a call on the group. Starting one does not, so members may start theirs in any order.
    ///
    /// # Safety
    /// The collective's buffers and operator are valid whenever the plan runs.
    pub unsafe fn plan(&mut self, collective: &Collective<'_>) -> Result<Plan, Error> {
        // SAFETY: the schedule itself is never run, and the caller vouches for the runs that borrow it.
        let (call, schedule) = unsafe { self.schedule(collective) }?;
        Ok(Plan { membership: Arc::clone(&self.membership), call, schedule })
    }
}

/// A collective that can be started again and again.
pub struct Plan {
    membership: Arc<Membership>,
    call: u64,
    schedule: Schedule,
}

impl Plan {
    /// Its group, its number among the group's calls, and the steps of one run.
    ///
    /// # Safety
    /// The plan and its buffers are valid, and the plan has no other run, until that run has ended.
    pub(crate) unsafe fn instance(&self) -> ((&Arc<Membership>, u64), Schedule) {
        // SAFETY: the plan owns the schedule.
        ((&self.membership, self.call), unsafe { self.schedule.borrow(&self.schedule.steps) })
    }
}

/// # Safety
/// The collective has been checked, and its buffers and operator are valid.
#[inline(never)]
unsafe fn run_stages(
    caller: &mut Caller<'_, '_>,
    sharing: &mut Sharing,
    collective: &Collective<'_>,
) -> Result<(), Stopped> {
    let membership = caller.membership;
    each_stage(&membership.hosts, membership.rank, collective, &mut Vec::new(), |team, stage| {
        if team.is_host {
            sharing.set_up(caller, team)?;
        }
        // SAFETY: a stage stays within the call's buffers and its scratch memory, which outlives the stages.
        unsafe {
            match sharing.attachment_for(stage) {
                Some(attachment) if team.is_host => attachment.run(caller, team, stage),
                _ => caller.run_by_messages(team, stage),
            }
        }
    })
}

impl fmt::Debug for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Group(rank {} of {})", self.rank(), self.size())
    }
}
