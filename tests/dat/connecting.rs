//! Requests, accepts and rejects.

use std::time::Duration;

use dapl_core::ConnectionEvent::{
    AcceptCompletionError, Disconnected, Established, NonPeerRejected, PeerRejected, TimedOut, Unreachable,
};
use dapl_core::DtoError::Flushed;
use dapl_core::Error::{InvalidParameter, InvalidState, QualifierInUse};
use dapl_core::Operation::Receive;
use dapl_core::{Close, EpState, Evd, Psp, Secret, Target};

use crate::harness::{Decoy, World, in_own_process, pattern};

on_every_link!(
    request_and_accept_carry_private_data,
    a_reject_carries_private_data,
    a_reject_with_too_much_data_leaves_the_request_open,
    a_failed_accept_leaves_the_endpoint_and_the_request_usable,
    a_request_with_too_much_data_leaves_the_endpoint_unconnected,
    a_request_is_answered_once,
    a_dropped_request_is_refused_as_non_peer,
    a_request_left_in_a_dropped_evd_is_refused_as_non_peer,
    a_request_outlives_its_service_point,
    a_qualifier_without_a_listener_refuses_as_non_peer,
    a_qualifier_has_one_listener,
    a_wrong_or_missing_secret_never_reaches_the_consumer,
    an_unanswered_request_times_out,
    a_request_can_be_abandoned,
    calls_in_the_wrong_state_fail,
    a_storm_of_requests_is_served,
);
on_socket_links!(a_dropped_attempt_is_retried_with_the_same_data);
on_links!([sim]: reset_attempts_are_retried_with_the_same_data, retries_end_in_one_failure_event);

/// One byte more than fits in a request, an accept or a reject.
fn too_long(world: &World, message: usize) -> Vec<u8> {
    vec![7; world.private_data_limits()[message] + 1]
}

fn request_and_accept_carry_private_data(world: &World) {
    let (client, server) = (world.node(), world.node());
    let psp = server.listen();
    let [in_request, in_accept, _] = world.private_data_limits();
    for (len, reply_len) in [(0, 0), (1, 1), (in_request, in_accept)] {
        let (a, b) = (client.side(), server.side());
        assert_eq!((a.ep.state(), a.ep.link()), (EpState::Unconnected, None));
        a.dial(&psp, &pattern(1, len));
        let cr = b.request();
        assert_eq!((cr.qualifier(), cr.private_data()), (psp.qualifier(), &pattern(1, len)[..]));
        assert_eq!(a.ep.state(), EpState::ActiveConnectionPending);
        cr.accept(&b.ep, &pattern(2, reply_len)).unwrap();
        if world.network.is_some() {
            assert_eq!(b.ep.state(), EpState::CompletionPending);
        }
        assert_eq!(a.connection_event(), Established(pattern(2, reply_len)));
        assert_eq!(b.connection_event(), Established(Vec::new()));
        assert_eq!([a.ep.state(), b.ep.state()], [EpState::Connected; 2]);
    }
}

fn a_reject_carries_private_data(world: &World) {
    let (a, server) = (world.node().side(), world.node());
    let psp = server.listen();
    for len in [0, 1, world.private_data_limits()[2]] {
        a.receive(1, 0);
        a.dial(&psp, &[]);
        server.request().reject(&pattern(3, len)).unwrap();
        a.completes(Receive, 0, Err(Flushed));
        assert_eq!(a.connection_event(), PeerRejected(pattern(3, len)));
        assert_eq!(a.ep.state(), EpState::Disconnected);
        a.ep.reset().unwrap();
    }
}

fn a_reject_with_too_much_data_leaves_the_request_open(world: &World) {
    let (client, b) = (world.node(), world.node().side());
    let psp = b.listen();
    let [(rejected, first), (accepted, second)] = [(); 2].map(|()| {
        let a = client.side();
        a.dial(&psp, &[]);
        let cr = b.request();
        assert_is!(cr.reject(&too_long(world, 2)), Err(InvalidParameter(_)));
        a.hears_no_more();
        (a, cr)
    });
    first.reject(b"no").unwrap();
    assert_eq!(rejected.connection_event(), PeerRejected(b"no".into()));
    accepted.accepted_by(&b, &second);
}

fn a_failed_accept_leaves_the_endpoint_and_the_request_usable(world: &World) {
    let (busy, server) = world.pair();
    let (a, b) = (busy.side(), server.side());
    let inbox = b.receive(4, 0);
    let psp = b.listen();
    a.dial(&psp, &[]);
    let cr = b.request();
    assert_is!(cr.accept(&b.ep, &too_long(world, 1)), Err(InvalidParameter(_)));
    assert_is!(cr.accept(&server.ep, &[]), Err(InvalidState(_)));
    b.hears_no_more();
    assert_eq!(b.ep.state(), EpState::Unconnected);

    let [connects, dropped] = [(); 2].map(|()| server.side());
    for side in [&connects, &dropped] {
        assert_is!(cr.accept(&side.ep, &too_long(world, 1)), Err(InvalidParameter(_)));
    }
    drop(dropped);
    connects.join(&busy.side());

    a.accepted_by(&b, &cr);
    a.send(b"kept", 1);
    b.completes(Receive, 0, Ok(4));
    assert_eq!(inbox.segment(..).to_vec().unwrap(), b"kept");
    busy.reaches(&server);
}

fn a_request_with_too_much_data_leaves_the_endpoint_unconnected(world: &World) {
    let (a, b) = (world.node().side(), world.node().side());
    let psp = b.listen();
    assert_is!(a.ep.connect(&world.target(&psp), &too_long(world, 0), None), Err(InvalidParameter(_)));
    a.join(&b);
}

fn a_request_is_answered_once(world: &World) {
    let (a, b) = (world.node().side(), world.node().side());
    let (psp, spare) = (b.listen(), b.side());
    a.dial(&psp, &[]);
    let cr = b.request();
    cr.accept(&b.ep, &[]).unwrap();
    assert_is!(cr.accept(&spare.ep, &[]), Err(_));
    assert_is!(cr.reject(&[]), Err(_));
    drop(cr);
    for side in [&a, &b] {
        assert_is!(side.connection_event(), Established(_));
    }
    assert_eq!(spare.ep.state(), EpState::Unconnected);
    a.reaches(&b);
}

fn a_dropped_request_is_refused_as_non_peer(world: &World) {
    let (a, server) = (world.node().side(), world.node());
    let psp = server.listen();
    a.dial(&psp, &[]);
    drop(server.request());
    assert_is!(a.connection_event(), NonPeerRejected(_));
}

fn a_request_left_in_a_dropped_evd_is_refused_as_non_peer(world: &World) {
    let (a, server) = (world.node().side(), world.node());
    let evd = Evd::new(&server.ia, 2).unwrap();
    let psp = Psp::new(&server.ia, &evd, None, None).unwrap();
    a.dial(&psp, &[]);
    world.until_queued(&evd, 1);
    drop((psp, evd));
    assert_is!(a.connection_event(), NonPeerRejected(_));
}

fn a_request_outlives_its_service_point(world: &World) {
    let (a, b) = (world.node().side(), world.node().side());
    let psp = b.listen();
    a.dial(&psp, &[]);
    let cr = b.request();
    drop(psp);
    a.accepted_by(&b, &cr);
    a.reaches(&b);
}

fn a_qualifier_without_a_listener_refuses_as_non_peer(world: &World) {
    let (a, server) = (world.node().side(), world.node());
    let decoy = Decoy::new(&server);
    a.ep.connect(&decoy.target, &[], None).unwrap();
    assert_is!(a.connection_event(), NonPeerRejected(why) if why.contains("nobody listens"));
    a.hears_no_more();
}

fn a_qualifier_has_one_listener(world: &World) {
    let (a, b) = (world.node().side(), world.node().side());
    let psp = b.listen();
    let second = Psp::new(&b.ia, &b.requests, Some(psp.qualifier()), None);
    assert_is!(second, Err(QualifierInUse(qualifier)) if qualifier == psp.qualifier());
    a.dial(&psp, &[]);
    a.accepted_by(&b, &b.request());
}

fn a_wrong_or_missing_secret_never_reaches_the_consumer(world: &World) {
    let (client, server) = (world.node(), world.node());
    let psp = server.listen();
    let sides = [Some(Secret::from_bytes([1; 16])), None].map(|secret| {
        let side = client.side();
        side.ep.connect(&Target { secret, ..world.target(&psp) }, &[], None).unwrap();
        side
    });
    for side in sides {
        assert_is!(side.connection_event(), NonPeerRejected(why) if why.contains("secret"));
    }
    assert_is!(server.requests.dequeue(), Ok(None));
}

fn an_unanswered_request_times_out(world: &World) {
    let (a, server) = (world.node().side(), world.node());
    let psp = server.listen();
    a.receive(1, 0);
    a.ep.connect(&world.target(&psp), &[], Some(Duration::from_millis(20))).unwrap();
    a.completes(Receive, 0, Err(Flushed));
    assert_eq!(a.connection_event(), TimedOut);
    assert_eq!(a.ep.state(), EpState::Disconnected);
    a.hears_no_more();
}

fn a_request_can_be_abandoned(world: &World) {
    for close in [Close::Graceful, Close::Abrupt] {
        let (a, b) = (world.node().side(), world.node().side());
        let psp = b.listen();
        a.receive(1, 0);
        a.dial(&psp, &[]);
        let cr = b.request();
        a.ep.disconnect(close).unwrap();
        a.completes(Receive, 0, Err(Flushed));
        assert_eq!(a.connection_event(), Disconnected);

        b.receive(1, 1);
        cr.accept(&b.ep, &[]).unwrap();
        b.completes(Receive, 1, Err(Flushed));
        assert_eq!(b.connection_event(), AcceptCompletionError);
        a.hears_no_more();
        b.hears_no_more();
    }
}

fn calls_in_the_wrong_state_fail(world: &World) {
    let (a, b) = (world.node().side(), world.node().side());
    let (psp, far) = (b.listen(), b.blank(1));
    let assert_no_requests = || {
        assert_is!(a.ep.post_send(&[], 0), Err(InvalidState(_)));
        assert_is!(a.ep.post_read(&[], far.remote(), 0), Err(InvalidState(_)));
        assert_is!(a.ep.post_write(&[], far.remote(), 0), Err(InvalidState(_)));
    };
    let assert_no_new_start = || {
        assert_is!(a.ep.connect(&world.target(&psp), &[], None), Err(InvalidState(_)));
        assert_is!(a.ep.reset(), Err(InvalidState(_)));
    };
    assert_no_requests();
    assert_is!(a.ep.disconnect(Close::Abrupt), Err(InvalidState(_)));
    a.dial(&psp, &[]);
    assert_no_requests();
    assert_no_new_start();
    a.accepted_by(&b, &b.request());
    assert_no_new_start();
    a.reaches(&b);
}

fn a_storm_of_requests_is_served(world: &World) {
    let (client, server) = (world.node(), world.node());
    let psp = server.listen();
    let requesters: Vec<_> = (0..48).map(|_| client.side()).collect();
    (0..).zip(&requesters).for_each(|(n, side)| side.dial(&psp, &[n]));
    for _ in &requesters {
        let cr = server.request();
        let (a, b) = (&requesters[usize::from(cr.private_data()[0])], server.side());
        a.accepted_by(&b, &cr);
        a.reaches(&b);
    }
}

fn a_dropped_attempt_is_retried_with_the_same_data(world: &World) {
    in_own_process(world, || {
        let (a, b) = (world.node().side(), world.node().side());
        let Decoy { target, socket } = Decoy::new(&b);
        let crowded = socket.unwrap();
        crowded.listen(0).unwrap();
        a.ep.connect(&target, b"again", None).unwrap();
        (0..2).for_each(|_| drop(crowded.accept().unwrap()));
        // The requester waits on this attempt while the listeners change places.
        let last = crowded.accept().unwrap();
        drop(crowded);
        let _psp = Psp::new(&b.ia, &b.requests, Some(target.qualifier), target.secret).unwrap();
        drop(last);
        let cr = b.request();
        assert_eq!(cr.private_data(), b"again");
        a.accepted_by(&b, &cr);
    });
}

fn reset_attempts_are_retried_with_the_same_data(world: &World) {
    let (a, b) = (world.node().side(), world.node().side());
    let psp = b.listen();
    world.network.as_ref().unwrap().fail_next_connects(20);
    a.dial(&psp, b"again");
    let cr = b.request();
    assert_eq!(cr.private_data(), b"again");
    a.accepted_by(&b, &cr);
    assert_is!(b.requests.dequeue(), Ok(None));
}

fn retries_end_in_one_failure_event(world: &World) {
    let network = world.network.as_ref().unwrap();
    let (a, server) = (world.node().side(), world.node());
    let psp = server.listen();
    let troubles: [&dyn Fn(); 2] = [&|| network.fail_next_connects(u32::MAX), &|| {
        network.fail_next_connects(0);
        network.silence(server.ia.address());
    }];
    for trouble in troubles {
        trouble();
        a.dial(&psp, &[]);
        assert_is!(a.connection_event(), Unreachable(_));
        a.hears_no_more();
        a.ep.reset().unwrap();
    }
}
