//! Persistent sends and receives.

use std::ffi::c_int;

use super::send::{self, BUFFERED, Mode, READY, STANDARD, SYNCHRONOUS};
use super::{Destination, Message, Source, buffered, entry, receive};
use crate::mpi::abi::{self, Class, Handle, SUCCESS};
use crate::mpi::datatype::Data;
use crate::mpi::entry::{Entry, entries};
use crate::mpi::host::{self, Counted, counted};
use crate::mpi::job::{self, Access};
use crate::mpi::request::{Details, Receives, RequestId, State};
use crate::mpi::status::Origin;
use crate::mpi::{collective, error, progress};

host::functions! {
    Start(request: *mut Handle);
    Startall(count: c_int, requests: *mut Handle);
}

pub fn entries() -> Vec<Entry> {
    entries![
        Send_init => send_init::<c_int, STANDARD>,
        Send_init_c => send_init::<i64, STANDARD>,
        Bsend_init => send_init::<c_int, BUFFERED>,
        Bsend_init_c => send_init::<i64, BUFFERED>,
        Rsend_init => send_init::<c_int, READY>,
        Rsend_init_c => send_init::<i64, READY>,
        Ssend_init => send_init::<c_int, SYNCHRONOUS>,
        Ssend_init_c => send_init::<i64, SYNCHRONOUS>,
        Recv_init => recv_init::<c_int>,
        Recv_init_c => recv_init::<i64>,
        Start => start,
        Startall => start_all,
    ]
}

/// What each start of a persistent request does. It needs neither the communicator nor the datatype to be alive.
pub struct Persistent {
    operation: Operation,
    data: Data,
}

#[derive(Clone, Copy)]
enum Operation {
    Send(Option<Destination>, Mode),
    Receive(Option<Source>),
}

impl Message {
    /// Makes an inactive request, or if there is no `operation`, has the host's `call` make one.
    ///
    /// # Safety
    ///
    /// `request` is null or writable.
    unsafe fn persist(&self, operation: Option<Operation>, call: &Counted, request: *mut Handle) -> c_int {
        let data = || Data::new(self.address, self.count, self.datatype);
        let persistent = operation.and_then(|operation| Some(Persistent { operation, data: data()? }));
        let Some(persistent) = persistent.filter(|_| !request.is_null()) else {
            // SAFETY: the call takes a message and a request.
            return unsafe { self.forward(call, request.cast()) };
        };
        let handle = job::get().domain.with(|access| {
            let requests = access.sink();
            let id = requests.take(self.comm, 0, Receives::Nothing);
            requests[id].state = State::Inactive;
            requests[id].details = Some(Box::new(Details::Persistent(persistent)));
            requests[id].handle()
        });
        // SAFETY: it is not null.
        unsafe { abi::get().write(request, 0, handle) };
        SUCCESS
    }
}

entry! {
    fn send_init<const MODE: u8>(message, request: *mut Handle) {
        let call = send_init_of_host(MODE);
        // SAFETY: the standard lets the call write the request.
        unsafe { message.persist(message.destination().map(|to| Operation::Send(to, MODE)), call, request) }
    }
}

fn send_init_of_host(mode: Mode) -> &'static Counted {
    [counted!(Send_init), counted!(Bsend_init), counted!(Rsend_init), counted!(Ssend_init)][usize::from(mode)]
}

entry! {
    fn recv_init(message, request: *mut Handle) {
        // SAFETY: the standard lets the call write the request.
        unsafe { message.persist(message.source().map(Operation::Receive), counted!(Recv_init), request) }
    }
}

#[inline(always)]
fn start_ours(access: &mut Access<'_>, id: RequestId) -> Result<(), Class> {
    let request = &mut access.sink()[id];
    let (State::Inactive, Some(Details::Persistent(persistent))) = (request.state, request.details.as_deref()) else {
        return collective::restart(access, id);
    };
    // SAFETY: the standard leaves the memory to MPI until the request is complete.
    let (comm, buffer) = (request.comm, unsafe { persistent.data.buffer() });
    match persistent.operation {
        Operation::Send(Some(_), BUFFERED) if !buffered::has_room_for(comm, buffer.len()) => return Err(Class::Buffer),
        Operation::Send(to, mode) => {
            request.activate(comm, 0, Receives::Nothing);
            if let Some(to) = to {
                send::start(access, comm, to, buffer, mode, |_| id);
            }
        }
        Operation::Receive(Some(from)) => {
            request.activate(comm, 1, from.receives);
            receive::post(access, id, from, buffer);
        }
        Operation::Receive(None) => {
            request.activate(comm, 0, Receives::Nothing);
            request.origin = Origin::nowhere();
        }
    }
    Ok(())
}

unsafe extern "C-unwind" fn start(request: *mut Handle) -> c_int {
    // SAFETY: one request is an array of one, and the host refuses a null address.
    unsafe { if request.is_null() { Start(request) } else { start_all(1, request) } }
}

unsafe extern "C-unwind" fn start_all(count: c_int, handles: *mut Handle) -> c_int {
    if count <= 0 || handles.is_null() {
        // SAFETY: the host reads nothing of an empty array, and refuses a null or negative one.
        return unsafe { Startall(count, handles) };
    }
    let abi = abi::get();
    for index in 0..count as usize {
        // SAFETY: the standard gives the array `count` items.
        let handle = unsafe { abi.read(handles, index) };
        let ours = job::get().domain.with(|access| {
            let id = access.sink().find(handle)?;
            Some(start_ours(access, id).map_err(|class| (access.sink()[id].comm, class)))
        });
        let code = match ours {
            Some(Ok(())) => SUCCESS,
            Some(Err((comm, Class::Buffer))) => error::raise_class(comm, Class::Buffer),
            Some(Err((_, class))) => error::raise_class(abi.comm_world, class),
            None => {
                progress::note_host_work();
                // SAFETY: it is an item of the program's array.
                unsafe { Start(handles.byte_add(index * abi.handle_size())) }
            }
        };
        if code != SUCCESS {
            return code;
        }
    }
    SUCCESS
}
