//! The collectives that combine elements. MPI requires their counts, datatype and operation to be equal on all ranks.
//!
//! # Safety
//!
//! Each public function is an entry's body, and requires of its arguments what the standard does.

use std::ffi::{c_int, c_void};
use std::ptr;

use hawser_transport::raw::{Block, Blocks, Collective, Operands, Operator};

use super::blocks::{BlockList, Numbers};
use super::call::{Call, Mode, Outcome, Stop, is_in_place, require};
use super::deferred::Deferred;
use super::host_operator::Aligned;
use super::operands::{Arguments, Form, Kind, Vector};
use crate::mpi::abi::{Handle, RawHandle};

/// In a blocking call, elements that cannot be reduced where they lie go through a copy, about so many bytes at a time.
const SLICE: usize = 512 << 10;

impl Arguments {
    /// Runs a reduction whose output is as long as its input.
    ///
    /// # Safety
    ///
    /// These are the arguments of `call`.
    #[inline(always)]
    unsafe fn run(self, call: &mut Call<'_>, kind: Kind) -> Outcome {
        let Self { input, output, operator, .. } = self;
        let len = self.len_of(self.count);
        // SAFETY: plain elements are the operator's own, and both buffers have `count` of them where they matter.
        unsafe {
            match self.form {
                _ if self.count == 0 => Ok(()),
                Form::Same => call.run(&kind.collective(Operands { input, output, len, operator })),
                _ if call.mode == Mode::Blocking => self.run_in_slices(call, kind),
                _ => Deferred::reduce(call, self, kind),
            }
        }
    }

    /// # Safety
    ///
    /// These are the arguments of `call`, which is blocking.
    #[inline(never)]
    unsafe fn run_in_slices(&self, call: &mut Call<'_>, kind: Kind) -> Outcome {
        let has_output = kind.operands(call.rank(), call.size()) > 0;
        let (operator, per_slice) = (self.operator, SLICE.div_ceil(self.operator.size()));
        let mut slice = Aligned::default();
        for first in (0..self.count).step_by(per_slice) {
            let count = per_slice.min(self.count - first);
            let len = self.len_of(count);
            if let Form::Packed(host) = &self.form
                && let Some(offset) = host.dense_offset(first)
            {
                let (input, output) = (self.input.wrapping_offset(offset), self.output.wrapping_offset(offset));
                // SAFETY: the call's buffers have these elements, just as the operator takes them.
                unsafe { call.run(&kind.collective(Operands { input, output, len, operator })) }?;
                continue;
            }
            let copy = slice.room(len);
            // SAFETY: the call's buffers have these elements, and the copy has room for them.
            unsafe {
                self.convert::<true>(self.input, first, count, copy);
                call.run(&kind.collective(Operands { input: copy, output: copy, len, operator }))?;
                if has_output {
                    self.convert::<false>(self.output, first, count, copy);
                }
            }
        }
        Ok(())
    }

    /// Runs a reduce-scatter, in which rank `r` gets `count_of(r)` elements.
    ///
    /// # Safety
    ///
    /// These are the arguments of `call`, and the counts add up to its input.
    unsafe fn scatter(self, call: &mut Call<'_>, count_of: impl Fn(usize) -> usize) -> Outcome {
        self.check_alias(false)?;
        if self.count == 0 {
            return Ok(());
        }
        let Self { input, output, operator, .. } = self;
        let mut list = BlockList::new();
        let blocks = consecutive_blocks(&mut list, (0..call.size()).map(|rank| self.len_of(count_of(rank))));
        // SAFETY: the blocks are the input, and the output has room for this rank's.
        unsafe {
            match self.form {
                Form::Same => {
                    call.run(&Collective::ReduceScatter { input, blocks: Blocks::Varied(blocks), output, operator })
                }
                _ if call.mode == Mode::Blocking => self.scatter_in_slices(call, &count_of),
                _ => Deferred::scatter(call, self, blocks),
            }
        }
    }

    /// # Safety
    ///
    /// These are the arguments of `call`, which is blocking, and the counts add up to its input.
    #[inline(never)]
    unsafe fn scatter_in_slices(&self, call: &mut Call<'_>, count_of: &dyn Fn(usize) -> usize) -> Outcome {
        let Self { input, output, operator, .. } = *self;
        let (ranks, mut list) = (0..call.size(), BlockList::new());
        let per_slice = (SLICE / call.size()).div_ceil(operator.size()).max(1);
        let mut slice = Aligned::default();
        for done in (0..ranks.clone().map(count_of).max().unwrap_or(0)).step_by(per_slice) {
            let taken = |rank| count_of(rank).saturating_sub(done).min(per_slice);
            let blocks = consecutive_blocks(&mut list, ranks.clone().map(|rank| self.len_of(taken(rank))));
            let copy = slice.room(blocks.iter().map(|block| block.len).sum());
            let mut first = done;
            for (rank, block) in blocks.iter().enumerate() {
                // SAFETY: the input has this part of the rank's block, and the copy has room for it.
                unsafe { self.convert::<true>(input, first, taken(rank), copy.offset(block.offset)) };
                first += count_of(rank);
            }
            // SAFETY: the blocks are the copy. In place, what the result overwrites has been copied by now.
            unsafe {
                call.run(&Collective::ReduceScatter {
                    input: copy,
                    blocks: Blocks::Varied(blocks),
                    output: copy,
                    operator,
                })?;
                self.convert::<false>(output, done, taken(call.rank()), copy);
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn consecutive_blocks(list: &mut BlockList, lens: impl Iterator<Item = usize>) -> &[Block] {
    let mut end = 0;
    list.clear();
    for len in lens {
        list.push(Block { offset: end as isize, len });
        end += len;
    }
    list
}

pub unsafe fn reduce(
    call: &mut Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    count: i64,
    datatype: RawHandle,
    op: RawHandle,
    root: c_int,
) -> Outcome {
    let root = call.root(root)?;
    let is_root = call.rank() == root;
    let output = if is_root { output } else { ptr::null_mut() };
    let arguments = Arguments::new(call, (input, output), (count, datatype), op, is_root, Vector::Whole(count))?;
    arguments.check_alias(true)?;
    // SAFETY: the standard gives every input `count` elements, and the root's output as many.
    unsafe { arguments.run(call, Kind::Reduce { root }) }
}

/// An operation on a predefined datatype that is reduced where it lies. Neither handle can ever mean anything else.
#[derive(Clone, Copy)]
pub struct Remembered {
    op: Handle,
    datatype: Handle,
    operator: Operator,
}

/// Programs repeat one allreduce many times, so its operator is remembered.
#[inline(always)]
pub unsafe fn allreduce(
    call: &mut Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    count: i64,
    datatype: RawHandle,
    op: RawHandle,
) -> Outcome {
    let is_plain = input != output && !input.is_null() && !output.is_null() && !is_in_place(output);
    match call.state().last_reduction {
        Some(last)
            if last.op == op.get() && last.datatype == datatype.get() && is_plain && (1..1 << 32).contains(&count) =>
        {
            let input = if is_in_place(input) { output } else { input };
            let len = count as usize * last.operator.size();
            call.bytes = len;
            let operands = Operands { input: input.cast(), output: output.cast(), len, operator: last.operator };
            // SAFETY: the standard gives both buffers `count` elements, which are the operator's own.
            unsafe { call.run(&Collective::Allreduce(operands)) }
        }
        // SAFETY: these are the entry's own arguments.
        _ => unsafe { any_allreduce(call, input, output, count, datatype, op) },
    }
}

#[inline(never)]
unsafe fn any_allreduce(
    call: &mut Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    count: i64,
    datatype: RawHandle,
    op: RawHandle,
) -> Outcome {
    let arguments = Arguments::new(call, (input, output), (count, datatype), op, true, Vector::OfAllreduce(count))?;
    arguments.check_alias(count > 1)?;
    if matches!(arguments.form, Form::Same) {
        call.state().last_reduction =
            Some(Remembered { op: op.get(), datatype: datatype.get(), operator: arguments.operator });
    }
    // SAFETY: the standard gives both buffers `count` elements, on every rank.
    unsafe { arguments.run(call, Kind::Allreduce) }
}

pub unsafe fn scan(
    call: &mut Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    count: i64,
    datatype: RawHandle,
    op: RawHandle,
) -> Outcome {
    let arguments = Arguments::new(call, (input, output), (count, datatype), op, true, Vector::Whole(count))?;
    arguments.check_alias(false)?;
    // SAFETY: the standard gives the input `count` elements, and the output as many for its prefix.
    unsafe { arguments.run(call, Kind::Scan) }
}

pub unsafe fn exscan(
    call: &mut Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    count: i64,
    datatype: RawHandle,
    op: RawHandle,
) -> Outcome {
    let has_output = call.rank() > 0;
    let mut arguments = Arguments::new(call, (input, output), (count, datatype), op, has_output, Vector::Whole(count))?;
    // MPICH refuses an alias on the first rank too, though that has no output.
    arguments.is_alias = input == output && count > 0 && !input.is_null();
    arguments.check_alias(false)?;
    // SAFETY: the standard gives every input `count` elements, and every output but the first rank's.
    unsafe { arguments.run(call, Kind::ExclusiveScan) }
}

pub unsafe fn reduce_scatter_block(
    call: &mut Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    count: i64,
    datatype: RawHandle,
    op: RawHandle,
) -> Outcome {
    let total = count.saturating_mul(call.size() as i64);
    let arguments = Arguments::new(call, (input, output), (total, datatype), op, true, Vector::Whole(count))?;
    let each = arguments.count / call.size();
    // SAFETY: the standard gives the input a block for each rank, and the output room for one.
    unsafe { arguments.scatter(call, |_| each) }
}

pub unsafe fn reduce_scatter(
    call: &mut Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    counts: Numbers,
    datatype: RawHandle,
    op: RawHandle,
) -> Outcome {
    // SAFETY: the standard gives the array a count for each rank, and only ranks are asked for.
    let count_of = |rank| unsafe { counts.get(rank) }.unwrap_or(-1);
    let mut total = 0i64;
    for rank in 0..call.size() {
        require(count_of(rank) >= 0)?;
        total = total.checked_add(count_of(rank)).ok_or(Stop::Declined)?;
    }
    let has_output = count_of(call.rank()) > 0;
    let vector = Vector::Divided(&count_of);
    let arguments = Arguments::new(call, (input, output), (total, datatype), op, has_output, vector)?;
    let per_item = (total as usize).checked_div(arguments.count).unwrap_or(1);
    // SAFETY: the standard gives the input as many elements as the counts add up to, and the output this rank's.
    unsafe { arguments.scatter(call, |rank| count_of(rank) as usize / per_item) }
}
