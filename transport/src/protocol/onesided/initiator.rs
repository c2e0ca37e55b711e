//! Posting one-sided operations, and taking their replies.

use std::mem;
use std::sync::Arc;

use dapl_core::DtoError;
use dapl_core::engine::{Adapter, Buffer, EpId, Head, Loan, Sent};

use super::wire::{Frame, LOW_DATA, Reply, Request, Update};
use super::{Landing, Traffic, Transfer, moves_by_grant};
use crate::limits::{MAX_INJECT, MAX_MESSAGE};
use crate::protocol::peer::{PeerState, Tie};
use crate::protocol::send::{check_len, offer};
use crate::protocol::{Chore, Operation, Protocol, Work};
use crate::raw::{Atomic, Sink};
use crate::{AtomicOp, Error, Peer, Place, Refusal, RefusalKind};

/// The most requests that may await one peer's replies.
const WINDOW: usize = 512;
/// With so many held for a peer, an operation that would need a copy must try again.
const HELD_COPIES: usize = 256;

/// A request that has been accepted and not yet sent.
pub(super) struct Held<C> {
    at: Place,
    request: Request,
    body: Buffer,
    /// Takes what it fetches.
    into: Buffer,
    pub context: C,
}

/// A request that has been sent and is not complete.
pub(crate) struct Asked<C> {
    context: C,
    into: Buffer,
    at: Place,
    len: usize,
    nature: Nature,
    /// Whether the link still needs its buffer.
    lent: bool,
    answer: Option<Result<(), RefusalKind>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Nature {
    Write,
    OfferedWrite,
    Get,
    FetchingAtomic,
}

impl<C> Traffic<C> {
    /// Pulls are answered in order but may land in any, so only an `offer` of bytes further on may follow another.
    #[inline(always)]
    fn has_room(&self, offer: Option<Place>) -> bool {
        let is_further_on = |at: Place| at.key == self.offered_up_to.key && at.address >= self.offered_up_to.address;
        self.awaited.len() < WINDOW && (self.offers == 0 || offer.is_some_and(is_further_on))
    }
}

impl<C> PeerState<C> {
    #[inline(always)]
    fn offers(&self, adapter: &Adapter, ep: EpId, request: Request, body: &Buffer) -> bool {
        matches!(request, Request::Put { .. }) && moves_by_grant(self, || adapter.ep_link(ep), body.len())
    }
}

impl<S: Sink> Protocol<S> {
    /// If `copied`, the body is free when this returns.
    #[inline(always)]
    pub fn put(
        &mut self,
        adapter: &mut Adapter,
        (to, at): (Peer, Place),
        body: Buffer,
        copied: bool,
        data: Option<u64>,
        context: S::Context,
    ) -> Result<(), Error> {
        check_len(&body, if copied { MAX_INJECT } else { MAX_MESSAGE })?;
        let request = Request::Put { offered: false, data };
        self.submit(adapter, to, Held { at, request, body, into: Buffer::empty(), context }, copied)
    }

    #[inline(always)]
    pub fn get(
        &mut self,
        adapter: &mut Adapter,
        (from, at): (Peer, Place),
        into: Buffer,
        context: S::Context,
    ) -> Result<(), Error> {
        check_len(&into, MAX_MESSAGE)?;
        let request = Request::Get { len: into.len() };
        self.submit(adapter, from, Held { at, request, body: Buffer::empty(), into, context }, false)
    }

    #[inline(always)]
    pub fn atomic(
        &mut self,
        adapter: &mut Adapter,
        (to, at): (Peer, Place),
        Atomic { op, datatype, operand, compare }: Atomic<'_>,
        result: Option<Buffer>,
        context: S::Context,
    ) -> Result<(), Error> {
        let fetched = result.as_ref().map(Buffer::len);
        let len = if op == AtomicOp::Read { fetched.unwrap_or(0) } else { operand.len() };
        op.check(datatype, len)?;
        if fetched.is_some_and(|fetched| fetched != len) || (op.compares() && compare.len() != len) {
            return Err(Error::InvalidArgument("an atomic's operand, compare and result buffers differ in length"));
        }
        let update = Update { op, datatype, len: len as u16, fetches: fetched.is_some() };
        let mut scratch = mem::take(&mut self.one_sided.scratch);
        scratch.clear();
        operand.append_to(&mut scratch);
        compare.append_to(&mut scratch);
        // SAFETY: the scratch holds so many bytes, and a copied body is free once `submit` returns.
        let body = unsafe { Buffer::new(scratch.as_mut_ptr(), update.body_len()) };
        let into = result.unwrap_or_else(Buffer::empty);
        let posted = self.submit(adapter, to, Held { at, request: Request::Atomic(update), body, into, context }, true);
        self.one_sided.scratch = scratch;
        posted
    }

    #[inline(always)]
    fn submit(&mut self, adapter: &mut Adapter, to: Peer, held: Held<S::Context>, copied: bool) -> Result<(), Error> {
        let peer = self.peer(to)?;
        match peer.open_ep() {
            Some(ep) if held.body.len() <= peer.eager_limit && peer.traffic().is_clear() => {
                peer.traffic().unfinished += 1;
                self.one_sided.unfinished += 1;
                self.ask(adapter, to.index, ep, held, copied, false);
                Ok(())
            }
            _ => self.hold(adapter, to.index, held, copied),
        }
    }

    #[inline(never)]
    fn hold(
        &mut self,
        adapter: &mut Adapter,
        index: u32,
        mut held: Held<S::Context>,
        copied: bool,
    ) -> Result<(), Error> {
        let peer = &mut self.peers[index as usize];
        if matches!(peer.tie, Tie::Myself) {
            let Held { at, request, body, mut into, context } = held;
            let len = request.len(&body);
            let outcome = self.serve_myself(index, at, request, &body, &mut into);
            let result = outcome.map_err(|kind| self.refusal(index, kind, at, len));
            self.sink.sent(context, result);
            return Ok(());
        }
        peer.check_reachable()?;
        let traffic = peer.traffic();
        if copied {
            if traffic.held.len() >= HELD_COPIES {
                return Err(Error::TryAgain);
            }
            held.body = held.body.to_owned();
        }
        traffic.held.push_back(held);
        traffic.unfinished += 1;
        self.one_sided.unfinished += 1;
        self.get_going(adapter, index);
        Ok(())
    }

    /// Sends the held requests whose turn has come.
    pub(in crate::protocol) fn release_held(&mut self, adapter: &mut Adapter, index: u32) {
        while let peer = &mut self.peers[index as usize]
            && let Some(traffic) = &peer.one_sided
            && let Some(next) = traffic.held.front()
            && let Some(ep) = peer.usable_ep(adapter)
            && let offered = peer.offers(adapter, ep, next.request, &next.body)
            && traffic.has_room(offered.then_some(next.at))
            && let Some(held) = peer.traffic().held.pop_front()
        {
            self.ask(adapter, index, ep, held, false, offered);
        }
    }

    #[inline(always)]
    fn ask(
        &mut self,
        adapter: &mut Adapter,
        index: u32,
        ep: EpId,
        held: Held<S::Context>,
        copied: bool,
        offered: bool,
    ) {
        let Held { at, mut request, body, into, context } = held;
        let (cookie, len) = (self.operations.vacant_key(), request.len(&body));
        let nature = match &mut request {
            Request::Put { offered: marked, data } => {
                if let Some(wide) = data.filter(|data| *data > LOW_DATA) {
                    adapter.inject(ep, Frame::HighData(wide & !LOW_DATA).encode(), &Buffer::empty());
                }
                *marked = offered;
                if offered { Nature::OfferedWrite } else { Nature::Write }
            }
            Request::Get { .. } => Nature::Get,
            Request::Atomic(Update { fetches: true, .. }) => Nature::FetchingAtomic,
            Request::Atomic(_) => Nature::Write,
        };
        let (head, mut lent) = (Frame::Request(at, request).encode(), false);
        if !adapter.try_inject(ep, head, &body) {
            lent = hand_over(adapter, ep, head, body, (copied, offered), cookie as u64);
        }
        let peer = &mut self.peers[index as usize];
        peer.operations += 1;
        let traffic = peer.traffic();
        traffic.awaited.push_back(cookie as u32);
        traffic.gets += u32::from(nature == Nature::Get);
        traffic.asked += 1;
        if offered {
            traffic.offers += 1;
            traffic.offered_up_to = Place { address: at.address.saturating_add(len as u64), ..at };
        }
        let asked = Asked { context, into, at, len, nature, lent, answer: None };
        self.operations.insert(Operation { peer: index, work: Work::OneSided(Transfer::Asked(asked)) });
    }

    #[inline(always)]
    pub(super) fn answered(&mut self, index: u32, reply: Reply, body: &mut Loan<'_>) -> Result<(), DtoError> {
        for _ in 0..if let Reply::Done(count) = reply { count } else { 1 } {
            let traffic = self.peers[index as usize].traffic();
            let cookie = traffic.awaited.pop_front().ok_or(DtoError::BadResponse)?;
            let Work::OneSided(Transfer::Asked(asked)) = &mut self.operations[cookie as usize].work else {
                return Err(DtoError::BadResponse);
            };
            let fetches = matches!(asked.nature, Nature::Get | Nature::FetchingAtomic);
            match reply {
                Reply::Done(_) if !fetches => self.settle_request(cookie as usize, Ok(())),
                Reply::Refused(kind) => self.settle_request(cookie as usize, Err(kind)),
                Reply::Bytes if fetches && body.len() == asked.len && body.is_whole() => {
                    body.copy_to(&mut asked.into);
                    self.settle_request(cookie as usize, Ok(()));
                }
                Reply::Bytes if fetches && body.len() == asked.len => {
                    body.land_in(mem::replace(&mut asked.into, Buffer::empty()));
                    traffic.landing = Some(Landing::Fetched { cookie });
                }
                Reply::Granted(grant) if asked.nature == Nature::Get => {
                    (asked.lent, asked.answer) = (true, Some(Ok(())));
                    let into = mem::replace(&mut asked.into, Buffer::empty());
                    self.chores.push_back(Chore::Pull { peer: index, into, grant, cookie: cookie.into() });
                    self.note_room(index);
                }
                _ => return Err(DtoError::BadResponse),
            }
        }
        Ok(())
    }

    /// The target has answered a request.
    #[inline(always)]
    pub(super) fn settle_request(&mut self, cookie: usize, answer: Result<(), RefusalKind>) {
        self.change_request(cookie, |asked| asked.answer = Some(answer));
    }

    /// The link has finished with a request's buffer.
    pub(super) fn request_left(&mut self, cookie: usize) {
        self.change_request(cookie, |asked| asked.lent = false);
    }

    #[inline(always)]
    fn change_request(&mut self, cookie: usize, change: impl FnOnce(&mut Asked<S::Context>)) {
        let Operation { peer, work: Work::OneSided(Transfer::Asked(asked)) } = &mut self.operations[cookie] else {
            return;
        };
        change(asked);
        let (index, Asked { context, at, len, nature, lent: false, answer: Some(answer), .. }) = (*peer, &*asked)
        else {
            return;
        };
        let (context, at, len, nature, answer) = (*context, *at, *len, *nature, *answer);
        self.operations.remove(cookie);
        let peer = &mut self.peers[index as usize];
        peer.operations -= 1;
        let traffic = peer.traffic();
        traffic.unfinished -= 1;
        traffic.gets -= u32::from(nature == Nature::Get);
        traffic.offers -= u32::from(nature == Nature::OfferedWrite);
        self.one_sided.unfinished -= 1;
        self.note_room(index);
        let result = answer.map_err(|kind| self.refusal(index, kind, at, len));
        self.sink.sent(context, result);
    }

    /// Fails a request whose connection is gone.
    pub(super) fn fail_request(&mut self, asked: &Asked<S::Context>, error: &Error) {
        self.one_sided.unfinished -= 1;
        self.sink.sent(asked.context, Err(error.clone()));
    }

    #[inline(always)]
    fn note_room(&mut self, peer: u32) {
        let is_noted = || matches!(self.chores.back(), Some(Chore::Backlog { peer: noted }) if *noted == peer);
        if !self.peers[peer as usize].traffic().held.is_empty() && !is_noted() {
            self.chores.push_back(Chore::Backlog { peer });
        }
    }

    #[cold]
    fn refusal(&self, index: u32, kind: RefusalKind, at: Place, len: usize) -> Error {
        let peer = &self.peers[index as usize];
        Error::Refused(Arc::new(Refusal { peer: peer.handle, kind, name: peer.name.to_string(), at, len }))
    }

    pub fn unfinished(&mut self, peer: Option<Peer>) -> Result<usize, Error> {
        let Some(peer) = peer else { return Ok(self.one_sided.unfinished) };
        Ok(self.peer(peer)?.one_sided.as_ref().map_or(0, |traffic| traffic.unfinished))
    }

    pub fn fence(&mut self, to: Peer) -> Result<(), Error> {
        let peer = self.peer(to)?;
        let traffic = peer.one_sided.as_deref();
        let streamed = traffic.is_none_or(|traffic| traffic.held.is_empty() && traffic.gets + traffic.offers == 0);
        let (waits, may_send) =
            (!streamed || !peer.backlog.is_empty(), peer.operations > traffic.map_or(0, |traffic| traffic.unfinished));
        let is_send =
            |(_, operation): (_, &Operation<_>)| operation.peer == to.index && matches!(operation.work, Work::Send(_));
        if waits || (may_send && self.operations.iter().any(is_send)) { Err(Error::TryAgain) } else { Ok(()) }
    }
}

impl<C> Traffic<C> {
    #[inline(always)]
    fn is_clear(&self) -> bool {
        self.held.is_empty() && self.has_room(None)
    }
}

impl Request {
    /// How many of the target's bytes it touches.
    #[inline(always)]
    fn len(self, body: &Buffer) -> usize {
        match self {
            Self::Put { .. } => body.len(),
            Self::Get { len } => len,
            Self::Atomic(update) => update.len.into(),
        }
    }
}

/// Gives a request to the link, and says whether that keeps its body.
#[inline(never)]
fn hand_over(
    adapter: &mut Adapter,
    ep: EpId,
    head: Head,
    body: Buffer,
    (copied, offered): (bool, bool),
    cookie: u64,
) -> bool {
    if offered {
        offer(adapter, ep, head, body, cookie);
        true
    } else if copied || body.is_empty() {
        // A get must have no completion of its own, which could pass for that of its pull.
        adapter.inject(ep, head, &body);
        false
    } else {
        adapter.send(ep, head, body, cookie) == Sent::Later
    }
}
