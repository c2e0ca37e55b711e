//! `MPI_Sendrecv` and its relatives, whose one request has both operations.

use std::ffi::{c_int, c_void};

use hawser_transport::Completion;
use hawser_transport::raw::Buffer;

use super::{Destination, Message, Source, receive, send};
use crate::mpi::abi::{self, Handle, RawHandle, SUCCESS};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::host::counted;
use crate::mpi::job;
use crate::mpi::request::{self, Receives, RequestId};
use crate::mpi::status::{Origin, Status};

pub fn entries() -> Vec<Entry> {
    entries![
        Sendrecv => sendrecv::<c_int, true>,
        Sendrecv_c => sendrecv::<i64, true>,
        Isendrecv => sendrecv::<c_int, false>,
        Isendrecv_c => sendrecv::<i64, false>,
        Sendrecv_replace => replace::<c_int, true>,
        Sendrecv_replace_c => replace::<i64, true>,
        Isendrecv_replace => replace::<c_int, false>,
        Isendrecv_replace_c => replace::<i64, false>,
    ]
}

struct Exchange {
    comm: Handle,
    to: Option<Destination>,
    body: Buffer,
    from: Option<Source>,
    buffer: Buffer,
}

impl Exchange {
    /// `None` if the call is the host's.
    #[inline(always)]
    fn new(sent: &Message, received: &Message) -> Option<Self> {
        let plain = || {
            let ((comm, body), (_, buffer)) = (sent.plain()?, received.plain()?);
            let to = Some(Destination::member(comm, sent.rank, sent.tag)?);
            let from = Some(Source::member(comm, received.rank, received.tag)?);
            Some(Self { comm: sent.comm, to, body, from, buffer })
        };
        plain().or_else(|| Self::of_any(*sent, *received))
    }

    #[inline(never)]
    fn of_any(sent: Message, received: Message) -> Option<Self> {
        let (to, from) = (sent.destination()?, received.source()?);
        Some(Self { comm: sent.comm, to, body: sent.buffer()?, from, buffer: received.buffer()? })
    }

    /// A short message leaves first, for its latency. A long one leaves last, so that the peer's finds its receive.
    #[inline(always)]
    fn send_if_short(&mut self) {
        let Some(to) = self.to else { return };
        if send::try_short(to, &self.body, |_| ())
            || job::get().domain.with(|access| send::try_inject(access, to, &self.body))
        {
            self.to = None;
        }
    }

    #[inline(never)]
    fn start(self, shares_memory: bool) -> (RequestId, Handle) {
        let Self { comm, to, mut body, from, buffer } = self;
        job::get().domain.with(|access| {
            let id = match from {
                Some(from) => {
                    if shares_memory && to.is_some() {
                        body = body.to_owned();
                    }
                    let id = access.sink().take(comm, 1, from.receives);
                    receive::post(access, id, from, buffer);
                    id
                }
                None => {
                    let id = access.sink().take(comm, 0, Receives::Nothing);
                    access.sink()[id].origin = Origin::nowhere();
                    id
                }
            };
            if let Some(to) = to {
                send::post(access, id, to, body, Completion::Buffered);
            }
            (id, access.sink()[id].handle())
        })
    }
}

/// Carries an exchange. `None` if it is the host's.
///
/// # Safety
///
/// `output` is the call's status if it `blocks`, and otherwise its request.
#[inline(always)]
unsafe fn exchange(sent: &Message, received: &Message, blocks: bool, output: *mut c_void) -> Option<c_int> {
    let mut exchange = Exchange::new(sent, received).filter(|_| blocks || !output.is_null())?;
    exchange.send_if_short();
    if let (true, None, Some(from)) = (blocks, exchange.to, exchange.from) {
        let (buffer, status) = (&mut exchange.buffer, Status(output.cast()));
        // SAFETY: the output of a call that blocks is its status.
        let is_received = unsafe {
            match buffer.contiguous() {
                Some(_) => receive::try_receive(from, buffer, status),
                None => receive::try_receive_staged(from, buffer, status),
            }
        };
        if is_received {
            return Some(SUCCESS);
        }
    }
    let (id, handle) = exchange.start(sent.address == received.address);
    // SAFETY: the standard lets the call write its status or request.
    unsafe {
        if blocks {
            return Some(request::complete(id, Status(output.cast()), "MPI_Sendrecv"));
        }
        abi::get().write(output.cast(), 0, handle);
    }
    Some(SUCCESS)
}

#[allow(clippy::too_many_arguments, reason = "the standard's signature")]
unsafe extern "C-unwind" fn sendrecv<C: Into<i64>, const BLOCKS: bool>(
    input: *mut c_void,
    sent_count: C,
    sent_type: RawHandle,
    to: c_int,
    sent_tag: c_int,
    buffer: *mut c_void,
    received_count: C,
    received_type: RawHandle,
    from: c_int,
    received_tag: c_int,
    comm: RawHandle,
    output: *mut c_void,
) -> c_int {
    #[rustfmt::skip]
    type Signature = unsafe extern "C-unwind" fn(
        *mut c_void, i64, Handle, c_int, c_int, *mut c_void, i64, Handle, c_int, c_int, Handle, *mut c_void,
    ) -> c_int;
    // SAFETY: these are the arguments of the call, and that is the signature of the host's.
    unsafe {
        let sent = Message::new(input, sent_count, sent_type, to, sent_tag, comm);
        let received = Message::new(buffer, received_count, received_type, from, received_tag, comm);
        exchange(&sent, &received, BLOCKS, output).unwrap_or_else(|| {
            let _in_host = BLOCKS.then(|| job::get().enter_host());
            let call = if BLOCKS { counted!(Sendrecv) } else { counted!(Isendrecv) };
            let function = std::mem::transmute::<*const (), Signature>(call.address(&[sent.count, received.count]));
            let Message { count, datatype, comm, .. } = received;
            function(
                input,
                sent.count,
                sent.datatype,
                to,
                sent_tag,
                buffer,
                count,
                datatype,
                from,
                received_tag,
                comm,
                output,
            )
        })
    }
}

#[allow(clippy::too_many_arguments, reason = "the standard's signature")]
unsafe extern "C-unwind" fn replace<C: Into<i64>, const BLOCKS: bool>(
    buffer: *mut c_void,
    count: C,
    datatype: RawHandle,
    to: c_int,
    sent_tag: c_int,
    from: c_int,
    received_tag: c_int,
    comm: RawHandle,
    output: *mut c_void,
) -> c_int {
    type Signature =
        unsafe extern "C-unwind" fn(*mut c_void, i64, Handle, c_int, c_int, c_int, c_int, Handle, *mut c_void) -> c_int;
    // SAFETY: these are the arguments of the call, and that is the signature of the host's.
    unsafe {
        let sent = Message::new(buffer, count, datatype, to, sent_tag, comm);
        let received = Message { rank: from, tag: received_tag, ..sent };
        exchange(&sent, &received, BLOCKS, output).unwrap_or_else(|| {
            let _in_host = BLOCKS.then(|| job::get().enter_host());
            let call = if BLOCKS { counted!(Sendrecv_replace) } else { counted!(Isendrecv_replace) };
            let function = std::mem::transmute::<*const (), Signature>(call.address(&[sent.count]));
            function(buffer, sent.count, sent.datatype, to, sent_tag, from, received_tag, sent.comm, output)
        })
    }
}
