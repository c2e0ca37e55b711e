//! The DAT objects' behaviour, on every link.
#![allow(clippy::unwrap_used, reason = "a panic is how a test's helpers fail")]

#[macro_use]
mod harness;

mod atomics;
#[cfg(feature = "verbs")]
mod cards;
mod connecting;
mod datagrams;
mod disconnecting;
mod dispatchers;
mod failures;
mod flags;
mod immediates;
mod interfaces;
mod lent_memory;
mod notification;
mod protection;
mod read_limits;
mod receives;
mod reservations;
mod reshaping;
mod strangers;
mod teardown;
mod transfers;
