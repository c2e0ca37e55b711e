//! Event dispatchers.

use std::sync::{Arc, Mutex};

use dapl_core::{Error, Evd};

use super::cno::DatCno;
use super::counters::CounterBaseline;
use super::error::{Failure, Out, Result, boundary, count, require, write_query};
use super::event::translate;
use super::handle::{self, Object, ObjectType, Use};
use super::ia::{DatIa, SharedDevice};
use super::sys::*;
use super::{lock, timeout};

pub struct DatEvd {
    pub core: Evd,
    pub baseline: CounterBaseline,
    flags: DAT_EVD_FLAGS,
    cno: Mutex<Option<Use<DatCno>>>,
    device: Arc<SharedDevice>,
}

impl ObjectType for DatEvd {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_EVD;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE1;
    const IN_USE: DAT_RETURN_SUBTYPE = DAT_INVALID_STATE_EVD_IN_USE;
}

impl Drop for DatEvd {
    fn drop(&mut self) {
        lock(&self.device.evds).remove(&self.core.id());
    }
}

/// Gives `core` a handle.
pub fn adopt(
    ia: &Arc<DatIa>,
    core: Evd,
    flags: DAT_EVD_FLAGS,
    cno: Option<Use<DatCno>>,
) -> Result<Arc<Object<DatEvd>>> {
    core.set_cno(cno.as_ref().map(|cno| &cno.core))?;
    handle::create(ia, |handle| {
        lock(&ia.device.evds).insert(core.id(), handle);
        Ok(DatEvd {
            core,
            baseline: CounterBaseline::default(),
            flags,
            cno: cno.into(),
            device: Arc::clone(&ia.device),
        })
    })
}

/// The EVD that is to take a `stream` of events, or none. `role` names it in a failure.
pub fn serving(raw: DAT_EVD_HANDLE, stream: DAT_EVD_FLAGS, role: DAT_RETURN_SUBTYPE) -> Result<Option<Use<DatEvd>>> {
    let found = handle::borrow::<DatEvd>(raw).ok();
    found.filter(|evd| evd.as_ref().is_none_or(|evd| evd.flags & stream != 0)).ok_or(Failure(DAT_INVALID_HANDLE, role))
}

/// uDAPL rounds the length up to a power of two, and programs rely on the extra room.
fn capacity(length: DAT_COUNT) -> Result<usize> {
    let length = count(length, 2)?;
    require((1..=Evd::MAX_CAPACITY).contains(&length), Failure::argument(2))?;
    Ok((length + 1).next_power_of_two().min(Evd::MAX_CAPACITY))
}

pub unsafe extern "C" fn create(
    ia: DAT_IA_HANDLE,
    length: DAT_COUNT,
    cno: DAT_CNO_HANDLE,
    flags: DAT_EVD_FLAGS,
    out: *mut DAT_EVD_HANDLE,
) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_evd_create` takes a pointer to a handle to fill.
        let (ia, cno, out) = (DatIa::get(ia)?, handle::borrow(cno)?, unsafe { Out::required(out, 5) }?);
        let known = DAT_EVD_DEFAULT_FLAG | DAT_EVD_SOFTWARE_FLAG | DAT_IB_EVD_EXTENSION_FLAG;
        require(flags & !known == 0, Failure::argument(4))?;
        out.set(adopt(&ia, Evd::new(&ia.core, capacity(length)?)?, flags, cno)?.handle.raw());
        Ok(())
    })
}

pub extern "C" fn free(raw: DAT_EVD_HANDLE) -> DAT_RETURN {
    boundary(|| {
        let evd = handle::get::<DatEvd>(raw)?;
        evd.free()?;
        // A waiter keeps the object until it wakes, and must not keep the CNO in use.
        lock(&evd.cno).take();
        evd.core.abort();
        Ok(())
    })
}

pub unsafe extern "C" fn query(raw: DAT_EVD_HANDLE, _: DAT_EVD_PARAM_MASK, out: *mut DAT_EVD_PARAM) -> DAT_RETURN {
    let query = || {
        let evd = handle::get::<DatEvd>(raw)?;
        let enabled = if evd.core.is_enabled() { DAT_EVD_STATE_ENABLED } else { DAT_EVD_STATE_DISABLED };
        let waitable = if evd.core.is_waitable() { DAT_EVD_STATE_WAITABLE } else { DAT_EVD_STATE_UNWAITABLE };
        let (ia_handle, evd_qlen, cno_handle) = (evd.ia.raw(), evd.core.capacity() as _, handle::raw(&lock(&evd.cno)));
        Ok(DAT_EVD_PARAM { ia_handle, evd_qlen, evd_state: enabled | waitable, cno_handle, evd_flags: evd.flags })
    };
    // SAFETY: `dat_evd_query` takes a pointer to a `DAT_EVD_PARAM` to fill.
    unsafe { write_query(out, query) }
}

pub extern "C" fn modify_cno(raw: DAT_EVD_HANDLE, cno: DAT_CNO_HANDLE) -> DAT_RETURN {
    boundary(|| {
        let (evd, cno) = (handle::get::<DatEvd>(raw)?, handle::borrow::<DatCno>(cno)?);
        let mut attached = lock(&evd.cno);
        evd.core.set_cno(cno.as_ref().map(|cno| &cno.core))?;
        *attached = cno;
        Ok(())
    })
}

pub extern "C" fn set_enabled<const ENABLED: bool>(raw: DAT_EVD_HANDLE) -> DAT_RETURN {
    boundary(|| handle::get::<DatEvd>(raw).map(|evd| evd.core.set_enabled(ENABLED)))
}

pub extern "C" fn set_waitable<const WAITABLE: bool>(raw: DAT_EVD_HANDLE) -> DAT_RETURN {
    boundary(|| handle::get::<DatEvd>(raw).map(|evd| evd.core.set_waitable(WAITABLE)))
}

pub extern "C" fn resize(raw: DAT_EVD_HANDLE, length: DAT_COUNT) -> DAT_RETURN {
    boundary(|| Ok(handle::get::<DatEvd>(raw)?.core.resize(capacity(length)?)?))
}

pub unsafe extern "C" fn post(raw: DAT_EVD_HANDLE, event: *const DAT_EVENT) -> DAT_RETURN {
    boundary(|| {
        let evd = handle::get::<DatEvd>(raw)?;
        require(evd.flags & DAT_EVD_SOFTWARE_FLAG != 0, Failure::argument(1))?;
        // SAFETY: `dat_evd_post_se` takes a readable event, and its number says which member of the union is set.
        let pointer = unsafe {
            require(!event.is_null() && (*event).event_number == DAT_SOFTWARE_EVENT, Failure::argument(2))?;
            (*event).event_data.software_event_data.pointer
        };
        evd.core.post(pointer.expose_provenance() as u64).map_err(|error| match error {
            Error::QueueFull(_) => Failure(DAT_QUEUE_FULL, DAT_NO_SUBTYPE),
            other => other.into(),
        })
    })
}

pub unsafe extern "C" fn dequeue(raw: DAT_EVD_HANDLE, out: *mut DAT_EVENT) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_evd_dequeue` takes a pointer to a `DAT_EVENT` to fill.
        let (evd, out) = (handle::get::<DatEvd>(raw)?, unsafe { Out::required(out, 2) }?);
        let event = evd.core.dequeue()?.ok_or(Failure(DAT_QUEUE_EMPTY, DAT_NO_SUBTYPE))?;
        translate(&evd, event).map(|event| out.set(event))
    })
}

pub unsafe extern "C" fn wait(
    raw: DAT_EVD_HANDLE,
    limit: DAT_TIMEOUT,
    threshold: DAT_COUNT,
    out: *mut DAT_EVENT,
    nmore: *mut DAT_COUNT,
) -> DAT_RETURN {
    boundary(|| {
        let evd = handle::get::<DatEvd>(raw)?;
        // SAFETY: `dat_evd_wait` takes pointers to an event and a count to fill.
        let (out, nmore) = unsafe { (Out::required(out, 4)?, Out::required(nmore, 5)?) };
        let waited = evd.core.wait(count(threshold, 3)?, timeout(limit))?;
        nmore.set(waited.nmore as _);
        translate(&evd, waited.event.ok_or(Failure(DAT_TIMEOUT_EXPIRED, DAT_NO_SUBTYPE))?).map(|event| out.set(event))
    })
}
