//! A ring of cache lines with one producer and one consumer.
//!
//! A cell is published by the sequence number in its own first byte, so a message moves one line between the cores,
//! and neither side needs a locked instruction. The producer reads the consumer's count only when it runs out of room.
//!
//! Each side keeps its own count in private memory, so that a peer cannot move it. The number of cells is a power of
//! two up to 128, so that a cell's sequence number differs from one lap to the next, and at first from zero.
//!
//! A ring begins with a few cells, so that a pair which says little costs little. Once those are full, or have been
//! used for long, it *grows*: the producer publishes a cell that says so, and both sides go on in the other cells.

use std::hint::spin_loop;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::prefetch;
use crate::sync::atomic::AtomicU64;

/// The consumer still caches a cell from the last lap, so the producer starts to take it back this much earlier.
const WRITE_AHEAD: u64 = 4;
const READ_AHEAD: u64 = 8;
/// About a microsecond passes between a full ring's looks at its consumer.
const PAUSES_PER_LOOK: usize = 48;
const LOOKS_FOR_ROOM: usize = 8;
/// A ring that has carried so many cells grows even if it was never full, since a short lap is slower. The
/// producer sees that within one more lap.
const GROW_AFTER: u64 = 64;
/// The first word of the cell after which the ring has grown. No frame begins with it.
const GROWN: u64 = !0xff;

/// The low byte of the first word belongs to the ring.
#[repr(C, align(64))]
pub(super) struct Cell(pub [AtomicU64; 8]);

/// Two cache lines, as processors fetch them in pairs.
#[repr(C, align(128))]
pub(super) struct Padded<T>(pub T);

#[repr(C)]
pub(super) struct Counters {
    consumed: Padded<AtomicU64>,
    /// A copy of the producer's count, only for [`Ring::claim_next_cell`].
    produced: Padded<AtomicU64>,
}

/// One side's view of a ring.
#[derive(Clone)]
pub(super) struct Ring {
    counters: NonNull<Counters>,
    current: Cells,
    grown: Cells,
}

// SAFETY: it acts as shared references to atomics.
unsafe impl Send for Ring {}

#[derive(Clone, Copy, PartialEq)]
struct Cells {
    start: NonNull<Cell>,
    /// One less than their number.
    mask: usize,
}

impl Cells {
    fn new(cells: &[Cell]) -> Self {
        assert!(cells.len().is_power_of_two() && cells.len() <= 128);
        Self { start: NonNull::from(cells).cast(), mask: cells.len() - 1 }
    }
}

impl Ring {
    /// A ring that begins with the cells `first`, and grows into those of `grown`. All are zero until it is used.
    ///
    /// # Safety
    /// The three outlive the ring and its clones.
    pub unsafe fn new(counters: &Counters, first: &[Cell], grown: &[Cell]) -> Self {
        Self { counters: counters.into(), current: Cells::new(first), grown: Cells::new(grown) }
    }

    /// How many cells the consumer has finished with, if it is honest.
    #[inline(always)]
    pub fn consumed(&self) -> u64 {
        self.counters().consumed.0.load(Acquire)
    }

    /// For the producer's process: starts to take the next cell's line from the consumer, which polls it.
    ///
    /// If the cell is then filled within about the time that a line travels, the consumer's next look finds the
    /// message, which has cost one transfer instead of two. Otherwise the consumer takes the line back.
    ///
    /// Only the producer's own view learns that the ring has grown, so this assumes it.
    #[inline(always)]
    pub fn claim_next_cell(&self) {
        prefetch::to_write(self.cell_in(self.grown, self.counters().produced.0.load(Relaxed)));
    }

    /// The cell that follows `count` others.
    #[inline(always)]
    pub fn cell(&self, count: u64) -> &Cell {
        self.cell_in(self.current, count)
    }

    #[inline(always)]
    fn cell_in(&self, cells: Cells, count: u64) -> &Cell {
        // SAFETY: the mask keeps the index within the cells, which outlive `self`.
        unsafe { cells.start.add(count as usize & cells.mask).as_ref() }
    }

    #[inline(always)]
    fn counters(&self) -> &Counters {
        // SAFETY: the caller of `new` has promised that they outlive `self`.
        unsafe { self.counters.as_ref() }
    }

    fn has_grown(&self) -> bool {
        self.current == self.grown
    }

    /// How many cells may be unconsumed. One of the first cells stays free, to say that the ring has grown.
    fn capacity(&self) -> u64 {
        self.current.mask as u64 + u64::from(self.has_grown())
    }
}

/// The sequence number of the cell that follows `count` others.
#[inline(always)]
fn sequence(count: u64) -> u8 {
    (count + 1) as u8
}

#[derive(Default)]
pub(super) struct Consumer {
    count: u64,
}

impl Consumer {
    #[inline(always)]
    pub fn consumed(&self) -> u64 {
        self.count
    }

    /// The next cell and its first word, if it is published.
    #[inline(always)]
    pub fn peek<'a>(&self, ring: &'a Ring) -> Option<(u64, &'a Cell)> {
        let cell = ring.cell(self.count);
        let first = cell.0[0].load(Acquire);
        (first as u8 == sequence(self.count)).then_some((first, cell))
    }

    /// Gives the next cell, and the memory that it points to, back to the producer.
    #[inline(always)]
    pub fn release(&mut self, ring: &Ring) {
        self.count += 1;
        ring.counters().consumed.0.store(self.count, Release);
    }

    /// Whether a cell with this first word holds no frame, but says that the ring has grown.
    #[inline(always)]
    pub fn says_grown(first: u64) -> bool {
        first >= GROWN
    }

    /// Releases such a cell, and goes on in the new ones.
    #[cold]
    pub fn follow_growth(&mut self, ring: &mut Ring) {
        self.release(ring);
        ring.current = ring.grown;
    }

    /// Starts to fetch the next cell.
    #[inline(always)]
    pub fn prefetch(&self, ring: &Ring) {
        prefetch::to_read(ring.cell(self.count));
    }

    /// For a consumer that has fallen behind: starts to fetch a cell that it will soon want.
    #[inline(always)]
    pub fn read_ahead(&self, ring: &Ring) {
        prefetch::to_read(ring.cell(self.count + READ_AHEAD));
    }
}

#[derive(Default)]
pub(super) struct Producer {
    count: u64,
    /// The consumer's count as it was last read.
    consumed: u64,
    /// The count at which the ring is full, by that.
    full_at: u64,
    /// The value of `full_at` at which the consumer was last seen to stand still.
    stalled_at: u64,
}

impl Producer {
    pub fn new(ring: &Ring) -> Self {
        Self { full_at: ring.capacity(), ..Self::default() }
    }

    #[inline(always)]
    pub fn produced(&self) -> u64 {
        self.count
    }

    /// Whether there is room, and fewer than `limit` cells are unconsumed.
    #[inline(always)]
    pub fn is_under(&mut self, ring: &mut Ring, limit: usize) -> bool {
        let is_under = |producer: &Self| producer.is_known_to_have_room() && producer.unconsumed() < limit as u64;
        if !is_under(self) {
            self.read_consumed(ring);
        }
        is_under(self)
    }

    /// Whether there is room. A full ring is waited for, but only while its consumer is seen to move.
    #[inline(always)]
    pub fn has_room(&mut self, ring: &mut Ring) -> bool {
        self.is_known_to_have_room() || self.await_room(ring)
    }

    /// Whether there is room by the consumer's count as it was last read.
    #[inline(always)]
    pub fn is_known_to_have_room(&self) -> bool {
        self.count < self.full_at
    }

    /// Fills the next cell and publishes it. There must be room. The low byte of `first` is zero.
    #[inline(always)]
    pub fn publish(&mut self, ring: &Ring, first: u64, fill: impl FnOnce(&Cell)) {
        let count = self.count;
        let (cell, ahead, counters) = (ring.cell(count), ring.cell(count + WRITE_AHEAD), ring.counters());
        fill(cell);
        cell.0[0].store(first | u64::from(sequence(count)), Release);
        self.count = count + 1;
        counters.produced.0.store(count + 1, Relaxed);
        prefetch::to_write(ahead);
    }

    #[inline(always)]
    fn unconsumed(&self) -> u64 {
        self.count - self.consumed
    }

    #[inline(always)]
    fn read_consumed(&mut self, ring: &mut Ring) {
        self.consumed = ring.consumed().min(self.count);
        if !ring.has_grown() && (self.unconsumed() >= ring.capacity() || self.count >= GROW_AFTER) {
            self.grow(ring);
        }
        self.full_at = self.consumed + ring.capacity();
    }

    /// The ring has carried fewer than 128 cells, so no sequence number of its next lap is zero, as the new cells' are.
    #[cold]
    #[inline(never)]
    fn grow(&mut self, ring: &mut Ring) {
        self.publish(ring, GROWN, |_| {});
        ring.current = ring.grown;
    }

    /// Keeping step with a busy consumer costs less than queueing on the heap. Waiting for many cells at a time leaves
    /// it the cache line that holds its count.
    #[cold]
    #[inline(never)]
    fn await_room(&mut self, ring: &mut Ring) -> bool {
        self.read_consumed(ring);
        for _ in 0..LOOKS_FOR_ROOM {
            if self.unconsumed() <= ring.capacity() * 3 / 4 || self.full_at == self.stalled_at {
                break;
            }
            (0..PAUSES_PER_LOOK).for_each(|_| spin_loop());
            self.stalled_at = self.full_at;
            self.read_consumed(ring);
        }
        self.is_known_to_have_room()
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::cell::Cell as Memory;
    use loom::sync::Arc;
    use loom::thread;

    use super::*;
    use crate::sync::spin_until;

    /// The shared part of a ring whose two cells grow into two others.
    struct Shared(Counters, [[Cell; 2]; 2]);

    impl Shared {
        fn new() -> Arc<Self> {
            let cells = || std::array::from_fn(|_| Cell(std::array::from_fn(|_| AtomicU64::new(0))));
            let counters = Counters { consumed: Padded(AtomicU64::new(0)), produced: Padded(AtomicU64::new(0)) };
            Arc::new(Self(counters, [cells(), cells()]))
        }

        fn with_ring(&self, work: impl FnOnce(&mut Ring)) {
            // SAFETY: no model lets the ring outlive this call.
            work(&mut unsafe { Ring::new(&self.0, &self.1[0], &self.1[1]) });
        }
    }

    /// Runs `read` on each of `count` cells, and releases it.
    fn consume(ring: &mut Ring, count: u64, read: impl Fn(u64, u64, &Cell)) {
        let mut consumer = Consumer::default();
        for number in 1..=count {
            spin_until(|| {
                let Some((first, cell)) = consumer.peek(ring) else { return false };
                if Consumer::says_grown(first) {
                    consumer.follow_growth(ring);
                    return false;
                }
                read(number, first, cell);
                true
            });
            consumer.release(ring);
        }
    }

    #[test]
    fn cells_arrive_whole_and_in_order_across_a_lap_and_growth() {
        loom::model(|| {
            let shared = Shared::new();
            let theirs = Arc::clone(&shared);
            let produce = |ring: &mut Ring| {
                let mut producer = Producer::new(ring);
                for number in 1..=3 {
                    spin_until(|| producer.is_under(ring, 2));
                    producer.publish(ring, number << 8, |cell| cell.0[7].store(number, Relaxed));
                }
            };
            let thread = thread::spawn(move || theirs.with_ring(produce));
            let check = |number, first, cell: &Cell| assert_eq!([first >> 8, cell.0[7].load(Relaxed)], [number; 2]);
            shared.with_ring(|ring| consume(ring, 3, check));
            thread.join().unwrap();
        });
    }

    /// The buffer is plain memory, so loom fails the model unless the consumed count orders each read before the next
    /// write.
    #[test]
    fn a_bounce_buffer_is_rewritten_only_after_it_was_read() {
        loom::model(|| {
            let (shared, buffer) = (Shared::new(), Arc::new(Memory::new(0)));
            let (theirs, their_buffer) = (Arc::clone(&shared), Arc::clone(&buffer));
            let produce = move |ring: &mut Ring| {
                let mut producer = Producer::new(ring);
                for number in 1..=2 {
                    spin_until(|| ring.consumed() == producer.produced());
                    producer.publish(ring, 0, |_| their_buffer.set(number));
                }
            };
            let thread = thread::spawn(move || theirs.with_ring(produce));
            shared.with_ring(|ring| consume(ring, 2, |number, _, _| assert_eq!(buffer.get(), number)));
            thread.join().unwrap();
        });
    }
}
