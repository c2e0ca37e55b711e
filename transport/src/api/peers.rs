//! Connecting to peers ahead of use, and querying their state.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::operation::Operation;
use super::{Endpoint, Request};
use crate::{Error, Peer, PeerFailure, PeerInfo};

/// The failures that `next_failure` has yet to give. Only the latest of each peer is kept, which bounds their number.
#[derive(Default)]
pub(super) struct Failures {
    order: VecDeque<Peer>,
    latest: HashMap<Peer, Arc<PeerFailure>>,
}

impl Failures {
    pub fn push(&mut self, failure: &Arc<PeerFailure>) {
        if self.latest.insert(failure.peer, Arc::clone(failure)).is_none() {
            self.order.push_back(failure.peer);
        }
    }

    fn pop(&mut self) -> Option<Arc<PeerFailure>> {
        self.latest.remove(&self.order.pop_front()?)
    }
}

impl Endpoint {
    /// Connects to all of `peers`, a few at a time and in an order that spreads a whole job's dials over its listeners.
    /// The peers need not make the same call.
    ///
    /// # Errors
    ///
    /// [`Error::Unconnected`] names those that failed, or were not connected within `timeout`, and why. The others are
    /// connected all the same.
    pub fn connect_all(&self, peers: &[Peer], timeout: Duration) -> Result<(), Error> {
        self.start_connect_all(peers, timeout).wait().0
    }

    /// Starts to [connect to all](Self::connect_all) of `peers`. The request's buffer is empty.
    pub fn start_connect_all(&self, peers: &[Peer], timeout: Duration) -> Request<'_, ()> {
        Request::keeping(self, Default::default(), || {
            Operation::post(self, |access, slot_id| access.connect_all(self.id, peers, timeout, slot_id))
        })
    }

    /// The state of the connection to `peer`, and its counters.
    pub fn peer_info(&self, peer: Peer) -> Result<PeerInfo, Error> {
        self.domain.with(|access| access.peer_info(peer))
    }

    /// Keeps a connection to `peer`, made after a second if nothing else makes one, so that its death reaches
    /// [`next_failure`](Self::next_failure) without traffic. It fails if the peer has already.
    pub fn watch(&self, peer: Peer) -> Result<(), Error> {
        self.domain.with(|access| access.watch(peer))
    }

    /// Undoes one [`watch`](Self::watch).
    pub fn unwatch(&self, peer: Peer) {
        self.domain.with(|access| access.unwatch(peer));
    }

    /// The next peer to have failed or closed, with its latest failure. Waits up to `timeout` for one:
    /// [`Duration::ZERO`] only looks, and [`Duration::MAX`] waits for ever.
    pub fn next_failure(&self, timeout: Duration) -> Option<Arc<PeerFailure>> {
        self.poll_or_wait(timeout, |access| Ok(access.sink().failures.pop())).ok()?
    }
}
