//! Does the I/O for the socket connection manager, and hands each finished stream to its link.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use super::endpoint::Life;
use super::{Adapter, Alarm, CrId, EpId, PspId, stale};
use crate::address::Route;
use crate::cm::scm::{Action, Answerer, Dialer, Failure, GREETING_LEN, Greeting, Input, Kind, check_preamble};
use crate::engine::Event;
use crate::link::shm::{Memory, Pool, ShmPipe};
use crate::link::stream::StreamPipe;
use crate::link::{Commons, Pipe};
use crate::net::fork::Private;
use crate::net::{Interest, Socket, Token, is_transient};
use crate::{ConnectionEvent, Error, LinkKind};

pub(super) struct Handshake {
    role: Role,
    /// From the start for a dialer, from the accept for an answerer.
    ep: Option<EpId>,
    stream: Option<Box<Stream>>,
    alarm: Option<Duration>,
}

enum Role {
    Dialer { dialer: Dialer, qualifier: u16 },
    Answerer { answerer: Answerer, psp: PspId, context: u64 },
}

struct Stream {
    socket: Socket,
    link: LinkKind,
    token: Token,
    unsent: Vec<u8>,
    greeting: Greeting,
    filled: usize,
    /// The descriptors that came with `greeting`.
    files: Vec<Private<OwnedFd>>,
    memory: Option<Memory>,
}

impl Handshake {
    pub fn came_to(&self, wanted: PspId) -> bool {
        matches!(self.role, Role::Answerer { psp, .. } if psp == wanted)
    }

    pub fn is_unproven(&self) -> bool {
        matches!(&self.role, Role::Answerer { answerer, .. } if answerer.deadline().is_some())
    }
}

impl Stream {
    fn new(socket: Socket, link: LinkKind, id: CrId) -> Box<Self> {
        let (unsent, files, memory) = Default::default();
        let (token, greeting) = (Token::Handshake(id), Greeting::new_zeroed());
        Box::new(Self { socket, link, token, unsent, greeting, filled: 0, files, memory })
    }

    /// On shm, a request takes the rings and the sender's pool along, and an accept the sender's pool.
    fn send(&mut self, commons: &mut Commons, greeting: &Greeting) -> io::Result<bool> {
        self.unsent.extend_from_slice(greeting.as_bytes());
        let shares = self.link == LinkKind::Shm && (greeting.is(Kind::Request) || greeting.is(Kind::Accept));
        if let Some(pool) = commons.pool.as_ref().filter(|_| shares) {
            let created = greeting.is(Kind::Request).then(Memory::create).transpose()?;
            let files: Vec<_> = [pool.file()].into_iter().chain(created.iter().map(|(_, file)| file.as_fd())).collect();
            let len = self.socket.write_with(&[IoSlice::new(&self.unsent)], &files)?;
            self.unsent.drain(..len);
            self.memory = created.map(|(memory, _)| memory).or(self.memory.take());
        }
        self.flush(commons)
    }

    /// True if the socket took any bytes.
    fn flush(&mut self, commons: &mut Commons) -> io::Result<bool> {
        let before = self.unsent.len();
        while !self.unsent.is_empty() {
            match self.socket.write(&self.unsent) {
                Ok(len) => drop(self.unsent.drain(..len)),
                Err(error) if is_transient(&error) => break,
                Err(error) => return Err(error),
            }
        }
        let interest = if self.unsent.is_empty() { Interest::Read } else { Interest::ReadWrite };
        commons.net.watch(&mut self.socket, Some((self.token, interest)))?;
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

    fn into_pipe(self, pool: Option<&mut Pool>, token: Token) -> Option<Pipe> {
        match self.memory {
            Some(memory) => ShmPipe::new(memory, self.socket, pool?).map(Pipe::Shm),
            None => Some(Pipe::Stream(StreamPipe::new(self.socket, token, &self.unsent))),
        }
    }
}

fn classify(error: io::Error) -> Failure {
    use ErrorKind::*;
    match error.kind() {
        ConnectionRefused => Failure::Absent("nobody listens there, so its process has ended or closed it".into()),
        WouldBlock | Interrupted | ConnectionReset | ConnectionAborted | BrokenPipe | TimedOut | NotConnected => {
            Failure::Passing(error.to_string())
        }
        _ if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS)) => {
            Failure::Passing(Error::system("connect")(error).to_string())
        }
        _ => Failure::Unusable(Error::system("connect")(error).to_string()),
    }
}

impl Adapter {
    pub(super) fn start_dialing(&mut self, ep: EpId, dialer: Dialer, qualifier: u16) {
        let role = Role::Dialer { dialer, qualifier };
        let id = self.handshakes.insert(Handshake { role, ep: Some(ep), stream: None, alarm: None });
        self.endpoints[ep].life = Life::Requesting(id);
        self.step(id, Input::Timer);
    }

    pub(super) fn start_answering(
        &mut self,
        answerer: Answerer,
        psp: PspId,
        context: u64,
        link: LinkKind,
        socket: Socket,
    ) {
        let role = Role::Answerer { answerer, psp, context };
        let stream = |id| Some(Stream::new(socket, link, id));
        let id = self.handshakes.insert_with_key(|id| Handshake { role, ep: None, stream: stream(id), alarm: None });
        self.step(id, Input::Connected);
        self.serve_handshake(id, true);
    }

    /// The consumer's answer to a request, to be sent.
    pub(super) fn answer(&mut self, cr: CrId, kind: Kind, private_data: &[u8]) -> Result<Greeting, Error> {
        match self.handshakes.get_mut(cr).map(|handshake| &mut handshake.role) {
            Some(Role::Answerer { answerer, .. }) if answerer.is_deciding() => Ok(answerer.reply(kind, private_data)),
            _ => Err(stale("connection request")),
        }
    }

    pub(super) fn send_accept(&mut self, cr: CrId, ep: EpId, greeting: &Greeting) {
        self.handshakes[cr].ep = Some(ep);
        self.with_stream(cr, |stream, commons| stream.send(commons, greeting));
    }

    /// The handshake then lasts until the requester hangs up, so that a slow socket still takes the whole greeting.
    pub(super) fn send_last(&mut self, cr: CrId, greeting: &Greeting) {
        self.with_stream(cr, |stream, commons| stream.send(commons, greeting));
    }

    pub(super) fn serve_handshake(&mut self, id: CrId, writable: bool) {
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
    pub(super) fn step(&mut self, id: CrId, input: Input<'_>) {
        let now = self.now();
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
            Some(Action::Send(greeting)) => _ = self.with_stream(id, |stream, commons| stream.send(commons, &greeting)),
            Some(Action::Deliver(private_data)) => self.deliver(id, private_data),
            Some(Action::Establish(ready, private_data)) => self.establish(id, ready, private_data),
            Some(Action::Fail(event)) => {
                if let Some(ep) = self.handshakes.remove(id).and_then(|handshake| handshake.ep) {
                    self.fail_to_connect(ep, event);
                }
            }
        }
    }

    fn dial(&mut self, id: CrId, route: Route, hello: &Greeting) {
        let Handshake { role: Role::Dialer { qualifier, .. }, stream, .. } = &mut self.handshakes[id] else { return };
        *stream = None;
        match self.commons.net.dial(route, *qualifier) {
            Ok(socket) => *stream = Some(Stream::new(socket, route.link, id)),
            Err(error) => return self.step(id, Input::Failed(classify(error))),
        }
        if self.with_stream(id, |stream, commons| stream.send(commons, hello)) == Some(true) {
            self.step(id, Input::Connected);
        }
    }

    fn deliver(&mut self, cr: CrId, private_data: Vec<u8>) {
        let Handshake { role: Role::Answerer { context, .. }, stream: Some(stream), .. } = &mut self.handshakes[cr]
        else {
            return;
        };
        match stream.attach() {
            Ok(()) => self.commons.events.push_back(Event::Request { context: *context, cr, private_data }),
            Err(error) => {
                // The requester tries again, and in the end tries its other links.
                tracing::warn!("a peer must wait to connect: {}", Error::system("map its shared memory")(error));
                self.handshakes.remove(cr);
            }
        }
    }

    fn establish(&mut self, id: CrId, ready: Option<Greeting>, private_data: Vec<u8>) {
        let Some(ep) = self.handshakes[id].ep else { return drop(self.handshakes.remove(id)) };
        let finish = |stream: &mut Stream, commons: &mut Commons| {
            stream.token = Token::Endpoint(ep);
            let Some(ready) = &ready else { return stream.flush(commons) };
            stream.attach()?;
            stream.send(commons, ready)
        };
        if self.with_stream(id, finish).is_none() {
            return;
        }
        let Some(Handshake { role, stream: Some(stream), .. }) = self.handshakes.remove(id) else { return };
        let link = stream.link;
        if let Role::Dialer { dialer, .. } = role
            && let setbacks = dialer.setbacks()
            && !setbacks.is_empty()
        {
            tracing::info!("connected over {link} after better routes failed: {setbacks}");
        }
        match stream.into_pipe(self.commons.pool.as_mut(), Token::Endpoint(ep)) {
            Some(pipe) => self.open_connection(ep, link, pipe, private_data),
            None => self.fail_to_connect(ep, ConnectionEvent::AcceptCompletionError),
        }
    }

    /// Uses the handshake's stream. If that fails, or there is none, the manager is told.
    fn with_stream<T>(&mut self, id: CrId, io: impl FnOnce(&mut Stream, &mut Commons) -> io::Result<T>) -> Option<T> {
        let stream = self.handshakes[id].stream.as_mut().ok_or(ErrorKind::NotConnected.into());
        stream
            .and_then(|stream| io(stream, &mut self.commons))
            .map_err(|error| self.step(id, Input::Failed(classify(error))))
            .ok()
    }
}
