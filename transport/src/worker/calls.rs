//! The calls from above that involve more than one part of a domain.

use std::mem;
use std::time::Duration;

use dapl_core::engine::{Adapter, Buffer, SegmentFile, SharedSegment};

use super::{Caller, Worker};
use crate::collective::Start;
use crate::rma::{Atomic, Operation};
use crate::types::{Address, EndpointId, Error, FailureKind, Peer, Place, Sink};

impl<S: Sink> Worker<S> {
    /// Opens an endpoint at a well-known address, or with none, at an address of its own.
    pub fn open_endpoint(&mut self, adapter: &mut Adapter, at: Option<&Address>) -> Result<EndpointId, Error> {
        let id = match at {
            Some(address) => self.pool.open_endpoint_at(adapter, address)?,
            None => self.pool.open_endpoint(adapter)?,
        };
        self.tagged.add_endpoint(id);
        Ok(id)
    }

    /// Takes the next step in closing an endpoint. True once all its connections have ended.
    pub fn drain(&mut self, adapter: &mut Adapter, id: EndpointId) -> bool {
        self.tagged.fail_receives(id, &Error::Closed, |_| true);
        self.collectives.close_groups(adapter, &mut self.pool, id);
        self.settle(adapter);
        let has_ended = self.pool.drain(adapter, id);
        if !has_ended {
            // No receive will take them now. Their senders may be waiting for that, and this endpoint for those senders.
            self.tagged.decline_early_messages(&mut self.pool.channels, id);
        }
        has_ended
    }

    /// Frees an endpoint at once, failing whatever is unfinished.
    pub fn free_endpoint(&mut self, adapter: &mut Adapter, id: EndpointId) -> Result<(), Error> {
        self.collectives.close_groups(adapter, &mut self.pool, id);
        self.settle(adapter);
        self.surveys.leave(adapter, id);
        self.pool.abort_endpoint(adapter, id)?;
        self.settle(adapter);
        self.tagged.remove_endpoint(&mut self.pool.channels, id);
        self.collectives.remove_endpoint(&self.pool.channels, id);
        self.settle(adapter);
        self.pool.remove_endpoint(id);
        Ok(())
    }

    pub fn connect_all(
        &mut self,
        adapter: &mut Adapter,
        id: EndpointId,
        peers: &[Peer],
        timeout: Duration,
        caller: Caller<S::Context>,
    ) -> Result<(), Error> {
        self.pool.connect_all(adapter, id, peers, timeout, self.callers.vacant_key() as u32)?;
        self.callers.insert(caller);
        Ok(())
    }

    #[inline(always)]
    pub fn post_rma(&mut self, adapter: &mut Adapter, to: Peer, operation: Operation<S::Context>) -> Result<(), Error> {
        let is_open = self.pool.channels.get_mut(to).is_some_and(|channel| channel.is_open());
        if !is_open && self.pool.is_loopback(self.pool.check(to)?) {
            self.target.serve_loopback(&mut self.tagged.sink, &self.pool, to.index, operation);
            return Ok(());
        }
        self.initiator.post(adapter, &mut self.pool, to.index, operation)
    }

    #[inline(always)]
    #[expect(unsafe_code, reason = "it lends the joined inputs for the length of the call")]
    pub fn post_atomic(
        &mut self,
        adapter: &mut Adapter,
        (to, at): (Peer, Place),
        atomic: Atomic<'_>,
        result: Option<Buffer>,
        context: S::Context,
    ) -> Result<(), Error> {
        let request = atomic.check(result.as_ref())?;
        let mut inputs = mem::take(&mut self.atomic_inputs);
        inputs.clear();
        atomic.operand.append_to(&mut inputs);
        atomic.compare.append_to(&mut inputs);
        // SAFETY: `inputs` outlives `post_rma`, which sends or copies an atomic's body before it returns.
        let body = unsafe { Buffer::new(inputs.as_mut_ptr(), inputs.len().min(request.body_len())) };
        let posted = self.post_rma(adapter, to, Operation::atomic(at, request, body, result, context));
        self.atomic_inputs = inputs;
        posted
    }

    /// Fails with `TryAgain` while a frame that is sent now could take effect before one that has been posted.
    pub fn fence(&mut self, to: Peer) -> Result<(), Error> {
        let peer = self.pool.check(to)?;
        let must_wait = self.initiator.can_be_overtaken(peer) || self.pool.channels[peer].has_unfinished_messages();
        if must_wait {
            return Err(Error::TryAgain);
        }
        self.initiator.fence_messages(&self.pool.channels[peer]);
        Ok(())
    }

    /// Removes a closing region at once, breaking the connections that still use it.
    pub fn evict_region(&mut self, adapter: &mut Adapter, key: u64) {
        for peer in self.target.users_of(key) {
            self.pool.fail(
                adapter,
                peer,
                FailureKind::Broken,
                "it was too slow to leave a region that was being closed",
            );
        }
        self.settle(adapter);
        self.target.regions.try_remove(key);
    }

    #[inline(always)]
    pub fn start_collective(
        &mut self,
        adapter: &mut Adapter,
        start: (Start<'_>, Option<Error>),
        timeout: Option<Duration>,
        context: S::Context,
    ) -> Result<(), Error> {
        self.collectives.start(adapter, &mut self.pool, start, timeout, self.callers.vacant_key() as u32)?;
        self.callers.insert(Caller::Sink(context));
        self.report_ended_collectives();
        Ok(())
    }

    pub fn pass_segment(&mut self, adapter: &mut Adapter, to: Peer, file: &SegmentFile) -> Result<u64, Error> {
        Ok(adapter.pass_segment(self.pool.open_ep(self.pool.check(to)?).unwrap_or_default(), file)?)
    }

    pub fn attach_segment(
        &mut self,
        adapter: &mut Adapter,
        from: Peer,
        key: u64,
        len: usize,
    ) -> Result<SharedSegment, Error> {
        Ok(adapter.attach_segment(self.pool.open_ep(self.pool.check(from)?).unwrap_or_default(), key, len)?)
    }
}
