//! A descriptor by which one thread wakes another from `poll` or `epoll`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::os::fork::CloseOnFork;
use crate::types::Error;

/// A descriptor that is readable from a [`ring`](Self::ring) until the next [`silence`](Self::silence).
///
/// To wait in an event loop, silence it and call [`State::hand_over`](super::State::hand_over), both under the engine's
/// lock, and have the handler ring it. A forked child does not keep the descriptor, and must leave the bell alone.
pub struct Bell(CloseOnFork<OwnedFd>);

impl Bell {
    /// A silent bell.
    pub fn new() -> Result<Self, Error> {
        let file = CloseOnFork::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        Ok(Self(file.map_err(Error::system("create an eventfd"))?))
    }

    /// Makes it readable. That is a system call.
    pub fn ring(&self) {
        // It fails only if the counter is full, which is readable too.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable. That is a system call.
    pub fn silence(&self) {
        // It fails only if the counter is empty.
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
