//! Hawser's own objects, by the handles of the host's that they belong to.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::Vacant;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use super::abi::Handle;

const CACHE_BITS: u32 = 9;

/// Finding an object nearly always takes no lock.
pub struct HandleMap<T> {
    cache: [Slot<T>; 1 << CACHE_BITS],
    /// Slots are given and taken back under its write lock.
    all: RwLock<BTreeMap<usize, Arc<T>>>,
}

/// An object keeps its slot until it is removed, so a thread that finds its own handle there can trust the pointer,
/// whatever other threads do with other objects.
struct Slot<T> {
    handle: AtomicUsize,
    object: AtomicPtr<T>,
}

impl<T> HandleMap<T> {
    pub const fn new() -> Self {
        let cache = [const { Slot { handle: AtomicUsize::new(0), object: AtomicPtr::new(ptr::null_mut()) } }; _];
        Self { cache, all: RwLock::new(BTreeMap::new()) }
    }

    #[inline(always)]
    fn slot(&self, handle: Handle) -> &Slot<T> {
        &self.cache[((handle.0 as u32).wrapping_mul(0x9e37_79b1) >> (u32::BITS - CACHE_BITS)) as usize]
    }

    /// As [`find`](Self::find), but it may miss one.
    ///
    /// # Safety
    ///
    /// The object is not removed during `'a`.
    #[inline(always)]
    pub unsafe fn find_cached<'a>(&self, handle: Handle) -> Option<&'a T> {
        let slot = self.slot(handle);
        // SAFETY: the slot is this object's, or is free and holds null.
        if slot.handle.load(Acquire) == handle.0 { unsafe { slot.object.load(Relaxed).as_ref() } } else { None }
    }

    /// # Safety
    ///
    /// The object is not removed during `'a`.
    #[inline(always)]
    pub unsafe fn find<'a>(&self, handle: Handle) -> Option<&'a T> {
        // SAFETY: the map keeps it until it is removed.
        unsafe { self.find_cached(handle).or_else(|| self.search(handle).map(|found| found.as_ref())) }
    }

    #[cold]
    fn search(&self, handle: Handle) -> Option<NonNull<T>> {
        self.read().get(&handle.0).map(|found| NonNull::from(&**found))
    }

    /// All of them, by handle. None is inserted or removed meanwhile.
    pub fn read(&self) -> RwLockReadGuard<'_, BTreeMap<usize, Arc<T>>> {
        self.all.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces any object that has the handle.
    pub fn insert(&self, handle: Handle, object: Arc<T>) {
        while !self.insert_if_absent(handle, &object) {
            self.remove(handle);
        }
    }

    /// False if an object has the handle already.
    pub fn insert_if_absent(&self, handle: Handle, object: &Arc<T>) -> bool {
        let mut all = self.all.write().unwrap_or_else(PoisonError::into_inner);
        let Vacant(entry) = all.entry(handle.0) else { return false };
        let slot = self.slot(handle);
        if slot.object.load(Relaxed).is_null() {
            slot.object.store(Arc::as_ptr(object).cast_mut(), Relaxed);
            slot.handle.store(handle.0, Release);
        }
        entry.insert(Arc::clone(object));
        true
    }

    /// The object is dropped with the map unlocked, so that may take other locks.
    pub fn remove(&self, handle: Handle) -> Option<Arc<T>> {
        let mut all = self.all.write().unwrap_or_else(PoisonError::into_inner);
        let slot = self.slot(handle);
        if slot.handle.load(Relaxed) == handle.0 {
            slot.handle.store(0, Relaxed);
            slot.object.store(ptr::null_mut(), Relaxed);
        }
        all.remove(&handle.0)
    }
}
