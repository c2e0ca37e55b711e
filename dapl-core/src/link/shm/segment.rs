//! Sealed anonymous memory, mapped by two or more processes.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

use crate::os::fork::CloseOnFork;

pub(crate) type File = CloseOnFork<OwnedFd>;

/// A layout for shared memory.
///
/// # Safety
/// Every bit pattern is a valid value, and every field allows writes through a shared reference.
pub(super) unsafe trait Shared: Sync {}

// SAFETY: an array has no bytes but its items'.
unsafe impl<T: Shared, const N: usize> Shared for [T; N] {}
// SAFETY: any 64 bits are a number, and an atomic is written through a shared reference.
unsafe impl Shared for std::sync::atomic::AtomicU64 {}

/// The mapping of a whole file.
pub(super) struct Segment(Arc<MmapRaw>);

/// A `T` in a segment. It is reached by one load, and keeps the segment mapped.
pub(super) struct Mapped<T> {
    item: NonNull<T>,
    _mapping: Arc<MmapRaw>,
}

// SAFETY: it acts as an `Arc<T>` whose `T` is never dropped.
unsafe impl<T: Sync> Send for Mapped<T> {}

impl Segment {
    /// Zeroed memory, and the descriptor to pass to a peer.
    pub fn create(len: usize) -> io::Result<(Self, File)> {
        let file = create(len)?;
        Ok((Self::attach(&file, len)?, file))
    }

    /// Maps a peer's memory.
    pub fn attach(file: &File, len: usize) -> io::Result<Self> {
        let map = attach(file, len)?;
        // Otherwise a core dump takes longer: it gives every page memory, and holds what other processes sent.
        let _ = map.advise(Advice::DontDump);
        Ok(Self(Arc::new(map)))
    }

    /// The `count` items at `offset`.
    ///
    /// # Panics
    /// If they would be misaligned, or not lie within the segment.
    pub fn slice<T: Shared>(&self, offset: usize, count: usize) -> &[T] {
        let start = self.0.as_ptr().wrapping_add(offset).cast::<T>();
        assert!(start.is_aligned() && offset + count * size_of::<T>() <= self.0.len());
        // SAFETY: the items were just checked to lie in the mapping, and `Shared` vouches for their contents.
        unsafe { std::slice::from_raw_parts(start, count) }
    }

    /// The item at `offset`. It panics as [`slice`](Self::slice) does.
    pub fn get<T: Shared>(&self, offset: usize) -> Mapped<T> {
        Mapped { item: NonNull::from(&self.slice(offset, 1)[0]), _mapping: Arc::clone(&self.0) }
    }
}

impl<T> Clone for Mapped<T> {
    fn clone(&self) -> Self {
        Self { item: self.item, _mapping: Arc::clone(&self._mapping) }
    }
}

impl<T> Deref for Mapped<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: it points into the mapping, which `self` keeps alive.
        unsafe { self.item.as_ref() }
    }
}

pub(super) fn create(len: usize) -> io::Result<File> {
    // The limit applies to memory too, and the kernel enforces it with a signal that kills.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        let why = format!("it takes {} KiB, which is over the limit on file size; raise `ulimit -f`", len >> 10);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    let file = CloseOnFork::open(|| fs::memfd_create("hawser", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// The memory must be unable to shrink, which would turn an access into `SIGBUS`.
pub(super) fn attach(file: &File, len: usize) -> io::Result<MmapRaw> {
    if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) || fs::fstat(file)?.st_size != len as i64 {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the peer's memory is unsealed or of another size"));
    }
    let map = MmapOptions::new().len(len).map_raw(file.as_raw_fd())?;
    // Without it a forked child only keeps the memory alive for longer.
    let _ = map.advise(Advice::DontFork);
    Ok(map)
}

/// A descriptor that only names `file`. It may be passed to a process of any user, since the kernel lets only this
/// user [`open`] it.
pub(super) fn path_of(file: impl AsFd) -> io::Result<File> {
    fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    reopen(file, OFlags::PATH)
}

/// Opens what [`path_of`] gave, unless it is another user's.
pub(super) fn open(path: &File) -> io::Result<File> {
    if !crate::os::is_own_user(fs::fstat(path)?.st_uid) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user"));
    }
    reopen(path, OFlags::RDWR)
}

fn reopen(file: impl AsFd, flags: OFlags) -> io::Result<File> {
    let path = format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd());
    CloseOnFork::open(|| fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()))
}
