//! Datagram endpoints: one unreliable queue pair, and the peers that it may send to.
//!
//! A peer is resolved by an ordinary handshake. That runs on a *proxy*, an endpoint which only the adapter knows, so
//! the managers need no second state machine. Its one connection event becomes the peer's, and then it is freed.

use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use slotmap::SlotMap;

use super::Adapter;
use super::endpoint::ConnState;
use crate::engine::Handler;
use crate::link::qp::Loan;
use crate::link::verbs::{Completion, Destination, UdEndpoint};
use crate::link::{End, Resources};
use crate::types::buffer::Span;
use crate::types::{
    Buffer, Close, ConnectionEvent, CrId, DtoError, EpId, Error, Event, Manager, PeerId, QpInfo, Target,
};

/// The peers of all an adapter's datagram endpoints.
#[derive(Default)]
pub(super) struct Peers {
    all: SlotMap<PeerId, Peer>,
    by_proxy: HashMap<EpId, PeerId>,
}

struct Peer {
    ep: EpId,
    stage: Stage,
}

enum Stage {
    Resolving { proxy: EpId },
    Resolved(Destination),
}

impl Adapter {
    /// A new datagram endpoint, which is ready at once. Its events carry `context`.
    pub fn create_datagram_ep(&mut self, context: u64, zone: u32) -> Result<EpId, Error> {
        let lacks = |what: &str| Err(Error::LinkUnavailable(format!("a datagram endpoint needs {what}")));
        if self.resources.devices.first().is_none() {
            return lacks("the verbs link: see HAWSER_LINKS and `hawser info`");
        }
        if self.address().manager() == Manager::Cma {
            return lacks("HAWSER_CM=scm or ucm, not cma");
        }
        let ep = self.create_ep(context, zone);
        let queue = self.resources.require_device().and_then(|device| UdEndpoint::open(device, ep, zone));
        self.endpoints[ep].state = ConnState::Datagram(Box::new(queue.inspect_err(|_| self.free_ep(ep))?));
        Ok(ep)
    }

    /// Asks `target` for the address of a datagram endpoint, and gives it that of `ep`. One [`Event::Peer`] follows.
    pub fn resolve(
        &mut self,
        ep: EpId,
        target: Target,
        private_data: &[u8],
        timeout: Option<Duration>,
    ) -> Result<PeerId, Error> {
        self.add_peer(ep, |adapter, proxy| adapter.connect(proxy, target, private_data, timeout))
    }

    /// Accepts a datagram endpoint's request. One [`Event::Peer`] follows. On an error nothing has changed.
    pub fn accept_peer(&mut self, cr: CrId, ep: EpId, private_data: &[u8]) -> Result<PeerId, Error> {
        self.add_peer(ep, |adapter, proxy| adapter.accept(cr, proxy, private_data))
    }

    /// Frees a peer of `ep`, or gives up resolving it. No event of it follows, and posted sends still leave.
    pub fn forget_peer(&mut self, ep: EpId, peer: PeerId) {
        if self.peers.all.get(peer).is_some_and(|known| known.ep == ep) {
            self.remove_peer(peer);
        }
        self.resources.events.retain(
            |event| !matches!(*event, Event::Peer { ep: owner, peer: subject, .. } if (owner, subject) == (ep, peer)),
        );
    }

    /// Sends one datagram, which completes when it has left. On an error no event follows.
    pub fn send_datagram(&mut self, ep: EpId, peer: PeerId, body: Buffer, cookie: u64) -> Result<(), Error> {
        let to = self.destination(ep, peer)?.clone();
        if body.len() > to.max_len {
            let (len, longest) = (body.len(), to.max_len);
            return Err(Error::InvalidParameter(format!(
                "a datagram of {len} bytes; the MTU to this peer is {longest}"
            )));
        }
        let (context, events) = (self.endpoints[ep].context, &mut self.resources.events);
        if let ConnState::Datagram(queue) = &mut self.endpoints[ep].state {
            queue.send(to, body, cookie, |cookie, status| {
                events.push_back(Event::Completion { context, cookie, status })
            });
        }
        Ok(())
    }

    /// An address handle serves its whole protection domain, so an endpoint may use the peers of its zone's others.
    pub(crate) fn destination(&self, ep: EpId, peer: PeerId) -> Result<&Destination, Error> {
        let zone = |ep| self.endpoints.get(ep).map(|endpoint| endpoint.zone);
        match self.peers.all.get(peer).filter(|known| zone(known.ep) == zone(ep)).map(|known| &known.stage) {
            Some(Stage::Resolved(destination)) => Ok(destination),
            Some(Stage::Resolving { .. }) => {
                Err(Error::InvalidState("the peer is not resolved yet; wait for Established"))
            }
            None => Err(Error::InvalidParameter("this is no peer of this endpoint's zone, or no longer".into())),
        }
    }

    fn add_peer(
        &mut self,
        ep: EpId,
        begin: impl FnOnce(&mut Self, EpId) -> Result<(), Error>,
    ) -> Result<PeerId, Error> {
        let endpoint = self.endpoints.get(ep).ok_or_else(|| Error::stale("endpoint"))?;
        if !matches!(endpoint.state, ConnState::Datagram(_)) {
            return Err(Error::InvalidState("this is no datagram endpoint, or it has failed"));
        }
        let proxy = self.create_ep(endpoint.context, endpoint.zone);
        let peer = self.peers.all.insert(Peer { ep, stage: Stage::Resolving { proxy } });
        self.peers.by_proxy.insert(proxy, peer);
        begin(self, proxy).inspect_err(|_| self.remove_peer(peer))?;
        Ok(peer)
    }

    fn remove_peer(&mut self, peer: PeerId) {
        if let Some(Peer { stage: Stage::Resolving { proxy }, .. }) = self.peers.all.remove(peer) {
            // It fails only if no handshake has begun.
            let _ = self.disconnect(proxy, Close::Abrupt);
            self.free_proxy(proxy);
        }
    }

    fn free_proxy(&mut self, proxy: EpId) -> Option<PeerId> {
        let peer = self.peers.by_proxy.remove(&proxy)?;
        self.endpoints.remove(proxy);
        Some(peer)
    }

    /// If `proxy` is one, what its handshake offers in place of a queue pair of its own.
    pub(super) fn proxied_qp(&self, proxy: EpId) -> Option<QpInfo> {
        let ep = self.peers.all.get(*self.peers.by_proxy.get(&proxy)?)?.ep;
        if let ConnState::Datagram(queue) = &self.endpoints[ep].state { Some(queue.info()) } else { None }
    }

    /// If `proxy` is one, gives its handshake's failure to its peer. Otherwise returns the event.
    pub(super) fn fail_proxy(&mut self, proxy: EpId, event: ConnectionEvent) -> Option<ConnectionEvent> {
        let Some(peer) = self.free_proxy(proxy) else { return Some(event) };
        if let Some(Peer { ep, .. }) = self.peers.all.remove(peer) {
            self.resources.events.push_back(Event::Peer { context: self.endpoints[ep].context, ep, peer, event });
        }
        None
    }

    /// The handshake of `proxy` has succeeded.
    pub(super) fn finish_proxy(&mut self, proxy: EpId, remote: &QpInfo, private_data: Vec<u8>) {
        let Some(&peer) = self.peers.by_proxy.get(&proxy) else { return };
        let ep = self.peers.all[peer].ep;
        let (ConnState::Datagram(queue), Some(device)) =
            (&mut self.endpoints[ep].state, self.resources.devices.first())
        else {
            return;
        };
        match queue.resolve(device, remote) {
            Ok(destination) => {
                self.free_proxy(proxy);
                self.peers.all[peer].stage = Stage::Resolved(destination);
                let (context, event) = (self.endpoints[ep].context, ConnectionEvent::Established(private_data));
                self.resources.events.push_back(Event::Peer { context, ep, peer, event });
            }
            Err(error) => self.fail_to_connect(proxy, ConnectionEvent::Unreachable(error.to_string())),
        }
    }

    /// If `ep` is a datagram endpoint, handles its completion, and returns true.
    pub(super) fn complete_datagram(&mut self, ep: EpId, completion: &Completion, handler: &mut impl Handler) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(ep) else { return false };
        let Resources { devices, events, .. } = &mut self.resources;
        let (ConnState::Datagram(queue), Some(device)) = (&mut endpoint.state, devices.first()) else { return false };
        let context = endpoint.context;
        let take = |bytes: Span<'_>| handler.datagram(context, &Loan::new(bytes, bytes.len));
        let finish = |cookie, status| events.push_back(Event::Completion { context, cookie, status });
        if let Err(end) = queue.complete(device, completion, take, finish) {
            self.end_datagram_ep(ep, &end);
        }
        true
    }

    /// If `ep` is a datagram endpoint, takes it down with all its peers.
    pub(super) fn end_datagram_ep(&mut self, ep: EpId, end: &End) {
        let Some(endpoint) =
            self.endpoints.get_mut(ep).filter(|endpoint| matches!(endpoint.state, ConnState::Datagram(_)))
        else {
            return;
        };
        let (context, state) = (endpoint.context, mem::replace(&mut endpoint.state, ConnState::Disconnected));
        let (ConnState::Datagram(queue), Some(device)) = (state, self.resources.devices.first()) else { return };
        let flushed = |cookie| Event::Completion { context, cookie, status: Err(DtoError::Flushed) };
        self.resources.events.extend(queue.close(device).into_iter().map(flushed));
        let peers: Vec<_> = self.peers.all.iter().filter(|(_, known)| known.ep == ep).map(|(peer, _)| peer).collect();
        peers.into_iter().for_each(|peer| self.remove_peer(peer));
        if let End::Broken(breakage) = end {
            let event = ConnectionEvent::Broken(breakage.status, breakage.cause.clone());
            self.resources.events.push_back(Event::Connection { context, ep, event });
        }
    }
}
