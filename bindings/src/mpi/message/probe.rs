//! Probes, and the receives of the messages that they match.

use std::ffi::{c_int, c_void};
use std::ptr;

use hawser_transport::Error;
use hawser_transport::raw::Sink;

use super::Source;
use crate::mpi::abi::{self, Class, Handle, RawHandle, SUCCESS};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::host::{self, counted};
use crate::mpi::job::{self, Access};
use crate::mpi::request::{self, Details, Failure, Receives, State};
use crate::mpi::status::{Origin, Status};
use crate::mpi::{communicator, datatype, error};

host::functions! {
    Probe(rank: c_int, tag: c_int, comm: Handle, status: Status);
    Mprobe(rank: c_int, tag: c_int, comm: Handle, message: *mut Handle, status: Status);
    Improbe(rank: c_int, tag: c_int, comm: Handle, flag: *mut c_int, message: *mut Handle, status: Status);
}

pub fn entries() -> Vec<Entry> {
    entries![
        Probe => probe,
        Iprobe => iprobe,
        Mprobe => mprobe,
        Improbe => improbe,
        Mrecv => mrecv::<c_int, true>,
        Mrecv_c => mrecv::<i64, true>,
        Imrecv => mrecv::<c_int, false>,
        Imrecv_c => mrecv::<i64, false>,
    ]
}

/// One call's search for a message.
#[derive(Clone, Copy)]
struct Search {
    comm: Handle,
    from: Source,
    status: Status,
    /// Where a matched probe puts its message, and otherwise null.
    message: *mut Handle,
}

impl Search {
    /// `None` if the call is the host's, as is any for `MPI_PROC_NULL`.
    ///
    /// # Safety
    ///
    /// These are the arguments of the call that the thread is in.
    #[inline(always)]
    unsafe fn new(rank: c_int, tag: c_int, comm: RawHandle, message: *mut Handle, status: Status) -> Option<Self> {
        let comm = comm.get();
        // SAFETY: the thread is in a call on it.
        Some(Self { comm, from: unsafe { Source::find(comm, rank, tag) }??, status, message })
    }

    /// Looks among the messages that have arrived, and writes the call's outputs if one matches.
    #[inline(always)]
    fn look(self, access: &mut Access<'_>) -> Option<Result<(), Error>> {
        // Copying a pattern that was just built stalls the processor, and a loop mostly probes for the same.
        if access.sink().probed != Some(self.from.pattern) {
            access.sink().probed = Some(self.from.pattern);
        }
        if access.has_nothing_for(job::get().endpoint, self.from.pattern) && !access.sink().has_lost_peers() {
            return None;
        }
        self.search(access)
    }

    #[inline(never)]
    fn search(self, access: &mut Access<'_>) -> Option<Result<(), Error>> {
        let found = if self.message.is_null() {
            access.peek(job::get().endpoint, self.from.pattern)
        } else {
            self.claim(access)
        };
        match found {
            Ok(Some(found)) => {
                // SAFETY: `new` was promised the call's status.
                unsafe { self.status.set(Origin(found.label.tag.unwrap_or(0)), found.message_len, false) };
                Some(Ok(()))
            }
            Ok(None) if self.from.receives == Receives::FromAny => access.sink().lost_member(self.comm).map(Err),
            Ok(None) => None,
            Err(error) => Some(Err(error)),
        }
    }

    #[inline(never)]
    fn claim(self, access: &mut Access<'_>) -> Result<Option<hawser_transport::Status>, Error> {
        let Some((found, claim)) = access.claim(job::get().endpoint, self.from.pattern)? else { return Ok(None) };
        let requests = access.sink();
        let id = requests.take(self.comm, 0, Receives::Nothing);
        requests[id].state = State::Message;
        requests[id].details = Some(Box::new(Details::Claimed(claim)));
        // SAFETY: `new` was promised the call's message, and it is not null.
        unsafe { abi::get().write(self.message, 0, requests[id].handle()) };
        Ok(Some(found))
    }

    /// The short path of a blocking probe, which leaves the message in its ring. False if nothing has happened.
    #[inline(always)]
    fn try_peek(self) -> bool {
        let job = job::get();
        job.tick();
        let Some(found) = job.domain.try_peek(job.endpoint, self.from.pattern) else { return false };
        // SAFETY: `new` was promised the call's status.
        unsafe { self.status.set(Origin(found.label.tag.unwrap_or(0)), found.message_len, false) };
        true
    }

    #[inline(never)]
    fn wait(self, call: &str) -> c_int {
        let result = job::get().wait(|access| {
            let found = self.look(access);
            if found.is_none() && self.from.receives == Receives::FromAny {
                access.sink().await_any_source();
            }
            found
        });
        result.map_or_else(|error| Failure::new(self.comm, &error).raise(call), |()| SUCCESS)
    }

    /// # Safety
    ///
    /// `flag` is writable.
    #[inline(always)]
    unsafe fn test(self, flag: *mut c_int, call: &str) -> c_int {
        let job = job::get();
        let result = job.domain.poll_all(
            #[inline(always)]
            |access| self.look(access),
        );
        // SAFETY: `test` is promised a writable flag.
        unsafe { flag.write(matches!(result, Some(Ok(()))).into()) };
        match result {
            Some(Ok(())) => SUCCESS,
            Some(Err(error)) if !request::has_finalized(&error) => Failure::new(self.comm, &error).raise(call),
            _ => {
                job.tick();
                SUCCESS
            }
        }
    }
}

/// The short path of a probe that does not block: true if it finds nothing, and a pass would change nothing.
///
/// # Safety
///
/// The thread is in a call on `comm`.
#[inline(always)]
unsafe fn is_vain(rank: c_int, tag: c_int, comm: RawHandle) -> bool {
    // SAFETY: a communicator is not freed during a call on it.
    let Some(comm) = (unsafe { communicator::find_cached(comm.get()) }) else { return false };
    let Some(from) = Source::member(comm, rank, tag) else { return false };
    let job = job::get();
    job.is_poll_vain(
        #[inline(always)]
        |short| short.has_nothing_for(job.endpoint, from.pattern) && !short.sink().has_lost_peers(),
    )
}

unsafe extern "C-unwind" fn probe(rank: c_int, tag: c_int, comm: RawHandle, status: Status) -> c_int {
    // SAFETY: the standard makes the status writable, and keeps the communicator alive during the call.
    unsafe {
        match Search::new(rank, tag, comm, ptr::null_mut(), status) {
            Some(search) if search.try_peek() => SUCCESS,
            Some(search) => search.wait("MPI_Probe"),
            None => {
                let _in_host = job::get().enter_host();
                Probe(rank, tag, comm.get(), status)
            }
        }
    }
}

unsafe extern "C-unwind" fn iprobe(
    rank: c_int,
    tag: c_int,
    comm: RawHandle,
    flag: *mut c_int,
    status: Status,
) -> c_int {
    // SAFETY: these are the arguments of the call, and the flag is written only if it is not null.
    unsafe {
        if !flag.is_null() && is_vain(rank, tag, comm) {
            flag.write(0);
            return SUCCESS;
        }
        iprobe_with_pass(rank, tag, comm, flag, status)
    }
}

/// # Safety
///
/// These are the arguments of `MPI_Iprobe`.
#[inline(never)]
unsafe fn iprobe_with_pass(rank: c_int, tag: c_int, comm: RawHandle, flag: *mut c_int, status: Status) -> c_int {
    // SAFETY: these are the arguments of the call, and the host refuses a null address.
    unsafe {
        match Search::new(rank, tag, comm, ptr::null_mut(), status).filter(|_| !flag.is_null()) {
            Some(search) => search.test(flag, "MPI_Iprobe"),
            None => host::Iprobe(rank, tag, comm.get(), flag, status.0.cast()),
        }
    }
}

unsafe extern "C-unwind" fn mprobe(
    rank: c_int,
    tag: c_int,
    comm: RawHandle,
    message: *mut Handle,
    status: Status,
) -> c_int {
    // SAFETY: these are the arguments of the call, and the host refuses a null address.
    unsafe {
        match Search::new(rank, tag, comm, message, status).filter(|_| !message.is_null()) {
            Some(search) => search.wait("MPI_Mprobe"),
            None => {
                let _in_host = job::get().enter_host();
                Mprobe(rank, tag, comm.get(), message, status)
            }
        }
    }
}

unsafe extern "C-unwind" fn improbe(
    rank: c_int,
    tag: c_int,
    comm: RawHandle,
    flag: *mut c_int,
    message: *mut Handle,
    status: Status,
) -> c_int {
    // SAFETY: these are the arguments of the call, and the host refuses a null address.
    unsafe {
        match Search::new(rank, tag, comm, message, status).filter(|_| !flag.is_null() && !message.is_null()) {
            Some(search) => {
                abi::get().write(message, 0, abi::get().message_null);
                if is_vain(rank, tag, comm) {
                    flag.write(0);
                    return SUCCESS;
                }
                search.test(flag, "MPI_Improbe")
            }
            None => Improbe(rank, tag, comm.get(), flag, message, status),
        }
    }
}

unsafe extern "C-unwind" fn mrecv<C: Into<i64>, const BLOCKS: bool>(
    address: *mut c_void,
    count: C,
    datatype: RawHandle,
    message: *mut Handle,
    output: *mut c_void,
) -> c_int {
    type Signature = unsafe extern "C-unwind" fn(*mut c_void, i64, Handle, *mut Handle, *mut c_void) -> c_int;
    let (count, datatype) = (count.into(), datatype.get());
    // SAFETY: these are the arguments of the call, and that is the signature of the host's.
    unsafe {
        receive_matched(address, count, datatype, message, BLOCKS, output).unwrap_or_else(|| {
            let call = if BLOCKS { counted!(Mrecv) } else { counted!(Imrecv) };
            std::mem::transmute::<*const (), Signature>(call.address(&[count]))(
                address, count, datatype, message, output,
            )
        })
    }
}

/// The message's own request becomes that of the receive. `None` if the message is the host's.
///
/// # Safety
///
/// These are the arguments of the call. `output` is its status if it `blocks`, and otherwise its request.
unsafe fn receive_matched(
    address: *mut c_void,
    count: i64,
    datatype: Handle,
    message: *mut Handle,
    blocks: bool,
    output: *mut c_void,
) -> Option<c_int> {
    let (abi, job) = (abi::get(), job::get());
    // SAFETY: it is not null.
    let handle = (!message.is_null()).then(|| unsafe { abi.read(message, 0) })?;
    let (id, comm, state) = job.domain.with(|access| {
        let requests = access.sink();
        requests.find(handle).map(|id| (id, requests[id].comm, requests[id].state))
    })?;
    // SAFETY: the standard leaves the memory to MPI until the receive is complete.
    let buffer = match unsafe { datatype::buffer(address, count, datatype) } {
        _ if state != State::Message => Err(Class::Request),
        _ if !blocks && output.is_null() => Err(Class::Argument),
        Some(buffer) => Ok(buffer),
        None if count < 0 => Err(Class::Count),
        None if address.is_null() && datatype::contiguous(datatype, count).is_some() => Err(Class::Buffer),
        None => Err(Class::Type),
    };
    let buffer = match buffer {
        Ok(buffer) => buffer,
        Err(class) => return Some(error::raise_class(comm, class)),
    };
    job.domain.with(|access| {
        let request = &mut access.sink()[id];
        request.activate(comm, 1, Receives::FromOne);
        if let Some(Details::Claimed(claim)) = request.details.take().map(|details| *details)
            && let Err(error) = access.receive_claimed(claim, buffer, id)
        {
            access.sink().received(id, None, Err(error), true);
        }
    });
    // SAFETY: the standard lets the call write its message, and its status or request.
    unsafe {
        abi.write(message, 0, abi.message_null);
        if blocks {
            return Some(request::complete(id, Status(output.cast()), "MPI_Mrecv"));
        }
        abi.write(output.cast(), 0, handle);
    }
    Some(SUCCESS)
}
