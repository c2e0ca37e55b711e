//! What a member asks of its group.

#![deny(unsafe_code)]

use zerocopy::TryFromBytes;

use super::memory::{Memory, Span};
use crate::reduce::{Operator, Reduction};
use crate::types::Error;

pub(crate) const KINDS: usize = 16;
/// A length shares a word with its call's [`Signature`].
pub(crate) const LENGTH_BITS: u32 = 44;
const LONGEST_BUFFER: usize = (1 << LENGTH_BITS) - 1;

/// One member's part of a buffer, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Block {
    /// From the buffer's address.
    pub offset: isize,
    /// Its length.
    pub len: usize,
}

/// A block that goes to one member, or comes from it.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The other side, which may be this member itself.
    pub member: usize,
    /// Where its bytes are, or go.
    pub block: Block,
}

/// How a buffer is divided among the members. All use the same variant.
#[derive(Clone, Copy, Debug)]
pub enum Blocks<'a> {
    /// Blocks of this many bytes, one after another in rank order.
    Equal(usize),
    /// A block for each member, in any order and with any gaps. The list is read only during the call that takes it.
    Varied(&'a [Block]),
}

/// What a reduction works on. It is in place if `input` is `output`.
#[derive(Clone, Copy, Debug)]
pub struct Operands {
    /// This member's elements.
    pub input: *const u8,
    /// Takes the result.
    pub output: *mut u8,
    /// The bytes of each.
    pub len: usize,
    /// Combines them.
    pub operator: Operator,
}

/// One member's view of a collective. Lengths are in bytes; a pointer needs no alignment, and may be null if unused.
///
/// Each member decides for itself whether it works in place. Otherwise its input and output do not overlap.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
// A plain tag lets the compiler see, in each arm of a match, which it is.
#[repr(u8)]
pub enum Collective<'a> {
    /// Ends at no member before all have begun it.
    Barrier,
    /// Copies the root's buffer to the others'.
    Broadcast {
        /// The member that has the bytes.
        root: usize,
        /// Where they are, or go.
        buffer: Memory,
        /// How many there are.
        len: usize,
    },
    /// Combines all inputs into the root's output.
    Reduce {
        /// The only member with an output.
        root: usize,
        /// What to combine.
        operands: Operands,
    },
    /// Combines all inputs into every output.
    Allreduce(Operands),
    /// Gives each member the inputs up to its own, combined.
    Scan(Operands),
    /// Gives each member the inputs before its own, combined. The first member's output is left alone.
    ExclusiveScan(Operands),
    /// Combines all inputs, and gives each member its block of the result.
    ReduceScatter {
        /// This member's elements. In place, it is `output`, and no offset is negative.
        input: *const u8,
        /// Divides `input`. The lengths are the same on all members.
        blocks: Blocks<'a>,
        /// Takes this member's block.
        output: *mut u8,
        /// Combines them.
        operator: Operator,
    },
    /// Puts each member's input in its block of the root's output.
    Gather {
        /// The only member with an output.
        root: usize,
        /// This member's bytes. In place, it is the root's block of `output`.
        input: Memory,
        /// How many there are.
        len: usize,
        /// Takes them all.
        output: Memory,
        /// Divides `output`. Only the root's list is read.
        blocks: Blocks<'a>,
    },
    /// Gives each member its block of the root's input.
    Scatter {
        /// The only member with an input.
        root: usize,
        /// The bytes for all.
        input: Memory,
        /// Divides `input`. Only the root's list is read.
        blocks: Blocks<'a>,
        /// Takes this member's block. In place, it is the root's block of `input`.
        output: Memory,
        /// That block's length.
        len: usize,
    },
    /// Puts each member's input in its block of every output.
    Allgather {
        /// As long as this member's block. In place, it is that block of `output`.
        input: Memory,
        /// Takes them all.
        output: Memory,
        /// Divides `output`. The lengths are the same on all members.
        blocks: Blocks<'a>,
    },
    /// Puts block `j` of member `i`'s input in block `i` of member `j`'s output.
    Alltoall {
        /// The bytes for all. In place, it is `output`, with the same blocks.
        input: Memory,
        /// Divides `input`.
        sent: Blocks<'a>,
        /// Takes the bytes from all.
        output: Memory,
        /// Divides `output`.
        received: Blocks<'a>,
    },
    /// Moves blocks between the members that each one lists. Those from one member to another match in order.
    Exchange {
        /// The bytes to send.
        input: Memory,
        /// Which blocks of `input` go to whom.
        sends: &'a [Transfer],
        /// Takes the bytes received.
        output: Memory,
        /// Which blocks of `output` come from whom.
        receives: &'a [Transfer],
    },
}

/// A call's root, kind and predefined reduction as a number, by which members notice that their calls differ.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Signature(pub u32);

impl Signature {
    const REDUCTION_BITS: u32 = 4;

    /// Whether they have the same kind and root.
    pub fn is_same_call(self, other: Self) -> bool {
        self.0 >> Self::REDUCTION_BITS == other.0 >> Self::REDUCTION_BITS
    }

    pub fn kind(self) -> usize {
        (self.0 >> Self::REDUCTION_BITS) as usize % KINDS
    }

    pub fn reduction(self) -> Option<Reduction> {
        let code = (self.0 % (1 << Self::REDUCTION_BITS)) as u8;
        Reduction::try_read_from_bytes(&[code.checked_sub(1)?]).ok()
    }
}

impl Transfer {
    /// Its block of the buffer at `base`.
    #[inline(always)]
    pub(crate) fn of(&self, base: Memory) -> Span {
        Span::new(base.offset(self.block.offset), self.block.len)
    }

    /// Pairs the blocks that member `rank` sends itself with those that it receives from itself.
    pub(crate) fn own_pairs<'a>(
        sends: &'a [Self],
        receives: &'a [Self],
        rank: usize,
    ) -> impl Iterator<Item = (&'a Self, &'a Self)> {
        let own = move |transfers: &'a [Self]| transfers.iter().filter(move |transfer| transfer.member == rank);
        own(sends).zip(own(receives))
    }
}

impl Operands {
    #[inline(always)]
    pub(crate) fn spans(&self) -> (Span, Span) {
        (Span::new(self.input, self.len), Span::new(self.output, self.len))
    }
}

impl Blocks<'_> {
    /// A member's block of the buffer at `base`.
    #[inline(always)]
    pub(crate) fn of(&self, base: impl Into<Memory>, member: usize) -> Span {
        let Block { offset, len } = self.get(member);
        Span::new(base.into().offset(offset), len)
    }

    /// A member's block.
    #[inline(always)]
    pub fn get(&self, member: usize) -> Block {
        match *self {
            Self::Equal(len) => Block { offset: member.wrapping_mul(len) as isize, len },
            Self::Varied(blocks) => blocks[member],
        }
    }

    #[inline(always)]
    pub(crate) fn len_of(&self, member: usize) -> usize {
        self.get(member).len
    }

    #[inline(always)]
    pub(crate) fn longest(&self) -> usize {
        match *self {
            Self::Equal(len) => len,
            Self::Varied(blocks) => blocks.iter().map(|block| block.len).max().unwrap_or(0),
        }
    }

    /// Whether there is one for each of `size` members, and their lengths can be added up.
    #[inline(always)]
    fn suit(&self, size: usize) -> bool {
        let total = match *self {
            Self::Equal(len) => len.checked_mul(size),
            Self::Varied(blocks) if blocks.len() != size => None,
            Self::Varied(blocks) => blocks.iter().try_fold(0usize, |sum, block| sum.checked_add(block.len)),
        };
        total.is_some_and(|total| total <= LONGEST_BUFFER)
    }
}

impl Collective<'_> {
    /// Checks what member `rank` of `size` can tell by itself.
    #[inline(always)]
    pub(crate) fn check(&self, rank: usize, size: usize) -> Result<(), Error> {
        const BLOCKS: &str = "there must be one block for each member, and less than 16 TiB in all";
        let require = |holds: bool, rule| if holds { Ok(()) } else { Err(Error::InvalidArgument(rule)) };
        let member = |root: usize| require(root < size, "the root is not a member of the group");
        let length = |len| require(len <= LONGEST_BUFFER, "a buffer must be shorter than 16 TiB");
        let elements = |operator: &Operator, len| {
            require(operator.count(len) * operator.size() == len, "a length is not a whole number of elements")?;
            length(len)
        };
        match *self {
            Self::Barrier => Ok(()),
            Self::Broadcast { root, len, .. } => member(root).and_then(|()| length(len)),
            Self::Reduce { root, operands } => member(root).and_then(|()| elements(&operands.operator, operands.len)),
            Self::Allreduce(operands) | Self::Scan(operands) | Self::ExclusiveScan(operands) => {
                elements(&operands.operator, operands.len)
            }
            Self::ReduceScatter { blocks, operator, .. } => {
                require(blocks.suit(size), BLOCKS)?;
                (0..size).try_for_each(|member| elements(&operator, blocks.len_of(member)))
            }
            Self::Gather { root, len, blocks, .. } | Self::Scatter { root, len, blocks, .. } => {
                member(root)?;
                if rank == root || matches!(blocks, Blocks::Equal(_)) {
                    require(blocks.suit(size), BLOCKS)?;
                }
                length(len)
            }
            Self::Allgather { blocks, .. } => require(blocks.suit(size), BLOCKS),
            Self::Alltoall { sent, received, .. } => {
                let alike = matches!(sent, Blocks::Equal(_)) == matches!(received, Blocks::Equal(_));
                require(alike, "the blocks sent and received must be both equal or both varied")?;
                require(sent.suit(size) && received.suit(size), BLOCKS)
            }
            Self::Exchange { sends, receives, .. } => sends.iter().chain(receives).try_for_each(|transfer| {
                require(transfer.member < size, "a block's other side is not a member of the group")?;
                length(transfer.block.len)
            }),
        }
    }

    /// How many bytes member `rank` of a checked call sends itself and how many it expects, if those differ.
    #[inline(always)]
    pub(crate) fn own_mismatch(&self, rank: usize) -> Option<(usize, usize)> {
        let has_block = |root, blocks| rank == root || matches!(blocks, Blocks::Equal(_));
        let (sent, expected) = match *self {
            Self::Gather { root, len, blocks, .. } if has_block(root, blocks) => (len, blocks.len_of(rank)),
            Self::Scatter { root, len, blocks, .. } if has_block(root, blocks) => (blocks.len_of(rank), len),
            Self::Alltoall { sent, received, .. } => (sent.len_of(rank), received.len_of(rank)),
            Self::Exchange { sends, receives, .. } => Transfer::own_pairs(sends, receives, rank)
                .map(|(send, receive)| (send.block.len, receive.block.len))
                .max_by_key(|&(sent, expected)| (sent > expected, sent != expected))?,
            _ => return None,
        };
        (sent != expected).then_some((sent, expected))
    }

    /// Which of the collectives it is, as a number below [`KINDS`].
    #[inline(always)]
    pub(crate) fn kind(&self) -> usize {
        let varied = |blocks| usize::from(matches!(blocks, Blocks::Varied(_)));
        match *self {
            Self::Barrier => 0,
            Self::Broadcast { .. } => 1,
            Self::Reduce { .. } => 2,
            Self::Allreduce(_) => 3,
            Self::Scan(_) => 4,
            Self::ExclusiveScan(_) => 5,
            Self::ReduceScatter { .. } => 6,
            Self::Exchange { .. } => 7,
            Self::Gather { blocks, .. } => 8 + varied(blocks),
            Self::Allgather { blocks, .. } => 10 + varied(blocks),
            Self::Scatter { blocks, .. } => 12 + varied(blocks),
            Self::Alltoall { sent, .. } => 14 + varied(sent),
        }
    }

    #[inline(always)]
    pub(crate) fn root(&self) -> Option<usize> {
        match *self {
            Self::Broadcast { root, .. }
            | Self::Reduce { root, .. }
            | Self::Gather { root, .. }
            | Self::Scatter { root, .. } => Some(root),
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) fn signature(&self) -> Signature {
        let reduction = self.operator().and_then(|operator| operator.reduction);
        let call = self.root().unwrap_or(0) * KINDS + self.kind();
        Signature((call as u32) << Signature::REDUCTION_BITS | reduction.map_or(0, |reduction| reduction as u32 + 1))
    }

    /// Whether it is an all-to-all of `size` members in place.
    pub(crate) fn swaps_in_place(&self, size: usize) -> bool {
        let Self::Alltoall { input, sent, output, received } = self else { return false };
        input == output && (0..size).all(|member| sent.get(member) == received.get(member))
    }

    /// The operator, if it reduces.
    #[inline(always)]
    pub(crate) fn operator(&self) -> Option<&Operator> {
        match self {
            Self::Reduce { operands, .. }
            | Self::Allreduce(operands)
            | Self::Scan(operands)
            | Self::ExclusiveScan(operands) => Some(&operands.operator),
            Self::ReduceScatter { operator, .. } => Some(operator),
            _ => None,
        }
    }
}
