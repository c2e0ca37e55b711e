//! The DAT 2.0 provider, which libdat2 loads through `dat.conf`.
//!
//! Each handle names an [`Object`](handle::Object) that wraps one of `dapl-core`'s: a `DatEp` wraps an `Ep`, and so on.
//! DAT calls the program the *consumer*.
//!
//! # Safety
//!
//! The functions of the [`table`] require that a pointer which is not null is valid as DAT describes it. A handle may
//! be anything, since handles are checked.

mod address;
mod attributes;
mod cno;
mod connection;
mod counters;
mod ep;
mod error;
mod evd;
mod event;
mod extension;
mod handle;
mod ia;
mod memory;
mod registry;
mod service;
mod srq;
mod sys;
#[deny(unsafe_code)]
mod table;
mod transfer;

use std::cell::UnsafeCell;
use std::ffi::CString;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A panic has already failed its call, and leaves none of these records half written.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn timeout(microseconds: sys::DAT_TIMEOUT) -> Option<Duration> {
    (microseconds != sys::DAT_TIMEOUT::MAX).then(|| Duration::from_micros(microseconds.into()))
}

/// C data that may be shared between threads, although it holds pointers or the consumer may write to it.
#[derive(Clone, Copy, Default)]
pub struct Shareable<T: ForeignData>(T);

/// # Safety
/// Safe Rust code never follows the type's pointers, nor reads what the consumer may write.
pub unsafe trait ForeignData {}

// SAFETY: `ForeignData` means that threads can only copy it and hand it back to C.
unsafe impl<T: ForeignData> Send for Shareable<T> {}
// SAFETY: `ForeignData` means that a shared reference gives no access to memory that can change.
unsafe impl<T: ForeignData> Sync for Shareable<T> {}

// SAFETY: following a raw pointer is unsafe, so each use gives its own reason.
unsafe impl<T> ForeignData for *mut T {}
// SAFETY: its bytes are reached only through the raw pointer that the consumer is given.
unsafe impl<const N: usize> ForeignData for UnsafeCell<[u8; N]> {}
// SAFETY: its pointers are handed to the consumer's agent, and never followed.
unsafe impl ForeignData for sys::DAT_OS_WAIT_PROXY_AGENT {}
// SAFETY: its pointers to named attributes are only given back by `dat_ep_query`.
unsafe impl ForeignData for sys::DAT_EP_ATTR {}
// SAFETY: its handles and its region's address are only given back by `dat_lmr_query`.
unsafe impl ForeignData for sys::DAT_LMR_PARAM {}
// SAFETY: only libdat2 reads the table, which never changes.
unsafe impl ForeignData for sys::DAT_PROVIDER {}
// SAFETY: the attributes point to static text or to the string beside them, and only the consumer reads them.
unsafe impl ForeignData for (Vec<sys::DAT_NAMED_ATTR>, CString) {}
