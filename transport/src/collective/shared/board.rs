//! The layout of a group's segment.
//!
//! Rounds take turns through a ring of *slots*. In a slot each member has a *cell*, one cache line with a stamp and room
//! for a short post, and a *lane* for a long one.

use std::sync::atomic::AtomicU64;

use dapl_core::engine::{Futex, SharedSegment};

use crate::reduce::Operator;

pub(super) const LINE: usize = 64;
/// Some processors fetch lines in pairs, so what different members write lies so far apart.
pub(super) const APART: usize = 2 * LINE;
/// The longest post that travels in the stamp's own line.
pub(super) const IN_CELL: usize = LINE - size_of::<u64>();

#[repr(C, align(128))]
pub(super) struct Apart<T>(pub T);

/// What a member says about itself, besides its posts.
#[repr(C)]
pub(super) struct Status {
    /// The last round in which it has reduced its share.
    pub reduced: Apart<AtomicU64>,
    /// The last round of which it needs nothing any more.
    pub released: Apart<AtomicU64>,
    /// Those who wait for this member sleep here.
    pub chime: Apart<Futex>,
}

/// The sizes of things, which follow from the number of members and whether they outnumber their cores.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub(super) members: usize,
    pub(super) crowded: bool,
    /// A power of two.
    pub(super) slots: usize,
    pub(super) lane: usize,
}

impl Geometry {
    pub fn new(members: usize, crowded: bool) -> Self {
        let lane = (members.next_power_of_two() << 12).clamp(32 << 10, 128 << 10).max(members * APART);
        // A line that its reader's own cache still holds costs twice as much to write, so the ring outgrows that cache.
        let ring = if crowded { 1 << 20 } else { 2 << 20 };
        Self { members, crowded, slots: (ring / lane).next_power_of_two().max(8), lane }
    }

    /// The bytes of the segment.
    pub fn len(&self) -> usize {
        self.lanes() + self.slots * self.members * self.lane
    }

    /// A verdict comes first, then the statuses, the cells and the lanes.
    fn cells(&self) -> usize {
        APART + self.members * size_of::<Status>()
    }

    fn lanes(&self) -> usize {
        (self.cells() + self.slots * self.members * APART).next_multiple_of(4096)
    }
}

/// A member's view of the segment, and how far it has come.
pub(crate) struct Board {
    segment: SharedSegment,
    cells: usize,
    lanes: usize,
    pub(super) geometry: Geometry,
    pub(super) me: usize,
    /// The next round. They count from 1, so that zeroed memory says that none is posted or released.
    pub(super) round: u64,
    /// The slots of the rounds before this one are known to be free.
    pub(super) free_before: u64,
    /// The bytes that this member has posted.
    pub posted: u64,
}

impl Board {
    /// # Safety
    /// The segment is as long as `geometry` says, and `me` is less than its number of members.
    pub unsafe fn new(segment: SharedSegment, geometry: Geometry, me: usize) -> Self {
        let (cells, lanes) = (geometry.cells(), geometry.lanes());
        Self { segment, cells, lanes, geometry, me, round: 1, free_before: geometry.slots as u64 + 1, posted: 0 }
    }

    /// Whether a lane holds an element for every member.
    #[inline(always)]
    pub fn fits(&self, operator: &Operator) -> bool {
        operator.size() * self.geometry.members <= self.geometry.lane
    }

    /// Why the group has failed, or 0. Any member may write it.
    pub(super) fn verdict(&self) -> &AtomicU64 {
        // SAFETY: the segment begins with it, and any bits are valid.
        unsafe { &*self.segment.start().cast() }
    }

    #[inline(always)]
    pub(super) fn status(&self, member: usize) -> &Status {
        assert!(member < self.geometry.members);
        // SAFETY: each member has one there, made of atomics.
        unsafe { &*self.segment.start().add(APART).cast::<Status>().add(member) }
    }

    #[inline(always)]
    fn slot(&self, round: u64) -> usize {
        round as usize & (self.geometry.slots - 1)
    }

    #[inline(always)]
    fn cell(&self, round: u64, member: usize) -> *mut u8 {
        self.segment.start().wrapping_add(self.cells + (self.slot(round) * self.geometry.members + member) * APART)
    }

    /// Says that a member's post in a round is complete.
    #[inline(always)]
    pub(super) fn stamp(&self, round: u64, member: usize) -> &AtomicU64 {
        assert!(member < self.geometry.members);
        // SAFETY: it ends the first line of a cell.
        unsafe { &*self.cell(round, member).add(IN_CELL).cast() }
    }

    /// Where a member's post lies in a round in which each may post `len` bytes. Short lanes lie close together.
    #[inline(always)]
    pub(super) fn post(&self, round: u64, member: usize, len: usize) -> *mut u8 {
        debug_assert!(len <= self.geometry.lane);
        self.sole_post(round, member, len).wrapping_add(if len <= IN_CELL {
            0
        } else {
            member * len.next_multiple_of(APART)
        })
    }

    /// The same for a round in which one member posts, and so has all the lanes.
    #[inline(always)]
    pub(super) fn sole_post(&self, round: u64, member: usize, len: usize) -> *mut u8 {
        debug_assert!(len <= self.slot_len());
        if len <= IN_CELL {
            self.cell(round, member)
        } else {
            self.segment.start().wrapping_add(self.lanes + self.slot(round) * self.slot_len())
        }
    }

    #[inline(always)]
    pub(super) fn slot_len(&self) -> usize {
        self.geometry.members * self.geometry.lane
    }
}
