//! One blocking call: how it waits, how it reaches its domain, and how it ends.

use std::sync::Arc;

use dapl_core::engine::{Condition, SegmentFile, SharedSegment, WaitPolicy};

use super::membership::{Dissent, Fault, Membership};
use super::schedule::{Schedule, Step};
use super::stages::Team;
use super::{Collective, algorithms};
use crate::reduce::Operator;
use crate::types::{Error, Peer};

/// What a call needs of its domain. No method waits.
pub(crate) trait Runner {
    /// Starts a run, and gives its number. Pieces match those of other members' runs with the same `tag`.
    fn start(&self, membership: &Arc<Membership>, tag: u64, schedule: Schedule) -> Result<usize, Error>;

    /// The result of a run, once it has ended.
    fn take_result(&self, run: usize) -> Option<Result<(), Error>>;

    /// The length of a piece that has come from member `rank` before its receive.
    fn probe(&self, membership: &Membership, rank: u32, tag: u64) -> Option<usize>;

    /// Makes sure of learning of a member's death, and gives the cause if it is known.
    fn check_member(&self, membership: &Membership, rank: u32) -> Result<(), String>;

    /// There is no `cause` for a fault that another member found.
    fn fail_group(&self, membership: &Membership, fault: Fault, cause: Option<&str>);
}

/// What else a blocking call needs. Each method takes the domain's lock.
pub(crate) trait Messenger: Runner {
    /// Makes one pass over the links. True if anything happened.
    fn progress(&self) -> bool;

    /// `None` if the time runs out before the run has ended.
    fn finish(&self, run: usize, policy: &mut WaitPolicy<'_>) -> Option<Result<(), Error>>;

    /// Gives the key to send after it.
    fn pass_segment(&self, to: Peer, file: &SegmentFile) -> Result<u64, Error>;

    fn attach_segment(&self, from: Peer, key: u64, len: usize) -> Result<SharedSegment, Error>;
}

/// The call cannot go on. Its [`Caller`] knows why.
pub(crate) struct Stopped;

pub(crate) struct Caller<'a, 'p> {
    pub messenger: &'a dyn Messenger,
    pub membership: &'a Arc<Membership>,
    /// Blocking calls of one series match in order, whatever calls of other series come between.
    pub series: usize,
    pub policy: WaitPolicy<'p>,
    /// What the call ends with, if that is not its group's failure: a timeout, or a block that was too long.
    pub error: Option<Error>,
    pub dissent: Option<Box<Dissent>>,
}

impl Caller<'_, '_> {
    #[inline(always)]
    pub fn conclude(self, result: Result<(), Stopped>) -> Result<(), Error> {
        match (result, self.error) {
            (Ok(()), None) => Ok(()),
            (Ok(()), Some(error)) | (Err(Stopped), Some(error @ Error::TimedOut)) => Err(error),
            (Err(Stopped), _) => self.membership.check().and(Err(Error::Closed)),
        }
    }

    #[inline(always)]
    pub fn wait<T>(&mut self, condition: &mut impl Condition<Output = Result<T, Stopped>>) -> Result<T, Stopped> {
        self.policy.wait(condition).unwrap_or_else(|| Err(self.time_out()))
    }

    #[cold]
    fn time_out(&mut self) -> Stopped {
        self.error = Some(Error::TimedOut);
        self.messenger.fail_group(self.membership, self.membership.timed_out(), Some(Membership::TIMED_OUT));
        Stopped
    }

    /// Runs a stage by messages.
    ///
    /// # Safety
    /// The collective has been checked, and its buffers and operator are valid.
    pub unsafe fn run_by_messages(&mut self, team: Team<'_>, collective: &Collective<'_>) -> Result<(), Stopped> {
        // SAFETY: the schedule gets only the collective's buffers and operator, and its run ends before this returns.
        let mut schedule = unsafe { Schedule::new(self.membership.agreement) };
        algorithms::write(&mut schedule, team, collective);
        let Some(operator) = schedule.operator.filter(Operator::needs_calling_thread) else {
            let run = self.start(self.tag(), schedule)?;
            return self.finish(run);
        };
        // No algorithm combines while a transfer is under way, so each stretch between two such steps can be a run.
        for stretch in schedule.steps.split_inclusive(|step| matches!(step, Step::Combine { .. })) {
            let (transfers, combine) = match stretch {
                [transfers @ .., Step::Combine { left, right, to }] => (transfers, Some((left, right, to))),
                transfers => (transfers, None),
            };
            // SAFETY: the schedule outlives this loop, in which the run ends.
            let run = self.start(self.tag(), unsafe { schedule.borrow(transfers) })?;
            self.finish(run)?;
            if let Some((&left, &right, to)) = combine {
                // SAFETY: all three are the schedule's own memory or the call's, and are equal or apart.
                unsafe { operator.apply(to.address(), left, right, to.len) };
            }
        }
        Ok(())
    }

    /// The tag of its messages. Those of a non-blocking call have its number, which never gets so high.
    fn tag(&self) -> u64 {
        1 << 63 | self.series as u64
    }

    /// It fails only if the group has.
    fn start(&self, tag: u64, schedule: Schedule) -> Result<usize, Stopped> {
        self.messenger.start(self.membership, tag, schedule).map_err(|_| Stopped)
    }

    /// Returns only once the run has let go of its buffers, even after a timeout.
    pub fn finish(&mut self, run: usize) -> Result<(), Stopped> {
        loop {
            match self.messenger.finish(run, &mut self.policy) {
                Some(Ok(())) => return Ok(()),
                Some(Err(error @ Error::Truncated { .. })) => {
                    self.error.get_or_insert(error);
                    return Ok(());
                }
                Some(Err(_)) => return Err(Stopped),
                None => {
                    self.time_out();
                    self.policy = WaitPolicy::until(None);
                }
            }
        }
    }
}
