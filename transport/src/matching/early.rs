//! Messages that arrived before their receive.

use arrayvec::ArrayVec;

use super::index::Index;
use super::queue::{Key, Queue};
use super::{Class, Envelope, Pattern, SCAN};

/// Each indexed class costs a link per message, so their number is bounded. An MPI uses four to six.
const MAX_CLASSES: usize = 8;

/// How many walks of the whole queue, for classes that found no room, cost about as much as indexing it afresh.
const WALKS_PER_REBUILD: usize = 16 * MAX_CLASSES;

/// Early messages. Each is indexed under every class that searches have used, and a search asks its own class.
pub(crate) struct Early<T> {
    queue: Queue<Envelope, T>,
    pub(super) index: Index,
    /// The indexed classes. Messages with a lower serial than a class's are filed under it.
    classes: ArrayVec<(Class, u64), MAX_CLASSES>,
    /// Entries visited on behalf of classes that found no room.
    walked: usize,
}

impl<T> Default for Early<T> {
    fn default() -> Self {
        Self { queue: Queue::default(), index: Index::default(), classes: ArrayVec::new(), walked: 0 }
    }
}

impl<T> Early<T> {
    #[inline]
    pub fn push(&mut self, envelope: Envelope, value: T) {
        self.queue.push(envelope, value);
    }

    /// The oldest message that `pattern` accepts.
    #[inline]
    pub fn find(&mut self, pattern: Pattern) -> Option<Key> {
        let hit = self.queue.iter().take(SCAN).find(|(_, entry)| pattern.accepts(entry.label)).map(|(key, _)| key);
        if hit.is_some() || self.queue.len() <= SCAN { hit } else { self.find_indexed(pattern) }
    }

    #[inline]
    pub fn get(&self, key: Key) -> &T {
        self.queue.get(key)
    }

    #[inline]
    pub fn remove(&mut self, key: Key) -> T {
        let entry = self.queue.remove(key);
        if self.queue.is_oversized() {
            self.release();
        }
        entry.value
    }

    /// The messages, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &Envelope, &T)> {
        self.queue.iter().map(|(key, entry)| (key, &entry.label, &entry.value))
    }

    #[inline(never)]
    fn find_indexed(&mut self, pattern: Pattern) -> Option<Key> {
        let len = self.queue.len();
        if self.index.is_mostly_stale(len * self.classes.len()) || self.walked > len * WALKS_PER_REBUILD {
            self.index.clear();
            self.classes.clear();
            self.walked = 0;
        }
        let class = pattern.class();
        let position = self.classes.iter().position(|&(indexed, _)| indexed == class).unwrap_or(self.classes.len());
        if position == self.classes.len() && self.classes.try_push((class, 0)).is_err() {
            return self.walk(pattern);
        }
        let (_, indexed) = &mut self.classes[position];
        for (key, entry) in self.queue.since(*indexed) {
            self.index.file(class.bucket(entry.label), key, entry.serial);
        }
        *indexed = self.queue.next_serial();
        self.index.oldest(pattern.bucket(), &self.queue).map(|(_, key)| key)
    }

    /// Searches as a list would. Evicting a class at once would let a rotation of masks rebuild on every search.
    fn walk(&mut self, pattern: Pattern) -> Option<Key> {
        let mut visited = self.queue.iter().inspect(|_| self.walked += 1);
        visited.find(|(_, entry)| pattern.accepts(entry.label)).map(|(key, _)| key)
    }

    #[cfg(test)]
    pub(super) fn indexes(&self, pattern: Pattern) -> bool {
        self.classes.iter().any(|&(class, _)| class == pattern.class())
    }

    #[cold]
    fn release(&mut self) {
        *self = Self::default();
    }
}
