//! One side of one connection.
//!
//! ```text
//! Requesting -> Confirming -> Open -> Closing -> TimeWait
//! Deciding ---> Replying ---> Open
//! ```
//!
//! A datagram service skips `Open` and `Closing`. A request that fails or is abandoned is forgotten at once: the reply
//! then matches nothing, and `Absent` tells the listener.

use std::collections::VecDeque;
use std::time::Duration;

use super::backoff::{Backoff, retry_span};
use super::wire::{Kind, Message, Received};
use super::{Action, Call, Id, Offer, Service};
use crate::cm::proof::Key;
use crate::types::{ConnectionEvent, UdAddress};

/// Retries that an absent listener is given, which span a quarter of a second, in case it is only late.
const RETRIES_IF_ABSENT: u32 = 3;

/// What the connections of one manager share.
pub(super) struct Context {
    pub address: UdAddress,
    pub retries: u32,
    pub now: Duration,
    pub actions: VecDeque<Action>,
}

pub(super) struct Connection {
    id: Id,
    pub peer: UdAddress,
    pub peer_id: Id,
    pub requester: bool,
    service: Service,
    key: Key,
    stage: Stage,
    /// When to call `expire`.
    pub deadline: Option<Duration>,
}

enum Stage {
    Requesting(Box<OutgoingRequest>, Backoff),
    /// The driver has the reply.
    Confirming,
    /// The consumer has the request.
    Deciding,
    Replying(Box<Offer>, Backoff),
    Open,
    Closing(Backoff),
    /// With the `Reject` or `Refuse` to repeat, if that is how it ended.
    TimeWait(Option<Box<(Kind, Vec<u8>)>>),
    Over,
}

struct OutgoingRequest {
    qualifier: u16,
    offer: Offer,
    timestamp: Option<u64>,
    /// The consumer's own limit.
    expiry: Option<Duration>,
}

impl Connection {
    pub fn request(id: Id, key: Key, call: Call, context: &mut Context) -> Self {
        let Call { address: peer, qualifier, service, offer, timeout, .. } = call;
        let expiry = timeout.and_then(|timeout| context.now.checked_add(timeout));
        let stage = Stage::Requesting(
            Box::new(OutgoingRequest { qualifier, offer, timestamp: None, expiry }),
            Backoff::default(),
        );
        let mut connection = Self { id, peer, peer_id: Id::NONE, requester: true, service, key, stage, deadline: None };
        connection.send_with_timeout(context);
        connection
    }

    pub fn requested(id: Id, key: Key, request: &Message<'_>, context: &mut Context) -> Self {
        let Message { sender: peer, from: peer_id, qualifier, service, .. } = *request;
        context.actions.push_back(Action::Requested { id, qualifier, service, offer: offer_in(request) });
        Self { id, peer, peer_id, requester: false, service, key, stage: Stage::Deciding, deadline: None }
    }

    pub fn is_deciding(&self) -> bool {
        matches!(self.stage, Stage::Deciding)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Over)
    }

    /// Whether the datagram is the peer's, for this connection.
    pub fn matches(&self, received: &Received<'_>) -> bool {
        let Message { kind, sender, from, .. } = received.message;
        sender == self.peer
            && (from == self.peer_id || matches!(self.stage, Stage::Requesting(..)))
            && (matches!(kind, Kind::Absent | Kind::DisconnectReply) || received.is_proved_by(&self.key))
    }

    pub fn accept(&mut self, offer: Offer, context: &mut Context) {
        if self.is_deciding() {
            self.enter(Stage::Replying(Box::new(offer), Backoff::default()), context);
        }
    }

    /// `kind` is `Reject` or `Refuse`.
    pub fn decline(&mut self, kind: Kind, private_data: &[u8], context: &mut Context) {
        if self.is_deciding() {
            self.send(Message { private_data, ..self.message(kind, context) }, context);
            self.enter(Stage::TimeWait(Some(Box::new((kind, private_data.to_vec())))), context);
        }
    }

    pub fn confirm(&mut self, context: &mut Context) {
        if matches!(self.stage, Stage::Confirming) {
            self.send_bare(Kind::Ready, context);
            self.open(context);
        }
    }

    pub fn release(&mut self, context: &mut Context) {
        match self.stage {
            Stage::Requesting(..) | Stage::Confirming => self.enter(Stage::Over, context),
            Stage::Deciding => self.decline(Kind::Refuse, b"the listener has closed", context),
            Stage::Replying(..) | Stage::Open => self.close(context),
            Stage::Closing(_) | Stage::TimeWait(_) | Stage::Over => {}
        }
    }

    /// The peer cannot be talked to, so no answer is worth waiting for.
    pub fn send_failed(&mut self, why: String, context: &mut Context) {
        match self.stage {
            Stage::Requesting(..) => self.give_up(ConnectionEvent::Unreachable(why), context),
            Stage::Replying(..) => self.fail(ConnectionEvent::AcceptCompletionError, context),
            Stage::Closing(_) => self.enter(Stage::TimeWait(None), context),
            Stage::Confirming | Stage::Deciding | Stage::Open | Stage::TimeWait(_) | Stage::Over => {}
        }
    }

    /// The deadline has come.
    pub fn expire(&mut self, context: &mut Context) {
        let retries = context.retries;
        match &self.stage {
            Stage::Requesting(request, _) if request.expiry.is_some_and(|expiry| expiry <= context.now) => {
                self.fail(ConnectionEvent::TimedOut, context);
            }
            Stage::Requesting(_, backoff) if backoff.has_retried(retries) => {
                let why = format!(
                    "no answer from {} after {retries} retries: its process has ended or is stopped, or the fabric \
                     loses datagrams; HAWSER_CM_RETRIES allows more",
                    self.peer
                );
                self.give_up(ConnectionEvent::Unreachable(why), context);
            }
            Stage::Replying(_, backoff) if backoff.has_retried(retries) => {
                context.actions.push_back(Action::Failed(self.id, ConnectionEvent::AcceptCompletionError));
                // The requester may think itself connected.
                self.close(context);
            }
            Stage::Closing(backoff) if backoff.has_retried(retries) => self.enter(Stage::TimeWait(None), context),
            Stage::Requesting(..) | Stage::Replying(..) | Stage::Closing(_) => self.send_with_timeout(context),
            Stage::TimeWait(_) => self.enter(Stage::Over, context),
            Stage::Confirming | Stage::Deciding | Stage::Open | Stage::Over => self.deadline = None,
        }
    }

    /// Takes a message that [`matches`](Self::matches).
    pub fn handle(&mut self, message: &Message<'_>, context: &mut Context) {
        if message.kind == Kind::DisconnectRequest {
            self.send(Message { to: message.from, ..self.message(Kind::DisconnectReply, context) }, context);
        }
        match (&self.stage, message.kind) {
            (Stage::Requesting(..), _) => self.handle_answer(message, context),

            (Stage::Deciding, Kind::Request) => self.send_bare(Kind::Deciding, context),
            (Stage::Replying(..) | Stage::Closing(_), Kind::Request) => self.resend(context),
            (Stage::TimeWait(Some(rejection)), Kind::Request) => {
                self.send(Message { private_data: &rejection.1, ..self.message(rejection.0, context) }, context);
            }
            (Stage::Open | Stage::Closing(_) | Stage::TimeWait(_), Kind::Reply) => self.send_bare(Kind::Ready, context),

            (Stage::Replying(..), Kind::Absent) => self.fail(ConnectionEvent::AcceptCompletionError, context),
            (Stage::Replying(..), Kind::Ready) => {
                context.actions.push_back(Action::Established(self.id));
                self.open(context);
            }
            // Only a requester that was established disconnects, so its ready was lost, and it may have sent data.
            (Stage::Replying(..), Kind::DisconnectRequest) => {
                context.actions.extend([Action::Established(self.id), Action::Disconnected(self.id)]);
                self.enter(Stage::TimeWait(None), context);
            }
            (Stage::Open, Kind::DisconnectRequest) => {
                context.actions.push_back(Action::Disconnected(self.id));
                self.enter(Stage::TimeWait(None), context);
            }
            (Stage::Closing(_), Kind::DisconnectRequest | Kind::DisconnectReply) => {
                self.enter(Stage::TimeWait(None), context);
            }
            _ => {}
        }
    }

    fn handle_answer(&mut self, message: &Message<'_>, context: &mut Context) {
        let Stage::Requesting(request, backoff) = &mut self.stage else { return };
        let refused = |why: &[u8]| ConnectionEvent::NonPeerRejected(String::from_utf8_lossy(why).into_owned());
        match message.kind {
            Kind::Challenge => match request.timestamp.replace(message.timestamp) {
                None => {
                    *backoff = Backoff::default();
                    self.send_with_timeout(context);
                }
                Some(old) if old != message.timestamp => self.resend(context),
                Some(_) => {}
            },
            Kind::Deciding => backoff.reset_retries(),
            Kind::Reply => {
                self.peer_id = message.from;
                context.actions.push_back(Action::Accepted(self.id, offer_in(message)));
                self.enter(Stage::Confirming, context);
            }
            Kind::Reject => self.fail(ConnectionEvent::PeerRejected(message.private_data.to_vec()), context),
            Kind::Refuse => self.fail(refused(message.private_data), context),
            Kind::Absent if backoff.has_retried(RETRIES_IF_ABSENT.min(context.retries)) => {
                self.give_up(refused(b"nobody listens there with this address's secret"), context);
            }
            Kind::DisconnectRequest => {
                self.send_failed("it accepted, and gave up before its reply came through".into(), context);
            }
            _ => {}
        }
    }

    fn open(&mut self, context: &mut Context) {
        self.enter(if self.service == Service::Reliable { Stage::Open } else { Stage::TimeWait(None) }, context);
    }

    fn close(&mut self, context: &mut Context) {
        let reliable = self.service == Service::Reliable;
        self.enter(if reliable { Stage::Closing(Backoff::default()) } else { Stage::TimeWait(None) }, context);
    }

    fn fail(&mut self, event: ConnectionEvent, context: &mut Context) {
        context.actions.push_back(Action::Failed(self.id, event));
        self.enter(if self.requester { Stage::Over } else { Stage::TimeWait(None) }, context);
    }

    /// The request has reached no listener.
    fn give_up(&mut self, event: ConnectionEvent, context: &mut Context) {
        context.actions.push_back(Action::NotReached(self.id, event));
        self.enter(Stage::Over, context);
    }

    fn enter(&mut self, stage: Stage, context: &mut Context) {
        // Whole seconds, so that a mesh that closed together is forgotten in a few wake-ups.
        let forget_at = || Duration::from_secs((context.now + retry_span(context.retries)).as_secs() + 1);
        self.deadline = matches!(stage, Stage::TimeWait(_)).then(forget_at);
        self.stage = stage;
        self.send_with_timeout(context);
    }

    /// Sends the message whose answer this stage awaits, if there is one, and sets the time to do so again.
    fn send_with_timeout(&mut self, context: &mut Context) {
        let (backoff, expiry) = match &mut self.stage {
            Stage::Requesting(request, backoff) => (backoff, request.expiry),
            Stage::Replying(_, backoff) | Stage::Closing(backoff) => (backoff, None),
            _ => return,
        };
        let again = context.now + backoff.next_wait(self.id, context.retries);
        self.deadline = Some(expiry.map_or(again, |expiry| expiry.min(again)));
        self.resend(context);
    }

    fn resend(&self, context: &mut Context) {
        let message = match &self.stage {
            Stage::Requesting(request, _) => {
                let hello = Message { qualifier: request.qualifier, ..self.message(Kind::Hello, context) };
                let ask = |timestamp| with_offer(Message { kind: Kind::Request, timestamp, ..hello }, &request.offer);
                request.timestamp.map_or(hello, ask)
            }
            Stage::Replying(offer, _) => with_offer(self.message(Kind::Reply, context), offer),
            Stage::Closing(_) => self.message(Kind::DisconnectRequest, context),
            _ => return,
        };
        self.send(message, context);
    }

    fn message(&self, kind: Kind, context: &Context) -> Message<'static> {
        Message { service: self.service, ..Message::new(kind, context.address, self.id, self.peer_id) }
    }

    fn send_bare(&self, kind: Kind, context: &mut Context) {
        self.send(self.message(kind, context), context);
    }

    fn send(&self, message: Message<'_>, context: &mut Context) {
        let datagram = message.encode(Some(&self.key));
        context.actions.push_back(Action::Send { id: Some(self.id), to: self.peer, datagram });
    }
}

fn with_offer<'a>(message: Message<'a>, offer: &'a Offer) -> Message<'a> {
    Message { qp: offer.qp, private_data: &offer.private_data, ..message }
}

fn offer_in(message: &Message<'_>) -> Offer {
    Offer { qp: message.qp, private_data: message.private_data.to_vec() }
}

#[test]
fn a_connection_stays_small() {
    assert!(size_of::<Connection>() <= 112, "{} bytes", size_of::<Connection>());
}
