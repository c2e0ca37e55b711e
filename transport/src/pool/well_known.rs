//! Peers at well-known addresses. Such a peer is an address, at which one endpoint after another may listen.

use std::mem;
use std::time::Duration;

use dapl_core::engine::Adapter;

use super::Pool;
use super::peer::PeerConnection;
use crate::types::{FailureKind, Identity, ListenAddress, PeerIndex};
use crate::wire::WellKnown;

/// How long a refused dial is repeated, in case the listener is only late.
const RETRY_FOR: Duration = Duration::from_secs(3);

/// What is kept of a peer at a well-known address, besides what is kept of any.
pub(super) struct WellKnownPeer {
    /// The fullest form of the address that has been seen.
    pub listener: ListenAddress,
    /// How many messages at the front of the backlog were meant for the endpoint whose connection broke.
    stale_messages: usize,
    /// When to stop repeating a refused dial.
    retry_until: Option<Duration>,
}

impl WellKnownPeer {
    pub fn connection_ended(&mut self, backlog_len: usize) {
        self.stale_messages = backlog_len;
        self.retry_until = None;
    }
}

impl Pool {
    /// The peer at `listener`, under whichever form of that address it was first known.
    pub(super) fn peer_at(&mut self, endpoint: usize, listener: &ListenAddress) -> PeerIndex {
        let local = &self.endpoints[endpoint];
        if local.well_known_listener().is_some_and(|own| own.is_same_listener(listener)) {
            return self.peer_named(endpoint, local.identity);
        }
        let is_there = |peer: &PeerIndex| {
            self.peers[*peer].name.well_known.as_ref().is_some_and(|known| known.listener.is_same_listener(listener))
        };
        if let Some(peer) = local.well_known_peers.get(&listener.port).into_iter().flatten().copied().find(is_there) {
            return peer;
        }
        let peer = self.add_peer(endpoint, Identity::UNKNOWN, PeerConnection::Idle);
        let known = WellKnownPeer { listener: listener.clone(), stale_messages: 0, retry_until: None };
        self.peers[peer].name.well_known = Some(Box::new(known));
        self.endpoints[endpoint].well_known_peers.entry(listener.port).or_default().push(peer);
        peer
    }

    /// What an introduction to this peer must say of well-known addresses.
    pub(super) fn well_known_part(&self, peer: PeerIndex) -> Option<WellKnown> {
        let name = &self.peers[peer].name;
        let listener = self.endpoint_of(peer).well_known_listener();
        (listener.is_some() || name.well_known.is_some())
            .then(|| WellKnown { about: name.identity.0 as u64, listener: listener.cloned() })
    }

    /// Notes which endpoint listens at a peer's address. A new one starts afresh, and gets nothing meant for the last.
    pub(super) fn note_listener(&mut self, peer: PeerIndex, identity: Identity, listener: Option<&ListenAddress>) {
        let record = &mut self.peers[peer];
        let Some(known) = &mut record.name.well_known else { return };
        let stale_messages = mem::take(&mut known.stale_messages);
        known.retry_until = None;
        if let Some(listener) = listener.filter(|listener| listener.is_same_listener(&known.listener)) {
            known.listener = listener.clone();
        }
        if record.name.identity != identity {
            self.channels.restart(peer, stale_messages);
            let by_identity = &mut self.endpoints[record.endpoint].peers;
            by_identity.remove(&mem::replace(&mut record.name.identity, identity));
            by_identity.insert(identity, peer);
        }
    }

    /// Fails a peer whose listener, `identity`, is known here as another peer. True if so.
    pub(super) fn fail_if_alias(&mut self, adapter: &mut Adapter, peer: PeerIndex, identity: Identity) -> bool {
        let Some(&other) = self.endpoint_of(peer).peers.get(&identity).filter(|other| **other != peer) else {
            return false;
        };
        let cause = format!("the endpoint there is known here as {}; use one of its addresses", self.name(other));
        self.fail(adapter, peer, FailureKind::Unreachable, cause);
        true
    }

    /// Whether to dial again, though nobody listens at the peer's address.
    pub(super) fn awaits_listener(&mut self, now: Duration, peer: PeerIndex) -> bool {
        let Some(known) = &mut self.peers[peer].name.well_known else { return false };
        let channel = &self.channels[peer];
        let is_wanted =
            channel.backlog_len() > known.stale_messages || channel.has_requests() || !self.connect_alls.is_empty();
        is_wanted && now < *known.retry_until.get_or_insert(now + RETRY_FOR)
    }
}
