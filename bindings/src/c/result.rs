//! Result codes, the text of the last error, and the boundary that makes both.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use hawser_transport::{Error, FailureKind, MemberFailureKind, RefusalKind};

use self::hawser_result::*;
use super::peers::hawser_peer;

/// How a call or an operation ended. Later versions may add failures.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum hawser_result {
    /// Success.
    HAWSER_OK = 0,
    /// There is no room, or nothing to report, yet. Poll, then call again.
    HAWSER_TRY_AGAIN = 1,
    /// An argument is null, out of range, or belongs to something else.
    HAWSER_INVALID_ARGUMENT = 2,
    /// A `HAWSER_*` variable has a bad value.
    HAWSER_BAD_SETTING = 3,
    /// The system or the device refused something.
    HAWSER_SYSTEM_ERROR = 4,
    /// The time allowed has passed.
    HAWSER_TIMED_OUT = 5,
    /// The message was longer than the buffer, which holds its start.
    HAWSER_TRUNCATED = 6,
    /// The receive was canceled.
    HAWSER_CANCELED = 7,
    /// The endpoint is closing, or belongs to the parent of this forked process.
    HAWSER_CLOSED = 8,
    /// No connection to the peer could be made.
    HAWSER_PEER_UNREACHABLE = 9,
    /// The peer died, no path reaches it, or a side gave up on a transfer. The next send connects again.
    HAWSER_PEER_BROKEN = 10,
    /// The peer closed its endpoint.
    HAWSER_PEER_CLOSED = 11,
    /// A failure lost a message that had been reported sent, so the peer is given up.
    HAWSER_PEER_MESSAGES_LOST = 12,
    /// A bug in Hawser. The endpoint is best left alone.
    HAWSER_INTERNAL_ERROR = 13,
    /// The target of a one-sided operation has no open region with that key.
    HAWSER_UNKNOWN_KEY = 14,
    /// Some of the bytes lie outside the target's region.
    HAWSER_OUT_OF_BOUNDS = 15,
    /// The rights of the target's region do not allow the operation.
    HAWSER_NO_RIGHT = 16,
    /// An open region has the key that was asked for.
    HAWSER_KEY_IN_USE = 17,
    /// A member of the group died, left or was out of reach while a collective needed it.
    HAWSER_MEMBER_LOST = 18,
    /// Another member gave a collective up at its timeout.
    HAWSER_MEMBER_TIMED_OUT = 19,
    /// Two members made calls that do not match.
    HAWSER_MEMBER_MISMATCH = 20,
    /// The ranks of a job could not meet.
    HAWSER_JOIN_FAILED = 21,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl From<FailureKind> for hawser_result {
    fn from(kind: FailureKind) -> Self {
        match kind {
            FailureKind::Broken => HAWSER_PEER_BROKEN,
            FailureKind::Closed => HAWSER_PEER_CLOSED,
            FailureKind::MessagesLost => HAWSER_PEER_MESSAGES_LOST,
            _ => HAWSER_PEER_UNREACHABLE,
        }
    }
}

impl From<&Error> for hawser_result {
    fn from(error: &Error) -> Self {
        match error {
            Error::Peer(failure) => failure.kind.into(),
            Error::Unconnected(_) => HAWSER_PEER_UNREACHABLE,
            Error::Refused(refusal) => match refusal.kind {
                RefusalKind::UnknownKey => HAWSER_UNKNOWN_KEY,
                RefusalKind::OutOfBounds => HAWSER_OUT_OF_BOUNDS,
                _ => HAWSER_NO_RIGHT,
            },
            Error::Member(failure) => match failure.kind {
                MemberFailureKind::TimedOut => HAWSER_MEMBER_TIMED_OUT,
                MemberFailureKind::Mismatch => HAWSER_MEMBER_MISMATCH,
                _ => HAWSER_MEMBER_LOST,
            },
            Error::KeyInUse(_) => HAWSER_KEY_IN_USE,
            Error::Truncated { .. } => HAWSER_TRUNCATED,
            Error::Canceled => HAWSER_CANCELED,
            Error::Closed => HAWSER_CLOSED,
            Error::TryAgain => HAWSER_TRY_AGAIN,
            Error::TimedOut => HAWSER_TIMED_OUT,
            Error::Join(_) => HAWSER_JOIN_FAILED,
            Error::Settings(_) => HAWSER_BAD_SETTING,
            Error::Core(_) => HAWSER_SYSTEM_ERROR,
            _ => HAWSER_INVALID_ARGUMENT,
        }
    }
}

/// The peer that `error` names, or 0.
pub fn peer_of(error: &Error) -> hawser_peer {
    match error {
        Error::Peer(failure) => failure.peer.to_bits(),
        Error::Refused(refusal) => refusal.peer.to_bits(),
        Error::Member(failure) => failure.peer.to_bits(),
        _ => 0,
    }
}

#[derive(Default)]
struct LastError {
    /// It is put into words only when they are asked for, so that `HAWSER_TRY_AGAIN` allocates nothing.
    error: Option<Error>,
    words: Option<CString>,
}

thread_local! {
    static LAST_ERROR: RefCell<LastError> = RefCell::default();
}

fn remember(error: LastError) {
    // This fails only in the destructors of an exiting thread.
    let _ = LAST_ERROR.try_with(|last| last.replace(error));
}

/// Keeps `error` for [`hawser_last_error`], and gives its code.
#[cold]
#[inline(never)]
pub fn fail(error: Error) -> hawser_result {
    let code = (&error).into();
    remember(LastError { error: Some(error), words: None });
    code
}

/// What C gets for `result`. The calls that every message makes use this alone: catching a panic would keep their
/// bodies out of line, so there one aborts the process at the `extern "C"` function.
#[inline(always)]
pub fn code(result: Result) -> hawser_result {
    match result {
        Ok(()) => HAWSER_OK,
        Err(error) => fail(error),
    }
}

/// Runs the body of a C call. A panic ends here.
#[inline]
pub fn boundary(body: impl FnOnce() -> Result) -> hawser_result {
    catch_unwind(AssertUnwindSafe(|| code(body()))).unwrap_or_else(|_| {
        remember(LastError { error: None, words: Some(c"a bug in Hawser, which standard error describes".into()) });
        HAWSER_INTERNAL_ERROR
    })
}

/// Describes the last failure on this thread: that of a call, or of the last event that a poll or a wait gave.
///
/// The text is never null, and lasts until the thread's next call into Hawser.
#[unsafe(no_mangle)]
pub extern "C" fn hawser_last_error() -> *const c_char {
    let describe = |last: &RefCell<LastError>| {
        let LastError { error, words } = &mut *last.borrow_mut();
        let text = || error.as_ref().map(Error::to_string).unwrap_or_default().replace('\0', " ");
        words.get_or_insert_with(|| CString::new(text()).unwrap_or_default()).as_ptr()
    };
    LAST_ERROR.try_with(describe).unwrap_or(c"".as_ptr())
}

/// The peer that this thread's last failure names, such as a member that was lost, or 0.
#[unsafe(no_mangle)]
pub extern "C" fn hawser_last_error_peer() -> hawser_peer {
    LAST_ERROR.try_with(|last| last.borrow().error.as_ref().map_or(0, peer_of)).unwrap_or(0)
}
