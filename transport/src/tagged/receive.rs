//! Receives as the caller sees them: posting, probing, claiming and cancelling.

use dapl_core::engine::{Adapter, Buffer};

use super::Tagged;
use super::queues::{EarlyBody, Queues, Receive, ReceiveMemory};
use crate::channel::{Body, Channels, Cost};
use crate::pool::Pool;
use crate::types::{Claim, EndpointId, Error, Pattern, Peer, Sink, Status};

impl<S: Sink> Tagged<S> {
    /// The short path of a receive: posts it if no early message could match and its source is connected. Otherwise it
    /// gives the buffer back, for [`receive`](Self::receive).
    #[inline(always)]
    pub fn try_post(
        &mut self,
        channels: &mut Channels,
        id: EndpointId,
        pattern: Pattern,
        buffer: Buffer,
        context: impl FnOnce(&mut S) -> S::Context,
    ) -> Result<(), Buffer> {
        let Some(queues) = self.endpoints.get_mut(id.index as usize) else { return Err(buffer) };
        if !can_only_wait(queues, channels, id, pattern) {
            return Err(buffer);
        }
        let context = context(&mut self.sink);
        queues.posted.push(pattern, Receive { context, memory: ReceiveMemory::Single(buffer) });
        Ok(())
    }

    /// The short path of a probe: true if it is sure to find nothing, and has nothing else to do.
    #[inline(always)]
    pub fn has_nothing_for(&self, channels: &mut Channels, id: EndpointId, pattern: Pattern) -> bool {
        self.endpoints.get(id.index as usize).is_some_and(
            #[inline(always)]
            |queues| can_only_wait(queues, channels, id, pattern),
        )
    }

    /// Whether an endpoint has neither a posted receive nor an early message, so that a new receive is next in line.
    #[inline(always)]
    pub fn is_idle(&self, id: EndpointId) -> bool {
        self.endpoints.get(id.index as usize).is_some_and(|queues| !queues.has_early() && queues.posted.is_empty())
    }

    /// The short path of a receive whose message is early: it takes one copy. Otherwise nothing changes.
    #[inline(always)]
    pub fn try_receive_early(
        &mut self,
        channels: &mut Channels,
        id: EndpointId,
        pattern: Pattern,
        buffer: &mut Buffer,
    ) -> Option<Status> {
        let queues = self.endpoints.get_mut(id.index as usize)?;
        if queues.serial != id.serial || pattern.source.is_some_and(|source| source.serial != id.serial) {
            return None;
        }
        let message = queues.try_take_early_into(pattern, buffer)?;
        channels.message_consumed(message.source.index, Cost::of(message.len));
        Some(message.status(message.len, 0))
    }

    /// Takes the oldest early message that matches, or else posts the receive.
    #[inline(always)]
    pub fn receive(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        id: EndpointId,
        pattern: Pattern,
        buffer: Buffer,
        context: S::Context,
    ) -> Result<(), Error> {
        self.check_pattern(pool, id, pattern)?;
        match self.endpoints[id.index as usize].take_early(pattern) {
            Some(message) => {
                let delivery = message.info().delivery_into(&buffer, context);
                self.deliver_early(&mut pool.channels, message.body, buffer, delivery);
            }
            None => self.post(adapter, pool, id, pattern, Receive { context, memory: ReceiveMemory::Single(buffer) }),
        }
        Ok(())
    }

    /// Fills a multi-receive buffer from the early messages, and posts it if it has room left.
    pub fn receive_many(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        id: EndpointId,
        pattern: Pattern,
        (memory, min_free): (Buffer, usize),
        context: S::Context,
    ) -> Result<(), Error> {
        self.check_pattern(pool, id, pattern)?;
        memory.contiguous().ok_or(Error::InvalidArgument("a multi-receive buffer is one run of bytes"))?;
        let endpoint = id.index as usize;
        let key = self.endpoints[endpoint].multi_recvs.add(memory, min_free);
        while self.endpoints[endpoint].multi_recvs.is_open(key) {
            let Some(info) = self.endpoints[endpoint].peek_early(pattern) else {
                self.post(adapter, pool, id, pattern, Receive { context, memory: ReceiveMemory::Multi(key) });
                break;
            };
            if let Some((buffer, delivery)) = self.reserve(endpoint, key, &info, context)
                && let Some(message) = self.endpoints[endpoint].take_early(pattern)
            {
                self.deliver_early(&mut pool.channels, message.body, buffer, delivery);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn post(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        id: EndpointId,
        pattern: Pattern,
        receive: Receive<S::Context>,
    ) {
        match expect_source(adapter, pool, pattern) {
            Ok(()) => self.endpoints[id.index as usize].posted.push(pattern, receive),
            Err(error) => self.fail_receive(id, receive, error),
        }
    }

    /// The early message that a receive would take.
    #[inline]
    pub fn peek(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        id: EndpointId,
        pattern: Pattern,
    ) -> Result<Option<Status>, Error> {
        self.check_pattern(pool, id, pattern)?;
        match self.endpoints[id.index as usize].peek_early(pattern) {
            Some(message) => Ok(Some(message.status(usize::MAX, 0))),
            None => expect_source(adapter, pool, pattern).map(|()| None),
        }
    }

    /// As [`peek`](Self::peek), and sets the message aside.
    pub fn claim(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        id: EndpointId,
        pattern: Pattern,
    ) -> Result<Option<(Status, Claim)>, Error> {
        self.check_pattern(pool, id, pattern)?;
        let queues = &mut self.endpoints[id.index as usize];
        let Some(message) = queues.take_early(pattern) else {
            return expect_source(adapter, pool, pattern).map(|()| None);
        };
        let status = message.info().status(usize::MAX, 0);
        Ok(Some((status, Claim { serial: id.serial, number: queues.claim(message) })))
    }

    /// Receives a claimed message, or with no receive, drops it. Either way its send succeeds.
    pub fn receive_claimed(
        &mut self,
        channels: &mut Channels,
        claim: Claim,
        receive: Option<(Buffer, S::Context)>,
    ) -> Result<(), Error> {
        let queues = self.endpoints.iter_mut().find(|queues| queues.serial == claim.serial);
        let message = queues
            .and_then(|queues| queues.take_claimed(claim.number))
            .ok_or(Error::InvalidArgument("no message is claimed by that: it was received, or its endpoint closed"))?;
        let info = message.info();
        match (receive, message.body) {
            (Some((buffer, context)), body) => {
                let delivery = info.delivery_into(&buffer, context);
                self.deliver_early(channels, body, buffer, delivery);
            }
            (None, EarlyBody::Stored(body)) => {
                channels.message_consumed(info.source.index, body.cost());
                let _ = channels.receive(info.source.index, Body::Stored(body), Buffer::empty(), None);
            }
            (None, EarlyBody::Loopback(_, sender)) => self.sink.sent(sender, Ok(())),
        }
        Ok(())
    }

    /// Ends the oldest unmatched receive with this cancel key. False if there is none.
    pub fn cancel_receive(&mut self, id: EndpointId, cancel_key: u64) -> bool {
        let Ok(queues) = self.queues(id) else { return false };
        let key_of = |receive: &Receive<S::Context>| S::cancel_key(&receive.context);
        let Some(key) = queues.posted.find_by_cancel_key(cancel_key, key_of) else { return false };
        let receive = queues.posted.remove(key);
        self.fail_receive(id, receive, Error::Canceled);
        true
    }

    /// Ends the unmatched receives whose source is `wanted`.
    #[cold]
    pub fn fail_receives(&mut self, id: EndpointId, error: &Error, wanted: impl Fn(Option<Peer>) -> bool) {
        let Ok(queues) = self.queues(id) else { return };
        for receive in queues.posted.extract(|pattern| wanted(pattern.source)) {
            self.fail_receive(id, receive, error.clone());
        }
    }

    #[cold]
    fn fail_receive(&mut self, id: EndpointId, Receive { context, memory }: Receive<S::Context>, error: Error) {
        let last = match memory {
            ReceiveMemory::Single(_) => true,
            ReceiveMemory::Multi(key) => self.endpoints[id.index as usize].multi_recvs.close(key),
        };
        self.sink.received(context, None, Err(error), last);
    }

    #[inline(always)]
    fn check_pattern(&mut self, pool: &Pool, id: EndpointId, pattern: Pattern) -> Result<(), Error> {
        if pattern.source.is_some_and(|source| source.serial != id.serial) {
            return Err(Error::UnknownPeer);
        }
        self.queues(id)?;
        pattern.source.map_or(Ok(()), |source| pool.check(source).map(drop))
    }
}

/// Whether the endpoint is open and has no early message, and the pattern names no source or a connected peer of it.
#[inline(always)]
fn can_only_wait<C>(queues: &Queues<C>, channels: &mut Channels, id: EndpointId, pattern: Pattern) -> bool {
    if queues.serial != id.serial || queues.has_early() {
        return false;
    }
    let Some(source) = pattern.source else { return true };
    let Some(channel) = channels.get_mut(source) else { return false };
    source.serial == id.serial && channel.is_open()
}

/// Makes sure of learning if the source that a pattern names can never send. Fails if that is known.
#[inline(always)]
fn expect_source(adapter: &mut Adapter, pool: &mut Pool, pattern: Pattern) -> Result<(), Error> {
    match pattern.source {
        Some(source) if !pool.channels[source.index].is_open() => pool.ensure_watched(adapter, source.index),
        _ => Ok(()),
    }
}
