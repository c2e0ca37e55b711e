//! The engine's handler: the records behind the handles, and the routing of what the engine reports to EVDs.
//!
//! The engine knows a record by its key, as the `context` of an endpoint or listener. A handle's record lasts as long
//! as the handle, so handles index freely; a context may be stale, so it is looked up.

mod dispatchers;
mod endpoint;
#[allow(unsafe_code)]
mod memory;
mod notifiers;
mod receive;
mod request;
mod service;
mod shared_engine;

use std::sync::Arc;
use std::task::Waker;

use slotmap::{Key, KeyData, SlotMap};

use self::dispatchers::Dispatchers;
pub(super) use self::dispatchers::{CrRecord, Entry, WaitState};
pub(super) use self::endpoint::Reporting;
use self::endpoint::{EpRecord, Transfer};
use self::memory::MemoryRefs;
pub(super) use self::memory::{LentBuffer, Memory};
pub(super) use self::notifiers::Agent;
use self::receive::ReceiveQueue;
pub(super) use self::receive::{MAX_HELD, MAX_RECEIVES, Receive, post_receive};
pub(super) use self::request::RequestKind;
pub(super) use self::service::Service;
pub(super) use self::shared_engine::SharedEngine;
use crate::dat::{EvdId, Event};
use crate::engine::{self, Adapter, Handler};
use crate::link::Head;
use crate::link::qp::Loan;
use crate::types::{Buffer, Close, ConnectionEvent, DtoError, EpId, Error};

slotmap::new_key_type! {
    pub(super) struct CnoKey;
    pub(super) struct EndpointKey;
    pub(super) struct QueueKey;
    pub(super) struct ServiceKey;
}

/// Tells apart the IAs that share an engine, each by its async EVD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct IaId(pub EvdId);

#[derive(Default)]
pub(super) struct Provider {
    pub dispatchers: Dispatchers,
    endpoints: SlotMap<EndpointKey, EpRecord>,
    queues: SlotMap<QueueKey, ReceiveQueue>,
    services: SlotMap<ServiceKey, Service>,
    last_zone: u32,
    /// Connections to break because a held message did not fit its receive.
    overrun: Vec<(EpId, DtoError)>,
    /// Disconnects to report at the end of the pass, after any handshakes that have finished. If a peer opens one
    /// connection and then closes another, programs count on seeing that order, though the two use different sockets.
    disconnected: Vec<EndpointKey>,
}

impl Provider {
    pub fn new_zone(&mut self) -> Result<u32, Error> {
        let zone = self.last_zone.checked_add(1);
        self.last_zone = zone.ok_or(Error::InvalidState("this IA has used all its protection zones; open another"))?;
        Ok(self.last_zone)
    }

    /// Ends an IA's listening, connections and waits.
    pub fn close(&mut self, adapter: &mut Adapter, ia: IaId) {
        let services: Vec<_> =
            self.services.iter().filter(|(_, service)| service.owner == ia).map(|(key, _)| key).collect();
        services.into_iter().for_each(|key| self.remove_service(adapter, key));
        for endpoint in self.endpoints.values().filter(|endpoint| endpoint.reporting.owner == ia) {
            // It fails only where there is nothing to disconnect, or no way to tell the peer.
            let _ = adapter.disconnect(endpoint.id, Close::Abrupt);
        }
        self.dispatchers.abort(ia);
    }

    /// Afterwards no operation touches `memory`: a connection that is using it breaks, and receives on it will fail.
    pub fn revoke(&mut self, adapter: &mut Adapter, memory: &Arc<Memory>) {
        self.queues.values_mut().for_each(|queue| queue.revoke(memory));
        for endpoint in self.endpoints.values() {
            if endpoint.send_side.uses(memory) || endpoint.recv_side.uses(memory) {
                adapter.fail(endpoint.id, DtoError::LocalProtection);
            }
        }
    }

    #[inline(never)]
    fn rare_event(&mut self, adapter: &mut Adapter, event: engine::Event) {
        match event {
            engine::Event::Request { context, cr, private_data } => {
                if !self.request(adapter, key(context), cr, private_data) {
                    adapter.refuse(cr, "the listener has closed");
                }
            }
            engine::Event::Connection { context, event: ConnectionEvent::Disconnected, .. } => {
                self.disconnected.push(key(context))
            }
            engine::Event::Connection { context, event, .. } => self.connection_changed(key(context), event),
            engine::Event::Peer { context, ep, peer, event } => {
                if let Some(Reporting { connection: Some(evd), context, .. }) =
                    self.endpoints.get(key(context)).map(|endpoint| endpoint.reporting)
                {
                    self.dispatchers.post(evd, Event::Peer { ep, context, peer, event });
                }
            }
            engine::Event::Device(event) => self.dispatchers.broadcast(&event),
            engine::Event::Completion { .. }
            | engine::Event::Draining { .. }
            | engine::Event::Silent { .. }
            | engine::Event::Timer
            | engine::Event::Shortage
            | engine::Event::MemberRequest { .. } => {}
        }
    }

    #[cold]
    fn end_connections(&mut self, adapter: &mut Adapter) {
        self.overrun.drain(..).for_each(|(ep, status)| adapter.fail(ep, status));
        if !self.disconnected.is_empty() && !adapter.catch_up_on_handshakes() {
            std::mem::take(&mut self.disconnected)
                .into_iter()
                .for_each(|key| self.connection_changed(key, ConnectionEvent::Disconnected));
        }
    }

    fn connection_changed(&mut self, key: EndpointKey, event: ConnectionEvent) {
        let Some(&EpRecord { id: ep, reporting, .. }) = self.endpoints.get(key) else { return };
        let (context, has_ended) = (reporting.context, !matches!(event, ConnectionEvent::Established(_)));
        if has_ended {
            self.flush_receives(key);
        }
        if let Some(evd) = reporting.connection {
            self.dispatchers.post(evd, Event::Connection { ep, context, event });
        }
        if let Some(evd) = reporting.release.filter(|_| has_ended) {
            self.dispatchers.post(evd, Event::Released { ep, context });
        }
    }
}

impl Handler for Provider {
    #[inline(always)]
    fn arrived(&mut self, context: u64, &[solicited, ..]: &Head, body: &mut Loan<'_>) -> Result<(), DtoError> {
        self.begin_message(key(context), solicited != 0, body)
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

    #[inline(always)]
    fn event(&mut self, adapter: &mut Adapter, event: engine::Event) {
        match event {
            engine::Event::Completion { context, cookie, status } => {
                self.end_transfer(adapter, key(context), cookie, status)
            }
            rare => self.rare_event(adapter, rare),
        }
    }

    #[inline(always)]
    fn settle(&mut self, adapter: &mut Adapter) {
        if !self.overrun.is_empty() || !self.disconnected.is_empty() {
            self.end_connections(adapter);
        }
    }

    fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.dispatchers.has_news)
    }

    #[inline]
    fn take_wakers(&mut self) -> Option<Vec<Waker>> {
        self.dispatchers.notifiers.take_due()
    }
}

fn context(key: impl Key) -> u64 {
    key.data().as_ffi()
}

fn key<K: Key>(context: u64) -> K {
    KeyData::from_ffi(context).into()
}
