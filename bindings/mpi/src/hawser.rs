//! This process's endpoint, through `hawser.h` in the library that was installed beside this one.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock, PoisonError};

pub use self::sys::*;
use crate::symbols::Symbol;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, clippy::unwrap_used)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/hawser.rs"));
}

/// bindgen passes over macros with casts.
pub const HAWSER_BLOCKING: *mut c_void = -2isize as *mut c_void;

/// The bytes sent by each link, at the index of its `hawser_link`.
pub type LinkBytes = [u64; 4];

/// Loads the library on first use.
pub fn api() -> Result<&'static Api, String> {
    static API: OnceLock<Result<Api, String>> = OnceLock::new();
    let load = || {
        let path = Path::new(OsStr::from_bytes(Symbol::own().file().to_bytes())).with_file_name("libhawser.so.0");
        // SAFETY: it is Hawser's own library, from the same installation as this one.
        unsafe { Api::new(path) }.map_err(|error| error.to_string())
    };
    API.get_or_init(load).as_ref().map_err(String::clone)
}

impl Api {
    /// The text of a failure, if `result` is one.
    pub fn check(&self, result: hawser_result) -> Result<(), String> {
        if result == HAWSER_OK {
            return Ok(());
        }
        // SAFETY: the text lasts until the next call.
        Err(unsafe { CStr::from_ptr(self.hawser_last_error()) }.to_string_lossy().into_owned())
    }

    /// A setting that is `on`, `off` or neither.
    pub fn switch(&self, name: &CStr) -> Result<Option<bool>, String> {
        let mut value = [0u8; 8];
        // SAFETY: the buffer has that length.
        self.check(unsafe { self.hawser_setting(name.as_ptr(), value.as_mut_ptr().cast(), value.len()) })?;
        Ok([(&b"on\0"[..], true), (b"off\0", false)]
            .into_iter()
            .find(|(word, _)| value.starts_with(word))
            .map(|(_, on)| on))
    }
}

pub struct Endpoint {
    api: &'static Api,
    raw: *mut hawser_endpoint,
    pub address: hawser_address,
    peers: Mutex<BTreeSet<hawser_peer>>,
}

// SAFETY: any thread may make any call on an endpoint.
unsafe impl Send for Endpoint {}
// SAFETY: the same.
unsafe impl Sync for Endpoint {}

/// Its owner closes it, and uses it on one thread at a time.
#[derive(Clone, Copy)]
pub struct Group {
    pub api: &'static Api,
    pub raw: *mut hawser_group,
}

impl Endpoint {
    pub fn open(api: &'static Api) -> Result<Self, String> {
        let (mut raw, mut address) = (null_mut(), hawser_address::default());
        // SAFETY: the outputs are writable.
        unsafe {
            api.check(api.hawser_endpoint_open(&raw mut raw))?;
            api.check(api.hawser_endpoint_address(raw, &raw mut address))?;
        }
        Ok(Self { api, raw, address, peers: Mutex::default() })
    }

    /// The group of `members` whose blocked calls call `idle`.
    pub fn group(&self, members: &[hawser_address], id: u64, idle: hawser_idle) -> Result<Group, String> {
        let (api, mut peers, mut raw) = (self.api, vec![0; members.len()], null_mut());
        // SAFETY: the endpoint is open, and the arrays have that length.
        unsafe {
            api.check(api.hawser_insert(self.raw, members.as_ptr(), members.len(), peers.as_mut_ptr()))?;
            api.check(api.hawser_group_open(self.raw, peers.as_ptr(), peers.len(), id, &raw mut raw))?;
            api.check(api.hawser_group_set_idle(raw, idle, null_mut()))?;
        }
        self.peers.lock().unwrap_or_else(PoisonError::into_inner).extend(peers);
        Ok(Group { api, raw })
    }

    /// What it has sent as messages.
    pub fn link_bytes(&self) -> LinkBytes {
        let mut bytes = LinkBytes::default();
        for &peer in self.peers.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            let mut info = hawser_peer_info::default();
            // SAFETY: the endpoint is open. A failure leaves the zeroes.
            unsafe { self.api.hawser_peer_query(self.raw, peer, &raw mut info) };
            bytes.get_mut(info.link as usize).into_iter().for_each(|sum| *sum += info.sent.bytes);
        }
        bytes
    }

    /// # Safety
    ///
    /// Its groups are closed, and it is not used again.
    pub unsafe fn close(&self) {
        // SAFETY: as the caller promises. What could not be delivered has been logged.
        unsafe { self.api.hawser_endpoint_close(self.raw) };
    }
}

impl Group {
    pub fn shared_bytes(self) -> u64 {
        let mut info = hawser_group_info::default();
        // SAFETY: the group is open. A failure leaves the zeroes.
        unsafe { self.api.hawser_group_query(self.raw, &raw mut info) };
        info.shared_bytes
    }

    /// # Safety
    ///
    /// No copy of it is used again.
    pub unsafe fn close(self) {
        // SAFETY: as the caller promises.
        unsafe { self.api.hawser_group_close(self.raw) };
    }
}
