//! Endpoints that listen at a given IP address and port.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use hawser_transport::{Address, Completion, Endpoint, Error, FailureKind, LinkKind};

use crate::harness::{open, open_with, peer, settings};

test_on!([shm, tcp]:
    a_sender_is_one_peer_under_every_form_of_its_address,
    only_the_key_admits,
    a_late_or_restarted_listener_is_reached,
    a_restarted_sender_starts_afresh,
    a_port_has_one_listener,
);
test_on!([shm]: an_address_of_this_host_is_reached_by_shm);

fn loopback(port: u16) -> Address {
    Address::well_known(SocketAddr::new(Ipv4Addr::LOCALHOST.into(), port))
}

fn open_at(link: LinkKind, at: &Address) -> Endpoint {
    Endpoint::open_at(&settings().with_links(&[link]), at).unwrap()
}

fn port(endpoint: &Endpoint) -> u16 {
    endpoint.address().socket_addr().unwrap().port()
}

fn deliver(from: &Endpoint, to: &Address, byte: u8) -> Result<(), Error> {
    from.send_until(from.insert(to)?, 7, &[byte], Completion::Delivered)
}

fn next_byte(at: &Endpoint) -> u8 {
    let mut byte = [0];
    at.recv(7, &mut byte).unwrap();
    byte[0]
}

fn a_sender_is_one_peer_under_every_form_of_its_address(link: LinkKind) {
    for inserted_first in 0..=2 {
        let (sender, receiver) = (open_at(link, &loopback(0)), open(link));
        let forms = [loopback(port(&sender)), sender.address().clone()];
        let forms = forms.map(|form| Address::from_bytes(&form.to_bytes()).unwrap());
        let early = forms.get(inserted_first).map(|form| receiver.insert(form).unwrap());
        deliver(&sender, receiver.address(), 1).unwrap();
        let source = receiver.recv(7, &mut [0]).unwrap().source;
        assert!(early.is_none_or(|peer| peer == source));
        assert_eq!(forms.each_ref().map(|form| receiver.insert(form).unwrap()), [source; 2]);
        deliver(&receiver, &forms[0], 2).unwrap();
        deliver(&sender, &forms[0], 3).unwrap();
        assert_eq!([next_byte(&sender), next_byte(&sender)], [2, 3]);
    }
}

fn an_address_of_this_host_is_reached_by_shm(_: LinkKind) {
    let links = [LinkKind::Shm, LinkKind::Tcp];
    for (offered, expected) in [(&links[..], LinkKind::Shm), (&links[1..], LinkKind::Tcp)] {
        let server = Endpoint::open_at(&settings().with_links(offered), &loopback(0)).unwrap();
        let client = open_with(&links);
        deliver(&client, &loopback(port(&server)), 1).unwrap();
        assert_eq!(client.link(peer(&client, &server)), Some(expected));
    }
}

fn only_the_key_admits(link: LinkKind) {
    let (server, client) = (open_at(link, &loopback(0).with_key(b"sesame")), open(link));
    let keyless = loopback(port(&server));
    let refused = deliver(&client, &keyless, 1);
    assert!(matches!(refused, Err(Error::Peer(failure)) if failure.kind == FailureKind::Unreachable));
    deliver(&client, &keyless.with_key(b"sesame"), 2).unwrap();
    assert_eq!(next_byte(&server), 2);
}

fn a_late_or_restarted_listener_is_reached(link: LinkKind) {
    let (at, client) = (loopback(port(&open_at(link, &loopback(0)))), open(link));
    let to = client.insert(&at).unwrap();
    for round in 0..3 {
        let mut send = client.start_send(to, 7, vec![round], Completion::Delivered);
        assert!(!send.test_for(Duration::from_millis(if round == 0 { 600 } else { 1 })));
        let server = open_at(link, &at);
        send.wait().0.unwrap();
        assert_eq!(next_byte(&server), round);
        deliver(&client, &at, 9).unwrap();
        drop(server);
        assert_eq!(client.next_failure(Duration::MAX).unwrap().kind, FailureKind::Closed);
    }
    assert_eq!(client.peer_info(to).unwrap().sent.messages, 6);
}

fn a_restarted_sender_starts_afresh(link: LinkKind) {
    let (receiver, at) = (open(link), loopback(port(&open_at(link, &loopback(0)))));
    let from = receiver.insert(&at).unwrap();
    for round in 0..3 {
        deliver(&open_at(link, &at), receiver.address(), round).unwrap();
        let mut byte = [0];
        assert_eq!((receiver.recv(7, &mut byte).unwrap().source, byte), (from, [round]));
    }
}

fn a_port_has_one_listener(link: LinkKind) {
    let first = open_at(link, &loopback(0));
    let beside = Address::well_known(SocketAddr::new([127, 0, 0, 2].into(), port(&first)));
    let settings = settings().with_links(&[link]);
    assert!(Endpoint::open_at(&settings, &beside).unwrap_err().is_address_in_use());
    assert!(matches!(Endpoint::open_at(&settings, open(link).address()), Err(Error::InvalidArgument(_))));
}
