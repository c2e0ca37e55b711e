//! The receiving end of a shm connection. Everything in a cell is the peer's word, and is checked before use.

#![deny(unsafe_code)]

use std::mem;
use std::sync::Arc;

use super::bounce::PREFETCH;
use super::cell::BOUNCED;
use super::memory::{CELLS, DirectionRef, ProcessMemory};
use super::pipe::ShmPipe;
use super::prefetch;
use super::ring::{Cell, Consumer};
use super::segment::Segment;
use crate::link::qp::{Loan, MessageSink};
use crate::link::{End, Frame, FrameSink, WHOLE_BODY};
use crate::types::EpId;
use crate::types::buffer::Span;

/// The most cells that one pass takes from a ring, so that no peer starves the others.
const BATCH: usize = 32;

pub(crate) struct RingReceiver {
    inbound: DirectionRef,
    consumer: Consumer,
    peer: Arc<Segment<ProcessMemory>>,
    pub ep: EpId,
    context: u64,
    /// Whether the last look found a cell. If not, a pass stops after one frame: looking at the cell after a lone
    /// message costs as much as the message did, and should wait until the caller has it.
    is_streaming: bool,
    /// Whether the next cell continues a body.
    is_in_body: bool,
    /// The cells consumed by the last call of [`take_was_active`](Self::take_was_active).
    consumed_at_sweep: u64,
}

/// What the short path did with a ring.
pub(super) enum Arrivals {
    None,
    Delivered,
    /// The rest is for the connection's queue pair, which calls [`RingReceiver::receive`].
    Unfinished,
}

impl RingReceiver {
    pub(super) fn new(pipe: &ShmPipe, ep: EpId, context: u64) -> Self {
        Self {
            inbound: pipe.inbound.clone(),
            consumer: Consumer::default(),
            peer: Arc::clone(&pipe.peer),
            ep,
            context,
            is_streaming: true,
            is_in_body: false,
            consumed_at_sweep: u64::MAX,
        }
    }

    /// The short path: hands whole messages straight to the handler, for as long as it takes them so.
    #[inline(always)]
    pub(super) fn deliver(&mut self, handler: &mut impl MessageSink) -> Arrivals {
        let direction = &*self.inbound;
        let Some(mut next) = self.consumer.peek(&direction.ring) else {
            self.is_streaming = false;
            return Arrivals::None;
        };
        if self.is_in_body {
            return Arrivals::Unfinished;
        }
        let mut left = if self.is_streaming { BATCH } else { 1 };
        loop {
            let (control, cell) = next;
            let Some(body) = whole_message(&self.peer, control, cell) else { return Arrivals::Unfinished };
            if !handler.try_arrived(self.context, &cell.head(), &Loan::new(body, body.len)) {
                return Arrivals::Unfinished;
            }
            self.consumer.release(&direction.ring);
            left -= 1;
            if left == 0 {
                self.consumer.prefetch(&direction.ring);
                break;
            }
            let Some(following) = self.consumer.peek(&direction.ring) else { break };
            self.consumer.read_ahead(&direction.ring);
            next = following;
        }
        self.is_streaming = true;
        if direction.on_room().get().is_some() { Arrivals::Unfinished } else { Arrivals::Delivered }
    }

    /// Gives `sink` one frame, or a batch of cells if they keep coming.
    pub fn receive(&mut self, sink: &mut impl FrameSink) -> Result<(), End> {
        let is_streaming = mem::replace(&mut self.is_streaming, true);
        let ring = &self.inbound.ring;
        for taken in 0..BATCH {
            let Some((control, cell)) = self.consumer.peek(ring) else { break };
            if taken > 0 {
                self.consumer.read_ahead(ring);
            }
            take_part(&self.peer, control, cell, sink)?;
            self.consumer.release(ring);
            self.is_in_body = sink.missing() > 0;
            if !is_streaming && !self.is_in_body {
                self.consumer.prefetch(ring);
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

/// The body, if the cell begins a `Message` and has all of it.
#[inline(always)]
fn whole_message<'a>(peer: &'a Segment<ProcessMemory>, control: u64, cell: &'a Cell) -> Option<Span<'a>> {
    if let Some(len) = Frame::message_len(control, WHOLE_BODY) {
        return Some(cell.inline_part(len));
    }
    let len = Frame::message_len(control ^ BOUNCED, usize::MAX)?;
    bounced_part(peer, cell).filter(|part| part.len == len)
}

#[inline(always)]
fn bounced_part<'a>(peer: &'a ProcessMemory, cell: &Cell) -> Option<Span<'a>> {
    let (offset, len) = cell.bounced_part();
    // The first lines travel while the frame is being matched.
    prefetch::lines(peer.bounce_address(offset as usize), (len as usize).min(PREFETCH), prefetch::to_read);
    peer.bounce_span(offset, len)
}

#[inline(always)]
fn take_part(peer: &ProcessMemory, control: u64, cell: &Cell, sink: &mut impl FrameSink) -> Result<(), End> {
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
