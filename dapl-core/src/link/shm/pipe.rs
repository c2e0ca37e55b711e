//! The sending end of a shm connection, and its socket.

#![deny(unsafe_code)]

use std::io::{self, IoSlice};
use std::mem;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::attach::Refusal;
use super::bounce::{BLOCK, BounceBuffers, Lease, Part, ReaderId};
use super::cell::BOUNCED;
use super::memory::{CELLS, DirectionRef, Memory, ProcessMemory};
use super::ring::{Cell, Producer};
use super::segment::Segment;
use crate::link::{Frame, FrameKind, Head, Progress, WHOLE_BODY};
use crate::os::fork::CloseOnFork;
use crate::os::{Net, Socket, is_transient};
use crate::types::Buffer;
use crate::types::buffer::Span;

/// A body is cut in so many parts, within these bounds: short ones start the receiver sooner, long ones cost less.
const PARTS: usize = 8;
const MIN_PART: usize = 4 << 10;
const MAX_PART: usize = BLOCK / 4;
/// The unconsumed cells beyond which a connection gets no bounce buffers while they are scarce.
const FAIR_SHARE: usize = 8;

pub(crate) struct ShmPipe {
    pub(super) outbound: DirectionRef,
    producer: Producer<CELLS>,
    pub(super) inbound: DirectionRef,
    pub(super) peer: Arc<Segment<ProcessMemory>>,
    reader: ReaderId,
    /// The peer may read the bounce buffers until it has consumed this many cells.
    leased_until: u64,
    /// How many cells had arrived when a long body last left.
    received_at_last_body: u64,
    /// False once the kernel has refused to read the peer's process.
    may_attach: bool,
    socket: Socket,
    /// Shared segments that the peer has passed, and that nobody has asked for yet.
    passed: Vec<CloseOnFork<OwnedFd>>,
}

impl ShmPipe {
    /// `None` if the peer's own memory is not attached.
    pub fn new(memory: Memory, socket: Socket, bounce: &mut BounceBuffers) -> Option<Self> {
        let Memory { outbound, inbound, peer } = memory;
        Some(Self {
            peer: Arc::new(peer?),
            reader: bounce.add_reader(outbound.clone()),
            outbound,
            producer: Producer::START,
            inbound,
            leased_until: 0,
            received_at_last_body: 0,
            may_attach: true,
            socket,
            passed: Vec::new(),
        })
    }

    /// Writes as much of the frame as there is room for. True once all of it is written.
    #[inline(always)]
    pub fn write(&mut self, bounce: &mut BounceBuffers, frame: &Frame, body: &Buffer, progress: &mut Progress) -> bool {
        if body.len() <= WHOLE_BODY {
            self.write_cell(frame, body)
        } else {
            self.write_parts(bounce, frame, body, progress)
        }
    }

    /// The short path: writes a message if it takes one cell, and there is room at once. False if nothing was written.
    #[inline(always)]
    pub fn try_write_message(&mut self, bounce: &mut Option<BounceBuffers>, head: Head, body: &Buffer) -> bool {
        if body.is_one_run_of_at_most(WHOLE_BODY) {
            let frame = Frame { kind: FrameKind::Message, head };
            return self.producer.is_known_to_have_room() && self.write_cell(&frame, body);
        }
        let Some(body) = body.as_span() else { return false };
        // Passed one by one, the words stay in registers.
        let [first, second, third] = head;
        self.try_write_bounced(bounce, first, second, third, body)
    }

    #[inline(never)]
    fn try_write_bounced(
        &mut self,
        bounce: &mut Option<BounceBuffers>,
        first: u64,
        second: u64,
        third: u64,
        body: Span<'_>,
    ) -> bool {
        let Some(bounce) = bounce else { return false };
        let frame = Frame { kind: FrameKind::Message, head: [first, second, third] };
        let is_written = body.len <= MIN_PART
            && !bounce.is_tight()
            && self.producer.has_room(&self.outbound.ring)
            && self.write_bounced_part(bounce, &frame, body.len, Part::Run(body));
        if is_written {
            self.prepare_next(bounce, body.len);
        }
        is_written
    }

    /// Writes a frame with a body of at most `WHOLE_BODY` bytes, if there is room.
    #[inline(always)]
    fn write_cell(&mut self, frame: &Frame, body: &Buffer) -> bool {
        let has_room = self.producer.has_room(&self.outbound.ring);
        if has_room {
            self.publish(
                frame.control(body.len()),
                frame,
                #[inline(always)]
                |cell| cell.set_inline_part(body, 0),
            );
        }
        has_room
    }

    #[inline(never)]
    fn write_parts(
        &mut self,
        bounce: &mut BounceBuffers,
        frame: &Frame,
        body: &Buffer,
        progress: &mut Progress,
    ) -> bool {
        let part_len = (body.len() / PARTS).next_power_of_two().clamp(MIN_PART, MAX_PART);
        while progress.offset < body.len() {
            let share = if bounce.is_tight() { FAIR_SHARE } else { CELLS };
            if !self.producer.is_under(&self.outbound.ring, share) {
                return false;
            }
            let len = part_len.min(body.len() - progress.offset);
            if self.write_bounced_part(bounce, frame, body.len(), Part::Of { body, from: progress.offset, len }) {
                progress.offset += len;
            } else if self.producer.is_under(&self.outbound.ring, 1) {
                // Other peers hold all the buffers, and may be stopped. This one still gets on, a cell at a time.
                self.publish(frame.control(body.len()), frame, |cell| cell.set_inline_part(body, progress.offset));
                progress.offset += WHOLE_BODY;
            } else {
                return false;
            }
            progress.begun = true;
        }
        self.prepare_next(bounce, body.len());
        true
    }

    /// Sends a part of a body of `body_len` bytes, unless all bounce buffers are leased. The ring must have room.
    #[inline(always)]
    fn write_bounced_part(
        &mut self,
        bounce: &mut BounceBuffers,
        frame: &Frame,
        body_len: usize,
        part: Part<'_>,
    ) -> bool {
        self.outbound.ring.claim_next_cell();
        let lease = Lease { reader: self.reader, cells: self.producer.produced() + 1 };
        let Some(offset) = bounce.store(part, lease) else { return false };
        self.leased_until = lease.cells;
        self.publish(frame.control(body_len) | BOUNCED, frame, |cell| cell.set_bounced_part(offset, part.len()));
        true
    }

    #[inline(always)]
    fn prepare_next(&mut self, bounce: &mut BounceBuffers, len: usize) {
        let received = self.inbound.ring.consumed();
        let take_turns = mem::replace(&mut self.received_at_last_body, received) != received;
        bounce.prepare_next(len, self.reader, take_turns);
    }

    #[inline(always)]
    fn publish(&mut self, control: u64, frame: &Frame, set_part: impl FnOnce(&Cell)) {
        let direction = &*self.outbound;
        self.producer.publish(
            &direction.ring,
            control,
            #[inline(always)]
            |cell| {
                set_part(cell);
                cell.set_head(&frame.head);
            },
        );
        if let Some(bit) = direction.on_arrival().get() {
            self.ring_doorbell(bit);
        }
    }

    /// The address at which the peer may read a granted buffer by cross-memory attach, if it may.
    pub fn expose(&self, granted: &Buffer) -> Option<u64> {
        let start = granted.contiguous()?;
        self.outbound.attach_key.show().then(|| start.expose_provenance() as u64)
    }

    /// Makes the peer's reads of exposed buffers fail, also those under way.
    pub fn withdraw_exposed(&self) {
        self.outbound.attach_key.withdraw();
    }

    /// Fills `destination` from a buffer that the peer has exposed. If it cannot, the contents are unspecified.
    pub fn try_read_exposed(&mut self, address: u64, destination: &mut Buffer) -> bool {
        if !self.may_attach {
            return false;
        }
        let pid = self.socket.peer_pid().ok_or(Refusal::Forbidden);
        let outcome = pid.and_then(|pid| self.inbound.attach_key.read(pid, address, destination));
        self.may_attach = !matches!(outcome, Err(Refusal::Forbidden));
        outcome.is_ok()
    }

    /// Tells the peer that cells were consumed, if it has asked.
    pub fn report_room(&self) {
        if let Some(bit) = self.inbound.on_room().get() {
            self.ring_doorbell(bit);
        }
    }

    #[cold]
    #[inline(never)]
    fn ring_doorbell(&self, bit: u64) {
        if self.peer.doorbell.ring(bit) {
            // A full socket will wake the peer anyway, and a dead one is noticed by reading.
            let _ = self.socket.write(&[0]);
        }
    }

    /// Asks the peer to ring `bit` when it makes room, or with 0, no longer. True if that is a change.
    pub fn ask_for_room(&self, bit: u64) -> bool {
        self.outbound.on_room().set(bit)
    }

    /// Reads wake-ups off the socket, and says whether the peer has closed it.
    pub fn peer_has_closed(&mut self) -> bool {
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

    /// Shows the peer the end of the connection, though the pipe must stay until it [can be dropped](Self::try_retire).
    pub(super) fn hang_up(&mut self, net: &mut Net) {
        // A socket that stays watched only causes false alarms.
        let _ = net.watch(&mut self.socket, None);
        self.socket.finish();
    }

    /// Ends the peer's leases if it can no longer copy from the bounce buffers. True if so.
    pub(super) fn try_retire(&mut self, bounce: &mut BounceBuffers) -> bool {
        let is_unused = self.outbound.ring.consumed() >= self.leased_until || self.peer_has_closed();
        if is_unused {
            bounce.remove_reader(self.reader);
        }
        is_unused
    }

    /// Lets `edit` change each cell that the peer has yet to read and, if there are any, the ring's counters.
    #[cfg(feature = "sim")]
    pub fn tamper(&self, mut edit: impl FnMut(&[std::sync::atomic::AtomicU64])) {
        let (ring, produced) = (&self.outbound.ring, self.producer.produced());
        let unread = ring.consumed().max(produced.saturating_sub(CELLS as u64))..produced;
        if !unread.is_empty() {
            unread.for_each(|count| edit(&ring.cell(count).0));
            edit(self.outbound.counters());
        }
    }
}
