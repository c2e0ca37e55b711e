//! Joining a job.

use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use hawser_transport::bootstrap::{Launch, Members, WORLD};
use hawser_transport::raw::Interface;
use hawser_transport::{Endpoint, Error, Settings};

use super::argument::output;
use super::endpoint::{hawser_endpoint, hawser_endpoint_close};
use super::groups::{hawser_group, hawser_group_close};
use super::peers::hawser_peer;
use super::result::{boundary, fail, hawser_result};

/// This process's part in a parallel job. Only `hawser_leave` may change it, or close what it holds.
#[repr(C)]
pub struct hawser_job {
    /// This process's place among the peers.
    pub rank: usize,
    /// How many ranks there are.
    pub size: usize,
    /// Every rank in order, this one included.
    pub peers: *const hawser_peer,
    /// The endpoint that the peers belong to.
    pub endpoint: *mut hawser_endpoint,
    /// The group of all ranks. Its id is `UINT64_MAX`.
    pub world: *mut hawser_group,
}

/// Opens an endpoint, and waits for the other ranks of the job to do so.
///
/// They meet at `HAWSER_MEET` if that is set, and otherwise through the PMIx or PMI of the `mpiexec` or `srun` that
/// started them, which serves each process once. A process that was started alone is a job of one. If several were
/// started and they do not all meet within `HAWSER_JOIN_TIMEOUT`, it gives `HAWSER_JOIN_FAILED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_join(job: *mut hawser_job) -> hawser_result {
    boundary(|| {
        // SAFETY: `job` points to the caller's variable, or is null.
        let job = unsafe { output(job) }?;
        let settings = Settings::from_env()?;
        settings.install_logger();
        let launch = Launch::find(&settings)?;
        let endpoint = hawser_endpoint::open(&settings)?;
        let own = endpoint.domain.with(|access| access.address(endpoint.id))?;
        let Members { rank, addresses } = launch.exchange::<Endpoint>(&own)?;
        let insert = |address| endpoint.domain.with(|access| access.insert(endpoint.id, address));
        let peers = addresses.iter().map(insert).collect::<Result<Vec<_>, _>>()?;
        endpoint.domain.with(|access| access.set_job(endpoint.id, &peers, &[]))?;
        endpoint.domain.serve_status(Interface::C);
        endpoint.domain.wire_up(endpoint.id, &addresses)?;
        let world = endpoint.domain.with(|access| access.group(endpoint.id, &peers, WORLD))?;

        let endpoint = Box::into_raw(endpoint);
        // SAFETY: it was boxed just now.
        let world = hawser_group::open(unsafe { &*endpoint }, world);
        let peers: Box<[hawser_peer]> = peers.iter().map(|peer| peer.to_bits()).collect();
        job.write(hawser_job { rank, size: peers.len(), peers: Box::into_raw(peers).cast(), endpoint, world });
        Ok(())
    })
}

/// Closes the job's world and, as `hawser_endpoint_close` does, its endpoint. It does not wait for other ranks to finish.
///
/// Other groups must be closed first. The job is left as zeros, and leaving such a job, or null, does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_leave(job: *mut hawser_job) -> hawser_result {
    // SAFETY: `job` is null, or is what `hawser_join` filled, which only this call may change.
    let Some(job) = (unsafe { job.as_mut() }).filter(|job| !job.endpoint.is_null()) else {
        return hawser_result::HAWSER_OK;
    };
    // SAFETY: a job's endpoint is open until `hawser_leave` sets it to null.
    if unsafe { &*job.endpoint }.groups.load(Relaxed) > 1 {
        return fail(Error::InvalidArgument("the endpoint has open groups besides the world: close them first"));
    }
    let left = hawser_job { rank: 0, size: 0, peers: ptr::null(), endpoint: ptr::null_mut(), world: ptr::null_mut() };
    let hawser_job { size, peers, endpoint, world, .. } = mem::replace(job, left);
    // SAFETY: `hawser_join` made all three, and the job that pointed to them has just been cleared.
    unsafe {
        drop(Box::from_raw(ptr::slice_from_raw_parts_mut(peers.cast_mut(), size)));
        hawser_group_close(world);
        hawser_endpoint_close(endpoint)
    }
}
