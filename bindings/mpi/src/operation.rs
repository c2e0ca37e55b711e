//! MPI's predefined operations, and the datatypes that the standard allows for each.

use crate::abi::{Abi, ByHandle, Handle, Predefined};
use crate::datatype::Class::*;
use crate::datatype::Datatype;
use crate::hawser::*;

pub const SUM: Predefined = Predefined(0x5800_0003, c"ompi_mpi_op_sum");

const PREDEFINED: [(Predefined, hawser_reduction); 12] = [
    (SUM, HAWSER_SUM),
    (Predefined(0x5800_0001, c"ompi_mpi_op_max"), HAWSER_MAX),
    (Predefined(0x5800_0002, c"ompi_mpi_op_min"), HAWSER_MIN),
    (Predefined(0x5800_0004, c"ompi_mpi_op_prod"), HAWSER_PROD),
    (Predefined(0x5800_0005, c"ompi_mpi_op_land"), HAWSER_LOGICAL_AND),
    (Predefined(0x5800_0006, c"ompi_mpi_op_band"), HAWSER_BIT_AND),
    (Predefined(0x5800_0007, c"ompi_mpi_op_lor"), HAWSER_LOGICAL_OR),
    (Predefined(0x5800_0008, c"ompi_mpi_op_bor"), HAWSER_BIT_OR),
    (Predefined(0x5800_0009, c"ompi_mpi_op_lxor"), HAWSER_LOGICAL_XOR),
    (Predefined(0x5800_000a, c"ompi_mpi_op_bxor"), HAWSER_BIT_XOR),
    (Predefined(0x5800_000b, c"ompi_mpi_op_minloc"), HAWSER_MINLOC),
    (Predefined(0x5800_000c, c"ompi_mpi_op_maxloc"), HAWSER_MAXLOC),
];

pub struct Operations(ByHandle<hawser_reduction>);

impl Operations {
    pub fn new(abi: &Abi) -> Self {
        Self(ByHandle::new(abi, PREDEFINED))
    }

    /// `None` for the program's own operation, and for whatever else an MPI may accept or refuse.
    #[inline(always)]
    pub fn operator(&self, abi: &Abi, op: Handle, datatype: &Datatype) -> Option<hawser_operator> {
        let (reduction, (class, datatype)) = (*self.0.get(abi.clean(op))?, datatype.element?);
        let reduction = match (reduction, class) {
            (HAWSER_SUM | HAWSER_PROD, Signed | Unsigned | Integer | Float | Complex)
            | (HAWSER_MIN | HAWSER_MAX, Signed | Unsigned | Integer | Float)
            | (HAWSER_LOGICAL_AND | HAWSER_LOGICAL_OR | HAWSER_LOGICAL_XOR, Signed | Unsigned | Boolean)
            | (HAWSER_BIT_AND | HAWSER_BIT_OR | HAWSER_BIT_XOR, Signed | Unsigned | Integer | Byte)
            | (HAWSER_MINLOC | HAWSER_MAXLOC, IntegerPair | FloatPair | Pair(_)) => reduction,
            // Bit by bit, the result is right for either form of true.
            (HAWSER_LOGICAL_AND, Logical) => HAWSER_BIT_AND,
            (HAWSER_LOGICAL_OR, Logical) => HAWSER_BIT_OR,
            (HAWSER_LOGICAL_XOR, Logical) => HAWSER_BIT_XOR,
            _ => return None,
        };
        Some(hawser_operator { reduction, datatype, ..Default::default() })
    }
}
