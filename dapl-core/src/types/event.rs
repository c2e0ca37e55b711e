//! What an adapter reports to its handler.

use super::{ConnectionEvent, CrId, DeviceEvent, DtoError, EpId, PeerId};

/// Something that happened on an adapter. A `context` is the one its endpoint or service point was made with.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A peer asks for a connection, and waits until the request is accepted, rejected or refused.
    Request {
        /// The service point's.
        context: u64,
        /// The request.
        cr: CrId,
        /// The requester's.
        private_data: Vec<u8>,
    },
    /// A member of the host's segment has opened a connection, and may be sending on it. Answer with
    /// [`connect_member`](crate::engine::Adapter::connect_member) or
    /// [`decline_member`](crate::engine::Adapter::decline_member).
    MemberRequest {
        /// The member's.
        place: usize,
    },
    /// A connection opened, or ended. An end comes after the completions of all its operations.
    Connection {
        /// The endpoint's.
        context: u64,
        /// The endpoint.
        ep: EpId,
        /// What happened.
        event: ConnectionEvent,
    },
    /// A datagram endpoint's peer is resolved, or will never be.
    Peer {
        /// The endpoint's.
        context: u64,
        /// The endpoint.
        ep: EpId,
        /// The peer.
        peer: PeerId,
        /// What happened.
        event: ConnectionEvent,
    },
    /// The peer has begun a graceful disconnect, so the endpoint takes no new operations.
    Draining {
        /// The endpoint's.
        context: u64,
        /// The endpoint.
        ep: EpId,
    },
    /// A [watched](crate::engine::Adapter::watch_path) connection's path does not answer.
    Silent {
        /// The endpoint's.
        context: u64,
    },
    /// An operation has ended, and its buffer is free.
    Completion {
        /// The endpoint's.
        context: u64,
        /// The operation's.
        cookie: u64,
        /// How it ended.
        status: Result<(), DtoError>,
    },
    /// A time given to [`Adapter::wake_at`](crate::engine::Adapter::wake_at) has come.
    Timer,
    /// A connection waits for a descriptor or a queue pair. Closing others lets it go on.
    Shortage,
    /// Something happened to the RDMA device.
    Device(DeviceEvent),
}
