//! The connection pool: which peers each endpoint has, and a connection for each pair that talks.
//!
//! A connection is made when a frame first needs it. The pool gives it to the peer's channel, and takes it away when
//! it breaks, when descriptors run short, or when the endpoint closes. `docs/internals/pool.md` has the rules.
//!
//! | File | Job |
//! | --- | --- |
//! | `endpoints` | Opening endpoints, and learning their peers |
//! | `peer` | What is known of one peer |
//! | `dial` | When to ask for a connection |
//! | `handshake` | Answering requests, and what each answer means |
//! | `host` | Peers in the host's segment, which need no handshake |
//! | `continuity` | Whether a new connection carries on from the last |
//! | `outage` | Connecting again after a break |
//! | `health`, `failover` | Which paths to a host work, and moving connections among them |
//! | `side`, `rails` | Further connections, which probe a path or carry parts of long bodies |
//! | `connect_all` | Connecting to many peers at once |
//! | `recycle` | Closing idle connections when descriptors run short |
//! | `roster` | The ranks of a job's members |
//! | `teardown` | Failing a peer, and closing an endpoint |
//! | `well_known` | Peers that are named by an IP address and port |

mod connect_all;
mod continuity;
mod dial;
mod endpoints;
mod failover;
mod handshake;
mod health;
mod host;
mod outage;
mod peer;
mod rails;
mod recycle;
mod roster;
mod side;
mod teardown;
mod well_known;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use connect_all::ConnectAll;
use dapl_core::engine::{Adapter, EpId};
use dial::DialQueue;
use endpoints::LocalEndpoint;
use foldhash::HashSet;
use health::Hosts;
use host::HostPeers;
use peer::{PeerConnection, Peers};
use rails::Rails;
use side::Sides;
use slab::Slab;

use crate::channel::{Channels, Outgoing, Progress, TransferError};
use crate::types::{EndpointId, Error, FailureKind, PeerFailure, PeerIndex};
use crate::wire::DeclineReason;

/// The endpoints of one domain, their peers, and their connections.
#[derive(Default)]
pub(crate) struct Pool {
    /// One for each peer. The pool creates, connects and removes them, and the layers above use them directly.
    pub channels: Channels,
    endpoints: Slab<LocalEndpoint>,
    peers: Peers,
    host: Option<HostPeers>,
    dials: DialQueue,
    /// Peers for which a frame was queued while they had no connection. Some may have one by now.
    awaiting_connection: HashSet<PeerIndex>,
    connect_alls: Vec<ConnectAll>,
    hosts: Hosts,
    /// When a path is next to be probed, or returned to.
    next_path_work: Option<Duration>,
    sides: Sides,
    rails: Rails,
    /// No connection is recycled before this time.
    next_recycling: Duration,
    events: VecDeque<PoolEvent>,
}

/// Something that the layers above must act on.
pub(crate) enum PoolEvent {
    /// It follows the reset of the peer's channel.
    PeerFailed(EndpointId, Arc<PeerFailure>),
    /// The peer proposes to recycle the connection. Pass that to [`Pool::answer_recycle`].
    RecycleProposed(PeerIndex),
    /// The peer refuses to. Pass that to [`Pool::keep_open`].
    RecycleRefused(PeerIndex),
    /// An idle connection has been closed by agreement.
    Recycled(PeerIndex),
    /// The [`Pool::connect_all`] that was given this number has ended.
    ConnectedAll(u32, Result<(), Error>),
}

impl Pool {
    /// Sends a frame, or queues it and connects if need be. It fails if the peer can never be reached.
    #[inline(always)]
    pub fn send(&mut self, adapter: &mut Adapter, peer: PeerIndex, frame: Outgoing) -> Result<Progress, Error> {
        self.channels.send_now(adapter, peer, frame).or_else(|frame| self.enqueue(adapter, peer, frame))
    }

    #[inline(never)]
    fn enqueue(&mut self, adapter: &mut Adapter, peer: PeerIndex, mut frame: Outgoing) -> Result<Progress, Error> {
        self.check_reachable(peer)?;
        if self.peers[peer].link.is_none() && self.connect_in_host_segment(adapter, peer) {
            match self.channels.send_now(adapter, peer, frame) {
                Ok(progress) => return Ok(progress),
                Err(unsent) => frame = unsent,
            }
        }
        self.channels[peer].enqueue(frame);
        if !self.channels[peer].is_open() {
            self.awaiting_connection.insert(peer);
            self.connect_on_use(adapter, peer);
        }
        Ok(Progress::Pending)
    }

    /// Whether a frame that has been accepted still waits for its connection.
    #[inline]
    pub fn is_connecting(&mut self) -> bool {
        if !self.awaiting_connection.is_empty() {
            self.awaiting_connection
                .retain(|&peer| !self.channels[peer].is_open() && self.channels[peer].backlog_len() > 0);
        }
        !self.awaiting_connection.is_empty()
    }

    #[inline(always)]
    pub fn next_event(&mut self) -> Option<PoolEvent> {
        self.events.pop_front()
    }

    /// Queues an event that must wait for the end of the pass.
    pub fn push_event(&mut self, event: PoolEvent) {
        self.events.push_back(event);
    }

    /// Whether neither the pool nor a channel has anything left to do or to tell.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.events.is_empty() && self.channels.is_settled()
    }

    /// Carries on with the dials that waited for other connections, or for a time. Call it after each adapter event.
    #[inline]
    pub fn advance(&mut self, adapter: &mut Adapter) {
        self.dial_postponed(adapter);
        self.advance_connect_alls(adapter);
    }

    /// Does what is due of the work that waits for a time.
    pub fn expire(&mut self, adapter: &mut Adapter) {
        self.dial_due_peers(adapter);
        self.do_path_work(adapter);
        self.check_rails(adapter);
    }

    /// The error to give a caller whose transfer has failed.
    #[cold]
    pub fn to_error(&self, peer: PeerIndex, error: TransferError) -> Error {
        let record = &self.peers[peer];
        match error {
            TransferError::Reset(error) => error,
            TransferError::Declined(DeclineReason::Canceled) => Error::Canceled,
            TransferError::Declined(DeclineReason::Closing) => {
                Error::Peer(record.failure(FailureKind::Closed, "it is closing its endpoint"))
            }
            TransferError::SendFailed => record.last_failure.clone().map_or(Error::Closed, Error::Peer),
        }
    }

    /// Changes the state of a peer's connection, and with it what its channel may send.
    fn set_connection(&mut self, peer: PeerIndex, connection: PeerConnection) {
        match connection.for_channel() {
            Some(usable) => self.channels[peer].set_connection(usable),
            None => self.channels[peer].lose_connection(),
        }
        self.peers[peer].connection = connection;
    }

    /// An endpoint for a new connection to a peer. One that either side knows by a well-known address may be anyone.
    fn create_ep(&self, adapter: &mut Adapter, peer: PeerIndex) -> EpId {
        let ep = adapter.create_ep(peer.to_context(), 0);
        if self.well_known_part(peer).is_none() {
            adapter.trust_peer(ep);
        }
        ep
    }

    /// Frees a peer's connection, if it has one, and leaves the peer idle.
    fn free_connection(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        if let Some(ep) = self.peers[peer].connection.ep() {
            adapter.free_ep(ep);
        }
        self.free_sides(adapter, peer);
        self.set_connection(peer, PeerConnection::Idle);
    }

    fn endpoint_of(&self, peer: PeerIndex) -> &LocalEndpoint {
        &self.endpoints[self.peers[peer].endpoint]
    }
}
