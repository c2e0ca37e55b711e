//! Between handles and integers, for the ABIs in which they differ.

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::mpi::abi::{self, Family, Handle, RawHandle};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::host::{self, Function};
use crate::mpi::job;

/// Defines the entries for a pair of conversions.
macro_rules! conversions {
    ($to_integer:ident, $to_handle:ident) => {{
        unsafe extern "C-unwind" fn to_integer(handle: RawHandle) -> c_int {
            host::functions! {
                $to_integer(handle: Handle);
            }
            let ours = job::get().domain.with(|access| access.sink().to_integer(handle.get()));
            // SAFETY: the handle is not Hawser's, so the host can check it.
            ours.unwrap_or_else(|| unsafe { $to_integer(handle.get()) })
        }

        unsafe extern "C-unwind" fn to_handle(integer: c_int) -> Handle {
            static HOSTS: Function = Function::new(concat!("PMPI_", stringify!($to_handle), "\0"));
            let ours = job::get().domain.with(|access| access.sink().handle_of_integer(integer));
            // SAFETY: that is its signature, and the host checks the integer.
            ours.unwrap_or_else(|| unsafe {
                std::mem::transmute::<*const (), unsafe extern "C" fn(c_int) -> Handle>(HOSTS.address())(integer)
            })
        }

        entries![$to_integer => to_integer, $to_handle => to_handle]
    }};
}

pub fn entries() -> Vec<Entry> {
    if abi::get().family == Family::Mpich {
        return Vec::new();
    }
    [
        conversions!(Request_c2f, Request_f2c),
        conversions!(Request_toint, Request_fromint),
        conversions!(Message_c2f, Message_f2c),
        conversions!(Message_toint, Message_fromint),
    ]
    .concat()
}

/// Where the host's Fortran layer reads a request's integer, found from some real requests. Only Open MPI's does.
pub fn find_integer_offset(private: Handle) -> Option<usize> {
    host::functions! {
        Recv_init(
            buffer: *mut c_void, count: c_int, datatype: Handle, from: c_int, tag: c_int, comm: Handle, new: *mut Handle,
        );
        Request_c2f(request: Handle);
        Request_free(request: *mut Handle);
    }
    /// Every request of Open MPI is longer.
    const SEARCHED: usize = 144;
    let abi = abi::get();
    if abi.family != Family::OpenMpi {
        return Some(0);
    }
    // SAFETY: the receives are never started, and only the start of each live request is read.
    unsafe {
        let make = |_| abi.output(|new| Recv_init(ptr::null_mut(), 0, abi.byte, abi.any_source, 1, private, new));
        let requests: Vec<_> = (0..3).map(make).collect::<Option<_>>()?;
        let integers: Vec<_> = requests.iter().map(|&request| Request_c2f(request)).collect();
        let read = |request: &Handle, offset| ptr::with_exposed_provenance::<c_int>(request.0 + offset).read();
        let holds_integer =
            |&offset: &usize| requests.iter().map(|request| read(request, offset)).eq(integers.iter().copied());
        let offset = (0..SEARCHED).step_by(size_of::<c_int>()).find(holds_integer);
        for mut request in requests {
            Request_free(&raw mut request);
        }
        offset
    }
}
