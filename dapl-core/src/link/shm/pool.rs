//! The memory that a process shows to all its shm peers: its bell, and the blocks from which they copy long bodies.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use slotmap::SlotMap;

use super::pipe::Outlet;
use super::prefetch;
use super::segment::{Segment, Shared};
use crate::os::fork::CloseOnFork;
use crate::types::Error;
use crate::types::buffer::Span;

pub(super) const BLOCK: usize = 64 << 10;
const BLOCKS: usize = 256;
/// Writing a line that the reader's core still caches costs about twice as much as writing one it has evicted, so a
/// busy pool cycles through more blocks than a core's own caches hold.
const ROTATION: usize = 32;
/// The rotation grows by a block for this many used, so that a quiet process stays small.
const USES_PER_GROWTH: usize = 8;
/// A block with so many leases adds nothing to the rotation.
const CROWD: usize = 8;
const LINE: usize = 64;
/// How much of a body is prefetched. Further on, the processor's own prefetcher has caught up.
const PREFETCH: usize = 1024;
const PREFETCH_AT_LEISURE: usize = 16 << 10;
/// How far a prefetcher runs past the end of what was read.
const GAP: usize = 2048;

#[repr(C)]
pub(super) struct Hub {
    /// A bit for each group of parked connections that has something new.
    summons: AtomicU64,
    /// Not zero while the owner waits for a byte on a socket instead of polling.
    asleep: AtomicU64,
    padding: UnsafeCell<[u8; 4096 - 16]>,
    blocks: UnsafeCell<[u8; BLOCKS * BLOCK]>,
}

// SAFETY: the blocks are only copied to and from through raw pointers, in the order that the rings impose.
unsafe impl Sync for Hub {}
// SAFETY: atomics and bytes in cells.
unsafe impl Shared for Hub {}

impl Hub {
    /// Calls the owner's attention to the connections of `bit`. True if it must be woken as well.
    pub fn summon(&self, bit: u64) -> bool {
        self.summons.fetch_or(bit, SeqCst) & bit == 0 && self.asleep.load(SeqCst) != 0
    }

    #[inline]
    pub fn span(&self, offset: u64, len: u64) -> Option<Span<'_>> {
        let inside = offset.checked_add(len)? <= (BLOCKS * BLOCK) as u64;
        // The first lines travel while the frame is being matched.
        (0..(len as usize).min(PREFETCH))
            .step_by(LINE)
            .for_each(|line| prefetch::to_read(self.at(offset as usize).wrapping_add(line)));
        // SAFETY: just checked to lie within the blocks.
        inside.then(|| unsafe { Span::new(self.at(offset as usize), len as usize) })
    }

    #[inline]
    fn at(&self, offset: usize) -> *mut u8 {
        self.blocks.get().cast::<u8>().wrapping_add(offset)
    }
}

slotmap::new_key_type! { pub(super) struct ReaderId; }

pub(crate) struct Pool {
    hub: Segment<Hub>,
    file: CloseOnFork<OwnedFd>,
    readers: SlotMap<ReaderId, Outlet>,
    current: Block,
    filled: usize,
    /// Oldest first.
    retired: VecDeque<Block>,
    uses: usize,
    /// Whose body was the latest.
    latest_reader: ReaderId,
}

#[derive(Default)]
struct Block {
    offset: usize,
    /// It is free once each of these readers has consumed so many cells.
    leases: Vec<(ReaderId, u64)>,
}

impl Pool {
    pub fn new() -> Result<Self, Error> {
        let (hub, file) = Segment::create().map_err(Error::system("create shared memory"))?;
        let (readers, current, retired, latest_reader) = Default::default();
        Ok(Self { hub, file, readers, current, filled: 0, retired, uses: 0, latest_reader })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    #[inline]
    pub fn take_summons(&self) -> u64 {
        if self.hub.summons.load(SeqCst) == 0 { 0 } else { self.hub.summons.swap(0, SeqCst) }
    }

    pub fn set_asleep(&self, asleep: bool) {
        self.hub.asleep.store(asleep.into(), if asleep { SeqCst } else { Relaxed });
    }

    pub(super) fn add_reader(&mut self, outlet: Outlet) -> ReaderId {
        self.readers.insert(outlet)
    }

    /// Ends the leases of a reader that will read no more.
    pub(super) fn remove_reader(&mut self, reader: ReaderId) {
        self.readers.remove(reader);
    }

    /// Whether slow readers hold so much that each should get less.
    #[inline]
    pub(super) fn is_tight(&self) -> bool {
        self.retired.len() > BLOCKS / 2
            && self.retired.front().is_some_and(|oldest| !Self::is_free(&self.readers, oldest))
    }

    /// Room for `len` bytes, at most a block, until `reader` has consumed `cells`: its offset and its address.
    #[inline]
    pub(super) fn lease(&mut self, len: usize, reader: ReaderId, cells: u64) -> Option<(usize, *mut u8)> {
        if self.filled + len > BLOCK {
            self.turn()?;
        }
        match self.current.leases.last_mut() {
            Some((last, until)) if *last == reader => *until = cells,
            _ => self.current.leases.push((reader, cells)),
        }
        let offset = self.current.offset + self.filled;
        self.filled += len.next_multiple_of(LINE);
        Some((offset, self.hub.at(offset)))
    }

    /// Notes that a body has left for `reader`. True if the one before it did too.
    #[inline]
    pub(super) fn repeats(&mut self, reader: ReaderId) -> bool {
        std::mem::replace(&mut self.latest_reader, reader) == reader
    }

    /// Takes the lines for the next body from whichever core has them, guessing that it is as long as the last.
    #[inline]
    pub(super) fn prepare_for(&self, len: usize) {
        self.claim_lines(len.min(PREFETCH));
    }

    /// As [`prepare_for`](Self::prepare_for), in a conversation: there is time until the answer comes, and meanwhile
    /// the reader's prefetcher runs past the end of this body. It would take back the lines of one that lay there.
    #[inline]
    pub(super) fn prepare_apart_for(&mut self, len: usize) {
        let len = len.min(PREFETCH_AT_LEISURE);
        self.filled += GAP;
        if self.filled + len <= BLOCK || self.turn().is_some() {
            self.claim_lines(len);
        }
    }

    #[inline]
    fn claim_lines(&self, len: usize) {
        let lines = (self.filled..BLOCK.min(self.filled + len)).step_by(LINE);
        lines.for_each(|line| prefetch::to_write(self.hub.at(self.current.offset + line)));
    }

    #[inline(never)]
    fn turn(&mut self) -> Option<()> {
        let count = self.retired.len() + 1;
        // Every reader of a new block pays for mapping it.
        let grow = self.current.leases.len() < CROWD && count < ROTATION.min(self.uses / USES_PER_GROWTH);
        let mut next = match if grow { None } else { self.reclaim() } {
            Some(block) => block,
            None if count < BLOCKS => Block { offset: count * BLOCK, leases: Vec::new() },
            None => return None,
        };
        next.leases.clear();
        self.retired.push_back(std::mem::replace(&mut self.current, next));
        self.filled = 0;
        self.uses += 1;
        Some(())
    }

    fn reclaim(&mut self) -> Option<Block> {
        let position = self.retired.iter().position(|block| Self::is_free(&self.readers, block))?;
        self.retired.remove(position)
    }

    fn is_free(readers: &SlotMap<ReaderId, Outlet>, block: &Block) -> bool {
        block.leases.iter().all(|&(reader, until)| readers.get(reader).is_none_or(|outlet| outlet.consumed() >= until))
    }
}
