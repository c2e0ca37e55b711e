//! Does the I/O for the socket connection manager, and hands each finished stream to its link.

use std::cmp::Reverse;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use super::Target;
use super::endpoint::ConnState;
use super::manager::ControlPath;
use super::{Adapter, Alarm, CrId, EpId, HandshakeId, PspId, stale};
use crate::cm::scm::{Action, Answerer, Dialer, Failure, GREETING_LEN, Greeting, Input, Kind, check_preamble};
use crate::link::shm::{Memory, Pool, ShmPipe};
use crate::link::tcp::StreamPipe;
#[cfg(feature = "verbs")]
use crate::link::verbs::{Pair, VerbsPipe};
use crate::link::{Pipe, Resources};
use crate::os::fork::CloseOnFork;
use crate::os::{Socket, is_shortage, is_transient};
use crate::types::{
    Attempt, ConnectionEvent, Error, Event, Interest, LinkKind, Purpose, Qualifiers, Route, Token, common_prefix,
};

pub(super) struct Handshake {
    role: Role,
    /// From the start for a dialer, from the accept for an answerer.
    ep: Option<EpId>,
    stream: Option<Box<Stream>>,
    alarm: Option<Duration>,
}

enum Role {
    Dialer { dialer: Dialer, qualifier: u16 },
    Answerer { answerer: Answerer, psp: PspId, context: u64, qualifier: u16 },
}

struct Stream {
    socket: Socket,
    link: LinkKind,
    token: Token,
    unsent: Vec<u8>,
    greeting: Greeting,
    filled: usize,
    /// The descriptors that came with `greeting`.
    files: Vec<CloseOnFork<OwnedFd>>,
    memory: Option<Memory>,
    #[cfg(feature = "verbs")]
    pair: Option<Pair>,
}

impl Handshake {
    pub fn came_to(&self, wanted: PspId) -> bool {
        matches!(self.role, Role::Answerer { psp, .. } if psp == wanted)
    }

    pub fn asks_for_datagrams(&self) -> Option<bool> {
        if let Role::Answerer { answerer, .. } = &self.role { answerer.asks_for_datagrams() } else { None }
    }

    pub fn peer(&self) -> Option<std::net::SocketAddr> {
        self.stream.as_ref()?.socket.peer()
    }

    pub fn socket(&self) -> Option<&Socket> {
        self.stream.as_ref().map(|stream| &stream.socket)
    }

    pub fn is_for_verbs(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.link.is_verbs())
    }

    pub fn is_unproven(&self) -> bool {
        matches!(&self.role, Role::Answerer { answerer, .. } if answerer.deadline().is_some())
    }
}

impl Stream {
    fn new(socket: Socket, link: LinkKind, id: HandshakeId) -> Box<Self> {
        let (unsent, files, memory) = Default::default();
        let (token, greeting) = (Token::Handshake(id), Greeting::new_zeroed());
        Box::new(Self {
            socket,
            link,
            token,
            unsent,
            greeting,
            filled: 0,
            files,
            memory,
            #[cfg(feature = "verbs")]
            pair: None,
        })
    }

    /// On shm, a request takes the rings and the sender's pool along, and an accept the sender's pool.
    fn send(&mut self, resources: &mut Resources, greeting: &Greeting) -> io::Result<bool> {
        self.unsent.extend_from_slice(greeting.as_bytes());
        let shares = self.link == LinkKind::Shm && (greeting.is(Kind::Request) || greeting.is(Kind::Accept));
        if let Some(pool) = resources.pool.as_ref().filter(|_| shares) {
            let created = greeting.is(Kind::Request).then(Memory::create).transpose()?;
            let files: Vec<_> = [pool.file()].into_iter().chain(created.iter().map(|(_, file)| file.as_fd())).collect();
            let len = self.socket.write_with(&[IoSlice::new(&self.unsent)], &files)?;
            self.unsent.drain(..len);
            self.memory = created.map(|(memory, _)| memory).or(self.memory.take());
        }
        self.flush(resources)
    }

    /// True if the socket took any bytes.
    fn flush(&mut self, resources: &mut Resources) -> io::Result<bool> {
        let before = self.unsent.len();
        while !self.unsent.is_empty() {
            match self.socket.write(&self.unsent) {
                Ok(len) => drop(self.unsent.drain(..len)),
                Err(error) if is_transient(&error) => break,
                Err(error) => return Err(error),
            }
        }
        let interest = if self.unsent.is_empty() { Interest::Read } else { Interest::ReadWrite };
        resources.net.watch(&mut self.socket, Some((self.token, interest)))?;
        Ok(self.unsent.len() < before)
    }

    fn receive(&mut self) -> Result<Option<Greeting>, Failure> {
        match self.socket.read_with(&mut self.greeting.as_mut_bytes()[self.filled..], &mut self.files) {
            Ok(0) => return Err(Failure::Passing("the listener closed the connection".into())),
            Ok(len) => self.filled += len,
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(classify(error)),
        }
        self.files.truncate(2);
        check_preamble(&self.greeting.as_bytes()[..self.filled]).map_err(Failure::Absent)?;
        let whole = self.filled == GREETING_LEN;
        self.filled %= GREETING_LEN;
        Ok(whole.then(|| self.greeting.clone()))
    }

    /// Maps the memory that came with a greeting that has proved itself.
    fn attach(&mut self) -> io::Result<()> {
        match (&std::mem::take(&mut self.files)[..], &mut self.memory) {
            _ if self.link != LinkKind::Shm => Ok(()),
            ([pool, rings], None) => self.memory.insert(Memory::attach(rings)?).attach_hub(pool),
            ([pool], Some(memory)) => memory.attach_hub(pool),
            // The kernel drops descriptors for which a process has no room.
            _ => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        }
    }

    fn into_pipe(self, pool: Option<&mut Pool>, token: Token) -> Option<(Pipe, ControlPath)> {
        #[cfg(feature = "verbs")]
        if let Some(pair) = self.pair {
            return Some((Pipe::Verbs(Box::new(VerbsPipe::new(pair))), ControlPath::Socket(self.socket)));
        }
        let pipe = match self.memory {
            Some(memory) => Pipe::Shm(ShmPipe::new(memory, self.socket, pool?)?),
            None => Pipe::Stream(StreamPipe::new(self.socket, token, &self.unsent)),
        };
        Some((pipe, ControlPath::InPipe))
    }
}

fn classify(error: io::Error) -> Failure {
    use ErrorKind::*;
    match error.kind() {
        ConnectionRefused => Failure::Absent("nobody listens there, so its process has ended or closed it".into()),
        WouldBlock | Interrupted | ConnectionReset | ConnectionAborted | BrokenPipe | TimedOut | NotConnected => {
            Failure::Passing(error.to_string())
        }
        _ if is_shortage(&error) => Failure::Short(Error::system("connect")(error).to_string()),
        // The last means that this user has more descriptors on their way through Unix sockets than one process may hold.
        _ if matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::ENOBUFS | libc::ETOOMANYREFS)) => {
            Failure::Passing(Error::system("connect")(error).to_string())
        }
        _ => Failure::Unusable(Error::system("connect")(error).to_string()),
    }
}

impl Adapter {
    /// How many connections are being made over sockets, in either direction.
    pub fn handshakes(&self) -> usize {
        self.handshakes.len()
    }

    pub(super) fn scm_connect(
        &mut self,
        ep: EpId,
        mut routes: Vec<Route>,
        target: &Target,
        private_data: &[u8],
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        // The network that led to one host is likely to lead to the next, which saves waiting for the others again.
        if let Some(detour) = self.detour {
            for ways in routes.chunk_by_mut(|a, b| a.link == b.link) {
                ways.sort_by_key(|route| Reverse(common_prefix(route.ip, detour)));
            }
        }
        let nonce = self.new_secret()?.to_bytes();
        let dialer = Dialer::new(routes, target.secret, nonce, private_data, self.now(), timeout, self.silence.limit);
        let role = Role::Dialer { dialer, qualifier: target.qualifier };
        let id = self.handshakes.insert(Handshake { role, ep: Some(ep), stream: None, alarm: None });
        self.endpoints[ep].state = ConnState::Requesting(Attempt::Scm(id));
        self.step(id, Input::Timer);
        Ok(())
    }

    pub(super) fn start_answering(
        &mut self,
        answerer: Answerer,
        psp: PspId,
        context: u64,
        qualifier: u16,
        link: LinkKind,
        socket: Socket,
    ) -> HandshakeId {
        if link != LinkKind::Shm {
            self.watch_for_silence();
        }
        let role = Role::Answerer { answerer, psp, context, qualifier };
        let stream = |id| Some(Stream::new(socket, link, id));
        let id = self.handshakes.insert_with_key(|id| Handshake { role, ep: None, stream: stream(id), alarm: None });
        self.step(id, Input::Connected);
        self.serve_handshake(id, true);
        id
    }

    pub(super) fn scm_accept(&mut self, id: HandshakeId, ep: EpId, private_data: &[u8]) -> Result<(), Error> {
        self.deciding(id)?;
        #[cfg(feature = "verbs")]
        if let Some(details) = self.proxy_details(ep) {
            self.deciding(id)?.set_pair(details);
        } else if let Some(theirs) = self.handshakes[id].stream.as_ref().filter(|stream| stream.link.is_verbs()) {
            let (theirs, mut pair) = (theirs.greeting.pair, self.create_pair(ep)?);
            pair.connect(self.device()?, &theirs)?;
            self.deciding(id)?.set_pair(pair.details());
            self.handshakes[id].stream.iter_mut().zip([pair]).for_each(|(stream, pair)| stream.pair = Some(pair));
        }
        let greeting = self.deciding(id)?.reply(Kind::Accept, private_data);
        self.handshakes[id].ep = Some(ep);
        self.send_greeting(id, &greeting);
        Ok(())
    }

    /// The handshake then lasts until the requester hangs up, so that a slow socket still takes the whole greeting.
    pub(super) fn scm_decline(&mut self, id: HandshakeId, kind: Kind, private_data: &[u8]) -> Result<(), Error> {
        let greeting = self.deciding(id)?.reply(kind, private_data);
        self.send_greeting(id, &greeting);
        Ok(())
    }

    fn deciding(&mut self, id: HandshakeId) -> Result<&mut Answerer, Error> {
        match self.handshakes.get_mut(id).map(|handshake| &mut handshake.role) {
            Some(Role::Answerer { answerer, .. }) if answerer.is_deciding() => Ok(answerer),
            _ => Err(stale("connection request")),
        }
    }

    /// True if the socket took any of it.
    fn send_greeting(&mut self, id: HandshakeId, greeting: &Greeting) -> bool {
        self.with_stream(id, |stream, resources| stream.send(resources, greeting)) == Some(true)
    }

    pub(super) fn serve_handshake(&mut self, id: HandshakeId, writable: bool) {
        let has_stream =
            |adapter: &Self| adapter.handshakes.get(id).is_some_and(|handshake| handshake.stream.is_some());
        if writable && has_stream(self) && self.with_stream(id, Stream::flush) == Some(true) {
            self.step(id, Input::Connected);
        }
        match self.handshakes.get_mut(id).and_then(|handshake| Some(handshake.stream.as_mut()?.receive())) {
            Some(Ok(Some(greeting))) => self.step(id, Input::Greeting(&greeting)),
            Some(Err(failure)) => self.step(id, Input::Failed(failure)),
            Some(Ok(None)) | None => {}
        }
    }

    /// Gives the manager one input, and does what it asks.
    pub(super) fn step(&mut self, id: HandshakeId, input: Input<'_>) {
        let now = self.now();
        if let Input::Failed(Failure::Short(_)) = input {
            self.note_shortage();
        }
        let Some(handshake) = self.handshakes.get_mut(id) else { return };
        if let Input::Failed(failure) = &input {
            tracing::debug!("a handshake's stream failed: {failure:?}");
        }
        let (action, deadline) = match &mut handshake.role {
            Role::Dialer { dialer, .. } => (dialer.handle(input, now), dialer.deadline()),
            Role::Answerer { answerer, .. } => (answerer.handle(input, now), answerer.deadline()),
        };
        if std::mem::replace(&mut handshake.alarm, deadline) != deadline
            && let Some(deadline) = deadline
        {
            self.set_alarm(deadline, Alarm::Handshake(id));
        }
        match action {
            None => {}
            Some(Action::Dial(route, hello)) => self.dial(id, route, &hello),
            Some(Action::HangUp) => self.handshakes[id].stream = None,
            Some(Action::Send(greeting)) => _ = self.send_greeting(id, &greeting),
            Some(Action::Deliver(private_data)) => self.deliver(id, private_data),
            Some(Action::Establish(ready, private_data)) => self.establish(id, ready, private_data),
            Some(Action::Fail(event)) => {
                if let Some(ep) = self.handshakes.remove(id).and_then(|handshake| handshake.ep) {
                    self.fail_to_connect(ep, event);
                }
            }
        }
    }

    fn dial(&mut self, id: HandshakeId, route: Route, hello: &Greeting) {
        self.handshakes[id].stream = None;
        match self.open_stream(id, route) {
            Ok(stream) => self.handshakes[id].stream = stream,
            Err(failure) => return self.step(id, Input::Failed(failure)),
        }
        if self.send_greeting(id, hello) {
            self.step(id, Input::Connected);
        }
    }

    fn open_stream(&mut self, id: HandshakeId, route: Route) -> Result<Option<Box<Stream>>, Failure> {
        self.resources.net.check_room(Purpose::Dial).map_err(classify)?;
        if route.link != LinkKind::Shm {
            self.watch_for_silence();
        }
        #[cfg(feature = "verbs")]
        let (pair, proxied) = {
            let ep = self.handshakes[id].ep.filter(|_| route.link.is_verbs());
            let proxied = ep.and_then(|ep| self.proxy_details(ep));
            (ep.filter(|_| proxied.is_none()).map(|ep| self.create_pair(ep)).transpose(), proxied)
        };
        #[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
        let Role::Dialer { dialer, qualifier } = &mut self.handshakes[id].role else { return Ok(None) };
        #[cfg_attr(not(feature = "verbs"), expect(unused_mut))]
        let mut stream = Stream::new(self.resources.net.dial(route, *qualifier).map_err(classify)?, route.link, id);
        #[cfg(feature = "verbs")]
        if let Some(pair) = pair.map_err(|error| Failure::Unusable(error.to_string()))? {
            dialer.set_pair(stream.pair.insert(pair).details());
        } else if let Some(details) = proxied {
            dialer.set_pair(details);
        }
        Ok(Some(stream))
    }

    fn deliver(&mut self, id: HandshakeId, private_data: Vec<u8>) {
        let Handshake { role: Role::Answerer { context, .. }, stream: Some(stream), .. } = &mut self.handshakes[id]
        else {
            return;
        };
        stream.link = self.links.iter().copied().find(|link| link.bit() == stream.greeting.link).unwrap_or(stream.link);
        match stream.attach() {
            Ok(()) => self.resources.events.push_back(Event::Request {
                context: *context,
                cr: CrId(Attempt::Scm(id)),
                private_data,
            }),
            Err(error) if is_shortage(&error) => {
                self.handshakes.remove(id);
                self.note_shortage();
            }
            Err(error) => {
                // The requester tries again, and in the end tries its other links.
                tracing::warn!("a peer must wait to connect: {}", Error::system("map its shared memory")(error));
                self.handshakes.remove(id);
            }
        }
    }

    fn establish(&mut self, id: HandshakeId, ready: Option<Greeting>, private_data: Vec<u8>) {
        let Some(ep) = self.handshakes[id].ep else { return drop(self.handshakes.remove(id)) };
        let finish = |stream: &mut Stream, resources: &mut Resources| {
            stream.token = Token::Endpoint(ep);
            let Some(ready) = &ready else { return stream.flush(resources) };
            stream.attach()?;
            #[cfg(feature = "verbs")]
            if let (Some(pair), Some(device)) = (&mut stream.pair, &resources.device) {
                pair.connect(device, &stream.greeting.pair).map_err(io::Error::other)?;
            }
            stream.send(resources, ready)
        };
        if self.with_stream(id, finish).is_none() {
            return;
        }
        let Some(Handshake { role, stream: Some(stream), .. }) = self.handshakes.remove(id) else { return };
        #[cfg(feature = "verbs")]
        if self.proxy_details(ep).is_some() {
            return self.finish_proxy(ep, &stream.greeting.pair, private_data);
        }
        let link = stream.link;
        let (local, remote) = (link != LinkKind::Shm).then(|| stream.socket.ports()).flatten().unwrap_or_default();
        self.endpoints[ep].qualifiers = match role {
            Role::Dialer { qualifier, .. } => Qualifiers { local, remote: qualifier },
            Role::Answerer { qualifier, .. } => Qualifiers { local: qualifier, remote },
        };
        if let Role::Dialer { dialer, .. } = role
            && let setbacks = dialer.setbacks()
            && !setbacks.is_empty()
        {
            tracing::info!("connected over {link} after better routes failed: {setbacks}");
            self.detour = Some(dialer.route().ip).filter(|ip| !ip.is_loopback()).or(self.detour);
        }
        match stream.into_pipe(self.resources.pool.as_mut(), Token::Endpoint(ep)) {
            Some((pipe, control)) => self.open_connection(ep, link, pipe, private_data, control),
            None => self.fail_to_connect(ep, ConnectionEvent::AcceptCompletionError),
        }
    }

    /// Uses the handshake's stream. If that fails, or there is none, the manager is told.
    fn with_stream<T>(
        &mut self,
        id: HandshakeId,
        io: impl FnOnce(&mut Stream, &mut Resources) -> io::Result<T>,
    ) -> Option<T> {
        let stream = self.handshakes[id].stream.as_mut().ok_or(ErrorKind::NotConnected.into());
        stream
            .and_then(|stream| io(stream, &mut self.resources))
            .map_err(|error| self.step(id, Input::Failed(classify(error))))
            .ok()
    }
}
