//! The calls that complete any one of an array's requests, or some.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::array::{Array, Census, Failures, HostPart};
use super::single::{Found, serve_while_host_works, until_host_is_done};
use super::{Receives, Requests, deferred};
use crate::mpi::abi::{Handle, SUCCESS, UNDEFINED};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::status::Status;
use crate::mpi::{host, job};

host::functions! {
    Waitany(count: c_int, requests: *mut Handle, index: *mut c_int, status: Status);
    Testany(count: c_int, requests: *mut Handle, index: *mut c_int, flag: *mut c_int, status: Status);
    Request_get_status_any(count: c_int, requests: *mut Handle, index: *mut c_int, flag: *mut c_int, status: Status);
    Waitsome(count: c_int, requests: *mut Handle, found: *mut c_int, indices: *mut c_int, statuses: Status);
    Testsome(count: c_int, requests: *mut Handle, found: *mut c_int, indices: *mut c_int, statuses: Status);
    Request_get_status_some(
        count: c_int, requests: *mut Handle, found: *mut c_int, indices: *mut c_int, statuses: Status,
    );
}

pub fn entries() -> Vec<Entry> {
    entries![
        Waitany => wait_any,
        Testany => test_any::<true>,
        Request_get_status_any => test_any::<false>,
        Waitsome => wait_some,
        Testsome => test_some::<true>,
        Request_get_status_some => test_some::<false>,
    ]
}

/// Where the `any` and `some` calls put the requests that they find complete.
struct Completions {
    /// One for `any`, whose failure is its result.
    is_single: bool,
    indices: *mut c_int,
    statuses: Status,
    count: usize,
    failures: Failures,
    host_code: c_int,
    /// Whether the latest look met a request that is not complete.
    has_active: bool,
}

impl Completions {
    /// # Safety
    ///
    /// While it lives, `indices` is writable, and so is `statuses` unless it is ignored: one item if `is_single`, and
    /// otherwise one for each request.
    unsafe fn new(is_single: bool, indices: *mut c_int, statuses: Status) -> Self {
        let failures = Failures::default();
        Self { is_single, indices, statuses, count: 0, failures, host_code: SUCCESS, has_active: false }
    }

    fn is_full(&self) -> bool {
        self.is_single && self.count > 0
    }

    fn is_over(&self) -> bool {
        self.count > 0 || !self.has_active || self.host_code != SUCCESS
    }

    /// Notes the request at `index`, and gives the place for its status.
    fn push(&mut self, index: usize) -> Status {
        // SAFETY: no request is noted twice, and a single one is noted only once.
        unsafe { self.indices.add(self.count).write(index as c_int) };
        self.count += 1;
        self.statuses.at(self.count - 1)
    }

    /// Takes Hawser's complete requests.
    fn take_ours(&mut self, array: Array, requests: &mut Requests, blocks: bool) {
        for index in 0..array.len {
            match requests.look_up(array.get(index)) {
                Found::Complete(id) => {
                    let status = self.push(index);
                    // SAFETY: `push` gives a place that `new` was promised.
                    unsafe {
                        let result = array.report(requests, id, index, status);
                        if !self.is_single || result.is_err() {
                            self.failures.note(status, result);
                        }
                    }
                    if self.is_single {
                        break;
                    }
                }
                Found::Pending(id) => {
                    self.has_active = true;
                    if blocks && requests[id].receives == Receives::FromAny {
                        requests.await_any_source();
                    }
                }
                Found::Hosts | Found::Idle => {}
            }
        }
    }

    /// Takes the host's complete requests.
    fn take_hosts(&mut self, part: &mut HostPart) {
        let (retires, mut found, mut positions) = (part.array.retires, 0, vec![UNDEFINED; part.indices.len()]);
        // SAFETY: the vectors have an item for each request.
        self.host_code = part.call(|count, handles, statuses| unsafe {
            if self.is_single {
                let test = if retires { Testany } else { Request_get_status_any };
                let code = test(count, handles, positions.as_mut_ptr(), &raw mut found, statuses);
                found = if positions[0] != UNDEFINED {
                    1
                } else if found != 0 {
                    UNDEFINED
                } else {
                    0
                };
                code
            } else {
                let test = if retires { Testsome } else { Request_get_status_some };
                test(count, handles, &raw mut found, positions.as_mut_ptr(), statuses)
            }
        });
        self.has_active |= found != UNDEFINED;
        let statuses = part.statuses();
        for (number, &position) in positions.iter().take(found.max(0) as usize).enumerate() {
            // SAFETY: `push` gives a place that `new` was promised, and the host has filled the other.
            unsafe { self.push(part.indices[position as usize]).copy_from(statuses.at(number)) };
        }
    }

    /// One look at a mixed array. The host goes first every other time, so that neither side starves the other.
    fn take_both(&mut self, part: &mut HostPart) {
        static IS_HOSTS_TURN: AtomicBool = AtomicBool::new(false);
        let (array, is_hosts_turn) = (part.array, IS_HOSTS_TURN.load(Relaxed));
        IS_HOSTS_TURN.store(!is_hosts_turn, Relaxed);
        serve_while_host_works();
        self.has_active = false;
        if is_hosts_turn {
            self.take_hosts(part);
        }
        if !self.is_full() {
            job::get().domain.with(|access| self.take_ours(array, access.sink(), false));
        }
        if !is_hosts_turn && !self.is_full() {
            self.take_hosts(part);
        }
    }

    /// Looks once, or if `blocks` until something is found. False if the array is the host's alone.
    #[inline(never)]
    fn gather(&mut self, array: Array, blocks: bool) -> bool {
        let mut census = None;
        let ready = |access: &mut job::Access<'_>| {
            let requests = access.sink();
            if census.get_or_insert_with(|| array.census(requests)).has_hosts {
                return Some(());
            }
            if blocks {
                array.end_stranded(requests, true);
            }
            self.has_active = false;
            self.take_ours(array, requests, blocks);
            self.is_over().then_some(())
        };
        if blocks {
            deferred::wait(ready);
        } else {
            deferred::poll(ready);
        }
        let Some(Census { has_hosts: true, has_ours, .. }) = census else { return true };
        if has_ours {
            let mut part = HostPart::of(array);
            self.take_both(&mut part);
            while blocks && !self.is_over() {
                self.take_both(&mut part);
            }
        }
        has_ours
    }

    /// Ends an `any` call.
    fn end_single(self, call: &str) -> c_int {
        if self.count == 0 {
            // SAFETY: `new` was promised both places.
            unsafe {
                self.indices.write(UNDEFINED);
                if !self.has_active {
                    self.statuses.set_empty();
                }
            }
        }
        self.failures.0.first().map_or(self.host_code, |(_, failure)| failure.raise(call))
    }

    /// The count that a `some` call gives.
    fn outcount(&self) -> c_int {
        if self.count == 0 && !self.has_active { UNDEFINED } else { self.count as c_int }
    }
}

unsafe extern "C-unwind" fn wait_any(count: c_int, handles: *mut Handle, index: *mut c_int, status: Status) -> c_int {
    // SAFETY: the standard gives the array `count` items, and lets the call write them and both outputs.
    unsafe {
        let wait = || Waitany(count, handles, index, status);
        let Some(array) = Array::new(count, handles, true).filter(|_| !index.is_null()) else { return wait() };
        let mut completions = Completions::new(true, index, status);
        if completions.gather(array, true) {
            completions.end_single("MPI_Waitany")
        } else {
            until_host_is_done(|flag| Testany(count, handles, index, flag, status), wait)
        }
    }
}

unsafe extern "C-unwind" fn test_any<const RETIRES: bool>(
    count: c_int,
    handles: *mut Handle,
    index: *mut c_int,
    flag: *mut c_int,
    status: Status,
) -> c_int {
    let forward = if RETIRES { Testany } else { Request_get_status_any };
    // SAFETY: the standard gives the array `count` items, and lets the call write them and the three outputs.
    unsafe {
        if let Some(array) = Array::new(count, handles, RETIRES).filter(|_| !index.is_null() && !flag.is_null()) {
            if array.is_test_vain() {
                index.write(UNDEFINED);
                flag.write(0);
                return SUCCESS;
            }
            let mut completions = Completions::new(true, index, status);
            if completions.gather(array, false) {
                flag.write(completions.is_over().into());
                return completions.end_single("MPI_Testany");
            }
            serve_while_host_works();
        }
        forward(count, handles, index, flag, status)
    }
}

unsafe extern "C-unwind" fn wait_some(
    count: c_int,
    handles: *mut Handle,
    found: *mut c_int,
    indices: *mut c_int,
    statuses: Status,
) -> c_int {
    // SAFETY: the standard gives the three arrays `count` items, and lets the call write them and `found`.
    unsafe {
        let wait = || Waitsome(count, handles, found, indices, statuses);
        let array = Array::new(count, handles, true).filter(|_| !found.is_null() && !indices.is_null());
        let Some(array) = array else { return wait() };
        let mut completions = Completions::new(false, indices, statuses);
        if completions.gather(array, true) {
            found.write(completions.outcount());
            return completions.failures.raise("MPI_Waitsome", completions.host_code);
        }
        let test = |is_done: *mut c_int| {
            let code = Testsome(count, handles, found, indices, statuses);
            is_done.write(found.read());
            code
        };
        until_host_is_done(test, wait)
    }
}

unsafe extern "C-unwind" fn test_some<const RETIRES: bool>(
    count: c_int,
    handles: *mut Handle,
    found: *mut c_int,
    indices: *mut c_int,
    statuses: Status,
) -> c_int {
    let forward = if RETIRES { Testsome } else { Request_get_status_some };
    // SAFETY: the standard gives the three arrays `count` items, and lets the call write them and `found`.
    unsafe {
        if let Some(array) = Array::new(count, handles, RETIRES).filter(|_| !found.is_null() && !indices.is_null()) {
            if array.is_test_vain() {
                found.write(0);
                return SUCCESS;
            }
            let mut completions = Completions::new(false, indices, statuses);
            if completions.gather(array, false) {
                found.write(completions.outcount());
                return completions.failures.raise("MPI_Testsome", completions.host_code);
            }
            serve_while_host_works();
        }
        forward(count, handles, found, indices, statuses)
    }
}
