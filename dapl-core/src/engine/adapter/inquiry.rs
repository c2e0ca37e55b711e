//! What the DAT objects ask of an adapter besides connections and transfers.

use std::net::SocketAddr;

use super::{Adapter, CrId, EpId};
use crate::types::{Attempt, Error, LinkKind};

impl Adapter {
    /// The links that are open, best first.
    pub(crate) fn open_links(&self) -> &[LinkKind] {
        &self.links
    }

    /// The MTU of its RDMA port, if it has one.
    pub(crate) fn mtu(&self) -> Option<usize> {
        #[cfg(feature = "verbs")]
        if let Some(device) = &self.resources.device {
            return Some(128 << device.port.mtu);
        }
        None
    }

    /// Where an unanswered request comes from, unless that is over shm.
    pub(crate) fn requester(&self, CrId(attempt): CrId) -> Option<SocketAddr> {
        let address = match attempt {
            Attempt::Scm(id) => self.handshakes.get(id)?.peer(),
            #[cfg(feature = "verbs")]
            Attempt::Cma(key) => self.cma.as_ref()?.requester(key),
            Attempt::Ucm(id) => self.ucm.as_ref()?.requester(id),
        };
        address.map(|address| SocketAddr::new(address.ip().to_canonical(), address.port()))
    }

    /// Reads what has come for connections in the making. True if there are events to hand over.
    pub(crate) fn catch_up_on_handshakes(&mut self) -> bool {
        if !self.handshakes.is_empty() {
            self.handshakes.keys().collect::<Vec<_>>().into_iter().for_each(|id| self.serve_handshake(id, false));
        }
        #[cfg(feature = "verbs")]
        self.serve_cma();
        self.serve_ucm();
        !self.resources.events.is_empty()
    }

    /// Makes the queue pair for an unconnected endpoint's next connection, if there is a device.
    #[cfg(feature = "verbs")]
    pub(crate) fn prepare(&mut self, ep: EpId) -> Result<(), Error> {
        self.check_unconnected(ep)?;
        let (zone, reads) = (self.endpoints[ep].zone, self.endpoints[ep].reads);
        self.resources.device.as_mut().map_or(Ok(()), |device| device.prepare_pair(ep, zone, reads))
    }

    /// Frees what [`prepare`](Self::prepare) made, if no connection has taken it.
    #[cfg(feature = "verbs")]
    pub(crate) fn unprepare(&mut self, ep: EpId) {
        self.resources.device.iter_mut().for_each(|device| device.discard_prepared(ep));
    }

    /// Moves an unconnected endpoint to another zone.
    pub(crate) fn set_zone(&mut self, ep: EpId, zone: u32) -> Result<(), Error> {
        self.check_unconnected(ep)?;
        self.endpoints[ep].zone = zone;
        Ok(())
    }
}
