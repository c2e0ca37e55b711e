//! The application's memory, as the calls describe it.

use std::ffi::c_void;
use std::slice;

use hawser_transport::raw::Buffer;

use super::error::{Result, require};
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
        // Open MPI 4.1 passes `MPI_BOTTOM` on as it is.
        require(!self.0.is_null() || self.1 == 0, FI_EFAULT)?;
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
            require(segments.iter().all(|segment| !segment.iov_base.is_null() || segment.iov_len == 0), FI_EFAULT)?;
            Ok(Buffer::vector(segments.iter().map(|segment| (segment.iov_base.cast(), segment.iov_len))))
        }
    }
}
