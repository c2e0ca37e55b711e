//! How messages are labelled, selected and reported.

use super::Peer;

/// What a message carries besides its bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// Its tag. Tagged and untagged messages match only receives of their own sort.
    pub tag: Option<u64>,
    /// Immediate data, which plays no part in matching.
    pub data: Option<u64>,
}

impl Label {
    /// A tagged message's.
    #[inline]
    pub const fn tagged(tag: u64) -> Self {
        Self { tag: Some(tag), data: None }
    }

    /// An untagged message's.
    #[inline]
    pub const fn untagged() -> Self {
        Self { tag: None, data: None }
    }

    /// The same, with immediate data.
    #[inline]
    #[must_use]
    pub const fn with_data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }
}

impl From<u64> for Label {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tagged(tag)
    }
}

/// Which messages a receive takes. Of those, it takes the oldest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    /// The sender, or `None` for any.
    pub source: Option<Peer>,
    /// The tag, or `None` for untagged messages.
    pub tag: Option<u64>,
    /// The bits of the tag that need not match.
    pub ignore: u64,
}

impl Selector {
    /// Messages with `tag`, from anyone.
    #[inline]
    pub const fn tagged(tag: u64) -> Self {
        Self { source: None, tag: Some(tag), ignore: 0 }
    }

    /// Untagged messages, from anyone.
    #[inline]
    pub const fn untagged() -> Self {
        Self { source: None, tag: None, ignore: 0 }
    }

    /// The same, from `peer` alone. Such a receive fails if the peer does.
    #[inline]
    #[must_use]
    pub const fn from(self, peer: Peer) -> Self {
        Self { source: Some(peer), ..self }
    }

    /// The same, whatever the tag's bits in `mask`.
    #[inline]
    #[must_use]
    pub const fn ignoring(self, mask: u64) -> Self {
        Self { ignore: mask, ..self }
    }
}

impl From<u64> for Selector {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tagged(tag)
    }
}

/// What is known of a message that was received or peeked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Its sender.
    pub source: Peer,
    /// Its tag and immediate data.
    pub label: Label,
    /// How many bytes were put in the buffer; for a peek, the message's length.
    pub len: usize,
    /// How many bytes were sent.
    pub message_len: usize,
    /// Where it starts in a multi-receive buffer; otherwise 0.
    pub offset: usize,
}

/// When a send is complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Completion {
    /// When its buffer is free. The message arrives without further calls.
    #[default]
    Buffered,
    /// When the peer's endpoint has all of it.
    Delivered,
    /// When a receive has taken it.
    Matched,
}
