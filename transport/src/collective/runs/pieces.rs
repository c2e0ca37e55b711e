//! Sending and matching the pieces of collectives. A piece's tag space is its group's name, and its tag is its run's.

use dapl_core::engine::{Adapter, Buffer};

use super::Collectives;
use super::tasks::WAKEUP;
use crate::channel::{Body, Channels, Outgoing, Progress, SendPolicy, Token};
use crate::collective::memory::Span;
use crate::collective::{Agreement, Membership};
use crate::matching::MatchBits;
use crate::pool::Pool;
use crate::types::{Error, MemberFailureKind, Pattern, PeerIndex, TagSpace};
use crate::wire::Header;

/// A run that waits for a piece.
pub(super) struct PieceReceive {
    pub run: usize,
    into: Buffer,
}

fn pattern(membership: &Membership, from: u32, call: u64) -> Pattern {
    Pattern::in_space(TagSpace(membership.name), Some(membership.members[from as usize]), call, 0)
}

impl Collectives {
    pub(super) fn send_piece(&mut self, adapter: &mut Adapter, pool: &mut Pool, index: usize, to: u32, span: Span) {
        let run = &mut self.runs[index];
        let peer = run.membership.members[to as usize].index;
        let header = Header::Piece { group: run.membership.name, call: run.call };
        // SAFETY: the span is this run's, which counts the transfer below unless it is over at once.
        let piece =
            Outgoing::new(header, unsafe { span.lend() }, SendPolicy::Paced, Some(Token::Collective(index as u32)));
        match pool.send(adapter, peer, piece) {
            Ok(Progress::Done) => {}
            Ok(Progress::Pending) => run.transfers += 1,
            Err(error) => self.lose_member(index, peer, &error),
        }
    }

    pub(super) fn receive_piece(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        index: usize,
        from: u32,
        span: Span,
    ) {
        let run = &mut self.runs[index];
        let source = run.membership.members[from as usize];
        let pattern = pattern(&run.membership, from, run.call);
        run.transfers += 1;
        // SAFETY: the span is this run's, which has just counted the transfer.
        let receive = PieceReceive { run: index, into: unsafe { span.lend() } };
        if let Some(key) = self.early.find(pattern) {
            let body = Body::Stored(self.early.remove(key));
            return self.deliver_piece(&mut pool.channels, source.index, body, receive);
        }
        self.posted.push(pattern, receive);
        if !pool.channels[source.index].is_open()
            && let Err(error) = pool.ensure_watched(adapter, source.index)
        {
            self.lose_member(index, source.index, &error);
        }
    }

    #[inline(never)]
    pub fn piece_arrived(
        &mut self,
        channels: &mut Channels,
        peer: PeerIndex,
        group: u64,
        call: u64,
        body: Body<'_, '_>,
    ) {
        let piece = MatchBits { source: peer, space: TagSpace(group), tag: call };
        if let Some(key) = self.posted.find(piece) {
            let receive = self.posted.remove(key);
            self.deliver_piece(channels, peer, body, receive);
        } else if call == WAKEUP || self.faults.contains_key(&(channels[peer].peer().serial, group)) {
            drop_piece(channels, peer, body);
        } else if let Some(stored) = channels.store(peer, body) {
            self.early.push(piece, stored);
        }
    }

    fn deliver_piece(&mut self, channels: &mut Channels, peer: PeerIndex, body: Body<'_, '_>, receive: PieceReceive) {
        let PieceReceive { run, into } = receive;
        let schedule = &mut self.runs[run].schedule;
        let must_match =
            schedule.agreement == Agreement::Strict || schedule.operator.is_some() || schedule.needs_exact_lengths;
        if body.len() > into.len() && !must_match {
            schedule.truncation.get_or_insert(Error::Truncated { message_len: body.len(), buffer_len: into.len() });
        }
        if body.len() != into.len() && must_match {
            let cause = format!("it sent {} bytes where {} were expected", body.len(), into.len());
            self.note_failure(run, peer, MemberFailureKind::Mismatch, cause);
            drop_piece(channels, peer, body);
            self.end_transfer(run);
        } else if channels.receive(peer, body, into, Some(Token::Collective(run as u32))) == Progress::Done {
            self.end_transfer(run);
        }
    }

    /// The channel has returned the token of a piece, sent or received.
    pub fn piece_ended(&mut self, run: u32, peer: PeerIndex, result: Result<(), Error>) {
        match result {
            // Only the failure of its group cancels a piece.
            Ok(()) | Err(Error::Canceled) => {}
            Err(error) => self.lose_member(run as usize, peer, &error),
        }
        self.end_transfer(run as usize);
    }

    /// The length of a piece that has come from member `rank` before its receive.
    pub fn probe(&mut self, membership: &Membership, rank: u32, call: u64) -> Option<usize> {
        let key = self.early.find(pattern(membership, rank, call))?;
        Some(self.early.get(key).len())
    }

    /// Whether a run waits for a piece from this peer.
    pub fn awaits(&self, peer: PeerIndex) -> bool {
        self.posted.patterns().any(|pattern| pattern.source.is_some_and(|source| source.index == peer))
    }
}

/// Its sender's transfer succeeds.
pub(super) fn drop_piece(channels: &mut Channels, peer: PeerIndex, body: Body<'_, '_>) {
    let _ = channels.receive(peer, body, Buffer::empty(), None);
}
