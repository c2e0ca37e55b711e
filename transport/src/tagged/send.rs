//! Sending a message that the short path could not take, and cancelling a send.

use dapl_core::engine::{Adapter, Buffer};

use super::Tagged;
use super::queues::{EarlyBody, EarlyMessage, MessageInfo};
use crate::channel::{Channels, Outgoing, Progress, SendPolicy, StoredBody, Token};
use crate::pool::Pool;
use crate::types::limits::{EARLY_BUDGET, MAX_INJECT, MAX_MESSAGE};
use crate::types::{Completion, EndpointId, Envelope, Error, Peer, PeerIndex, Sink};
use crate::wire::Header;

pub(crate) struct SendRequest<C> {
    pub to: Peer,
    pub envelope: Envelope,
    pub body: Buffer,
    /// Whether the body must be free when the call returns, and is copied if it cannot leave by then.
    pub is_copied: bool,
    pub completion: Completion,
    /// `None` for an inject, which has no completion.
    pub context: Option<C>,
}

impl<S: Sink> Tagged<S> {
    #[inline(always)]
    pub fn send(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        request: SendRequest<S::Context>,
    ) -> Result<(), Error> {
        Error::check_len(request.body.len(), if request.is_copied { MAX_INJECT } else { MAX_MESSAGE })?;
        let channel = pool.channels.get_mut(request.to).ok_or(Error::UnknownPeer)?;
        let (peer, endpoint) = (request.to.index, channel.endpoint().index as usize);
        if request.is_copied && channel.is_backlog_full() {
            // A caller that only retries is waiting too, and may withhold the credits of the very peer that it waits for.
            pool.channels.count_empty_poll();
            return Err(Error::TryAgain);
        }
        if !channel.is_open() && pool.is_loopback(pool.check(request.to)?) {
            self.send_to_self(&mut pool.channels, endpoint, request);
            return Ok(());
        }

        let SendRequest { envelope, body, is_copied, completion, context, .. } = request;
        let policy = if is_copied { SendPolicy::Inject } else { SendPolicy::MaybeEarly };
        let token = context.map(|_| Token::Send(self.sends.vacant_key() as u32));
        let message = Outgoing::new(Header::Message(envelope), body, policy, token).completing(completion);
        match (pool.send(adapter, peer, message)?, context) {
            (Progress::Done, Some(context)) => self.sink.sent(context, Ok(())),
            (Progress::Pending, Some(context)) => _ = self.sends.insert((peer, context)),
            (_, None) => {}
        }
        Ok(())
    }

    /// The channel has returned the token of a send.
    pub fn send_ended(&mut self, number: u32, result: Result<(), Error>) {
        let (_, context) = self.sends.remove(number as usize);
        self.sink.sent(context, result);
    }

    #[inline(never)]
    fn send_to_self(&mut self, channels: &mut Channels, endpoint: usize, request: SendRequest<S::Context>) {
        let SendRequest { to: source, envelope, body, is_copied, completion, context } = request;
        let message = MessageInfo { source, envelope, len: body.len() };
        channels[source.index].count_loopback_message(message.len);
        let receive = self.match_receive(endpoint, &message);

        let queues = &self.endpoints[endpoint];
        let may_buffer = message.len <= queues.buffering_limit && queues.early_bytes() <= EARLY_BUDGET;
        let is_long = channels[source.index].uses_rendezvous(SendPolicy::MaybeEarly, message.len) && !may_buffer;
        let waits_for_receive = is_long || completion == Completion::Matched;
        let (body, complete_now) = match context {
            Some(sender) if receive.is_some() => (EarlyBody::Loopback(body, sender), None),
            Some(sender) if waits_for_receive => {
                (EarlyBody::Loopback(if is_copied { body.to_owned() } else { body }, sender), None)
            }
            _ => (EarlyBody::Stored(StoredBody::copy_of(&body)), context),
        };
        match receive {
            Some((buffer, delivery)) => self.deliver_early(channels, body, buffer, delivery),
            None => self.endpoints[endpoint].push_early(EarlyMessage { source, envelope, body }),
        }
        if let Some(context) = complete_now {
            self.sink.sent(context, Ok(()));
        }
    }

    pub fn set_buffering_limit(&mut self, id: EndpointId, bytes: usize) -> Result<(), Error> {
        self.queues(id)?.buffering_limit = bytes;
        Ok(())
    }

    /// Tries to take back the unfinished send to `peer` that has this cancel key.
    pub fn cancel_send(&mut self, adapter: &mut Adapter, channels: &mut Channels, peer: PeerIndex, cancel_key: u64) {
        let is_it = |to: PeerIndex, context: &S::Context| to == peer && S::cancel_key(context) == cancel_key;
        if let Some((number, _)) = self.sends.iter().find(|(_, (to, context))| is_it(*to, context)) {
            return channels.cancel_message(adapter, peer, Token::Send(number as u32));
        }
        let to_self = self.endpoints[channels[peer].endpoint().index as usize].take_early_where(
            |message| matches!(&message.body, EarlyBody::Loopback(_, sender) if is_it(message.source.index, sender)),
        );
        if let Some(EarlyMessage { body: EarlyBody::Loopback(_, sender), .. }) = to_self {
            self.sink.sent(sender, Err(Error::Canceled));
        }
    }
}
