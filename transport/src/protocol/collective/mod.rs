//! Runs the schedules of collectives.
//!
//! Their messages, *pieces*, have kinds and a matching table of their own, so no receive of the user's can take one.

mod failure;
mod pieces;

use std::collections::VecDeque;
use std::ptr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dapl_core::engine::{Adapter, SegmentFile, SharedSegment};
use foldhash::{HashMap, HashSet};
pub(super) use pieces::Channel;
use pieces::{Key, Mail};
use slab::Slab;

use super::{Chore, Protocol};
use crate::collective::roster::{Hosts, Roster, Verdict};
use crate::collective::schedule::{Schedule, Step};
use crate::raw::{EndpointId, Sink};
use crate::{Error, Peer};

/// A domain's collectives. Groups go by their rosters' keys.
pub(super) struct Collectives<C> {
    /// A group lives as long as its handle or a run does.
    groups: HashMap<(u32, u64), Weak<Roster>>,
    /// Kept whether or not the group exists here, since its members may still send.
    verdicts: HashMap<(u32, u64), Verdict>,
    runs: Slab<Run<C>>,
    /// The runs that may be able to go on.
    due: Vec<usize>,
    mail: HashMap<Key, VecDeque<Mail>>,
    /// The earliest deadline for which a timer is set.
    alarm: Option<Duration>,
}

/// A schedule under way.
struct Run<C> {
    roster: Arc<Roster>,
    /// Its number among the group's calls.
    call: u64,
    schedule: Schedule,
    next: usize,
    /// Its transfers that have begun and not ended.
    transfers: usize,
    /// `None` for a caller that comes for the result.
    context: Option<C>,
    deadline: Option<Duration>,
    /// What it has met, and its group is yet to learn.
    trouble: Option<(Verdict, String)>,
    /// It takes no more steps, and ends with this once its buffers are free.
    result: Option<Result<(), Error>>,
}

impl<C> Default for Collectives<C> {
    fn default() -> Self {
        let (groups, verdicts, runs, due, mail) = Default::default();
        Self { groups, verdicts, runs, due, mail, alarm: None }
    }
}

impl<S: Sink> Protocol<S> {
    pub fn make_group(
        &mut self,
        adapter: &mut Adapter,
        endpoint: EndpointId,
        members: &[Peer],
        id: u64,
    ) -> Result<(Arc<Roster>, Hosts), Error> {
        let me = self.endpoint(endpoint)?.identity;
        let (mut name, mut rank, mut places, mut seen) = (stir(0, id), None, Vec::new(), HashSet::default());
        for (index, &member) in members.iter().enumerate() {
            let peer = self.peer(member).ok().filter(|_| member.serial == endpoint.serial).ok_or(Error::UnknownPeer)?;
            let address = peer.name.address.as_ref().ok_or(Error::UnknownPeer)?;
            if !seen.insert(member) {
                return Err(Error::InvalidArgument("a peer is in the group twice"));
            }
            rank = rank.or((peer.name.identity == me).then_some(index));
            // Members may know a well-known address in different forms, which have only the port in common.
            name = stir(name, address.identity().map_or(address.place().port.into(), |identity| identity.0 as u64));
            places.push(address.identity().and(address.place().adapter.sharing_host()));
        }
        let rank = rank.ok_or(Error::InvalidArgument("a group's members must include the endpoint that makes it"))?;
        let roster = Arc::new(Roster { name, members: members.into(), rank, failure: Default::default() });

        let Collectives { groups, verdicts, .. } = &mut self.collectives;
        if groups.get(&roster.key()).is_some_and(|group| group.strong_count() > 0) {
            return Err(Error::InvalidArgument("a group of these members already has this id"));
        }
        if groups.len() == groups.capacity() {
            groups.retain(|_, group| group.strong_count() > 0);
        }
        groups.insert(roster.key(), Arc::downgrade(&roster));
        if let Some(&verdict) = verdicts.get(&roster.key()) {
            self.fail_group(adapter, &roster, verdict, None);
        }
        Ok((roster, Hosts::new(places.into_iter(), rank)))
    }

    /// Starts a schedule, and returns the number by which a caller with no context asks for the result.
    pub fn start_run(
        &mut self,
        adapter: &mut Adapter,
        (roster, call): (&Arc<Roster>, u64),
        schedule: Schedule,
        timeout: Option<Duration>,
        context: Option<S::Context>,
    ) -> Result<usize, Error> {
        roster.check()?;
        let (roster, deadline) = (Arc::clone(roster), timeout.and_then(|timeout| adapter.now().checked_add(timeout)));
        let run = Run { roster, call, schedule, next: 0, transfers: 0, context, deadline, trouble: None, result: None };
        let run = self.collectives.runs.insert(run);
        self.set_deadline_alarm(adapter, deadline);
        self.take_steps(adapter, run);
        self.do_chores(adapter);
        Ok(run)
    }

    /// The result of a run with no context, once it has ended.
    pub fn take_result(&mut self, run: usize) -> Option<Result<(), Error>> {
        let runs = &mut self.collectives.runs;
        if runs[run].transfers == 0 && runs[run].result.is_some() { runs.remove(run).result } else { None }
    }

    pub fn pass_segment(&mut self, adapter: &mut Adapter, to: Peer, file: &SegmentFile) -> Result<u64, Error> {
        Ok(adapter.pass_segment(self.peer(to)?.open_ep().unwrap_or_default(), file)?)
    }

    pub fn attach_segment(
        &mut self,
        adapter: &mut Adapter,
        from: Peer,
        key: u64,
        len: usize,
    ) -> Result<SharedSegment, Error> {
        Ok(adapter.attach_segment(self.peer(from)?.open_ep().unwrap_or_default(), key, len)?)
    }

    fn make_due(&mut self, run: usize) {
        if self.collectives.due.is_empty() {
            self.chores.push_back(Chore::Collectives);
        }
        self.collectives.due.push(run);
    }

    pub(super) fn end_transfer(&mut self, run: usize) {
        self.collectives.runs[run].transfers -= 1;
        if self.collectives.runs[run].transfers == 0 {
            self.make_due(run);
        }
    }

    pub(super) fn advance_due_runs(&mut self, adapter: &mut Adapter) {
        while let Some(run) = self.collectives.due.pop() {
            self.take_steps(adapter, run);
        }
    }

    /// Takes all the steps that can be taken. It does no harm to a run that cannot go on, or is gone.
    fn take_steps(&mut self, adapter: &mut Adapter, index: usize) {
        while let Some(run) = self.collectives.runs.get_mut(index) {
            if let Some((verdict, cause)) = run.trouble.take() {
                let roster = Arc::clone(&run.roster);
                self.fail_group(adapter, &roster, verdict, Some(&cause));
                continue;
            }
            let step = run.schedule.steps.get(run.next).filter(|_| run.result.is_none());
            run.next += 1;
            match step.copied() {
                None | Some(Step::Wait) if run.transfers > 0 => return run.next -= 1,
                None => {
                    let result = run.result.get_or_insert(Ok(())).clone();
                    if let Some(context) = run.context {
                        self.collectives.runs.remove(index);
                        self.sink.sent(context, result);
                    }
                    return;
                }
                Some(Step::Wait) => {}
                Some(Step::Send { to, span }) => self.send_piece(adapter, index, to, span),
                Some(Step::Receive { from, span }) => self.receive_piece(adapter, index, from, span),
                // SAFETY: a step touches only its schedule's scratch memory and the buffers lent to its call.
                Some(Step::Copy { from, to }) => unsafe { ptr::copy(from, to.start, to.len) },
                Some(Step::Combine { left, right, to }) => {
                    if let Some(operator) = &run.schedule.operator {
                        // SAFETY: as above, and a schedule's operands are the same or apart.
                        unsafe { operator.apply(to.start, left, right, to.len) };
                    }
                }
            }
        }
    }
}

/// Mixes `word` into a name. Every member must get the same, which a hasher does not promise.
fn stir(name: u64, word: u64) -> u64 {
    (name.rotate_left(29) ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
