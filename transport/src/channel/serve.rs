//! The sender's side of striping: answering a receiver that asks on its rails for parts of a rendezvous body.
#![expect(unsafe_code, reason = "it lends parts of a transfer's buffer to the link")]

use dapl_core::engine::{Adapter, Buffer, EpId, Sent};
use dapl_core::{DtoError, LinkKind};

use super::{Channels, Deferred};
use crate::types::SideId;
use crate::wire::{Part, RailFrame};

/// More than a receiver's widest window holds.
const MOST_PARTS: usize = 1024;

/// A connection that the peer has made, and may ask on.
pub(super) struct ServedRail {
    ep: EpId,
    /// For each part that the link holds, the key of its transfer.
    held: Vec<usize>,
}

impl Channels {
    pub fn serve_rail(&mut self, id: SideId, ep: EpId) {
        self.served_rails.insert(id, ServedRail { ep, held: Vec::new() });
    }

    /// The rail's connection has been freed, so the link holds none of its parts.
    pub fn stop_serving(&mut self, id: SideId) {
        for key in self.served_rails.remove(&id).into_iter().flat_map(|rail| rail.held) {
            self.body_sent(key);
        }
    }

    pub fn is_serving(&self, id: SideId) -> bool {
        self.served_rails.get(&id).is_some_and(|rail| !rail.held.is_empty())
    }

    pub(super) fn part_asked(&mut self, id: SideId, part: Part) -> Result<(), DtoError> {
        self.served_rails.get(&id).filter(|rail| rail.held.len() < MOST_PARTS).ok_or(DtoError::BadResponse)?;
        self.defer(id.peer, Deferred::SendPart(id, part));
        Ok(())
    }

    pub(super) fn send_part(&mut self, adapter: &mut Adapter, id: SideId, Part { ticket, offset, len }: Part) {
        let (key, body) = (ticket as usize, self.body_awaiting_pull(id.peer, ticket));
        let body = body.filter(|body| offset.checked_add(len).is_some_and(|end| end <= body.len()));
        // SAFETY: if the link keeps the part it is counted below, and the transfer does not end while any is.
        let part = body.map(|body| unsafe { body.alias_part(offset, len) });
        let Some(rail) = self.served_rails.get_mut(&id) else { return };
        // The receiver may have given this rail up, and had the body by another way.
        let Some(part) = part else { return adapter.fail(rail.ep, DtoError::RemoteAccess) };
        if adapter.ep_link(rail.ep).is_some_and(LinkKind::has_rdma) {
            let grant = adapter.grant(rail.ep, part, key as u64);
            adapter.inject(rail.ep, RailFrame::Granted(grant).encode(), &Buffer::empty());
        } else if adapter.send(rail.ep, RailFrame::Part.encode(), part, key as u64) == Sent::Now {
            return;
        }
        rail.held.push(key);
        self.link_took_buffer(key);
    }

    pub(super) fn part_served(&mut self, id: SideId, key: usize) {
        let Some(ServedRail { held, .. }) = self.served_rails.get_mut(&id) else { return };
        if let Some(place) = held.iter().position(|its| *its == key) {
            held.swap_remove(place);
            self.body_sent(key);
        }
    }
}
