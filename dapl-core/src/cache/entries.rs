//! The registrations that exist: who uses each, which a lookup may find, and which has been idle longest.

use std::ops::Range;

use slab::Slab;

use super::index::Index;

pub(super) type Slot = usize;

pub(super) struct Entries<Region> {
    all: Slab<Entry<Region>>,
    cached: Index<Slot>,
    cached_bytes: usize,
    /// The ends of the list of idle entries.
    oldest: Option<Slot>,
    newest: Option<Slot>,
}

struct Entry<Region> {
    region: Region,
    range: Range<usize>,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    /// Cached, and free to evict.
    Idle { older: Option<Slot>, newer: Option<Slot> },
    /// One that is no longer cached goes with its last lease.
    Leased { leases: usize, is_cached: bool },
}

impl<Region> Default for Entries<Region> {
    fn default() -> Self {
        Self { all: Slab::new(), cached: Index::default(), cached_bytes: 0, oldest: None, newest: None }
    }
}

impl<Region> Entries<Region> {
    pub fn cached_count(&self) -> usize {
        self.cached.len()
    }

    pub fn cached_bytes(&self) -> usize {
        self.cached_bytes
    }

    #[inline]
    pub fn find(&self, range: &Range<usize>) -> Option<Slot> {
        self.cached.covering(range)
    }

    #[inline]
    pub fn region(&self, slot: Slot) -> &Region {
        &self.all[slot].region
    }

    /// Widens `range` over the entries that it overlaps, as far as a length of `max_len` allows.
    pub fn widen(&self, range: &Range<usize>, max_len: usize) -> Range<usize> {
        self.cached.overlapping(range).fold(range.clone(), |merged, entry| {
            let wider = merged.start.min(entry.start)..merged.end.max(entry.end);
            if wider.len() <= max_len { wider } else { merged }
        })
    }

    /// The entry starts with one lease. No cached one may cover it or lie within it.
    pub fn insert(&mut self, range: Range<usize>, region: Region) -> Slot {
        self.cached.insert(&range, self.all.vacant_key());
        self.cached_bytes += range.len();
        self.all.insert(Entry { region, range, state: State::Leased { leases: 1, is_cached: true } })
    }

    #[inline]
    pub fn hold(&mut self, slot: Slot) {
        match self.all[slot].state {
            State::Leased { ref mut leases, .. } => *leases += 1,
            State::Idle { older, newer } => {
                self.link(older, newer);
                self.all[slot].state = State::Leased { leases: 1, is_cached: true };
            }
        }
    }

    #[inline]
    pub fn release(&mut self, slot: Slot) {
        match self.all[slot].state {
            State::Leased { leases: 1, is_cached: true } => {
                self.all[slot].state = State::Idle { older: None, newer: None };
                self.link(self.newest, Some(slot));
                self.newest = Some(slot);
            }
            State::Leased { leases: 1, is_cached: false } => drop(self.all.remove(slot)),
            State::Leased { ref mut leases, .. } => *leases -= 1,
            State::Idle { .. } => unreachable!("a lease went back to a cache that did not give it"),
        }
    }

    /// Stops caching whatever overlaps `range`.
    pub fn invalidate(&mut self, range: &Range<usize>) {
        self.cached.remove_overlapping(range).into_iter().for_each(|slot| self.retire(slot));
    }

    /// Stops caching whatever lies within `range`.
    pub fn retire_within(&mut self, range: &Range<usize>) {
        self.cached.remove_within(range).into_iter().for_each(|slot| self.retire(slot));
    }

    /// Deregisters the entry that has been idle longest, and returns its length.
    pub fn evict_oldest(&mut self) -> Option<usize> {
        let range = self.all[self.oldest?].range.clone();
        self.retire_within(&range);
        Some(range.len())
    }

    fn retire(&mut self, slot: Slot) {
        self.cached_bytes -= self.all[slot].range.len();
        match self.all[slot].state {
            State::Leased { ref mut is_cached, .. } => *is_cached = false,
            State::Idle { older, newer } => {
                self.link(older, newer);
                self.all.remove(slot);
            }
        }
    }

    /// Makes neighbours of two idle entries. `None` stands for an end of the list.
    #[inline]
    fn link(&mut self, first: Option<Slot>, second: Option<Slot>) {
        match first.map(|slot| &mut self.all[slot].state) {
            Some(State::Idle { newer, .. }) => *newer = second,
            _ => self.oldest = second,
        }
        match second.map(|slot| &mut self.all[slot].state) {
            Some(State::Idle { older, .. }) => *older = first,
            _ => self.newest = first,
        }
    }
}
