//! The entry point that libfabric looks for, and the fabric.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::error::{Errno, boundary, require};
use super::handle::header;
use super::sys::*;
use super::table::{pointer, table};
use super::{domain, eq, info, wait};

/// libfabric skips a provider that declares an older interface than the application asks for. Versions only add to the
/// tables and structures used here, so this covers all of 2.x.
const NEWEST_INTERFACE: u32 = version(2, 0xffff);

pub const VERSION: u32 = version(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR")));

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("Cargo's version numbers are decimal"),
    }
}

/// Mutable because libfabric keeps its own state in `context`.
static mut PROVIDER: fi_provider = fi_provider {
    version: VERSION,
    fi_version: NEWEST_INTERFACE,
    context: fi_context { internal: [null_mut(); 4] },
    name: info::NAME.as_ptr(),
    getinfo: Some(info::getinfo),
    fabric: Some(open_fabric),
    cleanup: Some(cleanup),
};

#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    &raw mut PROVIDER
}

extern "C" fn cleanup() {
    let _: c_int = boundary(|| {
        domain::drain_all();
        Ok(())
    });
}

#[repr(C)]
struct Fabric {
    descriptor: fid_fabric,
    /// Cloned by each open domain and event queue.
    users: Arc<()>,
}

static FID: fi_ops = table!(fi_ops { close: close_fabric } unsupported { bind, control, ops_open });

static OPS: fi_ops_fabric = table!(fi_ops_fabric {
    domain: open_domain,
    eq_open: open_eq,
    trywait: wait::trywait,
} unsupported {
    passive_ep, wait_open, domain2,
});

/// # Safety
///
/// `fabric` is open, in any provider.
pub unsafe fn is_own(fabric: *const fid_fabric) -> bool {
    // SAFETY: every open fabric begins with this header.
    unsafe { (*fabric).fid.ops == pointer(&FID) }
}

unsafe extern "C" fn open_fabric(_: *mut fi_fabric_attr, out: *mut *mut fid_fabric, context: *mut c_void) -> c_int {
    boundary(|| {
        require(!out.is_null(), FI_EINVAL)?;
        let descriptor = fid_fabric { fid: header(FI_CLASS_FABRIC, &FID, context), ops: pointer(&OPS), api_version: 0 };
        // SAFETY: `fi_fabric` takes a pointer to fill, and it is not null.
        unsafe { out.write(Box::into_raw(Box::new(Fabric { descriptor, users: Arc::default() })).cast()) };
        Ok(())
    })
}

unsafe extern "C" fn close_fabric(fabric: *mut fid) -> c_int {
    let fabric = fabric.cast::<Fabric>();
    // SAFETY: this table is only on what `open_fabric` boxed, and nothing uses that after `fi_close`.
    boundary(|| unsafe {
        require(Arc::strong_count(&(*fabric).users) == 1, FI_EBUSY)?;
        drop(Box::from_raw(fabric));
        Ok(())
    })
}

unsafe extern "C" fn open_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: this table is only on what `open_fabric` boxed. `fi_domain` takes a readable `info` and a writable `out`.
    boundary(|| unsafe {
        require(!out.is_null(), FI_EINVAL)?;
        let fabric = &*fabric.cast::<Fabric>();
        let attr = info.as_ref().and_then(|info| info.domain_attr.as_ref()).copied().unwrap_or_default();
        out.write(domain::open(fabric.users.clone(), fabric.descriptor.api_version, &attr, context)?);
        Ok(())
    })
}

unsafe extern "C" fn open_eq(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: this table is only on what `open_fabric` boxed. `fi_eq_open` takes readable attributes and a writable
    // `out`.
    boundary(|| unsafe {
        require(!out.is_null(), FI_EINVAL)?;
        let (fabric, attr) = (&*fabric.cast::<Fabric>(), attr.as_ref().ok_or(Errno(FI_EINVAL))?);
        out.write(eq::open(fabric.users.clone(), fabric.descriptor.api_version, attr, context)?);
        Ok(())
    })
}
