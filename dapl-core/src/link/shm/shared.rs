//! The shared segment: memory that any number of shm peers map, and lay out as they please.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use memmap2::MmapRaw;
use rustix::thread::futex::{self, Flags, Timespec};

use super::stores::Stores;
use super::{prefetch, segment};
use crate::os::fork::{CloseOnFork, Generation};
use crate::types::{Error, buffer};

/// A mapping of nameless memory, zeroed at first, whose pages cost nothing until they are touched.
pub struct SharedSegment {
    map: ManuallyDrop<MmapRaw>,
    born: Generation,
}

/// What [`pass_segment`](crate::engine::Adapter::pass_segment) needs. The memory outlives it.
pub struct SegmentFile(CloseOnFork<OwnedFd>);

impl SharedSegment {
    /// Makes a segment of `len` bytes.
    pub fn create(len: usize) -> Result<(Self, SegmentFile), Error> {
        let file = segment::create(len).map_err(Error::system("create shared memory"))?;
        Ok((Self::attach(&file, len)?, SegmentFile(file)))
    }

    pub(crate) fn attach(file: &CloseOnFork<OwnedFd>, len: usize) -> Result<Self, Error> {
        let map = segment::attach(file, len).map_err(Error::system("map shared memory"))?;
        Ok(Self { map: ManuallyDrop::new(map), born: Generation::current() })
    }

    /// Its first byte, which begins a page. Peers may write to it at any time.
    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// The copy that is quickest into and out of shared memory.
    ///
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`], but either pointer may be null if `len` is 0.
    #[inline(always)]
    pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's contract is that of `buffer::copy`.
        unsafe { buffer::copy(from, to, len) }
    }

    /// A copy whose stores bypass the caches, where the processor has such.
    ///
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
        let head = to.addr().wrapping_neg() % prefetch::LINE;
        // SAFETY: the two parts are together the caller's bytes, and the second begins a line.
        unsafe {
            buffer::copy(from, to, head.min(len));
            if len > head {
                Stores::Streaming.copy(from.add(head), to.add(head), len - head, 0);
            }
        }
    }

    /// Starts to fetch a cache line that is about to be read.
    #[inline(always)]
    pub fn prefetch_to_read(place: *const u8) {
        prefetch::to_read(place);
    }

    /// Starts to take a cache line that is about to be written.
    #[inline(always)]
    pub fn prefetch_to_write(place: *const u8) {
        prefetch::to_write(place);
    }
}

impl Drop for SharedSegment {
    fn drop(&mut self) {
        // A forked child has no such mapping, and may have another in its place.
        if !self.born.is_inherited() {
            // SAFETY: the segment is being dropped, so nothing reads the field again.
            unsafe { ManuallyDrop::drop(&mut self.map) };
        }
    }
}

impl SegmentFile {
    pub(crate) fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Tells it from the others that a peer is passed.
    pub(crate) fn key_of(file: impl AsFd) -> io::Result<u64> {
        Ok(rustix::fs::fstat(file)?.st_ino)
    }
}

/// A word of a segment on which other processes sleep. Zeroed memory is one.
#[repr(transparent)]
pub struct Futex(AtomicU32);

impl Futex {
    /// Wakes its sleepers, at the cost of one load if there are none.
    ///
    /// There is no fence, so one that falls asleep at this very moment is missed, and sleeps to its limit.
    #[inline(always)]
    pub fn wake(&self) {
        if self.0.load(Relaxed) != 0 {
            self.wake_sleepers();
        }
    }

    #[cold]
    fn wake_sleepers(&self) {
        self.0.store(0, SeqCst);
        // If it is forbidden, the sleepers wake at their limits.
        let _ = futex::wake(&self.0, Flags::empty(), i32::MAX as u32);
    }

    /// Sleeps until it is woken or for `limit`, unless the caller is `ready`.
    pub fn sleep(&self, limit: Duration, ready: impl FnOnce() -> bool) {
        self.0.swap(1, SeqCst);
        if !ready() {
            // However it ends, the caller looks again.
            let _ = futex::wait(&self.0, Flags::empty(), 1, Timespec::try_from(limit).ok().as_ref());
        }
    }
}
