//! The collectives that only move bytes.

use std::ffi::c_void;

use hawser_transport::raw::{Block, Blocks, Collective, Group};

use super::argument::{inputs, require};
use super::groups::{call, hawser_group};
use super::result::{Result, hawser_result};

/// One member's part of a buffer. An array of them has one for each member, in any order and with any gaps.
#[repr(C)]
pub struct hawser_block {
    /// In bytes from the buffer's address.
    pub offset: isize,
    /// In bytes.
    pub length: usize,
}

const NULL_BUFFER: &str = "a buffer is null, but this member needs it";

/// A buffer of which this member uses `len` bytes.
#[inline(always)]
pub fn required_buffer(start: *const c_void, len: usize) -> Result<*mut u8> {
    require(!start.is_null() || len == 0, NULL_BUFFER).map(|()| start.cast_mut().cast())
}

/// A buffer that has a block for each member, and the length of this member's.
#[inline(always)]
pub fn blocks_in(start: *const c_void, blocks: Blocks<'_>, group: &Group) -> Result<(*mut u8, usize)> {
    match blocks {
        Blocks::Equal(len) => Ok((required_buffer(start, len)?, len)),
        Blocks::Varied(blocks) => {
            require(!start.is_null() || blocks.iter().all(|block| block.len == 0), NULL_BUFFER)?;
            Ok((start.cast_mut().cast(), blocks.get(group.rank()).map_or(0, |block| block.len)))
        }
    }
}

/// # Safety
///
/// `blocks` is null, or has one for each member for `'a`.
pub unsafe fn varied<'a>(blocks: *const hawser_block, group: &Group) -> Result<Blocks<'a>> {
    const { assert!(size_of::<hawser_block>() == size_of::<Block>()) };
    // SAFETY: there is a block for each member, and `Block` has the layout of `hawser_block`.
    unsafe { inputs(blocks.cast::<Block>(), group.size()) }.map(Blocks::Varied)
}

/// # Safety
///
/// As for [`varied`], at the root.
unsafe fn varied_at<'a>(root: usize, blocks: *const hawser_block, group: &Group) -> Result<Blocks<'a>> {
    // SAFETY: this member is the root, so it has a block for each member.
    if group.rank() == root { unsafe { varied(blocks, group) } } else { Ok(Blocks::Varied(&[])) }
}

/// The buffer that only the root has.
fn root_buffer(root: usize, start: *const c_void, blocks: Blocks<'_>, group: &Group) -> Result<*mut u8> {
    if group.rank() == root { Ok(blocks_in(start, blocks, group)?.0) } else { Ok(std::ptr::null_mut()) }
}

/// Ends at no member before all have begun it.
///
/// Like every collective, it ends with a `HAWSER_EVENT_DONE`, unless `context` is `HAWSER_BLOCKING`. Blocking calls are
/// the quicker within a host. Any number of the others may be under way at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_barrier(group: *mut hawser_group, context: *mut c_void) -> hawser_result {
    // SAFETY: hawser.h requires an open group, and a barrier has no buffers.
    unsafe { call(group, context, |_| Ok(Collective::Barrier)) }
}

/// Copies the root's buffer to the others'.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_broadcast(
    group: *mut hawser_group,
    root: usize,
    buffer: *mut c_void,
    length: usize,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group, and lends `buffer` until the collective ends.
    unsafe {
        call(group, context, |_| {
            Ok(Collective::Broadcast { root, buffer: required_buffer(buffer, length)?.into(), len: length })
        })
    }
}

fn gather<'a>(
    group: &Group,
    root: usize,
    (input, len): (*const c_void, usize),
    (output, blocks): (*mut c_void, Blocks<'a>),
) -> Result<Collective<'a>> {
    Ok(Collective::Gather {
        root,
        input: required_buffer(input, len)?.into(),
        len,
        output: root_buffer(root, output, blocks, group)?.into(),
        blocks,
    })
}

/// Puts each member's `length` bytes in the root's output, in rank order. Only the root needs one.
///
/// The root works in place if its `input` is its own block of `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_gather(
    group: *mut hawser_group,
    root: usize,
    input: *const c_void,
    output: *mut c_void,
    length: usize,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group, and lends `input` and `output` until the collective ends.
    unsafe { call(group, context, |group| gather(group, root, (input, length), (output, Blocks::Equal(length)))) }
}

/// As `hawser_gather`, with a length for each member. Only the root needs `blocks`, which divides its output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_gatherv(
    group: *mut hawser_group,
    root: usize,
    input: *const c_void,
    length: usize,
    output: *mut c_void,
    blocks: *const hawser_block,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group, and lends `input` and `output` until the collective ends. Each array has
    // a block for each member.
    unsafe {
        call(group, context, |group| gather(group, root, (input, length), (output, varied_at(root, blocks, group)?)))
    }
}

fn scatter<'a>(
    group: &Group,
    root: usize,
    (input, blocks): (*const c_void, Blocks<'a>),
    (output, len): (*mut c_void, usize),
) -> Result<Collective<'a>> {
    let input = root_buffer(root, input, blocks, group)?;
    Ok(Collective::Scatter { root, input: input.into(), blocks, output: required_buffer(output, len)?.into(), len })
}

/// Gives each member `length` bytes of the root's input, in rank order. Only the root needs one.
///
/// The root works in place if its `output` is its own block of `input`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_scatter(
    group: *mut hawser_group,
    root: usize,
    input: *const c_void,
    output: *mut c_void,
    length: usize,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group, and lends `input` and `output` until the collective ends.
    unsafe { call(group, context, |group| scatter(group, root, (input, Blocks::Equal(length)), (output, length))) }
}

/// As `hawser_scatter`, with a length for each member. Only the root needs `blocks`, which divides its input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_scatterv(
    group: *mut hawser_group,
    root: usize,
    input: *const c_void,
    blocks: *const hawser_block,
    output: *mut c_void,
    length: usize,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group, and lends `input` and `output` until the collective ends. Each array has
    // a block for each member.
    unsafe {
        call(group, context, |group| scatter(group, root, (input, varied_at(root, blocks, group)?), (output, length)))
    }
}

fn allgather<'a>(
    group: &Group,
    input: *const c_void,
    output: *mut c_void,
    blocks: Blocks<'a>,
) -> Result<Collective<'a>> {
    let (output, own) = blocks_in(output, blocks, group)?;
    Ok(Collective::Allgather { input: required_buffer(input, own)?.into(), output: output.into(), blocks })
}

/// Puts each member's `length` bytes in every output, in rank order.
///
/// A member works in place if its `input` is its own block of `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_allgather(
    group: *mut hawser_group,
    input: *const c_void,
    output: *mut c_void,
    length: usize,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group, and lends `input` and `output` until the collective ends.
    unsafe { call(group, context, |group| allgather(group, input, output, Blocks::Equal(length))) }
}

/// As `hawser_allgather`, with a block of `output` for each member. All members give the same lengths.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_allgatherv(
    group: *mut hawser_group,
    input: *const c_void,
    output: *mut c_void,
    blocks: *const hawser_block,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group, and lends `input` and `output` until the collective ends. Each array has
    // a block for each member.
    unsafe { call(group, context, |group| allgather(group, input, output, varied(blocks, group)?)) }
}

fn alltoall<'a>(
    group: &Group,
    (input, sent): (*const c_void, Blocks<'a>),
    (output, received): (*mut c_void, Blocks<'a>),
) -> Result<Collective<'a>> {
    let (input, output) = (blocks_in(input, sent, group)?.0, blocks_in(output, received, group)?.0);
    Ok(Collective::Alltoall { input: input.into(), sent, output: output.into(), received })
}

/// Puts block `j` of member `i`'s input in block `i` of member `j`'s output. Each block has `length` bytes.
///
/// A member works in place if its `input` is its `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_alltoall(
    group: *mut hawser_group,
    input: *const c_void,
    output: *mut c_void,
    length: usize,
    context: *mut c_void,
) -> hawser_result {
    let blocks = Blocks::Equal(length);
    // SAFETY: hawser.h requires an open group, and lends `input` and `output` until the collective ends.
    unsafe { call(group, context, |group| alltoall(group, (input, blocks), (output, blocks))) }
}

/// As `hawser_alltoall`, with blocks of any lengths. In place, `sent` and `received` are alike.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_alltoallv(
    group: *mut hawser_group,
    input: *const c_void,
    sent: *const hawser_block,
    output: *mut c_void,
    received: *const hawser_block,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open group, and lends `input` and `output` until the collective ends. Each array has
    // a block for each member.
    unsafe {
        call(group, context, |group| alltoall(group, (input, varied(sent, group)?), (output, varied(received, group)?)))
    }
}
