//! The owner's side of a region's grants: when it is pinned, and which peers may reach it by RDMA.

use dapl_core::engine::{Adapter, Buffer, EpId};
use dapl_core::{RemoteBuffer, Rights};
use foldhash::HashMap;

use crate::channel::{Channel, Channels};
use crate::types::{Counted, PeerIndex};
use crate::wire::Control;

pub(super) struct Granted {
    /// What a grant allows: the region's rights, less what its owner counts.
    rights: Rights,
    state: State,
    /// The adapter's key for the region, from its first grant on.
    registered: Option<u32>,
    /// A grant ends with the connection that it was given on, but for the writes that a break leaves in doubt.
    holders: HashMap<PeerIndex, EpId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// A region that is made for one transfer is not worth pinning, so its first use earns no grant.
    Unused,
    Granting,
    Unpinnable,
    /// No peer gets a new grant.
    Revoking {
        serial: u32,
    },
}

impl Granted {
    pub fn new(allowed: Rights, counted: Counted) -> Self {
        let rights = Rights { read: allowed.read && !counted.reads, write: allowed.write && !counted.writes };
        Self { rights, state: State::Unused, registered: None, holders: HashMap::default() }
    }

    pub fn rights(&self) -> Rights {
        self.rights
    }

    /// Notes a put or a get that came as a request. True if its peer is now to be given a grant.
    pub fn note_request(&mut self, channel: &Channel, needs: Rights) -> bool {
        let Some(ep) = channel.ep().filter(|_| self.rights.include(needs)) else { return false };
        match self.state {
            State::Unused => {
                self.state = State::Granting;
                false
            }
            State::Granting => self.holders.insert(channel.peer().index, ep) != Some(ep),
            State::Unpinnable | State::Revoking { .. } => false,
        }
    }

    /// Where a new holder's device finds the region, unless it cannot be pinned, and what that device may do.
    pub fn pin(&mut self, adapter: &mut Adapter, peer: PeerIndex, memory: Buffer) -> Option<(RemoteBuffer, Rights)> {
        let ep = self.holders.get(&peer).copied().filter(|&ep| adapter.ep_link(ep).is_some())?;
        self.registered = self.registered.or_else(|| adapter.register_unpinned(memory, self.rights).ok());
        let remote = self.registered.and_then(|key| adapter.grant_region(ep, key));
        if remote.is_none() {
            self.holders.remove(&peer);
            self.state = State::Unpinnable;
        }
        // If a break could leave a write in doubt for good, puts stay requests.
        Some((remote?, Rights { write: self.rights.write && adapter.can_place_writes(ep), ..self.rights }))
    }

    /// Asks the holders to give their grants back, unless they have been asked.
    pub fn revoke(&mut self, adapter: &mut Adapter, channels: &mut Channels, key: u64, serial: u32) {
        if matches!(self.state, State::Revoking { .. }) {
            return;
        }
        self.state = State::Revoking { serial };
        for (&peer, &ep) in &self.holders {
            if channels[peer].ep() == Some(ep) || channels[peer].may_rewrite() {
                channels.send_control(adapter, peer, Control::Revoke { key, serial });
            }
        }
    }

    pub fn released(&mut self, peer: PeerIndex, serial: u32) {
        // Otherwise it answers an earlier revocation, which gave up waiting, and the peer may hold a newer grant.
        if self.state == (State::Revoking { serial }) {
            self.holders.remove(&peer);
        }
    }

    pub fn is_pinned(&self) -> bool {
        self.registered.is_some()
    }

    /// Whether a peer may still use its grant.
    pub fn is_held(&self, adapter: &Adapter, channels: &Channels) -> bool {
        self.holders.iter().any(|(&peer, &ep)| adapter.ep_state(ep).is_some() || channels[peer].may_rewrite())
    }

    pub fn has_holder(&self, peer: PeerIndex) -> bool {
        self.holders.contains_key(&peer)
    }

    /// Ends a revocation. A holder that has not answered loses its connection if it uses its grant again.
    pub fn unpin(&mut self, adapter: &mut Adapter) {
        self.holders.clear();
        self.state = State::Unused;
        if let Some(key) = self.registered.take() {
            adapter.deregister(key);
        }
    }
}

#[test]
fn a_release_counts_only_for_the_revocation_that_it_answers() {
    let (peer, rights) = (PeerIndex(3), Rights { read: true, write: true });
    let holders = [(peer, EpId::default())].into_iter().collect();
    let mut granted = Granted { rights, state: State::Revoking { serial: 2 }, registered: None, holders };
    granted.released(peer, 1);
    assert!(granted.holders.contains_key(&peer));
    granted.released(peer, 2);
    assert!(granted.holders.is_empty());
}
