//! Tells `libhawser.so` when the calls that it has asked about begin and end.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use crate::interface::Observer;
use crate::thread;

static OBSERVER: OnceLock<Observer> = OnceLock::new();

/// Only the first counts.
pub fn set(observer: Observer) {
    OBSERVER.get_or_init(|| observer);
}

/// Whether this is one of the calls that the observer has asked to miss. It is then counted off.
#[inline(always)]
pub fn is_skipped(number: usize) -> bool {
    // SAFETY: the record is the calling thread's own, and its table is null or lasts for ever.
    let Some(skips) = (unsafe { (*thread::record()).skips.load(Relaxed).as_ref() }) else { return false };
    let Some(left) = skips[number].load(Relaxed).checked_sub(1) else { return false };
    skips[number].store(left, Relaxed);
    true
}

/// A call under way, by its number. It ends when this is dropped, even by an exception from an error handler.
pub struct Visit(usize);

impl Visit {
    #[inline(always)]
    pub fn begin(number: usize) -> Self {
        if let Some(observer) = OBSERVER.get() {
            (observer.enter)(number);
        }
        Self(number)
    }
}

impl Drop for Visit {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(observer) = OBSERVER.get() {
            (observer.leave)(self.0);
        }
    }
}
