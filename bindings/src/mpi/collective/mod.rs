//! MPI's collectives.
//!
//! A call comes in at an `entry`, is described in bytes by `copy`, `reduce` or `neighbor`, and goes to its
//! communicator's group. Until then it may be *declined*, and goes to the host untouched. Every rank must decide alike,
//! so a call is declined only for what MPI requires to be equal on all of them, or for a bad argument, which the host
//! is to report.

mod blocks;
mod call;
mod copy;
mod deferred;
mod entry;
mod host_operator;
#[cfg(target_arch = "x86_64")]
mod long_double;
mod neighbor;
mod operands;
pub mod operation;
mod reduce;
mod request;

use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

pub use deferred::Deferred;
pub use entry::{NAMES, entries, immediate_names};
use hawser_transport::raw::{Agreement, Group, WaitPolicy};
use hawser_transport::{Error, Peer};
pub use neighbor::Neighbors;
pub use request::{CollectiveRequest, restart};

use super::abi::{self, SUCCESS};
use super::communicator::{self, Communicator};
use super::host;
use super::job::Job;

/// What the collectives of all communicators have in common.
struct Shared {
    /// Every communicator's group is a subgroup of this one, and so uses its shared memory.
    job_group: Result<Group, Error>,
    /// Whether the host refuses a call whose input is its output.
    refuses_aliases: bool,
}

static SHARED: OnceLock<Shared> = OnceLock::new();
/// What the communicators that have been freed had sent through shared memory.
static BYTES_OF_THE_FREED: AtomicU64 = AtomicU64::new(0);

/// What a communicator keeps for its collectives.
#[derive(Default)]
pub struct State {
    /// Made on first use, which takes no word with the other ranks.
    group: Option<Group>,
    last_reduction: Option<reduce::Remembered>,
}

impl State {
    #[inline(always)]
    fn group(&mut self, job: &Job, communicator: &Communicator) -> Result<&mut Group, Error> {
        match &mut self.group {
            Some(group) => Ok(group),
            none => Ok(none.insert(make_group(job, &communicator.members, communicator.context)?)),
        }
    }

    fn shared_bytes(&self) -> u64 {
        self.group.as_ref().map_or(0, Group::shared_bytes)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        BYTES_OF_THE_FREED.fetch_add(self.shared_bytes(), Relaxed);
    }
}

/// Most MPIs let a receive count be too large in a collective, as it may be for a message, and programs rely on that.
#[cold]
pub fn make_group(job: &Job, members: &Arc<[Peer]>, context: u64) -> Result<Group, Error> {
    let parent = SHARED.get().ok_or(Error::Closed)?.job_group.as_ref().map_err(Error::clone)?;
    job.domain.with(|access| access.subgroup(parent, members, context, Agreement::Lenient))
}

/// Makes each host's shared segment. Every rank calls it, once, before any collective is routed.
pub fn start(job: &'static Job) {
    // No context has the highest bit.
    const JOB_GROUP_ID: u64 = 1 << 63;
    let refuses_aliases = host_refuses_aliases(job);
    let job_group = job.domain.with(|access| access.group(job.endpoint, &job.members, JOB_GROUP_ID));
    let job_group = job_group.and_then(|mut group| {
        let mut tend = || job.tend();
        job.domain.share_memory(&mut group, WaitPolicy::until(None).with_hook(Some(&mut tend))).map(|()| group)
    });
    SHARED.get_or_init(|| Shared { job_group, refuses_aliases });
}

/// It depends on how the host was built, and on its settings.
fn host_refuses_aliases(job: &Job) -> bool {
    // Open MPI would raise the error on the world, where it is fatal.
    if let Some(checks_arguments) = host::symbol(c"ompi_mpi_param_check") {
        // SAFETY: it is a C `bool`, which does not change once MPI has started.
        return unsafe { *ptr::with_exposed_provenance::<u8>(checks_arguments) != 0 };
    }
    let abi = abi::get();
    let mut numbers = [0u64; 2];
    let buffer = numbers.as_mut_ptr().cast();
    // SAFETY: the buffer holds two numbers, every rank makes this call, and errors on this communicator return.
    unsafe { host::Allreduce(buffer, buffer, 2, abi.uint64, abi.sum, job.private) != SUCCESS }
}

/// The bytes that this rank's collectives have sent through shared memory. No thread is in one.
pub fn shared_bytes() -> u64 {
    let mut bytes = BYTES_OF_THE_FREED.load(Relaxed);
    // SAFETY: only a thread that is in a collective call changes the state.
    communicator::each(|communicator| bytes += unsafe { &*communicator.collective.get() }.shared_bytes());
    bytes
}
