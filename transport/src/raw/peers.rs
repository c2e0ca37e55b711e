//! The operations of a domain that concern connections.

use std::sync::Arc;
use std::time::Duration;

use super::{Access, Domain, EndpointId, Sink, WakeAddress};
use crate::types::limits::CONNECT_TIMEOUT;
use crate::types::{Address, Error, Peer, PeerInfo};
use crate::worker::Caller;

impl<S: Sink> Domain<S> {
    /// Says that the endpoints at `addresses` are members of `endpoint`'s job. Under `HAWSER_CONNECT=all` it inserts
    /// them and waits, up to [`CONNECT_TIMEOUT`], until [all are connected](Access::connect_all). Otherwise it does
    /// nothing.
    pub fn wire_up(&self, endpoint: EndpointId, addresses: &[Address]) -> Result<(), Error> {
        if !self.connects_all {
            return Ok(());
        }
        let outcome = Arc::default();
        self.with(|access| {
            let peers =
                addresses.iter().map(|address| access.insert(endpoint, address)).collect::<Result<Vec<_>, _>>()?;
            let caller = Caller::Thread(Arc::clone(&outcome));
            access.post(|worker, adapter| worker.connect_all(adapter, endpoint, &peers, CONNECT_TIMEOUT, caller))
        })?;
        self.wait(None, |_| outcome.get().cloned()).unwrap_or(Err(Error::TimedOut))
    }
}

impl<S: Sink> Access<'_, S> {
    /// How many entries the datagram connection manager holds, so that a test can see a leak.
    #[cfg(feature = "sim")]
    pub fn ucm_entries(&self) -> usize {
        self.0.adapter.ucm_entries()
    }

    /// Opens an endpoint at a [well-known](Address::well_known) address, with that address's key. An unspecified IP
    /// address stands for every interface, and port 0 for any free port.
    pub fn open_endpoint_at(&mut self, at: &Address) -> Result<EndpointId, Error> {
        self.0.handler.open_endpoint(&mut self.0.adapter, Some(at))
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
        self.post(|worker, adapter| worker.connect_all(adapter, endpoint, peers, timeout, Caller::Sink(context)))
    }

    /// The first step towards a segment in which a host's members of a job connect at no cost. All of them finish each
    /// step before any takes the next. It gives what the first member needs for the second.
    pub fn prepare_for_host_segment(&mut self) -> Result<WakeAddress, Error> {
        Ok(self.0.adapter.prepare_for_host_segment()?)
    }

    /// The second step, for the first member alone.
    pub fn offer_host_segment(&mut self, members: &[WakeAddress]) -> Result<(), Error> {
        Ok(self.0.adapter.offer_host_segment(members)?)
    }

    /// The third step, with the members in the order of the offer. They connect only after it. One for which a step has
    /// failed connects as it would without the segment.
    pub fn join_host_segment(&mut self, endpoint: EndpointId, members: &[Peer]) -> Result<(), Error> {
        self.0.handler.pool.join_host_segment(&mut self.0.adapter, endpoint, members)
    }

    /// Whether a send that has been accepted still waits for its connection to be made.
    #[inline]
    pub fn is_connecting(&mut self) -> bool {
        self.0.handler.pool.is_connecting()
    }

    /// The state of the connection to `peer`, and its counters.
    pub fn peer_info(&mut self, peer: Peer) -> Result<PeerInfo, Error> {
        self.0.handler.pool.peer_info(&self.0.adapter, peer)
    }

    /// Keeps a connection to `peer`, made after a second if nothing else makes one, so that its death reaches
    /// [`Sink::peer_failed`] without traffic. It fails if the peer has already.
    pub fn watch(&mut self, peer: Peer) -> Result<(), Error> {
        self.post(|worker, adapter| worker.pool.watch(adapter, peer))
    }

    /// Undoes one [`watch`](Self::watch).
    pub fn unwatch(&mut self, peer: Peer) {
        self.0.handler.pool.unwatch(peer);
    }
}
