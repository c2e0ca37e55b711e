//! Messages that come before their receive or do not fit it, and shared receive queues.

use dapl_core::ConnectionEvent::{Broken, Disconnected};
use dapl_core::DtoError::{Flushed, LocalLength, ReceiverNotReady, RemoteResponder};
use dapl_core::Operation::{Receive, Send};
use dapl_core::{Close, Ep, Error, Lmr, Srq};

use crate::harness::{Node, Side, World, pattern};

on_every_link!(
    early_messages_are_held_in_order,
    a_receive_posted_while_its_message_arrives_gets_it,
    a_message_beyond_the_held_limit_breaks_the_connection,
    receiving_held_messages_makes_room_for_more,
    held_messages_outlast_a_disconnect_but_not_a_reset,
    a_message_longer_than_its_receive_breaks_the_connection,
    a_held_message_longer_than_its_receive_breaks_the_connection,
    endpoints_draw_on_an_srq_in_order_of_arrival,
    an_srq_keeps_its_receives_when_an_endpoint_goes,
    an_srq_receive_being_filled_completes_when_its_endpoint_goes,
);

fn early_messages_are_held_in_order(world: &World) {
    let (a, b) = world.pair();
    let messages: Vec<_> = [0, 1, 1 << 20, 100, 70_000, 0, 9].into_iter().map(|len| pattern(1, len)).collect();
    for (cookie, message) in (0..).zip(&messages) {
        a.send(message, cookie);
        a.completes(Send, cookie, Ok(message.len()));
    }
    b.hears_no_more();
    for (cookie, message) in (0..).zip(&messages) {
        let inbox = b.receive(1 << 20, cookie);
        b.completes(Receive, cookie, Ok(message.len()));
        assert!(inbox.segment(..message.len()).to_vec().unwrap() == *message);
    }
    a.reaches(&b);
}

fn a_receive_posted_while_its_message_arrives_gets_it(world: &World) {
    let (a, b) = world.pair();
    let message = pattern(2, world.bulk(2 << 20));
    for steps in [0, 1, 2, 4, 8, 16, 64] {
        a.send(&message, 0);
        a.send(b"next", 1);
        (0..steps).for_each(|_| _ = world.step());
        let inboxes = [b.receive(message.len(), 2), b.receive(4, 3)];
        b.completes(Receive, 2, Ok(message.len()));
        b.completes(Receive, 3, Ok(4));
        assert!(inboxes.map(|inbox| inbox.segment(..).to_vec().unwrap()) == [&message[..], b"next"]);
    }
}

/// Sends as much as the peer can hold, in four messages.
fn fill(sender: &Side<'_>) -> usize {
    let len = Ep::MAX_HELD_BYTES / 4 - 64;
    (0..4).for_each(|cookie| sender.send(&vec![1; len], cookie));
    (0..4).for_each(|cookie| sender.completes(Send, cookie, Ok(len)));
    len
}

fn a_message_beyond_the_held_limit_breaks_the_connection(world: &World) {
    let (a, b) = world.pair();
    fill(&a);
    a.send(b"", 4);
    a.is_refused(4, ReceiverNotReady);
    assert_is!(b.connection_event(), Broken(ReceiverNotReady, _));
}

fn receiving_held_messages_makes_room_for_more(world: &World) {
    let (a, b) = world.pair();
    for _ in 0..2 {
        let len = fill(&a);
        for cookie in 0..4 {
            b.receive(len, cookie);
            b.completes(Receive, cookie, Ok(len));
        }
    }
}

fn held_messages_outlast_a_disconnect_but_not_a_reset(world: &World) {
    let (a, b) = world.pair();
    a.send(b"first", 0);
    a.send(b"second", 1);
    a.ep.disconnect(Close::Graceful).unwrap();
    assert_eq!(b.connection_event(), Disconnected);
    let inbox = b.receive(5, 2);
    b.completes(Receive, 2, Ok(5));
    assert_eq!(inbox.segment(..).to_vec().unwrap(), b"first");

    b.ep.reset().unwrap();
    let c = world.node().side();
    c.join(&b);
    c.reaches(&b);
}

fn a_message_longer_than_its_receive_breaks_the_connection(world: &World) {
    for len in [1, 9, world.bulk(1 << 20)] {
        let (a, b) = world.pair();
        let inbox = b.blank(len);
        b.ep.post_receive(&[inbox.segment(..len - 1)], 0).unwrap();
        b.receive(len, 1);
        a.send(&vec![1; len], 2);
        b.completes(Receive, 0, Err(LocalLength));
        b.completes(Receive, 1, Err(Flushed));
        assert_is!(b.connection_event(), Broken(LocalLength, _));
        a.is_refused(2, RemoteResponder);
        assert!(inbox.segment(..).to_vec().unwrap() == vec![0; len]);
    }
}

fn a_held_message_longer_than_its_receive_breaks_the_connection(world: &World) {
    let (a, b) = world.pair();
    for (cookie, message) in [(0, &b"too long"[..]), (1, b"")] {
        a.send(message, cookie);
        a.completes(Send, cookie, Ok(message.len()));
    }
    b.receive(7, 2);
    b.completes(Receive, 2, Err(LocalLength));
    assert_is!(b.connection_event(), Broken(LocalLength, _));
    a.is_ended_by_peers(RemoteResponder);
    b.receive(7, 3);
    b.completes(Receive, 3, Err(Flushed));
}

/// A sender on an IA of its own, and the endpoint on `srq` that it is connected to.
fn client<'w>(server: &Node<'w>, srq: &Srq) -> (Side<'w>, Side<'w>) {
    let receiver = server.side_with(|pz, evd| Ep::builder(pz, evd).srq(srq).build().unwrap());
    let sender = server.world.node().side();
    sender.join(&receiver);
    (sender, receiver)
}

fn offer(server: &Node<'_>, srq: &Srq, len: usize, cookie: u64) -> Lmr {
    let lmr = server.blank(len);
    srq.post_receive(&[lmr.segment(..)], cookie).unwrap();
    lmr
}

fn endpoints_draw_on_an_srq_in_order_of_arrival(world: &World) {
    let server = world.node();
    let srq = Srq::new(&server.pz).unwrap();
    let clients = [(); 3].map(|()| client(&server, &srq));
    assert_is!(clients[0].1.ep.post_receive(&[], 0), Err(Error::InvalidState(_)));
    let order = || (0..).zip([2, 0, 1, 1, 0, 2].map(|n| &clients[n]));
    // Half of the messages find a receive and half are held.
    let mut inboxes: Vec<_> = (0..3).map(|cookie| offer(&server, &srq, 100_000, cookie)).collect();
    for (cookie, (sender, _)) in order() {
        sender.send(&pattern(cookie, 100_000), cookie);
        sender.completes(Send, cookie, Ok(100_000));
    }
    inboxes.extend((3..6).map(|cookie| offer(&server, &srq, 100_000, cookie)));
    for ((cookie, (_, receiver)), inbox) in order().zip(inboxes) {
        receiver.completes(Receive, cookie, Ok(100_000));
        assert!(inbox.segment(..).to_vec().unwrap() == pattern(cookie, 100_000));
    }
}

fn an_srq_keeps_its_receives_when_an_endpoint_goes(world: &World) {
    let server = world.node();
    let srq = Srq::new(&server.pz).unwrap();
    let [dropped, disconnected, (sender, receiver)] = [(); 3].map(|()| client(&server, &srq));
    dropped.0.send(b"never received", 0);
    dropped.0.completes(Send, 0, Ok(14));
    drop(dropped);
    offer(&server, &srq, 20, 1);
    disconnected.0.ep.disconnect(Close::Abrupt).unwrap();
    assert_eq!(disconnected.1.connection_event(), Disconnected);
    drop(srq);
    sender.send(b"here", 2);
    receiver.completes(Receive, 1, Ok(4));
}

fn an_srq_receive_being_filled_completes_when_its_endpoint_goes(world: &World) {
    let len = world.bulk(16 << 20);
    let server = world.node();
    let srq = Srq::new(&server.pz).unwrap();
    let (sender, Side { ep, evd, .. }) = client(&server, &srq);
    let inbox = offer(&server, &srq, len, 0);
    sender.send(&vec![1; len], 1);
    world.until(|| (inbox.segment(..1).to_vec().unwrap() == [1]).then_some(()));
    drop(ep);
    let whole = inbox.segment(len - 1..).to_vec().unwrap() == [1];
    let expected = if whole { Ok(len) } else { Err(Flushed) };
    assert_is!(world.next(&evd), dapl_core::Event::Completion(done) if (done.cookie, done.result) == (0, expected));
}
