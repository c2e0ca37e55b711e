//! Whether the process can afford another connection.
//!
//! The kernel hands out the lowest free descriptor, so the next one's number counts those in use, the program's own
//! included. Dialling stops some way below the limit and accepting nearer to it: processes whose descriptors were all
//! in dials to each other would wait for ever. What is left is the program's.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::fork::{self, CloseOnFork};
use crate::types::Purpose;

/// A greeting brings up to two descriptors.
const MIN_MARGIN: u64 = 2;
const MAX_MARGIN: u64 = 32;

/// Raises the soft limit if it is near. Fails with `EMFILE` if that is not enough. `any` is any open descriptor.
pub(super) fn check_room(any: BorrowedFd<'_>, purpose: Purpose) -> io::Result<()> {
    let Rlimit { current: Some(soft), maximum: hard } = getrlimit(Resource::Nofile) else { return Ok(()) };
    let next =
        CloseOnFork::open(|| rustix::io::fcntl_dupfd_cloexec(any, 0)).map_or(soft, |next| next.as_raw_fd() as u64);
    // A process that is full of its own descriptors may still make a few connections.
    let margin = MAX_MARGIN.min(MIN_MARGIN + fork::descriptors() as u64 / 8) * purpose as u64;
    if next + margin < soft || raise(soft, hard) { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EMFILE)) }
}

/// Doubles it, rather than taking the hard limit, which can be a billion: children inherit it, and some loop up to it.
fn raise(soft: u64, hard: Option<u64>) -> bool {
    let raised = hard.unwrap_or(u64::MAX).min(soft.saturating_mul(2));
    raised > soft && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum: hard }).is_ok()
}
