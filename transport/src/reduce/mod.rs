//! Reductions: which operations there are, and the loop that does each on each type.

mod kernels;
mod operations;
mod operator;

pub use operator::{CombineFn, Operator};

use crate::types::Datatype;

/// A predefined way to combine two elements.
///
/// Integers wrap. A logical operation takes zero as false, and gives 0 or 1. `Min` and `Max` keep the left operand
/// unless the right one is strictly better, so a NaN on the right is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, zerocopy::TryFromBytes)]
#[repr(u8)]
#[non_exhaustive]
pub enum Reduction {
    /// The lesser, of integers or floats.
    Min,
    /// The greater, of integers or floats.
    Max,
    /// The sum of numbers.
    Sum,
    /// The product of numbers.
    Prod,
    /// Whether both numbers are true.
    LogicalAnd,
    /// Whether either number is true.
    LogicalOr,
    /// Whether just one number is true.
    LogicalXor,
    /// The bits set in both integers.
    BitAnd,
    /// The bits set in either integer.
    BitOr,
    /// The bits set in just one integer.
    BitXor,
    /// The pair with the lesser value, or of equals the lesser index.
    MinLoc,
    /// The pair with the greater value, or of equals the lesser index.
    MaxLoc,
}

impl Reduction {
    /// Whether it is defined on `datatype`.
    pub fn supports(self, datatype: Datatype) -> bool {
        self.kernel(datatype).is_some()
    }

    /// Its loop for `datatype`, with the widest vectors that this processor has.
    #[inline]
    pub(crate) fn kernel(self, datatype: Datatype) -> Option<Kernel> {
        kernels::select(self, datatype)
    }
}

/// `kernel(out, left, right, count)` sets `out[i]` to `left[i]` combined with `right[i]`, for `count` elements.
///
/// The pointers need no alignment. `out` may equal either operand, and otherwise overlaps neither.
pub(crate) type Kernel = unsafe fn(*mut u8, *const u8, *const u8, usize);
