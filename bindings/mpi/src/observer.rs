//! Tells `libhawser.so` when the calls that it has asked about begin and end.

use std::sync::OnceLock;

use crate::interface::Observer;

static OBSERVER: OnceLock<Observer> = OnceLock::new();

/// Only the first counts.
pub fn set(observer: Observer) {
    OBSERVER.get_or_init(|| observer);
}

/// A call under way. It ends when this is dropped, even by an exception from an error handler.
pub struct Visit<'a> {
    number: usize,
    arguments: &'a [usize],
    pub result: usize,
}

impl<'a> Visit<'a> {
    #[inline(always)]
    pub fn begin(number: usize, arguments: &'a [usize]) -> Self {
        if let Some(observer) = OBSERVER.get() {
            (observer.enter)(number);
        }
        Self { number, arguments, result: usize::MAX }
    }
}

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(observer) = OBSERVER.get() {
            // SAFETY: these are the arguments of the call with that number.
            unsafe { (observer.leave)(self.number, self.arguments.as_ptr(), self.result) };
        }
    }
}
