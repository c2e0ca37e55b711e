//! Closing idle connections when descriptors run short. They are opened again on demand.
//!
//! A side with nothing under way sends `Recycle`, and queues whatever comes after. The other answers `KeepOpen` if it
//! has anything under way, and otherwise `Recycle` too. Both then disconnect gracefully, so nothing is lost or overtaken.
//!
//! Methods that take `is_awaited` ask it whether a receive or a collective waits to hear from a peer.

use std::cmp::Reverse;
use std::time::Duration;

use dapl_core::Close;
use dapl_core::engine::Adapter;

use super::peer::PeerConnection;
use super::{Pool, PoolEvent};
use crate::types::{FailureKind, PeerIndex};
use crate::wire::Control;

/// So many connections are recycled at a time, at most so often.
const BATCH: usize = 8;
const PERIOD: Duration = Duration::from_millis(4);

/// How long a connection has been unused. It is sampled only during a shortage, so it costs messages nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Idleness {
    /// The low bits of the channel's activity at the last sample.
    activity: u16,
    /// The samples since that changed.
    samples: u8,
}

impl Pool {
    /// Proposes to recycle the connections that have been idle longest.
    #[cold]
    pub fn recycle_idle(&mut self, adapter: &mut Adapter, is_awaited: &dyn Fn(PeerIndex) -> bool) {
        let now = adapter.now();
        if now < self.next_recycling {
            return;
        }
        self.next_recycling = now + PERIOD;
        self.close_idle_rails(adapter);
        let mut candidates = Vec::new();
        for record in self.peers.iter_mut() {
            let Some(ep) = record.connection.open_ep().filter(|&ep| !adapter.is_in_host_segment(ep)) else { continue };
            let activity = self.channels[record.handle.index].activity() as u16;
            let samples =
                if record.idleness.activity == activity { record.idleness.samples.saturating_add(1) } else { 0 };
            record.idleness = Idleness { activity, samples };
            candidates.push((record.watchers > 0, Reverse(samples), record.handle.index, ep));
        }
        candidates.sort_unstable_by_key(|&(is_watched, idleness, peer, _)| (is_watched, idleness, peer));
        let recyclable = candidates.into_iter().filter(|&(_, _, peer, _)| self.can_recycle(peer, is_awaited));
        for (_, _, peer, ep) in recyclable.take(BATCH).collect::<Vec<_>>() {
            self.channels.send_control(adapter, peer, Control::Recycle);
            self.set_connection(peer, PeerConnection::RecycleProposed(ep));
        }
    }

    /// A peer that cannot be dialled keeps its connection once this side has had a use for it.
    fn can_recycle(&self, peer: PeerIndex, is_awaited: &dyn Fn(PeerIndex) -> bool) -> bool {
        let (record, channel) = (&self.peers[peer], &self.channels[peer]);
        let is_of_use = || channel.has_initiated() || record.watchers > 0 || is_awaited(peer);
        channel.is_idle() && (record.can_be_dialled() || !is_of_use())
    }

    /// The peer has sent `Recycle`.
    #[cold]
    pub fn answer_recycle(&mut self, adapter: &mut Adapter, peer: PeerIndex, is_awaited: &dyn Fn(PeerIndex) -> bool) {
        let ep = match self.peers[peer].connection {
            PeerConnection::RecycleProposed(ep) => ep,
            PeerConnection::Open(ep) if self.can_recycle(peer, is_awaited) => {
                self.channels.send_control(adapter, peer, Control::Recycle);
                ep
            }
            _ => return self.channels.send_control(adapter, peer, Control::KeepOpen),
        };
        self.set_connection(peer, PeerConnection::Recycling(ep));
        // It fails only for an endpoint that was never connected.
        let _ = adapter.disconnect(ep, Close::Graceful);
    }

    /// The peer has sent `KeepOpen`.
    #[cold]
    pub fn keep_open(&mut self, peer: PeerIndex) {
        if let PeerConnection::RecycleProposed(ep) = self.peers[peer].connection {
            self.set_connection(peer, PeerConnection::Open(ep));
            self.peers[peer].idleness.samples = 0;
            self.channels.opened(peer);
        }
    }

    /// The connection has ended, as both sides agreed.
    pub(super) fn recycled(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        // Only a peer that broke the agreement leaves transfers behind.
        if self.channels[peer].is_transferring() {
            return self.fail(adapter, peer, FailureKind::Broken, "it disconnected in mid-transfer");
        }
        self.free_connection(adapter, peer);
        self.channels[peer].recycled();
        self.peers[peer].was_recycled = true;
        if self.channels[peer].is_idle() {
            self.events.push_back(PoolEvent::Recycled(peer));
        } else {
            self.dial(adapter, peer);
        }
    }

    /// Keeps watching a peer whose connection was recycled, if anything would want to know of its death.
    pub fn watch_recycled(&mut self, adapter: &mut Adapter, peer: PeerIndex, is_awaited: bool) {
        if is_awaited || self.peers[peer].watchers > 0 {
            self.dial_after(adapter, peer, super::dial::WATCH_AFTER);
        }
    }
}
