//! The communicators whose messages Hawser carries.
//!
//! One is adopted when it is made, at all of its ranks or at none, and forgotten when the host deletes its attributes.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use hawser_transport::Peer;

use super::abi::{Handle, RawHandle, SUCCESS};
use super::handle_map::HandleMap;
use super::{collective, diagnosis, host};

pub struct Communicator {
    pub handle: Handle,
    pub rank: usize,
    /// By rank. Duplicates share them.
    pub members: Arc<[Peer]>,
    /// 63 bits that tell its messages from those of every other communicator with which it shares a member.
    pub context: u64,
    /// How many collective constructors have been called on it.
    children: AtomicU64,
    /// Its topology, once a collective has asked for that.
    pub neighbors: OnceLock<Option<Box<collective::Neighbors>>>,
    /// MPI lets one thread at a time make a collective call on a communicator, and only that thread uses this.
    pub collective: UnsafeCell<collective::State>,
    pub record: diagnosis::Record,
}

// SAFETY: the one field that is not `Sync` belongs to the thread that is in a collective call.
unsafe impl Sync for Communicator {}

impl Communicator {
    pub fn new(handle: Handle, rank: usize, members: Arc<[Peer]>, context: u64) -> Self {
        Self {
            handle,
            rank,
            members,
            context,
            children: AtomicU64::new(0),
            neighbors: OnceLock::new(),
            collective: UnsafeCell::default(),
            record: diagnosis::Record::default(),
        }
    }

    /// The context for what a collective constructor makes of it. Every rank counts alike, so none need be told.
    pub fn next_child_context(&self) -> u64 {
        derive_context(self.context, self.children.fetch_add(1, Relaxed))
    }
}

/// Mixes two numbers into a context.
pub fn derive_context(parent: u64, number: u64) -> u64 {
    hawser_transport::raw::derive_id(parent, number) >> 1
}

static ADOPTED: HandleMap<Communicator> = HandleMap::new();

/// As [`find`], but it may miss one.
///
/// # Safety
///
/// The communicator is not freed during `'a`.
#[inline(always)]
pub unsafe fn find_cached<'a>(handle: Handle) -> Option<&'a Communicator> {
    // SAFETY: it is removed only when it is freed.
    unsafe { ADOPTED.find_cached(handle) }
}

/// The communicator with this handle, if Hawser has adopted it.
///
/// # Safety
///
/// It is not freed during `'a`, as holds while the thread is in a call on it.
#[inline(always)]
pub unsafe fn find<'a>(handle: Handle) -> Option<&'a Communicator> {
    // SAFETY: it is removed only when it is freed.
    unsafe { ADOPTED.find(handle) }
}

/// The members of a communicator that another thread may be freeing.
pub fn members_of(handle: Handle) -> Option<Arc<[Peer]>> {
    ADOPTED.read().get(&handle.0).map(|found| Arc::clone(&found.members))
}

/// Visits them all. `visit` may not call MPI.
pub fn each(mut visit: impl FnMut(&Communicator)) {
    ADOPTED.read().values().for_each(|communicator| visit(communicator));
}

/// Carries its messages from now on. It must have the attribute of [`create_key`], or get it.
pub fn adopt(communicator: Communicator) {
    ADOPTED.insert(communicator.handle, Arc::new(communicator));
}

fn forget(handle: Handle) {
    ADOPTED.remove(handle);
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
