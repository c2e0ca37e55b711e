//! A hash index over a queue. Removing an entry from the queue costs the index nothing: its links go stale, and are
//! dropped when a search meets them or when they outnumber the live ones.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use slab::Slab;

use super::Bucket;
use super::queue::{Key, Queue};

/// So many stale links are never worth a rebuild.
const STALE_ALLOWANCE: usize = 64;

/// The links of one bucket, oldest first. Never empty.
struct Chain {
    first: usize,
    last: usize,
}

struct Link {
    key: Key,
    serial: u64,
    /// Meaningless in the last link of a chain.
    next: usize,
}

#[derive(Default)]
pub(super) struct Index {
    chains: HashMap<Bucket, Chain>,
    links: Slab<Link>,
}

impl Index {
    /// Files an entry that is newer than all others in its bucket.
    pub fn file(&mut self, bucket: Bucket, key: Key, serial: u64) {
        let link = self.links.insert(Link { key, serial, next: 0 });
        self.chains
            .entry(bucket)
            .and_modify(|chain| {
                self.links[chain.last].next = link;
                chain.last = link;
            })
            .or_insert(Chain { first: link, last: link });
    }

    /// The serial and key of the oldest entry of `bucket` that is still in `queue`.
    pub fn oldest<L, T>(&mut self, bucket: Bucket, queue: &Queue<L, T>) -> Option<(u64, Key)> {
        let Entry::Occupied(mut occupied) = self.chains.entry(bucket) else { return None };
        let chain = occupied.get_mut();
        loop {
            let Link { key, serial, next } = self.links[chain.first];
            if queue.holds(key, serial) {
                return Some((serial, key));
            }
            self.links.remove(chain.first);
            if chain.first == chain.last {
                occupied.remove();
                return None;
            }
            chain.first = next;
        }
    }

    /// Whether a rebuild is paid for by the stale links it would drop, given that at most `live` are not stale.
    pub fn is_mostly_stale(&self, live: usize) -> bool {
        self.links.len() > 2 * live + STALE_ALLOWANCE
    }

    pub fn clear(&mut self) {
        // Clearing a table costs its capacity, which a deeper queue may have left far above its use.
        let used = self.links.len();
        self.chains.clear();
        self.chains.shrink_to(4 * used);
        self.links.clear();
    }

    #[cfg(test)]
    pub fn capacity(&self) -> usize {
        self.links.capacity()
    }
}
