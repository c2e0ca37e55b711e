//! The verbs link: reliable queue pairs on InfiniBand or RoCE.
//!
//! Frames travel as sends, into their zone's shared receive queue. The card does remote reads, writes and
//! atomics by itself, unless the memory cannot be registered; then they too go as frames.
//!
//! A build without the `verbs` feature has `no_verbs.rs` in place of this module.

mod budget;
mod cm_qp;
mod device;
mod events;
mod grants;
mod header;
mod memory;
mod object;
mod offload;
mod pairs;
mod pipe;
mod port;
mod psn;
mod ranking;
mod rc_qp;
pub(crate) mod rdmacm;
mod receives;
mod send_queue;
mod slots;
mod status;
mod survey;
mod ud_endpoint;
mod ud_qp;

pub(crate) use cm_qp::CmQp;
pub(crate) use device::Device;
use memory::Registration;
pub(crate) use pipe::VerbsPipe;
use port::Port;
pub(crate) use rc_qp::RcQp;
pub(crate) use rdma_mummy_sys::ibv_wc as Completion;
pub(crate) use send_queue::probe_outcome;
pub(crate) use survey::{has_cards, list_devices, usable_ports};
pub(crate) use ud_endpoint::{Destination, UdEndpoint};
