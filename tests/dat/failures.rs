//! Connections that end in an error.

use dapl_core::ConnectionEvent::{Broken, Disconnected};
use dapl_core::DtoError::{Flushed, RemoteAccess, Transport};
use dapl_core::Operation::{Receive, Send, Write};
use dapl_core::{Close, EpState, Event, Manager, Psp, RemoteBuffer, Secret};

use crate::harness::{FarPeer, Side, World, in_own_process};

on_every_link!(
    a_failed_transfer_breaks_its_connection_exactly_once,
    a_failed_transfer_leaves_other_connections_alone,
    nothing_posted_behind_a_failed_transfer_takes_effect,
    a_broken_accepter_and_its_service_point_can_be_freed_in_either_order,
    the_death_of_a_peer_breaks_the_connection,
);
on_links!([sim]: a_reset_stream_breaks_both_ends);

const NOWHERE: RemoteBuffer = RemoteBuffer { key: u32::MAX, address: 0 };

fn write_nowhere(side: &Side<'_>, cookie: u64) {
    side.ep.post_write(&[side.blank(8).segment(..)], NOWHERE, cookie).unwrap();
}

fn break_connection(culprit: &Side<'_>, peer: &Side<'_>) {
    write_nowhere(culprit, 0);
    culprit.completes(Write, 0, Err(RemoteAccess));
    assert_is!(culprit.connection_event(), Broken(RemoteAccess, _));
    peer.is_ended_by_peers(RemoteAccess);
}

fn a_failed_transfer_breaks_its_connection_exactly_once(world: &World) {
    let (a, b) = world.pair();
    a.receive(8, 0);
    a.send(b"fine", 1);
    write_nowhere(&a, 2);
    a.completes(Send, 1, Ok(4));
    a.completes(Write, 2, Err(RemoteAccess));
    a.completes(Receive, 0, Err(Flushed));
    assert_is!(a.connection_event(), Broken(RemoteAccess, _));
    b.is_ended_by_peers(RemoteAccess);
    for side in [&a, &b] {
        assert_eq!(side.ep.state(), EpState::Disconnected);
        side.send(b"late", 3);
        side.completes(Send, 3, Err(Flushed));
        side.ep.disconnect(Close::Abrupt).unwrap();
        side.hears_no_more();
    }
}

fn a_failed_transfer_leaves_other_connections_alone(world: &World) {
    let (a, b) = world.pair();
    let (c, d) = (a.side(), b.side());
    c.join(&d);
    break_connection(&a, &b);
    c.reaches(&d);
    a.ep.reset().unwrap();
    b.ep.reset().unwrap();
    a.join(&b);
    a.reaches(&b);
}

fn nothing_posted_behind_a_failed_transfer_takes_effect(world: &World) {
    let (a, b) = world.pair();
    let (near, far) = (a.region(&[1; 8]), b.receive(8, 0));
    write_nowhere(&a, 1);
    a.ep.post_write(&[near.segment(..)], far.remote(), 2).unwrap();
    a.ep.post_send(&[near.segment(..)], 3).unwrap();
    b.completes(Receive, 0, Err(Flushed));
    let result = |event| if let Event::Completion(done) = event { Some((done.cookie, done.result)) } else { None };
    let results: Vec<_> = (0..4).map(|_| world.next(&a.evd)).filter_map(result).collect();
    assert_eq!(results, [(1, Err(RemoteAccess)), (2, Err(Flushed)), (3, Err(Flushed))]);
    assert_eq!(far.segment(..).to_vec().unwrap(), [0; 8]);
}

fn a_broken_accepter_and_its_service_point_can_be_freed_in_either_order(world: &World) {
    in_own_process(world, || {
        let (client, server) = (world.node(), world.node());
        let mut qualifier = None;
        for endpoint_first in [true, false, true] {
            let psp = Psp::new(&server.ia, &server.requests, qualifier, Some(Secret::random().unwrap())).unwrap();
            qualifier = Some(psp.qualifier());
            let (a, b) = (client.side(), server.side());
            a.dial(&psp, &[]);
            let cr = server.request();
            a.accepted_by(&b, &cr);
            break_connection(&b, &a);
            if endpoint_first {
                drop((b, psp))
            } else {
                drop((psp, b))
            }
            assert_is!(cr.reject(&[]), Err(_));
        }
    });
}

fn the_death_of_a_peer_breaks_the_connection(world: &World) {
    let (side, mut peer) = FarPeer::connect(world);
    side.send(b"alive", 0);
    side.completes(Send, 0, Ok(5));
    side.receive(8, 1);
    peer.kill();
    side.completes(Receive, 1, Err(Flushed));
    match side.connection_event() {
        // The kernel disconnects a dead process's ids, just as a live one would.
        Disconnected if world.settings().manager == Manager::Cma => {}
        event => assert_is!(event, Broken(Transport, _)),
    }
    side.hears_no_more();
}

fn a_reset_stream_breaks_both_ends(world: &World) {
    let (a, b) = world.pair();
    a.send(&vec![1; 1 << 20], 0);
    b.receive(1 << 20, 1);
    (0..3).for_each(|_| _ = world.step());
    assert!(world.network.as_ref().unwrap().reset_random_connection());
    for side in [&a, &b] {
        assert_is!(side.completion().result, Err(Transport | Flushed));
        assert_is!(side.connection_event(), Broken(Transport, _));
    }
}
