//! Hands out ranges of a rank's part of the node's segment, first fit.

#![deny(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

pub struct Arena {
    /// The end of each free range, by its start. No two are adjacent.
    free: BTreeMap<usize, usize>,
}

impl Arena {
    pub fn new(whole: Range<usize>) -> Self {
        Self { free: [(whole.start, whole.end)].into() }
    }

    pub fn allocate(&mut self, len: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.free.iter().find(|&(start, end)| end - start >= len)?;
        self.free.remove(&start);
        if start + len < end {
            self.free.insert(start + len, end);
        }
        Some(start..start + len)
    }

    pub fn release(&mut self, range: Range<usize>) {
        let end = self.free.remove(&range.end).unwrap_or(range.end);
        let before = self.free.range(..range.start).next_back().filter(|&(_, &end)| end == range.start);
        let start = before.map_or(range.start, |(&start, _)| start);
        self.free.insert(start, end);
    }
}

#[test]
fn ranges_never_overlap_and_merge_when_they_are_released() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut arena = Arena::new(10..1000);
    let mut taken: Vec<Range<usize>> = Vec::new();
    for _ in 0..2000 {
        if let Some(range) = arena.allocate(random.usize(1..100)) {
            assert!(range.start >= 10 && range.end <= 1000);
            assert!(taken.iter().all(|other| other.end <= range.start || range.end <= other.start));
            taken.push(range);
        } else {
            arena.release(taken.swap_remove(random.usize(..taken.len())));
        }
    }
    taken.into_iter().for_each(|range| arena.release(range));
    assert_eq!(arena.allocate(990), Some(10..1000));
}
