//! The datagram connection manager: on a simulated network that mistreats datagrams, and on a device.
#![allow(clippy::unwrap_used, reason = "a panic is how a test's helpers fail")]

mod cluster;
mod losses;
mod mesh;
#[cfg(feature = "verbs")]
mod verbs;
