//! The job that an endpoint belongs to, which gives its peers their ranks.

use std::sync::Arc;

use dapl_core::settings::identity;
use foldhash::HashMap;

use super::Pool;
use super::peer::PeerConnection;
use crate::types::{Address, EndpointId, Error, FailureKind, Identity, Peer, PeerIndex};

impl Pool {
    /// Has errors and the log name the `members` by rank. `hosts` has their hosts' names, or is empty. Gives the
    /// endpoint's own rank.
    pub fn set_ranks(&mut self, endpoint: EndpointId, members: &[Peer], hosts: &[&str]) -> Result<u32, Error> {
        let (own_host, own_adapter) = (identity::host_name(), self.address(endpoint)?.listener().adapter.clone());
        let mut names = HashMap::<&str, Arc<String>>::default();
        let mut own = None;
        for (rank, &member) in (0..).zip(members) {
            let peer = self.check_in(endpoint, member)?;
            if self.is_loopback(peer) {
                own = Some(rank);
            }
            let is_here = |address: &Address| address.listener().adapter.shares_host_with(&own_adapter);
            let host = hosts.get(rank as usize).copied();
            let host = host.or(self.address_of(peer).is_some_and(is_here).then_some(own_host.as_str()));
            let name = &mut self.peers[peer].name;
            name.rank = Some(rank);
            if let (None, Some(host)) = (&name.process, host) {
                name.process = Some(Arc::clone(names.entry(host).or_insert_with(|| Arc::new(host.into()))));
            }
        }
        let own = own.ok_or(Error::InvalidArgument("a job's members must include the endpoint itself"))?;
        identity::set_rank(own);
        self.endpoints[endpoint.index as usize].job = self.identity_of(members[0].index);
        Ok(own)
    }

    pub fn rank_of(&self, peer: PeerIndex) -> Option<u32> {
        self.peers[peer].name.rank
    }

    pub fn identity_of(&self, peer: PeerIndex) -> Identity {
        self.peers[peer].name.identity
    }

    /// A peer's host, by name or else by address, and its pid if it has ever connected.
    pub fn whereabouts(&self, peer: PeerIndex) -> (String, Option<u32>) {
        let by_address = || self.address_of(peer).map(|address| address.listener().adapter.to_string());
        let known = self.peers[peer].name.process.as_ref().map(|process| identity::parse_process(process));
        known.map_or_else(|| (by_address().unwrap_or_default(), None), |(host, pid)| (host.into(), pid))
    }

    /// Every peer, and how it has failed if that is for good.
    pub fn fates(&self) -> impl Iterator<Item = (PeerIndex, Option<FailureKind>)> {
        self.peers.iter().map(|record| match &record.connection {
            PeerConnection::Failed(failure) => (record.handle.index, Some(failure.kind)),
            _ => (record.handle.index, None),
        })
    }
}
