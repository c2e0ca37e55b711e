//! A hash index over a queue. Removing an entry from the queue costs the index nothing: its link goes stale, and is
//! dropped when a search for its bucket meets it or when stale links outnumber the live ones.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::RandomState;

use super::queue::{Entry, Key, NIL, Queue};

/// So many stale links are never worth a rebuild.
const STALE_ALLOWANCE: usize = 64;
const FEWEST_CHAINS: usize = 64;

/// The links whose hashes end alike, oldest first.
#[derive(Clone, Copy)]
struct Chain {
    first: u32,
    last: u32,
}

const EMPTY: Chain = Chain { first: NIL, last: NIL };

#[derive(Clone, Copy)]
struct Link {
    serial: u64,
    key: Key,
    hash: u32,
    next: u32,
}

#[derive(Default)]
pub(super) struct Index {
    /// A power of two of them, and at least two for each link, so that most are short.
    chains: Vec<Chain>,
    links: Vec<Link>,
    hasher: RandomState,
    /// The entries with a lower serial are indexed.
    pub indexed: u64,
}

impl Index {
    /// Forgets everything if a rebuild is paid for by the stale links that it drops. True if it did.
    #[inline]
    pub fn clear_if_stale<L: Default, T>(&mut self, queue: &Queue<L, T>) -> bool {
        let all_gone = queue.iter().next().is_none_or(|(_, oldest)| oldest.serial >= self.indexed);
        let stale = all_gone || self.links.len() > 2 * queue.len() + STALE_ALLOWANCE;
        if stale {
            // The next use is likely to be as deep as the last.
            self.chains.truncate(self.chains_wanted());
            self.chains.fill(EMPTY);
            self.links.clear();
            self.indexed = 0;
        }
        stale
    }

    /// Indexes the entries that have been pushed since the last call.
    #[inline(never)]
    pub fn catch_up<L: Default, T, B: Hash>(&mut self, queue: &Queue<L, T>, mut bucket: impl FnMut(&Entry<L, T>) -> B) {
        if self.indexed == queue.next_serial() {
            return;
        }
        let mut unchained = self.links.len();
        let link = |(key, entry): (Key, &Entry<L, T>)| Link {
            serial: entry.serial,
            key,
            hash: self.hasher.hash_one(bucket(entry)) as u32,
            next: NIL,
        };
        self.links.extend(queue.since(self.indexed).map(link));
        self.indexed = queue.next_serial();
        if self.chains.len() < self.chains_wanted() {
            self.chains.clear();
            self.chains.resize(self.chains_wanted(), EMPTY);
            unchained = 0;
        }
        let mask = self.chains.len() - 1;
        for number in unchained..self.links.len() {
            self.links[number].next = NIL;
            let chain = &mut self.chains[self.links[number].hash as usize & mask];
            *self.links.get_mut(chain.last as usize).map_or(&mut chain.first, |last| &mut last.next) = number as u32;
            chain.last = number as u32;
        }
    }

    /// The serial and key of the oldest entry of `queue` that is indexed under `bucket` and `matches`.
    #[inline(always)]
    pub fn oldest<L: Default, T>(
        &mut self,
        bucket: impl Hash,
        queue: &Queue<L, T>,
        matches: impl Fn(&Entry<L, T>) -> bool,
    ) -> Option<(u64, Key)> {
        let hash = self.hasher.hash_one(bucket) as u32;
        let mask = self.chains.len().checked_sub(1)?;
        let chain = &mut self.chains[hash as usize & mask];
        let (mut before, mut number) = (NIL, chain.first);
        loop {
            let link = *self.links.get(number as usize)?;
            // Looking at an entry may miss the cache, so a link with another hash is passed by, stale or not.
            if link.hash != hash {
                before = number;
            } else if let Some(entry) = queue.live_entry(link.key, link.serial) {
                if matches(entry) {
                    return Some((link.serial, link.key));
                }
                before = number;
            } else {
                *self.links.get_mut(before as usize).map_or(&mut chain.first, |before| &mut before.next) = link.next;
                if chain.last == number {
                    chain.last = before;
                }
            }
            number = link.next;
        }
    }

    #[inline]
    fn chains_wanted(&self) -> usize {
        (2 * self.links.len()).next_power_of_two().max(FEWEST_CHAINS)
    }

    #[cfg(test)]
    pub fn capacity(&self) -> usize {
        self.links.capacity()
    }
}
