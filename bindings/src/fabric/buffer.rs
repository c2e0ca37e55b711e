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
pub struct Contiguous(pub *const c_void, pub usize);

/// An array of segments and its length.
pub struct IoVector(pub *const iovec, pub usize);

/// Memory that a call counts in elements.
#[derive(Clone, Copy)]
pub enum Elements {
    /// A start and a count.
    Run(*const c_void, usize),
    /// An array of runs and its length.
    Runs(*const fi_ioc, usize),
}

impl Memory for Contiguous {
    #[inline(always)]
    unsafe fn lend(self) -> Result<Buffer> {
        check_start(self.0, self.1)?;
        // SAFETY: the start is not null unless the length is 0, and the trait's contract lends the memory.
        Ok(unsafe { Buffer::new(self.0.cast_mut().cast(), self.1) })
    }
}

impl Memory for IoVector {
    #[inline(always)]
    unsafe fn lend(self) -> Result<Buffer> {
        // SAFETY: the array has that many segments, and the trait's contract lends each.
        unsafe { gather(self.0, self.1, |segment| (segment.iov_base, segment.iov_len)) }
    }
}

impl Elements {
    /// # Safety
    ///
    /// As for [`Memory::lend`], with elements of `size` bytes.
    #[inline(always)]
    pub unsafe fn lend(self, size: usize) -> Result<Buffer> {
        // SAFETY: the caller lends `count` elements of `size` bytes. A length that saturates is refused as too long.
        unsafe {
            match self {
                Self::Run(start, count) => Contiguous(start, count.saturating_mul(size)).lend(),
                Self::Runs(runs, count) => gather(runs, count, |run| (run.addr, run.count.saturating_mul(size))),
            }
        }
    }
}

/// # Safety
///
/// `segments` is null or has `count` elements, and the start and length of each are lent as by [`Memory::lend`].
#[inline(always)]
unsafe fn gather<T>(segments: *const T, count: usize, run: impl Fn(&T) -> (*mut c_void, usize)) -> Result<Buffer> {
    if count == 0 {
        return Ok(Buffer::empty());
    }
    require(count <= IOV_LIMIT && !segments.is_null(), FI_EINVAL)?;
    // SAFETY: `segments` is not null, so it has `count` elements, and each is lent.
    unsafe {
        let runs = || slice::from_raw_parts(segments, count).iter().map(&run);
        runs().try_for_each(|(start, len)| check_start(start, len))?;
        Ok(Buffer::vector(runs().map(|(start, len)| (start.cast(), len))))
    }
}

/// The segment of a vector whose limit is one.
///
/// # Safety
///
/// `segments` is null or has `count` elements.
#[inline(always)]
pub unsafe fn only_segment<T: Copy>(segments: *const T, count: usize) -> Result<T> {
    require(count == 1, FI_EINVAL)?;
    // SAFETY: `count` is 1, so `segments` is null or points to one element.
    unsafe { segments.as_ref().copied().ok_or(Errno(FI_EINVAL)) }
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
