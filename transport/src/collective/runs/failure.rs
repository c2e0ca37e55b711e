//! How a group fails.
//!
//! A member that waits on a dead one finds out from the pool. It passes its fault on, as does everyone who hears it,
//! so that the calls end also at members that never talk to the dead one.

use std::sync::Arc;
use std::time::Duration;

use dapl_core::DtoError;
use dapl_core::engine::Adapter;

use super::pieces::drop_piece;
use super::{Collectives, GroupKey};
use crate::channel::{Body, Channels, Outgoing, Token};
use crate::collective::membership::{Fault, Membership};
use crate::collective::schedule::Step;
use crate::pool::Pool;
use crate::types::{EndpointId, Error, FailureKind, MemberFailure, MemberFailureKind, Peer, PeerIndex};
use crate::wire::Header;

/// How long a failed call waits for peers to let go of its buffers, before it breaks their connections.
const GRACE: Duration = Duration::from_secs(2);

impl Collectives {
    /// Fails a group that has not failed yet. There is no `cause` for a fault that another member reached.
    pub fn fail_group(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        membership: &Membership,
        fault: Fault,
        cause: Option<&str>,
    ) {
        if membership.failure.get().is_some() {
            return;
        }
        let member = fault.member as usize % membership.members.len();
        let peer = membership.members[member];
        let cause = cause.unwrap_or("another member found so").into();
        let failure = MemberFailure { member, peer, kind: fault.kind, name: pool.name(peer.index), cause };
        let error = Error::Member(Arc::new(failure));
        tracing::debug!("{error}");
        self.faults.insert(membership.key(), fault);

        let is_gone = fault.kind == MemberFailureKind::Lost && !pool.channels[peer.index].is_open();
        let to_tell = self.members_to_tell(pool, membership);
        self.stop_runs(adapter, &mut pool.channels, membership, &error);
        self.tasks.is_due |= self.has_tasks();
        membership.failure.get_or_init(|| (fault, error));
        for rank in to_tell.into_iter().filter(|&rank| !(is_gone && rank == member)) {
            let news = Outgoing::empty(Header::GroupFailed { group: membership.name, fault: fault.encode() });
            // A member that cannot be reached needs no telling.
            let _ = pool.send(adapter, membership.members[rank].index, news);
        }
    }

    /// Those at every power of two keep the news spreading. Those that are connected, or have a part in an unfinished
    /// call, might otherwise see this member leave and blame it.
    fn members_to_tell(&self, pool: &Pool, membership: &Membership) -> Vec<usize> {
        let size = membership.members.len();
        let is_near = |rank: usize| {
            let ahead = (rank + size - membership.rank) % size;
            ahead.is_power_of_two() || (size - ahead).is_power_of_two()
        };
        let mut is_told: Vec<_> =
            (0..size).map(|rank| is_near(rank) || pool.has_connection(membership.members[rank].index)).collect();
        for run in self.runs_of(membership) {
            for step in &self.runs[run].schedule.steps {
                if let Step::Send { to: rank, .. } | Step::Receive { from: rank, .. } = *step {
                    is_told[rank as usize] = true;
                }
            }
        }
        (0..size).filter(|&rank| is_told[rank] && rank != membership.rank).collect()
    }

    /// Has the group's runs end with `error`, as soon as their buffers are free.
    fn stop_runs(&mut self, adapter: &mut Adapter, channels: &mut Channels, membership: &Membership, error: &Error) {
        let deadline = Some(adapter.now() + GRACE);
        let stopped = self.runs_of(membership);
        for &index in &stopped {
            let run = &mut self.runs[index];
            run.result.get_or_insert(Err(error.clone()));
            run.deadline = deadline;
            self.due.push(index);
            self.set_timer(adapter, deadline);
        }
        let is_stopped = |token| matches!(token, Token::Collective(run) if stopped.contains(&(run as usize)));
        for member in membership.members.iter() {
            channels.cancel_queued(member.index, is_stopped);
        }
        self.drop_pieces(channels, membership.key());
    }

    fn runs_of(&self, membership: &Membership) -> Vec<usize> {
        self.runs.iter().filter(|(_, run)| run.membership.key() == membership.key()).map(|(index, _)| index).collect()
    }

    /// Ends a failed group's waits for pieces, and drops its early ones.
    fn drop_pieces(&mut self, channels: &mut Channels, (serial, group): GroupKey) {
        let is_ours = |source: Option<Peer>| source.is_some_and(|source| source.serial == serial);
        for receive in self.posted.extract(|pattern| pattern.space.0 == group && is_ours(pattern.source)) {
            self.end_transfer(receive.run);
        }
        let early =
            self.early.extract(|piece, _| piece.space.0 == group && channels[piece.source].peer().serial == serial);
        for (piece, body) in early {
            drop_piece(channels, piece.source, Body::Stored(body));
        }
    }

    /// Another member says that a group has failed.
    #[cold]
    pub fn fault_arrived(&mut self, from: Peer, group: u64, fault: u64) -> Result<(), DtoError> {
        self.arrived_faults.push(((from.serial, group), Fault::decode(fault).ok_or(DtoError::BadResponse)?));
        Ok(())
    }

    pub(super) fn adopt_fault(&mut self, adapter: &mut Adapter, pool: &mut Pool, group: GroupKey, fault: Fault) {
        match self.groups.get(&group).and_then(|membership| membership.upgrade()) {
            Some(membership) => self.fail_group(adapter, pool, &membership, fault, None),
            None => {
                self.faults.entry(group).or_insert(fault);
                self.drop_pieces(&mut pool.channels, group);
            }
        }
    }

    pub(super) fn lose_member(&mut self, run: usize, peer: PeerIndex, error: &Error) {
        self.note_failure(run, peer, MemberFailureKind::Lost, error.cause());
    }

    pub(super) fn note_failure(&mut self, index: usize, peer: PeerIndex, kind: MemberFailureKind, cause: String) {
        let run = &mut self.runs[index];
        let member = run.membership.members.iter().position(|member| member.index == peer).unwrap_or_default();
        run.failure.get_or_insert((Fault::new(member, kind), cause));
        self.due.push(index);
    }

    /// A peer's channel has been reset. Only the runs that wait on it fail: it may have done its part in the others.
    pub fn fail_receives(&mut self, peer: PeerIndex, error: &Error) {
        for receive in self.posted.extract(|pattern| pattern.source.is_some_and(|source| source.index == peer)) {
            self.lose_member(receive.run, peer, error);
            self.end_transfer(receive.run);
        }
    }

    pub(super) fn set_timer(&mut self, adapter: &mut Adapter, deadline: Option<Duration>) {
        if let Some(time) = deadline.filter(|&time| self.timer.is_none_or(|timer| time < timer)) {
            self.timer = deadline;
            adapter.wake_at(time);
        }
    }

    /// Fails the runs whose deadlines have passed, and takes back the buffers of those that failed a while ago.
    pub fn expire_runs(&mut self, adapter: &mut Adapter, pool: &mut Pool) {
        let now = adapter.now();
        if self.timer.take_if(|timer| *timer <= now).is_none() {
            return;
        }
        for index in self.runs.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            let run = &mut self.runs[index];
            if run.deadline.take_if(|deadline| *deadline <= now).is_none() {
                continue;
            }
            if run.result.is_none() {
                run.result = Some(Err(Error::TimedOut));
                let membership = Arc::clone(&run.membership);
                self.fail_group(adapter, pool, &membership, membership.timed_out(), Some(Membership::TIMED_OUT));
                continue;
            }
            // A peer that is stopped never lets go by itself.
            for peer in pool.channels.peers_holding(Token::Collective(index as u32)) {
                pool.fail(
                    adapter,
                    peer,
                    FailureKind::Broken,
                    "it held on to the buffer of a collective that had failed",
                );
            }
        }
        let next = self.runs.iter().filter_map(|(_, run)| run.deadline).min();
        self.set_timer(adapter, next);
    }

    /// Fails the groups of an endpoint that is closing. Their other members hear of it only if a call is unfinished.
    pub fn close_groups(&mut self, adapter: &mut Adapter, pool: &mut Pool, endpoint: EndpointId) {
        let closed = self.groups.extract_if(|(serial, _), _| *serial == endpoint.serial);
        for membership in closed.filter_map(|(_, membership)| membership.upgrade()).collect::<Vec<_>>() {
            let fault = Fault::new(membership.rank, MemberFailureKind::Lost);
            let mut is_unfinished = self.tasks.set_error(&membership, &Error::Closed);
            for run in self.runs_of(&membership) {
                is_unfinished |= self.runs[run].result.is_none();
                self.runs[run].result.get_or_insert(Err(Error::Closed));
            }
            if is_unfinished {
                self.fail_group(adapter, pool, &membership, fault, Some("it closed its endpoint"));
            } else {
                membership.failure.get_or_init(|| (fault, Error::Closed));
            }
        }
    }

    /// Forgets what is left of an endpoint whose channels have been reset.
    pub fn remove_endpoint(&mut self, channels: &Channels, endpoint: EndpointId) {
        self.early.extract(|piece, _| channels[piece.source].endpoint() == endpoint);
        self.faults.retain(|(serial, _), _| *serial != endpoint.serial);
    }
}
