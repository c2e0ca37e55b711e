//! What an [`Evd`](crate::Evd) delivers.

use super::Cr;
use crate::types::{ConnectionEvent, DeviceEvent, DtoError, EpId, PeerId};

slotmap::new_key_type! {
    /// Names an [`Evd`](crate::Evd) among those of its IA.
    pub struct EvdId;
}

/// Something that happened on an IA.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A posted operation ended.
    Completion(Completion),
    /// A peer asks a [`Psp`](crate::Psp) for a connection.
    Request(Cr),
    /// An endpoint's connection was made, was not made, or ended.
    Connection {
        /// The endpoint, as [`Ep::id`](crate::Ep::id) gives it.
        ep: EpId,
        /// The endpoint's [context](crate::EpBuilder::context).
        context: u64,
        /// What happened.
        event: ConnectionEvent,
    },
    /// An endpoint's connection has ended, so it fills no more receives. Only an endpoint that
    /// [asks for it](crate::EpBuilder::release_evd) has this event.
    Released {
        /// The endpoint.
        ep: EpId,
        /// The endpoint's [context](crate::EpBuilder::context).
        context: u64,
    },
    /// The value given to [`Evd::post`](crate::Evd::post).
    Software(u64),
    /// A datagram endpoint's peer was resolved, or was not. After any event but `Established` the peer names nothing.
    Peer {
        /// The endpoint.
        ep: EpId,
        /// The endpoint's [context](crate::EpBuilder::context).
        context: u64,
        /// The peer, as the endpoint's `connect` or `accept` gave it.
        peer: PeerId,
        /// What happened.
        event: ConnectionEvent,
    },
    /// An EVD was full and lost one or more events. Only the IA's [async EVD](crate::Ia::async_evd) delivers this.
    Overflow {
        /// The EVD, as [`Evd::id`](crate::Evd::id) gives it.
        evd: EvdId,
    },
    /// Something happened to the RDMA device. Only the IA's [async EVD](crate::Ia::async_evd) delivers this.
    Device(DeviceEvent),
}

/// The end of a posted operation. Its segments are free for other use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The endpoint that it ran on, as [`Ep::id`](crate::Ep::id) gives it.
    pub ep: EpId,
    /// The endpoint's [context](crate::EpBuilder::context).
    pub context: u64,
    /// What was posted.
    pub operation: Operation,
    /// The value given when it was posted.
    pub cookie: u64,
    /// The number of bytes moved, or why it failed.
    pub result: Result<usize, DtoError>,
    /// For a receive that [a write](crate::Ep::post_write_with_immediate) used up, its immediate data. The bytes that
    /// `result` counts are then where the peer wrote them, and the receive's segments are untouched.
    pub immediate: Option<u32>,
}

/// The kinds of data transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// [`Ep::post_send`](crate::Ep::post_send).
    Send,
    /// [`Ep::post_receive`](crate::Ep::post_receive) or [`Srq::post_receive`](crate::Srq::post_receive).
    Receive,
    /// [`Ep::post_read`](crate::Ep::post_read).
    Read,
    /// [`Ep::post_write`](crate::Ep::post_write).
    Write,
    /// [`Ep::post_write_with_immediate`](crate::Ep::post_write_with_immediate).
    WriteWithImmediate,
    /// [`Ep::post_atomic`](crate::Ep::post_atomic) with [`Atomic::FetchAdd`](crate::Atomic::FetchAdd).
    FetchAdd,
    /// [`Ep::post_atomic`](crate::Ep::post_atomic) with [`Atomic::CompareSwap`](crate::Atomic::CompareSwap).
    CompareSwap,
}

impl Operation {
    pub(super) const COUNT: usize = Self::CompareSwap as usize + 1;

    /// Whether it fills its segments from the peer's memory.
    pub(super) fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::FetchAdd | Self::CompareSwap)
    }
}
