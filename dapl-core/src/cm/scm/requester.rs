//! The requesting side: tries each route in turn, round after round.

use std::time::Duration;

use super::greeting::{Nonce, Signer};
use super::{Action, Failure, Greeting, Input, Kind};
use crate::types::{ConnectionEvent, QpInfo, Route, Secret};

/// Rounds before giving up. They span a quarter of a second, in which a listener that is late may appear.
const ROUNDS: u32 = 9;
/// Rounds that a transient failure gets, however long they take.
const MIN_ROUNDS: u32 = 3;
const MAX_PAUSE: Duration = Duration::from_millis(128);
/// How long to wait for a descriptor.
const MAX_SHORTAGE: Duration = Duration::from_secs(30);
/// How long a route has to answer in the first round. It doubles in the second round, and again in the third.
const FIRST_TIMEOUT: Duration = Duration::from_millis(1500);

pub(crate) struct Requester {
    routes: Vec<Route>,
    signer: Signer,
    private_data: Vec<u8>,
    started: Duration,
    /// How long to go on, even beyond `ROUNDS`, while some failure is transient.
    retry_for: Duration,
    no_descriptor_since: Option<Duration>,
    /// The consumer's own limit.
    expiry: Option<Duration>,
    round: u32,
    /// One for each route tried so far in this round.
    failures: Vec<Failure>,
    stage: Stage,
}

enum Stage {
    Pausing {
        until: Duration,
    },
    Connecting {
        until: Duration,
    },
    /// A kernel took the hello, so its host is alive and the listener may only be stopped. There is a deadline only
    /// if the peer has other IP addresses, since this one may then lead to another host.
    AwaitingChallenge {
        until: Option<Duration>,
    },
    AwaitingReply,
}

impl Requester {
    /// It dials at its first `Input::Timer`. `routes` is not empty.
    pub fn new(
        routes: Vec<Route>,
        secret: Option<Secret>,
        nonce: Nonce,
        private_data: &[u8],
        now: Duration,
        timeout: Option<Duration>,
        retry_for: Duration,
    ) -> Self {
        Self {
            routes,
            signer: Signer::new(secret, nonce),
            private_data: private_data.to_vec(),
            started: now,
            retry_for,
            no_descriptor_since: None,
            expiry: timeout.and_then(|timeout| now.checked_add(timeout)),
            round: 0,
            failures: Vec::new(),
            stage: Stage::Pausing { until: now },
        }
    }

    /// Gives the queue pair that the next request is to name.
    pub fn set_qp(&mut self, qp: QpInfo) {
        self.signer.qp = qp;
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.stage_deadline().into_iter().chain(self.expiry).min()
    }

    /// The route that is being tried.
    pub fn route(&self) -> Route {
        self.routes[self.failures.len()]
    }

    /// The better routes that failed in this round, and how.
    pub fn describe_failures(&self) -> String {
        use Failure::*;
        let text = |(route, Absent(why) | Unusable(why) | Transient(why) | NoDescriptor(why)): (_, &Failure)| {
            format!("{route}: {why}")
        };
        self.routes.iter().zip(&self.failures).map(text).collect::<Vec<_>>().join("; ")
    }

    pub fn handle(&mut self, input: Input<'_>, now: Duration) -> Option<Action> {
        let passed = |deadline: Option<Duration>| deadline.is_some_and(|deadline| deadline <= now);
        Some(match (input, &self.stage) {
            (Input::Timer, _) if passed(self.expiry) => Action::Fail(ConnectionEvent::TimedOut),
            (Input::Timer, _) if !passed(self.stage_deadline()) => return None,
            (Input::Timer, Stage::Pausing { .. }) => self.dial(now),
            (Input::Timer, stage) => {
                if matches!(stage, Stage::AwaitingChallenge { .. }) {
                    self.started = now;
                }
                self.fail(Failure::Transient("no answer; a firewall may drop the packets".into()), now)
            }
            (Input::Connected, &Stage::Connecting { until }) => {
                let ip = self.route().ip;
                let may_be_another_host = !ip.is_loopback() && self.routes.iter().any(|other| other.ip != ip);
                self.stage = Stage::AwaitingChallenge { until: may_be_another_host.then_some(until) };
                return None;
            }
            (Input::Connected, _) | (_, Stage::Pausing { .. }) => return None,
            (Input::Failed(Failure::NoDescriptor(why)), _) => self.await_descriptor(why, now),
            (Input::Failed(failure), _) => self.fail(failure, now),
            (Input::Greeting(greeting), _) => self.handle_greeting(greeting).unwrap_or_else(|| {
                self.fail(Failure::Absent("the listener there lacks this link, or this address's secret".into()), now)
            }),
        })
    }

    fn handle_greeting(&mut self, greeting: &Greeting) -> Option<Action> {
        if !matches!(self.stage, Stage::AwaitingReply) {
            self.signer.verify(greeting, Kind::Challenge)?;
            self.signer.peer_nonce = greeting.nonce;
            self.stage = Stage::AwaitingReply;
            return Some(Action::Send(self.signer.sign(Kind::Request, &self.private_data)));
        }
        let reply = |kind| self.signer.verify(greeting, kind).map(<[u8]>::to_vec);
        if let Some(private_data) = reply(Kind::Accept) {
            return Some(Action::Establish(Some(self.signer.sign(Kind::Ready, &[])), private_data));
        }
        let refused = |why: Vec<u8>| ConnectionEvent::NonPeerRejected(String::from_utf8_lossy(&why).into_owned());
        reply(Kind::Reject).map(ConnectionEvent::PeerRejected).or(reply(Kind::Refuse).map(refused)).map(Action::Fail)
    }

    fn dial(&mut self, now: Duration) -> Action {
        self.signer.renew();
        self.signer.link = self.route().link.bit();
        self.stage = Stage::Connecting { until: now + FIRST_TIMEOUT * (1 << self.round.min(2)) };
        Action::Dial(self.route(), self.signer.sign(Kind::Hello, &[]))
    }

    fn await_descriptor(&mut self, why: String, now: Duration) -> Action {
        let waited = now - *self.no_descriptor_since.get_or_insert(now);
        if waited >= MAX_SHORTAGE {
            return Action::Fail(ConnectionEvent::Unreachable(why));
        }
        self.started = now;
        self.stage = Stage::Pausing { until: now + (waited / 2).clamp(MAX_PAUSE / 64, MAX_PAUSE) };
        Action::HangUp
    }

    fn fail(&mut self, failure: Failure, now: Duration) -> Action {
        // A crowded listener on this host is no reason to take a slower link to it.
        let crowded = matches!(failure, Failure::Transient(_)) && self.route().ip.is_loopback();
        self.failures.push(failure);
        if self.failures.len() < self.routes.len() && !(crowded && self.round < ROUNDS) {
            return self.dial(now);
        }
        self.round += 1;
        let any = |wanted: fn(&Failure) -> bool| self.failures.iter().any(wanted);
        let absent = any(|failure| matches!(failure, Failure::Absent(_)));
        let transient = any(|failure| matches!(failure, Failure::Transient(_)));
        let exhausted = self.round >= ROUNDS;
        let gives_up =
            if transient { self.round >= MIN_ROUNDS && now - self.started >= self.retry_for } else { exhausted };
        if gives_up {
            let event = if absent { ConnectionEvent::NonPeerRejected } else { ConnectionEvent::Unreachable };
            return Action::Fail(event(self.describe_failures()));
        }
        self.failures.clear();
        let pause = if exhausted { MAX_PAUSE } else { MAX_PAUSE / (1 << (ROUNDS - 1 - self.round)) };
        self.stage = Stage::Pausing { until: now + pause };
        Action::HangUp
    }

    fn stage_deadline(&self) -> Option<Duration> {
        match self.stage {
            Stage::Pausing { until } | Stage::Connecting { until } => Some(until),
            Stage::AwaitingChallenge { until } => until,
            Stage::AwaitingReply => None,
        }
    }
}
