//! The layout of the segment that the processes of one host share.
//!
//! Each process has a *place* in it, with:
//!
//! - a status line;
//! - *cells* that announce its posts: a row that any may read, and a row for each other place;
//! - a pool of *buffers* for posts too long for a cell;
//! - counters of the posts that it has read in the first kind of row.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use dapl_core::engine::{Futex, SharedSegment};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const LINE: usize = 64;
/// The cells of a row that any may read. No row has more.
pub(super) const CELLS: usize = u128::BITS as usize;
/// The longest post that travels in its cell.
pub(super) const INLINE: usize = LINE - 2 * size_of::<u64>();

/// Some processors fetch cache lines in pairs, so what different processes write lies two lines apart.
#[repr(C, align(128))]
pub(super) struct Cell {
    /// The post itself, or where to find it.
    pub data: UnsafeCell<[u8; INLINE]>,
    pub header: AtomicU64,
    /// Names the post. It is written last.
    pub tag: AtomicU64,
}

/// Which cell. Processes are named by their places.
#[derive(Clone, Copy)]
pub(super) struct CellId {
    pub writer: usize,
    /// `None` in the row that any may read.
    pub reader: Option<usize>,
    pub index: usize,
}

/// A place in one process's buffers.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Location {
    pub buffer: u32,
    pub offset: u32,
}

#[repr(C, align(128))]
pub(super) struct Status {
    /// Those who wait for this process to post sleep here.
    pub posted: Futex,
    /// This process sleeps here until its posts are read.
    pub read: Futex,
    /// How many posts are on their way to it as messages.
    pub spills: AtomicU32,
    /// The fault that last ended a call of its, and the same mixed with the name of that call's group.
    pub fault: [AtomicU64; 2],
    /// In the first process's only: whether some process has been told of differing reductions.
    pub has_dissent: AtomicU32,
    pub process: Process,
    /// The NUMA node and the cache that it is bound to.
    pub domains: [AtomicU32; 2],
}

/// How to reach a process's own memory.
#[repr(C)]
pub(super) struct Process {
    pub pid: AtomicU64,
    /// A random number, and where the process keeps it. Finding it there shows that `pid` names that process.
    pub key: AtomicU64,
    pub key_address: AtomicU64,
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
    /// The cells of a row that is for one reader: a power of two, from 8 to [`CELLS`].
    pub(super) pair_cells: usize,
}

/// Where each table begins. The statuses come first.
struct Offsets {
    sleepers: usize,
    cells: usize,
    counts: usize,
    pair_cells: usize,
    buffers: usize,
    end: usize,
}

impl Geometry {
    pub fn new(places: usize, crowded: bool) -> Self {
        // A line that its reader's cache still holds costs twice as much to write, so a pool outgrows that cache.
        const POOL: usize = 2 << 20;
        const PAIR_CELLS_OF_A_PLACE: usize = 1024;
        let buffer_len = (places.next_power_of_two() << 12).clamp(64 << 10, 128 << 10).max(places * 2 * LINE);
        let buffers = (POOL / buffer_len).next_power_of_two().max(8);
        let pair_cells = (PAIR_CELLS_OF_A_PLACE / places.next_power_of_two()).clamp(8, CELLS);
        Self { places, crowded, buffers, buffer_len, pair_cells }
    }

    /// The bytes of the segment.
    pub fn len(&self) -> usize {
        self.offsets().end
    }

    fn offsets(&self) -> Offsets {
        let Self { places, buffers, buffer_len, .. } = *self;
        let sleepers = places * size_of::<Status>();
        let cells = (sleepers + places * size_of::<AtomicU32>()).next_multiple_of(size_of::<Cell>());
        let counts = cells + CELLS * places * size_of::<Cell>();
        let pair_cells = counts + places * places * size_of::<ReadCounts>();
        let first_buffer = (pair_cells + places * places * self.pair_cells * size_of::<Cell>()).next_multiple_of(4096);
        // One buffer more, so that a buffer's length can be read from any location.
        let end = first_buffer + (places * buffers + 1) * buffer_len;
        Offsets { sleepers, cells, counts, pair_cells, buffers: first_buffer, end }
    }
}

/// One process's mapping of the segment.
pub(crate) struct Segment {
    _mapping: Arc<SharedSegment>,
    start: *mut u8,
    pub(super) geometry: Geometry,
    /// This process's place.
    pub(super) me: usize,
    offsets: Offsets,
}

// SAFETY: its pointer is to the mapping that it keeps, which belongs to no thread.
unsafe impl Send for Segment {}
// SAFETY: other processes reach the same memory at any time, so each use of it is already safe among threads.
unsafe impl Sync for Segment {}

impl Segment {
    /// # Safety
    /// The mapping is as long as `geometry` says.
    pub unsafe fn new(mapping: Arc<SharedSegment>, geometry: Geometry, me: usize) -> Self {
        Self { start: mapping.start(), _mapping: mapping, geometry, me, offsets: geometry.offsets() }
    }

    /// Item `index` of the table at `offset`.
    ///
    /// # Safety
    /// A table of `T` with that item lies there. Any bits are a `T`, and it allows writes through a shared reference.
    #[inline(always)]
    unsafe fn item<T>(&self, offset: usize, index: usize) -> &T {
        // SAFETY: the caller vouches for the item.
        unsafe { &*self.start.add(offset).cast::<T>().add(index) }
    }

    #[inline(always)]
    fn checked(&self, place: usize) -> usize {
        assert!(place < self.geometry.places);
        place
    }

    #[inline(always)]
    pub(super) fn status(&self, place: usize) -> &Status {
        // SAFETY: the segment begins with a status for each place, which is made of atomics.
        unsafe { self.item(0, self.checked(place)) }
    }

    /// Whom a process waits for, if it sleeps with a non-blocking call unfinished. These lie side by side.
    #[inline(always)]
    pub(super) fn sleeper(&self, place: usize) -> &AtomicU32 {
        // SAFETY: the table has a word for each place.
        unsafe { self.item(self.offsets.sleepers, self.checked(place)) }
    }

    /// The cell that `writer` uses for its post number `count`, which any may read or only `reader`.
    #[inline(always)]
    pub(super) fn cell_id(&self, writer: usize, reader: Option<usize>, count: usize) -> CellId {
        let cells = if reader.is_some() { self.geometry.pair_cells } else { CELLS };
        CellId { writer, reader, index: count & (cells - 1) }
    }

    #[inline(always)]
    pub(super) fn cell(&self, id: CellId) -> &Cell {
        let Geometry { places, pair_cells, .. } = self.geometry;
        let writer = self.checked(id.writer);
        match id.reader {
            // The cells that the members of a group use in one step lie side by side.
            // SAFETY: for each index below `CELLS`, the table has a cell of each place.
            None => unsafe { self.item(self.offsets.cells, id.index % CELLS * places + writer) },
            Some(reader) => {
                let row = self.checked(reader) * places + writer;
                // SAFETY: the table has a row of so many cells for each pair of places.
                unsafe { self.item(self.offsets.pair_cells, row * pair_cells + (id.index & (pair_cells - 1))) }
            }
        }
    }

    #[inline(always)]
    pub(super) fn read_counts(&self, reader: usize, writer: usize) -> &ReadCounts {
        let pair = self.checked(reader) * self.geometry.places + self.checked(writer);
        // SAFETY: the table has counts for each pair of places.
        unsafe { self.item(self.offsets.counts, pair) }
    }

    /// Whatever the `location`, the segment has a buffer's length from there on.
    ///
    /// The buffers with one index lie side by side, and so share page tables.
    #[inline(always)]
    pub(super) fn buffer(&self, writer: usize, location: Location) -> *mut u8 {
        let Geometry { places, buffers, buffer_len, .. } = self.geometry;
        let index = (location.buffer as usize & (buffers - 1)) * places + self.checked(writer);
        let offset = (location.offset as usize).min(buffer_len);
        self.start.wrapping_add(self.offsets.buffers + index * buffer_len + offset)
    }
}
