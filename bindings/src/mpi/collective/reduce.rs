//! The collectives that combine elements. MPI requires their counts, datatype and operation to be equal on all ranks.
//!
//! # Safety
//!
//! Each public function is an entry's body, and requires of its arguments what the standard does.

use std::ffi::{c_int, c_void};
use std::ptr;

use hawser_transport::raw::{Block, Blocks, Collective, Operands, Operator};

use super::blocks::Numbers;
use super::call::{Call, Mode, Outcome, Stop, allow_alias, is_in_place, require};
use super::host_operator::{Aligned, HostOperator};
use super::operation::{self, Kernel};
use crate::mpi::abi::{self, Family, Handle, RawHandle};
use crate::mpi::datatype::Datatype;

/// Elements that cannot be reduced where they lie go through a copy, about so many bytes at a time.
const SLICE: usize = 512 << 10;
/// A vector that may not be cut cannot be pipelined either, so a longer one is left to the host.
const LONGEST_WHOLE: usize = 16 << 10;

/// The arguments that all reductions have, checked.
struct Arguments {
    input: *mut u8,
    output: *mut u8,
    /// The input's length, in the operator's elements.
    count: usize,
    operator: Operator,
    form: Form,
    /// Whether the program gave one buffer as both input and output.
    is_alias: bool,
}

/// How the program's elements differ from the operator's. It is the same on every rank.
enum Form {
    Same,
    /// One of C's pairs, of so many bytes without its padding. A program may keep data of its own in that, or end its
    /// buffer before it.
    Padded(usize),
    /// The operator's are packed. Ranks may lay theirs out differently, so all go in slices, even those without gaps.
    Packed(HostOperator),
}

impl Arguments {
    /// For an input of `count` elements, and an output that matters if `has_output`. `whole` is the count of every
    /// result, if they have the same.
    #[inline(always)]
    fn new(
        call: &mut Call<'_>,
        (input, output): (*mut c_void, *mut c_void),
        (count, handle): (i64, RawHandle),
        op: RawHandle,
        has_output: bool,
        whole: Option<usize>,
    ) -> Outcome<Self> {
        let datatype = Datatype::find(handle.get()).ok_or(Stop::Declined)?;
        let mut count = usize::try_from(count).map_err(|_| Stop::Declined)?;
        call.bytes = count.saturating_mul(datatype.size);
        let is_alias = input == output && has_output && count > 0 && !input.is_null();
        let input = if is_in_place(input) { output } else { input };
        let is_valid = |address: *mut c_void| {
            !is_in_place(address) && (count == 0 || !address.wrapping_byte_offset(datatype.true_lower_bound).is_null())
        };
        require(is_valid(input) && (!has_output || is_valid(output)))?;

        let (operator, form) = match operation::kernel(op.get(), datatype.element).ok_or(Stop::Declined)? {
            Kernel::Hawser(operator) if operator.size() == datatype.size => (operator, Form::Same),
            // The copies, and the program's function, are for the calling thread alone.
            _ if call.mode != Mode::Blocking => return Err(Stop::Declined),
            Kernel::Hawser(operator) => {
                require(operator.size() == datatype.extent as usize)?;
                (operator, Form::Padded(datatype.size))
            }
            kernel @ (Kernel::Host | Kernel::Program) => {
                // The standard lets a program's function be called on any part of a vector, but MPICH gives it the
                // whole, and programs that pick the best k, or a key and its payload, rely on that.
                let per_item = if matches!(kernel, Kernel::Program) { whole.ok_or(Stop::Declined)?.max(1) } else { 1 };
                require(per_item.saturating_mul(datatype.size) <= LONGEST_WHOLE)?;
                let host =
                    HostOperator::new(op.get(), handle.get(), datatype, count, per_item).ok_or(Stop::Declined)?;
                count /= per_item;
                (host.operator()?, Form::Packed(host))
            }
        };
        require(count.checked_mul(operator.size()).is_some())?;
        Ok(Self { input: input.cast(), output: output.cast(), count, operator, form, is_alias })
    }

    /// MPICH looks for aliases in every reduction, and Open MPI only where it is `checked_by_open_mpi`.
    #[inline(always)]
    fn check_alias(&self, checked_by_open_mpi: bool) -> Outcome {
        if self.is_alias && (checked_by_open_mpi || abi::get().family != Family::OpenMpi) {
            allow_alias()
        } else {
            Ok(())
        }
    }

    /// The bytes that the operator has for so many elements.
    #[inline(always)]
    fn len_of(&self, count: usize) -> usize {
        count * self.operator.size()
    }

    /// Runs a reduction whose output, if it `has_output`, is as long as its input.
    ///
    /// # Safety
    ///
    /// These are the arguments of `call`.
    #[inline(always)]
    unsafe fn run(
        &self,
        call: &mut Call<'_>,
        has_output: bool,
        make: impl Fn(Operands) -> Collective<'static>,
    ) -> Outcome {
        let Self { input, output, operator, .. } = *self;
        // SAFETY: plain elements are the operator's own, and both buffers have `count` of them where they matter.
        unsafe {
            match self.form {
                _ if self.count == 0 => Ok(()),
                Form::Same => call.run(&make(Operands { input, output, len: self.len_of(self.count), operator })),
                _ => self.run_in_slices(call, has_output, &make),
            }
        }
    }

    /// # Safety
    ///
    /// These are the arguments of `call`.
    #[inline(never)]
    unsafe fn run_in_slices(
        &self,
        call: &mut Call<'_>,
        has_output: bool,
        make: &dyn Fn(Operands) -> Collective<'static>,
    ) -> Outcome {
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
                unsafe { call.run(&make(Operands { input, output, len, operator })) }?;
                continue;
            }
            let copy = slice.room(len);
            // SAFETY: the call's buffers have these elements, and the copy has room for them.
            unsafe {
                self.convert::<true>(self.input, first, count, copy);
                call.run(&make(Operands { input: copy, output: copy, len, operator }))?;
                if has_output {
                    self.convert::<false>(self.output, first, count, copy);
                }
            }
        }
        Ok(())
    }

    /// Copies `count` elements of a program's `buffer`, from `first` on, to the operator's form or, without `LOAD`, back.
    ///
    /// # Safety
    ///
    /// The buffer has those elements, and `copy` has room for them elsewhere.
    unsafe fn convert<const LOAD: bool>(&self, buffer: *mut u8, first: usize, count: usize, copy: *mut u8) {
        let stride = self.operator.size();
        let size = match &self.form {
            // SAFETY: the caller vouches for both sides.
            Form::Packed(host) => return unsafe { host.convert::<LOAD>(buffer, first, count, copy) },
            Form::Padded(size) => *size,
            Form::Same => unreachable!("such elements are reduced where they lie"),
        };
        let value_len = size - size_of::<c_int>();
        let fields = [(0, value_len), (value_len.next_multiple_of(align_of::<c_int>()), size_of::<c_int>())];
        let pairs = buffer.wrapping_add(first * stride);
        let (from, to) = if LOAD { (pairs, copy) } else { (copy, pairs) };
        for pair in (0..count * stride).step_by(stride) {
            for (offset, len) in fields {
                // SAFETY: the value and the index lie within the pair, which both sides have.
                unsafe { ptr::copy_nonoverlapping(from.add(pair + offset), to.add(pair + offset), len) };
            }
        }
    }

    /// Runs a reduce-scatter, in which rank `r` gets `count_of(r)` elements.
    ///
    /// # Safety
    ///
    /// These are the arguments of `call`, and the counts add up to its input.
    unsafe fn scatter(&self, call: &mut Call<'_>, count_of: &dyn Fn(usize) -> usize) -> Outcome {
        self.check_alias(false)?;
        let Self { input, output, operator, .. } = *self;
        let ranks = 0..call.size();
        if self.count == 0 {
            return Ok(());
        } else if matches!(self.form, Form::Same) {
            let blocks = consecutive_blocks(ranks.map(|rank| self.len_of(count_of(rank))));
            // SAFETY: the blocks are the input, and the output has room for this rank's.
            return unsafe {
                call.run(&Collective::ReduceScatter { input, blocks: Blocks::Varied(&blocks), output, operator })
            };
        }
        let per_slice = (SLICE / call.size()).div_ceil(operator.size()).max(1);
        let mut slice = Aligned::default();
        for done in (0..ranks.clone().map(count_of).max().unwrap_or(0)).step_by(per_slice) {
            let taken = |rank| count_of(rank).saturating_sub(done).min(per_slice);
            let blocks = consecutive_blocks(ranks.clone().map(|rank| self.len_of(taken(rank))));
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
                    blocks: Blocks::Varied(&blocks),
                    output: copy,
                    operator,
                })?;
                self.convert::<false>(output, done, taken(call.rank()), copy);
            }
        }
        Ok(())
    }
}

fn consecutive_blocks(lens: impl Iterator<Item = usize>) -> Vec<Block> {
    let mut end = 0;
    let block = |len| {
        end += len;
        Block { offset: (end - len) as isize, len }
    };
    lens.map(block).collect()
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
    let arguments = Arguments::new(call, (input, output), (count, datatype), op, is_root, Some(count as usize))?;
    arguments.check_alias(true)?;
    // SAFETY: the standard gives every input `count` elements, and the root's output as many.
    unsafe { arguments.run(call, is_root, |operands| Collective::Reduce { root, operands }) }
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
    let arguments = Arguments::new(call, (input, output), (count, datatype), op, true, Some(count as usize))?;
    arguments.check_alias(count > 1)?;
    if matches!(arguments.form, Form::Same) {
        call.state().last_reduction =
            Some(Remembered { op: op.get(), datatype: datatype.get(), operator: arguments.operator });
    }
    // SAFETY: the standard gives both buffers `count` elements, on every rank.
    unsafe { arguments.run(call, true, Collective::Allreduce) }
}

pub unsafe fn scan(
    call: &mut Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    count: i64,
    datatype: RawHandle,
    op: RawHandle,
) -> Outcome {
    let arguments = Arguments::new(call, (input, output), (count, datatype), op, true, Some(count as usize))?;
    arguments.check_alias(false)?;
    // SAFETY: the standard gives the input `count` elements, and the output as many for its prefix.
    unsafe { arguments.run(call, true, Collective::Scan) }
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
    let mut arguments = Arguments::new(call, (input, output), (count, datatype), op, has_output, Some(count as usize))?;
    // MPICH refuses an alias on the first rank too, though that has no output.
    arguments.is_alias = input == output && count > 0 && !input.is_null();
    arguments.check_alias(false)?;
    // SAFETY: the standard gives every input `count` elements, and every output but the first rank's.
    unsafe { arguments.run(call, has_output, Collective::ExclusiveScan) }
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
    let arguments = Arguments::new(call, (input, output), (total, datatype), op, true, Some(count as usize))?;
    let each = arguments.count / call.size();
    // SAFETY: the standard gives the input a block for each rank, and the output room for one.
    unsafe { arguments.scatter(call, &|_| each) }
}

pub unsafe fn reduce_scatter(
    call: &mut Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    counts: Numbers,
    datatype: RawHandle,
    op: RawHandle,
) -> Outcome {
    // SAFETY: there is a count for each rank.
    let counts = (0..call.size()).map(|rank| unsafe { counts.get(rank) }).collect::<Outcome<Vec<_>>>()?;
    require(counts.iter().all(|&count| count >= 0))?;
    let total = counts.iter().fold(0i64, |total, &count| total.saturating_add(count));
    let has_output = counts[call.rank()] > 0;
    let arguments = Arguments::new(call, (input, output), (total, datatype), op, has_output, None)?;
    // SAFETY: the standard gives the input as many elements as the counts add up to, and the output this rank's.
    unsafe { arguments.scatter(call, &|rank| counts[rank] as usize) }
}
