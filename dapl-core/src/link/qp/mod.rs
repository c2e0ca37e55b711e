//! A reliable queue pair in software: messages, remote reads and writes, and disconnects, over any pipe.

mod inbound;
mod loan;
mod offload;
mod outbound;
mod regions;
#[cfg(all(test, not(loom)))]
mod tests;

use std::collections::VecDeque;

use inbound::{Inbound, Receiver};
pub use loan::Loan;
pub(crate) use outbound::Request;
use outbound::{Awaited, Outgoing};
pub(crate) use regions::Regions;
use slab::Slab;

use super::shm::ShmPipe;
use super::{End, Frame, FrameKind, Pipe, Resources};
use crate::types::{Buffer, ConnectionEvent, DtoError, EpId, Event};

/// Takes what arrives on a queue pair. Every [`Handler`](crate::engine::Handler) is one, and documents these calls.
pub(crate) trait MessageSink {
    fn arrived(&mut self, context: u64, head: &super::Head, body: &mut Loan<'_>) -> Result<(), DtoError>;
    fn landed(&mut self, context: u64, buffer: Buffer);
    fn written(&mut self, context: u64, immediate: u32, len: usize) -> Result<(), DtoError>;
}

/// The statuses that a `Fault` frame carries, by index.
const VERDICTS: [DtoError; 3] = [DtoError::RemoteResponder, DtoError::RemoteAccess, DtoError::ReceiverNotReady];

pub(crate) struct QueuePair {
    pub pipe: Pipe,
    work: Work,
}

/// Everything but the pipe, so that the pipe can be lent it.
struct Work {
    ep: EpId,
    context: u64,
    zone: u32,
    /// Frames that the pipe has not wholly taken.
    queue: VecDeque<Outgoing>,
    /// Requests that await a reply, oldest first.
    awaited: VecDeque<Awaited>,
    /// Memory that the peer may pull once, with the cookie to complete then.
    grants: Slab<(Buffer, u64)>,
    inbound: Option<Inbound>,
    farewell: Farewell,
    heard_goodbye: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Farewell {
    NotAsked,
    /// To be said once all requests have finished.
    Due,
    Said,
}

impl QueuePair {
    pub fn new(pipe: Pipe, ep: EpId, context: u64, zone: u32) -> Self {
        let (queue, awaited, grants) = Default::default();
        let (inbound, farewell) = (None, Farewell::NotAsked);
        Self { pipe, work: Work { ep, context, zone, queue, awaited, grants, inbound, farewell, heard_goodbye: false } }
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.work.farewell != Farewell::NotAsked
    }

    /// Begins a graceful disconnect, which flushes carry on.
    pub fn drain(&mut self) {
        self.work.drain();
    }

    #[inline]
    pub fn shm(&mut self) -> Option<&mut ShmPipe> {
        match &mut self.pipe {
            Pipe::Shm(pipe) => Some(pipe),
            _ => None,
        }
    }

    /// Takes what has arrived in the ring: one frame, or if `greedy`, a batch. True if anything had.
    #[inline(always)]
    pub fn receive_cells(
        &mut self,
        resources: &mut Resources,
        handler: &mut impl MessageSink,
        greedy: bool,
    ) -> Result<bool, End> {
        let (Pipe::Shm(pipe), Resources { events, regions, .. }) = (&mut self.pipe, resources) else {
            return Ok(false);
        };
        pipe.receive(&mut Receiver { work: &mut self.work, events, regions, handler }, greedy)
    }

    /// Takes what has arrived on the socket. True if any frames had.
    #[inline(never)]
    pub fn receive(&mut self, resources: &mut Resources, handler: &mut impl MessageSink) -> Result<bool, End> {
        let Resources { events, regions, scratch, .. } = resources;
        let mut receiver = Receiver { work: &mut self.work, events, regions, handler };
        match &mut self.pipe {
            Pipe::Shm(pipe) => pipe.check_socket(&mut receiver),
            Pipe::Stream(pipe) => pipe.receive(scratch, &mut receiver),
            Pipe::Verbs(_) => Ok(false),
        }
    }

    /// Whether a transfer that the peer asked for still uses the region `key`.
    pub fn uses_region(&self, key: u32) -> bool {
        self.work.inbound.as_ref().is_some_and(|inbound| inbound.writes_to(key))
            || self.work.queue.iter().any(|outgoing| outgoing.reads_from(key))
    }

    /// Tells the peer if it can, fails all work, and raises the connection's last event.
    pub fn close(mut self, resources: &mut Resources, end: End) -> Pipe {
        let parting = match &end {
            End::Disconnected => (!self.work.has_parted()).then_some((FrameKind::Abort, 0)),
            End::Broken(breakage) => VERDICTS
                .iter()
                .position(|verdict| Some(*verdict) == breakage.verdict)
                .map(|index| (FrameKind::Fault, index as u64)),
        };
        if let Some((kind, status)) = parting {
            self.work.queue.push_back(Outgoing::control(Frame { kind, head: [status, 0, 0] }));
            self.transmit(resources);
        }

        let Work { ep, context, queue, mut awaited, mut grants, heard_goodbye, .. } = self.work;
        let mut complete = |cookie, error| {
            resources.events.push_back(Event::Completion { context, cookie, status: Err(error) });
        };
        let event = match end {
            End::Broken(breakage) if !(heard_goodbye && breakage.status == DtoError::Transport) => {
                match awaited.pop_front_if(|_| breakage.verdict.is_none()) {
                    Some(request) => {
                        complete(request.cookie, breakage.status);
                        ConnectionEvent::Broken(breakage.status, format!("{}: {}", request.name(), breakage.cause))
                    }
                    None => ConnectionEvent::Broken(breakage.status, breakage.cause),
                }
            }
            _ => ConnectionEvent::Disconnected,
        };
        let requests = awaited.iter().map(|request| request.cookie);
        let cookies =
            requests.chain(queue.iter().filter_map(Outgoing::cookie)).chain(grants.drain().map(|grant| grant.1));
        cookies.for_each(|cookie| complete(cookie, DtoError::Flushed));
        resources.events.push_back(Event::Connection { context, ep, event });
        self.pipe
    }
}

impl Work {
    /// The oldest unfinished request that the device does by itself, or that the peer replies to.
    fn oldest(&mut self, offloaded: bool) -> Option<&mut Awaited> {
        self.awaited.iter_mut().find(|request| request.is_offloaded == offloaded && !request.is_done)
    }

    /// Completes that request, once all before it have completed.
    fn finish_oldest(&mut self, offloaded: bool, events: &mut VecDeque<Event>) {
        self.oldest(offloaded).into_iter().for_each(|request| request.is_done = true);
        while let Some(done) = self.awaited.pop_front_if(|request| request.is_done && request.is_sent) {
            events.push_back(Event::Completion { context: self.context, cookie: done.cookie, status: Ok(()) });
        }
    }

    /// Whether both sides have said goodbye.
    fn has_parted(&self) -> bool {
        self.farewell == Farewell::Said && self.heard_goodbye
    }

    fn drain(&mut self) {
        if self.farewell == Farewell::NotAsked {
            self.farewell = Farewell::Due;
        }
    }
}
