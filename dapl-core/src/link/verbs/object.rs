//! Ownership of libibverbs objects. Each keeps its parents alive, so they are destroyed in the right order.

use std::any::Any;
use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::os::fork::CloseOnFork;
use crate::types::Error;

pub(crate) type Parent = Arc<dyn Any + Send + Sync>;

pub(crate) struct Object<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    _parents: Vec<Parent>,
}

// SAFETY: every libibverbs call may be made from any thread.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above, and the fields that are read directly never change.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Takes what a constructor returned, or if that is null, reports `errno` as a failure to do `action`.
    ///
    /// # Safety
    /// `raw` is null or an object that nothing else owns, `destroy` is its destructor, and `parents` are what it uses.
    pub unsafe fn new(
        action: &'static str,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        parents: &[Parent],
    ) -> Result<Self, Error> {
        let raw = NonNull::new(raw).ok_or_else(|| Error::system(action)(io::Error::last_os_error()))?;
        Ok(Self { raw, destroy, _parents: parents.to_vec() })
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// One of the object's constant fields.
    #[inline]
    pub fn field<F>(&self, read: impl FnOnce(&T) -> F) -> F {
        // SAFETY: the object is alive.
        read(unsafe { self.raw.as_ref() })
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: `new`'s caller vouched for the destructor, and the object's children held it until now.
        if let Err(error) = check(unsafe { (self.destroy)(self.raw()) }) {
            tracing::warn!("cannot destroy an {}: {error}", std::any::type_name::<T>());
        }
    }
}

/// Verbs calls return `errno`, or -1 with it set.
#[inline]
pub(crate) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A verbs attribute structure with every field zero.
///
/// # Safety
/// `T` is plain C data, for which that is valid.
#[inline]
pub(crate) unsafe fn zeroed<T>() -> T {
    // SAFETY: the caller's word.
    unsafe { std::mem::zeroed() }
}

/// A descriptor that belongs to a library's object, which this keeps alive.
pub(crate) struct LibraryFile {
    descriptor: RawFd,
    _owner: Parent,
}

impl LibraryFile {
    /// Makes `descriptor` non-blocking, and keeps it from forked children.
    ///
    /// # Safety
    /// It stays open as long as `owner` lives.
    pub unsafe fn adopt(descriptor: RawFd, owner: Parent) -> Result<CloseOnFork<Self>, Error> {
        let file = Self { descriptor, _owner: owner };
        CloseOnFork::open(|| rustix::io::ioctl_fionbio(&file, true).map(|()| file))
            .map_err(Error::system("set up an RDMA descriptor"))
    }
}

impl AsFd for LibraryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `adopt`'s caller vouched that it is open while the owner lives.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}
