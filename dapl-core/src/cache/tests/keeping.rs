//! What is kept, merged and evicted.

use std::fs::File;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::mmap;

use super::*;
use crate::cache::index::Index;

#[test]
fn a_buffer_is_registered_once_for_a_thousand_uses() {
    alone(|| {
        let (mut cache, counter) = cache();
        let (mapped, heap, stack) = (Pages::map(16), vec![1u8; 50_000], [1u8; 10_000]);
        let addresses = |bytes: &[u8]| bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
        for (buffer, serial) in [mapped.all(), addresses(&heap), addresses(&stack)].into_iter().zip(1..) {
            for skip in 0..1000 {
                let lease = cache.acquire(buffer.start + skip..buffer.end - skip).unwrap();
                assert_eq!(cache.region(&lease).serial, serial);
                cache.release(lease);
            }
        }
        drop(cache);
        assert_eq!((counter.made(), counter.live()), (3, vec![]));
    });
}

#[test]
fn overlapping_entries_merge_and_one_in_use_outlives_that() {
    alone(|| {
        let ((mut cache, counter), pages) = (cache(), Pages::map(16));
        let held = [(); 2].map(|()| cache.acquire(pages.at(0..4)).unwrap());
        transfer(&mut cache, pages.at(8..12));
        let merged = transfer(&mut cache, pages.at(3..9));
        assert_eq!(transfer(&mut cache, pages.at(0..12)), merged);
        for lease in held {
            assert_eq!(counter.live(), [pages.at(0..4), pages.at(0..12)]);
            cache.release(lease);
        }
        assert_eq!(counter.live(), [pages.at(0..12)]);
    });
}

#[test]
fn a_walk_in_pieces_that_share_pages_pins_in_proportion_and_only_once() {
    alone(|| {
        let ((mut cache, counter), pages) = (cache(), Pages::map(260));
        let piece = 4 * page_size();
        let pieces = || (0..64).map(|index| pages.all().start + 100 + index * piece).map(|start| start..start + piece);
        pieces().for_each(|piece| _ = transfer(&mut cache, piece));
        assert!(counter.live().iter().all(|entry| entry.len() <= 10 * page_size()));
        pieces().for_each(|piece| _ = transfer(&mut cache, piece));
        assert_eq!(counter.made(), 64);
    });
}

#[test]
fn the_entry_idle_longest_goes_first_and_none_in_use_goes() {
    alone(|| {
        limit_locked_pages(24);
        let ((mut cache, counter), pages) = (cache(), Pages::map(32));
        let buffer = |index: usize| pages.at(4 * index..4 * index + 4);
        let held = cache.acquire(buffer(0)).unwrap();
        [1, 2, 1, 3].into_iter().for_each(|index| _ = transfer(&mut cache, buffer(index)));
        assert_eq!(counter.live(), [0, 1, 3].map(buffer));
        cache.release(held);
        transfer(&mut cache, buffer(4));
        assert_eq!(counter.live(), [0, 3, 4].map(buffer));
    });
}

#[test]
fn caches_share_the_limit() {
    alone(|| {
        limit_locked_pages(24);
        let ((mut first, counter), pages) = (cache(), Pages::map(16));
        let mut second = Cache::new(counter.clone());
        transfer(&mut first, pages.at(0..8));
        transfer(&mut second, pages.at(8..16));
        assert_eq!(counter.live(), [pages.at(0..8)]);
        drop(first);
        transfer(&mut second, pages.at(8..16));
        assert_eq!(counter.live(), [pages.at(8..16)]);
    });
}

#[test]
fn half_of_the_regions_that_a_device_has_stay_free() {
    alone(|| {
        let ((mut cache, counter), pages) = (cache(), Pages::map(4));
        counter.counts().max_regions = Some(4);
        (0..4).for_each(|index| _ = transfer(&mut cache, pages.at(index..index + 1)));
        assert_eq!(counter.live(), [pages.at(2..3), pages.at(3..4)]);
    });
}

#[test]
fn a_refused_registration_evicts_no_more_than_it_needs_and_tries_again() {
    alone(|| {
        limit_locked_pages(24);
        let ((mut cache, counter), pages) = (cache(), Pages::map(16));
        (0..4).for_each(|index| _ = transfer(&mut cache, pages.at(2 * index..2 * index + 2)));
        counter.counts().pinned_elsewhere = 16 * page_size();
        transfer(&mut cache, pages.at(8..12));
        assert_eq!(counter.live(), [pages.at(4..6), pages.at(6..8), pages.at(8..12)]);
    });
}

#[test]
fn what_can_never_fit_fails_and_evicts_nothing() {
    alone(|| {
        limit_locked_pages(16);
        let ((mut cache, counter), pages) = (cache(), Pages::map(32));
        transfer(&mut cache, pages.at(0..2));
        assert!(cache.acquire(pages.all()).is_none());
        let for_one_use = cache.with_room(pages.len, |counter| counter.register(pages.all()));
        assert!(matches!(for_one_use, Err(Error::LockedMemory { .. })));
        assert_eq!(counter.live(), [pages.at(0..2)]);
    });
}

#[test]
fn memory_that_can_change_unseen_is_not_kept() {
    alone(|| {
        let (mut cache, counter) = cache();
        let len = page_size();
        let map = |file: &File, at, flags| {
            // SAFETY: the address is the kernel's choice, or pages of this test's.
            Pages { start: unsafe { mmap(at, len, READ_WRITE, flags, file, 0) }.unwrap(), len }
        };
        let memory = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
        ftruncate(&memory, len as u64).unwrap();
        let mixed = Pages::map(3);
        map(&memory, mixed.part(1..2).start, MapFlags::SHARED | MapFlags::FIXED);
        let buffers = [
            Pages::map_as(1, MapFlags::SHARED),
            map(&memory, ptr::null_mut(), MapFlags::SHARED),
            map(&memory, ptr::null_mut(), MapFlags::PRIVATE),
            map(&File::open("/bin/sh").unwrap(), ptr::null_mut(), MapFlags::PRIVATE),
            mixed,
        ];
        for buffer in buffers {
            let bytes = buffer.all().start + 1..buffer.all().end - 1;
            assert!(cache.acquire(bytes).is_none() && counter.made() == 0);
        }
    });
}

#[test]
fn memory_that_takes_the_place_of_such_memory_is_kept_before_long() {
    alone(|| {
        let ((mut cache, _), pages) = (cache(), Pages::map_as(2, MapFlags::SHARED));
        assert!(cache.acquire(pages.all()).is_none());
        pages.unmap();
        pages.map_again();
        assert!((0..1000).any(|_| cache.acquire(pages.all()).is_some()));
    });
}

#[test]
fn read_only_memory_is_not_kept() {
    alone(|| {
        let ((mut cache, counter), pages) = (cache(), Pages::map(2));
        counter.counts().refuses_writes = true;
        assert!(cache.acquire(pages.all()).is_none());
    });
}

#[test]
fn random_use_never_finds_a_stale_entry_nor_leaks_one() {
    const PAGES: usize = 96;
    alone(|| {
        limit_locked_pages(128);
        let ((mut cache, counter), pages) = (cache(), Pages::map(PAGES));
        let mut random = fastrand::Rng::with_seed(1);
        // For each page, the number of registrations made before it last changed.
        let mut changed_after = [0; PAGES];
        let mut held = Vec::new();
        for _ in 0..5000 {
            let first = random.usize(..PAGES);
            let span = first..PAGES.min(first + random.usize(1..=8));
            if random.u8(..10) == 0 {
                pages.part(span.clone()).discard();
                changed_after[span].fill(counter.made());
                continue;
            }
            let lease = cache.acquire(pages.at(span.clone())).unwrap();
            let Region { serial, range, .. } = cache.region(&lease);
            assert!(range.start <= pages.at(span.clone()).start && pages.at(span.clone()).end <= range.end);
            assert!(changed_after[span].iter().all(|made| made < serial));
            held.push(lease);
            if held.len() > 3 {
                cache.release(held.swap_remove(random.usize(..held.len())));
            }
        }
        assert!(counter.made() < 4000, "it hardly ever hit");
        held.into_iter().for_each(|lease| cache.release(lease));
        while cache.entries.evict_oldest().is_some() {}
        assert_eq!((counter.live(), cache.entries.cached_bytes()), (vec![], 0));
    });
}

#[test]
fn the_index_agrees_with_a_plain_list() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut index, mut list) = (Index::default(), Vec::<Range<usize>>::new());
    let covers = |outer: &Range<usize>, inner: &Range<usize>| outer.start <= inner.start && inner.end <= outer.end;
    for _ in 0..20_000 {
        let start = random.usize(..300);
        let range = start..start + random.usize(1..20);
        let overlaps = |entry: &Range<usize>| entry.start < range.end && range.start < entry.end;
        list.sort_by_key(|entry| entry.start);
        assert!(index.overlapping(&range).eq(list.iter().filter(|entry| overlaps(entry)).cloned()));
        let found = index.covering(&range).map(|(start, end)| start..end);
        assert_eq!(found.is_some(), list.iter().any(|entry| covers(entry, &range)));
        if let Some(found) = found {
            assert!(covers(&found, &range));
            assert_eq!(index.remove_overlapping(&range).len(), list.extract_if(.., |entry| overlaps(entry)).count());
        } else {
            assert_eq!(index.remove_within(&range).len(), list.extract_if(.., |entry| covers(&range, entry)).count());
            index.insert(&range, (range.start, range.end));
            list.push(range);
        }
    }
}
