//! The steps by which endpoints come to share a host's segment.

use hawser_transport::raw::WakeAddress;
use hawser_transport::{Address, Endpoint, Error};

pub fn prepare(endpoint: &Endpoint) -> WakeAddress {
    endpoint.raw_parts().0.with(|access| access.prepare_for_host_segment()).unwrap()
}

pub fn offer(first: &Endpoint, members: &[WakeAddress]) {
    first.raw_parts().0.with(|access| access.offer_host_segment(members)).unwrap();
}

/// `addresses` are the members', one after another.
pub fn join(endpoint: &Endpoint, addresses: &[u8]) -> Result<(), Error> {
    let insert = |bytes| endpoint.insert(&Address::from_bytes(bytes).unwrap()).unwrap();
    let members: Vec<_> = addresses.chunks(Address::LEN).map(insert).collect();
    let (domain, id) = endpoint.raw_parts();
    domain.with(|access| access.join_host_segment(id, &members))
}
