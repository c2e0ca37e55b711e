//! Finishing the RDMA writes that a break left in doubt, so that each lands once.
//!
//! Neither side alone can tell whether one has landed: the writer knows where it ended, and its target how far the
//! old connection had come. So the writer sends the bytes again in a `Rewrite`, where the write stood among the frames,
//! and the target drops those that it has had. The receipt for any later frame completes the write.
#![expect(unsafe_code, reason = "it lends a transfer's buffer to the link, and keeps it too")]

use std::collections::VecDeque;

use dapl_core::DtoError;
use dapl_core::engine::{Adapter, EpId, Position, Retired, Sent, WriteFate};
use foldhash::HashMap;

use super::send::Sending;
use super::{Channel, ChannelEvent, Channels, Direction};
use crate::types::PeerIndex;
use crate::wire::{Control, Header, Rewrite};

/// By peer, oldest first. They are all from one connection, as a new grant comes only with a receipt that ends them.
pub(super) type Rewrites = HashMap<PeerIndex, VecDeque<PendingRewrite>>;

#[derive(Clone, Copy)]
pub(super) struct PendingRewrite {
    key: usize,
    /// How many frames had been sent before the write.
    pub follows: u64,
    frame: Rewrite,
}

/// What a target knows of the writes on the last connection that carried its grants.
#[derive(Clone, Copy)]
pub(super) struct Written {
    received: Position,
    /// How many of that connection's rewrites it has taken, if only to drop them.
    rewrites: u16,
}

impl Channel {
    /// Whether the peer may still write under a grant from a connection that has broken.
    pub fn may_rewrite(&self) -> bool {
        self.written.is_some()
    }

    /// Whether the bytes of a `Rewrite` have landed already.
    #[cold]
    pub(super) fn has_had(&self, rewrite: Rewrite) -> Result<bool, DtoError> {
        let written = self.written.ok_or(DtoError::BadResponse)?;
        Ok(rewrite.number < written.rewrites || rewrite.end.is_some_and(|end| written.received.has_reached(end)))
    }

    #[cold]
    pub(super) fn count_rewrite(&mut self, rewrite: Rewrite) {
        if let Some(written) = &mut self.written {
            written.rewrites = rewrite.number.saturating_add(1);
        }
    }
}

impl Channels {
    /// Deals with the reads and writes among the transfers with these `keys`, whose connection has broken.
    pub(super) fn suspend_rdma(&mut self, adapter: &mut Adapter, peer: PeerIndex, keys: &[usize], retired: &Retired) {
        if retired.has_granted {
            self[peer].written = retired.received.map(|received| Written { received, rewrites: 0 });
        }
        let mut in_doubt = VecDeque::new();
        for &(cookie, fate) in retired.writes.iter().filter(|(_, fate)| *fate != WriteFate::Landed) {
            let (key, direction) = (cookie as usize, &mut self.transfers[cookie as usize].direction);
            let Direction::RdmaWrite { at, follows } = *direction else { continue };
            *direction = Direction::Sending(Sending::awaiting_receipt());
            let end = if let WriteFate::EndsAt(end) = fate { Some(end) } else { None };
            in_doubt.push_back(PendingRewrite {
                key,
                follows,
                frame: Rewrite { at, number: in_doubt.len() as u16, end },
            });
        }
        for &key in keys {
            match self.transfers[key].direction {
                // It had landed, and only its completion was lost.
                Direction::RdmaWrite { .. } => self.end_transfer(key, Ok(())),
                Direction::RdmaRead => {
                    let transfer = self.remove_transfer(key);
                    let event = transfer.token.map(|token| ChannelEvent::ReadInterrupted(token, transfer.buffer));
                    self.events.extend(event.map(|event| (peer, event)));
                }
                Direction::Sending(_) | Direction::Pulling(_) => {}
            }
        }
        if !in_doubt.is_empty() {
            self.rewrites.insert(peer, in_doubt);
            self.send_control_for_receipt(adapter, peer, Control::Ping);
        }
    }

    pub(super) fn send_rewrite(
        &mut self,
        adapter: &mut Adapter,
        ep: EpId,
        PendingRewrite { key, frame, .. }: PendingRewrite,
    ) {
        // SAFETY: the transfer keeps its buffer, and does not end while the link holds this.
        let alias = unsafe { self.transfers[key].buffer.alias() };
        if adapter.send(ep, Header::Rewrite(frame).encode(), alias, key as u64) == Sent::Later {
            self.link_took_buffer(key);
        }
    }

    /// The peer has received `count` frames, and so has every write that stood before the last of them.
    #[cold]
    pub(super) fn finish_rewrites(&mut self, peer: PeerIndex, count: u64) {
        let Some(mut pending) = self.rewrites.remove(&peer) else { return };
        while let Some(rewrite) = pending.pop_front_if(|rewrite| rewrite.follows < count) {
            self.kept_frame_released(rewrite.key);
        }
        if !pending.is_empty() {
            self.rewrites.insert(peer, pending);
        }
    }
}
