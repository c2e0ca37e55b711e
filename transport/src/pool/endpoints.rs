//! Opening endpoints, learning their peers, and telling callers about both.

use std::sync::atomic::{AtomicU32, Ordering};

use dapl_core::LinkKind;
use dapl_core::engine::{Adapter, EpId, PspId};
use dapl_core::settings::identity;
use foldhash::HashMap;

use super::Pool;
use super::peer::PeerConnection;
use crate::types::{Address, EndpointId, Error, Identity, ListenAddress, Peer, PeerIndex, PeerInfo};

/// Unique in the process, so that one endpoint's handles are refused by every other.
static NEXT_SERIAL: AtomicU32 = AtomicU32::new(1);

pub(super) struct LocalEndpoint {
    pub serial: u32,
    pub address: Address,
    pub identity: Identity,
    /// That of rank 0 of its job, or else unknown.
    pub job: Identity,
    /// How this process is described to peers.
    pub process: String,
    host_name: String,
    pub psp: PspId,
    pub peers: HashMap<Identity, PeerIndex>,
    /// The peers at well-known addresses, by port.
    pub well_known_peers: HashMap<u16, Vec<PeerIndex>>,
}

impl LocalEndpoint {
    /// How another process of this host would describe itself.
    pub fn describe_process(&self, pid: u32) -> String {
        identity::describe_process(&self.host_name, pid)
    }

    /// Where it listens, if that is a well-known address.
    pub fn well_known_listener(&self) -> Option<&ListenAddress> {
        self.address.socket_addr().map(|_| self.address.listener())
    }
}

impl Pool {
    pub fn open_endpoint(&mut self, adapter: &mut Adapter) -> Result<EndpointId, Error> {
        let secret = adapter.new_secret()?;
        let (psp, port) = adapter.listen(None, Some(secret), self.endpoints.vacant_key() as u64)?;
        Ok(self.add_endpoint(psp, Address::new(adapter.address().clone(), port, secret), Identity::of(secret)))
    }

    pub fn open_endpoint_at(&mut self, adapter: &mut Adapter, at: &Address) -> Result<EndpointId, Error> {
        let wanted = at.socket_addr().ok_or(Error::InvalidArgument("only a well-known address can be listened at"))?;
        let ip = Some(wanted.ip()).filter(|ip| !ip.is_unspecified());
        let port = Some(wanted.port()).filter(|port| *port != 0);
        let identity = Identity::of(adapter.new_secret()?);
        let (psp, port) = adapter.listen_at(ip, port, at.target().secret, self.endpoints.vacant_key() as u64)?;
        let adapter = ip.map_or_else(|| adapter.address().clone(), |ip| adapter.address().narrowed_to(ip));
        Ok(self.add_endpoint(psp, at.moved_to(ListenAddress { adapter, port }), identity))
    }

    fn add_endpoint(&mut self, psp: PspId, address: Address, identity: Identity) -> EndpointId {
        let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
        let host_name = identity::host_name();
        let process = identity::describe_process(&host_name, std::process::id());
        tracing::debug!("listening at {address}");
        let index = self.endpoints.insert(LocalEndpoint {
            serial,
            address,
            identity,
            job: Identity::UNKNOWN,
            process,
            host_name,
            psp,
            peers: HashMap::default(),
            well_known_peers: HashMap::default(),
        });
        EndpointId { index: index as u32, serial }
    }

    pub(super) fn endpoint(&self, id: EndpointId) -> Result<&LocalEndpoint, Error> {
        self.endpoints.get(id.index as usize).filter(|endpoint| endpoint.serial == id.serial).ok_or(Error::Closed)
    }

    pub fn open_endpoints(&self) -> Vec<EndpointId> {
        let id =
            |(index, endpoint): (usize, &LocalEndpoint)| EndpointId { index: index as u32, serial: endpoint.serial };
        self.endpoints.iter().map(id).collect()
    }

    pub fn address(&self, id: EndpointId) -> Result<&Address, Error> {
        Ok(&self.endpoint(id)?.address)
    }

    /// The peer at `address`, which is added if it is new.
    pub fn insert(&mut self, adapter: &Adapter, id: EndpointId, address: &Address) -> Result<Peer, Error> {
        self.endpoint(id)?;
        let ListenAddress { adapter: theirs, port } = address.listener();
        let address = address.moved_to(ListenAddress { adapter: adapter.address().locate(theirs), port: *port });
        let peer = match address.identity() {
            Some(identity) => self.peer_named(id.index as usize, identity),
            None => self.peer_at(id.index as usize, address.listener()),
        };
        let record = &mut self.peers[peer];
        // A well-known address may come again with another key, or in a form that reaches further.
        if record.name.address.is_none() || record.name.well_known.is_some() {
            record.name.address = Some(Box::new(address));
        }
        Ok(record.handle)
    }

    pub(super) fn peer_named(&mut self, endpoint: usize, identity: Identity) -> PeerIndex {
        let local = &self.endpoints[endpoint];
        if let Some(&peer) = local.peers.get(&identity) {
            return peer;
        }
        let connection = if identity == local.identity { PeerConnection::Loopback } else { PeerConnection::Idle };
        let peer = self.add_peer(endpoint, identity, connection);
        self.endpoints[endpoint].peers.insert(identity, peer);
        peer
    }

    pub(super) fn add_peer(&mut self, endpoint: usize, identity: Identity, connection: PeerConnection) -> PeerIndex {
        let serial = self.endpoints[endpoint].serial;
        let peer = self.peers.add(endpoint, serial, identity, connection);
        self.channels.add(peer, EndpointId { index: endpoint as u32, serial });
        peer.index
    }

    /// Checks a caller's handle, which may be stale or made up.
    #[inline]
    pub fn check(&self, peer: Peer) -> Result<PeerIndex, Error> {
        match self.peers.get(peer.index) {
            Some(record) if record.handle == peer => Ok(peer.index),
            _ => Err(Error::UnknownPeer),
        }
    }

    /// As [`check`](Self::check), for a peer that must be one of `endpoint`'s.
    #[inline]
    pub fn check_in(&self, endpoint: EndpointId, peer: Peer) -> Result<PeerIndex, Error> {
        if peer.serial == endpoint.serial { self.check(peer) } else { Err(Error::UnknownPeer) }
    }

    /// Fails if nothing can ever be sent to the peer.
    pub fn check_reachable(&self, peer: PeerIndex) -> Result<(), Error> {
        self.peers[peer].check_reachable()
    }

    /// Whether the peer is its endpoint itself.
    #[inline]
    pub fn is_loopback(&self, peer: PeerIndex) -> bool {
        matches!(self.peers[peer].connection, PeerConnection::Loopback)
    }

    /// Whether it has a connection in any state.
    pub fn has_connection(&self, peer: PeerIndex) -> bool {
        self.peers[peer].connection.ep().is_some()
    }

    pub fn open_ep(&self, peer: PeerIndex) -> Option<EpId> {
        self.peers[peer].connection.open_ep()
    }

    /// How errors speak of the peer.
    pub fn name(&self, peer: PeerIndex) -> String {
        self.peers[peer].name.to_string()
    }

    /// `None` for a peer that has connected but is not inserted.
    pub fn address_of(&self, peer: PeerIndex) -> Option<&Address> {
        self.peers[peer].name.address.as_deref()
    }

    pub fn link(&self, adapter: &Adapter, peer: Peer) -> Option<LinkKind> {
        adapter.ep_link(self.open_ep(self.check(peer).ok()?)?)
    }

    pub fn peer_info(&self, adapter: &Adapter, peer: Peer) -> Result<PeerInfo, Error> {
        let record = &self.peers[self.check(peer)?];
        let (sent, received) = self.channels[peer.index].traffic();
        let (breaks, resent_frames) = self.channels[peer.index].recoveries();
        Ok(PeerInfo {
            breaks,
            failovers: record.failovers.into(),
            resent_frames,
            state: record.connection.for_users(),
            link: record.link,
            link_reason: record.link.map(|link| record.explain_link(adapter, link)),
            rdma_path: record.connection.open_ep().and_then(|ep| adapter.rdma_path(ep)),
            sent,
            received,
            failure: record.last_failure.clone(),
        })
    }
}
