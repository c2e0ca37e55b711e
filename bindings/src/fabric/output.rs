//! Copies into the application's buffers, which may be too short.

use std::ffi::{c_char, c_void};

use super::error::{Errno, Result};
use super::sys::FI_EINVAL;

/// Copies as much of `bytes` as fits, sets `*len` to the length of the whole, and tells whether it all fit.
///
/// # Safety
///
/// `len` is null or valid, and `out` is null or has room for `*len` bytes.
pub unsafe fn write_bytes(bytes: &[u8], out: *mut c_void, len: *mut usize) -> Result<bool> {
    // SAFETY: as the caller promises.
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
    // SAFETY: as the caller promises, and `len` is less than `room`.
    unsafe {
        out.copy_from(text.as_ptr().cast(), len);
        out.add(len).write(0);
    }
    len + 1
}
