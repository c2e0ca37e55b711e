//! Groups, and their non-blocking collectives.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Access, Collective, EndpointId, Sink};
use crate::collective::algorithms;
use crate::collective::roster::{Hosts, Roster, Verdict};
use crate::collective::schedule::{Schedule, Scratch};
use crate::collective::shared::Board;
use crate::collective::stages::each_stage;
use crate::types::{Error, MemberFailureKind, Peer};

/// Endpoints that make collective calls together: the same calls, in the same order, and each blocking at all or at none.
///
/// Dropping it is local and never blocks. Calls that were started carry on, and slower members finish theirs.
pub struct Group {
    pub(super) roster: Arc<Roster>,
    pub(super) hosts: Hosts,
    /// How many calls have been made.
    pub(super) calls: u64,
    pub(super) sharing: Sharing,
}

/// Whether the members on this host have a segment.
pub(super) enum Sharing {
    /// There has been no blocking call.
    Untried,
    Shared(Board),
    Unshared,
}

impl Group {
    /// This member's place among the [`members`](Self::members).
    #[inline]
    pub fn rank(&self) -> usize {
        self.roster.rank
    }

    /// How many members it has.
    #[inline]
    pub fn size(&self) -> usize {
        self.roster.members.len()
    }

    /// Its members, by rank.
    pub fn members(&self) -> &[Peer] {
        &self.roster.members
    }

    /// The bytes that this member has written to its host's shared segment.
    pub fn shared_bytes(&self) -> u64 {
        if let Sharing::Shared(board) = &self.sharing { board.posted } else { 0 }
    }

    /// Checks a call, and counts it.
    #[inline(always)]
    pub(super) fn admit(&mut self, collective: &Collective<'_>) -> Result<(), Error> {
        collective.check(self.rank(), self.size())?;
        self.calls += 1;
        self.roster.check()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Group(rank {} of {})", self.rank(), self.size())
    }
}

impl<S: Sink> Access<'_, S> {
    /// Makes a group of inserted peers, in rank order, with the endpoint's own among them. It sends nothing, and other
    /// members may begin calls before this one has made it.
    ///
    /// Every member gives the same members and `id`, which together name the group. So ids need only differ between
    /// groups of the same members, and that of a failed group is never used again with them.
    pub fn group(&mut self, endpoint: EndpointId, members: &[Peer], id: u64) -> Result<Group, Error> {
        let (roster, hosts) = self.post(|worker, adapter| worker.make_group(adapter, endpoint, members, id))?;
        Ok(Group { roster, hosts, calls: 0, sharing: Sharing::Untried })
    }

    /// Fails a group at every member, for one that cannot make the next call. To the others it is lost.
    pub fn abandon_group(&mut self, group: &Group) {
        let verdict = Verdict::new(group.rank(), MemberFailureKind::Lost);
        self.post(|worker, adapter| {
            worker.give_group_up(adapter, &group.roster, verdict, Some("it abandoned the group"))
        });
    }

    /// Starts a collective, which completes through [`Sink::sent`]. Any number may be under way on a group.
    ///
    /// Its errors are those of [`Domain::collective`](super::Domain::collective).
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
        group.admit(collective)?;
        let (mut schedule, mut scratch) = (Schedule::default(), Scratch::default());
        let Ok(()) = each_stage::<Infallible>(&group.hosts, group.rank(), collective, &mut scratch, |team, stage| {
            algorithms::write(&mut schedule, team, stage);
            Ok(())
        });
        schedule.scratch.keep(scratch);
        let call = (&group.roster, group.calls);
        self.post(|worker, adapter| worker.start_run(adapter, call, schedule, timeout, Some(context))).map(drop)
    }
}
