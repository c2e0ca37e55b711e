//! ServicePoint points, public and reserved.

use std::sync::Arc;

use dapl_core::{Psp, Rsp};

use super::address::port;
use super::ep::DatEp;
use super::error::{Failure, Out, Result, boundary, require, write_query};
use super::evd::{self, DatEvd};
use super::handle::{self, Handle, Object, ObjectType, Use};
use super::ia::DatIa;
use super::lock;
use super::sys::*;

pub struct ServicePoint<T> {
    _core: T,
    evd: Use<DatEvd>,
    service: ServiceInfo,
}

pub type DatPsp = ServicePoint<Psp>;
pub type DatRsp = ServicePoint<Rsp>;

impl ObjectType for DatPsp {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_PSP;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_PSP;
}

impl ObjectType for DatRsp {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_RSP;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_RSP;
}

/// What a request must know of the service point that it came to.
#[derive(Clone, Copy)]
pub struct ServiceInfo {
    pub handle: Handle,
    pub qualifier: DAT_CONN_QUAL,
    pub ep_source: EpSource,
}

/// Where a request's endpoint comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EpSource {
    Consumer,
    Provider,
    Reserved(Handle),
}

/// `listen` gives the service point and its port.
fn create<T>(
    ia: DAT_IA_HANDLE,
    qualifier: Option<DAT_CONN_QUAL>,
    evd: DAT_EVD_HANDLE,
    ep_source: EpSource,
    listen: impl FnOnce(&DatIa, &DatEvd, Option<u16>) -> Result<(T, u16)>,
) -> Result<Arc<Object<ServicePoint<T>>>>
where
    ServicePoint<T>: ObjectType,
{
    let (ia, evd) = (DatIa::get(ia)?, evd::serving(evd, DAT_EVD_CR_FLAG, DAT_INVALID_HANDLE_EVD_CR)?);
    let evd = evd.ok_or(Failure(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_CR))?;
    handle::create(&ia, |handle| {
        // Another thread may take a request at once, and must find the service.
        let mut services = lock(&ia.device.services);
        let (_core, port) = listen(&ia, &evd, qualifier.map(port))?;
        let service = ServiceInfo { handle, qualifier: qualifier.unwrap_or(port.into()), ep_source };
        services.insert(port, service);
        Ok(ServicePoint { _core, evd, service })
    })
}

fn public(
    ia: DAT_IA_HANDLE,
    qualifier: Option<DAT_CONN_QUAL>,
    evd: DAT_EVD_HANDLE,
    flags: DAT_PSP_FLAGS,
) -> Result<ServiceInfo> {
    require(flags <= DAT_PSP_PROVIDER_FLAG, Failure::argument(4))?;
    let ep_source = if flags == DAT_PSP_PROVIDER_FLAG { EpSource::Provider } else { EpSource::Consumer };
    let listen = |ia: &DatIa, evd: &DatEvd, port| {
        let psp = Psp::new(&ia.core, &evd.core, port, None)?;
        let port = psp.qualifier();
        Ok((psp, port))
    };
    create(ia, qualifier, evd, ep_source, listen).map(|psp| psp.service)
}

pub unsafe extern "C" fn create_public(
    ia: DAT_IA_HANDLE,
    qualifier: DAT_CONN_QUAL,
    evd: DAT_EVD_HANDLE,
    flags: DAT_PSP_FLAGS,
    out: *mut DAT_PSP_HANDLE,
) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_psp_create` takes a pointer to a handle to fill.
        unsafe { Out::required(out, 5) }?.set(public(ia, Some(qualifier), evd, flags)?.handle.raw());
        Ok(())
    })
}

pub unsafe extern "C" fn create_any(
    ia: DAT_IA_HANDLE,
    qualifier: *mut DAT_CONN_QUAL,
    evd: DAT_EVD_HANDLE,
    flags: DAT_PSP_FLAGS,
    out: *mut DAT_PSP_HANDLE,
) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_psp_create_any` takes pointers to a qualifier and a handle to fill.
        let (qualifier, out) = unsafe { (Out::required(qualifier, 2)?, Out::required(out, 5)?) };
        let service = public(ia, None, evd, flags)?;
        qualifier.set(service.qualifier);
        out.set(service.handle.raw());
        Ok(())
    })
}

pub unsafe extern "C" fn create_reserved(
    ia: DAT_IA_HANDLE,
    qualifier: DAT_CONN_QUAL,
    ep: DAT_EP_HANDLE,
    evd: DAT_EVD_HANDLE,
    out: *mut DAT_RSP_HANDLE,
) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_rsp_create` takes a pointer to a handle to fill.
        let (endpoint, out) = (handle::get::<DatEp>(ep)?, unsafe { Out::required(out, 5) }?);
        let listen = |ia: &DatIa, evd: &DatEvd, wanted| {
            let rsp = Rsp::new(&ia.core, &evd.core, wanted, None, endpoint.reliable()?);
            Ok((rsp.map_err(|error| endpoint.name_state(error))?, port(qualifier)))
        };
        out.set(create(ia, Some(qualifier), evd, EpSource::Reserved(endpoint.handle), listen)?.handle.raw());
        Ok(())
    })
}

pub unsafe extern "C" fn query_public(
    raw: DAT_PSP_HANDLE,
    _: DAT_PSP_PARAM_MASK,
    out: *mut DAT_PSP_PARAM,
) -> DAT_RETURN {
    let query = || {
        let psp = handle::get::<DatPsp>(raw)?;
        let psp_flags =
            if psp.service.ep_source == EpSource::Provider { DAT_PSP_PROVIDER_FLAG } else { DAT_PSP_CONSUMER_FLAG };
        Ok(DAT_PSP_PARAM {
            ia_handle: psp.ia.raw(),
            conn_qual: psp.service.qualifier,
            evd_handle: psp.evd.handle.raw(),
            psp_flags,
        })
    };
    // SAFETY: `dat_psp_query` takes a pointer to a `DAT_PSP_PARAM` to fill.
    unsafe { write_query(out, query) }
}

pub unsafe extern "C" fn query_reserved(
    raw: DAT_RSP_HANDLE,
    _: DAT_RSP_PARAM_MASK,
    out: *mut DAT_RSP_PARAM,
) -> DAT_RETURN {
    let query = || {
        let rsp = handle::get::<DatRsp>(raw)?;
        let ep_handle =
            if let EpSource::Reserved(ep) = rsp.service.ep_source { ep.raw() } else { std::ptr::null_mut() };
        Ok(DAT_RSP_PARAM {
            ia_handle: rsp.ia.raw(),
            conn_qual: rsp.service.qualifier,
            evd_handle: rsp.evd.handle.raw(),
            ep_handle,
        })
    };
    // SAFETY: `dat_rsp_query` takes a pointer to a `DAT_RSP_PARAM` to fill.
    unsafe { write_query(out, query) }
}
