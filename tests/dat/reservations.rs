//! Reserved service points, and endpoints that are set aside.

use dapl_core::ConnectionEvent::{NonPeerRejected, PeerRejected};
use dapl_core::EpState::{PassiveConnectionPending, Reserved, TentativeConnectionPending, Unconnected};
use dapl_core::Error::{InvalidParameter, InvalidState};
use dapl_core::{Rsp, Secret};

use crate::harness::{Side, World};

on_links!([shm, sim, verbs]: an_rsp_takes_one_request_for_its_own_endpoint);
on_links!([shm]: an_endpoint_is_free_again_when_its_rsp_or_request_goes);
on_links!([tcp4, tcp6]: a_request_names_its_requester);

fn reserve(side: &Side<'_>) -> Rsp {
    Rsp::new(&side.ia, &side.requests, None, Some(Secret::random().unwrap()), &side.ep).unwrap()
}

fn an_rsp_takes_one_request_for_its_own_endpoint(world: &World) {
    let (client, server) = (world.node(), world.node());
    let (first, second, reserved, other) = (client.side(), client.side(), server.side(), server.side());
    let rsp = reserve(&reserved);
    assert_eq!(reserved.ep.state(), Reserved);
    assert_is!(reserved.ep.connect(rsp.target(), &[], None), Err(InvalidState(_)));
    assert_is!(reserved.ep.reset(), Err(InvalidState(_)));
    assert_is!(Rsp::new(&server.ia, &server.requests, None, None, &reserved.ep), Err(InvalidState(_)));

    first.ep.connect(rsp.target(), &[], None).unwrap();
    let cr = server.request();
    assert_eq!((cr.reserved(), reserved.ep.state()), (Some(reserved.ep.id()), PassiveConnectionPending));
    second.ep.connect(rsp.target(), &[], None).unwrap();
    assert_is!(second.connection_event(), NonPeerRejected(_));
    assert_is!(cr.accept(&other.ep, &[]), Err(InvalidParameter(_)));
    first.accepted_by(&reserved, &cr);
    first.reaches(&reserved);
}

fn an_endpoint_is_free_again_when_its_rsp_or_request_goes(world: &World) {
    let (a, b) = (world.node().side(), world.node().side());
    drop(reserve(&b));
    assert_eq!(b.ep.state(), Unconnected);

    let rsp = reserve(&b);
    a.ep.connect(rsp.target(), &[], None).unwrap();
    let cr = b.request();
    cr.reject(b"no").unwrap();
    assert_eq!((b.ep.state(), a.connection_event()), (Unconnected, PeerRejected(b"no".into())));

    let psp = b.listen();
    a.ep.reset().unwrap();
    a.dial(&psp, &[]);
    let mut cr = b.request();
    cr.set_aside(&b.ep).unwrap();
    assert_eq!(b.ep.state(), TentativeConnectionPending);
    drop(cr);
    assert_eq!(b.ep.state(), Unconnected);
}

fn a_request_names_its_requester(world: &World) {
    let (a, b) = (world.node().side(), world.node().side());
    let psp = b.listen();
    a.dial(&psp, &[]);
    let cr = b.request();
    a.accepted_by(&b, &cr);
    assert_eq!(cr.requester(), Some((world.link.loopback().unwrap(), a.ep.qualifiers().unwrap().local).into()));
}
