//! Shared receive queues.

use dapl_core::Srq;

use super::error::{Failure, Out, boundary, count, write_query};
use super::handle::{self, ObjectType, Use};
use super::ia::DatIa;
use super::memory::{DatPz, with_segments};
use super::sys::*;

pub struct DatSrq {
    pub core: Srq,
    zone: Use<DatPz>,
    attributes: DAT_SRQ_ATTR,
}

impl ObjectType for DatSrq {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_SRQ;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_SRQ;
    const IN_USE: DAT_RETURN_SUBTYPE = DAT_INVALID_STATE_SRQ_IN_USE;
}

pub unsafe extern "C" fn create(
    ia: DAT_IA_HANDLE,
    zone: DAT_PZ_HANDLE,
    attributes: *mut DAT_SRQ_ATTR,
    out: *mut DAT_SRQ_HANDLE,
) -> DAT_RETURN {
    boundary(|| {
        let (ia, zone) = (DatIa::get(ia)?, Use::new(handle::get::<DatPz>(zone)?));
        // SAFETY: `dat_srq_create` takes readable attributes, and a pointer to a handle to fill.
        let (attributes, out) = unsafe { (*attributes.as_ref().ok_or(Failure::argument(3))?, Out::required(out, 4)?) };
        let core = Srq::new(&zone.0)?;
        core.resize(count(attributes.max_recv_dtos, 3)?)?;
        out.set(handle::create(&ia, |_| Ok(DatSrq { core, zone, attributes }))?.handle.raw());
        Ok(())
    })
}

pub unsafe extern "C" fn receive(
    raw: DAT_SRQ_HANDLE,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
) -> DAT_RETURN {
    boundary(|| {
        let queue = handle::get::<DatSrq>(raw)?;
        // SAFETY: `dat_srq_post_recv` takes `count` triplets. Any bits of the cookie are a valid `u64`.
        unsafe { with_segments(count, triplets, |segments| queue.core.post_receive(segments, cookie.as_64)) }
    })
}

pub extern "C" fn resize(raw: DAT_SRQ_HANDLE, capacity: DAT_COUNT) -> DAT_RETURN {
    boundary(|| Ok(handle::get::<DatSrq>(raw)?.core.resize(count(capacity, 2)?)?))
}

pub unsafe extern "C" fn query(raw: DAT_SRQ_HANDLE, _: DAT_SRQ_PARAM_MASK, out: *mut DAT_SRQ_PARAM) -> DAT_RETURN {
    let query = || {
        let queue = handle::get::<DatSrq>(raw)?;
        let available = queue.core.available() as _;
        Ok(DAT_SRQ_PARAM {
            ia_handle: queue.ia.raw(),
            srq_state: DAT_SRQ_STATE_OPERATIONAL,
            pz_handle: queue.zone.handle.raw(),
            max_recv_dtos: queue.core.capacity() as _,
            max_recv_iov: queue.attributes.max_recv_iov,
            low_watermark: queue.attributes.low_watermark,
            available_dto_count: available,
            // A receive gives its room back as soon as a message takes it.
            outstanding_dto_count: available,
        })
    };
    // SAFETY: `dat_srq_query` takes a pointer to a `DAT_SRQ_PARAM` to fill.
    unsafe { write_query(out, query) }
}
