//! The host's own functions. No profiler sees a call to one, and nor does an entry.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::{Handle, RawHandle, SUCCESS};
use super::interface::Preload;

/// What a function gives if the host lacks it. Any code but success serves.
pub const ABSENT: c_int = -1;

pub static PRELOAD: OnceLock<Preload> = OnceLock::new();

/// The address of one of the host's symbols, as the program sees it.
pub fn symbol(name: &CStr) -> Option<usize> {
    // SAFETY: the name is a C string.
    Some(unsafe { (PRELOAD.get()?.lookup)(name.as_ptr()) }).filter(|&address| address != 0)
}

/// The path of the host's library.
pub fn file() -> String {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: zeroes are a valid `Dl_info`, `dladdr` takes any address, and the name lasts as long as the library.
    unsafe {
        libc::dladdr(symbol(c"PMPI_Comm_rank").unwrap_or(0) as *const c_void, info.as_mut_ptr());
        let name = info.assume_init().dli_fname;
        if name.is_null() { String::new() } else { CStr::from_ptr(name).to_string_lossy().into_owned() }
    }
}

/// What `MPI_Get_library_version` says.
pub fn version() -> String {
    /// No ABI has a higher `MPI_MAX_LIBRARY_VERSION_STRING`.
    const LONGEST: usize = 8192;
    let mut text = vec![0; LONGEST];
    // SAFETY: the buffer has room for any version.
    output(|len| unsafe { Get_library_version(text.as_mut_ptr(), len) });
    CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned()
}

/// A function of the host, which is looked up on first use.
pub struct Function {
    /// It ends with a NUL.
    name: &'static str,
    address: AtomicUsize,
}

impl Function {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0) }
    }

    #[inline]
    pub fn address(&self) -> *const () {
        let address = self.address.load(Relaxed);
        std::ptr::with_exposed_provenance(if address == 0 { self.look_up() } else { address })
    }

    #[cold]
    fn look_up(&self) -> usize {
        extern "C" fn absent() -> c_int {
            ABSENT
        }
        let found = CStr::from_bytes_with_nul(self.name.as_bytes()).ok().and_then(symbol);
        let address = found.unwrap_or((absent as *const ()).expose_provenance());
        self.address.store(address, Relaxed);
        address
    }
}

/// A function of the host that takes counts, and its `_c` form for large ones.
///
/// An `int` argument is passed as the word that it extends to, so a signature with `i64` counts serves both.
pub struct Counted(pub Function, pub Function);

impl Counted {
    /// The form whose counts are of type `C`.
    pub fn address_for<C>(&self) -> *const () {
        if size_of::<C>() == size_of::<c_int>() { self.0.address() } else { self.1.address() }
    }

    /// The form that takes these counts.
    pub fn address(&self, counts: &[i64]) -> *const () {
        if counts.iter().all(|&count| c_int::try_from(count).is_ok()) { self.0.address() } else { self.1.address() }
    }
}

/// The host's `PMPI_$name` and `PMPI_$name_c`, as a `&'static Counted`.
macro_rules! counted {
    ($name:ident) => {{
        use $crate::mpi::host::{Counted, Function};
        static FORMS: Counted = Counted(
            Function::new(concat!("PMPI_", stringify!($name), "\0")),
            Function::new(concat!("PMPI_", stringify!($name), "_c\0")),
        );
        &FORMS
    }};
}
pub(super) use counted;

/// Declares functions that call the host's `PMPI_` ones. Each requires of its arguments what the standard does.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),* $(,)?);)*) => { $(
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> std::ffi::c_int {
            use $crate::mpi::host::Function;
            static FUNCTION: Function = Function::new(concat!("PMPI_", stringify!($name), "\0"));
            type Signature = unsafe extern "C-unwind" fn($($type),*) -> std::ffi::c_int;
            // SAFETY: this is its signature in the standard, and the caller vouches for the arguments.
            unsafe { std::mem::transmute::<*const (), Signature>(FUNCTION.address())($($argument),*) }
        }
    )* };
}
pub(super) use functions;

/// Called with an object, a key, the attribute's value and the key's own data.
pub type DeleteAttribute = unsafe extern "C" fn(RawHandle, c_int, *mut c_void, *mut c_void) -> c_int;
/// Called with an object, a key, the key's data, the value, and where to put the copy's value and whether it has one.
pub type CopyAttribute =
    unsafe extern "C" fn(RawHandle, c_int, *mut c_void, *mut c_void, *mut *mut c_void, *mut c_int) -> c_int;

functions! {
    Abort(comm: Handle, code: c_int);
    Add_error_code(class: c_int, code: *mut c_int);
    Add_error_string(code: c_int, text: *const c_char);
    Comm_call_errhandler(comm: Handle, code: c_int);
    Comm_create_keyval(copy: CopyAttribute, delete: DeleteAttribute, key: *mut c_int, data: *mut c_void);
    Comm_get_attr(comm: Handle, key: c_int, value: *mut *mut c_void, found: *mut c_int);
    Comm_set_attr(comm: Handle, key: c_int, value: *mut c_void);
    Comm_set_errhandler(comm: Handle, handler: Handle);
    Comm_group(comm: Handle, group: *mut Handle);
    Comm_rank(comm: Handle, rank: *mut c_int);
    Comm_size(comm: Handle, size: *mut c_int);
    Comm_free(comm: *mut Handle);
    Get_library_version(text: *mut u8, len: *mut c_int);
    Group_free(group: *mut Handle);
    Iprobe(source: c_int, tag: c_int, comm: Handle, found: *mut c_int, status: *mut c_void);
    Allreduce(input: *const c_void, output: *mut c_void, count: c_int, datatype: Handle, op: Handle, comm: Handle);
}

/// The [`CopyAttribute`] of an attribute that duplicates do not inherit.
///
/// # Safety
///
/// `is_copied` is writable.
pub unsafe extern "C" fn never_copy(
    _: RawHandle,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut *mut c_void,
    is_copied: *mut c_int,
) -> c_int {
    // SAFETY: the host gives a place for the answer.
    unsafe { is_copied.write(0) };
    SUCCESS
}

/// The value that `call` writes, unless it fails.
pub fn output<T: Default>(call: impl FnOnce(*mut T) -> c_int) -> Option<T> {
    let mut value = T::default();
    (call(&raw mut value) == SUCCESS).then_some(value)
}

/// Whether Open MPI has this variable, and has set it.
pub fn is_open_mpi_flag_set(name: &CStr) -> bool {
    // SAFETY: Open MPI defines its flags as `bool`s, and sets them only while it starts.
    symbol(name).is_some_and(|address| unsafe { std::ptr::with_exposed_provenance::<u8>(address).read() != 0 })
}
