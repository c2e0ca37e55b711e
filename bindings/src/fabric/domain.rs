//! Domains, and the list of those still open at exit.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::error::{Errno, Result, complain, require};
use super::handle::{self, Domain, Handle, header};
use super::objects::Objects;
use super::sys::*;
use super::table::{pointer, table};
use super::{av, counter, cq, endpoint, info, mr};

static DOMAINS: Mutex<Vec<Weak<Domain>>> = Mutex::new(Vec::new());

static FID: fi_ops = table!(fi_ops { close: close } unsupported { bind, control, ops_open });

static OPS: fi_ops_domain = table!(fi_ops_domain {
    av_open: av::open,
    cq_open: cq::open,
    cntr_open: counter::open,
    endpoint: endpoint::open,
} unsupported {
    scalable_ep, poll_open, stx_ctx, srx_ctx, query_atomic, query_collective, endpoint2,
});

pub fn open(objects: Objects, context: *mut c_void) -> Result<*mut fid_domain> {
    let domain = Arc::new(Domain::open(&info::settings()?, objects).map_err(|error| {
        complain(format_args!("cannot open a domain: {error}"));
        Errno::from(error)
    })?);
    let mut domains = DOMAINS.lock().unwrap_or_else(PoisonError::into_inner);
    domains.retain(|domain| domain.strong_count() > 0);
    domains.push(Arc::downgrade(&domain));
    let descriptor =
        fid_domain { fid: header(FI_CLASS_DOMAIN, &FID, context), ops: pointer(&OPS), mr: pointer(&mr::OPS) };
    Ok(Box::into_raw(Box::new(Handle::new(descriptor, domain, 0))).cast())
}

unsafe extern "C" fn close(domain: *mut fid) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { handle::close::<fid_domain>(domain, |handle| require(Arc::strong_count(&handle.domain) == 1, FI_EBUSY)) }
}

/// Delivers what the endpoints still open have accepted. It frees no handle, since other threads may be in a call.
pub fn drain_all() {
    // In a forked child, the list's holder may be a thread that no longer exists.
    let Ok(domains) = DOMAINS.try_lock() else { return };
    for domain in domains.iter().filter_map(Weak::upgrade).filter(|domain| !domain.is_inherited()) {
        let keys: Vec<_> = domain.with(|access| access.sink().endpoints.iter().map(|(key, _)| key).collect());
        for key in keys {
            endpoint::drain(&domain, key);
        }
    }
}
