//! The collectives that combine elements.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use hawser_transport::Reduction;
use hawser_transport::raw::{Blocks, Collective, Group, Operands, Operator};
use zerocopy::TryFromBytes;

use self::hawser_reduction::*;
use super::argument::{self, variant};
use super::collectives::{blocks_in, hawser_block, required_buffer, varied};
use super::datatype::{datatype, hawser_datatype};
use super::groups::{call, hawser_group};
use super::result::{Result, hawser_result};

/// A way of combining elements that Hawser has built in.
#[repr(C)]
#[derive(Clone, Copy, TryFromBytes)]
pub enum hawser_reduction {
    HAWSER_MIN,
    HAWSER_MAX,
    HAWSER_SUM,
    HAWSER_PROD,
    HAWSER_LOGICAL_AND,
    HAWSER_LOGICAL_OR,
    HAWSER_LOGICAL_XOR,
    HAWSER_BIT_AND,
    HAWSER_BIT_OR,
    HAWSER_BIT_XOR,
    /// The pair with the lesser value, or of equals the lesser index.
    HAWSER_MINLOC,
    /// The pair with the greater value, or of equals the lesser index.
    HAWSER_MAXLOC,
}

/// Sets `out[i]` to `left[i]` combined with `right[i]`, for `count` elements. `out` may be `left` or `right`.
///
/// It must be associative. It may run on any thread, and must not call Hawser.
pub type hawser_combine = Option<
    unsafe extern "C" fn(out: *mut c_void, left: *const c_void, right: *const c_void, count: usize, data: *mut c_void),
>;

/// How a reduction combines elements. Set the first two fields or the others, and leave the rest 0.
#[repr(C)]
pub struct hawser_operator {
    /// The built-in way, if `combine` is null.
    pub reduction: MaybeUninit<hawser_reduction>,
    /// Its elements.
    pub datatype: MaybeUninit<hawser_datatype>,
    /// The caller's own way.
    pub combine: hawser_combine,
    /// What `combine` gets last.
    pub data: *mut c_void,
    /// The bytes of one of its elements.
    pub element_size: usize,
    /// 0 if its elements must be combined in rank order.
    pub commutative: u32,
}

/// # Safety
///
/// `op` is null or readable. Its `combine`, if set, is as `hawser_combine` describes.
#[inline(always)]
unsafe fn operator(op: *const hawser_operator) -> Result<Operator> {
    // SAFETY: `op` is null or readable, and is not kept.
    let op = unsafe { argument::input(op, "the operator is null") }?;
    if let Some(combine) = op.combine {
        return Operator::custom(op.element_size, op.commutative != 0, combine, op.data);
    }
    // SAFETY: C has initialised both fields, since it set no `combine`.
    let (reduction, datatype) =
        unsafe { (variant(op.reduction, "that is no hawser_reduction")?, datatype(op.datatype)?) };
    let reduction = match reduction {
        HAWSER_MIN => Reduction::Min,
        HAWSER_MAX => Reduction::Max,
        HAWSER_SUM => Reduction::Sum,
        HAWSER_PROD => Reduction::Prod,
        HAWSER_LOGICAL_AND => Reduction::LogicalAnd,
        HAWSER_LOGICAL_OR => Reduction::LogicalOr,
        HAWSER_LOGICAL_XOR => Reduction::LogicalXor,
        HAWSER_BIT_AND => Reduction::BitAnd,
        HAWSER_BIT_OR => Reduction::BitOr,
        HAWSER_BIT_XOR => Reduction::BitXor,
        HAWSER_MINLOC => Reduction::MinLoc,
        HAWSER_MAXLOC => Reduction::MaxLoc,
    };
    Operator::new(reduction, datatype)
}

/// # Safety
///
/// `op` is null or readable. Its `combine`, if set, is as `hawser_combine` describes.
#[inline(always)]
unsafe fn operands(
    (input, output, len): (*const c_void, *mut c_void, usize),
    op: *const hawser_operator,
    has_output: bool,
) -> Result<Operands> {
    let (input, output) = (required_buffer(input, len)?, required_buffer(output, if has_output { len } else { 0 })?);
    // SAFETY: `operator` has this function's requirement of `op`.
    Ok(Operands { input, output, len, operator: unsafe { operator(op) }? })
}

/// Combines the members' inputs of `length` bytes into the root's output. Only the root needs one.
///
/// This and the other reductions work in place where `input` is `output`. Floating-point results have the same bits
/// at every member, and in every run with the same members on the same hosts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_reduce(
    group: *mut hawser_group,
    root: usize,
    input: *const c_void,
    output: *mut c_void,
    length: usize,
    op: *const hawser_operator,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group and a readable `op`, and lends `input` and `output` until the reduction
    // ends.
    unsafe {
        call(group, context, |group| {
            Ok(Collective::Reduce { root, operands: operands((input, output, length), op, group.rank() == root)? })
        })
    }
}

/// Combines the members' inputs into every output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_allreduce(
    group: *mut hawser_group,
    input: *const c_void,
    output: *mut c_void,
    length: usize,
    op: *const hawser_operator,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group and a readable `op`, and lends `input` and `output` until the reduction
    // ends.
    unsafe { call(group, context, |_| operands((input, output, length), op, true).map(Collective::Allreduce)) }
}

/// Gives each member the inputs up to its own, combined.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_scan(
    group: *mut hawser_group,
    input: *const c_void,
    output: *mut c_void,
    length: usize,
    op: *const hawser_operator,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group and a readable `op`, and lends `input` and `output` until the reduction
    // ends.
    unsafe { call(group, context, |_| operands((input, output, length), op, true).map(Collective::Scan)) }
}

/// Gives each member the inputs before its own, combined. The first member needs no output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_exclusive_scan(
    group: *mut hawser_group,
    input: *const c_void,
    output: *mut c_void,
    length: usize,
    op: *const hawser_operator,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group and a readable `op`, and lends `input` and `output` until the reduction
    // ends.
    unsafe {
        call(group, context, |group| {
            operands((input, output, length), op, group.rank() > 0).map(Collective::ExclusiveScan)
        })
    }
}

fn scattered<'a>(
    group: &Group,
    (input, blocks): (*const c_void, Blocks<'a>),
    output: *mut c_void,
    operator: Operator,
) -> Result<Collective<'a>> {
    let (input, own) = blocks_in(input, blocks, group)?;
    Ok(Collective::ReduceScatter { input, blocks, output: required_buffer(output, own)?, operator })
}

/// Combines the members' inputs, which have `length` bytes for each member, and gives each member its block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_reduce_scatter(
    group: *mut hawser_group,
    input: *const c_void,
    output: *mut c_void,
    length: usize,
    op: *const hawser_operator,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group and a readable `op`, and lends `input` and `output` until the reduction
    // ends.
    unsafe { call(group, context, |group| scattered(group, (input, Blocks::Equal(length)), output, operator(op)?)) }
}

/// As `hawser_reduce_scatter`, with a block of `input` for each member. All members give the same lengths.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_reduce_scatterv(
    group: *mut hawser_group,
    input: *const c_void,
    blocks: *const hawser_block,
    output: *mut c_void,
    op: *const hawser_operator,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group and a readable `op`, and lends `input` and `output` until the reduction
    // ends.
    unsafe { call(group, context, |group| scattered(group, (input, varied(blocks, group)?), output, operator(op)?)) }
}
