//! The operations of a domain.

use dapl_core::engine::{Adapter, State};

use super::{Buffer, Claim, EndpointId, Sink};
use crate::protocol::Protocol;
use crate::{Address, Completion, Error, Label, LinkKind, Peer, Selector, Status};

/// A locked [`Domain`](super::Domain). No call blocks.
///
/// A call that posts an operation and fails has no completion; one that succeeds has exactly one, bar `inject`.
pub struct Access<'a, S: Sink>(pub(super) &'a mut State<Protocol<S>>);

impl<S: Sink> Access<'_, S> {
    /// The domain's sink.
    #[inline(always)]
    pub fn sink(&mut self) -> &mut S {
        &mut self.0.handler.sink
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
        self.0.handler.open_endpoint(&mut self.0.adapter)
    }

    /// An endpoint's address.
    pub fn address(&mut self, endpoint: EndpointId) -> Result<Address, Error> {
        self.0.handler.address(endpoint)
    }

    /// The peer at `address`, the same one each time. No connection is made until it is needed.
    pub fn insert(&mut self, endpoint: EndpointId, address: &Address) -> Result<Peer, Error> {
        self.0.handler.insert(&self.0.adapter, endpoint, address)
    }

    /// The link of the open connection to `peer`, if there is one.
    pub fn link(&mut self, peer: Peer) -> Option<LinkKind> {
        self.0.handler.link(&self.0.adapter, peer)
    }

    /// Sends a copy of up to [`MAX_INJECT`](crate::limits::MAX_INJECT) bytes, with no completion.
    ///
    /// It fails with [`Error::TryAgain`] while too much is queued for the peer.
    #[inline(always)]
    pub fn inject(&mut self, to: Peer, label: Label, body: &Buffer) -> Result<(), Error> {
        if self.0.handler.try_short(&mut self.0.adapter, to, label, body) {
            return Ok(());
        }
        self.collect_credits(to);
        self.post(|protocol, adapter| protocol.send_copy(adapter, to, label, body, None))
    }

    /// As [`inject`](Self::inject), with a completion.
    #[inline]
    pub fn send_copy(
        &mut self,
        to: Peer,
        label: Label,
        body: &Buffer,
        completion: Completion,
        context: S::Context,
    ) -> Result<(), Error> {
        self.collect_credits(to);
        self.post(|protocol, adapter| protocol.send_copy(adapter, to, label, body, Some((completion, context))))
    }

    /// Sends a message of any length.
    #[inline(always)]
    pub fn send(
        &mut self,
        to: Peer,
        label: Label,
        body: Buffer,
        completion: Completion,
        context: S::Context,
    ) -> Result<(), Error> {
        if completion == Completion::Buffered && self.0.handler.try_short(&mut self.0.adapter, to, label, &body) {
            self.notify();
            self.sink().sent(context, Ok(()));
            return Ok(());
        }
        self.collect_credits(to);
        self.post(|protocol, adapter| protocol.send(adapter, to, label, body, (completion, context)))
    }

    /// A caller that only sends would otherwise never see its credits come back.
    #[inline(never)]
    fn collect_credits(&mut self, from: Peer) {
        if self.0.handler.awaits_credits(from) {
            self.0.progress();
        }
    }

    /// Receives one message.
    #[inline(always)]
    pub fn receive(
        &mut self,
        endpoint: EndpointId,
        selector: Selector,
        buffer: Buffer,
        context: S::Context,
    ) -> Result<(), Error> {
        self.post(
            #[inline(always)]
            |protocol, adapter| protocol.receive(adapter, endpoint, selector, buffer, context),
        )
    }

    /// Receives messages one after another into `buffer`, which is one run of bytes, until fewer than `min_free`
    /// are left or the next message does not fit.
    pub fn receive_many(
        &mut self,
        endpoint: EndpointId,
        selector: Selector,
        buffer: Buffer,
        min_free: usize,
        context: S::Context,
    ) -> Result<(), Error> {
        self.post(|protocol, adapter| protocol.receive_many(adapter, endpoint, selector, (buffer, min_free), context))
    }

    /// The early message that a receive would take. It makes no progress, so call it in a poll.
    #[inline]
    pub fn peek(&mut self, endpoint: EndpointId, selector: Selector) -> Result<Option<Status>, Error> {
        self.0.handler.peek(&mut self.0.adapter, endpoint, selector)
    }

    /// As [`peek`](Self::peek), and sets the message aside.
    pub fn claim(&mut self, endpoint: EndpointId, selector: Selector) -> Result<Option<(Status, Claim)>, Error> {
        self.0.handler.claim(&mut self.0.adapter, endpoint, selector)
    }

    /// Receives a claimed message.
    pub fn receive_claimed(&mut self, claim: Claim, buffer: Buffer, context: S::Context) -> Result<(), Error> {
        self.post(|protocol, adapter| protocol.redeem(adapter, claim, Some((buffer, context))))
    }

    /// Drops a claimed message.
    pub fn discard(&mut self, claim: Claim) -> Result<(), Error> {
        self.post(|protocol, adapter| protocol.redeem(adapter, claim, None))
    }

    /// Ends the unmatched receive whose context `is_it` with [`Error::Canceled`]. False if there is none.
    pub fn cancel(&mut self, endpoint: EndpointId, is_it: impl FnMut(&S::Context) -> bool) -> bool {
        self.post(|protocol, _| protocol.cancel(endpoint, is_it))
    }

    /// About how much memory an endpoint's early messages take.
    pub fn early_bytes(&mut self, endpoint: EndpointId) -> usize {
        self.0.handler.early_bytes(endpoint)
    }

    /// Closes an endpoint's connections in good order, a step at a time, and cancels its receives. True once
    /// [`close_endpoint`](super::Domain::close_endpoint) would not wait.
    pub fn drain(&mut self, endpoint: EndpointId) -> bool {
        self.post(|protocol, adapter| protocol.drain(adapter, endpoint))
    }

    pub(super) fn free(&mut self, endpoint: EndpointId) -> Result<(), Error> {
        self.post(|protocol, adapter| protocol.free_endpoint(adapter, endpoint))
    }

    /// The layer below, for a fuzzer to tamper with.
    #[cfg(feature = "sim")]
    pub fn adapter(&mut self) -> &mut Adapter {
        &mut self.0.adapter
    }

    /// Causes a real remote access error on the open connection to `peer`. False if there is none.
    #[cfg(feature = "sim")]
    pub fn provoke_dto_error(&mut self, peer: Peer) -> bool {
        self.0.handler.provoke_dto_error(&mut self.0.adapter, peer)
    }

    /// For calls that may complete an operation for which another thread waits.
    #[inline(always)]
    pub(super) fn post<T>(&mut self, call: impl FnOnce(&mut Protocol<S>, &mut Adapter) -> T) -> T {
        self.0.notify();
        call(&mut self.0.handler, &mut self.0.adapter)
    }
}
