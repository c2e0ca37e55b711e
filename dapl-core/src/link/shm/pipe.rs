//! Frames over a pair of rings.
//!
//! A cell holds a frame's lead and head, then either 32 bytes of body or the place of a part of it in the sender's
//! pool. A long body takes many cells, so the receiver copies one part out while the sender copies the next in.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use zerocopy::IntoBytes;

use super::pool::{BLOCK, Hub, Pool, ReaderId};
use super::ring::{Apart, Cursor, Producer, Ring};
use super::segment::{Segment, Shared};
use crate::buffer::Buffer;
use crate::link::{End, Frame, FrameSink, Progress, WHOLE_BODY};
use crate::net::fork::Private;
use crate::net::{Net, Socket, is_transient};

/// With its counters, a direction fills 8 KiB.
const CELLS: usize = 124;
/// Set in the lead of a cell whose part lies in the pool.
const POOLED: u64 = 0x80;
/// Parts are a quarter of their body, within these bounds: short ones start the receiver sooner, long ones cost less.
const MIN_PART: usize = 2 << 10;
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

/// A pair's memory, as the side that writes direction `side` sees it.
pub(super) struct Outlet {
    directions: Segment<[Direction; 2]>,
    side: bool,
}

impl Outlet {
    #[inline(always)]
    fn outbound(&self) -> &Direction {
        &self.directions[usize::from(self.side)]
    }

    #[inline(always)]
    fn inbound(&self) -> &Direction {
        &self.directions[usize::from(!self.side)]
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
    pub fn create() -> io::Result<(Self, Private<OwnedFd>)> {
        let (directions, file) = Segment::create()?;
        Ok((Self { outlet: Outlet { directions, side: false }, peer_hub: None }, file))
    }

    pub fn attach(rings: &Private<OwnedFd>) -> io::Result<Self> {
        Ok(Self { outlet: Outlet { directions: Segment::attach(rings)?, side: true }, peer_hub: None })
    }

    pub fn attach_hub(&mut self, hub: &Private<OwnedFd>) -> io::Result<()> {
        self.peer_hub = Some(Segment::attach(hub)?);
        Ok(())
    }
}

pub(crate) struct ShmPipe {
    outlet: Arc<Outlet>,
    producer: Producer<CELLS>,
    consumer: Cursor<CELLS>,
    peer_hub: Segment<Hub>,
    reader: ReaderId,
    /// The peer may read the pool until it has consumed this many cells.
    leased_until: u64,
    /// Whether anything has arrived since this was last cleared.
    pub heard: bool,
    socket: Socket,
}

impl ShmPipe {
    /// `None` if the peer's hub is not attached.
    pub fn new(memory: Memory, socket: Socket, pool: &mut Pool) -> Option<Self> {
        let (outlet, peer_hub) = (Arc::new(memory.outlet), memory.peer_hub?);
        let reader = pool.add_reader(Arc::clone(&outlet));
        let (producer, consumer) = (Producer::START, Cursor::START);
        Some(Self { outlet, producer, consumer, peer_hub, reader, leased_until: 0, heard: true, socket })
    }

    #[inline(always)]
    pub fn write(&mut self, pool: &mut Option<Pool>, frame: &Frame, body: &Buffer, progress: &mut Progress) -> bool {
        if body.len() > WHOLE_BODY {
            return self.write_parts(pool, frame, body, progress);
        }
        let room = self.producer.is_under(&self.outlet.outbound().ring, CELLS);
        if room {
            self.publish(frame.lead(body.len()), frame, inline_part(body, 0));
        }
        room
    }

    #[inline(never)]
    fn write_parts(&mut self, pool: &mut Option<Pool>, frame: &Frame, body: &Buffer, progress: &mut Progress) -> bool {
        let lead = frame.lead(body.len());
        let part = (body.len() / 4).next_power_of_two().clamp(MIN_PART, MAX_PART);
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
                self.publish(lead | POOLED, frame, [offset as u64, len as u64, 0, 0]);
                progress.offset += len;
            } else if self.producer.is_under(ring, 1) {
                // Other peers hold the whole pool, and may be stopped. This one still gets on.
                self.publish(lead, frame, inline_part(body, progress.offset));
                progress.offset += WHOLE_BODY;
            } else {
                return false;
            }
            progress.begun = true;
        }
        true
    }

    #[inline(always)]
    fn publish(&mut self, lead: u64, frame: &Frame, [d, e, f, g]: [u64; 4]) {
        let (direction, [a, b, c]) = (self.outlet.outbound(), frame.head);
        self.producer.push(&direction.ring, &[lead, a, b, c, d, e, f, g]);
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

    /// Takes a batch of cells. True if there were any.
    #[inline]
    pub fn receive(&mut self, sink: &mut impl FrameSink) -> Result<bool, End> {
        let direction = self.outlet.inbound();
        let mut taken = 0;
        while taken < BATCH
            && let Some([lead, a, b, c, inline @ ..]) = self.consumer.peek(&direction.ring)
        {
            let missing = sink.missing();
            let part = if lead & POOLED == 0 {
                let len = if missing == 0 { Frame::body_len(lead) } else { missing };
                inline.as_bytes()[..len.min(WHOLE_BODY)].into()
            } else {
                self.peer_hub.span(inline[0], inline[1]).ok_or_else(|| End::malformed("a place outside its pool"))?
            };
            if missing == 0 { sink.begin(lead, &[a, b, c], part) } else { sink.extend(part) }?;
            self.consumer.advance();
            self.consumer.release(&direction.ring);
            taken += 1;
        }
        if taken > 0 {
            self.heard = true;
            let bit = direction.wishes.0.on_room.load(Relaxed);
            if bit != 0 {
                self.summon(bit);
            }
        }
        Ok(taken > 0)
    }

    /// Reads the wake-ups off the socket. If the peer has closed it, takes what the ring still holds, and ends.
    pub fn check_socket(&mut self, sink: &mut impl FrameSink) -> Result<bool, End> {
        if !self.peer_has_closed() {
            return Ok(false);
        }
        for _ in 0..CELLS.div_ceil(BATCH) {
            self.receive(sink)?;
        }
        Err(End::vanished())
    }

    fn peer_has_closed(&self) -> bool {
        self.socket.read(&mut [0; 256]).map_or_else(|error| !is_transient(&error), |len| len == 0)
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
    pub fn is_spent(&self, pool: &mut Pool) -> bool {
        let spent = self.outlet.consumed() >= self.leased_until || self.peer_has_closed();
        if spent {
            pool.remove_reader(self.reader);
        }
        spent
    }
}

#[inline(always)]
fn inline_part(body: &Buffer, offset: usize) -> [u64; 4] {
    let mut words = [0u64; 4];
    // SAFETY: the words are `WHOLE_BODY` bytes of this frame's own.
    unsafe { body.gather(offset, words.as_mut_ptr().cast(), WHOLE_BODY) };
    words
}

#[cfg(all(test, not(loom)))]
#[test]
fn a_pair_shares_16_kib() {
    assert_eq!(size_of::<[Direction; 2]>(), 16 << 10);
}
