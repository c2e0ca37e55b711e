//! Messages that arrived before their receive.

use std::hash::Hash;

use super::index::Index;
use super::queue::{Key, Queue, TooDeep};
use super::{Class, MatchBits};
use crate::types::Pattern;

/// Each indexed class costs a link per message, so their number is bounded. An MPI uses four to six.
const MAX_CLASSES: usize = 8;

/// How many walks of the whole queue, for classes that found no room, cost about as much as indexing it afresh.
const WALKS_PER_REBUILD: usize = 16 * MAX_CLASSES;

const INDEXING_BATCH: usize = 128;

/// Early messages. Each is indexed under every class that searches have used, and a search asks its own class.
pub(crate) struct Early<T> {
    queue: Queue<MatchBits, T>,
    classes: Vec<(Class, Index)>,
    /// Entries visited on behalf of classes that found no room.
    walked: usize,
    /// Brought up to date only when a message is canceled.
    by_name: Index,
}

impl<T> Default for Early<T> {
    fn default() -> Self {
        Self { queue: Queue::default(), classes: Vec::new(), walked: 0, by_name: Index::default() }
    }
}

impl<T> Early<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.len() == 0
    }

    #[inline(always)]
    pub fn push(&mut self, message: MatchBits, value: T) {
        self.push_with(message, || value);
    }

    /// Makes the value once its slot is found, so that it is built in place.
    #[inline(always)]
    pub fn push_with(&mut self, message: MatchBits, make: impl FnOnce() -> T) {
        self.queue.push_with(message, make);
        if self.queue.len().is_multiple_of(INDEXING_BATCH) {
            self.index_new_messages();
        }
    }

    /// Indexes messages while they are still in the cache, so that no receive has to wait for a large batch.
    #[inline(never)]
    fn index_new_messages(&mut self) {
        for (class, index) in &mut self.classes {
            index.clear_if_stale(&self.queue);
            index.catch_up(&self.queue, |entry| class.bucket(entry.label));
        }
    }

    /// The oldest message that `pattern` accepts.
    #[inline(always)]
    pub fn find(&mut self, pattern: Pattern) -> Option<Key> {
        match self.queue.scan(|message| pattern.accepts(*message)) {
            Ok(found) => found,
            Err(TooDeep) => match self.classes.first_mut() {
                // Most programs search deep queues by one class alone.
                Some((class, index)) if *class == pattern.class() && index.indexed == self.queue.next_serial() => index
                    .oldest(pattern.bucket(), &self.queue, |entry| pattern.accepts(entry.label))
                    .map(|(_, key)| key),
                _ => self.find_indexed(pattern),
            },
        }
    }

    /// The oldest message whose name is `wanted`. Every call must have the same `name_of`, by which a message may lose
    /// its name, but not get another.
    pub fn find_by_name<N: Hash + Eq>(&mut self, wanted: &N, name_of: impl Fn(&T) -> Option<N>) -> Option<Key> {
        self.by_name.clear_if_stale(&self.queue);
        self.by_name.catch_up(&self.queue, |entry| name_of(entry.value()));
        let found =
            self.by_name.oldest(Some(wanted), &self.queue, |entry| name_of(entry.value()).as_ref() == Some(wanted));
        found.map(|(_, key)| key)
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> &T {
        self.queue.entry(key).value()
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key) -> T {
        let value = self.queue.remove(key);
        if self.queue.is_oversized() {
            self.release();
        }
        value
    }

    /// The messages, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &MatchBits, &T)> {
        self.queue.iter().map(|(key, entry)| (key, &entry.label, entry.value()))
    }

    /// Removes the messages that are `wanted`, and gives them oldest first.
    pub fn extract(&mut self, wanted: impl Fn(&MatchBits, &T) -> bool) -> Vec<(MatchBits, T)> {
        let found = self.iter().filter(|(_, message, value)| wanted(message, value));
        let found: Vec<_> = found.map(|(key, message, _)| (key, *message)).collect();
        found.into_iter().map(|(key, message)| (message, self.remove(key))).collect()
    }

    #[inline(never)]
    fn find_indexed(&mut self, pattern: Pattern) -> Option<Key> {
        if self.walked > self.queue.len() * WALKS_PER_REBUILD {
            self.classes.clear();
            self.walked = 0;
        }
        let class = pattern.class();
        let position = self.classes.iter().position(|&(indexed, _)| indexed == class).unwrap_or(self.classes.len());
        if position == MAX_CLASSES {
            return self.walk(pattern);
        } else if position == self.classes.len() {
            self.classes.push((class, Index::default()));
        }
        let (_, index) = &mut self.classes[position];
        if index.indexed != self.queue.next_serial() {
            index.clear_if_stale(&self.queue);
            index.catch_up(&self.queue, |entry| class.bucket(entry.label));
        }
        index.oldest(pattern.bucket(), &self.queue, |entry| pattern.accepts(entry.label)).map(|(_, key)| key)
    }

    /// Searches as a list would. Evicting a class at once would let a rotation of masks rebuild on every search.
    fn walk(&mut self, pattern: Pattern) -> Option<Key> {
        let mut visited = self.queue.iter().inspect(|_| self.walked += 1);
        visited.find(|(_, entry)| pattern.accepts(entry.label)).map(|(key, _)| key)
    }

    #[cfg(test)]
    pub(super) fn index_capacity(&self) -> usize {
        self.classes.iter().map(|(_, index)| index.capacity()).sum()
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
