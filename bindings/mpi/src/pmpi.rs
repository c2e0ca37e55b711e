//! The MPI calls that this library makes for itself. No profiler sees them, and nor do its own entries.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use crate::abi::{Handle, SUCCESS};
use crate::symbols::Symbol;

/// What a call gives if no library defines it. Any code but success serves.
pub const ABSENT: c_int = -1;

/// The next definition of a name, looked up on first use.
pub struct Next {
    name: &'static CStr,
    found: OnceLock<Option<Symbol>>,
}

impl Next {
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, found: OnceLock::new() }
    }

    #[inline(always)]
    pub fn get(&self) -> Option<Symbol> {
        *self.found.get_or_init(|| Symbol::next(self.name))
    }
}

/// Joins its arguments into a `&'static CStr`.
macro_rules! c_name {
    ($($part:expr),*) => {
        const {
            match std::ffi::CStr::from_bytes_with_nul(concat!($($part,)* "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => panic!("a name holds no NUL"),
            }
        }
    };
}
pub(crate) use c_name;

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => { $(
        /// # Safety
        ///
        /// MPI's rules hold for the arguments.
        pub unsafe fn $name($($argument: $type),*) -> c_int {
            static REAL: Next = Next::new(c_name!("PMPI_", stringify!($name)));
            // SAFETY: this is its signature in the standard, and the caller vouches for the arguments.
            REAL.get().map_or(ABSENT, |real| unsafe {
                real.function::<unsafe extern "C-unwind" fn($($type),*) -> c_int>()($($argument),*)
            })
        }
    )* };
}

/// Called with a communicator, a key, the attribute's value and the key's own data.
pub type DeleteAttribute = unsafe extern "C" fn(Handle, c_int, *mut c_void, *mut c_void) -> c_int;
/// The same, and then where to put the copy's value and whether there is one.
pub type CopyAttribute =
    unsafe extern "C" fn(Handle, c_int, *mut c_void, *mut c_void, *mut c_void, *mut c_int) -> c_int;

functions! {
    Initialized(flag: *mut c_int);
    Finalized(flag: *mut c_int);
    Add_error_code(class: c_int, code: *mut c_int);
    Add_error_string(code: c_int, text: *const c_char);
    Comm_call_errhandler(comm: Handle, code: c_int);
    Comm_create_keyval(copy: CopyAttribute, delete: DeleteAttribute, key: *mut c_int, data: *mut c_void);
    Comm_get_attr(comm: Handle, key: c_int, value: *mut *mut c_void, found: *mut c_int);
    Comm_set_attr(comm: Handle, key: c_int, value: *mut c_void);
    Comm_group(comm: Handle, group: *mut Handle);
    Comm_rank(comm: Handle, rank: *mut c_int);
    Comm_size(comm: Handle, size: *mut c_int);
    Comm_remote_size(comm: Handle, size: *mut c_int);
    Comm_test_inter(comm: Handle, flag: *mut c_int);
    Group_translate_ranks(from: Handle, count: c_int, ranks: *const c_int, to: Handle, translated: *mut c_int);
    Group_free(group: *mut Handle);
    Iprobe(source: c_int, tag: c_int, comm: Handle, found: *mut c_int, status: usize);
    Allgather(input: *const c_void, sent: c_int, of: Handle, output: *mut c_void, received: c_int, to: Handle, comm: Handle);
    Allreduce(input: *const c_void, output: *mut c_void, count: c_int, datatype: Handle, op: Handle, comm: Handle);
    Pack(input: *const u8, count: c_int, datatype: Handle, output: *mut u8, size: c_int, at: *mut c_int, comm: Handle);
    Unpack(input: *const u8, size: c_int, at: *mut c_int, output: *mut u8, count: c_int, datatype: Handle, comm: Handle);
    Type_size_x(datatype: Handle, size: *mut i64);
    Type_get_extent(datatype: Handle, lower: *mut isize, extent: *mut isize);
    Type_create_hindexed_block(blocks: c_int, count: c_int, at: *const isize, old: Handle, new: *mut Handle);
    Type_commit(datatype: *mut Handle);
    Type_free(datatype: *mut Handle);
    Type_get_envelope(datatype: Handle, ints: *mut c_int, addresses: *mut c_int, types: *mut c_int, combiner: *mut c_int);
    Type_get_envelope_c(
        datatype: Handle, ints: *mut i64, addresses: *mut i64, counts: *mut i64, types: *mut i64, combiner: *mut c_int
    );
    Type_get_contents(
        datatype: Handle, max_ints: c_int, max_addresses: c_int, max_types: c_int,
        ints: *mut c_int, addresses: *mut isize, types: *mut Handle
    );
    Type_get_contents_c(
        datatype: Handle, max_ints: i64, max_addresses: i64, max_counts: i64, max_types: i64,
        ints: *mut c_int, addresses: *mut isize, counts: *mut i64, types: *mut Handle
    );
}

/// The value that `call` writes, unless it fails.
pub fn output<T: Default>(call: impl FnOnce(*mut T) -> c_int) -> Option<T> {
    let mut value = T::default();
    (call(&raw mut value) == SUCCESS).then_some(value)
}
