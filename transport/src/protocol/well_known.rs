//! Peers at well-known addresses. Such a peer is a place, at which one endpoint after another may listen.

use std::time::Duration;

use dapl_core::engine::Adapter;

use super::Protocol;
use super::introduction::Tenancy;
use super::peer::{Counts, Tie};
use crate::FailureKind;
use crate::address::{Identity, Place};
use crate::raw::Sink;

/// How long a refused dial is repeated, in case the listener is only late.
const PATIENCE: Duration = Duration::from_secs(3);

/// What is kept of a peer at a well-known address, besides what is kept of any.
pub(super) struct Lodging {
    /// The fullest form of it that has been seen.
    pub place: Place,
    /// How many messages at the front of the backlog were meant for the endpoint whose connection broke.
    pub leftovers: usize,
    /// When to stop repeating a refused dial.
    pub patient_until: Option<Duration>,
    /// The messages sent to, and received from, earlier endpoints there.
    pub earlier: (u64, u64),
}

impl<S: Sink> Protocol<S> {
    /// The peer at `place`, under whichever form of it that peer was first known.
    pub(super) fn peer_at(&mut self, endpoint: usize, place: &Place) -> u32 {
        let local = &self.endpoints[endpoint];
        if local.place().is_some_and(|own| own.is(place)) {
            return self.peer_named(endpoint, local.identity);
        }
        let is_there =
            |&index: &u32| self.peers[index as usize].name.lodging.as_ref().is_some_and(|at| at.place.is(place));
        if let Some(index) = local.lodgers.get(&place.port).into_iter().flatten().copied().find(is_there) {
            return index;
        }
        let index = self.add_peer(endpoint, Identity::UNKNOWN, Tie::Idle);
        let lodging = Lodging { place: place.clone(), leftovers: 0, patient_until: None, earlier: (0, 0) };
        self.peers[index as usize].name.lodging = Some(Box::new(lodging));
        self.endpoints[endpoint].lodgers.entry(place.port).or_default().push(index);
        index
    }

    /// What an introduction to this peer must say of well-known addresses.
    pub(super) fn tenancy(&self, index: u32) -> Option<Tenancy> {
        let peer = &self.peers[index as usize];
        let place = self.endpoints[peer.endpoint].place();
        (place.is_some() || peer.name.lodging.is_some())
            .then(|| Tenancy { about: peer.name.identity.0 as u64, place: place.cloned() })
    }

    /// Notes which endpoint is at a peer's place. A new one starts afresh, and gets nothing meant for the last.
    pub(super) fn meet(&mut self, index: u32, identity: Identity, place: Option<&Place>) {
        let peer = &mut self.peers[index as usize];
        let Some(lodging) = &mut peer.name.lodging else { return };
        let leftovers = std::mem::take(&mut lodging.leftovers);
        lodging.patient_until = None;
        if let Some(place) = place.filter(|place| place.is(&lodging.place)) {
            lodging.place = place.clone();
        }
        if peer.name.identity != identity {
            lodging.earlier =
                (lodging.earlier.0.wrapping_add(peer.counts.sent), lodging.earlier.1 + peer.counts.received);
            (peer.counts, peer.pulls) = (Counts::default(), Counts::default());
            peer.backlog_cost -= peer.backlog.drain(..leftovers).map(|message| message.backlog_cost()).sum::<u32>();
            let known = &mut self.endpoints[peer.endpoint].peers;
            known.remove(&std::mem::replace(&mut peer.name.identity, identity));
            known.insert(identity, index);
        }
    }

    /// Fails a peer whose listener, `identity`, is another peer already. True if so.
    pub(super) fn fail_if_alias(&mut self, adapter: &mut Adapter, index: u32, identity: Identity) -> bool {
        let known = self.endpoints[self.peers[index as usize].endpoint].peers.get(&identity);
        let Some(&other) = known.filter(|other| **other != index) else { return false };
        let other = &self.peers[other as usize].name;
        let cause = format!("the endpoint there is known here as peer {other}; use one of its addresses");
        self.fail(adapter, index, FailureKind::Unreachable, cause);
        true
    }

    /// Whether to dial again, though nobody listens at the peer's address.
    pub(super) fn awaits_listener(&mut self, now: Duration, index: u32) -> bool {
        let peer = &mut self.peers[index as usize];
        let has_other_work = peer.has_one_sided_work() || peer.pieces.as_ref().is_some_and(|pieces| !pieces.is_quiet());
        peer.name.lodging.as_mut().is_some_and(|lodging| {
            let is_wanted = peer.backlog.len() > lodging.leftovers || has_other_work || !self.meshes.is_empty();
            is_wanted && now < *lodging.patient_until.get_or_insert(now + PATIENCE)
        })
    }
}
