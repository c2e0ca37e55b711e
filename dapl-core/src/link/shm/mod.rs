//! The shm link: a ring of cache lines each way for a pair, and a pool of bulk buffers for a process.
//!
//! The memory has no name. It is passed over the handshake's Unix socket, which stays open to carry wake-ups and,
//! by closing, to report the peer's death.

mod pipe;
mod pool;
mod prefetch;
mod ring;
mod segment;
mod shared;

pub(crate) use pipe::{Lookout, Memory, ShmPipe};
pub(crate) use pool::Pool;
pub use shared::{Chime, SegmentFile, SharedSegment};
