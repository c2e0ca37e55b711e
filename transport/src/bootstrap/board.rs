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

/// The name service of the launcher's PMI, which is spoken to in version 1 of its protocol.
///
/// The MPI must have started, and no other thread may be in one of its calls. Hydra takes either version at any time,
/// but other launchers only the one that the MPI began with.
pub fn pmi_board() -> Option<Box<dyn Board>> {
    let number = |name| env::var(name).ok()?.parse::<usize>().ok();
    let position = Position { rank: number("PMI_RANK")?, size: number("PMI_SIZE")? };
    let pmi = Pmi::open(number("PMI_FD")?.try_into().ok()?, position).ok()?;
    Some(Box::new(pmi.into_board().ok()?))
}

/// The store of the launcher's PMIx, if this process has loaded its library.
pub fn pmix_board() -> Option<Box<dyn Board>> {
    Some(Box::new(Pmix::share()?))
}
