//! Carrying out peers' one-sided requests.

use std::mem;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use dapl_core::DtoError;
use dapl_core::engine::{Adapter, Buffer, Loan, Sent, WHOLE_BODY};

use super::wire::{Frame, Reply, Request, Update};
use super::{Landing, Transfer, moves_by_grant};
use crate::protocol::wire::Offer;
use crate::protocol::{Chore, Operation, Protocol, Work};
use crate::raw::{EndpointId, Sink, Visit};
use crate::{AtomicOp, FailureKind, Place, RefusalKind, Rights};

const READ: Rights = Rights { read: true, write: false };
const WRITE: Rights = Rights { read: false, write: true };

/// What a request does to a region.
#[derive(Clone, Copy)]
pub(crate) struct Errand {
    pub(super) at: Place,
    len: usize,
    uses: Rights,
    data: Option<u64>,
}

/// A reply that waits for the end of the pass.
pub(crate) enum Answer {
    Done(u32),
    Refused(RefusalKind),
    Short([u8; WHOLE_BODY], u8),
    Copied(Box<[u8]>),
    /// A region's own bytes.
    Lent(Buffer, u32),
}

impl<S: Sink> Protocol<S> {
    #[inline(always)]
    pub(super) fn serve(
        &mut self,
        index: u32,
        at: Place,
        request: Request,
        body: &mut Loan<'_>,
    ) -> Result<(), DtoError> {
        // A target that spins on what one request writes must see what the requests before it wrote.
        fence(Release);
        match request {
            Request::Put { offered, data } => {
                let data = data.map(|low| low | mem::take(&mut self.peers[index as usize].traffic().high_data));
                let errand = Errand { at, len: body.len(), uses: WRITE, data };
                if offered {
                    self.serve_offer(index, errand, Offer::take(body)?)
                } else {
                    self.serve_put(index, errand, body)
                }
            }
            Request::Get { len } => self.serve_get(index, Errand { at, len, uses: READ, data: None }),
            Request::Atomic(update) if body.len() != update.body_len() => return Err(DtoError::BadResponse),
            Request::Atomic(update) if body.len() <= WHOLE_BODY && body.is_whole() => {
                let mut operands = [0; WHOLE_BODY];
                body.copy_to_slice(&mut operands);
                self.serve_atomic(index, at, update, &operands[..body.len()]);
            }
            Request::Atomic(update) => {
                body.land_in(vec![0; body.len()].into_boxed_slice().into());
                self.peers[index as usize].traffic().landing = Some(Landing::Atomic(at, update));
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn serve_put(&mut self, index: u32, errand: Errand, body: &mut Loan<'_>) {
        if !body.is_whole() {
            // Even a refusal waits for the last byte, since until then the initiator's buffer is in use.
            let (into, errand) = self.begin_put(errand);
            body.land_in(into);
            self.peers[index as usize].traffic().landing = Some(Landing::Put(errand));
            return;
        }
        let outcome = self.visit(index, errand, |mut memory| body.copy_to(&mut memory));
        self.confirm(index, outcome);
    }

    #[inline(never)]
    fn serve_offer(&mut self, peer: u32, errand: Errand, offer: Offer) {
        let (into, errand) = self.begin_put(Errand { len: offer.message_len(), ..errand });
        let cookie = self.begin_transfer(peer, Transfer::Pulling(errand)).into();
        self.chores.push_back(Chore::Pull { peer, into, grant: offer.grant(), cookie });
    }

    /// Where a put's bytes go, which is nowhere if it is refused.
    fn begin_put(&mut self, errand: Errand) -> (Buffer, Result<Errand, RefusalKind>) {
        match self.begin_errand(errand) {
            Ok(memory) => (memory, Ok(errand)),
            Err(kind) => (Buffer::empty(), Err(kind)),
        }
    }

    pub(super) fn put_ended(&mut self, index: u32, errand: Result<Errand, RefusalKind>) {
        let outcome = errand.map(|errand| self.errand_ended(index, errand));
        self.confirm(index, outcome);
    }

    #[inline(always)]
    fn serve_get(&mut self, peer: u32, errand: Errand) {
        let answer = if errand.len <= WHOLE_BODY {
            let mut bytes = [0; WHOLE_BODY];
            let outcome = self.visit(peer, errand, |memory| memory.copy_to_slice(&mut bytes));
            outcome.map(|()| Answer::Short(bytes, errand.len as u8))
        } else {
            let memory = self.begin_errand(errand);
            memory.map(|memory| Answer::Lent(memory, self.begin_transfer(peer, Transfer::Serving(errand))))
        };
        self.chores.push_back(Chore::Answer { peer, answer: answer.unwrap_or_else(Answer::Refused) });
    }

    #[inline(always)]
    pub(super) fn serve_atomic(&mut self, peer: u32, at: Place, update: Update, operands: &[u8]) {
        let len = usize::from(update.len);
        let answer = if !update.fetches {
            let outcome = self.apply(peer, at, update, operands, &mut []);
            return self.confirm(peer, outcome);
        } else if len <= WHOLE_BODY {
            let mut earlier = [0; WHOLE_BODY];
            self.apply(peer, at, update, operands, &mut earlier[..len]).map(|()| Answer::Short(earlier, len as u8))
        } else {
            let mut earlier = vec![0; len].into_boxed_slice();
            self.apply(peer, at, update, operands, &mut earlier).map(|()| Answer::Copied(earlier))
        };
        self.chores.push_back(Chore::Answer { peer, answer: answer.unwrap_or_else(Answer::Refused) });
    }

    #[inline(never)]
    fn apply(
        &mut self,
        index: u32,
        at: Place,
        Update { op, datatype, len, fetches }: Update,
        operands: &[u8],
        earlier: &mut [u8],
    ) -> Result<(), RefusalKind> {
        let uses = Rights { read: fetches, write: op != AtomicOp::Read };
        self.visit(index, Errand { at, len: len.into(), uses, data: None }, |memory| {
            if let Some(start) = memory.contiguous() {
                // SAFETY: the bytes are a region's, whose rights allow this, and `update` has been checked.
                unsafe { op.apply(datatype, start, memory.len(), operands, earlier) };
            }
        })
    }

    /// An endpoint's request to itself.
    pub(super) fn serve_myself(
        &mut self,
        index: u32,
        at: Place,
        request: Request,
        body: &Buffer,
        into: &mut Buffer,
    ) -> Result<(), RefusalKind> {
        match request {
            Request::Put { data, .. } => {
                self.visit(index, Errand { at, len: body.len(), uses: WRITE, data }, |mut memory| {
                    memory.move_from(body)
                })
            }
            Request::Get { len } => {
                self.visit(index, Errand { at, len, uses: READ, data: None }, |memory| into.move_from(&memory))
            }
            Request::Atomic(update) => {
                let (operands, mut earlier) = (body.to_owned().into_owned().unwrap_or_default(), vec![0; into.len()]);
                self.apply(index, at, update, &operands, &mut earlier).map(|()| into.copy_from_slice(&earlier))
            }
        }
    }

    /// Runs an errand that ends at once.
    #[inline(always)]
    fn visit(&mut self, index: u32, errand: Errand, work: impl FnOnce(Buffer)) -> Result<(), RefusalKind> {
        let (region, memory) = self.one_sided.regions.resolve(errand.at, errand.len, errand.uses)?;
        let context = region.context;
        work(memory);
        self.report_visit(index, context, errand);
        Ok(())
    }

    fn begin_errand(&mut self, errand: Errand) -> Result<Buffer, RefusalKind> {
        let (region, memory) = self.one_sided.regions.resolve(errand.at, errand.len, errand.uses)?;
        region.users += 1;
        Ok(memory)
    }

    pub(super) fn errand_ended(&mut self, index: u32, errand: Errand) {
        let context = self.one_sided.regions.release(errand.at.key);
        self.report_visit(index, context, errand);
    }

    #[inline(always)]
    fn report_visit(&mut self, index: u32, region: u64, Errand { at, len, uses, data }: Errand) {
        let peer = &self.peers[index as usize];
        let (endpoint, source) = (EndpointId { index: peer.endpoint as u32, serial: peer.handle.serial }, peer.handle);
        let (wrote, fetched) = (uses.write, uses.read);
        self.sink.visited(&Visit { region, endpoint, source, address: at.address, len, wrote, fetched, data });
    }

    fn begin_transfer(&mut self, peer: u32, transfer: Transfer<S::Context>) -> u32 {
        self.peers[peer as usize].operations += 1;
        self.operations.insert(Operation { peer, work: Work::OneSided(transfer) }) as u32
    }

    /// Answers a request that fetches nothing. A run of them shares one reply.
    #[inline(always)]
    fn confirm(&mut self, peer: u32, outcome: Result<(), RefusalKind>) {
        let answer = match (outcome, self.chores.back_mut()) {
            (Ok(()), Some(Chore::Answer { peer: last, answer: Answer::Done(count) })) if *last == peer => {
                return *count += 1;
            }
            (Ok(()), _) => Answer::Done(1),
            (Err(kind), _) => Answer::Refused(kind),
        };
        self.chores.push_back(Chore::Answer { peer, answer });
    }

    #[inline(always)]
    pub(in crate::protocol) fn send_answer(&mut self, adapter: &mut Adapter, index: u32, mut answer: Answer) {
        let peer = &self.peers[index as usize];
        let Some(ep) = peer.answering_ep() else { return };
        let (reply, bytes): (_, &mut [u8]) = match answer {
            Answer::Done(count) => (Reply::Done(count), &mut []),
            Answer::Refused(kind) => (Reply::Refused(kind), &mut []),
            Answer::Short(ref mut bytes, len) => (Reply::Bytes, &mut bytes[..len.into()]),
            Answer::Copied(ref mut bytes) => (Reply::Bytes, bytes),
            Answer::Lent(memory, cookie) if moves_by_grant(peer, || adapter.ep_link(ep), memory.len()) => {
                (Reply::Granted(adapter.grant(ep, memory, cookie.into())), &mut [])
            }
            Answer::Lent(memory, cookie) => {
                if adapter.send(ep, Frame::Reply(Reply::Bytes).encode(), memory, cookie.into()) == Sent::Now {
                    self.transferred(cookie as usize);
                }
                return;
            }
        };
        // SAFETY: `inject` is done with the bytes when it returns.
        adapter.inject(ep, Frame::Reply(reply).encode(), &unsafe { Buffer::new(bytes.as_mut_ptr(), bytes.len()) });
    }

    /// Removes a closing region at once, breaking the connections that still use it.
    pub fn evict(&mut self, adapter: &mut Adapter, key: u64) {
        self.do_chores(adapter);
        let transfers = self.operations.iter().filter_map(|(_, operation)| match operation.work {
            Work::OneSided(Transfer::Serving(errand) | Transfer::Pulling(Ok(errand))) => Some((operation.peer, errand)),
            _ => None,
        });
        let landings = self.peers.iter().filter_map(|(index, peer)| match peer.one_sided.as_ref()?.landing {
            Some(Landing::Put(Ok(errand))) => Some((index as u32, errand)),
            _ => None,
        });
        let users = transfers.chain(landings).filter(|(_, errand)| errand.at.key == key).map(|(index, _)| index);
        for index in users.collect::<std::collections::BTreeSet<_>>() {
            self.fail(adapter, index, FailureKind::Broken, "it was too slow to leave a region that was being closed");
        }
        self.one_sided.regions.try_remove(key);
    }
}
