//! Finds address ranges by the addresses that they cover.

use std::cell::Cell;
use std::ops::Range;

const HINT_BITS: u32 = 15;

/// Ranges may overlap, but none lies within another. So they are in order by start and by end alike, and of those
/// that start at or before an address, the last reaches furthest.
pub(super) struct Index<T> {
    /// Apart from the rest, so that a search touches few cache lines.
    starts: Vec<usize>,
    ends: Vec<(usize, T)>,
    /// By a hash of the address, where the last search ended. Each is checked, so none needs keeping up to date.
    hints: Box<[Cell<u16>]>,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self { starts: Vec::new(), ends: Vec::new(), hints: vec![Cell::new(0); 1 << HINT_BITS].into() }
    }
}

impl<T: Copy> Index<T> {
    pub fn len(&self) -> usize {
        self.starts.len()
    }

    /// A range that covers all of `range`.
    #[inline]
    pub fn covering(&self, range: &Range<usize>) -> Option<T> {
        let covering_at = |at: usize| {
            let &(end, value) = self.ends.get(at)?;
            (self.starts[at] <= range.start && range.end <= end).then_some(value)
        };
        // Fibonacci hashing, over 4 KiB blocks.
        let hash = (range.start as u64 >> 12).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - HINT_BITS);
        let hint = &self.hints[hash as usize];
        covering_at(hint.get().into()).or_else(|| {
            let at = self.starts.partition_point(|&start| start <= range.start).checked_sub(1)?;
            hint.set(at as u16);
            covering_at(at)
        })
    }

    /// The ranges that share an address with `range`, lowest first.
    pub fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.positions_overlapping(range).map(|at| self.starts[at]..self.ends[at].0)
    }

    /// `range` must neither cover another nor be covered by one.
    pub fn insert(&mut self, range: &Range<usize>, value: T) {
        debug_assert!(self.covering(range).is_none() && self.positions_within(range).is_empty());
        let at = self.starts.partition_point(|&start| start < range.start);
        self.starts.insert(at, range.start);
        self.ends.insert(at, (range.end, value));
    }

    pub fn remove_overlapping(&mut self, range: &Range<usize>) -> Vec<T> {
        self.remove(self.positions_overlapping(range))
    }

    pub fn remove_within(&mut self, range: &Range<usize>) -> Vec<T> {
        self.remove(self.positions_within(range))
    }

    fn remove(&mut self, positions: Range<usize>) -> Vec<T> {
        self.starts.drain(positions.clone());
        self.ends.drain(positions).map(|(_, value)| value).collect()
    }

    fn positions_overlapping(&self, range: &Range<usize>) -> Range<usize> {
        let first = self.ends.partition_point(|&(end, _)| end <= range.start);
        first..first + self.starts[first..].partition_point(|&start| start < range.end)
    }

    fn positions_within(&self, range: &Range<usize>) -> Range<usize> {
        let first = self.starts.partition_point(|&start| start < range.start);
        first..first + self.ends[first..].partition_point(|&(end, _)| end <= range.end)
    }
}
