//! Fetching a long rendezvous body in parts, over several paths at once.
//!
//! A *rail* is a further connection to the sender, which the pool makes. The receiver asks on each for parts, in the
//! amounts that `pacing` gives, and `serve` answers at the other end. The body's `Ack` goes through the channel as usual.
#![expect(unsafe_code, reason = "it lends parts of a transfer's buffer to the link")]

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use dapl_core::DtoError;
use dapl_core::engine::{Adapter, Buffer, EpId, Grant, Head, Loan};
use foldhash::HashMap;

use super::pacing::{Pace, next_part};
use super::{ChannelEvent, Channels, Deferred};
use crate::types::{PeerIndex, SideId};
use crate::wire::{Part, RailFrame};

/// A shorter body keeps to one path.
pub(super) const STRIPED_FROM: usize = 1 << 20;
/// A shorter one does not wait for rails to open.
const AWAITS_RAILS_FROM: usize = 16 << 20;
/// A rail that has owed bytes for so long is pinged, since only a side that sends can find a path silent.
const PING_AFTER: Duration = Duration::from_millis(250);

/// By the peer that is asked.
pub(super) type Stripes = HashMap<PeerIndex, PeerStripes>;

#[derive(Default)]
pub(super) struct PeerStripes {
    rails: Vec<Rail>,
    /// Oldest first.
    bodies: VecDeque<Body>,
}

struct Rail {
    id: SideId,
    ep: EpId,
    /// The keys of transfers, and their bytes, in the order in which they come.
    asked: VecDeque<(usize, Range<usize>)>,
    /// How many of those have been answered by a grant.
    granted: usize,
    pace: Pace,
}

struct Body {
    key: usize,
    ticket: u32,
    unasked: Vec<Range<usize>>,
    missing: usize,
}

impl Channels {
    /// Takes on the pull with this key, if it is worth striping. False if not.
    pub(super) fn try_stripe(&mut self, peer: PeerIndex, key: usize, ticket: u32) -> bool {
        let len = self.transfers[key].buffer.len();
        if len < STRIPED_FROM || !self[peer].can_stripe {
            return false;
        }
        self.events.push_back((peer, ChannelEvent::WantsRails));
        let has_rails = self.stripes.get(&peer).is_some_and(|stripes| stripes.rails.len() > 1);
        if has_rails || len >= AWAITS_RAILS_FROM {
            let unasked = std::iter::once(0..len).collect();
            self.stripes.entry(peer).or_default().bodies.push_back(Body { key, ticket, unasked, missing: len });
            self.defer(peer, Deferred::AskForParts);
            return true;
        }
        false
    }

    pub fn rail_opened(&mut self, id: SideId, ep: EpId) {
        let rail = Rail { id, ep, asked: VecDeque::new(), granted: 0, pace: Pace::default() };
        self.stripes.entry(id.peer).or_default().rails.push(rail);
        self.defer(id.peer, Deferred::AskForParts);
    }

    /// A rail's connection has been freed. The others are asked for what it owed.
    pub fn rail_closed(&mut self, id: SideId) {
        let Some(PeerStripes { rails, bodies }) = self.stripes.get_mut(&id.peer) else { return };
        for (key, bytes) in rails.extract_if(.., |rail| rail.id == id).flat_map(|rail| rail.asked) {
            if let Some(body) = bodies.iter_mut().find(|body| body.key == key) {
                body.unasked.push(bytes);
            }
        }
        self.defer(id.peer, Deferred::AskForParts);
    }

    /// The peer has no rail, and none is being made. What waited for one comes through the channel.
    pub fn do_without_rails(&mut self, peer: PeerIndex) {
        for body in self.stripes.remove(&peer).into_iter().flat_map(|stripes| stripes.bodies) {
            self.restart_pull(peer, body.key);
        }
    }

    pub fn is_striping(&self, peer: PeerIndex) -> bool {
        self.stripes.get(&peer).is_some_and(|stripes| !stripes.bodies.is_empty())
    }

    pub(super) fn ask_for_parts(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        let Some(PeerStripes { rails, bodies }) = self.stripes.get_mut(&peer) else { return };
        let now = adapter.now();
        rails.iter_mut().for_each(|rail| rail.pace.measure(now));
        let mut unasked: usize = bodies.iter().flat_map(|body| &body.unasked).map(Range::len).sum();
        let mut begun = Vec::new();
        while let Some(body) = bodies.iter_mut().find(|body| !body.unasked.is_empty())
            && let Some((rail, most)) = next_part(rails.iter().map(|rail| &rail.pace), unasked, now)
            && let Some(bytes) = body.unasked.pop()
        {
            let (rail, offset, len) = (&mut rails[rail], bytes.start, most.min(bytes.len()));
            body.unasked.extend(Some(offset + len..bytes.end).filter(|rest| !rest.is_empty()));
            unasked -= len;
            begun.extend((offset == 0).then_some(body.key));
            rail.asked.push_back((body.key, offset..offset + len));
            rail.pace.asked(len, now);
            let ask = RailFrame::Ask(Part { ticket: body.ticket, offset, len });
            adapter.inject(rail.ep, ask.encode(), &Buffer::empty());
        }
        for key in begun {
            self.give_up_grant(peer, key);
        }
    }

    pub fn ping_stalled_rails(&mut self, adapter: &mut Adapter) {
        let now = adapter.now();
        for rail in self.stripes.values().flat_map(|stripes| &stripes.rails) {
            if rail.pace.stall(now) >= PING_AFTER {
                adapter.inject(rail.ep, RailFrame::Ping.encode(), &Buffer::empty());
            }
        }
    }

    /// A frame has begun to arrive on a connection other than the channel's.
    pub fn rail_frame_arrived(&mut self, id: SideId, head: &Head, loan: &mut Loan<'_>) -> Result<(), DtoError> {
        match RailFrame::decode(head).ok_or(DtoError::BadResponse)? {
            RailFrame::Ask(part) => self.part_asked(id, part),
            RailFrame::Part => self.land_part(id, loan).ok_or(DtoError::BadResponse),
            RailFrame::Granted(grant) => {
                self.defer(id.peer, Deferred::PullPart(id, grant));
                Ok(())
            }
            RailFrame::Ping => Ok(()),
        }
    }

    fn land_part(&mut self, id: SideId, loan: &mut Loan<'_>) -> Option<()> {
        let rail = self.rail(id).filter(|rail| rail.granted == 0)?;
        let (key, bytes) = rail.asked.front().filter(|(_, bytes)| bytes.len() == loan.len())?.clone();
        // SAFETY: the transfer does not end before this part has arrived, or its rail has been freed.
        loan.land_in(unsafe { self.transfers[key].buffer.alias_part(bytes.start, bytes.len()) });
        Some(())
    }

    pub(super) fn pull_part(&mut self, adapter: &mut Adapter, id: SideId, grant: Grant) {
        let Some(rail) = self.rail(id) else { return };
        let ep = rail.ep;
        let Some((key, bytes)) = rail.asked.get(rail.granted).cloned() else {
            return adapter.fail(ep, DtoError::BadResponse);
        };
        rail.granted += 1;
        // SAFETY: the transfer does not end before this pull has completed, or its rail has been freed.
        adapter.pull(ep, unsafe { self.transfers[key].buffer.alias_part(bytes.start, bytes.len()) }, grant, key as u64);
    }

    /// The link has finished with a part, on a rail of either side.
    pub fn part_completed(&mut self, id: SideId, cookie: u64) {
        match self.rail(id) {
            Some(rail) => {
                rail.granted -= 1;
                self.part_landed(id);
            }
            None => self.part_served(id, cookie as usize),
        }
    }

    /// The oldest part that a rail owed is in its buffer.
    pub fn part_landed(&mut self, id: SideId) {
        let Some(rail) = self.rail(id) else { return };
        let Some((key, bytes)) = rail.asked.pop_front() else { return };
        rail.pace.arrived(bytes.len());
        self.defer(id.peer, Deferred::AskForParts);
        let Some(PeerStripes { bodies, .. }) = self.stripes.get_mut(&id.peer) else { return };
        let Some(place) = bodies.iter().position(|body| body.key == key) else { return };
        bodies[place].missing -= bytes.len();
        if bodies[place].missing == 0 {
            bodies.remove(place);
            self.body_pulled(key);
        }
    }

    fn rail(&mut self, id: SideId) -> Option<&mut Rail> {
        self.stripes.get_mut(&id.peer)?.rails.iter_mut().find(|rail| rail.id == id)
    }
}
