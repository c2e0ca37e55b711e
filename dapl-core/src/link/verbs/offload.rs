//! What the card does by itself on a connection: remote reads, writes and atomics, and the grants that allow them.

use std::collections::{HashMap, VecDeque};
use std::ptr;

use rdma_mummy_sys::*;

use super::memory::Lease;
use super::object::zeroed;
use super::slots::SLOT;
use super::{Device, VerbsPipe};
use crate::cache::Use;
use crate::link::qp::Request;
use crate::link::{FrameSink, Grant, Progress};
use crate::types::{Atomic, Buffer};

#[derive(Default)]
pub(super) struct Offloads {
    /// The steps of offloaded requests, which wait for their `Offloaded` frames to take their turn.
    prepared: VecDeque<Step>,
    /// Steps that are posted ahead of whichever frame is written next, behind the same doorbell.
    preceding: VecDeque<Step>,
    granted: HashMap<u32, Lease>,
}

/// One work request, which is yet to be posted.
struct Step {
    request: ibv_send_wr,
    local: ibv_sge,
    held: Option<Held>,
}

// SAFETY: a request's pointers are null until it is posted, or lead to objects of verbs, which any thread may use.
unsafe impl Send for Step {}

/// What to free, and whether to complete a request, when a work request completes.
#[derive(Default)]
pub(super) struct Held {
    lease: Option<Lease>,
    ends_request: bool,
}

impl VerbsPipe {
    /// Registers `memory` for the peer to read, and adds its place to the grant `index`, if it can.
    pub fn grant(&mut self, device: &mut Device, index: u32, memory: &Buffer) -> Option<Grant> {
        let start = memory.contiguous().filter(|_| memory.len() > SLOT)?;
        // SAFETY: the queue pair keeps the granted buffer until the grant ends, and the lease is released before that.
        let lease = unsafe { device.memory.lease(&self.qp.zone, start, memory.len(), Use::Granted) }?;
        let key = lease.registration().remote_key();
        self.offloads.granted.insert(index, lease);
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
            || (!writes && self.qp.reads().outgoing == 0)
        {
            return false;
        }
        let opcode = if immediate { IBV_WR_RDMA_WRITE_WITH_IMM } else { opcode };
        let first = self.offloads.prepared.len();
        let runs = local.runs(0, usize::MAX).chain(local.is_empty().then_some((ptr::null_mut(), 0)));
        for (start, len) in runs {
            let inline = len == 0 || (writes && len <= self.qp.inline);
            let purpose = if writes { Use::Source } else { Use::Destination };
            // SAFETY: the buffer is lent until the request completes, which releases the lease first.
            let lease = (!inline).then(|| unsafe { device.memory.lease(&self.qp.zone, start, len, purpose) });
            let lease = lease.flatten();
            if lease.is_none() && !inline {
                self.offloads.prepared.drain(first..).for_each(|step| step.release(device));
                return false;
            }
            for offset in (0..len.max(1)).step_by(max_len) {
                let (start, len) = (start.wrapping_add(offset), max_len.min(len - offset));
                let local =
                    lease.as_ref().map_or(unregistered(start, len), |lease| lease.registration().sge(start, len));
                let mut request = work_request(opcode, key, address, operands);
                if inline && len > 0 {
                    request.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
                }
                self.offloads.prepared.push_back(Step { request, local, held: None });
                address = address.wrapping_add(len as u64);
            }
            if let Some(last) = self.offloads.prepared.back_mut() {
                last.held = lease.map(|lease| Held { lease: Some(lease), ends_request: false });
            }
        }
        if let Some(last) = self.offloads.prepared.back_mut() {
            last.held.get_or_insert_default().ends_request = true;
        }
        true
    }

    /// Posts the steps of the oldest offloaded request. False if there is no room for them all.
    pub(super) fn post_prepared(&mut self, device: &mut Device, progress: &mut Progress) -> bool {
        while self.qp.has_room(device)
            && let Some(Step { request, local, held }) = self.offloads.prepared.pop_front()
        {
            let is_last = held.as_ref().is_some_and(|held| held.ends_request);
            // SAFETY: there is room. The queue pair above keeps the request's buffer until its last step completes, and
            // `offload` has leased a registration for each step that is not inline.
            unsafe { self.post(device, request, local, held) };
            progress.offset += 1;
            if is_last {
                return true;
            }
        }
        false
    }

    /// Posts the steps that go ahead of the next frame. False if there is no room for them all.
    #[inline]
    pub(super) fn post_preceding(&mut self, device: &mut Device) -> bool {
        while !self.offloads.preceding.is_empty()
            && self.qp.has_room(device)
            && let Some(Step { request, local, held }) = self.offloads.preceding.pop_front()
        {
            // SAFETY: there is room, and such a step holds whatever it names.
            unsafe { self.post(device, request, local, held) };
        }
        self.offloads.preceding.is_empty()
    }
}

impl Offloads {
    /// The peer has pulled the grant `index`, or asks for it by frames.
    pub fn end_grant(&mut self, device: &mut Device, index: u32) {
        if let Some(lease) = self.granted.remove(&index) {
            device.memory.release(lease);
        }
    }

    /// The queue pair is destroyed.
    pub fn release(self, device: &mut Device) {
        self.prepared.into_iter().chain(self.preceding).for_each(|step| step.release(device));
        self.granted.into_values().for_each(|lease| device.memory.release(lease));
    }
}

impl Step {
    fn release(self, device: &mut Device) {
        if let Some(held) = self.held {
            held.release(device);
        }
    }
}

impl Held {
    pub fn end_of_request() -> Self {
        Self { ends_request: true, ..Self::default() }
    }

    /// The work request has succeeded.
    #[inline]
    pub fn finish(self, device: &mut Device, sink: &mut impl FrameSink) {
        let ends_request = self.ends_request;
        self.release(device);
        if ends_request {
            sink.offload_finished();
        }
    }

    #[inline]
    pub fn release(self, device: &mut Device) {
        if let Some(lease) = self.lease {
            device.memory.release(lease);
        }
    }
}

/// A remote read, write or atomic. A write's first operand is its immediate data.
fn work_request(opcode: ibv_wr_opcode::Type, rkey: u32, remote_addr: u64, operands: [u64; 2]) -> ibv_send_wr {
    let wr = match opcode {
        ibv_wr_opcode::IBV_WR_ATOMIC_FETCH_AND_ADD | ibv_wr_opcode::IBV_WR_ATOMIC_CMP_AND_SWP => {
            wr_t { atomic: atomic_t { remote_addr, compare_add: operands[0], swap: operands[1], rkey } }
        }
        _ => wr_t { rdma: rdma_t { remote_addr, rkey } },
    };
    let mut request = ibv_send_wr { opcode, wr, ..zeroed() };
    request.imm_data_invalidated_rkey_union.imm_data = (operands[0] as u32).to_be();
    request
}

/// Names bytes that are sent inline.
#[inline]
pub(super) fn unregistered(start: *mut u8, len: usize) -> ibv_sge {
    ibv_sge { addr: start.expose_provenance() as u64, length: len as u32, lkey: 0 }
}
