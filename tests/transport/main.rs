//! How the transport behaves, through its safe API: one suite over every link.

// The helpers of a test fail as the test does.
#![allow(clippy::unwrap_used)]

#[macro_use]
mod harness;

mod atomics;
mod cables;
mod cards;
mod closing;
mod collectives;
mod completion;
mod costs;
mod crowds;
mod death;
mod exactly_once;
mod failover;
mod flood;
mod forbidden;
mod fuzzing;
mod grants;
mod host_segment;
mod hosts;
mod kills;
mod layouts;
mod matching;
mod messages;
mod multi_recv;
mod one_sided;
mod peers;
mod pool;
mod privacy;
mod raw_messages;
mod recycling;
mod registration;
mod requests;
mod short_path;
mod simulation;
mod status;
mod strangers;
mod threads;
mod well_known;
mod wire_up;
