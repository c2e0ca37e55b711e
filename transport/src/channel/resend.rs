//! Giving frames to the link, keeping them until their receipt comes, and sending them again on the next connection.
//!
//! A *receipt* says how many frames the peer has received. Every reply and control frame carries one, as does a
//! message or a piece that follows many received bytes, and a frame can ask for one. Nothing is kept on shm, where a connection breaks only with a process.
#![expect(unsafe_code, reason = "it lends a transfer's buffer to the link, and keeps it too")]

use std::mem;
use std::time::Duration;

use dapl_core::engine::{Adapter, Buffer, EpId, Head, Sent};
use dapl_core::{DtoError, EpState};

use super::chunks::ChunkPool;
use super::connection::Connection;
use super::kept::{KeptBody, KeptFrames};
use super::{Channel, Channels, Deferred};
use crate::types::PeerIndex;
use crate::wire::{self, Control, Header, Opcode};

/// A longer body is not copied: its send waits for a receipt. Up to here the copy costs less, since it is made while
/// the bytes are on their way.
const COPY_LIMIT: usize = 256 << 10;
/// The limit for a put, whose buffer is held until its reply anyway, and for any body once the budget is spent.
const LOW_COPY_LIMIT: usize = 1 << 10;
const PIGGYBACK_AFTER: u32 = 8 << 10;
const COPY_BUDGET: usize = 32 << 20;
/// How long a channel may hold much before it asks for a receipt, however little it sends.
const TRIM_AFTER: Duration = Duration::from_millis(100);
const TRIMS_BEFORE_SHRINKING: u8 = 10;

/// What the channels of a domain share for resending.
#[derive(Default)]
pub(super) struct Resending {
    chunks: ChunkPool,
    /// The channels to trim at `next_trim`.
    listed: Vec<PeerIndex>,
    next_trim: Option<Duration>,
}

/// Who still needs the buffer of a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Holders {
    /// How many operations of links do, rails included.
    pub links: u32,
    /// Whether it is yet to be sent, or may have to be sent again.
    pub kept_frame: bool,
}

impl Holders {
    pub const NONE: Self = Self { links: 0, kept_frame: false };
}

impl Channel {
    /// Its connection, if that loses nothing, so that a frame need not be kept.
    #[inline(always)]
    pub(super) fn lossless_ep(&self) -> Option<EpId> {
        self.connection.for_replies().filter(|_| self.is_lossless)
    }

    /// The receipt for a message or a piece to carry, if the peer has kept enough to make that worth while. Its copies
    /// then reuse memory that is still in its cache.
    #[inline(always)]
    pub(super) fn take_piggybacked_receipt(&mut self) -> Option<u32> {
        let received = self.received.bytes as u32;
        if self.is_lossless || received.wrapping_sub(self.bytes_at_receipt) < PIGGYBACK_AFTER {
            return None;
        }
        self.bytes_at_receipt = received;
        Some(self.frames.received() as u32)
    }

    /// How many frames lack their receipt.
    pub fn kept_frames(&self) -> u64 {
        self.kept.as_ref().map_or(0, |kept| kept.len())
    }

    /// Whether the peer is known to have the frame with this number, or is sure to get it.
    pub fn has_receipt_for(&self, number: u64) -> bool {
        !self.kept.as_ref().is_some_and(|kept| kept.holds(number))
    }

    #[inline]
    fn kept_mut(&mut self) -> &mut KeptFrames {
        self.kept.get_or_insert_default()
    }
}

impl Channels {
    /// Answers the peer with a copy of `body`. After a reset the reply is dropped.
    #[inline(always)]
    pub fn inject_reply(&mut self, adapter: &mut Adapter, peer: PeerIndex, head: Head, body: &Buffer) {
        let channel = &self[peer];
        if channel.connection != Connection::None {
            self.inject(adapter, peer, wire::with_receipt(head, channel.frames.received()), body);
        }
    }

    /// After a reset it does nothing.
    pub fn send_control(&mut self, adapter: &mut Adapter, peer: PeerIndex, control: Control) {
        self.inject_control(adapter, peer, Header::Control(control).encode());
    }

    /// Sends a control frame that the peer answers with a receipt, and gives its number.
    pub fn send_control_for_receipt(&mut self, adapter: &mut Adapter, peer: PeerIndex, control: Control) -> u64 {
        self.inject_control(adapter, peer, wire::asking_for_receipt(Header::Control(control).encode()));
        self[peer].frames.sent()
    }

    fn inject_control(&mut self, adapter: &mut Adapter, peer: PeerIndex, head: Head) {
        let channel = &mut self[peer];
        let head = wire::with_receipt(head, channel.frames.received());
        let ep = channel.connection.for_replies();
        if !wire::is_numbered(&head) {
            if let Connection::Opening(ep) | Connection::Open(ep) | Connection::RepliesOnly(ep) = channel.connection {
                adapter.inject(ep, head, &Buffer::empty());
            }
        } else if ep.is_some_and(|ep| adapter.ep_state(ep) != Some(EpState::Connected)) {
            // The link would drop it, and there may be a next connection.
            let number = channel.frames.count_sent();
            self.keep_copy(adapter, peer, number, head, &Buffer::empty());
        } else if channel.connection != Connection::None {
            self.inject(adapter, peer, head, &Buffer::empty());
        }
    }

    /// Numbers a frame and sends a copy of it, now or on the next connection.
    #[inline(always)]
    pub(super) fn inject(&mut self, adapter: &mut Adapter, peer: PeerIndex, head: Head, body: &Buffer) {
        let channel = &mut self[peer];
        let number = channel.frames.count_sent();
        match channel.lossless_ep() {
            Some(ep) => adapter.inject(ep, head, body),
            None => self.inject_and_keep(adapter, peer, number, head, body),
        }
    }

    #[inline(never)]
    fn inject_and_keep(&mut self, adapter: &mut Adapter, peer: PeerIndex, number: u64, mut head: Head, body: &Buffer) {
        let channel = &mut self[peer];
        if channel.kept_mut().is_receipt_due(body.len()) {
            head = wire::asking_for_receipt(head);
        }
        if let Some(ep) = channel.connection.for_replies() {
            adapter.inject(ep, head, body);
        }
        self.keep_copy(adapter, peer, number, head, body);
    }

    /// Numbers a frame and sends it, now or on the next connection.
    ///
    /// # Safety
    /// If anyone holds `body` afterwards, the caller makes it the buffer of the transfer with this key, which does not
    /// end before they have let go.
    #[inline(always)]
    pub(super) unsafe fn lend(
        &mut self,
        adapter: &mut Adapter,
        peer: PeerIndex,
        mut head: Head,
        body: &Buffer,
        key: usize,
    ) -> Holders {
        let is_over_budget = self.resending.chunks.bytes_in_use() > COPY_BUDGET;
        let channel = &mut self[peer];
        let number = channel.frames.count_sent();
        // SAFETY: the caller keeps `body` for as long as the link holds this.
        let alias = unsafe { body.alias() };
        if let Some(ep) = channel.lossless_ep() {
            let sent = adapter.send(ep, head, alias, key as u64);
            return Holders { links: (sent == Sent::Later).into(), kept_frame: false };
        }

        let is_put = Opcode::Put.is_in(&head);
        let is_copied = body.len() <= if is_put || is_over_budget { LOW_COPY_LIMIT } else { COPY_LIMIT };
        let wants_receipt = if is_copied { channel.kept_mut().is_receipt_due(body.len()) } else { !is_put };
        if wants_receipt {
            head = wire::asking_for_receipt(head);
        }
        let sent = channel.connection.for_replies().map(|ep| adapter.send(ep, head, alias, key as u64));
        if is_copied {
            self.keep_copy(adapter, peer, number, head, body);
        } else {
            let kept = self.channels[peer.as_usize()].kept_mut();
            kept.push_lent(&mut self.resending.chunks, number, head, key, body.len());
        }
        Holders { links: (sent == Some(Sent::Later)).into(), kept_frame: !is_copied }
    }

    #[inline(always)]
    fn keep_copy(&mut self, adapter: &mut Adapter, peer: PeerIndex, number: u64, head: Head, body: &Buffer) {
        let Resending { chunks, listed, next_trim } = &mut self.resending;
        let kept = self.channels[peer.as_usize()].kept_mut();
        kept.push_copy(chunks, number, head, body);
        if kept.holds_much() && kept.quiet_trims.replace(0).is_none() {
            listed.push(peer);
            if next_trim.is_none() {
                adapter.wake_at(*next_trim.insert(adapter.now() + TRIM_AFTER));
            }
        }
    }

    /// If it is time, asks for receipts wherever much is kept, so that a channel that falls quiet holds little.
    pub fn trim_kept_frames(&mut self, adapter: &mut Adapter) {
        if self.resending.next_trim.take_if(|time| *time <= adapter.now()).is_none() {
            return;
        }
        let mut listed = mem::take(&mut self.resending.listed);
        listed.retain(|&peer| self.trim(adapter, peer));
        if !listed.is_empty() {
            adapter.wake_at(*self.resending.next_trim.insert(adapter.now() + TRIM_AFTER));
        }
        self.resending.listed = listed;
    }

    /// False once the channel has long been quiet.
    fn trim(&mut self, adapter: &mut Adapter, peer: PeerIndex) -> bool {
        let Some(trims) = self[peer].kept.as_ref().and_then(|kept| kept.quiet_trims) else { return false };
        if trims == 0 && self[peer].kept_frames() > 0 && self[peer].is_open() {
            self.send_control_for_receipt(adapter, peer, Control::Ping);
        }
        let kept = self[peer].kept_mut();
        kept.quiet_trims = Some(trims + 1).filter(|trims| *trims < TRIMS_BEFORE_SHRINKING);
        if kept.quiet_trims.is_none() {
            kept.shrink();
        }
        kept.quiet_trims.is_some()
    }

    #[cold]
    pub(super) fn send_receipt_later(&mut self, peer: PeerIndex) {
        let is_noted =
            matches!(self.deferred.back(), Some((last, Deferred::Control(Control::Receipt))) if *last == peer);
        if !is_noted {
            self.defer(peer, Deferred::Control(Control::Receipt));
        }
    }

    /// The peer has received the channel's first `count` frames.
    #[inline(always)]
    pub fn receipt_arrived(&mut self, peer: PeerIndex, count: u64) -> Result<(), DtoError> {
        let channel = &self[peer];
        if channel.kept.is_some() {
            if count > channel.frames.sent() {
                return Err(DtoError::BadResponse);
            }
            self.release_kept(peer, count);
        }
        Ok(())
    }

    /// The same for the low bits of that count.
    pub fn short_receipt_arrived(&mut self, peer: PeerIndex, low_bits: u32) -> Result<(), DtoError> {
        self.receipt_arrived(peer, self[peer].frames.widen(low_bits).ok_or(DtoError::BadResponse)?)
    }

    #[inline(never)]
    pub(super) fn release_kept(&mut self, peer: PeerIndex, count: u64) {
        let Some(mut kept) = self[peer].kept.take() else { return };
        let mut chunks = mem::take(&mut self.resending.chunks);
        kept.release(&mut chunks, count, |key| self.kept_frame_released(key));
        self.resending.chunks = chunks;
        self[peer].kept = Some(kept);
        if !self.rewrites.is_empty() {
            self.finish_rewrites(peer, count);
        }
    }

    /// Drops all that is kept, without a word to the transfers.
    pub(super) fn drop_kept(&mut self, peer: PeerIndex) {
        if let Some(mut kept) = self[peer].kept.take() {
            kept.release(&mut self.resending.chunks, u64::MAX, |_| {});
        }
    }

    /// Sends every kept frame on a new connection. The last asks for a receipt.
    pub(super) fn resend(&mut self, adapter: &mut Adapter, peer: PeerIndex, ep: EpId) {
        let Some(kept) = self[peer].kept.take() else { return };
        let (mut rewrites, last) = (self.rewrites.get(&peer).cloned().unwrap_or_default(), self[peer].frames.sent());
        for (number, head, body) in kept.iter() {
            while let Some(rewrite) = rewrites.pop_front_if(|rewrite| rewrite.follows < number) {
                self.send_rewrite(adapter, ep, rewrite);
            }
            let head = wire::resent(if number == last { wire::asking_for_receipt(head) } else { head });
            match body {
                KeptBody::Copied(copy) => Buffer::with_slice(copy, |copy| adapter.inject(ep, head, copy)),
                KeptBody::Lent { key, len } => {
                    // SAFETY: the transfer keeps its buffer, and does not end while the link holds this.
                    let alias = unsafe { self.transfers[key].buffer.alias() }.truncated(len);
                    if adapter.send(ep, head, alias, key as u64) == Sent::Later {
                        self.link_took_buffer(key);
                    }
                }
            }
        }
        let channel = &mut self[peer];
        if channel.breaks > 0 {
            channel.resent_frames += kept.len();
        }
        channel.kept = Some(kept);
    }
}
