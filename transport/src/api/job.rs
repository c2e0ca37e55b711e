//! A job, as the safe API shows it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Endpoint, Group};
use crate::bootstrap::{Launch, Members, Messenger, WORLD};
use crate::raw::Interface;
use crate::{Address, Completion, Error, Peer, Selector, Settings, Status};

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
        let Members { rank, addresses } = launch.exchange::<Endpoint>(endpoint.address())?;
        let peers = addresses.iter().map(|address| endpoint.insert(address)).collect::<Result<Vec<_>, _>>()?;
        endpoint.domain.with(|access| access.set_job(endpoint.id, &peers, &[]))?;
        endpoint.domain.serve_status(Interface::Rust);
        endpoint.domain.wire_up(endpoint.id, &addresses)?;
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

impl Messenger for Endpoint {
    fn open(settings: &Settings, at: Option<&Address>) -> Result<Self, Error> {
        match at {
            Some(at) => Self::open_at(settings, at),
            None => Self::with_settings(settings),
        }
    }

    fn insert(&self, address: &Address) -> Result<Peer, Error> {
        self.insert(address)
    }

    fn keep(&self, peer: Peer) {
        // If the peer has failed, the next send to it will tell.
        let _ = self.watch(peer);
    }

    fn send(
        &self,
        peers: &[Peer],
        tag: u64,
        bytes: &[u8],
        completion: Completion,
        timeout: Duration,
    ) -> Vec<Result<(), Error>> {
        let start = Instant::now();
        let bytes = Arc::<[u8]>::from(bytes);
        let sends: Vec<_> = peers.iter().map(|peer| self.start_send(*peer, tag, bytes.clone(), completion)).collect();
        let mut outcomes = Vec::new();
        for mut send in sends {
            let in_time = send.test_for(timeout.saturating_sub(start.elapsed()));
            outcomes.push(if in_time { send.wait().0 } else { Err(Error::TimedOut) });
        }
        outcomes
    }

    fn receive(&self, selector: Selector, max_len: usize, timeout: Duration) -> Result<(Status, Vec<u8>), Error> {
        let mut receive = self.start_recv(selector, vec![0; max_len]);
        if !receive.test_for(timeout) {
            return Err(Error::TimedOut);
        }
        let (status, mut bytes) = receive.wait();
        let status = status?;
        bytes.truncate(status.len);
        Ok((status, bytes))
    }
}
