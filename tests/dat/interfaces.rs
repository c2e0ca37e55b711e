//! `HAWSER_INTERFACE`.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpStream};

use dapl_core::{Error, Ia};

use crate::harness::World;

on_links!([tcp4, verbs]: a_missing_interface_fails_the_open);
on_links!([tcp4, verbs_scm]: an_ia_is_reached_only_through_its_chosen_interface);

fn a_missing_interface_fails_the_open(world: &World) {
    let mut settings = world.settings();
    settings.interface = Some("no-such-if0".into());
    let names_both = |why: &str| why.contains("HAWSER_INTERFACE") && why.contains("no-such-if0");
    assert_is!(Ia::open(&settings), Err(Error::InvalidParameter(why)) if names_both(&why));
}

fn an_ia_is_reached_only_through_its_chosen_interface(world: &World) {
    // All of 127/8 is this host's, but only one address is the interface's.
    let elsewhere = Ipv4Addr::new(127, 0, 0, 2);
    let everywhere = world.node().listen();
    TcpStream::connect((elsewhere, everywhere.qualifier())).unwrap();

    let mut settings = world.settings();
    settings.interface = Some("lo".into());
    let b = world.node_on(Ia::open(&settings).unwrap().into()).side();
    assert_eq!(b.ia.address().to_string(), "127.0.0.1");
    let psp = b.listen();
    assert_eq!(TcpStream::connect((elsewhere, psp.qualifier())).unwrap_err().kind(), ErrorKind::ConnectionRefused);

    let a = world.node().side();
    a.ep.connect(psp.target(), &[], None).unwrap();
    a.accepted_by(&b, &b.request());
    a.reaches(&b);
}
