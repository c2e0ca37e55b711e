//! Sockets that connect to a service point and do not speak its protocol.

use std::io::{ErrorKind, Read};
use std::net::Shutdown;

use dapl_core::ConnectionEvent::TimedOut;
use socket2::Socket;

use crate::harness::{Decoy, World, pattern};

on_socket_links!(
    junk_is_hung_up_on,
    a_stranger_that_leaves_is_hung_up_on,
    silent_strangers_delay_nobody,
    a_silent_listener_is_timed_out,
);

fn assert_hung_up(mut stranger: &Socket) {
    assert_is!(stranger.read(&mut [0]).map_err(|error| error.kind()), Ok(0) | Err(ErrorKind::ConnectionReset));
}

fn junk_is_hung_up_on(world: &World) {
    let (a, b) = world.pair();
    let psp = b.listen();
    for junk in [b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(), vec![0; 1000], pattern(1, 5000)] {
        let stranger = world.stranger(psp.qualifier());
        stranger.send(&junk).unwrap();
        a.reaches(&b);
        assert_hung_up(&stranger);
    }
    assert_is!(b.requests.dequeue(), Ok(None));
    let (c, d) = (a.side(), b.side());
    c.dial(&psp, &[]);
    c.accepted_by(&d, &b.request());
}

fn a_stranger_that_leaves_is_hung_up_on(world: &World) {
    let server = world.node();
    let psp = server.listen();
    for last_words in [&b""[..], b"h"] {
        let stranger = world.stranger(psp.qualifier());
        stranger.send(last_words).unwrap();
        stranger.shutdown(Shutdown::Write).unwrap();
        assert_hung_up(&stranger);
    }
    assert_is!(server.requests.dequeue(), Ok(None));
}

fn silent_strangers_delay_nobody(world: &World) {
    let (a, b) = (world.node().side(), world.node().side());
    let psp = b.listen();
    let strangers: Vec<_> = (0..20).map(|_| world.stranger(psp.qualifier())).collect();
    a.dial(&psp, &[]);
    a.accepted_by(&b, &b.request());
    a.reaches(&b);
    // Closing the IA reclaims their sockets.
    drop((psp, b));
    strangers.iter().for_each(assert_hung_up);
}

fn a_silent_listener_is_timed_out(world: &World) {
    let a = world.node().side();
    let decoy = Decoy::new(&a);
    decoy.socket.as_ref().unwrap().listen(1).unwrap();
    a.ep.connect(&decoy.target, &[], Some(std::time::Duration::from_millis(20))).unwrap();
    assert_eq!(a.connection_event(), TimedOut);
}
