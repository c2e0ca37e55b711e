//! What every form of send comes to. Each form inlines this with its constants, leaving only its own branches.

use std::ffi::c_void;
use std::ptr::null_mut;

use hawser_transport::raw::{Buffer, Sink};
use hawser_transport::{Completion, Error, Label, Peer};

use super::buffer::{Memory, Span};
use super::endpoint;
use super::error::{Result, require};
use super::handle::{Access, enter_quickly};
use super::objects::Operation;
use super::sys::*;

/// Flags that would change a send's meaning, and are not offered.
const REFUSED: u64 = FI_FENCE | FI_TRIGGER | FI_MULTICAST | FI_COMMIT_COMPLETE;

/// A label with `data`, if `flags` say that it counts.
#[inline(always)]
pub fn with_data_if(flags: u64, label: Label, data: u64) -> Label {
    if flags & FI_REMOTE_CQ_DATA != 0 { label.with_data(data) } else { label }
}

/// Posts a send. Without `flags` it takes the endpoint's.
///
/// # Safety
///
/// `ep` is open, and `memory` is lent until the send completes, or with `FI_INJECT` until this returns.
#[inline(always)]
pub unsafe fn post(
    ep: *mut fid_ep,
    memory: impl Memory,
    to: fi_addr_t,
    label: Label,
    context: *mut c_void,
    flags: Option<u64>,
) -> isize {
    // SAFETY: as the caller promises.
    unsafe {
        enter_quickly(
            ep,
            #[inline(always)]
            move |ep| {
                require(flags.unwrap_or(0) & REFUSED == 0, FI_EBADFLAGS)?;
                let buffer = memory.lend()?;
                ep.domain.with(
                    #[inline(always)]
                    move |access| {
                        let peer = endpoint::peer(access, ep.key, to)?;
                        let side = access.sink().endpoints[ep.key].tx;
                        let flags = flags.unwrap_or(side.op_flags) | side.forced_flags;
                        let operation = Operation::new(ep.key, context, entry_flags(label) | flags & FI_COMPLETION);
                        if flags & FI_INJECT != 0 {
                            return send_copy(access, peer, label, &buffer, flags, operation);
                        }
                        let posted = access.send(peer, label, buffer, level(flags), operation);
                        posted.or_else(|error| refused(access, operation, error))
                    },
                )
            },
        )
    }
}

/// Sends a copy, with no entry on success.
///
/// # Safety
///
/// `ep` is open, and `memory` is readable.
#[inline(always)]
pub unsafe fn inject(ep: *mut fid_ep, memory: Span, to: fi_addr_t, label: Label) -> isize {
    // SAFETY: as the caller promises.
    unsafe {
        enter_quickly(
            ep,
            #[inline(always)]
            move |ep| {
                let buffer = memory.lend()?;
                ep.domain.with(
                    #[inline(always)]
                    move |access| {
                        let peer = endpoint::peer(access, ep.key, to)?;
                        let endpoint = &access.sink().endpoints[ep.key];
                        if endpoint.counter(FI_SEND).is_some() {
                            let flags = endpoint.tx.op_flags;
                            let operation = Operation::new(ep.key, null_mut(), entry_flags(label));
                            return send_copy(access, peer, label, &buffer, flags, operation);
                        }
                        // With no context for an error entry to carry, a failed peer is this call's own error.
                        Ok(access.inject(peer, label, &buffer)?)
                    },
                )
            },
        )
    }
}

#[inline(never)]
fn send_copy(
    access: &mut Access,
    peer: Peer,
    label: Label,
    buffer: &Buffer,
    flags: u64,
    operation: Operation,
) -> Result {
    access.send_copy(peer, label, buffer, level(flags), operation).or_else(|error| refused(access, operation, error))
}

#[inline(always)]
fn entry_flags(label: Label) -> u64 {
    FI_SEND | if label.tag.is_some() { FI_TAGGED } else { FI_MSG }
}

#[inline(always)]
fn level(flags: u64) -> Completion {
    if flags & FI_MATCH_COMPLETE != 0 {
        Completion::Matched
    } else if flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) != 0 {
        Completion::Delivered
    } else {
        Completion::Buffered
    }
}

/// A failed peer gives an error entry, whether it failed before the call or after.
#[cold]
fn refused(access: &mut Access, operation: Operation, error: Error) -> Result {
    let Error::Peer(_) = error else { return Err(error.into()) };
    access.sink().sent(operation, Err(error));
    access.notify();
    Ok(())
}
