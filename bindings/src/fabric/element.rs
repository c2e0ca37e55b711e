//! libfabric's names for the types of elements, and for the operations on them.

use hawser_transport::{AtomicOp, Datatype, Reduction};

use super::error::{Errno, Result};
use super::sys::*;

/// Added to `fi_datatype` in 2.x.
const FLOAT16: fi_datatype = FI_UINT128 + 1;
const BFLOAT16: fi_datatype = FI_UINT128 + 2;

#[inline(always)]
pub fn datatype(datatype: fi_datatype) -> Result<Datatype> {
    Ok(match datatype {
        FI_INT8 => Datatype::I8,
        FI_UINT8 => Datatype::U8,
        FI_INT16 => Datatype::I16,
        FI_UINT16 => Datatype::U16,
        FI_INT32 => Datatype::I32,
        FI_UINT32 => Datatype::U32,
        FI_INT64 => Datatype::I64,
        FI_UINT64 => Datatype::U64,
        FI_INT128 => Datatype::I128,
        FI_UINT128 => Datatype::U128,
        FLOAT16 => Datatype::F16,
        BFLOAT16 => Datatype::Bf16,
        FI_FLOAT => Datatype::F32,
        FI_DOUBLE => Datatype::F64,
        FI_FLOAT_COMPLEX => Datatype::ComplexF32,
        FI_DOUBLE_COMPLEX => Datatype::ComplexF64,
        _ => return Err(Errno(FI_EOPNOTSUPP)),
    })
}

/// The size of an element that is only to be moved, which a `long double` can be too.
pub fn size(of: fi_datatype) -> Result<usize> {
    match of {
        FI_LONG_DOUBLE => Ok(size_of::<fi_long_double>()),
        FI_LONG_DOUBLE_COMPLEX => Ok(2 * size_of::<fi_long_double>()),
        _ => datatype(of).map(Datatype::size),
    }
}

pub fn reduction(op: fi_op) -> Result<Reduction> {
    Ok(match op {
        FI_MIN => Reduction::Min,
        FI_MAX => Reduction::Max,
        FI_SUM => Reduction::Sum,
        FI_PROD => Reduction::Prod,
        FI_LOR => Reduction::LogicalOr,
        FI_LAND => Reduction::LogicalAnd,
        FI_BOR => Reduction::BitOr,
        FI_BAND => Reduction::BitAnd,
        FI_LXOR => Reduction::LogicalXor,
        FI_BXOR => Reduction::BitXor,
        _ => return Err(Errno(FI_EOPNOTSUPP)),
    })
}

#[inline(always)]
pub fn atomic_op(op: fi_op) -> Result<AtomicOp> {
    Ok(match op {
        FI_MIN => AtomicOp::Min,
        FI_MAX => AtomicOp::Max,
        FI_SUM => AtomicOp::Sum,
        FI_PROD => AtomicOp::Prod,
        FI_LOR => AtomicOp::LogicalOr,
        FI_LAND => AtomicOp::LogicalAnd,
        FI_BOR => AtomicOp::BitOr,
        FI_BAND => AtomicOp::BitAnd,
        FI_LXOR => AtomicOp::LogicalXor,
        FI_BXOR => AtomicOp::BitXor,
        FI_ATOMIC_READ => AtomicOp::Read,
        FI_ATOMIC_WRITE => AtomicOp::Write,
        FI_CSWAP => AtomicOp::SwapIfEq,
        FI_CSWAP_NE => AtomicOp::SwapIfNe,
        FI_CSWAP_LE => AtomicOp::SwapIfLe,
        FI_CSWAP_LT => AtomicOp::SwapIfLt,
        FI_CSWAP_GE => AtomicOp::SwapIfGe,
        FI_CSWAP_GT => AtomicOp::SwapIfGt,
        FI_MSWAP => AtomicOp::MaskedSwap,
        _ => return Err(Errno(FI_EOPNOTSUPP)),
    })
}
