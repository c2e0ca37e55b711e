//! Blocking collectives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::group::Sharing;
use super::{Access, Collective, Domain, Group, Sink};
use crate::collective::algorithms;
use crate::collective::patience::{Next, Patience};
use crate::collective::roster::{Hosts, Roster, Verdict};
use crate::collective::schedule::{Schedule, Scratch};
use crate::collective::shared::{Board, Session, Stopped, Vigil};
use crate::collective::stages::{Team, each_stage};
use crate::types::{Error, MemberFailureKind};

/// The polls between two thoughts of doing something else.
const POLLS: usize = 32;

/// One blocking call.
pub(super) struct Caller<'a, 'i, S: Sink> {
    pub domain: &'a Domain<S>,
    pub roster: &'a Arc<Roster>,
    /// The ranks on this host.
    pub mates: &'a [u32],
    call: u64,
    patience: Patience<'i>,
}

impl<S: Sink> Domain<S> {
    /// Makes a collective call, and returns when this member's part is over. Threads may call on different groups at once.
    ///
    /// Within a host it runs in shared memory, and there a call that does not wait long takes no lock and allocates
    /// nothing. A wait of more than some microseconds calls `idle`, outside the lock and at least every millisecond.
    ///
    /// # Errors
    ///
    /// After [`Error::InvalidArgument`] nothing has happened. Any other error fails the group for good, at every member:
    /// [`Error::TimedOut`] once the call has waited for `timeout`, and [`Error::Member`] for what another member did.
    ///
    /// # Safety
    /// The group is this domain's. Until this returns, any thread may read the collective's input, write its output and
    /// call its operator, and nothing else writes to either buffer or reads the output.
    #[inline]
    pub unsafe fn collective(
        &self,
        group: &mut Group,
        collective: &Collective<'_>,
        timeout: Option<Duration>,
        idle: Option<&mut dyn FnMut()>,
    ) -> Result<(), Error> {
        assert!(!self.is_inherited(), "a forked child cannot use its parent's Hawser objects");
        group.admit(collective)?;
        let Group { roster, hosts, calls, sharing } = group;
        let patience = Patience::new(timeout, idle);
        let mut caller = Caller { domain: self, roster, mates: &hosts.mates, call: *calls, patience };
        let result = match sharing.board_for(collective) {
            Some(board) if hosts.leaders.len() == 1 => caller.share(board, collective),
            _ => caller.run_stages(hosts, sharing, collective),
        };
        result.map_err(|error| if caller.patience.expired { Error::TimedOut } else { error })
    }
}

impl Sharing {
    #[inline(always)]
    fn board_for(&mut self, collective: &Collective<'_>) -> Option<&mut Board> {
        let Self::Shared(board) = self else { return None };
        collective.operator().is_none_or(|operator| board.fits(operator)).then_some(board)
    }
}

impl<S: Sink> Caller<'_, '_, S> {
    #[inline(never)]
    fn run_stages(&mut self, hosts: &Hosts, sharing: &mut Sharing, collective: &Collective<'_>) -> Result<(), Error> {
        each_stage(hosts, self.roster.rank, collective, &mut Scratch::default(), |team, stage| {
            if team.is_host && matches!(sharing, Sharing::Untried) {
                *sharing = self.set_up_segment(team)?.map_or(Sharing::Unshared, Sharing::Shared);
            }
            match sharing.board_for(stage) {
                Some(board) if team.is_host => self.share(board, stage),
                _ => self.exchange(team, stage),
            }
        })
    }

    fn share(&mut self, board: &mut Board, collective: &Collective<'_>) -> Result<(), Error> {
        // SAFETY: the stages of a checked call are sound if its buffers are, and the operator fits.
        let result = unsafe { Session::new(board, self).run(collective) };
        result.or_else(|Stopped| self.roster.check().and(Err(Error::Closed)))
    }

    /// Runs a stage by messages.
    pub fn exchange(&mut self, team: Team<'_>, collective: &Collective<'_>) -> Result<(), Error> {
        let mut schedule = Schedule::default();
        algorithms::write(&mut schedule, team, collective);
        let call = (self.roster, self.call);
        let run = self
            .domain
            .with(|access| access.post(|worker, adapter| worker.start_run(adapter, call, schedule, None, None)))?;
        let (mut since, mut next) = (None, Next::Poll);
        loop {
            let ask = |access: &mut Access<'_, S>| access.0.handler.take_result(run);
            let result = match next {
                Next::Poll => (0..POLLS).find_map(|_| self.domain.poll(ask)),
                Next::Glance => self.domain.poll(ask),
                Next::Sleep(limit) => self.domain.sleep(limit, ask).or_else(|| self.domain.with(ask)),
                Next::GiveUp => {
                    self.give_up(self.roster.timed_out(), Some(Roster::TIMED_OUT));
                    None
                }
            };
            if let Some(result) = result {
                return result;
            }
            next = self.patience.next(&mut since);
        }
    }

    fn give_up(&self, verdict: Verdict, cause: Option<&str>) {
        self.domain
            .with(|access| access.post(|worker, adapter| worker.give_group_up(adapter, self.roster, verdict, cause)));
    }
}

impl<S: Sink> Vigil for Caller<'_, '_, S> {
    fn next(&mut self, since: &mut Option<Instant>) -> Next {
        self.patience.next(since)
    }

    fn verdict(&mut self, posted: Option<Verdict>) -> Option<Verdict> {
        posted.inspect(|&verdict| self.give_up(verdict, None));
        self.roster.failure.get().map(|(verdict, _)| *verdict)
    }

    fn check_on(&mut self, member: usize, excused: &dyn Fn() -> bool) {
        let rank = self.mates[member];
        let alive =
            self.domain.with(|access| access.post(|worker, adapter| worker.check_member(adapter, self.roster, rank)));
        if let Some(cause) = alive.err().filter(|_| !excused()) {
            self.give_up(Verdict::new(rank as usize, MemberFailureKind::Lost), Some(&cause));
        }
    }

    fn time_out(&mut self) {
        self.give_up(self.roster.timed_out(), Some(Roster::TIMED_OUT));
    }

    fn blame_for_mismatch(&mut self, member: usize, cause: &str) {
        let verdict = Verdict::new(self.mates[member] as usize, MemberFailureKind::Mismatch);
        self.give_up(verdict, Some(cause));
    }
}
