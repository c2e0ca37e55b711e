//! What the layer above installs on an engine.

#![deny(unsafe_code)]

use std::task::Waker;
use std::time::Duration;

use super::{Adapter, Buffer, Event, Head, Loan, Taken, WholeBody};
use crate::link::qp::MessageSink;
use crate::types::DtoError;

/// Takes an adapter's arrivals and events, on whichever thread holds the engine.
pub trait Handler: Send + 'static {
    /// A message begins on the endpoint with `context`. An error breaks the connection with that status.
    fn arrived(&mut self, context: u64, head: &Head, body: &mut Loan<'_>) -> Result<(), DtoError>;

    /// A shortcut for the common message, which shm tries first if all of the body is here.
    ///
    /// If the handler does not take the message, [`arrived`](Self::arrived) follows.
    #[inline(always)]
    fn try_arrived(&mut self, _context: u64, _head: &Head, _body: WholeBody<'_>) -> Taken {
        Taken::No
    }

    /// The body that [`Loan::land_in`] asked for is in `buffer`. If the connection ends first, this is never called.
    fn landed(&mut self, context: u64, buffer: Buffer);

    /// The peer has written `len` bytes to a region, with immediate data. It comes in order with the messages.
    fn written(&mut self, _context: u64, _immediate: u32, _len: usize) -> Result<(), DtoError> {
        Ok(())
    }

    /// A datagram has come to the datagram endpoint with `context`: whole, behind 40 bytes of routing header.
    fn datagram(&mut self, _context: u64, _bytes: &Loan<'_>) {}

    /// Anything else that happened.
    fn event(&mut self, adapter: &mut Adapter, event: Event);

    /// Ends each pass that did something: the place to send what the arrivals have made due.
    fn settle(&mut self, _adapter: &mut Adapter) {}

    /// Whether the passes since it was last asked have done anything that another thread may be waiting for.
    #[inline(always)]
    fn take_news(&mut self) -> bool {
        true
    }

    /// Whether it waits for something that no link tells of, such as a word in a shared segment.
    #[inline(always)]
    fn needs_polling(&self) -> bool {
        false
    }

    /// Ends every pass while it [needs polling](Self::needs_polling). True if it did anything.
    fn poll(&mut self, _adapter: &mut Adapter) -> bool {
        false
    }

    /// No pass will be made until a link has something, or for as long as this gives. Zero says that it did something.
    fn arm(&mut self, _adapter: &mut Adapter) -> Option<Duration> {
        None
    }

    /// The tasks to wake once the engine is unlocked.
    #[inline(always)]
    fn take_wakers(&mut self) -> Option<Vec<Waker>> {
        None
    }
}

impl<H: Handler> MessageSink for H {
    #[inline(always)]
    fn arrived(&mut self, context: u64, head: &Head, body: &mut Loan<'_>) -> Result<(), DtoError> {
        Handler::arrived(self, context, head, body)
    }

    #[inline(always)]
    fn try_arrived(&mut self, context: u64, head: &Head, body: WholeBody<'_>) -> Taken {
        Handler::try_arrived(self, context, head, body)
    }

    #[inline(always)]
    fn landed(&mut self, context: u64, buffer: Buffer) {
        Handler::landed(self, context, buffer);
    }

    #[inline(always)]
    fn written(&mut self, context: u64, immediate: u32, len: usize) -> Result<(), DtoError> {
        Handler::written(self, context, immediate, len)
    }
}
