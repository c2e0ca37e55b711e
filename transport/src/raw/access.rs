//! The operations of a domain.

use dapl_core::LinkKind;
use dapl_core::engine::{Adapter, State};

use super::{Buffer, Claim, EndpointId, Envelope, Pattern, Sink};
use crate::tagged::SendRequest;
use crate::types::limits::MAX_INJECT;
use crate::types::{Address, Completion, Error, Peer, Status};
use crate::worker::Worker;

/// A locked [`Domain`](super::Domain). No call blocks.
///
/// A call that posts an operation and fails has no completion; one that succeeds has exactly one, bar `inject`.
pub struct Access<'a, S: Sink>(pub(super) &'a mut State<Worker<S>>);

impl<S: Sink> Access<'_, S> {
    /// The domain's sink.
    #[inline(always)]
    pub fn sink(&mut self) -> &mut S {
        &mut self.0.handler.tagged.sink
    }

    /// Has waiting threads look again, after a change to the sink.
    #[inline]
    pub fn notify(&mut self) {
        self.0.notify();
    }

    /// Says that the caller will not poll for now, so that the helper thread takes over at once.
    pub fn hand_over(&mut self) {
        self.0.hand_over();
    }

    /// Opens an endpoint, with an address of its own.
    pub fn open_endpoint(&mut self) -> Result<EndpointId, Error> {
        self.0.handler.open_endpoint(&mut self.0.adapter, None)
    }

    /// An endpoint's address.
    pub fn address(&mut self, endpoint: EndpointId) -> Result<Address, Error> {
        self.0.handler.pool.address(endpoint).cloned()
    }

    /// The peer at `address`, the same one each time. No connection is made until it is needed.
    pub fn insert(&mut self, endpoint: EndpointId, address: &Address) -> Result<Peer, Error> {
        self.0.handler.pool.insert(&self.0.adapter, endpoint, address)
    }

    /// The link of the open connection to `peer`, if there is one.
    pub fn link(&mut self, peer: Peer) -> Option<LinkKind> {
        self.0.handler.pool.link(&self.0.adapter, peer)
    }

    /// The RDMA port that the domain prefers and why, in words, if the verbs link is open.
    pub fn rdma_port(&self) -> Option<String> {
        self.0.adapter.rdma_port()
    }

    /// Sends a copy of up to [`MAX_INJECT`](crate::limits::MAX_INJECT) bytes, with no completion.
    ///
    /// It fails with [`Error::TryAgain`] while too much is queued for the peer.
    #[inline(always)]
    pub fn inject(&mut self, to: Peer, envelope: impl Into<Envelope>, body: &Buffer) -> Result<(), Error> {
        let envelope = envelope.into();
        if self.try_inject(to, envelope, body) {
            return Ok(());
        }
        self.inject_general(to, envelope, body)
    }

    #[inline(never)]
    fn inject_general(&mut self, to: Peer, envelope: Envelope, body: &Buffer) -> Result<(), Error> {
        let is_sent = body.len() <= MAX_INJECT
            && self.post(
                #[inline(always)]
                |worker, adapter| worker.pool.channels.try_inject_message(adapter, to, envelope, body),
            );
        if is_sent { Ok(()) } else { self.send_copied(to, envelope, body, Completion::Buffered, None) }
    }

    /// The short path of [`inject`](Self::inject): as [`try_send`](Self::try_send), within that call's limit.
    #[inline(always)]
    pub fn try_inject(&mut self, to: Peer, envelope: Envelope, body: &Buffer) -> bool {
        body.len() <= MAX_INJECT && self.try_send(to, envelope, body)
    }

    /// As [`inject`](Self::inject), with a completion.
    #[inline]
    pub fn send_copy(
        &mut self,
        to: Peer,
        envelope: impl Into<Envelope>,
        body: &Buffer,
        completion: Completion,
        context: S::Context,
    ) -> Result<(), Error> {
        self.send_copied(to, envelope.into(), body, completion, Some(context))
    }

    /// Sends a message of any length.
    #[inline(always)]
    pub fn send(
        &mut self,
        to: Peer,
        envelope: impl Into<Envelope>,
        body: Buffer,
        completion: Completion,
        context: S::Context,
    ) -> Result<(), Error> {
        let envelope = envelope.into();
        if completion == Completion::Buffered && self.try_send(to, envelope, &body) {
            self.notify();
            self.sink().sent(context, Ok(()));
            return Ok(());
        }
        self.send_general(SendRequest { to, envelope, body, is_copied: false, completion, context: Some(context) })
    }

    /// The short path of a send. True if the message has been written into the link, so that its buffer is free and it
    /// arrives without further calls. False if that would take more, and then nothing has happened.
    #[inline(always)]
    pub fn try_send(&mut self, to: Peer, envelope: Envelope, body: &Buffer) -> bool {
        match self.0.handler.pool.channels.get_mut(to) {
            Some(channel) => channel.try_send_message(&mut self.0.adapter, envelope, body),
            None => false,
        }
    }

    #[inline(never)]
    fn send_copied(
        &mut self,
        to: Peer,
        envelope: Envelope,
        body: &Buffer,
        completion: Completion,
        context: Option<S::Context>,
    ) -> Result<(), Error> {
        // SAFETY: the request is marked as copied, so its body is sent or copied before `send_general` returns.
        let body = unsafe { body.alias() };
        self.send_general(SendRequest { to, envelope, body, is_copied: true, completion, context })
    }

    #[inline(never)]
    fn send_general(&mut self, request: SendRequest<S::Context>) -> Result<(), Error> {
        if self.0.handler.pool.channels.get_mut(request.to).is_some_and(|channel| channel.should_poll_for_credits()) {
            self.0.progress();
        }
        self.post(|worker, adapter| worker.tagged.send(adapter, &mut worker.pool, request))
    }

    /// Lets sends of up to `bytes` to this endpoint complete without a receive. A long message that stays unmatched
    /// while the endpoint waits for something else is then copied into its memory.
    pub fn set_buffering_limit(&mut self, endpoint: EndpointId, bytes: usize) -> Result<(), Error> {
        self.0.handler.tagged.set_buffering_limit(endpoint, bytes)
    }

    /// Tries to take back the unfinished send to `to` that has this [cancel key](Sink::cancel_key).
    ///
    /// A send that is queued, or waits for a receive to match it, ends with [`Error::Canceled`]. That needs no call of the
    /// peer's. Any other ends as it would have. The cost grows with the number of unfinished sends.
    pub fn cancel_send(&mut self, to: Peer, key: u64) {
        self.post(|worker, adapter| {
            if let Ok(peer) = worker.pool.check(to) {
                worker.tagged.cancel_send(adapter, &mut worker.pool, peer, key);
            }
        });
    }

    /// Receives one message.
    #[inline(always)]
    pub fn receive(
        &mut self,
        endpoint: EndpointId,
        pattern: impl Into<Pattern>,
        buffer: Buffer,
        context: S::Context,
    ) -> Result<(), Error> {
        let (pattern, worker) = (pattern.into(), &mut self.0.handler);
        match worker.tagged.try_post(&mut worker.pool.channels, endpoint, pattern, buffer, |_| context) {
            Ok(()) => Ok(()),
            Err(buffer) => self.receive_general(endpoint, pattern, buffer, context),
        }
    }

    #[inline(never)]
    fn receive_general(
        &mut self,
        endpoint: EndpointId,
        pattern: Pattern,
        mut buffer: Buffer,
        context: S::Context,
    ) -> Result<(), Error> {
        let State { adapter, handler, .. } = &mut *self.0;
        if let Some(status) = handler.try_receive_early(endpoint, pattern, &mut buffer) {
            handler.tagged.sink.received(context, Some(&status), Ok(()), true);
            handler.settle_arrivals(adapter);
            self.notify();
            return Ok(());
        }
        self.post(|worker, adapter| {
            worker.tagged.receive(adapter, &mut worker.pool, endpoint, pattern, buffer, context)
        })
    }

    /// Receives messages one after another into `buffer`, which is one run of bytes, until fewer than `min_free`
    /// are left or the next message does not fit.
    pub fn receive_many(
        &mut self,
        endpoint: EndpointId,
        pattern: impl Into<Pattern>,
        buffer: Buffer,
        min_free: usize,
        context: S::Context,
    ) -> Result<(), Error> {
        self.post(|worker, adapter| {
            worker.tagged.receive_many(adapter, &mut worker.pool, endpoint, pattern.into(), (buffer, min_free), context)
        })
    }

    /// The short path of a probe: true if [`peek`](Self::peek) or [`claim`](Self::claim) would find nothing. False says nothing.
    #[inline(always)]
    pub fn has_nothing_for(&mut self, endpoint: EndpointId, pattern: Pattern) -> bool {
        let worker = &mut self.0.handler;
        worker.tagged.has_nothing_for(&mut worker.pool.channels, endpoint, pattern)
    }

    /// The early message that a receive would take. It makes no progress, so call it in a poll.
    #[inline]
    pub fn peek(&mut self, endpoint: EndpointId, pattern: impl Into<Pattern>) -> Result<Option<Status>, Error> {
        self.post_quietly(|worker, adapter| worker.tagged.peek(adapter, &mut worker.pool, endpoint, pattern.into()))
    }

    /// As [`peek`](Self::peek), and sets the message aside.
    pub fn claim(
        &mut self,
        endpoint: EndpointId,
        pattern: impl Into<Pattern>,
    ) -> Result<Option<(Status, Claim)>, Error> {
        self.post_quietly(|worker, adapter| worker.tagged.claim(adapter, &mut worker.pool, endpoint, pattern.into()))
    }

    /// Receives a claimed message.
    pub fn receive_claimed(&mut self, claim: Claim, buffer: Buffer, context: S::Context) -> Result<(), Error> {
        self.post(|worker, _| worker.tagged.receive_claimed(&mut worker.pool.channels, claim, Some((buffer, context))))
    }

    /// Drops a claimed message.
    pub fn discard(&mut self, claim: Claim) -> Result<(), Error> {
        self.post(|worker, _| worker.tagged.receive_claimed(&mut worker.pool.channels, claim, None))
    }

    /// Ends the oldest unmatched receive that has this [cancel key](Sink::cancel_key), with [`Error::Canceled`]. False
    /// if there is none. It takes the same time however many are posted.
    pub fn cancel(&mut self, endpoint: EndpointId, key: u64) -> bool {
        self.post(|worker, _| worker.tagged.cancel_receive(endpoint, key))
    }

    /// About how much memory an endpoint's early messages take.
    pub fn early_bytes(&mut self, endpoint: EndpointId) -> usize {
        self.0.handler.tagged.early_bytes(endpoint)
    }

    /// Closes an endpoint's connections in good order, a step at a time, and cancels its receives. True once
    /// [`close_endpoint`](super::Domain::close_endpoint) would not wait.
    pub fn drain(&mut self, endpoint: EndpointId) -> bool {
        self.post(|worker, adapter| worker.drain(adapter, endpoint))
    }

    pub(super) fn free(&mut self, endpoint: EndpointId) -> Result<(), Error> {
        self.post(|worker, adapter| worker.free_endpoint(adapter, endpoint))
    }

    /// The layer below, for a fuzzer to tamper with.
    #[cfg(feature = "sim")]
    pub fn adapter(&mut self) -> &mut Adapter {
        &mut self.0.adapter
    }

    /// Causes a real remote access error on the open connection to `peer`. False if there is none.
    #[cfg(feature = "sim")]
    pub fn provoke_dto_error(&mut self, peer: Peer) -> bool {
        let pool = &self.0.handler.pool;
        let Some(ep) = pool.check(peer).ok().and_then(|peer| pool.open_ep(peer)) else { return false };
        // The peer never made this grant.
        self.0.adapter.pull(ep, Buffer::empty(), [u64::MAX; 2], u64::MAX);
        true
    }

    /// For calls that may complete an operation for which another thread waits.
    #[inline(always)]
    pub(super) fn post<T>(&mut self, call: impl FnOnce(&mut Worker<S>, &mut Adapter) -> T) -> T {
        self.0.notify();
        let outcome = call(&mut self.0.handler, &mut self.0.adapter);
        self.0.handler.settle(&mut self.0.adapter);
        outcome
    }

    /// For calls that are made in a waiting loop. They seldom complete anything, and must not wake other waiters then.
    #[inline(always)]
    fn post_quietly<T>(&mut self, call: impl FnOnce(&mut Worker<S>, &mut Adapter) -> T) -> T {
        let outcome = call(&mut self.0.handler, &mut self.0.adapter);
        if !self.0.handler.pool.is_settled() {
            self.post(|_, _| ());
        }
        outcome
    }
}
