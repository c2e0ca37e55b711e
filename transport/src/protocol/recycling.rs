//! Closing idle connections when descriptors run short, to be opened again on demand.
//!
//! A side with nothing under way says `Rest`, and holds back whatever comes after. The other says `Stay` if it has
//! anything under way, and otherwise `Rest` too. Both then disconnect gracefully, so nothing is lost or overtaken.

use std::cmp::Reverse;
use std::time::Duration;

use dapl_core::Close;
use dapl_core::engine::{Adapter, Buffer};

use super::Protocol;
use super::credits::Credits;
use super::peer::Tie;
use super::wire::{Header, Kind};
use crate::Label;
use crate::raw::Sink;

/// So many connections are put to rest at a time, at most so often.
const BATCH: usize = 8;
const PERIOD: Duration = Duration::from_millis(4);

/// Tells the connections that are least in use, at no cost to messages.
#[derive(Clone, Copy, Default)]
pub(super) struct Idleness {
    /// The low bits of the count of messages and one-sided requests at the last look.
    messages: u16,
    /// The looks since that changed.
    looks: u8,
}

impl<S: Sink> Protocol<S> {
    /// Proposes a rest to the peers that have been idle longest.
    #[cold]
    pub(super) fn recycle(&mut self, adapter: &mut Adapter) {
        let now = adapter.now();
        if now < self.next_recycling {
            return;
        }
        self.next_recycling = now + PERIOD;
        let mut idle = Vec::new();
        for (index, peer) in self.peers.iter_mut().filter(|(_, peer)| peer.open_ep().is_some()) {
            let (before, (asked, served)) = (peer.idleness, peer.requests());
            let messages =
                [peer.counts.sent, peer.counts.received, asked, served].into_iter().fold(0, u64::wrapping_add) as u16;
            let looks = if before.messages == messages { before.looks.saturating_add(1) } else { 0 };
            peer.idleness = Idleness { messages, looks };
            idle.push((peer.watchers > 0, Reverse(looks), index as u32));
        }
        idle.sort_unstable();
        let restful = idle.into_iter().map(|(.., index)| index).filter(|&index| self.can_rest(index));
        for index in restful.take(BATCH).collect::<Vec<_>>() {
            let peer = &mut self.peers[index as usize];
            peer.signal(adapter, Kind::Rest, None);
            peer.tie = peer.open_ep().map_or(Tie::Idle, Tie::Pausing);
        }
    }

    /// A peer that cannot be dialled keeps its connection once this side has had a use for it.
    fn can_rest(&self, index: u32) -> bool {
        let peer = &self.peers[index as usize];
        let is_of_use = || peer.counts.sent > 0 || peer.requests().0 > 0 || self.is_awaited(index);
        peer.is_quiet() && (peer.name.address.is_some() || !is_of_use())
    }

    /// Whether anything would want to know of the peer's death.
    fn is_awaited(&self, index: u32) -> bool {
        let peer = &self.peers[index as usize];
        let mut receives = self.endpoints[peer.endpoint].inbox.receives();
        peer.watchers > 0
            || self.awaits_piece_from(index)
            || receives.any(|(_, pattern, _)| pattern.source == Some(index))
    }

    #[cold]
    pub(super) fn asked_to_rest(&mut self, adapter: &mut Adapter, index: u32) {
        let can_rest = self.can_rest(index);
        let peer = &mut self.peers[index as usize];
        let ep = match peer.tie {
            Tie::Pausing(ep) => ep,
            Tie::Open(ep) if can_rest => {
                peer.signal(adapter, Kind::Rest, None);
                ep
            }
            // The news that the connection is open may still be on its way here, and the peer waits for an answer.
            Tie::Open(ep) | Tie::Dialing(ep) | Tie::Accepting(ep) => {
                let stay = Header { kind: Kind::Stay, credits: 0, ticket: None, label: Label::untagged() };
                return adapter.inject(ep, stay.encode(), &Buffer::empty());
            }
            _ => return,
        };
        peer.tie = Tie::Resting(ep);
        // It fails only for an endpoint that was never connected.
        let _ = adapter.disconnect(ep, Close::Graceful);
    }

    #[cold]
    pub(super) fn asked_to_stay(&mut self, adapter: &mut Adapter, index: u32) {
        let peer = &mut self.peers[index as usize];
        if let Tie::Pausing(ep) = peer.tie {
            (peer.tie, peer.idleness.looks) = (Tie::Open(ep), 0);
            self.send_backlog(adapter, index);
        }
    }

    /// The connection has ended, as both sides agreed.
    pub(super) fn rested(&mut self, adapter: &mut Adapter, index: u32) {
        let peer = &mut self.peers[index as usize];
        // Only a peer that broke the agreement leaves transfers behind.
        if peer.operations > 0 || peer.landing.is_some() || peer.has_one_sided_landing() {
            return self.fail(adapter, index, crate::FailureKind::Broken, "it disconnected in mid-transfer");
        }
        peer.tie.ep().into_iter().for_each(|ep| adapter.free_ep(ep));
        (peer.tie, peer.credits, peer.has_rested) = (Tie::Idle, Credits::FRESH, true);
        if !peer.is_quiet() {
            self.dial(adapter, index);
        } else if self.is_awaited(index) {
            self.dial_to_watch(adapter, index);
        }
    }
}
