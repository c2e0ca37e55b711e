//! Joining a job.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Endpoint, Group};
use crate::raw::{Launch, WORLD};
use crate::{Error, Peer, Settings};

/// This process's part in a parallel job: its rank, an endpoint, and a peer for every rank.
///
/// The ranks meet at `HAWSER_MEET` if that is set, and otherwise through the PMIx or PMI of the `mpiexec` or `srun`
/// that started them. A process that was started alone is a job of one.
///
/// ```
/// use hawser_transport::{Collective, Job, Operator, Reduction};
///
/// let job = Job::join()?;
/// let mut count = [1_u64];
/// job.world()?.run(Collective::Allreduce(&Operator::new(Reduction::Sum)?), &mut count[..])?;
/// assert_eq!(count[0], job.size() as u64);
/// job.close()?;
/// # Ok::<(), hawser_transport::Error>(())
/// ```
pub struct Job {
    endpoint: Endpoint,
    rank: usize,
    peers: Vec<Peer>,
    world_is_taken: AtomicBool,
}

impl Job {
    /// Joins as the `HAWSER_*` variables say, and logs to standard error as `HAWSER_LOG` says.
    ///
    /// # Errors
    ///
    /// [`Error::Join`] if several were started and they do not all meet within `HAWSER_JOIN_TIMEOUT`. A launcher
    /// serves each process once.
    pub fn join() -> Result<Self, Error> {
        let settings = Settings::from_env()?;
        settings.install_logger();
        Self::with_settings(&settings)
    }

    /// As [`join`](Self::join), but of the environment it reads only the launcher's variables.
    pub fn with_settings(settings: &Settings) -> Result<Self, Error> {
        let launch = Launch::find(settings)?;
        let endpoint = Endpoint::with_settings(settings)?;
        let (rank, peers) = launch.join(&endpoint.domain, endpoint.id)?;
        Ok(Self { endpoint, rank, peers, world_is_taken: AtomicBool::new(false) })
    }

    /// This process's place among the [`peers`](Self::peers).
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// Every rank in order, this one included.
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    /// The endpoint that the peers belong to.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The group of all ranks, whose id is `u64::MAX`. There is only one, so a second call fails.
    pub fn world(&self) -> Result<Group<'_>, Error> {
        if self.world_is_taken.swap(true, Relaxed) {
            return Err(Error::InvalidArgument("the world group has been taken: keep it, or use `Endpoint::group`"));
        }
        self.endpoint.group(&self.peers, WORLD)
    }

    /// [Closes](Endpoint::close) the endpoint, as dropping the job does. It does not wait for other ranks to finish.
    pub fn close(self) -> Result<(), Error> {
        self.endpoint.close()
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Job(rank {} of {})", self.rank, self.size())
    }
}
