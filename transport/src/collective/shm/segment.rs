//! The layout of the segment that the processes of one host share.
//!
//! Each process has a *place* in it: a status line, a row of *cells* that announce its posts, a pool of *buffers* for
//! posts too long for a cell, and counters of the posts that it has read. Every word has one writer.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use dapl_core::engine::{Futex, SharedSegment};

pub(super) const LINE: usize = 64;
/// The cells of one place.
pub(super) const CELLS: usize = u128::BITS as usize;
/// The longest post that travels in its cell.
pub(super) const INLINE: usize = LINE - 2 * size_of::<u64>();

/// Some processors fetch cache lines in pairs, so what different processes write lies two lines apart.
#[repr(C, align(128))]
pub(super) struct Cell {
    /// The post itself, or the index of its buffer.
    pub data: UnsafeCell<[u8; INLINE]>,
    pub header: AtomicU64,
    /// Names the post. It is written last.
    pub tag: AtomicU64,
}

#[repr(C, align(128))]
pub(super) struct Status {
    /// Those who wait for this process to post sleep here.
    pub posted: Futex,
    /// This process sleeps here until its posts are read.
    pub read: Futex,
    /// Not 0 once it has sent a post as a message.
    pub has_spilled: AtomicU32,
    /// The fault that last ended a call of its, and the same mixed with the name of that call's group.
    pub fault: [AtomicU64; 2],
}

/// For each cell of one writer, how many of its posts one reader has finished with. The counts wrap.
type ReadCounts = [AtomicU16; CELLS];

/// The sizes of things, which follow from the number of places and whether those outnumber their cores.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub(super) places: usize,
    pub(super) crowded: bool,
    /// The buffers of one place: a power of two, from 8 to 64.
    pub(super) buffers: usize,
    pub(super) buffer_len: usize,
}

impl Geometry {
    pub fn new(places: usize, crowded: bool) -> Self {
        // A line that its reader's cache still holds costs twice as much to write, so a pool outgrows that cache.
        const POOL: usize = 2 << 20;
        let buffer_len = (places.next_power_of_two() << 12).clamp(64 << 10, 128 << 10).max(places * 2 * LINE);
        Self { places, crowded, buffers: (POOL / buffer_len).next_power_of_two().max(8), buffer_len }
    }

    /// The bytes of the segment: statuses, cells, read counts and buffers, in that order.
    pub fn len(&self) -> usize {
        self.buffers_offset() + self.places * self.buffers * self.buffer_len
    }

    fn cells_offset(&self) -> usize {
        self.places * size_of::<Status>()
    }

    fn counts_offset(&self) -> usize {
        self.cells_offset() + CELLS * self.places * size_of::<Cell>()
    }

    fn buffers_offset(&self) -> usize {
        (self.counts_offset() + self.places * self.places * size_of::<ReadCounts>()).next_multiple_of(4096)
    }
}

/// One process's mapping of the segment.
pub(crate) struct Segment {
    mapping: SharedSegment,
    pub(super) geometry: Geometry,
    /// This process's place.
    pub(super) me: usize,
    cells_offset: usize,
    counts_offset: usize,
    buffers_offset: usize,
}

impl Segment {
    /// # Safety
    /// The mapping is as long as `geometry` says.
    pub unsafe fn new(mapping: SharedSegment, geometry: Geometry, me: usize) -> Self {
        Self {
            mapping,
            geometry,
            me,
            cells_offset: geometry.cells_offset(),
            counts_offset: geometry.counts_offset(),
            buffers_offset: geometry.buffers_offset(),
        }
    }

    /// Item `[row][place]` of the table at `offset`.
    ///
    /// # Safety
    /// A table of `T` with that row lies there. Any bits are a `T`, and it allows writes through a shared reference.
    #[inline(always)]
    unsafe fn item<T>(&self, offset: usize, row: usize, place: usize) -> &T {
        assert!(place < self.geometry.places);
        // SAFETY: the caller vouches for the row, which has an item for each place.
        unsafe { &*self.mapping.start().add(offset).cast::<T>().add(row * self.geometry.places + place) }
    }

    #[inline(always)]
    pub(super) fn status(&self, place: usize) -> &Status {
        // SAFETY: the segment begins with one row of statuses, which are made of atomics.
        unsafe { self.item(0, 0, place) }
    }

    /// The cells that the members of a group use in one step lie side by side.
    #[inline(always)]
    pub(super) fn cell(&self, writer: usize, index: usize) -> &Cell {
        // SAFETY: there is a row of cells for each index below `CELLS`.
        unsafe { self.item(self.cells_offset, index % CELLS, writer) }
    }

    #[inline(always)]
    pub(super) fn read_counts(&self, reader: usize, writer: usize) -> &ReadCounts {
        assert!(reader < self.geometry.places);
        // SAFETY: there is a row of counts for each reader.
        unsafe { self.item(self.counts_offset, reader, writer) }
    }

    /// Any `index` gives one of the writer's buffers. Those with one index lie side by side, and so share page tables.
    #[inline(always)]
    pub(super) fn buffer(&self, writer: usize, index: u8) -> *mut u8 {
        let Geometry { places, buffers, buffer_len, .. } = self.geometry;
        let index = (usize::from(index) & (buffers - 1)) * places + writer;
        self.mapping.start().wrapping_add(self.buffers_offset + index * buffer_len)
    }
}
