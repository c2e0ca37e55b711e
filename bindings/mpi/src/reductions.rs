//! The collectives that combine elements. MPI requires their counts, datatype and operation to be equal on all ranks.
//!
//! A rank that passes one buffer twice works in place, since declining would part it from the others.

#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_int, c_void};

use crate::abi::Handle;
use crate::call::{Call, Outcome, Stop};
use crate::entry::Array;
use crate::hawser::{HAWSER_BLOCKING, hawser_block, hawser_operator};

/// The arguments that all reductions have.
struct Operands {
    input: *mut c_void,
    output: *mut c_void,
    op: hawser_operator,
    /// The bytes of one element, padding included.
    stride: usize,
}

impl Operands {
    /// For an input of `count` elements, and an output that matters if `has_output`.
    #[inline(always)]
    fn new(
        call: &Call<'_>,
        (input, output): (*mut c_void, *mut c_void),
        (count, datatype): (i64, Handle),
        op: Handle,
        has_output: bool,
    ) -> Outcome<Self> {
        let layer = call.layer;
        let datatype = layer.datatypes.describe(&layer.abi, datatype).ok_or(Stop::Declined)?;
        let count = usize::try_from(count).map_err(|_| Stop::Declined)?;
        call.bytes.set(count.saturating_mul(datatype.size));
        let op = layer.operations.operator(&layer.abi, op, &datatype).ok_or(Stop::Declined)?;
        let input = if call.is_in_place(input) { output } else { input };
        let is_sound = |buffer: *mut c_void| !call.is_in_place(buffer) && (!buffer.is_null() || count == 0);
        let stride = datatype.extent as usize;
        Stop::unless(is_sound(input) && (!has_output || is_sound(output)) && count.checked_mul(stride).is_some())?;
        Ok(Self { input, output, op, stride })
    }
}

#[inline(always)]
pub unsafe fn reduce(
    call: &Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    count: impl Into<i64>,
    datatype: Handle,
    op: Handle,
    root: c_int,
) -> Outcome {
    let (count, root) = (count.into(), call.root(root)?);
    let output = if call.rank() == root { output } else { std::ptr::null_mut() };
    let Operands { input, output, op, stride } =
        Operands::new(call, (input, output), (count, datatype), op, call.rank() == root)?;
    // SAFETY: by MPI's rules.
    call.carrier()?.run(|api, group| unsafe {
        api.hawser_reduce(group, root, input, output, count as usize * stride, &op, HAWSER_BLOCKING)
    })
}

/// Defines the reductions whose output is as long as their input.
macro_rules! elementwise {
    ($($name:ident: $function:ident, from rank $first:literal;)*) => { $(
        #[inline(always)]
        pub unsafe fn $name(
            call: &Call<'_>,
            input: *mut c_void,
            output: *mut c_void,
            count: impl Into<i64>,
            datatype: Handle,
            op: Handle,
        ) -> Outcome {
            let (count, has_output) = (count.into(), ($first..).contains(&call.rank()));
            let Operands { input, output, op, stride } =
                Operands::new(call, (input, output), (count, datatype), op, has_output)?;
            // SAFETY: by MPI's rules.
            call.carrier()?.run(|api, group| unsafe {
                api.$function(group, input, output, count as usize * stride, &op, HAWSER_BLOCKING)
            })
        }
    )* };
}

elementwise! {
    allreduce: hawser_allreduce, from rank 0;
    scan: hawser_scan, from rank 0;
    exscan: hawser_exclusive_scan, from rank 1;
}

pub unsafe fn reduce_scatter_block(
    call: &Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    count: impl Into<i64>,
    datatype: Handle,
    op: Handle,
) -> Outcome {
    let count = count.into();
    let total = count.saturating_mul(call.size() as i64);
    let Operands { input, output, op, stride } = Operands::new(call, (input, output), (total, datatype), op, true)?;
    // SAFETY: by MPI's rules.
    call.carrier()?.run(|api, group| unsafe {
        api.hawser_reduce_scatter(group, input, output, count as usize * stride, &op, HAWSER_BLOCKING)
    })
}

pub unsafe fn reduce_scatter(
    call: &Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    counts: Array<impl Copy + TryInto<i64>>,
    datatype: Handle,
    op: Handle,
) -> Outcome {
    // SAFETY: by MPI's rules there is a count for each rank.
    let counts: Vec<_> = unsafe { counts.items(call.size()) }?.collect();
    Stop::unless(counts.iter().all(|&count| count >= 0))?;
    let total = counts.iter().fold(0i64, |sum, &count| sum.saturating_add(count));
    let Operands { input, output, op, stride } =
        Operands::new(call, (input, output), (total, datatype), op, counts[call.rank()] > 0)?;
    let mut end = 0;
    let block = |count: i64| {
        let (offset, length) = (end as isize, count as usize * stride);
        end += length;
        hawser_block { offset, length }
    };
    let blocks: Vec<_> = counts.into_iter().map(block).collect();
    // SAFETY: by MPI's rules.
    call.carrier()?.run(|api, group| unsafe {
        api.hawser_reduce_scatterv(group, input, blocks.as_ptr(), output, &op, HAWSER_BLOCKING)
    })
}
