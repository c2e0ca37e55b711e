//! Raising errors as the host would.
//!
//! A call with an invalid argument goes to the host, which raises its own error. These are for the rest.

use std::collections::BTreeMap;
use std::ffi::{CString, c_int};
use std::fmt::Display;
use std::sync::{Mutex, PoisonError};

use super::abi::{self, Class, Handle, SUCCESS};
use super::host;

/// Calls the handler of `comm` with a code of class `MPI_ERR_OTHER`, whose string says why `call` failed.
#[cold]
pub fn raise(comm: Handle, call: &str, why: &dyn Display) -> c_int {
    raise_code(comm, code_for(&format!("{call} failed in Hawser: {why}")))
}

/// Calls the handler of `comm` with the code that stands for a whole class.
#[cold]
pub fn raise_class(comm: Handle, class: Class) -> c_int {
    raise_code(comm, abi::get().class(class))
}

/// Calls the handler of `comm`, and gives `code` back.
#[cold]
pub fn raise_code(comm: Handle, code: c_int) -> c_int {
    // SAFETY: the host checks the handle.
    unsafe { host::Comm_call_errhandler(comm, code) };
    code
}

/// A code of class `MPI_ERR_OTHER` whose string is `text`. A host has only so many, so each text gets one.
#[cold]
pub fn code_for(text: &str) -> c_int {
    static CODES: Mutex<BTreeMap<String, c_int>> = Mutex::new(BTreeMap::new());
    let codes = || CODES.lock().unwrap_or_else(PoisonError::into_inner);
    let known = codes().get(text).copied();
    known.unwrap_or_else(|| {
        let code = add_code(text);
        codes().insert(text.into(), code);
        code
    })
}

fn add_code(text: &str) -> c_int {
    // MPICH 4.0 ends a job with some other text in place of an added code's.
    tracing::warn!("{text}");
    /// Open MPI's limit, with room for the terminator. The others' are higher.
    const LONGEST: usize = 255;
    let text = CString::new(&text[..text.floor_char_boundary(LONGEST)]).unwrap_or_default();
    let class = abi::get().class(Class::Other);
    // SAFETY: the output is writable.
    let code = host::output(|code| unsafe { host::Add_error_code(class, code) });
    // SAFETY: the text is a C string, which the host copies.
    code.filter(|&code| unsafe { host::Add_error_string(code, text.as_ptr()) } == SUCCESS).unwrap_or(class)
}
