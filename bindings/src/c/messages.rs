//! Tagged messages.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use hawser_transport::raw::{Buffer, Claim};
use hawser_transport::{Completion, Error, Label, Peer, Selector, Status, limits};
use zerocopy::TryFromBytes;

use self::hawser_completion::*;
use super::argument::{self, output, require, variant};
use super::endpoint::{Access, enter, hawser_endpoint};
use super::events::Context;
use super::peers::{hawser_peer, one_or_any};
use super::result::{Result, boundary, code, hawser_result};

/// The most bytes that can be injected at once.
pub const HAWSER_MAX_INJECT: usize = 8192;
const _: () = assert!(HAWSER_MAX_INJECT == limits::MAX_INJECT);

/// When a send ends.
#[repr(C)]
#[derive(TryFromBytes)]
pub enum hawser_completion {
    /// When its buffer is free. The message arrives without further calls.
    HAWSER_BUFFERED = 0,
    /// When the peer's endpoint has all of it.
    HAWSER_DELIVERED = 1,
    /// When a receive has taken it.
    HAWSER_MATCHED = 2,
}

/// A message that has arrived before any receive for it.
#[repr(C)]
pub struct hawser_message {
    /// Its sender.
    pub peer: hawser_peer,
    /// Its tag.
    pub tag: u64,
    /// Its length in bytes.
    pub length: usize,
    /// From `hawser_claim`, the right to receive it. From `hawser_probe`, 0.
    pub claim: u64,
}

#[inline(always)]
fn selector(peer: hawser_peer, tag: u64, ignore: u64) -> Selector {
    Selector { source: one_or_any(peer), tag: Some(tag), ignore }
}

/// Sends a copy of up to `HAWSER_MAX_INJECT` bytes. The buffer is free at once, and there is no event.
///
/// This is the quickest send. It gives `HAWSER_TRY_AGAIN` while too much is queued for the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_inject(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    tag: u64,
    buffer: *const c_void,
    length: usize,
) -> hawser_result {
    // SAFETY: hawser.h requires an open endpoint, or null.
    if let Some(endpoint) = unsafe { endpoint.as_ref() }
        && !buffer.is_null()
    {
        // SAFETY: hawser.h requires `length` readable bytes, which are copied before this returns.
        let body = unsafe { Buffer::new(buffer.cast_mut().cast(), length) };
        if endpoint.domain.try_short(
            #[inline(always)]
            |short| short.try_inject(Peer::from_bits(peer), tag.into(), &body),
        ) {
            return hawser_result::HAWSER_OK;
        }
    }
    // SAFETY: the arguments are this call's own.
    unsafe { inject(endpoint, peer, tag, buffer, length) }
}

/// # Safety
///
/// As for [`hawser_inject`].
#[inline(never)]
unsafe extern "C" fn inject(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    tag: u64,
    buffer: *const c_void,
    length: usize,
) -> hawser_result {
    code((|| {
        // SAFETY: hawser.h requires an open endpoint and `length` readable bytes, which are copied before this returns.
        let (endpoint, body) = unsafe { (enter(endpoint)?, argument::buffer(buffer, length)?) };
        endpoint.domain.with(
            #[inline(always)]
            |access| access.inject(Peer::from_bits(peer), Label::tagged(tag), &body),
        )
    })())
}

/// Starts to send a message of any length. It ends with a `HAWSER_EVENT_DONE` when `completion` says.
///
/// A long message stays with its sender until a receive matches it, whatever `completion` is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_send(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    tag: u64,
    buffer: *const c_void,
    length: usize,
    completion: MaybeUninit<hawser_completion>,
    context: *mut c_void,
) -> hawser_result {
    code((|| {
        // SAFETY: hawser.h requires an open endpoint, and lends the buffer until the send has its event.
        let (endpoint, body) = unsafe { (enter(endpoint)?, argument::buffer(buffer, length)?) };
        // SAFETY: `completion` was passed by C, so it is initialised.
        let completion = match unsafe { variant(completion, "that is no hawser_completion") }? {
            HAWSER_BUFFERED => Completion::Buffered,
            HAWSER_DELIVERED => Completion::Delivered,
            HAWSER_MATCHED => Completion::Matched,
        };
        let context = Context::with_event(context)?;
        endpoint.domain.with(
            #[inline(always)]
            |access| access.send(Peer::from_bits(peer), Label::tagged(tag), body, completion, context),
        )
    })())
}

/// Starts to receive the oldest message from `peer`, or `HAWSER_ANY_PEER`, whose tag equals `tag` in all but the bits
/// of `ignore`. It ends with a `HAWSER_EVENT_RECEIVED`.
///
/// A receive that names a peer fails if that peer does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_receive(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    tag: u64,
    ignore: u64,
    buffer: *mut c_void,
    capacity: usize,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open endpoint, or null.
    if let Some(endpoint) = unsafe { endpoint.as_ref() }
        && capacity <= limits::MAX_MESSAGE
        && !buffer.is_null()
    {
        // SAFETY: hawser.h lends the buffer until the receive has its event.
        let buffer = unsafe { Buffer::new(buffer.cast(), capacity) };
        let pattern = selector(peer, tag, ignore).into();
        if endpoint.domain.try_short(
            #[inline(always)]
            |short| short.try_post(endpoint.id, pattern, buffer, |_| Context::new(context)),
        ) {
            return hawser_result::HAWSER_OK;
        }
    }
    // SAFETY: the arguments are this call's own.
    unsafe { receive(endpoint, peer, tag, ignore, buffer, capacity, context) }
}

/// # Safety
///
/// As for [`hawser_receive`].
#[inline(never)]
unsafe extern "C" fn receive(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    tag: u64,
    ignore: u64,
    buffer: *mut c_void,
    capacity: usize,
    context: *mut c_void,
) -> hawser_result {
    code((|| {
        // SAFETY: hawser.h requires an open endpoint, and lends the buffer until the receive has its event.
        let (endpoint, buffer) = unsafe { (enter(endpoint)?, argument::buffer(buffer, capacity)?) };
        endpoint.domain.with(
            #[inline(always)]
            |access| access.receive(endpoint.id, selector(peer, tag, ignore), buffer, Context::new(context)),
        )
    })())
}

/// Ends one receive that was posted with `context` with `HAWSER_CANCELED`, unless a message has matched it.
///
/// Either way the receive has its event, which tells what became of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_cancel(endpoint: *mut hawser_endpoint, context: *mut c_void) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint. The context is only compared.
        let endpoint = unsafe { enter(endpoint) }?;
        endpoint.domain.with(|access| access.cancel(endpoint.id, context.addr() as u64));
        Ok(())
    })
}

/// # Safety
///
/// `endpoint` is null or open, and `message` is null or writable.
unsafe fn probe_with(
    endpoint: *mut hawser_endpoint,
    message: *mut hawser_message,
    mut find: impl FnMut(&mut Access<'_>, &hawser_endpoint) -> Result<Option<(Status, u64)>>,
) -> hawser_result {
    boundary(|| {
        // SAFETY: this function requires an endpoint that is null or open, and a message that is null or writable.
        let (endpoint, message) = unsafe { (enter(endpoint)?, output(message)?) };
        let found = endpoint.domain.poll(|access| find(access, endpoint).transpose());
        let (Status { source, label, message_len, .. }, claim) = found.unwrap_or(Err(Error::TryAgain))?;
        let (peer, tag) = (source.to_bits(), label.tag.unwrap_or(0));
        message.write(hawser_message { peer, tag, length: message_len, claim });
        Ok(())
    })
}

/// Makes progress, and describes the message that such a receive would take, or gives `HAWSER_TRY_AGAIN`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_probe(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    tag: u64,
    ignore: u64,
    message: *mut hawser_message,
) -> hawser_result {
    // SAFETY: hawser.h requires an open endpoint and a message to fill.
    unsafe {
        probe_with(endpoint, message, |access, endpoint| {
            Ok(access.peek(endpoint.id, selector(peer, tag, ignore))?.map(|status| (status, 0)))
        })
    }
}

/// As `hawser_probe`, and sets the message aside for `hawser_receive_claimed`, so that no other thread can take it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_claim(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    tag: u64,
    ignore: u64,
    message: *mut hawser_message,
) -> hawser_result {
    // SAFETY: hawser.h requires an open endpoint and a message to fill.
    unsafe {
        probe_with(endpoint, message, |access, endpoint| {
            let claimed = access.claim(endpoint.id, selector(peer, tag, ignore))?;
            Ok(claimed.map(|(status, claim)| (status, claim.into_bits())))
        })
    }
}

/// Starts to receive a claimed message. It ends with a `HAWSER_EVENT_RECEIVED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_receive_claimed(
    endpoint: *mut hawser_endpoint,
    claim: u64,
    buffer: *mut c_void,
    capacity: usize,
    context: *mut c_void,
) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint, and lends the buffer until the receive has its event.
        let (endpoint, buffer) = unsafe { (enter(endpoint)?, argument::buffer(buffer, capacity)?) };
        require(claim != 0, "the message was not claimed: use hawser_claim, not hawser_probe")?;
        endpoint.domain.with(|access| access.receive_claimed(Claim::from_bits(claim), buffer, Context::new(context)))
    })
}
