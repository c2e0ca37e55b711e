//! The engine's handler: the records behind the handles, and the routing of what the engine reports to EVDs.
//!
//! The engine knows a record by its key, as the `context` of an endpoint or listener. A handle's record lasts as long
//! as the handle, so handles index freely; a context may be stale, so it is looked up.

mod device;
mod dispatchers;
mod endpoint;
mod lease;
mod receive;

use slotmap::{Key, KeyData, SlotMap};

pub(super) use self::device::Device;
use self::dispatchers::Dispatchers;
pub(super) use self::dispatchers::{Entry, Request};
use self::endpoint::Endpoint;
pub(super) use self::endpoint::{Routes, Transfer};
pub(super) use self::lease::Lease;
use self::receive::ReceiveQueue;
pub(super) use self::receive::{HELD_LIMIT, Receive, post_receive};
use crate::engine::{Adapter, Buffer, CrId, Event, Handler, Head, Loan, PspId};
use crate::{ConnectionEvent, DtoError, EpId, Error, EvdId, Secret};

slotmap::new_key_type! {
    pub(super) struct EndpointKey;
    pub(super) struct QueueKey;
    pub(super) struct ServiceKey;
}

#[derive(Default)]
pub(super) struct Provider {
    pub dispatchers: Dispatchers,
    endpoints: SlotMap<EndpointKey, Endpoint>,
    queues: SlotMap<QueueKey, ReceiveQueue>,
    services: SlotMap<ServiceKey, Service>,
    last_zone: u32,
    /// Connections to break because a held message was too long for its receive.
    overrun: Vec<EpId>,
}

struct Service {
    qualifier: u16,
    evd: EvdId,
}

impl Provider {
    pub fn new_zone(&mut self) -> Result<u32, Error> {
        let zone = self.last_zone.checked_add(1);
        self.last_zone = zone.ok_or(Error::InvalidState("this IA has used all its protection zones; open another"))?;
        Ok(self.last_zone)
    }

    pub fn add_service(
        &mut self,
        adapter: &mut Adapter,
        evd: EvdId,
        qualifier: Option<u16>,
        secret: Option<Secret>,
    ) -> Result<(ServiceKey, PspId, u16), Error> {
        let key = self.services.insert(Service { qualifier: 0, evd });
        let (id, qualifier) =
            adapter.listen(qualifier, secret, context(key)).inspect_err(|_| self.remove_service(key))?;
        self.services[key].qualifier = qualifier;
        Ok((key, id, qualifier))
    }

    pub fn remove_service(&mut self, key: ServiceKey) {
        self.services.remove(key);
    }

    fn request(&mut self, key: ServiceKey, cr: CrId, is_datagram: bool, private_data: Vec<u8>) -> bool {
        self.services.get(key).is_some_and(|&Service { qualifier, evd }| {
            self.dispatchers.post(evd, Entry::Request(Request { cr, qualifier, is_datagram, private_data }))
        })
    }

    fn connection_changed(&mut self, key: EndpointKey, event: ConnectionEvent) {
        let Some(&Endpoint { id: ep, routes, .. }) = self.endpoints.get(key) else { return };
        if !matches!(event, ConnectionEvent::Established(_)) {
            self.flush_receives(key);
        }
        self.dispatchers.post(routes.connection, Entry::Connection { ep, event });
    }
}

impl Handler for Provider {
    fn arrived(&mut self, context: u64, _: &Head, body: &mut Loan<'_>) -> Result<(), DtoError> {
        self.begin_message(key(context), body)
    }

    fn landed(&mut self, context: u64, buffer: Buffer) {
        self.end_message(key(context), buffer);
    }

    fn written(&mut self, context: u64, immediate: u32, len: usize) -> Result<(), DtoError> {
        self.note_write(key(context), immediate, len)
    }

    fn datagram(&mut self, context: u64, bytes: &Loan<'_>) {
        self.take_datagram(key(context), bytes);
    }

    fn event(&mut self, adapter: &mut Adapter, event: Event) {
        match event {
            Event::Request { context, cr, private_data } => {
                if !self.request(key(context), cr, adapter.asks_for_datagrams(cr) == Some(true), private_data) {
                    adapter.refuse(cr);
                }
            }
            Event::Connection { context, event, .. } => self.connection_changed(key(context), event),
            Event::Peer { context, ep, peer, event } => {
                if let Some(endpoint) = self.endpoints.get(key(context)) {
                    self.dispatchers.post(endpoint.routes.connection, Entry::Peer { ep, peer, event });
                }
            }
            Event::Completion { context, cookie, status } => self.end_transfer(key(context), cookie, status),
            Event::Device(event) => self.dispatchers.post_async(Entry::Device(event)),
            Event::Draining { .. } | Event::Timer => {}
        }
    }

    fn settle(&mut self, adapter: &mut Adapter) {
        self.overrun.drain(..).for_each(|ep| adapter.fail(ep, DtoError::LocalLength));
    }
}

fn context(key: impl Key) -> u64 {
    key.data().as_ffi()
}

fn key<K: Key>(context: u64) -> K {
    KeyData::from_ffi(context).into()
}
