//! Memory registration. Messages need none, so a region only remembers its key.

use std::ffi::{c_int, c_void};

use super::eq::Notice;
use super::error::{Errno, require};
use super::handle::{self, header};
use super::sys::*;
use super::table::table;

pub static OPS: fi_ops_mr = table!(fi_ops_mr { reg: reg, regv: regv, regattr: regattr });

static FID: fi_ops = table!(fi_ops { close: close, control: control } unsupported { bind, ops_open });

unsafe extern "C" fn reg(
    domain: *mut fid,
    _start: *const c_void,
    _len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { regv(domain, std::ptr::null(), 0, access, offset, key, flags, out, context) }
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    _segments: *const iovec,
    _count: usize,
    _access: u64,
    _offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { regattr(domain, &fi_mr_attr { requested_key: key, context, ..Default::default() }, flags, out) }
}

unsafe extern "C" fn regattr(domain: *mut fid, attr: *const fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> c_int {
    // SAFETY: the caller's contract. Only fields that every version of `fi_mr_attr` has are read.
    unsafe {
        let mut events = None;
        let code = handle::open(domain.cast(), out, |domain| {
            events = domain.with(|access| {
                let objects = access.sink();
                objects.events.clone().filter(|_| objects.terms.reports_regions)
            });
            require(!attr.is_null(), FI_EINVAL)?;
            require(flags == 0, FI_EBADFLAGS)?;
            let fid = header(FI_CLASS_MR, &FID, (*attr).context);
            Ok::<_, Errno>((fid_mr { fid, mem_desc: std::ptr::null_mut(), key: (*attr).requested_key }, 0))
        });
        if let Some(events) = events.filter(|_| code == 0) {
            events.report(FI_MR_COMPLETE, Notice::new(*out, (*attr).context, 0));
        }
        code
    }
}

unsafe extern "C" fn close(region: *mut fid) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { handle::close::<fid_mr>(region, |_| Ok(())) }
}

extern "C" fn control(_: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    if command as u32 == FI_ENABLE { 0 } else { -(FI_ENOSYS as c_int) }
}
