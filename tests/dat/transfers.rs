//! Sends, reads and writes that succeed.

use std::{mem, thread};

use dapl_core::Operation::{Read, Receive, Send, Write};
use dapl_core::{Ep, Error, Evd, Event, Lmr, RemoteBuffer};

use crate::harness::{PATIENCE, World, pattern};

on_every_link!(
    messages_of_every_size_arrive_whole,
    writes_and_reads_of_every_size_touch_only_their_range,
    messages_keep_their_order_both_ways_at_once,
    segments_are_gathered_and_scattered,
    overlapping_segments_can_be_sent_but_not_filled,
    operations_complete_in_the_order_posted,
    a_write_is_in_place_before_a_later_send_arrives,
    both_sides_can_read_and_write_in_bulk_at_once,
    posted_work_outlives_its_regions,
    an_ia_can_connect_to_itself,
    each_stream_goes_to_its_own_evd,
    forgetting_objects_leaves_their_work_running,
);
on_real_links!(threads_share_an_endpoint);

/// Every size up to 200, those around each power of two up to 1 MiB, and one of many MiB.
fn sizes(world: &World) -> impl Iterator<Item = usize> {
    let powers = (8..=world.bulk(1 << 20).ilog2()).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]);
    (0..=200).chain(powers).chain([world.bulk(9 << 20) + 3])
}

fn messages_of_every_size_arrive_whole(world: &World) {
    let (a, b) = world.pair();
    for (cookie, len) in (0..).zip(sizes(world)) {
        let message = pattern(cookie, len);
        let inbox = b.receive(len + 8, cookie);
        a.send(&message, cookie);
        b.completes(Receive, cookie, Ok(len));
        a.completes(Send, cookie, Ok(len));
        assert!(inbox.segment(..).to_vec().unwrap() == [&message[..], &[0; 8]].concat(), "{len} bytes");
    }
}

fn writes_and_reads_of_every_size_touch_only_their_range(world: &World) {
    let (a, b) = world.pair();
    for (cookie, len) in (0..).zip(sizes(world)) {
        let bytes = pattern(cookie, len);
        let framed = [&[0; 3], &bytes[..], &[0; 5]].concat();
        let (far, near) = (b.blank(len + 8), a.blank(len + 8));
        let middle = RemoteBuffer { address: far.remote().address + 3, ..far.remote() };
        a.ep.post_write(&[a.region(&bytes).segment(..)], middle, cookie).unwrap();
        a.completes(Write, cookie, Ok(len));
        assert!(far.segment(..).to_vec().unwrap() == framed, "writing {len} bytes");
        a.ep.post_read(&[near.segment(3..3 + len)], middle, cookie).unwrap();
        a.completes(Read, cookie, Ok(len));
        assert!(near.segment(..).to_vec().unwrap() == framed, "reading {len} bytes");
    }
    b.hears_no_more();
}

fn messages_keep_their_order_both_ways_at_once(world: &World) {
    let (a, b) = world.pair();
    let mut random = fastrand::Rng::with_seed(1);
    let messages: Vec<_> =
        (0..world.bulk(500) as u64).map(|seed| pattern(seed, world.bulk(random.usize(..1 << (seed % 18))))).collect();
    let numbered = || (0..).zip(&messages);
    let inboxes =
        [&a, &b].map(|side| numbered().map(|(n, message)| side.receive(message.len(), n)).collect::<Vec<_>>());
    for (cookie, message) in numbered() {
        a.send(message, cookie);
        b.send(message, cookie);
    }
    for (side, inboxes) in [&a, &b].into_iter().zip(inboxes) {
        let completions: Vec<_> = (0..2 * messages.len()).map(|_| side.completion()).collect();
        for operation in [Send, Receive] {
            let stream = completions.iter().filter(|done| done.operation == operation);
            let expected = numbered().map(|(cookie, message)| (cookie, Ok(message.len())));
            assert!(stream.map(|done| (done.cookie, done.result)).eq(expected), "{operation:?}");
        }
        assert!(inboxes.iter().map(|inbox| inbox.segment(..).to_vec().unwrap()).eq(messages.iter().cloned()));
    }
}

/// `bytes` cut at random into parts, some of them empty.
fn cut<'a>(bytes: &'a [u8], parts: usize, random: &mut fastrand::Rng) -> Vec<&'a [u8]> {
    let mut cuts: Vec<_> = (1..parts).map(|_| random.usize(..=bytes.len())).chain([0, bytes.len()]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|pair| &bytes[pair[0]..pair[1]]).collect()
}

fn segments_are_gathered_and_scattered(world: &World) {
    fn segments(regions: &[Lmr]) -> Vec<dapl_core::Segment<'_>> {
        regions.iter().map(|lmr| lmr.segment(..)).collect()
    }
    let joined = |regions: &[Lmr]| regions.iter().flat_map(|lmr| lmr.segment(..).to_vec().unwrap()).collect::<Vec<_>>();
    let (a, b) = world.pair();
    let random = &mut fastrand::Rng::with_seed(2);
    // The last case has more segments than one system call takes.
    for (len, parts) in [(0, 2), (5, 9), (100, 3), (10_000, 7), (world.bulk(1 << 20), 5), (300_000, world.bulk(1500))] {
        let bytes = pattern(3, len);
        let sources: Vec<_> = cut(&bytes, parts, random).iter().map(|part| a.region(part)).collect();
        let inboxes: Vec<_> = cut(&bytes, parts, random).iter().map(|part| b.blank(part.len())).collect();
        let copies: Vec<_> = cut(&bytes, parts, random).iter().map(|part| a.blank(part.len())).collect();
        let far = b.blank(len);
        b.ep.post_receive(&segments(&inboxes), 0).unwrap();
        a.ep.post_send(&segments(&sources), 1).unwrap();
        a.ep.post_write(&segments(&sources), far.remote(), 2).unwrap();
        a.ep.post_read(&segments(&copies), far.remote(), 3).unwrap();
        for (side, operation, cookie) in [(&b, Receive, 0), (&a, Send, 1), (&a, Write, 2), (&a, Read, 3)] {
            side.completes(operation, cookie, Ok(len));
        }
        assert!(joined(&inboxes) == bytes && joined(&copies) == bytes, "{len} bytes in {parts} parts");
    }
}

fn overlapping_segments_can_be_sent_but_not_filled(world: &World) {
    let (a, b) = world.pair();
    let (source, inbox) = (a.region(b"abcd"), b.receive(6, 0));
    let overlapping = [source.segment(1..), source.segment(..3)];
    assert_is!(a.ep.post_receive(&overlapping, 1), Err(Error::InvalidParameter(_)));
    assert_is!(a.ep.post_read(&overlapping, inbox.remote(), 1), Err(Error::InvalidParameter(_)));
    a.ep.post_receive(&[source.segment(2..), source.segment(1..1), source.segment(..2)], 1).unwrap();
    a.ep.post_send(&overlapping, 1).unwrap();
    b.completes(Receive, 0, Ok(6));
    assert_eq!(inbox.segment(..).to_vec().unwrap(), b"bcdabc");
}

fn operations_complete_in_the_order_posted(world: &World) {
    let (a, b) = world.pair();
    let (near, far) = (a.blank(1 << 19), b.blank(1 << 19));
    let mut random = fastrand::Rng::with_seed(4);
    let plan: Vec<_> = (0..300)
        .map(|n| ([Send, Read, Write][random.usize(..3)], n, world.bulk(random.usize(..1 << (n % 20)))))
        .collect();
    for &(operation, cookie, len) in &plan {
        let segments = [near.segment(..len)];
        match operation {
            Send => b.ep.post_receive(&[far.segment(..)], cookie).and_then(|()| a.ep.post_send(&segments, cookie)),
            Read => a.ep.post_read(&segments, far.remote(), cookie),
            _ => a.ep.post_write(&segments, far.remote(), cookie),
        }
        .unwrap();
    }
    for (operation, cookie, len) in plan {
        a.completes(operation, cookie, Ok(len));
    }
}

fn a_write_is_in_place_before_a_later_send_arrives(world: &World) {
    let (a, b) = world.pair();
    let bytes = pattern(5, world.bulk(3 << 20));
    let far = b.blank(bytes.len());
    b.ep.post_receive(&[], 0).unwrap();
    a.ep.post_write(&[a.region(&bytes).segment(..)], far.remote(), 1).unwrap();
    a.ep.post_send(&[], 2).unwrap();
    b.completes(Receive, 0, Ok(0));
    assert!(far.segment(..).to_vec().unwrap() == bytes);
}

fn both_sides_can_read_and_write_in_bulk_at_once(world: &World) {
    let (a, b) = world.pair();
    let bytes = pattern(6, world.bulk(6 << 20));
    let regions = [&a, &b].map(|side| [side.region(&bytes), side.blank(bytes.len()), side.blank(bytes.len())]);
    for (side, [source, read, _], [far_source, _, written]) in
        [(&a, &regions[0], &regions[1]), (&b, &regions[1], &regions[0])]
    {
        side.ep.post_read(&[read.segment(..)], far_source.remote(), 0).unwrap();
        side.ep.post_write(&[source.segment(..)], written.remote(), 1).unwrap();
    }
    for side in [&a, &b] {
        side.completes(Read, 0, Ok(bytes.len()));
        side.completes(Write, 1, Ok(bytes.len()));
    }
    assert!(regions.iter().flatten().all(|lmr| lmr.segment(..).to_vec().unwrap() == bytes));
}

fn posted_work_outlives_its_regions(world: &World) {
    let len = world.bulk(2 << 20);
    let (a, b) = world.pair();
    let far = b.blank(2 * len);
    b.ep.post_receive(&[b.blank(len).segment(..), b.blank(len).segment(..)], 0).unwrap();
    a.ep.post_send(&[a.blank(len).segment(..), a.blank(len).segment(..)], 1).unwrap();
    a.ep.post_read(&[a.blank(len).segment(..), a.blank(len).segment(..)], far.remote(), 2).unwrap();
    b.completes(Receive, 0, Ok(2 * len));
    a.completes(Send, 1, Ok(2 * len));
    a.completes(Read, 2, Ok(2 * len));
}

fn an_ia_can_connect_to_itself(world: &World) {
    let node = world.node();
    let (a, b) = (node.side(), node.side());
    a.join(&b);
    a.reaches(&b);
    let lmr = node.region(&pattern(7, 2 << 20));
    a.ep.post_read(&[lmr.segment(1 << 20..)], lmr.remote(), 0).unwrap();
    a.completes(Read, 0, Ok(1 << 20));
    assert!(lmr.segment(1 << 20..).to_vec().unwrap() == pattern(7, 1 << 20));
}

fn each_stream_goes_to_its_own_evd(world: &World) {
    let (node, b) = (world.node(), world.node().side());
    let [receives, requests] = [(); 2].map(|()| Evd::new(&node.ia, 4).unwrap());
    let a =
        node.side_with(|pz, evd| Ep::builder(pz, evd).receive_evd(&receives).request_evd(&requests).build().unwrap());
    a.join(&b);
    a.ep.post_receive(&[], 1).unwrap();
    a.send(b"", 2);
    b.send(b"", 3);
    assert_is!(world.next(&receives), Event::Completion(done) if (done.operation, done.cookie) == (Receive, 1));
    assert_is!(world.next(&requests), Event::Completion(done) if (done.operation, done.cookie) == (Send, 2));
    a.hears_no_more();
}

fn forgetting_objects_leaves_their_work_running(world: &World) {
    let (a, b) = world.pair();
    let far = b.receive(100, 0);
    let (remote, evd) = (far.remote(), b.evd.clone());
    mem::forget((far, b));
    a.send(b"kept", 1);
    a.completes(Send, 1, Ok(4));
    assert_is!(world.next(&evd), Event::Completion(done) if done.result == Ok(4));
    let near = a.blank(4);
    a.ep.post_read(&[near.segment(..)], remote, 2).unwrap();
    a.completes(Read, 2, Ok(4));
    assert_eq!(near.segment(..).to_vec().unwrap(), b"kept");
}

fn threads_share_an_endpoint(world: &World) {
    const EACH: usize = 400;
    let (a, b) = world.pair();
    let inbox = b.blank(4 * EACH);
    thread::scope(|scope| {
        for sender in 0..4 {
            let (ep, source) = (&a.ep, a.region(&[sender]));
            scope.spawn(move || (0..EACH).for_each(|_| ep.post_send(&[source.segment(..)], 0).unwrap()));
        }
        let (ep, inbox) = (&b.ep, &inbox);
        scope.spawn(move || (0..4 * EACH).for_each(|at| ep.post_receive(&[inbox.segment(at..=at)], 0).unwrap()));
        for side in [&b, &a] {
            assert_eq!(side.evd.wait(4 * EACH, Some(PATIENCE)).unwrap().nmore, 4 * EACH - 1);
        }
    });
    let mut senders = inbox.segment(..).to_vec().unwrap();
    senders.sort_unstable();
    assert_eq!(senders, [[0; EACH], [1; EACH], [2; EACH], [3; EACH]].concat());
}
