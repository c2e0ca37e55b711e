//! Reliable, connectionless messaging between processes, over shared memory and TCP.
//!
//! Start with [`Job`] or [`Endpoint`]. [`raw`] is the layer under the safe API, for bindings that keep their own requests and buffers.

mod address;
mod api;
mod atomic;
pub mod bootstrap;
mod collective;
mod datatype;
mod error;
pub mod limits;
mod matching;
mod message;
mod peer_info;
mod protocol;
pub mod raw;
mod reduce;
mod remote;
mod settings;

pub use address::Address;
pub use api::{Atomic, Claimed, Endpoint, Job, MultiRecv, Notice, Region, Request, SendBuffer};
pub use api::{Buffers, Collective, Element, Group, GroupRequest, Number, Operator, Parts};
pub use atomic::AtomicOp;
#[cfg(feature = "sim")]
pub use dapl_core::sim;
pub use dapl_core::{LinkKind, Manager, Rights, SettingInfo, SettingsError, probe_registration_cache};
pub use dapl_core::{PciAddress, RdmaDevice, Secret};
pub use datatype::Datatype;
pub use error::{Error, FailureKind, MemberFailure, MemberFailureKind, PeerFailure};
pub use message::{Completion, Label, Peer, Selector, Status};
pub use peer_info::{PeerInfo, PeerState, Traffic};
pub use reduce::Reduction;
pub use remote::{Addressing, Place, Refusal, RefusalKind, RegionOptions};
pub use settings::{MeetingPlace, Settings};
