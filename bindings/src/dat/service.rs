//! Service points, public and reserved.

use std::sync::Arc;

use dapl_core::{Psp, Rsp};

use super::address::port;
use super::ep::Endpoint;
use super::error::{Failure, Out, Result, answer, boundary, require};
use super::evd::{self, Dispatcher};
use super::handle::{self, Body, Handle, Object, Use};
use super::ia::Adapter;
use super::lock;
use super::sys::*;

pub struct Service<T> {
    _core: T,
    evd: Use<Dispatcher>,
    listing: Listing,
}

pub type Public = Service<Psp>;
pub type Reserved = Service<Rsp>;

impl Body for Public {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_PSP;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_PSP;
}

impl Body for Reserved {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_RSP;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_RSP;
}

/// What a request must know of the service point that it came to.
#[derive(Clone, Copy)]
pub struct Listing {
    pub handle: Handle,
    pub qualifier: DAT_CONN_QUAL,
    pub supply: Supply,
}

/// Where a request's endpoint comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Supply {
    Consumer,
    Provider,
    Reserved(Handle),
}

/// `listen` gives the service point and its port.
fn create<T>(
    ia: DAT_IA_HANDLE,
    qualifier: Option<DAT_CONN_QUAL>,
    evd: DAT_EVD_HANDLE,
    supply: Supply,
    listen: impl FnOnce(&Adapter, &Dispatcher, Option<u16>) -> Result<(T, u16)>,
) -> Result<Arc<Object<Service<T>>>>
where
    Service<T>: Body,
{
    let (ia, evd) = (Adapter::get(ia)?, evd::serving(evd, DAT_EVD_CR_FLAG, DAT_INVALID_HANDLE_EVD_CR)?);
    let evd = evd.ok_or(Failure(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_CR))?;
    handle::create(&ia, |handle| {
        // Another thread may take a request at once, and must find the listing.
        let mut services = lock(&ia.device.services);
        let (_core, port) = listen(&ia, &evd, qualifier.map(port))?;
        let listing = Listing { handle, qualifier: qualifier.unwrap_or(port.into()), supply };
        services.insert(port, listing);
        Ok(Service { _core, evd, listing })
    })
}

fn public(
    ia: DAT_IA_HANDLE,
    qualifier: Option<DAT_CONN_QUAL>,
    evd: DAT_EVD_HANDLE,
    flags: DAT_PSP_FLAGS,
) -> Result<Listing> {
    require(flags <= DAT_PSP_PROVIDER_FLAG, Failure::argument(4))?;
    let supply = if flags == DAT_PSP_PROVIDER_FLAG { Supply::Provider } else { Supply::Consumer };
    let listen = |ia: &Adapter, evd: &Dispatcher, port| {
        let psp = Psp::new(&ia.core, &evd.core, port, None)?;
        let port = psp.qualifier();
        Ok((psp, port))
    };
    create(ia, qualifier, evd, supply, listen).map(|psp| psp.listing)
}

pub unsafe extern "C" fn create_public(
    ia: DAT_IA_HANDLE,
    qualifier: DAT_CONN_QUAL,
    evd: DAT_EVD_HANDLE,
    flags: DAT_PSP_FLAGS,
    out: *mut DAT_PSP_HANDLE,
) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: the consumer's word.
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
        // SAFETY: the consumer's word.
        let (qualifier, out) = unsafe { (Out::required(qualifier, 2)?, Out::required(out, 5)?) };
        let listing = public(ia, None, evd, flags)?;
        qualifier.set(listing.qualifier);
        out.set(listing.handle.raw());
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
        // SAFETY: the consumer's word.
        let (endpoint, out) = (handle::get::<Endpoint>(ep)?, unsafe { Out::required(out, 5) }?);
        let listen = |ia: &Adapter, evd: &Dispatcher, wanted| {
            let rsp = Rsp::new(&ia.core, &evd.core, wanted, None, endpoint.reliable()?);
            Ok((rsp.map_err(|error| endpoint.blame(error))?, port(qualifier)))
        };
        out.set(create(ia, Some(qualifier), evd, Supply::Reserved(endpoint.handle), listen)?.handle.raw());
        Ok(())
    })
}

pub unsafe extern "C" fn query_public(
    raw: DAT_PSP_HANDLE,
    _: DAT_PSP_PARAM_MASK,
    out: *mut DAT_PSP_PARAM,
) -> DAT_RETURN {
    let query = || {
        let psp = handle::get::<Public>(raw)?;
        let psp_flags =
            if psp.listing.supply == Supply::Provider { DAT_PSP_PROVIDER_FLAG } else { DAT_PSP_CONSUMER_FLAG };
        Ok(DAT_PSP_PARAM {
            ia_handle: psp.ia.raw(),
            conn_qual: psp.listing.qualifier,
            evd_handle: psp.evd.handle.raw(),
            psp_flags,
        })
    };
    // SAFETY: the consumer's word.
    unsafe { answer(out, query) }
}

pub unsafe extern "C" fn query_reserved(
    raw: DAT_RSP_HANDLE,
    _: DAT_RSP_PARAM_MASK,
    out: *mut DAT_RSP_PARAM,
) -> DAT_RETURN {
    let query = || {
        let rsp = handle::get::<Reserved>(raw)?;
        let ep_handle = if let Supply::Reserved(ep) = rsp.listing.supply { ep.raw() } else { std::ptr::null_mut() };
        Ok(DAT_RSP_PARAM {
            ia_handle: rsp.ia.raw(),
            conn_qual: rsp.listing.qualifier,
            evd_handle: rsp.evd.handle.raw(),
            ep_handle,
        })
    };
    // SAFETY: the consumer's word.
    unsafe { answer(out, query) }
}
