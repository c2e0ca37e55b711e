//! What the end of an open connection means: a pause while the pair connects again, or a failure.
//!
//! Both sides dial at once, along one path after another. That is also how a death is told from a fault of the
//! network: nobody listens any more.

use std::time::Duration;

use dapl_core::engine::{Adapter, EpId, Path, Retired, WriteFate};
use dapl_core::{DtoError, LinkKind};

use super::Pool;
use super::dial::REDIAL_AFTER;
use super::peer::PeerConnection;
use crate::types::{FailureKind, Peer, PeerIndex};

/// How long a peer that cannot be dialled has to dial again.
const UNDIALLABLE_PATIENCE: Duration = Duration::from_millis(500);
/// How long a peer that has disconnected on purpose has to dial first, along the path that it has chosen.
const MOVERS_LEAD: Duration = Duration::from_millis(250);
/// A path keeps its turn for so long, so that a reset of the handshake moves no traffic.
const TURN: Duration = Duration::from_millis(400);
/// A dial that took longer was waiting for a stopped process, and the rest of its time is no fault of the network.
const LONGEST_DIAL: Duration = Duration::from_secs(6);
const LONGEST_REDIAL_PAUSE: Duration = Duration::from_millis(200);

/// The time from a break until the next connection is open.
pub(super) struct Outage {
    /// How the connection broke, and on which path.
    cause: String,
    pub broken: Option<Path>,
    /// Whether this side had found that path silent.
    pub was_silent: bool,
    /// In the order of their turns.
    paths: Vec<Path>,
    /// How many turns have ended, and how long the present one has lasted.
    turns: usize,
    turn_time: Duration,
    /// How much longer the peer may be out of reach, as of `updated`.
    patience: Duration,
    updated: Duration,
    /// What the peer's host said when it refused a dial.
    refusal: Option<String>,
}

impl Outage {
    /// The path to dial along. If none is known, the dial tries all.
    pub fn path(&self) -> Option<Path> {
        self.paths.get(self.turns.checked_rem(self.paths.len())?).copied()
    }

    /// A firewall may refuse on one path alone, so each of the others gets one more dial.
    fn dial_refused(&mut self, why: String) {
        if self.refusal.replace(why).is_none() {
            let refused = self.turns.checked_rem(self.paths.len()).unwrap_or(0);
            self.paths.rotate_left(refused);
            self.turns = 0;
            self.patience = Duration::ZERO;
        }
    }

    /// Gives the pause before the next dial, or `None` if the time is up and every path has had a turn.
    fn dial_failed(&mut self, now: Duration) -> Option<Duration> {
        let spent = (now - std::mem::replace(&mut self.updated, now)).min(LONGEST_DIAL);
        self.patience = self.patience.saturating_sub(spent);
        self.turn_time += spent;
        let pause = self.turn_time.clamp(REDIAL_AFTER, LONGEST_REDIAL_PAUSE);
        if self.turn_time >= TURN || self.patience.is_zero() {
            self.turns += 1;
            self.turn_time = Duration::ZERO;
        }
        let is_over = self.patience.is_zero() && self.turns >= self.paths.len();
        (!is_over).then_some(if self.turn_time.is_zero() { REDIAL_AFTER } else { pause })
    }
}

impl Pool {
    /// An open connection has ended, for an error with this status or by the peer's disconnect.
    pub(super) fn connection_ended(
        &mut self,
        adapter: &mut Adapter,
        peer: PeerIndex,
        status: Option<DtoError>,
        cause: String,
    ) {
        let can_resume = self.channels[peer].can_resume() && status.is_none_or(|status| status == DtoError::Transport);
        let has_nothing_to_lose = status.is_none() || can_resume;
        match self.peers[peer].connection {
            PeerConnection::Recycling(_)
                if status.is_none() || (can_resume && self.channels[peer].kept_frames() == 0) =>
            {
                self.recycled(adapter, peer)
            }
            PeerConnection::Draining(_) if has_nothing_to_lose => self.fail_as_closed(adapter, peer),
            _ if can_resume && self.has_said_goodbye(peer) => self.fail_as_closed(adapter, peer),
            _ if !can_resume => self.fail(adapter, peer, FailureKind::Broken, cause),
            _ => match self.suspend(adapter, peer, None, cause) {
                true if status.is_none() => self.dial_after(adapter, peer, MOVERS_LEAD),
                true => self.dial(adapter, peer),
                false => {}
            },
        }
    }

    /// Whether either side is closing, and its peer is known to have all that it sent.
    fn has_said_goodbye(&self, peer: PeerIndex) -> bool {
        let record = &self.peers[peer];
        record.is_closing || record.closing_frame.is_some_and(|frame| self.channels[peer].has_receipt_for(frame))
    }

    fn fail_as_closed(&mut self, adapter: &mut Adapter, peer: PeerIndex) {
        self.fail(adapter, peer, FailureKind::Closed, "it closed its endpoint");
    }

    /// The peer's host says that nobody listens at its address.
    pub(super) fn peer_is_gone(&mut self, adapter: &mut Adapter, peer: PeerIndex, why: &str) {
        match &self.peers[peer].outage {
            _ if self.has_said_goodbye(peer) => self.fail_as_closed(adapter, peer),
            Some(outage) => self.fail(adapter, peer, FailureKind::Broken, format!("{}; {why}", outage.cause)),
            None => self.fail(adapter, peer, FailureKind::Broken, why),
        }
    }

    /// The peer's open connection, if the channel would carry on after a break of it.
    pub(super) fn resumable_ep(&self, peer: PeerIndex) -> Option<EpId> {
        match self.peers[peer].connection {
            PeerConnection::Open(ep) | PeerConnection::RecycleProposed(ep) => Some(ep),
            _ => None,
        }
        .filter(|_| self.channels[peer].can_resume())
    }

    pub(super) fn move_connection(&mut self, adapter: &mut Adapter, peer: PeerIndex, to: Path, cause: &str) {
        // A peer that has said goodbye would take the break for the end.
        if !self.has_said_goodbye(peer) && self.suspend(adapter, peer, Some(to), cause.into()) {
            self.dial(adapter, peer);
        }
    }

    /// Frees a peer's connection, and fails nothing. The next is to take the path `wanted`, or else the same if it can.
    ///
    /// False if the peer has failed after all, since it cannot be told which RDMA writes had landed.
    pub(super) fn suspend(
        &mut self,
        adapter: &mut Adapter,
        peer: PeerIndex,
        wanted: Option<Path>,
        cause: String,
    ) -> bool {
        let ep = self.peers[peer].connection.ep().unwrap_or_default();
        let retired = adapter.retire(ep);
        if retired.writes.iter().any(|(_, fate)| *fate == WriteFate::Unknown) {
            self.fail(adapter, peer, FailureKind::Broken, format!("{cause}, with gigabytes of RDMA unfinished"));
            return false;
        }
        tracing::info!("reconnecting to {}: {cause}", self.name(peer));
        let outage = self.plan_outage(adapter, (peer, ep), wanted, &retired, cause);
        self.peers[peer].outage = Some(Box::new(outage));
        self.free_connection(adapter, peer);
        self.channels.suspend(adapter, peer, &retired);
        true
    }

    fn plan_outage(
        &self,
        adapter: &Adapter,
        (peer, ep): (PeerIndex, EpId),
        wanted: Option<Path>,
        retired: &Retired,
        cause: String,
    ) -> Outage {
        let broken = adapter.ep_path(ep);
        let mut paths = match (self.host_of(peer), self.address_of(peer)) {
            (Some(host), _) => host.by_preference(),
            (None, Some(address)) => {
                adapter.paths_to(&address.listener().adapter, ep).iter().map(|one| one.path).collect()
            }
            (None, None) => Vec::new(),
        };
        let first = wanted.or(broken.filter(|_| !retired.has_timed_out));
        paths.sort_by_key(|&path| (Some(path) != first, Some(path) == broken));
        let patience = match self.peers[peer].can_be_dialled() {
            // A kernel counts from the last answer, which on an idle stream may be long before the fault.
            true if retired.has_timed_out && self.peers[peer].link == Some(LinkKind::Tcp) => adapter.host_timeout() / 4,
            _ if retired.has_timed_out => Duration::ZERO,
            true => adapter.host_timeout(),
            false => UNDIALLABLE_PATIENCE,
        };
        Outage {
            cause,
            broken,
            was_silent: adapter.is_silent(ep),
            paths,
            turns: 0,
            turn_time: Duration::ZERO,
            patience,
            updated: adapter.now(),
            refusal: None,
        }
    }

    /// Waits for a peer that cannot be dialled, if it is in an outage. False if it is not.
    pub(super) fn await_redial(&mut self, adapter: &mut Adapter, peer: PeerIndex) -> bool {
        let Some(outage) = &self.peers[peer].outage else { return false };
        match (outage.updated + outage.patience).checked_sub(adapter.now()).filter(|left| !left.is_zero()) {
            Some(left) => self.dial_after(adapter, peer, left),
            None => self.fail(adapter, peer, FailureKind::Broken, outage.cause.clone()),
        }
        true
    }

    /// A dial has come to nothing. `is_refused` says that a host answered, and the peer does not listen there.
    pub(super) fn dial_failed(&mut self, adapter: &mut Adapter, peer: PeerIndex, is_refused: bool, why: String) {
        let Some(outage) = &mut self.peers[peer].outage else {
            if is_refused && self.awaits_listener(adapter.now(), peer) {
                return self.redial(adapter, peer);
            }
            return self.fail(adapter, peer, FailureKind::Unreachable, why);
        };
        if is_refused {
            outage.dial_refused(why.clone());
        }
        if let Some(pause) = outage.dial_failed(adapter.now()) {
            self.free_connection(adapter, peer);
            return self.dial_after(adapter, peer, pause);
        }
        if let Some(refusal) = outage.refusal.take() {
            return self.peer_is_gone(adapter, peer, &refusal);
        }
        let cause = format!("{}; no path has reached it within HAWSER_HOST_TIMEOUT: {why}", outage.cause);
        self.fail(adapter, peer, FailureKind::Broken, cause);
    }

    /// Has the silence of every connection noticed, even where it is the only path.
    pub fn watch_every_path(&self, adapter: &mut Adapter) {
        self.peers.iter().filter_map(|record| record.connection.ep()).for_each(|ep| adapter.watch_path(ep));
    }

    /// Whether the network keeps any peer from taking what was sent to it.
    pub fn is_cut_off(&self, adapter: &Adapter) -> bool {
        self.cut_off_peers(adapter).next().is_some()
    }

    /// Those in an outage, or on a silent connection.
    pub fn cut_off_peers(&self, adapter: &Adapter) -> impl Iterator<Item = Peer> {
        self.peers
            .iter()
            .filter(|record| record.outage.is_some() || record.connection.ep().is_some_and(|ep| adapter.is_silent(ep)))
            .map(|record| record.handle)
    }
}
