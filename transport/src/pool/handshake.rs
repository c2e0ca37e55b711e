//! Answering connection requests, and acting on the answers to this side's.

use dapl_core::ConnectionEvent;
use dapl_core::engine::{Adapter, CrId, EpId};

use super::Pool;
use super::dial::REDIAL_AFTER;
use super::peer::PeerConnection;
use super::recycle::Idleness;
use crate::types::{FailureKind, PeerIndex};
use crate::wire::{Control, Introduction, Rejection};

const MESSAGES_LOST: &str = "a broken connection lost messages that had been reported sent";

impl Pool {
    /// Accepts or rejects a request that has come to the endpoint with this index.
    pub fn answer_request(&mut self, adapter: &mut Adapter, endpoint: usize, cr: CrId, private_data: &[u8]) {
        let Some(theirs) = Introduction::decode(private_data) else {
            return adapter.refuse(cr, "the listener is no endpoint of this kind");
        };
        let local = &self.endpoints[endpoint];
        if adapter.should_delay_accept(cr) {
            if adapter.reject(cr, &Rejection::NotNow(local.identity).encode()).is_err() {
                adapter.refuse(cr, "the listener has no queue pair for the request");
            }
            return;
        }
        let theirs = theirs.read_by(local.identity);
        let is_known = local.peers.contains_key(&theirs.identity) || theirs.identity == local.identity;
        let peer = match theirs.listener() {
            Some(listener) if !is_known => self.peer_at(endpoint, listener),
            _ => self.peer_named(endpoint, theirs.identity),
        };
        let answered = match self.admit(adapter, peer, &theirs) {
            Ok(()) => {
                let ep = self.create_ep(adapter, peer);
                self.set_connection(peer, PeerConnection::Accepting(ep));
                adapter.accept(cr, ep, &self.introduction(peer).encode())
            }
            Err(rejection) => adapter.reject(cr, &rejection.encode()),
        };
        // The device may have no queue pair left.
        if let Err(error) = answered {
            adapter.refuse(cr, &format!("the listener {error}"));
            self.fail(adapter, peer, FailureKind::Unreachable, error.to_string());
        }
    }

    /// Decides whether a peer may have a new connection.
    fn admit(&mut self, adapter: &mut Adapter, peer: PeerIndex, theirs: &Introduction) -> Result<(), Rejection> {
        let record = &self.peers[peer];
        let is_connected = record.connection.ep().is_some() && !matches!(record.connection, PeerConnection::Dialing(_));
        if is_connected && record.name.identity != theirs.identity {
            self.fail(adapter, peer, FailureKind::Broken, "another endpoint has taken its address");
        }
        let me = self.endpoint_of(peer).identity;
        match &self.peers[peer].connection {
            PeerConnection::Idle => {}
            // When both dial at once, the request of the lower identity stands.
            PeerConnection::Dialing(_) if theirs.identity < me => self.free_connection(adapter, peer),
            PeerConnection::Failed(failure) if failure.kind == FailureKind::MessagesLost => {
                return Err(Rejection::MessagesLost);
            }
            PeerConnection::Failed(_) | PeerConnection::Loopback => return Err(Rejection::GivenUp),
            _ => {
                // The peer may have lost a connection that looks open from here. Sending on it will show that.
                self.channels[peer].send_control(adapter, Control::Credits(0));
                return Err(Rejection::NotNow(me));
            }
        }
        self.read_introduction(adapter, peer, theirs)
    }

    pub fn connection_changed(&mut self, adapter: &mut Adapter, peer: PeerIndex, event: ConnectionEvent) {
        let (kind, cause) = match event {
            ConnectionEvent::Established(private_data) => return self.established(adapter, peer, &private_data),
            ConnectionEvent::PeerRejected(private_data) => match Rejection::decode(&private_data) {
                Rejection::NotNow(listener) if self.fail_if_alias(adapter, peer, listener) => return,
                Rejection::NotNow(_) => return self.redial(adapter, peer),
                Rejection::MessagesLost => (FailureKind::MessagesLost, MESSAGES_LOST.into()),
                Rejection::GivenUp => (FailureKind::Unreachable, "it has given this endpoint up".into()),
            },
            ConnectionEvent::AcceptCompletionError => return self.redial(adapter, peer),
            ConnectionEvent::NonPeerRejected(_) if self.awaits_listener(adapter.now(), peer) => {
                return self.redial(adapter, peer);
            }
            ConnectionEvent::NonPeerRejected(why) | ConnectionEvent::Unreachable(why) => {
                (FailureKind::Unreachable, why)
            }
            ConnectionEvent::Disconnected => match self.peers[peer].connection {
                PeerConnection::Recycling(_) => return self.recycled(adapter, peer),
                PeerConnection::Draining(_) => (FailureKind::Closed, "it closed its endpoint".into()),
                _ => (FailureKind::Broken, "it disconnected without a goodbye".into()),
            },
            ConnectionEvent::Broken(status, why) => (FailureKind::Broken, format!("{status}: {why}")),
            other => (FailureKind::Unreachable, format!("{other:?}")),
        };
        self.fail(adapter, peer, kind, cause);
    }

    /// A handshake came to nothing. Nothing was sent on it, so nothing fails.
    fn redial(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        self.free_connection(adapter, peer);
        self.dial_after(adapter, peer, REDIAL_AFTER);
    }

    fn established(&mut self, adapter: &mut Adapter, peer: PeerIndex, private_data: &[u8]) {
        let Some(ep) = self.peers[peer].connection.ep() else { return };
        // Only the dialling side gets an introduction here. The other had it with the request.
        if let Some(theirs) = Introduction::decode(private_data) {
            let theirs = theirs.read_by(self.endpoint_of(peer).identity);
            if self.fail_if_alias(adapter, peer, theirs.identity)
                || self.read_introduction(adapter, peer, &theirs).is_err()
            {
                return;
            }
        }
        self.open(adapter, peer, ep);
    }

    /// Gives a peer's channel the connection that has been made.
    pub(super) fn open(&mut self, adapter: &Adapter, peer: PeerIndex, ep: EpId) {
        let link = adapter.ep_link(ep);
        self.channels[peer].set_link(link);
        self.set_connection(peer, PeerConnection::Open(ep));
        let record = &mut self.peers[peer];
        record.dial_at = None;
        record.was_recycled = false;
        record.idleness = Idleness::default();
        if let Some(link) = link {
            record.link = Some(link);
            tracing::info!("{} is carried by {link}: {}", record.name, record.explain_link(adapter, link));
        }
        self.channels.opened(peer);
    }

    pub(super) fn introduction(&self, peer: PeerIndex) -> Introduction {
        let local = self.endpoint_of(peer);
        Introduction {
            identity: local.identity,
            history: self.channels[peer].history(),
            well_known: self.well_known_part(peer),
            process: local.process.as_str().into(),
        }
    }

    /// Takes in a peer's introduction, and fails the peer if that shows that an earlier connection lost something.
    fn read_introduction(
        &mut self,
        adapter: &mut Adapter,
        peer: PeerIndex,
        theirs: &Introduction,
    ) -> Result<(), Rejection> {
        self.note_listener(peer, theirs.identity, theirs.listener());
        if !theirs.process.is_empty() {
            self.peers[peer].name.process = Some(theirs.process.to_string().into());
        }
        if self.channels[peer].resume(theirs.history).is_err() {
            self.fail(adapter, peer, FailureKind::MessagesLost, MESSAGES_LOST);
            return Err(Rejection::MessagesLost);
        }
        Ok(())
    }
}
