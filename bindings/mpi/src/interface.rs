//! What `libhawser-mpi.so` and `libhawser.so` know of each other. Both compile this file.

use std::ffi::{CStr, c_char};

/// The function of `libhawser.so` that takes a [`Preload`].
#[allow(dead_code, reason = "libhawser.so defines it by an attribute")]
pub const ATTACH: &CStr = c"hawser_mpi_attach";

/// Changes whenever [`Preload`] or its list of calls does.
pub const VERSION: u32 = 1;

/// The services of the preloaded library. Names are C strings, and addresses are 0 for none.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Preload {
    /// Its [`VERSION`].
    pub version: u32,
    /// The MPI's own definition of a symbol, even of one that the preloaded library hides.
    pub lookup: unsafe extern "C" fn(name: *const c_char) -> usize,
    /// Sends the call `MPI_name` to `function`, or with 0 back to the MPI. A call that the MPI lacks stays absent.
    pub route: unsafe extern "C" fn(name: *const c_char, function: usize),
    /// Makes the objects loaded so far call through the preloaded library. Gives null, or why some call may not.
    pub capture: extern "C" fn() -> *const c_char,
}
