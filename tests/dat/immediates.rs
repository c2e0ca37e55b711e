//! Writes with immediate data.

use dapl_core::DtoError::{Flushed, RemoteAccess};
use dapl_core::Operation::{Receive, Send, WriteWithImmediate};
use dapl_core::{Completion, Ep, Srq};

use crate::harness::{Side, World, pattern};

on_every_link!(
    a_write_with_immediate_data_uses_up_a_receive,
    immediate_data_keeps_its_place_among_held_messages,
    immediate_data_uses_up_a_receive_of_an_srq,
    a_refused_write_delivers_no_immediate_data,
);

#[track_caller]
fn assert_received(side: &Side<'_>, expected: (u64, usize, Option<u32>)) {
    let Completion { operation, cookie, result, immediate, .. } = side.completion();
    assert_eq!((operation, (cookie, result.unwrap(), immediate)), (Receive, expected));
}

fn a_write_with_immediate_data_uses_up_a_receive(world: &World) {
    let (a, b) = world.pair();
    let cases = [(0, 0, 0), (8, 0, 0x0102_0304), (5000, 1000, 1), (world.bulk(2 << 20), 0, u32::MAX)];
    for (cookie, (len, cut, immediate)) in (0..).zip(cases) {
        let bytes = pattern(cookie, len);
        let (near, far, inbox) = (a.region(&bytes), b.blank(len), b.receive(4, cookie));
        let segments = [near.segment(..cut), near.segment(cut..)];
        a.ep.post_write_with_immediate(&segments, far.remote(), immediate, cookie).unwrap();
        assert_received(&b, (cookie, len, Some(immediate)));
        assert!(far.segment(..).to_vec().unwrap() == bytes, "{len} bytes");
        assert_eq!(inbox.segment(..).to_vec().unwrap(), [0; 4]);
        a.completes(WriteWithImmediate, cookie, Ok(len));
    }
    a.reaches(&b);
}

fn immediate_data_keeps_its_place_among_held_messages(world: &World) {
    let (a, b) = world.pair();
    let far = b.blank(9);
    a.send(b"one", 0);
    a.ep.post_write_with_immediate(&[a.blank(9).segment(..)], far.remote(), 2, 1).unwrap();
    a.send(b"three", 2);
    for (operation, cookie, len) in [(Send, 0, 3), (WriteWithImmediate, 1, 9), (Send, 2, 5)] {
        a.completes(operation, cookie, Ok(len));
    }
    b.hears_no_more();
    for expected @ (cookie, ..) in [(0, 3, None), (1, 9, Some(2)), (2, 5, None)] {
        b.receive(5, cookie);
        assert_received(&b, expected);
    }
}

fn immediate_data_uses_up_a_receive_of_an_srq(world: &World) {
    let (a, server) = (world.node().side(), world.node());
    let srq = Srq::new(&server.pz).unwrap();
    let b = server.side_with(|pz, evd| Ep::builder(pz, evd).srq(&srq).build().unwrap());
    a.join(&b);
    let far = b.blank(8);
    srq.post_receive(&[], 1).unwrap();
    a.ep.post_write_with_immediate(&[a.blank(8).segment(..)], far.remote(), 7, 0).unwrap();
    assert_received(&b, (1, 8, Some(7)));
}

fn a_refused_write_delivers_no_immediate_data(world: &World) {
    let (a, b) = world.pair();
    let far = b.receive(7, 0);
    a.ep.post_write_with_immediate(&[a.blank(8).segment(..)], far.remote(), 7, 1).unwrap();
    a.completes(WriteWithImmediate, 1, Err(RemoteAccess));
    assert_is!(b.completion(), Completion { cookie: 0, result: Err(Flushed), immediate: None, .. });
}
