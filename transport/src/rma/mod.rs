//! One-sided operations: requests that the target checks, carries out and answers, in order.
//!
//! A put's bytes follow its head straight into the region, and a get's come back in the reply. The channel decides
//! whether they travel eagerly or by rendezvous.
//!
//! On a link with RDMA, the target answers the repeated use of an uncounted region with a *grant*. The initiator then
//! checks its puts and gets itself, and its device does them. Closing the region revokes the grants first.

mod granted;
mod held;
mod initiator;
mod operation;
mod regions;
mod target;

pub(crate) use initiator::Initiator;
pub use operation::Atomic;
pub(crate) use operation::Operation;
pub(crate) use target::Target;
