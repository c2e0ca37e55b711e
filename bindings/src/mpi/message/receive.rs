//! Receives.

use std::ffi::c_int;
use std::mem;

use hawser_transport::raw::{Buffer, Sink};

use super::{Message, Source, entry, with_staging};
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

/// As [`try_receive`], for a buffer with gaps.
///
/// # Safety
///
/// `status` is writable, or ignored.
#[inline(never)]
pub unsafe fn try_receive_staged(from: Source, buffer: &mut Buffer, status: Status) -> bool {
    with_staging(buffer.len(), |staging| {
        let job = job::get();
        job.tick();
        let mut received = None;
        job.domain.try_receive(job.endpoint, from.pattern, staging, |found| received = Some(*found));
        let Some(found) = received else { return false };
        buffer.copy_from(&mem::replace(staging, Buffer::empty()).truncated(found.len));
        // SAFETY: the status is that of the receive that the thread is in.
        unsafe { status.set(Origin(found.label.tag.unwrap_or(0)), found.len, false) };
        true
    })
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

    /// Starts the receive, and gives its request and that one's handle.
    fn start_receive(&self, from: Source, buffer: Buffer) -> (RequestId, Handle) {
        job::get().domain.with(|access| {
            let id = access.sink().take(self.comm, 1, from.receives);
            post(access, id, from, buffer);
            (id, access.sink()[id].handle())
        })
    }

    /// # Safety
    ///
    /// `status` is writable, or ignored.
    #[inline(never)]
    unsafe fn recv(self, status: Status) -> c_int {
        // SAFETY: the caller vouches for the status, which is this call's last argument.
        unsafe {
            let (Some(from), Some(mut buffer)) = (self.source(), self.buffer()) else {
                return self.forward_blocking(counted!(Recv), status.0.cast());
            };
            let Some(from) = from else {
                status.set(Origin::nowhere(), 0, false);
                return SUCCESS;
            };
            if buffer.contiguous().is_none() && try_receive_staged(from, &mut buffer, status) {
                return SUCCESS;
            }
            request::complete(self.start_receive(from, buffer).0, status, "MPI_Recv")
        }
    }

    /// # Safety
    ///
    /// `request` is null or writable.
    #[inline(never)]
    unsafe fn irecv(self, request: *mut Handle) -> c_int {
        // SAFETY: the request is written only if it is not null, and is this call's last argument.
        unsafe {
            let (false, Some(from), Some(buffer)) = (request.is_null(), self.source(), self.buffer()) else {
                return self.forward(counted!(Irecv), request.cast());
            };
            let handle = match from {
                Some(from) => self.start_receive(from, buffer).1,
                None => job::get().domain.with(|access| access.sink().received_nothing),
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
