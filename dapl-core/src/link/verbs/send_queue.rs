//! The send queues of reliable queue pairs: what is in flight, what is signalled, and the doorbell.
//!
//! The device keeps these counts, not the connections, so that any poll frees the room and the slots of them all.
//! A connection hears only of the completions that it has asked for, and of failures.

use std::collections::VecDeque;
use std::{io, ptr};

use rdma_mummy_sys::*;

use super::Device;
use super::budget::MAX_INLINE;
use super::object::{check, zeroed};
use super::psn::packets;
use super::status::describe;

/// Marks the id of a reliable queue pair's work request. Its low half is the request's number, and the queue pair's
/// index follows.
pub(super) const RELIABLE: u64 = 1 << 62;
/// Marks one whose completion goes to its connection.
const REPORTED: u64 = 1 << 61;
/// The most work requests behind one doorbell.
const CHAIN: usize = 16;
/// A full send queue holds at least this many signalled requests, so that it never runs dry.
const SIGNALS_PER_QUEUE: u32 = 3;

/// The number of a work request on its queue pair. It wraps.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Sequence(u32);

impl Sequence {
    #[inline]
    pub fn of(completion: &ibv_wc) -> Self {
        Self(completion.wr_id as u32)
    }

    #[inline]
    pub fn is_after(self, other: Self) -> bool {
        self.since(other).cast_signed() > 0
    }

    #[inline]
    fn since(self, other: Self) -> u32 {
        self.0.wrapping_sub(other.0)
    }
}

#[derive(Default)]
pub(super) struct SendQueue {
    depth: u32,
    posted: Sequence,
    /// The latest that was signalled.
    signalled: Sequence,
    completed: Sequence,
    /// The sequence number that the next request's first packet takes, before it is cut to 24 bits.
    pub next_packet: u32,
    /// A packet holds `1 << mtu_shift` bytes.
    pub mtu_shift: u8,
    /// The send slots in flight, oldest first.
    slots: VecDeque<(Sequence, u16)>,
}

/// Work requests of one queue pair that await their doorbell.
pub(super) struct Chain {
    len: usize,
    uses_slots: bool,
    requests: [ibv_send_wr; CHAIN],
    sources: [ibv_sge; CHAIN],
    inline: [[u8; MAX_INLINE]; CHAIN],
}

// SAFETY: its pointers lead to itself, or to objects of verbs, which any thread may use.
unsafe impl Send for Chain {}

impl SendQueue {
    pub fn new(depth: u32) -> Self {
        Self { depth, ..Self::default() }
    }

    #[inline]
    fn in_flight(&self) -> u32 {
        self.posted.since(self.completed)
    }

    /// The latest request that has completed, unless that is the latest of all.
    pub fn waits_after(&self) -> Option<Sequence> {
        (self.in_flight() > 0).then_some(self.completed)
    }

    /// Whether a completion is on its way.
    #[inline]
    pub fn awaits_completion(&self) -> bool {
        self.signalled.is_after(self.completed)
    }
}

impl Chain {
    pub fn new() -> Box<Self> {
        let (requests, sources) = (std::array::from_fn(|_| zeroed()), [zeroed(); CHAIN]);
        Box::new(Self { len: 0, uses_slots: false, requests, sources, inline: [[0; MAX_INLINE]; CHAIN] })
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.len == CHAIN
    }

    /// Where the next request can keep its inline bytes until the doorbell.
    #[inline]
    pub fn inline_bytes(&mut self) -> *mut u8 {
        self.inline[self.len].as_mut_ptr()
    }
}

impl Device {
    /// Whether the queue pair can take another work request, if need be after a poll.
    #[inline(always)]
    pub(super) fn has_room(&mut self, pair: usize) -> bool {
        self.admits(pair) || self.admits_after_poll(pair)
    }

    #[cold]
    fn admits_after_poll(&mut self, pair: usize) -> bool {
        self.poll();
        self.admits(pair)
    }

    /// Even unsignalled work completes when its queue pair fails, so all of it counts against the completion queue.
    /// Each queue pair has one entry there to itself, so that stopped peers cannot hold up the others.
    #[inline]
    fn admits(&self, pair: usize) -> bool {
        let sends = &self.pairs[pair].sends;
        sends.in_flight() < sends.depth
            && (self.sends_in_flight < self.budget.shared_sends || !sends.awaits_completion())
    }

    /// A free send slot of the queue pair's zone, which the next [`stage`](Self::stage) must be given.
    #[inline]
    pub(super) fn take_slot(&mut self, pair: usize) -> Option<(u16, ibv_sge)> {
        let zone = self.pairs[pair].zone;
        if self.zones[zone].sends.free.is_empty() {
            self.find_send_slots(zone);
        }
        let slots = &mut self.zones[zone].sends;
        slots.free.pop().map(|slot| (slot, slots.sge(slot)))
    }

    /// Adds a work request to the chain, and returns its number.
    ///
    /// # Safety
    /// The queue pair [has room](Self::has_room), and the chain is not full and holds no other queue pair's work. What
    /// the request names stays valid until it completes, or for inline data, until the [doorbell](Self::ring).
    #[inline(always)]
    pub(super) unsafe fn stage(
        &mut self,
        pair: usize,
        mut request: ibv_send_wr,
        source: ibv_sge,
        slot: Option<u16>,
        is_reported: bool,
    ) -> Sequence {
        let sends = &mut self.pairs[pair].sends;
        sends.posted.0 = sends.posted.0.wrapping_add(1);
        sends.next_packet = sends.next_packet.wrapping_add(packets(&request, source.length, sends.mtu_shift));
        self.sends_in_flight += 1;
        // An idle connection keeps its unsignalled work, which must not use up what all share.
        let is_crowded = self.sends_in_flight > self.budget.shared_sends / 2;
        if is_reported || is_crowded || sends.posted.since(sends.signalled) >= sends.depth / SIGNALS_PER_QUEUE {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            sends.signalled = sends.posted;
        }
        let chain = &mut *self.chain;
        if let Some(slot) = slot {
            sends.slots.push_back((sends.posted, slot));
            chain.uses_slots = true;
        }
        let flags = if is_reported { RELIABLE | REPORTED } else { RELIABLE };
        request.wr_id = flags | (pair as u64) << u32::BITS | u64::from(sends.posted.0);
        // Some cards take a length of 0 to mean 2 GiB.
        request.num_sge = (source.length > 0).into();
        chain.requests[chain.len] = request;
        chain.sources[chain.len] = source;
        chain.len += 1;
        sends.posted
    }

    /// Gives the chain, which is this queue pair's, to the card.
    #[inline(always)]
    pub(super) fn ring(&mut self, pair: usize) -> io::Result<()> {
        let (pair, chain) = (&mut self.pairs[pair], &mut *self.chain);
        let len = std::mem::take(&mut chain.len);
        let Some(last) = chain.requests[..len].last_mut() else { return Ok(()) };
        if std::mem::take(&mut chain.uses_slots) {
            last.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            pair.sends.signalled = pair.sends.posted;
        }
        let mut first = ptr::null_mut();
        for (request, source) in chain.requests[..len].iter_mut().zip(&mut chain.sources[..len]).rev() {
            request.sg_list = source;
            request.next = first;
            first = request;
        }
        // SAFETY: the queue pair is alive, the requests are linked within the chain, and `stage` requires the rest.
        check(unsafe { ibv_post_send(pair.qp.raw(), first, &mut ptr::null_mut()) })
    }

    /// Posts a write of no bytes, which the peer's card answers even while its process is stopped.
    pub(super) fn post_probe(&mut self, pair: usize) -> io::Result<()> {
        if !self.has_room(pair) {
            return Ok(());
        }
        let request = ibv_send_wr { opcode: ibv_wr_opcode::IBV_WR_RDMA_WRITE, ..zeroed() };
        // SAFETY: there is room, it names no memory, and every call that fills the chain also rings for it.
        unsafe { self.stage(pair, request, zeroed(), None, true) };
        self.ring(pair)
    }

    /// Frees what a work request and those before it held. True if its connection wants the completion.
    #[inline(always)]
    pub(super) fn reap(&mut self, completion: &ibv_wc) -> bool {
        let pair = ((completion.wr_id & !(RELIABLE | REPORTED)) >> u32::BITS) as usize;
        self.complete_until(pair, Sequence::of(completion));
        completion.wr_id & REPORTED != 0 || completion.status != ibv_wc_status::IBV_WC_SUCCESS
    }

    /// Frees what is left of the work of a queue pair that has stopped.
    pub(super) fn abandon_sends(&mut self, pair: usize) {
        self.complete_until(pair, self.pairs[pair].sends.posted);
    }

    #[inline(always)]
    fn complete_until(&mut self, pair: usize, last: Sequence) {
        let Some(pair) = self.pairs.get_mut(pair).filter(|pair| last.is_after(pair.sends.completed)) else { return };
        self.sends_in_flight -= last.since(pair.sends.completed) as usize;
        pair.sends.completed = last;
        while let Some((_, slot)) = pair.sends.slots.pop_front_if(|(number, _)| !number.is_after(last)) {
            self.zones[pair.zone].give_back(slot);
        }
    }
}

/// What a completion says of its path, if it is a probe's. Only probes are posted before a connection opens.
pub(crate) fn probe_outcome(completion: &ibv_wc) -> Option<Result<(), String>> {
    (completion.wr_id & RELIABLE != 0).then(|| match completion.status {
        ibv_wc_status::IBV_WC_SUCCESS => Ok(()),
        _ => Err(describe(completion)),
    })
}
