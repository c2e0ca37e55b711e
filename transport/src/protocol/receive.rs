//! Receives, as the caller posts them.

use dapl_core::engine::{Adapter, Buffer};

use super::Protocol;
use super::inbox::{Receive, Shelf, Taken, pattern};
use crate::matching::{Key, Pattern};
use crate::raw::{Claim, EndpointId, Sink};
use crate::{Error, Peer, Selector, Status};

/// A receive that has met its message.
#[derive(Clone, Copy)]
pub(super) struct Delivery<C> {
    pub context: C,
    pub status: Status,
    /// The multi-receive buffer that it is part of.
    pub shelf: Option<u32>,
}

impl<S: Sink> Protocol<S> {
    #[inline(always)]
    pub fn receive(
        &mut self,
        adapter: &mut Adapter,
        id: EndpointId,
        selector: Selector,
        buffer: Buffer,
        context: S::Context,
    ) -> Result<(), Error> {
        self.check_source(id, selector)?;
        if self.endpoint(id)?.inbox.has_none_early(selector) {
            self.post(adapter, id, selector, Receive::One(buffer, context));
        } else {
            self.receive_early(adapter, id, selector, buffer, context);
        }
        Ok(())
    }

    #[inline(never)]
    fn receive_early(
        &mut self,
        adapter: &mut Adapter,
        id: EndpointId,
        selector: Selector,
        buffer: Buffer,
        context: S::Context,
    ) {
        match self.endpoints[id.index as usize].inbox.take_early(selector) {
            Some(stored) => {
                let delivery = Delivery { context, status: stored.arrival.status(buffer.len(), 0), shelf: None };
                self.consume(id.index as usize, stored, buffer, Some(delivery));
                self.do_chores(adapter);
            }
            None => self.post(adapter, id, selector, Receive::One(buffer, context)),
        }
    }

    #[inline(never)]
    pub fn receive_many(
        &mut self,
        adapter: &mut Adapter,
        id: EndpointId,
        selector: Selector,
        (memory, min_free): (Buffer, usize),
        context: S::Context,
    ) -> Result<(), Error> {
        self.check_source(id, selector)?;
        memory.contiguous().ok_or(Error::InvalidArgument("a multi-receive buffer is one run of bytes"))?;
        let shelf = self.endpoint(id)?.inbox.shelves.insert(Shelf {
            context,
            memory,
            used: 0,
            min_free,
            filling: 0,
            open: true,
        });
        while let inbox = &mut self.endpoints[id.index as usize].inbox
            && inbox.is_open(shelf)
        {
            let Some(arrival) = inbox.peek(selector) else {
                self.post(adapter, id, selector, Receive::Many(shelf));
                break;
            };
            match inbox.take_from_shelf(shelf, &arrival) {
                Taken::Receive(buffer, delivery) => {
                    if let Some(stored) = inbox.take_early(selector) {
                        self.consume(id.index as usize, stored, buffer, Some(delivery));
                    }
                }
                Taken::Spent(context) => self.give_back(context),
            }
        }
        self.do_chores(adapter);
        Ok(())
    }

    #[inline(always)]
    fn check_source(&mut self, id: EndpointId, selector: Selector) -> Result<(), Error> {
        match selector.source {
            Some(source) if source.serial != id.serial => Err(Error::UnknownPeer),
            Some(source) => self.endpoint(id).map(drop).and_then(|()| self.peer(source).map(drop)),
            None => Ok(()),
        }
    }

    #[inline(always)]
    fn post(&mut self, adapter: &mut Adapter, id: EndpointId, selector: Selector, receive: Receive<S::Context>) {
        let (queue, pattern) = pattern(selector);
        self.endpoints[id.index as usize].inbox.posted[queue].push(pattern, receive);
        if let Some(source) = selector.source
            && self.peers[source.index as usize].open_ep().is_none()
        {
            self.expect_unconnected(adapter, id, source);
        }
    }

    #[cold]
    fn expect_unconnected(&mut self, adapter: &mut Adapter, id: EndpointId, source: Peer) {
        if let Err(error) = self.expect(adapter, Some(source)) {
            self.fail_receives(id.index as usize, &error, |posted| posted.source == Some(source.index));
        }
    }

    /// The caller waits for a message: makes sure of learning if the peer that it names can never send one.
    #[inline(always)]
    fn expect(&mut self, adapter: &mut Adapter, source: Option<Peer>) -> Result<(), Error> {
        match source {
            Some(source) if self.peers[source.index as usize].open_ep().is_none() => {
                self.look_after(adapter, source.index)
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn peek(&mut self, adapter: &mut Adapter, id: EndpointId, selector: Selector) -> Result<Option<Status>, Error> {
        self.check_source(id, selector)?;
        match self.endpoint(id)?.inbox.peek(selector) {
            Some(arrival) => Ok(Some(arrival.status(usize::MAX, 0))),
            None => self.expect(adapter, selector.source).map(|()| None),
        }
    }

    pub fn claim(
        &mut self,
        adapter: &mut Adapter,
        id: EndpointId,
        selector: Selector,
    ) -> Result<Option<(Status, Claim)>, Error> {
        self.check_source(id, selector)?;
        let inbox = &mut self.endpoint(id)?.inbox;
        let Some(stored) = inbox.take_early(selector) else {
            return self.expect(adapter, selector.source).map(|()| None);
        };
        let status = stored.arrival.status(usize::MAX, 0);
        while inbox.claimed.contains_key(&inbox.next_claim) {
            inbox.next_claim = inbox.next_claim.wrapping_add(1);
        }
        let number = inbox.next_claim;
        inbox.claimed.insert(number, stored);
        inbox.next_claim = number.wrapping_add(1);
        Ok(Some((status, Claim { serial: id.serial, number })))
    }

    /// Receives a claimed message, or with no receive, drops it.
    pub fn redeem(
        &mut self,
        adapter: &mut Adapter,
        claim: Claim,
        receive: Option<(Buffer, S::Context)>,
    ) -> Result<(), Error> {
        let (index, stored) = (self.endpoints.iter_mut())
            .find(|(_, endpoint)| endpoint.serial == claim.serial)
            .and_then(|(index, endpoint)| Some((index, endpoint.inbox.claimed.remove(&claim.number)?)))
            .ok_or(Error::InvalidArgument("no message is claimed by that: it was received, or its endpoint closed"))?;
        let (buffer, context) = receive.unzip();
        let buffer = buffer.unwrap_or_else(Buffer::empty);
        let delivery =
            context.map(|context| Delivery { context, status: stored.arrival.status(buffer.len(), 0), shelf: None });
        self.consume(index, stored, buffer, delivery);
        self.do_chores(adapter);
        Ok(())
    }

    pub fn cancel(&mut self, id: EndpointId, mut is_it: impl FnMut(&S::Context) -> bool) -> bool {
        let found = self.endpoint(id).ok().and_then(|endpoint| {
            endpoint.inbox.receives().find(|(.., context)| is_it(context)).map(|(place, _, context)| (place, context))
        });
        found.map(|(place, context)| self.fail_receive(id.index as usize, place, context, Error::Canceled)).is_some()
    }

    pub fn early_bytes(&mut self, id: EndpointId) -> usize {
        self.endpoint(id).map_or(0, |endpoint| endpoint.inbox.early_bytes())
    }

    /// Ends the unmatched receives that are `doomed`.
    #[cold]
    pub(super) fn fail_receives(&mut self, endpoint: usize, error: &Error, doomed: impl Fn(&Pattern) -> bool) {
        let failing = self.endpoints[endpoint].inbox.receives().filter(|(_, pattern, _)| doomed(pattern));
        for (place, _, context) in failing.collect::<Vec<_>>() {
            self.fail_receive(endpoint, place, context, error.clone());
        }
    }

    fn fail_receive(&mut self, endpoint: usize, (queue, key): (usize, Key), context: S::Context, error: Error) {
        let inbox = &mut self.endpoints[endpoint].inbox;
        let last = match inbox.posted[queue].remove(key) {
            Receive::One(..) => true,
            Receive::Many(shelf) => inbox.close_shelf(shelf).is_some(),
        };
        self.sink.received(context, None, Err(error), last);
    }

    /// Reports a receive whose message is in its buffer, or cannot come.
    #[inline(always)]
    pub(super) fn finish(&mut self, endpoint: usize, delivery: &Delivery<S::Context>, result: Result<(), Error>) {
        let Delivery { context, status: status @ Status { len, message_len, .. }, shelf } = delivery;
        let result = match result {
            Ok(()) if len < message_len => Err(Error::Truncated { message_len: *message_len, buffer_len: *len }),
            result => result,
        };
        let last = shelf.is_none_or(|shelf| self.endpoints[endpoint].inbox.shelved(shelf as usize));
        self.sink.received(*context, Some(status), result, last);
    }

    /// Reports a multi-receive buffer that is finished though no message has just come into it.
    pub(super) fn give_back(&mut self, context: Option<S::Context>) {
        if let Some(context) = context {
            self.sink.received(context, None, Ok(()), true);
        }
    }
}
