//! MPI's collectives.

use super::entry::Entry;

/// The rows of the report, without `MPI_`.
pub const NAMES: &[&str] = &[];

/// What a communicator keeps for its collectives.
#[derive(Default)]
pub struct State {}

/// Routed if the job's collectives are Hawser's.
pub fn entries() -> Vec<Entry> {
    Vec::new()
}

/// The bytes that this rank's collectives have sent through shared memory. No thread is in one.
pub fn shared_bytes() -> u64 {
    0
}
pub fn start(_: &crate::mpi::job::Job) {}
