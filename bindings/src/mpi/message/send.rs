//! Sends, in all four modes.

use std::ffi::c_int;
use std::ptr;

use hawser_transport::Completion;
use hawser_transport::limits::MAX_INJECT;
use hawser_transport::raw::{Buffer, Sink};

use super::{Destination, Message, buffered, entry, with_staging};
use crate::mpi::abi::{self, Class, Handle, SUCCESS};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::error;
use crate::mpi::host::counted;
use crate::mpi::job::{self, Access};
use crate::mpi::request::{self, Receives, RequestId, Requests};
use crate::mpi::status::Status;

/// A send's mode. It is a number so that an entry can be generic over it.
pub type Mode = u8;
pub const STANDARD: Mode = 0;
pub const BUFFERED: Mode = 1;
/// Carried as a standard send.
pub const READY: Mode = 2;
pub const SYNCHRONOUS: Mode = 3;

pub fn entries() -> Vec<Entry> {
    entries![
        Send => send::<c_int>,
        Send_c => send::<i64>,
        Isend => isend::<c_int>,
        Isend_c => isend::<i64>,
        Bsend => send_in::<c_int, BUFFERED>,
        Bsend_c => send_in::<i64, BUFFERED>,
        Rsend => send_in::<c_int, READY>,
        Rsend_c => send_in::<i64, READY>,
        Ssend => send_in::<c_int, SYNCHRONOUS>,
        Ssend_c => send_in::<i64, SYNCHRONOUS>,
        Ibsend => isend_in::<c_int, BUFFERED>,
        Ibsend_c => isend_in::<i64, BUFFERED>,
        Irsend => isend_in::<c_int, READY>,
        Irsend_c => isend_in::<i64, READY>,
        Issend => isend_in::<c_int, SYNCHRONOUS>,
        Issend_c => isend_in::<i64, SYNCHRONOUS>,
    ]
}

/// Counts a message for the report. Asking whether there is to be one would cost as much.
#[inline(always)]
fn count_message(requests: &mut Requests, body: &Buffer) {
    requests.messages_sent[(body.len() << 1 | 1).ilog2() as usize] += 1;
}

/// The short path: sends the message and gives the handle of finished sends to `sent`, or returns false.
#[inline(always)]
pub fn try_short(to: Destination, body: &Buffer, sent: impl FnOnce(Handle)) -> bool {
    job::get().domain.try_short(
        #[inline(always)]
        |short| {
            let is_sent = short.try_send(to.peer, to.envelope, body);
            if is_sent {
                count_message(short.sink(), body);
                sent(short.sink().sent);
            }
            is_sent
        },
    )
}

/// Sends a copy of a short message, which then needs no request. False if it has not.
#[inline(never)]
pub fn try_inject(access: &mut Access<'_>, to: Destination, body: &Buffer) -> bool {
    let send_staged = |staging: &mut Buffer| {
        staging.copy_from(body);
        access.inject(to.peer, to.envelope, staging).is_ok()
    };
    let is_sent = (body.contiguous().is_none() && with_staging(body.len(), send_staged))
        || (body.len() <= MAX_INJECT && access.inject(to.peer, to.envelope, body).is_ok());
    if is_sent {
        count_message(access.sink(), body);
    }
    is_sent
}

/// Starts a send as one more operation of the request `id`.
#[inline(never)]
pub fn post(access: &mut Access<'_>, id: RequestId, to: Destination, body: Buffer, completion: Completion) {
    let requests = access.sink();
    count_message(requests, &body);
    requests[id].pending += 1;
    requests[id].destination = to.peer;
    if let Err(error) = access.send(to.peer, to.envelope, body, completion, id) {
        access.sink().sent(id, Err(error));
    }
}

/// Starts a send. If it is not over at once, it becomes an operation of the request that `request` gives.
#[inline]
pub fn start(
    access: &mut Access<'_>,
    comm: Handle,
    to: Destination,
    body: Buffer,
    mode: Mode,
    request: impl FnOnce(&mut Access<'_>) -> RequestId,
) -> Option<RequestId> {
    if mode != SYNCHRONOUS && try_inject(access, to, &body) {
        return None;
    }
    if mode == BUFFERED {
        buffered::post_copy(access, comm, to, &body);
        return None;
    }
    let id = request(access);
    post(access, id, to, body, if mode == SYNCHRONOUS { Completion::Matched } else { Completion::Buffered });
    Some(id)
}

impl Message {
    /// As [`try_short`].
    #[inline(always)]
    fn try_send(&self, sent: impl FnOnce(Handle)) -> bool {
        let Some((comm, body)) = self.plain() else { return false };
        let Some(to) = Destination::member(comm, self.rank, self.tag) else { return false };
        try_short(to, &body, sent)
    }

    /// Starts the send, and gives its request's handle, and the request unless it is over. `None` if it is the host's.
    fn start_send(&self, mode: Mode) -> Option<Result<(Handle, Option<RequestId>), Class>> {
        let (to, body) = (self.destination()?, self.buffer()?);
        if mode == BUFFERED && to.is_some() && !buffered::has_room_for(self.comm, body.len()) {
            return Some(Err(Class::Buffer));
        }
        Some(Ok(job::get().domain.with(|access| {
            let take = |access: &mut Access<'_>| access.sink().take(self.comm, 0, Receives::Nothing);
            let id = to.and_then(|to| start(access, self.comm, to, body, mode, take));
            let requests = access.sink();
            (id.map_or(requests.sent, |id| requests[id].handle()), id)
        })))
    }

    #[inline(never)]
    fn send(self, mode: Mode) -> c_int {
        let calls = [counted!(Send), counted!(Bsend), counted!(Rsend), counted!(Ssend)];
        let names = ["MPI_Send", "MPI_Bsend", "MPI_Rsend", "MPI_Ssend"];
        match self.start_send(mode) {
            Some(Ok((_, None))) => SUCCESS,
            // SAFETY: the status is ignored.
            Some(Ok((_, Some(id)))) => unsafe { request::complete(id, Status::ignore(), names[usize::from(mode)]) },
            Some(Err(class)) => error::raise_class(self.comm, class),
            // SAFETY: each of these calls takes a message and no more.
            None => unsafe { self.forward_blocking(calls[usize::from(mode)], ptr::null_mut()) },
        }
    }

    /// # Safety
    ///
    /// `request` is null or writable.
    #[inline(never)]
    unsafe fn isend(self, mode: Mode, request: *mut Handle) -> c_int {
        let calls = [counted!(Isend), counted!(Ibsend), counted!(Irsend), counted!(Issend)];
        match (!request.is_null()).then(|| self.start_send(mode)).flatten() {
            Some(Ok((handle, _))) => {
                // SAFETY: it is not null.
                unsafe { abi::get().write(request, 0, handle) };
                SUCCESS
            }
            Some(Err(class)) => error::raise_class(self.comm, class),
            // SAFETY: each of these calls takes a message and a request.
            None => unsafe { self.forward(calls[usize::from(mode)], request.cast()) },
        }
    }
}

entry! {
    fn send(message) {
        if message.try_send(|_| ()) { SUCCESS } else { message.send(STANDARD) }
    }
}

entry! {
    fn isend(message, request: *mut Handle) {
        // SAFETY: the standard lets the call write the request.
        unsafe {
            if !request.is_null() && message.try_send(|sent| abi::get().write(request, 0, sent)) {
                return SUCCESS;
            }
            message.isend(STANDARD, request)
        }
    }
}

entry! {
    fn send_in<const MODE: u8>(message) {
        message.send(MODE)
    }
}

entry! {
    fn isend_in<const MODE: u8>(message, request: *mut Handle) {
        // SAFETY: the standard lets the call write the request.
        unsafe { message.isend(MODE, request) }
    }
}
