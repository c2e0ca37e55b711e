//! A ring of cache lines with one producer and one consumer.
//!
//! A cell is published by the lap number in its own first byte, so a message moves one line between the cores, and
//! neither side needs a locked instruction. The producer reads the consumer's count only when it runs out of room.

use std::hint::spin_loop;
use std::mem;
#[cfg(not(all(test, loom)))]
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[cfg(all(test, loom))]
use loom::sync::atomic::AtomicU64;

use super::prefetch;

/// The low seven bits of the first word belong to the ring.
pub(super) type Cell = [AtomicU64; 8];

pub(super) const LAP_MASK: u64 = 0x7f;

/// The consumer still caches a cell from the last lap, so the producer starts to take it back this much earlier.
const WRITE_AHEAD: usize = 2;
const READ_AHEAD: usize = 8;
/// About a microsecond passes between a full ring's looks at its consumer.
const PAUSES_PER_LOOK: usize = 48;
const LOOKS_FOR_ROOM: usize = 8;

#[inline(always)]
pub(super) fn fill<const N: usize>(words: &[AtomicU64], values: [u64; N]) {
    for index in 0..N {
        words[index].store(values[index], Relaxed);
    }
}

/// Two lines, as processors fetch them in pairs.
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub T);

#[repr(C)]
pub(super) struct Ring<const N: usize> {
    cells: [Cell; N],
    consumed: Apart<AtomicU64>,
}

impl<const N: usize> Ring<N> {
    /// How many cells the consumer has finished with, if it is honest.
    #[inline]
    pub fn consumed(&self) -> u64 {
        self.consumed.0.load(Acquire)
    }
}

/// One side's place in a ring. It is private, so a peer cannot move it out of bounds.
pub(super) struct Cursor<const N: usize> {
    count: u64,
    index: usize,
    lap: u64,
}

impl<const N: usize> Cursor<N> {
    pub const START: Self = Self { count: 0, index: 0, lap: 1 };

    #[inline]
    pub fn count(&self) -> u64 {
        self.count
    }

    #[inline]
    pub fn advance(&mut self) {
        self.count += 1;
        self.index += 1;
        if self.index == N {
            self.index = 0;
            self.lap = (self.lap + 1) & LAP_MASK;
        }
    }

    /// The word that publishes the next cell, and what its low bits will then be.
    #[inline(always)]
    pub fn next<'a>(&self, ring: &'a Ring<N>) -> (&'a AtomicU64, u64) {
        (&ring.cells[self.index][0], self.lap)
    }

    /// The next cell and its first word, if it is published.
    #[inline(always)]
    pub fn peek<'a>(&self, ring: &'a Ring<N>) -> Option<(u64, &'a Cell)> {
        let cell = &ring.cells[self.index];
        let first = cell[0].load(Acquire);
        (first & LAP_MASK == self.lap).then_some((first, cell))
    }

    /// For a consumer that has fallen behind: starts to fetch a cell that it will soon want.
    #[inline(always)]
    pub fn read_ahead(&self, ring: &Ring<N>) {
        if let Some(cell) = ring.cells.get(self.index + READ_AHEAD) {
            prefetch::to_read(cell);
        }
    }

    /// Gives the cells behind the cursor, and the memory they point to, back to the producer.
    #[inline]
    pub fn release(&self, ring: &Ring<N>) {
        ring.consumed.0.store(self.count, Release);
    }
}

pub(super) struct Producer<const N: usize> {
    cursor: Cursor<N>,
    consumed: u64,
    /// The count at which the consumer was last seen to stand still.
    stalled_at: u64,
}

impl<const N: usize> Producer<N> {
    pub const START: Self = Self { cursor: Cursor::START, consumed: 0, stalled_at: u64::MAX };

    #[inline]
    pub fn produced(&self) -> u64 {
        self.cursor.count
    }

    /// Whether fewer than `limit` cells are unconsumed.
    #[inline(always)]
    pub fn is_under(&mut self, ring: &Ring<N>, limit: usize) -> bool {
        let under = |consumed| self.cursor.count.wrapping_sub(consumed) < limit as u64;
        under(self.consumed) || {
            self.consumed = ring.consumed();
            under(self.consumed)
        }
    }

    /// Whether there is room. A full ring is waited for, but only while its consumer is seen to move.
    #[inline(always)]
    pub fn has_room(&mut self, ring: &Ring<N>) -> bool {
        self.cursor.count.wrapping_sub(self.consumed) < N as u64 || self.await_room(ring)
    }

    /// Keeping step with a busy consumer costs less than queueing on the heap. Waiting for many cells at a time leaves
    /// it the line that holds its count.
    #[inline(never)]
    fn await_room(&mut self, ring: &Ring<N>) -> bool {
        self.consumed = ring.consumed();
        for _ in 0..LOOKS_FOR_ROOM {
            if self.cursor.count.wrapping_sub(self.consumed) <= (N * 3 / 4) as u64 || self.consumed == self.stalled_at {
                break;
            }
            (0..PAUSES_PER_LOOK).for_each(|_| spin_loop());
            self.stalled_at = mem::replace(&mut self.consumed, ring.consumed());
        }
        self.cursor.count.wrapping_sub(self.consumed) < N as u64
    }

    /// The cell to fill, if there is room. Its first word is left to `publish`.
    #[inline(always)]
    pub fn vacant<'a>(&self, ring: &'a Ring<N>) -> &'a Cell {
        &ring.cells[self.cursor.index]
    }

    #[inline(always)]
    pub fn publish(&mut self, ring: &Ring<N>, first: u64) {
        self.vacant(ring)[0].store(first & !LAP_MASK | self.cursor.lap, Release);
        if let Some(cell) = ring.cells.get(self.cursor.index + WRITE_AHEAD) {
            prefetch::to_write(cell);
        }
        self.cursor.advance();
    }
}

#[cfg(all(test, loom))]
mod loom_model {
    use loom::sync::Arc;
    use loom::thread;

    use super::*;

    #[test]
    fn cells_arrive_whole_and_in_order_across_a_lap() {
        const N: usize = 2;

        loom::model(move || {
            let cells = std::array::from_fn(|_| std::array::from_fn(|_| AtomicU64::new(0)));
            let ring = Arc::new(Ring::<N> { cells, consumed: Apart(AtomicU64::new(0)) });
            let theirs = Arc::clone(&ring);
            let producer = thread::spawn(move || {
                let mut producer = Producer::START;
                for number in 1..=3 {
                    while !producer.has_room(&theirs) {
                        thread::yield_now();
                    }
                    fill(&producer.vacant(&theirs)[6..], [number; 2]);
                    producer.publish(&theirs, number << 8);
                }
            });
            let mut consumer = Cursor::START;
            for number in 1..=3 {
                let (first, cell) = loop {
                    match consumer.peek(&ring) {
                        Some(found) => break found,
                        None => thread::yield_now(),
                    }
                };
                assert_eq!([first >> 8, cell[6].load(Relaxed), cell[7].load(Relaxed)], [number; 3]);
                consumer.advance();
                consumer.release(&ring);
            }
            producer.join().unwrap();
        });
    }
}
