//! Peers that are members of the host's segment. The first connection to one takes no handshake.

use dapl_core::engine::Adapter;

use super::Pool;
use crate::types::{EndpointId, Error, Peer, PeerIndex};

/// The members of the host's segment, which one endpoint of a domain may have joined.
pub(super) struct HostPeers {
    endpoint: EndpointId,
    by_place: Box<[PeerIndex]>,
}

impl Pool {
    /// Joins the segment that has been offered to `members`, of which `endpoint` is one.
    pub fn join_host_segment(
        &mut self,
        adapter: &mut Adapter,
        endpoint: EndpointId,
        members: &[Peer],
    ) -> Result<(), Error> {
        let by_place: Box<[_]> = members.iter().map(|&peer| self.check_in(endpoint, peer)).collect::<Result<_, _>>()?;
        // The segment's connections begin with no introduction, so there must be nothing to tell.
        let is_new = |&peer: &PeerIndex| {
            let record = &self.peers[peer];
            record.link.is_none() && record.connection.ep().is_none() && self.well_known_part(peer).is_none()
        };
        let place = by_place.iter().position(|&peer| self.is_loopback(peer)).filter(|_| by_place.iter().all(is_new));
        let unfit = "a host's segment is for an endpoint and peers that have not connected, at no well-known address";
        adapter.join_host_segment(place.ok_or(Error::InvalidArgument(unfit))?, members.len())?;
        self.host = Some(HostPeers { endpoint, by_place });
        Ok(())
    }

    pub(super) fn leave_host_segment(&mut self, adapter: &mut Adapter, endpoint: EndpointId) {
        if self.host.take_if(|host| host.endpoint == endpoint).is_some() {
            adapter.leave_host_segment();
        }
    }

    /// Opens the connection to an idle peer at once, if the segment has one for it. True if so.
    pub(super) fn connect_in_host_segment(&mut self, adapter: &mut Adapter, peer: PeerIndex) -> bool {
        let place = self.host.as_ref().and_then(|host| host.by_place.iter().position(|member| *member == peer));
        let is_idle = self.peers[peer].connection.is_idle();
        let connect = |place| adapter.connect_member(place, peer.to_context());
        let Some((ep, pid)) = place.filter(|_| is_idle).and_then(connect) else { return false };
        self.peers[peer].name.process = Some(self.endpoint_of(peer).describe_process(pid).into());
        self.open(adapter, peer, ep);
        true
    }

    /// The member at `place` has opened its side of a connection.
    pub fn answer_member(&mut self, adapter: &mut Adapter, place: usize) {
        let peer = self.host.as_ref().and_then(|host| host.by_place.get(place).copied());
        if !peer.is_some_and(|peer| self.connect_in_host_segment(adapter, peer)) {
            adapter.decline_member(place);
        }
    }
}
