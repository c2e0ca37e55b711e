//! Buffers that have a block for each rank.

use std::ffi::{c_int, c_void};
use std::ptr;

use hawser_transport::raw::{Block, Blocks, Memory};
use smallvec::SmallVec;

use super::call::{Call, Outcome, Stop, Typed, find_datatype, is_in_place, require};
use crate::mpi::abi::{self, Handle};
use crate::mpi::datatype::{self, Data, Datatype};

/// A list with an item for each rank or neighbour. It is allocated only where that costs little beside the transfers.
pub type List<T> = SmallVec<[T; 64]>;
pub type BlockList = List<Block>;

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
#[derive(Clone, Copy)]
pub struct Divided<'a> {
    pub memory: Memory,
    pub blocks: Blocks<'a>,
}

impl<'a> Divided<'a> {
    /// What a rank other than the root has, in a call whose blocks are all like its own.
    #[inline(always)]
    pub fn equal_at_non_root(len: usize) -> Self {
        Self { memory: Memory::NONE, blocks: Blocks::Equal(len) }
    }

    /// What a rank other than the root has, in a call with varied counts.
    #[inline(always)]
    pub fn varied_at_non_root() -> Self {
        Self { memory: Memory::NONE, blocks: Blocks::Varied(&[]) }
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
            return first.data().map(|_| Self { memory: Memory::NONE, blocks: Blocks::Equal(0) });
        };
        let all = datatype.data(first.address, count).ok_or(Stop::Declined)?;
        Ok(Self { memory: call.memory(all), blocks: Blocks::Equal(first.count as usize * datatype.size) })
    }

    /// As [`equal`](Self::equal), with only the first `len` bytes of each block. The blocks are longer than that.
    #[cold]
    pub fn shortened(call: &mut Call<'_>, first: Typed, len: usize) -> Outcome<Self> {
        let datatype = first.find_datatype().ok_or(Stop::Declined)?;
        let stride = (first.count as isize).wrapping_mul(datatype.extent);
        let block = |rank| datatype.data(first.address.wrapping_byte_offset(stride.wrapping_mul(rank)), first.count);
        let blocks = (0..call.size() as isize).map(|rank| Some(block(rank)?.truncated(len))).collect::<Option<_>>();
        Ok(Self { memory: call.memory(Data::concatenated(blocks.ok_or(Stop::Declined)?)), blocks: Blocks::Equal(len) })
    }

    /// It keeps its blocks in `list`, which is empty.
    ///
    /// # Safety
    ///
    /// Each of the buffer's arrays is null, or has an item for each rank.
    #[inline(always)]
    pub unsafe fn varied(call: &mut Call<'_>, buffer: &Varied, list: &'a mut BlockList) -> Outcome<Self> {
        // SAFETY: there is a block for each rank.
        unsafe { Self::varied_among(call, buffer, call.size(), list) }
    }

    /// As [`varied`](Self::varied), with so many `blocks`.
    ///
    /// # Safety
    ///
    /// Each of the buffer's arrays is null, or has an item for each block.
    pub unsafe fn varied_among(
        call: &mut Call<'_>,
        buffer: &Varied,
        blocks: usize,
        list: &'a mut BlockList,
    ) -> Outcome<Self> {
        require(!is_in_place(buffer.address) && (buffer.types != Types::PerRank(ptr::null()) || blocks == 0))?;
        // SAFETY: the arrays have an item for each block, and that of datatypes is not null.
        let memory = unsafe {
            match buffer.list_plain(blocks, list)? {
                Some(base) => base.into(),
                None => call.memory(buffer.list_packed(blocks, list)?),
            }
        };
        Ok(Self { memory, blocks: Blocks::Varied(list) })
    }

    /// Where a rank's block begins, and its length.
    #[inline(always)]
    pub fn block(&self, rank: usize) -> (Memory, usize) {
        let Block { offset, len } = self.blocks.get(rank);
        (self.memory.offset(offset), len)
    }

    /// The bytes of all the blocks of so many `ranks`.
    #[inline(always)]
    pub fn total(&self, ranks: usize) -> usize {
        match self.blocks {
            Blocks::Equal(len) => len * ranks,
            Blocks::Varied(blocks) => blocks.iter().fold(0, |total, block| total.saturating_add(block.len)),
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

    /// Lists blocks that are all plain bytes, by their offsets from the first that is not empty, which it gives. `None` if
    /// any has gaps.
    ///
    /// # Safety
    ///
    /// The counts and displacements are null or have an item for each block, and so has an array of datatypes.
    #[inline(always)]
    unsafe fn list_plain(&self, blocks: usize, list: &mut BlockList) -> Outcome<Option<*mut u8>> {
        let element_len = if let Types::One(handle) = self.types { datatype::plain_len(handle, 1) } else { None };
        let (mut base, mut latest) = (ptr::null_mut::<u8>(), None);
        for index in 0..blocks {
            // SAFETY: the index is that of a block.
            let (start, len) = unsafe {
                if let Some(size) = element_len {
                    let (count, displacement) = self.numbers(index)?;
                    let start = self.address.cast::<u8>().wrapping_offset(displacement.wrapping_mul(size as isize));
                    (start, count.checked_mul(size).ok_or(Stop::Declined)?)
                } else {
                    let part = self.part(index, &mut latest)?;
                    let Some(start) = part.as_contiguous() else { return Ok(None) };
                    (start, part.len())
                }
            };
            let mut offset = 0;
            if len > 0 {
                require(!start.is_null())?;
                base = if base.is_null() { start } else { base };
                offset = start.addr().wrapping_sub(base.addr()) as isize;
            }
            list.push(Block { offset, len });
        }
        Ok(Some(base))
    }

    /// Makes one packed stream of all the blocks, and lists them as they lie in that.
    ///
    /// # Safety
    ///
    /// The counts and displacements are null or have an item for each block, and so has an array of datatypes.
    #[inline(never)]
    unsafe fn list_packed(&self, blocks: usize, list: &mut BlockList) -> Outcome<Data> {
        let (mut parts, mut latest, mut offset) = (Vec::with_capacity(blocks), None, 0isize);
        list.clear();
        for index in 0..blocks {
            // SAFETY: the index is that of a block.
            let part = unsafe { self.part(index, &mut latest) }?;
            list.push(Block { offset, len: part.len() });
            offset = offset.wrapping_add_unsigned(part.len());
            parts.push(part);
        }
        Ok(Data::concatenated(parts))
    }

    /// One block. `latest` is the datatype that the last such call found, if there was one.
    ///
    /// # Safety
    ///
    /// The counts and displacements are null or have an item at `index`, and so has an array of datatypes.
    #[inline(never)]
    pub unsafe fn part(&self, index: usize, latest: &mut Option<(Handle, Datatype)>) -> Outcome<Data> {
        // SAFETY: the caller vouches for the counts and displacements.
        let (count, displacement) = unsafe { self.numbers(index) }?;
        // Some hosts do not look at the datatype of an empty block.
        if count == 0 {
            return Ok(Data::EMPTY);
        }
        let (handle, is_common) = match self.types {
            Types::One(handle) => (handle, true),
            // SAFETY: the caller vouches for the array of datatypes.
            Types::PerRank(types) => (unsafe { abi::get().read(types, index) }, false),
        };
        if latest.as_ref().is_none_or(|(known, _)| *known != handle) {
            *latest = find_datatype(handle, self.is_output && is_common).map(|datatype| (handle, datatype));
        }
        let (_, datatype) = latest.as_ref().ok_or(Stop::Declined)?;
        let offset = if is_common { displacement.wrapping_mul(datatype.extent) } else { displacement };
        datatype.data(self.address.wrapping_byte_offset(offset), count as i64).ok_or(Stop::Declined)
    }

    /// A block's count and displacement.
    ///
    /// # Safety
    ///
    /// Each of the two arrays is null, or has an item at `index`.
    #[inline(always)]
    unsafe fn numbers(&self, index: usize) -> Outcome<(usize, isize)> {
        // SAFETY: the caller vouches for both arrays.
        let (count, displacement) = unsafe { (self.counts.get(index)?, self.displacements.get(index)?) };
        Ok((count.try_into().map_err(|_| Stop::Declined)?, displacement as isize))
    }
}
