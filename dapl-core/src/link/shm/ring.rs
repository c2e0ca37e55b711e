//! A ring of cache lines with one producer and one consumer.
//!
//! A cell is published by the sequence number in its own first byte, so a message moves one line between the cores,
//! and neither side needs a locked instruction. The producer reads the consumer's count only when it runs out of room.
//!
//! Each side keeps its own count in private memory, so that a peer cannot move it. `N` is a power of two up to 128, so
//! that a cell's sequence number differs from one lap to the next, and at first from zero.

#![deny(unsafe_code)]

use std::hint::spin_loop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::prefetch;
use crate::sync::atomic::AtomicU64;

/// The consumer still caches a cell from the last lap, so the producer starts to take it back this much earlier.
const WRITE_AHEAD: u64 = 4;
const READ_AHEAD: u64 = 8;
/// About a microsecond passes between a full ring's looks at its consumer.
const PAUSES_PER_LOOK: usize = 48;
const LOOKS_FOR_ROOM: usize = 8;

/// The low byte of the first word belongs to the ring.
#[repr(transparent)]
pub(super) struct Cell(pub [AtomicU64; 8]);

/// Two cache lines, as processors fetch them in pairs.
#[repr(C, align(128))]
pub(super) struct Padded<T>(pub T);

#[repr(C)]
pub(super) struct Ring<const N: usize> {
    cells: [Cell; N],
    consumed: Padded<AtomicU64>,
    /// A copy of the producer's count, only for [`claim_next_cell`](Self::claim_next_cell).
    produced: Padded<AtomicU64>,
}

impl<const N: usize> Ring<N> {
    /// How many cells the consumer has finished with, if it is honest.
    #[inline(always)]
    pub fn consumed(&self) -> u64 {
        self.consumed.0.load(Acquire)
    }

    /// For the producer's process: starts to take the next cell's line from the consumer, which polls it.
    ///
    /// If the cell is then filled within about the time that a line travels, the consumer's next look finds the
    /// message, which has cost one transfer instead of two. Otherwise the consumer takes the line back.
    #[inline(always)]
    pub fn claim_next_cell(&self) {
        prefetch::to_write(self.cell(self.produced.0.load(Relaxed)));
    }

    /// The cell that follows `count` others.
    #[inline(always)]
    pub fn cell(&self, count: u64) -> &Cell {
        const { assert!(N.is_power_of_two() && N <= 128) };
        &self.cells[count as usize % N]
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
    pub fn peek<'a, const N: usize>(&self, ring: &'a Ring<N>) -> Option<(u64, &'a Cell)> {
        let cell = ring.cell(self.count);
        let first = cell.0[0].load(Acquire);
        (first as u8 == sequence(self.count)).then_some((first, cell))
    }

    /// Gives the next cell, and the memory that it points to, back to the producer.
    #[inline(always)]
    pub fn release<const N: usize>(&mut self, ring: &Ring<N>) {
        self.count += 1;
        ring.consumed.0.store(self.count, Release);
    }

    /// Starts to fetch the next cell.
    #[inline(always)]
    pub fn prefetch<const N: usize>(&self, ring: &Ring<N>) {
        prefetch::to_read(ring.cell(self.count));
    }

    /// For a consumer that has fallen behind: starts to fetch a cell that it will soon want.
    #[inline(always)]
    pub fn read_ahead<const N: usize>(&self, ring: &Ring<N>) {
        prefetch::to_read(ring.cell(self.count + READ_AHEAD));
    }
}

pub(super) struct Producer<const N: usize> {
    count: u64,
    /// The count at which the ring is full, by the consumer's count as it was last read.
    full_at: u64,
    /// The value of `full_at` at which the consumer was last seen to stand still.
    stalled_at: u64,
}

impl<const N: usize> Producer<N> {
    pub const START: Self = Self { count: 0, full_at: N as u64, stalled_at: 0 };

    #[inline(always)]
    pub fn produced(&self) -> u64 {
        self.count
    }

    /// Whether fewer than `limit` cells are unconsumed.
    #[inline(always)]
    pub fn is_under(&mut self, ring: &Ring<N>, limit: usize) -> bool {
        if self.unconsumed() >= limit as u64 {
            self.read_consumed(ring);
        }
        self.unconsumed() < limit as u64
    }

    /// Whether there is room. A full ring is waited for, but only while its consumer is seen to move.
    #[inline(always)]
    pub fn has_room(&mut self, ring: &Ring<N>) -> bool {
        self.is_known_to_have_room() || self.await_room(ring)
    }

    /// Whether there is room by the consumer's count as it was last read.
    #[inline(always)]
    pub fn is_known_to_have_room(&self) -> bool {
        self.count < self.full_at
    }

    /// Fills the next cell and publishes it. There must be room. The low byte of `first` is zero.
    #[inline(always)]
    pub fn publish(&mut self, ring: &Ring<N>, first: u64, fill: impl FnOnce(&Cell)) {
        let count = self.count;
        let cell = ring.cell(count);
        fill(cell);
        cell.0[0].store(first | u64::from(sequence(count)), Release);
        self.count = count + 1;
        ring.produced.0.store(count + 1, Relaxed);
        prefetch::to_write(ring.cell(count + WRITE_AHEAD));
    }

    #[inline(always)]
    fn unconsumed(&self) -> u64 {
        (self.count + N as u64).saturating_sub(self.full_at)
    }

    #[inline(always)]
    fn read_consumed(&mut self, ring: &Ring<N>) {
        self.full_at = ring.consumed().min(self.count) + N as u64;
    }

    /// Keeping step with a busy consumer costs less than queueing on the heap. Waiting for many cells at a time leaves
    /// it the cache line that holds its count.
    #[cold]
    #[inline(never)]
    fn await_room(&mut self, ring: &Ring<N>) -> bool {
        self.read_consumed(ring);
        for _ in 0..LOOKS_FOR_ROOM {
            if self.unconsumed() <= (N * 3 / 4) as u64 || self.full_at == self.stalled_at {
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

    const N: usize = 2;

    fn ring() -> Arc<Ring<N>> {
        let cells = std::array::from_fn(|_| Cell(std::array::from_fn(|_| AtomicU64::new(0))));
        Arc::new(Ring { cells, consumed: Padded(AtomicU64::new(0)), produced: Padded(AtomicU64::new(0)) })
    }

    /// Runs `read` on each of `count` cells, and releases it.
    fn consume(ring: &Ring<N>, count: u64, read: impl Fn(u64, u64, &Cell)) {
        let mut consumer = Consumer::default();
        for number in 1..=count {
            spin_until(|| consumer.peek(ring).inspect(|(first, cell)| read(number, *first, cell)).is_some());
            consumer.release(ring);
        }
    }

    #[test]
    fn cells_arrive_whole_and_in_order_across_a_lap() {
        loom::model(|| {
            let ring = ring();
            let theirs = Arc::clone(&ring);
            let thread = thread::spawn(move || {
                let mut producer = Producer::START;
                for number in 1..=3 {
                    while !producer.has_room(&theirs) {
                        thread::yield_now();
                    }
                    producer.publish(&theirs, number << 8, |cell| cell.0[7].store(number, Relaxed));
                }
            });
            consume(&ring, 3, |number, first, cell| assert_eq!([first >> 8, cell.0[7].load(Relaxed)], [number; 2]));
            thread.join().unwrap();
        });
    }

    /// The buffer is plain memory, so loom fails the model unless the consumed count orders each read before the next
    /// write.
    #[test]
    fn a_bounce_buffer_is_rewritten_only_after_it_was_read() {
        loom::model(|| {
            let (ring, buffer) = (ring(), Arc::new(Memory::new(0)));
            let (theirs, their_buffer) = (Arc::clone(&ring), Arc::clone(&buffer));
            let thread = thread::spawn(move || {
                let mut producer = Producer::START;
                for number in 1..=2 {
                    spin_until(|| theirs.consumed() == producer.produced());
                    producer.publish(&theirs, 0, |_| their_buffer.set(number));
                }
            });
            consume(&ring, 2, |number, _, _| assert_eq!(buffer.get(), number));
            thread.join().unwrap();
        });
    }
}
