//! The one send behind all `fi_*send*` calls. Each inlines it, so only its own branches are left.

use std::ptr::null_mut;

use hawser_transport::raw::Buffer;
use hawser_transport::{Completion, Error, Label, Peer};

use super::buffer::{Contiguous, Memory};
use super::endpoint;
use super::handle::{Access, Handle};
use super::objects::Operation;
use super::sys::*;
use super::transmit::{self, CallForm, report_refusal};

/// Posts a send.
///
/// # Safety
///
/// `ep` is open, and `memory` is lent until the send completes, or with `FI_INJECT` until this returns.
#[inline(always)]
pub unsafe fn post(ep: *mut fid_ep, memory: impl Memory, to: fi_addr_t, label: Label, form: CallForm) -> isize {
    // SAFETY: `ep` is open, as this function requires.
    unsafe { Handle::from_c(ep) }.enter_quickly(
        #[inline(always)]
        move |ep| {
            // SAFETY: this function requires that `memory` is lent for as long as the send uses it.
            let buffer = unsafe { memory.lend() }?;
            transmit::start(
                ep,
                to,
                entry_flags(label),
                form,
                #[inline(always)]
                move |access, peer, flags, operation| match flags & FI_INJECT {
                    0 => access.send(peer, label, buffer, completion_level(flags), operation),
                    _ => send_copy(access, peer, label, &buffer, flags, operation),
                },
            )
        },
    )
}

/// Sends a copy, with no entry on success.
///
/// # Safety
///
/// `ep` is open, and `memory` is readable.
#[inline(always)]
pub unsafe fn inject(ep: *mut fid_ep, memory: Contiguous, to: fi_addr_t, label: Label) -> isize {
    // SAFETY: `ep` is open, as this function requires.
    unsafe { Handle::from_c(ep) }.enter_quickly(
        #[inline(always)]
        move |ep| {
            // SAFETY: `memory` is readable, and both ways below copy it before they return.
            let buffer = unsafe { memory.lend() }?;
            ep.domain.with(
                #[inline(always)]
                move |access| {
                    let peer = endpoint::peer(access, ep.key, to)?;
                    let is_counted = access.sink().endpoints[ep.key].counter(FI_SEND).is_some();
                    if !is_counted && access.try_inject(peer, label.into(), &buffer) {
                        return Ok(());
                    }
                    // It may have to wait for a connection that never comes, and then it gets an error entry.
                    let operation = Operation::new(ep.key, null_mut(), entry_flags(label));
                    let flags = if is_counted { access.sink().endpoints[ep.key].tx.op_flags } else { 0 };
                    match send_copy(access, peer, label, &buffer, flags, operation) {
                        Err(error) if is_counted => report_refusal(access, operation, error),
                        posted => Ok(posted?),
                    }
                },
            )
        },
    )
}

#[inline(never)]
fn send_copy(
    access: &mut Access,
    peer: Peer,
    label: Label,
    buffer: &Buffer,
    flags: u64,
    operation: Operation,
) -> Result<(), Error> {
    access.send_copy(peer, label, buffer, completion_level(flags), operation)
}

#[inline(always)]
fn entry_flags(label: Label) -> u64 {
    FI_SEND | if label.tag.is_some() { FI_TAGGED } else { FI_MSG }
}

#[inline(always)]
fn completion_level(flags: u64) -> Completion {
    if flags & FI_MATCH_COMPLETE != 0 {
        Completion::Matched
    } else if flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0 {
        Completion::Delivered
    } else {
        Completion::Buffered
    }
}
