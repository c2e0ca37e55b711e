//! The collectives that only move data. They go by bytes, since ranks may use different datatypes.
//!
//! A call that moves nothing on any rank returns at once, as it does in the hosts, so a rank may leave it out.
//!
//! # Safety
//!
//! Each function is an entry's body, and requires of its arguments what the standard does.

#![allow(clippy::too_many_arguments)]

use std::ffi::{c_int, c_void};

use hawser_transport::raw::{Collective, Memory};

use super::blocks::{Divided, Numbers, Types, Varied};
use super::call::{Call, Mode, Outcome, Stop, Typed, allow_alias, is_in_place};
use crate::mpi::abi::{self, Family, Handle, RawHandle};
use crate::mpi::datatype::{Data, Datatype};

#[inline(always)]
pub unsafe fn barrier(call: &mut Call<'_>) -> Outcome {
    let (job, mode) = (call.job, call.mode);
    // SAFETY: a barrier has no memory.
    let mut run = || unsafe { call.run(&Collective::Barrier) };
    if mode == Mode::Blocking { job.delivering(run) } else { run() }
}

pub unsafe fn bcast(call: &mut Call<'_>, buffer: *mut c_void, count: i64, datatype: RawHandle, root: c_int) -> Outcome {
    let root = call.root(root)?;
    let data = Typed::new(buffer, count, datatype).data()?;
    let len = data.len();
    if len == 0 {
        return Ok(());
    }
    call.bytes = if call.rank() == root { len } else { 0 };
    let buffer = call.memory(data);
    // SAFETY: the buffer is the call's.
    unsafe { call.run(&Collective::Broadcast { root, buffer, len }) }
}

/// This rank's own block, unless it lies in place in the whole.
#[inline(always)]
fn own_block(call: &mut Call<'_>, own: Typed, whole: &Divided, whole_type: Handle) -> Outcome<(Memory, usize)> {
    let in_whole = whole.block(call.rank());
    if own.is_in_place() {
        return Ok(in_whole);
    }
    let block = separate_block(call, own)?;
    if block == in_whole && block.1 > 0 && own.datatype == whole_type {
        allow_copy_alias()?;
    }
    Ok(block)
}

#[inline(always)]
fn separate_block(call: &mut Call<'_>, own: Typed) -> Outcome<(Memory, usize)> {
    let data = own.data()?;
    let len = data.len();
    Ok((call.memory(data), len))
}

/// Open MPI looks for aliases only in reductions.
fn allow_copy_alias() -> Outcome {
    if abi::get().family == Family::OpenMpi { Ok(()) } else { allow_alias() }
}

pub unsafe fn gather(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: i64,
    sent_type: RawHandle,
    output: *mut c_void,
    received: i64,
    received_type: RawHandle,
    root: c_int,
) -> Outcome {
    let root = call.root(root)?;
    let own = Typed::new(input, sent, sent_type);
    let ((input, len), whole) = if call.rank() == root {
        let whole = Divided::equal(call, Typed::new(output, received, received_type))?;
        (own_block(call, own, &whole, received_type.get())?, whole)
    } else {
        let block = separate_block(call, own)?;
        (block, Divided::unseen(block.1))
    };
    if len == 0 {
        return Ok(());
    }
    call.bytes = len;
    // SAFETY: the input and the blocks are the call's.
    unsafe { call.run(&Collective::Gather { root, input, len, output: whole.memory, blocks: whole.blocks() }) }
}

pub unsafe fn gatherv(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: i64,
    sent_type: RawHandle,
    output: *mut c_void,
    counts: Numbers,
    displacements: Numbers,
    received_type: RawHandle,
    root: c_int,
) -> Outcome {
    let root = call.root(root)?;
    let whole = Varied::new(output, counts, displacements, Types::One(received_type.get()));
    // SAFETY: at the root, the arrays have an item for each rank.
    let ((input, len), whole) = unsafe { varied_sides(call, root, Typed::new(input, sent, sent_type), whole) }?;
    call.bytes = len;
    // SAFETY: the input and the blocks are the call's.
    unsafe { call.run(&Collective::Gather { root, input, len, output: whole.memory, blocks: whole.blocks() }) }
}

pub unsafe fn scatter(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: i64,
    sent_type: RawHandle,
    output: *mut c_void,
    received: i64,
    received_type: RawHandle,
    root: c_int,
) -> Outcome {
    let root = call.root(root)?;
    let own = Typed::new(output, received, received_type);
    let ((output, len), whole) = if call.rank() == root {
        let whole = Divided::equal(call, Typed::new(input, sent, sent_type))?;
        call.bytes = whole.total(call.size());
        (own_block(call, own, &whole, sent_type.get())?, whole)
    } else {
        let block = separate_block(call, own)?;
        (block, Divided::unseen(block.1))
    };
    if whole.total(1) == 0 {
        return Ok(());
    }
    // SAFETY: the blocks and the output are the call's.
    unsafe { call.run(&Collective::Scatter { root, input: whole.memory, blocks: whole.blocks(), output, len }) }
}

pub unsafe fn scatterv(
    call: &mut Call<'_>,
    input: *mut c_void,
    counts: Numbers,
    displacements: Numbers,
    sent_type: RawHandle,
    output: *mut c_void,
    received: i64,
    received_type: RawHandle,
    root: c_int,
) -> Outcome {
    let root = call.root(root)?;
    let whole = Varied::new(input, counts, displacements, Types::One(sent_type.get()));
    // SAFETY: at the root, the arrays have an item for each rank.
    let ((output, len), whole) =
        unsafe { varied_sides(call, root, Typed::new(output, received, received_type), whole) }?;
    call.bytes = whole.total(call.size());
    // SAFETY: the blocks and the output are the call's.
    unsafe { call.run(&Collective::Scatter { root, input: whole.memory, blocks: whole.blocks(), output, len }) }
}

/// This rank's own block and the root's whole buffer, in a gather or scatter with varied counts.
///
/// # Safety
///
/// At the root, each array of `whole` is null or has an item for each rank.
unsafe fn varied_sides(
    call: &mut Call<'_>,
    root: usize,
    own: Typed,
    whole: Varied,
) -> Outcome<((Memory, usize), Divided)> {
    match whole.types {
        Types::One(datatype) if call.rank() == root => {
            // SAFETY: this is the root.
            let whole = unsafe { Divided::varied(call, whole) }?;
            Ok((own_block(call, own, &whole, datatype)?, whole))
        }
        _ => Ok((separate_block(call, own)?, Divided::unseen_varied())),
    }
}

pub unsafe fn allgather(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: i64,
    sent_type: RawHandle,
    output: *mut c_void,
    received: i64,
    received_type: RawHandle,
) -> Outcome {
    let first = Typed::new(output, received, received_type);
    let mut whole = Divided::equal(call, first)?;
    let (input, len) = own_block(call, Typed::new(input, sent, sent_type), &whole, first.datatype)?;
    let room = whole.total(1);
    if len < room {
        whole = Divided::shortened(call, first, len)?;
    }
    call.bytes = len;
    if len.min(room) > 0 {
        // SAFETY: the input is the call's and at least as long as a block, and so are the blocks.
        unsafe { call.run(&Collective::Allgather { input, output: whole.memory, blocks: whole.blocks() }) }?;
    }
    fits(len, room)
}

pub unsafe fn allgatherv(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: i64,
    sent_type: RawHandle,
    output: *mut c_void,
    counts: Numbers,
    displacements: Numbers,
    received_type: RawHandle,
) -> Outcome {
    let own = Typed::new(input, sent, sent_type);
    let buffer = Varied::new(output, counts, displacements, Types::One(received_type.get()));
    // SAFETY: the arrays have an item for each rank.
    let whole = unsafe { Divided::varied(call, buffer) }?;
    let (mut input, len) = own_block(call, own, &whole, received_type.get())?;
    let (in_whole, room) = whole.block(call.rank());
    if len < room {
        if call.mode == Mode::Persistent {
            return Err(Stop::Truncated);
        }
        // The others cannot know that this rank sends less, so its whole block goes to them.
        // SAFETY: the arrays have an item for this rank.
        let block: Data = unsafe { buffer.part(call.rank(), Datatype::find(received_type.get()).as_ref()) }?;
        // SAFETY: both are the call's buffers, and are lent only for the copy.
        unsafe { block.buffer().move_from(&own.data()?.buffer()) };
        input = in_whole;
    }
    call.bytes = len;
    if whole.total(call.size()) > 0 {
        // SAFETY: the input is the call's and at least as long as this rank's block, and so are the blocks.
        unsafe { call.run(&Collective::Allgather { input, output: whole.memory, blocks: whole.blocks() }) }?;
    }
    fits(len, room)
}

pub unsafe fn alltoall(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: i64,
    sent_type: RawHandle,
    output: *mut c_void,
    received: i64,
    received_type: RawHandle,
) -> Outcome {
    let (first_sent, first_received) =
        (Typed::new(input, sent, sent_type), Typed::new(output, received, received_type));
    let mut incoming = Divided::equal(call, first_received)?;
    let room = incoming.total(1);
    if first_sent.is_in_place() {
        // SAFETY: the blocks are the call's.
        return if room == 0 { Ok(()) } else { unsafe { exchange(call, &incoming, &incoming) } };
    }
    let mut outgoing = Divided::equal(call, first_sent)?;
    let len = outgoing.total(1);
    if len < room {
        incoming = Divided::shortened(call, first_received, len)?;
    } else if len > room {
        outgoing = Divided::shortened(call, first_sent, room)?;
    } else if input == output && len > 0 && first_sent.datatype == first_received.datatype {
        allow_copy_alias()?;
    }
    if len.min(room) > 0 {
        // SAFETY: both sets of blocks are the call's.
        unsafe { exchange(call, &outgoing, &incoming) }?;
    }
    fits(len, room)
}

pub unsafe fn alltoallv(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: Numbers,
    sent_at: Numbers,
    sent_type: RawHandle,
    output: *mut c_void,
    received: Numbers,
    received_at: Numbers,
    received_type: RawHandle,
) -> Outcome {
    let (sent_type, received_type) = (Types::One(sent_type.get()), Types::One(received_type.get()));
    let input = Varied::new(input, sent, sent_at, sent_type);
    let output = Varied::new(output, received, received_at, received_type);
    // SAFETY: both are the call's.
    unsafe { exchange_varied(call, input, output) }
}

pub unsafe fn alltoallw(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: Numbers,
    sent_at: Numbers,
    sent_types: *const Handle,
    output: *mut c_void,
    received: Numbers,
    received_at: Numbers,
    received_types: *const Handle,
) -> Outcome {
    let (sent_types, received_types) = (Types::PerRank(sent_types), Types::PerRank(received_types));
    let input = Varied::new(input, sent, sent_at, sent_types);
    let output = Varied::new(output, received, received_at, received_types);
    // SAFETY: both are the call's.
    unsafe { exchange_varied(call, input, output) }
}

/// # Safety
///
/// Both are the arguments of this call.
unsafe fn exchange_varied(call: &mut Call<'_>, input: Varied, output: Varied) -> Outcome {
    // SAFETY: the output's arrays have an item for each rank.
    let incoming = unsafe { Divided::varied(call, output) }?;
    // SAFETY: unless it is in place, so have the input's.
    let outgoing = (!is_in_place(input.address)).then(|| unsafe { Divided::varied(call, input) }).transpose()?;
    let is_alias = input.address == output.address && input.counts == output.counts && input.types == output.types;
    if is_alias && !input.address.is_null() && input.displacements == output.displacements {
        allow_copy_alias()?;
    }
    // SAFETY: both sets of blocks are the call's.
    unsafe { exchange(call, outgoing.as_ref().unwrap_or(&incoming), &incoming) }
}

/// # Safety
///
/// Both are made from the arguments of this call.
#[inline(always)]
unsafe fn exchange(call: &mut Call<'_>, outgoing: &Divided, incoming: &Divided) -> Outcome {
    call.bytes = outgoing.total(call.size());
    let (input, output) = (outgoing.memory, incoming.memory);
    // SAFETY: the memory is that of the call's arguments.
    unsafe { call.run(&Collective::Alltoall { input, sent: outgoing.blocks(), output, received: incoming.blocks() }) }
}

#[inline(always)]
fn fits(len: usize, room: usize) -> Outcome {
    if len <= room { Ok(()) } else { Err(Stop::Truncated) }
}
