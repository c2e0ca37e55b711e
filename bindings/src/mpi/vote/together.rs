//! The host's collectives that a vote needs. Every rank makes each call.
//!
//! Some hosts never yield in a blocking call. With more ranks than cores, each step of a collective then costs a time
//! slice for every rank. So these start the call, and yield until it is over.

use std::ffi::{c_int, c_void};
use std::{ptr, thread};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::mpi::abi::{self, Handle, SUCCESS};
use crate::mpi::host;

host::functions! {
    Comm_idup(comm: Handle, new: *mut Handle, request: *mut Handle);
    Ibarrier(comm: Handle, request: *mut Handle);
    Iallgather(
        input: *const c_void, sent: c_int, of: Handle, output: *mut c_void, received: c_int, to: Handle, comm: Handle,
        request: *mut Handle,
    );
    Iallreduce(
        input: *const c_void, output: *mut c_void, count: c_int, datatype: Handle, op: Handle, comm: Handle,
        request: *mut Handle,
    );
    Test(request: *mut Handle, is_done: *mut c_int, status: *mut c_void);
}

/// Waits for the request that `start` makes, and gives the code of the first call that fails.
fn complete(start: impl FnOnce(*mut Handle) -> c_int) -> c_int {
    let ignore = ptr::without_provenance_mut(abi::get().status_ignore);
    let (mut request, mut is_done) = (Handle::default(), 0);
    let mut code = start(&raw mut request);
    while code == SUCCESS && is_done == 0 {
        thread::yield_now();
        // SAFETY: the request is as the host wrote it, and the status is ignored.
        code = unsafe { Test(&raw mut request, &raw mut is_done, ignore) };
    }
    code
}

pub fn duplicate(comm: Handle) -> Option<Handle> {
    // SAFETY: the host checks the handle, and `new` is writable until the request is over.
    abi::get().output(|new| complete(|request| unsafe { Comm_idup(comm, new, request) }))
}

pub fn barrier(comm: Handle) {
    // SAFETY: the host checks the handle.
    complete(|request| unsafe { Ibarrier(comm, request) });
}

/// The values of all `size` ranks.
pub fn gather<T: FromBytes + IntoBytes + Immutable + Clone>(comm: Handle, size: usize, mine: &T) -> Option<Vec<T>> {
    let (mut all, len, byte) = (vec![T::new_zeroed(); size], size_of::<T>() as c_int, abi::get().byte);
    let (input, output) = (ptr::from_ref(mine).cast(), all.as_mut_ptr().cast());
    // SAFETY: the buffers hold one value and one for each rank, outlive the request, and any bytes are a `T`.
    let code = complete(|request| unsafe { Iallgather(input, len, byte, output, len, byte, comm, request) });
    (code == SUCCESS).then_some(all)
}

pub fn minimum(comm: Handle, mine: u64) -> u64 {
    let (abi, mut least) = (abi::get(), mine);
    let (input, output) = ((&raw const mine).cast(), (&raw mut least).cast());
    // SAFETY: each buffer holds one number, and outlives the request.
    complete(|request| unsafe { Iallreduce(input, output, 1, abi.uint64, abi.min, comm, request) });
    least
}
