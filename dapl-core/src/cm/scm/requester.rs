//! The requesting side: tries each route in turn, round after round, or else one path once.

use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use super::greeting::{Nonce, Signer};
use super::{Action, Failure, Greeting, Input, Kind};
use crate::types::{ConnectionEvent, LinkKind, Path, QpInfo, Route, Secret};

/// Rounds before giving up. They span a quarter of a second, in which a listener that is late may appear.
const ROUNDS: u32 = 9;
/// Rounds that a transient failure gets, however long they take.
const MIN_ROUNDS: u32 = 3;
const MAX_PAUSE: Duration = Duration::from_millis(128);
/// How long to wait for a descriptor.
const MAX_SHORTAGE: Duration = Duration::from_secs(30);
/// How long a route has to answer in the first round. It doubles in the second round, and again in the third.
const FIRST_TIMEOUT: Duration = Duration::from_millis(1500);
/// A card repeats a lost packet only after seconds, but does it at once when a later one shows the gap. So a path gets
/// several probes, so far apart.
const PROBES: u32 = 8;
const PROBE_GAP: Duration = Duration::from_millis(250);
/// The same limits for one path, where the consumer will try again or has others to try.
const BRIEF_TIMEOUT: Duration = Duration::from_millis(500);
const BRIEF_PROBES: u32 = 4;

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
    /// Whether in this round a kernel has taken the hello, and no answer has come.
    has_met_silence: bool,
    /// Whether the listener has answered on a later route since, so that it was not merely stopped.
    has_heard_listener: bool,
    /// The bits of the links that the listener offers on this stream.
    listener_links: u8,
    /// This side's RDMA ports, for a hello on verbs.
    ports: Vec<u8>,
    along: Option<Along>,
    stage: Stage,
}

/// The one path to try.
#[derive(Clone, Copy)]
struct Along {
    path: Path,
    /// So many of the routes, from the first on, are known to lead to the peer's host.
    sure_routes: usize,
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
    /// On verbs, the accept has come with this private data.
    Proving {
        private_data: Vec<u8>,
        probes: u32,
        until: Duration,
    },
    /// On verbs, every path has failed, and may yet come back.
    AwaitingPath {
        until: Duration,
    },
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
            has_met_silence: false,
            has_heard_listener: false,
            listener_links: 0,
            ports: Vec::new(),
            along: None,
            stage: Stage::Pausing { until: now },
        }
    }

    #[must_use]
    pub fn with_ports(self, ports: Vec<u8>) -> Self {
        Self { ports, ..self }
    }

    /// Has it try only `path`, and each route once. The first `sure_routes` are known to lead to the peer's host.
    #[must_use]
    pub fn along(self, path: Path, sure_routes: usize) -> Self {
        Self { along: Some(Along { path, sure_routes }), retry_for: Duration::ZERO, ..self }
    }

    /// The one path that it tries, if not all.
    pub fn sole_path(&self) -> Option<Path> {
        self.along.map(|along| along.path)
    }

    /// The address of its best route.
    pub fn first_ip(&self) -> IpAddr {
        self.routes[0].ip
    }

    /// The request for a connection over `link`, which on verbs names a queue pair.
    pub fn request(&mut self, link: LinkKind, qp: QpInfo) -> Greeting {
        self.signer.link = link.bit();
        self.signer.qp = qp;
        self.stage = Stage::AwaitingReply;
        self.signer.sign(Kind::Request, &self.private_data)
    }

    /// Whether both sides allow the stream itself to carry the connection.
    pub fn may_use_tcp(&self) -> bool {
        self.listener_links & LinkKind::Tcp.bit() != 0 && self.routes.iter().any(|route| route.link == LinkKind::Tcp)
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.stage_deadline().into_iter().chain(self.expiry).min()
    }

    /// Whether no kernel has taken its connection.
    pub fn awaits_host(&self) -> bool {
        matches!(self.stage, Stage::Pausing { .. } | Stage::Connecting { .. })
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

    /// The best link that the listener offers, if a failure has led past it to a slower one.
    pub fn lost_link(&self) -> Option<LinkKind> {
        let mut tried = self.routes.iter().zip(&self.failures);
        let lost = tried.find(|(route, why)| route.link != self.route().link && !matches!(why, Failure::Absent(_)));
        lost.map(|(route, _)| route.link)
    }

    pub fn handle(&mut self, input: Input<'_>, now: Duration) -> Option<Action> {
        let passed = |deadline: Option<Duration>| deadline.is_some_and(|deadline| deadline <= now);
        let is_due = passed(self.stage_deadline());
        let most_probes = if self.along.is_some() { BRIEF_PROBES } else { PROBES };
        Some(match (input, &mut self.stage) {
            (Input::Timer, _) if passed(self.expiry) => Action::Fail(ConnectionEvent::TimedOut),
            (Input::Timer, _) if !is_due => return None,
            (Input::Timer, Stage::Pausing { .. }) => self.dial(now),
            (Input::Timer, Stage::AwaitingPath { .. }) => Action::RetryPaths,
            (Input::Timer, Stage::Proving { probes, .. }) if *probes == most_probes => {
                Action::FailPath("its card does not answer".into())
            }
            (Input::Timer, Stage::Proving { probes, until, .. }) => {
                *probes += 1;
                *until = now + PROBE_GAP;
                Action::Probe
            }
            (Input::Proved, Stage::Proving { private_data, .. }) => {
                Action::Establish(Some(self.signer.sign(Kind::Ready, &[])), mem::take(private_data))
            }
            (Input::NoPath(why), _) if now - self.started >= self.retry_for => {
                Action::Fail(ConnectionEvent::Unreachable(why))
            }
            (Input::NoPath(_), _) => {
                self.stage = Stage::AwaitingPath { until: now + PROBE_GAP };
                return None;
            }
            (Input::Timer, stage) => {
                if matches!(stage, Stage::AwaitingChallenge { .. }) {
                    self.started = now;
                    self.has_met_silence = true;
                }
                self.fail(Failure::Transient("no answer; a firewall may drop the packets".into()), now)
            }
            (Input::Connected, &mut Stage::Connecting { until }) => {
                let ip = self.route().ip;
                let may_be_another_host =
                    self.along.is_none() && !ip.is_loopback() && self.routes.iter().any(|other| other.ip != ip);
                self.stage = Stage::AwaitingChallenge { until: may_be_another_host.then_some(until) };
                return None;
            }
            (Input::Connected | Input::Proved, _) | (_, Stage::Pausing { .. }) => return None,
            (Input::Failed(Failure::NoDescriptor(why)), _) => self.await_descriptor(why, now),
            (Input::Failed(failure), _) => self.fail(failure, now),
            (Input::Greeting(greeting), _) => self.handle_greeting(greeting, now).unwrap_or_else(|| {
                self.fail(Failure::Absent("the listener there lacks this link, or this address's secret".into()), now)
            }),
        })
    }

    fn handle_greeting(&mut self, greeting: &Greeting, now: Duration) -> Option<Action> {
        match self.stage {
            Stage::Connecting { .. } | Stage::AwaitingChallenge { .. } => self.handle_challenge(greeting, now),
            Stage::AwaitingReply => self.handle_reply(greeting, now),
            _ => None,
        }
    }

    fn handle_challenge(&mut self, greeting: &Greeting, now: Duration) -> Option<Action> {
        let ports = self.signer.verify(greeting, Kind::Challenge)?;
        // The listener was perhaps only stopped, which is no reason to take a worse route. It is running now.
        if self.has_met_silence && !mem::replace(&mut self.has_heard_listener, true) {
            self.failures.clear();
            return Some(self.dial(now));
        }
        self.signer.peer_nonce = greeting.nonce;
        self.listener_links = greeting.link;
        Some(match self.route().link {
            LinkKind::Verbs => Action::ChoosePath(ports.to_vec()),
            link => Action::Send(self.request(link, QpInfo::default())),
        })
    }

    fn handle_reply(&mut self, greeting: &Greeting, now: Duration) -> Option<Action> {
        let reply = |kind| self.signer.verify(greeting, kind).map(<[u8]>::to_vec);
        let is_on_verbs = self.signer.link == LinkKind::Verbs.bit();
        if let Some(private_data) = reply(Kind::Accept) {
            if is_on_verbs {
                self.stage = Stage::Proving { private_data, probes: 1, until: now + PROBE_GAP };
                return Some(Action::ProvePath);
            }
            return Some(Action::Establish(Some(self.signer.sign(Kind::Ready, &[])), private_data));
        }
        if let Some(why) = reply(Kind::NoPath).filter(|_| is_on_verbs) {
            return Some(Action::FailPath(format!("the peer {}", String::from_utf8_lossy(&why))));
        }
        let refused = |why: Vec<u8>| ConnectionEvent::NonPeerRejected(String::from_utf8_lossy(&why).into_owned());
        reply(Kind::Reject).map(ConnectionEvent::PeerRejected).or(reply(Kind::Refuse).map(refused)).map(Action::Fail)
    }

    fn dial(&mut self, now: Duration) -> Action {
        self.has_met_silence &= !self.failures.is_empty();
        self.signer.renew();
        self.signer.qp = QpInfo::default();
        self.signer.link = self.route().link.bit();
        let timeout = if self.along.is_some() { BRIEF_TIMEOUT } else { FIRST_TIMEOUT * (1 << self.round.min(2)) };
        self.stage = Stage::Connecting { until: now + timeout };
        let ports = if self.route().link == LinkKind::Verbs { &self.ports[..] } else { &[] };
        Action::Dial(self.route(), self.signer.sign(Kind::Hello, ports))
    }

    fn fail_along(&mut self, failure: Failure, sure_routes: usize, now: Duration) -> Action {
        // On any other route a firewall, or another host, may have answered.
        let is_gone = matches!(failure, Failure::Absent(_)) && self.failures.len() < sure_routes;
        self.failures.push(failure);
        if is_gone {
            Action::Fail(ConnectionEvent::NonPeerRejected(self.describe_failures()))
        } else if self.failures.len() < self.routes.len() {
            self.dial(now)
        } else {
            Action::Fail(ConnectionEvent::Unreachable(self.describe_failures()))
        }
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
        if let Some(Along { sure_routes, .. }) = self.along {
            return self.fail_along(failure, sure_routes, now);
        }
        // A crowded listener on this host is no reason to take a slower link to it.
        let crowded = matches!(failure, Failure::Transient(_)) && self.route().ip.is_loopback();
        self.failures.push(failure);
        while let Some(shared) = self.failure_at_next_address() {
            self.failures.push(shared);
        }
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

    /// One socket listens for verbs and tcp, so a passing failure to reach it is no reason to take the slower link.
    fn failure_at_next_address(&self) -> Option<Failure> {
        let next = self.routes.get(self.failures.len()).filter(|next| next.link == LinkKind::Tcp)?;
        let (_, failure) = self.routes.iter().zip(&self.failures).find(|(route, failure)| {
            route.link == LinkKind::Verbs && route.ip == next.ip && matches!(failure, Failure::Transient(_))
        })?;
        Some(failure.clone())
    }

    fn stage_deadline(&self) -> Option<Duration> {
        match self.stage {
            Stage::Pausing { until }
            | Stage::Connecting { until }
            | Stage::Proving { until, .. }
            | Stage::AwaitingPath { until } => Some(until),
            Stage::AwaitingChallenge { until } => until,
            Stage::AwaitingReply => None,
        }
    }
}
