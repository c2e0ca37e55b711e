//! The requests of immediate and persistent collectives. The helper thread moves them on while the program computes.

use hawser_transport::Error;
use hawser_transport::raw::{Collective, Memory, Plan, Sink, TypedMemory};

use super::call::{Call, Mode, Outcome, Stop};
use super::deferred::Deferred;
use crate::mpi::abi::{Class, Handle};
use crate::mpi::job::Access;
use crate::mpi::request::{Details, Receives, RequestId, State};

/// What a request keeps of the call that made it.
#[derive(Default)]
pub struct CollectiveRequest {
    #[allow(clippy::vec_box, reason = "each `Memory` points to one of them")]
    typed: Vec<Box<TypedMemory>>,
    pub is_persistent: bool,
    /// A persistent collective has one unless it moves nothing.
    plan: Option<Plan>,
    pub deferred: Option<Box<Deferred>>,
}

// SAFETY: its pointers are to its own memory and to the program's buffers, which MPI ties to no thread. Nothing
// shares the counted pointer of a host's operator.
unsafe impl Send for CollectiveRequest {}

impl CollectiveRequest {
    #[inline(never)]
    pub(super) fn add(&mut self, typed: TypedMemory) -> Memory {
        self.typed.push(Box::new(typed));
        Memory::from(&*self.typed[self.typed.len() - 1])
    }

    /// Readies a run, and gives the number of its operations: the collective, and perhaps a deferred step.
    ///
    /// # Safety
    ///
    /// The buffers are MPI's from now on, and no run is under way.
    #[inline(always)]
    unsafe fn begin(&mut self) -> u8 {
        let Some(deferred) = &mut self.deferred else { return 1 };
        // SAFETY: the input is MPI's, and nothing uses the copy.
        unsafe { deferred.load() };
        2
    }
}

/// Starts an immediate collective, or plans a persistent one. [`finish`] must follow.
///
/// # Safety
///
/// The collective's memory is that of the call's arguments.
#[inline(never)]
pub(super) unsafe fn prepare(call: &mut Call<'_>, collective: &Collective<'_>) -> Outcome {
    if call.mode == Mode::Persistent {
        // SAFETY: the standard leaves the buffers to MPI while the request is active, and that keeps their layouts.
        let plan = unsafe { call.group()?.plan(collective) }?;
        call.keep().plan = Some(plan);
        return Ok(());
    }
    let (job, comm) = (call.job, call.comm());
    // SAFETY: the standard leaves the buffers to MPI from this call on.
    let pending = call.kept.as_mut().map_or(1, |kept| unsafe { kept.begin() });
    let mut details = take_details(call);
    let group = call.group()?;
    let started = job.domain.with(|access| {
        let id = access.sink().take(comm, pending, Receives::ForCollective);
        // SAFETY: the standard leaves the buffers to MPI until the request is complete, and that keeps their layouts.
        let started = unsafe { access.start_collective(group, collective, None, id) };
        let requests = access.sink();
        started.inspect_err(|_| requests.release(id))?;
        requests[id].details = details.take();
        Ok::<_, Error>((id, requests[id].handle()))
    });
    call.request = Some(started?);
    Ok(())
}

/// Gives the request of a call whose attempt has ended with `outcome`.
#[inline(always)]
pub(super) fn finish(call: &mut Call<'_>, outcome: Outcome) -> Outcome<Handle> {
    let domain = &call.job.domain;
    match (outcome, call.request) {
        (Ok(()), Some((_, handle))) => Ok(handle),
        // A collective that has started must be completed, whatever else is wrong.
        (Err(Stop::Truncated), Some((id, handle))) => {
            domain.with(|access| access.sink()[id].fail(Error::Truncated { message_len: call.bytes, buffer_len: 0 }));
            Ok(handle)
        }
        (Err(stop), _) => Err(stop),
        (Ok(()), None) => Ok(unstarted(call)),
    }
}

/// The request of a persistent call, or of an immediate one that moves nothing.
fn unstarted(call: &mut Call<'_>) -> Handle {
    if call.mode == Mode::Persistent {
        call.keep().is_persistent = true;
    }
    let details = take_details(call);
    call.job.domain.with(|access| {
        let requests = access.sink();
        let id = requests.take(call.comm(), 0, Receives::ForCollective);
        requests[id].details = details;
        if call.mode == Mode::Persistent {
            requests[id].state = State::Inactive;
        }
        requests[id].handle()
    })
}

#[inline(always)]
fn take_details(call: &mut Call<'_>) -> Option<Box<Details>> {
    call.kept.take().map(|kept| Box::new(Details::Collective(kept)))
}

/// Starts a request, if it is an inactive persistent collective.
#[inline(never)]
pub fn restart(access: &mut Access<'_>, id: RequestId) -> Result<(), Class> {
    let request = &mut access.sink()[id];
    let (State::Inactive, Some(Details::Collective(kept))) = (request.state, request.details.as_deref_mut()) else {
        return Err(Class::Request);
    };
    // SAFETY: the standard leaves the buffers to MPI from this call on, and an inactive request has no run.
    let pending = if kept.plan.is_some() { unsafe { kept.begin() } } else { 0 };
    let plan = kept.plan.as_ref().map(std::ptr::from_ref);
    request.activate(request.comm, pending, Receives::ForCollective);
    // SAFETY: a request keeps its details, in a box of their own, until its operation has ended. The standard leaves
    // the buffers to MPI until then.
    if let Some(Err(error)) = plan.map(|plan| unsafe { access.start_plan(&*plan, id) }) {
        access.sink().sent(id, Err(error));
    }
    Ok(())
}
