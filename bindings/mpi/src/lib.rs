//! `libhawser-mpi.so`: preloaded, it carries MPI's blocking collectives through `hawser.h`.
//!
//! A call comes in at an `entry`, is described in bytes by `movers` or `reductions`, and goes to the group of its
//! `communicator`. At any point before that it may be declined, and goes to MPI untouched. Every rank must decide
//! alike, so a valid call is declined only for what MPI requires to be equal on all of them.
//!
//! # Safety
//!
//! Every entry requires what the MPI standard requires of its arguments. Safety comments name that "MPI's rules".

mod abi;
mod call;
mod communicator;
mod datatype;
mod entry;
mod hawser;
mod layer;
mod movers;
mod narrow;
mod operation;
mod pmpi;
mod reductions;
mod report;
mod staging;
mod symbols;
