//! Which MPI calls come to Hawser.

use std::ffi::CString;

use super::host;

/// A call's name without `MPI_`, and the function that stands in for it. `libhawser-mpi.so` must list the name.
pub type Entry = (&'static str, *const ());

/// Makes a `Vec<Entry>` of `Name => function` pairs.
macro_rules! entries {
    ($($name:ident => $function:expr),* $(,)?) => {
        vec![$((stringify!($name), $function as *const ())),*]
    };
}
pub(super) use entries;

/// Sends these calls to their entries.
pub fn route(entries: &[Entry]) {
    entries.iter().for_each(|&(name, function)| set_route(name, function.expose_provenance()));
}

/// Sends these calls straight to the host.
pub fn unroute(entries: &[Entry]) {
    entries.iter().for_each(|&(name, _)| set_route(name, 0));
}

fn set_route(name: &str, function: usize) {
    if let (Some(preload), Ok(name)) = (host::PRELOAD.get(), CString::new(name)) {
        // SAFETY: the name is a C string, and an entry has the signature of the call that it is listed for.
        unsafe { (preload.route)(name.as_ptr(), function) };
    }
}

/// Has `callback` run before each of these calls, which stay with the host.
pub fn watch(names: impl IntoIterator<Item = String>, callback: extern "C" fn()) {
    for name in names {
        if let (Some(preload), Ok(name)) = (host::PRELOAD.get(), CString::new(name)) {
            // SAFETY: the name is a C string.
            unsafe { (preload.watch)(name.as_ptr(), callback) };
        }
    }
}
