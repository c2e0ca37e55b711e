//! Opening and closing an endpoint.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hawser_transport::raw::{self, EndpointId};
use hawser_transport::{Address, Error, Settings};

use super::argument::{input, output, outputs, require};
use super::events::EventQueue;
use super::result::{Result, boundary, hawser_result};

/// The length of an address, in bytes.
pub const HAWSER_ADDRESS_LENGTH: usize = 56;

/// A timeout that never ends, as any negative one.
pub const HAWSER_FOREVER: c_int = -1;

/// A reliable, connectionless endpoint with one queue of events. Any number of threads may share it.
pub struct hawser_endpoint {
    pub(super) domain: raw::Domain<EventQueue>,
    pub(super) id: EndpointId,
    /// How many of its groups are open.
    pub(super) groups: AtomicUsize,
}

impl hawser_endpoint {
    pub(super) fn open(settings: &Settings) -> Result<Box<Self>> {
        let domain = raw::Domain::open(settings, EventQueue::default())?;
        let id = domain.with(|access| access.open_endpoint())?;
        domain.serve_status(raw::Interface::C);
        Ok(Box::new(Self { domain, id, groups: AtomicUsize::new(0) }))
    }
}

/// Where an endpoint is. It holds a secret, and whoever has it can connect. Its bytes mean the same on every host.
#[repr(C)]
pub struct hawser_address {
    /// Opaque.
    pub bytes: [u8; HAWSER_ADDRESS_LENGTH],
}

/// cbindgen:ignore
pub type Access<'a> = raw::Access<'a, EventQueue>;

/// The endpoint behind `endpoint`, unless it is a parent process's.
///
/// # Safety
///
/// `endpoint` is null, or open for `'a`.
#[inline(always)]
pub unsafe fn enter<'a>(endpoint: *const hawser_endpoint) -> Result<&'a hawser_endpoint> {
    // SAFETY: an open endpoint is a live box, which threads only share.
    let endpoint = unsafe { input(endpoint, "the endpoint is null") }?;
    if endpoint.domain.is_inherited() { Err(Error::Closed) } else { Ok(endpoint) }
}

/// The version of the library that is loaded, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn hawser_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Gives the value in force of the setting `name`, such as "HAWSER_LINKS", as `hawser info` shows it.
///
/// It fails if `capacity` bytes do not hold the value and its terminator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_setting(name: *const c_char, value: *mut c_char, capacity: usize) -> hawser_result {
    boundary(|| {
        require(!name.is_null(), "the name is null")?;
        // SAFETY: `name` is not null, so it is a string, and `value` has `capacity` bytes.
        let (name, value) = unsafe { (CStr::from_ptr(name), outputs(value.cast::<u8>(), capacity)?) };
        let mut settings = Settings::from_env()?.describe().into_iter();
        let setting = settings.find(|setting| setting.name.as_bytes() == name.to_bytes());
        let text = setting.ok_or(Error::InvalidArgument("no setting has this name: `hawser info` lists them"))?.value;
        require(text.len() < capacity, "the setting's value does not fit")?;
        value.iter_mut().zip(text.bytes().chain([0])).for_each(|(to, byte)| *to = MaybeUninit::new(byte));
        Ok(())
    })
}

/// Opens an endpoint as the `HAWSER_*` variables say.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_endpoint_open(endpoint: *mut *mut hawser_endpoint) -> hawser_result {
    boundary(|| {
        // SAFETY: `endpoint` points to the caller's variable, or is null.
        let endpoint = unsafe { output(endpoint) }?;
        let settings = Settings::from_env()?;
        settings.install_logger();
        endpoint.write(Box::into_raw(hawser_endpoint::open(&settings)?));
        Ok(())
    })
}

/// Cancels the endpoint's receives, waits up to 10 seconds for its peers to take what it has sent, and frees it.
///
/// Its groups must be closed first. Every operation has then ended, and events that were not read are dropped. The
/// endpoint is freed even if this gives `HAWSER_TIMED_OUT`. Closing null does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_endpoint_close(endpoint: *mut hawser_endpoint) -> hawser_result {
    boundary(|| {
        // SAFETY: the endpoint is null, or is open until this call frees it.
        let Some(open) = (unsafe { endpoint.as_ref() }) else { return Ok(()) };
        require(open.groups.load(Relaxed) == 0, "the endpoint has open groups: close them first")?;
        // SAFETY: it was boxed when it was opened, and hawser.h forbids any use of an object that is being closed.
        let endpoint = unsafe { Box::from_raw(endpoint) };
        if endpoint.domain.is_inherited() { Ok(()) } else { endpoint.domain.close_endpoint(endpoint.id) }
    })
}

/// Gives the address that others need to reach the endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_endpoint_address(
    endpoint: *mut hawser_endpoint,
    address: *mut hawser_address,
) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint and an address to fill.
        let (endpoint, address) = unsafe { (enter(endpoint)?, output(address)?) };
        let own: Address = endpoint.domain.with(|access| access.address(endpoint.id))?;
        address.write(hawser_address { bytes: own.to_bytes() });
        Ok(())
    })
}
