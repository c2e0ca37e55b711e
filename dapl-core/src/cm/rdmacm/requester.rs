//! The requesting side. Each try has an id and a queue pair of its own, since neither can be used twice.

use std::net::SocketAddr;
use std::time::Duration;

use super::envelope::{Envelope, Nonce, WRONG_SECRET};
use super::{Input, Message, Offer, Origin};
use crate::types::{ConnectionEvent, Error, Secret};

/// InfiniBand's reasons for a reject.
pub(super) const NO_LISTENER: i32 = 8;
pub(super) const STALE_CONNECTION: i32 = 10;
pub(super) const CONSUMER: i32 = 28;

/// Tries at a qualifier with no listener. They span a quarter of a second, in which one that is late may appear.
const ROUNDS: u32 = 9;
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(128);
/// The kernel gives up on a silent host within two minutes, but waits ten times as long once the peer's kernel has
/// said that it holds the request. So after this long, the listener's process is alive, perhaps in a debugger.
const ACKNOWLEDGED: Duration = Duration::from_secs(300);

pub(crate) struct Requester {
    peer: SocketAddr,
    secret: Option<Secret>,
    nonce: Nonce,
    private_data: Vec<u8>,
    /// The consumer's own limit.
    expiry: Option<Duration>,
    retries: u32,
    /// Tries that found no address or route, or met a stale connection.
    failures: u32,
    /// Tries that found no listener.
    no_listener_count: u32,
    stage: Stage,
}

enum Stage {
    Pausing { until: Duration },
    Resolving,
    AwaitingReply { envelope: Envelope, since: Duration },
}

/// What the driver must do for a request.
#[derive(Debug)]
pub(crate) enum Action {
    /// Drop the id, if any, and start on this address with a new one.
    ResolveAddress(SocketAddr),
    ResolveRoute,
    /// Make a queue pair, and send [`Requester::request`].
    Request,
    /// Drop the id.
    HangUp,
    /// Ready the queue pair and confirm. The offer's private data is the consumer's.
    Establish(Offer),
    /// A listener answered, or time is up.
    Fail(ConnectionEvent),
    /// No listener was reached, so another link may be tried.
    NotReached(ConnectionEvent),
}

impl Requester {
    /// It starts at its first `Input::Timer`. `entropy` is random.
    pub fn new(
        peer: SocketAddr,
        secret: Option<Secret>,
        entropy: [u8; 16],
        private_data: &[u8],
        retries: u32,
        expiry: Option<Duration>,
    ) -> Result<Self, Error> {
        Message::Request.check(secret.is_some(), private_data)?;
        let (nonce, private_data) = (std::array::from_fn(|index| entropy[index]), private_data.to_vec());
        let stage = Stage::Pausing { until: Duration::ZERO };
        Ok(Self { peer, secret, nonce, private_data, expiry, retries, failures: 0, no_listener_count: 0, stage })
    }

    pub fn deadline(&self) -> Option<Duration> {
        let pause = if let Stage::Pausing { until } = self.stage { Some(until) } else { None };
        pause.into_iter().chain(self.expiry).min()
    }

    /// The private data to send.
    pub fn request(&mut self, origin: Origin, now: Duration) -> Vec<u8> {
        let envelope = Envelope::new(self.secret, self.nonce, origin);
        let bytes = envelope.seal(Message::Request, &self.private_data);
        self.stage = Stage::AwaitingReply { envelope, since: now };
        bytes
    }

    pub fn handle(&mut self, input: Input, now: Duration) -> Option<Action> {
        Some(match (input, &self.stage) {
            (Input::Timer, _) if self.expiry.is_some_and(|expiry| expiry <= now) => {
                Action::Fail(ConnectionEvent::TimedOut)
            }
            (Input::Timer, &Stage::Pausing { until }) if until <= now => self.start(),
            (Input::AddressResolved, Stage::Resolving) => Action::ResolveRoute,
            (Input::RouteResolved, Stage::Resolving) => Action::Request,
            (Input::Unresolved(why), _) => self.retry(&why, now),
            (Input::Failed(why), _) => self.unreachable(&why),
            (Input::Unanswered, &Stage::AwaitingReply { since, .. }) if now - since >= ACKNOWLEDGED => self.start(),
            (Input::Unanswered, _) => self.unreachable("its host does not answer"),
            (Input::Accepted(offer), Stage::AwaitingReply { envelope, .. }) => {
                match envelope.open(Message::Accept, &offer.private_data) {
                    Some(private_data) => Action::Establish(Offer { private_data, ..offer }),
                    None => self.refused(WRONG_SECRET),
                }
            }
            (Input::Rejected(CONSUMER, bytes), Stage::AwaitingReply { envelope, .. }) => {
                match envelope.open_reject(&bytes) {
                    ConnectionEvent::NonPeerRejected(why) => self.refused(&why),
                    event => Action::Fail(event),
                }
            }
            (Input::Rejected(NO_LISTENER, _), _) => self.await_listener(now),
            (Input::Rejected(STALE_CONNECTION, _), _) => {
                self.retry("the peer still has an earlier connection to this queue pair", now)
            }
            (Input::Rejected(reason, _), _) => self.refused(&format!("its kernel rejected it, for reason {reason}")),
            _ => return None,
        })
    }

    fn start(&mut self) -> Action {
        self.stage = Stage::Resolving;
        Action::ResolveAddress(self.peer)
    }

    fn retry(&mut self, why: &str, now: Duration) -> Action {
        self.failures += 1;
        if self.failures > self.retries {
            return self.unreachable(&format!("{why}, after {} retries (HAWSER_CM_RETRIES)", self.retries));
        }
        self.pause(self.failures, now)
    }

    fn await_listener(&mut self, now: Duration) -> Action {
        self.no_listener_count += 1;
        if self.no_listener_count >= ROUNDS {
            let why = "nobody listens there, so its process has ended or closed it, or has another HAWSER_CM";
            return Action::NotReached(ConnectionEvent::NonPeerRejected(self.explain(why)));
        }
        self.pause(self.no_listener_count, now)
    }

    fn pause(&mut self, count: u32, now: Duration) -> Action {
        self.stage = Stage::Pausing { until: now + MAX_PAUSE.min(FIRST_PAUSE * 2u32.saturating_pow(count - 1)) };
        Action::HangUp
    }

    fn unreachable(&self, why: &str) -> Action {
        Action::NotReached(ConnectionEvent::Unreachable(self.explain(why)))
    }

    fn refused(&self, why: &str) -> Action {
        Action::Fail(ConnectionEvent::NonPeerRejected(self.explain(why)))
    }

    fn explain(&self, why: &str) -> String {
        format!("verbs to {}: {why}", self.peer.ip())
    }
}
