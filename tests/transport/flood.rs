//! Senders that outrun their receiver.

use std::thread;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use hawser_transport::limits::{EARLY_BUDGET, PEER_WINDOW};
use hawser_transport::sim::{Faults, Network};
use hawser_transport::{Error, LinkKind};

use crate::harness::{World, allocator, open, payload, peer, variable};

test_on!([shm, tcp, verbs_scm, sim]: the_last_of_100_000_messages_can_be_received_first);
test_on!([sim]: a_sender_that_never_polls_gets_its_credits_back);
test_on!([shm, tcp, verbs_scm]: a_slow_receivers_memory_levels_off, a_receiver_that_sleeps_for_the_last_message_gets_it);

/// `TEST_SECONDS` makes it last so long.
fn a_slow_receivers_memory_levels_off(link: LinkKind) {
    const LEN: usize = 4000;
    let (a, b) = (open(link), open(link));
    let (to_b, mut buffer) = (peer(&a, &b), [0; LEN]);
    let (mut sent, mut received, mut peak) = (0u64, 0, 0);
    let (end, memory) = (Instant::now() + Duration::from_secs(variable("TEST_SECONDS", 0) as u64), allocator::bytes());
    // The sender goes as fast as it is let, and the receiver takes one message for each time that it is not.
    while received < 3 * (EARLY_BUDGET / LEN) as u64 || Instant::now() < end {
        match a.inject(to_b, sent, &buffer) {
            Err(Error::TryAgain) => {
                b.progress();
                b.recv(received, &mut buffer).unwrap();
                received += 1;
            }
            result => sent += result.map(|()| 1).unwrap(),
        }
        peak = peak.max(b.early_bytes());
        assert!(allocator::bytes() < memory + EARLY_BUDGET + 6 * PEER_WINDOW, "after {received} messages");
    }
    assert!((EARLY_BUDGET..EARLY_BUDGET + 2 * PEER_WINDOW).contains(&peak), "{peak} bytes");
    (received..sent).for_each(|tag| assert_eq!(b.recv(tag, &mut buffer).unwrap().len, LEN));
    assert_eq!(b.early_bytes(), 0);
}

/// A simulated endpoint has no helper thread to poll for it.
fn a_sender_that_never_polls_gets_its_credits_back(_: LinkKind) {
    let network = Network::new(1, Faults::default());
    let world = World::<2>::simulated(&network);
    let [a, b] = &world.endpoints;
    world.round_trip(a, b);
    for tag in 0..4 * PEER_WINDOW as u64 / 1024 {
        a.inject(peer(a, b), tag, &[0; 1024]).unwrap();
        network.advance_through(Duration::from_millis(1));
        b.progress();
    }
}

fn the_last_of_100_000_messages_can_be_received_first(link: LinkKind) {
    const COUNT: u64 = 100_000;
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for len in [8, 2 * EARLY_BUDGET / COUNT as usize] {
        (0..COUNT).for_each(|tag| world.post(a, b, tag, &payload(tag, len)));
        for tag in (0..COUNT).rev() {
            assert!(world.recv(b, tag, len).1 == payload(tag, len), "message {tag}");
        }
    }
}

fn a_receiver_that_sleeps_for_the_last_message_gets_it(link: LinkKind) {
    /// Every link sends this eagerly.
    const LEN: usize = 16 << 10;
    const COUNT: u64 = ((EARLY_BUDGET + 4 * PEER_WINDOW) / LEN) as u64;
    for way in ["blocking", "probing", "async"] {
        let (a, b) = (open(link), open(link));
        thread::scope(|scope| {
            scope.spawn(|| (0..=COUNT).for_each(|tag| a.send(peer(&a, &b), tag, &[0; LEN]).unwrap()));
            let status = match way {
                "blocking" => b.recv(COUNT, &mut [0; LEN]),
                "probing" => b.peek(COUNT, Duration::MAX).map(Option::unwrap),
                _ => block_on(b.start_recv(COUNT, vec![0; LEN])).0,
            };
            assert_eq!(status.unwrap().len, LEN);
        });
        assert!(b.early_bytes() > EARLY_BUDGET + 2 * PEER_WINDOW);
    }
}
