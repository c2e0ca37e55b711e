//! Waiting for another member of the host, and noticing if it will never come.
//!
//! A wait that lasts also moves the domain's messages, since the awaited member may be held up by one of them.

#![deny(unsafe_code)]

use std::hint::spin_loop;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use dapl_core::engine::{Condition, Polled};

use super::Host;
use super::outbox::{Blocker, Demand};
use super::post::{Others, Stage};
use super::segment::{Cell, Segment};
use crate::collective::caller::{Messenger, Stopped};
use crate::collective::membership::{Fault, Membership};
use crate::collective::stages::Team;

/// How long a post waits for other posts to be read before it is spilled. Members that take turns on cores are often
/// late for no other reason.
const SPILL_AFTER: Duration = Duration::from_millis(10);
const CROWDED_SPILL_AFTER: Duration = Duration::from_millis(100);
/// About a microsecond.
const SPINS_PER_PROGRESS: u32 = 64;
const SPINS_PER_YIELD: u32 = 8;

/// How a post has come.
pub(super) enum Arrival {
    Cell,
    /// Spilled, as a message of this length.
    Message(usize),
}

#[inline(never)]
pub(super) fn for_post(
    stage: &mut Stage<'_, '_, '_>,
    writer: usize,
    cell: &Cell,
    tag: u64,
) -> Result<Arrival, Stopped> {
    let (rank, place) = (stage.team.rank_of(writer), stage.place(writer));
    let mut awaited = AwaitedPost { waiter: Waiter::of(stage), rank, place, cell, tag };
    stage.caller.wait(&mut awaited)
}

/// The result of the claim, or `None` if the post is to be spilled.
#[inline(never)]
pub(super) fn for_room(
    stage: &mut Stage<'_, '_, '_>,
    demand: &Demand,
    readers: &Others,
) -> Result<Option<Option<u8>>, Stopped> {
    let waiter = Waiter::of(stage);
    let mut awaited = AwaitedRoom { waiter, team: stage.team, demand, readers, first_sleep: None };
    stage.caller.wait(&mut awaited)
}

/// Lets the members who wait for this one know why it will not come.
#[cold]
pub(super) fn publish_fault(segment: &Segment, membership: &Membership) {
    let Some((fault, _)) = membership.failure.get() else { return };
    let status = segment.status(segment.me);
    status.fault[0].store(fault.encode(), Release);
    status.fault[1].store(fault.encode() ^ membership.name, Release);
    status.posted.wake();
}

/// What both kinds of wait have.
struct Waiter<'a> {
    host: &'a Host,
    messenger: &'a dyn Messenger,
    membership: &'a Membership,
    spins: u32,
    /// Whether the domain has had work during this wait. More is likely, such as a peer's next one-sided request.
    is_serving: bool,
}

impl<'a> Waiter<'a> {
    fn of<'s: 'a, 'c: 'a>(stage: &Stage<'s, 'c, '_>) -> Self {
        Self {
            host: stage.host,
            messenger: stage.caller.messenger,
            membership: stage.caller.membership,
            spins: 0,
            is_serving: false,
        }
    }

    /// Follows a poll that found nothing. Most waits end before they touch the domain.
    fn after_poll<T>(&mut self, spins: u32) -> Polled<Result<T, Stopped>> {
        self.spins += spins.max(SPINS_PER_YIELD);
        let has_progressed = self.spins >= SPINS_PER_PROGRESS && {
            self.spins = 0;
            self.messenger.progress()
        };
        self.is_serving |= has_progressed;
        match self.membership.failure.get() {
            Some(_) => Polled::Ready(Err(Stopped)),
            None if has_progressed => Polled::Progressed,
            None => Polled::Idle,
        }
    }

    /// The fault of this group that the process at `place` has published.
    fn published_fault(&self, place: usize) -> Option<Fault> {
        let [fault, mixed] = self.host.segment.status(place).fault.each_ref().map(|word| word.load(Acquire));
        Fault::decode(fault).filter(|_| fault ^ mixed == self.membership.name)
    }

    /// Fails the group if member `rank` has failed it, or has gone without having `arrived`.
    fn check_on(&self, rank: u32, place: Option<usize>, arrived: impl Fn() -> bool) -> Result<(), Stopped> {
        let alive = self.messenger.check_member(self.membership, rank);
        // It may have left after doing its part, or because of another's death.
        if arrived() {
            return Ok(());
        }
        if let Some(fault) = place.and_then(|place| self.published_fault(place)) {
            self.messenger.fail_group(self.membership, fault, None);
        } else if let Err(cause) = alive {
            self.messenger.fail_group(self.membership, Fault::lost(rank as usize), Some(&cause));
        }
        self.membership.failure.get().map_or(Ok(()), |_| Err(Stopped))
    }
}

struct AwaitedPost<'a> {
    waiter: Waiter<'a>,
    rank: u32,
    place: usize,
    cell: &'a Cell,
    tag: u64,
}

impl AwaitedPost<'_> {
    #[inline(always)]
    fn is_in_cell(&self) -> bool {
        self.cell.tag.load(Acquire) == self.tag
    }

    fn look(&self) -> Option<Arrival> {
        let Waiter { host, messenger, membership, .. } = self.waiter;
        if self.is_in_cell() {
            Some(Arrival::Cell)
        } else if host.segment.status(self.place).has_spilled.load(Acquire) != 0 {
            messenger.probe(membership, self.rank, self.tag).map(Arrival::Message)
        } else {
            None
        }
    }
}

impl Condition for AwaitedPost<'_> {
    type Output = Result<Arrival, Stopped>;
    const MAY_MISS_WAKEUP: bool = true;

    #[inline(always)]
    fn poll(&mut self, spins: u32) -> Polled<Self::Output> {
        if let Some(arrival) = self.look() {
            return Polled::Ready(Ok(arrival));
        }
        let mut has_served = false;
        for _ in 0..spins {
            if self.waiter.is_serving && self.waiter.messenger.progress() {
                has_served = true;
            } else {
                spin_loop();
            }
            if self.is_in_cell() {
                return Polled::Ready(Ok(Arrival::Cell));
            }
        }
        match self.waiter.after_poll(spins) {
            // The group may have failed after the writer did its part.
            Polled::Ready(stopped) => Polled::Ready(self.look().map_or(stopped, Ok)),
            Polled::Idle if has_served => Polled::Progressed,
            polled => polled,
        }
    }

    fn sleep(&mut self, limit: Option<Duration>) -> Option<Self::Output> {
        let limit = limit.unwrap_or(Duration::MAX);
        self.waiter.host.segment.status(self.place).posted.sleep(limit, || self.look().is_some());
        if let Some(arrival) = self.look() {
            return Some(Ok(arrival));
        }
        self.waiter.messenger.progress();
        let checked = self.waiter.check_on(self.rank, Some(self.place), || self.look().is_some());
        checked.map(|()| self.look()).transpose()
    }
}

struct AwaitedRoom<'a> {
    waiter: Waiter<'a>,
    team: Team<'a>,
    demand: &'a Demand,
    readers: &'a Others,
    first_sleep: Option<Instant>,
}

impl AwaitedRoom<'_> {
    fn claim(&self) -> Result<Option<Option<u8>>, Blocker> {
        let host = self.waiter.host;
        match host.outbox().claim(&host.segment, self.demand) {
            Ok(buffer) => Ok(Some(buffer)),
            Err(Blocker::Overdue) => Ok(None),
            Err(blocked) => Err(blocked),
        }
    }
}

impl Condition for AwaitedRoom<'_> {
    type Output = Result<Option<Option<u8>>, Stopped>;
    const MAY_MISS_WAKEUP: bool = true;

    fn poll(&mut self, spins: u32) -> Polled<Self::Output> {
        if let Ok(room) = self.claim() {
            return Polled::Ready(Ok(room));
        }
        // Each claim takes the lines that readers are counting in.
        (0..spins).for_each(|_| spin_loop());
        self.waiter.after_poll(spins)
    }

    fn sleep(&mut self, limit: Option<Duration>) -> Option<Self::Output> {
        let host = self.waiter.host;
        let grace = if host.segment.geometry.crowded { CROWDED_SPILL_AFTER } else { SPILL_AFTER };
        let mut claimed = Err(Blocker::Others);
        host.segment.status(host.segment.me).read.sleep(limit.map_or(grace, |limit| limit.min(grace)), || {
            claimed = self.claim();
            claimed.is_ok()
        });
        match claimed.or_else(|_| self.claim()) {
            Ok(room) => Some(Ok(room)),
            Err(Blocker::Itself) => {
                self.waiter.messenger.progress();
                let check = |reader| self.waiter.check_on(self.team.rank_of(reader), None, || false);
                self.readers.iter().try_for_each(check).err().map(Err)
            }
            Err(_) => {
                if self.first_sleep.get_or_insert_with(Instant::now).elapsed() >= grace {
                    host.outbox().give_up_waiting();
                }
                self.claim().ok().map(Ok)
            }
        }
    }
}
