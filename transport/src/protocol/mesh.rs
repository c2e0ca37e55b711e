//! Connecting to many peers at once.
//!
//! The endpoints of a job stand in a ring, in the order of their identities. Each dials the half that follows it,
//! nearest first, so that every listener has about as many callers as any other and no two dials cross. It then
//! dials whichever of the other half have not dialled it.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dapl_core::engine::Adapter;

use super::Protocol;
use super::peer::Tie;
use crate::raw::{EndpointId, Sink};
use crate::{Error, FailureKind, Peer, PeerFailure};

/// The dials that one call has under way.
const WINDOW: usize = 16;
/// A dial that takes longer leaves the window, so that a few silent hosts do not hold up the rest.
const SLOW: Duration = Duration::from_millis(500);

/// Who waits for such a call.
pub(crate) enum Caller<C> {
    Sink(C),
    Thread(Arc<OnceLock<Result<(), Error>>>),
}

/// One call that connects to many peers.
pub(super) struct Mesh<C> {
    endpoint: usize,
    caller: Caller<C>,
    timeout: Duration,
    deadline: Duration,
    waiting: VecDeque<u32>,
    /// With the time at which each counts as slow, so the earliest first.
    dialled: Vec<(u32, Duration)>,
    failures: Vec<Arc<PeerFailure>>,
    /// The latest timer that was asked for.
    alarm: Duration,
}

impl<C> Caller<C> {
    fn tell(self, sink: &mut impl Sink<Context = C>, result: Result<(), Error>) {
        match self {
            Self::Sink(context) => sink.sent(context, result),
            Self::Thread(outcome) => _ = outcome.set(result),
        }
    }
}

impl<S: Sink> Protocol<S> {
    pub fn connect_all(
        &mut self,
        adapter: &mut Adapter,
        id: EndpointId,
        peers: &[Peer],
        timeout: Duration,
        caller: Caller<S::Context>,
    ) -> Result<(), Error> {
        let me = self.endpoint(id)?.identity;
        let mut ring = Vec::with_capacity(peers.len());
        for &peer in peers {
            let identity = self.peer(peer).ok().filter(|_| peer.serial == id.serial).map(|peer| peer.name.identity);
            ring.push((identity.ok_or(Error::UnknownPeer)?, peer.index));
        }
        ring.sort_unstable_by_key(|&(identity, index)| (identity < me, identity, index));
        ring.dedup();
        let mut failures = Vec::new();
        ring.retain(|&(identity, index)| match self.peers[index as usize].check_reachable() {
            Err(Error::Peer(failure)) => {
                // One that has closed was quicker to finish.
                failures.extend((failure.kind != FailureKind::Closed).then_some(failure));
                false
            }
            _ => identity != me,
        });
        // The nearest behind are the first to dial this endpoint.
        let half = ring.len().div_ceil(2);
        ring[half..].reverse();
        self.meshes.push(Mesh {
            endpoint: id.index as usize,
            caller,
            timeout,
            deadline: adapter.now().saturating_add(timeout),
            waiting: ring.into_iter().map(|(_, index)| index).collect(),
            dialled: Vec::new(),
            failures,
            alarm: Duration::ZERO,
        });
        self.advance_meshes(adapter);
        Ok(())
    }

    /// Carries the calls on, after connections have changed or time has passed.
    #[cold]
    pub(super) fn advance_meshes(&mut self, adapter: &mut Adapter) {
        for mut mesh in std::mem::take(&mut self.meshes) {
            if !self.advance(adapter, &mut mesh) {
                self.meshes.push(mesh);
            } else if mesh.failures.is_empty() {
                mesh.caller.tell(&mut self.sink, Ok(()));
            } else {
                mesh.failures.sort_by_key(|failure| failure.peer.index);
                mesh.caller.tell(&mut self.sink, Err(Error::Unconnected(mesh.failures.into())));
            }
        }
    }

    pub(super) fn cancel_meshes(&mut self, endpoint: usize) {
        for mesh in self.meshes.extract_if(.., |mesh| mesh.endpoint == endpoint) {
            mesh.caller.tell(&mut self.sink, Err(Error::Closed));
        }
    }

    /// True once every peer is connected or has failed.
    fn advance(&mut self, adapter: &mut Adapter, mesh: &mut Mesh<S::Context>) -> bool {
        let now = adapter.now();
        mesh.dialled.retain(|&(index, _)| !self.pursue(adapter, index, &mut mesh.failures));
        if mesh.deadline <= now {
            self.give_up(mesh);
            return true;
        }
        let slow = mesh.dialled.partition_point(|&(_, slow_at)| slow_at <= now);
        while mesh.dialled.len() - slow < WINDOW
            && let Some(index) = mesh.waiting.pop_front()
        {
            let peer = &self.peers[index as usize];
            if matches!(peer.tie, Tie::Idle) && !peer.has_rested && peer.name.address.is_some() {
                self.dial(adapter, index);
            }
            if !self.pursue(adapter, index, &mut mesh.failures) {
                mesh.dialled.push((index, now + SLOW));
            }
        }
        if mesh.dialled.is_empty() {
            return true;
        }
        if mesh.alarm <= now {
            mesh.alarm = mesh.deadline.min(now + SLOW);
            adapter.wake_at(mesh.alarm);
        }
        false
    }

    /// True once a peer that was dialled has been connected, or its failure is in `failures`.
    fn pursue(&mut self, adapter: &mut Adapter, index: u32, failures: &mut Vec<Arc<PeerFailure>>) -> bool {
        let peer = &self.peers[index as usize];
        match (&peer.tie, &peer.last_failure) {
            _ if peer.has_connected() => return true,
            (Tie::Myself, _) => return true,
            (Tie::Dialing(_) | Tie::Accepting(_), _) => {}
            (Tie::Idle, _) if peer.dial_at.is_some() => {}
            // It connected, and was quicker to finish.
            (_, Some(failure)) if failure.kind == FailureKind::Closed => return true,
            (_, Some(failure)) if !peer.has_broken() || peer.check_reachable().is_err() => {
                failures.push(Arc::clone(failure));
                return true;
            }
            _ => self.dial_after(adapter, index, Duration::ZERO),
        }
        false
    }

    /// The deadline is the caller's alone: a peer that is only slow may still connect.
    fn give_up(&mut self, mesh: &mut Mesh<S::Context>) {
        let timeout = mesh.timeout;
        let dialled = mesh.dialled.iter().map(|&(index, _)| (index, "its process is stopped, or its host silent"));
        for (index, why) in dialled.chain(mesh.waiting.iter().map(|&index| (index, "its turn had not come"))) {
            let peer = &self.peers[index as usize];
            match &peer.tie {
                _ if peer.has_connected() => {}
                Tie::Failed(failure) if failure.kind == FailureKind::Closed => {}
                Tie::Failed(failure) => mesh.failures.push(Arc::clone(failure)),
                _ => mesh
                    .failures
                    .push(peer.failure(FailureKind::Unreachable, format!("no connection in {timeout:?}: {why}"))),
            }
        }
    }
}
