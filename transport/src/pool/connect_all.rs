//! Connecting to many peers at once.
//!
//! The endpoints of a job stand in a circle, in the order of their identities. Each dials the half that follows it,
//! nearest first, so that every listener has about as many callers as any other and no two dials cross. It then
//! dials whichever of the other half have not dialled it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use dapl_core::engine::Adapter;

use super::peer::PeerConnection;
use super::{Pool, PoolEvent};
use crate::types::{EndpointId, Error, FailureKind, Peer, PeerFailure, PeerIndex};

/// The dials that one call has under way.
const MOST_DIALS: usize = 16;
/// A dial that takes longer no longer counts among those, so that a few silent hosts do not hold up the rest.
const SLOW: Duration = Duration::from_millis(500);

/// One call that connects to many peers.
pub(super) struct ConnectAll {
    endpoint: EndpointId,
    /// The caller's number for it.
    number: u32,
    timeout: Duration,
    deadline: Duration,
    waiting: VecDeque<PeerIndex>,
    /// With the time at which each counts as slow, so the earliest first.
    dialled: Vec<(PeerIndex, Duration)>,
    failures: Vec<Arc<PeerFailure>>,
    /// The latest timer that was asked for.
    timer: Duration,
}

impl Pool {
    /// Ends with [`PoolEvent::ConnectedAll`] and `number`, once each peer is connected or has failed, or after `timeout`.
    pub fn connect_all(
        &mut self,
        adapter: &mut Adapter,
        endpoint: EndpointId,
        peers: &[Peer],
        timeout: Duration,
        number: u32,
    ) -> Result<(), Error> {
        let me = self.endpoint(endpoint)?.identity;
        let mut circle = Vec::with_capacity(peers.len());
        for &peer in peers {
            let peer = self.check_in(endpoint, peer)?;
            circle.push((self.peers[peer].name.identity, peer));
        }
        circle.sort_unstable_by_key(|&(identity, peer)| (identity < me, identity, peer));
        circle.dedup();
        let mut failures = Vec::new();
        circle.retain(|&(identity, peer)| match self.check_reachable(peer) {
            Err(Error::Peer(failure)) => {
                // A peer that has closed in good order only finished sooner.
                failures.extend((failure.kind != FailureKind::Closed).then_some(failure));
                false
            }
            _ => identity != me,
        });
        // The nearest behind are the first to dial this endpoint.
        let half = circle.len().div_ceil(2);
        circle[half..].reverse();
        self.connect_alls.push(ConnectAll {
            endpoint,
            number,
            timeout,
            deadline: adapter.now().saturating_add(timeout),
            waiting: circle.into_iter().map(|(_, peer)| peer).collect(),
            dialled: Vec::new(),
            failures,
            timer: Duration::ZERO,
        });
        self.advance_connect_alls(adapter);
        Ok(())
    }

    /// Carries the calls on, after connections have changed or time has passed.
    #[inline]
    pub(super) fn advance_connect_alls(&mut self, adapter: &mut Adapter) {
        if self.connect_alls.is_empty() {
            return;
        }
        for mut call in std::mem::take(&mut self.connect_alls) {
            if !self.advance_call(adapter, &mut call) {
                self.connect_alls.push(call);
                continue;
            }
            call.failures.sort_by_key(|failure| failure.peer.index);
            let result = if call.failures.is_empty() { Ok(()) } else { Err(Error::Unconnected(call.failures.into())) };
            self.events.push_back(PoolEvent::ConnectedAll(call.number, result));
        }
    }

    pub(super) fn cancel_connect_alls(&mut self, endpoint: EndpointId) {
        for call in self.connect_alls.extract_if(.., |call| call.endpoint == endpoint) {
            self.events.push_back(PoolEvent::ConnectedAll(call.number, Err(Error::Closed)));
        }
    }

    /// True once the call has ended.
    #[cold]
    fn advance_call(&mut self, adapter: &mut Adapter, call: &mut ConnectAll) -> bool {
        let now = adapter.now();
        call.dialled.retain(|&(peer, _)| !self.follow_dial(adapter, peer, &mut call.failures));
        if call.deadline <= now {
            self.time_out(call);
            return true;
        }
        let slow = call.dialled.partition_point(|&(_, slow_at)| slow_at <= now);
        while call.dialled.len() - slow < MOST_DIALS
            && let Some(peer) = call.waiting.pop_front()
        {
            let record = &self.peers[peer];
            if record.connection.is_idle() && !record.was_recycled && record.can_be_dialled() {
                self.dial(adapter, peer);
            }
            if !self.follow_dial(adapter, peer, &mut call.failures) {
                call.dialled.push((peer, now + SLOW));
            }
        }
        if call.dialled.is_empty() {
            return true;
        }
        if call.timer <= now {
            call.timer = call.deadline.min(now + SLOW);
            adapter.wake_at(call.timer);
        }
        false
    }

    /// True once the peer has been connected, or its failure is in `failures`. Dials again if the connection broke.
    fn follow_dial(&mut self, adapter: &mut Adapter, peer: PeerIndex, failures: &mut Vec<Arc<PeerFailure>>) -> bool {
        let record = &self.peers[peer];
        match (&record.connection, &record.last_failure) {
            _ if record.has_connected() => return true,
            (PeerConnection::Loopback, _) => return true,
            (PeerConnection::Dialing(_) | PeerConnection::Accepting(_), _) => {}
            (PeerConnection::Idle, _) if record.dial_at.is_some() => {}
            // It connected, and has already closed in good order.
            (_, Some(failure)) if failure.kind == FailureKind::Closed => return true,
            (_, Some(failure)) if !record.has_broken() || record.check_reachable().is_err() => {
                failures.push(Arc::clone(failure));
                return true;
            }
            _ => self.dial_after(adapter, peer, Duration::ZERO),
        }
        false
    }

    /// Lists the peers that are not connected. They are not failed: one that is only slow may still connect.
    fn time_out(&self, call: &mut ConnectAll) {
        let dialled = call.dialled.iter().map(|&(peer, _)| (peer, "its process is stopped, or its host silent"));
        let waiting = call.waiting.iter().map(|&peer| (peer, "its turn had not come"));
        for (peer, why) in dialled.chain(waiting) {
            let record = &self.peers[peer];
            match &record.connection {
                _ if record.has_connected() => {}
                PeerConnection::Failed(failure) if failure.kind == FailureKind::Closed => {}
                PeerConnection::Failed(failure) => call.failures.push(Arc::clone(failure)),
                _ => {
                    let cause = format!("no connection in {:?}: {why}", call.timeout);
                    call.failures.push(record.failure(FailureKind::Unreachable, cause));
                }
            }
        }
    }
}
