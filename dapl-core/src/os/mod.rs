//! Byte streams, readiness, time and randomness: the real ones, or a simulation's.

#[allow(unsafe_code)]
pub(crate) mod byte_lock;

#[allow(unsafe_code)]
pub(crate) mod clock;
#[allow(unsafe_code)]
pub mod cross_memory;
pub(crate) mod crowding;
mod descriptors;
mod folder;
#[allow(unsafe_code)]
pub(crate) mod fork;
mod host;
mod host_lock;
mod host_timeout;
pub(crate) mod interfaces;
#[allow(unsafe_code)]
mod kernel;
#[allow(unsafe_code)]
pub(crate) mod memory;
pub(crate) mod placement;
pub(crate) mod quota;
#[allow(unsafe_code)]
pub(crate) mod stack;
#[allow(unsafe_code)]
pub(crate) mod thread;
mod timers;
pub(crate) mod user_socket;
mod wake_socket;

use std::io::{self, IoSlice, IoSliceMut};
use std::net::IpAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use folder::SocketFile;
use fork::CloseOnFork;
pub(crate) use host::{is_own_user, local_address};
pub use host_lock::HostLock;
pub(crate) use host_timeout::HostTimeout;
pub(crate) use kernel::Os;
use rustix::event::epoll::EventFlags;
pub(crate) use timers::Timers;
pub use wake_socket::WakeAddress;
pub(crate) use wake_socket::WakeSocket;

#[cfg(feature = "sim")]
use crate::sim;
use crate::types::{Error, Flow, Interest, LinkKind, Purpose, Ready, Route, Secret, Token};

pub(crate) enum Net {
    Os(Os),
    #[cfg(feature = "sim")]
    Sim(sim::Node),
}

/// A stream or a listener. No call on it blocks.
pub(crate) enum Socket {
    Os(kernel::Socket),
    #[cfg(feature = "sim")]
    Sim(sim::Socket),
}

/// Makes the same call on whichever variant `$value` is.
macro_rules! either {
    ($value:expr, $inner:ident => $call:expr) => {
        match $value {
            Self::Os($inner) => $call,
            #[cfg(feature = "sim")]
            Self::Sim($inner) => $call,
        }
    };
}

impl Net {
    pub fn now(&self) -> Duration {
        either!(self, net => net.now())
    }

    pub fn is_real(&self) -> bool {
        matches!(self, Self::Os(_))
    }

    pub fn secret(&self) -> Result<Secret, Error> {
        either!(self, net => net.secret())
    }

    /// Fails with `EMFILE` if no descriptor can be spared for `purpose`.
    pub fn check_room(&self, purpose: Purpose) -> io::Result<()> {
        either!(self, net => net.check_room(purpose))
    }

    /// Starts to connect. The socket becomes writable once that has worked.
    pub fn dial(&self, route: Route, qualifier: u16) -> io::Result<Socket> {
        either!(self, net => net.dial(route, qualifier).map(Socket::from))
    }

    /// Listens on `qualifier`, or on a free one if that is 0.
    pub fn listen(&self, link: LinkKind, ip: Option<IpAddr>, qualifier: u16) -> io::Result<(Socket, u16)> {
        either!(self, net => net.listen(link, ip, qualifier).map(|(socket, qualifier)| (socket.into(), qualifier)))
    }

    /// Listens in the shared folder, at a qualifier that this process holds on `host`.
    pub fn listen_in_folder(&self, host: u64, qualifier: u16) -> io::Result<(Socket, SocketFile)> {
        match self {
            Self::Os(net) => net.listen_in_folder(host, qualifier).map(|(socket, file)| (socket.into(), file)),
            #[cfg(feature = "sim")]
            Self::Sim(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Has [`ready`](Self::ready) report `socket`, until it is dropped or `wanted` is `None`.
    pub fn watch(&mut self, socket: &mut Socket, wanted: Option<(Token, Interest)>) -> io::Result<()> {
        match (self, socket) {
            (Self::Os(net), Socket::Os(socket)) => net.watch(socket, wanted),
            #[cfg(feature = "sim")]
            (_, Socket::Sim(socket)) => socket.watch(wanted),
            #[cfg(feature = "sim")]
            (Self::Sim(_), Socket::Os(_)) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Has [`ready`](Self::ready) report a library's descriptor while it is readable, until it is closed.
    pub fn watch_file(&mut self, file: BorrowedFd<'_>, token: Token) -> Result<(), Error> {
        self.watch_for(EventFlags::IN, file, token)
    }

    /// Ends a [`watch_file`](Self::watch_file), if it has not ended.
    #[cfg(feature = "verbs")]
    pub fn unwatch_file(&mut self, file: BorrowedFd<'_>) {
        if let Some(epoll) = self.descriptor() {
            let _ = rustix::event::epoll::delete(&*epoll, file);
        }
    }

    /// Has [`ready`](Self::ready) report an eventfd once after it is written, though nobody reads it.
    pub fn watch_eventfd(&mut self, eventfd: BorrowedFd<'_>, token: Token) -> Result<(), Error> {
        self.watch_for(EventFlags::IN | EventFlags::ET, eventfd, token)
    }

    fn watch_for(&mut self, events: EventFlags, file: BorrowedFd<'_>, token: Token) -> Result<(), Error> {
        match self {
            Self::Os(net) => net.watch_file(file, token, events).map_err(Error::system("watch a descriptor")),
            #[cfg(feature = "sim")]
            Self::Sim(_) => Err(Error::InvalidState("a simulated adapter has no device")),
        }
    }

    /// Appends the sockets that are ready now. A token may be stale, so its owner must bear a false alarm.
    pub fn ready(&mut self, ready: &mut Vec<Ready>) {
        either!(self, net => net.ready(ready));
    }

    /// Says that the adapter has something to do at `deadline`, so that a virtual clock stops there.
    pub fn expect_pass_at(&self, deadline: Duration) {
        either!(self, net => net.expect_pass_at(deadline));
    }

    /// A descriptor that is readable while any socket is ready. A simulation has none.
    pub fn descriptor(&self) -> Option<Arc<CloseOnFork<OwnedFd>>> {
        match self {
            Self::Os(net) => net.descriptor(),
            #[cfg(feature = "sim")]
            Self::Sim(_) => None,
        }
    }
}

impl Socket {
    pub fn accept(&self) -> io::Result<Socket> {
        either!(self, socket => socket.accept().map(Socket::from))
    }

    #[inline]
    pub fn read(&self, into: &mut [u8]) -> io::Result<usize> {
        either!(self, socket => socket.read(into))
    }

    pub fn read_vectored(&self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        either!(self, socket => socket.read_vectored(into))
    }

    /// Reads, and appends the descriptors that came with the bytes to `files`.
    pub fn read_with(&self, into: &mut [u8], files: &mut Vec<CloseOnFork<OwnedFd>>) -> io::Result<usize> {
        match self {
            Self::Os(socket) => socket.read_with(into, files),
            #[cfg(feature = "sim")]
            Self::Sim(socket) => socket.read(into),
        }
    }

    #[inline]
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        either!(self, socket => socket.write(bytes))
    }

    /// Writes, passing `files` along on a Unix socket.
    pub fn write_with(&self, bytes: &[IoSlice<'_>], files: &[BorrowedFd<'_>]) -> io::Result<usize> {
        either!(self, socket => socket.write_with(bytes, files))
    }

    /// The peer's address, if it is a TCP stream.
    pub fn peer(&self) -> Option<std::net::SocketAddr> {
        either!(self, socket => socket.peer())
    }

    /// The peer's process, if it is a Unix socket's, and has an id in this process's namespace.
    pub fn peer_pid(&self) -> Option<i32> {
        match self {
            Self::Os(socket) => socket.peer_pid(),
            #[cfg(feature = "sim")]
            Self::Sim(_) => None,
        }
    }

    /// Whether the peer of a Unix socket is a process of this one's user.
    pub fn peer_is_own_user(&self) -> bool {
        match self {
            Self::Os(socket) => socket.peer_is_own_user(),
            #[cfg(feature = "sim")]
            Self::Sim(_) => false,
        }
    }

    /// This side's port and the peer's, if it is a TCP stream.
    pub fn ports(&self) -> Option<(u16, u16)> {
        match self {
            Self::Os(socket) => socket.ports(),
            #[cfg(feature = "sim")]
            Self::Sim(_) => None,
        }
    }

    /// How long the host at the other end of a TCP stream has not been heard from, if it owes an answer.
    pub fn silence(&self) -> Option<Duration> {
        either!(self, socket => socket.silence())
    }

    pub fn flow(&self) -> Flow {
        either!(self, socket => socket.flow())
    }

    /// Lets the peer read the end of the stream, while this side can still read.
    pub fn finish(&self) {
        either!(self, socket => socket.finish());
    }
}

#[cfg(feature = "sim")]
impl From<sim::Socket> for Socket {
    fn from(socket: sim::Socket) -> Self {
        Self::Sim(socket)
    }
}

/// Whether the call that failed so should just be made again later.
#[inline]
pub(crate) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

/// Whether the call failed for want of a descriptor.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}
