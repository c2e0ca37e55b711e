//! The safe Rust API. A blocking call outlasts its borrow of a buffer, and a request owns its buffer.

mod blocking;
mod claimed;
mod endpoint;
mod multi_recv;
mod operation;
mod request;
mod slots;

pub use claimed::Claimed;
pub use endpoint::Endpoint;
pub use multi_recv::MultiRecv;
pub use request::{Request, SendBuffer};
