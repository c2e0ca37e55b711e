//! Real MPI jobs under `hawser run`, from a tree that was installed and then moved.
//!
//! Tests that loop over [`library::Mpi::chosen`] run on Debian's two MPIs, and under `scripts/test-mpis` on all.
#![allow(clippy::unwrap_used, reason = "a panic is how a test's helpers fail")]

#[cfg(feature = "verbs")]
mod cards;
mod cases;
mod collectives;
mod faults;
mod interception;
mod job;
mod joining;
mod libfabric;
mod library;
mod mix;
mod programs;
mod remote;
mod report;
mod slowness;
mod standing_aside;
mod status;
#[cfg(feature = "verbs")]
mod verbs;
mod windows;
mod wire_up;
