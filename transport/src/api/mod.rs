//! The safe Rust API. A blocking call outlasts its borrow of a buffer, and a request owns its buffer.

mod blocking;
mod claimed;
mod collective;
mod element;
mod endpoint;
mod group;
mod job;
mod multi_recv;
mod one_sided;
mod operation;
mod peers;
mod region;
mod request;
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
