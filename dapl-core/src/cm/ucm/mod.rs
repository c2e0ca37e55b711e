//! The datagram connection manager: one unreliable queue pair serves every peer.
//!
//! ```text
//! Requester                                    Listener
//!   Hello                               ->
//!                                       <-     Challenge (timestamp)
//!   Request (timestamp, qp, data)     ->
//!                                       <-     Deciding, to a repeated request
//!                                       <-     Reply (qp, data) | Reject (data) | Refuse (reason)
//!   Ready                               ->
//!
//!   DisconnectRequest                  <->     DisconnectReply       either side begins; reliable service only
//! ```
//!
//! Whoever awaits an answer repeats itself, with back-off, up to the retry limit. `Deciding` starts the count again,
//! so a slow consumer is not taken for a dead one.
//!
//! The timestamp keeps a delayed copy of a request from reaching the consumer twice. It is the listener's time, so it
//! costs no state. A request counts only while its timestamp is younger than the time-wait, during which a finished
//! connection is remembered.
//!
//! Every message carries a proof of the service point's secret, except `Absent` and `DisconnectReply`, whose sender
//! may know no secret. Those are trusted because they echo a random id.

mod backoff;
mod connection;
mod driver;
mod machine;
mod wire;

use std::time::Duration;

pub(super) use driver::DatagramDriver;
use machine::Machine;

use crate::types::{ConnId as Id, ConnectionEvent, QpInfo, Secret, UdAddress};

pub(super) const PURPOSE: &str = "hawser ucm proof";

/// What kind of endpoint asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Reliable,
    /// The handshake only resolves an address, and nothing is left to disconnect.
    Datagram,
}

/// What one side tells the other in a request or a reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Offer {
    pub qp: QpInfo,
    /// At most `MAX_PRIVATE_DATA` bytes.
    pub private_data: Vec<u8>,
}

/// A connection to ask for.
pub(crate) struct Call {
    pub address: UdAddress,
    pub qualifier: u16,
    pub secret: Option<Secret>,
    pub service: Service,
    pub offer: Offer,
    pub timeout: Option<Duration>,
}

/// What the driver must do.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Send a datagram. If that cannot work, tell [`Machine::send_failed`] of the connection, if it has one.
    Send { id: Option<Id>, to: UdAddress, datagram: Vec<u8> },
    /// Tell the consumer of a request, and then call [`Machine::accept`], `reject` or `refuse`.
    Requested { id: Id, qualifier: u16, service: Service, offer: Offer },
    /// The listener accepted. Ready the queue pair, and then call [`Machine::confirm`], or `release` if that failed.
    Accepted(Id, Offer),
    /// The requester confirmed the accept.
    Established(Id),
    /// The handshake came to nothing. The id needs no release.
    Failed(Id, ConnectionEvent),
    /// As `Failed`, but no listener was reached, so another link may be tried.
    NotReached(Id, ConnectionEvent),
    /// The peer ended an established connection. The id needs no release.
    Disconnected(Id),
}

#[cfg(test)]
mod tests;
