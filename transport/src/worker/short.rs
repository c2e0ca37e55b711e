//! The short path of a *plain* message: one that has arrived whole, and neither asks for nor returns anything.
//!
//! Each call either takes the message or changes nothing. Only returning credits can then be left to settle.

use dapl_core::engine::{Buffer, Head, Taken, WholeBody};

use super::Worker;
use crate::tagged::Tagged;
use crate::types::{EndpointId, Envelope, Pattern, PeerIndex, Sink, Status, TagSpace};
use crate::wire;

impl<S: Sink> Worker<S> {
    /// Copies a plain message from the link into its receive, or keeps it as an early one.
    #[inline(always)]
    pub(super) fn try_deliver(&mut self, context: u64, head: &Head, body: WholeBody<'_>) -> Taken {
        let Some(envelope) = wire::plain_message(head) else { return Taken::No };
        let peer = PeerIndex::from_context(context);
        let channel = &mut self.pool.channels[peer];
        let taken = self.tagged.try_deliver(channel, envelope, body);
        if taken == Taken::No {
            return self.try_match_or_store(peer, envelope.space, envelope.tag, body);
        }
        if channel.count_matched_message(body.len()) {
            self.return_credits_later(peer);
        }
        taken
    }

    #[inline(never)]
    fn try_match_or_store(&mut self, peer: PeerIndex, space: TagSpace, tag: u64, body: WholeBody<'_>) -> Taken {
        let channels = &mut self.pool.channels;
        let taken = self.tagged.try_match_or_store(channels, peer, Envelope::in_space(space, tag), body);
        self.needs_settling |= !channels.is_settled();
        taken
    }

    /// Copies a plain message from the link into `buffer`, if it is for this receive, which is next in line.
    #[inline(always)]
    pub fn try_receive_arrival(
        &mut self,
        context: u64,
        head: &Head,
        body: WholeBody<'_>,
        receive: (EndpointId, Pattern),
        buffer: &mut Buffer,
    ) -> Option<Status> {
        let envelope = wire::plain_message(head)?;
        let peer = PeerIndex::from_context(context);
        let channel = &mut self.pool.channels[peer];
        let status = Tagged::<S>::try_deliver_directly(channel, envelope, body, receive, buffer)?;
        if channel.count_matched_message(body.len()) {
            self.return_credits_later(peer);
        }
        Some(status)
    }

    /// Describes a plain message in the link, if it is for this probe.
    #[inline(always)]
    pub fn peek_arrival(
        &self,
        context: u64,
        head: &Head,
        body: WholeBody<'_>,
        probe: (EndpointId, Pattern),
    ) -> Option<Status> {
        let channel = &self.pool.channels[PeerIndex::from_context(context)];
        Tagged::<S>::peek_directly(channel, wire::plain_message(head)?, body, probe)
    }

    /// Copies the oldest early message that matches into `buffer`, if it is plain and fits.
    #[inline(always)]
    pub fn try_receive_early(&mut self, endpoint: EndpointId, pattern: Pattern, buffer: &mut Buffer) -> Option<Status> {
        let channels = &mut self.pool.channels;
        let status = self.tagged.try_receive_early(channels, endpoint, pattern, buffer)?;
        self.needs_settling |= !channels.is_settled();
        Some(status)
    }

    #[cold]
    #[inline(never)]
    fn return_credits_later(&mut self, peer: PeerIndex) {
        self.pool.channels.return_credits_later(peer);
        self.needs_settling = true;
    }
}
