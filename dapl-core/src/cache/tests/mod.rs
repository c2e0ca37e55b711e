//! The cache over real memory and the real kernel, with a registrar that only keeps count.

mod guest;
mod keeping;
mod remapping;

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::{io, ptr, thread};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::param::page_size;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Cache, Registrar};
use crate::types::Error;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Refuses what a device would: more than the limit on locked memory.
#[derive(Clone, Default)]
struct Counter(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    made: usize,
    live: Vec<Range<usize>>,
    /// Bytes that count against the limit and that no cache knows of.
    pinned_elsewhere: usize,
    refuses_writes: bool,
    max_regions: Option<usize>,
}

struct Region {
    /// The first is 1.
    serial: usize,
    range: Range<usize>,
    counter: Counter,
}

impl Counter {
    fn counts(&self) -> std::sync::MutexGuard<'_, Counts> {
        self.0.lock().unwrap()
    }

    fn made(&self) -> usize {
        self.counts().made
    }

    /// Lowest first.
    fn live(&self) -> Vec<Range<usize>> {
        let mut live = self.counts().live.clone();
        live.sort_by_key(|range| (range.start, range.end));
        live
    }
}

impl Registrar for Counter {
    type Region = Region;

    fn max_regions(&self) -> usize {
        self.counts().max_regions.unwrap_or(usize::MAX)
    }

    fn register(&mut self, range: Range<usize>) -> Result<Region, Error> {
        let mut counts = self.counts();
        let pinned = counts.pinned_elsewhere + counts.live.iter().map(Range::len).sum::<usize>();
        let limit = getrlimit(Resource::Memlock).current;
        if limit.is_some_and(|limit| (pinned + range.len()) as u64 > limit) {
            return Err(Error::LockedMemory { len: range.len(), limit });
        }
        if counts.refuses_writes {
            return Err(Error::system("register memory")(rustix::io::Errno::FAULT));
        }
        counts.made += 1;
        counts.live.push(range.clone());
        Ok(Region { serial: counts.made, range, counter: self.clone() })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let mut counts = self.counter.counts();
        let at = counts.live.iter().position(|range| *range == self.range).unwrap();
        counts.live.swap_remove(at);
    }
}

fn cache() -> (Cache<Counter>, Counter) {
    let counter = Counter::default();
    (Cache::new(counter.clone()), counter)
}

/// Uses `range` once, and returns the serial number of the registration that served. As on a device, that is one of its own
/// if the cache keeps none.
fn transfer(cache: &mut Cache<Counter>, range: Range<usize>) -> usize {
    let Some(lease) = cache.acquire(range.clone()) else {
        return cache.with_room(range.len(), |counter| counter.register(range.clone())).unwrap().serial;
    };
    let Region { serial, range: registered, .. } = cache.region(&lease);
    assert!(registered.start <= range.start && range.end <= registered.end, "{registered:x?} lacks {range:x?}");
    let serial = *serial;
    cache.release(lease);
    serial
}

/// CloseOnFork anonymous pages, which stay until a test unmaps them or its process ends.
#[derive(Clone, Copy)]
struct Pages {
    start: *mut libc::c_void,
    len: usize,
}

impl Pages {
    fn map(count: usize) -> Self {
        Self::map_as(count, MapFlags::PRIVATE)
    }

    fn map_as(count: usize, flags: MapFlags) -> Self {
        let len = count * page_size();
        // SAFETY: the kernel picks an unused address.
        Self { start: unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }.unwrap(), len }
    }

    fn part(self, pages: Range<usize>) -> Self {
        Self { start: self.start.wrapping_byte_add(pages.start * page_size()), len: pages.len() * page_size() }
    }

    fn all(self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }

    fn at(self, pages: Range<usize>) -> Range<usize> {
        self.part(pages).all()
    }

    fn unmap(self) {
        // SAFETY: the tests hold no references into their pages.
        unsafe { munmap(self.start, self.len) }.unwrap();
    }

    /// Fills the hole that these pages left.
    fn map_again(self) {
        // SAFETY: it replaces nothing.
        unsafe { mmap_anonymous(self.start, self.len, READ_WRITE, MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE) }
            .unwrap();
    }

    fn discard(self) {
        // SAFETY: the tests hold no references into their pages.
        assert_eq!(unsafe { libc::madvise(self.start, self.len, libc::MADV_DONTNEED) }, 0);
    }
}

fn limit_locked_pages(count: usize) {
    let bytes = Some((count * page_size()) as u64);
    setrlimit(Resource::Memlock, Rlimit { current: bytes, maximum: bytes }).expect("the tests need `ulimit -l 4096`");
}

/// Runs the calling test in a process of its own, as an ordinary user, with a deadline.
fn alone(test: impl FnOnce()) {
    alone_with(&[], test);
}

fn alone_with(variables: &[(&str, &str)], test: impl FnOnce()) {
    const NOBODY: u32 = 65534;
    test_support::in_own_process_with(variables, || {
        limit_locked_pages((4 << 20) / page_size());
        // SAFETY: the call touches no memory. It fails for a user who is ordinary already.
        unsafe { libc::setuid(NOBODY) };
        test();
    });
}
