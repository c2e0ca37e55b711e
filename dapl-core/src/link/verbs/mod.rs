//! The verbs link: reliable queue pairs on InfiniBand or RoCE.
//!
//! Frames travel as sends, into their zone's shared receive queue. The card does remote reads, writes and
//! atomics by itself, unless the memory cannot be registered; then they too go as frames.
//!
//! A build without the `verbs` feature has `no_verbs.rs` in place of this module.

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
