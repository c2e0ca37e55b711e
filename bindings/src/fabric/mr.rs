//! Memory regions. Only those that peers may reach are registered: local buffers need nothing.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use hawser_transport::{Addressing, Counted, RegionOptions, Rights};

use super::buffer::only_segment;
use super::eq::EqEntry;
use super::error::{Errno, Result, require};
use super::handle::{self, Access, Domain, Handle, bind_once, header};
use super::objects::Objects;
use super::sys::*;
use super::table::{pointer, table};
use super::{counter, endpoint};

pub struct MemoryRegion {
    /// The transport's, if peers may reach it.
    key: Option<u64>,
    /// Counts the operations that change it.
    pub counter: Option<usize>,
}

pub static OPS: fi_ops_mr = table!(fi_ops_mr { reg: reg, regv: regv, regattr: regattr });

static FID: fi_ops = table!(fi_ops { close: close, bind: bind, control: control } unsupported { ops_open });

unsafe extern "C" fn reg(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let segment = iovec { iov_base: start.cast_mut(), iov_len: len };
    // SAFETY: `fi_mr_reg` takes what `fi_mr_regv` does for one segment, and `segment` outlives the call.
    unsafe { regv(domain, &segment, 1, access, offset, key, flags, out, context) }
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let mut attr = fi_mr_attr { iov_count, access, offset, requested_key, context, ..Default::default() };
    // SAFETY: `attr` holds the arguments of `fi_mr_regv`, which mean the same. The segments are its first field, which
    // newer headers wrap in a union.
    unsafe {
        std::ptr::from_mut(&mut attr).cast::<*const iovec>().write(mr_iov);
        regattr(domain, &attr, flags, out)
    }
}

unsafe extern "C" fn regattr(domain: *mut fid, attr: *const fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> c_int {
    let mut events = None;
    // SAFETY: `fi_mr_regattr` takes an open domain, readable attributes and a writable `out`. Only fields that the
    // application's version of `fi_mr_attr` has are read.
    unsafe {
        let code = handle::open(domain.cast(), out, |domain| {
            require(!attr.is_null(), FI_EINVAL)?;
            require(flags & !FI_RMA_EVENT == 0, FI_EBADFLAGS)?;
            domain.with(|access| {
                let objects = access.sink();
                events = objects.events.clone().filter(|_| objects.config.reports_regions);
                require(objects.config.api_version < version(1, 5) || (*attr).auth_key_size == 0, FI_EINVAL)?;
                let place = objects.regions.vacant_key();
                let key = register(access, attr, place)?;
                access.sink().regions.insert(MemoryRegion { key, counter: None });
                let fid = header(FI_CLASS_MR, &FID, (*attr).context);
                Ok((fid_mr { fid, mem_desc: null_mut(), key: key.unwrap_or((*attr).requested_key) }, place))
            })
        });
        if let Some(events) = events.filter(|_| code == 0) {
            events.report(FI_MR_COMPLETE, EqEntry::new(*out, (*attr).context, 0));
        }
        code
    }
}

/// Offers the memory to peers if `attr` gives them any right, and gives its key.
///
/// # Safety
///
/// `attr` is as `fi_mr_regattr` takes it.
unsafe fn register(access: &mut Access, attr: *const fi_mr_attr, place: usize) -> Result<Option<u64>> {
    // SAFETY: `attr` is readable, and `fi_mr_regattr` lends the memory to peers until the region is closed.
    unsafe {
        let allows = |flag| (*attr).access & flag != 0;
        let rights = Rights { read: allows(FI_REMOTE_READ), write: allows(FI_REMOTE_WRITE) };
        if !rights.read && !rights.write {
            return Ok(None);
        }
        require((*attr).offset == 0, FI_EINVAL)?;
        let segment = only_segment(attr.cast::<*const iovec>().read(), (*attr).iov_count)?;
        let mut options = RegionOptions::new(rights);
        if access.sink().config.has_fixed_pages {
            options.counted = counted_by_endpoints(access.sink());
        }
        let config = &access.sink().config;
        if config.addresses_virtually {
            options = options.with_addressing(Addressing::Virtual);
        }
        if !config.generates_keys {
            options = options.with_key((*attr).requested_key);
        }
        Ok(Some(access.register(segment.iov_base.cast(), segment.iov_len, options, place as u64)?))
    }
}

fn counted_by_endpoints(objects: &Objects) -> Counted {
    let counts = |flag| objects.endpoints.iter().any(|(_, endpoint)| endpoint.counter(flag).is_some());
    Counted { reads: counts(FI_REMOTE_READ), writes: counts(FI_REMOTE_WRITE) }
}

/// Follows the binding of a counter of peers' operations to an endpoint, which serves every region.
pub fn count_in_all_regions(domain: &Domain) {
    let (keys, counted) = domain.with(|access| {
        let objects = access.sink();
        let keys: Vec<_> = objects.regions.iter().filter_map(|(_, region)| region.key).collect();
        (keys, counted_by_endpoints(objects))
    });
    for key in keys {
        // It fails only for a region that another thread has closed since.
        let _ = domain.count_in_region(key, counted);
    }
}

fn count_in(region: &Handle<fid_mr>, counted: Counted) -> Result {
    let key = region.domain.with(|access| access.sink().regions[region.key].key);
    key.map_or(Ok(()), |key| Ok(region.domain.count_in_region(key, counted)?))
}

unsafe extern "C" fn close(region: *mut fid) -> c_int {
    // SAFETY: `fi_close` takes an open region, which nothing uses afterwards.
    unsafe {
        handle::close::<fid_mr>(region, |region| {
            if let Some(key) = region.domain.with(|access| access.sink().regions[region.key].key) {
                region.domain.close_region(key)?;
            }
            region.domain.with(|access| access.sink().regions.remove(region.key));
            Ok(())
        })
    }
}

unsafe extern "C" fn bind(region: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: `fi_mr_bind` takes two open objects. An object's table proves its type, and that it is this provider's.
    unsafe {
        Handle::from_c(region.cast::<fid_mr>()).enter(|region| {
            let table = other.as_ref().ok_or(Errno(FI_EINVAL))?.ops;
            // Every endpoint of the domain serves the region already.
            if table == pointer(&endpoint::FID) {
                return region.key_of::<fid_ep>(other).map(drop);
            }
            require(table == pointer(&counter::FID), FI_EINVAL)?;
            require(flags == FI_REMOTE_WRITE, FI_EBADFLAGS)?;
            let counter = region.key_of::<fid_cntr>(other)?;
            region.domain.with(|access| bind_once(&mut access.sink().regions[region.key].counter, counter))?;
            count_in(region, Counted { reads: false, writes: true })
        })
    }
}

/// A region is enabled from the start.
unsafe extern "C" fn control(region: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    // SAFETY: `fi_control` takes an open region.
    unsafe { Handle::from_c(region.cast::<fid_mr>()) }.enter(|region| match command as u32 {
        FI_ENABLE => Ok(()),
        FI_REFRESH => count_in(region, Counted { reads: false, writes: false }),
        _ => Err(Errno(FI_ENOSYS)),
    })
}
