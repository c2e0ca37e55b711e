//! Scripts for two managers and a wire that loses what it is told to.

use std::time::Duration;

use super::backoff::retry_span;
use super::wire::{Kind, MAX_DATAGRAM, Message, Received};
use super::*;
use crate::cm::proof::Key;
use crate::types::MAX_PRIVATE_DATA;
use ConnectionEvent::{AcceptCompletionError, NonPeerRejected, PeerRejected, TimedOut, Unreachable};

const RETRIES: u32 = 15;
const QUALIFIER: u16 = 7;
const REQUESTER: usize = 0;
const LISTENER: usize = 1;
const ALL: u32 = u32::MAX;
const MINUTE: Duration = Duration::from_secs(60);

fn address(side: usize) -> UdAddress {
    UdAddress::new([9; 16], 0, side as u32)
}

fn secret(byte: u8) -> Option<Secret> {
    Some(Secret::from_bytes([byte; 16]))
}

fn offer(byte: u8, len: usize) -> Offer {
    let qp = QpInfo { reads_in: byte, reads_out: 8 * byte, ..QpInfo::default() };
    Offer { qp, private_data: vec![byte; len] }
}

fn call(service: Service) -> Call {
    let (address, offer) = (address(LISTENER), offer(1, MAX_PRIVATE_DATA));
    Call { address, qualifier: QUALIFIER, secret: secret(42), service, offer, timeout: None }
}

fn read(datagram: &[u8]) -> Message<'_> {
    Received::parse(datagram).ok().expect("a manager sent it").message
}

struct Wire {
    sides: [Machine; 2],
    now: Duration,
    /// What each side's adapter has been told, and the script has not looked at.
    told: [Vec<Action>; 2],
    /// How many more of a kind to lose.
    losses: Vec<(Kind, u32)>,
    /// Every datagram, lost or not: when, to whom, and its bytes.
    log: Vec<(Duration, usize, Vec<u8>)>,
}

impl Wire {
    fn new() -> Self {
        let mut sides = [0, 1].map(|side| Machine::new(address(side), Secret::from_bytes([side as u8; 16]), RETRIES));
        sides[LISTENER].listen(QUALIFIER, secret(42));
        let (now, told, losses, log) = Default::default();
        Self { sides, now, told, losses, log }
    }

    /// A wire on which the listener's consumer holds a request, and the two sides' ids.
    fn requested(service: Service) -> (Self, [Id; 2]) {
        let mut wire = Self::new();
        let ours = wire.connect(call(service));
        let theirs = wire.request();
        (wire, [ours, theirs])
    }

    fn established() -> (Self, [Id; 2]) {
        let (mut wire, ids) = Self::requested(Service::Reliable);
        wire.accept(ids[LISTENER]);
        wire.expect_established(ids);
        (wire, ids)
    }

    fn lose(&mut self, kind: Kind, count: u32) {
        self.losses.retain(|(other, _)| *other != kind);
        self.losses.push((kind, count));
    }

    fn act<T>(&mut self, side: usize, act: impl FnOnce(&mut Machine, Duration) -> T) -> T {
        let outcome = act(&mut self.sides[side], self.now);
        while let Some((side, action)) = (0..2).find_map(|side| Some((side, self.sides[side].next_action()?))) {
            match action {
                Action::Send { to, datagram, .. } => self.carry(to.qpn() as usize, datagram),
                Action::Accepted(id, _) => {
                    self.sides[side].confirm(id, self.now);
                    self.told[side].push(action);
                }
                _ => self.told[side].push(action),
            }
        }
        outcome
    }

    fn carry(&mut self, to: usize, datagram: Vec<u8>) {
        match self.losses.iter_mut().find(|(kind, left)| *kind == read(&datagram).kind && *left > 0) {
            Some((_, left)) => *left -= 1,
            None => self.sides.get_mut(to).into_iter().for_each(|side| side.receive(&datagram, self.now)),
        }
        self.log.push((self.now, to, datagram));
    }

    fn inject(&mut self, side: usize, datagram: &[u8]) {
        self.act(side, |manager, now| manager.receive(datagram, now));
    }

    fn connect(&mut self, call: Call) -> Id {
        self.act(REQUESTER, |manager, now| manager.connect(call, now))
    }

    fn accept(&mut self, id: Id) {
        self.act(LISTENER, |manager, now| manager.accept(id, offer(2, MAX_PRIVATE_DATA), now));
    }

    fn release(&mut self, side: usize, id: Id) {
        self.act(side, |manager, now| manager.release(id, now));
    }

    /// Jumps to the next deadline, if there is one by `limit`.
    fn tick(&mut self, limit: Duration) -> bool {
        let next = self.sides.iter().filter_map(Machine::deadline).min().filter(|next| *next <= limit);
        self.now = next.unwrap_or(limit);
        (0..2).for_each(|side| self.act(side, Machine::expire));
        next.is_some()
    }

    fn wait(&mut self, span: Duration) {
        let limit = self.now + span;
        while self.tick(limit) {}
    }

    /// The next things that `side` is told.
    fn handle(&mut self, side: usize) -> Vec<Action> {
        let limit = self.now + MINUTE;
        while self.told[side].is_empty() && self.tick(limit) {}
        std::mem::take(&mut self.told[side])
    }

    fn request(&mut self) -> Id {
        match &self.handle(LISTENER)[..] {
            [Action::Requested { id, qualifier: QUALIFIER, .. }] => *id,
            other => panic!("expected one request, got {other:?}"),
        }
    }

    fn expect_established(&mut self, ids: [Id; 2]) {
        assert_eq!(self.handle(REQUESTER), [Action::Accepted(ids[REQUESTER], offer(2, MAX_PRIVATE_DATA))]);
        assert_eq!(self.handle(LISTENER), [Action::Established(ids[LISTENER])]);
    }

    fn failure(&mut self, side: usize) -> ConnectionEvent {
        match &self.handle(side)[..] {
            [Action::Failed(_, event) | Action::NotReached(_, event)] => event.clone(),
            other => panic!("expected one failure, got {other:?}"),
        }
    }

    fn sent(&self, kind: Kind) -> Vec<Duration> {
        self.log.iter().filter(|(.., datagram)| read(datagram).kind == kind).map(|(time, ..)| *time).collect()
    }

    fn last(&self) -> Message<'_> {
        read(&self.log.last().unwrap().2)
    }

    fn replay(&mut self) {
        self.log.clone().iter().for_each(|(_, to, datagram)| self.inject(*to, datagram));
    }

    fn expect_silence(&mut self) {
        self.wait(2 * MINUTE);
        assert_eq!(self.told, [[], []]);
    }

    fn expect_nothing_left(&mut self) {
        self.expect_silence();
        assert_eq!(self.sides.each_ref().map(Machine::entries), [0, 0]);
    }
}

#[test]
fn each_side_learns_the_others_read_limits_and_private_data() {
    let mut wire = Wire::new();
    let ours = wire.connect(call(Service::Reliable));
    let [Action::Requested { id, offer: got, service: Service::Reliable, .. }] = &wire.handle(LISTENER)[..] else {
        panic!("expected one request")
    };
    assert_eq!(*got, offer(1, MAX_PRIVATE_DATA));
    wire.accept(*id);
    wire.expect_established([ours, *id]);
    wire.expect_silence();
    assert_eq!(wire.log.len(), 5);
    assert!(wire.log.iter().all(|(.., datagram)| !datagram.windows(16).any(|bytes| bytes == [42; 16])));
    assert_eq!(wire.log.iter().map(|(.., datagram)| datagram.len()).max(), Some(MAX_DATAGRAM));
}

#[test]
fn losses_within_the_retry_limit_give_one_request_and_one_connection() {
    for kind in [Kind::Hello, Kind::Challenge, Kind::Request, Kind::Reply, Kind::Ready] {
        let mut wire = Wire::new();
        wire.lose(kind, RETRIES);
        let ids = [wire.connect(call(Service::Reliable)), wire.request()];
        wire.accept(ids[LISTENER]);
        wire.expect_established(ids);
        wire.expect_silence();
    }
}

#[test]
fn unanswered_requests_back_off_and_end_as_unreachable() {
    let mut wire = Wire::new();
    wire.lose(Kind::Request, ALL);
    wire.connect(call(Service::Reliable));
    assert!(matches!(wire.failure(REQUESTER), Unreachable(why) if why.contains("HAWSER_CM_RETRIES")));
    assert!(wire.now < MINUTE / 2);
    let gaps: Vec<_> = wire.sent(Kind::Request).windows(2).map(|times| times[1] - times[0]).collect();
    assert_eq!(gaps.len(), RETRIES as usize);
    assert!(gaps[..7].windows(2).all(|gaps| gaps[1] >= gaps[0] * 3 / 2), "{gaps:?}");
    wire.expect_nothing_left();
}

#[test]
fn losing_every_reply_fails_both_sides() {
    let (mut wire, ids) = Wire::requested(Service::Reliable);
    wire.lose(Kind::Reply, ALL);
    wire.accept(ids[LISTENER]);
    assert!(matches!(wire.failure(REQUESTER), Unreachable(_)));
    assert_eq!(wire.failure(LISTENER), AcceptCompletionError);
    wire.expect_nothing_left();
}

#[test]
fn a_listener_that_hears_no_ready_disconnects_the_requester() {
    let (mut wire, ids) = Wire::requested(Service::Reliable);
    wire.lose(Kind::Ready, ALL);
    wire.accept(ids[LISTENER]);
    assert_eq!(wire.failure(LISTENER), AcceptCompletionError);
    assert!(matches!(wire.handle(REQUESTER)[..], [Action::Accepted(..), Action::Disconnected(_)]));
    wire.expect_nothing_left();
}

#[test]
fn a_slow_consumer_is_awaited_but_not_a_dead_one() {
    let (mut wire, ids) = Wire::requested(Service::Reliable);
    wire.wait(60 * MINUTE);
    wire.accept(ids[LISTENER]);
    wire.expect_established(ids);

    let (mut wire, _) = Wire::requested(Service::Reliable);
    wire.wait(60 * MINUTE);
    wire.lose(Kind::Request, ALL);
    assert!(matches!(wire.failure(REQUESTER), Unreachable(_)));
}

#[test]
fn the_consumers_timeout_ends_the_wait_and_a_late_accept_fails_at_once() {
    let mut wire = Wire::new();
    wire.connect(Call { timeout: Some(Duration::from_secs(3)), ..call(Service::Reliable) });
    let id = wire.request();
    assert_eq!(wire.failure(REQUESTER), TimedOut);
    wire.accept(id);
    assert_eq!(wire.failure(LISTENER), AcceptCompletionError);
    assert_eq!(wire.now, Duration::from_secs(3));
    wire.expect_nothing_left();
}

#[test]
fn a_lost_reject_is_repeated_with_its_data() {
    for len in [0, 1, MAX_PRIVATE_DATA] {
        let (mut wire, ids) = Wire::requested(Service::Reliable);
        wire.lose(Kind::Reject, RETRIES);
        wire.act(LISTENER, |manager, now| manager.reject(ids[LISTENER], &vec![3; len], now));
        assert_eq!(wire.failure(REQUESTER), PeerRejected(vec![3; len]));
        wire.expect_nothing_left();
    }
}

#[test]
fn a_providers_reject_is_told_from_a_consumers() {
    let (mut wire, ids) = Wire::requested(Service::Reliable);
    wire.act(LISTENER, |manager, now| manager.refuse(ids[LISTENER], b"no room", now));
    assert_eq!(wire.failure(REQUESTER), NonPeerRejected("no room".into()));
    wire.expect_nothing_left();
}

#[test]
fn a_wrong_secret_or_qualifier_is_refused_within_a_second_and_shown_no_data() {
    for (qualifier, secret) in [(QUALIFIER, secret(43)), (QUALIFIER, None), (QUALIFIER + 1, secret(42))] {
        let mut wire = Wire::new();
        wire.connect(Call { qualifier, secret, ..call(Service::Reliable) });
        assert!(matches!(wire.failure(REQUESTER), NonPeerRejected(_)));
        assert!(wire.now < Duration::from_secs(1));
        assert_eq!(wire.sent(Kind::Request), []);
        wire.expect_nothing_left();
    }
}

#[test]
fn a_request_outlives_its_service_point() {
    let (mut wire, ids) = Wire::requested(Service::Reliable);
    wire.sides[LISTENER].unlisten(QUALIFIER);
    wire.wait(MINUTE);
    wire.accept(ids[LISTENER]);
    wire.expect_established(ids);
    wire.connect(call(Service::Reliable));
    assert!(matches!(wire.failure(REQUESTER), NonPeerRejected(_)));
}

#[test]
fn releasing_either_side_disconnects_the_other_and_is_told_nothing_more() {
    for side in [REQUESTER, LISTENER] {
        let (mut wire, ids) = Wire::established();
        wire.lose(Kind::DisconnectRequest, RETRIES);
        wire.release(side, ids[side]);
        wire.replay();
        assert_eq!(wire.handle(1 - side), [Action::Disconnected(ids[1 - side])]);
        wire.replay();
        wire.expect_nothing_left();
    }
}

#[test]
fn crossing_disconnects_finish_without_a_retry() {
    let (mut wire, ids) = Wire::established();
    wire.lose(Kind::DisconnectReply, ALL);
    wire.sides[LISTENER].release(ids[LISTENER], wire.now);
    wire.release(REQUESTER, ids[REQUESTER]);
    wire.expect_nothing_left();
    assert_eq!(wire.sent(Kind::DisconnectRequest).len(), 2);
}

#[test]
fn a_repeated_reply_gets_the_ready_again_and_no_second_event() {
    for service in [Service::Reliable, Service::Datagram] {
        let (mut wire, ids) = Wire::requested(service);
        wire.lose(Kind::Ready, RETRIES);
        wire.accept(ids[LISTENER]);
        wire.expect_established(ids);
        wire.expect_silence();
        assert_eq!(wire.sent(Kind::Ready).len(), RETRIES as usize + 1);
    }
}

#[test]
fn a_resolved_address_leaves_no_state_and_needs_no_disconnect() {
    let (mut wire, ids) = Wire::requested(Service::Datagram);
    wire.lose(Kind::Ready, 1);
    wire.accept(ids[LISTENER]);
    wire.release(REQUESTER, ids[REQUESTER]);
    wire.expect_established(ids);
    wire.expect_nothing_left();
    assert_eq!(wire.sent(Kind::DisconnectRequest), []);
}

#[test]
fn a_disconnect_that_overtakes_a_lost_ready_establishes_first() {
    let (mut wire, [ours, theirs]) = Wire::requested(Service::Reliable);
    wire.lose(Kind::Ready, ALL);
    wire.accept(theirs);
    assert!(matches!(wire.handle(REQUESTER)[..], [Action::Accepted(..)]));
    wire.release(REQUESTER, ours);
    assert_eq!(wire.handle(LISTENER), [Action::Established(theirs), Action::Disconnected(theirs)]);
    wire.expect_nothing_left();
}

#[test]
fn a_disconnect_request_that_matches_nothing_is_answered() {
    let (mut wire, [ours, theirs]) = Wire::established();
    wire.lose(Kind::DisconnectReply, 1);
    wire.release(REQUESTER, ours);
    assert_eq!(wire.handle(LISTENER), [Action::Disconnected(theirs)]);
    // The requester stands still while the listener's time-wait runs out.
    wire.now += 2 * retry_span(RETRIES);
    wire.act(LISTENER, Machine::expire);
    wire.act(REQUESTER, Machine::expire);

    assert_eq!(wire.sides[LISTENER].entries(), 0);
    assert!(matches!(wire.last(), Message { kind: Kind::DisconnectReply, private_data: [], .. }));
    assert_eq!((wire.last().from, wire.last().to), (theirs, ours));
    wire.expect_nothing_left();
    assert_eq!(wire.sent(Kind::DisconnectRequest).len(), 2);
}

#[test]
fn a_disconnect_request_with_another_id_address_or_secret_leaves_the_connection_alone() {
    let (mut wire, [ours, theirs]) = Wire::established();
    for (from, sender, key) in [(Id(5), REQUESTER, 42), (ours, 2, 42), (ours, REQUESTER, 43), (ours, REQUESTER, 42)] {
        wire.expect_silence();
        let request = Message::new(Kind::DisconnectRequest, address(sender), from, theirs);
        wire.inject(LISTENER, &request.encode(Some(&Key::new("hawser ucm proof", secret(key)))));
        assert_eq!((wire.last().kind, wire.last().from, wire.last().to), (Kind::DisconnectReply, theirs, from));
    }
    assert_eq!(wire.handle(LISTENER), [Action::Disconnected(theirs)], "the last one was the peer's");
}

#[test]
fn a_disconnect_request_that_cannot_be_sent_awaits_no_reply() {
    let (mut wire, [ours, _]) = Wire::established();
    let requester = &mut wire.sides[REQUESTER];
    requester.release(ours, wire.now);
    assert!(matches!(requester.next_action(), Some(Action::Send { id, .. }) if id == Some(ours)));
    requester.send_failed(ours, "the port is down".into(), wire.now);
    wire.expect_silence();
    assert_eq!(wire.sent(Kind::DisconnectRequest), []);
    assert_eq!(wire.sides[REQUESTER].entries(), 0);
}

#[test]
fn a_copy_of_a_request_reaches_no_consumer_however_late() {
    let (mut wire, ids) = Wire::established();
    let handshake = wire.log.clone();
    wire.release(REQUESTER, ids[REQUESTER]);
    assert_eq!(wire.handle(LISTENER), [Action::Disconnected(ids[LISTENER])]);
    for _ in 0..200 {
        handshake.iter().for_each(|(_, to, datagram)| wire.inject(*to, datagram));
        wire.wait(Duration::from_millis(500));
    }
    wire.expect_nothing_left();
}

#[test]
fn a_requester_that_stood_still_gets_a_new_timestamp() {
    let mut wire = Wire::new();
    wire.lose(Kind::Request, 1);
    wire.connect(call(Service::Reliable));
    wire.now += 60 * MINUTE;
    wire.act(REQUESTER, Machine::expire);
    wire.request();
    assert_eq!(wire.sent(Kind::Challenge).len(), 2);
}

#[test]
fn a_damaged_request_makes_no_state() {
    let mut wire = Wire::new();
    wire.lose(Kind::Request, 1);
    wire.connect(call(Service::Reliable));
    let request = wire.log.last().unwrap().2.clone();
    for index in 0..request.len() {
        let mut flipped = request.clone();
        flipped[index] ^= 1;
        wire.sides[LISTENER].receive(&flipped, wire.now);
        wire.sides[LISTENER].receive(&request[..index], wire.now);
    }
    assert_eq!(wire.sides[LISTENER].entries(), 0);
    wire.inject(LISTENER, &request);
    wire.request();
}

#[test]
fn another_version_is_named() {
    let mut wire = Wire::new();
    let ours = wire.sides[REQUESTER].connect(call(Service::Reliable), wire.now);
    for side in [REQUESTER, LISTENER] {
        let Some(Action::Send { mut datagram, .. }) = wire.sides[side].next_action() else { panic!("no datagram") };
        datagram[4] = 9;
        wire.sides[1 - side].receive(&datagram, wire.now);
    }
    let Some(Action::NotReached(id, Unreachable(why))) = wire.sides[REQUESTER].next_action() else {
        panic!("no failure")
    };
    assert!(id == ours && why.contains("version 9"), "{why}");
}
