//! The layout of the memory that a process shares with each shm peer, and with all of them.

use std::cell::UnsafeCell;
use std::io;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::attach::AttachKey;
use super::doorbell::{Doorbell, DoorbellRequest};
use super::ring::{Padded, Ring};
use super::segment::{Segment, Shared};
use crate::os::fork::CloseOnFork;
use crate::types::buffer::Span;

pub(super) const CELLS: usize = 128;
pub(super) const BOUNCE_BYTES: usize = 16 << 20;

/// What a process shows to all its peers.
#[repr(C)]
pub(super) struct ProcessMemory {
    pub doorbell: Doorbell,
    padding: UnsafeCell<[u8; 4096 - size_of::<Doorbell>()]>,
    bounce: UnsafeCell<[u8; BOUNCE_BYTES]>,
}

// SAFETY: the bounce buffers are only copied to and from through raw pointers, in the order that the rings impose.
unsafe impl Sync for ProcessMemory {}
// SAFETY: it holds only atomics, and bytes in cells.
unsafe impl Shared for ProcessMemory {}

impl ProcessMemory {
    /// The address of an offset in the bounce buffers, which is not checked.
    #[inline(always)]
    pub fn bounce_address(&self, offset: usize) -> *mut u8 {
        self.bounce.get().cast::<u8>().wrapping_add(offset)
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

/// One direction of a pair's memory.
#[repr(C)]
pub(super) struct Direction {
    pub ring: Ring<CELLS>,
    requests: Padded<[DoorbellRequest; 2]>,
    /// The producer's.
    pub attach_key: AttachKey,
}

// SAFETY: it holds only atomics.
unsafe impl Shared for [Direction; 2] {}

impl Direction {
    /// The consumer's request to be told of arrivals.
    #[inline(always)]
    pub fn on_arrival(&self) -> &DoorbellRequest {
        &self.requests.0[0]
    }

    /// The producer's request to be told of room.
    #[inline(always)]
    pub fn on_room(&self) -> &DoorbellRequest {
        &self.requests.0[1]
    }

    /// The words that follow the cells.
    #[cfg(feature = "sim")]
    pub fn counters(&self) -> &[std::sync::atomic::AtomicU64] {
        // SAFETY: a direction lies in mapped memory, so its padding is initialized too, and only atomics touch it.
        let words: &[_; size_of::<Self>() / 8] = unsafe { &*std::ptr::from_ref(self).cast() };
        &words[8 * CELLS..]
    }
}

/// A direction that is reached by one load, and kept mapped.
#[derive(Clone)]
pub(super) struct DirectionRef {
    direction: NonNull<Direction>,
    _mapping: Arc<Segment<[Direction; 2]>>,
}

// SAFETY: it acts as an `Arc<Direction>`, and a direction holds only atomics.
unsafe impl Send for DirectionRef {}

impl DirectionRef {
    fn both(mapping: Segment<[Direction; 2]>) -> [Self; 2] {
        let mapping = Arc::new(mapping);
        [0, 1].map(|index| Self { direction: NonNull::from(&mapping[index]), _mapping: Arc::clone(&mapping) })
    }
}

impl Deref for DirectionRef {
    type Target = Direction;

    #[inline(always)]
    fn deref(&self) -> &Direction {
        // SAFETY: it points into the mapping, which `self` keeps alive.
        unsafe { self.direction.as_ref() }
    }
}

/// The memory of a connection, gathered during its handshake. The requester makes the rings.
pub(crate) struct Memory {
    pub(super) outbound: DirectionRef,
    pub(super) inbound: DirectionRef,
    pub(super) peer: Option<Segment<ProcessMemory>>,
}

impl Memory {
    /// New rings, and their descriptor.
    pub fn create() -> io::Result<(Self, CloseOnFork<OwnedFd>)> {
        let (mapping, file) = Segment::create()?;
        let [outbound, inbound] = DirectionRef::both(mapping);
        Ok((Self { outbound, inbound, peer: None }, file))
    }

    /// Maps the rings that the peer has made.
    pub fn attach(rings: &CloseOnFork<OwnedFd>) -> io::Result<Self> {
        let [inbound, outbound] = DirectionRef::both(Segment::attach(rings)?);
        Ok(Self { outbound, inbound, peer: None })
    }

    /// Maps the peer's doorbell and bounce buffers.
    pub fn attach_peer(&mut self, file: &CloseOnFork<OwnedFd>) -> io::Result<()> {
        self.peer = Some(Segment::attach(file)?);
        Ok(())
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn a_pair_shares_five_pages() {
    assert_eq!(size_of::<[Direction; 2]>().div_ceil(4096), 5);
}
