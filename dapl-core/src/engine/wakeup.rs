//! A descriptor by which one thread wakes another from `poll` or `epoll`.

#![deny(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::os::fork::CloseOnFork;
use crate::types::Error;

/// A descriptor that is readable from a [`signal`](Self::signal) until the next [`clear`](Self::clear).
///
/// To wait in an event loop, clear it and call [`State::hand_over`](super::State::hand_over), both under the engine's
/// lock, and have the handler signal it. A forked child does not keep the descriptor, and must not use it.
pub struct WakeupFd(CloseOnFork<OwnedFd>);

impl WakeupFd {
    /// One that is not readable.
    pub fn new() -> Result<Self, Error> {
        let file = CloseOnFork::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        Ok(Self(file.map_err(Error::system("create an eventfd"))?))
    }

    /// Makes it readable. That is a system call.
    pub fn signal(&self) {
        // It fails only if the counter is full, which is readable too.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable. That is a system call.
    pub fn clear(&self) {
        // It fails only if the counter is empty.
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for WakeupFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
