//! An arrival, lent to the handler where it lies.

use crate::types::Buffer;
use crate::types::buffer::Span;

/// The body of a message, for the length of one [`Handler::arrived`](crate::engine::Handler::arrived) call.
///
/// It can only be copied out, since it may lie in memory that the peer can rewrite. A body that the handler neither
/// copies nor lands is dropped.
pub struct Loan<'a> {
    present: Span<'a>,
    len: usize,
    destination: Option<Buffer>,
}

impl<'a> Loan<'a> {
    #[inline]
    pub(crate) fn new(present: Span<'a>, len: usize) -> Self {
        Self { present, len, destination: None }
    }

    /// The length of the whole body.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the body has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether all of the body is here. A short one always is: see [`WHOLE_BODY`](crate::engine::WHOLE_BODY).
    #[inline]
    pub fn is_whole(&self) -> bool {
        self.present.len == self.len
    }

    /// The body, if all of it is here.
    #[inline]
    pub fn whole(&self) -> Option<WholeBody<'a>> {
        self.is_whole().then_some(WholeBody(self.present))
    }

    /// Copies what is here, as far as it fits.
    #[inline(always)]
    pub fn copy_to(&self, destination: &mut Buffer) {
        destination.scatter(0, self.present);
    }

    /// Copies what is here, as far as it fits.
    #[inline(always)]
    pub fn copy_to_slice(&self, destination: &mut [u8]) {
        // SAFETY: the slice is borrowed for as long as the buffer lives.
        self.copy_to(&mut unsafe { Buffer::new(destination.as_mut_ptr(), destination.len()) });
    }

    /// Has the body put in `destination` as it comes, as far as it fits.
    /// [`Handler::landed`](crate::engine::Handler::landed) follows, before anything else from this endpoint.
    #[inline]
    pub fn land_in(&mut self, destination: Buffer) {
        self.destination = Some(destination);
    }

    #[inline]
    pub(super) fn into_destination(self) -> Option<Buffer> {
        self.destination
    }
}

/// A body that is all here, lent for the length of one call. Unlike a [`Loan`], it travels in two registers.
#[derive(Clone, Copy)]
pub struct WholeBody<'a>(pub(crate) Span<'a>);

impl WholeBody<'_> {
    /// Its length in bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    /// Whether it has no bytes.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0.len == 0
    }

    /// Copies it, if `destination` is one borrowed run of bytes that has room. Otherwise it does nothing.
    #[inline(always)]
    pub fn try_copy_to(self, destination: &mut Buffer) -> bool {
        destination.try_fill(self.0)
    }

    /// Copies it, as far as it fits.
    #[inline(always)]
    pub fn copy_to_slice(self, destination: &mut [u8]) {
        Loan::new(self.0, self.0.len).copy_to_slice(destination);
    }

    /// A copy on the heap.
    #[inline(always)]
    pub fn to_boxed(self) -> Box<[u8]> {
        self.0.to_boxed()
    }
}

/// What [`Handler::try_arrived`](crate::engine::Handler::try_arrived) did with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taken {
    /// Nothing has changed.
    No,
    /// It has taken the message.
    Yes,
    /// It has taken the message, and awaits no other. The pass leaves the ring alone, so that the caller gets this one
    /// sooner, and can post a receive for the next.
    Last,
}
