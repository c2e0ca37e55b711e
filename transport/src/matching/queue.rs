//! A list in arrival order whose entries can be removed from anywhere.

use std::iter;

use slab::Slab;

/// No slot has this number, so looking it up ends a walk.
const NIL: u32 = u32::MAX;

/// A queue that grew beyond this many entries gives its memory back once it is empty.
const KEPT_ENTRIES: usize = 4096;

/// Names an entry of one queue until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(u32);

pub(super) struct Entry<L, T> {
    pub label: L,
    pub value: T,
    /// Orders the entries, and tells apart those that have used the same slot.
    pub serial: u64,
    older: u32,
    newer: u32,
}

pub(super) struct Queue<L, T> {
    entries: Slab<Entry<L, T>>,
    oldest: u32,
    newest: u32,
    next_serial: u64,
}

impl<L, T> Default for Queue<L, T> {
    fn default() -> Self {
        Self { entries: Slab::new(), oldest: NIL, newest: NIL, next_serial: 0 }
    }
}

impl<L, T> Queue<L, T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn next_serial(&self) -> u64 {
        self.next_serial
    }

    /// Whether the queue is empty, yet holds the memory of a great many entries.
    #[inline]
    pub fn is_oversized(&self) -> bool {
        self.entries.capacity() > KEPT_ENTRIES && self.entries.is_empty()
    }

    #[inline]
    pub fn push(&mut self, label: L, value: T) {
        let slot =
            self.entries.insert(Entry { label, value, serial: self.next_serial, older: self.newest, newer: NIL });
        assert!(slot < NIL as usize, "a matching queue holds fewer than 2^32 entries");
        let slot = slot as u32;
        match self.entries.get_mut(self.newest as usize) {
            Some(older) => older.newer = slot,
            None => self.oldest = slot,
        }
        self.newest = slot;
        self.next_serial += 1;
    }

    #[inline]
    pub fn remove(&mut self, key: Key) -> Entry<L, T> {
        let entry = self.entries.remove(key.0 as usize);
        match self.entries.get_mut(entry.older as usize) {
            Some(older) => older.newer = entry.newer,
            None => self.oldest = entry.newer,
        }
        match self.entries.get_mut(entry.newer as usize) {
            Some(newer) => newer.older = entry.older,
            None => self.newest = entry.older,
        }
        entry
    }

    #[inline]
    pub fn get(&self, key: Key) -> &T {
        &self.entries[key.0 as usize].value
    }

    #[inline]
    pub fn get_mut(&mut self, key: Key) -> &mut T {
        &mut self.entries[key.0 as usize].value
    }

    /// Whether the entry that had this key and serial is still here.
    pub fn holds(&self, key: Key, serial: u64) -> bool {
        self.entries.get(key.0 as usize).is_some_and(|entry| entry.serial == serial)
    }

    /// The entries, oldest first.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Key, &Entry<L, T>)> {
        self.iter_from(self.oldest)
    }

    /// The entries numbered `serial` or later, oldest first. Older ones cost nothing.
    pub fn since(&self, serial: u64) -> impl Iterator<Item = (Key, &Entry<L, T>)> {
        let (mut first, mut slot) = (NIL, self.newest);
        while let Some(entry) = self.entries.get(slot as usize).filter(|entry| entry.serial >= serial) {
            (first, slot) = (slot, entry.older);
        }
        self.iter_from(first)
    }

    #[inline]
    fn iter_from(&self, mut slot: u32) -> impl Iterator<Item = (Key, &Entry<L, T>)> {
        iter::from_fn(move || {
            let (key, entry) = (Key(slot), self.entries.get(slot as usize)?);
            slot = entry.newer;
            Some((key, entry))
        })
    }
}
