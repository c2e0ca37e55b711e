//! Every way for an address to get other pages.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::*;

/// Leaves other pages at the same address.
type Remap = fn(Pages);

const REMAPPINGS: [(&str, Remap); 8] = [
    ("munmap", |pages| {
        // SAFETY: the tests hold no references into their pages.
        assert_eq!(unsafe { libc::munmap(pages.start, pages.len) }, 0);
        pages.map_again();
    }),
    ("the munmap system call", |pages| {
        pages.unmap();
        pages.map_again();
    }),
    ("MAP_FIXED", |pages| {
        // SAFETY: the tests hold no references into their pages.
        unsafe { mmap_anonymous(pages.start, pages.len, READ_WRITE, MapFlags::PRIVATE | MapFlags::FIXED) }.unwrap();
    }),
    ("mremap away", |pages| {
        move_pages(pages, Pages::map(pages.len / page_size()), 0);
        pages.map_again();
    }),
    ("mremap onto", |pages| move_pages(Pages::map(pages.len / page_size()), pages, 0)),
    ("MREMAP_DONTUNMAP", |pages| move_pages(pages, Pages::map(pages.len / page_size()), libc::MREMAP_DONTUNMAP)),
    ("MADV_DONTNEED", Pages::discard),
    ("MADV_FREE", |pages| {
        // SAFETY: the tests hold no references into their pages.
        assert_eq!(unsafe { libc::madvise(pages.start, pages.len, libc::MADV_FREE) }, 0);
    }),
];

fn move_pages(from: Pages, to: Pages, flags: i32) {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | flags;
    // SAFETY: the tests hold no references into their pages.
    let moved = unsafe { libc::syscall(libc::SYS_mremap, from.start, from.len, to.len, flags, to.start) };
    assert_eq!(moved as usize, to.start.addr(), "{}", io::Error::last_os_error());
}

/// Each remapping, of a whole buffer or one page of it, ends that buffer's entry and spares its neighbour's.
pub(super) fn check_remappings(cache: &mut Cache<Counter>) {
    for (name, remap) in REMAPPINGS {
        for part in [0..4, 3..4] {
            let pages = Pages::map(8);
            let [before, neighbour] = [0..4, 4..8].map(|span| transfer(cache, pages.at(span)));
            assert_eq!(transfer(cache, pages.at(0..4)), before, "not cached before {name}");
            remap(pages.part(part));
            let after = transfer(cache, pages.at(0..4));
            assert_ne!(after, before, "stale after {name}");
            // The new pages are watched in their turn.
            assert_eq!(transfer(cache, pages.at(0..4)), after, "not cached after {name}");
            pages.part(3..4).discard();
            assert_ne!(transfer(cache, pages.at(0..4)), after, "not watched after {name}");
            assert_eq!(transfer(cache, pages.at(4..8)), neighbour, "{name} ended another entry");
        }
    }
}

#[test]
fn no_remapping_leaves_a_stale_entry() {
    alone(|| check_remappings(&mut cache().0));
}

#[test]
fn a_system_v_segment_in_a_buffers_place_leaves_no_stale_entry() {
    alone(|| {
        let (mut cache, _) = cache();
        for part in [0..5, 0..1, 2..3, 4..5] {
            let pages = Pages::map(5);
            let before = transfer(&mut cache, pages.all());
            assert_eq!(transfer(&mut cache, pages.all()), before);
            let replaced = pages.part(part);
            // SAFETY: the tests hold no references into their pages, and the segment is this one's own.
            unsafe {
                let segment = libc::shmget(libc::IPC_PRIVATE, replaced.len, 0o600);
                let attached = libc::shmat(segment, replaced.start, libc::SHM_REMAP);
                libc::shmctl(segment, libc::IPC_RMID, ptr::null_mut());
                assert_eq!(attached, replaced.start);
            }
            assert_ne!(transfer(&mut cache, pages.all()), before);
        }
    });
}

#[test]
fn a_buffer_that_spans_mappings_is_cached() {
    alone(|| {
        let ((mut cache, _), pages) = (cache(), Pages::map(7));
        let middle = pages.part(2..5);
        // SAFETY: this advice only gives the pages a mapping of their own.
        assert_eq!(unsafe { libc::madvise(middle.start, middle.len, libc::MADV_DONTDUMP) }, 0);
        assert_eq!(transfer(&mut cache, pages.all()), transfer(&mut cache, pages.all()));
    });
}

#[test]
fn even_one_unmapped_page_is_signalled() {
    alone(|| {
        let ((mut cache, counter), page) = (cache(), Pages::map(1));
        let await_signal = |cache: &Cache<Counter>| {
            let eventfd = cache.unmap_eventfd().unwrap();
            let deadline = Timespec { tv_sec: 30, tv_nsec: 0 };
            assert_eq!(poll(&mut [PollFd::new(&eventfd, PollFlags::IN)], Some(&deadline)), Ok(1));
            rustix::io::read(eventfd, &mut [0; 8]).unwrap();
        };
        transfer(&mut cache, page.all());
        page.unmap();
        while !counter.live().is_empty() {
            await_signal(&cache);
            cache.unpin_unmapped();
        }
    });
}

#[test]
fn a_heap_trim_leaves_no_stale_entry() {
    // With one arena every thread allocates from the heap that `brk` moves.
    alone_with(&[("MALLOC_ARENA_MAX", "1"), ("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "65536")], || {
        const LEN: usize = 1 << 20;
        let (mut cache, _) = cache();
        // SAFETY: it only asks.
        let heap_end = || unsafe { libc::sbrk(0) }.addr();
        let mut trim_and_grow = |trim: &dyn Fn(Vec<u8>, Vec<u8>)| {
            let (buffer, above) = (vec![1u8; LEN], vec![1u8; LEN]);
            let start = buffer.as_ptr().addr();
            let middle = start + LEN / 2..start + LEN * 3 / 4;
            let before = transfer(&mut cache, middle.clone());
            assert_eq!(transfer(&mut cache, middle.clone()), before);
            trim(buffer, above);
            let again = vec![2u8; LEN];
            assert!(again.as_ptr().addr().abs_diff(start) < LEN / 4, "malloc chose another address");
            assert_ne!(transfer(&mut cache, middle), before);
        };
        trim_and_grow(&|buffer, above| {
            let before = heap_end();
            drop((above, buffer));
            assert!(heap_end() <= before - LEN * 3 / 2, "free did not shrink the heap");
        });
        trim_and_grow(&|buffer, above| {
            drop(buffer);
            above.leak();
            // SAFETY: the call has no preconditions.
            assert_eq!(unsafe { libc::malloc_trim(0) }, 1);
        });
    });
}

#[test]
fn unmapped_memory_is_unpinned_without_another_transfer_but_not_under_one() {
    alone(|| {
        let ((mut cache, counter), pages) = (cache(), Pages::map(4));
        transfer(&mut cache, pages.at(0..2));
        let lease = cache.acquire(pages.at(2..4)).unwrap();
        pages.unmap();
        while counter.live().len() == 2 {
            cache.unpin_unmapped();
            thread::yield_now();
        }
        assert_eq!(counter.live(), [pages.at(2..4)]);
        cache.release(lease);
        assert!(counter.live().is_empty(), "{:?}", counter.live());
    });
}

#[test]
fn a_cache_that_slept_through_more_events_than_are_kept_trusts_nothing() {
    alone(|| {
        let ((mut cache, _), pages) = (cache(), Pages::map(2));
        let before = transfer(&mut cache, pages.at(0..1));
        pages.part(0..1).discard();
        (0..4100).for_each(|_| pages.part(1..2).discard());
        assert_ne!(transfer(&mut cache, pages.at(0..1)), before);
    });
}

#[test]
fn an_address_that_another_thread_is_still_unmapping_is_never_a_hit() {
    alone(|| {
        let (mut cache, _) = cache();
        // Short of the mapping's ends, so that the hole is too small for anything else that gets mapped.
        let page = Pages::map(3).part(1..2);
        let (address, is_due, is_over) =
            (page.start.expose_provenance(), AtomicBool::new(false), AtomicBool::new(false));
        thread::scope(|scope| {
            let unmapper = scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    if is_due.swap(false, Relaxed) {
                        Pages { start: ptr::with_exposed_provenance_mut(address), len: page_size() }.unmap();
                    }
                    thread::park();
                }
            });
            let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
            let mut before = transfer(&mut cache, page.all());
            let stale = (0..1000).find(|_| {
                is_due.store(true, Relaxed);
                unmapper.thread().unpark();
                // SAFETY: it replaces nothing.
                while unsafe { mmap_anonymous(page.start, page.len, READ_WRITE, flags) }.is_err() {}
                let after = transfer(&mut cache, page.all());
                std::mem::replace(&mut before, after) == after
            });
            is_over.store(true, Relaxed);
            unmapper.thread().unpark();
            assert_eq!(stale, None);
        });
    });
}

#[test]
fn threads_that_allocate_register_and_free_in_one_arena_never_stall() {
    alone_with(&[("MALLOC_ARENA_MAX", "1"), ("MALLOC_TRIM_THRESHOLD_", "0"), ("MALLOC_TOP_PAD_", "0")], || {
        let shared = Mutex::new(cache().0);
        let work = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            for round in 0..300 {
                let len = if round == 150 { 512 << 20 } else { random.usize(20_000..300_000) };
                let buffer = Vec::<u8>::with_capacity(len);
                let start = buffer.as_ptr().addr();
                let range = start..start + len.min(200_000);
                transfer(&mut shared.lock().unwrap(), range.clone());
                if round % 50 == 0 {
                    transfer(&mut cache().0, range);
                }
            }
        };
        thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || work(seed))));
    });
}

#[test]
fn the_watcher_starts_and_stops_while_threads_trim_the_heap() {
    alone_with(&[("MALLOC_ARENA_MAX", "1"), ("MALLOC_TRIM_THRESHOLD_", "0"), ("MALLOC_TOP_PAD_", "0")], || {
        let work = || {
            for _ in 0..50 {
                let buffer = Vec::<u8>::with_capacity(100_000);
                transfer(&mut cache().0, buffer.as_ptr().addr()..buffer.as_ptr().addr() + 100_000);
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
    });
}
