//! Waiting and testing, for the calls that complete requests.
//!
//! Some reductions have a last step that is [deferred](crate::mpi::collective::Deferred) to such a call, and runs with
//! the domain unlocked. It counts as one more operation of its request.

use super::{Details, Request, State};
use crate::mpi::collective::Deferred;
use crate::mpi::job::{self, Access};

/// As `Job::wait`.
#[inline(always)]
pub fn wait<T>(mut ready: impl FnMut(&mut Access<'_>) -> Option<T>) -> T {
    loop {
        match job::get().wait(
            #[inline(always)]
            |access| ask(access, &mut ready),
        ) {
            Some(found) => return found,
            None => run_due_steps(),
        }
    }
}

/// As `Job::poll`.
#[inline(always)]
pub fn poll<T>(mut ready: impl FnMut(&mut Access<'_>) -> Option<T>) -> Option<T> {
    loop {
        match job::get().poll(
            #[inline(always)]
            |access| ask(access, &mut ready),
        )? {
            Some(found) => return Some(found),
            None => run_due_steps(),
        }
    }
}

/// `Some(None)` if `ready` has nothing and a step is due.
#[inline(always)]
fn ask<T>(access: &mut Access<'_>, ready: &mut impl FnMut(&mut Access<'_>) -> Option<T>) -> Option<Option<T>> {
    let found = ready(access);
    (found.is_some() || !access.sink().due.is_empty()).then_some(found)
}

#[cold]
pub fn run_due_steps() {
    let domain = &job::get().domain;
    while let Some((id, mut step, has_failed)) = domain.with(|access| {
        let requests = access.sink();
        let id = requests.due.pop()?;
        Some((id, requests[id].deferred()?.take()?, requests[id].has_failed()))
    }) {
        if !has_failed {
            // SAFETY: its collective has ended well, and the request is not complete, so the buffers are still MPI's.
            unsafe { step.finish() };
        }
        // One that will not run again is dropped here, with the domain unlocked.
        let mut step = Some(step);
        domain.with(|access| {
            let requests = access.sink();
            let request = &mut requests[id];
            let may_restart = request.state == State::Active && request.is_persistent();
            if let (true, Some(place)) = (may_restart, request.deferred()) {
                *place = step.take();
            }
            requests.end_operation(id);
        });
    }
}

impl Request {
    /// Where a collective keeps its last step.
    fn deferred(&mut self) -> Option<&mut Option<Box<Deferred>>> {
        let Details::Collective(kept) = self.details.as_deref_mut()? else { return None };
        Some(&mut kept.deferred)
    }
}
