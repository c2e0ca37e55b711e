//! The ring's primitives: loom's under the model checker, the standard library's otherwise.

#[cfg(all(test, loom))]
pub(super) use loom::{cell::UnsafeCell, sync::atomic};
#[cfg(not(all(test, loom)))]
pub(super) use std::sync::atomic;

/// [`std::cell::UnsafeCell`] behind loom's interface.
#[cfg(not(all(test, loom)))]
pub(super) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(all(test, loom)))]
impl<T> UnsafeCell<T> {
    pub(super) fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    pub(super) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}
