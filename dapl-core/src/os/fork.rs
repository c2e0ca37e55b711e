//! Keeps a forked child from holding its parent's connections open, or tearing them down.
//!
//! Close-on-exec covers a child that runs another program. For one that does not, a fork handler closes every
//! descriptor of ours, and engines that it inherited refuse to run.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type Registry = MutexGuard<'static, BTreeSet<RawFd>>;

static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Keeps the registry locked from just before a fork until just after. It has no destructor to register.
    static FORKING: Cell<Option<ManuallyDrop<Registry>>> = const { Cell::new(None) };
}

/// Which process, in a line of forks, made an object.
#[derive(Clone, Copy)]
pub(crate) struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A descriptor that a forked child does not keep.
pub(crate) struct CloseOnFork<T: AsFd> {
    file: ManuallyDrop<T>,
    born: Generation,
}

impl<T: AsFd> CloseOnFork<T> {
    /// Runs `open` while no thread can fork.
    pub fn open<E: Into<io::Error>>(open: impl FnOnce() -> Result<T, E>) -> io::Result<Self> {
        let mut registry = registry();
        Ok(Self::register(open().map_err(Into::into)?, &mut registry))
    }

    /// As [`open`](Self::open), for a call that may yield several descriptors and a result.
    pub fn open_many<R>(into: &mut Vec<Self>, open: impl FnOnce(&mut dyn FnMut(T)) -> R) -> R {
        let mut registry = registry();
        open(&mut |file| into.push(Self::register(file, &mut registry)))
    }

    fn register(file: T, registry: &mut Registry) -> Self {
        registry.insert(file.as_fd().as_raw_fd());
        Self { file: ManuallyDrop::new(file), born: Generation::current() }
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.file
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if !self.born.is_inherited() {
            let mut registry = registry();
            registry.remove(&self.file.as_fd().as_raw_fd());
            // SAFETY: this is `drop`, so nothing uses the field afterwards.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// How many descriptors Hawser holds in this process.
pub(super) fn descriptors() -> usize {
    registry().len()
}

fn registry() -> Registry {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are plain functions, which the C library forgets if this library is unloaded.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has `prepare` run before every fork from now on. Only the first call counts.
pub(crate) fn before_every_fork(prepare: extern "C" fn()) {
    static HANDLER: Once = Once::new();
    // SAFETY: `prepare` is a plain function of this library, which the C library forgets if that is unloaded.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(Some(prepare), None, None) });
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner))));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    if let Some(mut registry) = FORKING.take().map(ManuallyDrop::into_inner) {
        // Leaked, since an allocator may not work yet in the child of a threaded process.
        for &descriptor in ManuallyDrop::new(mem::take(&mut *registry)).iter() {
            // SAFETY: its owner is now inherited, so it is never used or closed again.
            unsafe { libc::close(descriptor) };
        }
    }
}
