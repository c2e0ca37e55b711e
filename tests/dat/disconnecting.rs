//! Connections that end on purpose.

use std::collections::HashSet;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{iter, thread};

use dapl_core::ConnectionEvent::{Disconnected, Established};
use dapl_core::DtoError::Flushed;
use dapl_core::Operation::{Read, Receive, Send, Write};
use dapl_core::{Close, Ep, EpState, Error, Evd, Event};

use crate::harness::{FarPeer, Node, Side, World, pattern};

on_every_link!(
    a_graceful_disconnect_lets_posted_work_finish,
    a_graceful_disconnect_lets_the_peers_work_finish,
    a_disconnect_flushes_receives_on_both_sides,
    work_posted_after_a_disconnect_is_flushed,
    an_abrupt_disconnect_completes_everything_once,
    an_abrupt_disconnect_does_not_wait_for_a_silent_peer,
    an_abrupt_disconnect_overtakes_a_graceful_one,
    an_endpoint_with_a_silent_peer_can_be_dropped_at_once,
    dropping_an_endpoint_disconnects_its_peer,
    disconnecting_again_does_nothing,
    a_reset_endpoint_connects_again,
    all_ranks_can_disconnect_and_free_at_once,
);
on_links!([sim]: an_abrupt_answer_to_a_graceful_disconnect_is_no_failure);

const CLOSES: [Close; 2] = [Close::Graceful, Close::Abrupt];

on_links!([shm, tcp4, verbs]: a_disconnect_is_reported_after_what_the_peer_established_before_it);

fn a_graceful_disconnect_lets_posted_work_finish(world: &World) {
    let (a, b) = world.pair();
    let bytes = pattern(1, world.bulk(5 << 20));
    let (source, read, written) = (a.region(&bytes), a.blank(bytes.len()), b.blank(bytes.len()));
    let received = b.receive(bytes.len(), 0);
    a.ep.post_send(&[source.segment(..)], 1).unwrap();
    a.ep.post_write(&[source.segment(..)], written.remote(), 2).unwrap();
    a.ep.post_read(&[read.segment(..)], written.remote(), 3).unwrap();
    a.ep.disconnect(Close::Graceful).unwrap();
    for (side, operation, cookie) in [(&b, Receive, 0), (&a, Send, 1), (&a, Write, 2), (&a, Read, 3)] {
        side.completes(operation, cookie, Ok(bytes.len()));
    }
    for side in [&a, &b] {
        assert_eq!(side.connection_event(), Disconnected);
        assert_eq!(side.ep.state(), EpState::Disconnected);
    }
    assert!([received, written, read].iter().all(|lmr| lmr.segment(..).to_vec().unwrap() == bytes));
}

fn a_graceful_disconnect_lets_the_peers_work_finish(world: &World) {
    let len = world.bulk(5 << 20);
    let (a, b) = world.pair();
    let far = a.receive(len, 0);
    b.send(&vec![1; len], 1);
    b.ep.post_read(&[b.blank(len).segment(..)], far.remote(), 2).unwrap();
    a.ep.disconnect(Close::Graceful).unwrap();
    for (side, operation, cookie) in [(&a, Receive, 0), (&b, Send, 1), (&b, Read, 2)] {
        side.completes(operation, cookie, Ok(len));
    }
    assert_eq!([a.connection_event(), b.connection_event()], [Disconnected, Disconnected]);
}

fn a_disconnect_flushes_receives_on_both_sides(world: &World) {
    for close in CLOSES {
        let (a, b) = world.pair();
        for cookie in 0..3 {
            a.receive(8, cookie);
            b.receive(8, cookie);
        }
        b.ep.disconnect(close).unwrap();
        for side in [&a, &b] {
            (0..3).for_each(|cookie| side.completes(Receive, cookie, Err(Flushed)));
            assert_eq!(side.connection_event(), Disconnected);
        }
    }
}

fn work_posted_after_a_disconnect_is_flushed(world: &World) {
    let (a, b) = world.pair();
    let far = b.blank(8);
    a.ep.disconnect(Close::Abrupt).unwrap();
    assert_eq!(a.connection_event(), Disconnected);
    let near = a.receive(8, 0);
    a.send(b"late", 1);
    a.ep.post_read(&[near.segment(..)], far.remote(), 2).unwrap();
    a.ep.post_write(&[near.segment(..)], far.remote(), 3).unwrap();
    for (cookie, operation) in (0..).zip([Receive, Send, Read, Write]) {
        a.completes(operation, cookie, Err(Flushed));
    }
    a.hears_no_more();
}

fn an_abrupt_disconnect_completes_everything_once(world: &World) {
    let len = world.bulk(200_000);
    for steps in [0, 3, 10, 40] {
        let (a, b) = world.pair();
        let (source, inbox) = (a.blank(len), b.blank(len));
        for cookie in 0..40 {
            b.ep.post_receive(&[inbox.segment(..)], cookie).unwrap();
            a.ep.post_send(&[source.segment(..)], cookie).unwrap();
        }
        (0..steps).for_each(|_| _ = world.step());
        a.ep.disconnect(Close::Abrupt).unwrap();
        let [sent, received] = [&a, &b].map(|side| {
            let completions: Vec<_> = (0..40).map(|_| side.completion()).collect();
            assert!(completions.iter().map(|done| done.cookie).eq(0..40));
            let successes = completions.iter().take_while(|done| done.result == Ok(len)).count();
            assert!(completions[successes..].iter().all(|done| done.result == Err(Flushed)), "{completions:?}");
            successes
        });
        assert!(sent <= received, "{sent} sends succeeded and {received} receives");
        assert_eq!(a.connection_event(), Disconnected);
        // A stream cut in the middle of a message has no room for a farewell.
        assert_is!(b.connection_event(), Disconnected | dapl_core::ConnectionEvent::Broken(..));
        a.hears_no_more();
        b.hears_no_more();
    }
}

/// Posts more than the link to a stopped peer can take.
fn clog(world: &World) -> (Side<'_>, FarPeer<'_>) {
    let (side, peer) = FarPeer::connect(world);
    peer.stop();
    side.ep.post_send(&[side.blank(world.bulk(32 << 20)).segment(..)], 0).unwrap();
    (side, peer)
}

/// Checks that `attempt`, which returns how long a call took, does not wait for the peer: uDAPL gives up such a wait
/// after 240 ms. A wait would slow every attempt, and a busy machine only some.
fn assert_prompt(attempt: impl FnMut() -> Duration) {
    let mut times = Vec::new();
    let mut attempts = iter::repeat_with(attempt).take(8).inspect(|time| times.push(*time));
    assert!(attempts.any(|time| time < Duration::from_millis(100)), "the call took {times:?}");
}

fn time(call: impl FnOnce()) -> Duration {
    let start = Instant::now();
    call();
    start.elapsed()
}

fn an_abrupt_disconnect_does_not_wait_for_a_silent_peer(world: &World) {
    assert_prompt(|| {
        let (side, _peer) = clog(world);
        let taken = time(|| side.ep.disconnect(Close::Abrupt).unwrap());
        assert_eq!(side.ep.state(), EpState::Disconnected);
        side.completes(Send, 0, Err(Flushed));
        assert_eq!(side.connection_event(), Disconnected);
        side.hears_no_more();
        taken
    });
}

fn an_abrupt_disconnect_overtakes_a_graceful_one(world: &World) {
    let (side, _peer) = clog(world);
    for _ in 0..2 {
        side.ep.disconnect(Close::Graceful).unwrap();
        assert_eq!(side.ep.state(), EpState::DisconnectPending);
    }
    assert_is!(side.ep.post_send(&[], 1), Err(Error::InvalidState(_)));
    side.ep.disconnect(Close::Abrupt).unwrap();
    side.completes(Send, 0, Err(Flushed));
    assert_eq!(side.connection_event(), Disconnected);
    side.hears_no_more();
}

fn an_abrupt_answer_to_a_graceful_disconnect_is_no_failure(world: &World) {
    let (a, b) = world.pair();
    a.ep.disconnect(Close::Graceful).unwrap();
    let far = a.blank(1 << 20);
    b.ep.post_read(&[b.blank(1 << 20).segment(..)], far.remote(), 0).unwrap();
    world.until(|| (b.ep.state() == EpState::DisconnectPending).then_some(()));
    b.ep.disconnect(Close::Abrupt).unwrap();
    assert_is!(a.connection_event(), Disconnected);
}

fn an_endpoint_with_a_silent_peer_can_be_dropped_at_once(world: &World) {
    assert_prompt(|| {
        let (Side { ep, evd, node }, _peer) = clog(world);
        ep.disconnect(Close::Graceful).unwrap();
        let taken = time(|| drop(ep));
        world.settle();
        assert_is!(evd.dequeue(), Ok(None));
        drop((evd, node));
        taken
    });
}

fn dropping_an_endpoint_disconnects_its_peer(world: &World) {
    let (a, b) = world.pair();
    a.receive(8, 0);
    drop(a.ep);
    assert_eq!(b.connection_event(), Disconnected);
    assert_is!(a.evd.dequeue(), Ok(None));

    let (a, b) = world.pair();
    a.reaches(&b);
    drop(b);
    assert_eq!(a.connection_event(), Disconnected, "closing the whole IA is no different");
}

fn disconnecting_again_does_nothing(world: &World) {
    for close in CLOSES {
        let (a, b) = world.pair();
        for side in [&a, &b, &a, &b] {
            side.ep.disconnect(close).unwrap();
        }
        for side in [&a, &b] {
            assert_eq!(side.connection_event(), Disconnected);
            CLOSES.into_iter().for_each(|close| side.ep.disconnect(close).unwrap());
            side.hears_no_more();
        }
    }
}

fn a_reset_endpoint_connects_again(world: &World) {
    let (mut a, mut b) = world.pair();
    for close in [CLOSES; 2].concat() {
        a.ep.disconnect(close).unwrap();
        for side in [&a, &b] {
            assert_eq!(side.connection_event(), Disconnected);
            side.ep.reset().unwrap();
            assert_eq!((side.ep.state(), side.ep.link()), (EpState::Unconnected, None));
        }
        (a, b) = (b, a);
        a.join(&b);
        a.reaches(&b);
    }
}

/// For each node, its endpoints to all the others, and their one EVD.
fn mesh(nodes: &[Node<'_>]) -> Vec<(Vec<Ep>, Evd)> {
    let mut ranks: Vec<_> = nodes.iter().map(|node| (Vec::new(), Evd::new(&node.ia, 64).unwrap())).collect();
    for (high, server) in nodes.iter().enumerate() {
        let psp = server.listen();
        for low in 0..high {
            let [a, b] = [low, high].map(|rank| Ep::new(&nodes[rank].pz, &ranks[rank].1).unwrap());
            a.connect(&server.world.target(&psp), &[], None).unwrap();
            server.request().accept(&b, &[]).unwrap();
            for (rank, ep) in [(low, a), (high, b)] {
                assert_is!(server.world.next(&ranks[rank].1), Event::Connection { event: Established(_), .. });
                ranks[rank].0.push(ep);
            }
        }
    }
    ranks
}

fn all_ranks_can_disconnect_and_free_at_once(world: &World) {
    let nodes: Vec<_> = (0..6).map(|_| world.node()).collect();
    let (endpoints, evds): (Vec<_>, Vec<_>) = mesh(&nodes).into_iter().unzip();
    // Each endpoint is closed in one of the two ways, and then dropped or kept.
    let close_all = |endpoints: Vec<Ep>| -> Vec<Ep> {
        let close = |(n, ep): (usize, Ep)| {
            ep.disconnect(CLOSES[n % 2]).unwrap();
            (n < 3).then_some(ep)
        };
        endpoints.into_iter().enumerate().filter_map(close).collect()
    };
    let start = Barrier::new(nodes.len());
    let kept: Vec<_> = match world.network {
        Some(_) => endpoints.into_iter().map(close_all).collect(),
        None => thread::scope(|scope| {
            let rank = |endpoints| scope.spawn(|| (start.wait(), close_all(endpoints)).1);
            endpoints.into_iter().map(rank).collect::<Vec<_>>().into_iter().map(|rank| rank.join().unwrap()).collect()
        }),
    };
    world.until(|| kept.iter().flatten().all(|ep| ep.state() == EpState::Disconnected).then_some(()));
    world.settle();
    for (kept, evd) in kept.iter().zip(evds) {
        let mut events = HashSet::new();
        while let Some(event) = evd.dequeue().unwrap() {
            assert_is!(event, Event::Connection { ep, event: Disconnected, .. } if events.insert(ep));
        }
        assert!(kept.iter().all(|ep| events.contains(&ep.id())));
    }
}

fn a_disconnect_is_reported_after_what_the_peer_established_before_it(world: &World) {
    let (a, b) = world.pair();
    let (c, d, psp) = (a.node.side(), dapl_core::Ep::new(&b.pz, &b.evd).unwrap(), b.listen());
    [&c.ep, &d].into_iter().for_each(|ep| ep.prepare().unwrap());
    c.dial(&psp, &[]);
    b.request().accept(&d, &[]).unwrap();
    assert_is!(c.connection_event(), Established(_));
    a.ep.disconnect(dapl_core::Close::Abrupt).unwrap();
    assert_is!(world.next(&b.evd), Event::Connection { event: Established(_), .. });
    assert_eq!(b.connection_event(), Disconnected);
}
