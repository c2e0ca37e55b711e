//! Keeps memory registered between transfers, for as long as the same pages stay at its address.
//!
//! `docs/internals/registration-cache.md` says what is cached, and why an entry is never stale.

mod entries;
mod index;
mod limit;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;
mod unwatchable;
mod watch;

use std::mem;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use entries::{Entries, Slot};
pub(crate) use limit::LockLimit;
use unwatchable::Unwatchable;
use watch::Watch;

use crate::os::fork::Generation;
use crate::types::Error;

/// Adding or dropping an entry takes time in proportion to their number.
const MAX_ENTRIES: usize = 16_384;
/// A merged entry is at most this many times the size of the request. Without a bound, a walk through an array in
/// pieces that share a page would register all that lies behind it at each step.
const MAX_GROWTH: usize = 2;

/// Pins memory for a device.
pub trait Registrar {
    /// Dropping it deregisters the memory.
    type Region;

    /// How many regions the device can hold.
    fn max_regions(&self) -> usize;

    /// Registers the bytes at these addresses, for the device to read and write. It gives peers no rights.
    fn register(&mut self, range: Range<usize>) -> Result<Self::Region, Error>;
}

/// One use of a registration, which lasts until the lease goes to [`Cache::release`].
#[derive(Debug)]
#[must_use = "the memory stays pinned until the lease is released"]
pub struct Lease(Slot);

/// The registrations of one protection domain.
pub struct Cache<R: Registrar> {
    /// Dropped before the registrar that made them.
    entries: Entries<R::Region>,
    registrar: R,
    /// Without one, nothing is cached.
    watch: Option<Watch>,
    unwatchable: Unwatchable,
    born: Generation,
}

/// Checks that this process can cache memory registrations.
///
/// # Errors
/// Says why it cannot. Transfers over verbs are then still correct, but each is copied or registers its memory afresh.
pub fn probe_registration_cache() -> Result<(), Error> {
    Watch::start().map(drop)
}

impl<R: Registrar> Cache<R> {
    /// Where memory cannot be watched, the cache keeps nothing.
    pub fn new(registrar: R) -> Self {
        let watch = Watch::start().inspect_err(|error| tracing::info!("the registration cache is off: {error}")).ok();
        Self {
            entries: Entries::default(),
            registrar,
            watch,
            unwatchable: Unwatchable::default(),
            born: Generation::current(),
        }
    }

    /// Leases a registration of the pages that are at `range` now. They must stay mapped during the call.
    ///
    /// `None` if it cannot keep one.
    #[inline]
    pub fn acquire(&mut self, range: Range<usize>) -> Option<Lease> {
        if range.is_empty() || self.born.is_inherited() {
            return None;
        }
        let page = rustix::param::page_size();
        let pages = range.start & !(page - 1)..range.end.checked_add(page - 1)? & !(page - 1);
        // Memory that no entry covers may be another userfaultfd's, and is not to be probed.
        let expected = if self.entries.find(&range).is_some() { pages.clone() } else { 0..0 };
        let is_current = self.catch_up(&expected);
        self.report_kept();
        if !is_current {
            return None;
        }
        let Some(slot) = self.entries.find(&range) else { return self.miss(pages) };
        self.entries.hold(slot);
        Some(Lease(slot))
    }

    /// The registration, which may cover more than was asked for.
    #[inline]
    pub fn region(&self, lease: &Lease) -> &R::Region {
        self.entries.region(lease.0)
    }

    /// Ends a use. The device must have finished with the memory.
    #[inline]
    pub fn release(&mut self, lease: Lease) {
        if !self.born.is_inherited() {
            self.entries.release(lease.0);
        }
    }

    /// Unpins what the program has unmapped. That makes no system call unless there is some.
    pub fn unpin_unmapped(&mut self) {
        if let Some(watch) = self.watch.as_mut().filter(|_| !self.born.is_inherited()) {
            watch.drain(|gone| self.entries.invalidate(&gone));
        }
        self.report_kept();
    }

    /// An eventfd, to be polled edge-triggered. It fires when it is time for a call of
    /// [`unpin_unmapped`](Self::unpin_unmapped).
    pub fn unmap_eventfd(&self) -> Option<BorrowedFd<'_>> {
        self.watch.as_ref().map(Watch::unmap_eventfd)
    }

    /// Runs `pin`, which locks about `len` bytes, evicting and trying again for as long as the limit refuses it.
    pub fn with_room<T>(&mut self, len: usize, mut pin: impl FnMut(&mut R) -> Result<T, Error>) -> Result<T, Error> {
        loop {
            match pin(&mut self.registrar) {
                Err(error) if self.evict_for(len, &error) => {}
                result => return result,
            }
        }
    }

    /// Evicts `len` bytes, or as many as it can, if that may cure `error`. True if another try is worth while.
    #[cold]
    pub fn evict_for(&mut self, len: usize, error: &Error) -> bool {
        let mut freed = 0;
        if limit::may_explain(error) && LockLimit::current().admits(len) {
            while freed < len.max(1)
                && let Some(bytes) = self.entries.evict_oldest()
            {
                freed += bytes;
            }
        }
        self.report_kept();
        freed > 0
    }

    /// Whether an entry covers `range`, whatever has become of its pages. It lets a benchmark time the lookup alone.
    #[cfg(any(test, feature = "sim"))]
    #[inline]
    pub fn covers(&self, range: &Range<usize>) -> bool {
        self.entries.find(range).is_some()
    }

    /// Drops every stale entry. False if that cannot be known now, so that the cache must be bypassed.
    #[inline]
    fn catch_up(&mut self, expected: &Range<usize>) -> bool {
        let Some(watch) = &mut self.watch else { return false };
        watch
            .catch_up(expected, |gone| self.entries.invalidate(&gone))
            .unwrap_or_else(|error| self.stop_caching(&error))
    }

    #[inline]
    fn report_kept(&mut self) {
        if let Some(watch) = &mut self.watch {
            watch.report_kept(self.entries.cached_bytes());
        }
    }

    #[cold]
    fn stop_caching(&mut self, error: &Error) -> bool {
        tracing::warn!("the registration cache is off from now on, so large transfers are slower: {error}");
        self.entries.invalidate(&(0..usize::MAX));
        self.watch = None;
        false
    }

    #[cold]
    fn miss(&mut self, pages: Range<usize>) -> Option<Lease> {
        let slot = self.register(pages);
        self.report_kept();
        slot.map(Lease)
    }

    /// This must not read the journal: a change to a neighbour that is being merged has to invalidate the new entry.
    fn register(&mut self, pages: Range<usize>) -> Option<Slot> {
        let watch = self.watch.as_mut()?;
        if self.unwatchable.include(&pages) {
            return None;
        }
        let budget = LockLimit::current().cache_share().saturating_sub(watch.kept_by_others());
        if pages.len() > budget {
            return None;
        }
        // Watched first and pinned second, so that no change falls between the two.
        if !watch.include(&pages) {
            self.unwatchable.add(pages);
            return None;
        }
        let merged = self.entries.widen(&pages, budget.min(pages.len().saturating_mul(MAX_GROWTH)));
        self.entries.retire_within(&merged);
        let max_entries = MAX_ENTRIES.min(self.registrar.max_regions() / 2);
        while self.entries.cached_bytes() > budget - merged.len() || self.entries.cached_count() >= max_entries {
            self.entries.evict_oldest()?;
        }
        let region = self.with_room(merged.len(), |registrar| registrar.register(merged.clone()));
        Some(self.entries.insert(merged, region.ok()?))
    }
}

impl<R: Registrar> Drop for Cache<R> {
    fn drop(&mut self) {
        // A child shares the device's descriptor, so it would deregister its parent's memory.
        if self.born.is_inherited() {
            mem::forget(mem::take(&mut self.entries));
        }
    }
}
