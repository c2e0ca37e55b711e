//! The messaging protocol: the handler that `transport` installs on an engine.
//!
//! A short message goes *eagerly*, against credits. A long one is *offered*, and its receiver pulls it under a grant.

mod arrival;
mod collective;
mod credits;
mod endpoint;
mod inbox;
mod introduction;
mod mesh;
mod onesided;
mod pacing;
mod peer;
mod pool;
mod receive;
mod recycling;
mod send;
mod teardown;
mod watch;
mod well_known;
mod wire;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::task::Waker;
use std::time::Duration;

use dapl_core::DtoError;
use dapl_core::engine::{Adapter, Buffer, Event, Grant, Handler, Head, Loan};
use endpoint::Endpoint;
pub(crate) use mesh::Caller;
use onesided::{Answer, OneSided, Transfer};
use peer::PeerState;
use receive::Delivery;
use send::Message;
use send::Sending;
use slab::Slab;
use wire::{Header, Kind};

use crate::collective::roster::Verdict;
use crate::raw::{EndpointId, Sink};
use crate::{Error, Peer};

/// The endpoints of one domain, their peers, and their unfinished operations.
pub(crate) struct Protocol<S: Sink> {
    pub sink: S,
    pub one_sided: OneSided,
    collectives: collective::Collectives<S::Context>,
    endpoints: Slab<Endpoint<S::Context>>,
    /// A peer's index is the context of its connection.
    peers: Slab<PeerState<S::Context>>,
    /// An operation's index is its cookie on the connection, and its ticket at the peer.
    operations: Slab<Operation<S::Context>>,
    chores: VecDeque<Chore>,
    /// When to connect to these peers, if no connection exists by then.
    dials: BinaryHeap<Reverse<(Duration, u32)>>,
    /// Peers that are left to dial first.
    deferred: Vec<u32>,
    meshes: Vec<mesh::Mesh<S::Context>>,
    /// When more connections may be put to rest.
    next_recycling: Duration,
    /// When to look for senders that a waiting receiver is starving.
    stall_check: Option<Duration>,
    /// The polls that have found nothing since that was last done.
    pub vain_polls: u32,
}

/// A transfer that waits on a peer's connection.
struct Operation<C> {
    peer: u32,
    work: Work<C>,
}

enum Work<C> {
    Send(Sending<C>),
    OneSided(Transfer<C>),
    /// An offer or a pull for this run of a collective. With none, the piece is being discarded.
    Piece(Option<usize>),
    /// With no delivery, the message is being discarded.
    Pull {
        delivery: Option<Delivery<C>>,
        ticket: Option<u32>,
    },
}

/// Something that needs the adapter, noted while an arrival was on loan.
enum Chore {
    Credits { peer: u32 },
    Backlog { peer: u32 },
    WatchForStalls,
    Rest { peer: u32 },
    Stay { peer: u32 },
    Collectives,
    Verdict { group: (u32, u64), verdict: Verdict },
    Answer { peer: u32, answer: Answer },
    Ack { peer: u32, ticket: u32 },
    Pull { peer: u32, into: Buffer, grant: Grant, cookie: u64 },
}

impl<S: Sink> Protocol<S> {
    pub fn new(sink: S) -> Self {
        let (endpoints, peers, operations, chores, dials) = Default::default();
        Self {
            sink,
            one_sided: OneSided::default(),
            collectives: Default::default(),
            endpoints,
            peers,
            operations,
            chores,
            dials,
            deferred: Vec::new(),
            meshes: Vec::new(),
            next_recycling: Duration::ZERO,
            stall_check: None,
            vain_polls: 0,
        }
    }

    #[inline(always)]
    fn endpoint(&mut self, id: EndpointId) -> Result<&mut Endpoint<S::Context>, Error> {
        match self.endpoints.get_mut(id.index as usize) {
            Some(endpoint) if endpoint.serial == id.serial => Ok(endpoint),
            _ => Err(Error::Closed),
        }
    }

    #[inline(always)]
    fn peer(&mut self, peer: Peer) -> Result<&mut PeerState<S::Context>, Error> {
        match self.peers.get_mut(peer.index as usize) {
            Some(state) if state.handle == peer => Ok(state),
            _ => Err(Error::UnknownPeer),
        }
    }

    #[inline(always)]
    fn do_chores(&mut self, adapter: &mut Adapter) {
        while let Some(chore) = self.chores.pop_front() {
            self.do_chore(adapter, chore);
        }
    }

    #[inline(never)]
    fn do_chore(&mut self, adapter: &mut Adapter, chore: Chore) {
        // If a connection is ending, its teardown fails what needed the chore.
        match chore {
            Chore::Credits { peer } => self.peers[peer as usize].signal(adapter, Kind::Credits, None),
            Chore::Ack { peer, ticket } => self.peers[peer as usize].signal(adapter, Kind::Ack, Some(ticket)),
            Chore::Pull { peer, into, grant, cookie } => {
                if let Some(ep) = self.peers[peer as usize].answering_ep() {
                    adapter.pull(ep, into, grant, cookie);
                }
            }
            Chore::Answer { peer, answer } => self.send_answer(adapter, peer, answer),
            Chore::Backlog { peer } => self.send_backlog(adapter, peer),
            Chore::Rest { peer } => self.asked_to_rest(adapter, peer),
            Chore::Stay { peer } => self.asked_to_stay(adapter, peer),
            Chore::Collectives => self.advance_due_runs(adapter),
            Chore::Verdict { group, verdict } => self.hear_verdict(adapter, group, verdict),
            Chore::WatchForStalls => self.watch_for_stalls(adapter),
        }
    }

    #[inline(never)]
    fn sort_arrival(&mut self, context: u64, head: Head, body: &mut Loan<'_>) -> Result<(), DtoError> {
        if Self::is_one_sided(&head) {
            return self.one_sided_arrived(context as u32, &head, body);
        }
        if Self::is_collective(&head) {
            return self.collective_arrived(context as u32, head, body);
        }
        let (peer, header) = (context as u32, Header::decode(&head).ok_or(DtoError::BadResponse)?);
        let state = &mut self.peers[peer as usize];
        if state.credits.earn(header.credits) && !state.backlog.is_empty() {
            self.chores.push_back(Chore::Backlog { peer });
        }
        match header.kind {
            Kind::Eager => self.eager_arrived(peer, header, body),
            Kind::Offer => self.offer_arrived(peer, header, body),
            Kind::Ack => self.acknowledged(peer, header.ticket),
            Kind::Credits => Ok(()),
            Kind::Decline => self.declined(peer, header.ticket),
            Kind::Rest | Kind::Stay => {
                self.chores.push_back(if header.kind == Kind::Rest {
                    Chore::Rest { peer }
                } else {
                    Chore::Stay { peer }
                });
                Ok(())
            }
        }
    }

    fn completed(&mut self, cookie: usize) {
        match self.operations.get_mut(cookie).map(|operation| &mut operation.work) {
            Some(Work::Send(_)) => self.send_left(cookie),
            Some(Work::OneSided(_)) => self.transferred(cookie),
            Some(Work::Piece(_)) => self.piece_moved(cookie),
            Some(Work::Pull { .. }) => self.pulled(cookie),
            None => {}
        }
    }
}

impl<S: Sink> Handler for Protocol<S> {
    #[inline(always)]
    fn arrived(&mut self, context: u64, head: &Head, body: &mut Loan<'_>) -> Result<(), DtoError> {
        if self.try_match(context as usize, head, body) { Ok(()) } else { self.sort_arrival(context, *head, body) }
    }

    #[inline(always)]
    fn try_arrived(&mut self, context: u64, head: &Head, body: &Loan<'_>) -> bool {
        self.try_match(context as usize, head, body)
    }

    fn landed(&mut self, context: u64, buffer: Buffer) {
        if let Some(buffer) = self.one_sided_landed(context as u32, buffer)
            && let Some(buffer) = self.piece_landed(context as u32, buffer)
        {
            self.eager_landed(context as u32, buffer);
        }
    }

    fn event(&mut self, adapter: &mut Adapter, event: Event) {
        // Chores belong to the connections as they were before this event.
        self.do_chores(adapter);
        match event {
            Event::Request { context, cr, private_data } => self.answer(adapter, context as usize, cr, &private_data),
            Event::Connection { context, event, .. } => self.connection_changed(adapter, context as u32, event),
            Event::Draining { context, .. } => self.peers[context as usize].begin_draining(),
            Event::Completion { cookie, status: Ok(()), .. } => self.completed(cookie as usize),
            Event::Shortage => self.recycle(adapter),
            Event::Timer => {
                self.dial_due_peers(adapter);
                self.relieve_stalls(adapter);
                self.expire_runs(adapter);
            }
            // An operation that fails ends its connection, and is failed with that event's cause.
            _ => {}
        }
        if !self.deferred.is_empty() {
            self.dial_deferred(adapter);
        }
        if !self.meshes.is_empty() {
            self.advance_meshes(adapter);
        }
    }

    #[inline(always)]
    fn settle(&mut self, adapter: &mut Adapter) {
        self.do_chores(adapter);
    }

    #[inline(always)]
    fn take_wakers(&mut self) -> Option<Vec<Waker>> {
        self.sink.take_wakers()
    }
}
