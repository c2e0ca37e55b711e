//! Counters of completed operations.

use std::ffi::{c_int, c_void};

use super::error::{Errno, Result, require};
use super::handle::{self, enter, enter_quickly, header};
use super::poll::Source;
use super::sys::*;
use super::table::{pointer, table};
use super::wait::{self, Alarm};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Counts {
    successes: u64,
    failures: u64,
}

pub struct Counter {
    counts: Counts,
    /// What they were at the last `fi_trywait`.
    tried: Counts,
    pub alarm: Alarm,
}

impl Counter {
    #[inline(always)]
    fn change(&mut self, change: impl FnOnce(&mut Counts)) {
        change(&mut self.counts);
        self.alarm.trip();
    }

    #[inline(always)]
    pub fn add_success(&mut self) {
        self.change(|counts| counts.successes = counts.successes.wrapping_add(1));
    }

    pub fn add_failure(&mut self) {
        self.change(|counts| counts.failures = counts.failures.wrapping_add(1));
    }

    /// Whether it has changed since `seen`, which is brought up to date.
    pub fn differs_from(&self, seen: &mut Counts) -> bool {
        std::mem::replace(seen, self.counts) != self.counts
    }

    /// `fi_trywait`. A change keeps the caller awake once, since it may have come after the caller's last read.
    pub fn set_alarm(&mut self) -> Result {
        self.alarm.set(std::mem::replace(&mut self.tried, self.counts) != self.counts)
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
    // SAFETY: the caller's contract.
    unsafe {
        handle::open(domain, out, |domain| {
            let attr = attr.as_ref().ok_or(Errno(FI_EINVAL))?;
            require(attr.flags == 0, FI_EBADFLAGS)?;
            require(attr.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
            let (counts, tried) = Default::default();
            let counter = Counter { counts, tried, alarm: Alarm::new(attr.wait_obj)? };
            let key = domain.with(|access| access.sink().counters.insert(counter));
            Ok((fid_cntr { fid: header(FI_CLASS_CNTR, &FID, context), ops: pointer(&OPS) }, key))
        })
    }
}

unsafe extern "C" fn close(counter: *mut fid) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        handle::close::<fid_cntr>(counter, |counter| {
            counter.domain.with(|access| {
                require(!access.sink().is_in_use(Source::Counter(counter.key)), FI_EBUSY)?;
                access.sink().counters.remove(counter.key);
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn control(counter: *mut fid, command: c_int, out: *mut c_void) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        enter(counter.cast::<fid_cntr>(), |counter| {
            counter.domain.with(|access| {
                let Counter { counts, tried, alarm } = &mut access.sink().counters[counter.key];
                alarm.control(command, out, counts != tried)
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
unsafe fn observe(counter: *mut fid_cntr, field: impl Fn(Counts) -> u64) -> u64 {
    let mut value = 0;
    // SAFETY: as the caller promises.
    let _: c_int = unsafe {
        enter_quickly(counter, |counter| {
            // Applications spin on this call, so it polls in the way that gives an idle core away.
            counter.domain.poll(|access| {
                value = field(access.sink().counters[counter.key].counts);
                None::<()>
            });
            Ok(())
        })
    };
    value
}

/// # Safety
///
/// `counter` is open.
unsafe fn update(counter: *mut fid_cntr, change: impl FnOnce(&mut Counts)) -> c_int {
    // SAFETY: as the caller promises.
    unsafe {
        enter(counter, |counter| {
            counter.domain.with(|access| {
                access.sink().counters[counter.key].change(change);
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
                let Counts { successes, failures } = access.sink().counters[counter.key].counts;
                let has_failed = *failures_before.get_or_insert(failures) != failures;
                (successes >= threshold).then_some(Ok(())).or(has_failed.then_some(Err(Errno(FI_EAVAIL))))
            });
            outcome.unwrap_or(Err(Errno(FI_ETIMEDOUT)))
        })
    }
}
