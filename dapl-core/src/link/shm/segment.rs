//! Sealed anonymous memory, mapped by two or more processes.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::net::fork::Private;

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
    pub fn create() -> io::Result<(Self, Private<OwnedFd>)> {
        let file = Private::open(|| fs::memfd_create("hawser", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
        fs::ftruncate(&file, size_of::<T>() as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file)?, file))
    }

    /// Maps a peer's memory. It must be unable to shrink, which would turn an access into `SIGBUS`.
    pub fn attach(file: &Private<OwnedFd>) -> io::Result<Self> {
        if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) || fs::fstat(file)?.st_size != size_of::<T>() as i64
        {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the peer's memory is unsealed or of another size"));
        }
        Self::map(file)
    }

    fn map(file: &Private<OwnedFd>) -> io::Result<Self> {
        let map = MmapOptions::new().len(size_of::<T>()).map_raw(file.as_raw_fd())?;
        // Without it a forked child only keeps the memory alive for longer.
        let _ = map.advise(Advice::DontFork);
        Ok(Self { map, layout: PhantomData })
    }
}

impl<T: Shared> Deref for Segment<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is as long as a `T`, and `Shared` vouches for the rest.
        unsafe { &*self.map.as_ptr().cast() }
    }
}
