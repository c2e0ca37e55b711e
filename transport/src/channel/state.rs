//! What one channel knows, and the short path through it.

use std::collections::VecDeque;

use dapl_core::engine::{Adapter, Buffer, Head};

use super::connection::Connection;
use super::credits::{Cost, Credits};
use super::kept::KeptFrames;
use super::receive::Landing;
use super::rewrite::Written;
use super::send::{EagerLimit, Outgoing};
use super::sequence::Sequence;
use crate::types::{EndpointId, Envelope, Peer, PeerIndex, Traffic};
use crate::wire::{Header, Opcode};

/// The ordered stream of frames to and from one peer.
pub(crate) struct Channel {
    peer: Peer,
    /// The index of the local endpoint.
    endpoint: u32,
    pub(super) connection: Connection,
    /// Whether the latest connection is one that loses nothing while both processes live.
    pub(super) is_lossless: bool,
    /// Counts the resets, since a ticket holds only until the next.
    pub(super) generation: u32,
    /// Whether there has been one since the last connection opened.
    pub(super) was_reset: bool,
    /// Counts the connections that have broken, since a grant holds only on the one that brought it.
    pub(super) breaks: u32,
    pub(super) resent_frames: u64,
    pub(super) credits: Credits,
    pub(super) eager_limit: EagerLimit,
    pub(super) frames: Sequence,
    /// Made on first use.
    pub(super) kept: Option<Box<KeptFrames>>,
    /// The low bits of `received.bytes` when a message or a piece last carried a receipt.
    pub(super) bytes_at_receipt: u32,
    /// Messages and collective pieces, for users to read.
    pub(super) sent: Traffic,
    pub(super) received: Traffic,
    /// Frames that wait for a connection, and messages that wait for credits.
    pub(super) backlog: VecDeque<Outgoing>,
    /// What the copied bodies in the backlog add up to.
    pub(super) backlog_cost: Cost,
    /// What the eager collective pieces since the last rendezvous add up to.
    pub(super) unpaced_cost: Cost,
    /// How many of the domain's transfers are this channel's, and how many of those send a message.
    pub(super) transfers: u32,
    pub(super) unfinished_messages: u32,
    pub(super) landing: Option<Landing>,
    pub(super) has_rdma: bool,
    pub(super) written: Option<Written>,
    /// Whether the peer's host has several paths as good as its connection's.
    pub(super) can_stripe: bool,
    has_requests: bool,
    has_had_requests: bool,
}

impl Channel {
    pub(super) fn new(peer: Peer, endpoint: u32) -> Self {
        Self {
            peer,
            endpoint,
            connection: Connection::None,
            is_lossless: false,
            generation: 0,
            was_reset: false,
            breaks: 0,
            resent_frames: 0,
            credits: Credits::FULL,
            eager_limit: EagerLimit::of(None),
            frames: Sequence::default(),
            kept: None,
            bytes_at_receipt: 0,
            sent: Traffic::default(),
            received: Traffic::default(),
            backlog: VecDeque::new(),
            backlog_cost: Cost::ZERO,
            unpaced_cost: Cost::ZERO,
            transfers: 0,
            unfinished_messages: 0,
            landing: None,
            has_rdma: false,
            written: None,
            can_stripe: false,
            has_requests: false,
            has_had_requests: false,
        }
    }

    /// Fills a gap in the table. It never has a connection, so nothing is sent on it.
    pub(super) fn vacant() -> Self {
        Self::new(Peer { index: PeerIndex::default(), serial: 0 }, 0)
    }

    #[inline(always)]
    pub fn peer(&self) -> Peer {
        self.peer
    }

    #[inline(always)]
    pub fn endpoint(&self) -> EndpointId {
        EndpointId { index: self.endpoint, serial: self.peer.serial }
    }

    /// Whether it has a connection that takes new frames.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        matches!(self.connection, Connection::Open(_))
    }

    /// The short path of a send: writes a message into the link if that is all it takes. False if nothing was done.
    #[inline(always)]
    pub fn try_send_message(&mut self, adapter: &mut Adapter, envelope: Envelope, body: &Buffer) -> bool {
        let len = body.len();
        let is_sent = self.can_send_message() && self.try_send_frame(adapter, Header::Message(envelope).encode(), body);
        if is_sent {
            self.frames.promise_all();
            self.credits.spend(Cost::of(len));
            self.sent.add(len);
        }
        is_sent
    }

    /// The same for a one-sided request, which needs no credits and is complete only with its reply.
    #[inline(always)]
    pub fn try_send_frame(&mut self, adapter: &mut Adapter, head: Head, body: &Buffer) -> bool {
        let Connection::Open(ep) = self.connection else { return false };
        let is_sent = adapter.try_inject(ep, head, body);
        if is_sent {
            self.frames.count_sent();
        }
        is_sent
    }

    /// The short path of an arrival: counts a message that went straight into its receive. True if the caller must
    /// now call [`Channels::return_credits_later`](super::Channels::return_credits_later).
    #[inline(always)]
    #[must_use]
    pub fn count_matched_message(&mut self, len: usize) -> bool {
        self.count_message(len);
        self.credits.matched(Cost::of(len))
    }

    /// Counts a message that has arrived whole on the short path.
    #[inline(always)]
    pub fn count_message(&mut self, len: usize) {
        self.frames.count_received();
        self.received.add(len);
    }

    /// Counts a message that the endpoint has sent to itself.
    pub fn count_loopback_message(&mut self, len: usize) {
        self.sent.add(len);
        self.received.add(len);
    }

    #[inline(always)]
    pub(super) fn can_send_message(&self) -> bool {
        self.backlog.is_empty() && self.credits.can_spend()
    }

    /// Says whether one-sided requests are unfinished. They need the connection, though the channel holds none of them.
    #[inline(always)]
    pub fn set_has_requests(&mut self, has_requests: bool) {
        self.has_requests = has_requests;
        self.has_had_requests = true;
    }

    pub fn allow_striping(&mut self, can_stripe: bool) {
        self.can_stripe = can_stripe;
    }

    pub fn has_requests(&self) -> bool {
        self.has_requests
    }

    /// Whether nothing here needs a connection.
    pub fn is_idle(&self) -> bool {
        self.backlog.is_empty() && !self.is_transferring() && !self.has_requests
    }

    /// Whether a frame is part of the way through its connection.
    pub fn is_transferring(&self) -> bool {
        self.transfers > 0 || self.landing.is_some()
    }

    /// Whether this side has ever had something to say to the peer, other than replies.
    pub fn has_initiated(&self) -> bool {
        self.sent.messages > 0 || self.has_had_requests
    }

    pub fn backlog_len(&self) -> usize {
        self.backlog.len()
    }

    /// Whether a message has been accepted and not yet handed to a connection.
    pub fn has_queued_messages(&self) -> bool {
        self.backlog.iter().any(|outgoing| Opcode::Message.is_in(&outgoing.head))
    }

    /// Whether a message has been accepted and its send is not complete.
    pub fn has_unfinished_messages(&self) -> bool {
        self.unfinished_messages > 0 || self.has_queued_messages()
    }

    /// What has been sent, and what has been received.
    pub fn traffic(&self) -> (Traffic, Traffic) {
        (self.sent, self.received)
    }
}
