//! What the end of a send promises.

use std::time::Duration;

use hawser_transport::{Completion, LinkKind};

use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, SHORT, World, open, payload, peer, tags};

test_on!([shm, tcp, verbs, sim]: a_delivered_message_is_at_its_peer, a_matched_send_waits_for_its_receive);
test_on!([shm, tcp, verbs]: only_a_buffered_send_ends_without_its_peer, a_send_arrives_though_its_sender_never_calls_again);

fn a_delivered_message_is_at_its_peer(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for from in [a, b] {
        world.wait(from.start_send(peer(from, b), 7, payload(0, SHORT), Completion::Delivered)).unwrap();
        assert!(b.early_bytes() >= SHORT);
        assert_eq!(b.recv_timeout(7, &mut [0; SHORT], Duration::ZERO).unwrap().len, SHORT);
    }
}

fn a_matched_send_waits_for_its_receive(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for (from, len) in [(a, 0), (a, SHORT), (a, LONG), (b, SHORT), (b, LONG)] {
        let [mut first, second] =
            [1, 2].map(|tag| from.start_send(peer(from, b), tag, vec![0; len], Completion::Matched));
        world.recv(b, 2, len);
        world.wait(second).unwrap();
        assert!(b.peek(1, Duration::ZERO).unwrap().is_some());
        world.round_trip(from, b);
        assert!(!first.test());
        world.recv(b, 1, len);
        world.wait(first).unwrap();
    }
}

fn only_a_buffered_send_ends_without_its_peer(link: LinkKind) {
    let endpoint = open(link);
    let remote = Remote::spawn(&endpoint, link, Role::Sink, SHORT);
    endpoint.send_until(remote.peer, tags::DATA, &[], Completion::Matched).unwrap();
    remote.stop();
    let mut confirmed = [Completion::Delivered, Completion::Matched]
        .map(|completion| endpoint.start_send(remote.peer, tags::DATA, vec![0; SHORT], completion));
    endpoint.send(remote.peer, tags::DATA, &[0; SHORT]).unwrap();
    assert!(!confirmed.iter_mut().any(|send| send.test_for(Duration::from_millis(20))));
    remote.resume();
    confirmed.into_iter().for_each(|send| send.wait().0.unwrap());
}

fn a_send_arrives_though_its_sender_never_calls_again(link: LinkKind) {
    for len in [SHORT, 4000, LONG] {
        let endpoint = open(link);
        let mut remote = Remote::spawn(&endpoint, link, Role::BurstThenCompute, len);
        if len == SHORT {
            remote.wait_until_done();
        }
        let mut buffer = vec![0; len];
        for n in 0..Role::BURST {
            endpoint.recv(tags::DATA, &mut buffer).unwrap();
            assert!(buffer == payload(n, len), "message {n} of {len} bytes");
        }
    }
}
