//! What passes between the queue pair and a pipe.

use zerocopy::little_endian::U64;

use crate::types::buffer::Span;
use crate::types::{Buffer, DtoError};

/// Three words that travel with every message, for the layer above.
pub type Head = [u64; 3];

/// A body of at most this many bytes always arrives whole.
pub const WHOLE_BODY: usize = 32;

/// The lead and the head, where they travel as bytes.
pub(crate) type Header = [U64; 4];

pub(crate) const HEADER_LEN: usize = size_of::<Header>();

const LEN_SHIFT: u32 = 16;

/// What a frame asks of the peer. The comments give its head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameKind {
    /// The consumer's.
    Message,
    /// The consumer's. It is answered by `Reply`, as the next five are.
    ConfirmedMessage,
    /// Key, address, and if bit 32 is set, immediate data.
    Write,
    /// Key, address. The body is the addend.
    FetchAdd,
    /// Key, address. The body is the value expected and the value to store.
    CompareSwap,
    /// Key, address, length.
    Read,
    /// Grant, nothing, length.
    Pull,
    /// Completes the oldest unanswered request, with the data that it asked for.
    Reply,
    /// Status. The oldest unanswered request failed, and the connection is broken.
    Fault,
    /// The sender will make no more requests.
    Goodbye,
    /// The sender has disconnected abruptly.
    Abort,
    /// Grant. The sender's device has read it.
    Pulled,
    /// Never sent: it is the turn of a request that the device does by itself.
    Offloaded,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    pub kind: FrameKind,
    pub head: Head,
}

impl Frame {
    /// The frame's first word: a byte for the pipe's own use, the kind, and 48 bits of body length.
    #[inline]
    pub fn lead(&self, len: usize) -> u64 {
        (self.kind as u64) << 8 | (len as u64) << LEN_SHIFT
    }

    #[inline]
    pub fn header(&self, len: usize) -> Header {
        let [a, b, c] = self.head;
        [self.lead(len), a, b, c].map(U64::new)
    }

    #[inline]
    pub fn body_len(lead: u64) -> usize {
        (lead >> LEN_SHIFT) as usize
    }

    /// Whether it is a `Message` of at most `WHOLE_BODY` bytes.
    #[inline]
    pub fn is_short_message(lead: u64) -> bool {
        (lead >> 8) as u8 == FrameKind::Message as u8 && Self::body_len(lead) <= WHOLE_BODY
    }

    #[inline]
    pub fn kind(lead: u64) -> Option<FrameKind> {
        use FrameKind::*;
        let all =
            [Message, ConfirmedMessage, Write, FetchAdd, CompareSwap, Read, Pull, Reply, Fault, Goodbye, Abort, Pulled];
        all.get(usize::from((lead >> 8) as u8)).copied()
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
    fn begin(&mut self, lead: u64, head: &Head, part: Span<'_>) -> Result<(), End>;

    /// A `Message` with all its body: the quick form of `begin`.
    fn message(&mut self, head: &Head, body: Span<'_>) -> Result<(), End>;

    /// More of the body.
    fn extend(&mut self, part: Span<'_>) -> Result<(), End>;

    /// Where the body goes, and how much of it has come, for a pipe that can put the rest straight there.
    fn destination(&self) -> Option<(&Buffer, usize)>;

    /// The pipe has put `len` more bytes straight into the destination.
    fn advance(&mut self, len: usize) -> Result<(), End>;

    /// The peer has written `len` bytes to a region, with immediate data.
    fn written(&mut self, immediate: u32, len: usize) -> Result<(), End>;

    /// The device has finished the oldest request that it does by itself.
    fn offload_finished(&mut self);
}

/// Why a connection is over.
#[derive(Debug)]
pub(crate) enum End {
    /// On purpose, by either side.
    Disconnected,
    Broken(Box<Breakage>),
}

#[derive(Debug)]
pub(crate) struct Breakage {
    pub status: DtoError,
    pub cause: String,
    /// The status to tell the peer, if this side found the error. Otherwise the oldest request here bears it.
    pub verdict: Option<DtoError>,
}

impl End {
    /// The peer or the path failed.
    #[cold]
    pub fn remote(status: DtoError, cause: impl Into<String>) -> Self {
        Self::Broken(Box::new(Breakage { status, cause: cause.into(), verdict: None }))
    }

    /// This side refuses what the peer sent.
    #[cold]
    pub fn local(status: DtoError, cause: impl Into<String>) -> Self {
        let verdict = match status {
            DtoError::RemoteAccess | DtoError::ReceiverNotReady => status,
            _ => DtoError::RemoteResponder,
        };
        Self::Broken(Box::new(Breakage { status, cause: cause.into(), verdict: Some(verdict) }))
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
        Self::remote(DtoError::Transport, format!("{error}; its process or host has died, or the network failed"))
    }
}
