//! What passes between the queue pair and a pipe.

#![deny(unsafe_code)]

use zerocopy::TryFromBytes;
use zerocopy::little_endian::U64;

use crate::types::buffer::Span;
use crate::types::{Buffer, DtoError};

/// Three words that travel with every message, for the layer above.
pub type Head = [u64; 3];

/// A body of at most this many bytes always arrives whole.
pub const WHOLE_BODY: usize = 32;

/// The control word and the head, where they travel as bytes.
pub(crate) type Header = [U64; 4];

pub(crate) const HEADER_LEN: usize = size_of::<Header>();

const LEN_SHIFT: u32 = 16;

/// What a frame asks of the peer. Each comment lists the words of its head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub(crate) enum FrameKind {
    /// A message, whose head is the handler's.
    Message,
    /// The same, but answered by `Reply`, as the next five are.
    ConfirmedMessage,
    /// Key, address, and immediate data if bit 32 is set.
    Write,
    /// Key, address. The body is the addend.
    FetchAdd,
    /// Key, address. The body is the value expected and the value to store.
    CompareSwap,
    /// Key, address, length.
    Read,
    /// The grant's index, its whole first word, length.
    Pull,
    /// Completes the oldest unanswered request, with the data that it asked for.
    Reply,
    /// Status. The oldest unanswered request failed, and the connection is broken.
    Fault,
    /// The sender will make no more requests.
    Goodbye,
    /// The sender has disconnected abruptly.
    Abort,
    /// As in `Pull`. The sender has read the grant, by its device or by cross-memory attach.
    Pulled,
    /// Grant and the number of this pull, destination, length. The sender is reading it, and the peer may write some.
    SplitPull,
    /// Never sent: it is the turn of a request that the device does by itself.
    Offloaded,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    pub kind: FrameKind,
    pub head: Head,
}

impl Frame {
    /// The frame's first word, the *control word*: a byte for the pipe's own use, the kind, and 48 bits of body length.
    #[inline]
    pub fn control(&self, len: usize) -> u64 {
        Self::control_of(self.kind as u8, len)
    }

    /// The same for a kind that a peer has named, and that may be none.
    #[inline]
    pub fn control_of(kind: u8, len: usize) -> u64 {
        u64::from(kind) << 8 | (len as u64) << LEN_SHIFT
    }

    #[inline]
    pub fn header(&self, len: usize) -> Header {
        let [a, b, c] = self.head;
        [self.control(len), a, b, c].map(U64::new)
    }

    #[inline]
    pub fn body_len(control: u64) -> usize {
        (control >> LEN_SHIFT) as usize
    }

    /// The length of the body, if the frame is a `Message` and that is at most `limit`.
    #[inline(always)]
    pub fn message_len(control: u64, limit: usize) -> Option<usize> {
        // A message's kind is 0. Any other becomes the top byte, and so exceeds every length.
        let len = (control >> 8).rotate_right(8);
        (len <= (limit as u64).min(u64::MAX >> LEN_SHIFT)).then_some(len as usize)
    }

    /// `None` unless it is one that a peer may send.
    #[inline]
    pub fn kind(control: u64) -> Option<FrameKind> {
        FrameKind::try_read_from_bytes(&[(control >> 8) as u8]).ok().filter(|&kind| kind != FrameKind::Offloaded)
    }
}

/// How much of a frame a pipe has taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    pub begun: bool,
    pub offset: usize,
}

/// Takes what a pipe receives.
pub(crate) trait FrameSink {
    /// How many bytes of the current body have yet to come. At 0, a new frame is next.
    fn missing(&self) -> usize;

    /// A frame begins, with the first part of its body.
    fn begin(&mut self, control: u64, head: &Head, part: Span<'_>) -> Result<(), End>;

    /// More of the body.
    fn extend(&mut self, part: Span<'_>) -> Result<(), End>;

    /// Where the body goes, and how much of it has come, for a pipe that can put the rest straight there.
    fn destination(&self) -> Option<(&Buffer, usize)>;

    /// The pipe has put `len` more bytes straight into the destination.
    fn advance(&mut self, len: usize) -> Result<(), End>;

    /// The peer has written `len` bytes to a region, with immediate data.
    fn written(&mut self, immediate: u32, len: usize) -> Result<(), End>;

    /// The device has read these bytes for the oldest request that it does by itself, at `offset` of its destination.
    fn offload_fetched(&mut self, offset: usize, bytes: Span<'_>);

    /// The device has finished the oldest request that it does by itself.
    fn offload_finished(&mut self);
}

/// Why a connection is over.
#[derive(Debug)]
pub(crate) enum End {
    /// On purpose, by either side.
    Disconnected,
    Broken(Box<Failure>),
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub status: DtoError,
    pub cause: String,
    /// The status to tell the peer, if this side found the error. Otherwise the oldest request here bears it.
    pub fault: Option<DtoError>,
    /// Whether the peer's host has been silent for the whole timeout.
    pub has_timed_out: bool,
}

impl End {
    /// The peer or the path failed.
    #[cold]
    pub fn remote(status: DtoError, cause: impl Into<String>) -> Self {
        Self::Broken(Box::new(Failure { status, cause: cause.into(), fault: None, has_timed_out: false }))
    }

    #[cold]
    pub fn timed_out(cause: String) -> Self {
        Self::Broken(Box::new(Failure { status: DtoError::Transport, cause, fault: None, has_timed_out: true }))
    }

    /// This side refuses what the peer sent.
    #[cold]
    pub fn local(status: DtoError, cause: impl Into<String>) -> Self {
        let fault = match status {
            DtoError::RemoteAccess | DtoError::ReceiverNotReady => status,
            _ => DtoError::RemoteResponder,
        };
        Self::Broken(Box::new(Failure { status, cause: cause.into(), fault: Some(fault), has_timed_out: false }))
    }

    #[cold]
    pub fn malformed(what: &str) -> Self {
        Self::local(DtoError::BadResponse, format!("the peer sent {what}"))
    }

    #[cold]
    pub fn vanished() -> Self {
        Self::remote(DtoError::Transport, "its socket closed without a goodbye, so its process has probably died")
    }

    #[cold]
    pub fn socket_failed(error: &std::io::Error) -> Self {
        use std::io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        let cause = format!("{error}; its process or host has died, or the network failed");
        match error.kind() {
            // An open stream reports these only when its kernel gives up.
            TimedOut | HostUnreachable | NetworkUnreachable => Self::timed_out(cause),
            _ => Self::remote(DtoError::Transport, cause),
        }
    }
}
