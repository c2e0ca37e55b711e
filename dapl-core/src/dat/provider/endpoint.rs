//! The provider's record of an endpoint.

use super::receive::RecvSide;
use super::request::SendSide;
use super::service::Reservation;
use super::{Dispatchers, EndpointKey, Entry, IaId, MemoryRefs, Provider, QueueKey, context};
use crate::dat::{Completion, EpCounters, EvdId, Event, Operation, Outstanding, Work};
use crate::engine::Adapter;
use crate::types::{DtoError, EpId, EpState, Error};

pub(in crate::dat) struct EpRecord {
    pub id: EpId,
    pub reporting: Reporting,
    pub counters: EpCounters,
    pub(super) reservation: Option<Reservation>,
    pub(super) recv_side: RecvSide,
    pub(super) send_side: SendSide,
}

/// Where and how an endpoint reports. A stream with no EVD has `None`.
#[derive(Clone, Copy)]
pub(in crate::dat) struct Reporting {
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
    pub memory_refs: MemoryRefs,
}

impl EpRecord {
    #[inline(always)]
    pub(super) fn complete(&mut self, dispatchers: &mut Dispatchers, transfer: Transfer, status: Result<(), DtoError>) {
        let Transfer { operation, work, len, immediate, .. } = transfer;
        let is_receive = operation == Operation::Receive;
        if is_receive && status.is_ok() {
            if immediate.is_some() { &mut self.counters.written } else { &mut self.counters.received }.add(len);
        }
        let evd = if is_receive { self.reporting.receive } else { self.reporting.request };
        let Some(evd) = evd.filter(|_| !work.is_suppressed || status.is_err()) else { return };
        let (context, result) = (self.reporting.context, status.map(|()| len));
        let completion = Completion { ep: self.id, context, operation, cookie: work.cookie, result, immediate };
        dispatchers.offer(evd, Entry::Event(Event::Completion(completion)), !work.is_unsignalled || status.is_err());
    }

    /// The adapter's state, and what only the provider knows.
    #[inline(always)]
    pub fn state(&self, adapter: &Adapter) -> EpState {
        match adapter.ep_state(self.id).unwrap_or(EpState::Disconnected) {
            EpState::Unconnected => self.reservation.map_or(EpState::Unconnected, Reservation::state),
            EpState::Connected if self.send_side.is_closing() => EpState::DisconnectPending,
            state => state,
        }
    }

    /// Checks that it has somewhere to report a connection to, and is not set aside.
    pub fn check_free(&self) -> Result<(), Error> {
        self.check_unreserved().and_then(|()| self.check_configured())
    }

    pub fn check_unreserved(&self) -> Result<(), Error> {
        match self.reservation {
            Some(_) => Err(Error::InvalidState("the endpoint is set aside for a service point or a request")),
            None => Ok(()),
        }
    }

    pub(super) fn check_configured(&self) -> Result<(), Error> {
        self.reporting.connection.map(drop).ok_or(Error::InvalidState("the endpoint has no connection EVD"))
    }
}

impl Provider {
    #[inline]
    pub fn endpoint(&mut self, key: EndpointKey) -> &mut EpRecord {
        &mut self.endpoints[key]
    }

    pub fn add_endpoint(
        &mut self,
        reporting: Reporting,
        srq: Option<QueueKey>,
        create: impl FnOnce(u64) -> Result<EpId, Error>,
    ) -> Result<(EndpointKey, EpId), Error> {
        let recv_side = self.open_recv_side(srq);
        // The engine's endpoint is made with the record's key, so the record comes first.
        let key = self.endpoints.insert(EpRecord {
            id: EpId::default(),
            reporting,
            counters: EpCounters::default(),
            reservation: None,
            recv_side,
            send_side: SendSide::default(),
        });
        self.endpoints[key].id = create(context(key)).inspect_err(|_| self.remove_record(key))?;
        Ok((key, self.endpoints[key].id))
    }

    pub fn remove_endpoint(&mut self, adapter: &mut Adapter, key: EndpointKey) {
        // The engine must let go of the buffers before their regions may be unmapped.
        adapter.free_ep(self.endpoints[key].id);
        adapter.unprepare(self.endpoints[key].id);
        self.remove_record(key);
    }

    pub fn outstanding(&self, key: EndpointKey) -> Outstanding {
        Outstanding { receives: self.outstanding_receives(key), requests: self.endpoints[key].send_side.len() }
    }

    fn remove_record(&mut self, key: EndpointKey) {
        self.close_recv_side(key);
        self.endpoints.remove(key);
    }
}
