//! The communicators whose messages Hawser carries.
//!
//! One is adopted when it is made, at all of its ranks or at none, and forgotten when the host deletes its attributes.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock};

use hawser_transport::Peer;

use super::abi::{Handle, RawHandle, SUCCESS};
use super::{collective, host};

pub struct Communicator {
    pub handle: Handle,
    pub rank: usize,
    /// By rank. Duplicates share them.
    pub members: Arc<[Peer]>,
    /// 63 bits that tell its messages from those of every other communicator with which it shares a member.
    pub context: u64,
    /// How many collective constructors have been called on it.
    children: AtomicU64,
    /// MPI lets one thread at a time make a collective call on a communicator, and only that thread uses this.
    pub collective: UnsafeCell<collective::State>,
}

// SAFETY: the one field that is not `Sync` belongs to the thread that is in a collective call.
unsafe impl Sync for Communicator {}

impl Communicator {
    pub fn new(handle: Handle, rank: usize, members: Arc<[Peer]>, context: u64) -> Self {
        Self { handle, rank, members, context, children: AtomicU64::new(0), collective: UnsafeCell::default() }
    }

    /// The context for what a collective constructor makes of it. Every rank counts alike, so none need be told.
    pub fn next_child_context(&self) -> u64 {
        derive_context(self.context, self.children.fetch_add(1, Relaxed))
    }
}

/// Mixes two numbers into a context, with SplitMix64's finaliser.
pub fn derive_context(parent: u64, number: u64) -> u64 {
    let mix = |mut bits: u64| {
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    };
    mix(mix(parent).wrapping_add(number).wrapping_add(0x9e37_79b9_7f4a_7c15)) >> 1
}

/// A slot of the cache. A communicator keeps its slot until it is forgotten, so a thread that finds its own handle
/// there can trust the pointer, whatever other threads do with other communicators.
struct Slot {
    handle: AtomicUsize,
    communicator: AtomicPtr<Communicator>,
}

const CACHE_BITS: u32 = 9;

static CACHE: [Slot; 1 << CACHE_BITS] =
    [const { Slot { handle: AtomicUsize::new(0), communicator: AtomicPtr::new(ptr::null_mut()) } }; 1 << CACHE_BITS];

/// All of them, by handle. Slots are given and taken back under its write lock.
static ADOPTED: RwLock<BTreeMap<usize, Arc<Communicator>>> = RwLock::new(BTreeMap::new());

#[inline(always)]
fn slot(handle: Handle) -> &'static Slot {
    &CACHE[((handle.0 as u32).wrapping_mul(0x9e37_79b1) >> (u32::BITS - CACHE_BITS)) as usize]
}

/// As [`find`], but it may miss one.
///
/// # Safety
///
/// The communicator is not freed during `'a`.
#[inline(always)]
pub unsafe fn find_cached<'a>(handle: Handle) -> Option<&'a Communicator> {
    let slot = slot(handle);
    // SAFETY: the slot is this communicator's, or has never been used and holds null.
    if slot.handle.load(Acquire) == handle.0 { unsafe { slot.communicator.load(Relaxed).as_ref() } } else { None }
}

/// The communicator with this handle, if Hawser has adopted it.
///
/// # Safety
///
/// It is not freed during `'a`, as holds while the thread is in a call on it.
#[inline(always)]
pub unsafe fn find<'a>(handle: Handle) -> Option<&'a Communicator> {
    // SAFETY: `ADOPTED` keeps it until it is freed.
    unsafe { find_cached(handle).or_else(|| search(handle).map(|found| found.as_ref())) }
}

#[cold]
fn search(handle: Handle) -> Option<NonNull<Communicator>> {
    ADOPTED.read().unwrap_or_else(PoisonError::into_inner).get(&handle.0).map(|found| NonNull::from(&**found))
}

/// The members of a communicator that another thread may be freeing.
pub fn members_of(handle: Handle) -> Option<Arc<[Peer]>> {
    ADOPTED.read().unwrap_or_else(PoisonError::into_inner).get(&handle.0).map(|found| Arc::clone(&found.members))
}

/// Visits them all. `visit` may not call MPI.
pub fn each(mut visit: impl FnMut(&Communicator)) {
    ADOPTED.read().unwrap_or_else(PoisonError::into_inner).values().for_each(|communicator| visit(communicator));
}

/// Carries its messages from now on. It must have the attribute of [`create_key`], or get it.
pub fn adopt(communicator: Communicator) {
    let (handle, communicator) = (communicator.handle, Arc::new(communicator));
    forget(handle);
    let mut adopted = ADOPTED.write().unwrap_or_else(PoisonError::into_inner);
    let slot = slot(handle);
    if slot.communicator.load(Relaxed).is_null() {
        slot.communicator.store(Arc::as_ptr(&communicator).cast_mut(), Relaxed);
        slot.handle.store(handle.0, Release);
    }
    adopted.insert(handle.0, communicator);
}

fn forget(handle: Handle) {
    let mut adopted = ADOPTED.write().unwrap_or_else(PoisonError::into_inner);
    let slot = slot(handle);
    if slot.handle.load(Relaxed) == handle.0 {
        slot.handle.store(0, Relaxed);
        slot.communicator.store(ptr::null_mut(), Relaxed);
    }
    let forgotten = adopted.remove(&handle.0);
    // Dropping it may take the domain's lock.
    drop(adopted);
    drop(forgotten);
}

/// Forgets those that the program never freed.
pub fn forget_all() {
    let mut handles = Vec::new();
    each(|communicator| handles.push(communicator.handle));
    handles.into_iter().for_each(forget);
}

/// Makes the key of an attribute whose deletion forgets a communicator.
///
/// Hosts delete the newest attribute first, so the program's own callbacks still find the communicator adopted.
/// Duplicates inherit the attribute, which keeps it the oldest.
pub fn create_key() -> Option<c_int> {
    unsafe extern "C" fn copy(
        _: RawHandle,
        _: c_int,
        _: *mut c_void,
        value: *mut c_void,
        copy: *mut *mut c_void,
        is_copied: *mut c_int,
    ) -> c_int {
        // SAFETY: the host gives places for both answers.
        unsafe {
            copy.write(value);
            is_copied.write(1);
        }
        SUCCESS
    }

    extern "C" fn delete(comm: RawHandle, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
        forget(comm.get());
        SUCCESS
    }

    // SAFETY: the callbacks have the standard's signatures.
    host::output(|key| unsafe { host::Comm_create_keyval(copy, delete, key, ptr::null_mut()) })
}
