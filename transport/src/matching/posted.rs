//! Receives that wait for a message.

use super::fifo::Fifo;
use super::index::Index;
use super::queue::{Entry, KEPT_ENTRIES, Key, Queue, TooDeep};
use super::{Class, MatchBits};
use crate::types::Pattern;

/// Posted receives. Each is indexed under its own class, and a search asks every class in use.
pub(crate) struct Posted<T> {
    /// All the receives, for as long as messages match them in the order of posting, which spares them the work of a
    /// list. They move to the `queue` at the first exception. The front one has the key [`Key::OUTSIDE`].
    in_order: Fifo<(Pattern, T)>,
    /// Empty unless `in_order` is.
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
            in_order: Fifo::default(),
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
        if self.queue.len() == 0 {
            self.in_order.push((pattern, value));
        } else {
            self.queue.push(pattern, value);
        }
    }

    /// Whether [`take_next`](Self::take_next) has a receive to try.
    #[inline(always)]
    pub fn has_next(&self) -> bool {
        !self.in_order.is_empty()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.in_order.is_empty() && self.queue.len() == 0
    }

    /// The short path: removes the next receive in order, if it accepts `message` and `fill` then succeeds. The receive
    /// is not dropped, so `fill` must refuse one that has anything to free.
    #[inline(always)]
    pub fn take_next<R>(&mut self, message: MatchBits, fill: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        self.in_order.consume(
            #[inline(always)]
            |(pattern, value)| if pattern.accepts(message) { fill(value) } else { None },
        )
    }

    /// The oldest receive that accepts `message`.
    #[inline(always)]
    pub fn find(&mut self, message: MatchBits) -> Option<Key> {
        if let Some((pattern, _)) = self.in_order.front() {
            if pattern.accepts(message) {
                return Some(Key::OUTSIDE);
            }
            self.move_to_queue();
        }
        match self.queue.scan(|pattern| pattern.accepts(message)) {
            Ok(found) => found,
            Err(TooDeep) => self.find_indexed(message),
        }
    }

    /// The oldest receive whose cancel key is `wanted`. Every call must have the same `key_of`.
    pub fn find_by_cancel_key(&mut self, wanted: u64, key_of: impl Fn(&T) -> u64) -> Option<Key> {
        self.move_to_queue();
        self.by_cancel_key.clear_if_stale(&self.queue);
        self.by_cancel_key.catch_up(&self.queue, |entry| key_of(entry.value()));
        let found = self.by_cancel_key.oldest(wanted, &self.queue, |entry| key_of(entry.value()) == wanted);
        found.map(|(_, key)| key)
    }

    #[inline(always)]
    pub fn get(&mut self, key: Key) -> &mut T {
        match self.in_order.front() {
            Some((_, value)) => value,
            None => self.queue.value_mut(key),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key) -> T {
        let Some((_, value)) = self.in_order.pop() else { return self.remove_from_queue(key) };
        self.release_if_oversized();
        value
    }

    /// The receives, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (&Pattern, &T)> {
        let in_order = self.in_order.iter().map(|(pattern, value)| (pattern, value));
        in_order.chain(self.queue.iter().map(|(_, entry)| (&entry.label, entry.value())))
    }

    /// Their patterns.
    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.iter().map(|(pattern, _)| pattern)
    }

    /// Removes the receives whose patterns are `wanted`, and gives them oldest first.
    pub fn extract(&mut self, wanted: impl Fn(&Pattern) -> bool) -> Vec<T> {
        self.move_to_queue();
        let keys: Vec<Key> = self.queue.iter().filter(|(_, entry)| wanted(&entry.label)).map(|(key, _)| key).collect();
        keys.into_iter().map(|key| self.remove_from_queue(key)).collect()
    }

    #[inline(never)]
    fn move_to_queue(&mut self) {
        while let Some((pattern, value)) = self.in_order.pop() {
            self.queue.push(pattern, value);
        }
        if self.in_order.capacity() > KEPT_ENTRIES {
            self.in_order = Fifo::default();
        }
    }

    /// Gives back the memory of a great many receives, once all are gone.
    #[inline(always)]
    pub fn release_if_oversized(&mut self) {
        if self.in_order.capacity() > KEPT_ENTRIES && self.in_order.is_empty() {
            self.release();
        }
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
        *self = Self::default();
    }
}
