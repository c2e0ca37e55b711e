//! MPI's messages, collectives and windows, for the programs into which `libhawser-mpi.so` is preloaded.
//!
//! The MPI that the program was built with is the *host*. It starts the job, makes every object, and keeps whatever
//! Hawser does not carry. `docs/internals/mpi.md` has the design.
//!
//! # Safety
//!
//! An *entry* is a function that stands in for an MPI call. It requires of its arguments what the MPI standard does.
//! An error handler may throw a C++ exception through it, so none is called under a lock.

mod abi;
mod collective;
mod communicator;
mod constructor;
mod datatype;
mod deaths;
mod diagnosis;
mod entry;
mod error;
mod global;
mod handle_map;
mod host;
#[path = "../../mpi/src/interface.rs"]
mod interface;
mod job;
mod lifecycle;
mod message;
mod progress;
mod report;
mod request;
mod status;
mod vote;
mod window;
