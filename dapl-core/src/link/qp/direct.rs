//! Pulls on shm that the kernel copies, by cross-memory attach.

#![deny(unsafe_code)]

use super::QueuePair;
use super::outbound::PendingRequest;
use crate::link::shm::Invitation;
use crate::link::{Frame, FrameKind, Grant, Pipe, Resources};
use crate::types::Buffer;

/// Set in the first word of a grant that was made while others were open on its connection.
const FOLLOWS_OTHERS: u64 = 1 << 32;
/// A shorter body, if it comes alone, is better copied twice: it then lies in the cache of the core that will read it.
const MIN_SPLIT: usize = 512 << 10;

/// Whether a puller may count on the granter's core.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Granter {
    MayBeIdle,
    /// It has a pull of its own to make, or has to share its core.
    Busy,
}

impl QueuePair {
    /// The grant at `index`, with the address at which the peer may read it, if it may.
    pub(super) fn expose_grant(&self, index: usize) -> Option<Grant> {
        let Pipe::Shm(pipe) = &self.pipe else { return None };
        let address = pipe.expose(&self.queues.grants[index].0)?;
        Some([index as u64 | if self.queues.grants.len() > 1 { FOLLOWS_OTHERS } else { 0 }, address])
    }

    /// Does a pull at once, if that is quicker. False if it must be requested instead.
    ///
    /// The peer may then still be writing to `destination`, but has finished before it answers the request.
    pub fn try_pull_directly(
        &mut self,
        resources: &mut Resources,
        [word, address]: Grant,
        granter: Granter,
        destination: &mut Buffer,
        cookie: u64,
    ) -> bool {
        let is_quicker = granter == Granter::Busy || word & FOLLOWS_OTHERS != 0 || destination.len() >= MIN_SPLIT;
        let is_next = self.queues.pending.back().is_none_or(|request| request.is_sent);
        if !is_quicker || !is_next || address == 0 || destination.is_empty() {
            return false;
        }
        let index = u64::from(word as u32);
        let may_invite = granter == Granter::MayBeIdle && self.idle_shm().is_some();
        let Pipe::Shm(pipe) = &mut self.pipe else { return false };
        let invite = |Invitation { number, address, len }| Frame {
            kind: FrameKind::SplitPull,
            head: [index | u64::from(number) << 32, address, len as u64],
        };
        if !pipe.try_read_exposed(address, destination, may_invite.then_some(invite)) {
            return false;
        }
        let frame = Frame { kind: FrameKind::Pulled, head: [index, 0, 0] };
        self.send_control(resources, frame);
        // Requests complete in the order of posting.
        self.queues.pending.push_back(PendingRequest::done(frame, cookie));
        self.queues.complete_finished(&mut resources.events);
        true
    }

    /// Writes this side's share of the pull that the peer has split, unless that is over.
    #[inline(never)]
    pub(super) fn accept_invitation(&mut self) {
        if let Some([word, address, len]) = self.queues.invitation.take().map(|head| *head)
            && let Pipe::Shm(pipe) = &self.pipe
            && let Some((source, _)) = self.queues.grants.get(word as u32 as usize)
        {
            pipe.write_exposed(source, Invitation { number: (word >> 32) as u32, address, len: len as usize });
        }
    }
}
