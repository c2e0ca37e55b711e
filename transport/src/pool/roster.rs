//! The job that an endpoint belongs to, which gives its peers their ranks.

use std::sync::Arc;

use dapl_core::settings::identity;
use foldhash::HashMap;

use super::Pool;
use crate::types::{EndpointId, Error, Peer};

impl Pool {
    /// Has errors and the log name the `members` by rank. `hosts` has their hosts' names, or is empty. Gives the
    /// endpoint's own rank.
    pub fn set_ranks(&mut self, endpoint: EndpointId, members: &[Peer], hosts: &[&str]) -> Result<u32, Error> {
        let mut names = HashMap::<&str, Arc<String>>::default();
        let mut own = None;
        for (rank, &member) in (0..).zip(members) {
            let peer = self.check_in(endpoint, member)?;
            if self.is_loopback(peer) {
                own = Some(rank);
            }
            let name = &mut self.peers[peer].name;
            name.rank = Some(rank);
            if let (None, Some(&host)) = (&name.process, hosts.get(rank as usize)) {
                name.process = Some(Arc::clone(names.entry(host).or_insert_with(|| Arc::new(host.into()))));
            }
        }
        let own = own.ok_or(Error::InvalidArgument("a job's members must include the endpoint itself"))?;
        identity::set_rank(own);
        Ok(own)
    }
}
