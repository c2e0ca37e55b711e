//! What the I/O drivers of all connection managers have in common.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::link::{End, Pipe, Resources};
use crate::types::{
    ConnId, ConnectionEvent, EpId, Error, IaAddress, LinkKind, Path, PortInfo, PspId, QpInfo, Qualifiers, ReadLimits,
    Route, Secret, Target,
};

/// Does the I/O of one connection manager. After any call, take [`next_notice`](Self::next_notice) until it is empty.
pub(super) trait Driver: Send {
    /// Adds to the adapter's address whatever peers need to reach this manager.
    fn advertise(&self, _address: &mut IaAddress) {}

    /// Listens at `qualifier`, or at a free one if that is 0, and returns it. `AddrInUse` means that it is taken.
    fn listen(&mut self, resources: &mut Resources, psp: PspId, point: ServicePoint, qualifier: u16)
    -> io::Result<u16>;

    /// Stops listening. Requests that were reported can still be answered.
    fn unlisten(&mut self, psp: PspId);

    /// The most private data that a request can carry.
    fn request_room(&self, has_secret: bool) -> usize;

    /// Starts to connect. `routes` is not empty. On an error nothing has changed.
    fn connect(
        &mut self,
        resources: &mut Resources,
        request: &ConnectRequest,
        routes: Vec<Route>,
    ) -> Result<ConnId, Error>;

    /// Describes a request that was reported and is not yet answered.
    fn request(&self, id: ConnId) -> Option<RequestInfo>;

    /// Accepts a request. On an error it can still be answered.
    fn accept(&mut self, resources: &mut Resources, id: ConnId, ep: LocalEp, private_data: &[u8]) -> Result<(), Error>;

    /// Rejects a request. On an error it can still be answered.
    fn reject(&mut self, resources: &mut Resources, id: ConnId, rejection: Rejection<'_>) -> Result<(), Error>;

    /// Abandons or disconnects, at any stage, and waits for nothing. An error says that the peer could not be told.
    fn release(&mut self, resources: &mut Resources, id: ConnId) -> Result<(), Error>;

    /// Reads whatever has arrived.
    fn poll(&mut self, resources: &mut Resources);

    /// Whether a handshake awaits the peer, so that the engine should look at its descriptors often.
    fn is_handshaking(&self) -> bool;

    /// When to call [`expire`](Self::expire).
    fn deadline(&self) -> Option<Duration>;

    /// Does whatever is due at `now`.
    fn expire(&mut self, resources: &mut Resources, now: Duration);

    /// The adapter is closing. Tells the peers that would not otherwise find out.
    fn close(&mut self, _resources: &mut Resources) {}

    /// How many table entries `ucm` holds for connections, so that a simulation can see them freed.
    #[cfg(feature = "sim")]
    fn entries(&self) -> usize {
        0
    }

    fn next_notice(&mut self) -> Option<Notice>;
}

/// Where and for whom to listen.
#[derive(Clone, Copy)]
pub(crate) struct ServicePoint<'a> {
    /// Given back with each request.
    pub context: u64,
    pub secret: Option<Secret>,
    /// The IP addresses to listen at, or none for all.
    pub ips: &'a [IpAddr],
    /// Whether to keep all other exclusive service points of the host from the qualifier, whatever their links.
    pub exclusive: bool,
}

/// What a manager must know of the endpoint that it connects.
#[derive(Clone, Copy)]
pub(crate) struct LocalEp {
    pub id: EpId,
    pub zone: u32,
    pub reads: ReadLimits,
    /// Whether the consumer takes the peer for a member of its job.
    pub trusts_peer: bool,
    /// A datagram endpoint's queue pair. The handshake then only exchanges addresses.
    pub datagram_qp: Option<QpInfo>,
}

pub(crate) struct ConnectRequest {
    pub ep: LocalEp,
    pub target: Target,
    pub private_data: Vec<u8>,
    /// When the consumer's timeout passes.
    pub expiry: Option<Duration>,
    /// The one path to try, once and briefly, if not all in turn.
    pub along: Option<Path>,
}

/// A connection request that awaits its answer.
#[derive(Clone, Copy)]
pub(crate) struct RequestInfo {
    pub psp: PspId,
    /// The requester's address. It has none on shm.
    pub from: Option<SocketAddr>,
    pub is_datagram: bool,
    /// Whether accepting it takes a queue pair.
    pub needs_qp: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Rejection<'a> {
    /// With private data. The requester gets `PeerRejected`.
    ByConsumer(&'a [u8]),
    /// With the reason. The requester gets `NonPeerRejected`.
    ByProvider(&'a str),
}

/// What a driver tells [`Managers`](super::Managers).
pub(super) enum Notice {
    /// A peer asks for a connection.
    Request {
        id: ConnId,
        psp: PspId,
        private_data: Vec<u8>,
    },
    /// No listener was reached over verbs. Another link may reach one; if there is none, the endpoint gets this event.
    NotReached(EpId, ConnectionEvent),
    Report(EpId, Report),
}

/// What happened to an endpoint's connection.
pub(crate) enum Report {
    Connected(Box<Connected>),
    /// A datagram endpoint's handshake has found the peer's queue pair.
    Resolved {
        peer: QpInfo,
        private_data: Vec<u8>,
    },
    /// The handshake came to nothing.
    Failed(ConnectionEvent),
    /// The peer ended an open connection, or died.
    Ended(End),
}

/// A connection that is ready for transfers.
pub(crate) struct Connected {
    pub link: LinkKind,
    pub pipe: Pipe,
    pub qualifiers: Qualifiers,
    /// On the requesting side, the accept's.
    pub private_data: Vec<u8>,
    /// The RDMA ports that the peer has named.
    pub peer_ports: Vec<PortInfo>,
}

impl Notice {
    pub fn failed(ep: EpId, event: ConnectionEvent) -> Self {
        Self::Report(ep, Report::Failed(event))
    }
}

pub(super) fn stale_request() -> Error {
    Error::stale("connection request")
}
