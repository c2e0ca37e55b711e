//! The DAT model over shared memory, TCP and verbs: reliable connections, registered memory, transfers and events.
//!
//! Open an [`Ia`], then make a [`Pz`], [`Lmr`]s, an [`Evd`] and an [`Ep`] on it; a [`Psp`] listens for other endpoints.
//!
//! Hidden modules serve the other Hawser crates of the same version, and may change in any release.

mod adapter;
mod address;
mod buffer;
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod cache;
#[cfg(not(feature = "sim"))]
#[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "without verbs, only its probe is used"))]
mod cache;
mod cm;
mod dat;
#[doc(hidden)]
pub mod engine;
mod error;
#[doc(hidden)]
pub mod evd;
mod interfaces;
mod link;
mod model;
mod net;
mod rdma_device;
mod secret;
mod settings;
mod station;

pub use adapter::{EpId, PeerId, Target};
pub use address::IaAddress;
pub use cache::probe_registration_cache;
pub use dat::*;
pub use error::Error;
pub use link::LinkKind;
pub use model::{
    Atomic, Close, ConnectionEvent, DeviceEvent, DtoError, EpState, MAX_PRIVATE_DATA, Qualifiers, ReadLimits,
    RemoteBuffer, Rights,
};
#[cfg(feature = "sim")]
pub use net::sim;
pub use rdma_device::{PciAddress, RdmaDevice};
pub use secret::Secret;
pub use settings::{LogFilter, Manager, MeetingPlace, SettingInfo, Settings, SettingsError};
