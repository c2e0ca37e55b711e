//! The types of the elements that atomics and reductions work on.

use std::mem::MaybeUninit;

use hawser_transport::Datatype;
use zerocopy::TryFromBytes;

use self::hawser_datatype::*;
use super::argument::variant;
use super::result::Result;

/// The type of an element. A pair is a C struct of a value and an index, and serves reductions alone.
#[repr(C)]
#[derive(Clone, Copy, TryFromBytes)]
pub enum hawser_datatype {
    HAWSER_I8,
    HAWSER_U8,
    HAWSER_I16,
    HAWSER_U16,
    HAWSER_I32,
    HAWSER_U32,
    HAWSER_I64,
    HAWSER_U64,
    HAWSER_I128,
    HAWSER_U128,
    /// IEEE half precision.
    HAWSER_F16,
    /// The upper half of a `float`.
    HAWSER_BF16,
    HAWSER_F32,
    HAWSER_F64,
    HAWSER_COMPLEX_F32,
    HAWSER_COMPLEX_F64,
    HAWSER_PAIR_I16_I32,
    HAWSER_PAIR_I32_I32,
    HAWSER_PAIR_I64_I32,
    HAWSER_PAIR_F32_I32,
    HAWSER_PAIR_F64_I32,
    HAWSER_PAIR_F32_F32,
    HAWSER_PAIR_F64_F64,
}

/// # Safety
///
/// As for [`variant`].
#[inline(always)]
pub unsafe fn datatype(value: MaybeUninit<hawser_datatype>) -> Result<Datatype> {
    // SAFETY: `variant` has this function's requirement.
    Ok(match unsafe { variant(value, "that is no hawser_datatype") }? {
        HAWSER_I8 => Datatype::I8,
        HAWSER_U8 => Datatype::U8,
        HAWSER_I16 => Datatype::I16,
        HAWSER_U16 => Datatype::U16,
        HAWSER_I32 => Datatype::I32,
        HAWSER_U32 => Datatype::U32,
        HAWSER_I64 => Datatype::I64,
        HAWSER_U64 => Datatype::U64,
        HAWSER_I128 => Datatype::I128,
        HAWSER_U128 => Datatype::U128,
        HAWSER_F16 => Datatype::F16,
        HAWSER_BF16 => Datatype::Bf16,
        HAWSER_F32 => Datatype::F32,
        HAWSER_F64 => Datatype::F64,
        HAWSER_COMPLEX_F32 => Datatype::ComplexF32,
        HAWSER_COMPLEX_F64 => Datatype::ComplexF64,
        HAWSER_PAIR_I16_I32 => Datatype::PairI16I32,
        HAWSER_PAIR_I32_I32 => Datatype::PairI32I32,
        HAWSER_PAIR_I64_I32 => Datatype::PairI64I32,
        HAWSER_PAIR_F32_I32 => Datatype::PairF32I32,
        HAWSER_PAIR_F64_I32 => Datatype::PairF64I32,
        HAWSER_PAIR_F32_F32 => Datatype::PairF32F32,
        HAWSER_PAIR_F64_F64 => Datatype::PairF64F64,
    })
}
