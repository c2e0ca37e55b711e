//! Sending and matching the messages of collectives.
//!
//! A head holds the kind, the group's name, and the number of the call or else a verdict.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use dapl_core::DtoError;
use dapl_core::engine::{Adapter, Buffer, EpId, Head, Loan};

use crate::collective::Span;
use crate::collective::roster::Verdict;
use crate::limits::PEER_WINDOW;
use crate::protocol::credits::{UNIT, cost};
use crate::protocol::send::offer;
use crate::protocol::wire::Offer;
use crate::protocol::{Chore, Operation, Protocol, Work};
use crate::raw::Sink;

/// The body is the piece.
const EAGER: u64 = 16;
/// The body is an [`Offer`] of it.
const OFFERED: u64 = 17;
/// The group has failed.
const VERDICT: u64 = 18;

/// Pieces with the same key match in order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub peer: u32,
    pub group: u64,
    pub call: u64,
}

/// A key's queue holds one sort at a time.
pub(super) enum Mail {
    Awaited(Receiver),
    Early(Piece),
}

#[derive(Clone, Copy)]
pub(super) struct Receiver {
    pub run: usize,
    span: Span,
}

pub(super) enum Piece {
    Copied(Buffer),
    Offered { offer: Offer, generation: u32 },
}

/// The collective traffic with one peer.
#[derive(Default)]
pub(in crate::protocol) struct Channel {
    /// What waits for a connection.
    pub(super) held: VecDeque<Outgoing>,
    /// A piece whose body is still coming, and the run into whose buffer it comes, if any.
    pub(super) landing: Option<(Key, Option<usize>)>,
    /// The credits that the eager pieces since the last offer would cost. An offer waits for its receiver, which bounds
    /// how far a root can run ahead.
    unanswered: u32,
}

pub(super) enum Outgoing {
    Piece { run: usize, span: Span },
    Verdict { group: u64, verdict: Verdict },
}

// SAFETY: its span is memory that a call has lent to any thread.
unsafe impl Send for Receiver {}
// SAFETY: as above.
unsafe impl Send for Outgoing {}

fn lend(span: Span) -> Buffer {
    // SAFETY: a run keeps its memory, and leaves this span alone, until the transfer has ended.
    unsafe { Buffer::new(span.start, span.len) }
}

impl<S: Sink> Protocol<S> {
    pub(super) fn send_piece(&mut self, adapter: &mut Adapter, run: usize, to: u32, span: Span) {
        let peer = self.collectives.runs[run].roster.members[to as usize].index;
        match self.peers[peer as usize].check_reachable() {
            Ok(()) => {
                self.collectives.runs[run].transfers += 1;
                self.send_or_hold(adapter, peer, Outgoing::Piece { run, span });
            }
            Err(error) => self.lose_member(run, peer, &error),
        }
    }

    pub(super) fn send_or_hold(&mut self, adapter: &mut Adapter, peer: u32, outgoing: Outgoing) {
        self.peers[peer as usize].pieces.get_or_insert_default().held.push_back(outgoing);
        self.get_going(adapter, peer);
    }

    pub(in crate::protocol) fn awaits_piece_from(&self, peer: u32) -> bool {
        self.collectives.mail.iter().any(|(key, queue)| key.peer == peer && Mail::is_awaited(queue))
    }

    /// Sends what has waited for a connection, if there now is one.
    pub(in crate::protocol) fn release_pieces(&mut self, adapter: &mut Adapter, peer: u32) {
        while let state = &mut self.peers[peer as usize]
            && state.pieces.as_ref().is_some_and(|channel| !channel.held.is_empty())
            && let Some(ep) = state.usable_ep(adapter)
            && let Some(outgoing) = state.pieces.as_mut().and_then(|channel| channel.held.pop_front())
        {
            match outgoing {
                Outgoing::Piece { run, span } => self.transmit_piece(adapter, (peer, ep), run, span),
                Outgoing::Verdict { group, verdict } => {
                    adapter.inject(ep, [VERDICT, group, verdict.encode()], &Buffer::empty());
                }
            }
        }
    }

    fn transmit_piece(&mut self, adapter: &mut Adapter, (index, ep): (u32, EpId), run: usize, span: Span) {
        let peer = &mut self.peers[index as usize];
        let channel = peer.pieces.get_or_insert_default();
        let head = |kind| [kind, self.collectives.runs[run].roster.name, self.collectives.runs[run].call];
        peer.counts.sent += 1;
        peer.bytes_sent = peer.bytes_sent.wrapping_add(span.len as u64);
        if span.len <= peer.eager_limit && (channel.unanswered as usize) < PEER_WINDOW / UNIT {
            channel.unanswered += cost(span.len);
            peer.counts.promised = peer.counts.sent;
            adapter.inject(ep, head(EAGER), &lend(span));
            self.end_transfer(run);
        } else {
            channel.unanswered = 0;
            peer.operations += 1;
            let cookie = self.operations.insert(Operation { peer: index, work: Work::Piece(Some(run)) });
            offer(adapter, ep, head(OFFERED), lend(span), cookie as u64);
        }
    }

    pub(super) fn receive_piece(&mut self, adapter: &mut Adapter, index: usize, from: u32, span: Span) {
        let run = &mut self.collectives.runs[index];
        let key = Key { peer: run.roster.members[from as usize].index, group: run.roster.name, call: run.call };
        let receiver = Receiver { run: index, span };
        run.transfers += 1;
        if let Some(Mail::Early(piece)) = self.take_mail(key, |mail| matches!(mail, Mail::Early(_))) {
            return self.deliver_piece(key.peer, piece, Some(receiver));
        }
        self.collectives.mail.entry(key).or_default().push_back(Mail::Awaited(receiver));
        if let Err(error) = self.look_after(adapter, key.peer) {
            self.lose_member(index, key.peer, &error);
        }
    }

    fn take_mail(&mut self, key: Key, wanted: impl FnOnce(&mut Mail) -> bool) -> Option<Mail> {
        let Entry::Occupied(mut queue) = self.collectives.mail.entry(key) else { return None };
        let mail = queue.get_mut().pop_front_if(wanted);
        if queue.get().is_empty() {
            queue.remove();
        }
        mail
    }

    #[inline]
    pub(in crate::protocol) fn is_collective(head: &Head) -> bool {
        (EAGER..=VERDICT).contains(&head[0])
    }

    #[inline(never)]
    pub(in crate::protocol) fn collective_arrived(
        &mut self,
        index: u32,
        head: Head,
        body: &mut Loan<'_>,
    ) -> Result<(), DtoError> {
        let ([kind, group, call], len) = (head, body.len());
        let key = Key { peer: index, group, call };
        match kind {
            VERDICT => {
                let verdict = Verdict::decode(call).ok_or(DtoError::BadResponse)?;
                self.chores
                    .push_back(Chore::Verdict { group: (self.peers[index as usize].handle.serial, group), verdict });
            }
            OFFERED => {
                let (offer, generation) = (Offer::take(body)?, self.peers[index as usize].generation);
                self.piece_arrived(key, Piece::Offered { offer, generation });
            }
            _ if len > PEER_WINDOW => return Err(DtoError::BadResponse),
            _ => {
                let fits = |mail: &mut Mail| matches!(mail, Mail::Awaited(receiver) if receiver.span.len == len);
                let (run, mut buffer) = match self.take_mail(key, fits) {
                    Some(Mail::Awaited(Receiver { run, span })) => (Some(run), lend(span)),
                    _ => (None, vec![0; len].into_boxed_slice().into()),
                };
                if body.is_whole() {
                    body.copy_to(&mut buffer);
                    self.piece_filled(key, run, buffer);
                } else {
                    body.land_in(buffer);
                    self.peers[index as usize].pieces.get_or_insert_default().landing = Some((key, run));
                }
            }
        }
        Ok(())
    }

    /// Gives the buffer back if it is no piece's.
    pub(in crate::protocol) fn piece_landed(&mut self, peer: u32, buffer: Buffer) -> Option<Buffer> {
        let Some((key, run)) = self.peers[peer as usize].pieces.as_mut().and_then(|channel| channel.landing.take())
        else {
            return Some(buffer);
        };
        self.piece_filled(key, run, buffer);
        None
    }

    fn piece_filled(&mut self, key: Key, run: Option<usize>, buffer: Buffer) {
        let Some(run) = run else { return self.piece_arrived(key, Piece::Copied(buffer)) };
        self.count_piece(key.peer, buffer.len());
        self.end_transfer(run);
    }

    fn count_piece(&mut self, peer: u32, len: usize) {
        let peer = &mut self.peers[peer as usize];
        peer.counts.received += 1;
        peer.bytes_received = peer.bytes_received.wrapping_add(len as u64);
    }

    fn piece_arrived(&mut self, key: Key, piece: Piece) {
        self.count_piece(key.peer, piece.len());
        if let Some(Mail::Awaited(receiver)) = self.take_mail(key, |mail| matches!(mail, Mail::Awaited(_))) {
            self.deliver_piece(key.peer, piece, Some(receiver));
        } else if self.collectives.verdicts.contains_key(&(self.peers[key.peer as usize].handle.serial, key.group)) {
            self.deliver_piece(key.peer, piece, None);
        } else {
            self.collectives.mail.entry(key).or_default().push_back(Mail::Early(piece));
        }
    }

    /// With no receiver the piece is dropped, and an offer's sender set free.
    pub(super) fn deliver_piece(&mut self, index: u32, piece: Piece, mut receiver: Option<Receiver>) {
        if let Some(Receiver { run, span }) = receiver.take_if(|receiver| receiver.span.len != piece.len()) {
            self.note_mismatch(run, index, format!("it sent {} bytes where {} were expected", piece.len(), span.len));
            self.end_transfer(run);
        }
        let (run, mut into) =
            receiver.map_or((None, Buffer::empty()), |receiver| (Some(receiver.run), lend(receiver.span)));
        let peer = &mut self.peers[index as usize];
        match piece {
            Piece::Copied(bytes) => into.copy_from(&bytes),
            Piece::Offered { offer, generation } if generation == peer.generation => {
                peer.operations += 1;
                let cookie = self.operations.insert(Operation { peer: index, work: Work::Piece(run) }) as u64;
                return self.chores.push_back(Chore::Pull { peer: index, into, grant: offer.grant(), cookie });
            }
            // An offer dies with the connection that it came on.
            Piece::Offered { .. } => {
                if let Some((run, failure)) = run.zip(peer.last_failure.clone()) {
                    self.lose_member(run, index, &crate::Error::Peer(failure));
                }
            }
        }
        run.into_iter().for_each(|run| self.end_transfer(run));
    }

    /// An offer has been pulled, from here or to here.
    pub(in crate::protocol) fn piece_moved(&mut self, cookie: usize) {
        if let Operation { peer, work: Work::Piece(run) } = self.operations.remove(cookie) {
            self.peers[peer as usize].operations -= 1;
            run.into_iter().for_each(|run| self.end_transfer(run));
        }
    }
}

impl Channel {
    pub fn is_quiet(&self) -> bool {
        self.held.is_empty() && self.landing.is_none()
    }
}

impl Mail {
    pub fn is_awaited(queue: &VecDeque<Self>) -> bool {
        matches!(queue.front(), Some(Self::Awaited(_)))
    }
}

impl Piece {
    fn len(&self) -> usize {
        match self {
            Self::Copied(bytes) => bytes.len(),
            Self::Offered { offer, .. } => offer.message_len(),
        }
    }
}
