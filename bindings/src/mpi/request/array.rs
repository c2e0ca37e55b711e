//! An array of requests, which may mix Hawser's with the host's.
//!
//! The host gets an array of its own requests alone, and only its `Test` forms, so that Hawser keeps moving.

use std::ffi::c_int;

use super::all::{Request_get_status_all, Testall};
use super::single::{Found, Request_get_status, serve_while_host_works};
use super::some::Testsome;
use super::{Failure, Receives, RequestId, Requests};
use crate::mpi::abi::{self, Class, Handle, SUCCESS, UNDEFINED};
use crate::mpi::status::{Status, Storage};
use crate::mpi::{host, job};

host::functions! {
    Error_class(code: c_int, class: *mut c_int);
}

/// The program's array of requests, for the length of one call.
#[derive(Clone, Copy)]
pub struct Array {
    pub handles: *mut Handle,
    pub len: usize,
    /// False for the `Request_get_status` calls, which leave complete requests as they are.
    pub retires: bool,
}

/// Which kinds of request an array holds.
#[derive(Clone, Copy, Default)]
pub struct Census {
    pub has_hosts: bool,
    pub has_pending: bool,
    pub has_complete: bool,
    pub has_failed: bool,
    /// Whether a request is Hawser's, be it inactive. If none is, the host can take the array as it stands.
    pub has_ours: bool,
    /// Whether one has failed because its peer died. The others might then never complete.
    pub has_lost_peer: bool,
}

impl Census {
    /// Whether an `all` call need wait no longer for Hawser's requests.
    pub fn has_all_ended(self) -> bool {
        !self.has_pending || self.has_lost_peer
    }
}

/// The failed requests of one call, each with the status that gets its code.
#[derive(Default)]
pub struct Failures(pub Vec<(Status, Box<Failure>)>);

impl Failures {
    /// # Safety
    ///
    /// `status` is ignored, or writable until this is raised.
    #[inline]
    pub unsafe fn note(&mut self, status: Status, result: Result<(), Box<Failure>>) {
        match result {
            // SAFETY: `note` is promised a writable or ignored status.
            Ok(()) => unsafe { status.set_error(SUCCESS) },
            Err(failure) => self.0.push((status, failure)),
        }
    }

    /// The result of `call`, in which the host has given `host_code` for its part.
    #[inline]
    pub fn raise(self, call: &str, host_code: c_int) -> c_int {
        let Some((_, first)) = self.0.first() else { return host_code };
        for (status, failure) in &self.0 {
            // SAFETY: `note` was promised that it is still writable.
            unsafe { status.set_error(failure.code(call)) };
        }
        // As the standard asks, the handler gets the request's own error.
        if host_code == SUCCESS {
            first.raise(call);
        }
        abi::get().class(Class::InStatus)
    }
}

impl Array {
    /// `None` if the host should refuse the arguments, or can answer for an empty array.
    ///
    /// # Safety
    ///
    /// `handles` is null, or holds `count` handles that may be changed while the array lives.
    #[inline(always)]
    pub unsafe fn new(count: c_int, handles: *mut Handle, retires: bool) -> Option<Self> {
        (count > 0 && !handles.is_null()).then_some(Self { handles, len: count as usize, retires })
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> Handle {
        debug_assert!(index < self.len);
        // SAFETY: every index comes from a walk over the array.
        unsafe { abi::get().read(self.handles, index) }
    }

    pub fn skip(self, count: usize) -> Self {
        Self {
            handles: self.handles.wrapping_byte_add(count * abi::get().handle_size()),
            len: self.len - count,
            ..self
        }
    }

    /// The short path of a test: true if all its requests are null or Hawser's, some are pending, none is complete, and
    /// a pass would change nothing. False says nothing.
    #[inline(always)]
    pub fn is_test_vain(self) -> bool {
        job::get().is_poll_vain(
            #[inline(always)]
            |short| {
                let requests = short.sink();
                let mut has_pending = false;
                for index in 0..self.len {
                    match requests.look_up(self.get(index)) {
                        Found::Pending(_) => has_pending = true,
                        Found::Idle => {}
                        Found::Hosts | Found::Complete(_) => return false,
                    }
                }
                has_pending && requests.due.is_empty()
            },
        )
    }

    pub fn census(self, requests: &Requests) -> Census {
        let mut census = Census::default();
        for index in 0..self.len {
            match requests.look_up(self.get(index)) {
                Found::Hosts => census.has_hosts = true,
                Found::Pending(_) => census.has_pending = true,
                Found::Complete(id) => {
                    census.has_complete = true;
                    census.has_failed |= requests[id].has_failed();
                    census.has_lost_peer |= requests[id].has_lost_peer();
                }
                Found::Idle => census.has_ours |= self.get(index) != abi::get().request_null,
            }
        }
        census.has_ours |= census.has_pending || census.has_complete;
        census
    }

    /// Ends the receives whose source has finalized, for a call that waits for all. With `if_alone`, for a call that
    /// waits for any, it does so only if there is nothing else to wait for.
    pub fn end_stranded(self, requests: &mut Requests, if_alone: bool) {
        let may_end = |index| match requests.look_up(self.get(index)) {
            Found::Pending(id) => requests[id].receives == Receives::FromFinalized,
            found => matches!(found, Found::Idle),
        };
        if requests.may_have_failures() && (!if_alone || (0..self.len).all(may_end)) {
            for index in 0..self.len {
                if let Found::Pending(id) = requests.look_up(self.get(index)) {
                    requests.end_if_stranded(id);
                }
            }
        }
    }

    /// Reports the complete request `id` at `index`.
    ///
    /// # Safety
    ///
    /// `status` is writable, or ignored.
    pub unsafe fn report(self, requests: &mut Requests, id: RequestId, index: usize, status: Status) -> Outcome {
        // SAFETY: the item is the array's, and the caller vouches for the status.
        unsafe {
            if self.retires { requests.finish(id, self.handles, index, status) } else { requests[id].report(status) }
        }
    }

    /// Reports every request that is not the host's.
    ///
    /// # Safety
    ///
    /// `statuses` is ignored, or has an item for each request until the failures are raised.
    pub unsafe fn report_all(self, requests: &mut Requests, statuses: Status) -> Failures {
        let mut failures = Failures::default();
        for index in 0..self.len {
            let status = statuses.at(index);
            // SAFETY: the status is an item of that array.
            unsafe {
                match requests.look_up(self.get(index)) {
                    Found::Complete(id) => failures.note(status, self.report(requests, id, index, status)),
                    Found::Pending(_) => status.set_error(abi::get().class(Class::Pending)),
                    Found::Idle => status.set_empty(),
                    Found::Hosts => {}
                }
            }
        }
        failures
    }
}

pub type Outcome = Result<(), Box<Failure>>;

/// The host's requests from an array, side by side.
pub struct HostPart {
    pub array: Array,
    /// Where each came from.
    pub indices: Vec<usize>,
    handles: Vec<Handle>,
    statuses: Vec<Storage>,
}

impl HostPart {
    pub fn of(array: Array) -> Self {
        let indices: Vec<_> = job::get().domain.with(|access| {
            (0..array.len).filter(|&index| matches!(access.sink().look_up(array.get(index)), Found::Hosts)).collect()
        });
        let mut handles = vec![Handle::default(); indices.len()];
        for (position, &index) in indices.iter().enumerate() {
            // SAFETY: the vector has a word for each.
            unsafe { abi::get().write(handles.as_mut_ptr(), position, array.get(index)) };
        }
        Self { array, statuses: vec![Storage::default(); indices.len()], indices, handles }
    }

    /// Gives `call` the count, handles and statuses, and then copies the handles back.
    pub fn call(&mut self, call: impl FnOnce(c_int, *mut Handle, Status) -> c_int) -> c_int {
        let code = call(self.indices.len() as c_int, self.handles.as_mut_ptr(), self.statuses());
        if self.array.retires {
            for (position, &index) in self.indices.iter().enumerate() {
                // SAFETY: both arrays have those items.
                unsafe {
                    abi::get().write(self.array.handles, index, abi::get().read(self.handles.as_ptr(), position))
                };
            }
        }
        code
    }

    pub fn statuses(&mut self) -> Status {
        Status(self.statuses.as_mut_ptr().cast())
    }

    /// The host's result, once all are complete or one has failed.
    pub fn test_all(&mut self) -> Option<c_int> {
        let test = if self.array.retires { Testall } else { Request_get_status_all };
        let mut is_done = 0;
        // SAFETY: the vectors have an item for each request.
        let code = self.call(|count, handles, statuses| unsafe { test(count, handles, &raw mut is_done, statuses) });
        (is_done != 0 || code != SUCCESS).then_some(code)
    }

    /// Takes turns with the host until all are complete, and gives its result.
    ///
    /// It uses `MPI_Testsome`, since MPICH's `MPI_Testall` fails on a partitioned or persistent collective request.
    pub fn wait_all(&mut self) -> c_int {
        let (len, in_status) = (self.indices.len(), abi::get().class(Class::InStatus));
        let (kept, mut positions, mut result) = (self.statuses(), vec![0; len], SUCCESS);
        // SAFETY: the vector has a status for each request, and that of an inactive one stays empty.
        (0..len).for_each(|position| unsafe { kept.at(position).set_empty() });
        let mut fresh = vec![Storage::default(); len];
        let mut is_complete = vec![false; len];
        let mut found = 0;
        while found != UNDEFINED && is_complete.contains(&false) {
            let statuses = Status(fresh.as_mut_ptr().cast());
            // SAFETY: the vectors have an item for each request.
            let code = self.call(|count, handles, _| unsafe {
                Testsome(count, handles, &raw mut found, positions.as_mut_ptr(), statuses)
            });
            if code != SUCCESS {
                result = code;
                // SAFETY: the output is writable.
                if host::output(|class| unsafe { Error_class(code, class) }) != Some(in_status) {
                    break;
                }
            }
            let kept = self.statuses();
            for (number, &position) in positions.iter().take(found.max(0) as usize).enumerate() {
                if !std::mem::replace(&mut is_complete[position as usize], true) {
                    // SAFETY: both are items of their vectors.
                    unsafe { kept.at(position as usize).copy_from(statuses.at(number)) };
                }
            }
            if found == 0 {
                serve_while_host_works();
            } else {
                fresh.fill(Storage::default());
            }
        }
        result
    }

    /// Puts each status that [`test_all`](Self::test_all) or [`wait_all`](Self::wait_all) gave in its request's place.
    ///
    /// # Safety
    ///
    /// `statuses` is ignored, or has an item for each request of the whole array.
    pub unsafe fn copy_statuses(&mut self, statuses: Status) {
        let own = self.statuses();
        for (position, &index) in self.indices.iter().enumerate() {
            // SAFETY: both are items of their arrays.
            unsafe { statuses.at(index).copy_from(own.at(position)) };
        }
    }

    /// Has the host work on them, and completes none. A generalized request may move only when it is asked about.
    pub fn nudge(&self) {
        let is_complete = |&index: &usize| {
            // SAFETY: the handle is the program's, and the flag is writable.
            host::output(|flag| unsafe { Request_get_status(self.array.get(index), flag, Status::ignore()) }) != Some(0)
        };
        self.indices.iter().all(is_complete);
    }
}
