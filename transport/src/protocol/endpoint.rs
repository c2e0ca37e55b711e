//! Opening an endpoint, and learning its peers.

use std::sync::atomic::{AtomicU32, Ordering};

use dapl_core::LinkKind;
use dapl_core::engine::{Adapter, PspId};
use foldhash::HashMap;

use super::Protocol;
use super::inbox::Inbox;
use super::peer::{PeerState, Tie};
use crate::address::Identity;
use crate::raw::{EndpointId, Sink};
use crate::{Address, Error, Peer};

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
}

impl<S: Sink> Protocol<S> {
    pub fn open_endpoint(&mut self, adapter: &mut Adapter) -> Result<EndpointId, Error> {
        let secret = adapter.new_secret()?;
        let slot = self.endpoints.vacant_entry();
        let id = EndpointId { index: slot.key() as u32, serial: NEXT_SERIAL.fetch_add(1, Ordering::Relaxed) };
        let (psp, port) = adapter.listen(None, Some(secret), id.index.into())?;
        let address = Address::new(adapter.address().clone(), port, secret);
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let process = format!("process {} on {}", std::process::id(), host.trim());
        tracing::debug!("{process} listens at {address}");
        let (inbox, peers) = Default::default();
        slot.insert(Endpoint { serial: id.serial, inbox, identity: address.identity(), address, process, psp, peers });
        Ok(id)
    }

    pub fn address(&mut self, id: EndpointId) -> Result<Address, Error> {
        Ok(self.endpoint(id)?.address.clone())
    }

    pub fn insert(&mut self, id: EndpointId, address: &Address) -> Result<Peer, Error> {
        self.endpoint(id)?;
        let index = self.peer_named(id.index as usize, address.identity());
        let peer = &mut self.peers[index as usize];
        peer.name.address.get_or_insert_with(|| Box::new(address.clone()));
        Ok(peer.handle)
    }

    pub fn link(&mut self, adapter: &Adapter, peer: Peer) -> Option<LinkKind> {
        adapter.ep_link(self.peer(peer).ok()?.open_ep()?)
    }

    pub fn open_endpoints(&self) -> Vec<EndpointId> {
        self.endpoints
            .iter()
            .map(|(index, endpoint)| EndpointId { index: index as u32, serial: endpoint.serial })
            .collect()
    }

    pub(super) fn peer_named(&mut self, index: usize, identity: Identity) -> u32 {
        let endpoint = &mut self.endpoints[index];
        *endpoint.peers.entry(identity).or_insert_with(|| {
            let handle = Peer { index: self.peers.vacant_key() as u32, serial: endpoint.serial };
            let tie = if identity == endpoint.identity { Tie::Myself } else { Tie::Idle };
            self.peers.insert(PeerState::new(handle, index, identity, tie)) as u32
        })
    }
}
