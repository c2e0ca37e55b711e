//! The non-blocking calls that use a host's segment. No message tells of a post there, so every pass looks at them.
//!
//! Before the domain's last thread sleeps, it asks the members that its tasks await to wake it with a message.

#![deny(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use dapl_core::engine::Adapter;

use super::Collectives;
use crate::channel::Outgoing;
use crate::collective::Start;
use crate::collective::caller::Runner;
use crate::collective::membership::{Fault, Membership};
use crate::collective::schedule::Schedule;
use crate::collective::shm::{Advance, Task};
use crate::pool::Pool;
use crate::types::{Error, Peer};
use crate::wire::Header;

/// The tag of a piece that only wakes its receiver. No call has it.
pub(super) const WAKEUP: u64 = 0;
/// The time between two checks on the members that tasks await. It doubles while no task moves.
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);
const LONGEST_PERIOD: Duration = Duration::from_millis(128);

#[derive(Default)]
pub(super) struct Tasks {
    /// Oldest first.
    active: Vec<Entry>,
    /// Those not begun, since an older one lacks room. Were they to take it first here and not at another member, each
    /// of the two would wait for the other until it spilled.
    queued: VecDeque<Entry>,
    /// Whether an active one lacks room.
    is_congested: bool,
    /// Whether one may be able to end, which the next pass would be too late to see.
    pub is_due: bool,
    next_check: Option<Duration>,
    period: Duration,
}

struct Entry {
    task: Box<Task>,
    caller: u32,
    deadline: Option<Duration>,
    /// What it ends with, in place of its group's failure.
    error: Option<Error>,
}

impl Entry {
    fn has_failed(&self) -> bool {
        self.task.membership.failure.get().is_some()
    }
}

impl Tasks {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    /// Has a group's tasks end with `error` once the group has failed. False if it has none.
    pub fn set_error(&mut self, membership: &Membership, error: &Error) -> bool {
        let mut has_any = false;
        for entry in self.active.iter_mut().chain(&mut self.queued) {
            if entry.task.membership.key() == membership.key() {
                entry.error.get_or_insert(error.clone());
                has_any = true;
            }
        }
        self.is_due |= has_any;
        has_any
    }

    /// Has the next check come after `period`, or by `deadline`, unless one is due sooner.
    fn schedule_check(&mut self, adapter: &mut Adapter, period: Duration, deadline: Option<Duration>) {
        self.period = period;
        let time = (adapter.now() + period).min(deadline.unwrap_or(Duration::MAX));
        if self.next_check.is_none_or(|next| time < next) {
            self.next_check = Some(time);
            adapter.wake_at(time);
        }
    }
}

impl Collectives {
    /// Starts a non-blocking call. Its end comes from [`next_ended`](Self::next_ended) with `caller`, and is its
    /// `truncation` if nothing fails.
    #[inline(always)]
    pub fn start(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        (start, truncation): (Start<'_>, Option<Error>),
        timeout: Option<Duration>,
        caller: u32,
    ) -> Result<(), Error> {
        let mut task = match start {
            Start::Run { membership, call, mut schedule } => {
                schedule.truncation = truncation;
                return self.start_run(adapter, pool, (membership, call), schedule, timeout, Some(caller)).map(drop);
            }
            Start::Task(task) => task.membership.check().map(|()| task)?,
            Start::Begun(begun) => {
                let membership = begun.membership;
                membership.check()?;
                let task = match self.tasks.is_congested {
                    true => Some(begun.into_task()),
                    false => begun.try_short(|peer| wake(adapter, pool, membership, peer)),
                };
                let Some(task) = task else {
                    self.ended.push_back((caller, truncation.map_or(Ok(()), Err)));
                    return Ok(());
                };
                task
            }
        };
        let deadline = timeout.and_then(|timeout| adapter.now().checked_add(timeout));
        task.has_deadline = deadline.is_some();
        task.set_truncation(truncation);
        let mut entry = Entry { task, caller, deadline, error: None };
        if self.tasks.is_congested {
            self.tasks.queued.push_back(entry);
        } else if entry.task.is_waiting() || self.advance_task(adapter, pool, &mut entry).is_some() {
            self.tasks.active.push(entry);
        } else {
            return Ok(());
        }
        if self.tasks.next_check.is_none() || self.tasks.period > SHORTEST_PERIOD || deadline.is_some() {
            self.tasks.schedule_check(adapter, SHORTEST_PERIOD, deadline);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn has_tasks(&self) -> bool {
        !self.tasks.is_empty()
    }

    /// Takes the steps that the tasks can take. True if there were any.
    #[inline(never)]
    pub fn advance_tasks(&mut self, adapter: &mut Adapter, pool: &mut Pool) -> bool {
        // Even one that is queued must end if its group has failed.
        let must_drain = mem::take(&mut self.tasks.is_due) && self.tasks.queued.iter().any(Entry::has_failed);
        self.tasks.is_congested = false;
        let mut has_any_moved = false;
        let mut active = mem::take(&mut self.tasks.active);
        let mut advance = |this: &mut Self, entry: &mut Entry| {
            let has_moved = this.advance_task(adapter, pool, entry);
            if has_moved.is_none() {
                // Any other task asks again before the domain sleeps.
                entry.task.cancel_wakeup();
            }
            has_any_moved |= has_moved.unwrap_or(true);
            has_moved.is_some()
        };
        active.retain_mut(|entry| advance(self, entry));
        while let Some(mut entry) = self.tasks.queued.pop_front_if(|_| !self.tasks.is_congested || must_drain) {
            if advance(self, &mut entry) {
                active.push(entry);
            }
        }
        self.tasks.active = active;
        if has_any_moved && self.tasks.period > SHORTEST_PERIOD && self.has_tasks() {
            self.tasks.schedule_check(adapter, SHORTEST_PERIOD, None);
        }
        has_any_moved
    }

    /// Whether the task has moved, or `None` if it has ended.
    #[inline]
    fn advance_task(&mut self, adapter: &mut Adapter, pool: &mut Pool, entry: &mut Entry) -> Option<bool> {
        let advance = entry.task.advance(&Locked::new(self, adapter, pool));
        if !matches!(advance, Advance::Nothing) {
            entry.task.wake_sleepers(|peer| wake(adapter, pool, &entry.task.membership, peer));
        }
        let Advance::Ended(result) = advance else {
            self.tasks.is_congested |= entry.task.lacks_room();
            return Some(matches!(advance, Advance::Steps));
        };
        self.ended.push_back((entry.caller, result.map_err(|error| entry.error.take().unwrap_or(error))));
        None
    }

    /// The domain is about to sleep. Gives the longest that it may, if a wake-up could be missed.
    pub fn ask_for_wakeups(&mut self) -> Option<Duration> {
        let mut has_asked = false;
        for entry in &self.tasks.active {
            has_asked |= entry.task.ask_for_wakeup();
        }
        // A member makes no fence between its step and its look at who sleeps.
        has_asked.then_some(SHORTEST_PERIOD)
    }

    /// Fails the tasks whose deadlines have passed, or that await a member who will never come.
    pub fn check_tasks(&mut self, adapter: &mut Adapter, pool: &mut Pool) {
        let now = adapter.now();
        if self.tasks.next_check.take_if(|time| *time <= now).is_none() {
            return;
        }
        let mut entries = mem::take(&mut self.tasks.active);
        let begun = entries.len();
        entries.extend(self.tasks.queued.drain(..));
        for Entry { task, deadline, error, .. } in &mut entries {
            if deadline.take_if(|deadline| *deadline <= now).is_some() && task.membership.check().is_ok() {
                *error = Some(Error::TimedOut);
                let membership = &task.membership;
                self.fail_group(adapter, pool, membership, membership.timed_out(), Some(Membership::TIMED_OUT));
            }
            task.check_members(&Locked::new(self, adapter, pool));
        }
        if !entries.is_empty() {
            let deadline = entries.iter().filter_map(|entry| entry.deadline).min();
            self.tasks.schedule_check(adapter, (2 * self.tasks.period).min(LONGEST_PERIOD), deadline);
            self.tasks.is_due = true;
        }
        self.tasks.queued = entries.split_off(begun).into();
        self.tasks.active = entries;
    }
}

#[cold]
fn wake(adapter: &mut Adapter, pool: &mut Pool, membership: &Membership, peer: Peer) {
    // A member that cannot be reached is not asleep.
    let _ = pool.send(adapter, peer.index, Outgoing::empty(Header::Piece { group: membership.name, call: WAKEUP }));
}

/// A domain whose lock is held, as a task needs it.
struct Locked<'a>(RefCell<(&'a mut Collectives, &'a mut Adapter, &'a mut Pool)>);

impl<'a> Locked<'a> {
    #[inline(always)]
    fn new(collectives: &'a mut Collectives, adapter: &'a mut Adapter, pool: &'a mut Pool) -> Self {
        Self(RefCell::new((collectives, adapter, pool)))
    }
}

impl Runner for Locked<'_> {
    fn start(&self, membership: &Arc<Membership>, tag: u64, schedule: Schedule) -> Result<usize, Error> {
        let (collectives, adapter, pool) = &mut *self.0.borrow_mut();
        collectives.start_run(adapter, pool, (membership, tag), schedule, None, None)
    }

    fn take_result(&self, run: usize) -> Option<Result<(), Error>> {
        self.0.borrow_mut().0.take_result(run)
    }

    fn probe(&self, membership: &Membership, rank: u32, tag: u64) -> Option<usize> {
        self.0.borrow_mut().0.probe(membership, rank, tag)
    }

    fn check_member(&self, membership: &Membership, rank: u32) -> Result<(), String> {
        let (_, adapter, pool) = &mut *self.0.borrow_mut();
        membership.watch(adapter, pool, rank)
    }

    fn fail_group(&self, membership: &Membership, fault: Fault, cause: Option<&str>) {
        let (collectives, adapter, pool) = &mut *self.0.borrow_mut();
        collectives.fail_group(adapter, pool, membership, fault, cause);
    }
}
