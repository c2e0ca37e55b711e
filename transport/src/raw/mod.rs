//! The layer under the safe API, for bindings that keep their own requests and buffers.
//!
//! A [`Domain`] holds endpoints that progress together. Operations are posted through its [`Access`], each with a
//! context of the caller's choosing, and complete into its [`Sink`].

mod access;
mod closing;
mod domain;
mod group;
mod one_sided;
mod peers;
mod short;
mod status;

pub use access::Access;
pub use dapl_core::engine::{
    Buffer, Layout, SegmentFile, SharedSegment, WaitPolicy, WakeAddress, WakeupFd, prepare_process,
};
pub use dapl_core::settings::identity;
pub use domain::Domain;
pub use short::Short;

pub use crate::collective::{
    Agreement, Block, Blocks, Collective, Dissent, Group, Memory, Operands, Plan, Transfer, TypedMemory, derive_id,
};
pub use crate::reduce::{CombineFn, Operator};
pub use crate::rma::Atomic;
pub use crate::status::Survey;
pub use crate::types::{
    CallLog, CallWords, Claim, EndpointId, Envelope, Inquiry, Pattern, RmaAccess, Service, Sink, TagSpace,
};
pub use dapl_core::engine::{activity, cross_memory, spawn_without_signals};
pub use hawser_diagnosis::{Detail, Interface};
