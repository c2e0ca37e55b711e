//! The blocks of the calls in which each goes from one member to one other: a gather, a scatter, an all-to-all or an
//! exchange.

#![deny(unsafe_code)]

use std::ops::Range;

use super::memory::Span;
use super::{Collective, Transfer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// A block that goes to another member, or comes from it.
pub(crate) struct Leg<'a> {
    pub member: usize,
    pub span: Span,
    /// Those before it in its list.
    earlier: &'a [Transfer],
}

impl Leg<'_> {
    /// How many blocks go the same way between the same two members before it.
    #[inline(always)]
    pub fn repeat(&self) -> usize {
        self.earlier.iter().filter(|transfer| transfer.member == self.member).count()
    }
}

/// What [`Collective::legs`] gives.
pub(crate) struct Legs<'a> {
    collective: &'a Collective<'a>,
    direction: Direction,
    me: usize,
    keeps_empty: bool,
    /// Members, or in an exchange, places in its list.
    left: Range<usize>,
}

impl<'a> Iterator for Legs<'a> {
    type Item = Leg<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Leg<'a>> {
        loop {
            let index = self.left.next()?;
            let leg = self.collective.leg(self.direction, index);
            if leg.member != self.me && (leg.span.len > 0 || self.keeps_empty) {
                return Some(leg);
            }
        }
    }
}

impl Collective<'_> {
    /// Whether even an empty block is sent, since its receiver may have room for more. A member cannot then leave the
    /// call out. Open MPI lets it leave out a blocking scatter, and sends the empty blocks of one that `is_started`.
    #[inline(always)]
    pub(crate) fn sends_empty_blocks(&self, is_started: bool) -> bool {
        matches!(self, Self::Exchange { .. }) || (is_started && matches!(self, Self::Scatter { .. }))
    }

    /// The blocks that member `me` of `size` sends to others, or receives from them.
    #[inline(always)]
    pub(crate) fn legs(&self, direction: Direction, me: usize, size: usize, is_started: bool) -> Legs<'_> {
        let left = match (*self, direction) {
            (Self::Gather { root, .. }, Direction::Send) | (Self::Scatter { root, .. }, Direction::Receive) => {
                root..root + 1
            }
            (Self::Gather { root, .. } | Self::Scatter { root, .. }, _) if root != me => 0..0,
            (Self::Exchange { sends, .. }, Direction::Send) => 0..sends.len(),
            (Self::Exchange { receives, .. }, Direction::Receive) => 0..receives.len(),
            _ => 0..size,
        };
        Legs { collective: self, direction, me, keeps_empty: self.sends_empty_blocks(is_started), left }
    }

    #[inline(always)]
    fn leg(&self, direction: Direction, index: usize) -> Leg<'_> {
        let span = match (*self, direction) {
            (Self::Gather { input, len, .. }, Direction::Send) => Span::new(input, len),
            (Self::Gather { output, blocks, .. }, Direction::Receive) => blocks.of(output, index),
            (Self::Scatter { input, blocks, .. }, Direction::Send) => blocks.of(input, index),
            (Self::Scatter { output, len, .. }, Direction::Receive) => Span::new(output, len),
            (Self::Alltoall { input, sent, .. }, Direction::Send) => sent.of(input, index),
            (Self::Alltoall { output, received, .. }, Direction::Receive) => received.of(output, index),
            (Self::Exchange { input: base, sends: list, .. }, Direction::Send)
            | (Self::Exchange { output: base, receives: list, .. }, Direction::Receive) => {
                return Leg { member: list[index].member, span: list[index].of(base), earlier: &list[..index] };
            }
            _ => Span::EMPTY,
        };
        Leg { member: index, span, earlier: &[] }
    }

    /// Calls `copy` for each block that member `me` has for itself, with where it is and where it goes.
    #[inline(always)]
    pub(crate) fn each_own_block(&self, me: usize, mut copy: impl FnMut(Span, Span)) {
        match *self {
            Self::Gather { root, .. } | Self::Scatter { root, .. } if root != me => {}
            Self::Exchange { input, sends, output, receives } => {
                Transfer::own_pairs(sends, receives, me).for_each(|(from, to)| copy(from.of(input), to.of(output)));
            }
            _ => copy(self.leg(Direction::Send, me).span, self.leg(Direction::Receive, me).span),
        }
    }
}
