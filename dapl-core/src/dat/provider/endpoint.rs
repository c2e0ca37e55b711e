//! The provider's record of an endpoint, and its requests in flight.

use slab::Slab;

use super::receive::Inbox;
use super::{Dispatchers, EndpointKey, Entry, Lease, Provider, QueueKey, context};
use crate::engine::Adapter;
use crate::{Completion, DtoError, EpId, Error, EvdId, Operation};

pub(super) struct Endpoint {
    pub id: EpId,
    pub routes: Routes,
    pub inbox: Inbox,
    transfers: Slab<Transfer>,
}

/// The EVD for each of an endpoint's event streams.
#[derive(Clone, Copy)]
pub(in crate::dat) struct Routes {
    pub receive: EvdId,
    pub request: EvdId,
    pub connection: EvdId,
}

/// An operation whose buffer the engine has.
pub(in crate::dat) struct Transfer {
    pub operation: Operation,
    pub cookie: u64,
    pub len: usize,
    pub immediate: Option<u32>,
    pub _lease: Lease,
}

impl Endpoint {
    pub fn complete(&self, dispatchers: &mut Dispatchers, transfer: Transfer, status: Result<(), DtoError>) {
        let Transfer { operation, cookie, len, immediate, .. } = transfer;
        let evd = if operation == Operation::Receive { self.routes.receive } else { self.routes.request };
        let result = status.map(|()| len);
        dispatchers.post(evd, Entry::Completion(Completion { ep: self.id, operation, cookie, result, immediate }));
    }
}

impl Provider {
    pub fn add_endpoint(
        &mut self,
        routes: Routes,
        srq: Option<QueueKey>,
        create: impl FnOnce(u64) -> Result<EpId, Error>,
    ) -> Result<(EndpointKey, EpId), Error> {
        let inbox = self.open_inbox(srq);
        let key = self.endpoints.insert(Endpoint { id: EpId::default(), routes, inbox, transfers: Slab::new() });
        self.endpoints[key].id = create(context(key)).inspect_err(|_| self.remove_record(key))?;
        Ok((key, self.endpoints[key].id))
    }

    pub fn remove_endpoint(&mut self, adapter: &mut Adapter, key: EndpointKey) {
        // The engine must let go of the buffers before their leases end.
        adapter.free_ep(self.endpoints[key].id);
        self.remove_record(key);
    }

    fn remove_record(&mut self, key: EndpointKey) {
        self.close_inbox(key);
        self.endpoints.remove(key);
    }

    /// Records a request, and gives the cookie by which the engine is to know it.
    pub fn begin_transfer(&mut self, key: EndpointKey, transfer: Transfer) -> u64 {
        self.endpoints[key].transfers.insert(transfer) as u64
    }

    /// Forgets a request that the engine did not take.
    #[cfg(feature = "verbs")]
    pub fn cancel_transfer(&mut self, key: EndpointKey, cookie: u64) {
        self.endpoints[key].transfers.remove(cookie as usize);
    }

    pub(super) fn end_transfer(&mut self, key: EndpointKey, cookie: u64, status: Result<(), DtoError>) {
        if let Some(endpoint) = self.endpoints.get_mut(key) {
            let transfer = endpoint.transfers.remove(cookie as usize);
            endpoint.complete(&mut self.dispatchers, transfer, status);
        }
    }
}
