//! Receives that wait for a message.

use super::index::Index;
use super::queue::{Key, Queue};
use super::{Class, Envelope, Pattern, SCAN};

/// Posted receives. Each is indexed under its own class, and a search asks every class in use.
pub(crate) struct Posted<T> {
    queue: Queue<Pattern, T>,
    pub(super) index: Index,
    /// Receives with a lower serial are in the index.
    indexed: u64,
    /// The classes of the indexed receives, and how many there are of each.
    classes: Vec<(Class, usize)>,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self { queue: Queue::default(), index: Index::default(), indexed: 0, classes: Vec::new() }
    }
}

impl<T> Posted<T> {
    #[inline]
    pub fn push(&mut self, pattern: Pattern, value: T) {
        self.queue.push(pattern, value);
    }

    /// The oldest receive that accepts `envelope`.
    #[inline]
    pub fn find(&mut self, envelope: Envelope) -> Option<Key> {
        let hit = self.queue.iter().take(SCAN).find(|(_, entry)| entry.label.accepts(envelope)).map(|(key, _)| key);
        if hit.is_some() || self.queue.len() <= SCAN { hit } else { self.find_indexed(envelope) }
    }

    #[inline]
    pub fn get_mut(&mut self, key: Key) -> &mut T {
        self.queue.get_mut(key)
    }

    #[inline]
    pub fn remove(&mut self, key: Key) -> T {
        let entry = self.queue.remove(key);
        if entry.serial < self.indexed {
            self.leave_class(entry.label.class());
        }
        if self.queue.is_oversized() {
            self.release();
        }
        entry.value
    }

    /// The receives, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &Pattern, &T)> {
        self.queue.iter().map(|(key, entry)| (key, &entry.label, &entry.value))
    }

    #[inline(never)]
    fn find_indexed(&mut self, envelope: Envelope) -> Option<Key> {
        if self.index.is_mostly_stale(self.queue.len()) {
            self.index.clear();
            self.classes.clear();
            self.indexed = 0;
        }
        for (key, entry) in self.queue.since(self.indexed) {
            self.index.file(entry.label.bucket(), key, entry.serial);
            match self.classes.iter_mut().find(|(class, _)| *class == entry.label.class()) {
                Some((_, members)) => *members += 1,
                None => self.classes.push((entry.label.class(), 1)),
            }
        }
        self.indexed = self.queue.next_serial();

        let candidates =
            self.classes.iter().filter_map(|(class, _)| self.index.oldest(class.bucket(envelope), &self.queue));
        candidates.min_by_key(|&(serial, _)| serial).map(|(_, key)| key)
    }

    #[inline(never)]
    fn leave_class(&mut self, left: Class) {
        self.classes.retain_mut(|(class, members)| {
            *members -= usize::from(*class == left);
            *members > 0
        });
    }

    #[cold]
    fn release(&mut self) {
        *self = Self::default();
    }
}
