//! A bounded, resizable queue with one producer and many consumers.
//!
//! Items are numbered by position. The producer fills the slot of position `tail` and publishes it by advancing
//! `tail`; a consumer claims position `head` by advancing `head`, and then empties the slot.
//!
//! Items never move. To grow, the producer starts a larger block of slots at its current position and leaves earlier
//! items where they are. Blocks last as long as the ring, so consumers need no reclamation scheme; as each is at least
//! twice the last, the old ones together are smaller than the newest.

use std::fmt;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use crate::sync::{Cell, UnsafeCell};

/// Makes a ring that holds up to `capacity` items.
///
/// # Panics
/// If that many items cannot be allocated.
pub fn ring<T>(capacity: usize) -> (Producer<T>, Consumer<T>) {
    let ring = Arc::new(Ring {
        head: CachePadded::new(AtomicU64::new(0)),
        tail: CachePadded::new(AtomicU64::new(0)),
        capacity: AtomicUsize::new(capacity),
        newest: AtomicPtr::new(Block::allocate(0, capacity, ptr::null_mut())),
    });
    (Producer { ring: Arc::clone(&ring), known_head: 0 }, Consumer { ring })
}

/// The end of a ring that adds items.
pub struct Producer<T> {
    ring: Arc<Ring<T>>,
    /// A past value of `head`, so that a push reads the consumers' cache line only when the ring looks full.
    known_head: u64,
}

impl<T> Producer<T> {
    /// Appends an item, with no locked instruction.
    ///
    /// # Errors
    /// Gives the item back if the ring is full.
    #[inline]
    pub fn push(&mut self, item: T) -> Result<(), T> {
        let ring = &*self.ring;
        let tail = ring.tail.load(Relaxed);
        let capacity = ring.capacity.load(Relaxed) as u64;
        if tail - self.known_head >= capacity {
            self.known_head = ring.head.load(Acquire);
            if tail - self.known_head >= capacity {
                return Err(item);
            }
        }
        let mut slot = ring.newest().slot(tail);
        if slot.occupied.load(Acquire) {
            // One consumer stalled in mid-pop while others went round the ring. Step aside rather than wait for it.
            slot = self.grow(ring.newest().slots.len()).slot(tail);
        }
        // SAFETY: the slot's last consumer has released it, and no other can claim it until `tail` advances.
        slot.item.with_mut(|place| unsafe { (*place).write(item) });
        slot.occupied.store(true, Relaxed);
        ring.tail.store(tail + 1, Release);
        Ok(())
    }

    /// Changes the capacity and keeps the queued items. Shrinking gives no memory back.
    ///
    /// # Errors
    /// Gives the number of queued items if it exceeds `capacity`.
    ///
    /// # Panics
    /// If that many items cannot be allocated.
    pub fn resize(&mut self, capacity: usize) -> Result<(), usize> {
        let queued = self.ring.len();
        if queued > capacity {
            return Err(queued);
        }
        if capacity >= self.ring.newest().slots.len() {
            self.grow(capacity);
        }
        self.ring.capacity.store(capacity, Relaxed);
        Ok(())
    }

    /// The most items that the ring holds.
    pub fn capacity(&self) -> usize {
        self.ring.capacity.load(Relaxed)
    }

    #[cold]
    fn grow(&self, capacity: usize) -> &Block<T> {
        let ring = &*self.ring;
        ring.newest.store(Block::allocate(ring.tail.load(Relaxed), capacity, ring.newest.load(Relaxed)), Release);
        ring.newest()
    }
}

/// The end of a ring that removes items. Threads may share it.
pub struct Consumer<T> {
    ring: Arc<Ring<T>>,
}

impl<T> Consumer<T> {
    /// Removes the oldest item. Finding the ring empty writes nothing.
    #[inline]
    pub fn pop(&self) -> Option<T> {
        self.ring.pop()
    }

    /// How many items are queued.
    pub fn len(&self) -> usize {
        self.ring.len()
    }

    /// Whether no item is queued.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The most items that the ring holds.
    pub fn capacity(&self) -> usize {
        self.ring.capacity.load(Relaxed)
    }
}

impl<T> Clone for Consumer<T> {
    fn clone(&self) -> Self {
        Self { ring: Arc::clone(&self.ring) }
    }
}

impl<T> fmt::Debug for Producer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").field("len", &self.ring.len()).field("capacity", &self.capacity()).finish()
    }
}

impl<T> fmt::Debug for Consumer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("len", &self.len()).field("capacity", &self.capacity()).finish()
    }
}

struct Ring<T> {
    head: CachePadded<AtomicU64>,
    tail: CachePadded<AtomicU64>,
    capacity: AtomicUsize,
    newest: AtomicPtr<Block<T>>,
}

// SAFETY: the ring owns its items and hands each to exactly one thread, by value.
unsafe impl<T: Send> Send for Ring<T> {}
// SAFETY: no reference to an item is ever shared, and all else that threads share is atomic or never written.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> Ring<T> {
    fn newest(&self) -> &Block<T> {
        // SAFETY: blocks are published whole and freed only with the ring.
        unsafe { &*self.newest.load(Acquire) }
    }

    fn len(&self) -> usize {
        // `head` is read on both sides of `tail`, so that the answer was true at some moment.
        let mut head = self.head.load(Acquire);
        loop {
            let tail = self.tail.load(Acquire);
            match self.head.load(Acquire) {
                same if same == head => return (tail - head) as usize,
                later => head = later,
            }
        }
    }

    #[inline]
    fn pop(&self) -> Option<T> {
        let mut position = self.head.load(Acquire);
        loop {
            if position == self.tail.load(Acquire) {
                return None;
            }
            match self.head.compare_exchange_weak(position, position + 1, AcqRel, Acquire) {
                Ok(_) => break,
                Err(head) => position = head,
            }
        }
        let mut block = self.newest();
        while position < block.first.get() {
            // SAFETY: only the oldest block has no predecessor, and it starts at position 0.
            block = unsafe { &*block.older };
        }
        let slot = block.slot(position);
        // SAFETY: `tail` published this position, and the exchange gave it to this thread alone.
        let item = slot.item.with_mut(|place| unsafe { (*place).assume_init_read() });
        slot.occupied.store(false, Release);
        Some(item)
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
        let mut block = self.newest.load(Relaxed);
        while !block.is_null() {
            // SAFETY: each block came from `Box::into_raw` and is in the chain once.
            block = unsafe { Box::from_raw(block) }.older;
        }
    }
}

/// The slots for every position from `first` until the next block starts.
struct Block<T> {
    /// Never changed. As a cell, it lets loom check that a block is published whole.
    first: Cell<u64>,
    slots: Box<[Slot<T>]>,
    older: *mut Block<T>,
}

impl<T> Block<T> {
    fn allocate(first: u64, capacity: usize, older: *mut Self) -> *mut Self {
        // The spare slot is the one that a lone consumer may still be emptying while the ring is full again.
        let count = capacity.saturating_add(1).checked_next_power_of_two().unwrap_or(usize::MAX);
        let slot = |_| Slot { occupied: AtomicBool::new(false), item: UnsafeCell::new(MaybeUninit::uninit()) };
        Box::into_raw(Box::new(Self { first: Cell::new(first), slots: (0..count).map(slot).collect(), older }))
    }

    fn slot(&self, position: u64) -> &Slot<T> {
        &self.slots[position as usize & (self.slots.len() - 1)]
    }
}

struct Slot<T> {
    occupied: AtomicBool,
    item: UnsafeCell<MaybeUninit<T>>,
}
