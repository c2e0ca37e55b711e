//! Receives that wait for a message.

use std::mem;

use super::index::Index;
use super::queue::{Entry, Key, Queue, TooDeep};
use super::{Class, MatchBits};
use crate::types::Pattern;

/// Posted receives. Each is indexed under its own class, and a search asks every class in use.
pub(crate) struct Posted<T> {
    /// A receive that was posted when no other was, and so is older than all in the queue. A blocking receive is
    /// usually alone, and is spared the work of a list. Its key is [`Key::OUTSIDE`].
    first: Option<(Pattern, T)>,
    queue: Queue<Pattern, T>,
    pub(super) index: Index,
    /// The classes of the indexed receives, and how many there are of each.
    classes: Vec<(Class, usize)>,
    /// Brought up to date only when a receive is canceled.
    by_cancel_key: Index,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self {
            first: None,
            queue: Queue::default(),
            index: Index::default(),
            classes: Vec::new(),
            by_cancel_key: Index::default(),
        }
    }
}

impl<T> Posted<T> {
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, value: T) {
        if self.first.is_none() && self.queue.len() == 0 {
            // The old value is `None`. Saying so spares the code that would drop it.
            mem::forget(self.first.replace((pattern, value)));
        } else {
            self.queue.push(pattern, value);
        }
    }

    /// The oldest receive that accepts `message`.
    #[inline(always)]
    pub fn find(&mut self, message: MatchBits) -> Option<Key> {
        if self.first.as_ref().is_some_and(|(pattern, _)| pattern.accepts(message)) {
            return Some(Key::OUTSIDE);
        }
        match self.queue.scan(|pattern| pattern.accepts(message)) {
            Ok(found) => found,
            Err(TooDeep) => self.find_indexed(message),
        }
    }

    /// The short path: removes the oldest receive that accepts `message`, if it is `suitable` and is found without the
    /// index. Otherwise nothing changes.
    #[inline(always)]
    pub fn take_quickly(&mut self, message: MatchBits, suitable: impl Fn(&T) -> bool) -> Option<T> {
        if let Some((pattern, value)) = &self.first
            && pattern.accepts(message)
        {
            return if suitable(value) { self.first.take().map(|(_, value)| value) } else { None };
        }
        let key = self.queue.scan(|pattern| pattern.accepts(message)).ok()??;
        if suitable(self.queue.entry(key).value()) { Some(self.remove_from_queue(key)) } else { None }
    }

    /// The oldest receive whose cancel key is `wanted`. Every call must have the same `key_of`.
    pub fn find_by_cancel_key(&mut self, wanted: u64, key_of: impl Fn(&T) -> u64) -> Option<Key> {
        if self.first.as_ref().is_some_and(|(_, value)| key_of(value) == wanted) {
            return Some(Key::OUTSIDE);
        }
        self.by_cancel_key.clear_if_stale(&self.queue);
        self.by_cancel_key.catch_up(&self.queue, |entry| key_of(entry.value()));
        let found = self.by_cancel_key.oldest(wanted, &self.queue, |entry| key_of(entry.value()) == wanted);
        found.map(|(_, key)| key)
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> &T {
        match &self.first {
            Some((_, value)) if key == Key::OUTSIDE => value,
            _ => self.queue.entry(key).value(),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key) -> T {
        match self.first.take_if(|_| key == Key::OUTSIDE) {
            Some((_, value)) => value,
            None => self.remove_from_queue(key),
        }
    }

    /// The receives, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &Pattern, &T)> {
        let first = self.first.iter().map(|(pattern, value)| (Key::OUTSIDE, pattern, value));
        first.chain(self.queue.iter().map(|(key, entry)| (key, &entry.label, entry.value())))
    }

    /// Removes the receives whose patterns are `wanted`, and gives them oldest first.
    pub fn extract(&mut self, wanted: impl Fn(&Pattern) -> bool) -> Vec<T> {
        let keys: Vec<Key> = self.iter().filter(|(_, pattern, _)| wanted(pattern)).map(|(key, ..)| key).collect();
        keys.into_iter().map(|key| self.remove(key)).collect()
    }

    #[inline(always)]
    fn remove_from_queue(&mut self, key: Key) -> T {
        if self.queue.entry(key).serial < self.index.indexed {
            self.leave_class(self.queue.entry(key).label.class());
        }
        let value = self.queue.remove(key);
        if self.queue.is_oversized() {
            self.release();
        }
        value
    }

    #[inline(never)]
    fn find_indexed(&mut self, message: MatchBits) -> Option<Key> {
        if self.index.clear_if_stale(&self.queue) {
            self.classes.clear();
        }
        self.index.catch_up(&self.queue, |Entry { label: pattern, .. }| {
            match self.classes.iter_mut().find(|(class, _)| *class == pattern.class()) {
                Some((_, members)) => *members += 1,
                None => self.classes.push((pattern.class(), 1)),
            }
            pattern.bucket()
        });
        let accepts = |entry: &Entry<Pattern, T>| entry.label.accepts(message);
        let oldest_of = |(class, _): &(Class, usize)| self.index.oldest(class.bucket(message), &self.queue, accepts);
        self.classes.iter().filter_map(oldest_of).min_by_key(|&(serial, _)| serial).map(|(_, key)| key)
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
        *self = Self { first: self.first.take(), ..Self::default() };
    }
}
