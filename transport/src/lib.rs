//! Reliable, connectionless messaging between processes, over shared memory and TCP.
//!
//! Start with [`Endpoint`]. [`raw`] is the layer under the safe API, for bindings that keep their own requests and buffers.

mod address;
mod api;
mod datatype;
mod error;
pub mod limits;
mod matching;
mod message;
mod protocol;
pub mod raw;
mod reduce;

pub use address::Address;
pub use api::{Claimed, Endpoint, MultiRecv, Request, SendBuffer};
#[cfg(feature = "sim")]
pub use dapl_core::sim;
pub use dapl_core::{LinkKind, Manager, SettingInfo, Settings, SettingsError, probe_registration_cache};
pub use dapl_core::{PciAddress, RdmaDevice};
pub use datatype::Datatype;
pub use error::{Error, FailureKind, PeerFailure};
pub use message::{Completion, Label, Peer, Selector, Status};
pub use reduce::Reduction;
