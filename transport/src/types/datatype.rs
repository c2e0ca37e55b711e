//! The types of the elements that reductions and atomic operations work on.

/// The type of an element, in this host's byte order.
///
/// A value-index pair is laid out as a C struct of the two, padding included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, zerocopy::TryFromBytes)]
#[repr(u8)]
#[non_exhaustive]
pub enum Datatype {
    /// `i8`.
    I8,
    /// `u8`.
    U8,
    /// `i16`.
    I16,
    /// `u16`.
    U16,
    /// `i32`.
    I32,
    /// `u32`.
    U32,
    /// `i64`.
    I64,
    /// `u64`.
    U64,
    /// `i128`.
    I128,
    /// `u128`.
    U128,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// A complex number of two `f32`.
    ComplexF32,
    /// A complex number of two `f64`.
    ComplexF64,
    /// An `i16` value and an `i32` index.
    PairI16I32,
    /// An `i32` value and an `i32` index.
    PairI32I32,
    /// An `i64` value and an `i32` index.
    PairI64I32,
    /// An `f32` value and an `i32` index.
    PairF32I32,
    /// An `f64` value and an `i32` index.
    PairF64I32,
    /// An `f32` value and an `f32` index, as Fortran has them.
    PairF32F32,
    /// An `f64` value and an `f64` index, as Fortran has them.
    PairF64F64,
}

impl Datatype {
    /// The bytes from one element to the next.
    #[inline]
    pub const fn size(self) -> usize {
        use Datatype::*;
        match self {
            I8 | U8 => 1,
            I16 | U16 | F16 | Bf16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | ComplexF32 | PairI16I32 | PairI32I32 | PairF32I32 | PairF32F32 => 8,
            I128 | U128 | ComplexF64 | PairI64I32 | PairF64I32 | PairF64F64 => 16,
        }
    }
}
