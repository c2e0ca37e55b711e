//! Messages, as they arrive: each goes to the oldest receive that matches, or is stored.

use dapl_core::DtoError;
use dapl_core::engine::{Buffer, Head, Loan, WHOLE_BODY};

use super::credits::cost;
use super::inbox::{Arrival, Stored, StoredBody, Taken};
use super::pool::eager_limit;
use super::receive::Delivery;
use super::wire::{Header, Offer};
use super::{Chore, Message, Operation, Protocol, Work};
use crate::limits::{EARLY_BUDGET, PEER_WINDOW};
use crate::raw::Sink;
use crate::{Completion, Error};

/// An eager message whose body is still coming.
pub(super) struct Landing<C> {
    arrival: Arrival,
    ticket: Option<u32>,
    /// `None` if no receive matched when it began, so that it lands in a buffer of its own.
    pub delivery: Option<Delivery<C>>,
}

impl<S: Sink> Protocol<S> {
    /// The common case alone, kept apart so that it stays short: all of a message is here, and a plain receive near
    /// the front has room for it. False if it is any other, and then nothing has changed.
    #[inline(always)]
    pub(super) fn try_match(&mut self, index: usize, head: &Head, body: &Loan<'_>) -> bool {
        let Some((label, credits)) = Header::decode_plain(head).filter(|_| body.is_whole()) else { return false };
        let peer = &mut self.peers[index];
        let arrival = Arrival { source: peer.handle, label, len: body.len() };
        let inbox = &mut self.endpoints[peer.endpoint].inbox;
        let Some((mut buffer, context)) = inbox.take_plain_receive(&arrival) else { return false };
        body.copy_to(&mut buffer);
        drop(buffer);
        self.sink.received(context, Some(&arrival.status(arrival.len, 0)), Ok(()), true);
        peer.count_received(arrival.len);
        if peer.credits.matched(cost(arrival.len)) | (peer.credits.earn(credits) && !peer.backlog.is_empty()) {
            self.note_credits(index as u32);
        }
        true
    }

    #[inline(always)]
    pub(super) fn eager_arrived(&mut self, index: u32, header: Header, body: &mut Loan<'_>) -> Result<(), DtoError> {
        if body.len() > PEER_WINDOW {
            return Err(DtoError::BadResponse);
        }
        let peer = &self.peers[index as usize];
        let (endpoint, arrival) =
            (peer.endpoint, Arrival { source: peer.handle, label: header.label, len: body.len() });
        match self.match_receive(endpoint, &arrival) {
            Some((mut buffer, delivery)) if body.is_whole() => {
                body.copy_to(&mut buffer);
                self.credit_matched(index, cost(arrival.len));
                self.count_arrival(index, arrival.len, header.ticket);
                self.finish(endpoint, &delivery, Ok(()));
            }
            None if arrival.len <= WHOLE_BODY && body.is_whole() => {
                let mut bytes = [0; WHOLE_BODY];
                body.copy_to_slice(&mut bytes);
                self.count_arrival(index, arrival.len, header.ticket);
                self.store(endpoint, Stored { arrival, body: StoredBody::Short(bytes) });
            }
            receive => self.begin_landing(index, arrival, header.ticket, receive, body),
        }
        Ok(())
    }

    #[inline(never)]
    fn begin_landing(
        &mut self,
        index: u32,
        arrival: Arrival,
        ticket: Option<u32>,
        receive: Option<(Buffer, Delivery<S::Context>)>,
        body: &mut Loan<'_>,
    ) {
        let (buffer, delivery) = receive.unzip();
        body.land_in(buffer.unwrap_or_else(|| vec![0; arrival.len].into_boxed_slice().into()));
        self.peers[index as usize].landing = Some(Landing { arrival, ticket, delivery });
    }

    pub(super) fn eager_landed(&mut self, index: u32, buffer: Buffer) {
        let peer = &mut self.peers[index as usize];
        let (endpoint, Some(Landing { arrival, ticket, delivery })) = (peer.endpoint, peer.landing.take()) else {
            return;
        };
        self.count_arrival(index, arrival.len, ticket);
        match delivery {
            Some(delivery) => {
                drop(buffer);
                self.credit_matched(index, cost(arrival.len));
                self.finish(endpoint, &delivery, Ok(()));
            }
            // A receive may have been posted meanwhile.
            None => self.match_or_store(endpoint, Stored { arrival, body: StoredBody::Copied(buffer) }),
        }
    }

    #[inline(never)]
    pub(super) fn offer_arrived(&mut self, index: u32, header: Header, body: &Loan<'_>) -> Result<(), DtoError> {
        let offer = Offer::take(body)?;
        self.count_arrival(index, offer.message_len(), None);
        let peer = &self.peers[index as usize];
        let arrival = Arrival { source: peer.handle, label: header.label, len: offer.message_len() };
        let body = StoredBody::Offered {
            grant: offer.grant(),
            generation: peer.generation,
            ticket: offer.ticket(),
            wants_ack: header.ticket.is_some(),
        };
        self.match_or_store(peer.endpoint, Stored { arrival, body });
        Ok(())
    }

    pub(super) fn send_to_self(&mut self, index: u32, Message { label, body, report, copied }: Message<S::Context>) {
        let peer = &mut self.peers[index as usize];
        peer.count_received(body.len());
        (peer.counts.sent, peer.bytes_sent) = (peer.counts.received, peer.bytes_received);
        let (endpoint, arrival) = (peer.endpoint, Arrival { source: peer.handle, label, len: body.len() });
        let receive = self.match_receive(endpoint, &arrival);
        let (body, done) = match report {
            Some((completion, context))
                if receive.is_some() || completion == Completion::Matched || body.len() > eager_limit(None) =>
            {
                (StoredBody::Own(body, context), None)
            }
            _ => (StoredBody::Copied(if copied { body } else { body.to_owned() }), report),
        };
        match receive {
            Some((buffer, delivery)) => self.deliver(endpoint, Stored { arrival, body }, buffer, Some(delivery)),
            None => self.endpoints[endpoint].inbox.store(Stored { arrival, body }),
        }
        if let Some((_, context)) = done {
            self.sink.sent(context, Ok(()));
        }
    }

    #[inline(always)]
    fn match_receive(&mut self, endpoint: usize, arrival: &Arrival) -> Option<(Buffer, Delivery<S::Context>)> {
        loop {
            match self.endpoints[endpoint].inbox.take_receive(arrival)? {
                Taken::Receive(buffer, delivery) => return Some((buffer, delivery)),
                Taken::Spent(context) => self.give_back(context),
            }
        }
    }

    fn match_or_store(&mut self, endpoint: usize, stored: Stored<S::Context>) {
        match self.match_receive(endpoint, &stored.arrival) {
            Some((buffer, delivery)) => {
                self.credit_matched(stored.arrival.source.index, stored.cost());
                self.deliver(endpoint, stored, buffer, Some(delivery));
            }
            None => self.store(endpoint, stored),
        }
    }

    #[inline(always)]
    fn store(&mut self, endpoint: usize, stored: Stored<S::Context>) {
        let (peer, cost, inbox) = (stored.arrival.source.index, stored.cost(), &mut self.endpoints[endpoint].inbox);
        inbox.store(stored);
        let within_budget = inbox.early_bytes() <= EARLY_BUDGET;
        self.credit_stored(peer, cost, within_budget);
    }

    /// The whole of a message, or its offer, is here.
    #[inline(always)]
    fn count_arrival(&mut self, peer: u32, len: usize, ticket: Option<u32>) {
        self.peers[peer as usize].count_received(len);
        if let Some(ticket) = ticket {
            self.chores.push_back(Chore::Ack { peer, ticket });
        }
    }

    /// Gives a stored message to a receive, or with none, drops it.
    #[inline(always)]
    pub(super) fn consume(
        &mut self,
        endpoint: usize,
        stored: Stored<S::Context>,
        buffer: Buffer,
        delivery: Option<Delivery<S::Context>>,
    ) {
        self.credit_consumed(stored.arrival.source.index, stored.cost());
        self.deliver(endpoint, stored, buffer, delivery);
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        endpoint: usize,
        stored: Stored<S::Context>,
        mut buffer: Buffer,
        delivery: Option<Delivery<S::Context>>,
    ) {
        let Stored { arrival: Arrival { source, len, .. }, body } = stored;
        let mut result = Ok(());
        match body {
            StoredBody::Short(bytes) => buffer.copy_from_slice(&bytes[..len]),
            StoredBody::Copied(body) => buffer.copy_from(&body),
            StoredBody::Own(body, context) => {
                buffer.copy_from(&body);
                self.sink.sent(context, Ok(()));
            }
            StoredBody::Offered { grant, generation, ticket, wants_ack } => {
                let peer = &mut self.peers[source.index as usize];
                match &peer.last_failure {
                    Some(failure) if generation != peer.generation => result = Err(Error::Peer(failure.clone())),
                    _ => {
                        peer.operations += 1;
                        let (peer, work) = (source.index, Work::Pull { delivery, ticket: wants_ack.then_some(ticket) });
                        let cookie = self.operations.insert(Operation { peer, work }) as u64;
                        return self.chores.push_back(Chore::Pull { peer, into: buffer.truncated(len), grant, cookie });
                    }
                }
            }
        }
        if let Some(delivery) = delivery {
            self.finish(endpoint, &delivery, result);
        }
    }

    pub(super) fn pulled(&mut self, cookie: usize) {
        let Operation { peer, work: Work::Pull { delivery, ticket } } = self.operations.remove(cookie) else { return };
        self.chores.extend(ticket.map(|ticket| Chore::Ack { peer, ticket }));
        let peer = &mut self.peers[peer as usize];
        peer.operations -= 1;
        peer.pulls.received += 1;
        if let (endpoint, Some(delivery)) = (peer.endpoint, delivery) {
            self.finish(endpoint, &delivery, Ok(()));
        }
    }
}
