//! MPI's predefined operations, and the datatypes that the standard allows for each.

#![deny(unsafe_code)]

use std::sync::OnceLock;

use hawser_transport::Reduction::{self, *};
use hawser_transport::raw::Operator;

use crate::mpi::abi::{self, Handle, Predefined};
use crate::mpi::datatype::Class::*;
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

/// `None` for the program's own operation, and for whatever else a host may accept or refuse.
#[inline(always)]
pub fn operator(op: Handle, Element { class, datatype }: Element) -> Option<Operator> {
    static HANDLES: OnceLock<[Option<Handle>; 12]> = OnceLock::new();
    let handles = HANDLES.get_or_init(|| PREDEFINED.map(|(name, _)| abi::get().resolve(name)));
    let reduction = PREDEFINED[handles.iter().position(|handle| *handle == Some(op))?].1;
    let reduction = match (reduction, class) {
        (Sum | Prod, Signed | Unsigned | Integer | Float | Complex)
        | (Min | Max, Signed | Unsigned | Integer | Float)
        | (LogicalAnd | LogicalOr | LogicalXor, Signed | Unsigned | Boolean)
        | (BitAnd | BitOr | BitXor, Signed | Unsigned | Integer | Byte)
        | (MinLoc | MaxLoc, IntegerPair | FloatPair | Pair(_)) => reduction,
        // Bit by bit, the result is right for either form of true.
        (LogicalAnd, Logical) => BitAnd,
        (LogicalOr, Logical) => BitOr,
        (LogicalXor, Logical) => BitXor,
        _ => return None,
    };
    Operator::new(reduction, datatype).ok()
}
