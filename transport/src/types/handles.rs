//! The handles by which callers name endpoints, peers and claimed messages.
//!
//! Each carries its endpoint's serial number, which is unique in the process and never 0. So a handle that is stale,
//! or belongs to another endpoint, is refused and never mistaken for a live one.

/// A remote endpoint, as one local endpoint knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub(crate) index: PeerIndex,
    /// The local endpoint's.
    pub(crate) serial: u32,
}

impl Peer {
    /// The peer as a number, never 0, for a C caller to keep.
    #[inline]
    pub fn to_bits(self) -> u64 {
        u64::from(self.serial) << 32 | u64::from(self.index.0)
    }

    /// The peer that [`to_bits`](Self::to_bits) gave. Any other is refused when it is used.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self { index: PeerIndex(bits as u32), serial: (bits >> 32) as u32 }
    }
}

/// A peer's position in the tables of its domain. Layers pass it among themselves once a [`Peer`] has been checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PeerIndex(pub u32);

impl PeerIndex {
    /// The peer of the connection with this context.
    #[inline(always)]
    pub fn from_context(context: u64) -> Self {
        Self(context as u32)
    }

    /// The context to give its connection.
    pub fn to_context(self) -> u64 {
        self.0.into()
    }

    #[inline(always)]
    pub fn as_usize(self) -> usize {
        self.0 as usize
    }
}

/// Names an endpoint of a domain. Once that is closed, calls with it fail with [`Closed`](super::Error::Closed).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId {
    pub(crate) index: u32,
    pub(crate) serial: u32,
}

/// The right to an early message that no other receive can match.
#[derive(Debug)]
#[must_use = "a claimed message is kept until it is received or discarded"]
pub struct Claim {
    pub(crate) serial: u32,
    pub(crate) number: u32,
}

impl Claim {
    /// The claim as a number, never 0, for a C caller to keep.
    pub fn into_bits(self) -> u64 {
        u64::from(self.serial) << 32 | u64::from(self.number)
    }

    /// The claim that [`into_bits`](Self::into_bits) gave. Any other is refused when it is used.
    pub fn from_bits(bits: u64) -> Self {
        Self { serial: (bits >> 32) as u32, number: bits as u32 }
    }
}

/// Names a connection that a pair has besides its channel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SideId {
    pub peer: PeerIndex,
    /// From 1 to [`LAST`](Self::LAST).
    pub number: u32,
}

impl SideId {
    pub const LAST: u32 = u32::MAX >> 2;

    /// `None` for the context of a channel's own connection.
    #[inline]
    pub fn from_context(context: u64) -> Option<Self> {
        let number = (context >> u32::BITS) as u32;
        (1..=Self::LAST).contains(&number).then(|| Self { peer: PeerIndex::from_context(context), number })
    }

    pub fn to_context(self) -> u64 {
        u64::from(self.number) << u32::BITS | self.peer.to_context()
    }
}
