//! Fills an `MPI_Status` so that the host's `MPI_Get_count` and its like can read it.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::{self, Family, Handle, SUCCESS};
use super::host;

/// The sender's rank and its tag, as they travel in Hawser's 64-bit tag.
#[derive(Clone, Copy)]
pub struct Origin(pub u64);

impl Origin {
    pub const RANK_BITS: u64 = !Self::TAG_BITS;
    pub const TAG_BITS: u64 = u32::MAX as u64;

    #[inline(always)]
    pub fn new(rank: c_int, tag: c_int) -> Self {
        Self(u64::from(rank.cast_unsigned()) << 32 | u64::from(tag.cast_unsigned()))
    }

    /// That of an empty status.
    #[inline]
    pub fn any() -> Self {
        Self::new(abi::get().any_source, abi::get().any_tag)
    }

    /// That of a receive from `MPI_PROC_NULL`.
    pub fn nowhere() -> Self {
        Self::new(abi::get().proc_null, abi::get().any_tag)
    }

    #[inline(always)]
    pub fn rank(self) -> c_int {
        (self.0 >> 32) as c_int
    }

    #[inline(always)]
    pub fn tag(self) -> c_int {
        self.0 as c_int
    }
}

/// Whether the host sets `MPI_ERROR` where the standard does not ask it to, so that programs may rely on that.
static ALWAYS_SETS_ERROR: AtomicBool = AtomicBool::new(false);

/// The address of a status or of an array of them, or `MPI_STATUS_IGNORE`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Status(pub *mut c_int);

/// Room for a status of any ABI.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C, align(8))]
pub struct Storage([c_int; 8]);

impl Storage {
    pub fn as_status(&mut self) -> Status {
        Status(self.0.as_mut_ptr())
    }
}

impl Status {
    pub fn ignore() -> Self {
        Self(ptr::without_provenance_mut(abi::get().status_ignore))
    }

    /// The ABIs spell "ignore" as 0 or as 1.
    #[inline(always)]
    pub fn is_wanted(self) -> bool {
        self.0.addr() > 1
    }

    /// An item of the array that it starts.
    #[inline(always)]
    pub fn at(self, index: usize) -> Self {
        if self.is_wanted() { Self(self.0.wrapping_byte_add(index * abi::get().status_size)) } else { self }
    }

    /// Sets all but the error.
    ///
    /// # Safety
    ///
    /// It is writable, unless it is ignored.
    #[inline(always)]
    pub unsafe fn set(self, origin: Origin, len: usize, is_cancelled: bool) {
        if self.is_wanted() {
            // SAFETY: it is not ignored.
            unsafe { self.write(origin, len, is_cancelled) };
        }
    }

    /// # Safety
    ///
    /// It is writable.
    #[inline(never)]
    unsafe fn write(self, origin: Origin, len: usize, is_cancelled: bool) {
        let family = abi::get().family;
        let is_cancelled = c_int::from(is_cancelled);
        // SAFETY: each field lies within this ABI's status. Fortran's may be aligned only as an `int` is.
        unsafe {
            let public = self.0.add(family.pick(2, 0, 0));
            public.write(origin.rank());
            public.add(1).write(origin.tag());
            if family == Family::OpenMpi {
                self.0.add(3).write(is_cancelled);
                self.0.add(4).cast::<usize>().write_unaligned(len);
                if ALWAYS_SETS_ERROR.load(Relaxed) {
                    self.set_error(SUCCESS);
                }
            } else {
                let count = self.0.add(family.pick(0, 3, 0));
                count.write(len as c_int);
                count.add(1).write(((len >> 32) as c_int) << 1 | is_cancelled);
            }
        }
    }

    /// Gives it what a null or inactive request has.
    ///
    /// # Safety
    ///
    /// It is writable, unless it is ignored.
    pub unsafe fn set_empty(self) {
        // SAFETY: both calls ask what this one does.
        unsafe {
            self.set(Origin::any(), 0, false);
            self.set_error(SUCCESS);
        }
    }

    /// # Safety
    ///
    /// It is writable, unless it is ignored.
    #[inline(always)]
    pub unsafe fn set_error(self, code: c_int) {
        if self.is_wanted() {
            // SAFETY: it is not ignored, and has this field.
            unsafe { self.0.add(abi::get().family.pick(4, 2, 2)).write(code) };
        }
    }

    /// # Safety
    ///
    /// `source` is a status, and this is another, writable one, unless either is ignored.
    pub unsafe fn copy_from(self, source: Self) {
        if self.is_wanted() && source.is_wanted() {
            // SAFETY: both are whole statuses.
            unsafe { self.0.cast::<u8>().copy_from_nonoverlapping(source.0.cast(), abi::get().status_size) };
        }
    }
}

/// Whether the host reads back what [`Status::set`] writes.
pub fn is_layout_known() -> bool {
    host::functions! {
        Get_elements_x(status: Status, datatype: Handle, count: *mut i64);
        Test_cancelled(status: Status, flag: *mut c_int);
    }
    const LEN: usize = 0x12_8765_4321;
    let mut storage = Storage::default();
    let status = storage.as_status();
    // SAFETY: the storage has room for a status, and the outputs are writable.
    unsafe {
        status.set(Origin::new(0, 0), LEN, false);
        let len = host::output(|len| Get_elements_x(status, abi::get().byte, len));
        let was_cancelled = host::output(|flag| Test_cancelled(status, flag));
        status.set(Origin::new(0, 0), 0, true);
        let is_cancelled = host::output(|flag| Test_cancelled(status, flag));
        len == Some(LEN as i64) && was_cancelled == Some(0) && is_cancelled.is_some_and(|flag| flag != 0)
    }
}

/// Finds out whether a receive sets `MPI_ERROR`, as some releases of Open MPI do.
pub fn learn_from_host(private: Handle, rank: c_int) {
    host::functions! {
        Sendrecv(
            input: *const c_void, sent: c_int, sent_type: Handle, to: c_int, sent_tag: c_int,
            output: *mut c_void, received: c_int, received_type: Handle, from: c_int, received_tag: c_int,
            comm: Handle, status: Status,
        );
    }
    let abi = abi::get();
    if abi.family == Family::OpenMpi {
        let mut storage = Storage([-1; 8]);
        let (nothing, status) = (ptr::null_mut(), storage.as_status());
        // SAFETY: the message is empty, and the storage has room for a status.
        unsafe { Sendrecv(nothing, 0, abi.byte, rank, 1, nothing, 0, abi.byte, rank, 1, private, status) };
        ALWAYS_SETS_ERROR.store(storage.0[2] == SUCCESS, Relaxed);
    }
}
