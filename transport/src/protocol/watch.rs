//! Noticing the death of a peer without traffic. Only a connection shows it, so a watched peer is given one.

use std::time::Duration;

use dapl_core::engine::Adapter;

use super::Protocol;
use super::peer::Tie;
use crate::raw::Sink;
use crate::{Error, Peer};

/// How long to wait before connecting for that alone.
const WATCH_AFTER: Duration = Duration::from_secs(1);

impl<S: Sink> Protocol<S> {
    /// Keeps a connection to `peer` until as many calls of [`unwatch`](Self::unwatch).
    pub fn watch(&mut self, adapter: &mut Adapter, peer: Peer) -> Result<(), Error> {
        self.peer(peer)?;
        self.look_after(adapter, peer.index)?;
        let watchers = &mut self.peers[peer.index as usize].watchers;
        *watchers = watchers.saturating_add(1);
        Ok(())
    }

    pub fn unwatch(&mut self, peer: Peer) {
        if let Ok(peer) = self.peer(peer) {
            peer.watchers = peer.watchers.saturating_sub(1);
        }
    }

    /// Something waits for a peer: makes sure of learning if it is dead. Fails if that is known.
    #[cold]
    pub(super) fn look_after(&mut self, adapter: &mut Adapter, index: u32) -> Result<(), Error> {
        let peer = &self.peers[index as usize];
        peer.check_reachable()?;
        if matches!(peer.tie, Tie::Idle) && peer.dial_at.is_none() {
            let suspect = peer.last_failure.is_some() && !peer.has_rested;
            if suspect { self.dial(adapter, index) } else { self.dial_to_watch(adapter, index) }
        }
        Ok(())
    }

    pub(super) fn dial_to_watch(&mut self, adapter: &mut Adapter, index: u32) {
        self.dial_after(adapter, index, WATCH_AFTER);
    }
}
