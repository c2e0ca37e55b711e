//! The socket connection manager.
//!
//! ```text
//! Requester                                   Responder
//!   Hello (nonce, RDMA ports)          ->
//!                                      <-     Challenge (nonce, proof, RDMA ports)
//!   Request (proof, private data)      ->
//!                                      <-     Accept | Reject (proof, private data) | Refuse (proof)
//!   Ready (proof)                      ->
//! ```
//!
//! On verbs the requester probes the path before it is ready. If that fails, or the answer is NoPath, it repeats its
//! request for another path, or for tcp.
//!
//! Each proof covers both nonces, so neither side acts on a stranger's greeting or on a replayed one. Once a side
//! has seen a proof it waits as long as the stream lasts, because a peer stopped in a debugger is alive.

mod driver;
mod greeting;
mod listener;
mod paths;
mod requester;
mod responder;
mod stream;

pub use driver::MAX_UNPROVEN;
pub(super) use driver::SocketDriver;
pub(super) use greeting::Greeting;
use greeting::Kind;
pub(super) use paths::grade_port_pairs;
use requester::Requester;
use responder::Responder;

use crate::types::{ConnectionEvent, Route};

pub(super) const PURPOSE: &str = "hawser scm proof";

/// What happened to a handshake.
#[derive(Debug)]
pub(crate) enum Input<'a> {
    /// The peer's kernel took the first bytes.
    Connected,
    Greeting(&'a Greeting),
    /// The stream cannot be used any more.
    Failed(Failure),
    /// On verbs: the peer's card has answered.
    Proved,
    /// On verbs: every path has failed, as the text says, and tcp is not allowed.
    NoPath(String),
    /// The deadline may have passed.
    Timer,
}

/// Why a stream has failed.
#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// The host answered, and the listener is not there.
    Absent(String),
    /// The route leads nowhere, or this process cannot use it.
    Unusable(String),
    /// It was reset, timed out or met a full backlog, and another try may work.
    Transient(String),
    /// This process is short of descriptors, and would be on any other route.
    NoDescriptor(String),
}

/// What the driver must do for a handshake.
#[derive(Debug)]
pub(crate) enum Action {
    /// Drop the stream, if any, open one over this route, and send this first.
    Dial(Route, Greeting),
    /// Drop the stream.
    HangUp,
    Send(Greeting),
    /// Tell the consumer of a request with this private data.
    Deliver(Vec<u8>),
    /// Choose a path to one of these ports, and send [`Requester::request`].
    ChoosePath(Vec<u8>),
    /// Connect the queue pair to the one in the accept, and probe it.
    ProvePath,
    /// Probe it once more.
    Probe,
    /// Give the path up for this reason, and choose the next.
    FailPath(String),
    /// Choose among all the paths again.
    RetryPaths,
    /// Answer a repeated request, with this private data.
    AnswerAgain(Vec<u8>),
    /// Send this, if any, and hand the stream to the link; the consumer gets this private data.
    Establish(Option<Greeting>, Vec<u8>),
    /// Drop the handshake, with this event for its endpoint if it has one.
    Fail(ConnectionEvent),
}

#[cfg(test)]
mod tests;
