//! What a channel does when a connection begins and when it ends.
//!
//! A connection that breaks only *suspends* the channel: nothing fails, and the next one carries on where the peer
//! left off. A *reset* gives up: it fails all that is under way, and the peer must then reset too.

use dapl_core::LinkKind;
use dapl_core::engine::{Adapter, EpId, Retired};

use super::credits::{Cost, Credits};
use super::send::EagerLimit;
use super::sequence::Sequence;
use super::{Channel, ChannelEvent, Channels, Deferred, TransferError};
use crate::types::{Error, PeerIndex};
use crate::wire::{History, Opcode};

/// What a channel may send on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Connection {
    /// The peer expects nothing, so replies are dropped.
    None,
    /// There may be a next one. Replies are kept for it, and new frames wait in the backlog.
    Awaited,
    /// The same, but frames can arrive on it: in the same pass as the end of its handshake, and before that event.
    /// Receipts for them may leave on it.
    Opening(EpId),
    Open(EpId),
    /// It may be about to close. The peer is answered, and new frames wait in the backlog.
    RepliesOnly(EpId),
}

impl Connection {
    #[inline(always)]
    pub(super) fn for_replies(self) -> Option<EpId> {
        match self {
            Self::Open(ep) | Self::RepliesOnly(ep) => Some(ep),
            Self::None | Self::Awaited | Self::Opening(_) => None,
        }
    }
}

/// Why a channel cannot go on from the peer's account.
pub(crate) enum Mismatch {
    /// A reset lost a frame that had been reported sent.
    FramesLost,
    /// The account is older than a receipt, or counts frames that were never sent.
    Impossible,
}

impl Channel {
    /// This side's account of the earlier connections, for the peer's [`check_history`](Self::check_history).
    pub fn history(&self) -> History {
        History { received: self.frames.received() as u32, promised: self.frames.promised().min(self.unkept_frames()) }
    }

    /// How many of this side's frames the peer has received, by its account.
    pub fn check_history(&self, theirs: History) -> Result<u64, Mismatch> {
        let received = self.frames.widen(theirs.received).ok_or(Mismatch::Impossible)?;
        let is_behind = received < self.unkept_frames();
        if is_behind && !self.was_reset {
            Err(Mismatch::Impossible)
        } else if theirs.promised > self.frames.received() || (is_behind && self.frames.promised() > received) {
            Err(Mismatch::FramesLost)
        } else {
            Ok(received)
        }
    }

    /// How many frames cannot be sent again.
    fn unkept_frames(&self) -> u64 {
        self.frames.sent() - self.kept_frames()
    }

    /// Drops the backlog of a channel that has been reset. If it held anything, its history shows a loss for good.
    pub fn discard_backlog(&mut self) {
        if !self.backlog.is_empty() {
            self.frames.mark_lost();
        }
        self.backlog = Default::default();
        self.backlog_cost = Cost::ZERO;
    }

    /// Whether any frame has been reported sent.
    pub fn has_promised(&self) -> bool {
        self.frames.promised() > 0
    }

    /// A number that changes whenever a frame passes.
    pub fn activity(&self) -> u64 {
        self.frames.activity()
    }

    /// Whether it keeps all that the next connection would have to send again.
    pub fn can_resume(&self) -> bool {
        !self.is_lossless
    }

    /// How many of its connections have broken without a reset, and how many frames it has sent again.
    pub fn recoveries(&self) -> (u32, u64) {
        (self.breaks, self.resent_frames)
    }

    pub fn set_connection(&mut self, connection: Connection) {
        self.connection = connection;
    }

    /// Its connection was closed by agreement, with nothing under way.
    pub fn recycled(&mut self) {
        self.written = None;
    }

    /// It has no connection now, and no reset has said that it will do without.
    pub fn lose_connection(&mut self) {
        if self.connection != Connection::None {
            self.connection = Connection::Awaited;
        }
    }
}

impl Channels {
    /// Goes on from the `received` that [`Channel::check_history`] gave, so that no frame is sent twice.
    pub fn skip_received(&mut self, peer: PeerIndex, received: u64) {
        let channel = &mut self[peer];
        let missing = channel.unkept_frames().saturating_sub(received);
        if missing > 0 {
            channel.frames.forget_sent(missing);
            if let Some(kept) = &mut channel.kept {
                kept.renumber(missing);
            }
        }
        self.release_kept(peer, received);
    }

    /// Starts afresh with another endpoint, and drops the first `stale` frames of the backlog, which were not for it.
    pub fn restart(&mut self, peer: PeerIndex, stale: usize) {
        self.drop_kept(peer);
        let channel = &mut self[peer];
        channel.frames = Sequence::default();
        for outgoing in channel.backlog.drain(..stale) {
            channel.backlog_cost -= outgoing.backlog_cost();
        }
    }

    /// A new connection is open: sends what the peer lacks. Call [`opened`](Self::opened) next.
    pub fn connected(&mut self, adapter: &mut Adapter, peer: PeerIndex, ep: EpId) {
        let link = adapter.ep_link(ep);
        let channel = &mut self[peer];
        channel.eager_limit = EagerLimit::of(link);
        channel.is_lossless = link == Some(LinkKind::Shm);
        channel.has_rdma = link.is_some_and(LinkKind::has_rdma);
        channel.can_stripe = false;
        channel.was_reset = false;
        self.resend(adapter, peer, ep);
    }

    /// Sends what has waited for the connection to be open.
    ///
    /// That is deferred, so that the one-sided requests that waited too leave first. A message or a barrier that
    /// follows a put then arrives after it, as on a connection that was already open.
    pub fn opened(&mut self, peer: PeerIndex) {
        self.events.push_back((peer, ChannelEvent::Opened));
        self.defer(peer, Deferred::FlushUncredited);
        self.defer(peer, Deferred::Flush);
    }

    /// The connection has broken and been freed with its rails, so no link holds a buffer. The transfers wait for the
    /// next one.
    pub fn suspend(&mut self, adapter: &mut Adapter, peer: PeerIndex, retired: &Retired) {
        self[peer].breaks = self[peer].breaks.wrapping_add(1);
        self.stripes.remove(&peer);
        let abandoned = self[peer].abandon_rewrite();
        self.complete(peer, abandoned, Err(TransferError::SendFailed));
        self.suspend_rdma(adapter, peer, &self.transfers_of(peer), retired);
        for key in self.transfers_of(peer) {
            self.restart_pull(peer, key);
            self.links_let_go(key);
        }
    }

    /// Fails every transfer and queued frame with `error`. The connection has been freed.
    ///
    /// Only injected messages stay in the backlog. Their sends have already succeeded, so the next connection owes them.
    pub fn reset(&mut self, peer: PeerIndex, error: &Error) {
        let failed = || Err(TransferError::Reset(error.clone()));
        self.drop_kept(peer);
        self.awaiting_data.remove(&peer);
        self.stripes.remove(&peer);
        self.rewrites.remove(&peer);
        self.deferred.retain(|(to, deferred)| *to != peer || !deferred.belongs_to_a_transfer());
        let channel = &mut self[peer];
        channel.connection = Connection::None;
        channel.generation = channel.generation.wrapping_add(1);
        channel.was_reset = true;
        channel.credits = Credits::FULL;
        channel.unpaced_cost = Cost::ZERO;
        let landing = channel.landing_token();
        channel.landing = None;
        channel.written = None;

        for key in self.transfers_of(peer) {
            self.end_transfer(key, failed());
        }
        self.complete(peer, landing, failed());
        let dropped =
            self[peer].take_from_backlog(|queued| queued.token.is_some() || !Opcode::Message.is_in(&queued.head));
        for outgoing in dropped {
            self.complete(peer, outgoing.token, failed());
        }
        self.events.push_back((peer, ChannelEvent::Reset(error.clone())));
    }

    fn transfers_of(&self, peer: PeerIndex) -> Vec<usize> {
        let own = self.transfers.iter().filter(|(_, transfer)| transfer.peer == peer);
        own.map(|(key, _)| key).take(self[peer].transfers as usize).collect()
    }
}
