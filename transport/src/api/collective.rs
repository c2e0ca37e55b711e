//! Collectives on typed buffers, and their checked translation to raw ones.

use std::ops::Range;
use std::ptr;

use super::{Element, Operator};
use crate::Error;
use crate::raw::{self, Block, Blocks, Memory, Operands};

/// What the members of a [`Group`](crate::Group) do together.
///
/// Each member gives an input and an output, or one buffer to work in place. One that it has no use for may be empty.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Collective<'a, T> {
    /// Ends at no member before all have begun it.
    Barrier,
    /// Copies the root's buffer to the others'. It is always in place.
    Broadcast {
        /// The member that has the elements.
        root: usize,
    },
    /// Combines all inputs into the root's output.
    Reduce {
        /// The only member with an output.
        root: usize,
        /// Combines them.
        operator: &'a Operator<T>,
    },
    /// Combines all inputs into every output.
    Allreduce(&'a Operator<T>),
    /// Gives each member the inputs up to its own, combined.
    Scan(&'a Operator<T>),
    /// Gives each member the inputs before its own, combined. The first member's output is left alone.
    ExclusiveScan(&'a Operator<T>),
    /// Combines all inputs, and gives each member its part. In place, that part goes to the start of the buffer.
    ReduceScatter {
        /// Of the input. The lengths are the same on all members.
        parts: Parts<'a>,
        /// Combines them.
        operator: &'a Operator<T>,
    },
    /// Puts each member's input in its part of the root's output. In place, the root's is there already.
    Gather {
        /// The only member with an output.
        root: usize,
        /// Of the output. Only the root's ranges are read.
        parts: Parts<'a>,
    },
    /// Gives each member its part of the root's input. In place, the root's stays where it is.
    Scatter {
        /// The only member with an input.
        root: usize,
        /// Of the input. Only the root's ranges are read.
        parts: Parts<'a>,
    },
    /// Puts each member's input in its part of every output. In place, its own is there already.
    ///
    /// The lengths of the parts are the same on all members.
    Allgather(Parts<'a>),
    /// Puts part `j` of member `i`'s input in part `i` of member `j`'s output.
    Alltoall {
        /// Of the input. In place, they are the same as `received`.
        sent: Parts<'a>,
        /// Of the output.
        received: Parts<'a>,
    },
}

/// How a buffer is divided among the members. All use the same variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parts<'a> {
    /// Into equal parts, in rank order.
    Equal,
    /// A range of elements for each member, in any order and with any gaps.
    Varied(&'a [Range<usize>]),
}

/// The memory of a collective: `(input, output)` or one buffer to work in place, as slices or as vectors.
pub trait Buffers<T>: sealed::Lend<T> {}

pub(super) mod sealed {
    /// An input, and an output. In place they are equal.
    pub struct Lent<T>(pub Option<*const [T]>, pub *mut [T]);

    pub trait Lend<T> {
        /// The memory stays where it is when `self` moves.
        fn lend(&mut self) -> Lent<T>;
    }
}

use sealed::{Lend, Lent};

macro_rules! buffers {
    ($($type:ty: |$this:ident| $lent:expr;)*) => { $(
        impl<T> Buffers<T> for $type {}

        impl<T> Lend<T> for $type {
            #[inline]
            fn lend(&mut self) -> Lent<T> {
                let $this = self;
                $lent
            }
        }
    )* };
}

buffers! {
    &mut [T]: |buffer| Lent(None, *buffer);
    (&[T], &mut [T]): |pair| Lent(Some(pair.0), pair.1);
    Vec<T>: |buffer| Lent(None, elements(buffer));
    (Vec<T>, Vec<T>): |pair| Lent(Some(elements(&mut pair.0)), elements(&mut pair.1));
}

fn elements<T>(vector: &mut Vec<T>) -> *mut [T] {
    ptr::slice_from_raw_parts_mut(vector.as_mut_ptr(), vector.len())
}

fn require(holds: bool, rule: &'static str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::InvalidArgument(rule)) }
}

impl Parts<'_> {
    /// The blocks of a buffer of `len` bytes, all of which lie within it.
    #[inline]
    fn blocks<'b, T>(self, len: usize, size: usize, list: &'b mut Vec<Block>) -> Result<Blocks<'b>, Error> {
        let Self::Varied(ranges) = self else {
            require(len.is_multiple_of(size * size_of::<T>()), "the buffer does not divide equally among the members")?;
            return Ok(Blocks::Equal(len / size));
        };
        require(ranges.len() == size, "there must be one range for each member")?;
        for Range { start, end } in ranges {
            let within = start <= end && end.checked_mul(size_of::<T>()).is_some_and(|end| end <= len);
            require(within, "a member's range lies outside the buffer")?;
            list.push(Block { offset: (start * size_of::<T>()) as isize, len: (end - start) * size_of::<T>() });
        }
        Ok(Blocks::Varied(list))
    }

    /// The same for a member that is not the root, and knows only its own length.
    fn at_non_root(self, len: usize) -> Blocks<'static> {
        if self == Self::Equal { Blocks::Equal(len) } else { Blocks::Varied(&[]) }
    }
}

impl<T: Element> Collective<'_, T> {
    pub(super) fn operator(&self) -> Option<&Operator<T>> {
        match *self {
            Self::Reduce { operator, .. } | Self::ReduceScatter { operator, .. } => Some(operator),
            Self::Allreduce(operator) | Self::Scan(operator) | Self::ExclusiveScan(operator) => Some(operator),
            _ => None,
        }
    }

    /// The raw form, which touches nothing outside the buffers and writes only to the output.
    #[inline(always)]
    pub(super) fn lower<'b>(
        &self,
        Lent(apart, output): Lent<T>,
        group: &raw::Group,
        [first, second]: &'b mut [Vec<Block>; 2],
    ) -> Result<raw::Collective<'b>, Error> {
        use raw::Collective as Raw;
        const OWN_PART: &str = "this member's buffer and its part differ in length";
        let (rank, size, in_place, input) = (group.rank(), group.size(), apart.is_none(), apart.unwrap_or(output));
        let (input_len, output_len) = (input.len() * size_of::<T>(), output.len() * size_of::<T>());
        let (input, output) = (input.cast::<u8>(), output.cast::<u8>());
        let operands = |operator: &Operator<T>, has_output: bool| {
            require(!has_output || input_len == output_len, "the input and the output differ in length")?;
            Ok::<_, Error>(Operands { input, output, len: input_len, operator: operator.raw })
        };
        // This member's own buffer, which in place is its block of the whole one.
        let own = |blocks: Blocks<'_>, start: *const u8, len: usize| {
            let block = blocks.of(start, rank);
            require(in_place || block.len == len, OWN_PART)?;
            Ok::<_, Error>(if in_place { (block.memory, block.len) } else { (start.into(), len) })
        };
        Ok(match *self {
            Self::Barrier => Raw::Barrier,
            Self::Broadcast { root } => {
                require(in_place, "a broadcast takes one buffer")?;
                Raw::Broadcast { root, buffer: output.into(), len: output_len }
            }
            Self::Reduce { root, operator } => Raw::Reduce { root, operands: operands(operator, rank == root)? },
            Self::Allreduce(operator) => Raw::Allreduce(operands(operator, true)?),
            Self::Scan(operator) => Raw::Scan(operands(operator, true)?),
            Self::ExclusiveScan(operator) => Raw::ExclusiveScan(operands(operator, true)?),
            Self::ReduceScatter { parts, operator } => {
                let blocks = parts.blocks::<T>(input_len, size, first)?;
                own(blocks, output, output_len)?;
                Raw::ReduceScatter { input, blocks, output, operator: operator.raw }
            }
            Self::Gather { root, parts } if rank != root => Raw::Gather {
                root,
                input: input.into(),
                len: input_len,
                output: Memory::NONE,
                blocks: parts.at_non_root(input_len),
            },
            Self::Gather { root, parts } => {
                let blocks = parts.blocks::<T>(output_len, size, first)?;
                let (input, len) = own(blocks, input, input_len)?;
                Raw::Gather { root, input, len, output: output.into(), blocks }
            }
            Self::Scatter { root, parts } if rank != root => Raw::Scatter {
                root,
                input: Memory::NONE,
                blocks: parts.at_non_root(output_len),
                output: output.into(),
                len: output_len,
            },
            Self::Scatter { root, parts } => {
                let blocks = parts.blocks::<T>(input_len, size, first)?;
                let (output, len) = own(blocks, output, output_len)?;
                Raw::Scatter { root, input: input.into(), blocks, output, len }
            }
            Self::Allgather(parts) => {
                let blocks = parts.blocks::<T>(output_len, size, first)?;
                Raw::Allgather { input: own(blocks, input, input_len)?.0, output: output.into(), blocks }
            }
            Self::Alltoall { sent, received } => {
                require(!in_place || sent == received, "in place, the parts sent and received must be the same")?;
                let (sent, received) =
                    (sent.blocks::<T>(input_len, size, first)?, received.blocks::<T>(output_len, size, second)?);
                Raw::Alltoall { input: input.into(), sent, output: output.into(), received }
            }
        })
    }
}
