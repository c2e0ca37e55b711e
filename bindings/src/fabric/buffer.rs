//! The application's memory, as the calls describe it.

use std::ffi::c_void;
use std::slice;

use hawser_transport::raw::Buffer;

use super::error::{Errno, Result, require};
use super::info::IOV_LIMIT;
use super::sys::*;

/// Memory named by a call's arguments.
pub trait Memory {
    /// # Safety
    ///
    /// The memory stays valid, and the application leaves it alone, until the operation is over.
    unsafe fn lend(self) -> Result<Buffer>;
}

/// A start and a length.
pub struct Span(pub *const c_void, pub usize);

/// An array of segments and its length.
pub struct Vector(pub *const iovec, pub usize);

impl Memory for Span {
    #[inline(always)]
    unsafe fn lend(self) -> Result<Buffer> {
        check_start(self.0, self.1)?;
        // SAFETY: as the caller promises.
        Ok(unsafe { Buffer::new(self.0.cast_mut().cast(), self.1) })
    }
}

impl Memory for Vector {
    #[inline(always)]
    unsafe fn lend(self) -> Result<Buffer> {
        let Self(segments, count) = self;
        if count == 0 {
            return Ok(Buffer::empty());
        }
        require(count <= IOV_LIMIT && !segments.is_null(), FI_EINVAL)?;
        // SAFETY: as the caller promises, for the array and for each segment.
        unsafe {
            let segments = slice::from_raw_parts(segments, count);
            segments.iter().try_for_each(|segment| check_start(segment.iov_base, segment.iov_len))?;
            Ok(Buffer::vector(segments.iter().map(|segment| (segment.iov_base.cast(), segment.iov_len))))
        }
    }
}

#[inline(always)]
fn check_start(start: *const c_void, len: usize) -> Result {
    if start.is_null() && len > 0 { Err(null_buffer(len)) } else { Ok(()) }
}

/// Open MPI 4.1 passes `MPI_BOTTOM` on as it is, and may hang rather than report the error.
#[cold]
fn null_buffer(len: usize) -> Errno {
    tracing::warn!("refused a buffer of {len} bytes at address 0; Open MPI 4.1 passes that for MPI_BOTTOM");
    Errno(FI_EFAULT)
}
