//! What the kernel, or a simulation of it, is asked and tells about sockets.

use super::{EpId, HandshakeId, PspId};

/// Whose socket is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Listener(PspId),
    /// The socket of a handshake, or the control socket that a verbs connection keeps from it.
    Handshake(HandshakeId),
    Endpoint(EpId),
    /// The descriptor of `rdmacm` or `ucm`.
    VerbsManager,
    /// The completion channel of the RDMA device with this index.
    Completions(usize),
    /// Any other descriptor of any RDMA device.
    Device,
    /// The socket by which the members of the host's segment wake this process.
    HostSegment,
}

/// What to report about a socket. An error or a hang-up counts as readable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interest {
    Read,
    ReadWrite,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ready {
    pub token: Token,
    pub readable: bool,
    pub writable: bool,
}

/// What a descriptor or a queue pair is wanted for. The number is how many margins to leave free: accepts go on
/// after dials have stopped, or two processes could each use up theirs in dials to the other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Accept = 1,
    Dial,
}

/// What becomes of the bytes that have been written to a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    /// The peer's kernel has them all.
    Idle,
    /// It is taking them, or says that it has no room.
    Moving,
    /// It has let two attempts in a row go unanswered.
    Silent,
}
