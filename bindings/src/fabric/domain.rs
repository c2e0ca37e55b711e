//! Domains, and the list of those still open at exit.

use std::ffi::{CString, c_int, c_void};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::error::{Errno, Result, print_error, require};
use super::handle::{self, Domain, Handle, bind_once, header};
use super::objects::Objects;
use super::sys::*;
use super::table::{pointer, table};
use super::{atomic, av, collective, counter, cq, endpoint, eq, info, mr, name, poll};

static DOMAINS: Mutex<Vec<Weak<Domain>>> = Mutex::new(Vec::new());

/// What the application chose when it opened a domain.
pub struct DomainConfig {
    name: CString,
    /// The interface version that it asked for.
    pub api_version: u32,
    /// The key of endpoints that have none of their own. It may be empty.
    pub auth_key: Vec<u8>,
    /// Whether each registration is reported to the domain's event queue.
    pub reports_regions: bool,
    /// Whether peers name a region's bytes by their addresses here, and not from zero.
    pub addresses_virtually: bool,
    /// Whether the provider chooses a region's key.
    pub generates_keys: bool,
    /// Whether the same pages stay under a region while it is open, so that they can be pinned.
    pub has_fixed_pages: bool,
}

static FID: fi_ops = table!(fi_ops { close: close, bind: bind } unsupported { control, ops_open });

static OPS: fi_ops_domain = table!(fi_ops_domain {
    av_open: av::open,
    cq_open: cq::open,
    cntr_open: counter::open,
    endpoint: endpoint::open,
    poll_open: poll::open,
    query_atomic: atomic::query,
    query_collective: collective::query,
} unsupported {
    scalable_ep, stx_ctx, srx_ctx, endpoint2,
});

/// # Safety
///
/// The pointers in `attr` are as `fi_domain` takes them.
pub unsafe fn open(
    fabric: Arc<()>,
    api_version: u32,
    attr: &fi_domain_attr,
    context: *mut c_void,
) -> Result<*mut fid_domain> {
    // SAFETY: the name is null or a string, and the key has `auth_key_size` bytes.
    let (device, auth_key) = unsafe { (name::text(attr.name), name::key(attr.auth_key, attr.auth_key_size)?) };
    let mut settings = info::settings()?;
    if let Some(device) = device.filter(|device| *device != info::NAME) {
        settings = settings.with_rdma_device(&device.to_string_lossy());
    }
    let has_mode = |mode| attr.mr_mode == info::MR_BASIC || attr.mr_mode as u64 & mode != 0;
    let config = DomainConfig {
        name: device.unwrap_or(info::NAME).into(),
        api_version,
        auth_key,
        reports_regions: false,
        addresses_virtually: has_mode(FI_MR_VIRT_ADDR),
        generates_keys: has_mode(FI_MR_PROV_KEY),
        has_fixed_pages: has_mode(FI_MR_ALLOCATED),
    };
    let objects = Objects::new(fabric, config);
    let domain = Arc::new(Domain::open(&settings, objects).map_err(|error| {
        print_error(format_args!("cannot open a domain: {error}"));
        Errno::from(error)
    })?);
    domain.serve_status(hawser_transport::raw::Interface::Libfabric);
    let mut domains = DOMAINS.lock().unwrap_or_else(PoisonError::into_inner);
    domains.retain(|domain| domain.strong_count() > 0);
    domains.push(Arc::downgrade(&domain));
    let descriptor =
        fid_domain { fid: header(FI_CLASS_DOMAIN, &FID, context), ops: pointer(&OPS), mr: pointer(&mr::OPS) };
    Ok(Box::into_raw(Box::new(Handle::new(descriptor, domain, 0))).cast())
}

/// The name of a domain, unless it is null. It fails for another provider's.
///
/// # Safety
///
/// `domain` is null, or open in any provider.
pub unsafe fn name_of(domain: *mut fid_domain) -> Result<Option<CString>> {
    // SAFETY: every open domain begins with this header, whose table proves that it is this provider's.
    unsafe {
        let Some(descriptor) = domain.as_ref() else { return Ok(None) };
        require(descriptor.fid.ops == pointer(&FID), FI_EINVAL)?;
        let domain = &Handle::from_c(domain).domain;
        require(!domain.is_inherited(), FI_EOPBADSTATE)?;
        Ok(Some(domain.with(|access| access.sink().config.name.clone())))
    }
}

unsafe extern "C" fn close(domain: *mut fid) -> c_int {
    // SAFETY: `fi_close` takes an open domain, which nothing uses afterwards.
    unsafe { handle::close::<fid_domain>(domain, |handle| require(Arc::strong_count(&handle.domain) == 1, FI_EBUSY)) }
}

unsafe extern "C" fn bind(domain: *mut fid, eq: *mut fid, flags: u64) -> c_int {
    // SAFETY: `fi_domain_bind` takes an open domain and an open object.
    unsafe {
        Handle::from_c(domain.cast::<fid_domain>()).enter(|Handle { domain, .. }| {
            require(flags & !FI_REG_MR == 0, FI_EBADFLAGS)?;
            let events = eq::events_of(eq)?.clone();
            domain.with(|access| {
                bind_once(&mut access.sink().events, events)?;
                access.sink().config.reports_regions = flags != 0;
                Ok(())
            })
        })
    }
}

/// Delivers what the endpoints still open have accepted. It frees no handle, since other threads may be in a call.
pub fn drain_all() {
    // In a forked child, the list's holder may be a thread that no longer exists.
    let Ok(domains) = DOMAINS.try_lock() else { return };
    // Debian's libfabric loads a library whose handler for SIGINT and SIGTERM calls `exit`, even from inside a call.
    let is_usable = |domain: &Arc<Domain>| !domain.is_inherited() && !domain.is_locked_here();
    for domain in domains.iter().filter_map(Weak::upgrade).filter(is_usable) {
        let keys: Vec<_> = domain.with(|access| access.sink().endpoints.iter().map(|(key, _)| key).collect());
        for key in keys {
            endpoint::drain(&domain, key);
        }
    }
}
