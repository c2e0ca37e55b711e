//! The connection manager over librdmacm, which users know as `cma`. The kernel sends and repeats the messages.
//!
//! ```text
//! Requester                                         Responder
//!   resolve the address, then the route
//!   Request (private data, read limits)     ->
//!                                           <-      Accept (private data, read limits) | Reject (private data)
//!   Ready                                   ->
//! ```

mod driver;
mod envelope;
#[cfg(feature = "sim")]
pub(crate) mod fuzzing;
mod requester;
mod responder;

pub(super) use driver::RdmacmDriver;
use envelope::{Message, Origin, refusal};
use requester::{Action, Requester};
use responder::{Outcome, Responder};

use crate::types::ReadLimits;

/// What happened to an id.
#[derive(Debug)]
pub(crate) enum Input {
    /// The deadline may have passed.
    Timer,
    AddressResolved,
    RouteResolved,
    Accepted(Offer),
    /// With InfiniBand's code for the reason, and the padded private data.
    Rejected(i32, Vec<u8>),
    /// The requester confirmed the accept.
    Ready,
    Disconnected,
    /// The kernel repeated a request or an accept until it gave up.
    Unanswered,
    /// No address or route was found, and another try may find one.
    Unresolved(String),
    /// The id has failed, and another would too.
    Failed(String),
}

/// A request or an accept, as it arrived.
#[derive(Debug)]
pub(crate) struct Offer {
    /// Padded with zeros to the most that the message holds.
    pub private_data: Vec<u8>,
    /// Already from the receiver's side: `incoming` is how many reads the sender may have under way.
    pub reads: ReadLimits,
}

impl Offer {
    /// The read limits in force, for a receiver that allows `own`.
    pub fn reads_within(&self, own: ReadLimits) -> ReadLimits {
        ReadLimits { incoming: self.reads.incoming.min(own.incoming), outgoing: self.reads.outgoing.min(own.outgoing) }
    }
}

#[cfg(test)]
mod tests;
