//! Error numbers, and the boundary that turns results and panics into return codes.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hawser_transport::{Error, FailureKind, MemberFailureKind, RefusalKind};

use super::sys::*;

/// One of libfabric's `FI_E*` numbers, positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub u32);

pub type Result<T = ()> = std::result::Result<T, Errno>;

impl From<&Error> for Errno {
    #[cold]
    fn from(error: &Error) -> Self {
        Self(match error {
            Error::Peer(failure) => match failure.kind {
                FailureKind::Unreachable => FI_EHOSTUNREACH,
                FailureKind::Broken => FI_ECONNRESET,
                FailureKind::Closed => FI_ESHUTDOWN,
                _ => FI_ECONNABORTED,
            },
            Error::Member(failure) => match failure.kind {
                MemberFailureKind::TimedOut => FI_ETIMEDOUT,
                MemberFailureKind::Mismatch => FI_EINVAL,
                _ => FI_ECONNRESET,
            },
            Error::Refused(refusal) if refusal.kind == RefusalKind::UnknownKey => FI_ENOKEY,
            Error::Refused(_) => FI_EACCES,
            Error::KeyInUse(_) => FI_ENOKEY,
            Error::Unconnected(_) => FI_EHOSTUNREACH,
            Error::Truncated { .. } => FI_ETRUNC,
            Error::Canceled => FI_ECANCELED,
            Error::Closed => FI_EOPBADSTATE,
            Error::TryAgain => FI_EAGAIN,
            Error::TooLong { .. } => FI_EMSGSIZE,
            Error::TimedOut => FI_ETIMEDOUT,
            Error::Core(_) => FI_EIO,
            _ => FI_EINVAL,
        })
    }
}

impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        Self::from(&error)
    }
}

/// What became of the peer, if `error` is a peer's.
pub fn peer_failure(error: &Error) -> Option<FailureKind> {
    if let Error::Peer(failure) = error { Some(failure.kind) } else { None }
}

/// Fails with `errno` unless `condition` holds.
#[inline(always)]
pub fn require(condition: bool, errno: u32) -> Result {
    if condition { Ok(()) } else { Err(Errno(errno)) }
}

/// Says why the provider cannot start. A return code cannot, and the log's own setting may be what is wrong.
pub fn print_error(why: impl Display) {
    // With no standard error there is nobody to tell.
    let _ = std::io::stderr().write_all(format!("hawser: {why}\n").as_bytes());
}

/// What a call gives on success: nothing, or a count.
pub trait Success {
    fn code(self) -> isize;
}

impl Success for () {
    fn code(self) -> isize {
        0
    }
}

impl Success for usize {
    fn code(self) -> isize {
        self as isize
    }
}

/// A call's return type: `int` or `ssize_t`.
pub trait Code {
    fn new(code: isize) -> Self;
}

impl Code for c_int {
    fn new(code: isize) -> Self {
        code as c_int
    }
}

impl Code for isize {
    fn new(code: isize) -> Self {
        code
    }
}

/// Runs the body of a C call. A panic ends here, as `-FI_EOTHER`.
#[inline(always)]
pub fn boundary<T: Success, C: Code>(body: impl FnOnce() -> Result<T>) -> C {
    code(caught(body))
}

pub fn caught<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno(FI_EOTHER)))
}

/// What C gets for `result`.
#[inline(always)]
pub fn code<T: Success, C: Code>(result: Result<T>) -> C {
    C::new(match result {
        Ok(success) => success.code(),
        Err(Errno(errno)) => -(errno as isize),
    })
}
