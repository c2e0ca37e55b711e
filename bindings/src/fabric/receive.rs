//! The one receive behind all `fi_*recv*` calls, and probes.

use std::ffi::c_void;

use hawser_transport::raw::{Claim, Sink};
use hawser_transport::{Error, FailureKind, Selector, Status};

use super::buffer::Memory;
use super::cq::{CqEntry, CqError};
use super::endpoint;
use super::error::{Errno, Result, peer_failure, require};
use super::handle::{Access, Handle};
use super::objects::Operation;
use super::sys::*;

/// Flags that would change a plain receive's meaning, and are not offered.
const UNSUPPORTED_FLAGS: u64 = FI_TRIGGER | FI_PEEK | FI_CLAIM | FI_DISCARD;

/// Posts a receive for `selector`, from `source`. Without `flags` it takes the endpoint's.
///
/// # Safety
///
/// `ep` is open, and `memory` is lent until the receive completes.
#[inline(always)]
pub unsafe fn post(
    ep: *mut fid_ep,
    memory: impl Memory,
    source: fi_addr_t,
    selector: Selector,
    context: *mut c_void,
    flags: Option<u64>,
) -> isize {
    let (kind, applicable) = if selector.tag.is_some() { (FI_TAGGED, !FI_MULTI_RECV) } else { (FI_MSG, !0) };
    // SAFETY: `ep` is open, as this function requires.
    unsafe { Handle::from_c(ep) }.enter_quickly(
        #[inline(always)]
        move |ep| {
            require(flags.unwrap_or(0) & (UNSUPPORTED_FLAGS | !applicable) == 0, FI_EBADFLAGS)?;
            // SAFETY: this function requires that `memory` is lent for as long as the receive uses it.
            let buffer = unsafe { memory.lend() }?;
            ep.domain.with(
                #[inline(always)]
                move |access| {
                    let selector = with_source(access, ep.key, selector, source)?;
                    let endpoint = &access.sink().endpoints[ep.key];
                    let (id, min_free) = (endpoint.id, endpoint.min_multi_recv);
                    let flags = (flags.unwrap_or(endpoint.rx.op_flags) | endpoint.rx.forced_flags) & applicable;
                    let mut operation =
                        Operation::new(ep.key, context, FI_RECV | kind | flags & (FI_COMPLETION | FI_MULTI_RECV));
                    let posted = if flags & FI_MULTI_RECV == 0 {
                        access.receive(id, selector, buffer, operation)
                    } else {
                        operation.base = buffer.contiguous().ok_or(Errno(FI_EINVAL))?.expose_provenance();
                        access.receive_many(id, selector, buffer, min_free, operation)
                    };
                    posted.or_else(|error| report_refusal(access, operation, error))
                },
            )
        },
    )
}

/// `FI_PEEK`: reports the first match, which `FI_CLAIM` also reserves and `FI_DISCARD` drops.
///
/// # Safety
///
/// `ep` is open, and with `FI_CLAIM` `context` is null or an `fi_context`.
pub unsafe fn peek(ep: *mut fid_ep, source: fi_addr_t, selector: Selector, context: *mut c_void, flags: u64) -> isize {
    // SAFETY: `ep` is open. The claim is written only to a context that is not null, and an `fi_context` has room for
    // it.
    unsafe {
        Handle::from_c(ep).enter(|ep| {
            let keeps_claim = flags & (FI_CLAIM | FI_DISCARD) == FI_CLAIM;
            require(!keeps_claim || !context.is_null(), FI_EINVAL)?;
            let operation = Operation::new(ep.key, context, FI_RECV | FI_TAGGED);
            let is_hit = ep.domain.with(|access| {
                let selector = with_source(access, ep.key, selector, source)?;
                let id = access.sink().endpoints[ep.key].id;
                let found = if flags & (FI_CLAIM | FI_DISCARD) == 0 {
                    access.peek(id, selector).transpose()
                } else {
                    access.claim(id, selector).transpose().map(|claimed| {
                        let (status, claim) = claimed?;
                        if keeps_claim {
                            context.cast::<u64>().write(claim.into_bits());
                        } else {
                            access.discard(claim)?;
                        }
                        Ok(status)
                    })
                };
                let is_hit = found.is_some();
                report_peek(access, ep.key, operation, found).map(|()| is_hit)
            })?;
            // A read that finds the miss's entry makes no progress, so this must. It comes after the look because
            // MPICH takes a message that arrives inside a probe to be older than those it has sent to itself.
            if !is_hit {
                ep.domain.poll(|_| None::<()>);
            }
            Ok(())
        })
    }
}

/// A probe has no other result than its entry, so it gets one even where completion is selective.
fn report_peek(
    access: &mut Access,
    key: usize,
    operation: Operation,
    found: Option<std::result::Result<Status, Error>>,
) -> Result {
    let objects = access.sink();
    let side = objects.endpoints[key].rx;
    match found {
        Some(Ok(status)) => {
            let entry = operation.entry(Some((&status, &objects.endpoints[key])));
            objects.report(side, CqEntry { len: status.message_len, ..entry });
        }
        // A correct MPI program may probe a rank that has finalized, and one never contacted is then unreachable.
        Some(Err(error)) if !matches!(peer_failure(&error), Some(FailureKind::Closed | FailureKind::Unreachable)) => {
            return report_refusal(access, operation, error);
        }
        _ => objects.report_failure(side, operation.entry(None), CqError::NoMessage),
    }
    access.notify();
    Ok(())
}

/// `FI_CLAIM` alone: receives the message reserved under `context`, or with `FI_DISCARD` drops it.
///
/// # Safety
///
/// `ep` is open, `context` is null or an `fi_context`, and `memory` is lent until the receive completes.
pub unsafe fn take_claimed(ep: *mut fid_ep, memory: impl Memory, context: *mut c_void, flags: u64) -> isize {
    // SAFETY: `ep` is open, the claim is read from the `fi_context` where `peek` wrote it, and `memory` is lent.
    unsafe {
        Handle::from_c(ep).enter(|ep| {
            let claim = Claim::from_bits(*context.cast::<u64>().as_ref().ok_or(Errno(FI_EINVAL))?);
            ep.domain.with(|access| {
                let side = access.sink().endpoints[ep.key].rx;
                let reported = (flags | side.forced_flags) & FI_COMPLETION;
                let operation = Operation::new(ep.key, context, FI_RECV | FI_TAGGED | reported);
                if flags & FI_DISCARD == 0 {
                    return Ok(access.receive_claimed(claim, memory.lend()?, operation)?);
                }
                access.discard(claim)?;
                if reported != 0 {
                    access.sink().report(side, operation.entry(None));
                    access.notify();
                }
                Ok(())
            })
        })
    }
}

/// Narrows `selector` to `source`, if endpoint `key` has `FI_DIRECTED_RECV`.
#[inline(always)]
fn with_source(access: &mut Access, key: usize, selector: Selector, source: fi_addr_t) -> Result<Selector> {
    let endpoint = &access.sink().endpoints[key];
    if source == FI_ADDR_UNSPEC || !endpoint.is_directed() {
        return endpoint.check_enabled().map(|()| selector);
    }
    Ok(selector.from(endpoint::peer(access, key, source)?))
}

/// A failed peer gives an error entry, whether it failed before the call or after.
#[cold]
fn report_refusal(access: &mut Access, operation: Operation, error: Error) -> Result {
    let Error::Peer(_) = error else { return Err(error.into()) };
    access.sink().received(operation, None, Err(error), true);
    access.notify();
    Ok(())
}
