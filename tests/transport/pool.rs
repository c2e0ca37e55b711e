//! Making connections, and making them again.

use std::time::Duration;

use hawser_transport::sim::{Faults, Network};
use hawser_transport::{Address, Completion, Endpoint, Error, FailureKind, LinkKind, Manager, Selector};

use crate::harness::{
    Footprint, LONG, SHORT, World, failure_of, is_verbs, log, open, open_with, payload, peer, settings,
};

test_on!([shm, tcp, verbs, sim]: inserting_connects_nothing, a_dto_error_breaks_one_connection_and_the_peers_reconnect);
test_on!([shm, tcp, verbs]:
    simultaneous_connects_leave_one_connection,
    the_best_common_link_is_chosen,
    a_peer_with_no_common_link_is_an_error,
    a_damaged_address_reaches_nobody,
);
test_on!([sim]: lost_messages_fail_the_peer_for_good, a_long_send_completes_only_once_its_bytes_have_arrived);

fn inserting_connects_nothing(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    let before = Footprint::now();
    let to_b = a.insert(&Address::from_bytes(&b.address().to_bytes()).unwrap()).unwrap();
    world.step();
    assert_eq!((to_b, a.link(to_b), Footprint::now()), (peer(a, b), None, before));
    world.round_trip(a, b);
    assert_eq!((a.link(to_b), b.link(peer(b, a))), (Some(link), Some(link)));
}

fn simultaneous_connects_leave_one_connection(link: LinkKind) {
    for _ in 0..10 {
        let world = World::<4>::new(link);
        let all = &world.endpoints;
        let pairs =
            || all.iter().flat_map(|a| all.iter().map(move |b| (a, b))).filter(|(a, b)| a.address() != b.address());
        let listeners = Footprint::now().sockets;
        (0..3).for_each(|n| pairs().for_each(|(a, b)| world.post(a, b, 7, &[n])));
        for n in 0..3 {
            pairs().for_each(|(a, b)| assert_eq!(world.recv(b, Selector::tagged(7).from(peer(b, a)), 1).1, [n]));
        }
        // Both ends of a connection are in this process, so each ordered pair has one socket.
        let has_sockets = !is_verbs(link) || settings().manager == Manager::Scm;
        world.until(|| Footprint::now().sockets == listeners + if has_sockets { pairs().count() } else { 0 });
    }
    assert_eq!(log::lines(), [""; 0]);
}

fn other_link(link: LinkKind) -> LinkKind {
    if link == LinkKind::Shm { LinkKind::Tcp } else { LinkKind::Shm }
}

fn the_best_common_link_is_chosen(link: LinkKind) {
    let (best, worse) = (link, other_link(link));
    let a = open_with(&[best, worse]);
    for (b, expected) in [(open_with(&[best, worse]), best), (open_with(&[worse]), worse)] {
        a.send_until(peer(&a, &b), 7, &[], Completion::Delivered).unwrap();
        assert_eq!(a.link(peer(&a, &b)), Some(expected));
    }
}

fn a_peer_with_no_common_link_is_an_error(link: LinkKind) {
    let (a, b) = (open(link), open(other_link(link)));
    let failure = failure_of(peer(&a, &b), b.address(), a.send(peer(&a, &b), 7, &[]));
    assert_eq!(failure.kind, FailureKind::Unreachable);
    assert!(failure.to_string().contains("HAWSER_LINKS"), "{failure}");
}

fn a_damaged_address_reaches_nobody(link: LinkKind) {
    let endpoint = open(link);
    let bytes = endpoint.address().to_bytes();
    for damaged in [&bytes[..Address::LEN - 1], &[], &[0; Address::LEN]] {
        assert!(matches!(Address::from_bytes(damaged), Err(Error::BadAddress(_))));
    }
}

fn a_dto_error_breaks_one_connection_and_the_peers_reconnect(link: LinkKind) {
    let world = World::<3>::new(link);
    let [a, b, c] = &world.endpoints;
    let named = |at: &'_ Endpoint, from: &Endpoint| Selector::tagged(7).from(peer(at, from));
    let from_c = a.start_recv(named(a, c), vec![0]);
    let from_any = a.start_recv(8, vec![0]);
    world.round_trip(a, c);

    for round in 1..=3 {
        let receives = [(a, b), (b, a)].map(|(at, from)| (at, from, at.start_recv(named(at, from), vec![])));
        world.round_trip(a, b);
        assert!(a.provoke_dto_error(peer(a, b)));
        for (at, from, receive) in receives {
            assert_eq!(failure_of(peer(at, from), from.address(), world.wait(receive)).kind, FailureKind::Broken);
            let naming = |line: &&String| line.contains(&from.address().to_string());
            assert_eq!(log::lines().iter().filter(naming).count(), round, "each side logs the error once");
        }
        assert_eq!((a.link(peer(a, b)), a.link(peer(a, c))), (None, Some(link)));

        // The side that reconnects alternates.
        let (from, to) = if round % 2 == 0 { (a, b) } else { (b, a) };
        for len in [SHORT, LONG] {
            let send = from.start_send(peer(from, to), 9, payload(0, len), Completion::Matched);
            assert!(world.recv(to, 9, len).1 == payload(0, len));
            world.wait(send).unwrap();
        }
    }
    world.post(c, a, 7, &[1]);
    world.post(b, a, 8, &[2]);
    assert_eq!((world.message(from_c).1, world.message(from_any).1), (vec![1], vec![2]));
    assert_eq!(log::lines().len(), 6);
}

fn lost_messages_fail_the_peer_for_good(_: LinkKind) {
    let network = Network::new(1, Faults { max_delay: Duration::from_millis(1), ..Faults::default() });
    let world = World::<2>::simulated(&network);
    let [a, b] = &world.endpoints;
    world.round_trip(a, b);
    let mut receives =
        [(a, b), (b, a)].map(|(at, from)| at.start_recv(Selector::tagged(7).from(peer(at, from)), vec![]));
    // The send is reported complete, but it follows a request that makes `b` give the channel up.
    assert!(a.provoke_dto_error(peer(a, b)));
    a.send(peer(a, b), 7, &[]).unwrap();
    world.until(|| receives.iter_mut().all(|receive| receive.test()));
    assert!(receives.into_iter().all(|receive| receive.wait().0.is_err()));

    for (from, to) in [(a, b), (b, a), (a, b), (b, a)] {
        let result = world.wait(from.start_send(peer(from, to), 7, vec![], Completion::Buffered));
        assert_eq!(failure_of(peer(from, to), to.address(), result).kind, FailureKind::MessagesLost);
        assert!(to.peek(7, Duration::ZERO).unwrap().is_none());
    }
}

fn a_long_send_completes_only_once_its_bytes_have_arrived(_: LinkKind) {
    let network = Network::new(1, Faults { max_delay: Duration::from_millis(1), ..Faults::default() });
    let world = World::<2>::simulated(&network);
    let [a, b] = &world.endpoints;
    let mut receive = b.start_recv(7, vec![0; LONG]);
    world.wait(a.start_send(peer(a, b), 7, vec![0; LONG], Completion::Buffered)).unwrap();
    assert!(receive.test());
}
