//! The DAT model over shared memory, TCP and verbs: reliable connections, registered memory, transfers and events.
//!
//! Open an [`Ia`], then make a [`Pz`], [`Lmr`]s, an [`Evd`] and an [`Ep`] on it; a [`Psp`] listens for other endpoints.
//!
//! Those objects are built on the [`engine`], and so is `hawser-transport`. It and the hidden modules may change in any
//! release.

#![deny(unsafe_code)]
#![cfg_attr(not(feature = "verbs"), allow(dead_code, unreachable_code, unused_variables, reason = "no device exists"))]

#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod cache;
#[cfg(not(feature = "sim"))]
mod cache;
mod cm;
mod dat;
#[allow(unsafe_code)]
pub mod engine;
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod evd;
#[allow(unsafe_code)]
mod link;
mod os;
pub mod settings;
#[cfg(feature = "sim")]
pub mod sim;
#[allow(unsafe_code)]
mod sync;
mod types;

pub use cache::probe_registration_cache;
pub use dat::*;
pub use link::{PciAddress, RdmaDevice};
pub use settings::{LogFilter, SettingInfo, Settings, SettingsError};
pub use types::{
    Atomic, Close, ConnectionEvent, DeviceEvent, DtoError, EpId, EpState, Error, IaAddress, LinkKind, MAX_PRIVATE_DATA,
    Manager, PeerId, Privileges, Qualifiers, ReadLimits, RemoteBuffer, Rights, Secret, Target,
};
