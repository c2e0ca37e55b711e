//! Writes frames to a socket, and reads them from it.

use std::io::{self, IoSlice, IoSliceMut};
use std::{mem, slice};

use arrayvec::ArrayVec;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::batching::Batching;
use crate::link::{End, Frame, FrameSink, HEADER_LEN, Header, Progress, Resources, WHOLE_BODY};
use crate::os::{Net, Socket, is_transient};
use crate::types::{Buffer, Flow, Interest, Token};

/// Bodies up to this long are copied, which costs less than a system call of their own.
const COPY_LIMIT: usize = 8 << 10;
const BATCH_LIMIT: usize = 64 << 10;
const STAGING_LEN: usize = 128 << 10;
/// What is staged is copied twice. So after a body this long, which another is likely to follow, a read stages little.
const LONG_BODY: usize = 64 << 10;
const STAGING_AFTER_LONG_BODY: usize = 4 << 10;
/// The most runs of a vector in one system call.
const MAX_RUNS: usize = 64;

/// Buffers that the streams of an adapter use in turn.
#[derive(Default)]
pub(crate) struct Scratch {
    /// What a read is parsed in.
    staging: Vec<u8>,
    /// An empty batch, so that an idle stream keeps none.
    batch: Vec<u8>,
}

pub(crate) struct StreamPipe {
    socket: Socket,
    token: Token,
    /// Written frames; the socket has taken the first `sent` bytes.
    batch: Vec<u8>,
    sent: usize,
    /// Whether the socket is full, and watched for writing.
    blocked: bool,
    /// Whether the peer's kernel may lack some of what the socket has taken.
    is_owed_answer: bool,
    batching: Batching,
    /// That of the latest frame to arrive.
    latest_body_len: usize,
    /// The start of a frame that is too short yet to begin.
    carry: ArrayVec<u8, { HEADER_LEN + WHOLE_BODY }>,
}

impl StreamPipe {
    /// `unsent` is what the socket has yet to take of the handshake. If there is any, the pipe needs a flush.
    pub fn new(socket: Socket, token: Token, unsent: &[u8]) -> Self {
        Self {
            socket,
            token,
            blocked: false,
            batch: unsent.into(),
            sent: 0,
            is_owed_answer: false,
            batching: Batching::default(),
            latest_body_len: 0,
            carry: ArrayVec::new(),
        }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    #[inline]
    pub fn holds_bytes(&self) -> bool {
        !self.batch.is_empty()
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.blocked
    }

    /// Whether its path has gone silent. That costs nothing while the stream is idle.
    pub fn check_silence(&mut self) -> bool {
        let flow = if self.is_owed_answer { self.socket.flow() } else { Flow::Idle };
        self.is_owed_answer = flow != Flow::Idle;
        flow == Flow::Silent
    }

    /// Takes as much of the frame as it can. True once it needs no more of it.
    #[inline(never)]
    pub fn write(&mut self, resources: &mut Resources, frame: &Frame, body: &Buffer, progress: &mut Progress) -> bool {
        if !progress.begun {
            if self.batch.len() >= BATCH_LIMIT {
                return false;
            }
            if self.batch.is_empty() {
                self.batch = mem::take(&mut resources.scratch.batch);
            }
            self.batch.extend_from_slice(frame.header(body.len()).as_bytes());
            progress.begun = true;
            if body.len() <= COPY_LIMIT {
                body.append_to(&mut self.batch);
                if !self.batching.may_wait(resources.pass, resources.net.now()) || self.batch.len() >= BATCH_LIMIT {
                    self.flush(resources);
                    self.batching.note_sent(resources.net.now());
                }
                return true;
            }
        }
        if body.has_layout() {
            return self.pack_and_transmit(resources, body, &mut progress.offset);
        }
        self.transmit(resources, body, &mut progress.offset)
    }

    /// Sends `body` from `offset` on through the batch, a batch at a time. True once all of it is packed.
    fn pack_and_transmit(&mut self, resources: &mut Resources, body: &Buffer, offset: &mut usize) -> bool {
        while *offset < body.len() {
            if self.batch.is_empty() {
                self.batch = mem::take(&mut resources.scratch.batch);
            }
            *offset += body.append_part_to(*offset, BATCH_LIMIT.saturating_sub(self.batch.len()), &mut self.batch);
            self.flush(resources);
            if self.holds_bytes() {
                break;
            }
        }
        *offset == body.len()
    }

    /// Hands the batch to the socket, as far as it takes it.
    pub fn flush(&mut self, resources: &mut Resources) {
        self.transmit(resources, &Buffer::empty(), &mut 0);
    }

    pub fn unblock(&mut self, net: &mut Net) -> Result<(), End> {
        self.blocked = false;
        net.watch(&mut self.socket, Some((self.token, Interest::Read))).map_err(|error| End::socket_failed(&error))
    }

    /// Sends the batch, then `body` from `offset` on. True once the socket has taken both.
    fn transmit(&mut self, resources: &mut Resources, body: &Buffer, offset: &mut usize) -> bool {
        self.batching.note_flush(|| resources.net.now());
        self.is_owed_answer = true;
        while self.holds_bytes() || *offset < body.len() {
            if self.blocked {
                return false;
            }
            match self.write_once(body, *offset) {
                Ok(len) => {
                    let from_batch = len.min(self.batch.len() - self.sent);
                    self.sent += from_batch;
                    *offset += len - from_batch;
                    if from_batch > 0 && self.sent == self.batch.len() {
                        self.batch.clear();
                        self.sent = 0;
                        resources.scratch.batch = mem::take(&mut self.batch);
                    }
                }
                // A dead stream is reported by its reads, after the bytes that the peer sent first.
                Err(_) => {
                    self.blocked =
                        resources.net.watch(&mut self.socket, Some((self.token, Interest::ReadWrite))).is_ok();
                    return false;
                }
            }
        }
        true
    }

    fn write_once(&self, body: &Buffer, offset: usize) -> io::Result<usize> {
        let batch = &self.batch[self.sent..];
        if offset == body.len() {
            return self.socket.write(batch);
        }
        // SAFETY: the runs belong to a borrowed buffer, which nothing writes meanwhile.
        let runs = body.runs(offset, usize::MAX).map(|(start, len)| unsafe { slice::from_raw_parts(start, len) });
        let slices: ArrayVec<_, MAX_RUNS> = [batch].into_iter().chain(runs).take(MAX_RUNS).map(IoSlice::new).collect();
        self.socket.write_with(&slices, &[])
    }

    /// One read. True if it gave anything.
    pub fn receive(&mut self, scratch: &mut Scratch, sink: &mut impl FrameSink) -> Result<bool, End> {
        if scratch.staging.is_empty() {
            scratch.staging = vec![0; STAGING_LEN];
        }
        let carried = self.carry.len();
        let room = if self.latest_body_len >= LONG_BODY { STAGING_AFTER_LONG_BODY } else { STAGING_LEN };
        let (direct, staged) = match self.read_once(&mut scratch.staging[carried..room], sink) {
            Ok((0, 0)) => return Err(End::vanished()),
            Ok(lengths) => lengths,
            Err(error) if is_transient(&error) => return Ok(false),
            Err(error) => return Err(End::socket_failed(&error)),
        };
        if direct > 0 {
            sink.advance(direct)?;
        }
        scratch.staging[..carried].copy_from_slice(&self.carry);
        let rest = parse(&scratch.staging[..carried + staged], sink, &mut self.latest_body_len)?;
        self.carry = rest.iter().copied().collect();
        Ok(true)
    }

    /// How many bytes went straight to the current body's destination, and how many into `staging` after them.
    fn read_once(&self, staging: &mut [u8], sink: &impl FrameSink) -> io::Result<(usize, usize)> {
        let Some((destination, offset)) = sink.destination().filter(|(destination, _)| !destination.has_layout())
        else {
            return Ok((0, self.socket.read(staging)?));
        };
        let runs = destination.runs(offset, sink.missing()).take(MAX_RUNS - 1);
        // SAFETY: the runs belong to a destination, which nothing else touches until its operation completes.
        let runs = runs.map(|(start, len)| IoSliceMut::new(unsafe { slice::from_raw_parts_mut(start, len) }));
        let mut slices: ArrayVec<_, MAX_RUNS> = runs.collect();
        let room: usize = slices.iter().map(|slice| slice.len()).sum();
        slices.push(IoSliceMut::new(staging));
        let len = self.socket.read_vectored(&mut slices)?;
        Ok((len.min(room), len.saturating_sub(room)))
    }
}

/// Gives `bytes` to `sink`, but for an unfinished start of a frame, which it returns.
fn parse<'a>(mut bytes: &'a [u8], sink: &mut impl FrameSink, latest_body_len: &mut usize) -> Result<&'a [u8], End> {
    if sink.missing() > 0 && !bytes.is_empty() {
        let (part, rest) = bytes.split_at(sink.missing().min(bytes.len()));
        sink.extend(part.into())?;
        bytes = rest;
    }
    while let Ok((header, rest)) = Header::read_from_prefix(bytes) {
        let [control, head @ ..] = header.map(U64::get);
        let len = Frame::body_len(control);
        if rest.len() < len.min(WHOLE_BODY) {
            break;
        }
        *latest_body_len = len;
        let (part, rest) = rest.split_at(len.min(rest.len()));
        sink.begin(control, &head, part.into())?;
        bytes = rest;
    }
    Ok(bytes)
}
