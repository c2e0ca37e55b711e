//! Changing an endpoint or an SRQ, and duplicating a connection.

use dapl_core::Error::{InvalidState, OtherZone, QueueFull};
use dapl_core::{Close, Ep, EpBuilder, Evd, Event, Pz, Srq};

use crate::harness::World;

on_links!([shm, sim]:
    a_bare_endpoint_is_given_its_zone_and_evds_later,
    a_duplicate_reaches_the_same_service_point,
    an_srq_holds_what_its_capacity_allows_and_tells_when_an_endpoint_is_done,
);

fn a_bare_endpoint_is_given_its_zone_and_evds_later(world: &World) {
    let b = world.node().side();
    let node = world.node();
    let elsewhere = EpBuilder::new(&Pz::new(&node.ia).unwrap());
    let a = node.side_with(|_, _| elsewhere.build().unwrap());
    assert_is!(a.ep.connect(b.listen().target(), &[], None), Err(InvalidState(_)));
    assert_is!(a.ep.post_receive(&[], 0), Err(InvalidState(_)));
    assert_is!(a.ep.post_receive(&[a.blank(1).segment(..)], 0), Err(OtherZone(_)));

    let parts = Ep::builder(&a.pz, &a.evd).context(42);
    a.ep.modify(&parts).unwrap();
    a.receive(4, 1);
    assert_is!(a.ep.modify(&elsewhere), Err(InvalidState(_)));
    a.join(&b);
    assert_is!(a.ep.modify(&parts), Err(InvalidState(_)));
    b.send(b"ping", 2);
    assert_eq!(a.completion().context, 42);
    assert_eq!(a.ep.counters().received.bytes, 4);
}

fn a_duplicate_reaches_the_same_service_point(world: &World) {
    let (client, server) = (world.node(), world.node());
    let (a, b, c, d, psp) = (client.side(), server.side(), client.side(), server.side(), server.listen());
    assert_is!(c.ep.dup_connect(&a.ep, &[], None), Err(InvalidState(_)));
    a.dial(&psp, &[]);
    a.accepted_by(&b, &server.request());
    c.ep.dup_connect(&a.ep, b"again", None).unwrap();
    let cr = server.request();
    assert_eq!(cr.private_data(), b"again");
    c.accepted_by(&d, &cr);
    c.reaches(&d);
}

fn an_srq_holds_what_its_capacity_allows_and_tells_when_an_endpoint_is_done(world: &World) {
    let node = world.node();
    let (srq, releases) = (Srq::new(&node.pz).unwrap(), Evd::new(&node.ia, 4).unwrap());
    srq.resize(2).unwrap();
    (0..2).for_each(|cookie| srq.post_receive(&[], cookie).unwrap());
    assert_is!(srq.post_receive(&[], 2), Err(QueueFull(_)));
    assert_is!(srq.resize(1), Err(InvalidState(_)));
    srq.resize(3).unwrap();
    srq.post_receive(&[], 2).unwrap();

    let a = world.node().side();
    let b = node.side_with(|pz, evd| Ep::builder(pz, evd).srq(&srq).release_evd(&releases).build().unwrap());
    a.join(&b);
    a.send(&[], 7);
    assert_eq!((b.completion().cookie, srq.available(), srq.capacity()), (0, 2, 3));
    assert_is!(releases.dequeue(), Ok(None));
    a.ep.disconnect(Close::Abrupt).unwrap();
    assert_is!(world.next(&releases), Event::Released { ep, .. } if ep == b.ep.id());
}
