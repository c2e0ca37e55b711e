//! Counters of completed operations.

use std::ffi::{c_int, c_void};

use super::error::{Errno, require};
use super::handle::{self, enter, header};
use super::sys::*;
use super::table::{pointer, table};
use super::wait;

#[derive(Default)]
pub struct Counter {
    successes: u64,
    failures: u64,
}

impl Counter {
    #[inline(always)]
    pub fn add_success(&mut self) {
        self.successes = self.successes.wrapping_add(1);
    }

    pub fn add_failure(&mut self) {
        self.failures = self.failures.wrapping_add(1);
    }
}

pub static FID: fi_ops = table!(fi_ops { close: close } unsupported { bind, control, ops_open });

static OPS: fi_ops_cntr = table!(fi_ops_cntr {
    read: read,
    readerr: readerr,
    add: add,
    set: set,
    wait: wait_for,
    adderr: adderr,
    seterr: seterr,
});

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        handle::open(domain, out, |domain| {
            let attr = attr.as_ref().ok_or(Errno(FI_EINVAL))?;
            require(attr.flags == 0, FI_EBADFLAGS)?;
            require(attr.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
            wait::check_object(attr.wait_obj)?;
            let key = domain.with(|access| access.sink().counters.insert(Counter::default()));
            Ok((fid_cntr { fid: header(FI_CLASS_CNTR, &FID, context), ops: pointer(&OPS) }, key))
        })
    }
}

unsafe extern "C" fn close(counter: *mut fid) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        handle::close::<fid_cntr>(counter, |counter| {
            counter.domain.with(|access| {
                require(!access.sink().any_side(|side| side.counter == Some(counter.key as u32)), FI_EBUSY)?;
                access.sink().counters.remove(counter.key);
                Ok(())
            })
        })
    }
}

/// Makes progress, then reads a value. These calls have no way to fail, so in a forked child they give zero.
///
/// # Safety
///
/// `counter` is open.
unsafe fn observe(counter: *mut fid_cntr, field: impl FnOnce(&Counter) -> u64) -> u64 {
    let mut value = 0;
    // SAFETY: as the caller promises.
    let _: c_int = unsafe {
        enter(counter, |counter| {
            // Applications spin on this call, so it polls in the way that gives an idle core away.
            counter.domain.poll(|_| None::<()>);
            value = counter.domain.with(|access| field(&access.sink().counters[counter.key]));
            Ok(())
        })
    };
    value
}

/// # Safety
///
/// `counter` is open.
unsafe fn update(counter: *mut fid_cntr, change: impl FnOnce(&mut Counter)) -> c_int {
    // SAFETY: as the caller promises.
    unsafe {
        enter(counter, |counter| {
            counter.domain.with(|access| {
                change(&mut access.sink().counters[counter.key]);
                access.notify();
            });
            Ok(())
        })
    }
}

unsafe extern "C" fn read(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the caller's contract.
    unsafe { observe(counter, |counter| counter.successes) }
}

unsafe extern "C" fn readerr(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the caller's contract.
    unsafe { observe(counter, |counter| counter.failures) }
}

unsafe extern "C" fn add(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { update(counter, |counter| counter.successes = counter.successes.wrapping_add(value)) }
}

unsafe extern "C" fn adderr(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { update(counter, |counter| counter.failures = counter.failures.wrapping_add(value)) }
}

unsafe extern "C" fn set(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { update(counter, |counter| counter.successes = value) }
}

unsafe extern "C" fn seterr(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { update(counter, |counter| counter.failures = value) }
}

unsafe extern "C" fn wait_for(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        enter(counter, |counter| {
            let mut failures_before = None;
            let outcome = counter.domain.wait(wait::deadline(timeout), |access| {
                let Counter { successes, failures } = access.sink().counters[counter.key];
                let has_failed = *failures_before.get_or_insert(failures) != failures;
                (successes >= threshold).then_some(Ok(())).or(has_failed.then_some(Err(Errno(FI_EAVAIL))))
            });
            outcome.unwrap_or(Err(Errno(FI_ETIMEDOUT)))
        })
    }
}
