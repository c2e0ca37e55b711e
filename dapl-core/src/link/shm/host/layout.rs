//! Where things lie in a host's segment.
//!
//! | Part | For each |
//! | --- | --- |
//! | Bounce buffers | member |
//! | The cells that two rings grow into | pair |
//! | Two directions | pair |
//! | A [`Record`] | member |
//! | A bitmap of the members that have gone | host |
//! | Bitmaps of the members that have opened, and closed, their connection to it | member |
//!
//! Only pages that are touched take memory.

use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::link::shm::doorbell::Doorbell;
use crate::link::shm::memory::{BOUNCE_BYTES, ProcessMemory, Rings};
use crate::link::shm::ring::Padded;
use crate::link::shm::segment::{File, Segment, Shared};

/// What a member shows to the others.
#[repr(C)]
pub(super) struct Record {
    pub doorbell: Doorbell,
    /// When it last checked for deaths, in milliseconds of the system's clock.
    pub checked_at: Padded<AtomicU64>,
    /// Zero, `JOINED` or `LEFT`. The fields below are written before it.
    pub state: AtomicU32,
    pub pid: AtomicU32,
    /// The namespace in which that is its id.
    pub pid_namespace: AtomicU64,
    pub wake_address: [AtomicU64; 2],
    /// Names the CPUs on which it may run.
    pub affinity: AtomicU64,
}

impl Record {
    pub const JOINED: u32 = 1;
    /// On purpose. A member that dies stays `JOINED`.
    pub const LEFT: u32 = 2;
}

// SAFETY: a record holds only atomic numbers, and padding that is never read.
unsafe impl Shared for Record {}

/// The offsets of the parts.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    members: usize,
    cells: usize,
    directions: usize,
    records: usize,
    bitmaps: usize,
    pub len: usize,
}

impl Layout {
    pub fn new(members: usize) -> Self {
        let pairs = pairs_among(members);
        let cells = members * BOUNCE_BYTES;
        let directions = cells + pairs * Rings::CELLS_LEN;
        let records = directions + pairs * Rings::DIRECTIONS_LEN;
        let bitmaps = records + members * size_of::<Record>();
        Self { members, cells, directions, records, bitmaps, len: bitmaps + (1 + members) * row_len(members) }
    }
}

fn pairs_among(members: usize) -> usize {
    members * members.saturating_sub(1) / 2
}

/// The bytes of two bitmaps, which have their cache lines to themselves.
fn row_len(members: usize) -> usize {
    (2 * members.div_ceil(64) * size_of::<u64>()).next_multiple_of(size_of::<Padded<u8>>())
}

/// A process's mapping of the segment. Members are named by their *places*, from 0 on.
pub(super) struct HostSegment {
    segment: Segment,
    layout: Layout,
}

impl HostSegment {
    pub fn attach(file: &File, layout: Layout) -> io::Result<Self> {
        Ok(Self { segment: Segment::attach(file, layout.len)?, layout })
    }

    pub fn records(&self) -> &[Record] {
        self.segment.slice(self.layout.records, self.layout.members)
    }

    pub fn process_memory(&self, place: usize) -> ProcessMemory {
        // A record begins with its doorbell.
        let doorbell = self.segment.get(self.layout.records + place * size_of::<Record>());
        ProcessMemory { bounce: self.segment.get(place * BOUNCE_BYTES), doorbell }
    }

    pub fn rings(&self, me: usize, peer: usize) -> Rings {
        let pair = pairs_among(me.max(peer)) + me.min(peer);
        let directions = self.layout.directions + pair * Rings::DIRECTIONS_LEN;
        Rings::at(&self.segment, directions, self.layout.cells + pair * Rings::CELLS_LEN, me < peer)
    }

    /// The members that have left, or have been found dead.
    pub fn gone(&self) -> &[AtomicU64] {
        self.bitmap(0, 0)
    }

    pub fn opened_to(&self, place: usize) -> &[AtomicU64] {
        self.bitmap(1 + place, 0)
    }

    pub fn closed_to(&self, place: usize) -> &[AtomicU64] {
        self.bitmap(1 + place, 1)
    }

    fn bitmap(&self, row: usize, column: usize) -> &[AtomicU64] {
        let Layout { members, bitmaps, .. } = self.layout;
        let words = members.div_ceil(64);
        self.segment.slice(bitmaps + row * row_len(members) + column * words * size_of::<u64>(), words)
    }
}
