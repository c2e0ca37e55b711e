//! The words that every layer shares: addresses, handles, envelopes, errors and limits.

mod address;
mod call_log;
mod datatype;
mod envelope;
mod error;
mod handles;
pub mod limits;
mod message;
mod peer_info;
mod region;
mod sink;

pub use address::Address;
pub(crate) use address::{Identity, ListenAddress};
pub use call_log::{CallLog, CallWords};
pub use datatype::Datatype;
pub use envelope::{Envelope, Pattern, TagSpace};
pub use error::{Error, FailureKind, MemberFailure, MemberFailureKind, PeerFailure};
pub(crate) use handles::PeerIndex;
pub(crate) use handles::SideId;
pub use handles::{Claim, EndpointId, Peer};
pub use message::{Completion, Label, Selector, Status};
pub use peer_info::{PeerInfo, PeerState, Traffic};
pub use region::{Addressing, Counted, Place, Refusal, RefusalKind, RegionOptions, Service};
pub use sink::{Inquiry, RmaAccess, Sink};
