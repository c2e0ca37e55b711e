//! C's arguments, checked. Every pointer that comes in is looked at here.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;
use std::time::{Duration, Instant};

use hawser_transport::Error;
use hawser_transport::raw::Buffer;
use zerocopy::TryFromBytes;

use super::result::Result;

/// Fails with `problem` unless `condition` holds.
#[inline(always)]
pub fn require(condition: bool, problem: &'static str) -> Result {
    if condition { Ok(()) } else { Err(Error::InvalidArgument(problem)) }
}

/// # Safety
///
/// `pointer` is null or valid for `'a`.
#[inline(always)]
pub unsafe fn input<'a, T>(pointer: *const T, if_null: &'static str) -> Result<&'a T> {
    require(!pointer.is_null(), if_null)?;
    // SAFETY: the pointer is not null, so it is valid for `'a`.
    Ok(unsafe { &*pointer })
}

/// # Safety
///
/// `pointer` is null or writable for `'a`.
#[inline(always)]
pub unsafe fn output<'a, T>(pointer: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    require(!pointer.is_null(), "the pointer for an output is null")?;
    // SAFETY: the pointer is not null, so it is writable, and `MaybeUninit` asks nothing of its contents.
    Ok(unsafe { &mut *pointer.cast() })
}

#[inline(always)]
fn require_array<T>(start: *const T, count: usize) -> Result {
    require(!start.is_null() || count == 0, "a buffer or an array is null, but its length is not 0")?;
    require(count <= isize::MAX as usize / size_of::<T>(), "a length is larger than any memory: is it negative?")
}

/// # Safety
///
/// `start` is null, or `count` items are valid there for `'a`.
#[inline(always)]
pub unsafe fn inputs<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    require_array(start, count)?;
    // SAFETY: `start` is not null, so `count` items are valid there, and their size fits an `isize`.
    Ok(if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } })
}

/// # Safety
///
/// `start` is null, or `count` items are writable there for `'a`.
#[inline(always)]
pub unsafe fn outputs<'a, T>(start: *mut T, count: usize) -> Result<&'a mut [MaybeUninit<T>]> {
    require_array(start, count)?;
    // SAFETY: `start` is not null, so `count` items are writable there, and their size fits an `isize`.
    Ok(if count == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(start.cast(), count) } })
}

/// # Safety
///
/// `start` is null, or meets the contract of [`Buffer::new`].
#[inline(always)]
pub unsafe fn buffer(start: *const c_void, len: usize) -> Result<Buffer> {
    require_array(start.cast::<u8>(), len)?;
    // SAFETY: `start` is not null, so it meets the contract of `Buffer::new`.
    Ok(if len == 0 { Buffer::empty() } else { unsafe { Buffer::new(start.cast_mut().cast(), len) } })
}

/// C may pass any `int` for an enum, so one arrives as a `MaybeUninit`, which the header shows as the enum itself.
///
/// # Safety
///
/// `value` came from C, and so is initialised.
#[inline(always)]
pub unsafe fn variant<T: TryFromBytes>(value: MaybeUninit<T>, if_unknown: &'static str) -> Result<T> {
    // SAFETY: C has initialised the value, and an enum without fields has no padding.
    let bytes = unsafe { slice::from_raw_parts(value.as_ptr().cast(), size_of::<T>()) };
    T::try_read_from_bytes(bytes).map_err(|_| Error::InvalidArgument(if_unknown))
}

/// `None` for a negative timeout, which is for ever.
#[inline(always)]
pub fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

#[inline(always)]
pub fn deadline(milliseconds: c_int) -> Option<Instant> {
    timeout(milliseconds).map(|timeout| Instant::now() + timeout)
}
