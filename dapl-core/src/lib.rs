//! The DAT model over shared memory, TCP and verbs: reliable connections, registered memory, transfers and events.
//!
//! Open an [`Ia`], then make a [`Pz`], [`Lmr`]s, an [`Evd`] and an [`Ep`] on it; a [`Psp`] listens for other endpoints.
//!
//! Hidden modules serve the other Hawser crates of the same version, and may change in any release.

#![cfg_attr(not(feature = "verbs"), allow(dead_code, unreachable_code, unused_variables, reason = "no device exists"))]

#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod cache;
#[cfg(not(feature = "sim"))]
mod cache;
mod cm;
mod dat;
#[doc(hidden)]
pub mod engine;
#[doc(hidden)]
pub mod evd;
mod link;
mod os;
pub mod settings;
#[cfg(feature = "sim")]
pub mod sim;
mod sync;
mod types;

pub use cache::probe_registration_cache;
pub use dat::*;
pub use link::{PciAddress, RdmaDevice};
pub use settings::{LogFilter, SettingInfo, Settings, SettingsError};
pub use types::{
    Atomic, Close, ConnectionEvent, DeviceEvent, DtoError, EpId, EpState, Error, IaAddress, LinkKind, MAX_PRIVATE_DATA,
    Manager, PeerId, Qualifiers, ReadLimits, RemoteBuffer, Rights, Secret, Target,
};
