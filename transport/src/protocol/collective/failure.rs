//! How a group fails.
//!
//! A member that waits on a dead one finds out from the pool. It passes its verdict on, as does everyone who hears it,
//! so that the calls end also at members that never talk to the dead one.

use std::sync::Arc;
use std::time::Duration;

use dapl_core::engine::Adapter;

use super::pieces::{Channel, Mail, Outgoing};
use crate::collective::roster::{Roster, Verdict};
use crate::collective::schedule::Step;
use crate::protocol::{Protocol, Work};
use crate::raw::{EndpointId, Sink};
use crate::{Error, FailureKind, MemberFailure, MemberFailureKind};

/// How long a failed call waits for peers to let go of its buffers, before it breaks their connections.
const GRACE: Duration = Duration::from_secs(2);

impl<S: Sink> Protocol<S> {
    /// Fails a group that has not failed yet. There is no `cause` for a verdict that another member reached.
    pub fn fail_group(&mut self, adapter: &mut Adapter, roster: &Roster, verdict: Verdict, cause: Option<&str>) {
        if roster.failure.get().is_some() {
            return;
        }
        let (member, size) = (verdict.member as usize % roster.members.len(), roster.members.len());
        let peer = roster.members[member];
        let name = self.peers[peer.index as usize].name.to_string();
        let cause = cause.unwrap_or("another member found so").into();
        let error = Error::Member(Arc::new(MemberFailure { member, peer, kind: verdict.kind, name, cause }));
        tracing::debug!("{error}");
        self.collectives.verdicts.insert(roster.key(), verdict);

        // Those at every power of two keep the news spreading. Those connected or called on might otherwise see this
        // member leave, and blame it.
        let is_near = |rank: usize| {
            [rank + size - roster.rank, roster.rank + size - rank]
                .map(|way| way % size)
                .into_iter()
                .any(usize::is_power_of_two)
        };
        let is_connected = |rank: usize| self.peers[roster.members[rank].index as usize].tie.ep().is_some();
        let mut told: Vec<_> = (0..size).map(|rank| is_near(rank) || is_connected(rank)).collect();
        for (_, run) in self.collectives.runs.iter().filter(|(_, run)| run.roster.key() == roster.key()) {
            for step in &run.schedule.steps {
                if let Step::Send { to: rank, .. } | Step::Receive { from: rank, .. } = *step {
                    told[rank as usize] = true;
                }
            }
        }
        self.stop_group(adapter, roster, verdict, error);
        for rank in (0..size).filter(|&rank| told[rank] && rank != roster.rank) {
            let peer = roster.members[rank].index;
            let is_gone = rank == member
                && verdict.kind == MemberFailureKind::Lost
                && self.peers[peer as usize].open_ep().is_none();
            if !is_gone && self.peers[peer as usize].check_reachable().is_ok() {
                self.send_or_hold(adapter, peer, Outgoing::Verdict { group: roster.name, verdict });
            }
        }
    }

    /// Has the group's runs end with `error`, as soon as their buffers are free.
    fn stop_group(&mut self, adapter: &mut Adapter, roster: &Roster, verdict: Verdict, error: Error) {
        let deadline = Some(adapter.now() + GRACE);
        let stopped: Vec<_> = self.runs_where(|run| run.key() == roster.key());
        for &index in &stopped {
            let run = &mut self.collectives.runs[index];
            run.result.get_or_insert(Err(error.clone()));
            run.deadline = deadline;
            self.make_due(index);
            self.set_deadline_alarm(adapter, deadline);
        }
        for channel in self.peers.iter_mut().filter_map(|(_, peer)| peer.pieces.as_mut()) {
            channel.held.retain(|outgoing| match *outgoing {
                Outgoing::Piece { run, .. } if stopped.contains(&run) => {
                    self.collectives.runs[run].transfers -= 1;
                    false
                }
                _ => true,
            });
        }
        self.drop_mail(roster.key());
        roster.failure.get_or_init(|| (verdict, error));
    }

    fn runs_where(&self, wanted: impl Fn(&Roster) -> bool) -> Vec<usize> {
        self.collectives.runs.iter().filter(|(_, run)| wanted(&run.roster)).map(|(index, _)| index).collect()
    }

    fn drop_mail(&mut self, (serial, group): (u32, u64)) {
        let peers = &self.peers;
        let dropped = self
            .collectives
            .mail
            .extract_if(|key, _| key.group == group && peers[key.peer as usize].handle.serial == serial);
        for (key, queue) in dropped.collect::<Vec<_>>() {
            for mail in queue {
                match mail {
                    Mail::Awaited(receiver) => self.end_transfer(receiver.run),
                    Mail::Early(piece) => self.deliver_piece(key.peer, piece, None),
                }
            }
        }
    }

    pub(in crate::protocol) fn hear_verdict(&mut self, adapter: &mut Adapter, group: (u32, u64), verdict: Verdict) {
        match self.collectives.groups.get(&group).and_then(|roster| roster.upgrade()) {
            Some(roster) => self.fail_group(adapter, &roster, verdict, None),
            None => {
                self.collectives.verdicts.entry(group).or_insert(verdict);
                self.drop_mail(group);
            }
        }
    }

    /// For a member that waits on another without messages: makes sure of learning of that one's death.
    pub fn check_member(&mut self, adapter: &mut Adapter, roster: &Roster, rank: u32) -> Result<(), String> {
        let peer = roster.members[rank as usize];
        let alive = self.peer(peer).map(drop).and_then(|()| self.look_after(adapter, peer.index));
        alive.map_err(|error| cause_of(&error))
    }

    /// As `fail_group`, for a caller from outside a pass.
    pub fn give_group_up(&mut self, adapter: &mut Adapter, roster: &Roster, verdict: Verdict, cause: Option<&str>) {
        self.fail_group(adapter, roster, verdict, cause);
        self.do_chores(adapter);
    }

    pub(in crate::protocol) fn lose_member(&mut self, run: usize, peer: u32, error: &Error) {
        self.note_trouble(run, peer, MemberFailureKind::Lost, cause_of(error));
    }

    pub(super) fn note_mismatch(&mut self, run: usize, peer: u32, cause: String) {
        self.note_trouble(run, peer, MemberFailureKind::Mismatch, cause);
    }

    fn note_trouble(&mut self, index: usize, peer: u32, kind: MemberFailureKind, cause: String) {
        let run = &mut self.collectives.runs[index];
        let member = run.roster.members.iter().position(|member| member.index == peer).unwrap_or_default();
        run.trouble.get_or_insert((Verdict::new(member, kind), cause));
        self.make_due(index);
    }

    /// A peer's connection has ended. Only the runs that wait on it fail: it may have done its part in the others.
    pub(in crate::protocol) fn abandon_pieces(&mut self, adapter: &mut Adapter, peer: u32, error: &Error) {
        let channel = self.peers[peer as usize].pieces.take().unwrap_or_default();
        let held = channel
            .held
            .iter()
            .filter_map(|outgoing| if let Outgoing::Piece { run, .. } = *outgoing { Some(run) } else { None });
        let mut runs: Vec<_> = held.chain(channel.landing.and_then(|(_, run)| run)).collect();
        let awaited = self.collectives.mail.extract_if(|key, queue| key.peer == peer && Mail::is_awaited(queue));
        for mail in awaited.flat_map(|(_, queue)| queue) {
            if let Mail::Awaited(receiver) = mail {
                runs.push(receiver.run);
            }
        }
        runs.into_iter().for_each(|run| self.abandon_piece(run, peer, error));
        if !self.collectives.due.is_empty() {
            // This may be outside a pass, and then nothing else would do the chore.
            adapter.wake_at(adapter.now());
        }
    }

    pub(in crate::protocol) fn abandon_piece(&mut self, run: usize, peer: u32, error: &Error) {
        self.lose_member(run, peer, error);
        self.end_transfer(run);
    }

    pub(super) fn set_deadline_alarm(&mut self, adapter: &mut Adapter, deadline: Option<Duration>) {
        if let Some(time) = deadline.filter(|&time| self.collectives.alarm.is_none_or(|alarm| time < alarm)) {
            self.collectives.alarm = deadline;
            adapter.wake_at(time);
        }
    }

    pub(in crate::protocol) fn expire_runs(&mut self, adapter: &mut Adapter) {
        let now = adapter.now();
        if self.collectives.alarm.take_if(|alarm| *alarm <= now).is_none() {
            return;
        }
        for index in self.runs_where(|_| true) {
            let run = &mut self.collectives.runs[index];
            if run.deadline.take_if(|deadline| *deadline <= now).is_none() {
                continue;
            }
            if run.result.is_none() {
                run.result = Some(Err(Error::TimedOut));
                let roster = Arc::clone(&run.roster);
                self.fail_group(adapter, &roster, roster.timed_out(), Some(Roster::TIMED_OUT));
            } else {
                self.reclaim_buffers(adapter, index);
            }
        }
        let next = self.collectives.runs.iter().filter_map(|(_, run)| run.deadline).min();
        self.set_deadline_alarm(adapter, next);
    }

    /// A peer that is stopped never lets go by itself.
    fn reclaim_buffers(&mut self, adapter: &mut Adapter, run: usize) {
        let offers = self
            .operations
            .iter()
            .filter(|(_, operation)| matches!(operation.work, Work::Piece(Some(of)) if of == run));
        let is_landing = |channel: &Channel| channel.landing.is_some_and(|(_, into)| into == Some(run));
        let landings = self.peers.iter().filter(|(_, peer)| peer.pieces.as_deref().is_some_and(is_landing));
        let holders = offers.map(|(_, operation)| operation.peer).chain(landings.map(|(peer, _)| peer as u32));
        for peer in holders.collect::<foldhash::HashSet<_>>() {
            self.fail(adapter, peer, FailureKind::Broken, "it held on to the buffer of a collective that had failed");
        }
    }

    /// Fails the groups of an endpoint that is closing. Their other members hear of it only if a call is unfinished.
    pub(in crate::protocol) fn close_groups(&mut self, adapter: &mut Adapter, id: EndpointId) {
        let closed = self.collectives.groups.extract_if(|(serial, _), _| *serial == id.serial);
        for roster in closed.filter_map(|(_, roster)| roster.upgrade()).collect::<Vec<_>>() {
            let verdict = Verdict::new(roster.rank, MemberFailureKind::Lost);
            let mut unfinished = false;
            for (_, run) in self.collectives.runs.iter_mut().filter(|(_, run)| run.roster.key() == roster.key()) {
                unfinished |= run.result.is_none();
                run.result.get_or_insert(Err(Error::Closed));
            }
            if unfinished {
                self.fail_group(adapter, &roster, verdict, Some("it closed its endpoint"));
            } else {
                roster.failure.get_or_init(|| (verdict, Error::Closed));
            }
        }
    }

    /// For an endpoint whose peers have all been abandoned and removed.
    pub(in crate::protocol) fn forget_groups(&mut self, adapter: &mut Adapter, id: EndpointId) {
        self.collectives.mail.retain(|key, _| self.peers.contains(key.peer as usize));
        self.collectives.verdicts.retain(|(serial, _), _| *serial != id.serial);
        self.advance_due_runs(adapter);
    }
}

fn cause_of(error: &Error) -> String {
    if let Error::Peer(failure) = error { failure.cause.clone() } else { error.to_string() }
}
