//! The host's side of a window that Hawser carries: an empty window on a communicator of this process alone.
//!
//! It gives the program a handle, with a name, info, attributes and an error handler, and it raises the errors for
//! invalid arguments. Making and freeing it takes no word with another rank. It is an allocated window, since Open MPI
//! may have no component that can make another kind for one process.

use std::ffi::c_int;
use std::sync::Mutex;

use super::constants::is_open_mpi;
use super::locked;
use crate::mpi::abi::{self, Handle, SUCCESS};
use crate::mpi::{host, job};

host::functions! {
    Comm_create_group(comm: Handle, group: Handle, tag: c_int, new: *mut Handle);
    Group_incl(group: Handle, count: c_int, ranks: *const c_int, new: *mut Handle);
    Win_allocate(size: isize, unit: c_int, info: Handle, comm: Handle, base: *mut usize, window: *mut Handle);
    Win_free(window: *mut Handle);
}

/// It has only this process, and its errors return. `MPI_COMM_SELF` is the program's, and sessions have none.
/// The lock lets one thread at a time make a collective call on it.
static COMMUNICATOR: Mutex<Option<Handle>> = Mutex::new(None);

/// Open MPI duplicates the communicator for each window, and holds that up while it duplicates one with a lower number,
/// which may be waiting for a peer that waits for the window. So this one takes its number before any of the program's.
pub fn start() {
    if is_open_mpi() {
        *locked(&COMMUNICATOR) = make_communicator();
    }
}

/// `None` if the host refuses, as it may for a bad `info`.
pub fn create(info: Handle) -> Option<Handle> {
    let mut communicator = locked(&COMMUNICATOR);
    *communicator = communicator.or_else(make_communicator);
    let comm = (*communicator)?;
    // SAFETY: the host checks the info, and both outputs are writable.
    abi::get().output(|window| unsafe { Win_allocate(0, 1, info, comm, &mut 0, window) })
}

/// Frees one that the program has not seen.
pub fn discard(handle: Handle) {
    // SAFETY: the window is live, and nothing else has its handle.
    unsafe { Win_free(&mut abi::get().store(handle)) };
}

/// A session cannot end while it has a communicator.
pub fn free_communicator() {
    if let Some(comm) = locked(&COMMUNICATOR).take() {
        // SAFETY: nothing else has the handle.
        unsafe { host::Comm_free(&mut abi::get().store(comm)) };
    }
}

#[cold]
fn make_communicator() -> Option<Handle> {
    let (abi, job) = (abi::get(), job::get());
    // SAFETY: the job's group has this rank, and only the members of a group make a communicator of it.
    unsafe {
        let group = abi.output(|new| Group_incl(job.group, 1, &(job.rank as c_int), new))?;
        let comm = abi.output(|new| Comm_create_group(job.private, group, 0, new));
        host::Group_free(&mut abi.store(group));
        comm.filter(|&comm| {
            abi.errors_return().is_some_and(|handler| host::Comm_set_errhandler(comm, handler) == SUCCESS)
        })
    }
}
