//! MPI's messages and collectives, for the programs into which `libhawser-mpi.so` is preloaded.
//!
//! The MPI that the program was built with is the *host*. It starts the job, makes every object, and keeps whatever
//! Hawser does not carry.
//!
//! # Safety
//!
//! An *entry* is a function that stands in for an MPI call. It requires of its arguments what the MPI standard does.

#![allow(dead_code, unused_imports, unused_macros, reason = "nothing leads here yet")]

mod abi;
mod collective;
mod communicator;
mod datatype;
mod entry;
mod error;
mod global;
mod host;
#[path = "../../mpi/src/interface.rs"]
mod interface;
mod job;
mod report;
mod request;
