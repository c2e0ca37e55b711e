//! The calls on one request.

use std::ffi::c_int;

use hawser_transport::Error;
use hawser_transport::raw::Sink;

use super::array::Array;
use super::{Failure, Receives, Request, RequestId, Requests, State, deferred};
use crate::mpi::abi::{self, Class, Family, Handle, SUCCESS};
use crate::mpi::diagnosis::InHost;
use crate::mpi::entry::{Entry, entries};
use crate::mpi::job::{self, Access};
use crate::mpi::status::Status;
use crate::mpi::{error, host, progress};

host::functions! {
    Wait(request: *mut Handle, status: Status);
    Test(request: *mut Handle, flag: *mut c_int, status: Status);
    Request_get_status(request: Handle, flag: *mut c_int, status: Status);
    Request_free(request: *mut Handle);
    Cancel(request: *mut Handle);
    Comm_disconnect(comm: *mut Handle);
}

pub fn entries() -> Vec<Entry> {
    entries![
        Wait => wait,
        Test => test,
        Request_get_status => get_status,
        Request_free => free,
        Cancel => cancel,
        Comm_disconnect => disconnect,
    ]
}

/// What a handle stands for at one moment.
#[derive(Clone, Copy)]
pub(super) enum Found {
    /// A null or inactive request, or one that is no longer valid.
    Idle,
    Hosts,
    Pending(RequestId),
    Complete(RequestId),
}

impl Requests {
    #[inline(always)]
    pub(super) fn look_up(&self, handle: Handle) -> Found {
        let Some(id) = self.find(handle) else {
            return if handle == abi::get().request_null { Found::Idle } else { Found::Hosts };
        };
        match (self[id].state, self[id].pending) {
            (State::Active | State::Shared, 0) => Found::Complete(id),
            (State::Active, _) => Found::Pending(id),
            _ => Found::Idle,
        }
    }

    /// Reports and retires a complete request, which is an item of the program's array of `handles`.
    ///
    /// # Safety
    ///
    /// That item is writable, and so is `status` unless it is ignored.
    #[inline(always)]
    pub(super) unsafe fn finish(
        &mut self,
        id: RequestId,
        handles: *mut Handle,
        index: usize,
        status: Status,
    ) -> Result<(), Box<Failure>> {
        // SAFETY: the caller vouches for both places.
        unsafe {
            let result = self[id].report(status);
            if self.retire(id) {
                abi::get().write(handles, index, abi::get().request_null);
            }
            result
        }
    }

    /// Reports and releases the request of a blocking call, if it is complete.
    ///
    /// # Safety
    ///
    /// `status` is writable, or ignored.
    #[inline(always)]
    pub unsafe fn finish_blocking(&mut self, id: RequestId, status: Status) -> Option<Result<(), Box<Failure>>> {
        if self[id].pending != 0 {
            self.end_if_stranded(id);
            return None;
        }
        // SAFETY: this function's contract makes `status` writable unless it is ignored.
        let result = unsafe { self[id].report(status) };
        self.release(id);
        Some(result)
    }
}

/// Waits for the request of the blocking call `call`, and gives that call's result.
///
/// # Safety
///
/// `status` is writable, or ignored.
#[inline(never)]
pub unsafe fn complete(id: RequestId, status: Status, call: &str) -> c_int {
    let result = job::get().wait(
        #[inline(always)]
        // SAFETY: `status` stays writable for the whole wait, as the blocking call has not returned.
        |access| unsafe { access.sink().finish_blocking(id, status) },
    );
    result.map_or_else(|failure| failure.raise(call), |()| SUCCESS)
}

/// How a look at one request has ended.
enum Ended {
    Ours(Result<(), Box<Failure>>),
    /// The request is the host's, or null.
    NotOurs,
}

/// Finishes the request at `request` if it is complete.
///
/// # Safety
///
/// `request` is writable, and so is `status` unless it is ignored.
#[inline(always)]
unsafe fn try_finish(access: &mut Access<'_>, request: *mut Handle, status: Status, blocks: bool) -> Option<Ended> {
    let requests = access.sink();
    // SAFETY: the caller vouches for both places.
    unsafe {
        match requests.look_up(abi::get().read(request, 0)) {
            Found::Complete(id) => Some(Ended::Ours(requests.finish(id, request, 0, status))),
            Found::Pending(id) => {
                if blocks {
                    requests.end_if_stranded(id);
                } else {
                    requests.awaited = Some(id);
                }
                None
            }
            Found::Hosts => Some(Ended::NotOurs),
            Found::Idle => {
                status.set_empty();
                Some(Ended::Ours(Ok(())))
            }
        }
    }
}

unsafe extern "C-unwind" fn wait(request: *mut Handle, status: Status) -> c_int {
    // SAFETY: the standard lets the call write both, and the host refuses a null address.
    unsafe {
        if request.is_null() {
            return Wait(request, status);
        }
        let ended = deferred::wait(
            #[inline(always)]
            |access| try_finish(access, request, status, true),
        );
        match ended {
            Ended::Ours(Ok(())) => SUCCESS,
            Ended::Ours(Err(failure)) => failure.raise("MPI_Wait"),
            Ended::NotOurs => until_host_is_done(|flag| Test(request, flag, status), || Wait(request, status)),
        }
    }
}

/// Waits for requests that are all the host's. While Hawser has some too, the two take turns, and `test` is repeated
/// until it sets its flag. Otherwise the host may block in `wait`.
pub(super) fn until_host_is_done(mut test: impl FnMut(*mut c_int) -> c_int, wait: impl FnOnce() -> c_int) -> c_int {
    let _in_host = InHost::enter();
    while serve_while_host_works() {
        let mut is_done = 0;
        let code = test(&raw mut is_done);
        if is_done != 0 || code != SUCCESS {
            return code;
        }
    }
    wait()
}

/// Makes a pass, for a caller that is busy with the host's requests. True if Hawser has any of its own.
pub(super) fn serve_while_host_works() -> bool {
    progress::note_host_work();
    let (mut has_requests, mut has_due_steps) = (false, false);
    job::get().domain.poll(|access| {
        has_requests = access.sink().in_use > 0;
        has_due_steps = !access.sink().due.is_empty();
        None::<()>
    });
    if has_due_steps {
        deferred::run_due_steps();
    }
    has_requests
}

unsafe extern "C-unwind" fn test(request: *mut Handle, flag: *mut c_int, status: Status) -> c_int {
    // SAFETY: one request is an array of one, and the flag is written only if it is not null.
    unsafe {
        if !flag.is_null() && Array::new(1, request, true).is_some_and(Array::is_test_vain) {
            flag.write(0);
            return SUCCESS;
        }
        test_with_pass(request, flag, status)
    }
}

/// # Safety
///
/// These are the arguments of `MPI_Test`.
#[inline(never)]
unsafe fn test_with_pass(request: *mut Handle, flag: *mut c_int, status: Status) -> c_int {
    // SAFETY: the standard lets the call write all three, and the host refuses a null address.
    unsafe {
        if request.is_null() || flag.is_null() {
            return Test(request, flag, status);
        }
        let ended = deferred::poll(|access| try_finish(access, request, status, false));
        flag.write(ended.is_some().into());
        match ended {
            None | Some(Ended::Ours(Ok(()))) => SUCCESS,
            Some(Ended::Ours(Err(failure))) => failure.raise("MPI_Test"),
            Some(Ended::NotOurs) => {
                serve_while_host_works();
                Test(request, flag, status)
            }
        }
    }
}

unsafe extern "C-unwind" fn get_status(request: abi::RawHandle, flag: *mut c_int, status: Status) -> c_int {
    let handle = request.get();
    // SAFETY: the standard lets the call write both, and the host refuses a null address.
    unsafe {
        let ended = deferred::poll(|access| match access.sink().look_up(handle) {
            _ if flag.is_null() => Some(Ended::NotOurs),
            Found::Complete(id) => Some(Ended::Ours(access.sink()[id].report(status))),
            Found::Pending(_) => None,
            Found::Hosts => Some(Ended::NotOurs),
            Found::Idle => {
                status.set_empty();
                Some(Ended::Ours(Ok(())))
            }
        });
        if let Some(Ended::NotOurs) = ended {
            serve_while_host_works();
            return Request_get_status(handle, flag, status);
        }
        flag.write(ended.is_some().into());
        match ended {
            // Open MPI leaves the error to the call that completes the request.
            Some(Ended::Ours(Err(failure))) if abi::get().family != Family::OpenMpi => {
                failure.raise("MPI_Request_get_status")
            }
            _ => SUCCESS,
        }
    }
}

/// Gives Hawser's request at `request` to `work`, which says whether it was valid. `None` if it is not Hawser's.
///
/// # Safety
///
/// `request` is null or readable.
unsafe fn with_request(request: *mut Handle, work: impl FnOnce(&mut Access<'_>, RequestId) -> bool) -> Option<c_int> {
    // SAFETY: it is not null.
    let handle = (!request.is_null()).then(|| unsafe { abi::get().read(request, 0) })?;
    let was_valid = job::get().domain.with(|access| access.sink().find(handle).map(|id| work(access, id)))?;
    Some(if was_valid { SUCCESS } else { error::raise_class(abi::get().comm_world, Class::Request) })
}

unsafe extern "C-unwind" fn free(request: *mut Handle) -> c_int {
    // They are dropped once the domain is unlocked, since that may call the host.
    let mut details = None;
    let work = |access: &mut Access<'_>, id| {
        let requests = access.sink();
        match (requests[id].state, requests[id].pending) {
            (State::Active | State::Inactive, 0) => {
                details = requests[id].details.take();
                requests.release(id);
            }
            (State::Active, _) => requests[id].state = State::Detached,
            (State::Shared, _) => {}
            _ => return false,
        }
        // SAFETY: the standard lets the call write it.
        unsafe { abi::get().write(request, 0, abi::get().request_null) };
        true
    };
    // SAFETY: the standard makes `request` readable, and a null one goes to the host to be refused.
    unsafe { with_request(request, work).unwrap_or_else(|| Request_free(request)) }
}

/// Waits until each request that `is_awaited` now no longer is.
pub fn wait_while(is_awaited: impl Fn(&Request) -> bool) {
    let mut awaited = job::get().domain.with(|access| access.sink().ids());
    deferred::wait(|access| {
        awaited.retain(|&id| is_awaited(&access.sink()[id]));
        awaited.is_empty().then_some(())
    });
}

/// Waits for the communicator's freed requests, since this call is how a program learns that they are over.
unsafe extern "C-unwind" fn disconnect(comm: *mut Handle) -> c_int {
    // SAFETY: it is not null.
    let handle = (!comm.is_null()).then(|| unsafe { abi::get().read(comm, 0) });
    let is_awaited = |request: &Request| match request.receives {
        _ if request.state != State::Detached || Some(request.comm) != handle => false,
        Receives::Nothing | Receives::ForCollective => true,
        // Open MPI does not wait, so its programs may leave a receive that nothing will match.
        Receives::FromOne | Receives::FromAny => abi::get().family != Family::OpenMpi,
        Receives::FromFinalized => false,
    };
    wait_while(is_awaited);
    // SAFETY: the host checks the address and the handle.
    unsafe { Comm_disconnect(comm) }
}

unsafe extern "C-unwind" fn cancel(request: *mut Handle) -> c_int {
    // A receive whose message has arrived is past cancelling.
    job::get().take_arrivals();
    let work = |access: &mut Access<'_>, id| {
        let key = Requests::cancel_key(&id);
        let request = &mut access.sink()[id];
        match (request.state, request.pending, request.receives) {
            (.., Receives::ForCollective) => return false,
            // Open MPI cancels no send, so its programs may count on the message.
            (State::Active, 1.., Receives::Nothing) if abi::get().family != Family::OpenMpi => {
                let destination = request.destination;
                access.cancel_send(destination, key);
            }
            (State::Active, 1.., Receives::FromOne | Receives::FromAny) => _ = access.cancel(job::get().endpoint, key),
            (State::Active, 1.., Receives::FromFinalized) => {
                request.error = Some(Box::new(Error::Canceled));
                access.sink().end_if_stranded(id);
            }
            (State::Active | State::Shared | State::Inactive, ..) => {}
            _ => return false,
        }
        true
    };
    // SAFETY: `with_request` checks for null, and otherwise the standard makes the handle readable.
    unsafe { with_request(request, work).unwrap_or_else(|| Cancel(request)) }
}
