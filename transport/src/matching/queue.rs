//! A list in arrival order whose entries can be removed from anywhere.

use std::{iter, mem};

/// No slot has this number, so looking it up ends a walk.
pub(super) const NIL: u32 = u32::MAX;

/// A queue that grew beyond this many entries gives its memory back once it is empty.
pub(super) const KEPT_ENTRIES: usize = 4096;

/// Up to this depth a walk costs less than an index.
const SCAN: usize = 8;

const REMOVED: &str = "a key is not used after its entry is removed";

pub(super) struct TooDeep;

/// Names an entry of one queue until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(u32);

impl Key {
    /// Names no entry of any queue.
    pub(super) const OUTSIDE: Self = Self(NIL);
}

pub(super) struct Entry<L, T> {
    pub label: L,
    /// `None` in a vacant slot, whose `newer` is the next vacant one.
    value: Option<T>,
    /// Orders the entries, and tells apart those that have used the same slot.
    pub serial: u64,
    older: u32,
    newer: u32,
}

impl<L, T> Entry<L, T> {
    #[inline(always)]
    pub fn value(&self) -> &T {
        self.value.as_ref().expect(REMOVED)
    }
}

pub(super) struct Queue<L, T> {
    entries: Vec<Entry<L, T>>,
    len: usize,
    vacant: u32,
    oldest: u32,
    newest: u32,
    next_serial: u64,
}

impl<L, T> Default for Queue<L, T> {
    fn default() -> Self {
        Self { entries: Vec::new(), len: 0, vacant: NIL, oldest: NIL, newest: NIL, next_serial: 0 }
    }
}

impl<L: Default, T> Queue<L, T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn next_serial(&self) -> u64 {
        self.next_serial
    }

    /// Whether the queue is empty, yet holds the memory of a great many entries.
    #[inline]
    pub fn is_oversized(&self) -> bool {
        self.len == 0 && self.entries.len() > KEPT_ENTRIES
    }

    #[inline(always)]
    pub fn push(&mut self, label: L, value: T) {
        self.push_with(label, || value);
    }

    /// Makes the value once its slot is found, so that it is built in place.
    #[inline(always)]
    pub fn push_with(&mut self, label: L, make: impl FnOnce() -> T) {
        if self.vacant == NIL {
            self.grow();
        }
        let slot = self.vacant;
        let entry = &mut self.entries[slot as usize];
        // The slot is vacant; saying so spares the code that would drop its value.
        mem::forget(entry.value.replace(make()));
        self.vacant = entry.newer;
        entry.label = label;
        entry.serial = self.next_serial;
        entry.older = self.newest;
        entry.newer = NIL;
        *self.entries.get_mut(self.newest as usize).map_or(&mut self.oldest, |older| &mut older.newer) = slot;
        self.newest = slot;
        self.next_serial += 1;
        self.len += 1;
    }

    #[cold]
    fn grow(&mut self) {
        assert!(self.entries.len() < NIL as usize, "a matching queue holds fewer than 2^32 entries");
        self.vacant = self.entries.len() as u32;
        self.entries.push(Entry { label: L::default(), value: None, serial: 0, older: NIL, newer: NIL });
    }

    #[inline(always)]
    pub fn remove(&mut self, Key(slot): Key) -> T {
        let entry = &mut self.entries[slot as usize];
        let (older, newer) = (entry.older, mem::replace(&mut entry.newer, self.vacant));
        self.vacant = slot;
        self.len -= 1;
        *self.entries.get_mut(older as usize).map_or(&mut self.oldest, |older| &mut older.newer) = newer;
        *self.entries.get_mut(newer as usize).map_or(&mut self.newest, |newer| &mut newer.older) = older;
        self.entries[slot as usize].value.take().expect(REMOVED)
    }

    #[inline(always)]
    pub fn value_mut(&mut self, key: Key) -> &mut T {
        self.entries[key.0 as usize].value.as_mut().expect(REMOVED)
    }

    #[inline(always)]
    pub fn entry(&self, key: Key) -> &Entry<L, T> {
        &self.entries[key.0 as usize]
    }

    /// The entry that had this key and serial, if it is still here.
    #[inline(always)]
    pub fn live_entry(&self, key: Key, serial: u64) -> Option<&Entry<L, T>> {
        let entry = self.entries.get(key.0 as usize)?;
        (entry.serial == serial && entry.value.is_some()).then_some(entry)
    }

    /// The oldest entry that `matches`, if that can be told without an index: `Err` if not.
    #[inline(always)]
    pub fn scan(&self, matches: impl Fn(&L) -> bool) -> Result<Option<Key>, TooDeep> {
        let mut slot = self.oldest;
        while let Some(entry) = self.entries.get(slot as usize) {
            if matches(&entry.label) {
                return Ok(Some(Key(slot)));
            } else if self.len > SCAN {
                return Err(TooDeep);
            }
            slot = entry.newer;
        }
        Ok(None)
    }

    /// The entries, oldest first.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Key, &Entry<L, T>)> {
        self.iter_from(self.oldest)
    }

    /// The entries numbered `serial` or later, oldest first. Older ones cost nothing.
    pub fn since(&self, serial: u64) -> impl Iterator<Item = (Key, &Entry<L, T>)> {
        if self.iter().next().is_none_or(|(_, oldest)| oldest.serial >= serial) {
            return self.iter_from(self.oldest);
        }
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
