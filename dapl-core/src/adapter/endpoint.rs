//! The life of an endpoint: DAT's state machine.

use std::mem;
use std::time::Duration;

use super::{Adapter, CrId, EpId, check_private_data, stale};
use crate::cm::scm::Dialer;
use crate::engine::Event;
use crate::link::soft::QueuePair;
use crate::link::{End, Pipe};
use crate::{Close, ConnectionEvent, DtoError, EpState, Error, IaAddress, LinkKind, Secret};

/// The service point to connect to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// Its adapter.
    pub address: IaAddress,
    /// Its connection qualifier.
    pub qualifier: u16,
    /// The secret it listens with.
    pub secret: Option<Secret>,
}

pub(super) struct Endpoint {
    pub context: u64,
    pub zone: u32,
    pub life: Life,
}

#[expect(clippy::large_enum_variant, reason = "the data path reaches an open connection without a further pointer")]
pub(super) enum Life {
    Unconnected,
    Requesting(CrId),
    Accepting(CrId),
    Open(Connection),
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
        if let Life::Open(connection) = &mut self.life { Some(connection) } else { None }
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
        self.endpoints.insert(Endpoint { context, zone, life: Life::Unconnected })
    }

    /// Frees an endpoint, disconnecting it abruptly. No event of it follows, so give each its own context.
    pub fn free_ep(&mut self, ep: EpId) {
        // It fails only where there is nothing to disconnect.
        let _ = self.disconnect(ep, Close::Abrupt);
        let Some(Endpoint { context: freed, .. }) = self.endpoints.remove(ep) else { return };
        self.commons.events.retain(|event| match *event {
            Event::Connection { ep: subject, .. } | Event::Draining { ep: subject, .. } => subject != ep,
            Event::Completion { context, .. } => context != freed,
            Event::Request { .. } | Event::Timer => true,
        });
    }

    /// The state of an endpoint, unless it is freed.
    pub fn ep_state(&self, ep: EpId) -> Option<EpState> {
        Some(match &self.endpoints.get(ep)?.life {
            Life::Unconnected => EpState::Unconnected,
            Life::Requesting(_) => EpState::ActiveConnectionPending,
            Life::Accepting(_) => EpState::CompletionPending,
            Life::Open(connection) if connection.pair.is_draining() => EpState::DisconnectPending,
            Life::Open(_) => EpState::Connected,
            Life::Disconnected => EpState::Disconnected,
        })
    }

    /// The link that carries an endpoint's open connection.
    pub fn ep_link(&self, ep: EpId) -> Option<LinkKind> {
        if let Life::Open(connection) = &self.endpoints.get(ep)?.life { Some(connection.link) } else { None }
    }

    /// Why `link` is the one that this adapter uses for the adapter at `peer`, if that is known.
    pub fn explain_link(&self, link: LinkKind, peer: Option<&IaAddress>) -> String {
        let best = peer.and_then(|peer| self.address.routes_to(peer, &self.links).ok()).map(|routes| routes[0].link);
        match best {
            _ if link == LinkKind::Shm => "it is on this host".into(),
            _ if self.links[0] == link => {
                format!("HAWSER_LINKS here is {}", LinkKind::list(self.links.iter().copied()))
            }
            Some(best) if best == link => "it is on another host, or allows no better link".into(),
            Some(best) => format!("{best} failed, or the peer prefers {link}"),
            None => "the peer chose it".into(),
        }
    }

    /// Makes a disconnected endpoint unconnected again.
    pub fn reset(&mut self, ep: EpId) -> Result<(), Error> {
        let life = &mut self.endpoints.get_mut(ep).ok_or_else(|| stale("endpoint"))?.life;
        if !matches!(life, Life::Disconnected | Life::Unconnected) {
            return Err(Error::InvalidState("only a disconnected endpoint can be reset"));
        }
        *life = Life::Unconnected;
        Ok(())
    }

    /// Asks `target` for a connection, over the best link that reaches it. One connection event follows.
    ///
    /// Without a `timeout` it waits for as long as the listener's process lives.
    pub fn connect(
        &mut self,
        ep: EpId,
        target: Target,
        private_data: &[u8],
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        check_private_data(private_data)?;
        self.check_unconnected(ep)?;
        match self.address.routes_to(&target.address, &self.links) {
            Ok(routes) => {
                let nonce = self.new_secret()?.to_bytes();
                let dialer = Dialer::new(routes, target.secret, nonce, private_data, self.now(), timeout);
                self.start_dialing(ep, dialer, target.qualifier);
            }
            Err(why) => self.fail_to_connect(ep, ConnectionEvent::Unreachable(why)),
        }
        Ok(())
    }

    /// Ends a connection, or the attempt at one. It waits for nothing; `Disconnected` follows.
    pub fn disconnect(&mut self, ep: EpId, close: Close) -> Result<(), Error> {
        match &mut self.endpoints.get_mut(ep).ok_or_else(|| stale("endpoint"))?.life {
            Life::Unconnected => return Err(Error::InvalidState("the endpoint is not connected")),
            &mut (Life::Requesting(handshake) | Life::Accepting(handshake)) => {
                self.handshakes.remove(handshake);
                self.fail_to_connect(ep, ConnectionEvent::Disconnected);
            }
            Life::Open(connection) if close == Close::Graceful => {
                connection.pair.drain();
                connection.list_if_backlogged(ep, &mut self.backlogged);
            }
            Life::Open(_) => self.end_connection(ep, End::Disconnected),
            Life::Disconnected => {}
        }
        Ok(())
    }

    /// Breaks an open connection for an error that the handler found.
    pub fn fail(&mut self, ep: EpId, status: DtoError) {
        self.end_connection(ep, End::local(status, "an operation failed on this side"));
    }

    pub(super) fn check_unconnected(&self, ep: EpId) -> Result<(), Error> {
        match self.ep_state(ep).ok_or_else(|| stale("endpoint"))? {
            EpState::Unconnected => Ok(()),
            _ => Err(Error::InvalidState("the endpoint is in use, or must be reset first")),
        }
    }

    pub(super) fn fail_to_connect(&mut self, ep: EpId, event: ConnectionEvent) {
        let endpoint = &mut self.endpoints[ep];
        endpoint.life = Life::Disconnected;
        self.commons.events.push_back(Event::Connection { context: endpoint.context, ep, event });
    }

    pub(super) fn open_connection(&mut self, ep: EpId, link: LinkKind, pipe: Pipe, private_data: Vec<u8>) {
        match &pipe {
            Pipe::Shm(pipe) => self.rings.add(ep, pipe),
            Pipe::Stream(_) => self.sockets.add_stream(),
        }
        let Endpoint { context, zone, ref mut life } = self.endpoints[ep];
        *life = Life::Open(Connection { pair: QueuePair::new(pipe, ep, context, zone), link, listed: false });
        self.commons.events.push_back(Event::Connection {
            context,
            ep,
            event: ConnectionEvent::Established(private_data),
        });
    }

    /// The one way out of `Life::Open`, so that a connection ends exactly once.
    #[cold]
    pub(super) fn end_connection(&mut self, ep: EpId, end: End) {
        let Some(endpoint) = self.endpoints.get_mut(ep).filter(|endpoint| matches!(endpoint.life, Life::Open(_)))
        else {
            return;
        };
        let Life::Open(connection) = mem::replace(&mut endpoint.life, Life::Disconnected) else { return };
        self.backlogged.retain(|listed| *listed != ep);
        match connection.pair.close(&mut self.commons, end) {
            Pipe::Shm(pipe) => self.rings.remove(ep, pipe, &mut self.commons),
            Pipe::Stream(_) => self.sockets.remove_stream(ep),
        }
    }
}

#[test]
fn an_endpoint_stays_small() {
    assert!(size_of::<Endpoint>() <= 448, "{} bytes", size_of::<Endpoint>());
}
