//! One posted operation, apart from its buffer: what blocking calls and requests have in common.

use std::mem;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::Endpoint;
use super::slots::{Outcome, SlotId, Slots};
use crate::raw::{Access, Buffer, Sink};
use crate::{Error, Status};

/// The operation may touch its buffer for as long as it is `Pending`.
#[derive(Debug)]
pub(super) enum Operation {
    Pending(SlotId),
    Ended(Outcome),
}

impl Operation {
    /// A posting error ends the operation as any other error does.
    #[inline]
    pub fn post(endpoint: &Endpoint, post: impl FnOnce(&mut Access<'_, Slots>, SlotId) -> Result<(), Error>) -> Self {
        endpoint.domain.with(|access| {
            let slot_id = access.sink().open();
            if let Err(error) = post(access, slot_id) {
                access.sink().complete(slot_id, Err(error), true);
            }
            access.sink().take_last(slot_id).map_or(Self::Pending(slot_id), Self::Ended)
        })
    }

    /// Makes one pass over the links. True once the operation has ended.
    pub fn test(&mut self, endpoint: &Endpoint) -> bool {
        self.end_with(|slot_id| endpoint.domain.poll(|access| access.sink().take_last(slot_id)))
    }

    /// True once the operation has ended, which is certain if there is no deadline.
    pub fn wait(&mut self, endpoint: &Endpoint, deadline: Option<Instant>) -> bool {
        self.end_with(|slot_id| endpoint.domain.wait(deadline, |access| access.sink().take_last(slot_id)))
    }

    #[inline]
    fn end_with(&mut self, take: impl FnOnce(SlotId) -> Option<Outcome>) -> bool {
        let Self::Pending(slot_id) = *self else { return true };
        take(slot_id).map(|outcome| *self = Self::Ended(outcome)).is_some()
    }

    /// Waits for the end, and takes its outcome.
    #[inline]
    pub fn finish(&mut self, endpoint: &Endpoint) -> Outcome {
        loop {
            match self {
                Self::Ended(outcome) => return mem::replace(outcome, Ok(None)),
                Self::Pending(_) => self.wait(endpoint, None),
            };
        }
    }

    /// Ready once a completion is waiting.
    pub fn poll_ready(&self, endpoint: &Endpoint, context: &Context<'_>) -> Poll<()> {
        let Self::Pending(slot_id) = *self else { return Poll::Ready(()) };
        if endpoint.domain.with(|access| access.sink().is_ready(slot_id)) {
            return Poll::Ready(());
        }
        endpoint.domain.progress();
        let waker = context.waker().clone();
        let (poll, _dropped_outside_the_lock) = endpoint.domain.with(|access| {
            if access.sink().is_ready(slot_id) {
                return (Poll::Ready(()), Some(waker));
            }
            access.hand_over();
            (Poll::Pending, access.sink().wake_later(slot_id, waker))
        });
        poll
    }

    /// Withdraws a receive that no message has matched.
    pub fn cancel(&self, endpoint: &Endpoint) -> bool {
        let Self::Pending(slot_id) = *self else { return false };
        endpoint.domain.with(|access| access.cancel(endpoint.id, Slots::cancel_key(&slot_id)))
    }

    /// Lets the operation end unobserved, and frees `buffer` when it has. A receive is withdrawn if it can be.
    #[inline]
    pub fn abandon(&self, endpoint: &Endpoint, buffer: impl Send + 'static, is_receive: bool) {
        if let Self::Pending(slot_id) = *self {
            Self::abandon_pending(slot_id, endpoint, Box::new(buffer), is_receive);
        }
    }

    fn abandon_pending(slot_id: SlotId, endpoint: &Endpoint, buffer: Box<dyn Send>, is_receive: bool) {
        if !endpoint.domain.is_inherited() {
            let _dropped_outside_the_lock = endpoint.domain.with(|access| {
                let waker = access.sink().abandon(slot_id, buffer);
                if is_receive {
                    access.cancel(endpoint.id, Slots::cancel_key(&slot_id));
                }
                waker
            });
        }
    }
}

#[inline]
pub(super) fn sent(outcome: Outcome) -> Result<(), Error> {
    outcome.map(drop)
}

#[inline]
pub(super) fn received(outcome: Outcome) -> Result<Status, Error> {
    outcome.and_then(|status| status.ok_or(Error::Canceled))
}

/// `None` if the timeout lies beyond the clock's range.
pub(super) fn deadline(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}

/// # Safety
///
/// The buffer must go to a send, and `bytes` must stay in place, unchanged, until that ends.
#[inline]
pub(super) unsafe fn lend(bytes: &[u8]) -> Buffer {
    // SAFETY: the caller keeps the memory valid, and a send only reads it.
    unsafe { Buffer::new(bytes.as_ptr().cast_mut(), bytes.len()) }
}

/// # Safety
///
/// `bytes` must stay in place until the receive ends, untouched but for the messages it has reported.
#[inline]
pub(super) unsafe fn lend_mut(bytes: &mut [u8]) -> Buffer {
    // SAFETY: the caller keeps the memory valid and leaves it alone.
    unsafe { Buffer::new(bytes.as_mut_ptr(), bytes.len()) }
}
