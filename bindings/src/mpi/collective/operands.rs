//! The arguments of a reduction, and how its elements differ from those that the operator takes.

use std::ffi::{c_int, c_void};
use std::ptr;

use hawser_transport::raw::{Collective, Operands, Operator};

use super::call::{Call, Mode, Outcome, Stop, allow_alias, is_in_place, require};
use super::host_operator::{Grain, HostOperator};
use super::operation::{self, Kernel};
use crate::mpi::abi::{self, Family, Handle, RawHandle};
use crate::mpi::datatype::Datatype;

/// The reductions whose output is as long as their input.
#[derive(Clone, Copy)]
pub enum Kind {
    Reduce { root: usize },
    Allreduce,
    Scan,
    ExclusiveScan,
}

impl Kind {
    #[inline(always)]
    pub fn collective(self, operands: Operands) -> Collective<'static> {
        match self {
            Self::Reduce { root } => Collective::Reduce { root, operands },
            Self::Allreduce => Collective::Allreduce(operands),
            Self::Scan => Collective::Scan(operands),
            Self::ExclusiveScan => Collective::ExclusiveScan(operands),
        }
    }

    /// How many inputs, from the first rank's on, make up the output of `rank`.
    pub fn operands(self, rank: usize, size: usize) -> usize {
        match self {
            Self::Reduce { root } if root != rank => 0,
            Self::Reduce { .. } | Self::Allreduce => size,
            Self::Scan => rank + 1,
            Self::ExclusiveScan => rank,
        }
    }
}

/// The elements of a result.
#[derive(Clone, Copy)]
pub enum Vector<'a> {
    /// So many, at each rank that has one.
    Whole(i64),
    /// The same, in an allreduce.
    OfAllreduce(i64),
    /// A count for each rank.
    Divided(&'a dyn Fn(usize) -> i64),
}

impl Vector<'_> {
    /// The standard lets a program's function be called on any part of a vector. But programs that pick the best k, or
    /// a key and its payload, rely on getting the whole. So a vector is cut only where the host would cut it.
    fn grain(self, call: &Call<'_>, is_commutative: bool) -> Grain {
        /// Open MPI cuts any longer allreduce, if its operation commutes.
        const LONGEST_WHOLE: usize = 16 << 10;
        /// Elements may also be meant as tuples of any length that divides this, and the counts.
        const TUPLES: usize = 240;
        let is_cut = is_commutative && call.mode == Mode::Blocking && abi::get().family == Family::OpenMpi;
        match self {
            Self::OfAllreduce(count) if is_cut && call.bytes > LONGEST_WHOLE => {
                Grain::Tuple(gcd(TUPLES, count as usize))
            }
            Self::Whole(count) | Self::OfAllreduce(count) => Grain::Whole((count as usize).max(1)),
            Self::Divided(count_of) => {
                Grain::Tuple((0..call.size()).map(|rank| count_of(rank) as usize).fold(TUPLES, gcd))
            }
        }
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The arguments that all reductions have, checked.
pub struct Arguments {
    pub input: *mut u8,
    pub output: *mut u8,
    /// The input's length, in the operator's elements.
    pub count: usize,
    pub operator: Operator,
    pub form: Form,
    /// Whether the program gave one buffer as both input and output.
    pub is_alias: bool,
}

/// How the program's elements differ from the operator's. It is the same on every rank.
pub enum Form {
    Same,
    /// One of C's pairs, of so many bytes without its padding. A program may keep data of its own in that, or end its
    /// buffer before it.
    Padded(usize),
    /// The operator's are packed. Ranks may lay theirs out differently, so all go in slices, even those without gaps.
    Packed(HostOperator),
}

impl Arguments {
    /// For an input of `count` elements, and an output that matters if `has_output`.
    #[inline(always)]
    pub fn new(
        call: &mut Call<'_>,
        (input, output): (*mut c_void, *mut c_void),
        (count, handle): (i64, RawHandle),
        op: RawHandle,
        has_output: bool,
        vector: Vector<'_>,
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
            Kernel::Hawser(operator) => {
                require(operator.size() == datatype.extent as usize)?;
                (operator, Form::Padded(datatype.size))
            }
            kernel @ (Kernel::Host | Kernel::Program) => {
                let vector = matches!(kernel, Kernel::Program).then_some(vector);
                let host = host_operator(call, op.get(), (handle.get(), datatype), count, vector)?;
                count /= host.per_item();
                (host.operator()?, Form::Packed(host))
            }
        };
        require(count.checked_mul(operator.size()).is_some())?;
        Ok(Self { input: input.cast(), output: output.cast(), count, operator, form, is_alias })
    }

    /// MPICH looks for aliases in every reduction, and Open MPI only where it is `checked_by_open_mpi`.
    #[inline(always)]
    pub fn check_alias(&self, checked_by_open_mpi: bool) -> Outcome {
        if self.is_alias && (checked_by_open_mpi || abi::get().family != Family::OpenMpi) {
            allow_alias()
        } else {
            Ok(())
        }
    }

    /// The bytes that the operator has for so many elements.
    #[inline(always)]
    pub fn len_of(&self, count: usize) -> usize {
        count * self.operator.size()
    }

    /// Copies `count` elements of a program's `buffer`, from `first` on, to the operator's form or, without `LOAD`, back.
    ///
    /// # Safety
    ///
    /// The buffer has those elements, and `copy` has room for them elsewhere.
    pub unsafe fn convert<const LOAD: bool>(&self, buffer: *mut u8, first: usize, count: usize, copy: *mut u8) {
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
}

/// For `count` elements. There is a `vector` if the operation is the program's.
#[inline(never)]
fn host_operator(
    call: &Call<'_>,
    op: Handle,
    (handle, datatype): (Handle, Datatype),
    count: usize,
    vector: Option<Vector<'_>>,
) -> Outcome<HostOperator> {
    let grain = |is_commutative| vector.map_or(Grain::Tuple(1), |vector| vector.grain(call, is_commutative));
    HostOperator::new(op, handle, datatype, count, grain).ok_or(Stop::Declined)
}
