//! The words that a member of a window shows to its neighbours: its lock, and the memory that it has attached.

#![deny(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::Padded;

/// So many fill the smallest page.
const SLOTS: usize = 240;
/// The start of a slot that is free.
const FREE: usize = usize::MAX;

/// Zeroed memory is one. It has the first page of the member's block.
#[repr(C)]
pub struct Control {
    /// The word of [`lock`](super::lock).
    pub lock: Padded<AtomicU64>,
    pub attachments: Attachments,
}

const _: () = assert!(size_of::<Control>() <= 4096);

/// The regions of a dynamic window. One thread at a time changes them, and never moves one, so readers need no lock.
#[repr(C)]
pub struct Attachments {
    /// The slots after so many are unused.
    used: AtomicUsize,
    /// How many regions have found no slot.
    unlisted: AtomicUsize,
    slots: [Slot; SLOTS],
}

#[repr(C)]
struct Slot {
    start: AtomicUsize,
    end: AtomicUsize,
}

impl Attachments {
    fn used(&self) -> &[Slot] {
        &self.slots[..self.used.load(Acquire).min(SLOTS)]
    }

    fn regions(&self) -> impl Iterator<Item = Range<usize>> {
        let regions = self.used().iter().map(|slot| slot.start.load(Acquire)..slot.end.load(Relaxed));
        regions.filter(|region| region.start != FREE)
    }

    pub fn attach(&self, start: usize, len: usize) {
        let used = self.used();
        let index = used.iter().position(|slot| slot.start.load(Relaxed) == FREE).unwrap_or(used.len());
        let Some(slot) = self.slots.get(index) else {
            return self.unlisted.store(self.unlisted.load(Relaxed) + 1, Relaxed);
        };
        slot.end.store(start.saturating_add(len), Relaxed);
        slot.start.store(start, Release);
        self.used.store(used.len().max(index + 1), Release);
    }

    /// False if no region can begin at `start`.
    pub fn detach(&self, start: usize) -> bool {
        if let Some(slot) = self.used().iter().find(|slot| slot.start.load(Relaxed) == start) {
            slot.start.store(FREE, Relaxed);
            return true;
        }
        let unlisted = self.unlisted.load(Relaxed);
        self.unlisted.store(unlisted.saturating_sub(1), Relaxed);
        unlisted > 0
    }

    /// Whether the bytes are known to lie in one region.
    pub fn contain(&self, address: usize, len: usize) -> bool {
        self.regions().any(|region| region.contains(&address) && len <= region.end - address)
    }

    /// Whether it is certain that no region touches the page of `address`.
    pub fn lack_page(&self, address: usize, page_size: usize) -> bool {
        let page = address / page_size;
        let touches = |region: Range<usize>| (region.start / page_size..region.end.div_ceil(page_size)).contains(&page);
        self.unlisted.load(Relaxed) == 0 && !self.regions().any(touches)
    }
}
