//! The DAT objects' behaviour, on every link.
#![allow(clippy::unwrap_used, reason = "a panic is how a test's helpers fail")]

#[macro_use]
mod harness;

mod connecting;
mod disconnecting;
mod dispatchers;
mod failures;
mod protection;
mod receives;
mod strangers;
mod teardown;
mod transfers;
