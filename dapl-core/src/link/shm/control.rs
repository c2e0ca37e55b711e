//! What a shm connection needs besides its rings: a way to wake the peer, to pass it memory, and to see its end.

#![deny(unsafe_code)]

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

use super::doorbell::Doorbell;
use super::host::HostPeer;
use super::segment::File;
use crate::os::{Net, Socket, is_transient};

pub(super) enum Control {
    /// The socket of the connection's handshake.
    Socket {
        socket: Socket,
        /// Shared segments that the peer has passed, and that nobody has asked for yet. `None` unless it is trusted.
        passed: Option<Vec<File>>,
    },
    /// The peer is a member of the host's segment, and so is trusted.
    Host(HostPeer),
}

impl Control {
    pub fn over(socket: Socket, is_trusted: bool) -> Self {
        Self::Socket { socket, passed: is_trusted.then(Vec::new) }
    }

    pub fn is_trusted(&self) -> bool {
        !matches!(self, Self::Socket { passed: None, .. })
    }

    /// Sets `bit` of the peer's doorbell, and wakes the peer if it sleeps.
    pub fn ring(&self, doorbell: &Doorbell, bit: u64) {
        match self {
            // A full socket will wake the peer anyway, and a dead one is noticed by reading.
            Self::Socket { socket, .. } if doorbell.ring(bit) => _ = socket.write(&[0]),
            Self::Socket { .. } => {}
            Self::Host(peer) => peer.ring(bit),
        }
    }

    /// The peer's process, if it has an id in this process's namespace.
    pub fn peer_pid(&self) -> Option<i32> {
        match self {
            Self::Socket { socket, .. } => socket.peer_pid(),
            Self::Host(peer) => peer.pid(),
        }
    }

    /// Whether the peer will read no more. It takes wake-ups off a socket.
    pub fn peer_has_closed(&mut self) -> bool {
        match self {
            Self::Socket { socket, passed } => {
                read(socket, passed).map_or_else(|error| !is_transient(&error), |len| len == 0)
            }
            Self::Host(peer) => peer.has_closed(),
        }
    }

    /// Shows the peer the end of the connection, as dropping this does.
    pub fn hang_up(&mut self, net: &mut Net) {
        match self {
            Self::Socket { socket, .. } => {
                // A socket that stays watched only causes false alarms.
                let _ = net.watch(socket, None);
                socket.finish();
            }
            Self::Host(peer) => peer.close(),
        }
    }

    /// Passes a segment's descriptor, on what the peer takes for a wake-up.
    pub fn pass(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        match self {
            Self::Socket { socket, passed: Some(_) } => socket.write_with(&[IoSlice::new(&[0])], &[file]).map(drop),
            Self::Socket { passed: None, .. } => Err(distrust()),
            Self::Host(peer) => peer.pass(file),
        }
    }

    /// The passed descriptor that `is_it`.
    pub fn take_passed(&mut self, is_it: impl FnMut(&File) -> bool) -> io::Result<Option<File>> {
        match self {
            Self::Socket { socket, passed: Some(passed) } => {
                while socket.read_with(&mut [0; 256], passed).is_ok_and(|len| len > 0) {}
                Ok(passed.iter().position(is_it).map(|index| passed.swap_remove(index)))
            }
            Self::Socket { passed: None, .. } => Err(distrust()),
            Self::Host(peer) => peer.take_passed(is_it),
        }
    }
}

fn read(socket: &Socket, passed: &mut Option<Vec<File>>) -> io::Result<usize> {
    match passed {
        Some(passed) => socket.read_with(&mut [0; 256], passed),
        None => socket.read(&mut [0; 256]),
    }
}

fn distrust() -> io::Error {
    let why = "the peer is another user's, or came by a well-known address, so it may see only its own memory";
    io::Error::new(io::ErrorKind::PermissionDenied, why)
}
