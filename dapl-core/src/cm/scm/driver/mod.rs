//! The I/O of the socket connection manager.

mod verbs;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use slotmap::{SecondaryMap, SlotMap};

use super::listener::Listener;
use super::paths::PathHistory;
use super::stream::Stream;
use super::{Action, Failure, Greeting, Input, Kind, Requester, Responder};
use crate::cm::driver::{ConnectRequest, Driver, Notice, RequestInfo, stale_request};
use crate::cm::pending_qp::PendingQp;
use crate::cm::shortage::DescriptorShortage;
use crate::cm::slower_link::SlowerLinkWarnings;
use crate::cm::{LocalEp, Rejection, Report, ServicePoint};
use crate::link::{End, Resources};
use crate::os::{HostTimeout, Socket, Timers, is_shortage, is_transient};
use crate::types::{
    ConnId, EpId, Error, Flow, HandshakeId, IaAddress, LinkKind, MAX_PRIVATE_DATA, Path, PspId, Purpose, Qualifiers,
    Route, common_prefix,
};

/// The most accepted sockets whose peers have yet to prove the secret. Others stay in the kernel's backlog.
pub const MAX_UNPROVEN: usize = 256;
/// How long such a socket keeps its place while others want it. A requester that loses it tries again.
const UNPROVEN_GRACE: Duration = Duration::from_millis(500);
/// The most sockets that one pass takes from a listener, so that a flood leaves time for the job.
const ACCEPTS_PER_PASS: usize = 64;
/// How long a listener that cannot accept is left out of the poll, where it would be ready all the time.
const LISTENER_PAUSE: Duration = Duration::from_millis(10);
/// A dial that waits for a descriptor tries again within this time.
const SHORTAGE_RECHECK: Duration = Duration::from_millis(150);

pub(in crate::cm) struct SocketDriver {
    /// The links whose connections it makes.
    links: Vec<LinkKind>,
    folder_host: Option<u64>,
    listeners: SecondaryMap<PspId, Listener>,
    handshakes: SlotMap<HandshakeId, Handshake>,
    /// Accepted sockets and when they came, oldest first. Some have given their proof or gone since.
    unproven: VecDeque<(HandshakeId, Duration)>,
    /// The sockets of open verbs connections. A byte on one is a disconnect, and its end without one is a death.
    control_sockets: HashMap<HandshakeId, (EpId, Socket)>,
    last_fallback: Option<Fallback>,
    /// The addresses of peers with which a connection has been made.
    reached: HashSet<IpAddr>,
    paths: PathHistory,
    warnings: SlowerLinkWarnings,
    shortage: DescriptorShortage,
    host_timeout: HostTimeout,
    timers: Timers<Timer>,
    notices: VecDeque<Notice>,
}

/// A peer's best address that failed, and the one that worked in its place.
#[derive(Clone, Copy)]
struct Fallback {
    failed: IpAddr,
    served: IpAddr,
}

struct Handshake {
    role: Role,
    /// The service point's.
    qualifier: u16,
    /// A responder has none until the consumer accepts.
    ep: Option<LocalEp>,
    stream: Option<Box<Stream>>,
    /// The time of its latest timer.
    deadline: Option<Duration>,
}

enum Role {
    Requester(Requester),
    Responder(Responder, PspId),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Handshake(HandshakeId),
    ResumeListening(PspId),
    /// Only makes sure that [`Driver::expire`] is called.
    Recheck,
}

impl Handshake {
    fn tries_one_path(&self) -> bool {
        matches!(&self.role, Role::Requester(requester) if requester.sole_path().is_some())
    }

    fn is_unproven(&self) -> bool {
        matches!(&self.role, Role::Responder(responder, _) if responder.is_unproven())
    }
}

impl Driver for SocketDriver {
    fn listen(
        &mut self,
        resources: &mut Resources,
        psp: PspId,
        point: ServicePoint,
        qualifier: u16,
    ) -> io::Result<u16> {
        let mut listener = Listener::bind(&resources.net, &self.links, self.folder_host, point, qualifier)?;
        listener.watch(&mut resources.net, Some(psp))?;
        let qualifier = listener.qualifier;
        self.listeners.insert(psp, listener);
        Ok(qualifier)
    }

    fn unlisten(&mut self, psp: PspId) {
        self.listeners.remove(psp);
        let came_to_it = |handshake: &Handshake| matches!(handshake.role, Role::Responder(_, its) if its == psp);
        self.handshakes.retain(|_, handshake| !(came_to_it(handshake) && handshake.is_unproven()));
    }

    fn request_room(&self, _has_secret: bool) -> usize {
        MAX_PRIVATE_DATA
    }

    fn connect(
        &mut self,
        resources: &mut Resources,
        request: &ConnectRequest,
        mut routes: Vec<Route>,
    ) -> Result<ConnId, Error> {
        // The network that led to one host is likely to lead to the next, which saves waiting for the others again.
        if let Some(Fallback { served, .. }) = self.last_fallback {
            for same_link in routes.chunk_by_mut(|a, b| a.link == b.link) {
                same_link.sort_by_key(|route| Reverse(common_prefix(route.ip, served)));
            }
        }
        let ConnectRequest { ep, target, private_data, expiry, along } = request;
        let (nonce, now) = (resources.net.secret()?.to_bytes(), resources.net.now());
        let timeout = expiry.map(|expiry| expiry.saturating_sub(now));
        let along = along.map(|path| (path, self.narrow_routes(&mut routes, path, &target.address)));
        let mut requester =
            Requester::new(routes, target.secret, nonce, private_data, now, timeout, self.host_timeout.limit())
                .with_ports(verbs::advertised_ports(resources));
        if let Some((path, sure_routes)) = along {
            requester = requester.along(path, sure_routes);
        }
        let role = Role::Requester(requester);
        let handshake = Handshake { role, qualifier: target.qualifier, ep: Some(*ep), stream: None, deadline: None };
        let id = self.handshakes.insert(handshake);
        self.step(resources, id, Input::Timer);
        Ok(ConnId::of(id))
    }

    fn request(&self, id: ConnId) -> Option<RequestInfo> {
        let Handshake { role: Role::Responder(responder, psp), stream, .. } = self.handshakes.get(id.key())? else {
            return None;
        };
        Some(RequestInfo {
            psp: *psp,
            is_datagram: responder.asks_for_datagrams()?,
            from: stream.as_ref().and_then(|stream| stream.socket.peer()),
            needs_qp: stream.as_ref().is_some_and(|stream| stream.link == LinkKind::Verbs),
        })
    }

    fn accept(&mut self, resources: &mut Resources, id: ConnId, ep: LocalEp, private_data: &[u8]) -> Result<(), Error> {
        let id = id.key();
        self.unanswered(id)?;
        let greeting = self.answer(resources, id, ep, private_data)?;
        self.handshakes[id].ep = Some(ep);
        self.send(resources, id, &greeting);
        Ok(())
    }

    /// The handshake lasts until the requester hangs up, so that a slow socket still takes the whole greeting.
    fn reject(&mut self, resources: &mut Resources, id: ConnId, rejection: Rejection<'_>) -> Result<(), Error> {
        let responder = self.unanswered(id.key())?;
        let greeting = match rejection {
            Rejection::ByConsumer(private_data) => responder.reply(Kind::Reject, private_data),
            Rejection::ByProvider(why) => responder.reply(Kind::Refuse, why.as_bytes()),
        };
        self.send(resources, id.key(), &greeting);
        Ok(())
    }

    fn release(&mut self, _: &mut Resources, id: ConnId) -> Result<(), Error> {
        self.handshakes.remove(id.key());
        if let Some((_, socket)) = self.control_sockets.remove(&id.key()) {
            // It fails only if the peer is gone already.
            let _ = socket.write(&[0]);
        }
        Ok(())
    }

    fn poll(&mut self, resources: &mut Resources) {
        for id in self.handshakes.keys().collect::<Vec<_>>() {
            self.serve_socket(resources, id, false);
        }
    }

    fn is_handshaking(&self) -> bool {
        !self.handshakes.is_empty()
    }

    fn deadline(&self) -> Option<Duration> {
        self.timers.deadline().into_iter().chain(self.host_timeout.deadline()).min()
    }

    fn expire(&mut self, resources: &mut Resources, now: Duration) {
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::Handshake(id) => self.step(resources, id, Input::Timer),
                Timer::ResumeListening(psp) => self.resume_listening(resources, psp),
                Timer::Recheck => {}
            }
        }
        if self.host_timeout.take_due(now) {
            self.fail_silent_streams(resources);
        }
        if self.shortage.relay(resources) {
            self.timers.set(&resources.net, now + SHORTAGE_RECHECK, Timer::Recheck);
        }
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }
}

/// Handshakes.
impl SocketDriver {
    pub fn new(links: Vec<LinkKind>, folder_host: Option<u64>, host_timeout: Duration) -> Self {
        Self {
            links,
            folder_host,
            listeners: SecondaryMap::default(),
            handshakes: SlotMap::default(),
            unproven: VecDeque::new(),
            control_sockets: HashMap::new(),
            last_fallback: None,
            reached: HashSet::new(),
            paths: PathHistory::default(),
            warnings: SlowerLinkWarnings::default(),
            shortage: DescriptorShortage::new(),
            host_timeout: HostTimeout::new(host_timeout),
            timers: Timers::new(),
            notices: VecDeque::new(),
        }
    }

    pub fn awaits_host(&self, ep: EpId) -> bool {
        self.handshakes.values().any(|handshake| match (&handshake.role, &handshake.ep) {
            (Role::Requester(requester), Some(local)) => local.id == ep && requester.awaits_host(),
            _ => false,
        })
    }

    pub fn handshakes(&self) -> usize {
        self.handshakes.len()
    }

    /// Orders the routes for a handshake along `path`, and gives how many are known to lead to the peer's host.
    fn narrow_routes(&self, routes: &mut Vec<Route>, path: Path, peer: &IaAddress) -> usize {
        // On RoCE the handshake can take the path itself, which spares the card a slow search for a dead neighbour.
        let is_on_path = |route: &Route| route.ip == path.peer;
        if self.reached.contains(&path.peer) && routes.iter().any(is_on_path) {
            routes.retain(is_on_path);
        }
        let has_one_ip = peer.ips().count() == 1;
        let is_sure = |route: &Route| has_one_ip || route.ip.is_loopback() || self.reached.contains(&route.ip);
        routes.sort_by_key(|route| (!is_on_path(route), !is_sure(route)));
        routes.iter().take_while(|route| is_sure(route)).count()
    }

    /// The socket of a handshake is ready, or the control socket that it left.
    pub fn serve_socket(&mut self, resources: &mut Resources, id: HandshakeId, writable: bool) {
        if let Some((ep, socket)) = self.control_sockets.get(&id) {
            let end = match socket.read(&mut [0]) {
                Ok(0) => End::vanished(),
                Ok(_) => End::Disconnected,
                Err(error) if is_transient(&error) => return,
                // The socket's network has failed. Whether the peer lives is for the connection's probes to say.
                Err(error) if error.kind() == ErrorKind::TimedOut || socket.silence().is_some() => {
                    tracing::info!("a verbs connection goes on without its socket: {error}");
                    return drop(self.control_sockets.remove(&id));
                }
                Err(error) => End::socket_failed(&error),
            };
            return self.notices.push_back(Notice::Report(*ep, Report::Ended(end)));
        }
        if writable && self.stream(id).is_some() && self.with_stream(resources, id, Stream::flush) == Some(true) {
            self.step(resources, id, Input::Connected);
        }
        match self.stream(id).map(Stream::receive) {
            Some(Ok(Some(greeting))) => self.step(resources, id, Input::Greeting(&greeting)),
            Some(Err(failure)) => self.step(resources, id, Input::Failed(failure)),
            Some(Ok(None)) | None => {}
        }
    }

    /// Gives a handshake's state machine one input, and does what it asks.
    fn step(&mut self, resources: &mut Resources, id: HandshakeId, input: Input<'_>) {
        if let Input::Failed(failure) = &input {
            tracing::debug!("a handshake's stream failed: {failure:?}");
            if matches!(failure, Failure::NoDescriptor(_)) {
                self.report_shortage(resources);
            }
        }
        let Some(handshake) = self.handshakes.get_mut(id) else { return };
        let now = resources.net.now();
        let (action, deadline) = match &mut handshake.role {
            Role::Requester(requester) => (requester.handle(input, now), requester.deadline()),
            Role::Responder(responder, _) => (responder.handle(input, now), responder.deadline()),
        };
        if mem::replace(&mut handshake.deadline, deadline) != deadline
            && let Some(deadline) = deadline
        {
            self.timers.set(&resources.net, deadline, Timer::Handshake(id));
        }
        match action {
            None => {}
            Some(Action::Dial(route, hello)) => self.dial(resources, id, route, &hello),
            Some(Action::HangUp) => handshake.stream = None,
            Some(Action::Send(greeting)) => _ = self.send(resources, id, &greeting),
            Some(Action::Deliver(private_data)) => self.deliver(resources, id, private_data),
            Some(Action::ChoosePath(ports)) => self.begin_path_search(resources, id, &ports),
            Some(Action::ProvePath) => self.prove_path(resources, id),
            Some(Action::Probe) => self.probe_path(resources, id),
            Some(Action::FailPath(why)) => self.fail_path(resources, id, why),
            Some(Action::RetryPaths) => self.search_paths_again(resources, id),
            Some(Action::AnswerAgain(private_data)) => self.answer_again(resources, id, &private_data),
            Some(Action::Establish(ready, private_data)) => self.establish(resources, id, ready, private_data),
            Some(Action::Fail(event)) => {
                let ep = self.handshakes.remove(id).and_then(|handshake| handshake.ep);
                self.notices.extend(ep.map(|ep| Notice::failed(ep.id, event)));
            }
        }
    }

    fn dial(&mut self, resources: &mut Resources, id: HandshakeId, route: Route, hello: &Greeting) {
        if let Err(failure) = self.open_stream(resources, id, route) {
            self.step(resources, id, Input::Failed(failure));
        } else if self.send(resources, id, hello) {
            self.step(resources, id, Input::Connected);
        }
    }

    fn open_stream(&mut self, resources: &mut Resources, id: HandshakeId, route: Route) -> Result<(), Failure> {
        let handshake = &mut self.handshakes[id];
        handshake.stream = None;
        resources.net.check_room(Purpose::Dial)?;
        let mut stream = Stream::new(resources.net.dial(route, handshake.qualifier)?, route.link, id);
        // It is taken now, so that the next dial sees a shortage. The choice of a path reports a failure.
        if let (LinkKind::Verbs, Some(ep)) = (route.link, handshake.ep.filter(|_| !handshake.tries_one_path())) {
            stream.qp = PendingQp::new(resources, ep, 0).ok();
        }
        handshake.stream = Some(stream);
        if route.link != LinkKind::Shm {
            self.host_timeout.schedule(&resources.net);
        }
        Ok(())
    }

    /// Reports a request whose proof is good.
    fn deliver(&mut self, resources: &mut Resources, id: HandshakeId, private_data: Vec<u8>) {
        let Handshake { role: Role::Responder(responder, psp), stream: Some(stream), .. } = &mut self.handshakes[id]
        else {
            return;
        };
        stream.set_peer_ports(&responder.peer_ports);
        stream.adopt_requested_link(&self.links);
        let Err(error) = stream.attach_memory() else {
            return self.notices.push_back(Notice::Request { id: ConnId::of(id), psp: *psp, private_data });
        };
        // The requester tries again, and in the end tries its other links.
        self.handshakes.remove(id);
        if is_shortage(&error) {
            self.report_shortage(resources);
        } else {
            tracing::warn!("a peer must wait to connect: {}", Error::system("map its shared memory")(error));
        }
    }

    fn establish(
        &mut self,
        resources: &mut Resources,
        id: HandshakeId,
        ready: Option<Greeting>,
        private_data: Vec<u8>,
    ) {
        // The peer has answered a reject as if it were an accept.
        let Some(LocalEp { id: ep, .. }) = self.handshakes[id].ep else { return drop(self.handshakes.remove(id)) };
        let complete = |stream: &mut Stream, resources: &mut Resources| stream.complete(resources, ep, ready.as_ref());
        if self.with_stream(resources, id, complete).is_none() {
            return;
        }
        self.report_detour(resources, id);
        let Some(Handshake { role, qualifier, stream: Some(stream), .. }) = self.handshakes.remove(id) else { return };
        let (local, remote) = (stream.link != LinkKind::Shm).then(|| stream.socket.ports()).flatten().unwrap_or((0, 0));
        self.reached.extend(stream.socket.peer().map(|peer| peer.ip().to_canonical()));
        let qualifiers = match role {
            Role::Requester(requester) => {
                self.remember_fallback(&requester);
                Qualifiers { local, remote: qualifier }
            }
            Role::Responder(..) => Qualifiers { local: qualifier, remote },
        };
        let (report, socket) = stream.finish(resources, qualifiers, private_data);
        if let (Report::Connected(_), Some(socket)) = (&report, socket) {
            self.control_sockets.insert(id, (ep, socket));
        }
        self.notices.push_back(Notice::Report(ep, report));
    }

    fn remember_fallback(&mut self, requester: &Requester) {
        let (failures, Route { link, ip, .. }) = (requester.describe_failures(), requester.route());
        self.last_fallback.take_if(|fallback| fallback.failed == ip);
        if !failures.is_empty() && requester.sole_path().is_none() {
            match requester.lost_link() {
                Some(lost) => self.warnings.warn(ip, link, &format!("{lost} failed: {failures}")),
                None => tracing::info!("connected over {link} after better routes failed: {failures}"),
            }
            if !ip.is_loopback() {
                self.last_fallback = Some(Fallback { failed: requester.first_ip(), served: ip });
            }
        }
    }

    fn fail_silent_streams(&mut self, resources: &mut Resources) {
        for id in self.handshakes.keys().collect::<Vec<_>>() {
            let Some(handshake @ Handshake { stream: Some(stream), .. }) = self.handshakes.get(id) else { continue };
            if handshake.tries_one_path() && stream.socket.flow() == Flow::Silent {
                self.step(resources, id, Input::Failed(Failure::Transient("its path has gone silent".into())));
            } else if self.host_timeout.has_expired(&stream.socket) {
                self.step(resources, id, Input::Failed(Failure::Transient(self.host_timeout.cause())));
            }
        }
        if !self.handshakes.is_empty() {
            self.host_timeout.schedule(&resources.net);
        }
    }

    /// A request that the consumer has yet to answer.
    fn unanswered(&mut self, id: HandshakeId) -> Result<&mut Responder, Error> {
        Some(self.responder(id)?.0).filter(|responder| responder.is_deciding()).ok_or_else(stale_request)
    }

    /// It has no stream if the requester has gone.
    fn responder(&mut self, id: HandshakeId) -> Result<(&mut Responder, Option<&mut Stream>), Error> {
        match self.handshakes.get_mut(id) {
            Some(Handshake { role: Role::Responder(responder, _), stream, .. }) => {
                Ok((responder, stream.as_deref_mut()))
            }
            _ => Err(stale_request()),
        }
    }

    fn stream(&mut self, id: HandshakeId) -> Option<&mut Stream> {
        self.handshakes.get_mut(id)?.stream.as_deref_mut()
    }

    /// True if the socket took any of it.
    fn send(&mut self, resources: &mut Resources, id: HandshakeId, greeting: &Greeting) -> bool {
        let is_trusted = self.handshakes.get(id).and_then(|handshake| handshake.ep).is_some_and(|ep| ep.trusts_peer);
        let send = |stream: &mut Stream, resources: &mut Resources| stream.send(resources, greeting, is_trusted);
        self.with_stream(resources, id, send) == Some(true)
    }

    /// Runs `io` on the handshake's stream. If that fails, or there is no stream, the state machine is told.
    fn with_stream(
        &mut self,
        resources: &mut Resources,
        id: HandshakeId,
        io: impl FnOnce(&mut Stream, &mut Resources) -> io::Result<bool>,
    ) -> Option<bool> {
        let result = self.stream(id).map_or(Err(ErrorKind::NotConnected.into()), |stream| io(stream, resources));
        result.map_err(|error| self.step(resources, id, Input::Failed(error.into()))).ok()
    }
}

/// Accepting sockets.
impl SocketDriver {
    /// One of the service point's listening sockets is ready.
    pub fn serve_listener(&mut self, resources: &mut Resources, psp: PspId) {
        match self.accept_sockets(resources, psp) {
            Ok(true) => return,
            Ok(false) => {}
            Err(Error::System { source, .. }) if is_shortage(&source) => self.report_shortage(resources),
            Err(error) => {
                if self.listeners.get_mut(psp).is_some_and(|listener| !mem::replace(&mut listener.warned, true)) {
                    tracing::warn!("{error}");
                }
            }
        }
        self.pause_listening(resources, psp);
    }

    /// False if it had to stop because too many sockets are unproven.
    fn accept_sockets(&mut self, resources: &mut Resources, psp: PspId) -> Result<bool, Error> {
        let (mut index, mut accepted) = (0, 0);
        while accepted < ACCEPTS_PER_PASS {
            if self.unproven.len() >= MAX_UNPROVEN {
                self.drop_overdue_unproven(resources.net.now());
                if self.unproven.len() >= MAX_UNPROVEN {
                    return Ok(false);
                }
            }
            let Some((link, listening)) = self.listeners.get(psp).and_then(|listener| listener.sockets.get(index))
            else {
                break;
            };
            match resources.net.check_room(Purpose::Accept).and_then(|()| listening.accept()) {
                Ok(socket) => {
                    self.start_responder(resources, psp, *link, socket)?;
                    accepted += 1;
                }
                Err(error) if is_transient(&error) || error.kind() == ErrorKind::ConnectionAborted => index += 1,
                // The last descriptor went to a socket, and perhaps no other is waiting.
                Err(error) if is_shortage(&error) && accepted > 0 => break,
                Err(error) => return Err(Error::system("accept a connection")(error)),
            }
        }
        Ok(true)
    }

    fn start_responder(
        &mut self,
        resources: &mut Resources,
        psp: PspId,
        link: LinkKind,
        socket: Socket,
    ) -> Result<(), Error> {
        let (now, &Listener { secret, qualifier, .. }) = (resources.net.now(), &self.listeners[psp]);
        // A Unix socket can open shm alone, and a TCP socket any other link.
        let served = self.links.iter().filter(|other| (**other == LinkKind::Shm) == (link == LinkKind::Shm));
        let links = served.fold(0, |bits, link| bits | link.bit());
        let responder = Responder::new(secret, resources.net.secret()?.to_bytes(), links, now);
        let role = Role::Responder(responder.with_ports(verbs::advertised_ports(resources)), psp);
        let id = self.handshakes.insert(Handshake { role, qualifier, ep: None, stream: None, deadline: None });
        self.handshakes[id].stream = Some(Stream::new(socket, link, id));
        if link != LinkKind::Shm {
            self.host_timeout.schedule(&resources.net);
        }
        self.step(resources, id, Input::Connected);
        self.serve_socket(resources, id, true);
        self.unproven.push_back((id, now));
        Ok(())
    }

    fn pause_listening(&mut self, resources: &mut Resources, psp: PspId) {
        if let Some(listener) = self.listeners.get_mut(psp) {
            // If this fails, the listener is still ready in the next pass, which tries again.
            let _ = listener.watch(&mut resources.net, None);
            self.timers.set(&resources.net, resources.net.now() + LISTENER_PAUSE, Timer::ResumeListening(psp));
        }
    }

    fn resume_listening(&mut self, resources: &mut Resources, psp: PspId) {
        if self.listeners.get_mut(psp).is_some_and(|listener| listener.watch(&mut resources.net, Some(psp)).is_err()) {
            self.pause_listening(resources, psp);
        }
    }

    /// Closes the unproven sockets whose grace is over, and leaves in the list only those that are still unproven.
    fn drop_overdue_unproven(&mut self, now: Duration) {
        self.unproven.retain(|&(id, arrived)| {
            let is_unproven = self.handshakes.get(id).is_some_and(Handshake::is_unproven);
            let is_overdue = is_unproven && now - arrived >= UNPROVEN_GRACE;
            if is_overdue {
                self.handshakes.remove(id);
            }
            is_unproven && !is_overdue
        });
    }

    fn report_shortage(&mut self, resources: &mut Resources) {
        self.drop_overdue_unproven(resources.net.now());
        self.shortage.report(resources);
    }
}
