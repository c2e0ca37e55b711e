//! Failing a peer, and closing an endpoint.

use std::sync::Arc;
use std::time::Duration;

use dapl_core::Close;
use dapl_core::engine::Adapter;

use super::peer::PeerConnection;
use super::{Pool, PoolEvent};
use crate::types::{EndpointId, Error, FailureKind, PeerFailure, PeerIndex};
use crate::wire::Control;

impl Pool {
    /// Logs what happened to a peer, ends its connection, and fails everything that waits on it.
    pub fn fail(&mut self, adapter: &mut Adapter, peer: PeerIndex, kind: FailureKind, cause: impl Into<String>) {
        let failure = self.peers[peer].failure(kind, cause);
        // A failed call says the same, so only what may otherwise pass unseen is worth a warning.
        let may_pass_unseen = matches!(kind, FailureKind::Broken | FailureKind::MessagesLost | FailureKind::Faulty)
            || self.channels[peer].has_queued_messages();
        if may_pass_unseen {
            tracing::warn!("{failure}");
        } else {
            tracing::debug!("{failure}");
        }
        self.tear_down(adapter, peer, failure);
    }

    /// As [`fail`](Self::fail), without the log. Only a broken connection leaves the peer a chance of another.
    pub(super) fn tear_down(&mut self, adapter: &mut Adapter, peer: PeerIndex, failure: Arc<PeerFailure>) {
        self.reset(adapter, peer, &Error::Peer(Arc::clone(&failure)));
        let (record, channel) = (&mut self.peers[peer], &mut self.channels[peer]);
        record.last_failure = Some(Arc::clone(&failure));
        let owes_messages = channel.backlog_len() > 0;
        let can_reconnect = failure.kind == FailureKind::Broken && (record.can_be_dialled() || !owes_messages);
        let wants_reconnect = can_reconnect && record.can_be_dialled() && (owes_messages || record.watchers > 0);
        if !can_reconnect {
            channel.discard_backlog();
        }
        match &mut record.name.well_known {
            // Another endpoint may come to its address, so it never fails for good.
            Some(well_known) => well_known.connection_ended(channel.backlog_len()),
            None if !can_reconnect => self.set_connection(peer, PeerConnection::Failed(Arc::clone(&failure))),
            None => {}
        }
        if wants_reconnect {
            self.dial_after(adapter, peer, Duration::ZERO);
        }
        self.events.push_back(PoolEvent::PeerFailed(self.channels[peer].endpoint(), failure));
    }

    /// Frees a peer's connection, and fails its channel's transfers.
    fn reset(&mut self, adapter: &mut Adapter, peer: PeerIndex, error: &Error) {
        self.free_connection(adapter, peer);
        let record = &mut self.peers[peer];
        record.dial_at = None;
        record.was_recycled = false;
        record.outage = None;
        record.home = None;
        record.is_closing = false;
        record.closing_frame = None;
        record.keys.count_reset();
        self.channels.reset(peer, error);
    }

    /// The peer has sent `Closing`.
    pub fn peer_is_closing(&mut self, peer: PeerIndex) {
        self.peers[peer].is_closing = true;
    }

    /// One side has begun to disconnect gracefully.
    pub fn begin_draining(&mut self, peer: PeerIndex) {
        if let PeerConnection::Open(ep) | PeerConnection::RecycleProposed(ep) = self.peers[peer].connection {
            self.set_connection(peer, PeerConnection::Draining(ep));
        }
    }

    /// Takes the next step in closing an endpoint's connections. True once all have ended.
    pub fn drain(&mut self, adapter: &mut Adapter, endpoint: EndpointId) -> bool {
        self.cancel_connect_alls(endpoint);
        let mut all_ended = true;
        for peer in self.peers_of(endpoint) {
            all_ended &= self.drain_peer(adapter, peer);
        }
        all_ended
    }

    fn drain_peer(&mut self, adapter: &mut Adapter, peer: PeerIndex) -> bool {
        let (record, channel) = (&self.peers[peer], &mut self.channels[peer]);
        // Only a new connection can tell whether a broken one lost what was reported sent.
        let is_in_doubt = record.has_broken() && channel.has_promised() && record.can_be_dialled();
        match record.connection {
            // Once either side has disconnected nothing can be sent again, so the peer must have everything first.
            PeerConnection::Open(_) if channel.is_idle() && record.closing_frame.is_none() && channel.can_resume() => {
                let frame = self.channels.send_control_for_receipt(adapter, peer, Control::Closing);
                self.peers[peer].closing_frame = Some(frame);
            }
            PeerConnection::Open(_) if record.closing_frame.is_some_and(|frame| !channel.has_receipt_for(frame)) => {}
            PeerConnection::Open(ep) if channel.is_idle() => {
                // It fails only for an endpoint that was never connected.
                let _ = adapter.disconnect(ep, Close::Graceful);
                self.begin_draining(peer);
            }
            PeerConnection::Open(_) => {
                channel.overdraw_credits();
                self.channels.flush(adapter, peer);
            }
            PeerConnection::Idle | PeerConnection::Dialing(_) if record.outage.is_some() => {}
            PeerConnection::Idle if is_in_doubt && record.dial_at.is_none() => self.dial(adapter, peer),
            PeerConnection::Idle | PeerConnection::Dialing(_) => return channel.is_idle() && !is_in_doubt,
            PeerConnection::Failed(_) | PeerConnection::Loopback => return true,
            // A peer that has been accepted may be sending already, and is owed a goodbye.
            PeerConnection::Accepting(_)
            | PeerConnection::RecycleProposed(_)
            | PeerConnection::Recycling(_)
            | PeerConnection::Draining(_) => {}
        }
        false
    }

    /// Ends an endpoint's connections at once. Handle the events that follow, then [remove](Self::remove_endpoint) it.
    pub fn abort_endpoint(&mut self, adapter: &mut Adapter, endpoint: EndpointId) -> Result<(), Error> {
        adapter.unlisten(self.endpoint(endpoint)?.psp);
        self.cancel_connect_alls(endpoint);
        for peer in self.peers_of(endpoint) {
            let (record, channel) = (&self.peers[peer], &self.channels[peer]);
            let lacks_receipt = record.closing_frame.is_some() || record.outage.is_some();
            let is_unfinished = channel.has_unfinished_messages() || channel.has_requests() || lacks_receipt;
            if is_unfinished || matches!(record.connection, PeerConnection::Draining(_)) {
                tracing::warn!("closed before {} had taken all that was sent to it", record.name);
            }
            let failure = record.failure(FailureKind::Closed, "this endpoint has closed");
            self.reset(adapter, peer, &Error::Closed);
            // Whatever handles the events must not connect again.
            self.set_connection(peer, PeerConnection::Failed(failure));
        }
        self.leave_host_segment(adapter, endpoint);
        Ok(())
    }

    pub fn remove_endpoint(&mut self, endpoint: EndpointId) {
        for peer in self.peers_of(endpoint) {
            if let Some(host) = self.host_index(peer) {
                self.hosts[host].peers.retain(|its| *its != peer);
            }
            self.peers.remove(peer);
            self.channels.remove(peer);
        }
        self.endpoints.remove(endpoint.index as usize);
    }

    fn peers_of(&self, endpoint: EndpointId) -> Vec<PeerIndex> {
        let handles = self.peers.iter().map(|record| record.handle);
        handles.filter(|peer| peer.serial == endpoint.serial).map(|peer| peer.index).collect()
    }
}
