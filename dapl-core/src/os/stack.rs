//! A thread's return addresses, and the files that they lie in. Symbols are left to whoever shows them.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, slice};

use arrayvec::ArrayVec;

/// Enough to get past Hawser's own frames in a build that inlines little.
const DEPTH: usize = 32;

type Addresses = ArrayVec<usize, DEPTH>;

// The unwinder that panics use. The C library's `backtrace` calls the same, but first takes the loader's lock.
unsafe extern "C" {
    fn _Unwind_Backtrace(visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int, data: *mut c_void) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// Return addresses, innermost first.
#[derive(Clone, Default)]
pub struct Stack(Addresses);

/// A loaded program or library.
struct Object {
    name: PathBuf,
    /// How far it lies from where it was linked.
    bias: usize,
    segments: Vec<std::ops::Range<usize>>,
}

impl Stack {
    /// That of the calling thread. It takes some microseconds.
    pub fn capture() -> Self {
        unsafe extern "C" fn visit(frame: *mut c_void, addresses: *mut c_void) -> c_int {
            // SAFETY: the unwinder passes its current frame, and the list that `capture` gave it.
            let is_full = unsafe { (*addresses.cast::<Addresses>()).try_push(_Unwind_GetIP(frame)) }.is_err();
            is_full.into()
        }
        let mut addresses = Addresses::new();
        // SAFETY: `visit` expects a list, which outlives the walk.
        unsafe { _Unwind_Backtrace(visit, (&raw mut addresses).cast()) };
        Self(addresses)
    }

    /// For each address, the file that it lies in, and its value as that was linked.
    pub fn locate(&self) -> Vec<(PathBuf, u64)> {
        let objects = objects();
        let locate = |address: &usize| {
            let object = objects.iter().find(|object| object.segments.iter().any(|range| range.contains(address)))?;
            // The link to a program that has been replaced says so, and then leads to no wrong symbols.
            let is_program = object.name == Path::new("");
            let path = if is_program { fs::read_link("/proc/self/exe") } else { fs::canonicalize(&object.name) };
            Some((path.unwrap_or_else(|_| object.name.clone()), address.wrapping_sub(object.bias) as u64))
        };
        self.0.iter().filter_map(locate).collect()
    }
}

fn objects() -> Vec<Object> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, objects: *mut c_void) -> c_int {
        // SAFETY: the loader describes one object, with a name and so many headers, and passes the list on.
        let (info, name, headers, objects) = unsafe {
            let info = &*info;
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            (info, CStr::from_ptr(info.dlpi_name), headers, &mut *objects.cast::<Vec<Object>>())
        };
        let bias = info.dlpi_addr as usize;
        let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
            let start = bias.wrapping_add(header.p_vaddr as usize);
            start..start + header.p_memsz as usize
        });
        objects.push(Object { name: OsStr::from_bytes(name.to_bytes()).into(), bias, segments: segments.collect() });
        0
    }
    let mut objects = Vec::<Object>::new();
    // SAFETY: `visit` expects a list, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut objects).cast()) };
    objects
}
