//! Learns from the kernel which pages have left their addresses.
//!
//! A mapping can have only one userfaultfd, so all caches of a process share one [`Watcher`], and each follows its
//! journal through a [`Watch`].

mod journal;
#[allow(unsafe_code)]
mod maps;
#[allow(unsafe_code)]
mod uffd;
#[allow(unsafe_code)]
mod watcher;

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use journal::Cursor;
use uffd::Probe;
#[cfg(test)]
pub(super) use uffd::Uffd;
use watcher::{Watcher, WatcherRef};

use crate::types::Error;

/// How long a lookup waits for other threads to finish unmapping, before it does without the cache.
const MAX_WAIT: Duration = Duration::from_millis(1);

pub(super) struct Watch {
    watcher: WatcherRef,
    cursor: Cursor,
    /// This cache's part of [`Watcher::kept`].
    kept: usize,
}

impl Watch {
    pub fn start() -> Result<Self, Error> {
        let watcher = WatcherRef::acquire()?;
        Ok(Self { cursor: watcher.journal.end(), watcher, kept: 0 })
    }

    /// Has every later change to `pages` reported. False unless they are private, anonymous and free to watch.
    ///
    /// It watches whole mappings. Watching a part would split one, and `mremap` refuses a range that spans two.
    pub fn include(&self, pages: &Range<usize>) -> bool {
        let Watcher { maps, uffd, .. } = &*self.watcher;
        maps.private_anonymous_around(pages).is_some_and(|mappings| uffd.register(&mappings).is_ok())
    }

    /// Reports every change that began before this call. False if some are still under way.
    ///
    /// The kernel frees an address before it reports that, so another thread may have mapped it again already.
    /// It never reports a System V segment that takes the place of other pages, so `expected` is checked for that.
    #[inline]
    pub fn catch_up(&mut self, expected: &Range<usize>, mut gone: impl FnMut(Range<usize>)) -> Result<bool, Error> {
        let mut found = self.probe(expected)?;
        if found == Probe::Changing {
            found = self.probe_until_settled(expected)?;
        }
        if found == Probe::Otherwise && !self.are_halves_watched(expected) {
            gone(expected.clone());
        }
        self.watcher.journal.await_entry();
        self.drain(gone);
        Ok(found != Probe::Changing)
    }

    /// Reports the changes that are in the journal.
    #[inline]
    pub fn drain(&mut self, gone: impl FnMut(Range<usize>)) {
        self.watcher.journal.replay(&mut self.cursor, gone);
    }

    pub fn unmap_eventfd(&self) -> BorrowedFd<'_> {
        self.watcher.unmap_eventfd.as_fd()
    }

    /// The bytes that the other caches of this process keep pinned.
    pub fn kept_by_others(&self) -> usize {
        self.watcher.kept.load(Relaxed) - self.kept
    }

    #[inline]
    pub fn report_kept(&mut self, bytes: usize) {
        if bytes != self.kept {
            self.watcher.kept.fetch_add(bytes.wrapping_sub(self.kept), Relaxed);
            self.kept = bytes;
        }
    }

    #[inline]
    fn probe(&self, pages: &Range<usize>) -> Result<Probe, Error> {
        self.watcher.uffd.probe(pages).map_err(Error::system("go on watching memory with userfaultfd"))
    }

    #[cold]
    fn probe_until_settled(&self, pages: &Range<usize>) -> Result<Probe, Error> {
        let deadline = Instant::now() + MAX_WAIT;
        loop {
            thread::yield_now();
            let found = self.probe(pages)?;
            if found != Probe::Changing || Instant::now() >= deadline {
                return Ok(found);
            }
        }
    }

    /// Whether `pages`, which no one watched mapping holds, lie in several.
    #[cold]
    fn are_halves_watched(&self, pages: &Range<usize>) -> bool {
        let page = rustix::param::page_size();
        let middle = pages.start + pages.len() / page / 2 * page;
        let is_watched = |half: Range<usize>| match self.probe(&half) {
            Ok(Probe::Watched) => true,
            Ok(Probe::Otherwise) => self.are_halves_watched(&half),
            Ok(Probe::Changing) | Err(_) => false,
        };
        middle > pages.start && is_watched(pages.start..middle) && is_watched(middle..pages.end)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.report_kept(0);
    }
}
