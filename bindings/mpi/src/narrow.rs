//! The large-count calls, under an MPI that lacks them.
//!
//! mpi4py uses such a call if any library defines it, and this one must, for the MPIs that have it. Elsewhere its
//! arguments are narrowed for the older call, as mpi4py would have done.

use std::ffi::{c_int, c_void};

use crate::abi::{ERR_COUNT, Handle};
use crate::entry::{Array, Kind};
use crate::pmpi;

pub trait Narrow {
    /// The older call's argument.
    type To;
    /// What that argument needs kept during the call.
    type Kept;

    /// `None` if it does not fit.
    ///
    /// # Safety
    ///
    /// An array is null or has `ranks` items.
    unsafe fn narrow(self, ranks: impl Fn() -> usize) -> Option<Self::Kept>;

    fn pass(kept: &Self::Kept) -> Self::To;
}

macro_rules! scalars {
    ($($from:ty => $to:ty),*) => { $(
        impl Narrow for $from {
            type To = $to;
            type Kept = $to;

            unsafe fn narrow(self, _: impl Fn() -> usize) -> Option<$to> {
                <$to>::try_from(self).ok()
            }

            fn pass(kept: &$to) -> $to {
                *kept
            }
        }
    )* };
}

scalars!(i64 => c_int, c_int => c_int, Handle => Handle, *const Handle => *const Handle, *mut c_void => *mut c_void);

impl<T: Copy + TryInto<i64>> Narrow for Array<T> {
    type To = *const c_int;
    type Kept = Option<Vec<c_int>>;

    unsafe fn narrow(self, ranks: impl Fn() -> usize) -> Option<Self::Kept> {
        // SAFETY: as the caller promises.
        let Ok(items) = (unsafe { self.items(ranks()) }) else { return Some(None) };
        items.map(|item| item.try_into().ok()).collect::<Option<_>>().map(Some)
    }

    fn pass(kept: &Self::Kept) -> *const c_int {
        kept.as_ref().map_or(std::ptr::null(), Vec::as_ptr)
    }
}

/// How many items the arrays of a call on `comm` have.
pub fn ranks(kind: Kind, comm: Handle) -> usize {
    // SAFETY: MPI checks the handle.
    let ask = |query: unsafe fn(_, _) -> _| pmpi::output(|answer| unsafe { query(comm, answer) }).unwrap_or(0);
    let is_remote = kind != Kind::Reduce_scatter && ask(pmpi::Comm_test_inter) != 0;
    ask(if is_remote { pmpi::Comm_remote_size } else { pmpi::Comm_size }) as usize
}

/// The result of `call`, or if it found an argument too large, `MPI_ERR_COUNT`.
pub fn or_refuse(comm: Handle, call: impl FnOnce() -> Option<c_int>) -> c_int {
    call().unwrap_or_else(|| {
        // SAFETY: MPI checks the handle.
        unsafe { pmpi::Comm_call_errhandler(comm, ERR_COUNT) };
        ERR_COUNT
    })
}
