//! The requests of immediate and persistent collectives. They go by messages, so the helper thread moves them on
//! while the program computes.

use hawser_transport::Error;
use hawser_transport::raw::{Collective, Memory, Plan, Sink, TypedMemory};

use super::call::{Call, Mode, Outcome, Stop};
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
    plan: Option<Box<Plan>>,
}

// SAFETY: its pointers are to the program's buffers, which MPI ties to no thread.
unsafe impl Send for CollectiveRequest {}

impl CollectiveRequest {
    #[inline(never)]
    pub(super) fn add(&mut self, typed: TypedMemory) -> Memory {
        self.typed.push(Box::new(typed));
        Memory::from(&*self.typed[self.typed.len() - 1])
    }
}

/// Starts an immediate collective, or plans a persistent one. [`finish`] must follow.
///
/// # Safety
///
/// The collective's memory is that of the call's arguments.
#[inline(never)]
pub(super) unsafe fn prepare(call: &mut Call<'_>, collective: &Collective<'_>) -> Outcome {
    let (job, comm, mode) = (call.job, call.comm(), call.mode);
    let group = call.group()?;
    if mode == Mode::Persistent {
        // SAFETY: the standard leaves the buffers to MPI while the request is active, and that keeps their layouts.
        call.kept.plan = Some(Box::new(unsafe { group.plan(collective) }?));
        return Ok(());
    }
    let started = job.domain.with(|access| {
        let id = access.sink().take(comm, 1, Receives::Nothing);
        // SAFETY: the standard leaves the buffers to MPI until the request is complete, and that keeps their layouts.
        let started = unsafe { access.start_collective(group, collective, None, id) };
        started.map(|()| id).inspect_err(|_| access.sink().release(id))
    });
    call.request = Some(started?);
    Ok(())
}

/// Gives the request of a call whose attempt has ended with `outcome`.
pub(super) fn finish(call: Call<'_>, outcome: Outcome) -> Outcome<Handle> {
    let (comm, mode) = (call.comm(), call.mode);
    let Call { job, mut kept, request, bytes, .. } = call;
    // A collective that has started must be completed, whatever else is wrong.
    let error = match outcome {
        Err(Stop::Truncated) if request.is_some() => Some(Error::Truncated { message_len: bytes, buffer_len: 0 }),
        outcome => outcome.map(|()| None)?,
    };
    kept.is_persistent = mode == Mode::Persistent;
    let details = Box::new(Details::Collective(kept));
    Ok(job.domain.with(|access| {
        let requests = access.sink();
        let id = request.unwrap_or_else(|| requests.take(comm, 0, Receives::Nothing));
        requests[id].details = Some(details);
        if mode == Mode::Persistent {
            requests[id].state = State::Inactive;
        }
        if let Some(error) = error {
            requests[id].fail(error);
        }
        requests[id].handle()
    }))
}

/// Starts a request, if it is an inactive persistent collective.
#[inline(never)]
pub fn restart(access: &mut Access<'_>, id: RequestId) -> Result<(), Class> {
    let request = &mut access.sink()[id];
    let (State::Inactive, Some(Details::Collective(kept))) = (request.state, request.details.as_deref()) else {
        return Err(Class::Request);
    };
    let plan = kept.plan.as_deref().map(std::ptr::from_ref);
    request.activate(request.comm, plan.is_some().into(), Receives::Nothing);
    // SAFETY: a request keeps its details, in a box of their own, until its operation has ended. The standard leaves
    // the buffers to MPI until then.
    if let Some(Err(error)) = plan.map(|plan| unsafe { access.start_plan(&*plan, id) }) {
        access.sink().sent(id, Err(error));
    }
    Ok(())
}
