//! The host's collectives that a vote needs. Every rank makes each call.
//!
//! Values go to rank 0 and back, along the host's trees. Other patterns would have it connect each rank to several
//! others, which takes memory that is never used again.

use std::ffi::{c_int, c_void};
use std::{ptr, thread};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::mpi::abi::{self, Family, Handle, SUCCESS};
use crate::mpi::host;

host::functions! {
    Comm_dup(comm: Handle, new: *mut Handle);
    Comm_idup(comm: Handle, new: *mut Handle, request: *mut Handle);
    Bcast(buffer: *mut c_void, count: c_int, of: Handle, root: c_int, comm: Handle);
    Ibcast(buffer: *mut c_void, count: c_int, of: Handle, root: c_int, comm: Handle, request: *mut Handle);
    Gather(
        input: *const c_void, sent: c_int, of: Handle, output: *mut c_void, received: c_int, to: Handle, root: c_int,
        comm: Handle,
    );
    Igather(
        input: *const c_void, sent: c_int, of: Handle, output: *mut c_void, received: c_int, to: Handle, root: c_int,
        comm: Handle, request: *mut Handle,
    );
    Test(request: *mut Handle, is_done: *mut c_int, status: *mut c_void);
}

/// Makes a call in its `blocking` form, or else in the one that `starts` it, and gives its code.
///
/// Open MPI yields in a blocking call if it has more ranks than cores, and its other forms take much memory. Other
/// hosts may never yield, and each step of a collective then costs a time slice for every rank.
fn run(blocking: impl FnOnce() -> c_int, starts: impl FnOnce(*mut Handle) -> c_int) -> c_int {
    let abi = abi::get();
    if abi.family == Family::OpenMpi {
        return blocking();
    }
    let (mut request, mut is_done) = (Handle::default(), 0);
    let mut code = starts(&raw mut request);
    while code == SUCCESS && is_done == 0 {
        thread::yield_now();
        // SAFETY: the request is as the host wrote it, and the status is ignored.
        code = unsafe { Test(&raw mut request, &raw mut is_done, ptr::without_provenance_mut(abi.status_ignore)) };
    }
    code
}

pub fn duplicate(comm: Handle) -> Option<Handle> {
    // SAFETY: the host checks the handle, and `new` is writable until the call is over.
    abi::get().output(|new| unsafe { run(|| Comm_dup(comm, new), |request| Comm_idup(comm, new, request)) })
}

/// The values of all `size` ranks.
pub fn gather<T: FromBytes + IntoBytes + Immutable + Clone>(comm: Handle, size: usize, mine: &T) -> Option<Vec<T>> {
    let (mut all, len, byte) = (vec![T::new_zeroed(); size], size_of::<T>() as c_int, abi::get().byte);
    let total = c_int::try_from(size * size_of::<T>()).ok()?;
    let (input, output) = (ptr::from_ref(mine).cast(), all.as_mut_ptr().cast());
    // SAFETY: the buffers hold one value and one for each rank, outlive the calls, and any bytes are a `T`.
    let codes = unsafe {
        [
            run(
                || Gather(input, len, byte, output, len, byte, 0, comm),
                |request| Igather(input, len, byte, output, len, byte, 0, comm, request),
            ),
            run(|| Bcast(output, total, byte, 0, comm), |request| Ibcast(output, total, byte, 0, comm, request)),
        ]
    };
    (codes == [SUCCESS; 2]).then_some(all)
}

pub fn barrier(comm: Handle, size: usize) {
    gather(comm, size, &0u8);
}
