//! Answering connection requests, and acting on the answers to this side's.

use dapl_core::engine::{Adapter, CrId, EpId};
use dapl_core::{ConnectionEvent, EpState};

use super::Pool;
use super::continuity::Standing;
use super::dial::REDIAL_AFTER;
use super::peer::PeerConnection;
use super::recycle::Idleness;
use crate::channel::Mismatch;
use crate::types::{Error, FailureKind, PeerIndex};
use crate::wire::{Control, Credentials, Introduction, Rejection};

const MESSAGES_LOST: &str = "a broken connection lost messages that had been reported sent";
const PEER_HAS_RESET: &str = "it has given up what was under way";
const REPLACED: &str = "another endpoint has taken its address";

impl Pool {
    /// Accepts or rejects a request that has come to the endpoint with this index.
    pub fn answer_request(&mut self, adapter: &mut Adapter, endpoint: usize, cr: CrId, private_data: &[u8]) {
        if let Some(theirs) = Credentials::decode(private_data) {
            return self.answer_side(adapter, endpoint, cr, theirs);
        }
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
                self.introduction(adapter, peer).and_then(|ours| Ok(adapter.accept(cr, ep, &ours.encode())?))
            }
            Err(rejection) => adapter.reject(cr, &rejection.encode()).map_err(Error::from),
        };
        // The device may have no queue pair left.
        if let Err(error) = answered {
            adapter.refuse(cr, &format!("the listener {error}"));
            self.dial_failed(adapter, peer, false, error.to_string());
        }
    }

    /// Decides whether a peer may have a new connection.
    fn admit(&mut self, adapter: &mut Adapter, peer: PeerIndex, theirs: &Introduction) -> Result<(), Rejection> {
        let (record, me) = (&self.peers[peer], self.endpoint_of(peer).identity);
        if record.keys.is_paired() && record.name.identity != theirs.identity {
            // It claims a well-known address. Only the end of the present holder's connection can confirm that.
            if record.connection.ep().is_some() || record.outage.is_some() {
                return Err(self.turn_away(adapter, peer));
            }
            self.fail(adapter, peer, FailureKind::Broken, REPLACED);
        }
        let record = &self.peers[peer];
        let standing = record.keys.judge(theirs.continuity);
        match &record.connection {
            PeerConnection::Failed(failure) if failure.kind == FailureKind::MessagesLost => {
                return Err(Rejection::MessagesLost);
            }
            PeerConnection::Failed(_) | PeerConnection::Loopback => return Err(Rejection::GivenUp),
            _ if standing == Standing::Invalid => return Err(Rejection::NotNow(me)),
            _ if standing == Standing::PeerIsBehind => return Err(Rejection::Reset(record.keys.resets())),
            _ if standing == Standing::PeerHasReset => self.fail(adapter, peer, FailureKind::Broken, PEER_HAS_RESET),
            PeerConnection::Idle => {}
            // When both dial at once, the request of the lower identity stands.
            PeerConnection::Dialing(_) if theirs.identity < me => self.free_connection(adapter, peer),
            // The path of that handshake has failed too.
            PeerConnection::Accepting(ep)
                if standing == Standing::Successor && adapter.ep_state(*ep) == Some(EpState::CompletionPending) =>
            {
                self.free_connection(adapter, peer);
            }
            _ if standing == Standing::Successor && self.resumable_ep(peer).is_some() => {
                if !self.suspend(adapter, peer, None, "it has connected again".into()) {
                    return Err(Rejection::NotNow(me));
                }
            }
            _ => return Err(self.turn_away(adapter, peer)),
        }
        if matches!(self.peers[peer].connection, PeerConnection::Failed(_)) {
            return Err(Rejection::GivenUp);
        }
        self.read_introduction(adapter, peer, theirs)
    }

    /// The peer may have lost a connection that looks open from here. Sending on it will show that.
    fn turn_away(&mut self, adapter: &mut Adapter, peer: PeerIndex) -> Rejection {
        if self.channels[peer].is_open() {
            self.channels.send_control(adapter, peer, Control::Receipt);
        }
        Rejection::NotNow(self.endpoint_of(peer).identity)
    }

    pub fn connection_changed(&mut self, adapter: &mut Adapter, peer: PeerIndex, event: ConnectionEvent) {
        match event {
            ConnectionEvent::Established(private_data) => self.established(adapter, peer, &private_data),
            ConnectionEvent::PeerRejected(private_data) => {
                self.rejected(adapter, peer, Rejection::decode(&private_data))
            }
            ConnectionEvent::AcceptCompletionError => self.redial(adapter, peer),
            ConnectionEvent::NonPeerRejected(why) => self.dial_failed(adapter, peer, true, why),
            ConnectionEvent::Unreachable(why) => self.dial_failed(adapter, peer, false, why),
            ConnectionEvent::Disconnected => {
                self.connection_ended(adapter, peer, None, "it disconnected without a goodbye".into());
            }
            ConnectionEvent::Broken(status, why) => {
                self.connection_ended(adapter, peer, Some(status), format!("{status}: {why}"));
            }
            other => self.dial_failed(adapter, peer, false, format!("{other:?}")),
        }
    }

    fn rejected(&mut self, adapter: &mut Adapter, peer: PeerIndex, rejection: Rejection) {
        let record = &mut self.peers[peer];
        match rejection {
            Rejection::NotNow(listener) => {
                if !self.fail_if_alias(adapter, peer, listener) {
                    self.redial(adapter, peer);
                }
            }
            Rejection::Reset(resets) => {
                if record.keys.is_paired() {
                    self.fail(adapter, peer, FailureKind::Broken, PEER_HAS_RESET);
                } else {
                    self.redial(adapter, peer);
                }
                self.peers[peer].keys.catch_up(resets);
            }
            Rejection::MessagesLost => self.fail(adapter, peer, FailureKind::MessagesLost, MESSAGES_LOST),
            // It has heard that this side is closing, and its receipt was lost.
            Rejection::GivenUp if record.closing_frame.is_some() => {
                self.fail(adapter, peer, FailureKind::Closed, "this endpoint is closing");
            }
            Rejection::GivenUp => self.fail(adapter, peer, FailureKind::Unreachable, "it has given this endpoint up"),
        }
    }

    /// A handshake came to nothing. Nothing was sent on it, so nothing fails.
    pub(super) fn redial(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        self.free_connection(adapter, peer);
        self.dial_after(adapter, peer, REDIAL_AFTER);
    }

    fn established(&mut self, adapter: &mut Adapter, peer: PeerIndex, private_data: &[u8]) {
        let Some(ep) = self.peers[peer].connection.ep() else { return };
        // Only the dialling side gets an introduction here. The other had it with the request.
        if let Some(theirs) = Introduction::decode(private_data) {
            let theirs = theirs.read_by(self.endpoint_of(peer).identity);
            if self.fail_if_alias(adapter, peer, theirs.identity) {
                return;
            }
            let record = &self.peers[peer];
            if record.keys.is_paired() && record.name.identity != theirs.identity {
                return self.fail(adapter, peer, FailureKind::Broken, REPLACED);
            }
            if !matches!(record.keys.judge(theirs.continuity), Standing::Fresh | Standing::Successor) {
                return self.fail(adapter, peer, FailureKind::Broken, "it does not know of the earlier connections");
            }
            match self.read_introduction(adapter, peer, &theirs) {
                Ok(()) => {}
                Err(Rejection::MessagesLost) => return,
                Err(_) => return self.fail(adapter, peer, FailureKind::Faulty, "it has miscounted what it received"),
            }
        }
        self.open(adapter, peer, ep);
    }

    pub(super) fn open(&mut self, adapter: &mut Adapter, peer: PeerIndex, ep: EpId) {
        let link = adapter.ep_link(ep);
        self.channels.connected(adapter, peer, ep);
        self.set_connection(peer, PeerConnection::Open(ep));
        let record = &mut self.peers[peer];
        record.dial_at = None;
        record.was_recycled = false;
        let outage = record.outage.take();
        record.idleness = Idleness::default();
        if let Some(link) = link {
            record.link = Some(link);
            tracing::info!("{} is carried by {link}: {}", record.name, record.explain_link(adapter, link));
        }
        self.note_path(adapter, peer, ep, outage.as_deref());
        self.channels.opened(peer);
    }

    pub(super) fn introduction(&mut self, adapter: &mut Adapter, peer: PeerIndex) -> Result<Introduction, Error> {
        let continuity = self.peers[peer].keys.next(adapter)?;
        let local = self.endpoint_of(peer);
        Ok(Introduction {
            identity: local.identity,
            continuity,
            history: self.channels[peer].history(),
            well_known: self.well_known_part(peer),
            process: local.process.as_str().into(),
        })
    }

    /// Takes in a peer's introduction, and fails the peer if that shows that a reset lost something.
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
        match self.channels[peer].check_history(theirs.history) {
            Ok(received) => self.channels.skip_received(peer, received),
            Err(Mismatch::Impossible) => return Err(Rejection::GivenUp),
            Err(Mismatch::FramesLost) => {
                self.fail(adapter, peer, FailureKind::MessagesLost, MESSAGES_LOST);
                return Err(Rejection::MessagesLost);
            }
        }
        self.peers[peer].keys.admit(theirs.continuity);
        Ok(())
    }
}
