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

/// Owns one libibverbs or librdmacm object. [`raw`](Self::raw) is valid for as long as this lives.
pub(crate) struct Object<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    _parents: Vec<Parent>,
}

// SAFETY: every libibverbs call may be made from any thread.
unsafe impl<T> Send for Object<T> {}
// SAFETY: libibverbs locks for itself, and `field` is only for fields that never change.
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
        // SAFETY: `new` took a valid object, and only `drop` destroys it.
        read(unsafe { self.raw.as_ref() })
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: `new` requires the right destructor. Every child holds this object as a parent, so none is left.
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

/// A C structure of verbs, whose unused fields are to be zero.
///
/// # Safety
/// All zeros is a valid value of it.
pub(crate) unsafe trait Zeroable {}

macro_rules! zeroable {
    ($($name:ident),*) => {$(
        // SAFETY: it holds only integers, raw pointers, enums that have a zero, and arrays and unions of those.
        unsafe impl Zeroable for rdma_mummy_sys::$name {}
    )*};
}

zeroable!(ibv_async_event, ibv_device_attr, ibv_gid_entry, ibv_port_attr, ibv_qp_attr, ibv_qp_init_attr);
zeroable!(ibv_qp_cap, ibv_recv_wr, ibv_send_wr, ibv_sge, ibv_srq_init_attr, ibv_wc);

#[inline]
pub(crate) fn zeroed<T: Zeroable>() -> T {
    // SAFETY: `Zeroable` promises that all zeros is a `T`.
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
        // SAFETY: `adopt` requires it to be open while the owner lives, and `self` holds the owner.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}
