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
#[inline(always)]
fn post_inline(access: &mut Access<'_>, id: RequestId, from: Source, buffer: Buffer) {
    if let Err(error) = access.receive(job::get().endpoint, from.pattern, buffer, id) {
        access.sink().received(id, None, Err(error), true);
    }
}

/// As [`post_inline`], for the calls whose short path need not be inlined.
#[inline(never)]
pub fn post(access: &mut Access<'_>, id: RequestId, from: Source, buffer: Buffer) {
    post_inline(access, id, from, buffer);
}

impl Message {
    /// The short path's arguments.
    #[inline(always)]
    fn plain_receive(&self) -> Option<(Source, Buffer)> {
        let (comm, buffer) = self.plain()?;
        Some((Source::member(comm, self.rank, self.tag)?, buffer))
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
            let Some((from, buffer)) = message.plain_receive() else { return message.recv(status) };
            let (id, result) = job::get().domain.with(#[inline(always)] |access| {
                let id = access.sink().take(message.comm, 1, from.receives);
                post_inline(access, id, from, buffer);
                (id, access.sink().finish_blocking(id, status))
            });
            match result {
                None => request::complete(id, status, "MPI_Recv"),
                Some(Ok(())) => SUCCESS,
                Some(Err(failure)) => failure.raise("MPI_Recv"),
            }
        }
    }
}

entry! {
    fn irecv(message, request: *mut Handle) {
        // SAFETY: the standard lets the call write the request.
        unsafe {
            let plain = message.plain_receive().filter(|_| !request.is_null());
            let Some((from, buffer)) = plain else { return message.irecv(request) };
            job::get().domain.with(#[inline(always)] |access| {
                let id = access.sink().take(message.comm, 1, from.receives);
                abi::get().write(request, 0, access.sink()[id].handle());
                post_inline(access, id, from, buffer);
            });
        }
        SUCCESS
    }
}
