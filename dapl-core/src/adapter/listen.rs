//! Public service points.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use super::manager::Attempt;
use super::{Adapter, Alarm, CrId, PspId};
use crate::cm::scm::Answerer;
use crate::engine::Event;
use crate::net::{Interest, Socket, Token, is_transient};
use crate::{Error, LinkKind, Manager, Secret};

/// Draws of a qualifier that is free on every link.
const DRAWS: u32 = 64;
/// How long a listener rests when it cannot accept, which would otherwise keep it ready for ever.
const REST: Duration = Duration::from_millis(100);

pub(super) struct ServicePoint {
    context: u64,
    qualifier: u16,
    secret: Option<Secret>,
    listeners: Vec<(LinkKind, Socket)>,
    complained: bool,
}

#[derive(Clone, Copy)]
struct Binding {
    ip: Option<IpAddr>,
    exclusive: bool,
}

impl Adapter {
    /// Listens on every link, at `qualifier` or a free one, which it returns. On tcp the qualifier is the port.
    ///
    /// Only a requester with the same `secret` is heard. Requests carry `context`.
    pub fn listen(
        &mut self,
        qualifier: Option<u16>,
        secret: Option<Secret>,
        context: u64,
    ) -> Result<(PspId, u16), Error> {
        self.listen_as(Binding { ip: self.address.sole_ip(), exclusive: false }, qualifier, secret, context)
    }

    /// As [`listen`](Self::listen), at `ip` alone if there is one. Whatever the links and the IP addresses, only one
    /// such service point on a host can have a qualifier.
    pub fn listen_at(
        &mut self,
        ip: Option<IpAddr>,
        qualifier: Option<u16>,
        secret: Option<Secret>,
        context: u64,
    ) -> Result<(PspId, u16), Error> {
        self.listen_as(Binding { ip: ip.or(self.address.sole_ip()), exclusive: true }, qualifier, secret, context)
    }

    fn listen_as(
        &mut self,
        binding: Binding,
        qualifier: Option<u16>,
        secret: Option<Secret>,
        context: u64,
    ) -> Result<(PspId, u16), Error> {
        if qualifier == Some(0) {
            return Err(Error::InvalidParameter("a connection qualifier is from 1 to 65535".into()));
        }
        let in_use = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let mut draws = 1;
        loop {
            match (self.try_listen(binding, qualifier.unwrap_or(0), secret, context), qualifier) {
                (Err(error), Some(qualifier)) if in_use(&error) => return Err(Error::QualifierInUse(qualifier)),
                (Err(error), None) if in_use(&error) && draws < DRAWS => draws += 1,
                (bound, _) => return bound.map_err(Error::system("listen for connections")),
            }
        }
    }

    fn try_listen(
        &mut self,
        binding: Binding,
        qualifier: u16,
        secret: Option<Secret>,
        context: u64,
    ) -> io::Result<(PspId, u16)> {
        let (listeners, qualifier) = self.bind(binding, qualifier)?;
        let psp = self.service_points.insert(ServicePoint { context, qualifier, secret, listeners, complained: false });
        let listening = self.watch_listeners(psp, true).map(|()| qualifier);
        #[cfg(feature = "verbs")]
        let listening = match &mut self.cma {
            Some(cma) => listening.and_then(|_| cma.listen(super::cma::Listener { psp, context, secret }, qualifier)),
            None => listening,
        };
        if let (Some(ucm), Ok(qualifier)) = (&mut self.ucm, &listening) {
            ucm.listen(psp, *qualifier, secret, context);
        }
        listening.map(|qualifier| (psp, qualifier)).inspect_err(|_| drop(self.service_points.remove(psp)))
    }

    /// Stops listening. Requests that the handler has been given can still be answered.
    pub fn unlisten(&mut self, psp: PspId) {
        self.service_points.remove(psp);
        #[cfg(feature = "verbs")]
        self.cma.iter_mut().for_each(|cma| cma.unlisten(psp, &mut self.commons.events));
        self.ucm_unlisten(psp);
        let handshakes = &mut self.handshakes;
        self.commons.events.retain(|event| match *event {
            Event::Request { cr: CrId(Attempt::Scm(cr)), .. }
                if handshakes.get(cr).is_some_and(|handshake| handshake.came_to(psp)) =>
            {
                handshakes.remove(cr);
                false
            }
            _ => true,
        });
        handshakes.retain(|_, handshake| !(handshake.came_to(psp) && handshake.is_unproven()));
    }

    /// The links that streams to the Unix listener can open, or those to the other.
    fn links_behind(&self, local: bool) -> impl Iterator<Item = LinkKind> {
        let by_scm = |link: &LinkKind| self.meets_by_socket || self.address.manager_of(*link) == Manager::Scm;
        self.links.iter().copied().filter(by_scm).filter(move |link| (*link == LinkKind::Shm) == local)
    }

    /// The network goes first, since the kernel picks a free port and the Unix socket can follow it.
    fn bind(
        &self,
        Binding { ip, exclusive }: Binding,
        mut qualifier: u16,
    ) -> io::Result<(Vec<(LinkKind, Socket)>, u16)> {
        let mut listeners = Vec::new();
        // The Unix socket's name is what keeps others on the host from the qualifier.
        let claim = (exclusive && self.commons.net.is_real()).then_some(LinkKind::Shm);
        for link in self.links_behind(false).next().into_iter().chain(self.links_behind(true).next().or(claim)) {
            let socket;
            (socket, qualifier) = self.commons.net.listen(link, ip, qualifier)?;
            listeners.push((link, socket));
        }
        if let Some(ucm) = &self.ucm {
            qualifier = ucm.free_qualifier(qualifier).ok_or(io::ErrorKind::AddrInUse)?;
        }
        Ok((listeners, qualifier))
    }

    pub(super) fn watch_listeners(&mut self, psp: PspId, watch: bool) -> io::Result<()> {
        let wanted = watch.then_some((Token::Listener(psp), Interest::Read));
        let mut listeners = self.service_points.get_mut(psp).into_iter().flat_map(|point| &mut point.listeners);
        listeners.try_for_each(|(_, socket)| self.commons.net.watch(socket, wanted))
    }

    pub(super) fn accept_streams(&mut self, psp: PspId) {
        let Err(error) = self.try_accept_streams(psp) else { return };
        if let Some(point) = self.service_points.get_mut(psp)
            && !std::mem::replace(&mut point.complained, true)
        {
            tracing::warn!("{error}");
        }
        // If even this fails, the next pass comes here again.
        let _ = self.watch_listeners(psp, false);
        self.set_alarm(self.now() + REST, Alarm::ResumeListening(psp));
    }

    fn try_accept_streams(&mut self, psp: PspId) -> Result<(), Error> {
        let mut index = 0;
        while let Some(point) = self.service_points.get(psp)
            && let Some((link, listener)) = point.listeners.get(index)
        {
            match listener.accept() {
                Ok(socket) => {
                    let links = self.links_behind(*link == LinkKind::Shm).fold(0, |bits, link| bits | link.bit());
                    let answerer = Answerer::new(point.secret, self.new_secret()?.to_bytes(), links, self.now());
                    self.start_answering(answerer, psp, point.context, point.qualifier, *link, socket);
                }
                Err(error) if is_transient(&error) || error.kind() == io::ErrorKind::ConnectionAborted => index += 1,
                Err(error) => return Err(Error::system("accept a connection")(error)),
            }
        }
        Ok(())
    }
}
