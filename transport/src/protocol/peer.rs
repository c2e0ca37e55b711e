//! What an endpoint knows about one peer.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use dapl_core::EpState;
use dapl_core::engine::{Adapter, Buffer, EpId};

use super::arrival::Landing;
use super::credits::Credits;
use super::introduction::{Introduction, Tally};
use super::recycling::Idleness;
use super::well_known::Lodging;
use super::wire::{Header, Kind};
use super::{Message, collective, onesided};
use crate::address::Identity;
use crate::{Address, Error, FailureKind, Label, LinkKind, Peer, PeerFailure};

pub(super) struct PeerState<C> {
    pub handle: Peer,
    /// The index of the local endpoint.
    pub endpoint: usize,
    pub tie: Tie,
    /// That of the latest connection.
    pub link: Option<LinkKind>,
    pub credits: Credits,
    /// The longest message that goes eagerly on the present connection.
    pub eager_limit: usize,
    pub counts: Counts,
    /// The same for the bodies of offers, which travel later and in the order of their pulls.
    pub pulls: Counts,
    /// The lengths of those messages, added up.
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// Messages that wait for a connection or for credits.
    pub backlog: VecDeque<Message<C>>,
    /// The credits that the copies in the backlog will cost.
    pub backlog_cost: u32,
    /// How many of the domain's operations are this peer's.
    pub operations: usize,
    pub landing: Option<Landing<C>>,
    pub one_sided: Option<Box<onesided::Traffic<C>>>,
    pub pieces: Option<Box<collective::Channel>>,
    /// Counts connections, since an offer dies with the one it came on.
    pub generation: u32,
    pub dial_at: Option<Duration>,
    /// How many want its death noticed without traffic.
    pub watchers: u32,
    /// Whether it is idle because its last connection was put to rest.
    pub has_rested: bool,
    pub idleness: Idleness,
    pub last_failure: Option<Arc<PeerFailure>>,
    pub name: Name,
}

/// The pair's connection, or the lack of one.
#[derive(Clone, Debug)]
pub(super) enum Tie {
    Idle,
    Dialing(EpId),
    Accepting(EpId),
    Open(EpId),
    /// This side has proposed a rest. It starts nothing on the connection, and still answers.
    Pausing(EpId),
    /// Both have agreed to it.
    Resting(EpId),
    /// One side is closing its endpoint.
    Draining(EpId),
    /// For good.
    Failed(Arc<PeerFailure>),
    /// The peer is the endpoint itself.
    Myself,
}

/// Messages, counted across connections so that a new one can tell whether the last lost any.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub sent: u64,
    /// The number of the last message that was reported sent.
    pub promised: u64,
    pub received: u64,
}

impl Counts {
    pub fn tally(&self) -> Tally {
        Tally { promised: self.promised, received: self.received }
    }

    /// Whether either side lacks something that the other has reported sent.
    pub fn shows_a_gap(&self, theirs: &Tally) -> bool {
        theirs.promised > self.received || self.promised > theirs.received
    }
}

pub(super) struct Name {
    pub identity: Identity,
    /// Unknown for a peer that has connected but is not inserted.
    pub address: Option<Box<Address>>,
    /// Present if its address is a well-known one.
    pub lodging: Option<Box<Lodging>>,
    /// Empty until the first connection.
    pub process: Box<str>,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.address, &self.lodging) {
            (Some(address), _) => address.fmt(f)?,
            (None, Some(lodging)) => lodging.place.fmt(f)?,
            (None, None) => self.identity.fmt(f)?,
        }
        if self.process.is_empty() { Ok(()) } else { write!(f, " ({})", self.process) }
    }
}

impl Tie {
    pub fn ep(&self) -> Option<EpId> {
        match *self {
            Self::Dialing(ep)
            | Self::Accepting(ep)
            | Self::Open(ep)
            | Self::Pausing(ep)
            | Self::Resting(ep)
            | Self::Draining(ep) => Some(ep),
            Self::Idle | Self::Failed(_) | Self::Myself => None,
        }
    }
}

impl<C> PeerState<C> {
    pub fn new(handle: Peer, endpoint: usize, identity: Identity, tie: Tie) -> Self {
        Self {
            handle,
            endpoint,
            tie,
            link: None,
            credits: Credits::FRESH,
            eager_limit: 0,
            counts: Counts::default(),
            pulls: Counts::default(),
            bytes_sent: 0,
            bytes_received: 0,
            backlog: VecDeque::new(),
            backlog_cost: 0,
            operations: 0,
            landing: None,
            one_sided: None,
            pieces: None,
            generation: 0,
            dial_at: None,
            watchers: 0,
            has_rested: false,
            idleness: Idleness::default(),
            last_failure: None,
            name: Name { identity, address: None, lodging: None, process: Box::default() },
        }
    }

    #[inline(always)]
    pub fn open_ep(&self) -> Option<EpId> {
        if let Tie::Open(ep) = self.tie { Some(ep) } else { None }
    }

    #[inline(always)]
    pub fn count_received(&mut self, len: usize) {
        self.counts.received += 1;
        self.bytes_received = self.bytes_received.wrapping_add(len as u64);
    }

    /// As `open_ep`, for what the peer has asked for.
    #[inline(always)]
    pub fn answering_ep(&self) -> Option<EpId> {
        if let Tie::Open(ep) | Tie::Pausing(ep) = self.tie { Some(ep) } else { None }
    }

    /// Whether it is connected, or would be if descriptors were not short.
    pub fn has_connected(&self) -> bool {
        self.has_rested || matches!(self.tie, Tie::Open(_) | Tie::Pausing(_) | Tie::Resting(_) | Tie::Draining(_))
    }

    /// Whether nothing here needs a connection to it.
    pub fn is_quiet(&self) -> bool {
        self.backlog.is_empty()
            && self.operations == 0
            && self.landing.is_none()
            && !self.has_one_sided_work()
            && self.pieces.as_ref().is_none_or(|pieces| pieces.is_quiet())
    }

    /// As `open_ep`, for work that would rather wait than fail: the news of a connection's end may still be on its way.
    pub fn usable_ep(&self, adapter: &Adapter) -> Option<EpId> {
        self.open_ep().filter(|&ep| adapter.ep_state(ep) == Some(EpState::Connected))
    }

    /// Why `link` is the one that carries it.
    pub fn explain(&self, adapter: &Adapter, link: LinkKind) -> String {
        adapter.explain_link(link, self.name.address.as_ref().map(|address| &address.place().adapter))
    }

    /// Fails if nothing can ever be sent to it.
    pub fn check_reachable(&self) -> Result<(), Error> {
        match (&self.tie, &self.last_failure) {
            (Tie::Failed(failure), _) => Err(Error::Peer(Arc::clone(failure))),
            (Tie::Idle | Tie::Pausing(_) | Tie::Resting(_), _)
                if self.name.address.is_none() && (self.has_rested || self.tie.ep().is_some()) =>
            {
                let cause = "descriptors ran short, and its address is not inserted here, so it cannot be dialled";
                Err(Error::Peer(self.failure(FailureKind::Broken, cause)))
            }
            (Tie::Idle, Some(failure)) if self.name.address.is_none() => Err(Error::Peer(Arc::clone(failure))),
            _ => Ok(()),
        }
    }

    /// Whether its last connection broke, and nothing worse has happened since.
    pub fn has_broken(&self) -> bool {
        !self.has_rested && self.last_failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::Broken)
    }

    pub fn shows_a_gap(&self, theirs: &Introduction) -> bool {
        self.counts.shows_a_gap(&theirs.messages) || self.pulls.shows_a_gap(&theirs.pulls)
    }

    /// Has a new connection carry on from what the peer has received.
    pub fn resume_counts(&mut self, theirs: &Introduction) {
        (self.counts.sent, self.pulls.sent) = (theirs.messages.received, theirs.pulls.received);
    }

    pub fn begin_draining(&mut self) {
        if let Some(ep) = self.answering_ep() {
            self.tie = Tie::Draining(ep);
        }
    }

    /// Sends a control message, which needs no credits, if the connection is open.
    pub fn signal(&mut self, adapter: &mut Adapter, kind: Kind, ticket: Option<u32>) {
        if let Some(ep) = self.answering_ep() {
            let header = Header { kind, credits: self.credits.take_owed(), ticket, label: Label::untagged() };
            adapter.inject(ep, header.encode(), &Buffer::empty());
        }
    }

    pub fn failure(&self, kind: FailureKind, cause: impl Into<String>) -> Arc<PeerFailure> {
        Arc::new(PeerFailure { peer: self.handle, kind, name: self.name.to_string(), cause: cause.into() })
    }
}

#[test]
fn a_peer_stays_small() {
    assert!(size_of::<PeerState<u64>>() <= 416, "{} bytes", size_of::<PeerState<u64>>());
}
