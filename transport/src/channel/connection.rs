//! What a channel does when a connection begins and when it ends.
//!
//! Nothing is resent. A connection that ends fails the transfers on it, and a new one goes on only if
//! [`Channel::resume`] finds that nothing promised was lost.

use dapl_core::LinkKind;
use dapl_core::engine::EpId;

use super::credits::{Cost, Credits};
use super::send::EagerLimit;
use super::sequence::Sequence;
use super::{Channel, ChannelEvent, Channels, Deferred, TransferError};
use crate::types::{Error, PeerIndex};
use crate::wire::{History, Opcode};

/// What a channel may send on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Connection {
    None,
    Open(EpId),
    /// It is being made, or may be about to close. The peer is answered, and new frames wait in the backlog.
    RepliesOnly(EpId),
}

impl Connection {
    #[inline(always)]
    pub(super) fn for_replies(self) -> Option<EpId> {
        match self {
            Self::Open(ep) | Self::RepliesOnly(ep) => Some(ep),
            Self::None => None,
        }
    }
}

/// A broken connection lost a frame that had been reported sent.
pub(crate) struct FramesLost;

impl Channel {
    /// This side's account of the earlier connections, for the peer's [`resume`](Self::resume).
    pub fn history(&self) -> History {
        History { frames: self.frames.counts(), pulls: self.pulls.counts() }
    }

    /// Takes in the peer's account of the earlier connections.
    pub fn resume(&mut self, theirs: History) -> Result<(), FramesLost> {
        if self.frames.has_gap(theirs.frames) || self.pulls.has_gap(theirs.pulls) {
            return Err(FramesLost);
        }
        self.frames.resume(theirs.frames);
        self.pulls.resume(theirs.pulls);
        Ok(())
    }

    /// Starts afresh with another endpoint, and drops the first `stale` frames of the backlog, which were not for it.
    pub fn restart(&mut self, stale: usize) {
        self.frames = Sequence::default();
        self.pulls = Sequence::default();
        for outgoing in self.backlog.drain(..stale) {
            self.backlog_cost -= outgoing.backlog_cost();
        }
    }

    /// Drops the backlog of a channel that has been reset. If it held anything, [`resume`](Self::resume) always fails.
    pub fn discard_backlog(&mut self) {
        if !self.backlog.is_empty() {
            self.frames.mark_lost();
        }
        self.backlog = Default::default();
        self.backlog_cost = Cost::ZERO;
    }

    /// Whether any frame has been reported sent.
    pub fn has_promised(&self) -> bool {
        self.frames.counts().promised > 0
    }

    /// A number that changes whenever a frame passes.
    pub fn activity(&self) -> u64 {
        self.frames.activity()
    }

    /// Says which link carries the new connection.
    pub fn set_link(&mut self, link: Option<LinkKind>) {
        self.eager_limit = EagerLimit::of(link);
        self.has_rdma = link.is_some_and(LinkKind::has_rdma);
    }

    /// Both sides begin each connection with a full window.
    pub fn reset_credits(&mut self) {
        self.credits = Credits::FULL;
    }

    pub fn set_connection(&mut self, connection: Connection) {
        self.connection = connection;
    }
}

impl Channels {
    /// Sends what has waited for the connection to be open.
    ///
    /// That is deferred, so that the one-sided requests that waited too leave first. A message or a barrier that
    /// follows a put then arrives after it, as on a connection that was already open.
    pub fn opened(&mut self, peer: PeerIndex) {
        self.events.push_back((peer, ChannelEvent::Opened));
        self.defer(peer, Deferred::FlushUncredited);
        self.defer(peer, Deferred::Flush);
    }

    /// The connection is gone: fails every transfer and queued frame with `error`.
    ///
    /// Only injected messages stay in the backlog. Their sends have already succeeded, so the next connection owes them.
    pub fn reset(&mut self, peer: PeerIndex, error: &Error) {
        let failed = || Err(TransferError::Reset(error.clone()));
        let channel = &mut self[peer];
        channel.connection = Connection::None;
        channel.generation = channel.generation.wrapping_add(1);
        channel.reset_credits();
        channel.unpaced_cost = Cost::ZERO;
        let landing = channel.landing_token();
        channel.landing = None;

        let count = channel.transfers as usize;
        let own = self.transfers.iter().filter(|(_, transfer)| transfer.peer == peer);
        let keys: Vec<usize> = own.map(|(key, _)| key).take(count).collect();
        for key in keys {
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
}
