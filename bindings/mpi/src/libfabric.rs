//! Gives Hawser's provider to a program that links libfabric and no MPI, as an OpenSHMEM program does.
//!
//! `hawser run` cannot set libfabric's variables, since an MPI would then pick another provider than it does without
//! Hawser. libfabric reads them once, so they are set only while it starts, and no child process inherits them.

use std::env;
use std::ffi::{OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{mem, ptr};

use crate::elf::Object;
use crate::host::{global_definition, is_mpi_program};

type GetParams = unsafe extern "C" fn(params: *mut *mut c_void, count: *mut c_int) -> c_int;
type FreeParams = unsafe extern "C" fn(params: *mut c_void);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = select_provider;

extern "C" fn select_provider() {
    let (Some(get), Some(free)) = (global_definition(c"fi_getparams"), global_definition(c"fi_freeparams")) else {
        return;
    };
    let Some(own) = Object::own().filter(|_| !is_mpi_program()) else { return };
    let folder = Path::new(OsStr::from_bytes(own.path.to_bytes())).with_file_name("libfabric");
    let variables = [("FI_PROVIDER", OsStr::new("hawser")), ("FI_PROVIDER_PATH", folder.as_os_str())];
    let users = variables.map(|(name, _)| (name, env::var_os(name)));

    // SAFETY: those are the two functions' signatures.
    let (get, free) = unsafe { (mem::transmute::<usize, GetParams>(get), mem::transmute::<usize, FreeParams>(free)) };
    for (name, value) in variables {
        // SAFETY: the program's `main` has not begun, so it has no thread that reads the environment.
        unsafe { set(name, Some(value)) };
    }
    // Listing the parameters starts libfabric, and opens no device.
    let (mut params, mut count) = (ptr::null_mut(), 0);
    // SAFETY: both outputs are writable, and only a list that was made is freed.
    unsafe {
        if get(&raw mut params, &raw mut count) == 0 {
            free(params);
        }
    }
    for (name, value) in users {
        // SAFETY: neither the program nor libfabric has started a thread yet.
        unsafe { set(name, value.as_deref()) };
    }
    // SAFETY: there is still one thread. Sandia OpenSHMEM would ask for a provider that is now hidden.
    unsafe { set("SHMEM_OFI_PROVIDER", Some("hawser".as_ref())) };
}

/// # Safety
///
/// No other thread uses the environment.
unsafe fn set(name: &str, value: Option<&OsStr>) {
    // SAFETY: the caller says that it is alone.
    unsafe {
        match value {
            Some(value) => env::set_var(name, value),
            None => env::remove_var(name),
        }
    }
}
