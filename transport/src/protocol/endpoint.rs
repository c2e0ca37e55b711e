//! Opening an endpoint, and learning its peers.

use std::sync::atomic::{AtomicU32, Ordering};

use dapl_core::LinkKind;
use dapl_core::engine::{Adapter, PspId};
use foldhash::HashMap;

use super::Protocol;
use super::inbox::Inbox;
use super::peer::{PeerState, Tie};
use crate::address::{Identity, Place};
use crate::raw::{EndpointId, Sink};
use crate::{Address, Error, Peer, PeerInfo, Traffic};

/// Makes the handles of one endpoint worthless to every other in the process.
static NEXT_SERIAL: AtomicU32 = AtomicU32::new(1);

pub(super) struct Endpoint<C> {
    pub serial: u32,
    pub inbox: Inbox<C>,
    pub address: Address,
    pub identity: Identity,
    /// How peers should speak of this process.
    pub process: String,
    pub psp: PspId,
    pub peers: HashMap<Identity, u32>,
    /// The peers at well-known addresses, by port.
    pub lodgers: HashMap<u16, Vec<u32>>,
}

impl<C> Endpoint<C> {
    /// Where it listens, if that is a well-known address.
    pub fn place(&self) -> Option<&Place> {
        self.address.socket_addr().map(|_| self.address.place())
    }
}

impl<S: Sink> Protocol<S> {
    pub fn open_endpoint(&mut self, adapter: &mut Adapter) -> Result<EndpointId, Error> {
        let secret = adapter.new_secret()?;
        let (psp, port) = adapter.listen(None, Some(secret), self.endpoints.vacant_key() as u64)?;
        Ok(self.add_endpoint(psp, Address::new(adapter.address().clone(), port, secret), Identity::of(secret)))
    }

    pub fn open_endpoint_at(&mut self, adapter: &mut Adapter, at: &Address) -> Result<EndpointId, Error> {
        let wanted = at.socket_addr().ok_or(Error::InvalidArgument("only a well-known address can be listened at"))?;
        let (ip, port) =
            (Some(wanted.ip()).filter(|ip| !ip.is_unspecified()), Some(wanted.port()).filter(|port| *port != 0));
        let identity = Identity::of(adapter.new_secret()?);
        let (psp, port) = adapter.listen_at(ip, port, at.target().secret, self.endpoints.vacant_key() as u64)?;
        let adapter = ip.map_or_else(|| adapter.address().clone(), |ip| adapter.address().narrowed_to(ip));
        Ok(self.add_endpoint(psp, at.moved_to(Place { adapter, port }), identity))
    }

    fn add_endpoint(&mut self, psp: PspId, address: Address, identity: Identity) -> EndpointId {
        let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let process = format!("process {} on {}", std::process::id(), host.trim());
        tracing::debug!("{process} listens at {address}");
        let (inbox, peers, lodgers) = Default::default();
        let index = self.endpoints.insert(Endpoint { serial, inbox, identity, address, process, psp, peers, lodgers });
        EndpointId { index: index as u32, serial }
    }

    pub fn address(&mut self, id: EndpointId) -> Result<Address, Error> {
        Ok(self.endpoint(id)?.address.clone())
    }

    pub fn insert(&mut self, adapter: &Adapter, id: EndpointId, address: &Address) -> Result<Peer, Error> {
        self.endpoint(id)?;
        let Place { adapter: theirs, port } = address.place();
        let address = address.moved_to(Place { adapter: adapter.address().locate(theirs), port: *port });
        let index = match address.identity() {
            Some(identity) => self.peer_named(id.index as usize, identity),
            None => self.peer_at(id.index as usize, address.place()),
        };
        let peer = &mut self.peers[index as usize];
        // A well-known address may come again with another key, or in a form that reaches further.
        if peer.name.address.is_none() || peer.name.lodging.is_some() {
            peer.name.address = Some(Box::new(address));
        }
        Ok(peer.handle)
    }

    pub fn link(&mut self, adapter: &Adapter, peer: Peer) -> Option<LinkKind> {
        adapter.ep_link(self.peer(peer).ok()?.open_ep()?)
    }

    pub fn peer_info(&mut self, adapter: &Adapter, handle: Peer) -> Result<PeerInfo, Error> {
        let peer = self.peer(handle)?;
        let state = match peer.tie {
            Tie::Idle => crate::PeerState::Idle,
            Tie::Dialing(_) | Tie::Accepting(_) => crate::PeerState::Connecting,
            Tie::Open(_) | Tie::Pausing(_) | Tie::Myself => crate::PeerState::Connected,
            Tie::Resting(_) | Tie::Draining(_) => crate::PeerState::Closing,
            Tie::Failed(_) => crate::PeerState::Failed,
        };
        let (sent, received) = peer.name.lodging.as_ref().map_or((0, 0), |lodging| lodging.earlier);
        Ok(PeerInfo {
            state,
            link: peer.link,
            link_reason: peer.link.map(|link| peer.explain(adapter, link)),
            sent: Traffic { messages: sent.wrapping_add(peer.counts.sent), bytes: peer.bytes_sent },
            received: Traffic { messages: received + peer.counts.received, bytes: peer.bytes_received },
            failure: peer.last_failure.clone(),
        })
    }

    pub fn open_endpoints(&self) -> Vec<EndpointId> {
        self.endpoints
            .iter()
            .map(|(index, endpoint)| EndpointId { index: index as u32, serial: endpoint.serial })
            .collect()
    }

    pub(super) fn peer_named(&mut self, endpoint: usize, identity: Identity) -> u32 {
        let Endpoint { peers, identity: me, .. } = &self.endpoints[endpoint];
        if let Some(&index) = peers.get(&identity) {
            return index;
        }
        let index = self.add_peer(endpoint, identity, if identity == *me { Tie::Myself } else { Tie::Idle });
        self.endpoints[endpoint].peers.insert(identity, index);
        index
    }

    pub(super) fn add_peer(&mut self, endpoint: usize, identity: Identity, tie: Tie) -> u32 {
        let handle = Peer { index: self.peers.vacant_key() as u32, serial: self.endpoints[endpoint].serial };
        self.peers.insert(PeerState::new(handle, endpoint, identity, tie)) as u32
    }
}
