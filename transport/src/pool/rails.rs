//! When to open the rails that a channel stripes over, and when to close them.

use std::collections::BTreeMap;
use std::time::Duration;

use dapl_core::engine::Adapter;

use super::Pool;
use super::side::Role;
use crate::types::PeerIndex;

/// With more peers at once, their own connections spread over the ports well enough.
const MOST_PEERS: usize = 16;
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How soon a rail that is missing is dialled again.
const MISSING_RAIL_PAUSE: Duration = Duration::from_secs(10);
const IDLE_AFTER: Duration = Duration::from_secs(30);
/// While a body is being striped, its rails are checked this often.
const CHECK_PERIOD: Duration = Duration::from_millis(250);

/// The peers that this side has lately wanted rails to.
#[derive(Default)]
pub(super) struct Rails {
    peers: BTreeMap<PeerIndex, Use>,
    next_check: Option<Duration>,
}

#[derive(Default)]
struct Use {
    latest: Duration,
    next_dial: Duration,
}

impl Rails {
    pub fn forget(&mut self, peer: PeerIndex) {
        self.peers.remove(&peer);
    }

    fn check_by(&mut self, adapter: &mut Adapter, time: Duration) {
        if self.next_check.is_none_or(|planned| planned > time) {
            adapter.wake_at(*self.next_check.insert(time));
        }
    }
}

impl Pool {
    /// A long body is to come from this peer.
    pub fn want_rails(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        let now = adapter.now();
        let has_room = self.rails.peers.len() < MOST_PEERS || self.rails.peers.contains_key(&peer);
        if let Some(ep) = self.open_ep(peer).filter(|_| has_room) {
            self.rails.check_by(adapter, now + CHECK_PERIOD);
            let used = self.rails.peers.entry(peer).or_default();
            used.latest = now;
            if used.next_dial <= now {
                used.next_dial = now + MISSING_RAIL_PAUSE;
                let host = self.host_of(peer).zip(adapter.ep_path(ep));
                for path in host.map(|(host, taken)| host.working_rails(taken)).unwrap_or_default() {
                    if self.sides.of(peer).iter().all(|side| side.role != Role::Rail(path)) {
                        self.dial_side(adapter, peer, Role::Rail(path), Some(DIAL_TIMEOUT));
                    }
                }
            }
        }
        self.fall_back_if_no_rail(peer);
    }

    pub(super) fn fall_back_if_no_rail(&mut self, peer: PeerIndex) {
        if !self.sides.of(peer).iter().any(|side| matches!(side.role, Role::Rail(_))) {
            self.channels.do_without_rails(peer);
        }
    }

    /// If it is time, pings the rails that have stalled and closes those that have long been idle.
    pub(super) fn check_rails(&mut self, adapter: &mut Adapter) {
        let now = adapter.now();
        if self.rails.next_check.take_if(|time| *time <= now).is_none() {
            return;
        }
        self.channels.ping_stalled_rails(adapter);
        let (mut idle, mut next_check) = (Vec::new(), None::<Duration>);
        for (&peer, used) in &mut self.rails.peers {
            let due = if self.channels.is_striping(peer) { now + CHECK_PERIOD } else { used.latest + IDLE_AFTER };
            if due <= now {
                idle.push(peer);
            } else {
                next_check = Some(next_check.map_or(due, |earliest| earliest.min(due)));
            }
        }
        for peer in idle {
            self.close_rails(adapter, peer);
        }
        if let Some(time) = next_check {
            self.rails.check_by(adapter, time);
        }
    }

    /// Descriptors or queue pairs are short, and the channels' own connections need them more.
    pub(super) fn close_idle_rails(&mut self, adapter: &mut Adapter) {
        for side in self.sides.all() {
            let is_in_use = match side.role {
                Role::Rail(_) => self.channels.is_striping(side.id.peer),
                Role::Accepted => self.channels.is_serving(side.id),
                Role::Probe(_) => true,
            };
            if !is_in_use {
                self.close_side(adapter, side.id);
            }
        }
    }

    fn close_rails(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        self.rails.forget(peer);
        for side in self.sides.of(peer).to_vec() {
            if matches!(side.role, Role::Rail(_)) {
                self.close_side(adapter, side.id);
            }
        }
    }
}
