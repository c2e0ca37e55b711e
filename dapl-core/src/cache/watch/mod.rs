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
    #[inline]
    pub fn catch_up(&mut self, gone: impl FnMut(Range<usize>)) -> Result<bool, Error> {
        let is_settled = !self.is_changing()? || self.settles()?;
        self.watcher.journal.await_entry();
        self.drain(gone);
        Ok(is_settled)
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
    fn is_changing(&self) -> Result<bool, Error> {
        self.watcher.uffd.is_changing().map_err(Error::system("go on watching memory with userfaultfd"))
    }

    #[cold]
    fn settles(&self) -> Result<bool, Error> {
        let deadline = Instant::now() + MAX_WAIT;
        while Instant::now() < deadline {
            thread::yield_now();
            if !self.is_changing()? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.report_kept(0);
    }
}
