//! Opens `libhawser.so`, and serves it.

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::Once;

use crate::call::{Call, Name};
use crate::elf::Object;
use crate::host::Host;
use crate::interface::{self, Observer, Preload};
use crate::{capture, exports, fortran, observer, thread};

type Attach = unsafe extern "C" fn(&Preload, *const c_char);

const PRELOAD: Preload =
    Preload { version: interface::VERSION, lookup, route, watch, name_of, thread_record: thread::record, observe };

static ATTACHED: Once = Once::new();

/// Whether an MPI call has come through this library.
pub fn was_wanted() -> bool {
    ATTACHED.is_completed()
}

/// Lets Hawser route the calls that it wants, the first time.
pub fn attach() {
    ATTACHED.call_once(|| {
        let obstacle = capture().and_then(|why| CString::new(why).ok());
        let obstacle = obstacle.as_deref().map_or(ptr::null(), CStr::as_ptr);
        match open() {
            // SAFETY: the obstacle outlives the call.
            Ok(attach) => unsafe { attach(&PRELOAD, obstacle) },
            Err(why) => interface::stand_aside(&why, true),
        }
    });
}

/// Loads the library that was installed beside this one.
fn open() -> Result<Attach, String> {
    let own = Object::own().ok_or("libhawser-mpi.so cannot find its own path")?;
    let folder = own.path.to_bytes().strip_suffix(own.file_name()).unwrap_or_default();
    let path = CString::new([folder, b"libhawser.so.0"].concat()).unwrap_or_default();
    // SAFETY: it is Hawser's own library, and that is the function's signature. Both calls explain a failure.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        let attach = if library.is_null() { library } else { libc::dlsym(library, interface::ATTACH.as_ptr()) };
        if attach.is_null() {
            return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
        }
        Ok(std::mem::transmute::<*mut libc::c_void, Attach>(attach))
    }
}

unsafe extern "C" fn lookup(name: *const c_char) -> usize {
    // SAFETY: the interface passes a C string.
    Host::get().and_then(|host| host.lookup(unsafe { CStr::from_ptr(name) })).unwrap_or(0)
}

/// # Safety
///
/// `name` is a C string.
unsafe fn listed(name: *const c_char) -> &'static Call {
    // SAFETY: the caller passes one.
    let name = unsafe { CStr::from_ptr(name) };
    exports::find(name.to_bytes()).unwrap_or_else(|| panic!("libhawser-mpi.so does not export {name:?}"))
}

unsafe extern "C" fn route(name: *const c_char, function: usize) {
    // SAFETY: the interface passes a C string.
    if unsafe { CStr::from_ptr(name) }.to_bytes() == interface::FORTRAN_WINDOW_ATTRIBUTE.as_bytes() {
        return fortran::route(function);
    }
    // SAFETY: the interface passes a C string.
    unsafe { listed(name) }.route((function != 0).then_some(function));
}

unsafe extern "C" fn watch(name: *const c_char, callback: extern "C" fn()) {
    // SAFETY: the interface passes a C string.
    unsafe { listed(name) }.watch(callback);
}

extern "C" fn name_of(number: usize) -> *const c_char {
    exports::numbered(number).map_or(ptr::null(), |call| call.symbol(Name::Mpi).as_ptr())
}

extern "C" fn observe(number: usize, observer: Observer) {
    observer::set(observer);
    exports::numbered(number).inspect(|call| call.observe());
}

/// Makes the objects loaded so far call through this library. Gives why some call may not.
fn capture() -> Option<String> {
    let library = Host::get().and_then(|host| host.redirected.as_ref());
    match library.map(capture::rebind) {
        Some(Ok(())) => capture::obstacle(),
        _ => Some("the system does not let Hawser redirect the MPI's symbols".into()),
    }
}
