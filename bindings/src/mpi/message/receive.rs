//! Receives.

use std::ffi::c_int;

use hawser_transport::raw::{Buffer, Sink};

use super::{Message, Source, entry};
use crate::mpi::abi::{self, Handle, SUCCESS};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::host::counted;
use crate::mpi::job::{self, Access};
use crate::mpi::request::{self, RequestId};
use crate::mpi::status::{Origin, Status};

pub fn entries() -> Vec<Entry> {
    entries![Recv => recv::<c_int>, Recv_c => recv::<i64>, Irecv => irecv::<c_int>, Irecv_c => irecv::<i64>]
}

/// Posts the receive that the request `id` already counts as pending.
#[inline(never)]
pub fn post(access: &mut Access<'_>, id: RequestId, from: Source, buffer: Buffer) {
    if let Err(error) = access.receive(job::get().endpoint, from.pattern, buffer, id) {
        access.sink().received(id, None, Err(error), true);
    }
}

/// The short path of a blocking receive, which needs no request. False if nothing has happened.
///
/// # Safety
///
/// `status` is writable, or ignored.
#[inline(always)]
pub unsafe fn try_receive(from: Source, buffer: &mut Buffer, status: Status) -> bool {
    let job = job::get();
    job.tick();
    job.domain.try_receive(
        job.endpoint,
        from.pattern,
        buffer,
        #[inline(always)]
        // SAFETY: the status is that of the receive that the thread is in, so it is writable or ignored.
        move |found| unsafe { status.set(Origin(found.label.tag.unwrap_or(0)), found.len, false) },
    )
}

impl Message {
    /// The short path's arguments.
    #[inline(always)]
    fn plain_receive(&self) -> Option<(Source, Buffer)> {
        let (comm, buffer) = self.plain()?;
        Some((Source::member(comm, self.rank, self.tag)?, buffer))
    }

    /// The short path of `MPI_Irecv`. False if nothing has happened.
    ///
    /// # Safety
    ///
    /// `request` is writable.
    #[inline(always)]
    unsafe fn try_post(&self, request: *mut Handle) -> bool {
        let Some((from, buffer)) = self.plain_receive() else { return false };
        let job = job::get();
        job.domain.try_short(
            #[inline(always)]
            |short| {
                short.try_post(
                    job.endpoint,
                    from.pattern,
                    buffer,
                    #[inline(always)]
                    |requests| {
                        let id = requests.take(self.comm, 1, from.receives);
                        // SAFETY: `request` was promised to be writable.
                        unsafe { abi::get().write(request, 0, requests[id].handle()) };
                        id
                    },
                )
            },
        )
    }

    /// Starts the receive, and gives its request's handle, and the request unless the source is `MPI_PROC_NULL`.
    /// `None` if it is the host's.
    fn start_receive(&self) -> Option<(Handle, Option<RequestId>)> {
        let (from, buffer) = (self.source()?, self.buffer()?);
        Some(job::get().domain.with(|access| {
            let Some(from) = from else { return (access.sink().received_nothing, None) };
            let id = access.sink().take(self.comm, 1, from.receives);
            post(access, id, from, buffer);
            (access.sink()[id].handle(), Some(id))
        }))
    }

    /// # Safety
    ///
    /// `status` is writable, or ignored.
    #[inline(never)]
    unsafe fn recv(self, status: Status) -> c_int {
        // SAFETY: the caller vouches for the status, which is this call's last argument.
        unsafe {
            match self.start_receive() {
                Some((_, Some(id))) => request::complete(id, status, "MPI_Recv"),
                Some((_, None)) => {
                    status.set(Origin::nowhere(), 0, false);
                    SUCCESS
                }
                None => self.forward_blocking(counted!(Recv), status.0.cast()),
            }
        }
    }

    /// # Safety
    ///
    /// `request` is null or writable.
    #[inline(never)]
    unsafe fn irecv(self, request: *mut Handle) -> c_int {
        // SAFETY: the request is written only if it is not null, and is this call's last argument.
        unsafe {
            let Some((handle, _)) = (!request.is_null()).then(|| self.start_receive()).flatten() else {
                return self.forward(counted!(Irecv), request.cast());
            };
            abi::get().write(request, 0, handle);
        }
        SUCCESS
    }
}

entry! {
    fn recv(message, status: Status) {
        // SAFETY: the standard lets the call write the status.
        unsafe {
            if let Some((from, mut buffer)) = message.plain_receive() && try_receive(from, &mut buffer, status) {
                return SUCCESS;
            }
            message.recv(status)
        }
    }
}

entry! {
    fn irecv(message, request: *mut Handle) {
        // SAFETY: the standard lets the call write the request.
        unsafe { if !request.is_null() && message.try_post(request) { SUCCESS } else { message.irecv(request) } }
    }
}
