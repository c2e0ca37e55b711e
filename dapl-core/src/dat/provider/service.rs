//! Service points, their requests, and the endpoints that are set aside for either.

use super::{CrRecord, EndpointKey, Entry, IaId, Provider, ServiceKey, context};
use crate::dat::EvdId;
use crate::engine::Adapter;
use crate::types::{CrId, EpState, Error, PspId, Secret};

pub(in crate::dat) struct Service {
    pub owner: IaId,
    pub evd: EvdId,
    pub qualifier: u16,
    pub id: PspId,
    /// An RSP's endpoint.
    pub reserved: Option<EndpointKey>,
}

/// What an unconnected endpoint is set aside for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reservation {
    Reserved(ServiceKey),
    /// The request that came to its RSP.
    Passive(CrId),
    /// A request that came to a PSP.
    Tentative(CrId),
}

impl Reservation {
    pub fn state(self) -> EpState {
        match self {
            Self::Reserved(_) => EpState::Reserved,
            Self::Passive(_) => EpState::PassiveConnectionPending,
            Self::Tentative(_) => EpState::TentativeConnectionPending,
        }
    }

    fn is_for(self, request: CrId) -> bool {
        matches!(self, Self::Passive(cr) | Self::Tentative(cr) if cr == request)
    }
}

impl Provider {
    /// Listens at the service's qualifier, or at a free one if `qualifier` is `None`, and gives the qualifier.
    pub fn add_service(
        &mut self,
        adapter: &mut Adapter,
        service: Service,
        qualifier: Option<u16>,
        secret: Option<Secret>,
    ) -> Result<(ServiceKey, u16), Error> {
        let reserved = service.reserved;
        reserved.map_or(Ok(()), |ep| self.check_unconnected(adapter, ep))?;
        let key = self.services.insert(service);
        let (id, qualifier) =
            adapter.listen(qualifier, secret, context(key)).inspect_err(|_| _ = self.services.remove(key))?;
        self.services[key].id = id;
        self.services[key].qualifier = qualifier;
        if let Some(ep) = reserved {
            self.endpoints[ep].reservation = Some(Reservation::Reserved(key));
        }
        Ok((key, qualifier))
    }

    pub fn remove_service(&mut self, adapter: &mut Adapter, key: ServiceKey) {
        let Some(service) = self.services.remove(key) else { return };
        adapter.unlisten(service.id);
        if let Some(endpoint) = service.reserved.and_then(|ep| self.endpoints.get_mut(ep)) {
            endpoint.reservation.take_if(|reservation| *reservation == Reservation::Reserved(key));
        }
    }

    /// Queues a request, and tells whether that could be done. An RSP takes only one.
    pub(super) fn request(&mut self, adapter: &Adapter, key: ServiceKey, cr: CrId, private_data: Vec<u8>) -> bool {
        let Some(&Service { evd, qualifier, reserved, .. }) = self.services.get(key) else { return false };
        let is_datagram = adapter.asks_for_datagrams(cr) == Some(true);
        let endpoint = reserved.and_then(|ep| self.endpoints.get_mut(ep));
        let endpoint =
            endpoint.filter(|endpoint| endpoint.reservation == Some(Reservation::Reserved(key)) && !is_datagram);
        if reserved.is_some() && endpoint.is_none() {
            return false;
        }
        let (requester, reserved) = (adapter.requester(cr), endpoint.as_ref().map(|endpoint| endpoint.id));
        let request = CrRecord { cr, qualifier, is_datagram, private_data, requester, reserved };
        let queued = self.dispatchers.offer(evd, Entry::Request(Box::new(request)), true);
        if let Some(endpoint) = endpoint.filter(|_| queued) {
            endpoint.reservation = Some(Reservation::Passive(cr));
        }
        queued
    }

    pub fn set_aside(&mut self, adapter: &Adapter, key: EndpointKey, cr: CrId) -> Result<(), Error> {
        self.check_unconnected(adapter, key)?;
        self.endpoints[key].reservation = Some(Reservation::Tentative(cr));
        Ok(())
    }

    pub fn accept(&mut self, adapter: &mut Adapter, cr: CrId, key: EndpointKey, data: &[u8]) -> Result<(), Error> {
        let endpoint = &mut self.endpoints[key];
        match endpoint.reservation {
            Some(reservation) if reservation.is_for(cr) => endpoint.check_configured()?,
            _ => endpoint.check_free()?,
        }
        adapter.accept(cr, endpoint.id, data)?;
        endpoint.reservation = None;
        Ok(())
    }

    /// Frees the endpoint that is set aside for a request that has been answered.
    pub fn drop_reservation(&mut self, request: &CrRecord) {
        if request.reserved.is_some() {
            self.endpoints
                .values_mut()
                .for_each(|endpoint| _ = endpoint.reservation.take_if(|reservation| reservation.is_for(request.cr)));
        }
    }

    /// Turns a request away, unless it is answered.
    pub fn refuse(&mut self, adapter: &mut Adapter, request: &CrRecord) {
        adapter.refuse(request.cr, "the listener has no room for the request, or has dropped it");
        self.drop_reservation(request);
    }

    fn check_unconnected(&self, adapter: &Adapter, key: EndpointKey) -> Result<(), Error> {
        match self.endpoints[key].state(adapter) {
            EpState::Unconnected => Ok(()),
            _ => Err(Error::InvalidState("only an unconnected endpoint can be set aside")),
        }
    }
}
