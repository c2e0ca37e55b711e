//! Which receive gets which message; peeking, claiming and cancelling.

use std::time::Duration;

use hawser_transport::{Completion, Error, Label, LinkKind, Selector};

use crate::harness::{LONG, SHORT, World, open, payload, peer};

test_on!([shm, tcp, verbs, sim]:
    a_message_goes_to_the_oldest_receive_that_accepts_it,
    a_receive_takes_the_oldest_message_it_accepts,
    tagged_and_untagged_messages_never_mix,
    a_peek_leaves_the_message,
    a_claimed_message_is_hidden_from_other_receives,
    a_discarded_message_is_gone_and_its_send_ends,
    only_an_unmatched_receive_can_be_cancelled,
    another_endpoints_peer_is_refused,
);
test_on!([shm]: many_receives_are_cancelled_in_reverse_order);
test_on!([shm, tcp, verbs]: a_receive_that_times_out_takes_nothing);

fn any_tag() -> Selector {
    Selector::tagged(0).ignoring(u64::MAX)
}

fn a_message_goes_to_the_oldest_receive_that_accepts_it(link: LinkKind) {
    let world = World::<3>::new(link);
    let [a, b, c] = &world.endpoints;
    let mut bystanders: Vec<_> = (100..150).map(|tag| c.start_recv(tag, vec![])).collect();
    let from_b = c.start_recv(any_tag().from(peer(c, b)), vec![0]);
    let selectors =
        [Selector::tagged(0x1F).ignoring(0xF), Selector::tagged(0x12).from(peer(c, a)), any_tag(), 0x12.into()];
    let receives = selectors.map(|selector| c.start_recv(selector, vec![0]));

    (0..4).for_each(|n| world.post(a, c, 0x12, &[n]));
    assert_eq!(receives.map(|receive| world.message(receive).1), [[0], [1], [2], [3]]);
    world.post(b, c, 0x12, &[4]);
    assert_eq!(world.message(from_b).1, [4]);
    assert!(!bystanders.iter_mut().any(|receive| receive.test()));
}

fn a_receive_takes_the_oldest_message_it_accepts(link: LinkKind) {
    let world = World::<3>::new(link);
    let [a, b, c] = &world.endpoints;
    for (id, from) in [(0, a), (1, b)] {
        (0..50).for_each(|tag| world.post(from, c, u64::from(tag), &[id, tag]));
        world.round_trip(from, c);
    }
    for (selector, expected) in [
        (Selector::tagged(40).from(peer(c, b)), [1, 40]),
        (Selector::tagged(41), [0, 41]),
        (Selector::tagged(41), [1, 41]),
        (Selector::tagged(0x2F).ignoring(0xF), [0, 0x20]),
        (any_tag().from(peer(c, b)), [1, 0]),
        (any_tag(), [0, 0]),
    ] {
        let (status, bytes) = world.recv(c, selector, 2);
        assert_eq!((&bytes[..], status.label.tag), (&expected[..], Some(expected[1].into())));
        assert_eq!(status.source, peer(c, [a, b][usize::from(expected[0])]));
    }
}

fn tagged_and_untagged_messages_never_mix(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    let (tagged, untagged) = ((Label::tagged(0), any_tag()), (Label::untagged(), Selector::untagged()));
    for (first, second) in [(tagged, untagged), (untagged, tagged)] {
        let passed_over = b.start_recv(second.1, vec![0]);
        world.post(a, b, first.0, &[1]);
        world.post(a, b, second.0, &[2]);
        assert_eq!(world.message(passed_over).1, [2]);
        assert!(b.peek(second.1, Duration::ZERO).unwrap().is_none());
        assert_eq!(world.recv(b, first.1, 1).1, [1]);
    }
}

fn a_peek_leaves_the_message(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for len in [SHORT, LONG] {
        assert!(b.peek(7, Duration::ZERO).unwrap().is_none());
        let label = Label::tagged(7).with_data(9);
        world.post(a, b, label, &payload(0, len));
        world.round_trip(a, b);
        for _ in 0..2 {
            let status = b.peek(any_tag(), Duration::ZERO).unwrap().unwrap();
            assert_eq!((status.source, status.label, status.message_len), (peer(b, a), label, len));
        }
        assert!(world.recv(b, 7, len).1 == payload(0, len));
    }
}

fn a_claimed_message_is_hidden_from_other_receives(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for (from, len) in [(a, SHORT), (a, LONG), (b, SHORT), (b, LONG)] {
        (0..2).for_each(|n| world.post(from, b, 7, &payload(n, len)));
        world.round_trip(from, b);
        let claimed = b.claim(7, Duration::ZERO).unwrap().unwrap();
        assert_eq!(claimed.status().message_len, len);
        assert!(world.recv(b, 7, len).1 == payload(1, len));
        assert!(b.claim(7, Duration::ZERO).unwrap().is_none());
        assert!(world.message(claimed.start_recv(vec![0; len])).1 == payload(0, len));
    }
}

fn a_discarded_message_is_gone_and_its_send_ends(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for (from, len) in [(a, SHORT), (a, LONG), (b, SHORT), (b, LONG)] {
        let send = from.start_send(peer(from, b), 7, payload(0, len), Completion::Delivered);
        world.round_trip(from, b);
        drop(b.claim(7, Duration::ZERO).unwrap().unwrap());
        world.wait(send).unwrap();
        assert!(b.peek(7, Duration::ZERO).unwrap().is_none());
        assert_eq!(b.early_bytes(), 0);
    }
}

fn only_an_unmatched_receive_can_be_cancelled(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for len in [SHORT, LONG] {
        let [first, second, third] = [(); 3].map(|()| b.start_recv(7, vec![0; len]));
        assert!(second.cancel() && !second.cancel());
        (0..2).for_each(|n| world.post(a, b, 7, &payload(n, len)));
        world.round_trip(a, b);
        assert!(!first.cancel());
        assert!(world.message(first).1 == payload(0, len) && world.message(third).1 == payload(1, len));
        let (result, buffer) = second.wait();
        assert!(matches!(result, Err(Error::Canceled)) && buffer == vec![0; len]);
    }
}

fn another_endpoints_peer_is_refused(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    let (_own, foreign) = (peer(a, b), peer(b, a));
    let (result, buffer) = a.start_send(foreign, 7, vec![1], Completion::Buffered).wait();
    assert!(matches!(result, Err(Error::UnknownPeer)) && buffer == [1], "{result:?}");
    assert!(matches!(a.recv(Selector::tagged(7).from(foreign), &mut []), Err(Error::UnknownPeer)));
}

fn a_receive_that_times_out_takes_nothing(link: LinkKind) {
    let (a, b) = (open(link), open(link));
    let mut buffer = [0];
    for timeout in [Duration::ZERO, Duration::from_millis(5)] {
        assert!(matches!(b.recv_timeout(7, &mut buffer, timeout), Err(Error::TimedOut)));
        assert!(b.peek(7, timeout).unwrap().is_none());
    }
    a.send(peer(&a, &b), 7, &[1]).unwrap();
    b.claim(7, Duration::MAX).unwrap().unwrap().recv(&mut buffer).unwrap();
    assert_eq!(buffer, [1]);
}

/// `benches/matching.rs` times this.
fn many_receives_are_cancelled_in_reverse_order(link: LinkKind) {
    const COUNT: usize = 30_000;
    const KEPT_EVERY: usize = 1000;
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for selector in [Selector::tagged(7).from(peer(b, a)), Selector::tagged(7), any_tag()] {
        let receives: Vec<_> = (0..COUNT).map(|_| b.start_recv(selector, vec![0])).collect();
        let mut kept = Vec::new();
        for (number, receive) in receives.into_iter().enumerate().rev() {
            if number % KEPT_EVERY == 0 {
                kept.push(receive);
            } else {
                assert!(receive.cancel());
                assert!(matches!(receive.wait().0, Err(Error::Canceled)));
            }
        }
        for (number, receive) in kept.into_iter().rev().enumerate() {
            world.post(a, b, 7, &[number as u8]);
            assert_eq!(world.message(receive).1, [number as u8], "the others keep their order");
        }
    }
}
