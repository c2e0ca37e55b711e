//! The receiving end of a shm connection. Everything in a cell is the peer's word, and is checked before use.

#![deny(unsafe_code)]

use std::mem;
use std::time::Instant;

use super::bounce::PREFETCH;
use super::cell::BOUNCED;
use super::memory::{BounceMemory, CELLS, DirectionRef};
use super::pipe::ShmPipe;
use super::pools::PoolId;
use super::prefetch;
use super::ring::{Cell, Consumer};
use super::segment::Mapped;
use super::stores::Judge;
use crate::link::qp::{MessageSink, Taken, WholeBody};
use crate::link::{End, Frame, FrameSink, Head, WHOLE_BODY};
use crate::types::EpId;
use crate::types::buffer::Span;

/// The most cells that one pass takes from a ring, so that no peer starves the others.
const BATCH: usize = 32;

pub(crate) struct RingReceiver {
    inbound: DirectionRef,
    consumer: Consumer,
    outbound: DirectionRef,
    peer: Mapped<BounceMemory>,
    pub ep: EpId,
    context: u64,
    /// Whether the last look found a cell. If not, a pass stops after one frame: looking at the cell after a lone
    /// message costs as much as the message did, and should wait until the caller has it.
    is_streaming: bool,
    /// Whether its peer rings a doorbell of its own, which shows only on its socket.
    pub(super) has_private_doorbell: bool,
    /// Whether the next cell continues a body.
    is_in_body: bool,
    /// The cells consumed by the last call of [`take_was_active`](Self::take_was_active).
    consumed_at_sweep: u64,
    judge: Judge,
}

impl RingReceiver {
    pub(super) fn new(pipe: &ShmPipe, ep: EpId, context: u64) -> Self {
        Self {
            inbound: pipe.inbound.clone(),
            consumer: Consumer::default(),
            outbound: pipe.outbound.clone(),
            peer: pipe.peer.bounce.clone(),
            ep,
            context,
            is_streaming: true,
            has_private_doorbell: pipe.pool != PoolId::Common,
            is_in_body: false,
            consumed_at_sweep: u64::MAX,
            judge: Judge::default(),
        }
    }

    /// Whether a cell has arrived.
    #[inline(always)]
    pub(super) fn look(&mut self) -> bool {
        let has_arrivals = self.has_arrivals();
        if !has_arrivals {
            self.is_streaming = false;
        }
        has_arrivals
    }

    /// The short path: hands whole messages straight to the handler, for as long as it takes them so.
    ///
    /// False if the connection's queue pair has the rest to do, by [`receive`](Self::receive).
    #[inline(always)]
    pub fn deliver(&mut self, handler: &mut impl MessageSink) -> bool {
        if self.is_in_body {
            return false;
        }
        let ring = &self.inbound.ring;
        let last = self.consumer.consumed() + if self.is_streaming { BATCH as u64 } else { 1 };
        while let Some((control, cell)) = self.consumer.peek(ring) {
            let taken = match Frame::message_len(control, WHOLE_BODY) {
                Some(len) => handler.try_arrived(self.context, &cell.head(), WholeBody(cell.inline_part(len))),
                None => self.deliver_bounced(control, cell, handler),
            };
            if taken == Taken::No {
                return false;
            }
            self.consumer.release(ring);
            if taken == Taken::Last || self.consumer.consumed() == last {
                self.prepare_for_answer();
                break;
            }
            self.consumer.read_ahead(ring);
        }
        self.is_streaming = true;
        true
    }

    #[inline(never)]
    fn deliver_bounced(&self, control: u64, cell: &Cell, handler: &mut impl MessageSink) -> Taken {
        match bounced_message(&self.peer, control, cell) {
            Some(body) => handler.try_arrived(self.context, &cell.head(), body),
            None => Taken::No,
        }
    }

    /// Offers the next cell to `take`, if it is a whole message, and says whether that took it. `None` if there is none.
    #[inline(always)]
    pub fn offer(&mut self, mut take: impl FnMut(u64, &Head, WholeBody<'_>) -> bool) -> Option<bool> {
        let ring = &self.inbound.ring;
        let (control, cell) = self.consumer.peek(ring)?;
        if self.is_in_body {
            return Some(false);
        }
        let is_taken = match Frame::message_len(control, WHOLE_BODY) {
            Some(len) => take(self.context, &cell.head(), WholeBody(cell.inline_part(len))),
            None => match bounced_message(&self.peer, control, cell) {
                Some(body) => take(self.context, &cell.head(), body),
                None => false,
            },
        };
        if is_taken {
            self.consumer.release(ring);
            self.prepare_for_answer();
        }
        Some(is_taken)
    }

    /// The caller is about to get a message, and is likely to answer it and then to wait for the next.
    #[inline(always)]
    fn prepare_for_answer(&self) {
        self.outbound.ring.claim_next_cell();
        self.consumer.prefetch(&self.inbound.ring);
    }

    /// Whether the peer has asked to be told when cells are consumed.
    #[inline(always)]
    pub fn owes_room_report(&self) -> bool {
        self.inbound.on_room().get().is_some()
    }

    /// Gives `sink` one frame, or a batch of cells if they keep coming.
    pub fn receive(&mut self, sink: &mut impl FrameSink) -> Result<(), End> {
        let is_streaming = mem::replace(&mut self.is_streaming, true);
        for taken in 0..BATCH {
            let ring = &self.inbound.ring;
            let Some((control, cell)) = self.consumer.peek(ring) else { break };
            if Consumer::says_grown(control) {
                self.consumer.follow_growth(&mut self.inbound.ring);
                continue;
            }
            if taken > 0 {
                self.consumer.read_ahead(ring);
            }
            let trial = cell.trial().filter(|_| control & BOUNCED != 0).map(|stores| (stores, Instant::now()));
            take_part(&self.peer, control, cell, sink)?;
            if let Some(wish) = trial.and_then(|(stores, start)| self.judge.time(stores, start.elapsed())) {
                tracing::debug!("a shm peer's long bodies are best read after {wish:?} stores");
                self.inbound.wish.set(wish);
            }
            self.consumer.release(ring);
            self.is_in_body = sink.missing() > 0;
            if !is_streaming && !self.is_in_body {
                self.prepare_for_answer();
                break;
            }
        }
        Ok(())
    }

    /// Gives `sink` all that a peer who has closed can have left in the ring.
    pub fn drain(&mut self, sink: &mut impl FrameSink) -> Result<(), End> {
        self.is_streaming = true;
        (0..CELLS.div_ceil(BATCH)).try_for_each(|_| self.receive(sink))
    }

    #[inline(always)]
    pub(super) fn has_arrivals(&self) -> bool {
        self.consumer.peek(&self.inbound.ring).is_some()
    }

    /// Whether anything has arrived since this was last asked.
    pub(super) fn take_was_active(&mut self) -> bool {
        mem::replace(&mut self.consumed_at_sweep, self.consumer.consumed()) != self.consumer.consumed()
    }

    /// Asks the peer to ring `bit` when it sends, or with 0, no longer.
    pub(super) fn ask_for_arrivals(&self, bit: u64) {
        self.inbound.on_arrival().set(bit);
    }
}

/// The body, if the cell is a `Message` with all of it in the bounce buffers.
#[inline(always)]
fn bounced_message<'a>(peer: &'a BounceMemory, control: u64, cell: &Cell) -> Option<WholeBody<'a>> {
    let len = Frame::message_len(control ^ BOUNCED, usize::MAX)?;
    bounced_part(peer, cell).filter(|part| part.len == len).map(WholeBody)
}

#[inline(always)]
fn bounced_part<'a>(peer: &'a BounceMemory, cell: &Cell) -> Option<Span<'a>> {
    let (offset, len) = cell.bounced_part();
    // The first lines travel while the frame is being matched.
    prefetch::lines(peer.bounce_address(offset as usize), (len as usize).min(PREFETCH), prefetch::to_read);
    peer.bounce_span(offset, len)
}

#[inline(always)]
fn take_part(peer: &BounceMemory, control: u64, cell: &Cell, sink: &mut impl FrameSink) -> Result<(), End> {
    let missing = sink.missing();
    let body_len = Frame::body_len(control);
    let part = if control & BOUNCED == 0 {
        cell.inline_part(if missing == 0 { body_len } else { missing })
    } else {
        bounced_part(peer, cell).ok_or_else(|| End::malformed("a place outside its bounce buffers"))?
    };
    if missing > 0 {
        return sink.extend(part);
    }
    // Handlers rely on a short body being whole.
    if part.len < body_len.min(WHOLE_BODY) {
        return Err(End::malformed("too short a first part"));
    }
    sink.begin(control & !BOUNCED, &cell.head(), part)
}
