//! Sending: the backlog, the choice between eager and rendezvous, and the end of a send.
#![expect(unsafe_code, reason = "it lends a transfer's buffer to the link, and keeps it too")]

use std::mem;

use dapl_core::engine::{Adapter, Buffer, Head};
use dapl_core::{DtoError, EpState, LinkKind};
use zerocopy::IntoBytes;

use super::connection::Connection;
use super::credits::Cost;
use super::resend::Holders;
use super::stripe::STRIPED_FROM;
use super::{Channel, Channels, Deferred, Direction, Progress, Token, Transfer, TransferError};
use crate::types::{Completion, Envelope, Peer, PeerIndex};
use crate::wire::{self, AckRequest, AckWhen, ChannelFields, Control, DeclineReason, Header, Opcode, Rts};

/// A frame on its way to the link.
pub(crate) struct Outgoing {
    pub(super) head: Head,
    body: Buffer,
    policy: SendPolicy,
    completion: Completion,
    pub(super) token: Option<Token>,
}

/// How a frame's body may travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SendPolicy {
    /// Eagerly. What cannot leave at once is copied, so the buffer is free when the call returns.
    Inject,
    /// The receiver may have no buffer for it yet. Eagerly up to the link's limit, else by rendezvous.
    MaybeEarly,
    /// The receiver has a buffer for it. By rendezvous only if it is long and an RDMA device or several paths can move it:
    /// otherwise a pull brings the same stream of bytes, a round trip later.
    Expected,
    /// A collective's piece, which may be early and takes no credits. A short one is injected. Once a window of those
    /// has left, the next goes by rendezvous, so that a root cannot run ahead of its receivers without bound.
    Paced,
}

/// The longest body that goes eagerly. Up to here, copying an early message twice costs less than a round trip.
#[derive(Clone, Copy)]
pub(super) struct EagerLimit {
    bytes: u32,
    /// Whether the link answers a pull with the same stream that carries eager bodies.
    pulls_are_streamed: bool,
}

impl EagerLimit {
    pub fn of(link: Option<LinkKind>) -> Self {
        match link {
            Some(LinkKind::Shm) => Self { bytes: 64 << 10, pulls_are_streamed: true },
            Some(LinkKind::Tcp) => Self { bytes: 512 << 10, pulls_are_streamed: true },
            #[cfg(feature = "verbs")]
            Some(LinkKind::Verbs) => Self { bytes: 16 << 10, pulls_are_streamed: false },
            _ => Self { bytes: 64 << 10, pulls_are_streamed: false },
        }
    }
}

/// A frame that has been handed to the link and is not complete.
#[derive(Clone, Copy)]
pub(super) struct Sending {
    /// Its number among the frames.
    number: u64,
    is_rendezvous: bool,
    /// Whether it is a rendezvous whose body may yet be asked for, by a CTS or on rails.
    awaits_cts: bool,
    pub is_message: bool,
    /// Whether its completion promises that it will arrive. One-sided frames promise nothing: their replies do.
    promises: bool,
    holders: Holders,
    awaits_ack: bool,
    declined: Option<DeclineReason>,
}

impl Sending {
    /// That of a rewrite, which ends with a receipt.
    pub fn awaiting_receipt() -> Self {
        Self {
            number: 0,
            is_rendezvous: false,
            awaits_cts: false,
            is_message: false,
            promises: false,
            holders: Holders { kept_frame: true, ..Holders::NONE },
            awaits_ack: false,
            declined: None,
        }
    }
}

impl Outgoing {
    /// A frame that is complete when its buffer is free.
    #[inline(always)]
    pub fn new(header: Header, body: Buffer, policy: SendPolicy, token: Option<Token>) -> Self {
        Self { head: header.encode(), body, policy, completion: Completion::Buffered, token }
    }

    /// A frame with no body and no completion.
    #[inline(always)]
    pub fn empty(header: Header) -> Self {
        Self::new(header, Buffer::empty(), SendPolicy::Inject, None)
    }

    /// Has a message complete as `completion` says.
    #[inline(always)]
    pub fn completing(self, completion: Completion) -> Self {
        Self { completion, ..self }
    }

    /// The memory that it takes in a backlog.
    pub(super) fn backlog_cost(&self) -> Cost {
        if self.policy == SendPolicy::Inject { Cost::of(self.body.len()) } else { Cost::ZERO }
    }

    #[inline(always)]
    fn is_message(&self) -> bool {
        Opcode::Message.is_in(&self.head)
    }
}

impl Channel {
    /// Whether a body of `len` bytes would go by rendezvous on the present connection.
    #[inline(always)]
    pub fn uses_rendezvous(&self, policy: SendPolicy, len: usize) -> bool {
        let is_long = len > self.eager_limit.bytes as usize;
        match policy {
            SendPolicy::Inject => false,
            SendPolicy::MaybeEarly => is_long,
            SendPolicy::Expected => {
                is_long && (!self.eager_limit.pulls_are_streamed || (self.can_stripe && len >= STRIPED_FROM))
            }
            SendPolicy::Paced => is_long || self.unpaced_cost >= Cost::WINDOW,
        }
    }

    /// Whether the backlog holds as many copied bytes as it may.
    pub fn is_backlog_full(&self) -> bool {
        self.backlog_cost >= Cost::WINDOW
    }

    /// Keeps a frame until it can leave.
    pub fn enqueue(&mut self, mut outgoing: Outgoing) {
        if outgoing.policy == SendPolicy::Inject {
            outgoing.body = outgoing.body.to_owned();
        }
        self.backlog_cost += outgoing.backlog_cost();
        self.backlog.push_back(outgoing);
    }

    /// Removes the queued frames that are `wanted`, and keeps the order of both parts.
    pub(super) fn take_from_backlog(&mut self, wanted: impl Fn(&Outgoing) -> bool) -> Vec<Outgoing> {
        let mut taken = Vec::new();
        for outgoing in mem::take(&mut self.backlog) {
            if wanted(&outgoing) {
                self.backlog_cost -= outgoing.backlog_cost();
                taken.push(outgoing);
            } else {
                self.backlog.push_back(outgoing);
            }
        }
        taken
    }

    /// Whether it is open, and has not broken in this pass, before the pool could hear of that.
    pub fn is_healthy(&self, adapter: &Adapter) -> bool {
        matches!(self.connection, Connection::Open(ep) if adapter.ep_state(ep) == Some(EpState::Connected))
    }
}

impl Channels {
    /// Hands a frame to the link, or gives it back if it must wait for a connection or for credits.
    #[inline(always)]
    pub fn send_now(&mut self, adapter: &mut Adapter, peer: PeerIndex, frame: Outgoing) -> Result<Progress, Outgoing> {
        let channel = &self[peer];
        let may_leave = match channel.connection {
            Connection::Open(_) if frame.is_message() => channel.can_send_message(),
            // If the connection has just broken, the frame is kept, and so keeps its place.
            Connection::Open(_) if channel.can_resume() => true,
            _ => channel.is_healthy(adapter),
        };
        if may_leave { Ok(self.transmit(adapter, peer, frame)) } else { Err(frame) }
    }

    /// As [`send_now`](Self::send_now), for a message that is copied and has no completion, as most short ones are.
    #[inline(always)]
    pub fn try_inject_message(&mut self, adapter: &mut Adapter, to: Peer, envelope: Envelope, body: &Buffer) -> bool {
        let may_leave = self.get_mut(to).is_some_and(|channel| channel.is_open() && channel.can_send_message());
        if may_leave {
            // SAFETY: an injected body is copied before the call returns.
            let message = Outgoing::new(Header::Message(envelope), unsafe { body.alias() }, SendPolicy::Inject, None);
            let progress = self.transmit_inlined(adapter, to.index, message);
            debug_assert!(progress == Progress::Done);
        }
        may_leave
    }

    /// Answers the peer. `None` if the channel has been reset since it asked, and the reply is dropped.
    #[inline(always)]
    pub fn reply(&mut self, adapter: &mut Adapter, peer: PeerIndex, mut reply: Outgoing) -> Option<Progress> {
        let channel = &self[peer];
        reply.head = wire::with_receipt(reply.head, channel.frames.received());
        (channel.connection != Connection::None).then(|| self.transmit(adapter, peer, reply))
    }

    /// Sends from the backlog while the credits last.
    pub fn flush(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        while let channel = &mut self[peer]
            && channel.credits.can_spend()
            && channel.is_healthy(adapter)
            && let Some(outgoing) = channel.backlog.pop_front()
        {
            channel.backlog_cost -= outgoing.backlog_cost();
            self.transmit_queued(adapter, peer, outgoing);
        }
    }

    /// Sends the queued frames that need no credits. Messages that lack credits must not hold them up.
    pub(super) fn flush_uncredited(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        if !self[peer].is_healthy(adapter) {
            return;
        }
        for outgoing in self[peer].take_from_backlog(|outgoing| !outgoing.is_message()) {
            self.transmit_queued(adapter, peer, outgoing);
        }
    }

    fn transmit_queued(&mut self, adapter: &mut Adapter, peer: PeerIndex, outgoing: Outgoing) {
        let token = outgoing.token;
        if self.transmit(adapter, peer, outgoing) == Progress::Done {
            self.complete(peer, token, Ok(()));
        }
    }

    /// Pays for a frame, and sends it by the protocol that suits it.
    #[inline(never)]
    fn transmit(&mut self, adapter: &mut Adapter, peer: PeerIndex, outgoing: Outgoing) -> Progress {
        self.transmit_inlined(adapter, peer, outgoing)
    }

    /// Where the frame's kind and policy are constants, little of this is left.
    #[inline(always)]
    fn transmit_inlined(&mut self, adapter: &mut Adapter, peer: PeerIndex, outgoing: Outgoing) -> Progress {
        let is_message = outgoing.is_message();
        let Outgoing { head, body, policy, completion, token } = outgoing;
        let key = self.transfers.vacant_key();
        let ticket = key as u32;
        let channel = &mut self[peer];
        let is_rendezvous = channel.uses_rendezvous(policy, body.len());
        let cost = Cost::of(if is_rendezvous { 0 } else { body.len() });

        let mut fields = ChannelFields { rendezvous: is_rendezvous, ..ChannelFields::default() };
        if is_message {
            channel.credits.spend(cost);
            fields.credits = channel.credits.take_piggyback();
            fields.ack = match completion {
                Completion::Buffered => None,
                Completion::Delivered => Some(AckRequest { ticket, when: AckWhen::Arrived }),
                Completion::Matched => Some(AckRequest { ticket, when: AckWhen::Matched }),
            };
        } else if policy == SendPolicy::Paced && is_rendezvous {
            channel.unpaced_cost = Cost::ZERO;
        } else if policy == SendPolicy::Paced {
            channel.unpaced_cost += cost;
        }
        let promises = is_message || policy == SendPolicy::Paced;
        if promises {
            channel.sent.add(body.len());
            if fields.ack.is_none() {
                fields.receipt = channel.take_piggybacked_receipt();
            }
        }

        let head = fields.add_to(head);
        let awaits_cts = is_rendezvous && channel.lossless_ep().is_none();
        let holders = if is_rendezvous {
            // SAFETY: the transfer below takes `body`.
            unsafe { self.send_rts(adapter, peer, head, &body, key) }
        } else if matches!(policy, SendPolicy::Inject | SendPolicy::Paced) {
            self.inject(adapter, peer, head, &body);
            Holders::NONE
        } else {
            // SAFETY: if anyone holds `body`, the transfer below takes it.
            unsafe { self.lend(adapter, peer, head, &body, key) }
        };

        let channel = &mut self[peer];
        let awaits_ack = fields.ack.is_some() || awaits_cts;
        if holders == Holders::NONE && !awaits_ack {
            if promises {
                channel.frames.promise_all();
            }
            return Progress::Done;
        }
        let number = channel.frames.sent();
        let sending =
            Sending { number, is_rendezvous, awaits_cts, is_message, promises, holders, awaits_ack, declined: None };
        self.begin_transfer(peer, token, Direction::Sending(sending), body);
        Progress::Pending
    }

    /// Grants `body` to the peer if there is a connection, and sends the RTS in its place.
    ///
    /// # Safety
    /// The caller makes `body` the buffer of the transfer with this key.
    #[inline(never)]
    unsafe fn send_rts(
        &mut self,
        adapter: &mut Adapter,
        peer: PeerIndex,
        head: Head,
        body: &Buffer,
        key: usize,
    ) -> Holders {
        let channel = &self[peer];
        // SAFETY: the transfer does not end while the link holds the grant.
        let grant = channel.connection.for_replies().map(|ep| adapter.grant(ep, unsafe { body.alias() }, key as u64));
        let rts = Rts::new(body.len(), grant.unwrap_or_default(), key as u32, channel.lossless_ep().is_none());
        Buffer::with_slice(rts.as_bytes(), |rts| self.inject(adapter, peer, head, rts));
        Holders { links: grant.is_some().into(), kept_frame: false }
    }

    /// The peer asks for the first `len` bytes of the rendezvous with this ticket, whose grant has ended.
    #[cold]
    pub fn cts_arrived(&mut self, peer: PeerIndex, ticket: u32, len: u64) -> Result<(), DtoError> {
        let is_waiting = |sending: &&mut Sending| sending.awaits_cts && sending.awaits_ack;
        let sending = self.sending(peer, ticket).filter(is_waiting).ok_or(DtoError::BadResponse)?;
        sending.awaits_cts = false;
        // So that nothing ends the transfer before its data has left.
        sending.holders.kept_frame = true;
        self.defer(peer, Deferred::SendData(ticket as usize, len as usize));
        Ok(())
    }

    pub(super) fn send_data(&mut self, adapter: &mut Adapter, peer: PeerIndex, key: usize, len: usize) {
        // SAFETY: these are bytes of the transfer's own buffer, and it is told who holds them.
        let holders = unsafe {
            let body = self.transfers[key].buffer.alias().truncated(len);
            self.lend(adapter, peer, Header::Data.encode(), &body, key)
        };
        self.change_holders(key, |before| *before = Holders { links: before.links + holders.links, ..holders });
    }

    /// The body of the rendezvous that a peer names by `ticket`, if that peer may still ask for it.
    pub(super) fn body_awaiting_pull(&mut self, peer: PeerIndex, ticket: u32) -> Option<&Buffer> {
        self.sending(peer, ticket).filter(|sending| sending.awaits_cts && sending.awaits_ack)?;
        Some(&self.transfers[ticket as usize].buffer)
    }

    /// A link has finished with a send's buffer, or a part of it.
    pub(super) fn body_sent(&mut self, key: usize) {
        self.change_holders(key, |holders| holders.links -= 1);
    }

    /// The connection and the rails have been freed.
    pub(super) fn links_let_go(&mut self, key: usize) {
        self.change_holders(key, |holders| holders.links = 0);
    }

    pub(super) fn link_took_buffer(&mut self, key: usize) {
        self.change_holders(key, |holders| holders.links += 1);
    }

    pub(super) fn kept_frame_released(&mut self, key: usize) {
        self.change_holders(key, |holders| holders.kept_frame = false);
    }

    fn change_holders(&mut self, key: usize, change: impl FnOnce(&mut Holders)) {
        if let Direction::Sending(sending) = &mut self.transfers[key].direction {
            change(&mut sending.holders);
            self.end_send_if_done(key);
        }
    }

    /// The peer has the message with this ticket.
    pub fn acknowledged(&mut self, peer: PeerIndex, ticket: u32) -> Result<(), DtoError> {
        let sending = self.sending(peer, ticket).filter(|sending| sending.awaits_ack).ok_or(DtoError::BadResponse)?;
        sending.awaits_ack = false;
        self.end_send_if_done(ticket as usize);
        Ok(())
    }

    /// No receive will take the message with this ticket.
    pub fn declined(&mut self, peer: PeerIndex, ticket: u32, reason: DeclineReason) -> Result<(), DtoError> {
        let awaits_receiver =
            |sending: &&mut Sending| sending.is_message && (sending.is_rendezvous || sending.awaits_ack);
        let sending = self.sending(peer, ticket).filter(awaits_receiver).ok_or(DtoError::BadResponse)?;
        sending.awaits_ack = false;
        sending.declined = Some(reason);
        self.end_send_if_done(ticket as usize);
        Ok(())
    }

    /// Removes the queued frames whose tokens are `wanted`. They complete as canceled.
    pub fn cancel_queued(&mut self, peer: PeerIndex, wanted: impl Fn(Token) -> bool) {
        for outgoing in self[peer].take_from_backlog(|outgoing| outgoing.token.is_some_and(&wanted)) {
            self.complete(peer, outgoing.token, Err(TransferError::Declined(DeclineReason::Canceled)));
        }
    }

    /// Cancels a message if it is queued, or else asks the peer to decline it if no receive has matched it.
    pub fn cancel_message(&mut self, adapter: &mut Adapter, peer: PeerIndex, send: u32) {
        let token = Some(Token::Send(send));
        let is_its = |key: &&u32| self.transfers.get(**key as usize).is_some_and(|transfer| transfer.token == token);
        if let Some(&ticket) = self.transfer_of_send.get(send as usize).filter(is_its) {
            return self.send_control(adapter, peer, Control::Cancel { ticket });
        }
        // Sends are mostly canceled oldest first or newest first, so the search works inwards from both ends.
        let channel = &mut self[peer];
        let len = channel.backlog.len();
        let mut positions = (0..len.div_ceil(2)).flat_map(|depth| [depth, len - 1 - depth]);
        let position = positions.find(|&position| channel.backlog[position].token == token);
        if let Some(outgoing) = position.and_then(|position| channel.backlog.remove(position)) {
            channel.backlog_cost -= outgoing.backlog_cost();
            self.complete(peer, token, Err(TransferError::Declined(DeclineReason::Canceled)));
        }
    }

    /// The send that a peer names by `ticket`, if it is that peer's.
    fn sending(&mut self, from: PeerIndex, ticket: u32) -> Option<&mut Sending> {
        match self.transfers.get_mut(ticket as usize)? {
            Transfer { peer, direction: Direction::Sending(sending), .. } if *peer == from => Some(sending),
            _ => None,
        }
    }

    fn end_send_if_done(&mut self, key: usize) {
        let Transfer { peer, direction: Direction::Sending(sending), .. } = self.transfers[key] else { return };
        if sending.holders != Holders::NONE || sending.awaits_ack {
            return;
        }
        if let Some(reason) = sending.declined {
            return self.end_transfer(key, Err(TransferError::Declined(reason)));
        }
        if sending.promises {
            self[peer].frames.promise(sending.number);
        }
        self.end_transfer(key, Ok(()));
    }
}
