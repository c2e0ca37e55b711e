//! When to ask for a connection: on first use, after a delay, or only to learn whether a peer lives.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use dapl_core::engine::Adapter;

use super::Pool;
use super::peer::PeerConnection;
use crate::types::{Error, FailureKind, Peer, PeerIndex};
use crate::wire::Introduction;

/// How long a dial waits for the connection that crossed it, or for a queue pair.
pub(super) const REDIAL_AFTER: Duration = Duration::from_millis(20);
/// How long something waits for a peer before a connection is made only to learn whether that peer lives.
pub(super) const WATCH_AFTER: Duration = Duration::from_secs(1);
/// So many handshakes at once are a burst.
const BURST: usize = 4;
/// The longest that a dial is postponed, since a stopped peer can keep a burst from ending.
const LONGEST_POSTPONEMENT: Duration = Duration::from_millis(250);

/// Dials that wait. An entry counts only while its peer's `dial_at` still agrees with it.
#[derive(Default)]
pub(super) struct DialQueue {
    by_time: BinaryHeap<Reverse<(Duration, PeerIndex)>>,
    /// Those that also go ahead as soon as the present burst of handshakes is over.
    postponed: Vec<PeerIndex>,
}

impl Pool {
    /// Something waits to be sent: connects now or soon, unless a connection exists or is being made.
    ///
    /// In an all-to-all both sides of each pair would dial, and half of the handshakes would be wasted. So during a
    /// burst an endpoint lets the peers behind it in the circle of identities dial first.
    pub fn connect_on_use(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        // An outage keeps its own times.
        let record = &self.peers[peer];
        if !record.connection.is_idle() || record.outage.is_some() || self.connect_in_host_segment(adapter, peer) {
            return;
        }
        let record = &self.peers[peer];
        let is_behind = record.name.identity.is_behind(self.endpoint_of(peer).identity);
        if adapter.handshakes() < BURST || !is_behind || record.name.well_known.is_some() {
            self.dial(adapter, peer);
        } else if self.dial_within(adapter, peer, LONGEST_POSTPONEMENT) {
            self.dials.postponed.push(peer);
        }
    }

    /// Something waits to hear from a peer. Only a connection shows a death, so this makes sure that one is made.
    /// It fails if the death is known already.
    #[cold]
    pub fn ensure_watched(&mut self, adapter: &mut Adapter, peer: PeerIndex) -> Result<(), Error> {
        let record = &self.peers[peer];
        record.check_reachable()?;
        if record.connection.is_idle() && record.dial_at.is_none() {
            let is_suspect = record.last_failure.is_some() && !record.was_recycled;
            if is_suspect { self.dial(adapter, peer) } else { self.dial_after(adapter, peer, WATCH_AFTER) }
        }
        Ok(())
    }

    /// Keeps a connection to `peer` until as many calls of [`unwatch`](Self::unwatch).
    pub fn watch(&mut self, adapter: &mut Adapter, peer: Peer) -> Result<(), Error> {
        let peer = self.check(peer)?;
        self.ensure_watched(adapter, peer)?;
        let record = &mut self.peers[peer];
        record.watchers = record.watchers.saturating_add(1);
        Ok(())
    }

    pub fn unwatch(&mut self, peer: Peer) {
        if let Ok(peer) = self.check(peer) {
            let record = &mut self.peers[peer];
            record.watchers = record.watchers.saturating_sub(1);
        }
    }

    /// Asks an idle peer for a connection.
    pub(super) fn dial(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        if self.connect_in_host_segment(adapter, peer) {
            return;
        }
        if !self.peers[peer].can_be_dialled() && self.await_redial(adapter, peer) {
            return;
        }
        let record = &self.peers[peer];
        let Some(address) = &record.name.address else {
            let not_inserted = || record.failure(FailureKind::Broken, "its address is not inserted here");
            return self.tear_down(adapter, peer, record.last_failure.clone().unwrap_or_else(not_inserted));
        };
        let mut target = address.target();
        let introduction = match self.introduction(adapter, peer) {
            Ok(introduction) => introduction,
            Err(error) => return self.fail(adapter, peer, FailureKind::Unreachable, error.to_string()),
        };
        if introduction.well_known.is_some() && adapter.request_room(&target) < Introduction::WELL_KNOWN_LEN {
            target.address = target.address.without_verbs();
        }
        if adapter.should_delay_connect(&target) {
            self.dial_within(adapter, peer, REDIAL_AFTER);
            return;
        }
        let mut private_data = introduction.encode();
        private_data.truncate(adapter.request_room(&target));
        let ep = self.create_ep(adapter, peer);
        self.set_connection(peer, PeerConnection::Dialing(ep));
        self.peers[peer].dial_at = None;
        let begun = match self.peers[peer].outage.as_ref().and_then(|outage| outage.path()) {
            Some(path) => adapter.connect_along(ep, target, path, &private_data, None),
            None => adapter.connect(ep, target, &private_data, None),
        };
        if let Err(error) = begun {
            self.dial_failed(adapter, peer, false, error.to_string());
        }
    }

    pub(super) fn dial_after(&mut self, adapter: &mut Adapter, peer: PeerIndex, delay: Duration) {
        let time = adapter.now() + delay;
        self.peers[peer].dial_at = Some(time);
        self.dials.by_time.push(Reverse((time, peer)));
        adapter.wake_at(time);
    }

    /// As `dial_after`, unless a dial is due sooner. True if none was.
    fn dial_within(&mut self, adapter: &mut Adapter, peer: PeerIndex, delay: Duration) -> bool {
        let is_sooner = self.peers[peer].dial_at.is_none_or(|time| time > adapter.now() + delay);
        if is_sooner {
            self.dial_after(adapter, peer, delay);
        }
        is_sooner
    }

    /// Makes the dials whose time has come.
    pub(super) fn dial_due_peers(&mut self, adapter: &mut Adapter) {
        let now = adapter.now();
        while let Some(&Reverse((time, peer))) = self.dials.by_time.peek()
            && time <= now
        {
            self.dials.by_time.pop();
            if self.peers.get(peer).is_some_and(|record| record.dial_at == Some(time)) {
                self.peers[peer].dial_at = None;
                if self.peers[peer].connection.is_idle() {
                    self.dial(adapter, peer);
                }
            }
        }
    }

    /// Once a burst is over, dials the peers that were left to dial first and have not.
    #[inline]
    pub(super) fn dial_postponed(&mut self, adapter: &mut Adapter) {
        if self.dials.postponed.is_empty() || adapter.handshakes() > 0 {
            return;
        }
        for peer in std::mem::take(&mut self.dials.postponed) {
            if self.peers.get(peer).is_some_and(|record| record.connection.is_idle() && record.dial_at.is_some()) {
                self.dial(adapter, peer);
            }
        }
    }
}
