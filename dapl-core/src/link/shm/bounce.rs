//! The buffers in which a process leaves long bodies for its shm peers to copy out.
//!
//! They are blocks, filled one after another with parts for any peer. A block is *leased* to each peer that has a part
//! in it, until that peer has consumed the cell that points there.

use std::collections::VecDeque;
use std::mem;

use slotmap::SlotMap;

use super::doorbell::Doorbell;
use super::memory::{BOUNCE_BYTES, DirectionRef, ProcessMemory};
use super::prefetch::{self, LINE};
use super::stores::Stores;
use crate::os::crowding::is_crowded;
use crate::types::Buffer;
use crate::types::buffer::Span;

pub(super) const BLOCK: usize = 64 << 10;
const BLOCKS: usize = BOUNCE_BYTES / BLOCK;
/// Writing a line that the reader's core still caches costs about twice as much as writing one it has evicted, so a
/// busy process cycles through more blocks than a core's own caches hold. A crowded one does not, since those that share
/// its core share those caches too.
const ROTATION: usize = 32;
/// The rotation grows by a block for this many used, so that a quiet process stays small.
const USES_PER_GROWTH: usize = 8;
/// Every reader of a new block pays for mapping it, so the rotation does not grow after a block with so many leases.
const MANY_LEASES: usize = 8;
/// How much of a body is prefetched. Further on, the processor's own prefetcher has caught up.
pub(super) const PREFETCH: usize = 1024;
/// The same, for a sender that is about to wait for an answer.
const PREFETCH_WHILE_WAITING: usize = 16 << 10;
/// How far a processor's prefetcher runs past the end of what was read.
const PREFETCHER_OVERRUN: usize = 2048;

slotmap::new_key_type! { pub(super) struct ReaderId; }

pub(crate) struct BounceBuffers {
    memory: ProcessMemory,
    /// How many blocks it cycles through when busy.
    rotation: usize,
    /// The ring to each peer.
    readers: SlotMap<ReaderId, DirectionRef>,
    current: Block,
    /// The bytes of the current block that are taken.
    filled: usize,
    /// The other blocks that were ever used, oldest first.
    retired: VecDeque<Block>,
    blocks_filled: usize,
    latest_reader: ReaderId,
}

#[derive(Default)]
struct Block {
    offset: usize,
    leases: Vec<Lease>,
}

/// Lasts until `reader` has consumed `cells` cells.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub reader: ReaderId,
    pub cells: u64,
}

/// Bytes to leave for a peer.
#[derive(Clone, Copy)]
pub(super) enum Part<'a> {
    Run(Span<'a>),
    Of { body: &'a Buffer, from: usize, len: usize, stores: Stores },
}

impl Part<'_> {
    #[inline(always)]
    pub fn len(self) -> usize {
        match self {
            Self::Run(bytes) => bytes.len,
            Self::Of { len, .. } => len,
        }
    }
}

impl BounceBuffers {
    /// One of a process's `pools`. Later ones cycle through fewer blocks, so that many together stay small.
    pub(super) fn new(memory: ProcessMemory, pools: usize) -> Self {
        Self {
            memory,
            rotation: ROTATION / pools,
            readers: SlotMap::default(),
            current: Block::default(),
            filled: 0,
            retired: VecDeque::new(),
            blocks_filled: 0,
            latest_reader: ReaderId::default(),
        }
    }

    /// The doorbell that its readers ring.
    #[inline(always)]
    pub fn doorbell(&self) -> &Doorbell {
        &self.memory.doorbell
    }

    pub(super) fn add_reader(&mut self, ring: DirectionRef) -> ReaderId {
        self.readers.insert(ring)
    }

    /// Ends the leases of a reader that will read no more.
    pub(super) fn remove_reader(&mut self, reader: ReaderId) {
        self.readers.remove(reader);
    }

    /// Whether slow readers hold so much that each should get less.
    #[inline]
    pub(super) fn is_tight(&self) -> bool {
        self.retired.len() > BLOCKS / 2 && self.retired.front().is_some_and(|oldest| !self.is_free(oldest))
    }

    /// Copies in a part of at most a block. Returns its offset, unless there is no room.
    #[inline(always)]
    pub(super) fn store(&mut self, part: Part<'_>, lease: Lease) -> Option<usize> {
        let len = part.len();
        assert!(len <= BLOCK);
        if self.filled + len > BLOCK {
            self.next_block()?;
        }
        let offset = self.current.offset + self.filled;
        let to = self.memory.bounce.bounce_address(offset);
        // SAFETY: `len` bytes at `to` lie within the current block, past all that is leased. No buffer lies there.
        unsafe {
            match part {
                Part::Run(bytes) => bytes.copy_to(to),
                Part::Of { body, from, len, stores } => match body.contiguous() {
                    Some(start) => stores.copy(start.add(from), to, len, BLOCK - self.filled),
                    None => body.gather(from, to, len),
                },
            }
        }
        self.filled += len.next_multiple_of(LINE);
        match self.current.leases.last_mut() {
            Some(last) if last.reader == lease.reader => last.cells = lease.cells,
            _ => self.current.leases.push(lease),
        }
        Some(offset)
    }

    /// A body of `len` bytes has left for `reader`. Starts to take the cache lines for another as long.
    ///
    /// If the two `take_turns`, there is time to take more. Meanwhile the reader's prefetcher runs past the end of this
    /// body, and would take back the lines there, so the next body leaves a gap.
    #[inline(always)]
    pub(super) fn prepare_next(&mut self, len: usize, reader: ReaderId, take_turns: bool) {
        let is_same_reader = mem::replace(&mut self.latest_reader, reader) == reader;
        let mut ahead = len.min(PREFETCH);
        if is_same_reader && take_turns && !is_crowded() {
            ahead = len.min(PREFETCH_WHILE_WAITING);
            self.filled += PREFETCHER_OVERRUN;
            if self.filled + ahead > BLOCK && self.next_block().is_none() {
                return;
            }
        }
        let start = self.memory.bounce.bounce_address(self.current.offset + self.filled);
        prefetch::lines(start, ahead.min(BLOCK.saturating_sub(self.filled)), prefetch::to_write);
    }

    /// Retires the current block. `None` if all others are leased.
    #[inline(never)]
    fn next_block(&mut self) -> Option<()> {
        let in_use = self.retired.len() + 1;
        let rotation = self.rotation.min(self.blocks_filled / USES_PER_GROWTH);
        let should_grow = in_use < rotation && !is_crowded() && self.current.leases.len() < MANY_LEASES;
        let reclaimed = if should_grow { None } else { self.reclaim() };
        let next = match reclaimed {
            Some(block) => block,
            None if in_use < BLOCKS => Block { offset: in_use * BLOCK, leases: Vec::new() },
            None => return None,
        };
        self.retired.push_back(mem::replace(&mut self.current, next));
        self.filled = 0;
        self.blocks_filled += 1;
        Some(())
    }

    fn reclaim(&mut self) -> Option<Block> {
        let (mut blocks, is_free) = (self.retired.iter(), |block| self.is_free(block));
        let position = if is_crowded() { blocks.rposition(is_free) } else { blocks.position(is_free) }?;
        let mut block = self.retired.remove(position)?;
        block.leases.clear();
        Some(block)
    }

    fn is_free(&self, block: &Block) -> bool {
        let has_ended =
            |lease: &Lease| self.readers.get(lease.reader).is_none_or(|to| to.ring.consumed() >= lease.cells);
        block.leases.iter().all(has_ended)
    }
}
