//! Tag matching with MPI's ordering: of all the entries that match, the oldest wins.
//!
//! Both queues are lists in arrival order. A search walks a short queue, and tries only the oldest entry of a deep one,
//! so messages that come in order are never hashed. A miss there brings a hash index up to date, after which a search
//! costs the same at any depth.

mod early;
mod fifo;
mod index;
mod posted;
mod queue;
#[cfg(test)]
mod tests;

use std::hash::{Hash, Hasher};

pub(crate) use early::Early;
pub(crate) use posted::Posted;
pub(crate) use queue::Key;

use crate::types::{Pattern, PeerIndex, TagSpace};

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct MatchBits {
    pub source: PeerIndex,
    pub space: TagSpace,
    pub tag: u64,
}

impl Pattern {
    #[inline(always)]
    pub(crate) fn accepts(&self, message: MatchBits) -> bool {
        self.space == message.space
            && (self.tag ^ message.tag) & !self.ignore == 0
            && self.source.is_none_or(|source| source.index == message.source)
    }

    #[inline(always)]
    fn class(&self) -> Class {
        Class { ignore: self.ignore, has_source: self.source.is_some() }
    }

    #[inline(always)]
    fn bucket(&self) -> Bucket {
        let source = self.source.map(|source| source.index).unwrap_or_default();
        self.class().bucket(MatchBits { source, space: self.space, tag: self.tag })
    }
}

/// The parts of a message that a pattern compares. Within a class, matching is equality, so it can be hashed.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Class {
    ignore: u64,
    has_source: bool,
}

impl Class {
    #[inline(always)]
    fn bucket(self, message: MatchBits) -> Bucket {
        let source = if self.has_source { message.source } else { PeerIndex(u32::MAX) };
        Bucket(MatchBits { source, space: message.space, tag: message.tag & !self.ignore })
    }
}

/// A pattern accepts a message only if the pattern's class puts both in the same bucket.
#[derive(Clone, Copy)]
struct Bucket(MatchBits);

impl Hash for Bucket {
    /// Two words take one multiplication.
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let MatchBits { source, space, tag } = self.0;
        hasher.write_u128(u128::from(space.0 ^ u64::from(source.0) << 32) << 64 | u128::from(tag));
    }
}
