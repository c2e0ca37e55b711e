//! DAT's return codes, and the boundary that turns results and panics into them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use dapl_core::Error;

use super::sys::*;

/// A failure's type and subtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure(pub DAT_RETURN_TYPE, pub DAT_RETURN_SUBTYPE);

pub type Result<T = ()> = std::result::Result<T, Failure>;

pub const NOT_IMPLEMENTED: Failure = Failure(DAT_NOT_IMPLEMENTED, DAT_NO_SUBTYPE);

impl Failure {
    /// The call's argument at `position`, counted from 1, is wrong.
    pub const fn argument(position: u32) -> Self {
        Self(DAT_INVALID_PARAMETER, DAT_INVALID_ARG1 + position - 1)
    }

    /// Programs compare with the bare `DAT_QUEUE_EMPTY`, which is what uDAPL returns.
    pub const fn code(self) -> DAT_RETURN {
        if self.0 == DAT_QUEUE_EMPTY { self.0 } else { DAT_CLASS_ERROR | self.0 | self.1 }
    }
}

/// A return code has no room for the reason, so that is logged.
impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            Error::System { .. } | Error::LockedMemory { .. } | Error::LinkUnavailable(_) => tracing::warn!("{error}"),
            _ => tracing::info!("{error}"),
        }
        match error {
            Error::InvalidState(_) => Self(DAT_INVALID_STATE, DAT_NO_SUBTYPE),
            Error::InvalidParameter(_) => Self(DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE),
            Error::OtherZone(_) => Self(DAT_PROTECTION_VIOLATION, DAT_NO_SUBTYPE),
            Error::ReadOnly => Self(DAT_PRIVILEGES_VIOLATION, DAT_PRIVILEGES_WRITE),
            Error::Unwaitable => Self(DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_UNWAITABLE),
            Error::Aborted => Self(DAT_ABORT, DAT_NO_SUBTYPE),
            Error::QualifierInUse(_) => Self(DAT_CONN_QUAL_IN_USE, DAT_NO_SUBTYPE),
            Error::LinkUnavailable(_) => Self(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE),
            Error::LockedMemory { .. } => Self(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY_REGION),
            _ => Self(DAT_INSUFFICIENT_RESOURCES, DAT_NO_SUBTYPE),
        }
    }
}

#[inline]
pub fn require(condition: bool, failure: Failure) -> Result {
    if condition { Ok(()) } else { Err(failure) }
}

/// The count that is the argument at `position`.
#[inline]
pub fn count(value: DAT_COUNT, position: u32) -> Result<usize> {
    value.try_into().map_err(|_| Failure::argument(position))
}

/// Where a call puts a result. C may not have initialised it.
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// The argument at `position`, which may not be null.
    ///
    /// # Safety
    /// `pointer` is null or valid for writes.
    #[inline]
    pub unsafe fn required(pointer: *mut T, position: u32) -> Result<Self> {
        require(!pointer.is_null(), Failure::argument(position)).map(|()| Self(pointer))
    }

    /// # Safety
    /// As for [`required`](Self::required).
    #[inline]
    pub unsafe fn optional(pointer: *mut T) -> Self {
        Self(pointer)
    }

    #[inline]
    pub fn set(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: both constructors require a pointer that is null or valid for writes.
            unsafe { self.0.write(value) };
        }
    }
}

/// Runs the body of a C call. A panic ends here, as `DAT_INTERNAL_ERROR`.
#[inline(always)]
pub fn boundary(body: impl FnOnce() -> Result) -> DAT_RETURN {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Failure(DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE)));
    result.map_or_else(Failure::code, |()| DAT_SUCCESS)
}

/// Answers a query, whose third argument is where the answer goes. Every field is filled, whatever the mask asks for.
///
/// # Safety
/// As for [`Out::required`].
pub unsafe fn write_query<T>(out: *mut T, query: impl FnOnce() -> Result<T>) -> DAT_RETURN {
    // SAFETY: this function has the same requirement of `out`.
    boundary(|| query().and_then(|value| unsafe { Out::required(out, 3) }.map(|out| out.set(value))))
}
