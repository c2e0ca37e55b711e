//! From an `fi_addr_t` to the transport's peer, and with `FI_SOURCE` back again.

use foldhash::{HashMap, HashSet};
use hawser_transport::{Error, FailureKind, Peer};

use crate::fabric::error::{Errno, Result};
use crate::fabric::handle::{Access, Domain};
use crate::fabric::name;
use crate::fabric::sys::*;

/// The transport's peers for the addresses that one endpoint has used.
#[derive(Default)]
pub struct Peers {
    by_address: Vec<Option<Peer>>,
    /// Kept only for `FI_SOURCE`. An address vector may hold one peer several times.
    addresses: Option<HashMap<Peer, Vec<fi_addr_t>>>,
    /// Those at a well-known address, where another endpoint may take their place.
    servers: HashSet<Peer>,
}

impl Peers {
    pub fn new(names_sources: bool) -> Self {
        Self { addresses: names_sources.then(HashMap::default), ..Self::default() }
    }

    /// The source address in the entry of a message from `peer`.
    #[inline(always)]
    pub fn source(&self, peer: Peer) -> fi_addr_t {
        self.addresses.as_ref().map_or(FI_ADDR_NOTAVAIL, |addresses| look_up(addresses, peer))
    }

    /// The `fi_addr_t` of `peer`, for an error message. It takes linear time.
    pub fn find(&self, peer: Peer) -> Option<usize> {
        self.by_address.iter().position(|known| *known == Some(peer))
    }

    /// Whether `error` says that a peer has closed its endpoint, and nothing can come from its address again.
    pub fn has_left_for_good(&self, error: &Error) -> bool {
        matches!(error, Error::Peer(left) if left.kind == FailureKind::Closed && !self.servers.contains(&left.peer))
    }

    /// Follows the removal of `address` from the address vector.
    pub fn forget(&mut self, address: fi_addr_t) {
        if let Some(peer) = self.by_address.get_mut(address as usize).and_then(Option::take)
            && let Some(addresses) = &mut self.addresses
            && let Some(mut others) = addresses.remove(&peer)
        {
            others.retain(|other| *other != address);
            addresses.extend((!others.is_empty()).then_some((peer, others)));
        }
    }

    fn learn(&mut self, address: fi_addr_t, peer: Peer) {
        self.by_address.resize(self.by_address.len().max(address as usize + 1), None);
        self.by_address[address as usize] = Some(peer);
        if let Some(addresses) = &mut self.addresses {
            addresses.entry(peer).or_default().push(address);
        }
    }
}

#[inline(never)]
fn look_up(addresses: &HashMap<Peer, Vec<fi_addr_t>>, peer: Peer) -> fi_addr_t {
    addresses.get(&peer).and_then(|addresses| addresses.first()).map_or(FI_ADDR_NOTAVAIL, |address| *address)
}

/// The peer at `address` of the enabled endpoint `key`.
#[inline(always)]
pub fn peer(access: &mut Access, key: usize, address: fi_addr_t) -> Result<Peer> {
    match access.sink().endpoints[key].peers.by_address.get(address as usize) {
        Some(&Some(peer)) => Ok(peer),
        _ => resolve(access, key, address),
    }
}

/// The transport learns of a peer on first use, so that a large address vector costs only its addresses.
#[cold]
fn resolve(access: &mut Access, key: usize, index: fi_addr_t) -> Result<Peer> {
    let objects = access.sink();
    let endpoint = &objects.endpoints[key];
    endpoint.check_enabled()?;
    let id = endpoint.id;
    let address = objects.avs[endpoint.vector.ok_or(Errno(FI_ENOAV))?].get(index)?;
    let address = name::with_key(address.clone(), &endpoint.auth_key);
    let peer = access.insert(id, &address)?;
    let peers = &mut access.sink().endpoints[key].peers;
    peers.learn(index, peer);
    peers.servers.extend(address.socket_addr().map(|_| peer));
    Ok(peer)
}

/// With `FI_SOURCE` an entry gives the sender's address, so `addresses` are resolved now and not on first use.
pub fn resolve_sources(access: &mut Access, key: usize, addresses: &[fi_addr_t]) -> Result {
    let endpoint = &access.sink().endpoints[key];
    if endpoint.peers.addresses.is_none() || endpoint.check_enabled().is_err() {
        return Ok(());
    }
    addresses.iter().try_for_each(|&address| peer(access, key, address).map(drop))
}

/// Tells the transport that `addresses` are of the job of the endpoint `key`, so that it may connect them at once.
pub fn wire_up(domain: &Domain, key: usize, addresses: &[fi_addr_t]) -> Result {
    let job = domain.with(|access| {
        let objects = access.sink();
        let endpoint = objects.endpoints.get(key).filter(|endpoint| endpoint.check_enabled().is_ok())?;
        let known = addresses.iter().filter_map(|&index| objects.avs[endpoint.vector?].get(index).ok());
        Some((
            endpoint.id,
            known.map(|address| name::with_key(address.clone(), &endpoint.auth_key)).collect::<Vec<_>>(),
        ))
    });
    let Some((id, addresses)) = job else { return Ok(()) };
    Ok(domain.wire_up(id, &addresses).inspect_err(|error| tracing::error!("HAWSER_CONNECT=all: {error}"))?)
}
