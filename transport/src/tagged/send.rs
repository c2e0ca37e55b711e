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
            (Progress::Pending, Some(context)) => {
                let number = self.sends.insert((peer, context));
                if !self.sends_by_cancel_key.is_empty() {
                    self.sends_by_cancel_key.insert((peer, S::cancel_key(&context), number as u32));
                }
            }
            (_, None) => {}
        }
        Ok(())
    }

    /// The channel has returned the token of a send.
    pub fn send_ended(&mut self, number: u32, result: Result<(), Error>) {
        let (peer, context) = self.sends.remove(number as usize);
        self.sends_by_cancel_key.remove(&(peer, S::cancel_key(&context), number));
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
    pub fn cancel_send(&mut self, adapter: &mut Adapter, pool: &mut Pool, peer: PeerIndex, cancel_key: u64) {
        let is_loopback = pool.is_loopback(peer);
        let channels = &mut pool.channels;
        if self.sends_by_cancel_key.is_empty() {
            let entry = |(number, (to, context)): (usize, &(_, _))| (*to, S::cancel_key(context), number as u32);
            self.sends_by_cancel_key = self.sends.iter().take(self.sends.len()).map(entry).collect();
        }
        let mut found = self.sends_by_cancel_key.range((peer, cancel_key, 0)..=(peer, cancel_key, u32::MAX));
        if let Some(&(.., number)) = found.next() {
            return channels.cancel_message(adapter, peer, number);
        }
        let queues = &mut self.endpoints[channels[peer].endpoint().index as usize];
        // Another peer's message could have this key for its ticket.
        let to_self = is_loopback.then(|| queues.take_canceled(channels, (peer, cancel_key), S::cancel_key)).flatten();
        if let Some(EarlyMessage { body: EarlyBody::Loopback(_, sender), .. }) = to_self {
            self.sink.sent(sender, Err(Error::Canceled));
        }
    }
}
