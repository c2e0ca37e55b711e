//! The local memory region.

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{Ordering, compiler_fence};

use memmap2::{MmapMut, MmapRaw};

use super::Pz;
use super::provider::{LentBuffer, Memory, SharedEngine};
use crate::types::{Buffer, Error, Privileges, RemoteBuffer, Rights};

/// A local memory region: memory that transfers can use. Its own is zeroed and page-aligned.
///
/// Transfers may touch it at any time, so it lends no reference to its bytes: copy them in with [`Lmr::write`] and out
/// with [`Lmr::read`]. Dropping it ends all access by peers. The memory itself stays until the operations posted on it
/// have completed, and until then a card that does one of them may still admit peers.
///
/// On verbs, a copy that overlaps a transfer under way may see, or leave, any mixture of the two.
#[derive(Debug)]
pub struct Lmr {
    pz: Pz,
    /// Processors read and write it only under the engine's lock. An RDMA card does so at any time.
    memory: Arc<Memory>,
    remote: RemoteBuffer,
    is_writable: bool,
}

impl Lmr {
    /// Allocates `len` bytes that no peer can read or write.
    ///
    /// # Errors
    /// If the system refuses the memory.
    pub fn new(pz: &Pz, len: usize) -> Result<Self, Error> {
        Self::with_rights(pz, len, Rights { read: false, write: false })
    }

    /// Allocates `len` bytes that peers connected to endpoints in `pz` may use as `rights` allow.
    ///
    /// # Errors
    /// If the system refuses the memory.
    pub fn with_rights(pz: &Pz, len: usize, rights: Rights) -> Result<Self, Error> {
        let memory = MmapMut::map_anon(len).map_err(Error::system("allocate a memory region"))?;
        Self::on(pz, Memory::Owned(MmapRaw::from(memory)), rights.into(), true)
    }

    /// Makes a region of the caller's own memory. Unless it `is_writable` or peers may write it, it can only be a source.
    ///
    /// Dropping it breaks a connection that is still transferring to or from it, and a message that later finds a
    /// receive on it fails with [`LocalProtection`](crate::DtoError::LocalProtection).
    ///
    /// # Safety
    /// Until the region is dropped the memory stays mapped, and any thread may read it, and write it if that is allowed.
    /// So no reference to it may exist while a transfer, this side's or a peer's, could write it.
    ///
    /// # Errors
    /// If the range wraps round or starts at null, or an RDMA device refuses it.
    pub unsafe fn register(
        pz: &Pz,
        start: *mut u8,
        len: usize,
        rights: impl Into<Privileges>,
        is_writable: bool,
    ) -> Result<Self, Error> {
        if len > 0 && (start.is_null() || start.addr().checked_add(len).is_none_or(|end| end > isize::MAX as usize)) {
            return Err(Error::InvalidParameter(format!("{len} bytes at {start:p} are no memory")));
        }
        let privileges = rights.into();
        Self::on(pz, Memory::Lent { start, len }, privileges, is_writable || privileges.allow_changes())
    }

    fn on(pz: &Pz, memory: Memory, privileges: Privileges, is_writable: bool) -> Result<Self, Error> {
        let (start, len) = memory.raw_parts();
        // SAFETY: `drop` deregisters the memory before it lets go of it.
        let buffer = unsafe { Buffer::new(start, len) };
        let remote = pz.engine.with(|state| state.adapter.register(buffer, pz.zone, privileges))?;
        Ok(Self { pz: pz.clone(), memory: Arc::new(memory), remote, is_writable })
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.memory.raw_parts().1
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What a peer needs in order to read or write this region. Add to its address to reach a later byte.
    pub fn remote(&self) -> RemoteBuffer {
        self.remote
    }

    /// Names a range of the region for a transfer. The bounds are checked when it is posted.
    pub fn segment(&self, range: impl RangeBounds<usize>) -> Segment<'_> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        Segment { lmr: self, start, end }
    }

    /// Copies `bytes` into the region at `offset`.
    ///
    /// # Errors
    /// If they do not fit.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.check_writable()?;
        let (to, len) = self.segment(offset..offset.saturating_add(bytes.len())).locate()?;
        self.pz.engine.with(|_| {
            // SAFETY: the range is in bounds, the lock keeps other threads away, and no reference into it exists.
            unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), len) };
            Ok(())
        })
    }

    /// Fills `bytes` from the region at `offset`.
    ///
    /// # Errors
    /// If the region ends first.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let (from, len) = self.segment(offset..offset.saturating_add(bytes.len())).locate()?;
        self.pz.engine.with(|_| {
            // SAFETY: `locate` has checked the range, `bytes` cannot overlap it, and the lock keeps other threads away.
            // Whatever a card writes meanwhile, they are valid bytes.
            unsafe { from.copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
            // The compiler may not take the region for a copy of `bytes`, since a card can change it.
            compiler_fence(Ordering::SeqCst);
            Ok(())
        })
    }

    fn check_writable(&self) -> Result<(), Error> {
        if self.is_writable { Ok(()) } else { Err(Error::ReadOnly) }
    }
}

impl Drop for Lmr {
    fn drop(&mut self) {
        self.pz.engine.unless_forked(|state| {
            let is_in_use = || matches!(*self.memory, Memory::Lent { .. }) && Arc::strong_count(&self.memory) > 1;
            if is_in_use() {
                // An operation that has only yet to be reaped is no reason to break its connection.
                state.progress();
            }
            if is_in_use() {
                state.handler.revoke(&mut state.adapter, &self.memory);
            }
            state.adapter.deregister(self.remote.key);
        });
    }
}

/// A range of an [`Lmr`], made by [`Lmr::segment`]. A transfer treats its segments as one run of bytes.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    lmr: &'a Lmr,
    start: usize,
    end: usize,
}

impl Segment<'_> {
    /// Copies the bytes out.
    ///
    /// # Errors
    /// If the range is not within its region.
    pub fn to_vec(self) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; self.locate()?.1];
        self.lmr.read(self.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Checks its bounds.
    ///
    /// # Errors
    /// If the range is not within its region.
    pub fn check(self) -> Result<(), Error> {
        self.locate().map(drop)
    }

    #[inline(always)]
    fn locate(self) -> Result<(*mut u8, usize), Error> {
        let (range, len) = (self.start..self.end, self.lmr.len());
        if range.start > range.end || range.end > len {
            return Err(out_of_bounds(range, len));
        }
        Ok(self.raw_parts())
    }

    /// Checks that it can take an atomic's result.
    pub(super) fn check_word(self) -> Result<(), Error> {
        if self.locate()?.1 == 8 && self.raw_parts().0.addr().is_multiple_of(8) {
            return Ok(());
        }
        let range = self.start..self.end;
        Err(Error::InvalidParameter(format!(
            "an atomic's result takes 8 bytes at a multiple of 8, not bytes {range:?}"
        )))
    }

    fn raw_parts(self) -> (*mut u8, usize) {
        (self.lmr.memory.raw_parts().0.wrapping_add(self.start), self.end - self.start)
    }

    /// Checks `segments` and lends them to an operation in `zone`.
    #[inline(always)]
    pub(super) fn lend(segments: &[Self], engine: &Arc<SharedEngine>, zone: u32) -> Result<LentBuffer, Error> {
        let [segment] = segments else { return Self::lend_several(segments, engine, zone) };
        segment.lmr.pz.check(engine, zone, "memory region")?;
        let run = segment.locate()?;
        // SAFETY: `locate` has found the range to be within this region.
        Ok(unsafe { LentBuffer::of_one(run, Arc::clone(&segment.lmr.memory)) })
    }

    #[inline(never)]
    fn lend_several(segments: &[Self], engine: &Arc<SharedEngine>, zone: u32) -> Result<LentBuffer, Error> {
        for segment in segments {
            segment.lmr.pz.check(engine, zone, "memory region")?;
            segment.locate()?;
        }
        let regions = segments.iter().map(|segment| Arc::clone(&segment.lmr.memory));
        // SAFETY: `locate` has found each range to be within its region.
        Ok(unsafe { LentBuffer::new(segments.iter().map(|segment| segment.raw_parts()), regions) })
    }

    /// As [`Segment::lend`], for an operation that fills the segments, which therefore may not overlap.
    #[inline(always)]
    pub(super) fn lend_to_fill(segments: &[Self], engine: &Arc<SharedEngine>, zone: u32) -> Result<LentBuffer, Error> {
        let lent = Self::lend(segments, engine, zone)?;
        segments.iter().try_for_each(|segment| segment.lmr.check_writable())?;
        if segments.len() > 1 && Self::overlap(segments) {
            return Err(Error::InvalidParameter("the segments of a receive or a read overlap".into()));
        }
        Ok(lent)
    }

    fn overlap(segments: &[Self]) -> bool {
        let mut runs: Vec<_> = segments.iter().map(|segment| segment.raw_parts()).filter(|&(_, len)| len > 0).collect();
        runs.sort_unstable();
        runs.array_windows().any(|&[(start, len), (next, _)]| start.wrapping_add(len) > next)
    }
}

#[cold]
fn out_of_bounds(range: Range<usize>, len: usize) -> Error {
    Error::InvalidParameter(format!("bytes {range:?} are not within a region of {len} bytes"))
}
