//! The datagram endpoint.

use std::net::IpAddr;
use std::time::Duration;

use super::{Cr, Ep, EpBuilder, EpCounters, Evd, Outstanding, Pz, Segment, Work};
use crate::engine::Adapter;
use crate::types::{Close, EpId, EpState, Error, PeerId, Target};

/// An unreliable datagram (UD) endpoint: one queue pair that serves any number of peers.
///
/// It needs the verbs link, under [`scm`](crate::Manager::Scm) or [`ucm`](crate::Manager::Ucm). Connecting only resolves
/// a peer's address. Datagrams may be lost or reordered, and any host on the fabric can send one here.
///
/// Dropping it takes the queue pair down, and abandons its operations without events. Its peers are not told.
#[derive(Debug)]
pub struct DatagramEp(Ep);

/// Where a resolved peer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerInfo {
    /// Its port's GID. On RoCE v2 that is its IP address.
    pub gid: IpAddr,
    /// The number of its queue pair.
    pub queue_pair: u32,
    /// The length of the longest datagram to it: the smaller of the two ports' MTUs.
    pub max_payload: usize,
}

impl EpBuilder {
    /// Makes a datagram endpoint, which receives at once.
    ///
    /// # Errors
    /// As [`EpBuilder::build`]; [`Error::LinkUnavailable`] without the verbs link or under `cma`; or if the device
    /// refuses a queue pair.
    pub fn build_datagram(&self) -> Result<DatagramEp, Error> {
        Ep::create(self, Adapter::create_datagram_ep).map(DatagramEp)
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

    /// Gives it the EVDs and other choices of `parts`. Its peers and posted receives stay.
    ///
    /// # Errors
    /// If an EVD belongs to another IA, the zone or the SRQ differs, or it has receives that would be left with no EVD.
    pub fn modify(&self, parts: &EpBuilder) -> Result<(), Error> {
        let moved = Error::InvalidState("a datagram endpoint's queue pair cannot leave its zone");
        self.0.reshape(parts, |_| (parts.pz.zone == self.0.zone()).then_some(()).ok_or(moved))
    }

    /// The name by which events know this endpoint.
    pub fn id(&self) -> EpId {
        self.0.id()
    }

    /// `Connected`, unless its device has failed.
    pub fn state(&self) -> EpState {
        self.0.state()
    }

    /// Its operations that have not ended.
    pub fn outstanding(&self) -> Outstanding {
        self.0.outstanding()
    }

    /// What it has done.
    pub fn counters(&self) -> EpCounters {
        self.0.counters()
    }

    /// Exchanges addresses with a datagram endpoint behind `target`. One [`Event::Peer`](crate::Event::Peer) follows:
    /// `Established`, or why not.
    ///
    /// # Errors
    /// If the data is longer than [`MAX_PRIVATE_DATA`](crate::MAX_PRIVATE_DATA), or the endpoint has broken.
    pub fn connect(&self, target: &Target, private_data: &[u8], timeout: Option<Duration>) -> Result<PeerId, Error> {
        self.0.engine.with(|state| {
            let endpoint = state.handler.endpoint(self.0.key);
            endpoint.check_free()?;
            state
                .adapter
                .resolve(self.id(), target.clone(), private_data, timeout)
                .inspect(|_| endpoint.counters.connects += 1)
        })
    }

    /// Accepts a [datagram request](Cr::is_datagram), whose sender gets `private_data`. One
    /// [`Event::Peer`](crate::Event::Peer) follows.
    ///
    /// # Errors
    /// As [`DatagramEp::connect`], or unless `cr` is an unanswered datagram request of this IA. It is then unchanged.
    pub fn accept(&self, cr: &Cr, private_data: &[u8]) -> Result<PeerId, Error> {
        let engine = &self.0.engine;
        engine.check_same(&cr.engine, "connection request")?;
        engine.with(|state| state.adapter.accept_peer(cr.request.cr, self.id(), private_data))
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
        self.0.engine.unless_forked(|state| state.adapter.forget_peer(self.id(), peer));
    }

    /// Where `peer` is.
    ///
    /// # Errors
    /// Unless `peer` is an established peer of a datagram endpoint in this one's zone.
    pub fn peer(&self, peer: PeerId) -> Result<PeerInfo, Error> {
        self.0.engine.with(|state| {
            let to = state.adapter.destination(self.id(), peer)?;
            Ok(PeerInfo { gid: to.address.ip(), queue_pair: to.address.qpn(), max_payload: to.max_len })
        })
    }

    /// Offers `segments` for the next datagram from anyone. They and the completion's length include the
    /// [routing header](Self::PAYLOAD_OFFSET). A datagram that finds no receive is dropped.
    ///
    /// One that is too long fails its receive with [`LocalLength`](crate::DtoError::LocalLength), and nothing else.
    ///
    /// # Errors
    /// As [`Ep::post_receive`].
    pub fn post_receive(&self, segments: &[Segment<'_>], work: impl Into<Work>) -> Result<(), Error> {
        self.0.post_receive(segments, work)
    }

    /// Sends `segments` to `peer` as one datagram. It completes when it has left, which says nothing of its arrival.
    ///
    /// # Errors
    /// If a segment is out of bounds or in another protection zone, or they exceed [`PeerInfo::max_payload`].
    /// [`DatagramEp::peer`] says what `peer` must be.
    pub fn post_send(&self, segments: &[Segment<'_>], peer: PeerId, work: impl Into<Work>) -> Result<(), Error> {
        let lent = Segment::lend(segments, &self.0.engine, self.0.zone())?;
        self.0.engine.with(|state| state.handler.post_datagram(&mut state.adapter, self.0.key, peer, lent, work.into()))
    }
}
