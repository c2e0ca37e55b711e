//! Memory that an endpoint offers its peers.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::atomic::{Ordering, compiler_fence};
use std::time::Duration;
use std::{fmt, ptr};

use slab::Slab;

use super::Endpoint;
use crate::raw::RmaAccess;
use crate::{Addressing, Error, Peer, Place, RegionOptions};

/// Bytes that peers reach with [`put`](Endpoint::put), [`get`](Endpoint::get) and [`atomic`](Endpoint::atomic),
/// whether or not this process calls the endpoint meanwhile.
///
/// Since they may change at any moment, their owner copies them in and out. Dropping the region closes it.
///
/// ```
/// use hawser_transport::{Endpoint, RegionOptions};
///
/// let (alice, bob) = (Endpoint::open()?, Endpoint::open()?);
/// let region = bob.register(vec![0; 8], RegionOptions::default())?;
///
/// alice.put(alice.insert(bob.address())?, region.start().offset(3), b"hello")?;
/// assert_eq!(region.close(), b"\0\0\0hello");
/// # Ok::<(), hawser_transport::Error>(())
/// ```
pub struct Region<'e> {
    endpoint: &'e Endpoint,
    start: Place,
    memory: *mut [u8],
    log: usize,
}

// SAFETY: the region owns its memory, and touches it only under the domain's lock.
unsafe impl Send for Region<'_> {}
// SAFETY: `read` and `write` copy under the domain's lock, so threads that share a region do not race.
unsafe impl Sync for Region<'_> {}

/// A put with immediate data, which has taken effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notice {
    /// Who put it.
    pub source: Peer,
    /// Where in the region, as peers name it.
    pub address: u64,
    /// How many bytes.
    pub len: usize,
    /// The immediate data.
    pub data: u64,
}

/// What peers have done to each region.
#[derive(Default)]
pub(super) struct RegionLogs(Slab<RegionLog>);

#[derive(Default)]
struct RegionLog {
    writes: u64,
    notices: VecDeque<Notice>,
}

impl RegionLogs {
    #[inline]
    pub fn add(&mut self, &RmaAccess { region, source, address, len, wrote, data, .. }: &RmaAccess) {
        let log = &mut self.0[region as usize];
        log.writes += u64::from(wrote);
        log.notices.extend(data.map(|data| Notice { source, address, len, data }));
    }
}

impl Endpoint {
    /// Offers `memory` to peers.
    ///
    /// # Errors
    ///
    /// [`Error::KeyInUse`] if an open region has the key that `options` asks for.
    pub fn register(&self, memory: impl Into<Box<[u8]>>, options: RegionOptions) -> Result<Region<'_>, Error> {
        self.register_boxed(memory.into(), options)
    }

    fn register_boxed(&self, memory: Box<[u8]>, options: RegionOptions) -> Result<Region<'_>, Error> {
        let memory = Box::into_raw(memory);
        let registered = self.domain.with(|access| {
            let log = access.sink().region_logs.0.vacant_key();
            // SAFETY: the memory is freed only after the region is closed, and is reached only through raw pointers.
            let key = unsafe { access.register(memory.cast(), memory.len(), options, log as u64) }?;
            Ok((key, access.sink().region_logs.0.insert(RegionLog::default())))
        });
        // SAFETY: it came from a box, and nothing refers to it.
        let (key, log) = registered.inspect_err(|_: &Error| drop(unsafe { Box::from_raw(memory) }))?;
        let address = if options.addressing == Addressing::Virtual { memory.addr() as u64 } else { 0 };
        Ok(Region { endpoint: self, start: Place { key, address }, memory, log })
    }
}

impl Region<'_> {
    /// What peers need to reach its first byte.
    pub fn start(&self) -> Place {
        self.start
    }

    /// Fills `buffer` from `offset` on. An atomic shows whole or not at all, and so does a short put if it is counted.
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<(), Error> {
        let from = self.locate(offset, buffer.len())?;
        // SAFETY: the bytes lie in the region, which the caller's buffer cannot. Whatever a card writes meanwhile, they
        // are valid bytes.
        self.endpoint.domain.with(|_| unsafe { ptr::copy_nonoverlapping(from, buffer.as_mut_ptr(), buffer.len()) });
        // The compiler may not take the region for a copy of `buffer`, since a card can change it.
        compiler_fence(Ordering::SeqCst);
        Ok(())
    }

    /// Stores `bytes` from `offset` on.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let to = self.locate(offset, bytes.len())?;
        // SAFETY: the bytes lie in the region, which the caller's slice cannot overlap.
        self.endpoint.domain.with(|_| unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) });
        Ok(())
    }

    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8, Error> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.memory.len());
        let start = fits.then(|| self.memory.cast::<u8>().wrapping_add(offset));
        start.ok_or(Error::InvalidArgument("the bytes do not all lie in the region"))
    }

    /// How many puts and changing atomics have taken effect in it. Waits up to `timeout` for that to reach `count`.
    ///
    /// In an [uncounted](RegionOptions::uncounted) region it may miss puts.
    pub fn wait_for_writes(&self, count: u64, timeout: Duration) -> u64 {
        let mut writes = 0;
        // The closure cannot fail.
        let _ = self.endpoint.poll_or_wait(timeout, |access| {
            writes = access.sink().region_logs.0[self.log].writes;
            Ok((writes >= count).then_some(()))
        });
        writes
    }

    /// Takes the oldest notice of a put with immediate data, waiting up to `timeout` for one.
    pub fn next_notice(&self, timeout: Duration) -> Option<Notice> {
        self.endpoint
            .poll_or_wait(timeout, |access| Ok(access.sink().region_logs.0[self.log].notices.pop_front()))
            .ok()
            .flatten()
    }

    /// Gives the memory back. New operations are refused at once; those under way get
    /// [`CLOSE_TIMEOUT`](crate::limits::CLOSE_TIMEOUT) to end, and then their connections are broken.
    pub fn close(self) -> Vec<u8> {
        // SAFETY: the region is not dropped.
        unsafe { ManuallyDrop::new(self).withdraw() }.into()
    }

    /// # Safety
    /// The region is neither used nor dropped afterwards.
    unsafe fn withdraw(&mut self) -> Box<[u8]> {
        // It fails only for a key that is not open, and this one is.
        let _ = self.endpoint.domain.close_region(self.start.key);
        self.endpoint.domain.with(|access| access.sink().region_logs.0.remove(self.log));
        // SAFETY: it came from a box, and no peer touches it any more.
        unsafe { Box::from_raw(self.memory) }
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        if !self.endpoint.domain.is_inherited() {
            // SAFETY: this is its last use.
            drop(unsafe { self.withdraw() });
        }
    }
}

impl fmt::Debug for Region<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Region").field("start", &self.start).field("len", &self.memory.len()).finish()
    }
}
