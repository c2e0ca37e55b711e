//! Unreliable datagram endpoints.
#![cfg(feature = "verbs")]

use std::time::Duration;

use dapl_core::ConnectionEvent::{AcceptCompletionError, Established, NonPeerRejected, PeerRejected, TimedOut};
use dapl_core::DtoError::LocalLength;
use dapl_core::Error::{InvalidParameter, InvalidState, LinkUnavailable};
use dapl_core::Operation::{self, Receive, Send};
use dapl_core::{
    Close, ConnectionEvent, DatagramEp, DtoError, Ep, Evd, Event, Ia, LinkKind, Lmr, MAX_PRIVATE_DATA, PeerId, Psp, Pz,
    Srq,
};

use crate::harness::{Node, World, pattern};

on_links!([verbs_scm, verbs_ucm]:
    one_endpoint_exchanges_datagrams_with_many_peers,
    datagrams_of_every_size_arrive_at_byte_40,
    a_burst_deeper_than_the_send_queue_completes_in_order,
    a_rejected_datagram_request_carries_data_and_disturbs_no_other_peer,
    a_disconnect_or_a_lost_peer_disturbs_no_other_peer,
    a_peer_that_is_forgotten_at_once_is_still_established_and_heard,
    an_unresolved_peer_fails_alone,
    a_datagram_that_is_too_long_or_too_early_is_all_that_is_lost,
    reliable_and_datagram_requests_do_not_mix,
    datagrams_are_resolved_over_verbs_and_can_fill_an_srq,
);
on_links!([verbs_scm]: a_datagram_endpoint_can_change_its_evds_but_not_its_zone);
on_links!([shm, tcp4, sim, verbs_cma]: a_datagram_endpoint_that_cannot_be_had_says_what_it_needs);

const HEADER: usize = DatagramEp::PAYLOAD_OFFSET;

struct Station<'w> {
    node: Node<'w>,
    ep: DatagramEp,
    evd: Evd,
    psp: Psp,
}

impl<'w> Station<'w> {
    fn new(node: Node<'w>) -> Self {
        let evd = Evd::new(&node.ia, 1000).unwrap();
        Self { ep: DatagramEp::new(&node.pz, &evd).unwrap(), evd, psp: node.listen(), node }
    }

    fn dial(&self, other: &Self, private_data: &[u8]) -> PeerId {
        self.ep.connect(other.psp.target(), private_data, None).unwrap()
    }

    /// Each one's name for the other.
    #[track_caller]
    fn meet(&self, other: &Self) -> (PeerId, PeerId) {
        let there = self.dial(other, b"hello");
        let cr = other.node.request();
        assert_eq!((cr.is_datagram(), cr.private_data()), (true, &b"hello"[..]));
        let back = other.ep.accept(&cr, b"welcome").unwrap();
        assert_eq!(self.outcome(there), Established(b"welcome".into()));
        assert_eq!(other.outcome(back), Established(Vec::new()));
        (there, back)
    }

    #[track_caller]
    fn outcome(&self, wanted: PeerId) -> ConnectionEvent {
        match self.node.world.next(&self.evd) {
            Event::Peer { ep, peer, event, .. } if (ep, peer) == (self.ep.id(), wanted) => event,
            other => panic!("{other:?} is not this peer's event"),
        }
    }

    #[track_caller]
    fn completes(&self, operation: Operation, cookie: u64, result: Result<usize, DtoError>) {
        let expected = (self.ep.id(), operation, cookie, result);
        assert_is!(self.node.world.next(&self.evd), Event::Completion(done)
            if (done.ep, done.operation, done.cookie, done.result) == expected);
    }

    fn receive(&self, len: usize, cookie: u64) -> Lmr {
        let inbox = self.node.blank(HEADER + len);
        self.ep.post_receive(&[inbox.segment(..)], cookie).unwrap();
        inbox
    }

    #[track_caller]
    fn send(&self, bytes: &[u8], peer: PeerId) {
        let (source, cut) = (self.node.region(bytes), bytes.len() / 3);
        self.ep.post_send(&[source.segment(..cut), source.segment(cut..)], peer, 1).unwrap();
        self.completes(Send, 1, Ok(bytes.len()));
    }

    #[track_caller]
    fn delivers(&self, bytes: &[u8], peer: PeerId, other: &Self) {
        let inbox = other.receive(bytes.len(), 2);
        self.send(bytes, peer);
        other.completes(Receive, 2, Ok(HEADER + bytes.len()));
        assert!(inbox.segment(40..).to_vec().unwrap() == bytes, "{} bytes", bytes.len());
    }

    #[track_caller]
    fn hears_no_more(&self) {
        self.node.world.settle();
        assert_is!(self.evd.dequeue(), Ok(None));
    }
}

fn stations<const N: usize>(world: &World) -> [Station<'_>; N] {
    [(); N].map(|()| Station::new(world.node()))
}

fn one_endpoint_exchanges_datagrams_with_many_peers(world: &World) {
    let [hub, first] = stations(world);
    let spokes: Vec<_> = (0..8).map(|_| Station::new(first.node.clone())).collect();
    // The hub asks half of them, and is asked by the others.
    let swap = |(there, back)| (back, there);
    let meet = |(n, spoke): (u8, _)| if n % 2 == 0 { hub.meet(spoke) } else { swap(Station::meet(spoke, &hub)) };
    let names: Vec<_> = (0..).zip(&spokes).map(meet).collect();
    for ((n, spoke), (out, back)) in (0..).zip(&spokes).zip(names) {
        hub.delivers(&[n], out, spoke);
        spoke.delivers(&[n, n], back, &hub);
    }
}

fn a_datagram_endpoint_can_change_its_evds_but_not_its_zone(world: &World) {
    let [a, mut b] = stations(world);
    let (peer, _) = a.meet(&b);
    b.evd = Evd::new(&b.node.ia, 8).unwrap();
    assert_is!(b.ep.modify(&Ep::builder(&Pz::new(&b.node.ia).unwrap(), &b.evd)), Err(InvalidState(_)));
    b.ep.modify(&Ep::builder(&b.node.pz, &b.evd)).unwrap();
    a.delivers(b"to the new EVD", peer, &b);
}

fn datagrams_of_every_size_arrive_at_byte_40(world: &World) {
    let [a, b] = stations(world);
    let (peer, _) = a.meet(&b);
    let longest = a.ep.peer(peer).unwrap().max_payload;
    assert_is!(longest, 256 | 512 | 1024 | 2048 | 4096);
    let too_long = a.ep.post_send(&[a.node.blank(longest + 1).segment(..)], peer, 0);
    assert_is!(too_long, Err(InvalidParameter(why)) if why.contains(&longest.to_string()));
    for len in [0, 1, 2, 3, 39, 40, 41, 255, longest - 1, longest] {
        a.delivers(&pattern(len as u64, len), peer, &b);
    }
}

fn a_burst_deeper_than_the_send_queue_completes_in_order(world: &World) {
    let [a, b] = stations(world);
    let (peer, _) = a.meet(&b);
    let bytes = pattern(1, 200);
    let (source, inbox) = (a.node.region(&bytes), b.node.blank(bytes.len() * (HEADER + 1)));
    for n in 0..bytes.len() {
        b.ep.post_receive(&[inbox.segment(n * (HEADER + 1)..(n + 1) * (HEADER + 1))], n as u64).unwrap();
    }
    (0..bytes.len()).for_each(|n| a.ep.post_send(&[source.segment(n..=n)], peer, n as u64).unwrap());
    a.ep.forget(peer);
    (0..bytes.len() as u64).for_each(|n| a.completes(Send, n, Ok(1)));
    (0..bytes.len() as u64).for_each(|n| b.completes(Receive, n, Ok(HEADER + 1)));
    assert!(inbox.segment(HEADER..).to_vec().unwrap().into_iter().step_by(HEADER + 1).eq(bytes));
}

fn a_rejected_datagram_request_carries_data_and_disturbs_no_other_peer(world: &World) {
    let [a, friend, stranger] = stations(world);
    let (there, back) = a.meet(&friend);
    let inbox = a.receive(4, 7);
    for len in [0, 1, MAX_PRIVATE_DATA] {
        let peer = a.dial(&stranger, &[]);
        stranger.node.request().reject(&pattern(1, len)).unwrap();
        assert_eq!(a.outcome(peer), PeerRejected(pattern(1, len)));
        assert_is!(a.ep.post_send(&[], peer, 0), Err(InvalidParameter(_)));
    }
    friend.send(b"kept", back);
    a.completes(Receive, 7, Ok(HEADER + 4));
    assert_eq!(inbox.segment(HEADER..).to_vec().unwrap(), b"kept");
    a.delivers(b"still", there, &friend);
}

fn a_disconnect_or_a_lost_peer_disturbs_no_other_peer(world: &World) {
    let [hub, a, b] = stations(world);
    let ((to_a, _), (from_b, to_b)) = (hub.meet(&a), b.meet(&hub));
    hub.receive(4, 7);
    for close in [Close::Graceful, Close::Abrupt] {
        hub.ep.disconnect(close).unwrap();
        a.ep.disconnect(close).unwrap();
    }
    hub.delivers(b"both", to_a, &a);
    drop(a);
    hub.send(b"into the void", to_a);
    hub.hears_no_more();
    b.send(b"kept", from_b);
    hub.completes(Receive, 7, Ok(HEADER + 4));
    hub.delivers(b"flows", to_b, &b);

    let Station { ep, evd, .. } = hub;
    ep.post_receive(&[], 8).unwrap();
    drop(ep);
    b.send(b"", from_b);
    b.hears_no_more();
    assert_is!(evd.dequeue(), Ok(None));
}

fn a_peer_that_is_forgotten_at_once_is_still_established_and_heard(world: &World) {
    let [a, b] = stations(world);
    let there = a.dial(&b, &[]);
    assert_is!(a.ep.post_send(&[], there, 0), Err(InvalidState(_)));
    let back = b.ep.accept(&b.node.request(), &[]).unwrap();
    assert_is!(a.outcome(there), Established(_));

    Station::new(a.node.clone()).ep.forget(there);
    assert_is!(a.ep.peer(there), Ok(_));
    (0..2).for_each(|_| a.ep.forget(there));
    assert_is!(a.ep.post_send(&[], there, 0), Err(InvalidParameter(_)));
    assert_is!(b.outcome(back), Established(_));
    b.delivers(b"heard", back, &a);
    a.hears_no_more();
}

fn an_unresolved_peer_fails_alone(world: &World) {
    let [a, b] = stations(world);
    let (there, _) = a.meet(&b);
    assert_is!(a.ep.connect(b.psp.target(), &[0; MAX_PRIVATE_DATA + 1], None), Err(InvalidParameter(_)));

    let refused = a.dial(&b, &[]);
    drop(b.node.request());
    assert_is!(a.outcome(refused), NonPeerRejected(_));

    let abandoned = a.dial(&b, &[]);
    let cr = b.node.request();
    a.ep.forget(abandoned);
    assert_eq!(b.outcome(b.ep.accept(&cr, &[]).unwrap()), AcceptCompletionError);

    let gone = Station::new(a.node.clone());
    gone.dial(&b, &[]);
    let cr = b.node.request();
    drop(gone);
    assert_eq!(b.outcome(b.ep.accept(&cr, &[]).unwrap()), AcceptCompletionError);

    let unanswered = a.ep.connect(b.psp.target(), &[], Some(Duration::from_millis(20))).unwrap();
    assert_eq!(a.outcome(unanswered), TimedOut);
    a.delivers(b"still", there, &b);
}

fn a_datagram_that_is_too_long_or_too_early_is_all_that_is_lost(world: &World) {
    let [a, b] = stations(world);
    // It shares a completion queue with `b`, so what it is sent shows how far `b` has come.
    let marker = Station::new(b.node.clone());
    let ((peer, _), (to_marker, _)) = (a.meet(&b), a.meet(&marker));
    a.send(b"early", peer);
    a.delivers(b"", to_marker, &marker);

    let inbox = b.receive(7, 0);
    a.send(b"too long", peer);
    b.completes(Receive, 0, Err(LocalLength));
    assert_eq!(inbox.segment(..).to_vec().unwrap(), [0; HEADER + 7]);
    a.delivers(b"next", peer, &b);
}

fn reliable_and_datagram_requests_do_not_mix(world: &World) {
    let [a, b] = stations(world);
    let (c, d) = (a.node.side(), b.node.side());
    let there = a.dial(&b, &[]);
    let cr = b.node.request();
    assert_is!(cr.accept(&d.ep, &[]), Err(InvalidParameter(why)) if why.contains("datagram"));
    assert_is!(a.ep.accept(&cr, &[]), Err(InvalidParameter(why)) if why.contains("another IA"));
    let back = b.ep.accept(&cr, &[]).unwrap();
    assert_is!(b.ep.accept(&cr, &[]), Err(InvalidParameter(_)));
    assert_is!((a.outcome(there), b.outcome(back)), (Established(_), Established(_)));

    c.dial(&b.psp, &[]);
    let cr = b.node.request();
    assert!(!cr.is_datagram());
    assert_is!(b.ep.accept(&cr, &[]), Err(InvalidParameter(why)) if why.contains("datagram"));
    c.accepted_by(&d, &cr);
    c.reaches(&d);
    a.delivers(b"beside it", there, &b);
}

fn datagrams_are_resolved_over_verbs_and_can_fill_an_srq(world: &World) {
    let settings = world.settings().with_links(LinkKind::ALL);
    let [a, mut b] = [(); 2].map(|()| Station::new(world.node_on(Ia::open(&settings).unwrap().into())));
    let srq = Srq::new(&b.node.pz).unwrap();
    b.ep = Ep::builder(&b.node.pz, &b.evd).srq(&srq).build_datagram().unwrap();
    let (peer, _) = a.meet(&b);
    srq.post_receive(&[b.node.blank(100).segment(..)], 3).unwrap();
    a.send(b"shared", peer);
    b.completes(Receive, 3, Ok(HEADER + 6));
}

fn a_datagram_endpoint_that_cannot_be_had_says_what_it_needs(world: &World) {
    let node = world.node();
    let setting = if world.has_card() { "HAWSER_CM" } else { "HAWSER_LINKS" };
    assert_is!(DatagramEp::new(&node.pz, &node.requests), Err(LinkUnavailable(why)) if why.contains(setting));
}
