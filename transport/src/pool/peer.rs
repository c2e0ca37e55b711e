//! What the pool knows of one peer.

use std::fmt;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use dapl_core::LinkKind;
use dapl_core::engine::{Adapter, EpId, Path};
use slab::Slab;

use super::continuity::PairKeys;
use super::outage::Outage;
use super::recycle::Idleness;
use super::well_known::WellKnownPeer;
use crate::channel::Connection;
use crate::types::{Address, Error, FailureKind, Identity, Peer, PeerFailure, PeerIndex, PeerState};

/// The peers of all a domain's endpoints.
#[derive(Default)]
pub(super) struct Peers(Slab<PeerRecord>);

pub(super) struct PeerRecord {
    pub handle: Peer,
    /// The index of the local endpoint.
    pub endpoint: usize,
    /// Changed only through `Pool::set_connection`.
    pub connection: PeerConnection,
    /// That of the latest connection.
    pub link: Option<LinkKind>,
    /// When to dial, if it is still idle then.
    pub dial_at: Option<Duration>,
    /// How many callers want its death noticed without traffic.
    pub watchers: u32,
    /// Whether it is idle because its last connection was recycled.
    pub was_recycled: bool,
    pub idleness: Idleness,
    pub keys: PairKeys,
    pub outage: Option<Box<Outage>>,
    /// Its host's index, once it has connected, if several paths lead there.
    pub host: Option<u32>,
    /// The path that it has had to leave, and is to return to.
    pub home: Option<Box<Path>>,
    pub failovers: u16,
    /// Whether it has said that it is closing its endpoint.
    pub is_closing: bool,
    /// The number of the frame in which this side has said so.
    pub closing_frame: Option<u64>,
    pub last_failure: Option<Arc<PeerFailure>>,
    pub name: PeerName,
}

/// The pair's connection, or the lack of one.
#[derive(Clone, Debug)]
pub(super) enum PeerConnection {
    Idle,
    Dialing(EpId),
    Accepting(EpId),
    Open(EpId),
    /// This side has proposed to recycle it. It starts nothing on the connection, and still answers.
    RecycleProposed(EpId),
    /// Both sides have agreed, and are disconnecting.
    Recycling(EpId),
    /// One side is closing its endpoint.
    Draining(EpId),
    /// For good.
    Failed(Arc<PeerFailure>),
    /// The peer is the endpoint itself.
    Loopback,
}

pub(super) struct PeerName {
    pub identity: Identity,
    /// Unknown for a peer that has connected but is not inserted.
    pub address: Option<Box<Address>>,
    pub well_known: Option<Box<WellKnownPeer>>,
    /// Its place in the endpoint's job.
    pub rank: Option<u32>,
    /// Its host and pid. Before the first connection it is at most the host, which that host's ranks share.
    pub process: Option<Arc<String>>,
}

impl fmt::Display for PeerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.rank, &self.address, &self.well_known) {
            (Some(rank), Some(address), _) if self.process.is_none() => {
                write!(f, "rank {rank} ({})", address.listener().adapter)?;
            }
            (Some(rank), ..) => write!(f, "rank {rank}")?,
            (None, Some(address), _) => write!(f, "peer {address}")?,
            (None, None, Some(well_known)) => write!(f, "peer {}", well_known.listener)?,
            (None, None, None) => write!(f, "peer {}", self.identity)?,
        }
        self.process.as_ref().map_or(Ok(()), |process| write!(f, " ({process})"))
    }
}

impl PeerConnection {
    pub fn ep(&self) -> Option<EpId> {
        match *self {
            Self::Dialing(ep)
            | Self::Accepting(ep)
            | Self::Open(ep)
            | Self::RecycleProposed(ep)
            | Self::Recycling(ep)
            | Self::Draining(ep) => Some(ep),
            Self::Idle | Self::Failed(_) | Self::Loopback => None,
        }
    }

    pub fn open_ep(&self) -> Option<EpId> {
        if let Self::Open(ep) = *self { Some(ep) } else { None }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self, Self::Idle)
    }

    /// `None` if it depends on whether the channel has been reset.
    pub fn for_channel(&self) -> Option<Connection> {
        match *self {
            Self::Open(ep) => Some(Connection::Open(ep)),
            Self::Dialing(ep) | Self::Accepting(ep) => Some(Connection::Opening(ep)),
            Self::RecycleProposed(ep) => Some(Connection::RepliesOnly(ep)),
            Self::Idle | Self::Recycling(_) => None,
            Self::Draining(_) | Self::Failed(_) | Self::Loopback => Some(Connection::None),
        }
    }

    pub fn for_users(&self) -> PeerState {
        match self {
            Self::Idle => PeerState::Idle,
            Self::Dialing(_) | Self::Accepting(_) => PeerState::Connecting,
            Self::Open(_) | Self::RecycleProposed(_) | Self::Loopback => PeerState::Connected,
            Self::Recycling(_) | Self::Draining(_) => PeerState::Closing,
            Self::Failed(_) => PeerState::Failed,
        }
    }
}

impl PeerRecord {
    /// Whether it is connected, or would be if descriptors were not short.
    pub fn has_connected(&self) -> bool {
        use PeerConnection::{Draining, Open, RecycleProposed, Recycling};
        self.was_recycled || matches!(self.connection, Open(_) | RecycleProposed(_) | Recycling(_) | Draining(_))
    }

    /// Whether its last connection broke, and nothing worse has happened since.
    pub fn has_broken(&self) -> bool {
        !self.was_recycled && self.last_failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::Broken)
    }

    pub fn can_be_dialled(&self) -> bool {
        self.name.address.is_some()
    }

    /// Fails if nothing can ever be sent to it.
    pub fn check_reachable(&self) -> Result<(), Error> {
        let recycled = || {
            let cause = "descriptors ran short, and its address is not inserted here, so it cannot be dialled";
            self.failure(FailureKind::Broken, cause)
        };
        let failure = match &self.connection {
            PeerConnection::Failed(failure) => Some(Arc::clone(failure)),
            _ if self.can_be_dialled() || self.outage.is_some() => None,
            PeerConnection::RecycleProposed(_) | PeerConnection::Recycling(_) => Some(recycled()),
            PeerConnection::Idle if self.was_recycled => Some(recycled()),
            PeerConnection::Idle => self.last_failure.clone(),
            _ => None,
        };
        failure.map_or(Ok(()), |failure| Err(Error::Peer(failure)))
    }

    /// Why `link` is the one that carries it.
    pub fn explain_link(&self, adapter: &Adapter, link: LinkKind) -> String {
        adapter.explain_link(link, self.name.address.as_ref().map(|address| &address.listener().adapter))
    }

    pub fn failure(&self, kind: FailureKind, cause: impl Into<String>) -> Arc<PeerFailure> {
        Arc::new(PeerFailure { peer: self.handle, kind, name: self.name.to_string(), cause: cause.into() })
    }
}

impl Peers {
    pub fn add(&mut self, endpoint: usize, serial: u32, identity: Identity, connection: PeerConnection) -> Peer {
        let handle = Peer { index: PeerIndex(self.0.vacant_key() as u32), serial };
        self.0.insert(PeerRecord {
            handle,
            endpoint,
            connection,
            link: None,
            dial_at: None,
            watchers: 0,
            was_recycled: false,
            idleness: Idleness::default(),
            keys: PairKeys::default(),
            outage: None,
            host: None,
            home: None,
            failovers: 0,
            is_closing: false,
            closing_frame: None,
            last_failure: None,
            name: PeerName { identity, address: None, well_known: None, rank: None, process: None },
        });
        handle
    }

    pub fn remove(&mut self, peer: PeerIndex) {
        self.0.remove(peer.as_usize());
    }

    /// `None` if its endpoint has been closed.
    #[inline]
    pub fn get(&self, peer: PeerIndex) -> Option<&PeerRecord> {
        self.0.get(peer.as_usize())
    }

    pub fn iter(&self) -> impl Iterator<Item = &PeerRecord> {
        self.0.iter().map(|(_, record)| record)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut PeerRecord> {
        self.0.iter_mut().map(|(_, record)| record)
    }
}

impl Index<PeerIndex> for Peers {
    type Output = PeerRecord;

    #[inline]
    fn index(&self, peer: PeerIndex) -> &PeerRecord {
        &self.0[peer.as_usize()]
    }
}

impl IndexMut<PeerIndex> for Peers {
    #[inline]
    fn index_mut(&mut self, peer: PeerIndex) -> &mut PeerRecord {
        &mut self.0[peer.as_usize()]
    }
}

#[test]
fn a_peer_stays_small() {
    let size = size_of::<PeerRecord>() + size_of::<crate::channel::Channel>();
    assert!(size <= 528, "{size} bytes");
}
