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
            // SAFETY: `earlier` is as long as the blocks.
            unsafe { gather(vectors, shift, earlier.as_mut_ptr()) };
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
                if let (Reduction::Sum, &[Vector { address, len, count: 1, .. }]) = (reduction, vectors)
                    // SAFETY: the run is this process's to change, and the operand is as long.
                    && unsafe { add_one(datatype, ptr::with_exposed_provenance_mut(address.wrapping_add(shift)), operand, len) }
                {
                    return;
                }
                let Ok(operator) = Operator::new(reduction, datatype) else { return };
                // SAFETY: each block has its place in the operand, and an operator may work in place.
                each_block(vectors, shift, |block, at, len| unsafe {
                    operator.apply(block, block, operand.add(at), len)
                });
            }
        }
    }
}

/// Most accumulates add one number, which takes less time than finding a vector loop. False if this is not such a one.
///
/// # Safety
///
/// Both pointers are valid for `len` bytes.
#[inline(always)]
unsafe fn add_one(datatype: Datatype, target: *mut u8, operand: *const u8, len: usize) -> bool {
    unsafe fn combine<T>(target: *mut u8, operand: *const u8, add: fn(T, T) -> T) {
        let (target, operand) = (target.cast::<T>(), operand.cast::<T>());
        // SAFETY: each has one number.
        unsafe { target.write_unaligned(add(target.read_unaligned(), operand.read_unaligned())) }
    }
    // SAFETY: each type is as long as the bytes.
    unsafe {
        match (datatype, len) {
            (Datatype::I64 | Datatype::U64, 8) => combine(target, operand, u64::wrapping_add),
            (Datatype::I32 | Datatype::U32, 4) => combine(target, operand, u32::wrapping_add),
            (Datatype::F64, 8) => combine::<f64>(target, operand, |left, right| left + right),
            _ => return false,
        }
    }
    true
}

/// Copies the bytes of `vectors`, each moved by `shift`, to `to`.
///
/// # Safety
///
/// They are this process's to read, and `to` has room for them elsewhere.
#[inline(always)]
pub unsafe fn gather(vectors: &[Vector], shift: usize, to: *mut u8) {
    // SAFETY: each block has its place at `to`.
    each_block(vectors, shift, |block, at, len| unsafe { SharedSegment::copy(block, to.add(at), len) });
}

/// Gives `visit` each block's first byte, its offset among all the blocks' bytes, and its length.
#[inline(always)]
pub fn each_block(vectors: &[Vector], shift: usize, mut visit: impl FnMut(*mut u8, usize, usize)) {
    let mut offset = 0;
    for &vector in vectors {
        for index in 0..vector.count {
            visit(ptr::with_exposed_provenance_mut(vector.block(index).wrapping_add(shift)), offset, vector.len);
            offset += vector.len;
        }
    }
}
