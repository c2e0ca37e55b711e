//! The receiving half of the queue pair. Everything it is given is a peer's word, and is checked before use.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use zerocopy::little_endian::U64;

use super::MessageSink;
use super::outbound::{Origin, Outgoing, PendingRequest};
use super::{FAULTS, Loan, Queues, Regions};
use crate::link::{End, Frame, FrameKind, FrameSink, Head};
use crate::types::buffer::Span;
use crate::types::{Buffer, DtoError, Event, Privileges};

/// A body that is still coming.
pub(super) struct Inbound {
    purpose: Purpose,
    destination: Buffer,
    arrived: usize,
    len: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Message {
        /// Whether the handler gave the destination, and wants it back.
        is_landed: bool,
        /// Whether the sender awaits a reply.
        confirm: bool,
    },
    Write {
        key: u32,
        immediate: Option<u32>,
    },
    Reply,
}

impl Inbound {
    pub fn writes_to(&self, key: u32) -> bool {
        matches!(self.purpose, Purpose::Write { key: used, .. } if used == key)
    }
}

/// A queue pair, as its pipe's [`FrameSink`].
pub(super) struct Receiver<'a, H> {
    pub queues: &'a mut Queues,
    pub events: &'a mut VecDeque<Event>,
    pub regions: &'a Regions,
    pub handler: &'a mut H,
}

impl<H: MessageSink> FrameSink for Receiver<'_, H> {
    #[inline]
    fn missing(&self) -> usize {
        self.queues.inbound.as_ref().map_or(0, |inbound| inbound.len - inbound.arrived)
    }

    #[inline(always)]
    fn begin(&mut self, control: u64, head: &Head, part: Span<'_>) -> Result<(), End> {
        let len = Frame::body_len(control);
        match Frame::kind(control) {
            _ if part.len > len => Err(End::malformed("more than its frame's length")),
            Some(kind @ (FrameKind::Message | FrameKind::ConfirmedMessage)) => {
                self.lend(head, len, part, kind != FrameKind::Message)
            }
            kind => self.begin_other(kind, head, len, part),
        }
    }

    fn extend(&mut self, part: Span<'_>) -> Result<(), End> {
        match &mut self.queues.inbound {
            Some(inbound) if part.len <= inbound.len - inbound.arrived => {
                match inbound.purpose {
                    Purpose::Write { .. } => inbound.destination.scatter_in_order(inbound.arrived, part),
                    _ => inbound.destination.scatter(inbound.arrived, part),
                }
                self.advance(part.len)
            }
            _ => Err(End::malformed("more than its frame's length")),
        }
    }

    #[inline]
    fn destination(&self) -> Option<(&Buffer, usize)> {
        self.queues.inbound.as_ref().map(|inbound| (&inbound.destination, inbound.arrived))
    }

    fn advance(&mut self, len: usize) -> Result<(), End> {
        let arrive = |inbound: &mut Inbound| {
            inbound.arrived += len;
            inbound.arrived == inbound.len
        };
        let Some(Inbound { purpose, destination, len, .. }) = self.queues.inbound.take_if(arrive) else {
            return Ok(());
        };
        let context = self.queues.context;
        if let Purpose::Message { is_landed: true, .. } = purpose {
            self.handler.landed(context, destination);
        }
        if let Purpose::Write { immediate, .. } = purpose {
            self.queues.writes_landed = self.queues.writes_landed.wrapping_add(1);
            immediate.map_or(Ok(()), |immediate| self.written(immediate, len))?;
        }
        match purpose {
            Purpose::Message { confirm: false, .. } => {}
            Purpose::Message { .. } | Purpose::Write { .. } => self.reply(Buffer::empty(), Origin::Own),
            Purpose::Reply => self.queues.finish_oldest(false, self.events),
        }
        Ok(())
    }

    fn written(&mut self, immediate: u32, len: usize) -> Result<(), End> {
        let taken = self.handler.written(self.queues.context, immediate, len);
        taken.map_err(|status| End::local(status, "receive: a write's immediate data was refused"))
    }

    #[inline(always)]
    fn offload_fetched(&mut self, offset: usize, bytes: Span<'_>) {
        if let Some(request) = self.queues.oldest(true) {
            request.destination.scatter(offset, bytes);
        }
    }

    #[inline(always)]
    fn offload_finished(&mut self) {
        let Some(request) = self.queues.oldest(true) else { return };
        request.is_done = true;
        if let Frame { kind: FrameKind::Pull, head } = request.frame {
            self.queues.backlog.push_back(Outgoing::control(Frame { kind: FrameKind::Pulled, head }));
        }
        self.queues.complete_finished(self.events);
    }
}

impl<H: MessageSink> Receiver<'_, H> {
    #[inline(always)]
    fn lend(&mut self, head: &Head, len: usize, part: Span<'_>, confirm: bool) -> Result<(), End> {
        let mut loan = Loan::new(part, len);
        self.handler.arrived(self.queues.context, head, &mut loan).map_err(|status| refused(status, len))?;
        match loan.into_destination() {
            None if part.len == len && !confirm => Ok(()),
            destination => {
                let purpose = Purpose::Message { is_landed: destination.is_some(), confirm };
                self.land(purpose, destination.unwrap_or_else(Buffer::empty), len, part)
            }
        }
    }

    #[inline(never)]
    fn begin_other(&mut self, kind: Option<FrameKind>, head: &Head, len: usize, part: Span<'_>) -> Result<(), End> {
        let [key, address, wanted] = *head;
        match kind {
            Some(FrameKind::Write) => {
                let region = self.region("write", key, address, len as u64, |may| may.write)?;
                return self.land(
                    Purpose::Write { key: key as u32, immediate: (wanted >> 32 != 0).then_some(wanted as u32) },
                    region,
                    len,
                    part,
                );
            }
            Some(FrameKind::Reply) => {
                let fits = |request: &&mut PendingRequest| request.is_sent && request.destination.len() == len;
                let request = self.queues.oldest(false).filter(fits);
                let request = request.ok_or_else(|| End::malformed("a reply that fits no request"))?;
                let destination = mem::replace(&mut request.destination, Buffer::empty());
                return self.land(Purpose::Reply, destination, len, part);
            }
            Some(kind @ (FrameKind::FetchAdd | FrameKind::CompareSwap)) if part.len == len => {
                self.atomic(kind, key, address, part)?
            }
            _ if len > 0 => return Err(End::malformed("an unexpected body")),
            Some(FrameKind::Read) => {
                let region = self.region("read", key, address, wanted, |may| may.read)?;
                self.reply(region, Origin::Region(key as u32));
            }
            Some(FrameKind::Pull) => {
                let grants = &mut self.queues.grants;
                if grants.get(key as usize).is_none_or(|(memory, _)| wanted > memory.len() as u64) {
                    return Err(End::local(DtoError::RemoteAccess, "the peer's remote read fits no grant"));
                }
                let (memory, cookie) = grants.remove(key as usize);
                self.reply(memory.truncated(wanted as usize), Origin::Operation(cookie));
            }
            Some(FrameKind::Pulled) => {
                let (_, cookie) =
                    self.queues.grants.try_remove(key as usize).ok_or_else(|| End::malformed("the end of no grant"))?;
                self.events.push_back(Event::Completion { context: self.queues.context, cookie, status: Ok(()) });
            }
            Some(FrameKind::SplitPull) => self.queues.invitation = Some(Box::new(*head)),
            Some(FrameKind::Fault) => {
                let status = FAULTS.get(key as usize).copied().unwrap_or(DtoError::BadResponse);
                return Err(End::remote(status, "the peer refused an operation"));
            }
            Some(FrameKind::Goodbye) => {
                self.queues.peer_said_goodbye = true;
                self.queues.drain();
                self.events.push_back(Event::Draining { context: self.queues.context, ep: self.queues.ep });
            }
            Some(FrameKind::Abort) => return Err(End::Disconnected),
            _ => return Err(End::malformed("a frame of an unknown kind")),
        }
        Ok(())
    }

    fn atomic(&mut self, kind: FrameKind, key: u64, address: u64, body: Span<'_>) -> Result<(), End> {
        let (operands, _) =
            body.split_first::<[U64; 2]>().ok_or_else(|| End::malformed("an atomic with no operands"))?;
        let region = self.region("atomic", key, address, 8, |may| may.atomic)?;
        let word = region.contiguous().map(<*mut u8>::cast::<u64>).filter(|word| word.is_aligned());
        // SAFETY: eight aligned bytes of a region that peers may change with atomics.
        let word = unsafe { AtomicU64::from_ptr(word.ok_or_else(|| End::malformed("a misaligned atomic"))?) };
        let before = match (kind, operands.map(U64::get)) {
            (FrameKind::FetchAdd, [addend, _]) => word.fetch_add(addend, SeqCst),
            (_, [compare, swap]) => word.compare_exchange(compare, swap, SeqCst, SeqCst).unwrap_or_else(|other| other),
        };
        self.reply(Box::<[u8]>::from(before.to_ne_bytes()).into(), Origin::Own);
        Ok(())
    }

    #[inline(never)]
    fn land(&mut self, purpose: Purpose, destination: Buffer, len: usize, part: Span<'_>) -> Result<(), End> {
        self.queues.inbound = Some(Inbound { purpose, destination, arrived: 0, len });
        self.extend(part)
    }

    fn reply(&mut self, body: Buffer, origin: Origin) {
        self.queues.backlog.push_back(Outgoing::reply(body, origin));
    }

    fn region(
        &self,
        verb: &str,
        key: u64,
        address: u64,
        len: u64,
        allows: fn(Privileges) -> bool,
    ) -> Result<Buffer, End> {
        self.regions.resolve(key, self.queues.zone, address, len, allows).ok_or_else(|| {
            let cause = format!("the peer's remote {verb} of {len} bytes at {address:#x} does not fit key {key}");
            End::local(DtoError::RemoteAccess, cause)
        })
    }
}

#[cold]
fn refused(status: DtoError, len: usize) -> End {
    End::local(status, format!("receive: a message of {len} bytes was refused"))
}
