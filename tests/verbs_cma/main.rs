//! What is particular to the connection manager over librdmacm. The behaviour suites cover the rest.
#![cfg(feature = "verbs")]
#![allow(clippy::unwrap_used, reason = "a panic is how a test's helpers fail")]

mod connections;
mod node;
mod plain;
