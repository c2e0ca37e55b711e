//! The verbs link: reliable queue pairs on InfiniBand or RoCE.
//!
//! Frames travel as sends, into their zone's shared receive queue. Remote reads, writes and atomics are the card's own,
//! and the queue pair above falls back on frames where memory cannot be registered.

mod datagram;
mod device;
mod events;
mod mailbox;
mod memory;
mod object;
mod pair;
mod pipe;
mod port;
pub(crate) mod rdmacm;
mod slots;
mod status;
mod ud;

pub(crate) use device::Device;
pub(crate) use events::Trouble;
pub(crate) use mailbox::Mailbox;
pub(crate) use memory::Registration;
pub(crate) use pair::Pair;
pub(crate) use pipe::VerbsPipe;
pub(crate) use port::Port;
pub(crate) use rdma_mummy_sys::ibv_wc as Completion;
pub(crate) use ud::{Destination, UdQueue};
