//! The entry points that libdat2 calls, once for each line of `dat.conf` that a program opens.

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use super::error::{Failure, Result, boundary};
use super::ia::SharedDevice;
use super::sys::*;
use super::{Shareable, lock, table};

type Registration = unsafe extern "C" fn(*const DAT_PROVIDER, *const DAT_PROVIDER_INFO) -> DAT_RETURN;
type Translation = unsafe extern "C" fn(DAT_IA_HANDLE, *mut DAT_IA_HANDLE) -> DAT_RETURN;

/// A line of `dat.conf`. It is never freed, since a freed handle still leads libdat2 to its table.
pub struct RegistryEntry {
    pub info: DAT_PROVIDER_INFO,
    pub name: CString,
    pub instance_data: String,
    /// What its open IAs share.
    pub device: Mutex<Weak<SharedDevice>>,
    table: Shareable<DAT_PROVIDER>,
}

/// In the order of loading. Of two with one name, the later is used.
static REGISTRY: Mutex<Vec<&'static RegistryEntry>> = Mutex::new(Vec::new());

impl RegistryEntry {
    pub fn named(name: &CStr) -> Result<&'static Self> {
        let found = lock(&REGISTRY).iter().copied().rfind(|line| *line.name == *name);
        found.ok_or(Failure(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED))
    }

    pub fn table(&self) -> *mut DAT_PROVIDER {
        ptr::from_ref(&self.table.0).cast_mut()
    }

    /// The device of the line's other IAs, unless they are a parent process's, or else what `open` gives.
    pub fn share_device(&self, open: impl FnOnce() -> Result<SharedDevice>) -> Result<Arc<SharedDevice>> {
        let mut shared = lock(&self.device);
        match shared.upgrade().filter(|device| !device.core.links().is_empty()) {
            Some(device) => Ok(device),
            None => open().map(Arc::new).inspect(|device| *shared = Arc::downgrade(device)),
        }
    }
}

/// A function of the libdat2 that loaded this library, which is not linked to it.
///
/// # Safety
/// `F` is the function's type.
unsafe fn libdat<F: Copy>(name: &CStr) -> Result<F> {
    // SAFETY: `RTLD_NOLOAD` runs no initialiser. libdat2 stays loaded, since it is calling this library. `F` is the
    // symbol's type.
    unsafe {
        // A program may have opened it without making its symbols global, or may hold a copy of its own.
        let library = libc::dlopen(c"libdat2.so.2".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let symbol = libc::dlsym(if library.is_null() { libc::RTLD_DEFAULT } else { library }, name.as_ptr());
        if !library.is_null() {
            libc::dlclose(library);
        }
        (!symbol.is_null())
            .then(|| std::mem::transmute_copy(&symbol))
            .ok_or(Failure(DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE))
    }
}

/// The small number by which the consumer knows an IA. One that was opened only for a query has none.
pub fn consumers_handle(ia: DAT_IA_HANDLE) -> DAT_IA_HANDLE {
    let mut handle = ia;
    // SAFETY: `Translation` is the type of this function, which only compares `ia` and writes `handle`.
    let _ = unsafe { libdat::<Translation>(c"dats_get_ia_handle").map(|translate| translate(ia, &mut handle)) };
    handle
}

/// # Safety
/// `info` is valid and its name is terminated, and `instance_data` is null or a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_provider_init(info: *const DAT_PROVIDER_INFO, instance_data: *const c_char) {
    // SAFETY: `info` and the two strings are readable, and are copied. `Registration` is the function's type in
    // dat_registry.h, and the table that it keeps is never freed.
    boundary(|| unsafe {
        let info = info.as_ref().ok_or(Failure::argument(1))?;
        let name = CStr::from_ptr(info.ia_name.as_ptr()).to_owned();
        let instance_data = if instance_data.is_null() { c"" } else { CStr::from_ptr(instance_data) }.to_string_lossy();
        let is_known = |line: &mut &RegistryEntry| {
            let key =
                |info: &DAT_PROVIDER_INFO| (info.dapl_version_major, info.dapl_version_minor, info.is_thread_safe);
            (&line.name, &*line.instance_data, key(&line.info)) == (&name, &*instance_data, key(info))
        };
        let mut lines = lock(&REGISTRY);
        let known = lines.extract_if(.., is_known).next();
        let line = known.unwrap_or_else(|| {
            let table = Shareable(table::new(name.as_ptr()));
            Box::leak(Box::new(RegistryEntry {
                info: *info,
                name,
                instance_data: instance_data.into(),
                device: Mutex::default(),
                table,
            }))
        });
        lines.push(line);
        libdat::<Registration>(c"dat_registry_add_provider")?(line.table(), info);
        Ok(())
    });
}

/// # Safety
/// As for [`dat_provider_init`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_provider_fini(info: *const DAT_PROVIDER_INFO) {
    // SAFETY: `info` and its name are readable. `Registration` is the function's type in dat_registry.h.
    boundary(|| unsafe {
        let line = RegistryEntry::named(CStr::from_ptr(info.as_ref().ok_or(Failure::argument(1))?.ia_name.as_ptr()))?;
        libdat::<Registration>(c"dat_registry_remove_provider")?(line.table(), info);
        Ok(())
    });
}
