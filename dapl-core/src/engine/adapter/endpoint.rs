//! The life of an endpoint: DAT's state machine.

use std::mem;

use super::Adapter;
use super::paths::PathState;
use crate::cm::Connected;
use crate::engine::Handler;
use crate::link::qp::QueuePair;
use crate::link::verbs::{UdEndpoint, VerbsPipe};
use crate::link::{End, Pipe};
use crate::types::{Close, ConnectionEvent, DtoError, EpId, EpState, Error, Event, LinkKind, Qualifiers, ReadLimits};

pub(super) struct Endpoint {
    pub context: u64,
    pub zone: u32,
    pub reads: ReadLimits,
    pub trusts_peer: bool,
    /// Those of its latest connection.
    pub qualifiers: Qualifiers,
    pub state: ConnState,
    /// Absent on shm.
    pub path_state: Option<Box<PathState>>,
}

#[expect(clippy::large_enum_variant, reason = "the data path reaches an open connection without a further pointer")]
pub(super) enum ConnState {
    Unconnected,
    Requesting,
    Accepting,
    Open(Connection),
    Datagram(Box<UdEndpoint>),
    Disconnected,
}

pub(super) struct Connection {
    pub pair: QueuePair,
    pub link: LinkKind,
    /// Whether it is in the adapter's `backlogged`.
    pub listed: bool,
}

impl Endpoint {
    #[inline(always)]
    pub fn connection(&mut self) -> Option<&mut Connection> {
        if let ConnState::Open(connection) = &mut self.state { Some(connection) } else { None }
    }

    pub fn connection_and_path(&mut self) -> Option<(&mut Connection, &mut PathState)> {
        let ConnState::Open(connection) = &mut self.state else { return None };
        Some((connection, self.path_state.as_mut()?))
    }

    pub fn verbs_pipe(&self) -> Option<&VerbsPipe> {
        match &self.state {
            ConnState::Open(Connection { pair: QueuePair { pipe: Pipe::Verbs(pipe), .. }, .. }) => Some(pipe),
            _ => None,
        }
    }
}

impl Connection {
    #[inline(always)]
    pub fn list_if_backlogged(&mut self, ep: EpId, backlogged: &mut Vec<EpId>) {
        if self.pair.wants_flush() && !mem::replace(&mut self.listed, true) {
            backlogged.push(ep);
        }
    }
}

impl Adapter {
    /// A new, unconnected endpoint. Its events carry `context`, and its peer reaches only regions of `zone`.
    pub fn create_ep(&mut self, context: u64, zone: u32) -> EpId {
        let (reads, qualifiers) = (ReadLimits::default(), Qualifiers::default());
        self.endpoints.insert(Endpoint {
            context,
            zone,
            reads,
            trusts_peer: false,
            qualifiers,
            state: ConnState::Unconnected,
            path_state: None,
        })
    }

    /// Says that the peer of an unconnected endpoint will be a member of this process's job. If it is also of the same
    /// user, then on shm it shares the memory that carries other such peers' data, and can be passed segments.
    pub fn trust_peer(&mut self, ep: EpId) {
        if let Some(endpoint) = self.endpoints.get_mut(ep) {
            endpoint.trusts_peer = true;
        }
    }

    /// Frees an endpoint, disconnecting it abruptly. No event of it follows, so give each its own context.
    pub fn free_ep(&mut self, ep: EpId) {
        self.end_datagram_ep(ep, &End::Disconnected);
        // It fails only where there is nothing to disconnect, or no way to tell the peer.
        let _ = self.disconnect(ep, Close::Abrupt);
        let Some(Endpoint { context: freed, .. }) = self.endpoints.remove(ep) else { return };
        self.resources.events.retain(|event| match *event {
            Event::Connection { ep: subject, .. }
            | Event::Draining { ep: subject, .. }
            | Event::Peer { ep: subject, .. } => subject != ep,
            Event::Completion { context, .. } => context != freed,
            _ => true,
        });
    }

    /// The state of an endpoint, unless it is freed.
    #[inline(always)]
    pub fn ep_state(&self, ep: EpId) -> Option<EpState> {
        Some(match &self.endpoints.get(ep)?.state {
            ConnState::Unconnected => EpState::Unconnected,
            ConnState::Requesting => EpState::ActiveConnectionPending,
            ConnState::Accepting => EpState::CompletionPending,
            ConnState::Open(connection) if connection.pair.is_draining() => EpState::DisconnectPending,
            ConnState::Open(_) => EpState::Connected,
            ConnState::Datagram(_) => EpState::Connected,
            ConnState::Disconnected => EpState::Disconnected,
        })
    }

    /// The link that carries an endpoint's open connection.
    pub fn ep_link(&self, ep: EpId) -> Option<LinkKind> {
        if let ConnState::Open(connection) = &self.endpoints.get(ep)?.state { Some(connection.link) } else { None }
    }

    /// Makes a disconnected endpoint unconnected again.
    pub fn reset(&mut self, ep: EpId) -> Result<(), Error> {
        let state = &mut self.endpoints.get_mut(ep).ok_or_else(|| Error::stale("endpoint"))?.state;
        if !matches!(state, ConnState::Disconnected | ConnState::Unconnected) {
            return Err(Error::InvalidState("only a disconnected endpoint can be reset"));
        }
        *state = ConnState::Unconnected;
        Ok(())
    }

    /// Sets the read limits that an unconnected endpoint asks for. The device's and the peer's may lower them.
    pub fn set_read_limits(&mut self, ep: EpId, limits: ReadLimits) -> Result<(), Error> {
        self.check_unconnected(ep)?;
        self.endpoints[ep].reads = limits;
        Ok(())
    }

    /// Moves an unconnected endpoint to another zone.
    pub(crate) fn set_zone(&mut self, ep: EpId, zone: u32) -> Result<(), Error> {
        self.check_unconnected(ep)?;
        self.endpoints[ep].zone = zone;
        Ok(())
    }

    /// The read limits in force on an endpoint's verbs connection, or else those that it asks for.
    pub fn read_limits(&self, ep: EpId) -> Option<ReadLimits> {
        let endpoint = self.endpoints.get(ep)?;
        Some(endpoint.verbs_pipe().map_or(endpoint.reads, VerbsPipe::read_limits))
    }

    /// The qualifiers of an endpoint's open connection.
    pub fn qualifiers(&self, ep: EpId) -> Option<Qualifiers> {
        self.ep_link(ep).map(|_| self.endpoints[ep].qualifiers)
    }

    /// Ends a connection, or the attempt at one. It waits for nothing; `Disconnected` follows, even
    /// after an error that says that the peer could not be told.
    pub fn disconnect(&mut self, ep: EpId, close: Close) -> Result<(), Error> {
        match &mut self.endpoints.get_mut(ep).ok_or_else(|| Error::stale("endpoint"))?.state {
            ConnState::Unconnected => return Err(Error::InvalidState("the endpoint is not connected")),
            ConnState::Requesting | ConnState::Accepting => {
                // A peer that cannot be told gives up by itself.
                let _ = self.with_managers(|managers, resources| managers.release(resources, ep));
                self.fail_to_connect(ep, ConnectionEvent::Disconnected);
            }
            ConnState::Open(connection) if close == Close::Graceful => {
                connection.pair.drain();
                connection.list_if_backlogged(ep, &mut self.backlogged);
            }
            ConnState::Open(_) => self.try_end_connection(ep, End::Disconnected)?,
            ConnState::Datagram(_) | ConnState::Disconnected => {}
        }
        Ok(())
    }

    /// Breaks an open connection for an error that the handler found.
    pub fn fail(&mut self, ep: EpId, status: DtoError) {
        self.end_connection(ep, End::local(status, "an operation failed on this side"));
    }

    pub(super) fn check_unconnected(&self, ep: EpId) -> Result<(), Error> {
        match self.ep_state(ep).ok_or_else(|| Error::stale("endpoint"))? {
            EpState::Unconnected => Ok(()),
            _ => Err(Error::InvalidState("the endpoint is in use, or must be reset first")),
        }
    }

    pub(super) fn fail_to_connect(&mut self, ep: EpId, event: ConnectionEvent) {
        let Some(event) = self.fail_proxy(ep, event) else { return };
        let endpoint = &mut self.endpoints[ep];
        endpoint.state = ConnState::Disconnected;
        self.resources.events.push_back(Event::Connection { context: endpoint.context, ep, event });
    }

    pub(super) fn open_connection(&mut self, ep: EpId, connected: Connected) {
        let Connected { link, pipe, qualifiers, private_data, peer_ports } = connected;
        let path_state = (link != LinkKind::Shm).then(|| PathState::new(self.path_of(link, &pipe), peer_ports));
        self.install_pipe(ep, link, pipe);
        let endpoint = &mut self.endpoints[ep];
        endpoint.qualifiers = qualifiers;
        endpoint.path_state = path_state;
        let event = ConnectionEvent::Established(private_data);
        self.resources.events.push_back(Event::Connection { context: endpoint.context, ep, event });
    }

    pub(super) fn install_pipe(&mut self, ep: EpId, link: LinkKind, pipe: Pipe) {
        match &pipe {
            Pipe::Shm(pipe) => self.rings.add(pipe, ep, self.endpoints[ep].context),
            Pipe::Stream(_) => {
                self.streams.add();
                self.deadlines.host_timeout.schedule(&self.resources.net);
            }
            Pipe::Verbs(pipe) => {
                self.resources.devices.of(pipe).release_held();
                self.deadlines.schedule_probe(self.resources.net.now());
            }
        }
        let endpoint = &mut self.endpoints[ep];
        let pair = QueuePair::new(pipe, ep, endpoint.context, endpoint.zone);
        let mut connection = Connection { pair, link, listed: false };
        connection.list_if_backlogged(ep, &mut self.backlogged);
        endpoint.state = ConnState::Open(connection);
    }

    /// Ends a connection in the next pass, after what has arrived on it.
    pub(super) fn sever(&mut self, ep: EpId, end: End) {
        if self.ep_link(ep).is_some() {
            self.severed.push((ep, end));
        }
    }

    #[cold]
    pub(super) fn end_severed(&mut self, handler: &mut impl Handler) {
        let mut severed = mem::take(&mut self.severed);
        // Errors go first: one that this side found says more than the peer's disconnect, which it caused.
        severed.sort_by_key(|(_, end)| matches!(end, End::Disconnected));
        for (ep, end) in severed {
            // A simulated queue pair is a stream, which unlike a device has not been emptied in this pass.
            while self.serve(ep, |pair, resources| pair.read_stream(resources, handler)) {}
            self.end_connection(ep, end);
        }
    }

    #[cold]
    pub(super) fn end_connection(&mut self, ep: EpId, end: End) {
        // A peer that cannot be told finds out by its probe.
        let _ = self.try_end_connection(ep, end);
    }

    /// The one way out of `ConnState::Open`, so that a connection ends exactly once. It ends even on an error.
    fn try_end_connection(&mut self, ep: EpId, end: End) -> Result<(), Error> {
        let Some(endpoint) = self.endpoints.get_mut(ep).filter(|endpoint| matches!(endpoint.state, ConnState::Open(_)))
        else {
            return Ok(());
        };
        let ConnState::Open(connection) = mem::replace(&mut endpoint.state, ConnState::Disconnected) else {
            return Ok(());
        };
        self.backlogged.retain(|listed| *listed != ep);
        self.severed.retain(|(listed, _)| *listed != ep);
        let has_granted = endpoint.path_state.as_ref().is_some_and(|state| state.has_granted);
        let retired = connection.pair.close(&mut self.resources, end, has_granted, |pipe, resources| match pipe {
            Pipe::Shm(pipe) => self.rings.remove(ep, pipe, resources),
            Pipe::Stream(_) => self.streams.remove(ep),
            Pipe::Verbs(pipe) => {
                let device = resources.devices.of(&pipe);
                pipe.close(device);
            }
        });
        if let Some(state) = &mut endpoint.path_state {
            state.retired = retired;
        }
        self.with_managers(|managers, resources| managers.release(resources, ep))
    }
}

#[test]
fn an_endpoint_stays_small() {
    assert!(size_of::<Endpoint>() <= 512, "{} bytes", size_of::<Endpoint>());
}
