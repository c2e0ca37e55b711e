//! Callers that are not of the job, and members that break its rules.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use dapl_core::engine::{Adapter, Buffer, Engine, Event, Handler, Head, Loan, Target};
use dapl_core::{DtoError, EpState, IaAddress, Secret};
use hawser_transport::limits::{EARLY_BUDGET, PEER_WINDOW, PENDING_HANDSHAKES};
use hawser_transport::sim::{Faults, Network};
use hawser_transport::{Address, Endpoint, FailureKind, LinkKind};

use crate::harness::{Footprint, World, failure_of, open};

test_on!([tcp]: a_port_scan_leaves_a_job_unharmed, a_flood_of_silent_strangers_is_bounded_and_keeps_no_member_out);
test_on!([sim]: a_member_that_ignores_its_credits_is_given_up);

/// What an address says, by its documented layout.
fn target(address: &Address) -> Target {
    let bytes = address.to_bytes();
    Target {
        qualifier: u16::from_le_bytes([bytes[1], bytes[2]]),
        secret: Some(Secret::from_bytes(bytes[3..19].try_into().unwrap())),
        address: IaAddress::from_bytes(&bytes[19..]).unwrap(),
    }
}

fn a_port_scan_leaves_a_job_unharmed(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    world.round_trip(a, b);
    let before = Footprint::now();
    let padded = |start: &[u8]| [start, &[0; 1000]].concat();
    // Nothing, junk, another version, and a hello that is followed by no proof.
    for bytes in [vec![], b"GET / HTTP/1.0\r\n\r\n".to_vec(), padded(b"HWSR\x09"), padded(b"HWSR\x01\x01\0\0\x02")] {
        let mut stranger = TcpStream::connect((Ipv4Addr::LOCALHOST, target(b.address()).qualifier)).unwrap();
        stranger.write_all(&bytes).unwrap();
        world.round_trip(a, b);
        if !bytes.is_empty() {
            let _challenge_or_reset = stranger.read_to_end(&mut Vec::new());
        }
    }
    let mut bytes = b.address().to_bytes();
    bytes[3] ^= 1;
    let (outsider, wrong) = (open(link), Address::from_bytes(&bytes).unwrap());
    let to_b = outsider.insert(&wrong).unwrap();
    assert_eq!(failure_of(to_b, &wrong, outsider.send(to_b, 7, &[])).kind, FailureKind::Unreachable);
    drop(outsider);

    world.round_trip(a, b);
    world.until(|| Footprint::now() == before);
    assert!(b.peek(7, Duration::ZERO).unwrap().is_none() && b.next_failure(Duration::ZERO).is_none());
}

fn a_flood_of_silent_strangers_is_bounded_and_keeps_no_member_out(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    let before = Footprint::now().sockets;
    let call = || TcpStream::connect((Ipv4Addr::LOCALHOST, target(b.address()).qualifier)).unwrap();
    let mut strangers: Vec<_> = (0..PENDING_HANDSHAKES + 100).map(|_| call()).collect();
    let calling = strangers.len();
    let accepted = || Footprint::now().sockets - before - calling;
    (0..100).for_each(|_| _ = world.step());
    assert!(accepted() <= PENDING_HANDSHAKES);

    world.round_trip(a, b);
    assert!(accepted() <= PENDING_HANDSHAKES + 2);
    // Sooner than a lone stranger would be.
    strangers[0].set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    assert_eq!(strangers[0].read(&mut [0]).unwrap(), 0);
    drop(strangers);
    world.until(|| Footprint::now().sockets == before + 2);
}

struct Deaf;

impl Handler for Deaf {
    fn arrived(&mut self, _: u64, _: &Head, _: &mut Loan<'_>) -> Result<(), DtoError> {
        Ok(())
    }

    fn landed(&mut self, _: u64, _: Buffer) {}

    fn event(&mut self, _: &mut Adapter, _: Event) {}
}

fn a_member_that_ignores_its_credits_is_given_up(_: LinkKind) {
    let network = Network::new(1, Faults { max_delay: Duration::from_millis(1), ..Faults::default() });
    let (victim, flooder) = (Endpoint::simulated(&network).unwrap(), Engine::simulated(&network, Deaf));
    let ep = flooder.lock().adapter.create_ep(0, 0);
    // An identity, and counts of zero.
    let introduction = [[1; 16], [0; 16], [0; 16]].concat();
    flooder.lock().adapter.connect(ep, target(victim.address()), &introduction, None).unwrap();

    let body = Buffer::from(vec![0; 64 << 10].into_boxed_slice());
    while flooder.lock().adapter.ep_state(ep) != Some(EpState::Disconnected) {
        flooder.lock().adapter.inject(ep, [0; 3], &body);
        // The victim computes: it makes the passes that its helper would, and waits for nothing.
        flooder.lock().progress();
        network.advance_through(Duration::from_millis(1));
        victim.progress();
        assert!(victim.early_bytes() < EARLY_BUDGET + 8 * PEER_WINDOW);
    }
    assert_eq!(victim.next_failure(Duration::ZERO).unwrap().kind, FailureKind::Faulty);
}
