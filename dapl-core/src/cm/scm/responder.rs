//! The listening side of one stream.

use std::time::Duration;

use super::greeting::{Nonce, Signer};
use super::{Action, Greeting, Input, Kind};
use crate::types::{ConnectionEvent, LinkKind, MAX_PRIVATE_DATA, QpInfo, Secret};

/// How long the peer has to prove that it holds the secret.
pub(super) const UNPROVEN_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Responder {
    signer: Signer,
    /// The bits of the links that this stream can open.
    links: u8,
    /// This side's RDMA ports, for the challenge.
    ports: Vec<u8>,
    /// The requester's, from its hello.
    pub peer_ports: Vec<u8>,
    /// The private data of the consumer's accept, for a requester that asks again.
    accepted_with: Vec<u8>,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    AwaitingHello {
        until: Duration,
    },
    AwaitingRequest {
        until: Duration,
    },
    /// The consumer has the request.
    Deciding {
        datagram: bool,
    },
    AwaitingReady,
}

impl Responder {
    pub fn new(secret: Option<Secret>, nonce: Nonce, links: u8, now: Duration) -> Self {
        Self {
            signer: Signer::new(secret, nonce),
            links,
            ports: Vec::new(),
            peer_ports: Vec::new(),
            accepted_with: Vec::new(),
            stage: Stage::AwaitingHello { until: now + UNPROVEN_TIMEOUT },
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        match self.stage {
            Stage::AwaitingHello { until } | Stage::AwaitingRequest { until } => Some(until),
            Stage::Deciding { .. } | Stage::AwaitingReady => None,
        }
    }

    #[must_use]
    pub fn with_ports(self, ports: Vec<u8>) -> Self {
        Self { ports, ..self }
    }

    /// Whether the peer has yet to prove that it holds the secret.
    pub fn is_unproven(&self) -> bool {
        matches!(self.stage, Stage::AwaitingHello { .. } | Stage::AwaitingRequest { .. })
    }

    pub fn is_deciding(&self) -> bool {
        self.asks_for_datagrams().is_some()
    }

    /// Whether the request that the consumer has is a datagram endpoint's.
    pub fn asks_for_datagrams(&self) -> Option<bool> {
        if let Stage::Deciding { datagram } = self.stage { Some(datagram) } else { None }
    }

    pub fn handle(&mut self, input: Input<'_>, now: Duration) -> Option<Action> {
        let drop = Action::Fail(ConnectionEvent::AcceptCompletionError);
        match input {
            Input::Connected | Input::Proved | Input::NoPath(_) => None,
            Input::Timer => self.deadline().filter(|deadline| *deadline <= now).map(|_| drop),
            // The request stays valid until the consumer answers it.
            _ if self.is_deciding() => Some(Action::HangUp),
            Input::Failed(_) => Some(drop),
            Input::Greeting(greeting) => self.handle_greeting(greeting).or(Some(drop)),
        }
    }

    /// The consumer's answer: an `Accept`, a `Reject` or a `Refuse`.
    pub fn reply(&mut self, kind: Kind, private_data: &[u8]) -> Greeting {
        self.stage = Stage::AwaitingReady;
        self.signer.sign(kind, private_data)
    }

    /// The consumer's `Accept`, which on verbs names a queue pair.
    pub fn accept(&mut self, qp: QpInfo, private_data: &[u8]) -> Greeting {
        self.signer.qp = qp;
        self.accepted_with = private_data.to_vec();
        self.reply(Kind::Accept, private_data)
    }

    /// The consumer has accepted with `private_data`, but the requester must ask for another path.
    pub fn decline_path(&mut self, why: &str, private_data: &[u8]) -> Greeting {
        self.accepted_with = private_data.to_vec();
        self.reply(Kind::NoPath, &why.as_bytes()[..why.len().min(MAX_PRIVATE_DATA)])
    }

    fn serves(&self, greeting: &Greeting) -> bool {
        greeting.link.is_power_of_two() && greeting.link & self.links != 0
    }

    fn handle_greeting(&mut self, greeting: &Greeting) -> Option<Action> {
        match self.stage {
            // Anyone gets a challenge, from which a requester with a stale address learns that this is another listener.
            Stage::AwaitingHello { until } if greeting.is(Kind::Hello) => {
                self.signer.peer_nonce = greeting.nonce;
                self.stage = Stage::AwaitingRequest { until };
                let kind = if self.serves(greeting) { Kind::Challenge } else { Kind::Refuse };
                let is_for_verbs = greeting.link == LinkKind::Verbs.bit();
                let peer_ports = is_for_verbs.then(|| self.signer.verify_hello(greeting)).flatten();
                self.peer_ports = peer_ports.unwrap_or_default().to_vec();
                self.signer.link = self.links;
                Some(Action::Send(self.signer.sign(kind, if peer_ports.is_some() { &self.ports } else { &[] })))
            }
            Stage::AwaitingRequest { .. } => {
                let private_data = self.signer.verify(greeting, Kind::Request).filter(|_| self.serves(greeting))?;
                self.stage = Stage::Deciding { datagram: greeting.qp.is_datagram() };
                Some(Action::Deliver(private_data.to_vec()))
            }
            Stage::AwaitingReady if greeting.is(Kind::Request) => {
                self.signer.verify(greeting, Kind::Request).filter(|_| self.serves(greeting))?;
                Some(Action::AnswerAgain(self.accepted_with.clone()))
            }
            Stage::AwaitingReady => {
                self.signer.verify(greeting, Kind::Ready).map(|_| Action::Establish(None, Vec::new()))
            }
            _ => None,
        }
    }
}
