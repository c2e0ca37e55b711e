//! Sending: the backlog, the choice between eager and rendezvous, and the end of a send.

use dapl_core::engine::{Adapter, Buffer, EpId, Head, Sent};
use dapl_core::{DtoError, EpState, LinkKind};
use zerocopy::IntoBytes;

use super::connection::Connection;
use super::credits::Cost;
use super::{Channel, Channels, Direction, Progress, Token, Transfer, TransferError};
use crate::types::{Completion, PeerIndex};
use crate::wire::{AckRequest, AckWhen, ChannelFields, Control, DeclineReason, Header, Opcode, Rts};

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
    /// The receiver has a buffer for it. By rendezvous only if it is long and an RDMA device can move it: on shm and
    /// tcp a pull brings the same stream of bytes, a round trip later.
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
    /// Its number among the frames, or once a rendezvous body has left, among the pulls.
    number: u64,
    is_rendezvous: bool,
    pub is_message: bool,
    /// Whether its completion promises that it will arrive. One-sided frames promise nothing: their replies do.
    promises: bool,
    link_has_buffer: bool,
    awaits_ack: bool,
    declined: Option<DeclineReason>,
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
            SendPolicy::Expected => is_long && !self.eager_limit.pulls_are_streamed,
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
        for outgoing in std::mem::take(&mut self.backlog) {
            if wanted(&outgoing) {
                self.backlog_cost -= outgoing.backlog_cost();
                taken.push(outgoing);
            } else {
                self.backlog.push_back(outgoing);
            }
        }
        taken
    }

    /// The open connection, unless the adapter knows that it is ending and has yet to say so.
    fn healthy_ep(&self, adapter: &Adapter) -> Option<EpId> {
        let Connection::Open(ep) = self.connection else { return None };
        (adapter.ep_state(ep) == Some(EpState::Connected)).then_some(ep)
    }
}

impl Channels {
    /// Hands a frame to the link, or gives it back if it must wait for a connection or for credits.
    #[inline(always)]
    pub fn send_now(&mut self, adapter: &mut Adapter, peer: PeerIndex, frame: Outgoing) -> Result<Progress, Outgoing> {
        let channel = &self[peer];
        let ep = match channel.connection {
            Connection::Open(ep) if frame.is_message() => channel.can_send_message().then_some(ep),
            _ => channel.healthy_ep(adapter),
        };
        match ep {
            Some(ep) => Ok(self.transmit(adapter, peer, ep, frame)),
            None => Err(frame),
        }
    }

    /// Answers the peer on the connection that it asked on. `None` if that has ended, and the reply is dropped.
    #[inline(always)]
    pub fn reply(&mut self, adapter: &mut Adapter, peer: PeerIndex, reply: Outgoing) -> Option<Progress> {
        let ep = self[peer].connection.for_replies()?;
        Some(self.transmit(adapter, peer, ep, reply))
    }

    /// Sends from the backlog while the credits last.
    pub fn flush(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        while let channel = &mut self[peer]
            && channel.credits.can_spend()
            && let Some(ep) = channel.healthy_ep(adapter)
            && let Some(outgoing) = channel.backlog.pop_front()
        {
            channel.backlog_cost -= outgoing.backlog_cost();
            self.transmit_queued(adapter, peer, ep, outgoing);
        }
    }

    /// Sends the queued frames that need no credits. Messages that lack credits must not hold them up.
    pub(super) fn flush_uncredited(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        let Some(ep) = self[peer].healthy_ep(adapter) else { return };
        for outgoing in self[peer].take_from_backlog(|outgoing| !outgoing.is_message()) {
            self.transmit_queued(adapter, peer, ep, outgoing);
        }
    }

    fn transmit_queued(&mut self, adapter: &mut Adapter, peer: PeerIndex, ep: EpId, outgoing: Outgoing) {
        let token = outgoing.token;
        if self.transmit(adapter, peer, ep, outgoing) == Progress::Done {
            self.complete(peer, token, Ok(()));
        }
    }

    /// Numbers a frame, pays for it, and gives it to the link. Every frame passes here or through the short path.
    fn transmit(&mut self, adapter: &mut Adapter, peer: PeerIndex, ep: EpId, outgoing: Outgoing) -> Progress {
        let is_message = outgoing.is_message();
        let Outgoing { head, body, policy, completion, token } = outgoing;
        let ticket = self.transfers.vacant_key() as u32;
        let channel = &mut self[peer];
        let number = channel.frames.count_sent();
        let is_rendezvous = channel.uses_rendezvous(policy, body.len());
        let cost = Cost::of(if is_rendezvous { 0 } else { body.len() });

        let mut fields = ChannelFields { rendezvous: is_rendezvous, credits: 0, ack: None };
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
        }

        let head = fields.add_to(head);
        let link_has_buffer = if is_rendezvous {
            send_rts(adapter, ep, head, body, ticket);
            true
        } else if matches!(policy, SendPolicy::Inject | SendPolicy::Paced) {
            adapter.inject(ep, head, &body);
            false
        } else {
            adapter.send(ep, head, body, ticket.into()) == Sent::Later
        };

        let awaits_ack = fields.ack.is_some();
        if !link_has_buffer && !awaits_ack {
            if promises {
                channel.frames.promise_all();
            }
            return Progress::Done;
        }
        let sending =
            Sending { number, is_rendezvous, is_message, promises, link_has_buffer, awaits_ack, declined: None };
        self.begin_transfer(peer, token, Direction::Sending(sending));
        Progress::Pending
    }

    /// The link has finished with a send's buffer.
    pub(super) fn body_sent(&mut self, key: usize) {
        let Transfer { peer, direction: Direction::Sending(sending), .. } = &mut self.transfers[key] else { return };
        sending.link_has_buffer = false;
        if sending.is_rendezvous {
            sending.number = self.channels[peer.as_usize()].pulls.count_sent();
        }
        self.end_send_if_done(key);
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
            return self[peer].send_control(adapter, Control::Cancel { ticket });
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
        if sending.link_has_buffer || sending.awaits_ack {
            return;
        }
        if let Some(reason) = sending.declined {
            return self.end_transfer(key, Err(TransferError::Declined(reason)));
        }
        if sending.promises {
            let channel = &mut self[peer];
            let sequence = if sending.is_rendezvous { &mut channel.pulls } else { &mut channel.frames };
            sequence.promise(sending.number);
        }
        self.end_transfer(key, Ok(()));
    }
}

/// Grants `body` to the peer, and sends the RTS in its place.
#[inline(never)]
fn send_rts(adapter: &mut Adapter, ep: EpId, head: Head, body: Buffer, ticket: u32) {
    let len = body.len();
    let rts = Rts::new(len, adapter.grant(ep, body, ticket.into()), ticket);
    Buffer::with_slice(rts.as_bytes(), |rts| adapter.inject(ep, head, rts));
}
