//! One channel for each peer, under tagged, one-sided and collective traffic.
//!
//! A channel numbers frames, queues those that cannot leave yet, keeps the credits, and chooses between the two
//! protocols. An *eager* frame carries its body. A *rendezvous* frame carries an RTS (ready to send), and the receiver
//! pulls the body once it has a buffer for it. What a frame means is for the layers above.
//!
//! A channel outlives its connections, which the pool makes and ends.
//!
//! | File | Job |
//! | --- | --- |
//! | `state` | What one channel knows, and the short path |
//! | `send` | The backlog, the choice of policy, and the end of a send |
//! | `receive` | Putting a body in a buffer, or storing it until there is one |
//! | `pull` | Fetching the body of a rendezvous frame |
//! | `stripe`, `pacing`, `serve` | Fetching a long one over several paths, and answering that |
//! | `buffering` | Pulling an unmatched rendezvous message, so that its send can complete |
//! | `rdma` | Reads and writes of a peer's memory that take no frame |
//! | `rewrite` | Finishing those after a break |
//! | `credits` | Flow control |
//! | `sequence` | Counting frames across connections |
//! | `resend`, `kept`, `chunks` | Keeping frames until their receipt, and sending them again |
//! | `connection` | What happens to all that when a connection begins or ends |
//!
//! No frame can be sent while the link lends an arrival. So what an arrival makes due is *deferred*, and
//! [`Channels::run_deferred`] does it at the end of the pass.

mod buffering;
mod chunks;
mod connection;
mod credits;
mod kept;
mod pacing;
mod pull;
mod rdma;
mod receive;
mod resend;
mod rewrite;
mod send;
mod sequence;
mod serve;
mod state;
mod stripe;

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use buffering::Buffering;
pub(crate) use connection::{Connection, Mismatch};
pub(crate) use credits::Cost;
use credits::StallWatch;
use dapl_core::engine::{Adapter, Buffer, Grant};
use foldhash::HashMap;
use pull::Pulling;
pub(crate) use rdma::Rdma;
pub(crate) use receive::{Body, Landed, StoredBody};
use resend::Resending;
use rewrite::Rewrites;
use send::Sending;
pub(crate) use send::{Outgoing, SendPolicy};
use serve::ServedRail;
use slab::Slab;
pub(crate) use state::Channel;
use stripe::Stripes;

use crate::types::{EndpointId, Error, Peer, PeerIndex, Place, SideId};
use crate::wire::{Control, DeclineReason, Part};

/// The channels of one domain.
#[derive(Default)]
pub(crate) struct Channels {
    /// By peer index.
    channels: Vec<Channel>,
    /// A transfer's key is its cookie on the connection, and its ticket at the peer.
    transfers: Slab<Transfer>,
    /// By the number of a `Token::Send`, the key of the last transfer that had it.
    transfer_of_send: Vec<u32>,
    deferred: VecDeque<(PeerIndex, Deferred)>,
    events: VecDeque<(PeerIndex, ChannelEvent)>,
    stalls: StallWatch,
    buffering: Buffering,
    /// The keys of the pulls that each peer owes a `Data` frame, oldest first.
    awaiting_data: HashMap<PeerIndex, VecDeque<usize>>,
    stripes: Stripes,
    served_rails: HashMap<SideId, ServedRail>,
    rewrites: Rewrites,
    resending: Resending,
    /// How often a caller has waited, or tried again, and got nothing.
    empty_polls: u64,
}

/// Says whose a transfer is: the layer, and that layer's own number for it. The channel only hands it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Send(u32),
    Receive(u32),
    RmaRequest(u32),
    RmaAccess(u32),
    Collective(u32),
    /// The channel's own, which never comes out of it.
    Buffering(u32),
}

/// What became of a call that was given a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Progress {
    /// The transfer is complete, and the token does not come back.
    Done,
    /// The token comes back exactly once, when the buffer is free.
    Pending,
}

/// Something that the layers above must act on.
pub(crate) enum ChannelEvent {
    Completed(Token, Result<(), TransferError>),
    /// The channel has begun to take new frames.
    Opened,
    /// A long body is to come. Pass that to [`Pool::want_rails`](crate::pool::Pool::want_rails).
    WantsRails,
    /// A break has cut an RDMA read short. Its token and its buffer come back, so that it can be asked for again.
    ReadInterrupted(Token, Buffer),
    /// It has been reset. The tokens of its transfers have come back before this.
    Reset(Error),
}

pub(crate) enum TransferError {
    Declined(DeclineReason),
    /// The frame's sender waited for a receive, and a reset failed its send before there was one.
    SendFailed,
    Reset(Error),
}

/// A frame whose sending or pulling has begun and not ended.
struct Transfer {
    peer: PeerIndex,
    token: Option<Token>,
    direction: Direction,
    /// The link gets only an alias, so that the next connection can have it too.
    buffer: Buffer,
}

enum Direction {
    Sending(Sending),
    /// With the number of frames that were sent before it.
    RdmaWrite {
        at: Place,
        follows: u64,
    },
    RdmaRead,
    Pulling(Pulling),
}

impl Direction {
    fn sends_message(&self) -> bool {
        matches!(self, Self::Sending(sending) if sending.is_message)
    }
}

enum Deferred {
    Control(Control),
    ReturnCredits,
    Flush,
    FlushUncredited,
    WatchForStalls,
    WatchUnmatched(usize),
    /// With a transfer's key.
    Pull(usize),
    /// With a transfer's key, and how many of its bytes are wanted.
    SendData(usize, usize),
    AskForParts,
    PullPart(SideId, Grant),
    SendPart(SideId, Part),
}

impl Deferred {
    fn belongs_to_a_transfer(&self) -> bool {
        matches!(self, Self::Pull(_) | Self::SendData(..) | Self::Control(_))
    }
}

impl Channels {
    /// Makes the channel of a new peer.
    pub fn add(&mut self, peer: Peer, endpoint: EndpointId) {
        if self.channels.len() <= peer.index.as_usize() {
            self.channels.resize_with(peer.index.as_usize() + 1, Channel::vacant);
        }
        self[peer.index] = Channel::new(peer, endpoint.index);
    }

    /// Forgets a channel that has been [reset](Self::reset).
    pub fn remove(&mut self, peer: PeerIndex) {
        self[peer] = Channel::vacant();
    }

    /// The channel of a caller's handle, which may be stale or made up.
    #[inline(always)]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut Channel> {
        let channel = self.channels.get_mut(peer.index.as_usize())?;
        if channel.peer().serial == peer.serial { Some(channel) } else { None }
    }

    #[inline(always)]
    pub fn next_event(&mut self) -> Option<(PeerIndex, ChannelEvent)> {
        self.events.pop_front()
    }

    /// Whether nothing is deferred and no event waits.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.deferred.is_empty() && self.events.is_empty()
    }

    /// A caller has waited, or tried again, and got nothing.
    #[inline(always)]
    pub fn count_empty_poll(&mut self) {
        self.empty_polls += 1;
    }

    /// Sends what arrivals have made due.
    #[inline]
    pub fn run_deferred(&mut self, adapter: &mut Adapter) {
        while let Some((peer, deferred)) = self.deferred.pop_front() {
            match deferred {
                Deferred::Control(control) => self.send_control(adapter, peer, control),
                Deferred::ReturnCredits => self.return_credits(adapter, peer),
                Deferred::Flush => self.flush(adapter, peer),
                Deferred::FlushUncredited => self.flush_uncredited(adapter, peer),
                Deferred::WatchForStalls => self.stalls.start(adapter, self.empty_polls),
                Deferred::WatchUnmatched(number) => self.watch_unmatched(adapter, number),
                Deferred::Pull(key) => self.start_pull(adapter, peer, key),
                Deferred::SendData(key, len) => self.send_data(adapter, peer, key, len),
                Deferred::AskForParts => self.ask_for_parts(adapter, peer),
                Deferred::PullPart(rail, grant) => self.pull_part(adapter, rail, grant),
                Deferred::SendPart(rail, part) => self.send_part(adapter, rail, part),
            }
        }
    }

    /// The link has finished with the buffer of the transfer with this cookie.
    pub fn link_completed(&mut self, cookie: u64) {
        let key = cookie as usize;
        match self.transfers.get(key).map(|transfer| &transfer.direction) {
            Some(Direction::Sending(_)) => self.body_sent(key),
            Some(Direction::RdmaWrite { .. } | Direction::RdmaRead) => self.end_transfer(key, Ok(())),
            Some(Direction::Pulling(_)) => self.body_pulled(key),
            None => {}
        }
    }

    /// Whether some body has begun to come in, and has not ended.
    pub fn is_receiving(&self) -> bool {
        self.channels.iter().any(|channel| channel.landing.is_some())
            || self.transfers.iter().any(|(_, transfer)| matches!(transfer.direction, Direction::Pulling { .. }))
    }

    /// The peers that a buffer is lent to under `token`.
    pub fn peers_holding(&self, token: Token) -> Vec<PeerIndex> {
        let transferring = self.transfers.iter().filter(|(_, transfer)| transfer.token == Some(token));
        let landing = self.channels.iter().filter(|channel| channel.landing_token() == Some(token));
        let mut peers: Vec<_> = transferring.map(|(_, transfer)| transfer.peer).collect();
        peers.extend(landing.map(|channel| channel.peer().index));
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    fn begin_transfer(&mut self, peer: PeerIndex, token: Option<Token>, direction: Direction, buffer: Buffer) -> usize {
        let channel = &mut self[peer];
        channel.transfers += 1;
        channel.unfinished_messages += u32::from(direction.sends_message());
        if let Some(Token::Send(number)) = token {
            self.transfer_of_send.resize(self.transfer_of_send.len().max(number as usize + 1), 0);
            self.transfer_of_send[number as usize] = self.transfers.vacant_key() as u32;
        }
        self.transfers.insert(Transfer { peer, token, direction, buffer })
    }

    fn end_transfer(&mut self, key: usize, result: Result<(), TransferError>) {
        let Transfer { peer, token, .. } = self.remove_transfer(key);
        self.complete(peer, token, result);
    }

    #[inline]
    fn remove_transfer(&mut self, key: usize) -> Transfer {
        let transfer = self.transfers.remove(key);
        let channel = &mut self[transfer.peer];
        channel.transfers -= 1;
        channel.unfinished_messages -= u32::from(transfer.direction.sends_message());
        transfer
    }

    fn complete(&mut self, peer: PeerIndex, token: Option<Token>, result: Result<(), TransferError>) {
        match token {
            Some(Token::Buffering(number)) => self.buffering_ended(peer, number, result),
            Some(token) => self.events.push_back((peer, ChannelEvent::Completed(token, result))),
            None => {}
        }
    }

    fn defer(&mut self, peer: PeerIndex, deferred: Deferred) {
        self.deferred.push_back((peer, deferred));
    }
}

impl Index<PeerIndex> for Channels {
    type Output = Channel;

    #[inline(always)]
    fn index(&self, peer: PeerIndex) -> &Channel {
        &self.channels[peer.as_usize()]
    }
}

impl IndexMut<PeerIndex> for Channels {
    #[inline(always)]
    fn index_mut(&mut self, peer: PeerIndex) -> &mut Channel {
        &mut self.channels[peer.as_usize()]
    }
}
