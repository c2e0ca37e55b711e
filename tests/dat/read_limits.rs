//! How many reads a connection has under way at once.

use dapl_core::Error::InvalidState;
use dapl_core::Operation::Read;
use dapl_core::{Close, ReadLimits};

use crate::harness::{Side, World, pattern};

on_every_link!(read_limits_are_set_before_a_connection_and_outlast_it, reads_beyond_the_limit_wait_their_turn);
on_links!([verbs]: neither_side_reads_more_at_once_than_its_peer_allows, a_connection_gets_no_more_than_the_device_allows);

fn limits((incoming, outgoing): (u8, u8)) -> ReadLimits {
    ReadLimits { incoming, outgoing }
}

fn pair_with(world: &World, requester: (u8, u8), accepter: (u8, u8)) -> (Side<'_>, Side<'_>) {
    let (a, b) = (world.node().side(), world.node().side());
    a.ep.set_read_limits(limits(requester)).unwrap();
    b.ep.set_read_limits(limits(accepter)).unwrap();
    a.join(&b);
    (a, b)
}

fn read_limits_are_set_before_a_connection_and_outlast_it(world: &World) {
    let (a, _b) = pair_with(world, (2, 8), (4, 4));
    assert_is!(a.ep.set_read_limits(ReadLimits::default()), Err(InvalidState(_)));
    a.ep.disconnect(Close::Abrupt).unwrap();
    a.ep.reset().unwrap();
    assert_eq!(a.ep.read_limits(), limits((2, 8)));
    assert_eq!(a.side().ep.read_limits(), ReadLimits::default());
}

fn reads_beyond_the_limit_wait_their_turn(world: &World) {
    for incoming in [0, 1] {
        let (a, b) = pair_with(world, (16, 16), (incoming, 16));
        let bytes = pattern(1, 5000);
        let far = b.region(&bytes);
        let copies: Vec<_> = (0..40).map(|_| a.blank(bytes.len())).collect();
        (0..)
            .zip(&copies)
            .for_each(|(cookie, near)| a.ep.post_read(&[near.segment(..)], far.remote(), cookie).unwrap());
        (0..40).for_each(|cookie| a.completes(Read, cookie, Ok(bytes.len())));
        assert!(copies.iter().all(|near| near.segment(..).to_vec().unwrap() == bytes));
    }
}

#[cfg(feature = "verbs")]
fn neither_side_reads_more_at_once_than_its_peer_allows(world: &World) {
    for (requester, accepter, outgoing) in [((2, 8), (4, 16), [4, 2]), ((8, 1), (16, 4), [1, 4])] {
        let (a, b) = pair_with(world, requester, accepter);
        let [here, there] = [&a, &b].map(|side| side.ep.read_limits());
        assert_eq!([here.outgoing, there.outgoing], outgoing);
        assert!((there.outgoing..=requester.0).contains(&here.incoming), "{here:?}");
        assert!((here.outgoing..=accepter.0).contains(&there.incoming), "{there:?}");
    }
}

#[cfg(feature = "verbs")]
fn a_connection_gets_no_more_than_the_device_allows(world: &World) {
    // Soft-RoCE allows 128, and cards fewer. To librdmacm, 255 would mean whatever the device allows.
    const TOO_MANY: u8 = 254;
    let (a, b) = pair_with(world, (2, TOO_MANY), (TOO_MANY, TOO_MANY));
    let [here, there] = [&a, &b].map(|side| side.ep.read_limits());
    assert!((3..TOO_MANY).contains(&there.incoming), "{there:?}");
    assert!((3..=there.incoming).contains(&here.outgoing), "{here:?}");
    assert_eq!([here.incoming, there.outgoing], [2, 2]);
}
