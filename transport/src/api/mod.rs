//! The safe Rust API. A blocking call ends its operation before its borrow of a buffer ends, and a request owns its buffer.
//!
//! The generic methods only convert their arguments, and then call a function that is not generic. So the transport is
//! compiled once, here, and not again in every program.

mod blocking;
mod claimed;
mod collective;
mod element;
#[deny(unsafe_code)]
mod endpoint;
mod group;
#[deny(unsafe_code)]
mod job;
mod multi_recv;
mod one_sided;
mod operation;
#[deny(unsafe_code)]
mod peers;
mod region;
mod request;
#[deny(unsafe_code)]
mod slots;

pub use claimed::Claimed;
pub use collective::{Buffers, Collective, Parts};
pub use element::{Element, Number, Operator};
pub use endpoint::Endpoint;
pub use group::{Group, GroupRequest};
pub use job::Job;
pub use multi_recv::MultiRecv;
pub use one_sided::Atomic;
pub use region::{Notice, Region};
pub use request::{Request, SendBuffer};
