//! The datagram endpoint.

use std::time::Duration;

use super::provider::Transfer;
use super::{Cr, Ep, EpBuilder, Evd, Operation, Pz, Segment};
use crate::engine::Adapter;
use crate::{Close, EpId, Error, PeerId, Target};

/// An unreliable datagram (UD) endpoint: one queue pair that serves any number of peers.
///
/// It needs the verbs link, under [`scm`](crate::Manager::Scm) or [`ucm`](crate::Manager::Ucm). Connecting only resolves
/// a peer's address. Datagrams may be lost or reordered, and any host on the fabric can send one here.
///
/// Dropping it takes the queue pair down, and abandons its operations without events. Its peers are not told.
#[derive(Debug)]
pub struct DatagramEp(Ep);

impl EpBuilder {
    /// Makes a datagram endpoint, which receives at once.
    ///
    /// # Errors
    /// As [`EpBuilder::build`]; [`Error::LinkUnavailable`] without the verbs link or under `cma`; or if the device
    /// refuses a queue pair.
    pub fn build_datagram(&self) -> Result<DatagramEp, Error> {
        self.build_with(Adapter::create_datagram_ep).map(DatagramEp)
    }
}

impl DatagramEp {
    /// Where a datagram's payload starts in its receive. Before it lies the routing header: InfiniBand's or IPv6's, or
    /// IPv4's in the last 20 bytes, or zeros if none came.
    pub const PAYLOAD_OFFSET: usize = 40;

    /// Makes an endpoint that reports everything to `evd`.
    ///
    /// # Errors
    /// As [`EpBuilder::build_datagram`].
    pub fn new(pz: &Pz, evd: &Evd) -> Result<Self, Error> {
        Ep::builder(pz, evd).build_datagram()
    }

    /// The name by which events know this endpoint.
    pub fn id(&self) -> EpId {
        self.0.id()
    }

    /// Exchanges addresses with a datagram endpoint behind `target`. One [`Event::Peer`](crate::Event::Peer) follows:
    /// `Established`, or why not.
    ///
    /// # Errors
    /// If the data is longer than [`MAX_PRIVATE_DATA`](crate::MAX_PRIVATE_DATA), or the endpoint has broken.
    pub fn connect(&self, target: &Target, private_data: &[u8], timeout: Option<Duration>) -> Result<PeerId, Error> {
        self.0.pz().device.change(|state| state.adapter.resolve(self.id(), target.clone(), private_data, timeout))
    }

    /// Accepts a [datagram request](Cr::is_datagram), whose sender gets `private_data`. One
    /// [`Event::Peer`](crate::Event::Peer) follows.
    ///
    /// # Errors
    /// As [`DatagramEp::connect`], or unless `cr` is an unanswered datagram request of this IA. It is then unchanged.
    pub fn accept(&self, cr: &Cr, private_data: &[u8]) -> Result<PeerId, Error> {
        let device = &self.0.pz().device;
        device.admit(&cr.device, "connection request")?;
        device.change(|state| state.adapter.accept_peer(cr.request.cr, self.id(), private_data))
    }

    /// Does nothing, as DAT has it: no event follows, and every peer stays.
    ///
    /// # Errors
    /// In a forked child.
    pub fn disconnect(&self, close: Close) -> Result<(), Error> {
        self.0.disconnect(close)
    }

    /// Frees what this side holds for `peer`, or gives up resolving it. Posted sends still leave, and a resolved peer
    /// can still send here. Repeating it does nothing.
    pub fn forget(&self, peer: PeerId) {
        self.0.pz().device.release(|state| state.adapter.forget_peer(self.id(), peer));
    }

    /// The length of the longest datagram to `peer`: the smaller of the two ports' MTUs.
    ///
    /// # Errors
    /// Unless `peer` is an established peer of this endpoint.
    pub fn max_payload(&self, peer: PeerId) -> Result<usize, Error> {
        self.0.pz().device.with(|state| state.adapter.longest_datagram(self.id(), peer))
    }

    /// Offers `segments` for the next datagram from anyone. They and the completion's length include the
    /// [routing header](Self::PAYLOAD_OFFSET). A datagram that finds no receive is dropped.
    ///
    /// One that is too long fails its receive with [`LocalLength`](crate::DtoError::LocalLength), and nothing else.
    ///
    /// # Errors
    /// As [`Ep::post_receive`].
    pub fn post_receive(&self, segments: &[Segment<'_>], cookie: u64) -> Result<(), Error> {
        self.0.post_receive(segments, cookie)
    }

    /// Sends `segments` to `peer` as one datagram. It completes when it has left, which says nothing of its arrival.
    ///
    /// # Errors
    /// If a segment is out of bounds or in another protection zone, or they exceed [`DatagramEp::max_payload`], which
    /// also says what `peer` must be.
    pub fn post_send(&self, segments: &[Segment<'_>], peer: PeerId, cookie: u64) -> Result<(), Error> {
        let (buffer, _lease) = Segment::lend(segments, self.0.pz())?;
        let transfer = Transfer { operation: Operation::Send, cookie, len: buffer.len(), immediate: None, _lease };
        self.0.pz().device.with(|state| {
            let ticket = state.handler.begin_transfer(self.0.key, transfer);
            let sent = state.adapter.send_datagram(self.id(), peer, buffer, ticket);
            sent.inspect_err(|_| state.handler.cancel_transfer(self.0.key, ticket))
        })
    }
}
