//! Receives that wait for a message.

use super::index::Index;
use super::queue::{Key, Queue, TooDeep};
use super::{Class, Envelope, Pattern};

/// Posted receives. Each is indexed under its own class, and a search asks every class in use.
pub(crate) struct Posted<T> {
    queue: Queue<Pattern, T>,
    pub(super) index: Index,

    /// The classes of the indexed receives, and how many there are of each.
    classes: Vec<(Class, usize)>,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self { queue: Queue::default(), index: Index::default(), classes: Vec::new() }
    }
}

impl<T> Posted<T> {
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, value: T) {
        self.queue.push(pattern, value);
    }

    /// The oldest receive that accepts `envelope`.
    #[inline(always)]
    pub fn find(&mut self, envelope: Envelope) -> Option<Key> {
        match self.queue.scan(|pattern| pattern.accepts(envelope)) {
            Ok(found) => found,
            Err(TooDeep) => self.find_indexed(envelope),
        }
    }

    /// As [`find`](Self::find), but gives up where that would need the index.
    #[inline(always)]
    pub fn find_quickly(&self, envelope: Envelope) -> Option<Key> {
        self.queue.scan(|pattern| pattern.accepts(envelope)).ok().flatten()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: Key) -> &mut T {
        self.queue.get_mut(key)
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key) -> T {
        if self.queue.entry(key).serial < self.index.filed {
            self.leave_class(self.queue.entry(key).label.class());
        }
        let value = self.queue.remove(key);
        if self.queue.is_oversized() {
            self.release();
        }
        value
    }

    /// The receives, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &Pattern, &T)> {
        self.queue.iter().map(|(key, entry)| (key, &entry.label, entry.value()))
    }

    #[inline(never)]
    fn find_indexed(&mut self, envelope: Envelope) -> Option<Key> {
        if self.index.clear_if_stale(&self.queue) {
            self.classes.clear();
        }
        self.index.catch_up(&self.queue, |pattern| {
            match self.classes.iter_mut().find(|(class, _)| *class == pattern.class()) {
                Some((_, members)) => *members += 1,
                None => self.classes.push((pattern.class(), 1)),
            }
            pattern.bucket()
        });
        let accepts = |pattern: &Pattern| pattern.accepts(envelope);
        let candidates = self
            .classes
            .iter()
            .filter_map(|(class, _)| self.index.oldest(class.bucket(envelope), &self.queue, accepts));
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
