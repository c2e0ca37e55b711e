//! Hands each step of a connection's life to the connection manager that it belongs to.

use std::time::Duration;

use super::Target;
use super::endpoint::ConnState;
use super::{Adapter, EpId, check_private_data};
#[cfg(feature = "verbs")]
use crate::cm::rdmacm::Message;
use crate::cm::scm::Kind;
use crate::cm::ucm;
use crate::engine::Handler;
use crate::link::{End, Pipe};
use crate::os::{Socket, is_transient};
#[cfg(feature = "verbs")]
use crate::types::CallId;
use crate::types::{Attempt, ConnectionEvent, CrId, Error, MAX_PRIVATE_DATA, Manager, Route};

const NO_ROOM: &str = "the listener has no room for the request";

/// How the two sides of an open connection learn of each other's end.
pub(super) enum ControlPath {
    /// The pipe has the handshake's socket.
    InPipe,
    /// The handshake's socket. A byte on it is a disconnect, and its end without one a death.
    #[cfg_attr(not(feature = "verbs"), expect(dead_code))]
    Socket(Socket),
    #[cfg(feature = "verbs")]
    Cma(CallId),
    /// Datagrams tell of a disconnect, and the pipe's probe of a death.
    Ucm(ucm::Id),
}

impl Adapter {
    /// Asks `target` for a connection, over the best link that reaches it. One connection event follows.
    ///
    /// Without a `timeout` it waits for as long as the listener's process lives, or under `ucm` answers.
    pub fn connect(
        &mut self,
        ep: EpId,
        target: Target,
        private_data: &[u8],
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        check_private_data(private_data)?;
        self.check_unconnected(ep)?;
        let is_proxy = self.proxy_details(ep).is_some();
        let links: Vec<_> = self.links.iter().copied().filter(|link| link.is_verbs() || !is_proxy).collect();
        if let Some(ip) =
            target.address.ips().next().filter(|_| self.meets_by_socket && target.address.station().is_none())
        {
            let routes = links.into_iter().map(|link| Route { link, ip, folder: None }).collect();
            return self.scm_connect(ep, routes, &target, private_data, timeout);
        }
        match self.address.routes_to(&target.address, &links) {
            Ok(routes) if self.address.manager_of(routes[0].link) == Manager::Ucm => {
                self.ucm_connect(ep, target, private_data, timeout, self.routes_by_scm(routes))?;
            }
            #[cfg(feature = "verbs")]
            Ok(routes) if self.cma.is_some() && routes[0].link.is_verbs() => {
                self.cma_connect(ep, target, private_data, timeout, self.routes_by_scm(routes))?;
            }
            Ok(routes) => self.scm_connect(ep, self.routes_by_scm(routes), &target, private_data, timeout)?,
            Err(why) => self.fail_to_connect(ep, ConnectionEvent::Unreachable(why)),
        }
        Ok(())
    }

    /// The most private data that a request to `target` can carry. An accept can carry at least 128 bytes.
    pub fn request_room(&self, target: &Target) -> usize {
        let link = self.address.routes_to(&target.address, &self.links).ok().map(|routes| routes[0].link);
        #[cfg(feature = "verbs")]
        if self.cma.is_some() && link.is_some_and(|link| link.is_verbs()) {
            return Message::Request.room(target.secret.is_some());
        }
        let ucm = self.ucm.as_ref().filter(|_| link.is_some_and(|link| self.address.manager_of(link) == Manager::Ucm));
        ucm.map_or(MAX_PRIVATE_DATA, |ucm| ucm.room())
    }

    fn routes_by_scm(&self, mut routes: Vec<Route>) -> Vec<Route> {
        routes.retain(|route| self.address.manager_of(route.link) == Manager::Scm);
        routes
    }

    /// Accepts a request on an unconnected endpoint. One connection event follows. On an error nothing has changed.
    pub fn accept(&mut self, CrId(attempt): CrId, ep: EpId, private_data: &[u8]) -> Result<(), Error> {
        check_private_data(private_data)?;
        self.check_unconnected(ep)?;
        if self.asks_for_datagrams(CrId(attempt)).is_some_and(|asks| asks != self.proxy_details(ep).is_some()) {
            let why = "a datagram endpoint's request takes a datagram endpoint, and any other a reliable one";
            return Err(Error::InvalidParameter(why.into()));
        }
        self.endpoints[ep].state = ConnState::Accepting(attempt);
        let accepted = match attempt {
            Attempt::Scm(id) => self.scm_accept(id, ep, private_data),
            #[cfg(feature = "verbs")]
            Attempt::Cma(key) => self.cma_accept(key, ep, private_data),
            Attempt::Ucm(id) => self.ucm_accept(id, ep, private_data),
        };
        accepted.inspect_err(|_| self.endpoints[ep].state = ConnState::Unconnected)
    }

    /// Whether a request is a datagram endpoint's, if it is unanswered.
    pub fn asks_for_datagrams(&self, CrId(attempt): CrId) -> Option<bool> {
        match attempt {
            Attempt::Scm(id) => self.handshakes.get(id)?.asks_for_datagrams(),
            #[cfg(feature = "verbs")]
            Attempt::Cma(_) => Some(false),
            Attempt::Ucm(id) => self.ucm.as_ref()?.asks_for_datagrams(id),
        }
    }

    /// Without verbs there are no datagram endpoints.
    #[cfg(not(feature = "verbs"))]
    pub(super) fn proxy_details(&self, _: EpId) -> Option<crate::types::QpInfo> {
        None
    }

    /// Rejects a request. On an error nothing has changed.
    pub fn reject(&mut self, CrId(attempt): CrId, private_data: &[u8]) -> Result<(), Error> {
        check_private_data(private_data)?;
        match attempt {
            Attempt::Scm(id) => self.scm_decline(id, Kind::Reject, private_data),
            #[cfg(feature = "verbs")]
            Attempt::Cma(key) => self.cma()?.reject(key, private_data),
            Attempt::Ucm(id) => self.ucm_decline(id, ucm::Manager::reject, private_data),
        }
    }

    /// Turns away a request that the consumer never saw: the requester gets `NonPeerRejected`.
    pub fn refuse(&mut self, CrId(attempt): CrId) {
        // It fails only for a request that is answered already.
        let _ = match attempt {
            Attempt::Scm(id) => self.scm_decline(id, Kind::Refuse, NO_ROOM.as_bytes()),
            #[cfg(feature = "verbs")]
            Attempt::Cma(key) => self.cma().and_then(|cma| cma.refuse(key, NO_ROOM)),
            Attempt::Ucm(id) => self.ucm_decline(id, ucm::Manager::refuse, NO_ROOM.as_bytes()),
        };
    }

    /// Gives up a connection that is not yet open.
    pub(super) fn abandon(&mut self, attempt: Attempt) {
        match attempt {
            Attempt::Scm(id) => drop(self.handshakes.remove(id)),
            #[cfg(feature = "verbs")]
            Attempt::Cma(key) => self.cma.iter_mut().for_each(|cma| cma.release(key)),
            // A peer that cannot be told gives up by itself.
            Attempt::Ucm(id) => drop(self.ucm_release(id)),
        }
    }

    /// Tells the peer that this side's connection has ended, without waiting for it.
    pub(super) fn release(&mut self, control: ControlPath) -> Result<(), Error> {
        match control {
            ControlPath::InPipe => {}
            // It fails only if the peer is gone already.
            ControlPath::Socket(socket) => drop(socket.write(&[0])),
            #[cfg(feature = "verbs")]
            ControlPath::Cma(key) => self.cma.iter_mut().for_each(|cma| cma.release(key)),
            ControlPath::Ucm(id) => self.ucm_release(id)?,
        }
        Ok(())
    }

    /// Ends a connection in the next pass, after what has arrived on it.
    pub(super) fn sever(&mut self, ep: EpId, end: End) {
        if self.ep_link(ep).is_some() {
            self.severed.push((ep, end));
        }
    }

    /// The peer's manager says that its side has ended.
    pub(super) fn peer_disconnected(&mut self, ep: EpId) {
        self.sever(ep, End::Disconnected);
    }

    /// If the endpoint's socket is only a control, reads it, and returns true.
    pub(super) fn serve_control_socket(&mut self, ep: EpId) -> bool {
        let connection = self.endpoints.get_mut(ep).and_then(|endpoint| endpoint.connection());
        let Some(ControlPath::Socket(socket)) = connection.map(|connection| &connection.control) else { return false };
        match socket.read(&mut [0]) {
            Ok(0) => self.sever(ep, End::vanished()),
            Ok(_) => self.peer_disconnected(ep),
            Err(error) if is_transient(&error) => {}
            Err(error) => self.sever(ep, End::socket_failed(&error)),
        }
        true
    }

    /// An error that this side found says more than the disconnect that it caused.
    #[cold]
    pub(super) fn end_severed(&mut self, handler: &mut impl Handler) {
        let mut severed = std::mem::take(&mut self.severed);
        severed.sort_by_key(|(_, end)| matches!(end, End::Disconnected));
        for (ep, end) in severed {
            // A simulated queue pair is a stream, which unlike a device has not been emptied in this pass.
            while self.serve(ep, |pair, resources| {
                Ok(matches!(pair.pipe, Pipe::Stream(_)) && pair.receive(resources, handler)?)
            }) {}
            self.end_connection(ep, end);
        }
    }
}
