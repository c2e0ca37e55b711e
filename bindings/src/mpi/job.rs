//! What a rank keeps once its job has voted for Hawser.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use hawser_transport::raw::{Domain, EndpointId};
use hawser_transport::{Peer, Settings};

use super::abi::Handle;
use super::global::Global;
use super::report::Report;
use super::request::Requests;

pub type Access<'a> = hawser_transport::raw::Access<'a, Requests>;

pub struct Job {
    pub domain: Domain<Requests>,
    pub endpoint: EndpointId,
    /// This process's place among the `members`.
    pub rank: usize,
    pub members: Arc<[Peer]>,
    /// A communicator of the host's with the same members. The program never sees it, and its errors return.
    pub private: Handle,
    /// The group of `private`.
    pub group: Handle,
    /// The key of the attribute that adopted communicators have.
    pub key: c_int,
    /// The host's `MPI_TAG_UB`.
    pub highest_tag: u32,
    pub carries_collectives: bool,
    pub report: Option<Report>,
    /// This rank's own. Those that every rank must agree on have fields above.
    pub settings: Settings,
}

static JOB: Global<Job> = Global::new();
static RUNNING: OnceLock<&'static Job> = OnceLock::new();

/// The job, for an entry that is routed only once there is one.
#[inline(always)]
pub fn get() -> &'static Job {
    // SAFETY: the entries that lead here are routed after the job has been set.
    unsafe { JOB.get() }
}

/// The job, for code that may run before there is one.
pub fn running() -> Option<&'static Job> {
    RUNNING.get().copied()
}

/// # Safety
///
/// It is called once, before the entries that use [`get`] are routed.
pub unsafe fn set(job: Job) -> &'static Job {
    // SAFETY: nothing can have called `get`.
    RUNNING.get_or_init(|| unsafe { JOB.set(job) })
}
