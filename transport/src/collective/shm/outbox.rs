//! Which of a process's cells and buffers are in use. All its groups and threads draw on the same ones.

#![deny(unsafe_code)]

use std::iter;
use std::sync::atomic::Ordering::Acquire;

use super::segment::{CELLS, INLINE, Segment};

const PAGE: usize = 4 << 10;

pub(super) struct Outbox {
    posts: [Post; CELLS],
    /// A bit for each cell whose post is not known to have been read.
    busy: u128,
    /// The busy cells that a call has already waited for in vain.
    overdue: u128,
    free_buffers: u64,
    /// Buffers are used in turn, so that each has left its reader's cache by the time it is written again.
    next_buffer: u32,
}

/// The last post in a cell.
#[derive(Clone, Copy, Default)]
struct Post {
    stage: u64,
    /// The bit of its buffer, if it has one.
    buffer: u64,
    /// What the cell's read counts add up to, over all places, once it has been read.
    reads: u16,
}

/// What a post needs.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// Tells the posts of one stage of a call from all others.
    pub stage: u64,
    pub cell: usize,
    pub len: usize,
    pub readers: usize,
}

/// What keeps a demand from being met.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blocker {
    /// The stage's own posts, whose readers have to read them before they can read this one.
    Itself,
    /// Other posts, whose readers may be waiting for this one first.
    Others,
    /// Posts that have been waited for in vain.
    Overdue,
}

impl Outbox {
    pub fn new(buffers: usize) -> Self {
        let free_buffers = u64::MAX >> (u64::BITS as usize - buffers);
        Self { posts: [Post::default(); CELLS], busy: 0, overdue: 0, free_buffers, next_buffer: 0 }
    }

    /// Takes the cell, and gives the index of a buffer if one is needed.
    #[inline(always)]
    pub fn claim(&mut self, segment: &Segment, demand: &Demand) -> Result<Option<u8>, Blocker> {
        // Processes that share a core share its cache too, so they do best with the fewest buffers.
        let reuses_soonest = segment.geometry.crowded && demand.len >= PAGE;
        if reuses_soonest {
            self.next_buffer = 0;
        }
        if reuses_soonest || !self.has_room(demand) {
            self.make_room(segment, demand)?;
        }
        let buffer = (demand.len > INLINE).then(|| self.take_buffer());
        let post = &mut self.posts[demand.cell];
        let reads = post.reads.wrapping_add(demand.readers as u16);
        *post = Post { stage: demand.stage, buffer: buffer.map_or(0, |index| 1 << index), reads };
        self.busy |= 1 << demand.cell;
        Ok(buffer)
    }

    /// Has later demands not wait for the posts that are unread now.
    pub fn give_up_waiting(&mut self) {
        self.overdue = self.busy;
    }

    #[inline(always)]
    fn has_room(&self, demand: &Demand) -> bool {
        self.busy & 1 << demand.cell == 0 && (self.free_buffers != 0 || demand.len <= INLINE)
    }

    #[inline]
    fn take_buffer(&mut self) -> u8 {
        let index = (self.next_buffer + self.free_buffers.rotate_right(self.next_buffer).trailing_zeros()) % u64::BITS;
        self.free_buffers &= !(1 << index);
        self.next_buffer = index + 1;
        index as u8
    }

    /// Frees every post that has been read. Doing them all at once fetches each reader's counts only once a lap.
    #[inline(never)]
    fn make_room(&mut self, segment: &Segment, demand: &Demand) -> Result<(), Blocker> {
        let mut reads = [0u16; CELLS];
        for reader in (0..segment.geometry.places).filter(|reader| *reader != segment.me) {
            let counts = segment.read_counts(reader, segment.me);
            for cell in cells(self.busy) {
                reads[cell] = reads[cell].wrapping_add(counts[cell].load(Acquire));
            }
        }
        for cell in cells(self.busy).filter(|&cell| reads[cell] == self.posts[cell].reads) {
            self.busy &= !(1 << cell);
            self.free_buffers |= self.posts[cell].buffer;
        }
        self.overdue &= self.busy;
        if self.has_room(demand) { Ok(()) } else { Err(self.blocker(demand)) }
    }

    fn blocker(&self, demand: &Demand) -> Blocker {
        let is_cell_busy = self.busy & 1 << demand.cell != 0;
        let is_in_the_way =
            |&cell: &usize| if is_cell_busy { cell == demand.cell } else { self.posts[cell].buffer != 0 };
        let in_the_way = || cells(self.busy).filter(is_in_the_way);
        if in_the_way().all(|cell| self.posts[cell].stage == demand.stage) {
            Blocker::Itself
        } else if in_the_way().all(|cell| self.overdue & 1 << cell != 0) {
            Blocker::Overdue
        } else {
            Blocker::Others
        }
    }
}

/// The indices of the bits that are set.
fn cells(mut bits: u128) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let cell = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(cell)
    })
}
