//! Connecting, the answering of requests, and disconnecting.
//!
//! A CNO's agent may run within any call that raises an event, and may take that event. So what an event needs of the
//! endpoint is recorded before the call, and no lock is held over it.

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::net::SocketAddr;
use std::sync::Arc;

use dapl_core::{Close, Cr, Error, MAX_PRIVATE_DATA, PeerId, Target};

use super::address::{self, SockAddr};
use super::ep::{DatEp, EpConfig, EpKind, either};
use super::error::{Failure, Result, boundary, count, require, write_query};
use super::handle::{self, Handle, ObjectType};
use super::ia::DatIa;
use super::service::{EpSource, ServiceInfo};
use super::sys::*;
use super::{Shareable, lock, timeout};

/// Bytes that the consumer is given a pointer to. It may edit them, and read as many as any connection carries.
#[derive(Default)]
pub struct PrivateData {
    len: usize,
    bytes: Option<Box<Shareable<UnsafeCell<[u8; MAX_PRIVATE_DATA]>>>>,
}

impl PrivateData {
    pub fn new(data: &[u8]) -> Self {
        let padded = || Box::new(Shareable(std::array::from_fn(|index| data.get(index).copied().unwrap_or(0)).into()));
        Self { len: data.len(), bytes: (!data.is_empty()).then(padded) }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn lend(&self) -> (DAT_COUNT, *mut c_void) {
        (self.len as _, self.bytes.as_ref().map_or(std::ptr::null_mut(), |bytes| bytes.0.get().cast()))
    }
}

/// What an endpoint knows of its peers.
pub struct RemoteInfo {
    pub address: SockAddr,
    /// The service point's qualifier as the consumer gave it, on whichever side that is.
    pub qualifier: Option<DAT_CONN_QUAL>,
    pub own_qualifier: Option<DAT_CONN_QUAL>,
    pub private_data: PrivateData,
    /// A datagram endpoint's.
    pub peers: HashMap<PeerId, UdPeer>,
    socket_address: SocketAddr,
}

pub struct UdPeer {
    pub address: SocketAddr,
    pub is_passive: bool,
    pub private_data: PrivateData,
}

impl RemoteInfo {
    fn at(socket_address: SocketAddr, qualifier: Option<DAT_CONN_QUAL>, own_qualifier: Option<DAT_CONN_QUAL>) -> Self {
        let (address, (private_data, peers)) = (SockAddr::new(socket_address), Default::default());
        Self { address, qualifier, own_qualifier, private_data, peers, socket_address }
    }
}

impl Default for RemoteInfo {
    fn default() -> Self {
        Self::at(address::UNSPECIFIED, None, None)
    }
}

pub struct DatCr {
    core: Cr,
    service: ServiceInfo,
    /// The one that is set aside for it.
    ep: Option<Handle>,
    requester: SocketAddr,
    address: SockAddr,
    private_data: PrivateData,
}

impl ObjectType for DatCr {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_CR;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_CR;
}

impl DatEp {
    /// Records the peer of the connection that `begin` asks for, unless that fails.
    fn change_remote(&self, remote: RemoteInfo, begin: impl FnOnce() -> std::result::Result<(), Error>) -> Result {
        let before = std::mem::replace(&mut *lock(&self.remote), remote);
        begin().map_err(|error| {
            *lock(&self.remote) = before;
            self.name_state(error)
        })
    }

    /// As [`change_remote`](Self::change_remote) for a datagram endpoint, whose calls raise no event before they return.
    fn add_peer(&self, peer: UdPeer, begin: impl FnOnce() -> std::result::Result<PeerId, Error>) -> Result {
        let mut remote = lock(&self.remote);
        remote.peers.insert(begin()?, peer);
        Ok(())
    }
}

/// Gives a request its handle, and the endpoint that its service point promises.
pub fn adopt(ia: &Arc<DatIa>, mut core: Cr) -> Result<DAT_CR_ARRIVAL_EVENT_DATA> {
    let service =
        *lock(&ia.device.services).get(&core.qualifier()).ok_or(Failure(DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE))?;
    let request = handle::create(ia, |_| {
        let ep = match service.ep_source {
            EpSource::Reserved(ep) => Some(ep),
            EpSource::Provider if !core.is_datagram() => {
                let endpoint = EpConfig::default().create(ia)?;
                core.set_aside(endpoint.reliable()?).inspect_err(|_| endpoint.handle.revoke())?;
                Some(endpoint.handle)
            }
            _ => None,
        };
        let requester = core.requester().unwrap_or(ia.device.socket_address);
        let (address, private_data) = (SockAddr::new(requester), PrivateData::new(core.private_data()));
        Ok(DatCr { core, service, ep, requester, address, private_data })
    })?;
    Ok(DAT_CR_ARRIVAL_EVENT_DATA {
        sp_handle: DAT_SP_HANDLE { psp_handle: service.handle.raw() },
        local_ia_address_ptr: ia.device.address.pointer(),
        conn_qual: service.qualifier,
        cr_handle: request.handle.raw(),
        truncate_flag: DAT_FALSE,
    })
}

/// The private data whose size is the argument at `position`.
///
/// # Safety
/// `data` is null or holds `size` bytes, for `'a`.
unsafe fn bytes<'a>(size: DAT_COUNT, data: *mut c_void, position: u32) -> Result<&'a [u8]> {
    match count(size, position)? {
        0 => Ok(&[]),
        len if len > MAX_PRIVATE_DATA => Err(Failure::argument(position)),
        _ if data.is_null() => Err(Failure::argument(position + 1)),
        // SAFETY: `data` is not null, so it holds `len` bytes.
        len => Ok(unsafe { std::slice::from_raw_parts(data.cast(), len) }),
    }
}

pub unsafe extern "C" fn connect(
    raw: DAT_EP_HANDLE,
    address: DAT_IA_ADDRESS_PTR,
    qualifier: DAT_CONN_QUAL,
    limit: DAT_TIMEOUT,
    size: DAT_COUNT,
    data: *mut c_void,
    _: DAT_QOS,
    flags: DAT_CONNECT_FLAGS,
) -> DAT_RETURN {
    boundary(|| {
        let endpoint = handle::get::<DatEp>(raw)?;
        // SAFETY: `dat_ep_connect` takes a socket address, and `size` bytes at `data`. Neither is kept.
        let (address, data) = unsafe { (address::read(address)?, bytes(size, data, 5)?) };
        require(limit != 0, Failure::argument(4))?;
        require(flags & DAT_CONNECT_MULTIPATH_REQUIRED_FLAG == 0, Failure(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE))?;
        let target =
            Target { address: endpoint.ia.core.locate(address), qualifier: address::port(qualifier), secret: None };
        match &endpoint.core {
            EpKind::Reliable(ep) => endpoint.change_remote(RemoteInfo::at(address, Some(qualifier), None), || {
                ep.connect(&target, data, timeout(limit))
            }),
            EpKind::Datagram(ep) => {
                let peer = UdPeer { address, is_passive: false, private_data: PrivateData::default() };
                endpoint.add_peer(peer, || ep.connect(&target, data, timeout(limit)))
            }
        }
    })
}

pub unsafe extern "C" fn dup_connect(
    raw: DAT_EP_HANDLE,
    other: DAT_EP_HANDLE,
    limit: DAT_TIMEOUT,
    size: DAT_COUNT,
    data: *mut c_void,
    _: DAT_QOS,
) -> DAT_RETURN {
    boundary(|| {
        let (endpoint, other) = (handle::get::<DatEp>(raw)?, handle::get::<DatEp>(other)?);
        // SAFETY: `dat_ep_dup_connect` takes `size` bytes at `data`, which are not kept.
        let (ep, model, data) = (endpoint.reliable()?, other.reliable()?, unsafe { bytes(size, data, 4) }?);
        require(limit != 0, Failure::argument(3))?;
        let RemoteInfo { socket_address, qualifier, .. } = *lock(&other.remote);
        endpoint.change_remote(RemoteInfo::at(socket_address, qualifier, None), || {
            ep.dup_connect(model, data, timeout(limit))
        })
    })
}

pub unsafe extern "C" fn query(raw: DAT_CR_HANDLE, _: DAT_CR_PARAM_MASK, out: *mut DAT_CR_PARAM) -> DAT_RETURN {
    let query = || {
        let request = handle::get::<DatCr>(raw)?;
        let (private_data_size, private_data) = request.private_data.lend();
        Ok(DAT_CR_PARAM {
            remote_ia_address_ptr: request.address.pointer(),
            remote_port_qual: request.requester.port().into(),
            private_data_size,
            private_data,
            local_ep_handle: request.ep.map_or(std::ptr::null_mut(), Handle::raw),
        })
    };
    // SAFETY: `dat_cr_query` takes a pointer to a `DAT_CR_PARAM` to fill.
    unsafe { write_query(out, query) }
}

pub unsafe extern "C" fn accept(
    raw: DAT_CR_HANDLE,
    ep: DAT_EP_HANDLE,
    size: DAT_COUNT,
    data: *mut c_void,
) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_cr_accept` takes `size` bytes at `data`, which are not kept.
        let (request, data) = (handle::get::<DatCr>(raw)?, unsafe { bytes(size, data, 3) }?);
        let endpoint = handle::get::<DatEp>(request.ep.filter(|_| ep.is_null()).map_or(ep, Handle::raw))?;
        let DatCr { core: cr, requester: address, service, .. } = &**request;
        match &endpoint.core {
            EpKind::Reliable(ep) => endpoint
                .change_remote(RemoteInfo::at(*address, None, Some(service.qualifier)), || cr.accept(ep, data))?,
            EpKind::Datagram(ep) => {
                let peer =
                    UdPeer { address: *address, is_passive: true, private_data: PrivateData::new(cr.private_data()) };
                endpoint.add_peer(peer, || ep.accept(cr, data))?;
            }
        }
        request.ia.counters.add(DCNT_IA_SP_CR_ACCEPTED);
        request.free()
    })
}

pub unsafe extern "C" fn reject(raw: DAT_CR_HANDLE, size: DAT_COUNT, data: *mut c_void) -> DAT_RETURN {
    boundary(|| {
        let request = handle::get::<DatCr>(raw)?;
        // SAFETY: `dat_cr_reject` takes `size` bytes at `data`, which are not kept.
        request.core.reject(unsafe { bytes(size, data, 2) }?)?;
        request.ep.filter(|_| request.service.ep_source == EpSource::Provider).into_iter().for_each(Handle::revoke);
        request.ia.counters.add(DCNT_IA_SP_CR_REJECTED);
        request.free()
    })
}

pub extern "C" fn disconnect(raw: DAT_EP_HANDLE, flags: DAT_CLOSE_FLAGS) -> DAT_RETURN {
    boundary(|| {
        let endpoint = handle::get::<DatEp>(raw)?;
        let close = *[Close::Abrupt, Close::Graceful].get(flags as usize).ok_or(Failure::argument(2))?;
        either!(endpoint, ep => ep.disconnect(close)).map_err(|error| endpoint.name_state(error))
    })
}

pub extern "C" fn reset(raw: DAT_EP_HANDLE) -> DAT_RETURN {
    boundary(|| {
        let endpoint = handle::get::<DatEp>(raw)?;
        let ep = endpoint.reliable()?;
        endpoint.change_remote(RemoteInfo::default(), || ep.reset())
    })
}
