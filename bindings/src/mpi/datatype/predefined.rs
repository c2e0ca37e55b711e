//! What the predefined datatypes hold, for reductions.

#![deny(unsafe_code)]

use std::ffi::c_long;
use std::sync::OnceLock;

use foldhash::HashMap;
use hawser_transport::Datatype::{self, *};

use self::Class::*;
use crate::mpi::abi::{self, Handle, Predefined};

/// A predefined datatype that can be reduced.
#[derive(Clone, Copy)]
pub struct Element {
    pub class: Class,
    /// `None` if only the host has loops for it.
    pub datatype: Option<Datatype>,
}

/// The standard's groups of datatypes, each of which allows certain operations.
#[derive(Clone, Copy)]
pub enum Class {
    Signed,
    Unsigned,
    /// Fortran's integers and MPI's own, which have no logical operations.
    Integer,
    Float,
    Complex,
    Boolean,
    /// Fortran's, whose true is 1 or -1 as the compiler pleases.
    Logical,
    Byte,
    IntegerPair,
    FloatPair,
    /// One of C's mixed pairs.
    Pair(Datatype),
    /// A float of 16 bits.
    ShortFloat(Datatype),
    LongDouble,
    LongDoubleComplex,
    LongDoublePair,
}

const LONG_INT: Datatype = if c_long::BITS == 64 { PairI64I32 } else { PairI32I32 };

const CLASSES: &[(Predefined, Class)] = &[
    (Predefined(0x4c00_080b, 0x214, c"ompi_mpi_double"), Float),
    (Predefined(0x4c00_0405, 0x209, c"ompi_mpi_int"), Signed),
    (Predefined(0x4c00_010d, 0x247, c"ompi_mpi_byte"), Byte),
    (Predefined(0x4c00_040a, 0x210, c"ompi_mpi_float"), Float),
    (Predefined(0x4c00_0118, 0x244, c"ompi_mpi_signed_char"), Signed),
    (Predefined(0x4c00_0203, 0x208, c"ompi_mpi_short"), Signed),
    (Predefined(0x4c00_0807, 0x20a, c"ompi_mpi_long"), Signed),
    (Predefined(0x4c00_0809, 0x20b, c"ompi_mpi_long_long_int"), Signed),
    (Predefined(0x4c00_0137, 0x240, c"ompi_mpi_int8_t"), Signed),
    (Predefined(0x4c00_0238, 0x248, c"ompi_mpi_int16_t"), Signed),
    (Predefined(0x4c00_0439, 0x250, c"ompi_mpi_int32_t"), Signed),
    (Predefined(0x4c00_083a, 0x258, c"ompi_mpi_int64_t"), Signed),
    (Predefined(0x4c00_0102, 0x245, c"ompi_mpi_unsigned_char"), Unsigned),
    (Predefined(0x4c00_0204, 0x20c, c"ompi_mpi_unsigned_short"), Unsigned),
    (Predefined(0x4c00_0406, 0x20d, c"ompi_mpi_unsigned"), Unsigned),
    (Predefined(0x4c00_0808, 0x20e, c"ompi_mpi_unsigned_long"), Unsigned),
    (Predefined(0x4c00_0819, 0x20f, c"ompi_mpi_unsigned_long_long"), Unsigned),
    (Predefined(0x4c00_013b, 0x241, c"ompi_mpi_uint8_t"), Unsigned),
    (Predefined(0x4c00_023c, 0x249, c"ompi_mpi_uint16_t"), Unsigned),
    (Predefined(0x4c00_043d, 0x251, c"ompi_mpi_uint32_t"), Unsigned),
    (Predefined(0x4c00_083e, 0x259, c"ompi_mpi_uint64_t"), Unsigned),
    (Predefined(0x4c00_041b, 0x219, c"ompi_mpi_integer"), Integer),
    (Predefined(0x4c00_012d, 0x2c1, c"ompi_mpi_integer1"), Integer),
    (Predefined(0x4c00_022f, 0x2c9, c"ompi_mpi_integer2"), Integer),
    (Predefined(0x4c00_0430, 0x2d1, c"ompi_mpi_integer4"), Integer),
    (Predefined(0x4c00_0831, 0x2d9, c"ompi_mpi_integer8"), Integer),
    (Predefined(0x4c00_0843, 0x201, c"ompi_mpi_aint"), Integer),
    (Predefined(0x4c00_0844, 0x203, c"ompi_mpi_offset"), Integer),
    (Predefined(0x4c00_0845, 0x202, c"ompi_mpi_count"), Integer),
    (Predefined(0x4c00_041c, 0x21a, c"ompi_mpi_real"), Float),
    (Predefined(0x4c00_081f, 0x21c, c"ompi_mpi_dblprec"), Float),
    (Predefined(0x4c00_0427, 0x2d2, c"ompi_mpi_real4"), Float),
    (Predefined(0x4c00_0829, 0x2da, c"ompi_mpi_real8"), Float),
    (Predefined(0x4c00_0840, 0x212, c"ompi_mpi_c_float_complex"), Complex),
    (Predefined(0x4c00_1041, 0x216, c"ompi_mpi_c_double_complex"), Complex),
    (Predefined(0x4c00_0834, 0x213, c"ompi_mpi_cxx_cplex"), Complex),
    (Predefined(0x4c00_1035, 0x217, c"ompi_mpi_cxx_dblcplex"), Complex),
    (Predefined(0x4c00_081e, 0x21b, c"ompi_mpi_cplex"), Complex),
    (Predefined(0x4c00_1022, 0x21d, c"ompi_mpi_dblcplex"), Complex),
    (Predefined(0x4c00_0828, 0x2db, c"ompi_mpi_complex8"), Complex),
    (Predefined(0x4c00_102a, 0x2e3, c"ompi_mpi_complex16"), Complex),
    (Predefined(0x4c00_013f, 0x238, c"ompi_mpi_c_bool"), Boolean),
    (Predefined(0x4c00_0133, 0x239, c"ompi_mpi_cxx_bool"), Boolean),
    (Predefined(0x4c00_041d, 0x218, c"ompi_mpi_logical"), Logical),
    (Predefined(0x4c00_0816, 0x22b, c"ompi_mpi_2int"), IntegerPair),
    (Predefined(0x4c00_0820, 0x232, c"ompi_mpi_2integer"), IntegerPair),
    (Predefined(0x4c00_0821, 0x230, c"ompi_mpi_2real"), FloatPair),
    (Predefined(0x4c00_1023, 0x231, c"ompi_mpi_2dblprec"), FloatPair),
    (Predefined(0x8c00_0000, 0x228, c"ompi_mpi_float_int"), Pair(PairF32I32)),
    (Predefined(0x8c00_0001, 0x229, c"ompi_mpi_double_int"), Pair(PairF64I32)),
    (Predefined(0x8c00_0002, 0x22a, c"ompi_mpi_long_int"), Pair(LONG_INT)),
    (Predefined(0x8c00_0003, 0x22c, c"ompi_mpi_short_int"), Pair(PairI16I32)),
    (Predefined(0x4c00_100c, 0x220, c"ompi_mpi_long_double"), LongDouble),
    (Predefined(0x4c00_2042, 0x224, c"ompi_mpi_c_long_double_complex"), LongDoubleComplex),
    (Predefined(0x4c00_2036, 0x225, c"ompi_mpi_cxx_ldblcplex"), LongDoubleComplex),
    (Predefined(0x8c00_0004, 0x22d, c"ompi_mpi_longdbl_int"), LongDoublePair),
    (Predefined(0x4c00_0226, 0x2ca, c"ompi_mpi_real2"), ShortFloat(F16)),
    // Extensions. Intel MPI and MPICH give bfloat16 different values, and Open MPI has none.
    (Predefined(0x4c00_0246, 0x2f8, c"ompi_mpi_short_float"), ShortFloat(F16)),
    (Predefined(0x4c00_0247, 0x2f9, c"ompi_mpi_bfloat16"), ShortFloat(Bf16)),
    (Predefined(0x4c00_024c, 0x2f9, c"ompi_mpi_bfloat16"), ShortFloat(Bf16)),
];

/// The `size` comes from the host, since those of Fortran's types depend on how it was built.
pub fn element(handle: Handle, size: usize) -> Option<Element> {
    static BY_HANDLE: OnceLock<HashMap<Handle, Class>> = OnceLock::new();
    let resolve = |&(name, class)| Some((abi::get().resolve(name)?, class));
    let class = *BY_HANDLE.get_or_init(|| CLASSES.iter().filter_map(resolve).collect()).get(&handle)?;
    let datatype = match (class, size) {
        (Signed | Integer, 1) => I8,
        (Signed | Integer, 2) => I16,
        (Signed | Integer, 4) => I32,
        (Signed | Integer, 8) => I64,
        (Unsigned | Boolean | Logical | Byte, 1) => U8,
        (Unsigned | Logical, 2) => U16,
        (Unsigned | Logical, 4) => U32,
        (Unsigned | Logical, 8) => U64,
        (Float, 4) => F32,
        (Float, 8) => F64,
        (Complex, 8) => ComplexF32,
        (Complex, 16) => ComplexF64,
        (IntegerPair, 8) => PairI32I32,
        (FloatPair, 8) => PairF32F32,
        (FloatPair, 16) => PairF64F64,
        (Pair(datatype), _) | (ShortFloat(datatype), 2) => datatype,
        (LongDouble | LongDoubleComplex | LongDoublePair, _) => return Some(Element { class, datatype: None }),
        _ => return None,
    };
    Some(Element { class, datatype: Some(datatype) })
}
