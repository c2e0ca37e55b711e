//! The sending end of a shm connection.

#![deny(unsafe_code)]

use std::io;
use std::mem;
use std::os::fd::BorrowedFd;
use std::thread;
use std::time::Duration;

use super::attach::Refusal;
use super::bounce::{BLOCK, BounceBuffers, Lease, Part, ReaderId};
use super::cell::BOUNCED;
use super::control::Control;
use super::memory::{CELLS, DirectionRef, Memory, ProcessMemory, Rings};
use super::pools::{BouncePools, PoolId};
use super::ring::{Cell, Producer};
use super::segment::File;
use super::split::{Invitation, Puller};
use super::stores::{Stores, TrialSchedule};
use crate::link::{Frame, FrameKind, Head, Progress, WHOLE_BODY};
use crate::os::{Net, Socket};
use crate::types::Buffer;
use crate::types::buffer::Span;

/// The longest part. Shorter ones start the receiver sooner, and that gains less than they cost.
const PART: usize = BLOCK / 4;
/// The parts of a body that takes longer to store: one that is packed as it goes, or has streaming stores.
const SHORT_PART: usize = 4 << 10;
/// The unconsumed cells beyond which a connection gets no bounce buffers while they are scarce.
const FAIR_SHARE: usize = 8;

pub(crate) struct ShmPipe {
    pub(super) outbound: DirectionRef,
    producer: Producer,
    pub(super) inbound: DirectionRef,
    pub(super) peer: ProcessMemory,
    pub(super) pool: PoolId,
    reader: ReaderId,
    /// The peer may read the bounce buffers until it has consumed this many cells.
    leased_until: u64,
    /// How many cells had arrived when a long body last left.
    received_at_last_body: u64,
    /// False for a peer that is not trusted, and once the kernel has refused to read the peer's process.
    may_attach: bool,
    puller: Puller,
    trials: TrialSchedule,
    control: Control,
}

impl ShmPipe {
    /// The pipe of a handshake that is over. `None` if that has not gathered all its memory.
    pub fn over(socket: Socket, memory: Memory, is_trusted: bool, pools: &mut BouncePools) -> Option<Self> {
        let (rings, peer) = (memory.rings?, memory.peer?);
        Some(Self::new(rings, peer, Control::over(socket, is_trusted), pools.add(memory.private), pools))
    }

    pub(super) fn new(
        rings: Rings,
        peer: ProcessMemory,
        control: Control,
        pool: PoolId,
        pools: &mut BouncePools,
    ) -> Self {
        let Rings { outbound, inbound } = rings;
        Self {
            peer,
            pool,
            reader: pools.get(pool).add_reader(outbound.clone()),
            producer: Producer::new(&outbound.ring),
            outbound,
            inbound,
            leased_until: 0,
            received_at_last_body: 0,
            may_attach: control.is_trusted(),
            puller: Puller::default(),
            trials: TrialSchedule::default(),
            control,
        }
    }

    /// Writes as much of the frame as there is room for. True once all of it is written.
    #[inline(always)]
    pub fn write(&mut self, pools: &mut BouncePools, frame: &Frame, body: &Buffer, progress: &mut Progress) -> bool {
        if body.len() <= WHOLE_BODY {
            self.write_cell(frame, body)
        } else {
            self.write_parts(pools.get(self.pool), frame, body, progress)
        }
    }

    /// The short path: writes a message if it takes one cell, and there is room at once. False if nothing was written.
    #[inline(always)]
    pub fn try_write_message(&mut self, pools: &mut Option<BouncePools>, head: Head, body: &Buffer) -> bool {
        if body.is_one_run_of_at_most(WHOLE_BODY) {
            let frame = Frame { kind: FrameKind::Message, head };
            return self.producer.is_known_to_have_room() && self.write_cell(&frame, body);
        }
        let Some(body) = body.as_span() else { return false };
        // Passed one by one, the words stay in registers.
        let [first, second, third] = head;
        self.try_write_bounced(pools, first, second, third, body)
    }

    #[inline(never)]
    fn try_write_bounced(
        &mut self,
        pools: &mut Option<BouncePools>,
        first: u64,
        second: u64,
        third: u64,
        body: Span<'_>,
    ) -> bool {
        let Some(pools) = pools else { return false };
        let bounce = pools.get(self.pool);
        let frame = Frame { kind: FrameKind::Message, head: [first, second, third] };
        let is_written = (body.len <= SHORT_PART || (body.len <= PART && self.outbound.wish.get() == Stores::Cached))
            && !bounce.is_tight()
            && self.producer.has_room(&mut self.outbound.ring)
            && self.write_bounced_part(bounce, &frame, body.len, Part::Run(body), None);
        if is_written {
            self.prepare_next(bounce, body.len);
        }
        is_written
    }

    /// Writes a frame with a body of at most `WHOLE_BODY` bytes, if there is room.
    #[inline(always)]
    fn write_cell(&mut self, frame: &Frame, body: &Buffer) -> bool {
        let has_room = self.producer.has_room(&mut self.outbound.ring);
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
        let wish = self.outbound.wish.get();
        let is_slow = wish == Stores::Streaming || body.contiguous().is_none();
        let part_len = if is_slow { (body.len() / 8).next_power_of_two().clamp(SHORT_PART, PART) } else { PART };
        while progress.offset < body.len() {
            let share = if bounce.is_tight() { FAIR_SHARE } else { CELLS };
            if !self.producer.is_under(&mut self.outbound.ring, share) {
                return false;
            }
            let len = part_len.min(body.len() - progress.offset);
            let trial =
                body.contiguous().and(self.trials.trial(progress.offset / part_len, body.len().div_ceil(part_len)));
            let part = Part::Of { body, from: progress.offset, len, stores: trial.unwrap_or(wish) };
            if self.write_bounced_part(bounce, frame, body.len(), part, trial) {
                progress.offset += len;
            } else if self.producer.is_under(&mut self.outbound.ring, 1) {
                // Other peers hold all the buffers, and may be stopped. This one still gets on, a cell at a time.
                self.publish(frame.control(body.len()), frame, |cell| cell.set_inline_part(body, progress.offset));
                progress.offset += WHOLE_BODY;
            } else {
                return false;
            }
            progress.begun = true;
        }
        self.trials.count_body();
        if wish == Stores::Cached {
            self.prepare_next(bounce, body.len());
        }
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
        trial: Option<Stores>,
    ) -> bool {
        self.outbound.ring.claim_next_cell();
        let lease = Lease { reader: self.reader, cells: self.producer.produced() + 1 };
        let Some(offset) = bounce.store(part, lease) else { return false };
        self.leased_until = lease.cells;
        self.publish(frame.control(body_len) | BOUNCED, frame, |cell| cell.set_bounced_part(offset, part.len(), trial));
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
        let direction = &self.outbound;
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
        let start = granted.contiguous().filter(|_| self.control.is_trusted())?;
        self.outbound.attach_key.show().then(|| start.expose_provenance() as u64)
    }

    /// Afterwards the peer writes to no buffer of this process, and its reads fail, also those under way.
    pub fn withdraw_exposed(&mut self) {
        self.outbound.attach_key.withdraw();
        // This lasts only if the peer was stopped in the few instructions between its claim and its system call.
        while self.puller.is_being_written_to(&self.outbound.claims)
            && !self.peer_has_closed()
            && self.control.peer_pid().is_some_and(|pid| self.inbound.attach_key.is_shown_by(pid))
        {
            thread::sleep(Duration::from_micros(100));
        }
    }

    /// Fills `destination` from a buffer that the peer has exposed. If it cannot, the contents are unspecified.
    ///
    /// With `invite`, which makes the frame that says so, the peer may write some of it.
    pub fn try_read_exposed(
        &mut self,
        address: u64,
        destination: &mut Buffer,
        invite: Option<impl FnOnce(Invitation) -> Frame>,
    ) -> bool {
        if !self.may_attach {
            return false;
        }
        let pid = self.control.peer_pid().ok_or(Refusal::Forbidden);
        let outcome = pid.and_then(|pid| {
            let is_split = invite.is_some_and(|invite| self.invite(destination, invite));
            let len = destination.len();
            let mut read = |part| self.inbound.attach_key.read(pid, address, destination, part);
            if is_split { self.puller.pull(&self.outbound.claims, len, read) } else { read(0..len) }
        });
        self.may_attach = outcome != Err(Refusal::Forbidden);
        outcome.is_ok()
    }

    /// True if `destination` is now open to the peer's claims.
    fn invite(&mut self, destination: &Buffer, frame: impl FnOnce(Invitation) -> Frame) -> bool {
        let invitation = self.expose(destination).and_then(|_| self.puller.invite(&self.outbound.claims, destination));
        // If the ring is full, this side claims all the chunks.
        invitation.map(|invitation| self.write_cell(&frame(invitation), &Buffer::empty())).is_some()
    }

    /// Writes what it can claim of `source`, which it has exposed, to the peer's destination.
    pub fn write_exposed(&self, source: &Buffer, invitation: Invitation) {
        if let Some(pid) = self.expose(source).and_then(|_| self.control.peer_pid()) {
            self.inbound.claims.help(pid, &self.inbound.attach_key, invitation, source);
        }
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
        self.control.ring(&self.peer.doorbell, bit);
    }

    /// Asks the peer to ring `bit` when it makes room, or with 0, no longer. True if that is a change.
    pub fn ask_for_room(&self, bit: u64) -> bool {
        self.outbound.on_room().set(bit)
    }

    /// Whether the peer has closed the connection, or has gone. It takes wake-ups off a socket.
    pub fn peer_has_closed(&mut self) -> bool {
        self.control.peer_has_closed()
    }

    pub fn is_in_host_segment(&self) -> bool {
        matches!(self.control, Control::Host(_))
    }

    /// Whether the peer left the host's segment on purpose, before it had seen this connection.
    pub fn peer_has_left_unaware(&self) -> bool {
        matches!(&self.control, Control::Host(peer) if peer.has_left_unaware())
    }

    /// Passes a segment's descriptor, if the peer is trusted.
    pub fn pass(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        self.control.pass(file)
    }

    /// The passed descriptor that `is_it`.
    pub fn take_passed(&mut self, is_it: impl FnMut(&File) -> bool) -> io::Result<Option<File>> {
        self.control.take_passed(is_it)
    }

    /// Shows the peer the end of the connection, though the pipe must stay until it [can be dropped](Self::try_retire).
    pub(super) fn hang_up(&mut self, net: &mut Net) {
        self.control.hang_up(net);
    }

    /// Ends the peer's leases if it can no longer copy from bounce buffers that others use. True if so.
    pub(super) fn try_retire(&mut self, pools: &mut BouncePools) -> bool {
        if let PoolId::Private(index) = self.pool {
            pools.remove_private(index);
            return true;
        }
        let is_unused = self.outbound.ring.consumed() >= self.leased_until || self.peer_has_closed();
        if is_unused {
            pools.get(self.pool).remove_reader(self.reader);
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
