//! Regions, and the one-sided operations on them.

use std::sync::Arc;

use super::closing::CloseTimer;
use super::{Access, Atomic, Buffer, Domain, SegmentFile, Service, SharedSegment, Sink};
use crate::rma::Operation;
use crate::types::{Counted, Error, Peer, Place, RegionOptions};
use crate::worker::Worker;

/// Each operation completes through [`Sink::sent`] once it has taken effect at its target, or been refused there.
///
/// Those to one peer take effect in the order of posting, except that a get may read its bytes later. They may
/// complete in any order.
impl<S: Sink> Access<'_, S> {
    /// Offers `len` bytes at `start` to the peers of all the domain's endpoints, and gives the region's key.
    /// [`Sink::accessed`] is told of `context`.
    ///
    /// # Safety
    /// Until the region or the domain is closed, any thread may access those of the bytes that a peer asks for, as
    /// the rights allow. They are all mapped, unless the region starts at null or has over `isize::MAX` bytes. In such
    /// a region, an operation on bytes that this process could not touch is refused.
    pub unsafe fn register(
        &mut self,
        start: *mut u8,
        len: usize,
        options: RegionOptions,
        context: u64,
    ) -> Result<u64, Error> {
        // SAFETY: a region is removed only when it or the domain is closed, and the caller lends the bytes until then.
        let key = unsafe { self.0.handler.target.regions.register(start, len, options, context) }?;
        self.0.set_serves_peers(true);
        Ok(key)
    }

    /// Has `service` answer the [calls](Self::call_service) to a region, until that is closed.
    pub fn set_service(&mut self, key: u64, service: Arc<dyn Service>) -> Result<(), Error> {
        self.0.handler.target.regions.set_service(key, service)
    }

    /// Says that peers seldom wait for a region while this process computes, so the helper thread need not take over
    /// within a millisecond for its sake.
    pub fn clear_urgency(&mut self, key: u64) {
        self.0.handler.target.regions.clear_urgency(key);
        self.0.set_serves_peers(self.0.handler.target.regions.has_urgent());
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
        self.post_rma(to, Operation::put(at, body, false, data, context)?)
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
        // SAFETY: the operation is marked as copied, so its body is sent or copied before `post_rma` returns.
        let body = unsafe { body.alias() };
        self.post_rma(to, Operation::put(at, body, true, data, context)?)
    }

    /// Fills `into` from a peer's region.
    #[inline(always)]
    pub fn get(&mut self, from: Peer, at: Place, into: Buffer, context: S::Context) -> Result<(), Error> {
        self.post_rma(from, Operation::get(at, into, context)?)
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
        self.post(|worker, adapter| worker.post_atomic(adapter, (to, at), atomic, result, context))
    }

    /// Has the [`Service`] of a peer's region work on up to [`MAX_CALL`](crate::limits::MAX_CALL) bytes of `input`,
    /// and fill `output`. The input is copied, so it may fail as [`put_copy`](Self::put_copy) does.
    #[inline(always)]
    pub fn call_service(
        &mut self,
        to: Peer,
        at: Place,
        selector: u32,
        input: &Buffer,
        output: Buffer,
        context: S::Context,
    ) -> Result<(), Error> {
        // SAFETY: a call is marked as copied, so its input is sent or copied before `post_rma` returns.
        let input = unsafe { input.alias() };
        self.post_rma(to, Operation::call(at, selector, input, output, context)?)
    }

    /// Passes a segment over the open shm connection to a peer, and gives the key to send after it in a message.
    pub fn pass_segment(&mut self, to: Peer, file: &SegmentFile) -> Result<u64, Error> {
        self.post(|worker, adapter| worker.pass_segment(adapter, to, file))
    }

    /// Maps the segment of `len` bytes that a peer has passed under `key`.
    pub fn attach_segment(&mut self, from: Peer, key: u64, len: usize) -> Result<SharedSegment, Error> {
        self.post(|worker, adapter| worker.attach_segment(adapter, from, key, len))
    }

    /// Succeeds once whatever goes to `peer` next, message or not, is sure to take effect after all that has been
    /// posted to it. Until then it fails with [`Error::TryAgain`]. Behind puts and atomics alone there is seldom a wait.
    pub fn fence(&mut self, peer: Peer) -> Result<(), Error> {
        self.0.handler.fence(peer)
    }

    /// How many one-sided operations have not completed: of those to `peer`, or of all the domain's.
    pub fn unfinished(&mut self, peer: Option<Peer>) -> Result<usize, Error> {
        let worker = &self.0.handler;
        worker.initiator.unfinished(&worker.pool, peer)
    }

    #[inline(always)]
    fn post_rma(&mut self, to: Peer, operation: Operation<S::Context>) -> Result<(), Error> {
        self.post(
            #[inline(always)]
            |worker, adapter| worker.post_rma(adapter, to, operation),
        )
    }
}

impl<S: Sink> Domain<S> {
    /// Closes a region, so that no peer touches it once this returns.
    ///
    /// New operations are refused at once. Those under way get [`CLOSE_TIMEOUT`](crate::limits::CLOSE_TIMEOUT) to
    /// end, and then their connections are broken. Peers that hold grants must give them back in that time too. A fault
    /// of the network prolongs it by up to the host timeout.
    pub fn close_region(&self, key: u64) -> Result<(), Error> {
        self.with(|access| access.0.handler.target.regions.begin_closing(key))?;
        let mut timer = self.start_close_timer();
        self.take_back_grants(key, &mut timer, |_| ())?;
        let remove = |access: &mut Access<'_, S>| access.0.handler.target.regions.try_remove(key).then_some(());
        if self.with(remove).or_else(|| self.wait_to_close(&mut timer, remove)).is_none() {
            self.with(|access| access.post(|worker, adapter| worker.evict_region(adapter, key)));
        }
        self.with(|access| access.0.set_serves_peers(access.0.handler.target.regions.has_urgent()));
        Ok(())
    }

    /// Has an open region count these operations too, from when this returns. It waits as a close does.
    ///
    /// The region is also unpinned, so that peers reach the pages that are mapped there now.
    pub fn count_in_region(&self, key: u64, counted: Counted) -> Result<(), Error> {
        self.take_back_grants(key, &mut self.start_close_timer(), |worker| {
            worker.target.regions.count_too(key, counted)
        })
    }

    /// Runs `then` once no device reaches the region, and before it can be granted again.
    fn take_back_grants(
        &self,
        key: u64,
        timer: &mut CloseTimer,
        then: impl FnOnce(&mut Worker<S>),
    ) -> Result<(), Error> {
        let mut then = Some(then);
        // Another thread may end its own revocation meanwhile, and so let the region be granted again.
        let mut try_take_back = |access: &mut Access<'_, S>, may_wait: bool| {
            let (handler, adapter) = (&mut access.0.handler, &mut access.0.adapter);
            if let Err(error) = handler.target.regions.revoke_grants(adapter, &mut handler.pool.channels, key) {
                return Some(Err(error));
            }
            if may_wait && handler.target.regions.is_granted(adapter, &handler.pool.channels, key) {
                return None;
            }
            let then = then.take()?;
            access.post(|worker, adapter| {
                worker.target.regions.end_grants(adapter, key);
                then(worker);
            });
            Some(Ok(()))
        };
        let in_time = self.wait_to_close(timer, |access| try_take_back(access, true));
        in_time.or_else(|| self.with(|access| try_take_back(access, false))).unwrap_or(Ok(()))
    }
}
