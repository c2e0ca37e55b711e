//! Matching a message that arrives, and delivering a message into its receive.

use dapl_core::engine::{Buffer, Taken, WholeBody};

use super::Tagged;
use super::queues::{Delivery, EarlyBody, EarlyMessage, MessageInfo, Receive, ReceiveMemory};
use crate::channel::{Body, Channel, Channels, Cost, Progress, Token};
use crate::matching::Key;
use crate::types::limits::{EARLY_BUDGET, PEER_WINDOW};
use crate::types::{EndpointId, Envelope, Error, Pattern, PeerIndex, Sink, Status};
use crate::wire::DeclineReason;

impl<S: Sink> Tagged<S> {
    /// The short path of an arrival: copies a message from the link into the next receive in order, if that accepts it
    /// and has room, and completes that.
    #[inline(always)]
    pub fn try_deliver(&mut self, channel: &Channel, envelope: Envelope, body: WholeBody<'_>) -> Taken {
        let message = MessageInfo { source: channel.peer(), envelope, len: body.len() };
        let posted = &mut self.endpoints[channel.endpoint().index as usize].posted;
        let context = posted.take_next(
            message.match_bits(),
            #[inline(always)]
            |receive| receive.try_fill(body).then_some(receive.context),
        );
        let Some(context) = context else { return Taken::No };
        self.sink.received(context, Some(&message.status(message.len, 0)), Ok(()), true);
        if posted.has_next() {
            return Taken::Yes;
        }
        posted.release_if_oversized();
        Taken::Last
    }

    /// Copies a whole message that asks for nothing into the oldest receive that matches, or keeps it as an early one.
    /// It leaves to [`arrived`](Self::arrived) a receive that is not one run of bytes with room for it.
    #[inline(always)]
    pub fn try_match_or_store(
        &mut self,
        channels: &mut Channels,
        peer: PeerIndex,
        envelope: Envelope,
        body: WholeBody<'_>,
    ) -> Taken {
        let channel = &mut channels[peer];
        let message = MessageInfo { source: channel.peer(), envelope, len: body.len() };
        let queues = &mut self.endpoints[channel.endpoint().index as usize];
        let cost = Cost::of(message.len);
        let Some(key) = queues.posted.find(message.match_bits()) else {
            if message.len > PEER_WINDOW {
                return Taken::No;
            }
            channel.count_message(message.len);
            queues.push_plain_early(message, body);
            channels.message_stored(peer, cost, queues.early_bytes() <= EARLY_BUDGET);
            return Taken::Yes;
        };
        if !queues.posted.get(key).try_fill(body) {
            return Taken::No;
        }
        let context = queues.posted.remove(key).context;
        channel.count_message(message.len);
        channels.message_matched(peer, cost);
        self.sink.received(context, Some(&message.status(message.len, 0)), Ok(()), true);
        if queues.posted.is_empty() { Taken::Last } else { Taken::Yes }
    }

    /// Copies a message from the link into the buffer of a receive that is not posted, if that accepts it and has room.
    /// The endpoint must be [idle](Self::is_idle), or the message would overtake.
    #[inline(always)]
    pub fn try_deliver_directly(
        channel: &Channel,
        envelope: Envelope,
        body: WholeBody<'_>,
        receive: (EndpointId, Pattern),
        buffer: &mut Buffer,
    ) -> Option<Status> {
        let status = Self::peek_directly(channel, envelope, body, receive)?;
        body.try_copy_to(buffer).then_some(status)
    }

    /// Describes a message in the link, if a receive that is not posted accepts it.
    #[inline(always)]
    pub fn peek_directly(
        channel: &Channel,
        envelope: Envelope,
        body: WholeBody<'_>,
        (endpoint, pattern): (EndpointId, Pattern),
    ) -> Option<Status> {
        let message = MessageInfo { source: channel.peer(), envelope, len: body.len() };
        let is_wanted = message.source.serial == endpoint.serial
            && pattern.source.is_none_or(|source| source.serial == endpoint.serial)
            && pattern.accepts(message.match_bits());
        is_wanted.then(|| message.status(message.len, 0))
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
        let queues = &mut self.endpoints[channels[peer].endpoint().index as usize];
        let found = queues.take_canceled(channels, (peer, ticket.into()), S::cancel_key);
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
            if let &mut Receive { context, memory: ReceiveMemory::Multi(buffer) } = posted.get(key) {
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
