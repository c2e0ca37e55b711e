//! MPI's predefined operations, and the datatypes that the standard allows for each.

#![deny(unsafe_code)]

use std::sync::OnceLock;

use hawser_transport::Reduction::{self, *};
use hawser_transport::raw::Operator;

#[cfg(target_arch = "x86_64")]
use super::long_double::operator as long_double_operator;
use crate::mpi::abi::{self, Family, Handle, Predefined};
use crate::mpi::datatype::Class::{self, *};
use crate::mpi::datatype::Element;

/// The most used come first.
static PREDEFINED: [(Predefined, Reduction); 12] = [
    (Predefined(0x5800_0003, 0x21, c"ompi_mpi_op_sum"), Sum),
    (Predefined(0x5800_0001, 0x23, c"ompi_mpi_op_max"), Max),
    (Predefined(0x5800_0002, 0x22, c"ompi_mpi_op_min"), Min),
    (Predefined(0x5800_0005, 0x30, c"ompi_mpi_op_land"), LogicalAnd),
    (Predefined(0x5800_0007, 0x31, c"ompi_mpi_op_lor"), LogicalOr),
    (Predefined(0x5800_000b, 0x38, c"ompi_mpi_op_minloc"), MinLoc),
    (Predefined(0x5800_000c, 0x39, c"ompi_mpi_op_maxloc"), MaxLoc),
    (Predefined(0x5800_0006, 0x28, c"ompi_mpi_op_band"), BitAnd),
    (Predefined(0x5800_0008, 0x29, c"ompi_mpi_op_bor"), BitOr),
    (Predefined(0x5800_0004, 0x24, c"ompi_mpi_op_prod"), Prod),
    (Predefined(0x5800_0009, 0x32, c"ompi_mpi_op_lxor"), LogicalXor),
    (Predefined(0x5800_000a, 0x2a, c"ompi_mpi_op_bxor"), BitXor),
];

const NULL: Predefined = Predefined(0x1800_0000, 0x20, c"ompi_mpi_op_null");

/// Handles of the host's that are no operation of the program's, besides those above.
const OTHERS: [Predefined; 3] =
    [NULL, Predefined(0x5800_000d, 0x3c, c"ompi_mpi_op_replace"), Predefined(0x5800_000e, 0x3d, c"ompi_mpi_op_no_op")];

/// Who combines the elements of a reduction.
pub enum Kernel {
    Hawser(Operator),
    /// The host's `MPI_Reduce_local`, with a predefined operation.
    Host,
    /// The same, with an operation of the program's.
    Program,
}

/// `None` unless `op` is one of the standard's reductions.
#[inline(always)]
pub fn predefined(op: Handle) -> Option<Reduction> {
    static HANDLES: OnceLock<[Option<Handle>; 12]> = OnceLock::new();
    let handles = HANDLES.get_or_init(|| PREDEFINED.map(|(name, _)| abi::get().resolve(name)));
    Some(PREDEFINED[handles.iter().position(|handle| *handle == Some(op))?].1)
}

/// `None` for whatever a host may accept or refuse.
#[inline(always)]
pub fn kernel(op: Handle, element: Option<Element>) -> Option<Kernel> {
    let Some(reduction) = predefined(op) else { return is_user_defined(op).then_some(Kernel::Program) };
    let Element { class, datatype } = element?;
    let reduction = for_class(reduction, class)?;
    match datatype {
        Some(datatype) => Operator::new(reduction, datatype).ok().map(Kernel::Hawser),
        None => Some(long_double_operator(reduction, class).map_or(Kernel::Host, Kernel::Hawser)),
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn long_double_operator(_: Reduction, _: Class) -> Option<Operator> {
    None
}

/// `MPI_OP_NULL`.
pub fn null() -> Option<Handle> {
    static HANDLE: OnceLock<Option<Handle>> = OnceLock::new();
    *HANDLE.get_or_init(|| abi::get().resolve(NULL))
}

/// What does `reduction` to datatypes of this class, if the standard allows that.
#[inline(always)]
pub fn for_class(reduction: Reduction, class: Class) -> Option<Reduction> {
    Some(match (reduction, class) {
        (
            Sum | Prod,
            Signed | Unsigned | Integer | Float | ShortFloat(_) | LongDouble | Complex | LongDoubleComplex,
        )
        | (Min | Max, Signed | Unsigned | Integer | Float | ShortFloat(_) | LongDouble)
        | (LogicalAnd | LogicalOr | LogicalXor, Signed | Unsigned | Boolean)
        | (BitAnd | BitOr | BitXor, Signed | Unsigned | Integer | Byte)
        | (MinLoc | MaxLoc, IntegerPair | FloatPair | Pair(_) | LongDoublePair) => reduction,
        // Bit by bit, the result is right for either form of true.
        (LogicalAnd, Logical) => BitAnd,
        (LogicalOr, Logical) => BitOr,
        (LogicalXor, Logical) => BitXor,
        _ => return None,
    })
}

#[inline(never)]
fn is_user_defined(op: Handle) -> bool {
    static HANDLES: OnceLock<[Option<Handle>; OTHERS.len()]> = OnceLock::new();
    let abi = abi::get();
    match abi.family {
        // The highest bit says that it was allocated, and the next four say of what kind it is.
        Family::Mpich => op.0 & 0xbc00_0000 == 0x9800_0000,
        Family::Standard => op.0 >= 0x1000,
        Family::OpenMpi => {
            op.0 != 0 && !HANDLES.get_or_init(|| OTHERS.map(|name| abi.resolve(name))).contains(&Some(op))
        }
    }
}
