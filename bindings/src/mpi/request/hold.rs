//! The operations and datatypes that unfinished requests have yet to give to the host.
//!
//! A program may free one as soon as its call has returned, and the host does not know that it is still needed. A copy
//! would not do, since the program's function may compare the datatype's handle with its own.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::Occupied;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::mpi::abi::{self, Handle, SUCCESS};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::{collective, host};

host::functions! {
    Op_free(op: *mut Handle);
    Type_free(datatype: *mut Handle);
}

pub fn entries() -> Vec<Entry> {
    entries![Op_free => free_op, Type_free => free_datatype]
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Op,
    Datatype,
}

#[derive(Default)]
struct Counts {
    holds: usize,
    /// A datatype is freed once more for each time that `MPI_Type_get_contents` has given it.
    delayed_frees: usize,
}

/// Delays the freeing of an object of the host's. Dropping it may call the host, so the domain must be unlocked then.
pub struct Hold(Kind, usize);

fn held() -> MutexGuard<'static, BTreeMap<(Kind, usize), Counts>> {
    static HELD: Mutex<BTreeMap<(Kind, usize), Counts>> = Mutex::new(BTreeMap::new());
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Hold {
    pub fn op(op: Handle) -> Self {
        Self::new(Kind::Op, op)
    }

    pub fn datatype(datatype: Handle) -> Self {
        Self::new(Kind::Datatype, datatype)
    }

    fn new(kind: Kind, handle: Handle) -> Self {
        held().entry((kind, handle.0)).or_default().holds += 1;
        Self(kind, handle.0)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let due_frees = match held().entry((self.0, self.1)) {
            Occupied(counts) if counts.get().holds == 1 => counts.remove().delayed_frees,
            counts => {
                counts.and_modify(|counts| counts.holds -= 1);
                0
            }
        };
        for _ in 0..due_frees {
            // SAFETY: the program made this call on the same object, and it never reached the host.
            unsafe { self.0.free_in_host(&mut abi::get().store(Handle(self.1))) };
        }
    }
}

impl Kind {
    /// # Safety
    ///
    /// `handle` is null or writable.
    unsafe fn free_in_host(self, handle: *mut Handle) -> c_int {
        // SAFETY: the host checks the address and the handle.
        unsafe { if self == Self::Op { Op_free(handle) } else { Type_free(handle) } }
    }

    /// # Safety
    ///
    /// `handle` is null or writable.
    unsafe fn free(self, handle: *mut Handle, null: Option<Handle>) -> c_int {
        // SAFETY: it is read and written only if it is not null, and the host refuses a null one.
        unsafe {
            if !handle.is_null()
                && let Some(null) = null
                && let Some(counts) = held().get_mut(&(self, abi::get().read(handle, 0).0))
            {
                counts.delayed_frees += 1;
                abi::get().write(handle, 0, null);
                return SUCCESS;
            }
            self.free_in_host(handle)
        }
    }
}

unsafe extern "C-unwind" fn free_op(op: *mut Handle) -> c_int {
    // SAFETY: the standard lets the call write the operation's handle.
    unsafe { Kind::Op.free(op, collective::operation::null()) }
}

unsafe extern "C-unwind" fn free_datatype(datatype: *mut Handle) -> c_int {
    // SAFETY: the standard lets the call write the datatype's handle.
    unsafe { Kind::Datatype.free(datatype, Some(abi::get().datatype_null)) }
}
