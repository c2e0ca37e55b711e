//! The operations of a domain that concern connections.

use std::time::Duration;

use super::{Access, EndpointId, Sink};
use crate::{Address, Error, Peer, PeerInfo};

impl<S: Sink> Access<'_, S> {
    /// Opens an endpoint at a [well-known](Address::well_known) address, with that address's key. An unspecified IP
    /// address stands for every interface, and port 0 for any free port.
    pub fn open_endpoint_at(&mut self, at: &Address) -> Result<EndpointId, Error> {
        self.0.handler.open_endpoint_at(&mut self.0.adapter, at)
    }

    /// Connects to all of `peers`, a few at a time and in an order that spreads a whole job's dials over its listeners.
    ///
    /// It completes as a send does: once each is connected or has failed, or after `timeout`. The error is then
    /// [`Error::Unconnected`]. The peers need not make the same call.
    pub fn connect_all(
        &mut self,
        endpoint: EndpointId,
        peers: &[Peer],
        timeout: Duration,
        context: S::Context,
    ) -> Result<(), Error> {
        self.post(|protocol, adapter| protocol.connect_all(adapter, endpoint, peers, timeout, context))
    }

    /// The state of the connection to `peer`, and its counters.
    pub fn peer_info(&mut self, peer: Peer) -> Result<PeerInfo, Error> {
        self.0.handler.peer_info(peer)
    }

    /// Keeps a connection to `peer`, made after a second if nothing else makes one, so that its death reaches
    /// [`Sink::peer_failed`] without traffic. It fails if the peer has already.
    pub fn watch(&mut self, peer: Peer) -> Result<(), Error> {
        self.post(|protocol, adapter| protocol.watch(adapter, peer))
    }

    /// Undoes one [`watch`](Self::watch).
    pub fn unwatch(&mut self, peer: Peer) {
        self.0.handler.unwatch(peer);
    }
}
