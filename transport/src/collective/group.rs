//! A member's handle on its group, and the way of one call through its stages.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use dapl_core::engine::WaitPolicy;

use super::caller::{Caller, Messenger, Stopped};
use super::kept::{Kept, Work};
use super::membership::{Dissent, Membership};
use super::schedule::Schedule;
use super::shm::{Attachment, Begun, Task, Turn};
use super::stages::{Team, each_stage};
use super::{Agreement, Collective, sharing};
use crate::types::{Error, Peer};

/// Endpoints that make collective calls together: the same calls, in the same order, and each blocking at all or at none.
///
/// Dropping it is local and never blocks. Calls that were started carry on, and slower members finish theirs.
pub struct Group {
    pub(crate) membership: Arc<Membership>,
    /// How many non-blocking calls and plans have been made.
    calls: u64,
    sharing: Sharing,
    dissent: Option<Box<Dissent>>,
}

/// Whether the members on this host have a segment.
#[expect(clippy::large_enum_variant, reason = "a box would cost every short call a load")]
enum Sharing {
    /// The first blocking call will try to make one. Until then, other calls go by messages.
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
        let Sharing::Shared(attachment) = &self.sharing else { return 0 };
        attachment.bytes_posted() + self.membership.bytes_of_tasks.load(Relaxed)
    }

    /// What its latest blocking call has found, if that is the first on this host to find any.
    #[inline(always)]
    pub fn take_dissent(&mut self) -> Option<Box<Dissent>> {
        self.dissent.take()
    }

    pub(crate) fn new(membership: Arc<Membership>) -> Self {
        Self { membership, calls: 0, sharing: Sharing::Untried, dissent: None }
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
        Self { membership, calls: 0, sharing: attachment.map_or(Sharing::Unshared, Sharing::Shared), dissent: None }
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
        let mut caller =
            Caller { messenger, membership: &self.membership, series: 0, policy, error: None, dissent: None };
        let result = self.sharing.set_up(&mut caller, Team::host(&self.membership.hosts, self.membership.rank));
        caller.conclude(result)
    }

    /// True if the short path has made the call. Otherwise it must be [run](Self::run) next.
    ///
    /// # Safety
    /// The collective's buffers and operator are valid.
    #[inline(always)]
    pub(crate) unsafe fn try_short(&mut self, collective: &Collective<'_>) -> bool {
        let Self { membership, sharing: Sharing::Shared(attachment), .. } = self else { return false };
        let is_ready = membership.hosts.leaders.len() == 1 && membership.failure.get().is_none();
        // SAFETY: the group has one host, and the caller vouches for the buffers.
        is_ready && unsafe { attachment.try_short(membership, collective) }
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
        let series = self.membership.series(collective);
        let Self { membership, sharing, .. } = self;
        let mut caller = Caller { messenger, membership, series, policy, error, dissent: None };
        let is_one_host = membership.hosts.leaders.len() == 1;
        // SAFETY: the call has been checked, an attachment is given only if it can run it, and the caller vouches
        // for the buffers.
        let result = unsafe {
            match sharing.attachment_for(collective) {
                Some(attachment) if is_one_host => attachment.run(&mut caller, collective),
                _ => run_stages(&mut caller, sharing, collective),
            }
        };
        self.dissent = caller.dissent.take();
        caller.conclude(result)
    }

    /// Checks and counts a call that does not block. Gives the error that it is to end with, as `admit` does.
    #[inline(always)]
    fn admit_started(&mut self, collective: &Collective<'_>) -> Result<Option<Error>, Error> {
        if collective.operator().is_some_and(|operator| operator.needs_calling_thread()) {
            return Err(Error::InvalidArgument("only a blocking call can keep its operator on the calling thread"));
        }
        let truncation = self.admit(collective)?;
        self.calls += 1;
        Ok(truncation)
    }

    /// Counts a non-blocking call, and gives what carries it out and the error that it is to end with.
    ///
    /// # Safety
    /// The collective's buffers and operator are valid, for any thread, until that has ended.
    #[inline(always)]
    pub(crate) unsafe fn start<'a>(
        &'a mut self,
        collective: &'a Collective<'a>,
    ) -> Result<(Start<'a>, Option<Error>), Error> {
        let truncation = self.admit_started(collective)?;
        let (membership, turn) = (&self.membership, Turn { call: self.calls, start: None });
        // SAFETY: the call has been checked, an attachment is given only if it can run it, and the caller vouches
        // for the buffers.
        let start = unsafe {
            match self.sharing.attachment_for(collective) {
                Some(attachment) if membership.hosts.leaders.len() == 1 => {
                    Start::Begun(attachment.begin(membership, turn, collective))
                }
                attachment => match Work::in_stages(membership, collective, attachment.as_deref()) {
                    Work::Messages(schedule) => Start::Run { membership, call: turn.call, schedule },
                    Work::Parts(attachment, parts) => Start::Task(attachment.task_of_parts(membership, turn, parts)),
                },
            }
        };
        Ok((start, truncation))
    }

    /// Works out a collective once, for [`Access::start_plan`](crate::raw::Access::start_plan) to run any number of
    /// times. Making a plan counts as a call on the group. Starting one does not, so members may start theirs in any order.
    ///
    /// # Safety
    /// The collective's buffers and operator are valid whenever the plan runs.
    pub unsafe fn plan(&mut self, collective: &Collective<'_>) -> Result<Plan, Error> {
        let truncation = self.admit_started(collective)?;
        let membership = Arc::clone(&self.membership);
        let work = match self.sharing.attachment_for(collective) {
            Some(attachment) if membership.hosts.leaders.len() == 1 => {
                Planned::OnOneHost(Box::new((attachment.duplicate(), Kept::new(collective))))
            }
            // SAFETY: the call has been checked, and the caller vouches for the runs.
            attachment => Planned::InStages(unsafe { Work::in_stages(&membership, collective, attachment.as_deref()) }),
        };
        Ok(Plan { membership, call: self.calls, work, truncation, starts: AtomicU64::new(0) })
    }
}

/// A non-blocking call, ready for its domain.
pub(crate) enum Start<'a> {
    Run { membership: &'a Arc<Membership>, call: u64, schedule: Schedule },
    Begun(Begun<'a>),
    Task(Box<Task>),
}

enum Planned {
    OnOneHost(Box<(Attachment, Kept)>),
    InStages(Work),
}

/// A collective that can be started again and again.
pub struct Plan {
    membership: Arc<Membership>,
    call: u64,
    work: Planned,
    truncation: Option<Error>,
    starts: AtomicU64,
}

impl Plan {
    /// Counts a run, and gives what carries it out.
    ///
    /// # Safety
    /// The plan and its buffers are valid, and the plan has no other run, until that has ended.
    #[inline(always)]
    pub(crate) unsafe fn start(&self) -> (Start<'_>, Option<Error>) {
        let Self { membership, call, .. } = self;
        let turn = Turn { call: *call, start: Some(self.starts.load(Relaxed)) };
        self.starts.store(self.starts.load(Relaxed) + 1, Relaxed);
        // SAFETY: the plan owns the work, and the caller vouches for the plan.
        let start = unsafe {
            match &self.work {
                Planned::OnOneHost(kept) => Start::Begun(kept.0.begin(membership, turn, kept.1.get())),
                Planned::InStages(Work::Messages(schedule)) => {
                    Start::Run { membership, call: *call, schedule: schedule.borrow(&schedule.steps) }
                }
                Planned::InStages(Work::Parts(attachment, parts)) => {
                    Start::Task(attachment.task_of_parts(membership, turn, Arc::clone(parts)))
                }
            }
        };
        (start, self.truncation.clone())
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
                Some(attachment) if team.is_host => attachment.run(caller, stage),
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
