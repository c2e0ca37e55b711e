//! One buffer for many messages.

use futures_lite::future::{block_on, zip};
use hawser_transport::{Completion, Error, Label, LinkKind, MultiRecv, Selector};

use crate::harness::{LONG, SHORT, World, open, payload, peer};

test_on!([shm, tcp, verbs, sim]:
    messages_fill_the_buffer_until_too_little_is_left,
    only_a_message_too_long_for_the_whole_buffer_is_truncated,
    cancelling_keeps_the_messages_that_matched,
);
test_on!([shm, tcp, verbs]: messages_can_be_awaited);

/// The remaining messages by offset.
fn read_all(world: &World<2>, messages: &mut MultiRecv<'_>) -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    loop {
        world.until(|| messages.test());
        let Some((status, bytes)) = messages.wait().unwrap() else { break };
        all.push((status.offset, bytes.to_vec()));
    }
    all.sort();
    all.into_iter().map(|(_, bytes)| bytes).collect()
}

fn messages_fill_the_buffer_until_too_little_is_left(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    let sent: Vec<_> = (0..).zip([SHORT, LONG, 1, 5000, LONG, SHORT]).map(|(n, len)| payload(n, len)).collect();
    for early in 0..=sent.len() {
        let post = |bytes: &Vec<u8>| world.post(a, b, Label::untagged(), bytes);
        sent[..early].iter().for_each(post);
        world.round_trip(a, b);
        let mut messages = b.start_multi_recv(Selector::untagged(), vec![0; 3 * LONG], LONG);
        sent[early..].iter().for_each(post);

        assert!(read_all(&world, &mut messages) == sent[..5], "{early} early");
        assert!(world.recv(b, Selector::untagged(), SHORT).1 == sent[5]);
        assert_eq!(messages.into_buffer()[..SHORT], sent[0]);
    }
}

fn only_a_message_too_long_for_the_whole_buffer_is_truncated(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    let [mut first, mut second] = [100, 50].map(|len| b.start_multi_recv(7, vec![0; len], 1));
    (0..2).for_each(|n| world.post(a, b, 7, &payload(n, 64)));
    world.round_trip(a, b);
    assert_eq!(read_all(&world, &mut first), [payload(0, 64)]);
    assert!(matches!(second.wait(), Err(Error::Truncated { message_len: 64, buffer_len: 50 })));
    assert!(second.wait().unwrap().is_none());
    assert_eq!(second.into_buffer(), payload(1, 64)[..50]);
}

fn cancelling_keeps_the_messages_that_matched(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    let sent = [payload(0, SHORT), payload(1, LONG)];
    sent.iter().for_each(|bytes| world.post(a, b, 7, bytes));
    world.round_trip(a, b);
    let mut messages = b.start_multi_recv(7, vec![0; 2 * LONG], 1);
    messages.cancel();
    world.post(a, b, 7, b"later");
    assert!(read_all(&world, &mut messages) == sent);
    assert_eq!(world.recv(b, 7, 5).1, b"later");
}

fn messages_can_be_awaited(link: LinkKind) {
    let (a, b) = (open(link), open(link));
    let receiver = async {
        let (mut messages, mut seen) = (b.start_multi_recv(7, vec![0; 80], 8), Vec::new());
        while let Some((_, bytes)) = messages.next().await.unwrap() {
            seen.push(bytes[0]);
        }
        seen
    };
    let sender = async {
        for n in 0..10 {
            a.start_send(peer(&a, &b), 7, vec![n; 8], Completion::Matched).await.0.unwrap();
        }
    };
    assert_eq!(block_on(zip(receiver, sender)).0, (0..10).collect::<Vec<u8>>());
}
