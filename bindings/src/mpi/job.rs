//! What a rank keeps once its job has voted for Hawser.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use hawser_transport::Peer;
use hawser_transport::raw::{Domain, EndpointId};

use super::abi::{self, Handle};
use super::global::Global;
use super::host;
use super::report::Report;
use super::request::Requests;

pub struct Job {
    pub domain: Domain<Requests>,
    pub endpoint: EndpointId,
    /// This process's place among the `members`.
    pub rank: usize,
    pub members: Arc<[Peer]>,
    /// A communicator of the host's with the same members. The program never sees it, and its errors return.
    pub private: Handle,
    pub carries_collectives: bool,
    pub report: Option<Report>,
}

static JOB: Global<Job> = Global::new();

/// The job, for an entry that is routed only once there is one.
#[inline(always)]
pub fn get() -> &'static Job {
    // SAFETY: the entries that lead here are routed after the job has been set.
    unsafe { JOB.get() }
}

impl Job {
    /// Keeps the host moving, since a peer may be held up by what it has asked of this rank's. Call it unlocked.
    pub fn poll_host(&self) {
        let abi = abi::get();
        let ignore = ptr::without_provenance_mut(abi.status_ignore);
        // SAFETY: the thread is inside an MPI call. Nothing is sent on this communicator, so the probe makes progress.
        host::output::<c_int>(|found| unsafe { host::Iprobe(abi.any_source, 0, self.private, found, ignore) });
    }
}
