//! The calls that complete all the requests of an array.

use std::ffi::c_int;

use super::array::{Array, Census, HostPart};
use super::single::{Found, serve_while_host_works};
use super::{Requests, State, deferred};
use crate::mpi::abi::{self, Family, Handle, SUCCESS};
use crate::mpi::diagnosis::InHost;
use crate::mpi::entry::{Entry, entries};
use crate::mpi::status::Status;
use crate::mpi::{host, job};

host::functions! {
    Waitall(count: c_int, requests: *mut Handle, statuses: Status);
    Testall(count: c_int, requests: *mut Handle, flag: *mut c_int, statuses: Status);
    Request_get_status_all(count: c_int, requests: *mut Handle, flag: *mut c_int, statuses: Status);
}

pub fn entries() -> Vec<Entry> {
    entries![Waitall => wait_all, Testall => test_all::<true>, Request_get_status_all => test_all::<false>]
}

impl Requests {
    /// Finishes the requests from `start` on that have succeeded and need only to be freed. Gives the first other.
    ///
    /// # Safety
    ///
    /// The array's handles are writable.
    #[inline(never)]
    unsafe fn finish_plain(&mut self, array: Array, start: usize) -> usize {
        let abi = abi::get();
        for index in start..array.len {
            let handle = array.get(index);
            if handle != self.sent {
                let Some(id) = self.find(handle) else { return index };
                let request = &self[id];
                if request.state != State::Active
                    || request.pending > 0
                    || request.error.is_some()
                    || request.details.is_some()
                {
                    return index;
                }
                self.release(id);
            }
            // SAFETY: the index is within the array.
            unsafe { abi.write(array.handles, index, abi.request_null) };
        }
        array.len
    }
}

/// Finishes requests in order while they are Hawser's and succeed. Anything else goes the general way.
unsafe extern "C-unwind" fn wait_all(count: c_int, handles: *mut Handle, statuses: Status) -> c_int {
    // SAFETY: the standard gives both arrays `count` items, and lets the call write them.
    unsafe {
        let Some(array) = Array::new(count, handles, true) else { return Waitall(count, handles, statuses) };
        let mut next = 0;
        let mut stuck_at = None;
        let mut is_all_ours = false;
        deferred::wait(|access| {
            let requests = access.sink();
            if !statuses.is_wanted() {
                next = requests.finish_plain(array, next);
            }
            while next < array.len {
                match requests.look_up(array.get(next)) {
                    Found::Complete(id) if requests[id].error.is_none() => {
                        let status = statuses.at(next);
                        drop(requests.finish(id, handles, next, status));
                        status.set_error(SUCCESS);
                    }
                    Found::Idle => statuses.at(next).set_empty(),
                    Found::Pending(id) => {
                        requests.end_if_stranded(id);
                        // The rest is looked through only once there is nothing better to do.
                        if stuck_at.replace(next) == Some(next) && !is_all_ours {
                            if array.skip(next).census(requests).has_hosts {
                                break;
                            }
                            is_all_ours = true;
                        }
                        return requests.may_have_failures().then_some(());
                    }
                    Found::Complete(_) | Found::Hosts => break,
                }
                next += 1;
            }
            Some(())
        });
        if next == array.len { SUCCESS } else { wait_all_mixed(array.skip(next), statuses.at(next)) }
    }
}

/// # Safety
///
/// `statuses` is ignored, or has an item for each request.
#[inline(never)]
unsafe fn wait_all_mixed(array: Array, statuses: Status) -> c_int {
    let job = job::get();
    let census = job.domain.with(|access| array.census(access.sink()));
    let count = array.len as c_int;
    let _in_host = census.has_hosts.then(InHost::enter);
    // SAFETY: the arrays have that many items.
    unsafe {
        if !census.has_ours && !serve_while_host_works() {
            return Waitall(count, array.handles, statuses);
        }
        let mut part = HostPart::of(array);
        let host_code = part.wait_all();
        let failures = deferred::wait(|access| {
            array.end_stranded(access.sink(), false);
            let census = array.census(access.sink());
            // Open MPI returns at the first failure, and its programs may count on that.
            let is_over = census.has_all_ended() || (census.has_failed && abi::get().family == Family::OpenMpi);
            is_over.then(|| array.report_all(access.sink(), statuses))
        });
        part.copy_statuses(statuses);
        failures.raise("MPI_Waitall", host_code)
    }
}

unsafe extern "C-unwind" fn test_all<const RETIRES: bool>(
    count: c_int,
    handles: *mut Handle,
    flag: *mut c_int,
    statuses: Status,
) -> c_int {
    let forward = if RETIRES { Testall } else { Request_get_status_all };
    // SAFETY: the standard gives both arrays `count` items, and lets the call write them and the flag.
    unsafe {
        let array = Array::new(count, handles, RETIRES).filter(|_| !flag.is_null());
        if array.is_some_and(Array::is_test_vain) {
            flag.write(0);
            return SUCCESS;
        }
        let code = array.and_then(|array| test_array(array, flag, statuses));
        code.unwrap_or_else(|| forward(count, handles, flag, statuses))
    }
}

/// `None` if the array is the host's alone.
///
/// # Safety
///
/// `flag` is writable, and `statuses` is ignored or has an item for each request.
#[inline(never)]
unsafe fn test_array(array: Array, flag: *mut c_int, statuses: Status) -> Option<c_int> {
    let job = job::get();
    let mut census = Census::default();
    deferred::poll(|access| {
        census = array.census(access.sink());
        (census.has_ours && census.has_all_ended()).then_some(())
    });
    if !census.has_ours {
        return None;
    }
    let mut part = census.has_hosts.then(|| {
        serve_while_host_works();
        HostPart::of(array)
    });
    // Nothing may complete unless all do, so the host is asked last.
    let host_code = match &mut part {
        Some(part) if census.has_all_ended() => part.test_all(),
        Some(part) => {
            part.nudge();
            None
        }
        None => census.has_all_ended().then_some(SUCCESS),
    };
    // SAFETY: the caller vouches for the flag and the statuses.
    unsafe {
        flag.write((host_code.is_some() && !census.has_pending).into());
        let Some(host_code) = host_code else { return Some(SUCCESS) };
        let failures = job.domain.with(|access| array.report_all(access.sink(), statuses));
        part.iter_mut().for_each(|part| part.copy_statuses(statuses));
        Some(failures.raise("MPI_Testall", host_code))
    }
}
