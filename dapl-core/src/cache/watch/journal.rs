//! The latest changes to the address space. One thread writes, never waiting; each cache reads at its own pace.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};
use std::time::Duration;
use std::{iter, thread};

use crossbeam_utils::Backoff;

const CAPACITY: u64 = 4096;

pub(super) struct Journal {
    /// Twice the number of entries ever written, plus one while another is on its way.
    clock: AtomicU64,
    ring: Box<[[AtomicUsize; 2]]>,
}

/// How many entries a reader has behind it.
pub(super) struct Cursor(u64);

impl Journal {
    pub fn new() -> Self {
        Self { clock: AtomicU64::new(0), ring: iter::repeat_with(Default::default).take(CAPACITY as usize).collect() }
    }

    pub fn end(&self) -> Cursor {
        Cursor(self.clock.load(Acquire) / 2)
    }

    /// Appends what `fetch` returns. Fetching an event lets its thread go on, so readers are told beforehand.
    pub fn record(&self, fetch: impl FnOnce() -> Range<usize>) {
        let clock = self.clock.fetch_add(1, SeqCst);
        fence(SeqCst);
        let gone = fetch();
        let [start, end] = self.slot(clock / 2);
        start.store(gone.start, Relaxed);
        end.store(gone.end, Relaxed);
        self.clock.store(clock + 2, Release);
    }

    /// If an entry is on its way, waits for that one.
    #[inline]
    pub fn await_entry(&self) {
        // Orders the kernel's answer to the caller before the load.
        fence(Acquire);
        let clock = self.clock.load(Acquire);
        if clock % 2 == 1 {
            self.await_tick(clock);
        }
    }

    /// Passes on the entries after `cursor`. A reader that has fallen too far behind is told that everything is gone.
    #[inline]
    pub fn replay(&self, cursor: &mut Cursor, gone: impl FnMut(Range<usize>)) {
        let end = self.end();
        if cursor.0 != end.0 {
            self.replay_entries(cursor.0..end.0, gone);
            *cursor = end;
        }
    }

    #[cold]
    fn replay_entries(&self, numbers: Range<u64>, mut gone: impl FnMut(Range<usize>)) {
        for number in numbers {
            let [start, end] = self.slot(number);
            let range = start.load(Relaxed)..end.load(Relaxed);
            fence(Acquire);
            let begun = self.clock.load(Relaxed).div_ceil(2);
            if begun - number > CAPACITY {
                return gone(0..usize::MAX);
            }
            gone(range);
        }
    }

    #[cold]
    fn await_tick(&self, clock: u64) {
        let backoff = Backoff::new();
        while self.clock.load(Acquire) == clock {
            if backoff.is_completed() { thread::sleep(Duration::from_micros(20)) } else { backoff.snooze() }
        }
    }

    fn slot(&self, number: u64) -> &[AtomicUsize; 2] {
        &self.ring[(number % CAPACITY) as usize]
    }
}
