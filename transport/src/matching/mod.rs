//! Tag matching with MPI's ordering: of all the entries that match, the oldest wins.
//!
//! Both queues are lists in arrival order. A search walks a short queue, and tries the oldest entry of a deep one,
//! which settles in-order queues without hashing. Only a miss there brings a hash index up to date, after which a search costs the same at
//! any depth.

mod early;
mod index;
mod posted;
mod queue;
#[cfg(test)]
mod tests;

pub(crate) use early::Early;
pub(crate) use posted::Posted;
pub(crate) use queue::Key;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub source: u32,
    pub tag: u64,
}

/// The messages that a receive accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pattern {
    /// `None` accepts any source.
    pub source: Option<u32>,
    pub tag: u64,
    /// The tag bits that are not compared.
    pub ignore: u64,
}

impl Pattern {
    #[inline]
    fn accepts(&self, envelope: Envelope) -> bool {
        (self.tag ^ envelope.tag) & !self.ignore == 0 && self.source.is_none_or(|source| source == envelope.source)
    }

    fn class(&self) -> Class {
        Class { ignore: self.ignore, has_source: self.source.is_some() }
    }

    #[inline(always)]
    fn bucket(&self) -> Bucket {
        self.class().bucket(Envelope { source: self.source.unwrap_or(0), tag: self.tag })
    }
}

/// The parts of an envelope that a pattern compares. Within a class, matching is equality, so it can be hashed.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Class {
    ignore: u64,
    has_source: bool,
}

impl Class {
    #[inline(always)]
    fn bucket(self, envelope: Envelope) -> Bucket {
        let source = if self.has_source { u64::from(envelope.source) } else { u64::MAX };
        Bucket { tag: envelope.tag & !self.ignore, source }
    }
}

/// A pattern accepts an envelope only if the pattern's class puts both in the same bucket.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Bucket {
    tag: u64,
    source: u64,
}
