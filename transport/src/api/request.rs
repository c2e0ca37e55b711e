//! Operations that own their buffers, for polled and `async` use.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::Endpoint;
use super::operation::{self, Operation, lend, lend_mut};
use super::slots::{Outcome, SlotId, Slots};
use crate::raw::{Access, Buffer};
use crate::{Completion, Error, Label, Peer, Selector, Status};

/// Bytes that a send can own, because they stay in place when their owner moves or is forgotten: `Vec<u8>`,
/// `Arc<[u8]>` (one payload for many sends) and `&'static [u8]`.
pub trait SendBuffer: Deref<Target = [u8]> + Send + Unpin + 'static + sealed::Sealed {}

impl SendBuffer for Vec<u8> {}
impl SendBuffer for Arc<[u8]> {}
impl SendBuffer for &'static [u8] {}

mod sealed {
    pub trait Sealed {}

    impl Sealed for Vec<u8> {}
    impl Sealed for std::sync::Arc<[u8]> {}
    impl Sealed for &'static [u8] {}
}

/// A receive (`T` is [`Status`]) or another operation (`T` is `()`) that is under way.
///
/// [`wait`](Self::wait) for it, or `.await` it on any executor. Either gives its result and, on error too, its buffer.
///
/// ```
/// use hawser_transport::{Completion, Endpoint};
///
/// let endpoint = Endpoint::open()?;
/// let receive = endpoint.start_recv(7, vec![0; 16]);
/// let send = endpoint.start_send(endpoint.insert(endpoint.address())?, 7, b"hello".to_vec(), Completion::Buffered);
///
/// let (status, buffer) = receive.wait();
/// assert_eq!(&buffer[..status?.len], b"hello");
/// send.wait().0?;
/// # Ok::<(), hawser_transport::Error>(())
/// ```
///
/// Dropping a request never blocks. A send carries on. A receive is cancelled, and if a message has already matched
/// it, that message is lost: to keep it, [`cancel`](Self::cancel) and then wait.
#[must_use = "a request's errors are seen only by waiting for it, and dropping a receive cancels it"]
pub struct Request<'e, T, B: SendBuffer = Vec<u8>> {
    endpoint: &'e Endpoint,
    operation: Operation,
    /// `None` once it has been given back.
    buffer: Option<B>,
    interpret: fn(Outcome) -> Result<T, Error>,
    is_receive: bool,
}

impl Endpoint {
    /// Starts to send `bytes`. The request ends once the message has come as far as `completion` says.
    #[inline]
    pub fn start_send<B: SendBuffer>(
        &self,
        peer: Peer,
        label: impl Into<Label>,
        bytes: B,
        completion: Completion,
    ) -> Request<'_, (), B> {
        let label = label.into();
        Request::lending(self, bytes, |lent| self.post_send(peer, label, lent, completion))
    }

    fn post_send(&self, peer: Peer, label: Label, lent: Buffer, completion: Completion) -> Operation {
        Operation::post(self, |access, slot_id| access.send(peer, label, lent, completion, slot_id))
    }

    /// Starts to [receive](Self::recv) a message of up to `buffer.len()` bytes. The buffer comes back with its length
    /// unchanged, ready for reuse; [`Status::len`] says how much of it is the message.
    #[inline]
    pub fn start_recv(&self, selector: impl Into<Selector>, buffer: Vec<u8>) -> Request<'_, Status> {
        self.start_selected(selector.into(), buffer)
    }

    fn start_selected(&self, selector: Selector, buffer: Vec<u8>) -> Request<'_, Status> {
        Request::receive(self, buffer, |access, lent, slot_id| access.receive(self.id, selector, lent, slot_id))
    }
}

impl<'e, B: SendBuffer> Request<'e, (), B> {
    /// An operation that reads `bytes`.
    #[inline]
    pub(super) fn lending(endpoint: &'e Endpoint, bytes: B, post: impl FnOnce(Buffer) -> Operation) -> Self {
        let bytes = ManuallyDrop::new(bytes);
        // SAFETY: the bytes stay in place, and are neither given back nor freed before the operation ends.
        let lent = unsafe { lend(&bytes) };
        Self::keeping(endpoint, bytes, || post(lent))
    }

    /// An operation that has been lent `buffer`, which a panic must therefore not free.
    #[inline]
    pub(super) fn keeping(endpoint: &'e Endpoint, buffer: ManuallyDrop<B>, post: impl FnOnce() -> Operation) -> Self {
        let operation = post();
        let buffer = Some(ManuallyDrop::into_inner(buffer));
        Self { endpoint, operation, buffer, interpret: operation::sent, is_receive: false }
    }
}

impl<'e> Request<'e, Status> {
    #[inline]
    pub(super) fn receive(
        endpoint: &'e Endpoint,
        buffer: Vec<u8>,
        post: impl FnOnce(&mut Access<'_, Slots>, Buffer, SlotId) -> Result<(), Error>,
    ) -> Self {
        let mut buffer = ManuallyDrop::new(buffer);
        // SAFETY: the bytes stay in place, and are neither given back nor freed before the operation ends.
        let lent = unsafe { lend_mut(&mut buffer) };
        let operation = Operation::post(endpoint, |access, slot_id| post(access, lent, slot_id));
        let buffer = Some(ManuallyDrop::into_inner(buffer));
        Self { endpoint, operation, buffer, interpret: operation::received, is_receive: true }
    }

    /// Ends the receive with [`Error::Canceled`], unless a message has matched it. Says whether it did.
    pub fn cancel(&self) -> bool {
        self.operation.cancel(self.endpoint)
    }
}

impl<T, B: SendBuffer> Request<'_, T, B> {
    /// Makes progress without blocking. Once this is true, [`wait`](Self::wait) returns at once.
    #[inline]
    pub fn test(&mut self) -> bool {
        self.operation.test(self.endpoint)
    }

    /// As [`test`](Self::test), but blocks for up to `timeout`.
    pub fn test_for(&mut self, timeout: Duration) -> bool {
        self.operation.wait(self.endpoint, operation::deadline(timeout))
    }

    /// Blocks until the operation ends, and gives its result and its buffer.
    #[inline]
    pub fn wait(mut self) -> (Result<T, Error>, B) {
        self.finish()
    }

    #[inline]
    fn finish(&mut self) -> (Result<T, Error>, B) {
        let result = (self.interpret)(self.operation.finish(self.endpoint));
        (result, self.buffer.take().expect("a request is not used again after it has given its result"))
    }
}

impl<T, B: SendBuffer> Future for Request<'_, T, B> {
    type Output = (Result<T, Error>, B);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(self.operation.poll_ready(self.endpoint, context));
        Poll::Ready(self.finish())
    }
}

impl<T, B: SendBuffer> Drop for Request<'_, T, B> {
    #[inline]
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.operation.abandon(self.endpoint, buffer, self.is_receive);
        }
    }
}

impl<T, B: SendBuffer> fmt::Debug for Request<'_, T, B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Request").field(&self.operation).finish()
    }
}
