//! Frames on a connected queue pair.
//!
//! A frame's first send holds its header and the start of its body; further sends hold the rest.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::{io, ptr};

use rdma_mummy_sys::*;

use super::budget::MAX_INLINE;
use super::header::{self, Unpacked};
use super::object::zeroed;
use super::offload::{Held, Offloads};
use super::send_queue::{RELIABLE, Sequence};
use super::slots::SLOT;
use super::status::failure;
use super::{Device, RcQp};
use crate::link::{End, Frame, FrameKind, FrameSink, Progress};
use crate::types::{Buffer, DtoError, ReadLimits};

const _: () = assert!(header::MAX_LEN <= MAX_INLINE);

/// The checks without a completion after which a path is silent.
const SILENT_AFTER: u8 = 3;

pub(crate) struct VerbsPipe {
    pub(super) qp: RcQp,
    /// What work in flight holds, oldest first.
    pub(super) held: VecDeque<Posted>,
    pub(super) offloads: Offloads,
    /// Whether the doorbell waits for [`end_batch`](Self::end_batch).
    is_batching: bool,
    /// Whether the last frame of a graceful disconnect is posted. The queue pair must then last until all has left.
    closing: bool,
    /// Why the device would not take a work request.
    refused: Option<io::Error>,
    /// The latest work that had completed at the last check for silence, and the checks since that changed.
    stall: (Option<Sequence>, u8),
}

/// A work request whose completion the pipe awaits.
pub(super) struct Posted {
    number: Sequence,
    /// The sequence number of the packet that follows it.
    pub end: u32,
    pub held: Held,
}

impl VerbsPipe {
    pub fn new(qp: RcQp) -> Self {
        Self {
            qp,
            held: VecDeque::new(),
            offloads: Offloads::default(),
            is_batching: false,
            closing: false,
            refused: None,
            stall: (None, 0),
        }
    }

    /// The index of its device.
    #[inline]
    pub fn device(&self) -> usize {
        self.qp.device()
    }

    #[inline]
    pub fn qp_number(&self) -> u32 {
        self.qp.number()
    }

    pub fn read_limits(&self) -> ReadLimits {
        self.qp.reads()
    }

    /// Its own port, and the peer's GID.
    pub fn describe_path(&self, device: &Device) -> String {
        format!("{} to {}", device.port.id, self.peer_gid())
    }

    pub fn peer_gid(&self) -> IpAddr {
        IpAddr::from(self.qp.peer_gid).to_canonical()
    }

    /// Whether it needs flushes: to see the last of its work out, or to report a refusal.
    #[inline]
    pub fn is_unsettled(&self) -> bool {
        (self.closing && !self.held.is_empty()) || self.refused.is_some()
    }

    /// Has the frames that follow share doorbells. No other pipe may be used before [`end_batch`](Self::end_batch).
    #[inline]
    pub fn begin_batch(&mut self) {
        self.is_batching = true;
    }

    pub fn end_batch(&mut self, device: &mut Device) {
        self.is_batching = false;
        self.ring(device);
    }

    #[inline(never)]
    pub fn write(&mut self, device: &mut Device, frame: &Frame, body: &Buffer, progress: &mut Progress) -> bool {
        self.closing |= frame.kind == FrameKind::Goodbye;
        let is_done = self.post_binds(device)
            && match frame.kind {
                FrameKind::Offloaded => self.post_prepared(device, body, progress),
                _ => self.post_sends(device, frame, body, progress),
            };
        if !self.is_batching {
            self.ring(device);
        }
        is_done
    }

    /// Posts the frame's next parts. False if there is no room for them all.
    #[inline(always)]
    pub(super) fn post_sends(
        &mut self,
        device: &mut Device,
        frame: &Frame,
        body: &Buffer,
        progress: &mut Progress,
    ) -> bool {
        // The device's acknowledgement confirms a message, so the peer need not.
        let is_confirmed = frame.kind == FrameKind::ConfirmedMessage;
        let kind = if is_confirmed { FrameKind::Message } else { frame.kind };
        let header = header::pack(&Frame { kind, ..*frame }, body.len(), SLOT);
        while !progress.begun || progress.offset < body.len() {
            if !self.qp.has_room(device) {
                return false;
            }
            let header_len = if progress.begun { 0 } else { header.len };
            let len = SLOT.min(header_len + body.len() - progress.offset);
            let mut request = ibv_send_wr { opcode: ibv_wr_opcode::IBV_WR_SEND, ..zeroed() };
            if matches!(kind, FrameKind::Pull | FrameKind::Pulled)
                && let Some(key) = device.memory.windows.key_to_invalidate(frame.head[1])
            {
                request.opcode = ibv_wr_opcode::IBV_WR_SEND_WITH_INV;
                request.imm_data_invalidated_rkey_union.invalidated_rkey = key;
            }
            let Some((slot, source)) = self.find_room(device, &mut request, len, true) else { return false };
            let start = ptr::with_exposed_provenance_mut::<u8>(source.addr as usize);
            // SAFETY: `start` is a free slot or the chain's inline bytes. Either has room for `len` or any header.
            unsafe {
                start.cast::<[u8; header::MAX_LEN]>().write(header.bytes);
                body.gather(progress.offset, start.add(header_len), len - header_len);
            }
            *progress = Progress { begun: true, offset: progress.offset + len - header_len };
            let held = (is_confirmed && progress.offset == body.len()).then(Held::end_of_request);
            // SAFETY: there is room. The device keeps the slot until the send completes, and the inline bytes until the
            // doorbell.
            unsafe { self.stage(device, request, source, slot, held) };
        }
        true
    }

    /// Where the next work request can keep `len` bytes: within itself, which it is then marked for, or in a slot.
    #[inline]
    pub(super) fn find_room(
        &self,
        device: &mut Device,
        request: &mut ibv_send_wr,
        len: usize,
        may_inline: bool,
    ) -> Option<(Option<u16>, ibv_sge)> {
        let length = len as u32;
        if !may_inline || len > self.qp.inline {
            let (slot, whole) = device.take_slot(self.qp.index())?;
            return Some((Some(slot), ibv_sge { length, ..whole }));
        }
        if len > 0 {
            request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        Some((None, ibv_sge { addr: device.chain.inline_bytes().expose_provenance() as u64, length, lkey: 0 }))
    }

    /// Posts a work request with the next doorbell. `slot` and `held` are released when it has completed.
    ///
    /// # Safety
    /// The queue pair [has room](RcQp::has_room), and the doorbell is rung before another pipe is used. What the request names
    /// stays valid, and is left to the device, until it completes. `slot` is the one that was last taken.
    #[inline(always)]
    pub(super) unsafe fn stage(
        &mut self,
        device: &mut Device,
        request: ibv_send_wr,
        local: ibv_sge,
        slot: Option<u16>,
        held: Option<Held>,
    ) {
        let held = held.or_else(|| self.closing.then(Held::default));
        // SAFETY: the chain is rung when it is full, and by the caller before another pipe gets at it.
        let number = unsafe { device.stage(self.qp.index(), request, local, slot, held.is_some()) };
        if let Some(held) = held {
            self.held.push_back(Posted { number, end: device.pairs[self.qp.index()].sends.next_packet, held });
        }
        if device.chain.is_full() {
            self.ring(device);
        }
    }

    #[inline(always)]
    pub(super) fn ring(&mut self, device: &mut Device) {
        if let Err(error) = device.ring(self.qp.index()) {
            self.refused.get_or_insert(error);
        }
    }

    /// Has the peer's card prove that the connection lives, unless other work will.
    pub fn probe(&mut self, device: &mut Device) {
        if !device.pairs[self.qp.index()].sends.awaits_completion()
            && let Err(error) = device.post_probe(self.qp.index())
        {
            self.refused.get_or_insert(error);
        }
    }

    /// Whether no work has completed over the last few calls, though some was due to.
    pub fn check_silence(&mut self, device: &mut Device) -> bool {
        let waits_after = device.pairs[self.qp.index()].sends.waits_after();
        let checks =
            if waits_after.is_some() && self.stall.0 == waits_after { self.stall.1.saturating_add(1) } else { 0 };
        self.stall = (waits_after, checks);
        // Unsignalled work completes only with a later request. That also makes a card repeat a lost packet at once.
        if waits_after.is_some()
            && checks < SILENT_AFTER
            && let Err(error) = device.post_probe(self.qp.index())
        {
            self.refused.get_or_insert(error);
        }
        checks >= SILENT_AFTER
    }

    /// The end of a connection whose device would not take its work.
    #[inline]
    pub fn check(&self) -> Result<(), End> {
        self.refused
            .as_ref()
            .map_or(Ok(()), |error| Err(End::remote(DtoError::LocalEp, format!("the device refused it: {error}"))))
    }

    /// Handles a completion of this queue pair.
    #[inline(always)]
    pub fn complete(&mut self, device: &mut Device, completion: &ibv_wc, sink: &mut impl FrameSink) -> Result<(), End> {
        let has_succeeded = completion.status == ibv_wc_status::IBV_WC_SUCCESS;
        if completion.wr_id & RELIABLE != 0 {
            // A failure still shows that the work before it succeeded.
            let last = Sequence::of(completion);
            let is_done = |number: Sequence| last.is_after(number) || (has_succeeded && number == last);
            while let Some(Posted { held, .. }) = self.held.pop_front_if(|posted| is_done(posted.number)) {
                held.finish(device, sink);
            }
        }
        match completion.opcode {
            _ if !has_succeeded => Err(failure(completion)),
            _ if completion.wr_id & RELIABLE != 0 => Ok(()),
            ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM => {
                // SAFETY: both members are a `u32`.
                let immediate = u32::from_be(unsafe { completion.imm_data_invalidated_rkey_union.imm_data });
                sink.written(immediate, completion.byte_len as usize)
            }
            _ => self.receive(device, completion, sink),
        }
    }

    #[inline(always)]
    fn receive(&mut self, device: &mut Device, completion: &ibv_wc, sink: &mut impl FrameSink) -> Result<(), End> {
        if sink.missing() > 0 {
            return sink.extend(device.receives.arrival(completion, 0));
        }
        let Unpacked { control, head, len } =
            header::unpack(&device.receives.front(completion), completion.byte_len as usize)
                .ok_or_else(|| End::malformed("less than a header"))?;
        if matches!(Frame::kind(control), Some(FrameKind::Pull | FrameKind::Pulled)) {
            self.offloads.grants.end(&mut device.memory, head[0] as u32, completion);
        }
        sink.begin(control, &head, device.receives.arrival(completion, len))
    }

    /// Afterwards the device touches none of the connection's memory.
    pub fn close(self, device: &mut Device) {
        drop(self.qp);
        self.offloads.close(device);
        self.held.into_iter().for_each(|posted| posted.held.release(device));
    }
}
