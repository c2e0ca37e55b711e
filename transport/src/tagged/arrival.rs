//! Matching a message that arrives, and delivering a message into its receive.

use dapl_core::engine::{Buffer, Loan};

use super::Tagged;
use super::queues::{Delivery, EarlyBody, EarlyMessage, MessageInfo, Receive, ReceiveMemory};
use crate::channel::{Body, Channel, Channels, Progress, Token};
use crate::matching::Key;
use crate::types::limits::EARLY_BUDGET;
use crate::types::{Envelope, Error, PeerIndex, Sink, Status};
use crate::wire::DeclineReason;

impl<S: Sink> Tagged<S> {
    /// The short path of an arrival: copies a whole message from the link into a receive that is quickly found and has
    /// room for it, and completes that. False in any other case, and then nothing has changed.
    #[inline(always)]
    pub fn try_deliver(&mut self, channel: &Channel, envelope: Envelope, body: &Loan<'_>) -> bool {
        let message = MessageInfo { source: channel.peer(), envelope, len: body.len() };
        let posted = &mut self.endpoints[channel.endpoint().index as usize].posted;
        let has_room = |receive: &Receive<_>| matches!(&receive.memory, ReceiveMemory::Single(buffer) if buffer.len() >= message.len);
        let Some(Receive { context, memory: ReceiveMemory::Single(mut buffer) }) =
            posted.take_quickly(message.match_bits(), has_room)
        else {
            return false;
        };
        body.copy_to(&mut buffer);
        drop(buffer);
        self.sink.received(context, Some(&message.status(message.len, 0)), Ok(()), true);
        true
    }

    /// Delivers a message into the oldest receive that matches, or keeps it as an early message.
    #[inline(always)]
    pub fn arrived(&mut self, channels: &mut Channels, peer: PeerIndex, envelope: Envelope, body: Body<'_, '_>) {
        let endpoint = channels[peer].endpoint().index as usize;
        let message = MessageInfo { source: channels[peer].peer(), envelope, len: body.len() };
        let cost = body.cost();
        if let Some((buffer, delivery)) = self.match_receive(endpoint, &message) {
            channels.message_matched(peer, cost);
            self.deliver(channels, body, buffer, delivery);
        } else if let Some(mut stored) = channels.store(peer, body) {
            let queues = &mut self.endpoints[endpoint];
            channels.allow_buffering(peer, &mut stored, queues.buffering_limit);
            queues.push_early(EarlyMessage { source: message.source, envelope, body: EarlyBody::Stored(stored) });
            channels.message_stored(peer, cost, queues.early_bytes() <= EARLY_BUDGET);
        }
    }

    /// The sender wants the message with this ticket back. It gets it unless a receive has matched or claimed it.
    #[cold]
    pub fn cancel_arrived(&mut self, channels: &mut Channels, peer: PeerIndex, ticket: u32) {
        let channel = &channels[peer];
        let is_it = |message: &EarlyMessage<_>| {
            message.source.index == peer
                && matches!(&message.body, EarlyBody::Stored(body) if channels.ticket_of(peer, body) == Some(ticket))
        };
        let found = self.endpoints[channel.endpoint().index as usize].take_early_where(is_it);
        if let Some(EarlyMessage { body: EarlyBody::Stored(body), .. }) = found {
            channels.message_consumed(peer, body.cost());
            channels.decline(peer, body, DeclineReason::Canceled);
        }
    }

    /// Takes the oldest receive that matches, or room in it if it is a multi-receive buffer.
    #[inline(always)]
    pub(super) fn match_receive(
        &mut self,
        endpoint: usize,
        message: &MessageInfo,
    ) -> Option<(Buffer, Delivery<S::Context>)> {
        loop {
            let posted = &mut self.endpoints[endpoint].posted;
            let key = posted.find(message.match_bits())?;
            if let &Receive { context, memory: ReceiveMemory::Multi(buffer) } = posted.get(key) {
                match self.reserve_in_posted(endpoint, key, buffer, message, context) {
                    None => continue,
                    reserved => return reserved,
                }
            }
            if let Receive { context, memory: ReceiveMemory::Single(buffer) } = posted.remove(key) {
                let delivery = message.delivery_into(&buffer, context);
                return Some((buffer, delivery));
            }
        }
    }

    #[inline(never)]
    fn reserve_in_posted(
        &mut self,
        endpoint: usize,
        key: Key,
        buffer: u32,
        message: &MessageInfo,
        context: S::Context,
    ) -> Option<(Buffer, Delivery<S::Context>)> {
        let reserved = self.reserve(endpoint, buffer, message, context);
        let queues = &mut self.endpoints[endpoint];
        if !queues.multi_recvs.is_open(buffer) {
            queues.posted.remove(key);
        }
        reserved
    }

    /// Reserves room in a multi-receive buffer. One that has too little is closed, and given back if it is finished.
    pub(super) fn reserve(
        &mut self,
        endpoint: usize,
        buffer: u32,
        message: &MessageInfo,
        context: S::Context,
    ) -> Option<(Buffer, Delivery<S::Context>)> {
        let buffers = &mut self.endpoints[endpoint].multi_recvs;
        let reserved = buffers.reserve(buffer, message, context);
        if reserved.is_none() && buffers.close(buffer) {
            self.sink.received(context, None, Ok(()), true);
        }
        reserved
    }

    /// Gives an early message to the receive that has matched it.
    #[inline(always)]
    pub(super) fn deliver_early(
        &mut self,
        channels: &mut Channels,
        body: EarlyBody<S::Context>,
        mut buffer: Buffer,
        delivery: Delivery<S::Context>,
    ) {
        match body {
            EarlyBody::Stored(body) => {
                channels.message_consumed(delivery.status.source.index, body.cost());
                self.deliver(channels, Body::Stored(body), buffer, delivery);
            }
            EarlyBody::Loopback(body, sender) => {
                buffer.copy_from(&body);
                self.sink.sent(sender, Ok(()));
                self.report(channels, &delivery, Ok(()));
            }
        }
    }

    #[inline(always)]
    fn deliver(&mut self, channels: &mut Channels, body: Body<'_, '_>, buffer: Buffer, delivery: Delivery<S::Context>) {
        let token = Token::Receive(self.deliveries.vacant_key() as u32);
        match channels.receive(delivery.status.source.index, body, buffer, Some(token)) {
            Progress::Done => self.report(channels, &delivery, Ok(())),
            Progress::Pending => _ = self.deliveries.insert(delivery),
        }
    }

    /// The channel has returned the token of a delivery.
    pub fn delivery_ended(&mut self, channels: &Channels, number: u32, result: Result<(), Error>) {
        let delivery = self.deliveries.remove(number as usize);
        self.report(channels, &delivery, result);
    }

    /// Completes a receive whose message is in its buffer, or cannot come.
    #[inline(always)]
    fn report(&mut self, channels: &Channels, delivery: &Delivery<S::Context>, result: Result<(), Error>) {
        let Status { source, len, message_len, .. } = delivery.status;
        let result = match result {
            Ok(()) if len < message_len => Err(Error::Truncated { message_len, buffer_len: len }),
            result => result,
        };
        let last = delivery.multi_recv.is_none_or(|buffer| {
            self.endpoints[channels[source.index].endpoint().index as usize].multi_recvs.filled(buffer)
        });
        self.sink.received(delivery.context, Some(&delivery.status), result, last);
    }
}
