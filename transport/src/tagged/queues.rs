//! One endpoint's posted receives and early messages.

use std::mem;

use dapl_core::engine::{Buffer, WholeBody};
use foldhash::HashMap;

use super::multi_recv::MultiRecvBuffers;
use crate::channel::{Channels, Cost, StoredBody};
use crate::matching::{Early, MatchBits, Posted};
use crate::types::{Envelope, Pattern, Peer, PeerIndex, Status};

pub(super) struct Queues<C> {
    /// The endpoint's, or 0 if no endpoint has this index.
    pub serial: u32,
    /// Messages of up to so many bytes are buffered here if that lets their sends complete.
    pub buffering_limit: usize,
    pub posted: Posted<Receive<C>>,
    pub multi_recvs: MultiRecvBuffers,
    early: Early<EarlyMessage<C>>,
    /// The credits that the early messages cost.
    early_cost: Cost,
    /// Early messages that are set aside, by the number of their claim.
    claimed: HashMap<u32, EarlyMessage<C>>,
    next_claim: u32,
}

/// A receive that no message has matched.
pub(super) struct Receive<C> {
    pub context: C,
    pub memory: ReceiveMemory,
}

pub(super) enum ReceiveMemory {
    Single(Buffer),
    /// The key of a multi-receive buffer.
    Multi(u32),
}

/// A receive that a message has matched.
#[derive(Clone, Copy)]
pub(super) struct Delivery<C> {
    pub context: C,
    pub status: Status,
    /// The key of the multi-receive buffer that it is part of.
    pub multi_recv: Option<u32>,
}

/// What is known of a message before its bytes.
#[derive(Clone, Copy)]
pub(super) struct MessageInfo {
    pub source: Peer,
    pub envelope: Envelope,
    pub len: usize,
}

pub(super) struct EarlyMessage<C> {
    pub source: Peer,
    pub envelope: Envelope,
    pub body: EarlyBody<C>,
}

pub(super) enum EarlyBody<C> {
    Stored(StoredBody),
    /// Still in the buffer of the endpoint's send to itself, which has this context.
    Loopback(Buffer, C),
}

impl<C> Receive<C> {
    /// Copies all of `body` in, if the receive is one borrowed run of bytes with room for it.
    #[inline(always)]
    pub fn try_fill(&mut self, body: WholeBody<'_>) -> bool {
        match &mut self.memory {
            ReceiveMemory::Single(buffer) => body.try_copy_to(buffer),
            ReceiveMemory::Multi(_) => false,
        }
    }
}

impl MessageInfo {
    #[inline(always)]
    pub fn match_bits(&self) -> MatchBits {
        MatchBits { source: self.source.index, space: self.envelope.space, tag: self.envelope.tag }
    }

    /// The status of putting it in `room` bytes at `offset`.
    #[inline(always)]
    pub fn status(&self, room: usize, offset: usize) -> Status {
        let Self { source, envelope, len } = *self;
        Status { source, label: envelope.label(), len: len.min(room), message_len: len, offset }
    }

    #[inline(always)]
    pub fn delivery_into<C>(&self, buffer: &Buffer, context: C) -> Delivery<C> {
        Delivery { context, status: self.status(buffer.len(), 0), multi_recv: None }
    }
}

impl<C> EarlyMessage<C> {
    #[inline(always)]
    pub fn info(&self) -> MessageInfo {
        let len = match &self.body {
            EarlyBody::Stored(body) => body.len(),
            EarlyBody::Loopback(buffer, _) => buffer.len(),
        };
        MessageInfo { source: self.source, envelope: self.envelope, len }
    }

    #[inline(always)]
    fn cost(&self) -> Cost {
        match &self.body {
            EarlyBody::Stored(body) => body.cost(),
            EarlyBody::Loopback(..) => Cost::ZERO,
        }
    }
}

impl<C> Queues<C> {
    pub fn new(serial: u32) -> Self {
        Self {
            serial,
            buffering_limit: 0,
            posted: Posted::default(),
            multi_recvs: MultiRecvBuffers::default(),
            early: Early::default(),
            early_cost: Cost::ZERO,
            claimed: HashMap::default(),
            next_claim: 0,
        }
    }

    pub fn vacant() -> Self {
        Self::new(0)
    }

    #[inline(always)]
    pub fn has_early(&self) -> bool {
        !self.early.is_empty()
    }

    #[inline(always)]
    pub fn early_bytes(&self) -> usize {
        self.early_cost.bytes()
    }

    #[inline(always)]
    pub fn push_early(&mut self, message: EarlyMessage<C>) {
        self.early_cost += message.cost();
        self.early.push(message.info().match_bits(), message);
    }

    /// Keeps a copy of a message that asks for no acknowledgement.
    #[inline(always)]
    pub fn push_plain_early(&mut self, message: MessageInfo, body: WholeBody<'_>) {
        let MessageInfo { source, envelope, len } = message;
        self.early_cost += Cost::of(len);
        self.early.push_with(
            message.match_bits(),
            #[inline(always)]
            || EarlyMessage { source, envelope, body: EarlyBody::Stored(StoredBody::plain(body)) },
        );
    }

    /// The oldest early message that matches.
    #[inline(always)]
    pub fn peek_early(&mut self, pattern: Pattern) -> Option<MessageInfo> {
        self.early.find(pattern).map(|key| self.early.get(key).info())
    }

    /// Removes the oldest early message that matches.
    #[inline(always)]
    pub fn take_early(&mut self, pattern: Pattern) -> Option<EarlyMessage<C>> {
        let message = self.early.find(pattern).map(|key| self.early.remove(key))?;
        self.early_cost -= message.cost();
        Some(message)
    }

    /// Moves the oldest early message that matches into `buffer`, if that takes no more than one copy.
    #[inline(always)]
    pub fn try_take_early_into(&mut self, pattern: Pattern, buffer: &mut Buffer) -> Option<MessageInfo> {
        let key = self.early.find(pattern)?;
        let EarlyMessage { source, envelope, body: EarlyBody::Stored(body) } = self.early.get(key) else { return None };
        let bytes = body.plain_bytes()?;
        if !buffer.try_copy_from_slice(bytes) {
            return None;
        }
        let message = MessageInfo { source: *source, envelope: *envelope, len: bytes.len() };
        if body.is_inline() {
            // It has nothing to free. Saying so spares moving it.
            mem::forget(self.early.remove(key));
        } else {
            self.early.remove(key);
        }
        self.early_cost -= Cost::of(message.len);
        Some(message)
    }

    /// Removes the unclaimed early message that its sender cancels by `key`: its ticket, or on loopback its cancel key.
    pub fn take_canceled(
        &mut self,
        channels: &Channels,
        (peer, key): (PeerIndex, u64),
        cancel_key: impl Fn(&C) -> u64,
    ) -> Option<EarlyMessage<C>> {
        let key = self.early.find_by_name(&(peer, key), |message| {
            let peer = message.source.index;
            match &message.body {
                EarlyBody::Stored(body) => channels.ticket_of(peer, body).map(|ticket| (peer, ticket.into())),
                EarlyBody::Loopback(_, sender) => Some((peer, cancel_key(sender))),
            }
        })?;
        let message = self.early.remove(key);
        self.early_cost -= message.cost();
        Some(message)
    }

    /// The unclaimed early messages, oldest first.
    pub fn early_messages(&self) -> impl Iterator<Item = MessageInfo> {
        self.early.iter().map(|(.., message)| message.info())
    }

    /// Removes every early message, claimed or not.
    pub fn take_all_early(&mut self) -> Vec<EarlyMessage<C>> {
        self.early_cost = Cost::ZERO;
        let unclaimed = self.early.extract(|_, _| true).into_iter().map(|(_, message)| message);
        unclaimed.chain(self.claimed.drain().map(|(_, message)| message)).collect()
    }

    /// Sets a message aside, and gives the number of its claim.
    pub fn claim(&mut self, message: EarlyMessage<C>) -> u32 {
        // The numbers go round, so that a claim that is used twice is refused.
        loop {
            self.next_claim = self.next_claim.wrapping_add(1);
            if !self.claimed.contains_key(&self.next_claim) {
                self.claimed.insert(self.next_claim, message);
                return self.next_claim;
            }
        }
    }

    pub fn take_claimed(&mut self, number: u32) -> Option<EarlyMessage<C>> {
        self.claimed.remove(&number)
    }
}
