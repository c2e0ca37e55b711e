//! The verbs link: reliable queue pairs on InfiniBand or RoCE.
//!
//! Frames travel as sends, into their zone's shared receive queue. Remote reads, writes and atomics are the card's own,
//! and the queue pair above falls back on frames where memory cannot be registered.

mod cm_qp;
mod device;
mod events;
mod memory;
mod object;
mod pipe;
mod port;
mod rc_qp;
pub(crate) mod rdmacm;
mod slots;
mod status;
mod ud_endpoint;
mod ud_qp;

pub(crate) use cm_qp::CmQp;
pub(crate) use device::Device;
use memory::Registration;
pub(crate) use pipe::VerbsPipe;
use port::Port;
pub(crate) use port::list_devices;
pub(crate) use rc_qp::RcQp;
pub(crate) use rdma_mummy_sys::ibv_wc as Completion;
pub(crate) use ud_endpoint::{Destination, UdEndpoint};
