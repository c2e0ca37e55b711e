//! The layout of the memory that a process shares with each shm peer, and with several.

use std::cell::UnsafeCell;
use std::io;
use std::ops::Deref;

use super::attach::AttachKey;
use super::bounce::BounceBuffers;
use super::doorbell::{Doorbell, DoorbellRequest};
use super::ring::{Cell, Counters, Ring};
use super::segment::{File, Mapped, Segment, Shared};
use super::split::Claims;
use super::stores::Wish;
use crate::types::buffer::Span;

pub(super) const CELLS: usize = 128;
/// The cells of a ring that has yet to grow.
const FIRST_CELLS: usize = 8;
pub(super) const BOUNCE_BYTES: usize = 16 << 20;
pub(super) const PAGE: usize = 4096;

/// The bytes of a pool of bounce buffers.
#[repr(C, align(4096))]
pub(super) struct BounceMemory(UnsafeCell<[u8; BOUNCE_BYTES]>);

// SAFETY: the bounce buffers are only copied to and from through raw pointers, in the order that the rings impose.
unsafe impl Sync for BounceMemory {}
// SAFETY: it holds only bytes in a cell.
unsafe impl Shared for BounceMemory {}
// SAFETY: a doorbell holds only atomic numbers.
unsafe impl Shared for Doorbell {}

impl BounceMemory {
    /// The address of an offset in the bounce buffers, which is not checked.
    #[inline(always)]
    pub fn bounce_address(&self, offset: usize) -> *mut u8 {
        self.0.get().cast::<u8>().wrapping_add(offset)
    }

    /// The bytes that a peer's cell points to, if they lie within the bounce buffers.
    #[inline(always)]
    pub fn bounce_span(&self, offset: u64, len: u64) -> Option<Span<'_>> {
        if offset.checked_add(len)? > BOUNCE_BYTES as u64 {
            return None;
        }
        // SAFETY: the bytes were just checked to lie within `self`.
        Some(unsafe { Span::new(self.bounce_address(offset as usize), len as usize) })
    }
}

/// What a process shows to one peer or several.
pub(super) struct ProcessMemory {
    pub bounce: Mapped<BounceMemory>,
    pub doorbell: Mapped<Doorbell>,
}

impl ProcessMemory {
    /// In a file of its own, the doorbell follows the bounce buffers.
    const LEN: usize = BOUNCE_BYTES + PAGE;

    pub fn create() -> io::Result<(Self, File)> {
        let (segment, file) = Segment::create(Self::LEN)?;
        Ok((Self::in_segment(&segment), file))
    }

    fn in_segment(segment: &Segment) -> Self {
        Self { bounce: segment.get(0), doorbell: segment.get(BOUNCE_BYTES) }
    }
}

/// One direction of a pair's memory, but for the cells that its ring grows into.
#[repr(C)]
pub(super) struct Direction {
    counters: Counters,
    requests: [DoorbellRequest; 2],
    /// The producer's.
    pub attach_key: AttachKey,
    /// The consumer's.
    pub wish: Wish,
    /// Of the pulls that the producer splits.
    pub claims: Claims,
    first_cells: [Cell; FIRST_CELLS],
}

// SAFETY: a direction holds only atomic numbers, and padding that is never read.
unsafe impl Shared for Direction {}
// SAFETY: a cell holds only atomic numbers.
unsafe impl Shared for Cell {}

impl Direction {
    /// The consumer's request to be told of arrivals.
    #[inline(always)]
    pub fn on_arrival(&self) -> &DoorbellRequest {
        &self.requests[0]
    }

    /// The producer's request to be told of room.
    #[inline(always)]
    pub fn on_room(&self) -> &DoorbellRequest {
        &self.requests[1]
    }

    /// The words that come before the claims, which only a peer that may write to this process anyway can misuse.
    #[cfg(feature = "sim")]
    pub fn counters(&self) -> &[std::sync::atomic::AtomicU64] {
        // SAFETY: a direction lies in mapped memory, so its padding is initialized too, and only atomics touch it.
        let words: &[_; size_of::<Self>() / 8] = unsafe { &*std::ptr::from_ref(self).cast() };
        &words[..std::mem::offset_of!(Self, claims) / 8]
    }
}

/// One side's view of a direction.
#[derive(Clone)]
pub(super) struct DirectionRef {
    pub ring: Ring,
    direction: Mapped<Direction>,
}

impl Deref for DirectionRef {
    type Target = Direction;

    #[inline(always)]
    fn deref(&self) -> &Direction {
        &self.direction
    }
}

/// The two rings of a connection.
pub(super) struct Rings {
    pub outbound: DirectionRef,
    pub inbound: DirectionRef,
}

impl Rings {
    /// The bytes of two directions, and of the cells that they grow into.
    pub const DIRECTIONS_LEN: usize = 2 * size_of::<Direction>();
    pub const CELLS_LEN: usize = 2 * size_of::<[Cell; CELLS]>();
    /// In a file of their own, those cells follow the first page.
    const LEN: usize = PAGE + Self::CELLS_LEN;

    /// Those whose directions and cells are at these offsets. One of the two sides `is_first`.
    pub fn at(segment: &Segment, directions: usize, cells: usize, is_first: bool) -> Self {
        let view = |index: usize| {
            let direction = segment.get::<Direction>(directions + index * size_of::<Direction>());
            let cells = segment.slice(cells + index * size_of::<[Cell; CELLS]>(), CELLS);
            // SAFETY: all three lie in the segment, which `direction` keeps mapped for as long as the ring lives.
            let ring = unsafe { Ring::new(&direction.counters, &direction.first_cells, cells) };
            DirectionRef { ring, direction }
        };
        Self { outbound: view(usize::from(!is_first)), inbound: view(usize::from(is_first)) }
    }
}

/// The memory of a connection, gathered during its handshake. The requester makes the rings.
#[derive(Default)]
pub(crate) struct Memory {
    pub(super) rings: Option<Rings>,
    pub(super) peer: Option<ProcessMemory>,
    /// The bounce buffers for this peer alone, if it does not get the common ones.
    pub(super) private: Option<BounceBuffers>,
}

impl Memory {
    /// Makes new rings, and gives their descriptor.
    pub fn create_rings(&mut self) -> io::Result<File> {
        let (segment, file) = Segment::create(Rings::LEN)?;
        self.rings = Some(Rings::at(&segment, 0, PAGE, true));
        Ok(file)
    }

    pub fn has_rings(&self) -> bool {
        self.rings.is_some()
    }

    /// Maps the rings that the peer has made.
    pub fn attach_rings(&mut self, file: &File) -> io::Result<()> {
        self.rings = Some(Rings::at(&Segment::attach(file, Rings::LEN)?, 0, PAGE, false));
        Ok(())
    }

    /// Maps the peer's doorbell and bounce buffers.
    pub fn attach_peer(&mut self, file: &File) -> io::Result<()> {
        self.peer = Some(ProcessMemory::in_segment(&Segment::attach(file, ProcessMemory::LEN)?));
        Ok(())
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn a_pair_that_says_little_shares_at_most_two_kib() {
    const { assert!(Rings::DIRECTIONS_LEN <= 2048) };
}
