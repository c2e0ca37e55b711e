//! Creating, modifying and querying endpoints.

use std::sync::{Arc, Mutex};

use dapl_core::{DatagramEp, Ep, EpBuilder, EpState, ReadLimits};

use super::connection::RemoteInfo;
use super::counters::CounterBaseline;
use super::error::{Failure, Out, Result, boundary, require, write_query};
use super::evd::{self, DatEvd};
use super::handle::{self, Handle, Object, ObjectType, Use};
use super::ia::DatIa;
use super::memory::DatPz;
use super::srq::DatSrq;
use super::sys::*;
use super::{Shareable, attributes, lock};

pub struct DatEp {
    pub core: EpKind,
    pub remote: Mutex<RemoteInfo>,
    pub baseline: CounterBaseline,
    config: Mutex<EpConfig>,
}

pub enum EpKind {
    Reliable(Ep),
    Datagram(DatagramEp),
}

/// Makes a call that both kinds of endpoint have.
macro_rules! either {
    ($endpoint:expr, $ep:ident => $call:expr) => {
        match &$endpoint.core {
            $crate::dat::ep::EpKind::Reliable($ep) => $call,
            $crate::dat::ep::EpKind::Datagram($ep) => $call,
        }
    };
}

pub(super) use either;

/// What the consumer has chosen. It may leave the zone and the EVDs for later.
#[derive(Clone)]
pub struct EpConfig {
    zone: Option<Use<DatPz>>,
    receive: Option<Use<DatEvd>>,
    request: Option<Use<DatEvd>>,
    connection: Option<Use<DatEvd>>,
    srq: Option<Use<DatSrq>>,
    attributes: Shareable<DAT_EP_ATTR>,
}

/// What an endpoint's events carry, so that they can be translated with no look-up.
#[derive(Clone, Copy)]
pub struct EpContext {
    pub handle: Handle,
    pub is_datagram: bool,
}

impl From<u64> for EpContext {
    #[inline]
    fn from(word: u64) -> Self {
        Self { handle: Handle(word as u32), is_datagram: word >> 32 != 0 }
    }
}

impl From<EpContext> for u64 {
    fn from(context: EpContext) -> Self {
        Self::from(context.is_datagram) << 32 | Self::from(context.handle.0)
    }
}

impl ObjectType for DatEp {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_EP;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_EP;
}

impl DatEp {
    const OTHER_SERVICE: Failure = Failure(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE);

    #[inline]
    pub fn reliable(&self) -> Result<&Ep> {
        if let EpKind::Reliable(ep) = &self.core { Ok(ep) } else { Err(Self::OTHER_SERVICE) }
    }

    #[inline]
    pub fn datagram(&self) -> Result<&DatagramEp> {
        if let EpKind::Datagram(ep) = &self.core { Ok(ep) } else { Err(Self::OTHER_SERVICE) }
    }

    /// Its state, and the subtype of `DAT_INVALID_STATE` that names it.
    fn state(&self) -> (DAT_EP_STATE, DAT_RETURN_SUBTYPE) {
        match either!(self, ep => ep.state()) {
            EpState::Unconnected => (DAT_EP_STATE_UNCONNECTED, DAT_INVALID_STATE_EP_UNCONNECTED),
            EpState::Reserved => (DAT_EP_STATE_RESERVED, DAT_INVALID_STATE_EP_RESERVED),
            EpState::PassiveConnectionPending => {
                (DAT_EP_STATE_PASSIVE_CONNECTION_PENDING, DAT_INVALID_STATE_EP_PASSCONNPENDING)
            }
            EpState::TentativeConnectionPending => {
                (DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING, DAT_INVALID_STATE_EP_TENTCONNPENDING)
            }
            EpState::ActiveConnectionPending => {
                (DAT_EP_STATE_ACTIVE_CONNECTION_PENDING, DAT_INVALID_STATE_EP_ACTCONNPENDING)
            }
            EpState::CompletionPending => (DAT_EP_STATE_COMPLETION_PENDING, DAT_INVALID_STATE_EP_COMPLPENDING),
            EpState::Connected => (DAT_EP_STATE_CONNECTED, DAT_INVALID_STATE_EP_CONNECTED),
            EpState::DisconnectPending => (DAT_EP_STATE_DISCONNECT_PENDING, DAT_INVALID_STATE_EP_DISCPENDING),
            _ => (DAT_EP_STATE_DISCONNECTED, DAT_INVALID_STATE_EP_DISCONNECTED),
        }
    }

    /// Names the endpoint's state in a failure that is due to it.
    #[cold]
    pub fn name_state(&self, failure: impl Into<Failure>) -> Failure {
        match failure.into() {
            Failure(DAT_INVALID_STATE, DAT_NO_SUBTYPE) => Failure(DAT_INVALID_STATE, self.state().1),
            other => other,
        }
    }
}

impl Default for EpConfig {
    fn default() -> Self {
        let (zone, receive, request, connection, srq) = Default::default();
        Self { zone, receive, request, connection, srq, attributes: Shareable(attributes::of_default_endpoint()) }
    }
}

impl EpConfig {
    /// Takes from `given` what `mask` names.
    fn change(&mut self, mask: DAT_EP_PARAM_MASK, given: &DAT_EP_PARAM) -> Result {
        if mask & DAT_EP_FIELD_PZ_HANDLE != 0 {
            self.zone = handle::borrow(given.pz_handle)?;
        }
        if mask & DAT_EP_FIELD_RECV_EVD_HANDLE != 0 {
            self.receive = evd::serving(given.recv_evd_handle, DAT_EVD_DTO_FLAG, DAT_INVALID_HANDLE_EVD_RECV)?;
        }
        if mask & DAT_EP_FIELD_REQUEST_EVD_HANDLE != 0 {
            self.request = evd::serving(given.request_evd_handle, DAT_EVD_DTO_FLAG, DAT_INVALID_HANDLE_EVD_REQUEST)?;
        }
        if mask & DAT_EP_FIELD_CONNECT_EVD_HANDLE != 0 {
            self.connection =
                evd::serving(given.connect_evd_handle, DAT_EVD_CONNECTION_FLAG, DAT_INVALID_HANDLE_EVD_CONN)?;
        }
        let mut bits = (0..).map(|index| mask & DAT_EP_FIELD_EP_ATTR_SERVICE_TYPE << index != 0);
        macro_rules! take {
            ($($field:ident)*) => { $(if bits.next() == Some(true) { self.attributes.0.$field = given.ep_attr.$field; })* };
        }
        take!(service_type max_message_size max_rdma_size qos recv_completion_flags request_completion_flags);
        take!(max_recv_dtos max_request_dtos max_recv_iov max_request_iov max_rdma_read_in max_rdma_read_out);
        take!(srq_soft_hw max_rdma_read_iov max_rdma_write_iov);
        Ok(())
    }

    fn parts(&self, ia: &DatIa, handle: Handle) -> Result<EpBuilder> {
        let (DAT_EP_ATTR { service_type, recv_completion_flags, .. }, most) =
            (self.attributes.0, attributes::of_default_endpoint());
        let counts = |of: &DAT_EP_ATTR| [of.max_recv_dtos, of.max_request_dtos, of.max_recv_iov, of.max_request_iov];
        let fits =
            counts(&self.attributes.0).into_iter().zip(counts(&most)).all(|(count, most)| (0..=most).contains(&count));
        require(fits && service_type <= DAT_IB_SERVICE_TYPE_UD, Failure(DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE))?;

        let mut parts = EpBuilder::new(self.zone.as_ref().map_or(&ia.device.placeholder_pz, |zone| &zone.0))
            .context(EpContext { handle, is_datagram: service_type == DAT_IB_SERVICE_TYPE_UD }.into())
            .solicited_wait(recv_completion_flags & DAT_COMPLETION_SOLICITED_WAIT_FLAG != 0);
        if let Some(evd) = &self.receive {
            parts = parts.receive_evd(&evd.core);
        }
        if let Some(evd) = &self.request {
            parts = parts.request_evd(&evd.core);
        }
        if let Some(evd) = &self.connection {
            parts = parts.connection_evd(&evd.core);
        }
        if let Some(srq) = &self.srq {
            parts = parts.srq(&srq.core).release_evd(ia.core.async_evd());
        }
        Ok(parts)
    }

    fn read_limits(&self) -> ReadLimits {
        let limit = |count: DAT_COUNT| count.clamp(0, u8::MAX.into()) as u8;
        ReadLimits {
            incoming: limit(self.attributes.0.max_rdma_read_in),
            outgoing: limit(self.attributes.0.max_rdma_read_out),
        }
    }

    pub fn create(self, ia: &Arc<DatIa>) -> Result<Arc<Object<DatEp>>> {
        handle::create(ia, |handle| {
            let parts = self.parts(ia, handle)?;
            let core = if self.attributes.0.service_type == DAT_IB_SERVICE_TYPE_UD {
                EpKind::Datagram(parts.build_datagram()?)
            } else {
                let ep = parts.build()?;
                ep.set_read_limits(self.read_limits())?;
                if self.zone.is_some() {
                    ep.prepare()?;
                }
                EpKind::Reliable(ep)
            };
            Ok(DatEp { core, remote: Mutex::default(), baseline: CounterBaseline::default(), config: self.into() })
        })
    }
}

const OBJECTS: DAT_EP_PARAM_MASK = DAT_EP_FIELD_PZ_HANDLE
    | DAT_EP_FIELD_RECV_EVD_HANDLE
    | DAT_EP_FIELD_REQUEST_EVD_HANDLE
    | DAT_EP_FIELD_CONNECT_EVD_HANDLE;

pub unsafe extern "C" fn create(
    ia: DAT_IA_HANDLE,
    zone: DAT_PZ_HANDLE,
    receive: DAT_EVD_HANDLE,
    request: DAT_EVD_HANDLE,
    connection: DAT_EVD_HANDLE,
    attributes: *const DAT_EP_ATTR,
    out: *mut DAT_EP_HANDLE,
) -> DAT_RETURN {
    // SAFETY: `dat_ep_create` takes null or readable attributes, and a pointer to a handle to fill.
    boundary(|| unsafe {
        create_from(ia, [zone, receive, request, connection], None, attributes, Out::required(out, 7)?)
    })
}

pub unsafe extern "C" fn create_with_srq(
    ia: DAT_IA_HANDLE,
    zone: DAT_PZ_HANDLE,
    receive: DAT_EVD_HANDLE,
    request: DAT_EVD_HANDLE,
    connection: DAT_EVD_HANDLE,
    srq: DAT_SRQ_HANDLE,
    attributes: *const DAT_EP_ATTR,
    out: *mut DAT_EP_HANDLE,
) -> DAT_RETURN {
    boundary(|| {
        let srq = Some(Use::new(handle::get(srq)?));
        // SAFETY: `dat_ep_create_with_srq` takes readable attributes, and a pointer to a handle to fill.
        unsafe { create_from(ia, [zone, receive, request, connection], srq, attributes, Out::required(out, 8)?) }
    })
}

/// # Safety
/// `attributes` is null or valid.
unsafe fn create_from(
    ia: DAT_IA_HANDLE,
    [pz_handle, recv_evd_handle, request_evd_handle, connect_evd_handle]: [DAT_HANDLE; 4],
    srq: Option<Use<DatSrq>>,
    attributes: *const DAT_EP_ATTR,
    out: Out<DAT_EP_HANDLE>,
) -> Result {
    let (ia, mut config) = (DatIa::get(ia)?, EpConfig { srq, ..EpConfig::default() });
    // SAFETY: `attributes` is null or valid, and is copied at once.
    let ep_attr = unsafe { attributes.as_ref() }.copied().unwrap_or(config.attributes.0);
    let given = DAT_EP_PARAM {
        pz_handle,
        recv_evd_handle,
        request_evd_handle,
        connect_evd_handle,
        ep_attr,
        ..Default::default()
    };
    config.change(OBJECTS | DAT_EP_FIELD_EP_ATTR_ALL, &given)?;
    out.set(config.create(&ia)?.handle.raw());
    Ok(())
}

pub unsafe extern "C" fn modify(raw: DAT_EP_HANDLE, mask: DAT_EP_PARAM_MASK, given: *const DAT_EP_PARAM) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_ep_modify` takes a readable `DAT_EP_PARAM`.
        let (endpoint, given) = (handle::get::<DatEp>(raw)?, unsafe { given.as_ref() }.ok_or(Failure::argument(3))?);
        require(mask & !(OBJECTS | DAT_EP_FIELD_EP_ATTR_ALL) == 0, Failure::argument(2))?;
        let mut present = lock(&endpoint.config);
        let mut config = present.clone();
        config.change(mask, given)?;
        require(config.attributes.0.service_type == present.attributes.0.service_type, Failure::argument(3))?;
        let parts = config.parts(&endpoint.ia, endpoint.handle)?;
        let modified = match &endpoint.core {
            EpKind::Reliable(ep) => ep.modify(&parts).and_then(|()| ep.set_read_limits(config.read_limits())),
            EpKind::Datagram(ep) => ep.modify(&parts),
        };
        modified.map_err(|error| endpoint.name_state(error))?;
        *present = config;
        Ok(())
    })
}

pub unsafe extern "C" fn query(raw: DAT_EP_HANDLE, _: DAT_EP_PARAM_MASK, out: *mut DAT_EP_PARAM) -> DAT_RETURN {
    let query = || {
        let endpoint = handle::get::<DatEp>(raw)?;
        let (config, ep_state) = (lock(&endpoint.config).clone(), endpoint.state().0);
        let ports = endpoint.reliable().ok().and_then(Ep::qualifiers).unwrap_or_default();
        let remote = lock(&endpoint.remote);
        Ok(DAT_EP_PARAM {
            ia_handle: endpoint.ia.raw(),
            ep_state,
            comm: DAT_COMM::default(),
            local_ia_address_ptr: endpoint.ia.device.address.pointer(),
            local_port_qual: remote.own_qualifier.unwrap_or(ports.local.into()),
            remote_ia_address_ptr: remote.address.pointer(),
            remote_port_qual: remote.qualifier.unwrap_or(ports.remote.into()),
            pz_handle: handle::raw(&config.zone),
            recv_evd_handle: handle::raw(&config.receive),
            request_evd_handle: handle::raw(&config.request),
            connect_evd_handle: handle::raw(&config.connection),
            srq_handle: handle::raw(&config.srq),
            ep_attr: config.attributes.0,
        })
    };
    // SAFETY: `dat_ep_query` takes a pointer to a `DAT_EP_PARAM` to fill.
    unsafe { write_query(out, query) }
}

pub unsafe extern "C" fn get_status(
    raw: DAT_EP_HANDLE,
    state: *mut DAT_EP_STATE,
    receives_idle: *mut DAT_BOOLEAN,
    requests_idle: *mut DAT_BOOLEAN,
) -> DAT_RETURN {
    boundary(|| {
        let endpoint = handle::get::<DatEp>(raw)?;
        let outstanding = either!(endpoint, ep => ep.outstanding());
        // SAFETY: `dat_ep_get_status` takes each of the three as null or as a place to fill.
        unsafe {
            Out::optional(state).set(endpoint.state().0);
            Out::optional(receives_idle).set((outstanding.receives == 0).into());
            Out::optional(requests_idle).set((outstanding.requests == 0).into());
        }
        Ok(())
    })
}

pub extern "C" fn free(raw: DAT_EP_HANDLE) -> DAT_RETURN {
    boundary(|| {
        let endpoint = handle::get::<DatEp>(raw)?;
        match endpoint.state() {
            (
                DAT_EP_STATE_RESERVED
                | DAT_EP_STATE_PASSIVE_CONNECTION_PENDING
                | DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING,
                why,
            ) => Err(Failure(DAT_INVALID_STATE, why)),
            _ => endpoint.free(),
        }
    })
}
