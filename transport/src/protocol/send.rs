//! Sending.

use dapl_core::DtoError;
use dapl_core::engine::{Adapter, Buffer, EpId, Head, Sent};
use zerocopy::IntoBytes;

use super::credits::{UNIT, cost};
use super::peer::{PeerState, Tie};
use super::wire::{Header, Kind, Offer};
use super::{Operation, Protocol, Work};
use crate::limits::{MAX_INJECT, MAX_MESSAGE, PEER_WINDOW};
use crate::raw::Sink;
use crate::{Completion, Error, FailureKind, Label, Peer};

/// A message that has been accepted and not yet handed to a connection.
pub(super) struct Message<C> {
    pub label: Label,
    pub body: Buffer,
    /// `None` for an inject.
    pub report: Option<(Completion, C)>,
    /// Whether the body is a copy, whose memory counts against the peer's backlog.
    pub copied: bool,
}

/// A send that has been handed to a connection and is not complete.
pub(super) struct Sending<C> {
    pub context: C,
    /// Its place among the messages to its peer, or once an offer's body has left, among the pulls.
    number: u64,
    offered: bool,
    /// Whether the link still needs the buffer.
    lent: bool,
    awaits_ack: bool,
    declined: bool,
}

impl<C> PeerState<C> {
    /// The connection, if a new message can go on it now.
    #[inline(always)]
    fn clear_way(&self) -> Option<EpId> {
        self.open_ep().filter(|_| self.backlog.is_empty() && self.credits.can_spend())
    }

    /// Counts and pays for a message, and gives its header.
    #[inline(always)]
    fn stamp(&mut self, kind: Kind, label: Label, eager_len: usize, ticket: Option<u32>) -> Header {
        self.credits.spend(cost(eager_len));
        self.counts.sent += 1;
        Header { kind, credits: self.credits.take_owed(), ticket, label }
    }

    #[inline(always)]
    fn inject(&mut self, adapter: &mut Adapter, ep: EpId, label: Label, body: &Buffer) {
        adapter.inject(ep, self.stamp(Kind::Eager, label, body.len(), None).encode(), body);
        self.counts.promised = self.counts.sent;
        self.bytes_sent += body.len() as u64;
    }
}

impl<S: Sink> Protocol<S> {
    /// Sends a message if that takes no more than filling one cache line, and says whether it did.
    #[inline(always)]
    pub fn try_short(&mut self, adapter: &mut Adapter, to: Peer, label: Label, body: &Buffer) -> bool {
        let Some(peer) = self.peers.get_mut(to.index as usize).filter(|peer| peer.handle == to) else { return false };
        // On such a link, credits can afford messages of their own.
        let head = Header { kind: Kind::Eager, credits: 0, ticket: None, label }.encode();
        let sent = peer.clear_way().is_some_and(
            #[inline(always)]
            |ep| adapter.try_inject(ep, head, body),
        );
        if sent {
            peer.credits.spend(cost(body.len()));
            peer.counts.sent += 1;
            peer.bytes_sent += body.len() as u64;
            peer.counts.promised = peer.counts.sent;
        }
        sent
    }

    /// Whether a send to `to` would wait for credits, and it is time to look for some.
    #[inline(always)]
    pub fn awaits_credits(&self, to: Peer) -> bool {
        const SENDS_PER_LOOK: usize = 64;
        let peer = self.peers.get(to.index as usize);
        peer.is_some_and(|peer| !peer.credits.can_spend() && peer.backlog.len().is_multiple_of(SENDS_PER_LOOK))
    }

    /// Sends a message whose buffer is free when this returns.
    #[inline(never)]
    pub fn send_copy(
        &mut self,
        adapter: &mut Adapter,
        to: Peer,
        label: Label,
        body: &Buffer,
        report: Option<(Completion, S::Context)>,
    ) -> Result<(), Error> {
        check_len(body, MAX_INJECT)?;
        let peer = self.peer(to)?;
        match (peer.clear_way(), report) {
            (Some(ep), None | Some((Completion::Buffered, _))) => {
                peer.inject(adapter, ep, label, body);
                if let Some((_, context)) = report {
                    self.sink.sent(context, Ok(()));
                }
                Ok(())
            }
            _ if peer.backlog_cost as usize * UNIT >= PEER_WINDOW => {
                // A caller that only retries is waiting too, and may be starving the very peer that starves it.
                self.vain_polls = self.vain_polls.saturating_add(1);
                Err(Error::TryAgain)
            }
            _ => self.queue(adapter, to.index, Message { label, body: body.to_owned(), report, copied: true }),
        }
    }

    #[inline(never)]
    pub fn send(
        &mut self,
        adapter: &mut Adapter,
        to: Peer,
        label: Label,
        body: Buffer,
        (completion, context): (Completion, S::Context),
    ) -> Result<(), Error> {
        check_len(&body, MAX_MESSAGE)?;
        match self.peer(to)?.clear_way() {
            Some(ep) => {
                self.transmit(adapter, to.index, ep, label, body, (completion, context));
                Ok(())
            }
            None => self.queue(
                adapter,
                to.index,
                Message { label, body, report: Some((completion, context)), copied: false },
            ),
        }
    }

    #[inline(never)]
    fn queue(&mut self, adapter: &mut Adapter, index: u32, message: Message<S::Context>) -> Result<(), Error> {
        let peer = &mut self.peers[index as usize];
        if matches!(peer.tie, Tie::Myself) {
            self.send_to_self(index, message);
            return Ok(());
        }
        peer.check_reachable()?;
        peer.backlog_cost += message.backlog_cost();
        peer.backlog.push_back(message);
        self.get_going(adapter, index);
        Ok(())
    }

    /// Sends what waits for a peer, connecting first if need be.
    pub(super) fn get_going(&mut self, adapter: &mut Adapter, index: u32) {
        match self.peers[index as usize].tie {
            Tie::Idle => self.dial_on_use(adapter, index),
            _ => self.send_backlog(adapter, index),
        }
    }

    pub(super) fn send_backlog(&mut self, adapter: &mut Adapter, index: u32) {
        self.release_held(adapter, index);
        self.release_pieces(adapter, index);
        while let peer = &mut self.peers[index as usize]
            && let Some(ep) = peer.usable_ep(adapter).filter(|_| peer.credits.can_spend())
            && let Some(message) = peer.backlog.pop_front()
        {
            peer.backlog_cost -= message.backlog_cost();
            match message.report {
                Some(report) => self.transmit(adapter, index, ep, message.label, message.body, report),
                None => peer.inject(adapter, ep, message.label, &message.body),
            }
        }
    }

    /// Fails the sends in a peer's backlog. The injects stay, as they cannot fail.
    pub(super) fn fail_backlog(&mut self, index: u32, error: &Error) {
        let peer = &mut self.peers[index as usize];
        peer.backlog.retain(|message| {
            let Some((_, context)) = message.report else { return true };
            peer.backlog_cost -= message.backlog_cost();
            self.sink.sent(context, Err(error.clone()));
            false
        });
    }

    #[inline(always)]
    fn transmit(
        &mut self,
        adapter: &mut Adapter,
        index: u32,
        ep: EpId,
        label: Label,
        body: Buffer,
        (completion, context): (Completion, S::Context),
    ) {
        let peer = &mut self.peers[index as usize];
        peer.bytes_sent = peer.bytes_sent.wrapping_add(body.len() as u64);
        let cookie = self.operations.vacant_key();
        let awaits_ack = completion != Completion::Buffered;
        let ticket = awaits_ack.then_some(cookie as u32);
        let offered = body.len() > peer.eager_limit || completion == Completion::Matched;
        let lent = if !offered {
            let header = peer.stamp(Kind::Eager, label, body.len(), ticket);
            adapter.send(ep, header.encode(), body, cookie as u64) == Sent::Later
        } else {
            let header = peer.stamp(Kind::Offer, label, 0, ticket);
            offer(adapter, ep, header.encode(), body, cookie as u64);
            true
        };
        if lent || awaits_ack {
            peer.operations += 1;
            let sending = Sending { context, number: peer.counts.sent, offered, lent, awaits_ack, declined: false };
            self.operations.insert(Operation { peer: index, work: Work::Send(sending) });
        } else {
            peer.counts.promised = peer.counts.sent;
            self.sink.sent(context, Ok(()));
        }
    }

    /// The link has finished with a send's buffer.
    pub(super) fn send_left(&mut self, cookie: usize) {
        if let Operation { peer, work: Work::Send(sending) } = &mut self.operations[cookie] {
            sending.lent = false;
            if sending.offered {
                let pulls = &mut self.peers[*peer as usize].pulls;
                pulls.sent += 1;
                sending.number = pulls.sent;
            }
            self.complete_if_done(cookie);
        }
    }

    #[inline(never)]
    pub(super) fn acknowledged(&mut self, index: u32, ticket: Option<u32>) -> Result<(), DtoError> {
        let cookie = ticket.ok_or(DtoError::BadResponse)? as usize;
        match self.operations.get_mut(cookie) {
            Some(Operation { peer, work: Work::Send(sending) }) if *peer == index && sending.awaits_ack => {
                sending.awaits_ack = false;
                self.complete_if_done(cookie);
                Ok(())
            }
            _ => Err(DtoError::BadResponse),
        }
    }

    /// The peer will end an offer's grant without taking the message.
    #[cold]
    pub(super) fn declined(&mut self, index: u32, ticket: Option<u32>) -> Result<(), DtoError> {
        match ticket.and_then(|cookie| self.operations.get_mut(cookie as usize)) {
            Some(Operation { peer, work: Work::Send(sending) }) if *peer == index && sending.offered => {
                (sending.awaits_ack, sending.declined) = (false, true);
                Ok(())
            }
            _ => Err(DtoError::BadResponse),
        }
    }

    fn complete_if_done(&mut self, cookie: usize) {
        if let Operation { peer, work: Work::Send(ref sending) } = self.operations[cookie]
            && let Sending { context, number, offered, lent: false, awaits_ack: false, declined } = *sending
        {
            self.operations.remove(cookie);
            let peer = &mut self.peers[peer as usize];
            peer.operations -= 1;
            if declined {
                return self
                    .sink
                    .sent(context, Err(Error::Peer(peer.failure(FailureKind::Closed, "it is closing its endpoint"))));
            }
            let counts = if offered { &mut peer.pulls } else { &mut peer.counts };
            counts.promised = counts.promised.max(number);
            self.sink.sent(context, Ok(()));
        }
    }
}

impl<C> Message<C> {
    pub fn backlog_cost(&self) -> u32 {
        if self.copied { cost(self.body.len()) } else { 0 }
    }
}

#[inline(never)]
pub(super) fn offer(adapter: &mut Adapter, ep: EpId, head: Head, body: Buffer, cookie: u64) {
    let mut offer = Offer::new(body.len(), adapter.grant(ep, body, cookie), cookie as u32);
    let bytes = offer.as_mut_bytes();
    // SAFETY: `inject` is done with the bytes when it returns.
    adapter.inject(ep, head, &unsafe { Buffer::new(bytes.as_mut_ptr(), bytes.len()) });
}

#[inline(always)]
pub(super) fn check_len(body: &Buffer, limit: usize) -> Result<(), Error> {
    if body.len() <= limit { Ok(()) } else { Err(Error::TooLong { len: body.len(), limit }) }
}
