//! Memory that peers may read and write.

use std::collections::HashMap;
use std::ffi::c_void;

use hawser_transport::raw::RmaAccess;
use hawser_transport::{Addressing, Counted, Error, RegionOptions, Rights};
use slab::Slab;

use super::argument::{output, require};
use super::endpoint::{enter, hawser_endpoint};
use super::events::Context;
use super::result::{boundary, hawser_result};

/// A region's flag: peers may read it.
pub const HAWSER_REGION_READ: u32 = 1;
/// A region's flag: peers may write it.
pub const HAWSER_REGION_WRITE: u32 = 2;
/// A region's flag: peers name its bytes by their addresses here, and not by their offsets in it.
pub const HAWSER_REGION_VIRTUAL: u32 = 4;
/// A region's flag: its key is the one that the caller gives.
pub const HAWSER_REGION_KEY: u32 = 8;
/// A region's flag: it has no counters, so RDMA cards do its puts and gets by themselves. It may then be pinned, and
/// the same pages must stay mapped there until it is closed.
pub const HAWSER_REGION_UNCOUNTED: u32 = 16;
const ALL_FLAGS: u32 =
    HAWSER_REGION_READ | HAWSER_REGION_WRITE | HAWSER_REGION_VIRTUAL | HAWSER_REGION_KEY | HAWSER_REGION_UNCOUNTED;

/// The operations of peers that have taken effect in a region. An atomic that fetches and writes counts as both.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct hawser_region_counters {
    /// Gets, and atomics with a result.
    pub reads: u64,
    /// Puts, and atomics other than `HAWSER_ATOMIC_READ`.
    pub writes: u64,
}

struct Region {
    context: Context,
    counters: hawser_region_counters,
    is_counted: bool,
}

/// An endpoint's open regions. The transport knows each by its index.
#[derive(Default)]
pub struct Regions {
    open: Slab<Region>,
    by_key: HashMap<u64, usize>,
}

impl Regions {
    /// Counts an access, and gives its region's context.
    #[inline]
    pub fn count(&mut self, access: &RmaAccess) -> Option<Context> {
        let Region { context, counters, .. } = self.open.get_mut(access.region as usize)?;
        counters.reads += u64::from(access.fetched);
        counters.writes += u64::from(access.wrote);
        Some(*context)
    }
}

fn no_such_region() -> Error {
    Error::InvalidArgument("no open region of this endpoint has that key")
}

/// Offers `length` bytes at `start` to the endpoint's peers, and gives the key that names them.
///
/// `flags` are `HAWSER_REGION_*` bits, and `wanted_key` counts only with `HAWSER_REGION_KEY`. Null and `SIZE_MAX` span
/// the address space; memory that this process could not touch is then `HAWSER_OUT_OF_BOUNDS`. Peers are served even
/// while no thread here calls Hawser.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_region_open(
    endpoint: *mut hawser_endpoint,
    start: *mut c_void,
    length: usize,
    flags: u32,
    wanted_key: u64,
    context: *mut c_void,
    key: *mut u64,
) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint and a key to fill.
        let (endpoint, key) = unsafe { (enter(endpoint)?, output(key)?) };
        require(flags & !ALL_FLAGS == 0, "a flag is none of HAWSER_REGION_*")?;
        require(!start.is_null() || matches!(length, 0 | usize::MAX), "the region is null, but its length is not 0")?;
        require(start.is_null() || isize::try_from(length).is_ok(), "the region's length is negative")?;
        let has = |flag| flags & flag != 0;
        let mut options = RegionOptions::new(Rights { read: has(HAWSER_REGION_READ), write: has(HAWSER_REGION_WRITE) });
        options.key = has(HAWSER_REGION_KEY).then_some(wanted_key);
        options.addressing = if has(HAWSER_REGION_VIRTUAL) { Addressing::Virtual } else { Addressing::Offset };
        let is_counted = !has(HAWSER_REGION_UNCOUNTED);
        options.counted = Counted { reads: is_counted, writes: is_counted };
        endpoint.domain.with(|access| {
            let index = access.sink().regions.open.vacant_key();
            // SAFETY: hawser.h lends the memory to peers until the region is closed.
            let made = unsafe { access.register(start.cast(), length, options, index as u64) }?;
            let regions = &mut access.sink().regions;
            regions.open.insert(Region { context: Context::new(context), counters: Default::default(), is_counted });
            regions.by_key.insert(*key.write(made), index);
            Ok(())
        })
    })
}

/// Closes a region. It waits up to 10 seconds for operations under way, and afterwards no peer touches the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_region_close(endpoint: *mut hawser_endpoint, key: u64) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint. The key is checked.
        let domain = &unsafe { enter(endpoint) }?.domain;
        let index = domain.with(|access| access.sink().regions.by_key.remove(&key)).ok_or_else(no_such_region)?;
        domain.close_region(key)?;
        domain.with(|access| access.sink().regions.open.remove(index));
        Ok(())
    })
}

/// Makes progress, and gives a region's counters. What the operations that they count wrote can then be read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_region_query(
    endpoint: *mut hawser_endpoint,
    key: u64,
    counters: *mut hawser_region_counters,
) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint and counters to fill.
        let (endpoint, counters) = unsafe { (enter(endpoint)?, output(counters)?) };
        endpoint.domain.poll(|_| None::<()>);
        endpoint.domain.with(|access| {
            let regions = &access.sink().regions;
            let region = &regions.open[*regions.by_key.get(&key).ok_or_else(no_such_region)?];
            require(region.is_counted, "the region was opened with HAWSER_REGION_UNCOUNTED")?;
            counters.write(region.counters);
            Ok(())
        })
    })
}
