//! Asking a running job what its ranks are doing. `docs/internals/status.md` has the design.
//!
//! | File | Job |
//! | --- | --- |
//! | `local` | The socket at which a process can be asked from its own host |
//! | `tree` | Passing the question on to the other ranks, and their answers back |
//! | `own` | A rank's own answer |
//! | `process` | What the kernel says of processes and threads |
//! | `symbols` | Functions and lines for the addresses in the answers |

mod local;
mod own;
mod process;
mod symbols;
mod tree;

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use hawser_diagnosis::{Interface, Rank, Snapshot};
pub use local::Contact;
pub(crate) use local::Server;
pub(crate) use own::describe;
pub use process::Thread;
pub use symbols::Symbols;
pub(crate) use tree::Surveys;

use crate::types::{EndpointId, Peer};

/// How long the ranks have to answer.
const LIMIT: Duration = Duration::from_millis(1500);

/// The job that one endpoint of a domain belongs to.
#[derive(Clone)]
pub(crate) struct Job {
    pub endpoint: EndpointId,
    /// The public name of rank 0's endpoint.
    pub id: String,
    pub rank: u32,
    pub members: Arc<[Peer]>,
}

/// A question that has been put to every rank of a job.
pub struct Survey {
    job: Option<String>,
    interface: Interface,
    /// Each rank's answer as it came, and how long they all took.
    outcome: Receiver<(Vec<Vec<u8>>, Duration)>,
}

impl Survey {
    /// Blocks for up to 2 s, while another thread makes the passes. `None` if the endpoint closes first.
    pub fn wait(self) -> Option<Snapshot> {
        self.outcome.recv_timeout(2 * LIMIT).ok().map(|outcome| self.snapshot(outcome))
    }

    /// The answer, if it is complete.
    pub fn test(&self) -> Option<Snapshot> {
        self.outcome.try_recv().ok().map(|outcome| self.snapshot(outcome))
    }

    fn snapshot(&self, (answers, time): (Vec<Vec<u8>>, Duration)) -> Snapshot {
        let parse = |(rank, answer): (u32, &Vec<u8>)| Rank { rank, ..Rank::from_json(answer).unwrap_or_default() };
        let ranks = (0..).zip(&answers).map(parse).collect();
        let snapshot =
            Snapshot::of_job(self.job.clone().unwrap_or_default(), self.interface, time.as_secs_f64(), ranks);
        Snapshot { has_ranks: self.job.is_some(), ..snapshot }
    }
}
