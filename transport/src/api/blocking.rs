//! Calls on borrowed memory, which return only once the transport has let go of it.

use std::io::{IoSlice, IoSliceMut};
use std::time::{Duration, Instant};
use std::{mem, process};

use super::Endpoint;
use super::operation::{self, Operation, lend, lend_mut};
use super::slots::{Outcome, SlotId, Slots};
use crate::raw::{Access, Buffer};
use crate::{Completion, Error, Label, Peer, Selector, Status};

impl Endpoint {
    /// Sends `bytes`, and returns once they may be reused. The message then arrives without further calls.
    ///
    /// A long message waits for its receive, so two endpoints that both send first should
    /// [`start_recv`](Self::start_recv) beforehand.
    #[inline]
    pub fn send(&self, peer: Peer, label: impl Into<Label>, bytes: &[u8]) -> Result<(), Error> {
        self.send_until(peer, label, bytes, Completion::Buffered)
    }

    /// Sends `bytes`, and returns once the message has come as far as `completion` says.
    #[inline]
    pub fn send_until(
        &self,
        peer: Peer,
        label: impl Into<Label>,
        bytes: &[u8],
        completion: Completion,
    ) -> Result<(), Error> {
        // SAFETY: the send ends within this borrow.
        self.send_lent(peer, label.into(), unsafe { lend(bytes) }, completion)
    }

    /// Sends `parts` as one message, and returns once it has come as far as `completion` says.
    pub fn send_vectored(
        &self,
        peer: Peer,
        label: impl Into<Label>,
        parts: &[IoSlice<'_>],
        completion: Completion,
    ) -> Result<(), Error> {
        // SAFETY: the send ends within this borrow, and only reads.
        let buffer = unsafe { Buffer::vector(parts.iter().map(|part| (part.as_ptr().cast_mut(), part.len()))) };
        self.send_lent(peer, label.into(), buffer, completion)
    }

    /// Sends a copy of up to [`MAX_INJECT`](crate::limits::MAX_INJECT) bytes, and never waits.
    ///
    /// # Errors
    ///
    /// [`Error::TryAgain`] while too much is queued for `peer`.
    #[inline]
    pub fn inject(&self, peer: Peer, label: impl Into<Label>, bytes: &[u8]) -> Result<(), Error> {
        self.inject_labelled(peer, label.into(), bytes)
    }

    fn inject_labelled(&self, peer: Peer, label: Label, bytes: &[u8]) -> Result<(), Error> {
        // SAFETY: an inject copies the bytes before it returns.
        let buffer = unsafe { lend(bytes) };
        let attempt = self.domain.poll(|access| match access.inject(peer, label, &buffer) {
            Err(Error::TryAgain) => None,
            result => Some(result),
        });
        attempt.unwrap_or(Err(Error::TryAgain))
    }

    /// Receives the oldest message that `selector` accepts into the start of `buffer`.
    ///
    /// # Errors
    ///
    /// [`Error::Truncated`] if the message is too long: `buffer` holds its start, and the rest is dropped.
    /// [`Error::Peer`] if the sender fails. A receive from any source has no sender until a message matches it.
    #[inline]
    pub fn recv(&self, selector: impl Into<Selector>, buffer: &mut [u8]) -> Result<Status, Error> {
        // SAFETY: the receive ends within this borrow.
        self.recv_lent(selector.into(), unsafe { lend_mut(buffer) }, None)
    }

    /// As [`recv`](Self::recv), but fails with [`Error::TimedOut`] if no message matches within `timeout`. One that has
    /// matched by then is received in full, so a timeout never loses a message.
    pub fn recv_timeout(
        &self,
        selector: impl Into<Selector>,
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<Status, Error> {
        // SAFETY: the receive ends within this borrow.
        self.recv_lent(selector.into(), unsafe { lend_mut(buffer) }, operation::deadline(timeout))
    }

    /// As [`recv_timeout`](Self::recv_timeout), but fills `parts` in turn. [`Duration::MAX`] waits for ever.
    pub fn recv_vectored(
        &self,
        selector: impl Into<Selector>,
        parts: &mut [IoSliceMut<'_>],
        timeout: Duration,
    ) -> Result<Status, Error> {
        // SAFETY: the receive ends within this borrow.
        let buffer = unsafe { Buffer::vector(parts.iter_mut().map(|part| (part.as_mut_ptr(), part.len()))) };
        self.recv_lent(selector.into(), buffer, operation::deadline(timeout))
    }

    /// Describes the message that a receive with `selector` would take, and leaves it there. Waits up to `timeout`
    /// for one: [`Duration::ZERO`] only looks, and [`Duration::MAX`] waits for ever.
    pub fn peek(&self, selector: impl Into<Selector>, timeout: Duration) -> Result<Option<Status>, Error> {
        self.peek_selected(selector.into(), timeout)
    }

    fn peek_selected(&self, selector: Selector, timeout: Duration) -> Result<Option<Status>, Error> {
        self.poll_or_wait(timeout, |access| access.peek(self.id, selector))
    }

    /// Polls once if `timeout` is zero, and otherwise waits that long for `find` to give something.
    pub(super) fn poll_or_wait<T>(
        &self,
        timeout: Duration,
        mut find: impl FnMut(&mut Access<'_, Slots>) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        if timeout.is_zero() {
            self.domain.poll(|access| find(access).transpose()).transpose()
        } else {
            self.domain.wait(operation::deadline(timeout), |access| find(access).transpose()).transpose()
        }
    }

    fn send_lent(&self, peer: Peer, label: Label, buffer: Buffer, completion: Completion) -> Result<(), Error> {
        operation::sent(self.run(None, |access, slot_id| access.send(peer, label, buffer, completion, slot_id)))
    }

    fn recv_lent(&self, selector: Selector, buffer: Buffer, deadline: Option<Instant>) -> Result<Status, Error> {
        operation::received(self.run(deadline, |access, slot_id| access.receive(self.id, selector, buffer, slot_id)))
    }

    /// Posts an operation and stays until it has ended. At `deadline` it is withdrawn, if it still can be.
    #[inline]
    pub(super) fn run(
        &self,
        deadline: Option<Instant>,
        post: impl FnOnce(&mut Access<'_, Slots>, SlotId) -> Result<(), Error>,
    ) -> Outcome {
        let mut guard = None;
        let mut operation = Operation::post(self, |access, slot_id| {
            guard = Some(AbortOnUnwind);
            post(access, slot_id)
        });
        let timed_out = !operation.wait(self, deadline) && operation.cancel(self);
        let outcome = operation.finish(self);
        mem::forget(guard);
        if timed_out { Err(Error::TimedOut) } else { outcome }
    }
}

/// A panic, say in a log subscriber, would end the borrow of memory that a peer may still be writing.
pub(super) struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        process::abort();
    }
}
