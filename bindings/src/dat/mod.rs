//! The DAT 2.0 provider, which libdat2 loads through `dat.conf`.
//!
//! Each handle names an [`Object`](handle::Object) that wraps one of `dapl-core`'s. The functions of the
//! [`table`] are unsafe in one way only: a pointer that is not null must be valid as DAT describes it.
//! Handles need not be, since they are checked.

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
mod table;
mod transfer;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A panic has already failed its call, and leaves none of these records half written.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn timeout(microseconds: sys::DAT_TIMEOUT) -> Option<Duration> {
    (microseconds != sys::DAT_TIMEOUT::MAX).then(|| Duration::from_micros(microseconds.into()))
}

/// A C struct whose pointers the provider never follows, or which are the consumer's to make safe.
#[derive(Clone, Copy, Default)]
pub struct Plain<T>(T);

// SAFETY: see above.
unsafe impl<T> Send for Plain<T> {}
// SAFETY: see above.
unsafe impl<T> Sync for Plain<T> {}
