//! The sending half of the queue pair.

#![deny(unsafe_code)]

use super::{GRANT_INDEX, QueuePair, Shutdown};
use crate::link::shm::ShmPipe;
use crate::link::{End, Frame, FrameKind, Grant, Head, Pipe, Progress, Resources};
use crate::types::{Atomic, Buffer, Event};

/// A frame that the pipe has not wholly taken.
pub(super) struct Outgoing {
    frame: Frame,
    body: Buffer,
    progress: Progress,
    origin: Origin,
}

/// Whose memory a frame's body is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// The frame's own.
    Own,
    /// The oldest unsent request's, which completes on its reply.
    Request,
    /// The operation with this cookie, which completes once the pipe has taken the frame.
    Operation(u64),
    /// The region with this key, which the peer is reading.
    Region(u32),
}

/// An operation that completes when the peer replies.
#[derive(Clone, Copy)]
pub(crate) enum Request {
    Send(Head),
    Write {
        key: u32,
        address: u64,
        immediate: Option<u32>,
    },
    /// Its buffer is lent only until the request has been posted.
    WriteCopy {
        key: u32,
        address: u64,
    },
    Atomic {
        key: u32,
        address: u64,
        atomic: Atomic,
    },
    Read {
        key: u32,
        address: u64,
    },
    Pull {
        grant: Grant,
    },
}

impl Request {
    /// The frame that asks for it, that frame's body, and the destination of the reply's.
    #[inline(always)]
    pub(super) fn into_frame(self, local: Buffer) -> (Frame, Buffer, Buffer) {
        let len = local.len() as u64;
        let frame = |kind, head| Frame { kind, head };
        match self {
            Self::Send(head) => (frame(FrameKind::ConfirmedMessage, head), local, Buffer::empty()),
            Self::Write { key, address, immediate } => {
                let immediate = immediate.map_or(0, |data| 1 << 32 | u64::from(data));
                (frame(FrameKind::Write, [key.into(), address, immediate]), local, Buffer::empty())
            }
            Self::WriteCopy { key, address } => {
                (frame(FrameKind::Write, [key.into(), address, 0]), local, Buffer::empty())
            }
            Self::Atomic { key, address, atomic } => {
                let (kind, operands) = match atomic {
                    Atomic::FetchAdd(addend) => (FrameKind::FetchAdd, [addend, 0]),
                    Atomic::CompareSwap { compare, swap } => (FrameKind::CompareSwap, [compare, swap]),
                };
                let operands = Box::<[u8]>::from(operands.map(u64::to_le_bytes).as_flattened());
                (frame(kind, [key.into(), address, 0]), operands.into(), local)
            }
            Self::Read { key, address } => (frame(FrameKind::Read, [key.into(), address, len]), Buffer::empty(), local),
            Self::Pull { grant: [word, _] } => {
                (frame(FrameKind::Pull, [word & GRANT_INDEX, word, len]), Buffer::empty(), local)
            }
        }
    }
}

/// A request that is not complete.
pub(super) struct PendingRequest {
    pub frame: Frame,
    pub cookie: u64,
    /// Takes the reply's body.
    pub destination: Buffer,
    /// Whether the pipe has taken all of it. Until then no reply may complete it, as that frees its memory.
    pub is_sent: bool,
    /// Whether the device completes it, in place of a reply.
    pub is_offloaded: bool,
    pub is_done: bool,
}

impl PendingRequest {
    /// One that only waits for its turn to complete.
    pub fn done(frame: Frame, cookie: u64) -> Self {
        Self { frame, cookie, destination: Buffer::empty(), is_sent: true, is_offloaded: false, is_done: true }
    }

    pub fn name(&self) -> &'static str {
        match self.frame.kind {
            FrameKind::FetchAdd | FrameKind::CompareSwap => "remote atomic",
            FrameKind::Write => "remote write",
            FrameKind::Read | FrameKind::Pull => "remote read",
            _ => "send",
        }
    }
}

impl Outgoing {
    pub fn control(frame: Frame) -> Self {
        Self { frame, body: Buffer::empty(), progress: Progress::default(), origin: Origin::Own }
    }

    pub fn reply(body: Buffer, origin: Origin) -> Self {
        Self { body, origin, ..Self::control(Frame { kind: FrameKind::Reply, head: Head::default() }) }
    }

    pub fn cookie(&self) -> Option<u64> {
        if let Origin::Operation(cookie) = self.origin { Some(cookie) } else { None }
    }

    pub fn reads_from(&self, key: u32) -> bool {
        self.origin == Origin::Region(key)
    }
}

impl QueuePair {
    /// Its pipe, if that is shm and a new message may go straight into it.
    #[inline(always)]
    pub fn idle_shm(&mut self) -> Option<&mut ShmPipe> {
        let Pipe::Shm(pipe) = &mut self.pipe else { return None };
        (self.queues.backlog.is_empty() && self.queues.shutdown == Shutdown::Open).then_some(pipe)
    }

    /// Sends a message, copying what cannot leave now.
    #[inline(always)]
    pub fn inject(&mut self, resources: &mut Resources, head: Head, body: &Buffer) {
        let frame = Frame { kind: FrameKind::Message, head };
        if let Err(progress) = self.write_now(resources, &frame, body) {
            self.enqueue(frame, body.to_owned(), progress, Origin::Own);
        }
    }

    /// Sends a message. True if its body is free already; otherwise `cookie` completes when it is.
    #[inline(always)]
    pub fn send(&mut self, resources: &mut Resources, head: Head, body: Buffer, cookie: u64) -> bool {
        let frame = Frame { kind: FrameKind::Message, head };
        let Err(progress) = self.write_now(resources, &frame, &body) else { return true };
        self.enqueue(frame, body, progress, Origin::Operation(cookie));
        false
    }

    pub fn request(&mut self, resources: &mut Resources, request: Request, local: Buffer, cookie: u64) {
        let offloaded = self.offload(resources, &request, &local);
        let is_copied = matches!(request, Request::WriteCopy { .. });
        let (asked, body, destination) = request.into_frame(local);
        let frame = Frame { kind: offloaded.unwrap_or(asked.kind), ..asked };
        self.queues.writes_posted = self.queues.writes_posted.wrapping_add((frame.kind == FrameKind::Write).into());
        let written = self.write_now(resources, &frame, &body);
        let (is_sent, is_offloaded) = (written.is_ok(), offloaded.is_some());
        self.queues.pending.push_back(PendingRequest {
            frame: asked,
            cookie,
            destination,
            is_sent,
            is_offloaded,
            is_done: false,
        });
        if let Err(progress) = written {
            self.enqueue(frame, if is_copied { body.to_owned() } else { body }, progress, Origin::Request);
        }
    }

    pub fn grant(&mut self, resources: &mut Resources, memory: Buffer, cookie: u64) -> Grant {
        let index = self.queues.grants.insert((memory, cookie));
        if let Some(grant) = self.offload_grant(resources, index) {
            return grant;
        }
        self.expose_grant(index).unwrap_or([index as u64, 0])
    }

    /// Whether the peer has yet to pull something that this side has granted.
    pub fn has_grants(&self) -> bool {
        !self.queues.grants.is_empty()
    }

    /// Sends a frame that has no body and no answer.
    pub(super) fn send_control(&mut self, resources: &mut Resources, frame: Frame) {
        if let Err(progress) = self.write_now(resources, &frame, &Buffer::empty()) {
            self.enqueue(frame, Buffer::empty(), progress, Origin::Own);
        }
    }

    #[inline(always)]
    fn write_now(&mut self, resources: &mut Resources, frame: &Frame, body: &Buffer) -> Result<(), Progress> {
        let mut progress = Progress::default();
        let is_next = self.queues.backlog.is_empty() || self.catch_up(resources);
        if is_next && self.pipe.write(resources, frame, body, &mut progress) { Ok(()) } else { Err(progress) }
    }

    /// Keeps the pipe busy for a caller that posts without polling. True if the backlog is then empty.
    #[cold]
    fn catch_up(&mut self, resources: &mut Resources) -> bool {
        self.transmit(resources);
        self.queues.backlog.is_empty()
    }

    #[inline(never)]
    fn enqueue(&mut self, frame: Frame, body: Buffer, progress: Progress, origin: Origin) {
        self.queues.backlog.push_back(Outgoing { frame, body, progress, origin });
    }

    /// Whether a flush could do anything.
    #[inline(always)]
    pub fn wants_flush(&self) -> bool {
        let is_shutting_down = match self.queues.shutdown {
            Shutdown::Open => false,
            Shutdown::Draining => self.queues.pending.is_empty(),
            Shutdown::GoodbyeSent => self.queues.peer_said_goodbye,
        };
        let has_work = !self.queues.backlog.is_empty() || self.queues.invitation.is_some() || self.pipe.holds_bytes();
        (is_shutting_down || has_work) && !self.pipe.is_blocked()
    }

    /// Sends what it can, and carries a graceful disconnect on. True if anything moved.
    pub fn flush(&mut self, resources: &mut Resources) -> Result<bool, End> {
        if self.queues.shutdown == Shutdown::Draining && self.queues.pending.is_empty() {
            self.queues.shutdown = Shutdown::GoodbyeSent;
            self.queues.backlog.push_back(Outgoing::control(Frame { kind: FrameKind::Goodbye, head: Head::default() }));
        }
        let moved = self.transmit(resources);
        if self.queues.invitation.is_some() {
            self.accept_invitation();
        }
        if let Pipe::Verbs(pipe) = &self.pipe {
            pipe.check()?;
        }
        if self.queues.is_shut_down() && self.queues.backlog.is_empty() && !self.pipe.holds_bytes() {
            Err(End::Disconnected)
        } else {
            Ok(moved)
        }
    }

    pub(super) fn transmit(&mut self, resources: &mut Resources) -> bool {
        let mut moved = matches!(&self.pipe, Pipe::Stream(pipe) if pipe.holds_bytes());
        if let Pipe::Verbs(pipe) = &mut self.pipe {
            pipe.begin_batch();
        }
        while let Some(Outgoing { frame, body, progress, .. }) = self.queues.backlog.front_mut() {
            let before = *progress;
            if !self.pipe.write(resources, frame, body, progress) {
                moved |= *progress != before;
                break;
            }
            moved = true;
            match self.queues.backlog.pop_front().map(|sent| sent.origin) {
                Some(Origin::Operation(cookie)) => {
                    resources.events.push_back(Event::Completion {
                        context: self.queues.context,
                        cookie,
                        status: Ok(()),
                    });
                }
                Some(Origin::Request) => {
                    let oldest_unsent = self.queues.pending.partition_point(|request| request.is_sent);
                    self.queues.pending[oldest_unsent].is_sent = true;
                }
                _ => {}
            }
        }
        match &mut self.pipe {
            Pipe::Stream(pipe) => pipe.flush(resources),
            Pipe::Verbs(pipe) => pipe.end_batch(resources.devices.of(pipe)),
            Pipe::Shm(_) => {}
        }
        moved
    }
}
