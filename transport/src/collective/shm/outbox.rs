//! Which of a process's cells and buffers are in use. All its groups and threads draw on the same ones.

#![deny(unsafe_code)]

use std::iter;
use std::sync::atomic::Ordering::Acquire;

use super::name::{Label, State, Tag};
use super::segment::{CELLS, CellId, Geometry, INLINE, LINE, Location, Segment};

const MOST_BUFFERS: usize = u64::BITS as usize;
const LONGEST_PACKED: usize = 4 << 10;
/// Processes that share a cache do better to write the same few lines again and again.
const CROWDED_LONGEST_PACKED: usize = 2 << 10;

pub(super) struct Outbox {
    /// The row that any may read, and then the row for each place.
    posts: Box<[Post]>,
    pair_cells: usize,
    /// A bit for each cell of the first row whose post is not known to have been read.
    busy: u128,
    /// For each other row, a bit for each such cell whose post lies in a buffer.
    busy_pairs: Box<[u128]>,
    free_buffers: u64,
    buffers: [Buffer; MOST_BUFFERS],
    /// The buffer whose turn is next.
    next_buffer: u32,
    /// Where the next short post goes. These lie one after another, and fill a buffer together.
    packing: Option<Location>,
}

/// The last post in a cell.
#[derive(Clone, Copy)]
struct Post {
    stage: u64,
    series: u64,
    tag: Tag,
    /// In the first row: what the cell's read counts add up to, over all places, once the post has been read.
    reads: u16,
    buffer: Option<u8>,
    is_used: bool,
    /// Whether a call has already waited in vain for it to be read.
    is_overdue: bool,
}

#[derive(Clone, Copy, Default)]
struct Buffer {
    /// The unread posts in it, and one more while it is being packed.
    users: u16,
    /// The stage that took it.
    stage: u64,
}

/// What a post needs.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// Tells the posts of one stage of a call from all others.
    pub stage: u64,
    pub label: Label,
    pub cell: CellId,
    pub len: usize,
    pub readers: usize,
    pub reuse: Reuse,
}

/// Which buffer a long post takes.
#[derive(Clone, Copy)]
pub(super) enum Reuse {
    /// The one used longest ago, which has left its reader's cache and so is cheaper to write.
    InTurn,
    /// The first that is free, and no more than so many for one stage. That leaves the caches to the caller's data.
    Soonest { window: usize },
}

/// What keeps a demand from being met.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blocker {
    /// The stage's own posts, whose readers have to read them before they can read this one.
    Itself,
    /// Other posts, whose readers may be waiting for this one first.
    Others,
    /// A post of another series, which has the same cell by chance and may stay there for long.
    Stranger,
    /// Posts that have been waited for in vain.
    Overdue,
}

impl Outbox {
    pub fn new(geometry: &Geometry) -> Self {
        let unused =
            Post { stage: 0, series: 0, tag: Tag::NONE, reads: 0, buffer: None, is_used: false, is_overdue: false };
        Self {
            posts: vec![unused; CELLS + geometry.places * geometry.pair_cells].into(),
            pair_cells: geometry.pair_cells,
            busy: 0,
            busy_pairs: vec![0; geometry.places].into(),
            free_buffers: u64::MAX >> (MOST_BUFFERS - geometry.buffers),
            buffers: [Buffer::default(); MOST_BUFFERS],
            next_buffer: 0,
            packing: None,
        }
    }

    /// Takes the cell, and room in a buffer if the post needs that.
    #[inline(always)]
    pub fn claim(&mut self, segment: &Segment, demand: &Demand) -> Result<Option<Location>, Blocker> {
        self.find_room(segment, demand)?;
        let location = (demand.len > INLINE).then(|| self.take_room(&segment.geometry, demand));
        let post = self.post(demand.cell);
        *post = Post {
            stage: demand.stage,
            series: demand.label.series,
            tag: demand.label.tag,
            reads: post.reads.wrapping_add(demand.readers as u16),
            buffer: location.map(|location| location.buffer as u8),
            is_used: true,
            is_overdue: false,
        };
        match demand.cell.reader {
            None => self.busy |= 1 << demand.cell.index,
            Some(reader) if location.is_some() => self.busy_pairs[reader] |= 1 << demand.cell.index,
            Some(_) => {}
        }
        Ok(location)
    }

    /// Whether a claim would succeed now. It frees what it must to that end.
    #[inline(always)]
    pub fn find_room(&mut self, segment: &Segment, demand: &Demand) -> Result<(), Blocker> {
        let is_cell_free = match demand.cell.reader {
            None => self.busy & 1 << demand.cell.index == 0,
            Some(_) => self.free_pair_cell(segment, demand.cell),
        };
        if !is_cell_free {
            self.find_cell(segment, demand)?;
        }
        if demand.len <= INLINE || self.packed_location(&segment.geometry, demand).is_some() {
            return Ok(());
        }
        self.find_buffer(segment, demand)
    }

    /// Whether the process at `place` may have to read a post of the same stage, for a demand to be met.
    pub fn awaits(&self, place: usize, demand: &Demand) -> bool {
        let is_of_stage = |index| self.posts[self.position(Some(place), index)].stage == demand.stage;
        demand.cell.reader.is_none_or(|reader| reader == place || cells(self.busy_pairs[place]).any(is_of_stage))
    }

    /// Has later demands not wait for the post in this cell.
    pub fn give_up_on(&mut self, cell: CellId) {
        self.post(cell).is_overdue = true;
    }

    /// Has later demands not wait for any post that is unread now.
    pub fn give_up_on_all(&mut self) {
        self.posts.iter_mut().for_each(|post| post.is_overdue = true);
    }

    #[inline(always)]
    fn position(&self, reader: Option<usize>, index: usize) -> usize {
        reader.map_or(0, |reader| CELLS + reader * self.pair_cells) + index
    }

    #[inline(always)]
    fn post(&mut self, cell: CellId) -> &mut Post {
        &mut self.posts[self.position(cell.reader, cell.index)]
    }

    /// False if its post is still unread.
    #[inline(always)]
    fn free_pair_cell(&mut self, segment: &Segment, cell: CellId) -> bool {
        let post = self.post(cell);
        if post.is_used && segment.cell(cell).tag.load(Acquire) != post.tag.with(State::Read) {
            return false;
        }
        if let Some((buffer, reader)) = post.buffer.take().zip(cell.reader) {
            self.busy_pairs[reader] &= !(1 << cell.index);
            self.release(buffer.into());
        }
        true
    }

    #[inline(never)]
    fn find_cell(&mut self, segment: &Segment, demand: &Demand) -> Result<(), Blocker> {
        if demand.cell.reader.is_none() {
            self.free_first_row(segment);
            if self.busy & 1 << demand.cell.index == 0 {
                return Ok(());
            }
        }
        let post = *self.post(demand.cell);
        // A refused offer keeps its cell until its stage has made all its other posts.
        let is_refused = demand.cell.reader.is_some()
            && matches!(
                post.tag.state_in(segment.cell(demand.cell).tag.load(Acquire)),
                Some(State::Refused | State::Forbidden)
            );
        Err(if post.stage == demand.stage && !is_refused {
            Blocker::Itself
        } else if post.is_overdue || is_refused {
            Blocker::Overdue
        } else if post.series == demand.label.series {
            Blocker::Others
        } else {
            Blocker::Stranger
        })
    }

    /// Frees every post there that has been read. Doing them all at once fetches each reader's counts only once a lap.
    fn free_first_row(&mut self, segment: &Segment) {
        let mut reads = [0u16; CELLS];
        for reader in 0..segment.geometry.places {
            let counts = segment.read_counts(reader, segment.me);
            for cell in cells(self.busy) {
                reads[cell] = reads[cell].wrapping_add(counts[cell].load(Acquire));
            }
        }
        for cell in cells(self.busy) {
            if reads[cell] == self.posts[cell].reads {
                self.busy &= !(1 << cell);
                if let Some(buffer) = self.posts[cell].buffer.take() {
                    self.release(buffer.into());
                }
            }
        }
    }

    #[inline(never)]
    fn find_buffer(&mut self, segment: &Segment, demand: &Demand) -> Result<(), Blocker> {
        let window = match reuse(&segment.geometry, demand) {
            Reuse::InTurn if self.free_buffers != 0 => return Ok(()),
            Reuse::InTurn => MOST_BUFFERS,
            // Freeing fetches a line from every reader, so it waits until the window has been used up.
            Reuse::Soonest { window }
                if window < segment.geometry.buffers && self.free_buffers.trailing_zeros() < window as u32 =>
            {
                return Ok(());
            }
            Reuse::Soonest { window } => window,
        };
        self.free_first_row(segment);
        for reader in 0..segment.geometry.places {
            for index in cells(self.busy_pairs[reader]) {
                self.free_pair_cell(segment, CellId { writer: segment.me, reader: Some(reader), index });
            }
        }
        if self.free_buffers == 0
            && let Some(packed) = self.packing.take()
        {
            self.release(packed.buffer);
        }
        if self.free_buffers == 0 {
            return Err(self.holder_of_buffers(demand));
        }
        let is_held = |buffer: &&Buffer| buffer.users > 0 && buffer.stage == demand.stage;
        let buffers = &self.buffers[..segment.geometry.buffers];
        if window < buffers.len() && buffers.iter().filter(is_held).count() >= window {
            return Err(Blocker::Itself);
        }
        Ok(())
    }

    fn holder_of_buffers(&self, demand: &Demand) -> Blocker {
        let holders = || self.posts.iter().filter(|post| post.buffer.is_some());
        if holders().all(|post| post.stage == demand.stage) {
            Blocker::Itself
        } else if holders().all(|post| post.is_overdue) {
            Blocker::Overdue
        } else {
            Blocker::Others
        }
    }

    /// Where the post would lie, if it is short and fits behind the last.
    #[inline(always)]
    fn packed_location(&self, geometry: &Geometry, demand: &Demand) -> Option<Location> {
        let fits = |location: &Location| location.offset as usize + demand.len <= geometry.buffer_len;
        self.packing.filter(|location| is_packed(geometry, demand.len) && fits(location))
    }

    #[inline(always)]
    fn take_room(&mut self, geometry: &Geometry, demand: &Demand) -> Location {
        let location = self.packed_location(geometry, demand).unwrap_or_else(|| self.take_buffer(geometry, demand));
        if is_packed(geometry, demand.len) {
            let offset = location.offset + demand.len.next_multiple_of(LINE) as u32;
            self.packing = Some(Location { offset, ..location });
        }
        self.buffers[location.buffer as usize % MOST_BUFFERS].users += 1;
        location
    }

    #[inline(never)]
    fn take_buffer(&mut self, geometry: &Geometry, demand: &Demand) -> Location {
        let first = if matches!(reuse(geometry, demand), Reuse::InTurn) { self.next_buffer } else { 0 };
        let buffer = (first + self.free_buffers.rotate_right(first).trailing_zeros()) % u64::BITS;
        self.free_buffers &= !(1 << buffer);
        self.next_buffer = buffer + 1;
        if is_packed(geometry, demand.len) {
            // It is no one stage's, and so counts against no window.
            self.buffers[buffer as usize] = Buffer { users: 1, stage: 0 };
            if let Some(full) = self.packing.take() {
                self.release(full.buffer);
            }
        } else {
            self.buffers[buffer as usize] = Buffer { users: 0, stage: demand.stage };
        }
        Location { buffer, offset: 0 }
    }

    #[inline(always)]
    fn release(&mut self, buffer: u32) {
        let users = &mut self.buffers[buffer as usize % MOST_BUFFERS].users;
        *users -= 1;
        if *users == 0 {
            self.free_buffers |= 1 << buffer;
        }
    }
}

/// Whether a post of this length shares a buffer with others.
#[inline(always)]
pub(super) fn is_packed(geometry: &Geometry, len: usize) -> bool {
    len <= if geometry.crowded { CROWDED_LONGEST_PACKED } else { LONGEST_PACKED }
}

/// Processes that share a core share its cache too, so they do best with the fewest buffers, but must not wait often.
#[inline(always)]
fn reuse(geometry: &Geometry, demand: &Demand) -> Reuse {
    if geometry.crowded { Reuse::Soonest { window: MOST_BUFFERS } } else { demand.reuse }
}

/// The indices of the bits that are set.
fn cells(mut bits: u128) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let cell = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(cell)
    })
}
