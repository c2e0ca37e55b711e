//! The socket of one handshake, with the memory or the queue pair that the connection will use.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, OwnedFd};

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::greeting::GREETING_LEN;
use super::paths::PortPair;
use super::{Failure, Greeting, Kind};
use crate::cm::pending_qp::PendingQp;
use crate::cm::proof::check_preamble;
use crate::cm::{Connected, Report};
use crate::link::shm::{Memory, ShmPipe};
use crate::link::tcp::StreamPipe;
use crate::link::{Pipe, Resources};
use crate::os::fork::CloseOnFork;
use crate::os::{Socket, is_shortage, is_transient};
use crate::types::{ConnectionEvent, EpId, Error, HandshakeId, Interest, LinkKind, PortInfo, Qualifiers, Token};

pub(super) struct Stream {
    pub socket: Socket,
    pub link: LinkKind,
    /// On verbs, from the dial or the accept on.
    pub qp: Option<PendingQp>,
    /// On verbs, the ports in the challenge or the hello.
    pub peer_ports: Vec<PortInfo>,
    /// On verbs, at the requester: the path that is being tried.
    pub path: Option<PortPair>,
    /// The greeting that is being read, or was last read.
    pub received: Greeting,
    received_len: usize,
    /// The descriptors that came with it.
    files: Vec<CloseOnFork<OwnedFd>>,
    unsent: Vec<u8>,
    /// On shm, what the two sides share.
    memory: Memory,
    /// On shm, whether the peer may see what this process shares with others.
    is_trusted: bool,
    token: Token,
}

impl Stream {
    pub fn new(socket: Socket, link: LinkKind, id: HandshakeId) -> Box<Self> {
        Box::new(Self {
            socket,
            link,
            qp: None,
            peer_ports: Vec::new(),
            path: None,
            received: Greeting::new_zeroed(),
            received_len: 0,
            files: Vec::new(),
            unsent: Vec::new(),
            memory: Memory::default(),
            is_trusted: false,
            token: Token::Handshake(id),
        })
    }

    /// True if the socket took any bytes. On shm a request passes the rings and the sender's bounce buffers along, and
    /// an accept the sender's bounce buffers. Those are the peer's own unless it `is_trusted`, and of the same user.
    pub fn send(&mut self, resources: &mut Resources, greeting: &Greeting, is_trusted: bool) -> io::Result<bool> {
        self.unsent.extend_from_slice(greeting.as_bytes());
        let shares = self.link == LinkKind::Shm && (greeting.is(Kind::Request) || greeting.is(Kind::Accept));
        if let Some(pools) = resources.bounce.as_mut().filter(|_| shares) {
            self.is_trusted = is_trusted && self.socket.peer_is_own_user();
            let bounce = pools.show(&mut self.memory, self.is_trusted)?;
            let rings = greeting.is(Kind::Request).then(|| self.memory.create_rings()).transpose()?;
            let files: Vec<_> = [bounce.as_fd()].into_iter().chain(rings.as_ref().map(AsFd::as_fd)).collect();
            let len = self.socket.write_with(&[IoSlice::new(&self.unsent)], &files)?;
            self.unsent.drain(..len);
        }
        self.flush(resources)
    }

    /// True if the socket took any bytes.
    pub fn flush(&mut self, resources: &mut Resources) -> io::Result<bool> {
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

    /// The next greeting, once all of it has come.
    pub fn receive(&mut self) -> Result<Option<Greeting>, Failure> {
        match self.socket.read_with(&mut self.received.as_mut_bytes()[self.received_len..], &mut self.files) {
            Ok(0) => return Err(Failure::Transient("the listener closed the connection".into())),
            Ok(len) => self.received_len += len,
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(error.into()),
        }
        self.files.truncate(2);
        check_preamble(&self.received.as_bytes()[..self.received_len]).map_err(Failure::Absent)?;
        if self.received_len < GREETING_LEN {
            return Ok(None);
        }
        self.received_len = 0;
        Ok(Some(self.received.clone()))
    }

    /// One TCP listener serves several `links`, and the request that was last read says which it is for.
    pub fn adopt_requested_link(&mut self, links: &[LinkKind]) {
        self.link = links.iter().copied().find(|link| link.bit() == self.received.link).unwrap_or(self.link);
    }

    pub fn set_peer_ports(&mut self, ports: &[u8]) {
        self.peer_ports = <[PortInfo]>::ref_from_bytes(ports).unwrap_or_default().to_vec();
    }

    /// Maps the memory that came with the last greeting. Call it only once that greeting's proof is checked.
    pub fn attach_memory(&mut self) -> io::Result<()> {
        match (&std::mem::take(&mut self.files)[..], self.memory.has_rings()) {
            _ if self.link != LinkKind::Shm => Ok(()),
            ([bounce, rings], false) => self.memory.attach_rings(rings).and_then(|()| self.memory.attach_peer(bounce)),
            ([bounce], true) => self.memory.attach_peer(bounce),
            // The kernel drops descriptors for which a process has no room.
            _ => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        }
    }

    /// Does the last steps that can fail. The requester, who has just read the accept, sends `ready`.
    pub fn complete(&mut self, resources: &mut Resources, ep: EpId, ready: Option<&Greeting>) -> io::Result<bool> {
        if self.qp.is_none() {
            self.token = Token::Endpoint(ep);
        }
        let Some(ready) = ready else { return self.flush(resources) };
        self.attach_memory()?;
        if self.link == LinkKind::Tcp && self.qp.is_none() {
            // The pipe sends it in this pass, in one segment with the first message.
            let flushed = self.flush(resources);
            self.unsent.extend_from_slice(ready.as_bytes());
            return flushed;
        }
        self.send(resources, ready, self.is_trusted)
    }

    /// Makes the connection's pipe. On shm and tcp that takes the socket; on verbs the socket is given back.
    pub fn finish(
        self,
        resources: &mut Resources,
        qualifiers: Qualifiers,
        private_data: Vec<u8>,
    ) -> (Report, Option<Socket>) {
        let peer_ports = self.peer_ports;
        if let Some(qp) = self.qp {
            let mut report = qp.finish(qualifiers, private_data);
            if let Report::Connected(connected) = &mut report {
                connected.peer_ports = peer_ports;
            }
            return (report, Some(self.socket));
        }
        let pipe = match &mut resources.bounce {
            Some(pools) if self.link == LinkKind::Shm => {
                ShmPipe::over(self.socket, self.memory, self.is_trusted, pools).map(Pipe::Shm)
            }
            _ => Some(Pipe::Stream(StreamPipe::new(self.socket, self.token, &self.unsent))),
        };
        let report = match pipe {
            Some(pipe) => {
                Report::Connected(Box::new(Connected { link: self.link, pipe, qualifiers, private_data, peer_ports }))
            }
            None => Report::Failed(ConnectionEvent::AcceptCompletionError),
        };
        (report, None)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        use ErrorKind::*;
        let explain = |error| Error::system("connect")(error).to_string();
        match error.kind() {
            ConnectionRefused => Self::Absent("nobody listens there, so its process has ended or closed it".into()),
            WouldBlock | Interrupted | ConnectionReset | ConnectionAborted | BrokenPipe | TimedOut | NotConnected => {
                Self::Transient(error.to_string())
            }
            _ if is_shortage(&error) => Self::NoDescriptor(explain(error)),
            // ETOOMANYREFS: this user has more descriptors in transit through Unix sockets than a process may hold.
            _ if matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::ENOBUFS | libc::ETOOMANYREFS)) => {
                Self::Transient(explain(error))
            }
            _ => Self::Unusable(explain(error)),
        }
    }
}
