//! Locks on single bytes of a file, which belong to an open file description and end when that is closed.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

pub(crate) fn take(file: impl AsFd, offset: usize) -> io::Result<()> {
    request(file, libc::F_OFD_SETLK, offset).map(drop)
}

/// Whether another description of the file holds it.
pub(crate) fn is_held(file: impl AsFd, offset: usize) -> io::Result<bool> {
    Ok(request(file, libc::F_OFD_GETLK, offset)?.l_type != libc::F_UNLCK as libc::c_short)
}

fn request(file: impl AsFd, command: libc::c_int, offset: usize) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: offset as libc::off_t,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take the address of one `flock`, and keep nothing.
    match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}
