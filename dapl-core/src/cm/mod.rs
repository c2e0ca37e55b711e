//! Connection managers: they turn a request for a connection into an open pipe, and report when the peer ends it.
//!
//! There are three. `scm` speaks over a stream socket and serves every link. `rdmacm` (`HAWSER_CM=cma`) and `ucm` are
//! alternatives for the verbs link. Each has two halves:
//!
//! - its *state machines* do no I/O and read no clock: they take inputs and the time, and return actions;
//! - its [`Driver`](driver::Driver) owns the sockets or queue pairs, and does what the machines ask.
//!
//! The engine sees only [`Managers`], which picks the driver for each connection.

mod driver;
#[cfg(feature = "sim")]
pub(crate) mod forger;
mod managers;
mod networks;
mod pending_qp;
mod proof;
#[cfg(feature = "verbs")]
pub(crate) mod rdmacm;
mod scm;
mod shortage;
mod slower_link;
mod ucm;

pub(crate) use driver::{ConnectRequest, Connected, LocalEp, Rejection, Report, ServicePoint};
pub(crate) use managers::{Managers, VerbsManager};
pub use scm::MAX_UNPROVEN;
