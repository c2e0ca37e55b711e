//! Reliable, connectionless messaging between processes, over shared memory, RDMA and TCP.
//!
//! Start with [`Job`] or [`Endpoint`]. [`raw`] is the layer under the safe API, for bindings that keep their own
//! requests and buffers.

// From the top layer down. Each module imports only from those after it.
mod api;

pub mod raw;

pub mod bootstrap;

#[deny(unsafe_code)]
mod worker;

#[deny(unsafe_code)]
#[doc(hidden)]
pub mod status;

mod collective;

#[deny(unsafe_code)]
mod rma;

#[deny(unsafe_code)]
mod tagged;

#[deny(unsafe_code)]
mod pool;

#[deny(unsafe_code)]
mod channel;

#[deny(unsafe_code)]
mod wire;

#[deny(unsafe_code)]
mod matching;

mod atomic;

mod reduce;

#[deny(unsafe_code)]
mod settings;

#[deny(unsafe_code)]
mod types;

pub use api::{Atomic, Claimed, Endpoint, Job, MultiRecv, Notice, Region, Request, SendBuffer};
pub use api::{Buffers, Collective, Element, Group, GroupRequest, Number, Operator, Parts};
pub use atomic::AtomicOp;
#[cfg(feature = "sim")]
pub use dapl_core::sim;
pub use dapl_core::{LinkKind, Manager, Rights, SettingInfo, SettingsError, probe_registration_cache};
pub use dapl_core::{PciAddress, RdmaDevice, Secret};
pub use reduce::Reduction;
pub use settings::{MeetingPlace, Settings};
pub use types::{
    Address, Addressing, Completion, Counted, Datatype, Error, FailureKind, Label, MemberFailure, MemberFailureKind,
    Peer, PeerFailure, PeerInfo, PeerState, Place, Refusal, RefusalKind, RegionOptions, Selector, Status, Traffic,
    limits,
};
