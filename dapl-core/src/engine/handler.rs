//! What the layer above installs on an engine.

use std::task::Waker;

use super::{Adapter, Buffer, CrId, EpId, Head, Loan};
use crate::{ConnectionEvent, DeviceEvent, DtoError, PeerId};

/// Takes an adapter's arrivals and events, on whichever thread holds the engine.
pub trait Handler: Send + 'static {
    /// A message begins on the endpoint with `context`. An error breaks the connection with that status.
    fn arrived(&mut self, context: u64, head: &Head, body: &mut Loan<'_>) -> Result<(), DtoError>;

    /// The body that [`Loan::land_in`] asked for is in `buffer`. If the connection ends first, this is never called.
    fn landed(&mut self, context: u64, buffer: Buffer);

    /// The peer has written `len` bytes to a region, with immediate data. It comes in order with the messages.
    fn written(&mut self, _context: u64, _immediate: u32, _len: usize) -> Result<(), DtoError> {
        Ok(())
    }

    /// A datagram has come to the datagram endpoint with `context`: whole, behind 40 bytes of routing header.
    fn datagram(&mut self, _context: u64, _bytes: &Loan<'_>) {}

    /// Anything else that happened.
    fn event(&mut self, adapter: &mut Adapter, event: Event);

    /// Ends each pass that did something: the place to send what the arrivals have made due.
    fn settle(&mut self, _adapter: &mut Adapter) {}

    /// The tasks to wake once the engine is unlocked.
    #[inline(always)]
    fn take_wakers(&mut self) -> Option<Vec<Waker>> {
        None
    }
}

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
    /// An operation has ended, and its buffer is free.
    Completion {
        /// The endpoint's.
        context: u64,
        /// The operation's.
        cookie: u64,
        /// How it ended.
        status: Result<(), DtoError>,
    },
    /// A time given to [`Adapter::wake_at`] has come.
    Timer,
    /// A connection waits for a descriptor or a queue pair. Closing others lets it go on.
    Shortage,
    /// Something happened to the RDMA device.
    Device(DeviceEvent),
}
