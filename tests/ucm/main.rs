//! The datagram connection manager, through real engines on a simulated network that mistreats datagrams.
#![allow(clippy::unwrap_used, reason = "a panic is how a test's helpers fail")]

mod cluster;
mod losses;
mod mesh;
