//! Puts, gets and atomics. Each ends once it has taken effect at its target.

use std::io::{IoSlice, IoSliceMut};
use std::mem::ManuallyDrop;
use std::time::Duration;

use super::operation::{self, Operation, lend, lend_mut};
use super::slots::{SlotId, Slots};
use super::{Endpoint, Request, SendBuffer};
use crate::raw::{self, Access, Buffer};
use crate::{AtomicOp, Datatype, Error, Peer, Place};

/// An atomic operation on a vector of up to [`MAX_ATOMIC`](crate::limits::MAX_ATOMIC) bytes, with its inputs.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a> {
    op: AtomicOp,
    datatype: Datatype,
    operand: &'a [u8],
    compare: &'a [u8],
}

impl<'a> Atomic<'a> {
    /// `operand` holds one value for each element. [`AtomicOp::Read`] takes none.
    pub fn new(op: AtomicOp, datatype: Datatype, operand: &'a [u8]) -> Self {
        Self { op, datatype, operand, compare: &[] }
    }

    /// Gives an operation that [compares](AtomicOp::compares) its values, one for each element.
    #[must_use]
    pub fn comparing(self, compare: &'a [u8]) -> Self {
        Self { compare, ..self }
    }

    fn post(
        self,
        access: &mut Access<'_, Slots>,
        (peer, at): (Peer, Place),
        result: Option<Buffer>,
        slot_id: SlotId,
    ) -> Result<(), Error> {
        // SAFETY: the inputs are copied before the call returns.
        let (operand, compare) = unsafe { (&lend(self.operand), &lend(self.compare)) };
        access.atomic(peer, at, raw::Atomic { op: self.op, datatype: self.datatype, operand, compare }, result, slot_id)
    }
}

/// Operations to one peer take effect in the order of posting, except that a get may read its bytes later.
///
/// They fail with [`Error::Refused`] if the peer has no such region, range or right, and then nothing has changed.
impl Endpoint {
    /// Writes `bytes` to a peer's region.
    pub fn put(&self, peer: Peer, at: Place, bytes: &[u8]) -> Result<(), Error> {
        self.put_vectored(peer, at, &[IoSlice::new(bytes)], None)
    }

    /// Writes `parts` one after another. With `data`, the peer then gets a [`Notice`](crate::Notice).
    pub fn put_vectored(&self, peer: Peer, at: Place, parts: &[IoSlice<'_>], data: Option<u64>) -> Result<(), Error> {
        // SAFETY: the put ends within this borrow, and only reads.
        let body = unsafe { Buffer::vector(parts.iter().map(|part| (part.as_ptr().cast_mut(), part.len()))) };
        operation::sent(self.run(None, |access, slot_id| access.put(peer, at, body, data, slot_id)))
    }

    /// Fills `buffer` from a peer's region.
    pub fn get(&self, peer: Peer, at: Place, buffer: &mut [u8]) -> Result<(), Error> {
        self.get_vectored(peer, at, &mut [IoSliceMut::new(buffer)])
    }

    /// Fills `parts` in turn from a peer's region.
    pub fn get_vectored(&self, peer: Peer, at: Place, parts: &mut [IoSliceMut<'_>]) -> Result<(), Error> {
        // SAFETY: the get ends within this borrow.
        let into = unsafe { Buffer::vector(parts.iter_mut().map(|part| (part.as_mut_ptr(), part.len()))) };
        operation::sent(self.run(None, |access, slot_id| access.get(peer, at, into, slot_id)))
    }

    /// Changes elements of a peer's region, each atomically, and puts their earlier values in `result`.
    ///
    /// ```
    /// use hawser_transport::{Atomic, AtomicOp, Datatype, Endpoint, RegionOptions};
    ///
    /// let (alice, bob) = (Endpoint::open()?, Endpoint::open()?);
    /// let counter = bob.register(40u64.to_ne_bytes(), RegionOptions::default())?;
    ///
    /// let (two, mut before) = (2u64.to_ne_bytes(), [0; 8]);
    /// let add = Atomic::new(AtomicOp::Sum, Datatype::U64, &two);
    /// alice.atomic(alice.insert(bob.address())?, counter.start(), add, Some(&mut before))?;
    /// assert_eq!((before, counter.close()), (40u64.to_ne_bytes(), 42u64.to_ne_bytes().to_vec()));
    /// # Ok::<(), hawser_transport::Error>(())
    /// ```
    pub fn atomic(
        &self,
        peer: Peer,
        at: Place,
        atomic: Atomic<'_>,
        mut result: Option<&mut [u8]>,
    ) -> Result<(), Error> {
        loop {
            // SAFETY: the operation ends within this borrow.
            let into = result.as_deref_mut().map(|result| unsafe { lend_mut(result) });
            match self.run(None, |access, slot_id| atomic.post(access, (peer, at), into, slot_id)) {
                Err(Error::TryAgain) => self.flush(Some(peer), Duration::MAX)?,
                outcome => return operation::sent(outcome),
            }
        }
    }

    /// Starts a [put](Self::put_vectored). It carries on if the request is dropped.
    pub fn start_put<B: SendBuffer>(&self, peer: Peer, at: Place, bytes: B, data: Option<u64>) -> Request<'_, (), B> {
        Request::lending(self, bytes, |body| self.post_put(peer, at, body, data))
    }

    fn post_put(&self, peer: Peer, at: Place, body: Buffer, data: Option<u64>) -> Operation {
        Operation::post(self, |access, slot_id| access.put(peer, at, body, data, slot_id))
    }

    /// Starts a [get](Self::get) of `buffer.len()` bytes.
    pub fn start_get(&self, peer: Peer, at: Place, buffer: Vec<u8>) -> Request<'_, ()> {
        self.start_fetching(buffer, |access, into, slot_id| access.get(peer, at, into, slot_id))
    }

    /// Starts an [atomic](Self::atomic), which fetches into `result` unless that is empty. It ends with
    /// [`Error::TryAgain`] if too much is queued for the peer.
    pub fn start_atomic(&self, peer: Peer, at: Place, atomic: Atomic<'_>, result: Vec<u8>) -> Request<'_, ()> {
        self.start_fetching(result, |access, into, slot_id| {
            atomic.post(access, (peer, at), Some(into).filter(|into| !into.is_empty()), slot_id)
        })
    }

    fn start_fetching(
        &self,
        buffer: Vec<u8>,
        post: impl FnOnce(&mut Access<'_, Slots>, Buffer, SlotId) -> Result<(), Error>,
    ) -> Request<'_, ()> {
        let mut buffer = ManuallyDrop::new(buffer);
        // SAFETY: the request keeps the bytes in place until the operation ends.
        let into = unsafe { lend_mut(&mut buffer) };
        Request::keeping(self, buffer, || Operation::post(self, |access, slot_id| post(access, into, slot_id)))
    }

    /// Waits up to `timeout` until whatever goes to `peer` next, message or not, is sure to take effect after all that
    /// has been started. Behind puts and atomics alone there is seldom a wait.
    pub fn fence(&self, peer: Peer, timeout: Duration) -> Result<(), Error> {
        let fenced = self.poll_or_wait(timeout, |access| match access.fence(peer) {
            Err(Error::TryAgain) => Ok(None),
            result => result.map(Some),
        });
        fenced?.ok_or(Error::TimedOut)
    }

    /// Waits up to `timeout` until the one-sided operations to `peer`, or to all peers, have ended. How each ended is
    /// its request's to tell.
    pub fn flush(&self, peer: Option<Peer>, timeout: Duration) -> Result<(), Error> {
        self.poll_or_wait(timeout, |access| Ok((access.unfinished(peer)? == 0).then_some(())))?.ok_or(Error::TimedOut)
    }
}
