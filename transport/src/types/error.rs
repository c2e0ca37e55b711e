//! Why an operation failed.

use std::sync::Arc;

use dapl_core::SettingsError;

use super::{Peer, Refusal};

/// Why an operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The peer that the operation needed has failed.
    #[error(transparent)]
    Peer(Arc<PeerFailure>),
    /// Of the peers that were to be connected at once, these were not.
    #[error("{}", describe_unconnected(.0))]
    Unconnected(Arc<[Arc<PeerFailure>]>),
    /// A member has made the group fail.
    #[error(transparent)]
    Member(Arc<MemberFailure>),
    /// The message was longer than the buffer, which holds its start.
    #[error("a message of {message_len} bytes was cut to fit a buffer of {buffer_len}")]
    Truncated {
        /// The length that was sent.
        message_len: usize,
        /// The length that was received.
        buffer_len: usize,
    },
    /// The target of a one-sided operation turned it down.
    #[error(transparent)]
    Refused(Arc<Refusal>),
    /// An open region has the key that was asked for.
    #[error("an open region already has key {0:#x}: close it, or choose another")]
    KeyInUse(u64),
    /// The operation was canceled.
    #[error("the operation was canceled")]
    Canceled,
    /// This side's endpoint is closed.
    #[error("the endpoint is closed")]
    Closed,
    /// Too much is queued for the peer. Polling makes room, or brings the peer's failure.
    #[error("too much is queued for the peer: poll, then try again")]
    TryAgain,
    /// The message is too long for this call.
    #[error("a message of {len} bytes is too long: this call takes at most {limit}")]
    TooLong {
        /// Its length.
        len: usize,
        /// The most that the call takes.
        limit: usize,
    },
    /// The peer is another endpoint's, or its endpoint is closed.
    #[error("the peer does not belong to this endpoint: insert its address here")]
    UnknownPeer,
    /// An argument makes no sense.
    #[error("invalid argument: {0}")]
    InvalidArgument(&'static str),
    /// The bytes are no endpoint's address.
    #[error("not a Hawser address: {0}")]
    BadAddress(String),
    /// The time allowed has passed.
    #[error("timed out")]
    TimedOut,
    /// The ranks of a job could not meet.
    #[error("cannot join the job: {0}")]
    Join(String),
    /// A `HAWSER_*` variable has a bad value.
    #[error(transparent)]
    Settings(Arc<SettingsError>),
    /// The adapter could not do its part.
    #[error(transparent)]
    Core(Arc<dapl_core::Error>),
}

impl Error {
    /// Fails with [`TooLong`](Self::TooLong) if `len` exceeds `limit`.
    #[inline(always)]
    pub(crate) fn check_len(len: usize, limit: usize) -> Result<(), Self> {
        if len <= limit { Ok(()) } else { Err(Self::TooLong { len, limit }) }
    }

    /// What went wrong, without the name of the peer.
    pub(crate) fn cause(&self) -> String {
        if let Self::Peer(failure) = self { failure.cause.clone() } else { self.to_string() }
    }

    /// Whether an endpoint could not be opened because something on this host listens at its port.
    pub fn is_address_in_use(&self) -> bool {
        matches!(self, Self::Core(error) if matches!(**error, dapl_core::Error::QualifierInUse(_)))
    }
}

fn describe_unconnected(failures: &[Arc<PeerFailure>]) -> String {
    const SHOWN: usize = 8;
    let mut parts: Vec<_> = failures.iter().take(SHOWN).map(ToString::to_string).collect();
    parts.extend((failures.len() > SHOWN).then(|| format!("and {} more", failures.len() - SHOWN)));
    format!("{} of the peers did not connect: {}", failures.len(), parts.join("; "))
}

/// What happened to a peer.
#[derive(Debug, thiserror::Error)]
#[error("{name} {}: {cause}", kind.predicate())]
#[non_exhaustive]
pub struct PeerFailure {
    /// The peer.
    pub peer: Peer,
    /// What happened.
    pub kind: FailureKind,
    pub(crate) name: String,
    pub(crate) cause: String,
}

impl PeerFailure {
    /// How messages name the peer, such as `rank 1 (node3, pid 812)`.
    pub fn name(&self) -> &str {
        &self.name
    }
}

/// The ways in which a peer fails. All but `Broken` are for good, unless its address is a well-known one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// No connection to it could be made.
    Unreachable,
    /// It died, no path reaches it, or a side gave up on a transfer. The next send connects again, if the peer is alive and nothing was lost.
    Broken,
    /// It closed its endpoint.
    Closed,
    /// A failure lost a message that had been reported sent.
    MessagesLost,
    /// It sent more than flow control allowed.
    Faulty,
}

impl FailureKind {
    fn predicate(self) -> &'static str {
        match self {
            Self::Unreachable => "cannot be reached",
            Self::Broken => "lost its connection",
            Self::Closed => "has left",
            Self::MessagesLost | Self::Faulty => "is given up",
        }
    }
}

/// Which member made a group fail, and how. The others can make a new group without it.
#[derive(Debug, thiserror::Error)]
#[error("member {member} of the group, {name}, {}: {cause}", kind.predicate())]
#[non_exhaustive]
pub struct MemberFailure {
    /// Its rank in the group.
    pub member: usize,
    /// The member, as a peer.
    pub peer: Peer,
    /// What it did.
    pub kind: MemberFailureKind,
    pub(crate) name: String,
    pub(crate) cause: String,
}

/// The ways in which a member makes a group fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemberFailureKind {
    /// It died, closed its endpoint or was out of reach while a call needed it.
    Lost,
    /// It gave a call up at its deadline.
    TimedOut,
    /// Its call does not match another member's. Either may be the wrong one.
    Mismatch,
}

impl MemberFailureKind {
    fn predicate(self) -> &'static str {
        match self {
            Self::Lost => "is lost",
            Self::TimedOut => "gave up",
            Self::Mismatch => "made a different call",
        }
    }
}

impl From<SettingsError> for Error {
    fn from(error: SettingsError) -> Self {
        Self::Settings(Arc::new(error))
    }
}

impl From<dapl_core::Error> for Error {
    fn from(error: dapl_core::Error) -> Self {
        Self::Core(Arc::new(error))
    }
}
