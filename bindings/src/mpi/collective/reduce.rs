//! The collectives that combine elements. MPI requires their counts, datatype and operation to be equal on all ranks.
//!
//! # Safety
//!
//! Each public function is an entry's body, and requires of its arguments what the standard does.

use std::ffi::{c_int, c_void};
use std::ptr;

use hawser_transport::raw::{Block, Blocks, Collective, Operands};

use super::blocks::Numbers;
use super::call::{Call, Outcome, Stop, allow_alias, is_in_place, require};
use super::operation;
use crate::mpi::abi::{self, Family, RawHandle};
use crate::mpi::datatype::Datatype;

/// Pairs with padding are reduced in a copy, so many bytes at a time.
const PADDED_PIECE: usize = 256 << 10;

/// The arguments that all reductions have, checked.
struct Arguments {
    /// Its length counts the padding of pairs.
    operands: Operands,
    /// The bytes of one element, without padding.
    size: usize,
    /// Whether the program gave one buffer as both input and output.
    is_alias: bool,
}

impl Arguments {
    /// For an input of `count` elements, and an output that matters if `has_output`.
    #[inline(always)]
    fn new(
        call: &mut Call<'_>,
        (input, output): (*mut c_void, *mut c_void),
        (count, datatype): (i64, RawHandle),
        op: RawHandle,
        has_output: bool,
    ) -> Outcome<Self> {
        let datatype = Datatype::find(datatype.get()).ok_or(Stop::Declined)?;
        let count = usize::try_from(count).map_err(|_| Stop::Declined)?;
        call.bytes = count.saturating_mul(datatype.size);
        let operator = datatype.element.and_then(|element| operation::operator(op.get(), element));
        let operator = operator.filter(|operator| operator.size() == datatype.extent as usize).ok_or(Stop::Declined)?;
        let len = count.checked_mul(operator.size()).ok_or(Stop::Declined)?;

        let is_alias = input == output && has_output && count > 0;
        let input = if is_in_place(input) { output } else { input };
        let is_valid = |address: *mut c_void| !is_in_place(address) && (!address.is_null() || count == 0);
        require(is_valid(input) && (!has_output || is_valid(output)))?;
        let operands = Operands { input: input.cast(), output: output.cast(), len, operator };
        Ok(Self { operands, size: datatype.size, is_alias })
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

    #[inline(always)]
    fn is_padded(&self) -> bool {
        self.size != self.operands.operator.size()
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
        if self.operands.len == 0 {
            return Ok(());
        }
        // SAFETY: the operands are the call's.
        unsafe {
            if self.is_padded() { self.run_padded(call, has_output, &make) } else { call.run(&make(self.operands)) }
        }
    }

    /// A program may keep data of its own in a pair's padding, or end its buffer before that.
    ///
    /// # Safety
    ///
    /// These are the arguments of `call`.
    #[inline(never)]
    unsafe fn run_padded(
        &self,
        call: &mut Call<'_>,
        has_output: bool,
        make: &dyn Fn(Operands) -> Collective<'static>,
    ) -> Outcome {
        let Operands { input, output, len, operator } = self.operands;
        let mut piece = vec![0u8; len.min(PADDED_PIECE)];
        let copy = piece.as_mut_ptr();
        for offset in (0..len).step_by(PADDED_PIECE) {
            let len = PADDED_PIECE.min(len - offset);
            // SAFETY: the call's buffers have so many pairs from `offset` on, and the copy has room for them.
            unsafe {
                self.copy_pairs(input.add(offset), copy, len);
                call.run(&make(Operands { input: copy, output: copy, len, operator }))?;
                if has_output {
                    self.copy_pairs(copy, output.add(offset), len);
                }
            }
        }
        Ok(())
    }

    /// Copies the value and the `int` of each of C's pairs, in `len` bytes of them.
    ///
    /// # Safety
    ///
    /// Both sides hold so many pairs, and are apart.
    unsafe fn copy_pairs(&self, from: *const u8, to: *mut u8, len: usize) {
        let value_len = self.size - size_of::<c_int>();
        let index_offset = value_len.next_multiple_of(align_of::<c_int>());
        for pair in (0..len).step_by(self.operands.operator.size()) {
            // SAFETY: both fields lie within the pair.
            unsafe {
                ptr::copy_nonoverlapping(from.add(pair), to.add(pair), value_len);
                ptr::copy_nonoverlapping(
                    from.add(pair + index_offset),
                    to.add(pair + index_offset),
                    size_of::<c_int>(),
                );
            }
        }
    }

    /// Pairs with padding are left to the host, since a piece of every block would have to be copied.
    ///
    /// # Safety
    ///
    /// These are the arguments of `call`, and `blocks` divides the input.
    unsafe fn scatter(&self, call: &mut Call<'_>, blocks: Blocks<'_>) -> Outcome {
        require(!self.is_padded())?;
        self.check_alias(false)?;
        let Operands { input, output, len, operator } = self.operands;
        // SAFETY: the output has room for this rank's block.
        if len == 0 {
            Ok(())
        } else {
            unsafe { call.run(&Collective::ReduceScatter { input, blocks, output, operator }) }
        }
    }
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
    let arguments = Arguments::new(call, (input, output), (count, datatype), op, is_root)?;
    arguments.check_alias(true)?;
    // SAFETY: the arguments are the call's.
    unsafe { arguments.run(call, is_root, |operands| Collective::Reduce { root, operands }) }
}

pub unsafe fn allreduce(
    call: &mut Call<'_>,
    input: *mut c_void,
    output: *mut c_void,
    count: i64,
    datatype: RawHandle,
    op: RawHandle,
) -> Outcome {
    let arguments = Arguments::new(call, (input, output), (count, datatype), op, true)?;
    arguments.check_alias(count > 1)?;
    // SAFETY: the arguments are the call's.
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
    let arguments = Arguments::new(call, (input, output), (count, datatype), op, true)?;
    arguments.check_alias(false)?;
    // SAFETY: the arguments are the call's.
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
    let mut arguments = Arguments::new(call, (input, output), (count, datatype), op, has_output)?;
    // MPICH refuses an alias on the first rank too, though that has no output.
    arguments.is_alias = input == output && count > 0;
    arguments.check_alias(false)?;
    // SAFETY: the arguments are the call's.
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
    let arguments = Arguments::new(call, (input, output), (total, datatype), op, true)?;
    // SAFETY: the arguments are the call's, and the blocks add up to its input.
    unsafe { arguments.scatter(call, Blocks::Equal(count as usize * arguments.size)) }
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
    let arguments = Arguments::new(call, (input, output), (total, datatype), op, has_output)?;
    let mut blocks = Vec::with_capacity(counts.len());
    let mut offset = 0;
    for count in counts {
        let len = count as usize * arguments.size;
        blocks.push(Block { offset: offset as isize, len });
        offset += len;
    }
    // SAFETY: the arguments are the call's, and the blocks add up to its input.
    unsafe { arguments.scatter(call, Blocks::Varied(&blocks)) }
}
