//! An orderly close delivers what was sent, and is not mistaken for a death.

use std::thread;

use hawser_transport::limits::{EARLY_BUDGET, MAX_INJECT, PEER_WINDOW};
use hawser_transport::{Completion, FailureKind, LinkKind, Selector};

use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, SHORT, failure_of, log, open, payload, peer, scaled, tags};

test_on!([shm, tcp, verbs]:
    sends_arrive_though_their_sender_closes_and_exits,
    dropping_an_endpoint_drains_its_unfinished_sends,
    a_close_ends_what_waits_on_that_peer,
    both_sides_may_close_at_once,
    long_sends_to_a_closing_endpoint_do_not_hold_its_own_up,
    closing_delivers_injects_that_a_busy_receiver_has_no_budget_for,
);

fn sends_arrive_though_their_sender_closes_and_exits(link: LinkKind) {
    for len in [SHORT, 4000, LONG] {
        let endpoint = open(link);
        let mut remote = Remote::spawn(&endpoint, link, Role::BurstThenExit, len);
        if len == SHORT {
            remote.wait_for_exit();
        }
        let mut buffer = vec![0; len];
        for n in 0..Role::BURST {
            endpoint.recv(Selector::tagged(tags::DATA).from(remote.peer), &mut buffer).unwrap();
            assert!(buffer == payload(n, len), "message {n} of {len} bytes");
        }
        remote.wait_for_exit();
    }
    assert_eq!(log::lines(), [""; 0]);
}

fn dropping_an_endpoint_drains_its_unfinished_sends(link: LinkKind) {
    let (a, b) = (open(link), open(link));
    let len_of = |n: u64| [SHORT, 4000, LONG / 4][n as usize % 3];
    let receives: Vec<_> = (0..300).map(|n| b.start_recv(7, vec![0; len_of(n)])).collect();
    (0..300).for_each(|n| drop(a.start_send(peer(&a, &b), 7, payload(n, len_of(n)), Completion::Buffered)));
    drop(a);
    for (n, receive) in (0..).zip(receives) {
        let (status, buffer) = receive.wait();
        assert!(status.is_ok() && buffer == payload(n, len_of(n)), "message {n}: {status:?}");
    }
}

fn a_close_ends_what_waits_on_that_peer(link: LinkKind) {
    let (a, b) = (open(link), open(link));
    let (to_b, address) = (peer(&a, &b), b.address().clone());
    let sends = [SHORT, LONG].map(|len| a.start_send(to_b, 7, vec![0; len], Completion::Matched));
    let (named, mut any) = (a.start_recv(Selector::tagged(7).from(to_b), vec![]), a.start_recv(7, vec![]));
    a.send_until(to_b, 8, &[], Completion::Delivered).unwrap();
    b.close().unwrap();

    for result in sends.map(|send| send.wait().0).into_iter().chain([named.wait().0.map(drop), a.send(to_b, 7, &[])]) {
        assert_eq!(failure_of(to_b, &address, result).kind, FailureKind::Closed);
    }
    assert!(!any.test());
}

fn both_sides_may_close_at_once(link: LinkKind) {
    for round in 0..scaled(link, 40) {
        let (a, b) = (open(link), open(link));
        let peers = [peer(&a, &b), peer(&b, &a)];
        a.send_until(peers[0], 7, &[], Completion::Delivered).unwrap();
        if round % 2 == 0 {
            b.send(peers[1], 7, &[0; SHORT]).unwrap();
        }
        thread::scope(|scope| {
            scope.spawn(|| a.close().unwrap());
            b.close().unwrap();
        });
    }
    assert_eq!(log::lines(), [""; 0]);
}

fn long_sends_to_a_closing_endpoint_do_not_hold_its_own_up(link: LinkKind) {
    for both_close in [true, false] {
        let (a, b) = (open(link), open(link));
        let (to_a, address) = (peer(&b, &a), a.address().clone());
        drop(a.start_send(peer(&a, &b), 7, payload(0, LONG), Completion::Buffered));
        let sends =
            [Completion::Buffered, Completion::Matched].map(|until| b.start_send(to_a, 7, vec![0; LONG], until));
        b.send_until(to_a, 8, &[], Completion::Delivered).unwrap();
        // A close that ran out of time would fail.
        let closing = thread::spawn(|| a.close());
        if both_close {
            drop(sends);
        } else {
            for send in sends {
                assert_eq!(failure_of(to_a, &address, send.wait().0).kind, FailureKind::Closed);
            }
            let mut buffer = vec![0; LONG];
            assert!(b.recv(7, &mut buffer).is_ok() && buffer == payload(0, LONG));
        }
        b.close().unwrap();
        closing.join().unwrap().unwrap();
    }
}

fn closing_delivers_injects_that_a_busy_receiver_has_no_budget_for(link: LinkKind) {
    let (a, b) = (open(link), open(link));
    // The budget and one window reach the receiver, and the rest waits at the sender.
    let count = (EARLY_BUDGET + PEER_WINDOW + PEER_WINDOW / 4) / (MAX_INJECT + 128);
    let (to_b, bytes) = (peer(&a, &b), payload(0, MAX_INJECT));
    for _ in 0..count {
        while a.inject(to_b, 7, &bytes).is_err() {}
    }
    a.close().unwrap();
    let mut buffer = vec![0; MAX_INJECT];
    (0..count).for_each(|_| assert_eq!(b.recv(7, &mut buffer).unwrap().len, MAX_INJECT));
}
