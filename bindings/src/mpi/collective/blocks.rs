//! Buffers that have a block for each rank.

use std::ffi::{c_int, c_void};
use std::ptr;

use hawser_transport::raw::{Block, Blocks, Memory};

use super::call::{Call, Outcome, Stop, Typed, find_datatype, is_in_place, require};
use crate::mpi::abi::{self, Handle};
use crate::mpi::datatype::{Data, Datatype};

/// An argument with a count or a displacement for each rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Numbers {
    Ints(*const c_int),
    Counts(*const i64),
    Addresses(*const isize),
}

impl From<*const c_int> for Numbers {
    fn from(array: *const c_int) -> Self {
        Self::Ints(array)
    }
}

impl From<*const i64> for Numbers {
    fn from(array: *const i64) -> Self {
        Self::Counts(array)
    }
}

impl From<*const isize> for Numbers {
    fn from(array: *const isize) -> Self {
        Self::Addresses(array)
    }
}

impl Numbers {
    /// # Safety
    ///
    /// The array is null, or has an item for `rank`.
    #[inline(always)]
    pub unsafe fn get(self, rank: usize) -> Outcome<i64> {
        // SAFETY: the array is not null, so it has that item.
        unsafe {
            match self {
                Self::Ints(array) if !array.is_null() => Ok(array.add(rank).read().into()),
                Self::Counts(array) if !array.is_null() => Ok(array.add(rank).read()),
                Self::Addresses(array) if !array.is_null() => Ok(array.add(rank).read() as i64),
                _ => Err(Stop::Declined),
            }
        }
    }
}

/// The datatypes of varied blocks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Types {
    /// Displacements count its elements.
    One(Handle),
    /// Displacements count bytes.
    PerRank(*const Handle),
}

/// A buffer as the calls with varied counts describe one.
#[derive(Clone, Copy)]
pub struct Varied {
    pub address: *mut c_void,
    pub counts: Numbers,
    pub displacements: Numbers,
    pub types: Types,
    is_output: bool,
}

/// A buffer, and how it is divided among the ranks.
pub struct Divided {
    pub memory: Memory,
    /// Unless they are varied, the length of each block.
    len: usize,
    varied: Option<Vec<Block>>,
}

impl Divided {
    /// What a rank other than the root has, in a call whose blocks are all like its own.
    #[inline(always)]
    pub fn equal_at_non_root(len: usize) -> Self {
        Self { memory: Memory::NONE, len, varied: None }
    }

    /// What a rank other than the root has, in a call with varied counts.
    #[inline(always)]
    pub fn varied_at_non_root() -> Self {
        Self { memory: Memory::NONE, len: 0, varied: Some(Vec::new()) }
    }

    /// A block like `first` for each rank, one after another.
    #[inline(always)]
    pub fn equal(call: &mut Call<'_>, first: Typed) -> Outcome<Self> {
        Self::equal_among(call, first, call.size())
    }

    /// As [`equal`](Self::equal), with so many `blocks`.
    #[inline(always)]
    pub fn equal_among(call: &mut Call<'_>, first: Typed, blocks: usize) -> Outcome<Self> {
        require(first.count >= 0)?;
        let count = first.count.checked_mul(blocks as i64).ok_or(Stop::Declined)?;
        require(!first.is_in_place())?;
        let Some(datatype) = first.find_datatype() else {
            return first.data().map(|_| Self { memory: Memory::NONE, len: 0, varied: None });
        };
        let all = datatype.data(first.address, count).ok_or(Stop::Declined)?;
        Ok(Self { memory: call.memory(all), len: first.count as usize * datatype.size, varied: None })
    }

    /// As [`equal`](Self::equal), with only the first `len` bytes of each block. The blocks are longer than that.
    #[cold]
    pub fn shortened(call: &mut Call<'_>, first: Typed, len: usize) -> Outcome<Self> {
        let datatype = first.find_datatype().ok_or(Stop::Declined)?;
        let stride = (first.count as isize).wrapping_mul(datatype.extent);
        let block = |rank| datatype.data(first.address.wrapping_byte_offset(stride.wrapping_mul(rank)), first.count);
        let blocks = (0..call.size() as isize).map(|rank| Some(block(rank)?.truncated(len))).collect::<Option<_>>();
        Ok(Self { memory: call.memory(Data::concatenated(blocks.ok_or(Stop::Declined)?)), len, varied: None })
    }

    /// # Safety
    ///
    /// Each of the buffer's arrays is null, or has an item for each rank.
    pub unsafe fn varied(call: &mut Call<'_>, buffer: Varied) -> Outcome<Self> {
        // SAFETY: there is a block for each rank.
        unsafe { Self::varied_among(call, buffer, call.size()) }
    }

    /// # Safety
    ///
    /// Each of the buffer's arrays is null, or has an item for each of so many `blocks`.
    pub unsafe fn varied_among(call: &mut Call<'_>, buffer: Varied, blocks: usize) -> Outcome<Self> {
        require(!is_in_place(buffer.address) && (buffer.types != Types::PerRank(ptr::null()) || blocks == 0))?;
        let common = if let Types::One(handle) = buffer.types { find_datatype(handle, buffer.is_output) } else { None };
        let mut parts = Vec::with_capacity(blocks);
        for rank in 0..blocks {
            // SAFETY: the arrays have an item for this rank, and that of datatypes is not null.
            parts.push(unsafe { buffer.part(rank, common.as_ref()) }?);
        }
        Ok(Self::of_parts(call, parts))
    }

    /// Plain blocks stay where they are. If any has gaps, they all become one packed stream.
    fn of_parts(call: &mut Call<'_>, parts: Vec<Data>) -> Self {
        let mut blocks = Vec::with_capacity(parts.len());
        if parts.iter().all(|part| part.as_contiguous().is_some()) {
            let base = parts.iter().find(|part| part.len() > 0).and_then(Data::as_contiguous).unwrap_or_default();
            for part in &parts {
                let offset = part.as_contiguous().unwrap_or(base).addr().wrapping_sub(base.addr());
                blocks.push(Block { offset: offset as isize, len: part.len() });
            }
            return Self { memory: base.into(), len: 0, varied: Some(blocks) };
        }
        let mut offset = 0isize;
        for part in &parts {
            blocks.push(Block { offset, len: part.len() });
            offset = offset.wrapping_add_unsigned(part.len());
        }
        Self { memory: call.memory(Data::concatenated(parts)), len: 0, varied: Some(blocks) }
    }

    #[inline(always)]
    pub fn blocks(&self) -> Blocks<'_> {
        self.varied.as_deref().map_or(Blocks::Equal(self.len), Blocks::Varied)
    }

    /// Where a rank's block begins, and its length.
    #[inline(always)]
    pub fn block(&self, rank: usize) -> (Memory, usize) {
        let Block { offset, len } = self.blocks().get(rank);
        (self.memory.offset(offset), len)
    }

    /// The bytes of all the blocks of so many `ranks`.
    #[inline(always)]
    pub fn total(&self, ranks: usize) -> usize {
        match &self.varied {
            None => self.len * ranks,
            Some(blocks) => blocks.iter().fold(0, |total, block| total.saturating_add(block.len)),
        }
    }
}

impl Varied {
    pub fn input(address: *mut c_void, counts: Numbers, displacements: Numbers, types: Types) -> Self {
        Self { address, counts, displacements, types, is_output: false }
    }

    pub fn output(address: *mut c_void, counts: Numbers, displacements: Numbers, types: Types) -> Self {
        Self { address, counts, displacements, types, is_output: true }
    }

    /// One rank's block. `common` is the datatype of all, if they have one and it is valid.
    ///
    /// # Safety
    ///
    /// The counts and displacements are null or have an item for `rank`, and so has an array of datatypes.
    #[inline(always)]
    pub unsafe fn part(&self, rank: usize, common: Option<&Datatype>) -> Outcome<Data> {
        // SAFETY: the caller vouches for both arrays.
        let (count, displacement) = unsafe { (self.counts.get(rank)?, self.displacements.get(rank)? as isize) };
        // Some hosts do not look at the datatype of an empty block.
        if count == 0 {
            return Ok(Data::EMPTY);
        }
        let data = match self.types {
            Types::One(_) => common.and_then(|datatype| {
                datatype.data(self.address.wrapping_byte_offset(displacement.wrapping_mul(datatype.extent)), count)
            }),
            Types::PerRank(types) => {
                // SAFETY: the caller vouches for the array of datatypes.
                let datatype = unsafe { abi::get().read(types, rank) };
                Data::new(self.address.wrapping_byte_offset(displacement), count, datatype)
            }
        };
        data.ok_or(Stop::Declined)
    }
}
