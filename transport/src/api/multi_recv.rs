//! One buffer that receives many messages.

use std::future::poll_fn;
use std::mem::{self, ManuallyDrop};
use std::{fmt, slice};

use super::Endpoint;
use super::operation::{Operation, lend_mut};
use super::slots::Outcome;
use crate::{Error, Selector, Status};

/// A buffer that takes in message after message, each of which can be read while later ones land.
///
/// ```
/// use hawser_transport::Endpoint;
///
/// let endpoint = Endpoint::open()?;
/// let mut messages = endpoint.start_multi_recv(7, vec![0; 6], 3);
/// for word in [b"one", b"two"] {
///     endpoint.send(endpoint.insert(endpoint.address())?, 7, word)?;
/// }
/// while let Some((status, bytes)) = messages.wait()? {
///     println!("{bytes:?} from {:?}", status.source);
/// }
/// let buffer = messages.into_buffer();
/// # Ok::<(), hawser_transport::Error>(())
/// ```
///
/// Dropping it cancels it, and loses the messages that were not read.
#[must_use = "dropping a receive cancels it"]
pub struct MultiRecv<'e> {
    endpoint: &'e Endpoint,
    /// Stays `Pending` until the completions before the last have been taken.
    operation: Operation,
    buffer: Vec<u8>,
}

impl Endpoint {
    /// Starts to receive the messages that `selector` accepts into `buffer`, one behind another, until fewer than
    /// `min_free` bytes are left or the next does not fit. Only a first message that is too long is truncated.
    pub fn start_multi_recv(&self, selector: impl Into<Selector>, buffer: Vec<u8>, min_free: usize) -> MultiRecv<'_> {
        self.start_multi_selected(selector.into(), buffer, min_free)
    }

    fn start_multi_selected(&self, selector: Selector, buffer: Vec<u8>, min_free: usize) -> MultiRecv<'_> {
        let mut buffer = ManuallyDrop::new(buffer);
        // SAFETY: the bytes stay in place, and only reported messages are read before the operation ends.
        let lent = unsafe { lend_mut(&mut buffer) };
        let slot_id = self.domain.with(|access| {
            let slot_id = access.sink().open();
            if let Err(error) = access.receive_many(self.id, selector, lent, min_free, slot_id) {
                access.sink().complete(slot_id, Err(error), true);
            }
            slot_id
        });
        MultiRecv { endpoint: self, operation: Operation::Pending(slot_id), buffer: ManuallyDrop::into_inner(buffer) }
    }
}

impl MultiRecv<'_> {
    /// Makes progress without blocking. If this is true, [`wait`](Self::wait) returns at once.
    pub fn test(&mut self) -> bool {
        let Operation::Pending(slot_id) = self.operation else { return true };
        self.endpoint.domain.poll(|access| access.sink().is_ready(slot_id).then_some(())).is_some()
    }

    /// Blocks for the next message. Gives `None` once the buffer is used up or cancelled, and all has been read.
    ///
    /// Messages come as they finish landing, so a short one may pass a long one; [`Status::offset`] gives the order
    /// in which they matched. Messages may still follow an error.
    pub fn wait(&mut self) -> Result<Option<(Status, &[u8])>, Error> {
        let status = match self.next_outcome() {
            Ok(Some(status)) => status,
            Ok(None) | Err(Error::Canceled) => return Ok(None),
            Err(error) => return Err(error),
        };
        assert!(status.offset + status.len <= self.buffer.len(), "a message lies within its buffer");
        // SAFETY: in bounds, and nothing writes to a message once it is reported. No reference covers the rest of the
        // buffer, where others may be landing.
        let bytes = unsafe { slice::from_raw_parts(self.buffer.as_ptr().add(status.offset), status.len) };
        Ok(Some((status, bytes)))
    }

    /// As [`wait`](Self::wait), for `async` code. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<(Status, &[u8])>, Error> {
        poll_fn(|context| self.operation.poll_ready(self.endpoint, context)).await;
        self.wait()
    }

    /// Takes no more messages. Those that have matched can still be read.
    pub fn cancel(&self) {
        self.operation.cancel(self.endpoint);
    }

    /// Cancels, waits for any message that is still landing, and gives the buffer back.
    pub fn into_buffer(mut self) -> Vec<u8> {
        self.cancel();
        // The buffer's messages, and so their errors, are no longer wanted.
        let _ = self.operation.finish(self.endpoint);
        mem::take(&mut self.buffer)
    }

    fn next_outcome(&mut self) -> Outcome {
        if let Operation::Pending(slot_id) = self.operation {
            let earlier = self.endpoint.domain.wait(None, |access| {
                let slots = access.sink();
                slots.is_ready(slot_id).then(|| slots.take_earlier(slot_id))
            });
            if let Some(outcome) = earlier.flatten() {
                return outcome;
            }
        }
        self.operation.finish(self.endpoint)
    }
}

impl Drop for MultiRecv<'_> {
    fn drop(&mut self) {
        self.operation.abandon(self.endpoint, mem::take(&mut self.buffer), true);
    }
}

impl fmt::Debug for MultiRecv<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("MultiRecv").field(&self.operation).finish()
    }
}
