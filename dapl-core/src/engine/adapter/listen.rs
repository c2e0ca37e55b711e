//! Public service points.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Adapter, Alarm, CrId, HandshakeId, PspId};
use crate::cm::scm::Answerer;
use crate::os::{Socket, SocketFile, is_shortage, is_transient};
use crate::types::{Attempt, Error, Event, Interest, LinkKind, Manager, Purpose, Secret, Token};

/// Draws of a qualifier that is free on every link.
const DRAWS: usize = 64;
/// How long a listener rests when it cannot accept, which would otherwise keep it ready for ever.
const REST: Duration = Duration::from_millis(10);
/// The most streams that may be waiting to prove themselves. Others stay in the kernel's backlog.
pub const MAX_UNPROVEN: usize = 256;
/// How long such a stream keeps its place while others want it. A requester that loses it tries again.
const GRACE: Duration = Duration::from_millis(500);
/// The most streams that one pass takes from a listener, so that a flood leaves time for the job.
const ACCEPTS_PER_PASS: usize = 64;

pub(super) struct ServicePoint {
    context: u64,
    qualifier: u16,
    secret: Option<Secret>,
    listeners: Vec<(LinkKind, Socket)>,
    _file: Option<SocketFile>,
    complained: bool,
}

/// What an adapter's service points share.
#[derive(Default)]
pub(super) struct Reception {
    /// The qualifiers to draw from.
    pub ports: Option<RangeInclusive<u16>>,
    /// Accepted streams and the times of their arrival, oldest first. Some have proved themselves or gone since.
    newcomers: VecDeque<(HandshakeId, Duration)>,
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
        let candidates: Vec<u16> = match (qualifier, self.reception.ports.clone()) {
            (Some(qualifier), _) => vec![qualifier],
            (None, None) => vec![0; DRAWS],
            (None, Some(ports)) => {
                // Ranks that start together should not all try the same ports in the same order.
                let mut ports: Vec<_> = ports.collect();
                let start = self.new_secret()?.fingerprint().checked_rem(ports.len() as u128).unwrap_or(0);
                ports.rotate_left(start as usize);
                ports
            }
        };
        for candidate in candidates {
            match self.try_listen(binding, candidate, secret, context) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                bound => return bound.map_err(Error::system("listen for connections")),
            }
        }
        let setting = if self.reception.ports.is_some() { "HAWSER_PORTS" } else { "net.ipv4.ip_local_port_range" };
        let exhausted = io::Error::other(format!("every port of {setting} is in use; widen it"));
        Err(qualifier.map_or_else(|| Error::system("listen for connections")(exhausted), Error::QualifierInUse))
    }

    fn try_listen(
        &mut self,
        binding: Binding,
        qualifier: u16,
        secret: Option<Secret>,
        context: u64,
    ) -> io::Result<(PspId, u16)> {
        let (mut listeners, qualifier) = self.bind(binding, qualifier)?;
        let in_folder = self.address.in_folder().map(|host| self.resources.net.listen_in_folder(host, qualifier));
        let (listener, _file) = in_folder.transpose()?.unzip();
        listeners.extend(listener.map(|socket| (LinkKind::Shm, socket)));
        let psp = self.service_points.insert(ServicePoint {
            context,
            qualifier,
            secret,
            listeners,
            _file,
            complained: false,
        });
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
        self.cma.iter_mut().for_each(|cma| cma.unlisten(psp, &mut self.resources.events));
        self.ucm_unlisten(psp);
        let handshakes = &mut self.handshakes;
        self.resources.events.retain(|event| match *event {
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
        let claim = (exclusive && self.resources.net.is_real()).then_some(LinkKind::Shm);
        for link in self.links_behind(false).next().into_iter().chain(self.links_behind(true).next().or(claim)) {
            let socket;
            (socket, qualifier) = self.resources.net.listen(link, ip, qualifier)?;
            listeners.push((link, socket));
        }
        if let Some(ucm) = &self.ucm {
            qualifier = ucm.free_qualifier(qualifier).ok_or(io::ErrorKind::AddrInUse)?;
        }
        Ok((listeners, qualifier))
    }

    fn watch_listeners(&mut self, psp: PspId, watch: bool) -> io::Result<()> {
        let wanted = watch.then_some((Token::Listener(psp), Interest::Read));
        let mut listeners = self.service_points.get_mut(psp).into_iter().flat_map(|point| &mut point.listeners);
        listeners.try_for_each(|(_, socket)| self.resources.net.watch(socket, wanted))
    }

    pub(super) fn resume_listening(&mut self, psp: PspId) {
        if self.watch_listeners(psp, true).is_err() {
            self.rest_listeners(psp);
        }
    }

    fn rest_listeners(&mut self, psp: PspId) {
        // If even this fails, the next pass comes here again.
        let _ = self.watch_listeners(psp, false);
        self.set_alarm(self.now() + REST, Alarm::ResumeListening(psp));
    }

    pub(super) fn accept_streams(&mut self, psp: PspId) {
        match self.try_accept_streams(psp) {
            Ok(true) => return,
            Ok(false) => {}
            Err(Error::System { source, .. }) if is_shortage(&source) => self.note_shortage(),
            Err(error) => {
                if let Some(point) = self.service_points.get_mut(psp)
                    && !std::mem::replace(&mut point.complained, true)
                {
                    tracing::warn!("{error}");
                }
            }
        }
        self.rest_listeners(psp);
    }

    /// False if too many streams have yet to prove themselves.
    fn try_accept_streams(&mut self, psp: PspId) -> Result<bool, Error> {
        let (mut index, mut accepted) = (0, 0);
        while accepted < ACCEPTS_PER_PASS {
            if self.reception.newcomers.len() >= MAX_UNPROVEN && self.drop_strangers() >= MAX_UNPROVEN {
                return Ok(false);
            }
            let Some(point) = self.service_points.get(psp) else { break };
            let Some(&(link, ref listener)) = point.listeners.get(index) else { break };
            match self.resources.net.check_room(Purpose::Accept).and_then(|()| listener.accept()) {
                Ok(socket) => {
                    let links = self.links_behind(link == LinkKind::Shm).fold(0, |bits, link| bits | link.bit());
                    let answerer = Answerer::new(point.secret, self.new_secret()?.to_bytes(), links, self.now());
                    let id = self.start_answering(answerer, psp, point.context, point.qualifier, link, socket);
                    self.reception.newcomers.push_back((id, self.now()));
                    accepted += 1;
                }
                Err(error) if is_transient(&error) || error.kind() == io::ErrorKind::ConnectionAborted => index += 1,
                // The last descriptor went to a stream, and no other may be waiting.
                Err(error) if is_shortage(&error) && accepted > 0 => break,
                Err(error) => return Err(Error::system("accept a connection")(error)),
            }
        }
        Ok(true)
    }

    /// Drops the unproven streams whose grace is over, and says how many are left.
    pub(super) fn drop_strangers(&mut self) -> usize {
        let now = self.now();
        self.reception.newcomers.retain(|&(id, arrived)| {
            let is_unproven = self.handshakes.get(id).is_some_and(|handshake| handshake.is_unproven());
            if is_unproven && now - arrived >= GRACE {
                return self.handshakes.remove(id).is_none();
            }
            is_unproven
        });
        self.reception.newcomers.len()
    }
}
