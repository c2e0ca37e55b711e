//! The shm link: a ring of cache lines each way for a pair, and bounce buffers and a doorbell for a process.
//!
//! The memory has no name. It is passed over the handshake's Unix socket, which stays open to carry wake-ups and,
//! by closing, to report the peer's death. The members of a [host's segment](host) need neither.
//!
//! [`ShmPipe`] sends. The receiving ends of all pipes belong to the [`RingPoller`], so that a pass over them looks
//! nothing up.

mod attach;
mod bounce;
mod cell;
mod control;
mod doorbell;
pub(crate) mod host;
mod memory;
mod pipe;
mod poller;
mod pools;
mod prefetch;
mod receiver;
mod ring;
mod segment;
mod shared;
mod split;
mod stores;

pub(crate) use memory::Memory;
pub(crate) use pipe::ShmPipe;
pub(crate) use poller::RingPoller;
pub(crate) use pools::BouncePools;
pub use shared::{Futex, SegmentFile, SharedSegment};
pub(crate) use split::Invitation;
