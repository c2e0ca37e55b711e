//! What a rank keeps once its job has voted for Hawser.

use std::ffi::c_int;
use std::sync::Arc;

use hawser_transport::Peer;
use hawser_transport::raw::{Domain, EndpointId};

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
}

static JOB: Global<Job> = Global::new();

/// The job, for an entry that is routed only once there is one.
#[inline(always)]
pub fn get() -> &'static Job {
    // SAFETY: the entries that lead here are routed after the job has been set.
    unsafe { JOB.get() }
}

/// # Safety
///
/// It is called once, before the entries that use [`get`] are routed.
pub unsafe fn set(job: Job) -> &'static Job {
    // SAFETY: nothing can have called `get`.
    unsafe { JOB.set(job) }
}
