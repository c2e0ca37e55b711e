//! Frames over a pair of rings.
//!
//! A cell holds a frame's lead and head, then either 32 bytes of body or the place of a part of it in the sender's
//! pool. A long body takes many cells, so the receiver copies one part out while the sender copies the next in.

use std::io::IoSlice;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{io, mem};

use super::pool::{BLOCK, Hub, Pool, ReaderId};
use super::prefetch;
use super::ring::{Apart, Cell, Cursor, LAP_MASK, Producer, Ring, fill};
use super::segment::{Segment, Shared};
use crate::link::{End, Frame, FrameSink, Head, Progress, WHOLE_BODY};
use crate::os::fork::CloseOnFork;
use crate::os::{Net, Socket, is_transient};
use crate::types::Buffer;
use crate::types::buffer::Span;

/// With its counters, a direction fills 8 KiB.
const CELLS: usize = 124;
/// Set in the lead of a cell whose part lies in the pool.
const POOLED: u64 = 0x80;
/// A body is cut in so many parts, within these bounds: short ones start the receiver sooner, long ones cost less.
const PARTS: usize = 8;
const MIN_PART: usize = 4 << 10;
const MAX_PART: usize = BLOCK / 4;
/// The cells in flight beyond which a connection takes nothing from a tight pool.
const FAIR_SHARE: usize = 8;
/// The most cells that one pass takes from a ring.
const BATCH: usize = 32;

#[repr(C)]
struct Direction {
    ring: Ring<CELLS>,
    wishes: Apart<Wishes>,
}

/// The bit by which each side wants to be summoned, or 0 while it polls.
#[repr(C)]
struct Wishes {
    on_arrival: AtomicU64,
    on_room: AtomicU64,
}

// SAFETY: nothing but atomics.
unsafe impl Shared for [Direction; 2] {}

/// A pair's memory, as one side sees it.
#[derive(Clone)]
pub(super) struct Outlet {
    outbound: NonNull<Direction>,
    inbound: NonNull<Direction>,
    _memory: Arc<Segment<[Direction; 2]>>,
}

// SAFETY: it points to atomics, which it keeps mapped.
unsafe impl Send for Outlet {}

impl Outlet {
    /// For the side that writes direction `side`.
    fn new(memory: Segment<[Direction; 2]>, side: bool) -> Self {
        let [outbound, inbound] = [side, !side].map(|side| NonNull::from(&memory[usize::from(side)]));
        Self { outbound, inbound, _memory: Arc::new(memory) }
    }

    #[inline(always)]
    fn outbound(&self) -> &Direction {
        // SAFETY: the memory is mapped for as long as `self` lives.
        unsafe { self.outbound.as_ref() }
    }

    #[inline(always)]
    fn inbound(&self) -> &Direction {
        // SAFETY: as above.
        unsafe { self.inbound.as_ref() }
    }

    pub fn consumed(&self) -> u64 {
        self.outbound().ring.consumed()
    }
}

/// The memory of a connection, gathered during its handshake. The requester makes the rings.
pub(crate) struct Memory {
    outlet: Outlet,
    peer_hub: Option<Segment<Hub>>,
}

impl Memory {
    /// New rings, and their descriptor.
    pub fn create() -> io::Result<(Self, CloseOnFork<OwnedFd>)> {
        let (directions, file) = Segment::create()?;
        Ok((Self { outlet: Outlet::new(directions, false), peer_hub: None }, file))
    }

    pub fn attach(rings: &CloseOnFork<OwnedFd>) -> io::Result<Self> {
        Ok(Self { outlet: Outlet::new(Segment::attach(rings)?, true), peer_hub: None })
    }

    pub fn attach_hub(&mut self, hub: &CloseOnFork<OwnedFd>) -> io::Result<()> {
        self.peer_hub = Some(Segment::attach(hub)?);
        Ok(())
    }
}

/// Tells whether a ring has an arrival, by one load. It is out of date once its pipe has received.
#[derive(Clone, Copy)]
pub(crate) struct Lookout {
    word: NonNull<AtomicU64>,
    lap: u64,
}

// SAFETY: it points to an atomic.
unsafe impl Send for Lookout {}

impl Lookout {
    /// # Safety
    /// Its pipe is alive.
    #[inline(always)]
    pub unsafe fn sees_arrival(self) -> bool {
        // SAFETY: the pipe keeps the ring mapped.
        unsafe { self.word.as_ref() }.load(Relaxed) & LAP_MASK == self.lap
    }

    #[inline(always)]
    pub fn prefetch(self) {
        prefetch::to_read(self.word.as_ptr());
    }
}

pub(crate) struct ShmPipe {
    outlet: Outlet,
    producer: Producer<CELLS>,
    consumer: Cursor<CELLS>,
    peer_hub: Segment<Hub>,
    reader: ReaderId,
    /// The peer may read the pool until it has consumed this many cells.
    leased_until: u64,
    /// How many cells had arrived when a long body last left.
    taken_at_last_body: u64,
    /// Whether anything has arrived since this was last cleared.
    pub heard: bool,
    socket: Socket,
    /// Shared segments that the peer has passed, and that nobody has asked for yet.
    passed: Vec<CloseOnFork<OwnedFd>>,
}

impl ShmPipe {
    /// `None` if the peer's hub is not attached.
    pub fn new(memory: Memory, socket: Socket, pool: &mut Pool) -> Option<Self> {
        let Memory { outlet, peer_hub } = memory;
        let (peer_hub, reader) = (peer_hub?, pool.add_reader(outlet.clone()));
        let (producer, consumer) = (Producer::START, Cursor::START);
        Some(Self {
            outlet,
            producer,
            consumer,
            peer_hub,
            reader,
            leased_until: 0,
            taken_at_last_body: 0,
            heard: true,
            socket,
            passed: Vec::new(),
        })
    }

    #[inline(always)]
    pub fn write(&mut self, pool: &mut Option<Pool>, frame: &Frame, body: &Buffer, progress: &mut Progress) -> bool {
        if body.len() > WHOLE_BODY {
            return self.write_parts(pool, frame, body, progress);
        }
        self.write_cell(frame, body)
    }

    /// Writes a frame with a body of at most `WHOLE_BODY` bytes, if there is room.
    #[inline(always)]
    pub fn write_cell(&mut self, frame: &Frame, body: &Buffer) -> bool {
        let room = self.producer.has_room(&self.outlet.outbound().ring);
        if room {
            self.publish(frame.lead(body.len()), frame, Part::Inline(body, 0));
        }
        room
    }

    #[inline(never)]
    fn write_parts(&mut self, pool: &mut Option<Pool>, frame: &Frame, body: &Buffer, progress: &mut Progress) -> bool {
        let lead = frame.lead(body.len());
        let part = (body.len() / PARTS).next_power_of_two().clamp(MIN_PART, MAX_PART);
        while progress.offset < body.len() {
            let ring = &self.outlet.outbound().ring;
            let share = if pool.as_ref().is_some_and(Pool::is_tight) { FAIR_SHARE } else { CELLS };
            if !self.producer.is_under(ring, share) {
                return false;
            }
            let len = part.min(body.len() - progress.offset);
            let cells = self.producer.produced() + 1;
            if let Some((offset, place)) = pool.as_mut().and_then(|pool| pool.lease(len, self.reader, cells)) {
                // SAFETY: the lease is `len` bytes that no reader needs any more.
                unsafe { body.gather(progress.offset, place, len) };
                self.leased_until = cells;
                self.publish(lead | POOLED, frame, Part::Pooled(offset, len));
                progress.offset += len;
            } else if self.producer.is_under(ring, 1) {
                // Other peers hold the whole pool, and may be stopped. This one still gets on.
                self.publish(lead, frame, Part::Inline(body, progress.offset));
                progress.offset += WHOLE_BODY;
            } else {
                return false;
            }
            progress.begun = true;
        }
        if let Some(pool) = pool {
            let is_conversation =
                mem::replace(&mut self.taken_at_last_body, self.consumer.count()) != self.consumer.count();
            if pool.repeats(self.reader) && is_conversation {
                pool.prepare_apart_for(body.len())
            } else {
                pool.prepare_for(body.len())
            }
        }
        true
    }

    #[inline(always)]
    fn publish(&mut self, lead: u64, frame: &Frame, part: Part<'_>) {
        let (direction, [a, b, c]) = (self.outlet.outbound(), frame.head);
        let cell = self.producer.vacant(&direction.ring);
        match part {
            // SAFETY: the cell's second half is `WHOLE_BODY` bytes, which the consumer has finished with.
            Part::Inline(body, offset) => unsafe { body.gather(offset, inline_part(cell), WHOLE_BODY) },
            Part::Pooled(offset, len) => fill(&cell[4..6], [offset as u64, len as u64]),
        }
        fill(&cell[1..4], [a, b, c]);
        self.producer.publish(&direction.ring, lead);
        // No fence: a peer that parks at this very moment looks again shortly.
        let bit = direction.wishes.0.on_arrival.load(Relaxed);
        if bit != 0 {
            self.summon(bit);
        }
    }

    #[cold]
    fn summon(&self, bit: u64) {
        if self.peer_hub.summon(bit) {
            // A full socket will wake the peer anyway, and a dead one is noticed by reading.
            let _ = self.socket.write(&[0]);
        }
    }

    #[inline(always)]
    pub fn has_arrivals(&self) -> bool {
        self.consumer.peek(&self.outlet.inbound().ring).is_some()
    }

    #[inline(always)]
    pub fn lookout(&self) -> Lookout {
        let (word, lap) = self.consumer.next(&self.outlet.inbound().ring);
        Lookout { word: NonNull::from(word).cast(), lap }
    }

    /// Takes a batch of cells, or if not `greedy`, one frame's. True if there were any.
    #[inline(always)]
    pub fn receive(&mut self, sink: &mut impl FrameSink, greedy: bool) -> Result<bool, End> {
        let mut taken = 0;
        while let Some((lead, cell)) = self.consumer.peek(&self.outlet.inbound().ring) {
            if taken > 0 {
                self.consumer.read_ahead(&self.outlet.inbound().ring);
            }
            if lead & POOLED == 0 && Frame::is_short_message(lead) && sink.missing() == 0 {
                // SAFETY: the cell holds so many bytes.
                sink.message(&head(cell), unsafe { Span::new(inline_part(cell), Frame::body_len(lead)) })?;
            } else {
                self.take_part(sink, lead, cell)?;
            }
            self.consumer.advance();
            self.consumer.release(&self.outlet.inbound().ring);
            taken += 1;
            if taken == BATCH || !(greedy || sink.missing() > 0) {
                break;
            }
        }
        if taken > 0 {
            self.heard = true;
            let bit = self.outlet.inbound().wishes.0.on_room.load(Relaxed);
            if bit != 0 {
                self.summon(bit);
            }
        }
        Ok(taken > 0)
    }

    #[inline(never)]
    fn take_part(&self, sink: &mut impl FrameSink, lead: u64, cell: &Cell) -> Result<(), End> {
        let missing = sink.missing();
        let part = if lead & POOLED == 0 {
            let len = if missing == 0 { Frame::body_len(lead) } else { missing };
            // SAFETY: the cell holds so many bytes.
            unsafe { Span::new(inline_part(cell), len.min(WHOLE_BODY)) }
        } else {
            let part = self.peer_hub.span(cell[4].load(Relaxed), cell[5].load(Relaxed));
            let part = part.ok_or_else(|| End::malformed("a place outside its pool"))?;
            // Handlers rely on a short body being whole.
            if missing == 0 && part.len < Frame::body_len(lead).min(WHOLE_BODY) {
                return Err(End::malformed("too short a first part"));
            }
            part
        };
        if missing == 0 { sink.begin(lead, &head(cell), part) } else { sink.extend(part) }
    }

    /// Reads the wake-ups off the socket. If the peer has closed it, takes what the ring still holds, and ends.
    pub fn check_socket(&mut self, sink: &mut impl FrameSink) -> Result<bool, End> {
        if !self.peer_has_closed() {
            return Ok(false);
        }
        for _ in 0..CELLS.div_ceil(BATCH) {
            self.receive(sink, true)?;
        }
        Err(End::vanished())
    }

    fn peer_has_closed(&mut self) -> bool {
        self.read_socket().map_or_else(|error| !is_transient(&error), |len| len == 0)
    }

    fn read_socket(&mut self) -> io::Result<usize> {
        self.socket.read_with(&mut [0; 256], &mut self.passed)
    }

    /// Passes a descriptor, on a byte that the peer takes for a wake-up.
    pub fn pass(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        self.socket.write_with(&[IoSlice::new(&[0])], &[file]).map(drop)
    }

    /// The passed descriptor that `is_it`.
    pub fn take_passed(&mut self, is_it: impl FnMut(&CloseOnFork<OwnedFd>) -> bool) -> Option<CloseOnFork<OwnedFd>> {
        while self.read_socket().is_ok_and(|len| len > 0) {}
        self.passed.iter().position(is_it).map(|index| self.passed.swap_remove(index))
    }

    /// The cells that the peer has yet to read and, if there are any, the ring's counters.
    #[cfg(feature = "sim")]
    pub fn unread_words(&self) -> impl Iterator<Item = &[AtomicU64]> {
        // SAFETY: a direction is mapped memory that is only ever used as atomics.
        let words = unsafe { self.outlet.outbound.cast::<[AtomicU64; size_of::<Direction>() / 8]>().as_ref() };
        let (cells, counters) = words.split_at(8 * CELLS);
        let produced = self.producer.produced();
        let unread = self.outlet.consumed().max(produced.saturating_sub(CELLS as u64))..produced;
        let counters = (!unread.is_empty()).then_some(counters);
        unread.map(|count| &cells[count as usize % CELLS * 8..][..8]).chain(counters)
    }

    /// Asks to be summoned by `bit` when something arrives, or with 0, no longer.
    pub fn summon_on_arrival(&self, bit: u64) {
        self.outlet.inbound().wishes.0.on_arrival.store(bit, SeqCst);
    }

    /// Asks to be summoned by `bit` when the peer makes room, or with 0, no longer. True if that is a change.
    pub fn summon_on_room(&self, bit: u64) -> bool {
        self.outlet.outbound().wishes.0.on_room.swap(bit, SeqCst) != bit
    }

    /// Shows the peer the end of the connection, though the pipe may have to stay until [`is_spent`](Self::is_spent).
    pub fn hang_up(&mut self, net: &mut Net) {
        // A socket that stays watched only causes false alarms.
        let _ = net.watch(&mut self.socket, None);
        self.socket.finish();
    }

    /// Whether the peer can no longer copy from the pool, in which case its leases end.
    pub fn is_spent(&mut self, pool: &mut Pool) -> bool {
        let spent = self.outlet.consumed() >= self.leased_until || self.peer_has_closed();
        if spent {
            pool.remove_reader(self.reader);
        }
        spent
    }
}

/// What the second half of a cell holds.
enum Part<'a> {
    /// The bytes of a body from this offset on.
    Inline(&'a Buffer, usize),
    /// An offset and a length in the pool.
    Pooled(usize, usize),
}

#[inline(always)]
fn inline_part(cell: &Cell) -> *mut u8 {
    cell[4..].as_ptr().cast_mut().cast()
}

#[inline(always)]
fn head(cell: &Cell) -> Head {
    [cell[1].load(Relaxed), cell[2].load(Relaxed), cell[3].load(Relaxed)]
}

#[cfg(all(test, not(loom)))]
#[test]
fn a_pair_shares_16_kib() {
    assert_eq!(size_of::<[Direction; 2]>(), 16 << 10);
}
