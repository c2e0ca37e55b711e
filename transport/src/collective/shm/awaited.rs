//! What a stage waits for, and how whoever drives it learns that this has come, or never will.

#![deny(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use dapl_core::engine::Futex;

use super::Site;
use super::name::{State, Tag};
use super::outbox::{Blocker, Demand};
use super::segment::CellId;
use super::stage::Others;
use crate::collective::caller::Runner;
use crate::collective::membership::{Fault, Membership};

/// How long a post waits for other posts to be read before it is spilled.
const SPILL_AFTER: Duration = Duration::from_millis(10);
/// The same for a post of another series in its cell, whose readers may have no reason to hurry.
const SPILL_AFTER_STRANGER: Duration = Duration::from_micros(100);
/// Members that take turns on cores are often late for no other reason.
const CROWDED_PATIENCE: u32 = 10;

/// What a stage waits for.
pub(super) enum Awaited {
    Post {
        writer: usize,
        cell: CellId,
        tag: Tag,
    },
    /// That `member` changes the tag of an offer.
    Change {
        member: usize,
        cell: CellId,
        from: u64,
    },
    Room {
        demand: Demand,
        readers: Others,
        blocker: Blocker,
        since: Option<Instant>,
    },
    /// The end of a run of messages, which the driver must see to even if the group fails.
    Run(usize),
    /// Nothing: the group has failed.
    Failure,
}

impl Awaited {
    pub fn room(demand: Demand, readers: Others, blocker: Blocker) -> Self {
        Self::Room { demand, readers, blocker, since: None }
    }
}

/// One group's members on this host, as a call that waits for them sees them.
#[derive(Clone, Copy)]
pub(super) struct Watch<'a> {
    pub runner: &'a dyn Runner,
    pub membership: &'a Arc<Membership>,
    pub site: &'a Site,
}

impl<'a> Watch<'a> {
    /// The length of a post that has come as a message.
    #[inline(always)]
    pub fn spilled_len(&self, writer: usize, tag: Tag) -> Option<usize> {
        let segment = &self.site.host.segment;
        if segment.status(segment.me).spills.load(Acquire) == 0 {
            return None;
        }
        self.runner.probe(self.membership, self.rank(writer), tag.of_message())
    }

    /// A member's rank in the group.
    pub fn rank(&self, member: usize) -> u32 {
        self.membership.hosts.local[member]
    }

    /// Whether what is awaited in the segment has come.
    #[inline(always)]
    pub fn has_come(&self, awaited: &mut Awaited) -> bool {
        let segment = &self.site.host.segment;
        match awaited {
            Awaited::Post { writer, cell, tag } => {
                segment.cell(*cell).tag.load(Acquire) == tag.with(State::Posted)
                    || self.spilled_len(*writer, *tag).is_some()
            }
            Awaited::Change { cell, from, .. } => segment.cell(*cell).tag.load(Acquire) != *from,
            Awaited::Room { demand, blocker, since, .. } => self.may_post(demand, blocker, since),
            Awaited::Run(_) | Awaited::Failure => false,
        }
    }

    /// True if there is room, or the post is to be spilled.
    #[inline(never)]
    fn may_post(&self, demand: &Demand, blocker: &mut Blocker, since: &mut Option<Instant>) -> bool {
        let (segment, mut outbox) = (&self.site.host.segment, self.site.host.outbox.lock());
        let Err(found) = outbox.find_room(segment, demand) else { return true };
        *blocker = found;
        let patience = if segment.geometry.crowded { CROWDED_PATIENCE } else { 1 };
        let mut has_waited = |time| since.get_or_insert_with(Instant::now).elapsed() >= time * patience;
        match found {
            Blocker::Others if has_waited(SPILL_AFTER) => outbox.give_up_on_all(),
            Blocker::Stranger if has_waited(SPILL_AFTER_STRANGER) => outbox.give_up_on(demand.cell),
            Blocker::Overdue => {}
            _ => return false,
        }
        true
    }

    /// Where a thread can sleep until what is awaited may have come.
    pub fn futex(&self, awaited: &Awaited) -> &'a Futex {
        let segment = &self.site.host.segment;
        match awaited {
            Awaited::Post { cell, .. } | Awaited::Change { cell, .. } if cell.writer != segment.me => {
                &segment.status(cell.writer).posted
            }
            _ => &segment.status(segment.me).read,
        }
    }

    /// Fails the group if a member that is awaited has failed it, or has gone.
    pub fn check_members(&self, awaited: &mut Awaited) {
        match *awaited {
            Awaited::Post { writer: member, .. } | Awaited::Change { member, .. } => self.check_on(member, awaited),
            Awaited::Room { demand, readers, blocker: Blocker::Itself, .. } => {
                // Those who have read all that was for them may have left.
                let is_needed = |&member: &usize| self.site.host.outbox.lock().awaits(self.site.place(member), &demand);
                readers.iter().filter(is_needed).for_each(|reader| self.check_on(reader, awaited));
            }
            _ => {}
        }
    }

    fn check_on(&self, member: usize, awaited: &mut Awaited) {
        let alive = self.runner.check_member(self.membership, self.rank(member));
        let published = self.published_fault(member);
        // It may have left after doing its part, or because of another's death.
        if (alive.is_ok() && published.is_none()) || self.has_come(awaited) {
            return;
        }
        match published {
            Some(fault) => self.runner.fail_group(self.membership, fault, None),
            None => {
                let fault = Fault::lost(self.rank(member) as usize);
                self.runner.fail_group(self.membership, fault, alive.err().as_deref());
            }
        }
    }

    /// The fault of this group that a member has published.
    fn published_fault(&self, member: usize) -> Option<Fault> {
        let status = self.site.host.segment.status(self.site.place(member));
        let [fault, mixed] = status.fault.each_ref().map(|word| word.load(Acquire));
        Fault::decode(fault).filter(|_| fault ^ mixed == self.membership.name)
    }

    /// Lets the members who wait for this one know why it will not come.
    #[cold]
    pub fn publish_fault(&self) {
        let Some((fault, _)) = self.membership.failure.get() else { return };
        let segment = &self.site.host.segment;
        let status = segment.status(segment.me);
        status.fault[0].store(fault.encode(), Release);
        status.fault[1].store(fault.encode() ^ self.membership.name, Release);
        status.posted.wake();
    }
}
