//! Regions, and the one-sided operations on them.

use std::time::Instant;

use super::{Access, Buffer, Domain, EndpointId, Sink};
use crate::{AtomicOp, Datatype, Error, Peer, Place, RegionOptions};

/// An atomic operation on a vector, with its inputs.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a> {
    /// What to do to each element.
    pub op: AtomicOp,
    /// What the elements are.
    pub datatype: Datatype,
    /// One for each element. Empty for [`AtomicOp::Read`].
    pub operand: &'a Buffer,
    /// One for each element if the operation [compares](AtomicOp::compares), else empty.
    pub compare: &'a Buffer,
}

/// A peer's one-sided operation that has taken effect here.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Visit {
    /// The context that the region was registered with.
    pub region: u64,
    /// The endpoint that the peer addressed.
    pub endpoint: EndpointId,
    /// The peer.
    pub source: Peer,
    /// Where in the region, as peers name it.
    pub address: u64,
    /// How many of the region's bytes.
    pub len: usize,
    /// Whether it was a put, or an atomic other than a read.
    pub wrote: bool,
    /// Whether it was a get, or an atomic with a result.
    pub fetched: bool,
    /// A put's immediate data.
    pub data: Option<u64>,
}

/// Each operation completes through [`Sink::sent`] once it has taken effect at its target, or been refused there.
///
/// Those to one peer take effect in the order of posting, except that a get may read its bytes later. They may
/// complete in any order.
impl<S: Sink> Access<'_, S> {
    /// Offers `len` bytes at `start` to the peers of all the domain's endpoints, and gives the region's key.
    /// [`Sink::visited`] is told of `context`.
    ///
    /// # Safety
    /// Until the region or the domain is closed, any thread may access those of the bytes that a peer asks for, as
    /// the rights allow. A region may span unmapped memory only if no peer will ask for that.
    pub unsafe fn register(
        &mut self,
        start: *mut u8,
        len: usize,
        options: RegionOptions,
        context: u64,
    ) -> Result<u64, Error> {
        // SAFETY: the same contract.
        unsafe { self.0.handler.one_sided.regions.register(start, len, options, context) }
    }

    /// Writes `body` to a peer's region, and then shows `data` to its sink.
    #[inline(always)]
    pub fn put(
        &mut self,
        to: Peer,
        at: Place,
        body: Buffer,
        data: Option<u64>,
        context: S::Context,
    ) -> Result<(), Error> {
        self.post(|protocol, adapter| protocol.put(adapter, (to, at), body, false, data, context))
    }

    /// As [`put`](Self::put), for a copy of up to [`MAX_INJECT`](crate::limits::MAX_INJECT) bytes. It fails with
    /// [`Error::TryAgain`] while too much is queued for the peer.
    #[inline(always)]
    pub fn put_copy(
        &mut self,
        to: Peer,
        at: Place,
        body: &Buffer,
        data: Option<u64>,
        context: S::Context,
    ) -> Result<(), Error> {
        // SAFETY: the protocol is done with a copied body when it returns.
        let body = unsafe { body.alias() };
        self.post(|protocol, adapter| protocol.put(adapter, (to, at), body, true, data, context))
    }

    /// Fills `into` from a peer's region.
    #[inline(always)]
    pub fn get(&mut self, from: Peer, at: Place, into: Buffer, context: S::Context) -> Result<(), Error> {
        self.post(|protocol, adapter| protocol.get(adapter, (from, at), into, context))
    }

    /// Changes up to [`MAX_ATOMIC`](crate::limits::MAX_ATOMIC) bytes of a peer's region, each element atomically, and
    /// puts their earlier values in `result`. The inputs are copied, so it may fail as
    /// [`put_copy`](Self::put_copy) does.
    #[inline(always)]
    pub fn atomic(
        &mut self,
        to: Peer,
        at: Place,
        atomic: Atomic<'_>,
        result: Option<Buffer>,
        context: S::Context,
    ) -> Result<(), Error> {
        self.post(|protocol, adapter| protocol.atomic(adapter, (to, at), atomic, result, context))
    }

    /// Succeeds once whatever goes to `peer` next, message or not, is sure to take effect after all that has been
    /// posted to it. Until then it fails with [`Error::TryAgain`]. Behind puts and atomics alone there is seldom a wait.
    pub fn fence(&mut self, peer: Peer) -> Result<(), Error> {
        self.0.handler.fence(peer)
    }

    /// How many one-sided operations have not completed: of those to `peer`, or of all the domain's.
    pub fn unfinished(&mut self, peer: Option<Peer>) -> Result<usize, Error> {
        self.0.handler.unfinished(peer)
    }
}

impl<S: Sink> Domain<S> {
    /// Closes a region, so that no peer touches it once this returns.
    ///
    /// New operations are refused at once. Those under way get [`CLOSE_TIMEOUT`](crate::limits::CLOSE_TIMEOUT) to
    /// end, and then their connections are broken.
    pub fn close_region(&self, key: u64) -> Result<(), Error> {
        let remove = |access: &mut Access<'_, S>| access.0.handler.one_sided.regions.try_remove(key);
        let is_gone =
            self.with(|access| access.0.handler.one_sided.regions.begin_closing(key).map(|()| remove(access)))?;
        if !is_gone
            && self.wait(Some(Instant::now() + self.close_timeout), |access| remove(access).then_some(())).is_none()
        {
            self.with(|access| access.post(|protocol, adapter| protocol.evict(adapter, key)));
        }
        Ok(())
    }
}
