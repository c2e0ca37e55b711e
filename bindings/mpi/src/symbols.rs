//! Finds the definitions that this library hides, and MPI's other symbols.
//!
//! Python loads MPI with `RTLD_LOCAL`, where neither `RTLD_NEXT` nor `RTLD_DEFAULT` looks.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::MaybeUninit;
use std::num::NonZero;

/// The address of a function or an object.
#[derive(Clone, Copy)]
pub struct Symbol(NonZero<usize>);

/// A shared object, which is never unloaded.
#[derive(Clone, Copy)]
pub struct Object(*mut c_void);

impl Symbol {
    /// The first definition of `name` after this library's own.
    pub fn next(name: &CStr) -> Option<Self> {
        let own = Self::own();
        let elsewhere = |file: CString| Object::loaded(&file)?.get(name).filter(|found| !found.is_beside(own));
        Object(libc::RTLD_NEXT)
            .get(name)
            .or_else(|| loaded_files().into_iter().skip_while(|file| **file != *own.file()).find_map(elsewhere))
    }

    /// The definition of `name` that the program itself uses. It may hold a copy of one of MPI's objects.
    pub fn global(name: &CStr) -> Option<Self> {
        Object(libc::RTLD_DEFAULT).get(name)
    }

    /// A symbol of this library.
    pub fn own() -> Self {
        static ANCHOR: u8 = 0;
        Self(std::ptr::NonNull::from(&ANCHOR).addr())
    }

    pub fn address(self) -> usize {
        self.0.get()
    }

    /// # Safety
    ///
    /// `F` is the type of a pointer to this function.
    #[inline(always)]
    pub unsafe fn function<F>(self) -> F {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        // SAFETY: as the caller promises.
        unsafe { std::mem::transmute_copy(&std::ptr::with_exposed_provenance::<c_void>(self.address())) }
    }

    /// The file of the object that defines it.
    pub fn file(self) -> &'static CStr {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: zeroes are a valid `Dl_info`, and the name lasts as long as the object.
        unsafe {
            libc::dladdr(self.address() as *const c_void, info.as_mut_ptr());
            info.assume_init().dli_fname.as_ref().map_or(c"", |name| CStr::from_ptr(name))
        }
    }

    /// Whether one object defines both.
    pub fn is_beside(self, other: Self) -> bool {
        self.file() == other.file()
    }
}

impl Object {
    pub fn loaded(file: &CStr) -> Option<Self> {
        // SAFETY: with `RTLD_NOLOAD`, no constructor runs.
        let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!handle.is_null()).then_some(Self(handle))
    }

    /// Looks in the object and in those that it needs.
    pub fn get(self, name: &CStr) -> Option<Symbol> {
        // SAFETY: the handle is open, or is one of the two that `dlsym` defines.
        let found = NonZero::new(unsafe { libc::dlsym(self.0, name.as_ptr()) }.expose_provenance());
        // SAFETY: it only clears the failure, which the program might take for its own.
        unsafe { libc::dlerror() };
        found.map(Symbol)
    }
}

fn loaded_files() -> Vec<CString> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, files: *mut c_void) -> c_int {
        // SAFETY: the loader gives a valid entry, and `files` is the vector below.
        unsafe { (*files.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut files = Vec::<CString>::new();
    // SAFETY: `note` takes this vector.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut files).cast()) };
    files
}
