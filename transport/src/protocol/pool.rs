//! The connection pool: one connection for each pair that talks, made on first use.

use std::cmp::Reverse;
use std::time::Duration;

use dapl_core::engine::{Adapter, CrId};
use dapl_core::{ConnectionEvent, LinkKind};

use super::Protocol;
use super::credits::Credits;
use super::introduction::{Introduction, Refusal};
use super::peer::Tie;
use super::wire::Kind;
use crate::FailureKind;
use crate::raw::Sink;

/// How long a dial waits for the connection that crossed it, or for a queue pair.
const REDIAL_AFTER: Duration = Duration::from_millis(20);
const LOST: &str = "a broken connection lost messages that had been reported sent";

/// Up to here an extra copy of an early message costs less than the round trip of an offer.
pub(super) fn eager_limit(link: Option<LinkKind>) -> usize {
    match link {
        Some(LinkKind::Tcp) => 512 << 10,
        #[cfg(feature = "verbs")]
        Some(LinkKind::Verbs) => 16 << 10,
        _ => 64 << 10,
    }
}

impl<S: Sink> Protocol<S> {
    /// Connects to an idle peer.
    pub(super) fn dial(&mut self, adapter: &mut Adapter, index: u32) {
        let introduction = self.introduction(index);
        let peer = &mut self.peers[index as usize];
        let Some(address) = &peer.name.address else {
            let failure = peer.last_failure.clone();
            let failure =
                failure.unwrap_or_else(|| peer.failure(FailureKind::Broken, "its address is not inserted here"));
            return self.tear_down(adapter, index, failure);
        };
        let mut target = address.target();
        if introduction.tenancy.is_some() && adapter.request_room(&target) < Introduction::WITH_TENANCY {
            target.address = target.address.without_verbs();
        }
        if adapter.should_delay_connect(&target) {
            if peer.dial_at.is_none_or(|time| time > adapter.now() + REDIAL_AFTER) {
                self.dial_after(adapter, index, REDIAL_AFTER);
            }
            return;
        }
        let mut introduction = introduction.encode();
        introduction.truncate(adapter.request_room(&target));
        let ep = adapter.create_ep(index.into(), 0);
        (peer.tie, peer.dial_at) = (Tie::Dialing(ep), None);
        if let Err(error) = adapter.connect(ep, target, &introduction, None) {
            self.fail(adapter, index, FailureKind::Unreachable, error.to_string());
        }
    }

    pub(super) fn dial_after(&mut self, adapter: &mut Adapter, index: u32, delay: Duration) {
        let time = adapter.now() + delay;
        self.peers[index as usize].dial_at = Some(time);
        self.dials.push(Reverse((time, index)));
        adapter.wake_at(time);
    }

    pub(super) fn dial_due_peers(&mut self, adapter: &mut Adapter) {
        let now = adapter.now();
        while let Some(&Reverse((time, index))) = self.dials.peek()
            && time <= now
        {
            self.dials.pop();
            if let Some(peer) = self.peers.get_mut(index as usize)
                && peer.dial_at.take_if(|wanted| *wanted == time).is_some()
                && matches!(peer.tie, Tie::Idle)
            {
                self.dial(adapter, index);
            }
        }
    }

    pub(super) fn answer(&mut self, adapter: &mut Adapter, endpoint: usize, cr: CrId, private_data: &[u8]) {
        let Some(theirs) = Introduction::decode(private_data) else { return adapter.refuse(cr) };
        let local = &self.endpoints[endpoint];
        if adapter.should_delay_accept(cr) {
            return adapter
                .reject(cr, &Refusal::NotNow(local.identity).encode())
                .unwrap_or_else(|_| adapter.refuse(cr));
        }
        let theirs = theirs.read_by(local.identity);
        let index = match theirs.place() {
            Some(place) if !local.peers.contains_key(&theirs.identity) && theirs.identity != local.identity => {
                self.peer_at(endpoint, place)
            }
            _ => self.peer_named(endpoint, theirs.identity),
        };
        let answered = match self.admit(adapter, index, &theirs) {
            Ok(()) => {
                let ep = adapter.create_ep(index.into(), 0);
                self.peers[index as usize].tie = Tie::Accepting(ep);
                adapter.accept(cr, ep, &self.introduction(index).encode())
            }
            Err(refusal) => adapter.reject(cr, &refusal.encode()),
        };
        // The device may have no queue pair left.
        if let Err(error) = answered {
            adapter.refuse(cr);
            self.fail(adapter, index, FailureKind::Unreachable, error.to_string());
        }
    }

    fn admit(&mut self, adapter: &mut Adapter, index: u32, theirs: &Introduction) -> Result<(), Refusal> {
        let peer = &self.peers[index as usize];
        if peer.name.identity != theirs.identity && peer.tie.ep().is_some() && !matches!(peer.tie, Tie::Dialing(_)) {
            self.fail(adapter, index, FailureKind::Broken, "another endpoint has taken its address");
        }
        let peer = &mut self.peers[index as usize];
        let me = self.endpoints[peer.endpoint].identity;
        match &peer.tie {
            Tie::Idle => {}
            // When both dial at once, the request of the lower identity stands.
            &Tie::Dialing(ep) if theirs.identity < me => adapter.free_ep(ep),
            Tie::Failed(failure) if failure.kind == FailureKind::MessagesLost => return Err(Refusal::MessagesLost),
            Tie::Failed(_) | Tie::Myself => return Err(Refusal::GivenUp),
            _ => {
                // If the peer has lost a connection that looks open from here, using it will show that.
                peer.signal(adapter, Kind::Credits, None);
                return Err(Refusal::NotNow(me));
            }
        }
        self.hear(adapter, index, theirs)
    }

    pub(super) fn connection_changed(&mut self, adapter: &mut Adapter, index: u32, event: ConnectionEvent) {
        let (kind, cause) = match event {
            ConnectionEvent::Established(private_data) => return self.established(adapter, index, &private_data),
            ConnectionEvent::PeerRejected(private_data) => match Refusal::decode(&private_data) {
                Refusal::NotNow(listener) if self.fail_if_alias(adapter, index, listener) => return,
                Refusal::NotNow(_) => return self.start_over(adapter, index),
                Refusal::MessagesLost => (FailureKind::MessagesLost, LOST.into()),
                Refusal::GivenUp => (FailureKind::Unreachable, "it has given this endpoint up".into()),
            },
            ConnectionEvent::AcceptCompletionError => return self.start_over(adapter, index),
            ConnectionEvent::NonPeerRejected(_) if self.awaits_listener(adapter.now(), index) => {
                return self.start_over(adapter, index);
            }
            ConnectionEvent::NonPeerRejected(why) | ConnectionEvent::Unreachable(why) => {
                (FailureKind::Unreachable, why)
            }
            ConnectionEvent::Disconnected if matches!(self.peers[index as usize].tie, Tie::Draining(_)) => {
                (FailureKind::Closed, "it closed its endpoint".into())
            }
            ConnectionEvent::Disconnected if matches!(self.peers[index as usize].tie, Tie::Resting(_)) => {
                return self.rested(adapter, index);
            }
            ConnectionEvent::Disconnected => (FailureKind::Broken, "it disconnected without a goodbye".into()),
            ConnectionEvent::Broken(status, why) => (FailureKind::Broken, format!("{status}: {why}")),
            other => (FailureKind::Unreachable, format!("{other:?}")),
        };
        self.fail(adapter, index, kind, cause);
    }

    /// A handshake came to nothing, and nothing was sent on it.
    fn start_over(&mut self, adapter: &mut Adapter, index: u32) {
        let peer = &mut self.peers[index as usize];
        if let Some(ep) = std::mem::replace(&mut peer.tie, Tie::Idle).ep() {
            adapter.free_ep(ep);
        }
        self.dial_after(adapter, index, REDIAL_AFTER);
    }

    fn established(&mut self, adapter: &mut Adapter, index: u32, private_data: &[u8]) {
        let peer = &self.peers[index as usize];
        let (Some(ep), me) = (peer.tie.ep(), self.endpoints[peer.endpoint].identity) else { return };
        if let Some(theirs) = Introduction::decode(private_data).map(|theirs| theirs.read_by(me))
            && (self.fail_if_alias(adapter, index, theirs.identity) || self.hear(adapter, index, &theirs).is_err())
        {
            return;
        }
        let peer = &mut self.peers[index as usize];
        let link = adapter.ep_link(ep);
        (peer.tie, peer.credits, peer.eager_limit, peer.dial_at) =
            (Tie::Open(ep), Credits::FRESH, eager_limit(link), None);
        (peer.has_rested, peer.idleness) = Default::default();
        if let Some(link) = link {
            peer.link = Some(link);
            tracing::info!(
                "{}: peer {} is carried by {link}: {}",
                self.endpoints[peer.endpoint].process,
                peer.name,
                peer.explain(adapter, link)
            );
        }
        self.send_backlog(adapter, index);
    }

    fn introduction(&self, index: u32) -> Introduction {
        let peer = &self.peers[index as usize];
        let endpoint = &self.endpoints[peer.endpoint];
        Introduction {
            identity: endpoint.identity,
            messages: peer.counts.tally(),
            pulls: peer.pulls.tally(),
            tenancy: self.tenancy(index),
            process: endpoint.process.as_str().into(),
        }
    }

    /// Takes a peer's introduction in, or fails the peer for the gap that it shows.
    fn hear(&mut self, adapter: &mut Adapter, index: u32, theirs: &Introduction) -> Result<(), Refusal> {
        self.meet(index, theirs.identity, theirs.place());
        let peer = &mut self.peers[index as usize];
        if !theirs.process.is_empty() {
            peer.name.process = theirs.process.clone();
        }
        if peer.shows_a_gap(theirs) {
            self.fail(adapter, index, FailureKind::MessagesLost, LOST);
            return Err(Refusal::MessagesLost);
        }
        peer.resume_counts(theirs);
        Ok(())
    }

    /// Asks the peer for memory that it never granted.
    #[cfg(feature = "sim")]
    pub fn provoke_dto_error(&mut self, adapter: &mut Adapter, peer: crate::Peer) -> bool {
        let ep = self.peer(peer).ok().and_then(|peer| peer.open_ep());
        ep.inspect(|&ep| adapter.pull(ep, crate::raw::Buffer::empty(), [u64::MAX; 2], u64::MAX)).is_some()
    }
}
