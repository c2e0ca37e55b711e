//! Atomic operations: which there are, and what each does to a target's memory.

use std::cmp::Ordering;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use std::sync::{Mutex, PoisonError};
use std::{ptr, slice};

use half::{bf16, f16};
use zerocopy::FromBytes;

use crate::reduce::Kernel;
use crate::reduce::Reduction;
use crate::types::limits::MAX_ATOMIC;
use crate::types::{Datatype, Error};

/// What an atomic operation does to each element of the target, given an operand and perhaps a value to compare.
///
/// An aligned element of up to 8 bytes changes by the processor's own atomic instructions. Any other is atomic among
/// Hawser's operations only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Keeps the lesser.
    Min,
    /// Keeps the greater.
    Max,
    /// Adds the operand. Integers wrap.
    Sum,
    /// Multiplies by the operand.
    Prod,
    /// 1 if either is not zero, else 0.
    LogicalOr,
    /// 1 if neither is zero, else 0.
    LogicalAnd,
    /// Sets the operand's bits.
    BitOr,
    /// Keeps the operand's bits.
    BitAnd,
    /// 1 if just one is zero, else 0.
    LogicalXor,
    /// Flips the operand's bits.
    BitXor,
    /// Changes nothing, and takes no operand.
    Read,
    /// Stores the operand.
    Write,
    /// Stores the operand if `compare == element`.
    SwapIfEq,
    /// Stores the operand if `compare != element`.
    SwapIfNe,
    /// Stores the operand if `compare <= element`.
    SwapIfLe,
    /// Stores the operand if `compare < element`.
    SwapIfLt,
    /// Stores the operand if `compare >= element`.
    SwapIfGe,
    /// Stores the operand if `compare > element`.
    SwapIfGt,
    /// Stores those bits of the operand that are set in `compare`.
    MaskedSwap,
}

/// The types that atomics take, each at the index that names it on the wire.
pub(crate) const NUMBERS: [Datatype; 16] = {
    use Datatype::*;
    [I8, U8, I16, U16, I32, U32, I64, U64, I128, U128, F16, Bf16, F32, F64, ComplexF32, ComplexF64]
};
const WIDEST: usize = 16;

/// Orders the elements that the processor cannot, between domains that share memory.
static AWKWARD: Mutex<()> = Mutex::new(());

impl AtomicOp {
    /// Each at the index that names it on the wire.
    pub(crate) const ALL: [Self; 19] = {
        use AtomicOp::*;
        [
            Min, Max, Sum, Prod, LogicalOr, LogicalAnd, BitOr, BitAnd, LogicalXor, BitXor, Read, Write, SwapIfEq,
            SwapIfNe, SwapIfLe, SwapIfLt, SwapIfGe, SwapIfGt, MaskedSwap,
        ]
    };

    /// Whether it is defined on `datatype`. Bits need integers, and an order needs integers or floats.
    #[inline]
    pub fn supports(self, datatype: Datatype) -> bool {
        use AtomicOp::*;
        let last = match self {
            BitOr | BitAnd | BitXor | MaskedSwap => Datatype::U128,
            Min | Max | SwapIfLe | SwapIfLt | SwapIfGe | SwapIfGt => Datatype::F64,
            _ => Datatype::ComplexF64,
        };
        datatype as u8 <= last as u8
    }

    /// Whether it takes values to compare.
    #[inline]
    pub fn compares(self) -> bool {
        self as u8 >= Self::SwapIfEq as u8
    }

    /// Whether it can be done to `len` bytes of `datatype`.
    #[inline]
    pub(crate) fn check(self, datatype: Datatype, len: usize) -> Result<(), Error> {
        if !self.supports(datatype) {
            Err(Error::InvalidArgument("the atomic operation is not defined on this type"))
        } else if len > MAX_ATOMIC {
            Err(Error::TooLong { len, limit: MAX_ATOMIC })
        } else if len & (datatype.size() - 1) != 0 {
            Err(Error::InvalidArgument("an atomic's buffers must hold whole elements"))
        } else {
            Ok(())
        }
    }

    /// Changes the `len` bytes at `target`, and copies what they held to `earlier`, unless that is empty.
    ///
    /// `operands` is the operands and then the values to compare, as far as the operation takes them.
    ///
    /// # Safety
    /// The bytes are readable, and unless this is `Read`, writable.
    #[inline]
    pub(crate) unsafe fn apply(
        self,
        datatype: Datatype,
        target: *mut u8,
        len: usize,
        operands: &[u8],
        earlier: &mut [u8],
    ) {
        let (size, kernel) = (datatype.size(), self.reduction().and_then(|reduction| reduction.kernel(datatype)));
        let (operands, compares) = operands.split_at(len.min(operands.len()));
        let rule = Rule { op: self, datatype, kernel };
        // SAFETY: the caller vouches for the memory, and each atomic type is used only where it is aligned.
        unsafe {
            macro_rules! by_processor {
                ($atomic:ty, $word:ty) => {
                    for at in (0..len).step_by(size_of::<$word>()) {
                        let change = |old: $word| {
                            let mut bytes = old.to_ne_bytes();
                            rule.change(&mut bytes, operands, compares, at);
                            Some(<$word>::from_ne_bytes(bytes)).filter(|new| *new != old)
                        };
                        let (Ok(old) | Err(old)) =
                            <$atomic>::from_ptr(target.add(at).cast()).fetch_update(SeqCst, SeqCst, change);
                        keep(earlier, at, &old.to_ne_bytes());
                    }
                };
            }
            match if target.addr() & (size - 1) == 0 { size } else { 0 } {
                8 => by_processor!(AtomicU64, u64),
                4 => by_processor!(AtomicU32, u32),
                2 => by_processor!(AtomicU16, u16),
                1 => by_processor!(AtomicU8, u8),
                _ => rule.apply_under_lock(target, len, operands, compares, earlier),
            }
        }
    }

    #[inline]
    fn reduction(self) -> Option<Reduction> {
        Some(match self {
            Self::Min => Reduction::Min,
            Self::Max => Reduction::Max,
            Self::Sum => Reduction::Sum,
            Self::Prod => Reduction::Prod,
            Self::LogicalOr => Reduction::LogicalOr,
            Self::LogicalAnd => Reduction::LogicalAnd,
            Self::LogicalXor => Reduction::LogicalXor,
            Self::BitOr => Reduction::BitOr,
            Self::BitAnd => Reduction::BitAnd,
            Self::BitXor => Reduction::BitXor,
            _ => return None,
        })
    }
}

/// How one operation changes one element.
#[derive(Clone, Copy)]
struct Rule {
    op: AtomicOp,
    datatype: Datatype,
    kernel: Option<Kernel>,
}

impl Rule {
    /// Changes a copy of the element that lies `at` bytes into the vector.
    #[inline(always)]
    fn change(self, element: &mut [u8], operands: &[u8], compares: &[u8], at: usize) {
        let Some(operand) = operands.get(at..at + element.len()) else { return };
        match (self.kernel, compares.get(at..at + element.len())) {
            // SAFETY: both are one element of the kernel's type.
            (Some(kernel), _) => unsafe {
                let element = element.as_mut_ptr();
                kernel(element, element, operand.as_ptr(), 1);
            },
            (None, Some(compare)) => self.swap(element, operand, compare),
            (None, None) => element.copy_from_slice(operand),
        }
    }

    fn swap(self, element: &mut [u8], operand: &[u8], compare: &[u8]) {
        let order = || order(self.datatype, compare, element);
        let swaps = match self.op {
            AtomicOp::SwapIfEq => order().is_some_and(Ordering::is_eq),
            AtomicOp::SwapIfNe => order().is_none_or(Ordering::is_ne),
            AtomicOp::SwapIfLe => order().is_some_and(Ordering::is_le),
            AtomicOp::SwapIfLt => order().is_some_and(Ordering::is_lt),
            AtomicOp::SwapIfGe => order().is_some_and(Ordering::is_ge),
            AtomicOp::SwapIfGt => order().is_some_and(Ordering::is_gt),
            _ => {
                let bytes = element.iter_mut().zip(operand).zip(compare);
                return bytes.for_each(|((byte, operand), mask)| *byte = operand & mask | *byte & !mask);
            }
        };
        if swaps {
            element.copy_from_slice(operand);
        }
    }

    /// # Safety
    /// As for [`AtomicOp::apply`].
    #[inline(never)]
    unsafe fn apply_under_lock(
        self,
        target: *mut u8,
        len: usize,
        operands: &[u8],
        compares: &[u8],
        earlier: &mut [u8],
    ) {
        let _order = AWKWARD.lock().unwrap_or_else(PoisonError::into_inner);
        let (size, mut copy) = (self.datatype.size(), [0; WIDEST]);
        for at in (0..len).step_by(size) {
            // SAFETY: the element lies within the caller's bytes, and the copy is wide enough for any.
            unsafe {
                ptr::copy_nonoverlapping(target.add(at), copy.as_mut_ptr(), size);
                let element = slice::from_raw_parts_mut(copy.as_mut_ptr(), size);
                keep(earlier, at, element);
                if self.op != AtomicOp::Read {
                    self.change(element, operands, compares, at);
                    ptr::copy_nonoverlapping(element.as_ptr(), target.add(at), size);
                }
            }
        }
    }
}

#[inline(always)]
fn keep(earlier: &mut [u8], at: usize, element: &[u8]) {
    if let Some(place) = earlier.get_mut(at..at + element.len()) {
        place.copy_from_slice(element);
    }
}

/// Complex numbers come out equal only if they are, which is all that is asked of them.
fn order(datatype: Datatype, left: &[u8], right: &[u8]) -> Option<Ordering> {
    fn by<T: FromBytes, K: PartialOrd>(left: &[u8], right: &[u8], key: fn(T) -> K) -> Option<Ordering> {
        key(T::read_from_bytes(left).ok()?).partial_cmp(&key(T::read_from_bytes(right).ok()?))
    }
    fn plain<T: FromBytes + PartialOrd>(left: &[u8], right: &[u8]) -> Option<Ordering> {
        by(left, right, |value: T| value)
    }
    match datatype {
        Datatype::I8 => plain::<i8>(left, right),
        Datatype::U8 => plain::<u8>(left, right),
        Datatype::I16 => plain::<i16>(left, right),
        Datatype::U16 => plain::<u16>(left, right),
        Datatype::I32 => plain::<i32>(left, right),
        Datatype::U32 => plain::<u32>(left, right),
        Datatype::I64 => plain::<i64>(left, right),
        Datatype::U64 => plain::<u64>(left, right),
        Datatype::I128 => plain::<i128>(left, right),
        Datatype::U128 => plain::<u128>(left, right),
        Datatype::F16 => by(left, right, f16::from_bits),
        Datatype::Bf16 => by(left, right, bf16::from_bits),
        Datatype::F32 => plain::<f32>(left, right),
        Datatype::F64 => plain::<f64>(left, right),
        Datatype::ComplexF32 => plain::<[f32; 2]>(left, right),
        Datatype::ComplexF64 => plain::<[f64; 2]>(left, right),
        _ => None,
    }
}

#[test]
fn the_tables_follow_the_enums_and_every_reducing_operation_has_its_kernels() {
    assert!(NUMBERS.iter().enumerate().all(|(index, datatype)| *datatype as usize == index));
    for (index, op) in AtomicOp::ALL.into_iter().enumerate() {
        assert_eq!(op as usize, index);
        assert!(!op.supports(Datatype::PairI16I32));
        if let Some(reduction) = op.reduction() {
            assert_eq!(
                NUMBERS.map(|datatype| op.supports(datatype)),
                NUMBERS.map(|datatype| reduction.supports(datatype))
            );
        }
    }
}
