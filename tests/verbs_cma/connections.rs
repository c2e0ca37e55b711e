//! Connections between two of Hawser's adapters.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use dapl_core::ConnectionEvent::{AcceptCompletionError, Disconnected, NonPeerRejected, PeerRejected};
use dapl_core::{Close, EpState, Error, IaAddress, LinkKind, Manager, Qualifiers, Secret, Target};

use crate::node::{Node, device_ip, reads};

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn read_limits_are_clamped_from_each_sides_own_view() {
    let (client, server) = (Node::new(), Node::new());
    let (a, b) = (client.side(), server.side());
    a.ep.set_read_limits(reads(2, 8)).unwrap();
    b.ep.set_read_limits(reads(4, 16)).unwrap();
    server.join(&a, server.listen(None, None).target(), &b);
    assert_eq!([a.ep.read_limits(), b.ep.read_limits()], [reads(2, 4), reads(4, 2)]);
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn both_sides_report_qualifiers_in_host_order() {
    for manager in [Manager::Cma, Manager::Scm] {
        let [client, server] = [(); 2].map(|()| Node::with(manager, &[LinkKind::Verbs]));
        let (a, b) = (client.side(), server.side());
        assert_eq!(a.ep.qualifiers(), None);
        server.join(&a, server.listen(Some(0x1234), None).target(), &b);
        let Qualifiers { local, remote } = a.ep.qualifiers().unwrap();
        assert!(remote == 0x1234 && local != 0, "{manager}: {local:#x} to {remote:#x}");
        assert_eq!(b.ep.qualifiers(), Some(Qualifiers { local: 0x1234, remote: local }), "{manager}");
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn an_accept_or_reject_with_too_much_data_names_the_limit_and_changes_nothing() {
    let (client, server) = (Node::new(), Node::new());
    for (secret, [request, accept, reject]) in [(None, [56, 196, 148]), (Secret::random().ok(), [32, 172, 124])] {
        let (a, b, psp) = (client.side(), server.side(), server.listen(None, secret));
        let names = |limit: usize, result| {
            assert!(matches!(result, Err(Error::InvalidParameter(why)) if why.contains(&format!("at most {limit} "))));
        };
        let inbox = b.expect_message();
        names(request, a.ep.connect(psp.target(), &vec![1; request + 1], None));
        a.ep.connect(psp.target(), &[], None).unwrap();
        let cr = server.request();
        names(accept, cr.accept(&b.ep, &vec![1; accept + 1]));
        names(reject, cr.reject(&vec![1; reject + 1]));
        assert_eq!(b.ep.state(), EpState::Unconnected);
        server.accept(&a, &cr, &b);
        a.reaches(&b, &inbox);
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn an_endpoint_whose_requester_withdrew_can_accept_another() {
    let (client, server) = (Node::new(), Node::new());
    let (gone, a, b, psp) = (client.side(), client.side(), server.side(), server.listen(None, None));
    gone.ep.connect(psp.target(), &[], None).unwrap();
    let cr = server.request();
    drop(gone);
    cr.accept(&b.ep, &[]).unwrap();
    assert_eq!(b.event(), AcceptCompletionError);
    b.ep.reset().unwrap();
    server.join(&a, psp.target(), &b);
    a.reaches(&b, &b.expect_message());
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn an_endpoint_whose_id_is_destroyed_can_be_disconnected_reused_and_freed() {
    let (client, server) = (Node::new(), Node::new());
    let (a, b, psp) = (client.side(), server.side(), server.listen(None, None));
    for (leaver, stayer) in [(&a, &b), (&b, &a)] {
        server.join(&a, psp.target(), &b);
        a.reaches(&b, &b.expect_message());
        leaver.ep.disconnect(Close::Abrupt).unwrap();
        assert_eq!([leaver.event(), stayer.event()], [Disconnected, Disconnected]);
        for side in [stayer, leaver] {
            side.ep.disconnect(Close::Abrupt).unwrap();
            side.ep.disconnect(Close::Graceful).unwrap();
            assert!(side.evd.dequeue().unwrap().is_none());
            side.ep.reset().unwrap();
        }
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn freeing_endpoints_while_events_arrive_disconnects_their_peers_once() {
    let (client, server) = (Node::new(), Node::new());
    let psp = server.listen(None, None);
    let (freed, peers): (Vec<_>, Vec<_>) = (0..12).map(|_| (client.side(), server.side())).unzip();
    freed.iter().zip(&peers).for_each(|(a, b)| server.join(a, psp.target(), b));
    let (endpoints, evds): (Vec<_>, Vec<_>) = freed.into_iter().map(|side| (side.ep, side.evd)).unzip();
    let start = Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            start.wait();
            peers.iter().step_by(2).for_each(|peer| peer.ep.disconnect(Close::Abrupt).unwrap());
        });
        start.wait();
        drop(endpoints);
        // What came before the free may stay queued.
        evds.iter().for_each(|evd| drop(evd.dequeue().unwrap()));
    });
    peers.iter().for_each(|peer| assert_eq!(peer.event(), Disconnected));

    // A whole handshake shows that both adapters have read on.
    server.join(&client.side(), psp.target(), &server.side());
    assert!(evds.iter().chain(peers.iter().map(|peer| &peer.evd)).all(|evd| evd.dequeue().unwrap().is_none()));
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn without_a_secret_an_empty_reject_is_told_from_a_refusal() {
    let (client, server) = (Node::new(), Node::new());
    let (rejected, refused, psp) = (client.side(), client.side(), server.listen(None, None));
    rejected.ep.connect(psp.target(), &[], None).unwrap();
    server.request().reject(&[]).unwrap();
    assert_eq!(rejected.event(), PeerRejected(vec![0; 148]));
    refused.ep.connect(psp.target(), &[], None).unwrap();
    drop(server.request());
    assert!(matches!(refused.event(), NonPeerRejected(why) if why.contains("no room")));
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn a_listener_that_is_a_little_late_is_reached() {
    let (client, server) = (Node::new(), Node::new());
    let (a, b, target) = (client.side(), server.side(), server.listen(None, None).target().clone());
    a.ep.connect(&target, &[], None).unwrap();
    assert!(a.evd.wait(1, Some(Duration::from_millis(50))).unwrap().event.is_none());
    let _psp = server.listen(Some(target.qualifier), None);
    server.accept(&a, &server.request(), &b);
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn a_well_known_address_with_no_rdma_listener_is_reached_over_tcp() {
    let client = Node::with(Manager::Cma, &[LinkKind::Verbs, LinkKind::Tcp]);
    for link in [LinkKind::Verbs, LinkKind::Tcp] {
        let server = Node::with(Manager::Cma, &[link]);
        let (a, b, psp) = (client.side(), server.side(), server.listen(None, Secret::random().ok()));
        server.join(&a, &Target { address: IaAddress::from_ip(device_ip()), ..psp.target().clone() }, &b);
        assert_eq!(a.ep.link(), Some(link));
        a.reaches(&b, &b.expect_message());
    }
}
