//! Sealed anonymous memory, mapped by two or more processes.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

use crate::os::fork::CloseOnFork;

/// So few pages will all be used, and one call maps them for less than a fault each.
const MAPPED_AT_ONCE: usize = 20 << 10;

/// A layout for shared memory.
///
/// # Safety
/// Every bit pattern is a valid value, every field allows writes through a shared reference, and a page's alignment
/// is enough.
pub(super) unsafe trait Shared: Sync {}

pub(super) struct Segment<T> {
    map: MmapRaw,
    layout: PhantomData<T>,
}

impl<T: Shared> Segment<T> {
    /// Zeroed memory, and the descriptor to pass to a peer.
    pub fn create() -> io::Result<(Self, CloseOnFork<OwnedFd>)> {
        let file = create(size_of::<T>())?;
        Ok((Self::attach(&file)?, file))
    }

    /// Maps a peer's memory.
    pub fn attach(file: &CloseOnFork<OwnedFd>) -> io::Result<Self> {
        Ok(Self { map: attach(file, size_of::<T>())?, layout: PhantomData })
    }
}

pub(super) fn create(len: usize) -> io::Result<CloseOnFork<OwnedFd>> {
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
pub(super) fn attach(file: &CloseOnFork<OwnedFd>, len: usize) -> io::Result<MmapRaw> {
    if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) || fs::fstat(file)?.st_size != len as i64 {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the peer's memory is unsealed or of another size"));
    }
    let mut options = MmapOptions::new();
    if len <= MAPPED_AT_ONCE {
        options.populate();
    }
    let map = options.len(len).map_raw(file.as_raw_fd())?;
    // Without it a forked child only keeps the memory alive for longer.
    let _ = map.advise(Advice::DontFork);
    Ok(map)
}

impl<T: Shared> Deref for Segment<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is as long as a `T`, and `Shared` vouches for the rest.
        unsafe { &*self.map.as_ptr().cast() }
    }
}
