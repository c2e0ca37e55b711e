//! What the card does by itself on a connection: remote reads, writes and atomics, and the binds that allow them.
//!
//! A local buffer is used in place if it has a [lease](super::memory::Memory::lease), and otherwise goes through send slots.

use std::collections::VecDeque;
use std::ptr;

use rdma_mummy_sys::ibv_wr_opcode::*;
use rdma_mummy_sys::*;

use super::budget::MAX_INLINE;
use super::grants::Grants;
use super::memory::{Lease, Use};
use super::object::zeroed;
use super::slots::SLOT;
use super::{Device, VerbsPipe};
use crate::link::qp::Request;
use crate::link::{Frame, FrameKind, FrameSink, Grant, Progress};
use crate::types::buffer::Span;
use crate::types::{Atomic, Buffer};

#[derive(Default)]
pub(super) struct Offloads {
    /// The steps of offloaded requests, which wait for their `Offloaded` frames to take their turn.
    prepared: VecDeque<Step>,
    pub grants: Grants,
    /// The grants whose windows are bound ahead of whichever frame is written next, behind the same doorbell.
    unbound: VecDeque<u32>,
}

/// What a request does to the peer's memory.
#[derive(Clone, Copy)]
struct Remote {
    opcode: ibv_wr_opcode::Type,
    key: u32,
    address: u64,
    /// A write's first is its immediate data.
    operands: [u64; 2],
}

/// Work that is yet to be posted.
enum Step {
    /// One work request on the local buffer itself.
    InPlace { remote: Remote, local: ibv_sge, held: Held },
    /// A whole request, of so many bytes, in as many work requests as it needs slots.
    Copied { remote: Remote, len: usize },
}

/// What to free, and whether to complete a request, when a work request completes.
#[derive(Default)]
pub(super) struct Held {
    lease: Option<Lease>,
    fetched: Option<Fetched>,
    ends_request: bool,
}

/// A slot that a read fills, and where in the request's destination its bytes belong.
struct Fetched {
    zone: usize,
    slot: u16,
    len: u32,
    offset: usize,
}

impl VerbsPipe {
    /// Opens `memory` to the peer's card as the grant `index`, unless it is better copied.
    pub fn grant(&mut self, device: &mut Device, index: u32, memory: &Buffer) -> Option<Grant> {
        let start = memory.contiguous().filter(|_| memory.len() > SLOT)?;
        let Offloads { grants, unbound, .. } = &mut self.offloads;
        // SAFETY: the queue pair keeps the granted buffer until the grant has ended here.
        let grant = unsafe { grants.open(&mut device.memory, &self.qp.zone, index, (start, memory.len())) }?;
        unbound.push_back(index);
        Some(grant)
    }

    /// Posts a short message, write or read, with its doorbell. False, with nothing done, for any other request, or if
    /// there is no room.
    #[inline(always)]
    pub fn try_post_short(&mut self, device: &mut Device, request: &Request, local: &Buffer) -> bool {
        let (Some(start), len @ 1..=MAX_INLINE) = (local.contiguous(), local.len()) else { return false };
        if !self.qp.has_room(device) {
            return false;
        }
        let mut held = Held::end_of_request();
        let (request, source) = match *request {
            Request::Send(head) => {
                let frame = Frame { kind: FrameKind::ConfirmedMessage, head };
                // It fits one send, so all of it is posted or none.
                let is_posted = self.post_sends(device, &frame, local, &mut Progress::default());
                self.ring(device);
                return is_posted;
            }
            Request::Write { key, address, immediate: None } | Request::WriteCopy { key, address }
                if len <= self.qp.inline =>
            {
                let mut request = Remote { opcode: IBV_WR_RDMA_WRITE, key, address, operands: [0; 2] }.work_request();
                request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
                (request, ibv_sge { addr: start.expose_provenance() as u64, length: len as u32, lkey: 0 })
            }
            // Copying so little out of a slot is quicker than finding the buffer's registration.
            Request::Read { key, address } if self.qp.reads().outgoing > 0 => {
                let Some((slot, whole)) = device.take_slot(self.qp.index()) else { return false };
                let zone = device.pairs[self.qp.index()].zone;
                held.fetched = Some(Fetched { zone, slot, len: len as u32, offset: 0 });
                let request = Remote { opcode: IBV_WR_RDMA_READ, key, address, operands: [0; 2] }.work_request();
                (request, ibv_sge { length: len as u32, ..whole })
            }
            _ => return false,
        };
        // SAFETY: there is room, and the doorbell follows while an inline source is still borrowed. A slot is given back
        // only when the work completes.
        unsafe { self.stage(device, request, source, None, Some(held)) };
        self.ring(device);
        true
    }

    /// Prepares the device to do `request` at the next `Offloaded` frame. False if it must go by frames.
    pub fn offload(&mut self, device: &mut Device, request: &Request, local: &Buffer) -> bool {
        let Some(remote) = Remote::of(request, local) else { return false };
        let is_atomic = matches!(request, Request::Atomic { .. });
        let has_atomics = device.port.limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE;
        if (is_atomic && !has_atomics) || (!remote.is_write() && self.qp.reads().outgoing == 0) {
            return false;
        }
        // The peer is told the length of the one work request that carries the immediate data.
        let is_indivisible = is_atomic || remote.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        let max_len = (device.port.max_message as usize).clamp(SLOT, 1 << 30);
        let must_copy = matches!(request, Request::WriteCopy { .. })
            || local.has_layout()
            || local.is_empty()
            // A write's buffer is dropped once it is posted, and would free these before the card has read them.
            || (remote.is_write() && local.owns_bytes())
            || (remote.is_write() && local.len() <= self.qp.inline)
            || (is_indivisible && (local.contiguous().is_none() || local.len() > max_len));
        if !must_copy && self.prepare_in_place(device, remote, local, max_len) {
            return true;
        }
        let can_copy = !is_indivisible || local.len() <= SLOT;
        if can_copy {
            self.offloads.prepared.push_back(Step::Copied { remote, len: local.len() });
        }
        can_copy
    }

    /// False, with nothing prepared, if some run of the buffer gets no lease.
    fn prepare_in_place(&mut self, device: &mut Device, mut remote: Remote, local: &Buffer, max_len: usize) -> bool {
        let prepared = &mut self.offloads.prepared;
        let first = prepared.len();
        let purpose = if remote.is_write() { Use::Source } else { Use::Destination };
        let mut left = local.len();
        for (start, len) in local.runs(0, usize::MAX).filter(|&(_, len)| len > 0) {
            // SAFETY: the buffer is lent until the request completes, which releases the lease first.
            let Some(lease) = (unsafe { device.memory.lease(&self.qp.zone, start, len, purpose) }) else {
                prepared.drain(first..).for_each(|step| step.release(device));
                return false;
            };
            for offset in (0..len).step_by(max_len) {
                let local = lease.registration().sge(start.wrapping_add(offset), max_len.min(len - offset));
                prepared.push_back(Step::InPlace { remote, local, held: Held::default() });
                remote = remote.after(local.length as usize);
            }
            left -= len;
            if let Some(Step::InPlace { held, .. }) = prepared.back_mut() {
                *held = Held { lease: Some(lease), fetched: None, ends_request: left == 0 };
            }
        }
        true
    }

    /// Posts the steps of the oldest offloaded request. False if there is no room for them all. A write's bytes are
    /// in `body`.
    pub(super) fn post_prepared(&mut self, device: &mut Device, body: &Buffer, progress: &mut Progress) -> bool {
        if let Some(&Step::Copied { remote, len }) = self.offloads.prepared.front() {
            let is_done = self.post_copied(device, remote, len, body, progress);
            self.offloads.prepared.pop_front_if(|_| is_done);
            return is_done;
        }
        while self.qp.has_room(device)
            && let Some(Step::InPlace { remote, local, held }) = self.offloads.prepared.pop_front()
        {
            let is_last = held.ends_request;
            // SAFETY: there is room. The queue pair above keeps the request's buffer until its last step completes, and
            // that of each run holds its lease.
            unsafe { self.stage(device, remote.work_request(), local, None, Some(held)) };
            progress.offset += 1;
            if is_last {
                return true;
            }
        }
        false
    }

    fn post_copied(
        &mut self,
        device: &mut Device,
        remote: Remote,
        total: usize,
        body: &Buffer,
        progress: &mut Progress,
    ) -> bool {
        while !progress.begun || progress.offset < total {
            if !self.qp.has_room(device) {
                return false;
            }
            let (offset, len) = (progress.offset, SLOT.min(total - progress.offset));
            let mut request = remote.after(offset).work_request();
            let may_inline = remote.is_write() || len == 0;
            let Some((mut slot, local)) = self.find_room(device, &mut request, len, may_inline) else { return false };
            let mut held = Held { ends_request: offset + len == total, ..Held::default() };
            if remote.is_write() {
                // SAFETY: `find_room` has given room for `len` bytes, which the body has at `offset`.
                unsafe { body.gather(offset, ptr::with_exposed_provenance_mut(local.addr as usize), len) };
            } else {
                // The device would take the slot back before its bytes have been copied out.
                let zone = device.pairs[self.qp.index()].zone;
                held.fetched = slot.take().map(|slot| Fetched { zone, slot, len: local.length, offset });
            }
            *progress = Progress { begun: true, offset: offset + len };
            let held = Some(held).filter(|held| held.ends_request || held.fetched.is_some());
            // SAFETY: there is room. The slot is the device's until the work completes, as are the inline bytes until
            // the doorbell.
            unsafe { self.stage(device, request, local, slot, held) };
        }
        true
    }

    /// Posts the binds that go ahead of the next frame. False if there is no room for them all.
    #[inline]
    pub(super) fn post_binds(&mut self, device: &mut Device) -> bool {
        while !self.offloads.unbound.is_empty()
            && self.qp.has_room(device)
            && let Some(index) = self.offloads.unbound.pop_front()
        {
            if let Some(bind) = self.offloads.grants.bind_request(index) {
                // SAFETY: there is room. No grant ends before the doorbell, and a card refuses to bind a window that has
                // been destroyed after that.
                unsafe { self.stage(device, bind, zeroed(), None, None) };
            }
        }
        self.offloads.unbound.is_empty()
    }
}

impl Offloads {
    /// Follows the stop of the queue pair. Its memory is released only once it can touch none.
    pub fn close(self, device: &mut Device) {
        let leases = self.grants.close();
        device.destroy_dropped();
        leases.into_iter().for_each(|lease| device.memory.release(lease));
        self.prepared.into_iter().for_each(|step| step.release(device));
    }
}

impl Remote {
    /// `None` for what a card cannot do.
    fn of(request: &Request, local: &Buffer) -> Option<Self> {
        let (opcode, key, address, operands) = match *request {
            Request::Write { key, address, immediate: None } | Request::WriteCopy { key, address } => {
                (IBV_WR_RDMA_WRITE, key, address, [0; 2])
            }
            Request::Write { key, address, immediate: Some(data) } => {
                (IBV_WR_RDMA_WRITE_WITH_IMM, key, address, [data.into(), 0])
            }
            Request::Read { key, address } => (IBV_WR_RDMA_READ, key, address, [0; 2]),
            Request::Pull { grant: [word, address] } if address != 0 && !local.is_empty() => {
                (IBV_WR_RDMA_READ, (word >> u32::BITS) as u32, address, [0; 2])
            }
            Request::Atomic { key, address, atomic: Atomic::FetchAdd(add) } => {
                (IBV_WR_ATOMIC_FETCH_AND_ADD, key, address, [add, 0])
            }
            Request::Atomic { key, address, atomic: Atomic::CompareSwap { compare, swap } } => {
                (IBV_WR_ATOMIC_CMP_AND_SWP, key, address, [compare, swap])
            }
            Request::Pull { .. } | Request::Send(_) => return None,
        };
        Some(Self { opcode, key, address, operands })
    }

    fn is_write(self) -> bool {
        matches!(self.opcode, IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM)
    }

    /// The same, so many bytes further on.
    fn after(self, len: usize) -> Self {
        Self { address: self.address.wrapping_add(len as u64), ..self }
    }

    #[inline(always)]
    fn work_request(self) -> ibv_send_wr {
        let Self { opcode, key: rkey, address: remote_addr, operands } = self;
        let wr = match opcode {
            IBV_WR_ATOMIC_FETCH_AND_ADD | IBV_WR_ATOMIC_CMP_AND_SWP => {
                wr_t { atomic: atomic_t { remote_addr, compare_add: operands[0], swap: operands[1], rkey } }
            }
            _ => wr_t { rdma: rdma_t { remote_addr, rkey } },
        };
        let mut request = ibv_send_wr { opcode, wr, ..zeroed() };
        request.imm_data_invalidated_rkey_union.imm_data = (operands[0] as u32).to_be();
        request
    }
}

impl Step {
    fn release(self, device: &mut Device) {
        if let Self::InPlace { held, .. } = self {
            held.release(device);
        }
    }
}

impl Held {
    pub fn end_of_request() -> Self {
        Self { ends_request: true, ..Self::default() }
    }

    pub fn ends_request(&self) -> bool {
        self.ends_request
    }

    /// The work request has succeeded.
    #[inline(always)]
    pub fn finish(self, device: &mut Device, sink: &mut impl FrameSink) {
        if let Some(Fetched { zone, slot, len, offset }) = self.fetched {
            // SAFETY: the card has filled so many bytes of the slot, which is not given back before `release`.
            sink.offload_fetched(offset, unsafe { Span::new(device.zones[zone].sends.start(slot), len as usize) });
        }
        let ends_request = self.ends_request;
        self.release(device);
        if ends_request {
            sink.offload_finished();
        }
    }

    #[inline(always)]
    pub fn release(self, device: &mut Device) {
        if let Some(lease) = self.lease {
            device.memory.release(lease);
        }
        if let Some(Fetched { zone, slot, .. }) = self.fetched {
            device.zones[zone].give_back(slot);
        }
    }
}
