//! How MPI's datatypes lie in memory, and what the predefined ones hold.

use std::ffi::{CStr, c_int, c_long};
use std::ptr::null_mut;
use std::sync::OnceLock;

use self::Class::*;
use crate::abi::{Abi, ByHandle, Handle, Predefined};
use crate::hawser::*;
use crate::pmpi;

#[derive(Clone, Copy, Default)]
pub struct Datatype {
    pub handle: Handle,
    /// The bytes of data in one element.
    pub size: usize,
    /// The bytes from one element to the next.
    pub extent: isize,
    /// Whether elements in memory are just what packing them would give.
    pub is_dense: bool,
    /// What reductions take it for.
    pub element: Option<(Class, hawser_datatype)>,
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
    Pair(hawser_datatype),
    Text,
}

const fn row(mpich: u32, open_mpi: &'static CStr, class: Class) -> (Predefined, Class) {
    (Predefined(mpich, open_mpi), class)
}

const LONG_INT: hawser_datatype = if c_long::BITS == 64 { HAWSER_PAIR_I64_I32 } else { HAWSER_PAIR_I32_I32 };

/// Sizes are asked of MPI, since those of Fortran's types depend on how it was built.
const PREDEFINED: &[(Predefined, Class)] = &[
    row(0x4c00_080b, c"ompi_mpi_double", Float),
    row(0x4c00_0405, c"ompi_mpi_int", Signed),
    row(0x4c00_010d, c"ompi_mpi_byte", Byte),
    row(0x4c00_040a, c"ompi_mpi_float", Float),
    row(0x4c00_0101, c"ompi_mpi_char", Text),
    row(0x4c00_010f, c"ompi_mpi_packed", Text),
    row(0x4c00_011a, c"ompi_mpi_character", Text),
    row(0x4c00_0118, c"ompi_mpi_signed_char", Signed),
    row(0x4c00_0203, c"ompi_mpi_short", Signed),
    row(0x4c00_0807, c"ompi_mpi_long", Signed),
    row(0x4c00_0809, c"ompi_mpi_long_long_int", Signed),
    row(0x4c00_0137, c"ompi_mpi_int8_t", Signed),
    row(0x4c00_0238, c"ompi_mpi_int16_t", Signed),
    row(0x4c00_0439, c"ompi_mpi_int32_t", Signed),
    row(0x4c00_083a, c"ompi_mpi_int64_t", Signed),
    row(0x4c00_0102, c"ompi_mpi_unsigned_char", Unsigned),
    row(0x4c00_0204, c"ompi_mpi_unsigned_short", Unsigned),
    row(0x4c00_0406, c"ompi_mpi_unsigned", Unsigned),
    row(0x4c00_0808, c"ompi_mpi_unsigned_long", Unsigned),
    row(0x4c00_0819, c"ompi_mpi_unsigned_long_long", Unsigned),
    row(0x4c00_013b, c"ompi_mpi_uint8_t", Unsigned),
    row(0x4c00_023c, c"ompi_mpi_uint16_t", Unsigned),
    row(0x4c00_043d, c"ompi_mpi_uint32_t", Unsigned),
    row(0x4c00_083e, c"ompi_mpi_uint64_t", Unsigned),
    row(0x4c00_041b, c"ompi_mpi_integer", Integer),
    row(0x4c00_012d, c"ompi_mpi_integer1", Integer),
    row(0x4c00_022f, c"ompi_mpi_integer2", Integer),
    row(0x4c00_0430, c"ompi_mpi_integer4", Integer),
    row(0x4c00_0831, c"ompi_mpi_integer8", Integer),
    row(0x4c00_0843, c"ompi_mpi_aint", Integer),
    row(0x4c00_0844, c"ompi_mpi_offset", Integer),
    row(0x4c00_0845, c"ompi_mpi_count", Integer),
    row(0x4c00_041c, c"ompi_mpi_real", Float),
    row(0x4c00_081f, c"ompi_mpi_dblprec", Float),
    row(0x4c00_0427, c"ompi_mpi_real4", Float),
    row(0x4c00_0829, c"ompi_mpi_real8", Float),
    row(0x4c00_0840, c"ompi_mpi_c_float_complex", Complex),
    row(0x4c00_1041, c"ompi_mpi_c_double_complex", Complex),
    row(0x4c00_0834, c"ompi_mpi_cxx_cplex", Complex),
    row(0x4c00_1035, c"ompi_mpi_cxx_dblcplex", Complex),
    row(0x4c00_081e, c"ompi_mpi_cplex", Complex),
    row(0x4c00_1022, c"ompi_mpi_dblcplex", Complex),
    row(0x4c00_0828, c"ompi_mpi_complex8", Complex),
    row(0x4c00_102a, c"ompi_mpi_complex16", Complex),
    row(0x4c00_013f, c"ompi_mpi_c_bool", Boolean),
    row(0x4c00_0133, c"ompi_mpi_cxx_bool", Boolean),
    row(0x4c00_041d, c"ompi_mpi_logical", Logical),
    row(0x4c00_0816, c"ompi_mpi_2int", IntegerPair),
    row(0x4c00_0820, c"ompi_mpi_2integer", IntegerPair),
    row(0x4c00_0821, c"ompi_mpi_2real", FloatPair),
    row(0x4c00_1023, c"ompi_mpi_2dblprec", FloatPair),
    row(0x8c00_0000, c"ompi_mpi_float_int", Pair(HAWSER_PAIR_F32_I32)),
    row(0x8c00_0001, c"ompi_mpi_double_int", Pair(HAWSER_PAIR_F64_I32)),
    row(0x8c00_0002, c"ompi_mpi_long_int", Pair(LONG_INT)),
    row(0x8c00_0003, c"ompi_mpi_short_int", Pair(HAWSER_PAIR_I16_I32)),
];

impl Class {
    fn element(self, size: usize) -> Option<hawser_datatype> {
        Some(match (self, size) {
            (Signed | Integer, 1) => HAWSER_I8,
            (Signed | Integer, 2) => HAWSER_I16,
            (Signed | Integer, 4) => HAWSER_I32,
            (Signed | Integer, 8) => HAWSER_I64,
            (Unsigned | Boolean | Logical | Byte, 1) => HAWSER_U8,
            (Unsigned | Logical, 2) => HAWSER_U16,
            (Unsigned | Logical, 4) => HAWSER_U32,
            (Unsigned | Logical, 8) => HAWSER_U64,
            (Float, 4) => HAWSER_F32,
            (Float, 8) => HAWSER_F64,
            (Complex, 8) => HAWSER_COMPLEX_F32,
            (Complex, 16) => HAWSER_COMPLEX_F64,
            (IntegerPair, 8) => HAWSER_PAIR_I32_I32,
            (FloatPair, 8) => HAWSER_PAIR_F32_F32,
            (FloatPair, 16) => HAWSER_PAIR_F64_F64,
            (Pair(element), _) => element,
            _ => return None,
        })
    }
}

/// A predefined datatype. It is measured only once the program has used it, since an MPI may refuse those it lacks.
struct Known {
    class: Class,
    measured: OnceLock<Option<Datatype>>,
}

pub struct Datatypes(ByHandle<Known>);

impl Datatypes {
    pub fn new(abi: &Abi) -> Self {
        let known = |&(name, class)| (name, Known { class, measured: OnceLock::new() });
        Self(ByHandle::new(abi, PREDEFINED.iter().map(known)))
    }

    /// `None` if `handle` is no datatype.
    #[inline(always)]
    pub fn describe(&self, abi: &Abi, handle: Handle) -> Option<Datatype> {
        let handle = abi.clean(handle);
        let Some(Known { class, measured }) = self.0.get(handle) else { return measure(abi, handle) };
        *measured.get_or_init(|| {
            let datatype = measure(abi, handle)?;
            let element = class.element(datatype.size).map(|element| (*class, element));
            Some(Datatype { element, ..datatype })
        })
    }
}

#[inline(never)]
fn measure(abi: &Abi, handle: Handle) -> Option<Datatype> {
    if handle.0 == 0 || handle == abi.datatype_null {
        return None;
    }
    // SAFETY: MPI checks the handle.
    let (size, extent) = unsafe {
        let size = pmpi::output(|size| pmpi::Type_size_x(handle, size))?;
        (usize::try_from(size).ok()?, pmpi::output(|extent| pmpi::Type_get_extent(handle, &mut 0, extent))?)
    };
    let is_dense = size as isize == extent && is_array_of_named(abi, handle) == Some(true);
    Some(Datatype { handle, size, extent, is_dense, element: None })
}

/// A datatype without gaps may still permute its bytes, so only the plainest ones are trusted not to.
fn is_array_of_named(abi: &Abi, handle: Handle) -> Option<bool> {
    // Both ABIs number `MPI_COMBINER_DUP` and `MPI_COMBINER_CONTIGUOUS` right after `MPI_COMBINER_NAMED`.
    match combiner(handle)? - abi.combiner_named {
        0 => return Some(true),
        1 | 2 => {}
        _ => return Some(false),
    }
    // SAFETY: those two have at most one count and one datatype. A derived one is a new reference, which is freed.
    unsafe {
        let inner =
            abi.output(|inner| match pmpi::Type_get_contents_c(handle, 1, 0, 1, 1, &mut 0, &mut 0, &mut 0, inner) {
                pmpi::ABSENT => pmpi::Type_get_contents(handle, 1, 0, 1, &mut 0, null_mut(), inner),
                code => code,
            })?;
        let is_dense = measure(abi, inner).map(|inner| inner.is_dense);
        if combiner(inner)? != abi.combiner_named {
            pmpi::Type_free(&mut abi.store(inner));
        }
        is_dense
    }
}

/// Where MPI has large counts, the older call refuses a datatype that was made with them.
fn combiner(handle: Handle) -> Option<c_int> {
    // SAFETY: the handle is live.
    pmpi::output(|combiner| unsafe {
        match pmpi::Type_get_envelope_c(handle, &mut 0, &mut 0, &mut 0, &mut 0, combiner) {
            pmpi::ABSENT => pmpi::Type_get_envelope(handle, &mut 0, &mut 0, &mut 0, combiner),
            code => code,
        }
    })
}
