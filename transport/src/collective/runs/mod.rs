//! Runs the schedules of collectives, over the channels.
//!
//! Their frames, *pieces*, are matched in queues of their own, so that no receive of the user's can take one.

mod failure;
mod pieces;
mod tasks;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dapl_core::engine::Adapter;
use foldhash::HashMap;
use pieces::PieceReceive;
use slab::Slab;
use tasks::Tasks;

use super::membership::{Fault, Membership};
use super::schedule::{Schedule, Step};
use crate::channel::StoredBody;
use crate::matching::{Early, Posted};
use crate::pool::Pool;
use crate::types::Error;

/// An endpoint's serial number and a group's name, as [`Membership::key`] gives them.
type GroupKey = (u32, u64);

/// The groups of one domain, and their unfinished calls.
#[derive(Default)]
pub(crate) struct Collectives {
    /// A group lives as long as its handle or a run does.
    groups: HashMap<GroupKey, Weak<Membership>>,
    /// Kept whether or not the group exists here, since its members may still send.
    faults: HashMap<GroupKey, Fault>,
    /// Faults that have arrived in this pass, and cannot be passed on before its end.
    arrived_faults: Vec<(GroupKey, Fault)>,
    /// A run's key is the number in its tokens.
    runs: Slab<Run>,
    /// The runs that may be able to go on.
    due: Vec<usize>,
    /// The callers' numbers of the runs that have ended.
    ended: VecDeque<(u32, Result<(), Error>)>,
    posted: Posted<PieceReceive>,
    early: Early<StoredBody>,
    /// The earliest deadline for which a timer is set.
    timer: Option<Duration>,
    tasks: Tasks,
}

/// A schedule under way.
struct Run {
    membership: Arc<Membership>,
    /// The tag of its pieces.
    call: u64,
    schedule: Schedule,
    next_step: usize,
    /// Its sends and receives that have begun and not ended.
    transfers: usize,
    /// `None` for a caller that comes for the result.
    caller: Option<u32>,
    deadline: Option<Duration>,
    /// A failure that it has met, and its group is yet to learn.
    failure: Option<(Fault, String)>,
    /// It takes no more steps, and ends with this once its buffers are free.
    result: Option<Result<(), Error>>,
}

impl Collectives {
    pub fn add_group(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        membership: Membership,
    ) -> Result<Arc<Membership>, Error> {
        let membership = Arc::new(membership);
        if self.groups.get(&membership.key()).is_some_and(|group| group.strong_count() > 0) {
            return Err(Error::InvalidArgument("a group of these members already has this id"));
        }
        if self.groups.len() == self.groups.capacity() {
            self.groups.retain(|_, group| group.strong_count() > 0);
        }
        self.groups.insert(membership.key(), Arc::downgrade(&membership));
        if let Some(&fault) = self.faults.get(&membership.key()) {
            self.fail_group(adapter, pool, &membership, fault, None);
        }
        Ok(membership)
    }

    /// The groups that are still in use.
    pub fn memberships(&self) -> impl Iterator<Item = Arc<Membership>> {
        self.groups.values().filter_map(Weak::upgrade)
    }

    /// Starts a schedule. Its end comes from [`next_ended`](Self::next_ended) with `caller`. With no caller, ask
    /// [`take_result`](Self::take_result) with the number that this gives.
    pub fn start_run(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        (membership, call): (&Arc<Membership>, u64),
        schedule: Schedule,
        timeout: Option<Duration>,
        caller: Option<u32>,
    ) -> Result<usize, Error> {
        membership.check()?;
        let deadline = timeout.and_then(|timeout| adapter.now().checked_add(timeout));
        let run = self.runs.insert(Run {
            membership: Arc::clone(membership),
            call,
            schedule,
            next_step: 0,
            transfers: 0,
            caller,
            deadline,
            failure: None,
            result: None,
        });
        self.set_timer(adapter, deadline);
        self.take_steps(adapter, pool, run);
        Ok(run)
    }

    /// The result of a run with no caller, once it has ended.
    pub fn take_result(&mut self, run: usize) -> Option<Result<(), Error>> {
        let has_ended = self.runs[run].transfers == 0 && self.runs[run].result.is_some();
        if has_ended { self.runs.remove(run).result } else { None }
    }

    #[inline(always)]
    pub fn next_ended(&mut self) -> Option<(u32, Result<(), Error>)> {
        self.ended.pop_front()
    }

    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.due.is_empty() && self.arrived_faults.is_empty() && self.ended.is_empty() && !self.tasks.is_due
    }

    /// Acts on what has arrived or completed since the last call.
    pub fn advance(&mut self, adapter: &mut Adapter, pool: &mut Pool) {
        for (group, fault) in std::mem::take(&mut self.arrived_faults) {
            self.adopt_fault(adapter, pool, group, fault);
        }
        while let Some(run) = self.due.pop() {
            self.take_steps(adapter, pool, run);
        }
        if self.tasks.is_due {
            self.advance_tasks(adapter, pool);
        }
    }

    fn end_transfer(&mut self, run: usize) {
        self.runs[run].transfers -= 1;
        if self.runs[run].transfers == 0 {
            self.due.push(run);
        }
    }

    /// Takes all the steps that can be taken. It does no harm to a run that cannot go on, or is gone.
    fn take_steps(&mut self, adapter: &mut Adapter, pool: &mut Pool, index: usize) {
        while let Some(run) = self.runs.get_mut(index) {
            if let Some((fault, cause)) = run.failure.take() {
                let membership = Arc::clone(&run.membership);
                self.fail_group(adapter, pool, &membership, fault, Some(&cause));
                continue;
            }
            let step = run.schedule.steps.get(run.next_step).filter(|_| run.result.is_none()).copied();
            if matches!(step, None | Some(Step::Wait)) && run.transfers > 0 {
                return;
            }
            run.next_step += 1;
            match step {
                None => {
                    let result = run.result.get_or_insert(run.schedule.truncation.take().map_or(Ok(()), Err)).clone();
                    if let Some(caller) = run.caller {
                        self.runs.remove(index);
                        self.ended.push_back((caller, result));
                    } else {
                        self.tasks.is_due |= self.has_tasks();
                    }
                    return;
                }
                Some(Step::Wait) => {}
                Some(Step::Send { to, span }) => self.send_piece(adapter, pool, index, to, span),
                Some(Step::Receive { from, span }) => self.receive_piece(adapter, pool, index, from, span),
                // SAFETY: a step touches only its schedule's scratch memory and the buffers lent to its call.
                Some(Step::Copy { from, to }) => unsafe { to.copy_from(from) },
                Some(Step::Combine { left, right, to }) => {
                    if let Some(operator) = &run.schedule.operator {
                        // SAFETY: all three are the schedule's own memory or its call's, and are equal or apart.
                        unsafe { operator.apply(to.address(), left, right, to.len) };
                    }
                }
            }
        }
    }
}
