//! Short values that ranks pass through their launcher, on a connection that their MPI has opened.

use std::env;

use super::Position;
use super::pmi::Pmi;
use super::pmix::Pmix;

/// Unlike the launcher's store, it needs no call from all ranks, so some of them may never use it.
pub trait Board {
    /// False if it has failed. A key is posted once in a job, and neither it nor its value has a space.
    fn post(&mut self, key: &str, value: &str) -> bool;

    /// What `rank` has posted under `key` so far. It waits for a second at most.
    fn read(&mut self, rank: usize, key: &str) -> Option<String>;
}

/// The name service of Hydra, the launcher of MPICH and its relatives, if that started this process.
///
/// The MPI must have started, and no other thread may be in one of its calls.
pub fn hydra_board() -> Option<Box<dyn Board>> {
    // Other servers hold a client to the version of PMI that it began with.
    env::var_os("MPI_LOCALNRANKS")?;
    let number = |name| env::var(name).ok()?.parse::<usize>().ok();
    let position = Position { rank: number("PMI_RANK")?, size: number("PMI_SIZE")? };
    let pmi = Pmi::open(number("PMI_FD")?.try_into().ok()?, position).ok()?;
    Some(Box::new(pmi.into_board().ok()?))
}

/// The store of the launcher's PMIx, if this process has loaded its library.
pub fn pmix_board() -> Option<Box<dyn Board>> {
    Some(Box::new(Pmix::share()?))
}
