//! DAT's vocabulary, shared by the engine and the objects above it.

/// The most private data that a request, an accept or a reject carries, in bytes.
pub const MAX_PRIVATE_DATA: usize = 256;

/// Where an endpoint stands in its connection's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EpState {
    /// New, or reset: it can connect or accept.
    Unconnected,
    /// An [`Rsp`](crate::Rsp) keeps it for a request.
    Reserved,
    /// That request has come, and awaits its answer.
    PassiveConnectionPending,
    /// It is [set aside](crate::Cr::set_aside) for a request that awaits its answer.
    TentativeConnectionPending,
    /// It has asked for a connection.
    ActiveConnectionPending,
    /// It has accepted a request, and awaits the requester's confirmation.
    CompletionPending,
    /// It carries transfers.
    Connected,
    /// A graceful disconnect lets posted transfers finish.
    DisconnectPending,
    /// Its connection has ended or failed; it can be reset.
    Disconnected,
}

/// How to end a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Close {
    /// Let the transfers that both sides have posted finish first.
    Graceful,
    /// Flush posted transfers, and wait for nothing.
    Abrupt,
}

/// Why a data transfer operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DtoError {
    /// The connection ended before the operation did.
    #[error("flushed")]
    Flushed,
    /// A message was longer than its receive.
    #[error("local length error")]
    LocalLength,
    /// The device found fault with the operation itself.
    #[error("local endpoint error")]
    LocalEp,
    /// Local memory does not allow the operation.
    #[error("local protection error")]
    LocalProtection,
    /// The peer broke the wire protocol.
    #[error("bad response")]
    BadResponse,
    /// The remote key, range or rights do not allow the operation.
    #[error("remote access error")]
    RemoteAccess,
    /// The peer could not carry the operation out.
    #[error("remote responder error")]
    RemoteResponder,
    /// The peer had no room for the message.
    #[error("receiver not ready")]
    ReceiverNotReady,
    /// The peer died, or the path to it failed.
    #[error("transport error")]
    Transport,
}

/// A step in a connection's life. Every one but `Established` leaves the endpoint disconnected.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectionEvent {
    /// The connection is open. The requester gets the accept's private data.
    Established(Vec<u8>),
    /// The listening consumer rejected the request, with this private data.
    PeerRejected(Vec<u8>),
    /// Nobody listens there with that secret, or the request could not be queued; the text says which.
    NonPeerRejected(String),
    /// No link reaches the peer; the text says why.
    Unreachable(String),
    /// The request's timeout passed.
    TimedOut,
    /// The requester went away before it confirmed the accept.
    AcceptCompletionError,
    /// One side ended the connection on purpose.
    Disconnected,
    /// An error ended the connection; the text names the operation and the cause.
    Broken(DtoError, String),
}

/// What peers may do to a registered region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    /// They may read it.
    pub read: bool,
    /// They may write it.
    pub write: bool,
}

impl Rights {
    /// Whether they allow all that `others` do.
    #[inline(always)]
    pub fn include(self, others: Self) -> bool {
        (self.read || !others.read) && (self.write || !others.write)
    }
}

/// As [`Rights`], with atomics as a right of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Privileges {
    /// Peers may read the region.
    pub read: bool,
    /// They may write it.
    pub write: bool,
    /// They may change its words with atomics, and learn the earlier values.
    pub atomic: bool,
}

impl Privileges {
    pub(crate) fn allow_changes(self) -> bool {
        self.write || self.atomic
    }
}

/// Both rights together allow atomics.
impl From<Rights> for Privileges {
    fn from(Rights { read, write }: Rights) -> Self {
        Self { read, write, atomic: read && write }
    }
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteBuffer {
    /// Names the region.
    pub key: u32,
    /// The virtual address, in the process that owns the region.
    pub address: u64,
}

/// An operation on one aligned 64-bit word of a peer's memory, which yields the word's earlier value.
///
/// It is atomic among those that reach the word over one link, and not with respect to the peer's own accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic {
    /// Adds this, wrapping.
    FetchAdd(u64),
    /// Stores `swap` if the word equals `compare`.
    CompareSwap {
        /// The value expected.
        compare: u64,
        /// The value to store.
        swap: u64,
    },
}

/// How many remote reads and atomics an RDMA device works on at once for one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadLimits {
    /// The peer's.
    pub incoming: u8,
    /// This side's.
    pub outgoing: u8,
}

impl Default for ReadLimits {
    fn default() -> Self {
        Self { incoming: 16, outgoing: 16 }
    }
}

/// The connection qualifiers of a connection's two ends, in host order.
///
/// The accepting end's is its service point's. The requesting end's is its port, or 0 on a link that has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Qualifiers {
    /// This side's.
    pub local: u16,
    /// The peer's.
    pub remote: u16,
}

/// Something that happened to an adapter's RDMA device.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceEvent {
    /// Its port went down. Connections that need it before it is back will break.
    #[error("the RDMA port is down")]
    PortDown,
    /// Its port is active again.
    #[error("the RDMA port is up again")]
    PortUp,
    /// Its port's addresses or partitions changed, as the text says.
    #[error("the RDMA port was reconfigured ({0})")]
    PortChanged(String),
    /// It failed, as the text says, and all its connections with it.
    #[error("the RDMA device failed ({0})")]
    Failed(String),
}
