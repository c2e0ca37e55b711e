//! Frames, and RDMA reads, writes and atomics, on a connected queue pair.
//!
//! A frame's first send holds its header and the start of its body; further sends hold the rest.

use std::collections::{HashMap, VecDeque};
use std::{io, ptr};

use arrayvec::ArrayVec;
use rdma_mummy_sys::*;
use zerocopy::IntoBytes;

use super::memory::Lease;
use super::object::{check, zeroed};
use super::rc_qp::{MAX_INLINE, SEND_DEPTH};
use super::slots::{RECEIVE, SLOT};
use super::status::failure;
use super::{Device, RcQp};
use crate::cache::Use;
use crate::link::qp::Request;
use crate::link::{End, Frame, FrameKind, FrameSink, Grant, HEADER_LEN, Header, Progress, WHOLE_BODY};
use crate::types::{Atomic, Buffer, DtoError, ReadLimits};

/// One send in this many is signalled, if no other needs to be.
const SIGNAL_PERIOD: usize = 16;
/// The most sends that are posted in one call.
const CHAIN: usize = 8;
/// A connection takes at most this share of the send slots, since its peer may be stopped.
const SLOT_SHARE: usize = 4;

pub(crate) struct VerbsPipe {
    qp: RcQp,
    /// Work that the device has, oldest first. The newest has id `last_id`.
    posted: VecDeque<Posted>,
    last_id: u64,
    unsignalled: usize,
    slots_held: usize,
    /// The steps of offloaded requests, which wait for their `Offloaded` frames to take their turn.
    prepared: VecDeque<Step>,
    granted: HashMap<u32, Lease>,
    /// Whether the last frame of a graceful disconnect is posted. The queue pair must then last until all has left.
    closing: bool,
    /// Why the device would not take a work request.
    refused: Option<io::Error>,
}

/// What to free, and whether to complete a request, when a work request completes.
#[derive(Default)]
struct Posted {
    slot: Option<u16>,
    lease: Option<Lease>,
    ends_request: bool,
}

/// One work request of a remote read, write or atomic.
struct Step {
    opcode: ibv_wr_opcode::Type,
    local: ibv_sge,
    /// Whether the data is copied into the request, and so needs no registration.
    inline: bool,
    key: u32,
    address: u64,
    operands: [u64; 2],
    posted: Posted,
}

impl VerbsPipe {
    pub fn new(qp: RcQp) -> Self {
        Self {
            qp,
            posted: VecDeque::new(),
            last_id: 0,
            unsignalled: 0,
            slots_held: 0,
            prepared: VecDeque::new(),
            granted: HashMap::new(),
            closing: false,
            refused: None,
        }
    }

    #[inline]
    pub fn qp_number(&self) -> u32 {
        self.qp.number()
    }

    pub fn read_limits(&self) -> ReadLimits {
        self.qp.reads()
    }

    /// Whether it needs flushes: to see the last of its work out, or to report a refusal.
    #[inline]
    pub fn is_unsettled(&self) -> bool {
        (self.closing && !self.posted.is_empty()) || self.refused.is_some()
    }

    /// Registers `memory` for the peer to read, and adds its place to the grant `index`, if it can.
    pub fn grant(&mut self, device: &mut Device, index: u32, memory: &Buffer) -> Option<Grant> {
        let start = memory.contiguous().filter(|_| memory.len() > SLOT)?;
        // SAFETY: the queue pair keeps the granted buffer until the grant ends, and the lease is released before that.
        let lease = unsafe { device.memory.lease(&self.qp.zone, start, memory.len(), Use::Granted) }?;
        let key = lease.registration().remote_key();
        self.granted.insert(index, lease);
        Some([u64::from(key) << 32 | u64::from(index), start.expose_provenance() as u64])
    }

    /// Prepares the device to do `request` at the next `Offloaded` frame. False if it must go by frames.
    pub fn offload(&mut self, device: &mut Device, request: &Request, local: &Buffer) -> bool {
        use ibv_wr_opcode::*;
        let (opcode, key, mut address, operands) = match *request {
            _ if local.has_layout() => return false,
            Request::Write { key, address, immediate } => {
                (IBV_WR_RDMA_WRITE, key, address, [immediate.unwrap_or(0).into(), 0])
            }
            Request::Read { key, address } => (IBV_WR_RDMA_READ, key, address, [0; 2]),
            Request::Pull { grant: [word, address] } if address != 0 && !local.is_empty() => {
                (IBV_WR_RDMA_READ, (word >> 32) as u32, address, [0; 2])
            }
            Request::Atomic { key, address, atomic }
                if device.port.limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE =>
            {
                match atomic {
                    _ if local.contiguous().is_none() => return false,
                    Atomic::FetchAdd(add) => (IBV_WR_ATOMIC_FETCH_AND_ADD, key, address, [add, 0]),
                    Atomic::CompareSwap { compare, swap } => (IBV_WR_ATOMIC_CMP_AND_SWP, key, address, [compare, swap]),
                }
            }
            _ => return false,
        };
        let writes = opcode == IBV_WR_RDMA_WRITE;
        let immediate = matches!(request, Request::Write { immediate: Some(_), .. });
        let max_len = (device.port.max_message as usize).clamp(SLOT, 1 << 30);
        // The peer is told the length of the one step that carries the immediate data.
        if (immediate && (local.contiguous().is_none() || local.len() > max_len))
            || (!writes && self.qp.info().reads_out == 0)
        {
            return false;
        }
        let first = self.prepared.len();
        let runs = local.runs(0, usize::MAX).chain(local.is_empty().then_some((ptr::null_mut(), 0)));
        for (start, len) in runs {
            let inline = len == 0 || (writes && len <= self.qp.inline);
            let purpose = if writes { Use::Source } else { Use::Destination };
            // SAFETY: the buffer is lent until the request completes, which releases the lease first.
            let lease = (!inline).then(|| unsafe { device.memory.lease(&self.qp.zone, start, len, purpose) });
            let lease = lease.flatten();
            if lease.is_none() && !inline {
                self.prepared.drain(first..).for_each(|step| step.posted.release(device));
                return false;
            }
            for offset in (0..len.max(1)).step_by(max_len) {
                let (start, len) = (start.wrapping_add(offset), max_len.min(len - offset));
                let local =
                    lease.as_ref().map_or(unregistered(start, len), |lease| lease.registration().sge(start, len));
                let opcode = if immediate { IBV_WR_RDMA_WRITE_WITH_IMM } else { opcode };
                self.prepared.push_back(Step {
                    opcode,
                    local,
                    inline,
                    key,
                    address,
                    operands,
                    posted: Posted::default(),
                });
                address = address.wrapping_add(len as u64);
            }
            if let Some(last) = self.prepared.back_mut() {
                last.posted.lease = lease;
            }
        }
        if let Some(last) = self.prepared.back_mut() {
            last.posted.ends_request = true;
        }
        true
    }

    #[inline(never)]
    pub fn write(&mut self, device: &mut Device, frame: &Frame, body: &Buffer, progress: &mut Progress) -> bool {
        self.closing |= frame.kind == FrameKind::Goodbye;
        if frame.kind == FrameKind::Offloaded {
            return self.post_prepared(progress);
        }
        while !progress.begun || progress.offset < body.len() {
            if !self.post_sends(device, frame, body, progress) {
                return false;
            }
        }
        true
    }

    /// Posts a chain of the frame's next parts. False if there is no room for one.
    fn post_sends(&mut self, device: &mut Device, frame: &Frame, body: &Buffer, progress: &mut Progress) -> bool {
        let mut inline_bytes = [0u8; MAX_INLINE];
        let mut chain = ArrayVec::<(ibv_send_wr, ibv_sge), CHAIN>::new();
        let mut uses_slots = false;
        while !chain.is_full() && self.posted.len() < SEND_DEPTH && (!progress.begun || progress.offset < body.len()) {
            let header_len = if progress.begun { 0 } else { HEADER_LEN };
            let wanted = header_len + body.len() - progress.offset;
            let may_take = wanted > self.qp.inline && self.slots_held <= device.sends.count / SLOT_SHARE;
            let slot = may_take.then(|| device.sends.free.pop()).flatten();
            // With no slot to wait for, a long body goes inline bit by bit.
            let goes_inline_in_parts =
                self.slots_held == 0 && chain.is_empty() && self.qp.inline >= HEADER_LEN + WHOLE_BODY;
            let (start, len) = match slot {
                Some(slot) => (device.sends.start(slot), wanted.min(SLOT)),
                None if wanted <= self.qp.inline || goes_inline_in_parts => {
                    (inline_bytes.as_mut_ptr(), wanted.min(self.qp.inline))
                }
                None => break,
            };
            // The device's acknowledgement confirms a message, so the peer need not.
            let confirmed = frame.kind == FrameKind::ConfirmedMessage;
            let header =
                Frame { kind: if confirmed { FrameKind::Message } else { frame.kind }, ..*frame }.header(body.len());
            // SAFETY: `start` is a slot just taken off the free list, or `inline_bytes`, and `len` was cut to fit it.
            unsafe {
                ptr::copy_nonoverlapping(header.as_bytes().as_ptr(), start, header_len);
                body.gather(progress.offset, start.add(header_len), len - header_len);
            }
            *progress = Progress { begun: true, offset: progress.offset + len - header_len };
            self.slots_held += usize::from(slot.is_some());
            uses_slots |= slot.is_some();
            let posted = Posted { slot, lease: None, ends_request: confirmed && len == wanted };
            let request = self.request(ibv_wr_opcode::IBV_WR_SEND, slot.is_none(), posted);
            chain.push((
                request,
                if slot.is_some() { self.qp.zone.slots.sge(start, len) } else { unregistered(start, len) },
            ));
            if slot.is_none() {
                break;
            }
        }
        let Some((last, _)) = chain.last_mut() else { return false };
        if uses_slots {
            last.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            self.unsignalled = 0;
        }
        // SAFETY: `inline_bytes` is still in scope, and `posted` holds each slot until its send completes.
        unsafe { self.post(&mut chain) };
        true
    }

    fn post_prepared(&mut self, progress: &mut Progress) -> bool {
        while self.posted.len() < SEND_DEPTH
            && let Some(Step { opcode, local, inline, key: rkey, address: remote_addr, operands, posted }) =
                self.prepared.pop_front()
        {
            let last = posted.ends_request;
            let mut request = self.request(opcode, inline && local.length > 0, posted);
            request.wr = match opcode {
                ibv_wr_opcode::IBV_WR_ATOMIC_FETCH_AND_ADD | ibv_wr_opcode::IBV_WR_ATOMIC_CMP_AND_SWP => {
                    wr_t { atomic: atomic_t { remote_addr, compare_add: operands[0], swap: operands[1], rkey } }
                }
                _ => wr_t { rdma: rdma_t { remote_addr, rkey } },
            };
            request.imm_data_invalidated_rkey_union.imm_data = (operands[0] as u32).to_be();
            // SAFETY: the queue pair above keeps the request's buffer until its last step completes, and `offload` has
            // leased a registration for each step that is not inline.
            unsafe { self.post(&mut [(request, local)]) };
            progress.offset += 1;
            if last {
                return true;
            }
        }
        false
    }

    /// Has the peer's card prove that the connection lives, by a write of no bytes, unless other work will.
    pub fn probe(&mut self) {
        if self.posted.len() == self.unsignalled {
            self.unsignalled = SIGNAL_PERIOD;
            let request = self.request(ibv_wr_opcode::IBV_WR_RDMA_WRITE, false, Posted::default());
            // SAFETY: it names no memory.
            unsafe { self.post(&mut [(request, unregistered(ptr::null_mut(), 0))]) };
        }
    }

    /// Counts a work request as posted, and decides whether it is signalled.
    fn request(&mut self, opcode: ibv_wr_opcode::Type, inline: bool, posted: Posted) -> ibv_send_wr {
        let signalled = posted.ends_request || self.closing || self.unsignalled + 1 >= SIGNAL_PERIOD;
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        self.posted.push_back(posted);
        self.last_id += 1;
        let flag = |wanted: bool, flag: ibv_send_flags| u32::from(wanted) * flag.0;
        let send_flags =
            flag(signalled, ibv_send_flags::IBV_SEND_SIGNALED) | flag(inline, ibv_send_flags::IBV_SEND_INLINE);
        ibv_send_wr { wr_id: self.last_id, opcode, send_flags, ..zeroed() }
    }

    /// # Safety
    /// The memory that each request names is readable now if it is sent inline. Otherwise it stays registered, and is
    /// left to the device, until the request completes.
    unsafe fn post(&mut self, chain: &mut [(ibv_send_wr, ibv_sge)]) {
        let mut first = ptr::null_mut();
        for (request, local) in chain.iter_mut().rev() {
            request.num_sge = (local.length > 0).into();
            request.sg_list = local;
            request.next = first;
            first = request;
        }
        // SAFETY: `self.qp` is alive, the requests point only into `chain`, and this function requires the rest.
        if let Err(error) = check(unsafe { ibv_post_send(self.qp.raw(), first, &mut ptr::null_mut()) }) {
            self.refused.get_or_insert(error);
        }
    }

    /// The end of a connection whose device would not take its work.
    #[inline]
    pub fn check(&self) -> Result<(), End> {
        self.refused
            .as_ref()
            .map_or(Ok(()), |error| Err(End::remote(DtoError::LocalEp, format!("the device refused it: {error}"))))
    }

    /// Handles a completion of this queue pair.
    #[inline]
    pub fn complete(&mut self, device: &mut Device, completion: &ibv_wc, sink: &mut impl FrameSink) -> Result<(), End> {
        if completion.wr_id & RECEIVE == 0 {
            // A failure still shows that the unsignalled work before it succeeded.
            let failed = completion.status != ibv_wc_status::IBV_WC_SUCCESS;
            let remaining = (self.last_id - completion.wr_id) as usize + usize::from(failed);
            while self.posted.len() > remaining
                && let Some(posted) = self.posted.pop_front()
            {
                let ends_request = posted.ends_request;
                self.slots_held -= usize::from(posted.slot.is_some());
                posted.release(device);
                if ends_request {
                    sink.offload_finished();
                }
            }
        }
        match completion.opcode {
            _ if completion.status != ibv_wc_status::IBV_WC_SUCCESS => Err(failure(completion)),
            ibv_wc_opcode::IBV_WC_RECV => self.receive(device, completion, sink),
            ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM => {
                // SAFETY: both members are a `u32`.
                let immediate = u32::from_be(unsafe { completion.imm_data_invalidated_rkey_union.imm_data });
                sink.written(immediate, completion.byte_len as usize)
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn receive(&mut self, device: &mut Device, completion: &ibv_wc, sink: &mut impl FrameSink) -> Result<(), End> {
        let bytes = device.receives.arrival(completion);
        if sink.missing() > 0 {
            return sink.extend(bytes);
        }
        let (header, part) = bytes.split_first::<Header>().ok_or_else(|| End::malformed("less than a header"))?;
        let [control, head @ ..] = header.map(|word| word.get());
        if matches!(Frame::kind(control), Some(FrameKind::Pull | FrameKind::Pulled))
            && let Some(lease) = self.granted.remove(&(head[0] as u32))
        {
            device.memory.release(lease);
        }
        sink.begin(control, &head, part)
    }

    /// Afterwards the device touches none of the connection's memory.
    pub fn close(self, device: &mut Device) {
        drop(self.qp);
        device.destroy_dropped();
        self.posted
            .into_iter()
            .chain(self.prepared.into_iter().map(|step| step.posted))
            .for_each(|posted| posted.release(device));
        self.granted.into_values().for_each(|lease| device.memory.release(lease));
    }
}

impl Posted {
    fn release(self, device: &mut Device) {
        device.sends.free.extend(self.slot);
        if let Some(lease) = self.lease {
            device.memory.release(lease);
        }
    }
}

fn unregistered(start: *mut u8, len: usize) -> ibv_sge {
    ibv_sge { addr: start.expose_provenance() as u64, length: len as u32, lkey: 0 }
}
