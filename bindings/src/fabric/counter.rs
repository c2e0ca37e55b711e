//! Counters of completed operations.

use std::ffi::{c_int, c_void};

use super::error::{Errno, Result, require};
use super::handle::{self, Handle, header};
use super::poll::Pollable;
use super::sys::*;
use super::table::{pointer, table};
use super::wait::{self, WaitObject};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Counts {
    successes: u64,
    failures: u64,
}

pub struct Counter {
    counts: Counts,
    /// What they were at the last `fi_trywait`.
    tried: Counts,
    /// The count of failures that the application last learnt or set. A wait ends at any other, even one that came
    /// just before the call: with automatic progress, no caller could rule that out.
    known_failures: u64,
    pub wait_object: WaitObject,
}

impl Counter {
    #[inline(always)]
    fn change(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        self.wait_object.notify();
    }

    #[inline(always)]
    pub fn add_success(&mut self) {
        self.change(|Self { counts, .. }| counts.successes = counts.successes.wrapping_add(1));
    }

    pub fn add_failure(&mut self) {
        self.change(|Self { counts, .. }| counts.failures = counts.failures.wrapping_add(1));
    }

    /// The count of failures, which the application is about to learn.
    fn tell_failures(&mut self) -> u64 {
        self.known_failures = self.counts.failures;
        self.known_failures
    }

    /// Whether it has changed since `seen`, which is brought up to date.
    pub fn differs_from(&self, seen: &mut Counts) -> bool {
        std::mem::replace(seen, self.counts) != self.counts
    }

    /// `fi_trywait`. A change keeps the caller awake once, since it may have come after the caller's last read.
    pub fn try_wait(&mut self) -> Result {
        self.wait_object.set(std::mem::replace(&mut self.tried, self.counts) != self.counts)
    }
}

pub static FID: fi_ops = table!(fi_ops { close: close, control: control } unsupported { bind, ops_open });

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
    // SAFETY: `fi_cntr_open` takes an open domain, readable attributes, and a writable `out`.
    unsafe {
        handle::open(domain, out, |domain| {
            let attr = attr.as_ref().ok_or(Errno(FI_EINVAL))?;
            require(attr.flags == 0, FI_EBADFLAGS)?;
            require(attr.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
            let (counts, tried) = Default::default();
            let counter = Counter { counts, tried, known_failures: 0, wait_object: WaitObject::new(attr.wait_obj)? };
            let key = domain.with(|access| access.sink().counters.insert(counter));
            Ok((fid_cntr { fid: header(FI_CLASS_CNTR, &FID, context), ops: pointer(&OPS) }, key))
        })
    }
}

unsafe extern "C" fn close(counter: *mut fid) -> c_int {
    // SAFETY: `fi_close` takes an open counter, which nothing uses afterwards.
    unsafe {
        handle::close::<fid_cntr>(counter, |counter| {
            counter.domain.with(|access| {
                require(!access.sink().is_in_use(Pollable::Counter(counter.key)), FI_EBUSY)?;
                access.sink().counters.remove(counter.key);
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn control(counter: *mut fid, command: c_int, out: *mut c_void) -> c_int {
    // SAFETY: `fi_control` takes an open counter, and an `out` of the type that the command names.
    unsafe {
        Handle::from_c(counter.cast::<fid_cntr>()).enter(|counter| {
            counter.domain.with(|access| {
                let Counter { counts, tried, wait_object, .. } = &mut access.sink().counters[counter.key];
                wait_object.control(command, out, counts != tried)
            })
        })
    }
}

/// Makes progress, then reads a value. These calls have no way to fail, so in a forked child they give zero.
///
/// # Safety
///
/// `counter` is open.
#[inline(always)]
unsafe fn observe(counter: *mut fid_cntr, field: impl Fn(&mut Counter) -> u64) -> u64 {
    let mut value = 0;
    // SAFETY: `counter` is open, as this function requires.
    let _: c_int = unsafe { Handle::from_c(counter) }.enter_quickly(|counter| {
        // Applications spin on this call, so it polls in the way that gives an idle core away.
        counter.domain.poll(|access| {
            value = field(&mut access.sink().counters[counter.key]);
            None::<()>
        });
        Ok(())
    });
    value
}

/// # Safety
///
/// `counter` is open.
unsafe fn update(counter: *mut fid_cntr, change: impl FnOnce(&mut Counter)) -> c_int {
    // SAFETY: `counter` is open, as this function requires.
    unsafe { Handle::from_c(counter) }.enter(|counter| {
        counter.domain.with(|access| {
            access.sink().counters[counter.key].change(change);
            access.notify();
        });
        Ok(())
    })
}

unsafe extern "C" fn read(counter: *mut fid_cntr) -> u64 {
    // SAFETY: `fi_cntr_read` takes an open counter.
    unsafe { observe(counter, |counter| counter.counts.successes) }
}

unsafe extern "C" fn readerr(counter: *mut fid_cntr) -> u64 {
    // SAFETY: `fi_cntr_readerr` takes an open counter.
    unsafe { observe(counter, Counter::tell_failures) }
}

unsafe extern "C" fn add(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: `fi_cntr_add` takes an open counter.
    unsafe { update(counter, |Counter { counts, .. }| counts.successes = counts.successes.wrapping_add(value)) }
}

unsafe extern "C" fn adderr(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: `fi_cntr_adderr` takes an open counter.
    unsafe { update(counter, |Counter { counts, .. }| counts.failures = counts.failures.wrapping_add(value)) }
}

unsafe extern "C" fn set(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: `fi_cntr_set` takes an open counter.
    unsafe { update(counter, |counter| counter.counts.successes = value) }
}

unsafe extern "C" fn seterr(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: `fi_cntr_seterr` takes an open counter.
    unsafe {
        update(counter, |counter| {
            counter.counts.failures = value;
            counter.known_failures = value;
        })
    }
}

unsafe extern "C" fn wait_for(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    // SAFETY: `fi_cntr_wait` takes an open counter.
    unsafe { Handle::from_c(counter) }.enter(|counter| {
        // Each waiter keeps its own copy, so that one failure wakes them all.
        let mut known_failures = None;
        let outcome = counter.domain.wait(wait::deadline(timeout), |access| {
            let counter = &mut access.sink().counters[counter.key];
            if counter.counts.successes >= threshold {
                return Some(Ok(()));
            }
            let known = *known_failures.get_or_insert(counter.known_failures);
            (counter.tell_failures() != known).then_some(Err(Errno(FI_EAVAIL)))
        });
        outcome.unwrap_or(Err(Errno(FI_ETIMEDOUT)))
    })
}
