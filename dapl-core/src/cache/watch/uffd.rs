//! The userfaultfd calls. Memory is registered for write protection and nothing is ever protected, which gives
//! events without page faults.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{io, mem, slice};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_REMAP, UFFD_EVENT_REMOVE, UFFD_EVENT_UNMAP, UFFD_FEATURE_EVENT_REMAP,
    UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_EVENT_UNMAP, UFFD_FEATURE_EXACT_ADDRESS, UFFD_USER_MODE_ONLY,
    UFFDIO_REGISTER_MODE_WP, uffd_msg, uffdio_api, uffdio_continue, uffdio_range, uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER, UFFDIO_UNREGISTER};
use rustix::io::{Errno, Result};
use rustix::ioctl::{Opcode, Updater, ioctl};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::os::fork::CloseOnFork;

pub(in crate::cache) struct Uffd(CloseOnFork<OwnedFd>);

/// What [`Uffd::probe`] finds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::cache) enum Probe {
    /// A thread is changing some watched memory: from before the old pages go until its event has been read.
    Changing,
    /// One watched mapping holds all the pages.
    Watched,
    /// They span several mappings, or lie in none that is watched.
    Otherwise,
}

impl Uffd {
    pub fn open() -> io::Result<Self> {
        let too_old = || io::Error::new(io::ErrorKind::Unsupported, "that needs Linux 5.15 or later");
        // An ordinary user may have one only if it leaves the kernel's own page faults alone.
        let user_mode_only = UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | user_mode_only;
        // SAFETY: it is never used to change memory.
        let file = CloseOnFork::open(|| unsafe { userfaultfd(flags) });
        let uffd =
            Self(file.map_err(|error| if error.raw_os_error() == Some(libc::EINVAL) { too_old() } else { error })?);

        let events = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        let mut api = uffdio_api { api: UFFD_API.into(), features: events.into(), ioctls: 0 };
        // SAFETY: `UFFDIO_API` takes a `uffdio_api`.
        unsafe { uffd.call::<{ UFFDIO_API as Opcode }, _>(&mut api) }?;
        // Older kernels have a flag for a change under way, not a count, and so lose one of two that overlap. A
        // feature of 5.18 vouches for a distribution's kernel whose number understates it.
        let counts_changes = api.features & u64::from(UFFD_FEATURE_EXACT_ADDRESS) != 0 || release() >= Some((5, 15));
        if counts_changes { Ok(uffd) } else { Err(too_old()) }
    }

    pub fn register(&self, pages: &Range<usize>) -> Result<()> {
        let mut request = uffdio_register { range: raw(pages), mode: UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 };
        // SAFETY: `UFFDIO_REGISTER` takes a `uffdio_register`.
        unsafe { self.call::<{ UFFDIO_REGISTER as Opcode }, _>(&mut request) }
    }

    /// Some kernels do this even to pages that another userfaultfd has registered.
    pub fn unregister(&self, pages: &Range<usize>) -> Result<()> {
        // SAFETY: `UFFDIO_UNREGISTER` takes a `uffdio_range`.
        unsafe { self.call::<{ UFFDIO_UNREGISTER as Opcode }, _>(&mut raw(pages)) }
    }

    /// Makes a request that is invalid for anonymous memory. The kernel looks first for a change under way, and then for
    /// the mapping, so its error tells of both, at a cost that does not grow with the range. No pages count as watched.
    #[inline]
    pub fn probe(&self, pages: &Range<usize>) -> Result<Probe> {
        let mut request = uffdio_continue { range: raw(pages), mode: 0, mapped: 0 };
        // SAFETY: `UFFDIO_CONTINUE` takes a `uffdio_continue`.
        match unsafe { self.call::<{ UFFDIO_CONTINUE as Opcode }, _>(&mut request) } {
            Err(Errno::AGAIN) => Ok(Probe::Changing),
            Err(Errno::INVAL) => Ok(Probe::Watched),
            Err(Errno::NOENT) => Ok(Probe::Otherwise),
            Err(errno) => Err(errno),
            Ok(()) => Err(Errno::NOTSUP),
        }
    }

    /// Takes one event, which lets its thread go on, and returns the addresses that lose their pages.
    pub fn read(&self) -> Result<Range<usize>> {
        // SAFETY: a message is made of integers, so it may hold any bytes. `event` says which member it holds.
        let (start, end) = unsafe {
            let mut message: uffd_msg = mem::zeroed();
            rustix::io::read(self, slice::from_raw_parts_mut((&raw mut message).cast::<u8>(), size_of::<uffd_msg>()))?;
            match message.event.into() {
                UFFD_EVENT_UNMAP | UFFD_EVENT_REMOVE => (message.arg.remove.start, message.arg.remove.end),
                UFFD_EVENT_REMAP => (message.arg.remap.from, message.arg.remap.from + message.arg.remap.len),
                _ => return Err(Errno::NOMSG),
            }
        };
        Ok(start as usize..end as usize)
    }

    /// Closes it, which frees the threads that wait on it, and leaves a copy of `stand_in` under its number. So this
    /// takes no lock, and later calls fail.
    pub fn replace_with(&self, stand_in: BorrowedFd<'_>) {
        // SAFETY: both descriptors are ours, and stay open.
        unsafe { libc::dup3(stand_in.as_raw_fd(), self.0.as_raw_fd(), libc::O_CLOEXEC) };
    }

    /// # Safety
    /// `REQUEST` must take a `T`.
    #[inline]
    unsafe fn call<const REQUEST: Opcode, T>(&self, argument: &mut T) -> Result<()> {
        // SAFETY: this function requires `REQUEST` to take a `T`, and `argument` is one that it may write.
        unsafe { ioctl(self, Updater::<REQUEST, T>::new(argument)) }
    }
}

impl AsFd for Uffd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[inline]
fn raw(pages: &Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

/// The running kernel's major and minor version.
fn release() -> Option<(u32, u32)> {
    let system = rustix::system::uname();
    let mut numbers = system.release().to_str().ok()?.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
