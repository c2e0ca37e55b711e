//! What the application holds of an object, and the way into a domain from C.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use hawser_transport::raw;

use super::error::{Code, Errno, Result, Success, boundary, caught, code, require};
use super::objects::Objects;
use super::sys::*;
use super::table::pointer;

pub type Domain = raw::Domain<Objects>;
pub type Access<'a> = raw::Access<'a, Objects>;

/// An object of a domain. `F` is libfabric's descriptor, whose address is all that C sees.
#[repr(C)]
pub struct Handle<F> {
    descriptor: F,
    pub domain: Arc<Domain>,
    /// Where the object's state lies in [`Objects`].
    pub key: usize,
}

/// The header of every descriptor.
pub fn header(class: u32, ops: &'static fi_ops, context: *mut c_void) -> fid {
    fid { fclass: class as usize, context, ops: pointer(ops) }
}

/// Opens an object on `domain`. `create` adds its state, and gives its descriptor and key.
///
/// # Safety
///
/// `domain` is an open domain of this provider, and `out` is null or writable.
pub unsafe fn open<F>(
    domain: *mut fid_domain,
    out: *mut *mut F,
    create: impl FnOnce(&Domain) -> Result<(F, usize)>,
) -> c_int {
    // SAFETY: an open domain is an open object of this provider, and `out` is passed on unchanged.
    unsafe { open_under(domain, out, |parent| create(&parent.domain)) }
}

/// As [`open`], on the domain of any object.
///
/// # Safety
///
/// `parent` is an open object of this provider, and `out` is null or writable.
pub unsafe fn open_under<P, F>(
    parent: *mut P,
    out: *mut *mut F,
    create: impl FnOnce(&Handle<P>) -> Result<(F, usize)>,
) -> c_int {
    // SAFETY: `parent` is open, and `out` is written only if it is not null.
    unsafe {
        Handle::from_c(parent).enter(|parent| {
            require(!out.is_null(), FI_EINVAL)?;
            let (descriptor, key) = create(parent)?;
            out.write(Box::into_raw(Box::new(Handle::new(descriptor, parent.domain.clone(), key))).cast());
            Ok(())
        })
    }
}

/// Frees a handle if `release` succeeds. In a forked child it does nothing.
///
/// # Safety
///
/// `descriptor` is the open descriptor of a boxed `Handle<F>`, which no other thread is using.
pub unsafe fn close<F>(descriptor: *mut fid, release: impl FnOnce(&Handle<F>) -> Result) -> c_int {
    let handle = descriptor.cast::<Handle<F>>();
    // SAFETY: the descriptor is that of a boxed `Handle<F>`, and nothing borrows the handle once `release` has
    // returned.
    boundary(|| unsafe {
        if !(*handle).domain.is_inherited() {
            release(&*handle)?;
            drop(Box::from_raw(handle));
        }
        Ok(())
    })
}

impl<F> Handle<F> {
    pub fn new(descriptor: F, domain: Arc<Domain>, key: usize) -> Self {
        Self { descriptor, domain, key }
    }

    /// # Safety
    ///
    /// `descriptor` came from [`open`], and stays open for `'a`.
    #[inline(always)]
    pub unsafe fn from_c<'a>(descriptor: *mut F) -> &'a Self {
        // SAFETY: the descriptor is the first field of a live `repr(C)` handle.
        unsafe { &*descriptor.cast::<Self>() }
    }

    /// Runs the body of a C call, and gives its return code. In a forked child it fails: the domain is the parent's.
    #[inline(always)]
    pub fn enter<T: Success, C: Code>(&self, call: impl FnOnce(&Self) -> Result<T>) -> C {
        self.enter_quickly(|handle| caught(|| call(handle)))
    }

    /// As [`enter`](Self::enter), for the calls that every message makes. Catching a panic would keep their bodies out
    /// of line and add a fifth to their cost, so here a panic aborts the process at the `extern "C"` function.
    #[inline(always)]
    pub fn enter_quickly<T: Success, C: Code>(&self, call: impl FnOnce(&Self) -> Result<T>) -> C {
        code(if self.domain.is_inherited() { Err(Errno(FI_EOPBADSTATE)) } else { call(self) })
    }

    /// The key of `other`, which must be an object of the same domain.
    ///
    /// # Safety
    ///
    /// `other` is an open descriptor of type `G` from this provider.
    pub unsafe fn key_of<G>(&self, other: *mut fid) -> Result<usize> {
        // SAFETY: an open descriptor of type `G` is the first field of a `Handle<G>`.
        let other = unsafe { &*other.cast::<Handle<G>>() };
        require(Arc::ptr_eq(&self.domain, &other.domain), FI_EDOMAIN)?;
        Ok(other.key)
    }
}

/// Records an `fi_*_bind`, and refuses a second one of the same kind.
pub fn bind_once<T>(place: &mut Option<T>, bound: T) -> Result {
    require(place.is_none(), FI_EINVAL)?;
    *place = Some(bound);
    Ok(())
}
