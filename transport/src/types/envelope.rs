//! What messages are matched by.

use super::{Label, Peer, Selector};

/// A set of tags of its own, as an MPI communicator has. A receive matches only messages of its own space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TagSpace(pub(crate) u64);

impl TagSpace {
    const RESERVED: u64 = 1 << 63;
    /// That of a [`Label`] without a tag.
    pub(crate) const UNTAGGED: Self = Self(u64::MAX);
    /// That of a [`Label`] with a tag.
    pub(crate) const TAGGED: Self = Self(u64::MAX - 1);

    /// The space that the low 63 bits of `number` name. No [`Label`] or [`Selector`] reaches it.
    #[inline(always)]
    pub const fn new(number: u64) -> Self {
        Self(number & !Self::RESERVED)
    }

    #[inline(always)]
    fn of(tag: Option<u64>) -> Self {
        if tag.is_some() { Self::TAGGED } else { Self::UNTAGGED }
    }
}

/// What a message carries besides its bytes: a [`Label`], or a tag in a [`TagSpace`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub(crate) space: TagSpace,
    pub(crate) tag: u64,
    /// Only in the two spaces of labels, since it takes the space's word on the wire.
    pub(crate) data: Option<u64>,
}

impl Envelope {
    /// That of a message with `tag` in `space`.
    #[inline(always)]
    pub const fn in_space(space: TagSpace, tag: u64) -> Self {
        Self { space, tag, data: None }
    }

    #[inline(always)]
    pub(crate) fn label(self) -> Label {
        Label { tag: (self.space != TagSpace::UNTAGGED).then_some(self.tag), data: self.data }
    }
}

impl From<Label> for Envelope {
    #[inline(always)]
    fn from(Label { tag, data }: Label) -> Self {
        Self { space: TagSpace::of(tag), tag: tag.unwrap_or(0), data }
    }
}

impl From<u64> for Envelope {
    #[inline(always)]
    fn from(tag: u64) -> Self {
        Label::tagged(tag).into()
    }
}

/// Which messages a receive accepts: a [`Selector`], or tags in a [`TagSpace`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pattern {
    pub(crate) source: Option<Peer>,
    pub(crate) space: TagSpace,
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
}

impl Pattern {
    /// Messages in `space` from `source`, or from anyone, whose tag equals `tag` outside the bits of `ignore`.
    #[inline(always)]
    pub const fn in_space(space: TagSpace, source: Option<Peer>, tag: u64, ignore: u64) -> Self {
        Self { source, space, tag, ignore }
    }
}

impl From<Selector> for Pattern {
    #[inline(always)]
    fn from(Selector { source, tag, ignore }: Selector) -> Self {
        Self { source, space: TagSpace::of(tag), tag: tag.unwrap_or(0), ignore }
    }
}

impl From<u64> for Pattern {
    #[inline(always)]
    fn from(tag: u64) -> Self {
        Selector::tagged(tag).into()
    }
}
