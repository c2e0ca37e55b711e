//! Typed buffers as plain bytes. Ranks may describe the same data by different datatypes, so each packs for itself.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use crate::abi::Handle;
use crate::call::{Call, Outcome, Stop};
use crate::datatype::Datatype;
use crate::hawser::hawser_block;
use crate::pmpi;

/// MPI packs no more at once.
pub const MOST_PACKED: usize = c_int::MAX as usize;

/// Some elements of one datatype, checked.
#[derive(Clone, Copy, Default)]
pub struct Run {
    start: *mut u8,
    count: usize,
    datatype: Datatype,
    /// The bytes of data.
    pub len: usize,
}

impl Run {
    /// Of no elements, the datatype is not looked at: MPICH lets it be null.
    #[inline(always)]
    pub fn new(call: &Call<'_>, buffer: *mut c_void, count: i64, datatype: Handle) -> Outcome<Self> {
        Stop::unless(!call.is_in_place(buffer))?;
        if count == 0 {
            return Ok(Self::default());
        }
        let datatype = call.layer.datatypes.describe(&call.layer.abi, datatype).ok_or(Stop::Declined)?;
        Self::of(buffer.cast(), count, datatype)
    }

    #[inline(always)]
    pub fn of(start: *mut u8, count: i64, datatype: Datatype) -> Outcome<Self> {
        let count = usize::try_from(count).map_err(|_| Stop::Declined)?;
        let len = count.checked_mul(datatype.size).ok_or(Stop::Declined)?;
        // Null is `MPI_BOTTOM`, which takes a datatype that holds addresses.
        Stop::unless(!start.is_null() || !datatype.is_dense || len == 0)?;
        Ok(Self { start, count, datatype, len })
    }

    /// The elements that a message of `len` bytes fills.
    pub fn first(self, len: usize) -> Outcome<Self> {
        if len > self.len || !(self.datatype.is_dense || len.is_multiple_of(self.datatype.size)) {
            return Err(Stop::failed(format!(
                "the root sends {len} bytes, which do not fit this rank's count and datatype"
            )));
        }
        Ok(Self { count: len.checked_div(self.datatype.size).unwrap_or(0), len, ..self })
    }

    /// This run and those that follow it, `times` in all.
    #[inline(always)]
    pub fn times(self, times: usize) -> Outcome<Self> {
        let count = (self.count as i64).checked_mul(times as i64).ok_or(Stop::Declined)?;
        Self::of(self.start, count, self.datatype)
    }

    #[inline(always)]
    fn is_direct(&self) -> bool {
        self.datatype.is_dense || self.len == 0
    }
}

/// The bytes of some runs: where they lie if all are dense, and otherwise in a copy, one run after another.
pub struct Staged<'a> {
    runs: &'a [Run],
    start: *mut u8,
    /// Its spare capacity is the copy.
    copy: Option<Vec<u8>>,
}

impl<'a> Staged<'a> {
    /// Room for the runs, which holds their present bytes if they are `wanted`.
    ///
    /// # Safety
    ///
    /// MPI's rules hold for the runs.
    #[inline(always)]
    pub unsafe fn new(call: &Call<'_>, runs: &'a [Run], wanted: bool) -> Outcome<Self> {
        if runs.iter().all(Run::is_direct) {
            let start = runs.iter().find(|run| run.len > 0).map_or(null_mut(), |run| run.start);
            return Ok(Self { runs, start, copy: None });
        }
        // SAFETY: as the caller promises.
        unsafe { Self::copied(call, runs, wanted) }
    }

    #[inline(never)]
    unsafe fn copied(call: &Call<'_>, runs: &'a [Run], wanted: bool) -> Outcome<Self> {
        let (len, mut copy) = (runs.iter().fold(0usize, |sum, run| sum.saturating_add(run.len)), Vec::<u8>::new());
        copy.try_reserve_exact(len).map_err(|_| Stop::failed(format!("no memory to pack {len} bytes")))?;
        let staged = Self { runs, start: copy.as_mut_ptr(), copy: Some(copy) };
        if wanted {
            // SAFETY: the caller vouches for the runs, and the copy has room for them.
            staged.convert(call, |typed, count, datatype, packed, len| unsafe {
                pmpi::Pack(typed, count, datatype, packed, len, &mut 0, call.communicator.handle)
            })?;
        }
        Ok(staged)
    }

    /// Puts what was received where the program wants it.
    ///
    /// # Safety
    ///
    /// MPI's rules hold for the runs as a receive buffer, and all their bytes have been written.
    #[inline(always)]
    pub unsafe fn deliver(self, call: &Call<'_>) -> Outcome {
        if self.copy.is_none() {
            return Ok(());
        }
        // SAFETY: as the caller promises.
        self.convert(call, |typed, count, datatype, packed, len| unsafe {
            pmpi::Unpack(packed, len, &mut 0, typed, count, datatype, call.communicator.handle)
        })
    }

    /// Gives `step` the elements, as many at a time as MPI takes, with their place in the copy.
    #[inline(never)]
    fn convert(&self, call: &Call<'_>, step: impl Fn(*mut u8, c_int, Handle, *mut u8, c_int) -> c_int) -> Outcome {
        let mut packed = self.start;
        for &Run { start, count, datatype, .. } in self.runs.iter().filter(|run| run.len > 0) {
            let most = MOST_PACKED / datatype.size;
            if most == 0 {
                return Err(Stop::failed("one element has 2 GiB or more: use `hawser run --no-collectives`"));
            }
            for done in (0..count).step_by(most) {
                let (typed, count) = (start.wrapping_offset(done as isize * datatype.extent), most.min(count - done));
                let len = count * datatype.size;
                let step = |typed, count, datatype| step(typed, count, datatype, packed, len as c_int);
                Stop::unless_success(if typed.is_null() {
                    from_bottom(call, packed, count as c_int, datatype.handle, step)
                } else {
                    step(typed, count as c_int, datatype.handle)
                })?;
                packed = packed.wrapping_add(len);
            }
        }
        Ok(())
    }

    /// The address of the byte at `offset`.
    #[inline(always)]
    pub fn at(&self, offset: isize) -> *mut c_void {
        self.start.wrapping_offset(offset).cast()
    }

    /// Where each run is.
    pub fn blocks(&self) -> Vec<hawser_block> {
        let mut packed = 0;
        let block = |run: &Run| {
            let is_elsewhere = self.copy.is_none() && run.len > 0;
            let offset = if is_elsewhere { run.start.addr().wrapping_sub(self.start.addr()) } else { packed };
            packed += if is_elsewhere { 0 } else { run.len };
            hawser_block { offset: offset as isize, length: run.len }
        };
        self.runs.iter().map(block).collect()
    }
}

/// MPICH 4.0 refuses to pack at `MPI_BOTTOM`, so `step` is given the same elements as seen from `anchor`.
#[cold]
fn from_bottom(
    call: &Call<'_>,
    anchor: *mut u8,
    count: c_int,
    datatype: Handle,
    step: impl Fn(*mut u8, c_int, Handle) -> c_int,
) -> c_int {
    let (abi, back) = (&call.layer.abi, anchor.addr().cast_signed().wrapping_neg());
    // SAFETY: the datatype is live, and the new one is used once and freed.
    unsafe {
        let shifted = abi.output(|shifted| pmpi::Type_create_hindexed_block(1, count, &back, datatype, shifted));
        let Some(shifted) = shifted else { return abi.err_other };
        pmpi::Type_commit(&mut abi.store(shifted));
        let code = step(anchor, 1, shifted);
        pmpi::Type_free(&mut abi.store(shifted));
        code
    }
}
