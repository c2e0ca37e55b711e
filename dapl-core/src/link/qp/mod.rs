//! A reliable queue pair in software: messages, remote reads and writes, and disconnects, over any pipe.

mod direct;
mod inbound;
mod loan;
mod offload;
mod outbound;
mod regions;
#[cfg(all(test, not(loom)))]
mod tests;

use std::collections::VecDeque;

pub(crate) use direct::Granter;
use inbound::{Inbound, Receiver};
pub use loan::{Loan, Taken, WholeBody};
pub(crate) use outbound::Request;
use outbound::{Outgoing, PendingRequest};
pub(crate) use regions::Regions;
use slab::Slab;

use super::shm::ShmPipe;
use super::{End, Frame, FrameKind, FrameSink, Head, Pipe, Resources};
use crate::types::{Buffer, ConnectionEvent, DtoError, EpId, Event, Position, Retired, WriteFate};

/// Takes what arrives on a queue pair. Every [`Handler`](crate::engine::Handler) is one, and documents these calls.
pub(crate) trait MessageSink {
    fn arrived(&mut self, context: u64, head: &Head, body: &mut Loan<'_>) -> Result<(), DtoError>;
    fn try_arrived(&mut self, context: u64, head: &Head, body: WholeBody<'_>) -> Taken;
    fn landed(&mut self, context: u64, buffer: Buffer);
    fn written(&mut self, context: u64, immediate: u32, len: usize) -> Result<(), DtoError>;
}

/// The bits of a grant's first word that number it on its connection. The others are the link's.
pub(crate) const GRANT_INDEX: u64 = (1 << 31) - 1;

/// The statuses that a `Fault` frame carries, by index.
const FAULTS: [DtoError; 3] = [DtoError::RemoteResponder, DtoError::RemoteAccess, DtoError::ReceiverNotReady];

pub(crate) struct QueuePair {
    pub pipe: Pipe,
    queues: Queues,
}

/// Everything but the pipe, so that the two can be borrowed apart.
struct Queues {
    ep: EpId,
    context: u64,
    zone: u32,
    /// Frames that the pipe has not wholly taken.
    backlog: VecDeque<Outgoing>,
    /// Requests that await a reply, oldest first.
    pending: VecDeque<PendingRequest>,
    /// Memory that the peer may pull once, with the cookie to complete then.
    grants: Slab<(Buffer, u64)>,
    /// The head of a `SplitPull` that the next flush acts on. It is boxed since only long bodies have one.
    invitation: Option<Box<Head>>,
    /// The body that is still coming.
    inbound: Option<Inbound>,
    /// How many writes have been posted as frames, and how many of the peer's have landed. They wrap.
    writes_posted: u32,
    writes_landed: u32,
    shutdown: Shutdown,
    peer_said_goodbye: bool,
}

/// How far a graceful disconnect has come on this side.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shutdown {
    Open,
    /// The goodbye is sent once all requests have finished.
    Draining,
    GoodbyeSent,
}

impl QueuePair {
    pub fn new(pipe: Pipe, ep: EpId, context: u64, zone: u32) -> Self {
        let queues = Queues {
            ep,
            context,
            zone,
            backlog: VecDeque::new(),
            pending: VecDeque::new(),
            grants: Slab::new(),
            invitation: None,
            inbound: None,
            writes_posted: 0,
            writes_landed: 0,
            shutdown: Shutdown::Open,
            peer_said_goodbye: false,
        };
        Self { pipe, queues }
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.queues.shutdown != Shutdown::Open
    }

    /// Begins a graceful disconnect, which flushes carry on.
    pub fn drain(&mut self) {
        self.queues.drain();
    }

    #[inline]
    pub fn shm(&mut self) -> Option<&mut ShmPipe> {
        match &mut self.pipe {
            Pipe::Shm(pipe) => Some(pipe),
            _ => None,
        }
    }

    /// What takes the frames that arrive for it.
    #[inline(always)]
    pub fn sink<'a>(&'a mut self, resources: &'a mut Resources, handler: &'a mut impl MessageSink) -> impl FrameSink {
        Receiver { queues: &mut self.queues, events: &mut resources.events, regions: &resources.regions, handler }
    }

    /// Reads its socket once, if it is a stream. True if any bytes had arrived.
    #[inline(never)]
    pub fn read_stream(&mut self, resources: &mut Resources, handler: &mut impl MessageSink) -> Result<bool, End> {
        let Pipe::Stream(pipe) = &mut self.pipe else { return Ok(false) };
        let Resources { events, regions, scratch, .. } = resources;
        pipe.receive(scratch, &mut Receiver { queues: &mut self.queues, events, regions, handler })
    }

    /// Whether a transfer that the peer asked for still uses the region `key`.
    pub fn uses_region(&self, key: u32) -> bool {
        self.queues.inbound.as_ref().is_some_and(|inbound| inbound.writes_to(key))
            || self.queues.backlog.iter().any(|outgoing| outgoing.reads_from(key))
    }

    /// Tells the peer if it can, fails all unfinished work, and raises the connection's last event.
    ///
    /// `retire` must stop the pipe. It comes first, since a card may be using the buffers that are then dropped.
    /// `has_granted` says that the peer may have been writing, so that it matters how far that had come.
    pub fn close(
        mut self,
        resources: &mut Resources,
        end: End,
        has_granted: bool,
        retire: impl FnOnce(Pipe, &mut Resources),
    ) -> Retired {
        if let Pipe::Shm(pipe) = &mut self.pipe {
            pipe.withdraw_exposed();
        }
        let last_frame = match &end {
            End::Disconnected => (!self.queues.is_shut_down()).then_some((FrameKind::Abort, 0)),
            End::Broken(failure) => FAULTS
                .iter()
                .position(|fault| Some(*fault) == failure.fault)
                .map(|index| (FrameKind::Fault, index as u64)),
        };
        if let Some((kind, status)) = last_frame {
            self.queues.backlog.push_back(Outgoing::control(Frame { kind, head: [status, 0, 0] }));
            self.transmit(resources);
        }

        let retired = Retired {
            has_timed_out: matches!(&end, End::Broken(failure) if failure.has_timed_out),
            has_granted,
            writes: self.unfinished_writes(resources),
            received: match &self.pipe {
                _ if !has_granted => None,
                Pipe::Verbs(pipe) => pipe.stop_receiving(),
                _ => Some(Position::new(self.queues.writes_landed)),
            },
        };
        retire(self.pipe, resources);

        let Queues { ep, context, backlog, mut pending, mut grants, peer_said_goodbye, .. } = self.queues;
        let mut complete = |cookie, error| {
            resources.events.push_back(Event::Completion { context, cookie, status: Err(error) });
        };
        let event = match end {
            End::Broken(failure) if !(peer_said_goodbye && failure.status == DtoError::Transport) => {
                match pending.pop_front_if(|_| failure.fault.is_none()) {
                    Some(request) => {
                        complete(request.cookie, failure.status);
                        ConnectionEvent::Broken(failure.status, format!("{}: {}", request.name(), failure.cause))
                    }
                    None => ConnectionEvent::Broken(failure.status, failure.cause),
                }
            }
            _ => ConnectionEvent::Disconnected,
        };
        let requests = pending.iter().map(|request| request.cookie);
        let cookies =
            requests.chain(backlog.iter().filter_map(Outgoing::cookie)).chain(grants.drain().map(|grant| grant.1));
        cookies.for_each(|cookie| complete(cookie, DtoError::Flushed));
        resources.events.push_back(Event::Connection { context, ep, event });
        retired
    }

    fn unfinished_writes(&self, resources: &mut Resources) -> Vec<(u64, WriteFate)> {
        let is_write = |request: &PendingRequest| request.frame.kind == FrameKind::Write;
        let pending = &self.queues.pending;
        let mut on_card = match &self.pipe {
            Pipe::Verbs(pipe) => Some(pipe.fates(resources.devices.of(pipe)).into_iter()),
            _ => None,
        };
        let mut position =
            self.queues.writes_posted.wrapping_sub(pending.iter().filter(|one| is_write(one)).count() as u32);
        let mut writes = Vec::new();
        for request in pending {
            position = position.wrapping_add(is_write(request).into());
            let fate = match &mut on_card {
                _ if request.is_done => WriteFate::Landed,
                Some(fates) if request.is_offloaded => fates.next().unwrap_or(WriteFate::Unsent),
                // A card's position says nothing of what the peer's processor has done.
                Some(_) => WriteFate::Unknown,
                None => WriteFate::EndsAt(Position::new(position)),
            };
            writes.extend(is_write(request).then_some((request.cookie, fate)));
        }
        writes
    }
}

impl Queues {
    /// The oldest unfinished request that the device does by itself, or that the peer replies to.
    #[inline(always)]
    fn oldest(&mut self, offloaded: bool) -> Option<&mut PendingRequest> {
        self.pending.iter_mut().find(|request| request.is_offloaded == offloaded && !request.is_done)
    }

    /// Completes that request, once all before it have completed.
    #[inline(always)]
    fn finish_oldest(&mut self, offloaded: bool, events: &mut VecDeque<Event>) {
        if let Some(request) = self.oldest(offloaded) {
            request.is_done = true;
        }
        self.complete_finished(events);
    }

    #[inline(always)]
    fn complete_finished(&mut self, events: &mut VecDeque<Event>) {
        while let Some(done) = self.pending.pop_front_if(|request| request.is_done && request.is_sent) {
            events.push_back(Event::Completion { context: self.context, cookie: done.cookie, status: Ok(()) });
        }
    }

    /// Whether both sides have said goodbye.
    fn is_shut_down(&self) -> bool {
        self.shutdown == Shutdown::GoodbyeSent && self.peer_said_goodbye
    }

    fn drain(&mut self) {
        if self.shutdown == Shutdown::Open {
            self.shutdown = Shutdown::Draining;
        }
    }
}
