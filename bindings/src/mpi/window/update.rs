//! What a piece of an operation does to its target's memory.

use std::ptr;

use hawser_transport::raw::{Operator, SharedSegment};
use hawser_transport::{Datatype, Reduction};
use zerocopy::TryFromBytes;

use crate::mpi::datatype::Vector;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    Keep,
    Replace,
    /// Replaces all the bytes if they all equal those that follow the operand.
    SwapIfEqual,
    /// The reduction is defined on the datatype.
    Reduce(Reduction, Datatype),
}

impl Update {
    /// How many bytes of input it takes for each byte of the target.
    #[inline(always)]
    pub fn inputs(self) -> usize {
        match self {
            Self::Keep => 0,
            Self::Replace | Self::Reduce(..) => 1,
            Self::SwapIfEqual => 2,
        }
    }

    #[inline(always)]
    pub fn encode(self) -> [u8; 3] {
        match self {
            Self::Keep => [0; 3],
            Self::Replace => [1, 0, 0],
            Self::SwapIfEqual => [2, 0, 0],
            Self::Reduce(reduction, datatype) => [3, reduction as u8, datatype as u8],
        }
    }

    #[inline(always)]
    pub fn decode([kind, reduction, datatype]: [u8; 3]) -> Option<Self> {
        match kind {
            0 => Some(Self::Keep),
            1 => Some(Self::Replace),
            2 => Some(Self::SwapIfEqual),
            3 => Some(Self::Reduce(
                Reduction::try_read_from_bytes(&[reduction]).ok()?,
                Datatype::try_read_from_bytes(&[datatype]).ok()?,
            )),
            _ => None,
        }
    }

    /// Changes the bytes of `vectors`, each moved by `shift`, and copies what they held to `earlier` unless that is
    /// empty. A swap needs `earlier`.
    ///
    /// # Safety
    ///
    /// Those bytes are this process's to read and write. `earlier` is empty or as long as they are, `input` is
    /// [so many](Self::inputs) times as long, and neither overlaps them.
    #[inline(always)]
    pub unsafe fn apply(self, vectors: &[Vector], shift: usize, input: &[u8], earlier: &mut [u8]) {
        if !earlier.is_empty() {
            let earlier = earlier.as_mut_ptr();
            // SAFETY: each block has its place in `earlier`.
            each_block(vectors, shift, |block, at, len| unsafe { SharedSegment::copy(block, earlier.add(at), len) });
        }
        let operand = input.as_ptr();
        match self {
            Self::Keep => {}
            Self::SwapIfEqual if input[earlier.len()..] != *earlier => {}
            Self::Replace | Self::SwapIfEqual => {
                // SAFETY: each block has its place in the operand.
                each_block(vectors, shift, |block, at, len| unsafe {
                    SharedSegment::copy(operand.add(at), block, len)
                });
            }
            Self::Reduce(reduction, datatype) => {
                let Ok(operator) = Operator::new(reduction, datatype) else { return };
                // SAFETY: each block has its place in the operand, and an operator may work in place.
                each_block(vectors, shift, |block, at, len| unsafe {
                    operator.apply(block, block, operand.add(at), len)
                });
            }
        }
    }
}

/// Gives `visit` each block's first byte, its offset among all the blocks' bytes, and its length.
#[inline(always)]
pub fn each_block(vectors: &[Vector], shift: usize, mut visit: impl FnMut(*mut u8, usize, usize)) {
    let mut offset = 0;
    for vector in vectors {
        for index in 0..vector.count {
            visit(ptr::with_exposed_provenance_mut(vector.block(index).wrapping_add(shift)), offset, vector.len);
            offset += vector.len;
        }
    }
}
