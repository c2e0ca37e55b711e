//! Dialling on first use, when many pairs begin at once.
//!
//! In an all-to-all both sides of each pair would dial, and half of the handshakes would be wasted. So an endpoint that
//! has several under way leaves the peers behind it in the ring of identities to dial first.

use std::time::Duration;

use dapl_core::engine::Adapter;

use super::Protocol;
use super::peer::Tie;
use crate::raw::Sink;

/// So many handshakes are a burst.
const BURST: usize = 4;
/// The longest that a dial waits, since a stopped peer can draw a burst out.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

impl<S: Sink> Protocol<S> {
    /// Connects to an idle peer for which something waits, now or soon.
    pub(super) fn dial_on_use(&mut self, adapter: &mut Adapter, index: u32) {
        let peer = &self.peers[index as usize];
        let is_behind = peer.name.identity.is_behind(self.endpoints[peer.endpoint].identity);
        if adapter.handshakes() < BURST || !is_behind || peer.name.lodging.is_some() {
            self.dial(adapter, index);
        } else if peer.dial_at.is_none_or(|time| time > adapter.now() + LONGEST_WAIT) {
            self.dial_after(adapter, index, LONGEST_WAIT);
            self.deferred.push(index);
        }
    }

    /// Once the burst is over, dials those that have not dialled.
    #[cold]
    pub(super) fn dial_deferred(&mut self, adapter: &mut Adapter) {
        if adapter.handshakes() > 0 {
            return;
        }
        for index in std::mem::take(&mut self.deferred) {
            let peer = self.peers.get(index as usize);
            if peer.is_some_and(|peer| matches!(peer.tie, Tie::Idle) && peer.dial_at.is_some()) {
                self.dial(adapter, index);
            }
        }
    }
}
