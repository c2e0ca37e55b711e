//! Plain data that every layer uses: addresses, handles, errors, events and buffers.

mod address;
#[allow(unsafe_code)]
pub(crate) mod buffer;
mod error;
mod event;
mod ids;
mod link_kind;
mod manager;
mod model;
mod path;
mod port_info;
mod qp_info;
mod readiness;
mod retired;
mod secret;
mod subnet;
mod target;
mod ud_address;

pub use address::IaAddress;
pub(crate) use address::Route;
pub use buffer::{Buffer, Layout};
pub use error::Error;
pub use event::Event;
pub(crate) use ids::{ConnId, HandshakeId};
pub use ids::{CrId, EpId, PeerId, PspId};
pub use link_kind::LinkKind;
pub use manager::Manager;
pub use model::{
    Atomic, Close, ConnectionEvent, DeviceEvent, DtoError, EpState, MAX_PRIVATE_DATA, Privileges, Qualifiers,
    ReadLimits, RemoteBuffer, Rights,
};
pub use path::{Grade, GradedPath, Path};
pub(crate) use port_info::PortInfo;
pub(crate) use qp_info::QpInfo;
pub(crate) use readiness::{Flow, Interest, Purpose, Ready, Token};
pub use retired::{Position, Retired, WriteFate};
pub use secret::Secret;
pub(crate) use subnet::{InterfaceFilter, Network, common_prefix};
pub use target::Target;
pub(crate) use ud_address::UdAddress;
