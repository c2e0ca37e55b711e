//! The ends of things: of a peer's connection, and of an endpoint.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use dapl_core::Close;
use dapl_core::engine::{Adapter, Buffer};

use super::credits::Credits;
use super::inbox::StoredBody;
use super::peer::Tie;
use super::wire::Kind;
use super::{Protocol, Work};
use crate::raw::{EndpointId, Sink};
use crate::{Error, FailureKind, PeerFailure};

impl<S: Sink> Protocol<S> {
    /// Logs what happened to a peer, and tears its connection down.
    pub(super) fn fail(&mut self, adapter: &mut Adapter, index: u32, kind: FailureKind, cause: impl Into<String>) {
        let peer = &self.peers[index as usize];
        let (failure, me) = (peer.failure(kind, cause), &self.endpoints[peer.endpoint].process);
        // A failed call says the same, so only what may otherwise pass unseen is worth a warning.
        let news = matches!(kind, FailureKind::Broken | FailureKind::MessagesLost | FailureKind::Faulty)
            || !peer.backlog.is_empty();
        if news {
            tracing::warn!("{me}: {failure}")
        } else {
            tracing::debug!("{me}: {failure}")
        }
        self.tear_down(adapter, index, failure);
    }

    /// Ends everything that waits on a peer with `failure`.
    pub(super) fn tear_down(&mut self, adapter: &mut Adapter, index: u32, failure: Arc<PeerFailure>) {
        let error = Error::Peer(Arc::clone(&failure));
        self.abandon(adapter, index, &error);
        let peer = &mut self.peers[index as usize];
        peer.last_failure = Some(Arc::clone(&failure));
        // What is left of the backlog was injected, so it counts as sent: it goes on the next connection, if any.
        let owes = !peer.backlog.is_empty();
        let can_redial = peer.name.address.is_some();
        if failure.kind != FailureKind::Broken || (owes && !can_redial) {
            (peer.backlog, peer.backlog_cost) = Default::default();
            if peer.name.lodging.is_none() {
                peer.tie = Tie::Failed(Arc::clone(&failure));
            } else if owes {
                // Another endpoint may come to its address, but this one must never carry on past the gap.
                peer.counts.promised = u64::MAX;
            }
        }
        if let Some(lodging) = &mut peer.name.lodging {
            (lodging.leftovers, lodging.patient_until) = (peer.backlog.len(), None);
        }
        let id = EndpointId { index: peer.endpoint as u32, serial: peer.handle.serial };
        if failure.kind == FailureKind::Broken && can_redial && (owes || peer.watchers > 0) {
            self.dial_after(adapter, index, Duration::ZERO);
        }
        self.fail_receives(id.index as usize, &error, |pattern| pattern.source == Some(index));
        self.sink.peer_failed(id, &failure);
    }

    /// Frees a peer's connection, and fails the transfers that needed it.
    fn abandon(&mut self, adapter: &mut Adapter, index: u32, error: &Error) {
        let peer = &mut self.peers[index as usize];
        if let Some(ep) = mem::replace(&mut peer.tie, Tie::Idle).ep() {
            adapter.free_ep(ep);
        }
        peer.generation = peer.generation.wrapping_add(1);
        (peer.credits, peer.dial_at, peer.has_rested) = (Credits::FRESH, None, false);
        let (endpoint, landing) = (peer.endpoint, peer.landing.take());

        let mine = self.operations.iter().filter(|(_, operation)| operation.peer == index).map(|(cookie, _)| cookie);
        for cookie in mine.take(mem::take(&mut peer.operations)).collect::<Vec<_>>() {
            match self.operations.remove(cookie).work {
                Work::Send(sending) => self.sink.sent(sending.context, Err(error.clone())),
                Work::Pull { delivery: Some(delivery), .. } => self.finish(endpoint, &delivery, Err(error.clone())),
                Work::Pull { delivery: None, .. } | Work::Piece(None) => {}
                Work::Piece(Some(run)) => self.abandon_piece(run, index, error),
                Work::OneSided(transfer) => self.abandon_transfer(transfer, error),
            }
        }
        if let Some(delivery) = landing.and_then(|landing| landing.delivery) {
            self.finish(endpoint, &delivery, Err(error.clone()));
        }
        self.abandon_one_sided(index, error);
        self.abandon_pieces(adapter, index, error);
        self.fail_backlog(index, error);
    }

    /// Carries the closing of an endpoint on, and says whether all its connections have ended.
    pub fn drain(&mut self, adapter: &mut Adapter, id: EndpointId) -> bool {
        if self.endpoint(id).is_err() {
            return true;
        }
        self.fail_receives(id.index as usize, &Error::Closed, |_| true);
        self.cancel_meshes(id.index as usize);
        self.close_groups(adapter, id);
        self.do_chores(adapter);
        let unfinished = self.peers_of(id).into_iter().filter(|index| !self.drain_peer(adapter, *index as u32)).count();
        if unfinished > 0 {
            self.drop_early_messages(adapter, id.index as usize);
        }
        unfinished == 0
    }

    /// No receive will take them now. Their senders may be waiting for that, and this endpoint for those senders.
    fn drop_early_messages(&mut self, adapter: &mut Adapter, endpoint: usize) {
        while let Some(mut stored) = self.endpoints[endpoint].inbox.take_any() {
            let peer = &mut self.peers[stored.arrival.source.index as usize];
            match &mut stored.body {
                StoredBody::Short(_) | StoredBody::Copied(_) => {}
                StoredBody::Offered { generation, ticket, wants_ack, .. }
                    if *generation == peer.generation && peer.answering_ep().is_some() =>
                {
                    *wants_ack = false;
                    peer.signal(adapter, Kind::Decline, Some(*ticket));
                }
                StoredBody::Offered { .. } => continue,
                StoredBody::Own(_, context) => {
                    self.sink.sent(*context, Err(Error::Closed));
                    continue;
                }
            }
            self.consume(endpoint, stored, Buffer::empty(), None);
        }
        self.do_chores(adapter);
    }

    fn peers_of(&self, id: EndpointId) -> Vec<usize> {
        self.peers.iter().filter(|(_, peer)| peer.handle.serial == id.serial).map(|(index, _)| index).collect()
    }

    fn drain_peer(&mut self, adapter: &mut Adapter, index: u32) -> bool {
        let peer = &mut self.peers[index as usize];
        // Only a new connection can tell whether a broken one lost what was reported sent.
        let in_doubt = peer.has_broken() && peer.counts.promised > 0 && peer.name.address.is_some();
        let quiet = peer.is_quiet();
        match peer.tie {
            Tie::Open(ep) if quiet => {
                // It fails only for an endpoint that was never connected.
                let _ = adapter.disconnect(ep, Close::Graceful);
                peer.begin_draining();
            }
            Tie::Open(_) => {
                peer.credits.overdraw();
                self.send_backlog(adapter, index);
            }
            Tie::Idle if in_doubt && peer.dial_at.is_none() => self.dial(adapter, index),
            Tie::Idle | Tie::Dialing(_) => return quiet && !in_doubt,
            Tie::Failed(_) | Tie::Myself => return true,
            // A peer that has been accepted may be sending already, and is owed a goodbye.
            Tie::Accepting(_) | Tie::Pausing(_) | Tie::Resting(_) | Tie::Draining(_) => {}
        }
        false
    }

    /// Frees an endpoint at once, failing whatever is unfinished.
    pub fn free_endpoint(&mut self, adapter: &mut Adapter, id: EndpointId) -> Result<(), Error> {
        adapter.unlisten(self.endpoint(id)?.psp);
        self.cancel_meshes(id.index as usize);
        self.close_groups(adapter, id);
        for index in self.peers_of(id) {
            let peer = &self.peers[index];
            if !peer.backlog.is_empty() || peer.operations > 0 || matches!(peer.tie, Tie::Draining(_)) {
                let me = &self.endpoints[peer.endpoint].process;
                tracing::warn!("{me}: closed before peer {} had taken all that was sent to it", peer.name);
            }
            self.abandon(adapter, index as u32, &Error::Closed);
            self.peers.remove(index);
        }
        self.forget_groups(adapter, id);
        self.fail_receives(id.index as usize, &Error::Closed, |_| true);
        for context in self.endpoints.remove(id.index as usize).inbox.waiting_senders() {
            self.sink.sent(context, Err(Error::Closed));
        }
        Ok(())
    }
}
