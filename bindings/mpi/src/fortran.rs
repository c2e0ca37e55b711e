//! Fortran's `MPI_WIN_GET_ATTR`, the one call of Hawser's that the MPIs' Fortran bindings do not make through C.

use std::ffi::{CStr, c_int};
use std::mem;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::host;
use crate::interface::{self, CorrectAttribute};

/// The window, the key, the value, whether there is one, and the error, which `mpi_f08` may leave out.
type GetAttribute = unsafe extern "C-unwind" fn(*const c_int, *const c_int, *mut isize, *mut c_int, *mut c_int);

/// The address of a [`CorrectAttribute`], or 0.
static CORRECTION: AtomicUsize = AtomicUsize::new(0);

pub fn route(function: usize) {
    CORRECTION.store(function, Release);
}

fn next_definition(name: &CStr) -> GetAttribute {
    let Some(address) = host::next_definition(name) else {
        let name = name.to_string_lossy();
        interface::say(&format!("hawser: the program called {name}, but has loaded no MPI that defines it\n"));
        std::process::exit(1);
    };
    // SAFETY: every MPI defines these names with that signature.
    unsafe { mem::transmute::<usize, GetAttribute>(address) }
}

/// Defines the call under each of these names. One definition may call another, so a value may be corrected twice.
macro_rules! get_attribute {
    ($($name:literal)*) => { $(
        const _: () = {
            #[unsafe(export_name = $name)]
            unsafe extern "C-unwind" fn export(
                window: *const c_int,
                key: *const c_int,
                value: *mut isize,
                is_found: *mut c_int,
                error: *mut c_int,
            ) {
                static NEXT: OnceLock<GetAttribute> = OnceLock::new();
                let name = CStr::from_bytes_with_nul(concat!($name, "\0").as_bytes()).unwrap_or_default();
                let next = NEXT.get_or_init(|| next_definition(name));
                // SAFETY: these are the program's own arguments, and Fortran passes each by reference.
                unsafe {
                    next(window, key, value, is_found, error);
                    if let Some(correct) = mem::transmute::<usize, Option<CorrectAttribute>>(CORRECTION.load(Acquire)) {
                        correct(*window, *key, &mut *value);
                    }
                }
            }
        };
    )* };
}

// Compilers differ in case and underscores. The profiling names of `mpi_f08` differ between the MPIs.
get_attribute! {
    "mpi_win_get_attr" "mpi_win_get_attr_" "mpi_win_get_attr__" "MPI_WIN_GET_ATTR" "mpi_win_get_attr_f08_"
    "pmpi_win_get_attr" "pmpi_win_get_attr_" "pmpi_win_get_attr__" "PMPI_WIN_GET_ATTR" "pmpi_win_get_attr_f08_"
    "pmpir_win_get_attr_f08_"
}
