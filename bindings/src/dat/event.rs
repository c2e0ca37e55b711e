//! Events, as DAT lays them out.

use std::ptr;

use dapl_core::{Completion, ConnectionEvent, DeviceEvent, DtoError, Event, Operation, PeerId};

use super::address::SockAddr;
use super::connection::{self, PrivateData};
use super::ep::{DatEp, EpContext};
use super::error::{Failure, Result};
use super::evd::DatEvd;
use super::handle::Object;
use super::sys::*;
use super::{extension, lock};

type Extension = DAT_IB_EXTENSION_EVENT_DATA;

const _: () = assert!(size_of::<Extension>() <= size_of::<[DAT_UINT64; 8]>());

#[inline(always)]
pub fn translate(evd: &Object<DatEvd>, event: Event) -> Result<DAT_EVENT> {
    let translated = match event {
        Event::Completion(completion) => completed(&completion),
        other => rare(evd, other)?,
    };
    Ok(DAT_EVENT { evd_handle: evd.handle.raw(), ..translated })
}

#[inline]
fn new(event_number: u32, event_data: DAT_EVENT_DATA, extension: Option<Extension>) -> DAT_EVENT {
    let mut event = DAT_EVENT { event_number, event_data, evd_handle: ptr::null_mut(), event_extension_data: [0; 8] };
    if let Some(extension) = extension {
        // SAFETY: an `Extension` fits in the eight words, and needs no more alignment than they have.
        unsafe { event.event_extension_data.as_mut_ptr().cast::<Extension>().write(extension) };
    }
    event
}

#[inline(always)]
fn completed(&Completion { context, operation, cookie, result, immediate, .. }: &Completion) -> DAT_EVENT {
    let EpContext { handle, is_datagram } = context.into();
    let (operation, kind) = match operation {
        Operation::Send if is_datagram => (DAT_IB_DTO_SEND_UD, Some(DAT_IB_UD_SEND)),
        Operation::Receive if is_datagram => (DAT_IB_DTO_RECV_UD, Some(DAT_IB_UD_RECV)),
        Operation::Receive if immediate.is_some() => (DAT_IB_DTO_RECV_IMMED, Some(DAT_IB_RDMA_WRITE_IMMED_DATA)),
        Operation::Receive => (DAT_DTO_RECEIVE, None),
        Operation::Read => (DAT_DTO_RDMA_READ, None),
        Operation::Write => (DAT_DTO_RDMA_WRITE, None),
        Operation::WriteWithImmediate => (DAT_IB_DTO_RDMA_WRITE_IMMED, Some(DAT_IB_RDMA_WRITE_IMMED)),
        Operation::FetchAdd => (DAT_IB_DTO_FETCH_ADD, Some(DAT_IB_FETCH_AND_ADD)),
        Operation::CompareSwap => (DAT_IB_DTO_CMP_SWAP, Some(DAT_IB_CMP_AND_SWAP)),
        _ => (DAT_DTO_SEND, None),
    };
    let dto_completion_event_data = DAT_DTO_COMPLETION_EVENT_DATA {
        ep_handle: handle.raw(),
        user_cookie: DAT_CONTEXT { as_64: cookie },
        status: result.map_or_else(status, |_| DAT_DTO_SUCCESS),
        transfered_length: result.unwrap_or(0) as _,
        operation,
        rmr_context: 0,
    };
    let extension = kind.map(|type_| {
        let status = if result.is_ok() { DAT_OP_SUCCESS } else { DAT_IB_OP_ERR };
        let mut extension = Extension { type_, status, ..Default::default() };
        extension.val.immed = DAT_IB_IMMED_DATA { data: immediate.unwrap_or(0) };
        extension
    });
    let number = if kind.is_some() { DAT_IB_DTO_EVENT } else { DAT_DTO_COMPLETION_EVENT };
    new(number, DAT_EVENT_DATA { dto_completion_event_data }, extension)
}

fn status(error: DtoError) -> DAT_DTO_COMPLETION_STATUS {
    match error {
        DtoError::Flushed => DAT_DTO_ERR_FLUSHED,
        DtoError::LocalLength => DAT_DTO_ERR_LOCAL_LENGTH,
        DtoError::LocalEp => DAT_DTO_ERR_LOCAL_EP,
        DtoError::LocalProtection => DAT_DTO_ERR_LOCAL_PROTECTION,
        DtoError::BadResponse => DAT_DTO_ERR_BAD_RESPONSE,
        DtoError::RemoteAccess => DAT_DTO_ERR_REMOTE_ACCESS,
        DtoError::RemoteResponder => DAT_DTO_ERR_REMOTE_RESPONDER,
        DtoError::ReceiverNotReady => DAT_DTO_ERR_RECEIVER_NOT_READY,
        _ => DAT_DTO_ERR_TRANSPORT,
    }
}

#[inline(never)]
fn rare(evd: &Object<DatEvd>, event: Event) -> Result<DAT_EVENT> {
    let trouble = |number, dat_handle, reason: u32| {
        evd.ia.counters.add(DCNT_IA_ASYNC_ERROR);
        let asynch_error_event_data = DAT_ASYNCH_ERROR_EVENT_DATA { dat_handle, reason: reason as _ };
        new(number, DAT_EVENT_DATA { asynch_error_event_data }, None)
    };
    Ok(match event {
        Event::Request(cr) => {
            let extension =
                cr.is_datagram().then(|| Extension { type_: DAT_IB_UD_CONNECT_REQUEST, ..Default::default() });
            let number =
                if cr.is_datagram() { DAT_IB_UD_CONNECTION_REQUEST_EVENT } else { DAT_CONNECTION_REQUEST_EVENT };
            new(number, DAT_EVENT_DATA { cr_arrival_event_data: connection::adopt(&evd.ia, cr)? }, extension)
        }
        Event::Connection { context, event, .. } => connected(context.into(), &event),
        Event::Peer { context, peer, event, .. } => resolved(context.into(), peer, &event),
        Event::Software(value) => {
            let pointer = ptr::with_exposed_provenance_mut(value as usize);
            new(DAT_SOFTWARE_EVENT, DAT_EVENT_DATA { software_event_data: DAT_SOFTWARE_EVENT_DATA { pointer } }, None)
        }
        // uDAPL reports in this way that an endpoint takes no more receives from its SRQ.
        Event::Released { context, .. } => {
            trouble(DAT_ASYNC_ERROR_EP_BROKEN, EpContext::from(context).handle.raw(), DAT_EP_OTHER_ERROR)
        }
        Event::Overflow { evd: full } => {
            trouble(DAT_ASYNC_ERROR_EVD_OVERFLOW, evd.ia.device.evd(full), DAT_EVD_OVERFLOW_ERROR)
        }
        Event::Device(DeviceEvent::Failed(_)) => {
            trouble(DAT_ASYNC_ERROR_IA_CATASTROPHIC, evd.ia.raw(), DAT_IA_CATASTROPHIC_ERROR)
        }
        Event::Device(_) => trouble(DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR, evd.ia.raw(), DAT_IA_OTHER_ERROR),
        _ => return Err(Failure(DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE)),
    })
}

/// An event's number and private data. DAT has no room for the reason of a failure, so that is logged.
fn outcome(event: &ConnectionEvent) -> (DAT_EVENT_NUMBER, PrivateData) {
    let number = match event {
        ConnectionEvent::Established(data) => return (DAT_CONNECTION_EVENT_ESTABLISHED, PrivateData::new(data)),
        ConnectionEvent::PeerRejected(data) => return (DAT_CONNECTION_EVENT_PEER_REJECTED, PrivateData::new(data)),
        ConnectionEvent::NonPeerRejected(why) => {
            tracing::info!("a connection was refused: {why}");
            DAT_CONNECTION_EVENT_NON_PEER_REJECTED
        }
        ConnectionEvent::Unreachable(why) => {
            tracing::warn!("a peer is unreachable: {why}");
            DAT_CONNECTION_EVENT_UNREACHABLE
        }
        ConnectionEvent::TimedOut => DAT_CONNECTION_EVENT_TIMED_OUT,
        ConnectionEvent::AcceptCompletionError => DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR,
        ConnectionEvent::Disconnected => DAT_CONNECTION_EVENT_DISCONNECTED,
        broken => {
            tracing::warn!("a connection ended: {broken:?}");
            DAT_CONNECTION_EVENT_BROKEN
        }
    };
    (number, PrivateData::default())
}

fn about(context: EpContext, data: Option<&PrivateData>) -> DAT_EVENT_DATA {
    let (private_data_size, private_data) = data.map_or((0, ptr::null_mut()), PrivateData::lend);
    let ep_handle = context.handle.raw();
    DAT_EVENT_DATA { connect_event_data: DAT_CONNECTION_EVENT_DATA { ep_handle, private_data_size, private_data } }
}

/// The endpoint keeps the private data, if it is still there.
fn connected(context: EpContext, event: &ConnectionEvent) -> DAT_EVENT {
    let (number, data) = outcome(event);
    let Some(ep) = (!data.is_empty()).then(|| context.handle.object::<DatEp>()).flatten() else {
        return new(number, about(context, None), None);
    };
    let mut remote = lock(&ep.remote);
    remote.private_data = data;
    new(number, about(context, Some(&remote.private_data)), None)
}

fn resolved(context: EpContext, peer: PeerId, event: &ConnectionEvent) -> DAT_EVENT {
    let token = extension::token(peer);
    let mut extension = Extension { context: DAT_CONTEXT { as_64: token }, ..Default::default() };
    let ep = context.handle.object::<DatEp>();
    let mut remote = ep.as_ref().map(|ep| lock(&ep.remote));
    let record = remote.as_mut().and_then(|remote| remote.peers.get_mut(&peer));
    let is_passive = record.as_ref().is_some_and(|record| record.is_passive);
    let (number, data) = outcome(event);
    let (number, type_, status) = match number {
        DAT_CONNECTION_EVENT_ESTABLISHED => {
            let type_ = if is_passive { DAT_IB_UD_PASSIVE_REMOTE_AH } else { DAT_IB_UD_REMOTE_AH };
            (DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED, type_, DAT_OP_SUCCESS)
        }
        DAT_CONNECTION_EVENT_PEER_REJECTED => {
            (DAT_IB_UD_CONNECTION_REJECT_EVENT, DAT_IB_UD_CONNECT_REJECT, DAT_IB_OP_ERR)
        }
        _ => (DAT_IB_UD_CONNECTION_ERROR_EVENT, DAT_IB_UD_CONNECT_ERROR, DAT_IB_OP_ERR),
    };
    (extension.type_, extension.status) = (type_, status);
    let (Some(ep), Some(record)) = (&ep, record) else { return new(number, about(context, None), Some(extension)) };
    // The accepting side is given the request's data again.
    if !is_passive {
        record.private_data = data;
    }
    if let Some(info) = ep.datagram().ok().and_then(|ep| ep.peer(peer).ok()) {
        let (ah, ia_addr) = (ptr::without_provenance_mut(token as usize), SockAddr::new(record.address).into_raw());
        extension.__bindgen_anon_1.remote_ah = DAT_IB_ADDR_HANDLE { ah, qpn: info.queue_pair, ia_addr };
    }
    new(number, about(context, Some(&record.private_data)), Some(extension))
}
