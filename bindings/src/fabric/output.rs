//! Copies into the application's buffers, which may be too short.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::error::{Errno, Result};
use super::info::MAX_ERROR_TEXT;
use super::sys::*;

/// Copies as much of `bytes` as fits, sets `*len` to the length of the whole, and tells whether it all fit.
///
/// # Safety
///
/// `len` is null or valid, and `out` is null or has room for `*len` bytes.
pub unsafe fn write_bytes(bytes: &[u8], out: *mut c_void, len: *mut usize) -> Result<bool> {
    // SAFETY: both pointers are checked for null, and at most the `*len` bytes that `out` has are written.
    unsafe {
        let room = std::mem::replace(len.as_mut().ok_or(Errno(FI_EINVAL))?, bytes.len());
        if out.is_null() {
            return Ok(false);
        }
        out.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len().min(room));
        Ok(room >= bytes.len())
    }
}

/// Copies as much of `text` as fits before a terminator, and gives the bytes written with it.
///
/// # Safety
///
/// `out` is null or has room for `room` bytes.
pub unsafe fn write_text(text: &[u8], out: *mut c_char, room: usize) -> usize {
    if out.is_null() || room == 0 {
        return 0;
    }
    let len = text.len().min(room - 1);
    // SAFETY: `out` is not null, so it has `room` bytes, and `len` is less than that.
    unsafe {
        out.copy_from(text.as_ptr().cast(), len);
        out.add(len).write(0);
    }
    len + 1
}

/// The text of the failure read last from a queue, for a reader that brings no buffer.
pub struct ErrorText(Box<[c_char; MAX_ERROR_TEXT]>);

impl ErrorText {
    pub fn new() -> Self {
        Self(Box::new([0; MAX_ERROR_TEXT]))
    }

    /// Gives `text` to an error entry, whose `err_data` and `err_data_size` are `data` and `size`.
    ///
    /// # Safety
    ///
    /// `data` is valid, and `size` is too, or null for an entry that has none. `*data` has room for `*size` bytes.
    pub unsafe fn fill_entry(&mut self, text: Option<&String>, data: *mut *mut c_void, size: *mut usize) {
        // SAFETY: the text goes to the caller's buffer of `*size` bytes, or to this one of `MAX_ERROR_TEXT`.
        unsafe {
            let (own, mut room) = (self.0.as_mut_ptr().cast(), size.as_ref().map_or(0, |size| *size));
            // Open MPI reuses its entry, and so passes the queue's own buffer back in.
            if room == 0 || *data == own {
                *data = if text.is_some() { own } else { std::ptr::null_mut() };
                room = MAX_ERROR_TEXT;
            }
            let written = text.map_or(0, |text| write_text(text.as_bytes(), (*data).cast(), room));
            if let Some(size) = size.as_mut() {
                *size = written;
            }
        }
    }
}

/// `fi_cq_strerror` and `fi_eq_strerror`.
///
/// # Safety
///
/// `prov_errno` and `err_data` are an error entry's, and `out` is null or has `room` bytes.
pub unsafe fn explain(prov_errno: c_int, err_data: *const c_void, out: *mut c_char, room: usize) -> *const c_char {
    let text = match prov_errno as u32 {
        FI_ENOMSG => c"no message matches",
        FI_ECANCELED => c"the receive was canceled",
        FI_ETRUNC => c"the message is longer than the receive buffer",
        _ if err_data.is_null() => c"the operation failed; the entry's err_data says why",
        // SAFETY: for other errors an entry has terminated text.
        _ => unsafe { CStr::from_ptr(err_data.cast()) },
    };
    // SAFETY: `write_text` has this function's requirement of `out`.
    match unsafe { write_text(text.to_bytes(), out, room) } {
        0 => text.as_ptr(),
        _ => out,
    }
}
