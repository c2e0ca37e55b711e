//! The provider's record of an endpoint.

use super::receive::Inbox;
use super::request::Outbox;
use super::service::Claim;
use super::{Dispatchers, EndpointKey, Entry, IaId, Lease, Provider, QueueKey, context};
use crate::dat::{Completion, EpCounters, EvdId, Event, Operation, Outstanding, Work};
use crate::engine::Adapter;
use crate::types::{DtoError, EpId, EpState, Error};

pub(in crate::dat) struct Endpoint {
    pub id: EpId,
    pub routes: Routes,
    pub counters: EpCounters,
    pub(super) claim: Option<Claim>,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
}

/// Where and how an endpoint reports. A stream with no EVD has `None`.
#[derive(Clone, Copy)]
pub(in crate::dat) struct Routes {
    pub owner: IaId,
    pub context: u64,
    pub receive: Option<EvdId>,
    pub request: Option<EvdId>,
    pub connection: Option<EvdId>,
    pub release: Option<EvdId>,
    pub solicited_wait: bool,
}

/// An operation whose buffer the engine has.
pub(in crate::dat) struct Transfer {
    pub operation: Operation,
    pub work: Work,
    pub len: usize,
    pub immediate: Option<u32>,
    pub lease: Lease,
}

impl Endpoint {
    pub(super) fn complete(&mut self, dispatchers: &mut Dispatchers, transfer: Transfer, status: Result<(), DtoError>) {
        let Transfer { operation, work, len, immediate, .. } = transfer;
        let is_receive = operation == Operation::Receive;
        if is_receive && status.is_ok() {
            if immediate.is_some() { &mut self.counters.written } else { &mut self.counters.received }.add(len);
        }
        let evd = if is_receive { self.routes.receive } else { self.routes.request };
        let Some(evd) = evd.filter(|_| !work.is_suppressed || status.is_err()) else { return };
        let (context, result) = (self.routes.context, status.map(|()| len));
        let completion = Completion { ep: self.id, context, operation, cookie: work.cookie, result, immediate };
        dispatchers.offer(evd, Entry::Event(Event::Completion(completion)), !work.is_unsignalled || status.is_err());
    }

    /// The adapter's state, and what only the provider knows.
    #[inline]
    pub fn state(&self, adapter: &Adapter) -> EpState {
        match adapter.ep_state(self.id).unwrap_or(EpState::Disconnected) {
            EpState::Unconnected => self.claim.map_or(EpState::Unconnected, Claim::state),
            EpState::Connected if self.outbox.is_closing() => EpState::DisconnectPending,
            state => state,
        }
    }

    /// Checks that it has somewhere to report a connection to, and is not set aside.
    pub fn check_free(&self) -> Result<(), Error> {
        self.check_unclaimed().and_then(|()| self.check_configured())
    }

    pub fn check_unclaimed(&self) -> Result<(), Error> {
        match self.claim {
            Some(_) => Err(Error::InvalidState("the endpoint is set aside for a service point or a request")),
            None => Ok(()),
        }
    }

    pub(super) fn check_configured(&self) -> Result<(), Error> {
        self.routes.connection.map(drop).ok_or(Error::InvalidState("the endpoint has no connection EVD"))
    }
}

impl Provider {
    #[inline]
    pub fn endpoint(&mut self, key: EndpointKey) -> &mut Endpoint {
        &mut self.endpoints[key]
    }

    pub fn add_endpoint(
        &mut self,
        routes: Routes,
        srq: Option<QueueKey>,
        create: impl FnOnce(u64) -> Result<EpId, Error>,
    ) -> Result<(EndpointKey, EpId), Error> {
        let (inbox, (id, counters, claim, outbox)) = (self.open_inbox(srq), Default::default());
        let key = self.endpoints.insert(Endpoint { id, routes, counters, claim, inbox, outbox });
        self.endpoints[key].id = create(context(key)).inspect_err(|_| self.remove_record(key))?;
        Ok((key, self.endpoints[key].id))
    }

    pub fn remove_endpoint(&mut self, adapter: &mut Adapter, key: EndpointKey) {
        // The engine must let go of the buffers before their leases end.
        adapter.free_ep(self.endpoints[key].id);
        adapter.unprepare(self.endpoints[key].id);
        self.remove_record(key);
    }

    pub fn outstanding(&self, key: EndpointKey) -> Outstanding {
        Outstanding { receives: self.outstanding_receives(key), requests: self.endpoints[key].outbox.len() }
    }

    fn remove_record(&mut self, key: EndpointKey) {
        self.close_inbox(key);
        self.endpoints.remove(key);
    }
}
