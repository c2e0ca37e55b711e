//! A device's completion queue and its asynchronous events, each with a descriptor to wait on.

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rdma_mummy_sys::ibv_event_type::*;
use rdma_mummy_sys::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Port;
use super::object::{LibraryFile, Object, check, zeroed};
use crate::os::fork::{self, CloseOnFork};
use crate::types::{DeviceEvent, DtoError, Error};

pub(super) const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

/// A completion queue whose `file` becomes readable at the first completion after it is armed.
pub(crate) struct CompletionQueue {
    pub queue: Arc<Object<ibv_cq>>,
    pub file: CloseOnFork<LibraryFile>,
    channel: Arc<Object<ibv_comp_channel>>,
}

impl CompletionQueue {
    pub fn new(port: &Port, size: usize) -> Result<Self, Error> {
        let context = &port.context;
        // SAFETY: each object is made from live ones, which it then keeps alive.
        unsafe {
            let raw = ibv_create_comp_channel(context.raw());
            let channel = Arc::new(Object::new(
                "create a completion channel",
                raw,
                ibv_destroy_comp_channel,
                &[context.clone() as _],
            )?);
            let file = LibraryFile::adopt(channel.field(|channel| channel.fd), channel.clone())?;
            let raw = ibv_create_cq(context.raw(), size as i32, ptr::null_mut(), channel.raw(), 0);
            let queue =
                Arc::new(Object::new("create a completion queue", raw, ibv_destroy_cq, &[channel.clone() as _])?);
            Ok(Self { queue, file, channel })
        }
    }

    /// The queue must be polled once more afterwards. If it cannot be armed it has failed, which a device event
    /// reports.
    pub fn arm(&self) {
        // SAFETY: `self` holds the queue, and the call takes no other pointer.
        unsafe { ibv_req_notify_cq(self.queue.raw(), 0) };
    }

    /// Takes the event that has made `file` readable. Each arming brings at most one.
    pub fn acknowledge(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: `self` holds the channel and its only queue, and each event is acknowledged once.
        unsafe {
            if ibv_get_cq_event(self.channel.raw(), &mut queue, &mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
            }
        }
    }
}

/// Those asynchronous events that need a response.
pub(crate) enum AsyncEvent {
    QueuePair {
        number: u32,
        status: DtoError,
        cause: String,
    },
    /// A stopped queue pair has completed the last receive that it took from a shared queue.
    Drained {
        number: u32,
    },
    Device(DeviceEvent),
}

/// Whether a card raises `IBV_EVENT_QP_LAST_WQE_REACHED`. The specification demands it, but not every driver does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastWqe {
    Unknown,
    Raised,
    NotRaised,
}

pub(crate) struct DeviceEvents {
    pub file: CloseOnFork<LibraryFile>,
    /// A forked child that kept it would keep this process's queue pairs alive.
    _commands: CloseOnFork<LibraryFile>,
    context: Arc<Object<ibv_context>>,
    port: u8,
    last_wqe: LastWqe,
}

impl DeviceEvents {
    pub fn new(port: &Port) -> Result<Self, Error> {
        fork::before_every_fork(withhold_device_mappings);
        let context = Arc::clone(&port.context);
        // SAFETY: both descriptors are the context's own.
        let [file, commands] = context
            .field(|raw| [raw.async_fd, raw.cmd_fd])
            .map(|file| unsafe { LibraryFile::adopt(file, context.clone()) });
        // Soft-RoCE raises no such event, and needs none: it keeps a destroyed queue pair's completions.
        let last_wqe = if port.limits.vendor_id == SOFT_ROCE_VENDOR { LastWqe::NotRaised } else { LastWqe::Unknown };
        Ok(Self { file: file?, _commands: commands?, context, port: port.id.number, last_wqe })
    }

    pub fn may_raise_last_wqe(&self) -> bool {
        self.last_wqe != LastWqe::NotRaised
    }

    /// The event did not come in time. A card that has never raised it is not awaited again, until it does.
    pub fn missed_last_wqe(&mut self) {
        if self.last_wqe == LastWqe::Unknown {
            self.last_wqe = LastWqe::NotRaised;
        }
    }

    /// Sleeps until there is an event, or for `limit`.
    pub fn wait(&self, limit: Duration) {
        let limit = Timespec::try_from(limit).unwrap_or_default();
        // However it ends, the caller looks.
        let _ = poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&limit));
    }

    pub fn next(&mut self) -> Option<AsyncEvent> {
        loop {
            // SAFETY: the context is alive and does not block. The event's object lives until it is acknowledged.
            let parsed = unsafe {
                let mut event: ibv_async_event = zeroed();
                check(ibv_get_async_event(self.context.raw(), &mut event)).ok()?;
                let parsed = self.parse(&event);
                ibv_ack_async_event(&mut event);
                parsed
            };
            if matches!(parsed, Some(AsyncEvent::Drained { .. })) {
                self.last_wqe = LastWqe::Raised;
            }
            if parsed.is_some() {
                return parsed;
            }
        }
    }

    /// # Safety
    /// The event is fresh from the device, and not yet acknowledged.
    unsafe fn parse(&self, event: &ibv_async_event) -> Option<AsyncEvent> {
        // SAFETY: the text is static, and each kind of event is read through the member that it fills.
        unsafe {
            let cause = CStr::from_ptr(ibv_event_type_str(event.event_type)).to_string_lossy().into_owned();
            let qp = |status, cause| AsyncEvent::QueuePair { number: (*event.element.qp).qp_num, status, cause };
            let on_port =
                |happened| (event.element.port_num == self.port.into()).then_some(AsyncEvent::Device(happened));
            match event.event_type {
                IBV_EVENT_QP_ACCESS_ERR => Some(qp(DtoError::RemoteAccess, cause)),
                IBV_EVENT_QP_REQ_ERR => Some(qp(DtoError::BadResponse, cause)),
                IBV_EVENT_QP_FATAL => Some(qp(DtoError::Transport, cause)),
                IBV_EVENT_QP_LAST_WQE_REACHED => Some(AsyncEvent::Drained { number: (*event.element.qp).qp_num }),
                IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR | IBV_EVENT_DEVICE_FATAL => {
                    Some(AsyncEvent::Device(DeviceEvent::Failed(cause)))
                }
                IBV_EVENT_PORT_ERR => on_port(DeviceEvent::PortDown),
                IBV_EVENT_PORT_ACTIVE => on_port(DeviceEvent::PortUp),
                IBV_EVENT_LID_CHANGE | IBV_EVENT_GID_CHANGE | IBV_EVENT_PKEY_CHANGE | IBV_EVENT_CLIENT_REREGISTER => {
                    on_port(DeviceEvent::PortChanged(cause))
                }
                _ => None,
            }
        }
    }
}

/// A driver's queues are mappings of the device's file. A child that inherited one would keep that file open, and with
/// it the queue pairs of a parent that has died. Verbs does not say where they are.
extern "C" fn withhold_device_mappings() {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    for line in String::from_utf8_lossy(&maps).lines().filter(|line| line.contains(" /dev/infiniband/uverbs")) {
        let mut bounds = line.split(['-', ' ']).map_while(|bound| usize::from_str_radix(bound, 16).ok());
        if let (Some(start), Some(end)) = (bounds.next(), bounds.next()) {
            // SAFETY: the advice changes nothing in this process.
            unsafe { libc::madvise(ptr::without_provenance_mut(start), end - start, libc::MADV_DONTFORK) };
        }
    }
}
