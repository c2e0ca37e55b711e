//! One-sided operations: requests that the target checks, carries out and answers, in order.
//!
//! A put's bytes follow its head straight into the region, and a get's come back in the reply. Where a device can move
//! them instead, long ones wait under a grant, and the side that is to have them pulls.

mod initiator;
mod regions;
mod target;
mod wire;

use std::collections::VecDeque;

use dapl_core::engine::{Buffer, Head, Loan};
use dapl_core::{DtoError, LinkKind};
use initiator::{Asked, Held};
pub(super) use regions::Regions;
pub(super) use target::Answer;
use target::Errand;
use wire::{Frame, Update};

use super::peer::PeerState;
use super::{Protocol, Work};
use crate::raw::Sink;
use crate::{Error, Place, RefusalKind};

/// A domain's part.
#[derive(Default)]
pub(crate) struct OneSided {
    pub regions: Regions,
    /// Operations that were posted here and have not completed.
    unfinished: usize,
    /// Holds the body of one atomic at a time.
    scratch: Vec<u8>,
}

/// A peer's part, made when it is first needed.
pub(super) struct Traffic<C> {
    /// Requests that wait for a connection, or for their turn on it.
    held: VecDeque<Held<C>>,
    /// The cookies of the requests that await replies, oldest first.
    awaited: VecDeque<u32>,
    /// Operations that were posted here and have not completed, and among them, those that later ones can overtake.
    unfinished: usize,
    gets: u32,
    offers: u32,
    /// The end of the latest offered put.
    offered_up_to: Place,
    /// Requests so far, in each direction.
    asked: u64,
    served: u64,
    landing: Option<Landing>,
    high_data: u64,
}

/// An entry among the domain's operations.
pub(super) enum Transfer<C> {
    Asked(Asked<C>),
    /// A region's bytes are on their way to the peer.
    Serving(Errand),
    /// An offered put is being pulled: into a region, or into nothing, to end its grant.
    Pulling(Result<Errand, RefusalKind>),
}

/// What a body that is still coming is for.
enum Landing {
    Put(Result<Errand, RefusalKind>),
    Atomic(Place, Update),
    Fetched { cookie: u32 },
}

/// Whether `len` bytes are better moved under a grant than in the stream. On shm and tcp they never are: a pull is
/// answered with the same stream, a round trip later.
fn moves_by_grant<C>(peer: &PeerState<C>, link: impl FnOnce() -> Option<LinkKind>, len: usize) -> bool {
    len > peer.eager_limit && !matches!(link(), Some(LinkKind::Shm | LinkKind::Tcp))
}

impl<C> PeerState<C> {
    #[inline(always)]
    fn traffic(&mut self) -> &mut Traffic<C> {
        self.one_sided.get_or_insert_with(Traffic::new)
    }

    /// Whether one-sided requests wait to be sent, or one's body is still coming.
    pub fn has_one_sided_work(&self) -> bool {
        self.one_sided.as_ref().is_some_and(|traffic| !traffic.held.is_empty()) || self.has_one_sided_landing()
    }

    /// Whether a one-sided operation's body is still coming.
    pub fn has_one_sided_landing(&self) -> bool {
        self.one_sided.as_ref().is_some_and(|traffic| traffic.landing.is_some())
    }

    /// The one-sided requests that have been sent to it, and that have come from it.
    pub fn requests(&self) -> (u64, u64) {
        self.one_sided.as_ref().map_or((0, 0), |traffic| (traffic.asked, traffic.served))
    }
}

impl<C> Traffic<C> {
    #[cold]
    fn new() -> Box<Self> {
        let (held, awaited, unfinished, gets, offers, asked, served, landing, high_data) = Default::default();
        let offered_up_to = Place { key: 0, address: 0 };
        Box::new(Self { held, awaited, unfinished, gets, offers, offered_up_to, asked, served, landing, high_data })
    }
}

impl<S: Sink> Protocol<S> {
    #[inline(always)]
    pub(super) fn is_one_sided(head: &Head) -> bool {
        Frame::is(head)
    }

    #[inline(never)]
    pub(super) fn one_sided_arrived(&mut self, index: u32, head: &Head, body: &mut Loan<'_>) -> Result<(), DtoError> {
        match Frame::decode(head).ok_or(DtoError::BadResponse)? {
            Frame::Request(at, request) => {
                self.peers[index as usize].traffic().served += 1;
                self.serve(index, at, request, body)
            }
            Frame::Reply(reply) => self.answered(index, reply, body),
            Frame::HighData(data) => {
                self.peers[index as usize].traffic().high_data = data;
                Ok(())
            }
        }
    }

    /// Takes a body that has landed, or gives it back if it is not a one-sided operation's.
    pub(super) fn one_sided_landed(&mut self, index: u32, buffer: Buffer) -> Option<Buffer> {
        match self.peers[index as usize].one_sided.as_mut().and_then(|traffic| traffic.landing.take()) {
            Some(Landing::Put(errand)) => self.put_ended(index, errand),
            Some(Landing::Atomic(at, update)) => self.serve_atomic(index, at, update, &buffer.into_owned()?),
            Some(Landing::Fetched { cookie }) => self.settle_request(cookie as usize, Ok(())),
            None => return Some(buffer),
        }
        None
    }

    /// The link has finished with a transfer's buffer.
    pub(super) fn transferred(&mut self, cookie: usize) {
        let index = self.operations[cookie].peer;
        match self.operations[cookie].work {
            Work::OneSided(Transfer::Asked(_)) => return self.request_left(cookie),
            Work::OneSided(Transfer::Serving(errand)) => self.errand_ended(index, errand),
            Work::OneSided(Transfer::Pulling(errand)) => self.put_ended(index, errand),
            _ => return,
        }
        self.operations.remove(cookie);
        self.peers[index as usize].operations -= 1;
    }

    /// Ends a transfer whose connection is gone.
    pub(super) fn abandon_transfer(&mut self, transfer: Transfer<S::Context>, error: &Error) {
        match transfer {
            Transfer::Asked(asked) => self.fail_request(&asked, error),
            Transfer::Serving(errand) | Transfer::Pulling(Ok(errand)) => {
                _ = self.one_sided.regions.release(errand.at.key)
            }
            Transfer::Pulling(Err(_)) => {}
        }
    }

    /// Forgets what belonged to a peer's connection, and fails the requests that were held for it.
    pub(super) fn abandon_one_sided(&mut self, index: u32, error: &Error) {
        let Some(traffic) = self.peers[index as usize].one_sided.take() else { return };
        if let Some(Landing::Put(Ok(errand))) = traffic.landing {
            self.one_sided.regions.release(errand.at.key);
        }
        self.one_sided.unfinished -= traffic.held.len();
        for held in traffic.held {
            self.sink.sent(held.context, Err(error.clone()));
        }
    }
}
