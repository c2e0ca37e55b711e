//! The collectives that combine elements. MPI requires their counts, datatype and operation to be equal on all ranks.
//!
//! A rank that passes one buffer twice works in place, since declining would part it from the others.

#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_int, c_void};

use crate::abi::Handle;
use crate::call::{Call, Outcome, Stop};
use crate::entry::Array;
use crate::hawser::{Api, HAWSER_BLOCKING, hawser_block, hawser_group, hawser_operator, hawser_result};

/// The arguments that all reductions have.
struct Operands {
    input: *mut c_void,
    output: *mut c_void,
    op: hawser_operator,
    /// The elements of the input.
    count: usize,
    /// The bytes of one element, with and without its padding.
    stride: usize,
    size: usize,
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
        Ok(Self { input, output, op, count, stride, size: datatype.size })
    }

    fn len(&self) -> usize {
        self.count * self.stride
    }

    /// Gives `collective` an input and an output, of which `taken` elements are this rank's result.
    #[inline(always)]
    unsafe fn run(
        &self,
        call: &Call<'_>,
        taken: usize,
        collective: impl FnOnce(&Api, *mut hawser_group, *mut c_void, *mut c_void) -> hawser_result,
    ) -> Outcome {
        let carrier = call.carrier()?;
        if self.size == self.stride {
            return carrier.run(|api, group| collective(api, group, self.input, self.output));
        }
        // A program may keep data of its own in a pair's padding, or end its buffer before that.
        let mut padded = vec![0u8; self.len()];
        let copy = padded.as_mut_ptr().cast();
        // SAFETY: by MPI's rules the buffers hold so many pairs, and so does the copy.
        unsafe {
            self.copy_pairs(self.input, copy, self.count);
            carrier.run(|api, group| collective(api, group, copy, copy))?;
            self.copy_pairs(copy, self.output, taken);
        }
        Ok(())
    }

    /// Copies the value and the `int` of each of C's pairs.
    unsafe fn copy_pairs(&self, from: *const c_void, to: *mut c_void, count: usize) {
        let value = self.size - size_of::<c_int>();
        let fields = [(0, value), (value.next_multiple_of(align_of::<c_int>()), size_of::<c_int>())];
        for (offset, len) in (0..count).flat_map(|pair| fields.map(|(offset, len)| (pair * self.stride + offset, len)))
        {
            // SAFETY: the caller vouches for both.
            unsafe { to.byte_add(offset).copy_from_nonoverlapping(from.byte_add(offset), len) };
        }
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
    let operands = Operands::new(call, (input, output), (count, datatype), op, call.rank() == root)?;
    // SAFETY: by MPI's rules.
    unsafe {
        operands.run(call, if call.rank() == root { operands.count } else { 0 }, |api, group, input, output| {
            api.hawser_reduce(group, root, input, output, operands.len(), &operands.op, HAWSER_BLOCKING)
        })
    }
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
            let operands = Operands::new(call, (input, output), (count, datatype), op, has_output)?;
            // SAFETY: by MPI's rules.
            unsafe {
                operands.run(call, if has_output { operands.count } else { 0 }, |api, group, input, output| {
                    api.$function(group, input, output, operands.len(), &operands.op, HAWSER_BLOCKING)
                })
            }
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
    let operands = Operands::new(call, (input, output), (total, datatype), op, true)?;
    let len = count as usize * operands.stride;
    // SAFETY: by MPI's rules.
    unsafe {
        operands.run(call, count as usize, |api, group, input, output| {
            api.hawser_reduce_scatter(group, input, output, len, &operands.op, HAWSER_BLOCKING)
        })
    }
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
    let taken = counts[call.rank()] as usize;
    let operands = Operands::new(call, (input, output), (total, datatype), op, taken > 0)?;
    let mut end = 0;
    let block = |count: i64| {
        let (offset, length) = (end as isize, count as usize * operands.stride);
        end += length;
        hawser_block { offset, length }
    };
    let blocks: Vec<_> = counts.into_iter().map(block).collect();
    // SAFETY: by MPI's rules.
    unsafe {
        operands.run(call, taken, |api, group, input, output| {
            api.hawser_reduce_scatterv(group, input, blocks.as_ptr(), output, &operands.op, HAWSER_BLOCKING)
        })
    }
}
