//! *Side connections*: those that a pair has besides its channel's, each along one path.
//!
//! A *probe* is closed as soon as it has shown that its path works. A *rail* stays, and carries parts of long bodies.
//! The side that accepts need not know which it is. All end with the channel's connection.

use std::time::Duration;

use dapl_core::ConnectionEvent;
use dapl_core::engine::{Adapter, CrId, EpId, Path};
use foldhash::HashMap;

use super::Pool;
use crate::types::{PeerIndex, SideId};
use crate::wire::{Credentials, Rejection};

/// The most that one peer may have made: more than its rails and probes together.
const MOST_ACCEPTED: usize = 32;

#[derive(Default)]
pub(super) struct Sides {
    by_peer: HashMap<PeerIndex, Vec<Side>>,
    made: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Side {
    pub id: SideId,
    pub ep: EpId,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Probe(Path),
    Rail(Path),
    Accepted,
}

/// What has come of a dial.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Answer {
    /// The peer has answered.
    Reached,
    Unreached,
    /// Its time ran out, as it does for a stopped peer under `cma` and `ucm`.
    TimedOut,
    /// Its host says that nobody listens there.
    Gone(String),
}

impl Sides {
    pub fn of(&self, peer: PeerIndex) -> &[Side] {
        self.by_peer.get(&peer).map_or(&[], Vec::as_slice)
    }

    pub fn all(&self) -> Vec<Side> {
        let mut all: Vec<_> = self.by_peer.values().flatten().copied().collect();
        // So that a simulation replays.
        all.sort_unstable_by_key(|side| side.id.number);
        all
    }

    fn get(&self, id: SideId) -> Option<Side> {
        self.of(id.peer).iter().copied().find(|side| side.id == id)
    }

    fn add(&mut self, adapter: &mut Adapter, peer: PeerIndex, role: Role) -> Side {
        self.made = self.made % SideId::LAST + 1;
        let id = SideId { peer, number: self.made };
        let side = Side { id, ep: adapter.create_ep(id.to_context(), 0), role };
        self.by_peer.entry(peer).or_default().push(side);
        side
    }

    fn remove(&mut self, id: SideId) -> Option<Side> {
        let sides = self.by_peer.get_mut(&id.peer)?;
        let side = sides.remove(sides.iter().position(|side| side.id == id)?);
        if sides.is_empty() {
            self.by_peer.remove(&id.peer);
        }
        Some(side)
    }
}

impl Pool {
    /// Asks a peer for a probe or a rail. False if that could not even begin.
    pub(super) fn dial_side(
        &mut self,
        adapter: &mut Adapter,
        peer: PeerIndex,
        role: Role,
        timeout: Option<Duration>,
    ) -> bool {
        let (Role::Probe(path) | Role::Rail(path), Some(address)) = (role, self.address_of(peer)) else { return false };
        let (target, credentials) = (address.target(), self.credentials(peer).encode());
        let side = self.sides.add(adapter, peer, role);
        let has_begun = adapter.connect_along(side.ep, target, path, &credentials, timeout).is_ok();
        if !has_begun {
            self.free_side(adapter, side.id);
        }
        has_begun
    }

    pub(super) fn answer_side(&mut self, adapter: &mut Adapter, endpoint: usize, cr: CrId, theirs: Credentials) {
        let known = self.endpoints[endpoint].peers.get(&theirs.identity).copied();
        let welcome = known.filter(|&peer| self.holds_key(peer, theirs) && self.sides.of(peer).len() < MOST_ACCEPTED);
        if let Some(peer) = welcome.filter(|_| !adapter.should_delay_accept(cr)) {
            let side = self.sides.add(adapter, peer, Role::Accepted);
            if adapter.accept(cr, side.ep, &self.credentials(peer).encode()).is_ok() {
                return self.channels.serve_rail(side.id, side.ep);
            }
            self.free_side(adapter, side.id);
        }
        // A requester that cannot be told gives up by itself.
        let _ = adapter.reject(cr, &Rejection::GivenUp.encode());
    }

    pub fn side_changed(&mut self, adapter: &mut Adapter, id: SideId, event: ConnectionEvent) {
        let Some(Side { ep, role, .. }) = self.sides.get(id) else { return };
        let is_from_peer =
            |data: &[u8]| Credentials::decode(data).is_some_and(|theirs| self.holds_key(id.peer, theirs));
        let answer = match (event, role) {
            (ConnectionEvent::Established(_), Role::Accepted) => return adapter.watch_path(ep),
            (ConnectionEvent::Established(data), Role::Rail(_)) if is_from_peer(&data) => {
                adapter.watch_path(ep);
                return self.channels.rail_opened(id, ep);
            }
            (ConnectionEvent::Established(_) | ConnectionEvent::PeerRejected(_), _) => Answer::Reached,
            (ConnectionEvent::NonPeerRejected(why), _) => Answer::Gone(why),
            (ConnectionEvent::TimedOut, _) => Answer::TimedOut,
            _ => Answer::Unreached,
        };
        self.close_side(adapter, id);
        if let Role::Probe(path) = role {
            self.probe_ended(adapter, id.peer, path, answer);
        }
    }

    /// Closes one. If that was the peer's last rail, its channel does without.
    pub fn close_side(&mut self, adapter: &mut Adapter, id: SideId) {
        if let Some(Role::Rail(_)) = self.free_side(adapter, id) {
            self.fall_back_if_no_rail(id.peer);
        }
    }

    /// The channel's connection has ended.
    pub(super) fn free_sides(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        self.rails.forget(peer);
        while let Some(side) = self.sides.of(peer).last() {
            self.free_side(adapter, side.id);
        }
        if let Some(host) = self.host_index(peer) {
            self.hosts[host].forget_probes(peer, adapter.now());
            self.plan_path_work(adapter, host);
        }
    }

    fn free_side(&mut self, adapter: &mut Adapter, id: SideId) -> Option<Role> {
        let Side { ep, role, .. } = self.sides.remove(id)?;
        adapter.free_ep(ep);
        match role {
            Role::Rail(_) => self.channels.rail_closed(id),
            Role::Accepted => self.channels.stop_serving(id),
            Role::Probe(_) => {}
        }
        Some(role)
    }

    fn credentials(&self, peer: PeerIndex) -> Credentials {
        Credentials { identity: self.endpoint_of(peer).identity, key: self.peers[peer].keys.own_key() }
    }

    fn holds_key(&self, peer: PeerIndex, theirs: Credentials) -> bool {
        let record = &self.peers[peer];
        record.name.identity == theirs.identity && record.keys.is_their_key(theirs.key)
    }
}
