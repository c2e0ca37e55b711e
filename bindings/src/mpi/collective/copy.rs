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

use super::blocks::{BlockList, Divided, Numbers, Types, Varied};
use super::call::{Call, Mode, Outcome, Stop, Typed, allow_alias, is_in_place};
use crate::mpi::abi::{self, Family, Handle, RawHandle};

#[inline(always)]
pub unsafe fn barrier(call: &mut Call<'_>) -> Outcome {
    let (job, mode) = (call.job, call.mode);
    // SAFETY: a barrier has no memory.
    let mut run = || unsafe { call.run(&Collective::Barrier) };
    if mode == Mode::Blocking { job.delivering(run) } else { run() }
}

pub unsafe fn bcast(call: &mut Call<'_>, buffer: *mut c_void, count: i64, datatype: RawHandle, root: c_int) -> Outcome {
    let root = call.root(root)?;
    let data = Typed::input(buffer, count, datatype).data()?;
    let len = data.len();
    if len == 0 {
        return Ok(());
    }
    call.bytes = if call.rank() == root { len } else { 0 };
    let buffer = call.memory(data);
    // SAFETY: `buffer` and `len` are the program's elements, readable at the root and writable elsewhere.
    unsafe { call.run(&Collective::Broadcast { root, buffer, len }) }
}

/// This rank's own block, unless it lies in place in the whole.
#[inline(always)]
fn own_block(call: &mut Call<'_>, own: Typed, whole: &Divided<'_>, whole_type: Handle) -> Outcome<(Memory, usize)> {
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
    let own = Typed::input(input, sent, sent_type);
    let ((input, len), whole) = if call.rank() == root {
        let whole = Divided::equal(call, Typed::output(output, received, received_type))?;
        (own_block(call, own, &whole, received_type.get())?, whole)
    } else {
        let block = separate_block(call, own)?;
        (block, Divided::equal_at_non_root(block.1))
    };
    // Whether a root takes the call for empty rests on what it sends in Open MPI, and on what it receives in MPICH.
    if abi::get().family.pick(whole.total(1), whole.total(1), len) == 0 {
        return Ok(());
    }
    call.bytes = len;
    // SAFETY: the input has `len` bytes, and the root's output a block of the receive count for each rank.
    unsafe { call.run(&Collective::Gather { root, input, len, output: whole.memory, blocks: whole.blocks }) }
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
    let whole = Varied::output(output, counts, displacements, Types::One(received_type.get()));
    let mut list = BlockList::new();
    // SAFETY: at the root, the arrays have an item for each rank.
    let ((input, len), whole) =
        unsafe { varied_sides(call, root, Typed::input(input, sent, sent_type), &whole, &mut list) }?;
    call.bytes = len;
    // SAFETY: the input has `len` bytes, and the root's blocks lie where its counts and displacements say.
    unsafe { call.run(&Collective::Gather { root, input, len, output: whole.memory, blocks: whole.blocks }) }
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
    let own = Typed::output(output, received, received_type);
    let ((output, len), whole) = if call.rank() == root {
        let whole = Divided::equal(call, Typed::input(input, sent, sent_type))?;
        call.bytes = whole.total(call.size());
        (own_block(call, own, &whole, sent_type.get())?, whole)
    } else {
        let block = separate_block(call, own)?;
        (block, Divided::equal_at_non_root(block.1))
    };
    if whole.total(1) == 0 {
        return Ok(());
    }
    // SAFETY: the root's input has a block of the send count for each rank, and the output has room for `len` bytes.
    unsafe { call.run(&Collective::Scatter { root, input: whole.memory, blocks: whole.blocks, output, len }) }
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
    let whole = Varied::input(input, counts, displacements, Types::One(sent_type.get()));
    let mut list = BlockList::new();
    // SAFETY: at the root, the arrays have an item for each rank.
    let ((output, len), whole) =
        unsafe { varied_sides(call, root, Typed::output(output, received, received_type), &whole, &mut list) }?;
    call.bytes = whole.total(call.size());
    // SAFETY: the root's blocks lie where its counts and displacements say, and the output has room for `len` bytes.
    unsafe { call.run(&Collective::Scatter { root, input: whole.memory, blocks: whole.blocks, output, len }) }
}

/// This rank's own block and the root's whole buffer, in a gather or scatter with varied counts.
///
/// # Safety
///
/// At the root, each array of `whole` is null or has an item for each rank.
#[inline(always)]
unsafe fn varied_sides<'a>(
    call: &mut Call<'_>,
    root: usize,
    own: Typed,
    whole: &Varied,
    list: &'a mut BlockList,
) -> Outcome<((Memory, usize), Divided<'a>)> {
    match whole.types {
        Types::One(datatype) if call.rank() == root => {
            // SAFETY: the caller vouches for the arrays at the root, which this is.
            let whole = unsafe { Divided::varied(call, whole, list) }?;
            Ok((own_block(call, own, &whole, datatype)?, whole))
        }
        _ => Ok((separate_block(call, own)?, Divided::varied_at_non_root())),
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
    let first = Typed::output(output, received, received_type);
    let mut whole = Divided::equal(call, first)?;
    let (input, len) = own_block(call, Typed::input(input, sent, sent_type), &whole, first.datatype)?;
    let room = whole.total(1);
    if len < room {
        whole = Divided::shortened(call, first, len)?;
    }
    call.bytes = len;
    if len.min(room) > 0 {
        // SAFETY: the output's blocks have been shortened to the input, if that is shorter, so no more of it is read.
        unsafe { call.run(&Collective::Allgather { input, output: whole.memory, blocks: whole.blocks }) }?;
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
    let own = Typed::input(input, sent, sent_type);
    let buffer = Varied::output(output, counts, displacements, Types::One(received_type.get()));
    let mut list = BlockList::new();
    // SAFETY: the arrays have an item for each rank.
    let whole = unsafe { Divided::varied(call, &buffer, &mut list) }?;
    let (mut input, len) = own_block(call, own, &whole, received_type.get())?;
    let (_, room) = whole.block(call.rank());
    if len < room {
        // The others cannot know that this rank sends less, so the rest of its block goes to them too.
        // SAFETY: the standard gives the arrays an item for this rank.
        let block = unsafe { buffer.part(call.rank(), &mut None) }?;
        input = call.memory(own.data()?.extended_by(block));
    }
    call.bytes = len;
    if whole.total(call.size()) > 0 {
        // SAFETY: the input has been extended to this rank's block, if it was shorter, so all that is read exists.
        unsafe { call.run(&Collective::Allgather { input, output: whole.memory, blocks: whole.blocks }) }?;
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
        (Typed::input(input, sent, sent_type), Typed::output(output, received, received_type));
    let mut incoming = Divided::equal(call, first_received)?;
    let room = incoming.total(1);
    if first_sent.is_in_place() {
        // SAFETY: in place, the output's blocks are both sent and overwritten, as the transport allows.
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
        // SAFETY: the longer side has been shortened, so both have a block of the same length for each rank.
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
    let input = Varied::input(input, sent, sent_at, sent_type);
    let output = Varied::output(output, received, received_at, received_type);
    // SAFETY: the standard gives each of the four arrays an item for each rank.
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
    let input = Varied::input(input, sent, sent_at, sent_types);
    let output = Varied::output(output, received, received_at, received_types);
    // SAFETY: the standard gives each of the six arrays an item for each rank.
    unsafe { exchange_varied(call, input, output) }
}

/// # Safety
///
/// Both are the arguments of this call.
unsafe fn exchange_varied(call: &mut Call<'_>, input: Varied, output: Varied) -> Outcome {
    let (mut sent, mut received) = (BlockList::new(), BlockList::new());
    // SAFETY: the output's arrays have an item for each rank.
    let incoming = unsafe { Divided::varied(call, &output, &mut received) }?;
    let outgoing = if is_in_place(input.address) {
        incoming
    } else {
        // SAFETY: so have the input's.
        unsafe { Divided::varied(call, &input, &mut sent) }?
    };
    let is_alias = input.address == output.address && input.counts == output.counts && input.types == output.types;
    if is_alias && !input.address.is_null() && input.displacements == output.displacements {
        allow_copy_alias()?;
    }
    // SAFETY: the blocks lie where the program's counts and displacements say. In place, the two sides are one.
    unsafe { exchange(call, &outgoing, &incoming) }
}

/// # Safety
///
/// Both are made from the arguments of this call.
#[inline(always)]
unsafe fn exchange(call: &mut Call<'_>, outgoing: &Divided<'_>, incoming: &Divided<'_>) -> Outcome {
    call.bytes = outgoing.total(call.size());
    let (input, output) = (outgoing.memory, incoming.memory);
    // SAFETY: the caller made both from the program's buffers, which MPI has until the call is complete.
    unsafe { call.run(&Collective::Alltoall { input, sent: outgoing.blocks, output, received: incoming.blocks }) }
}

#[inline(always)]
fn fits(len: usize, room: usize) -> Outcome {
    if len <= room { Ok(()) } else { Err(Stop::Truncated) }
}
