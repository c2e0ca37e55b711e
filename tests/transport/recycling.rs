//! Connections that end while both sides live: for want of descriptors or queue pairs, or by a reset.

use std::fs;
use std::net::TcpStream;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use hawser_transport::sim::{Datagrams, Faults, Network};
use hawser_transport::{Completion, Endpoint, FailureKind, Label, LinkKind, PeerState, RegionOptions, Selector};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::remote::Remote;
use crate::harness::{Footprint, LONG, Role, SHORT, World, failure_of, log, open, payload, peer, settings, tags};

test_on!([shm, tcp]:
    the_soft_limit_is_raised_and_then_connections_are_recycled,
    an_idle_endpoint_gives_descriptors_up_for_another,
);
test_on!([sim]: recycling_loses_and_reorders_nothing, a_death_is_noticed_after_a_rest, one_sided_traffic_keeps_a_connection_in_use);
test_on!([tcp]: a_reset_is_only_a_pause);

const RANKS: usize = 8;

fn recycling_loses_and_reorders_nothing(_: LinkKind) {
    const DESCRIPTORS: usize = 4;
    for seed in 0..30 {
        eprintln!("seed {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let max_delay = Duration::from_micros(random.u64(..3000));
        let network = Network::new(seed, Faults { max_delay, short_writes: random.bool(), ..Faults::default() });
        // Under `ucm` it is queue pairs that are short.
        let datagrams = Datagrams { max_delay, retries: 15, ..Datagrams::default() };
        let network = if seed % 3 == 2 { network.with_ucm(datagrams) } else { network }.with_descriptors(DESCRIPTORS);
        let world = World::<RANKS>::simulated(&network);
        let all = &world.endpoints;
        let peers = all.each_ref().map(|at| all.each_ref().map(|other| peer(at, other)));

        let mut transfers = Vec::new();
        for number in 0..200 {
            let (from, to, len) =
                (random.usize(..RANKS), random.usize(..RANKS), random.usize(..1 << 17) >> random.u32(..12));
            let completion = random.choice([Completion::Buffered, Completion::Delivered, Completion::Matched]).unwrap();
            let receive = all[to].start_recv(Selector::tagged(7).from(peers[to][from]), vec![0; len]);
            let label = Label::tagged(7).with_data(number);
            transfers.push((all[from].start_send(peers[from][to], label, payload(number, len), completion), receive));
            (0..random.u32(..20)).for_each(|_| _ = world.step());
        }
        for (number, (send, receive)) in (0..).zip(transfers) {
            world.wait(send).unwrap();
            let (status, bytes) = world.message(receive);
            assert!(status.label.data == Some(number) && bytes == payload(number, bytes.len()));
        }
        let calls: Vec<_> = all.iter().zip(&peers).map(|(at, to)| at.start_connect_all(to, Duration::MAX)).collect();
        calls.into_iter().for_each(|call| world.wait(call).unwrap());
        while world.step() {}
        assert!(network.open_streams() <= RANKS * DESCRIPTORS);
        assert!(all.iter().all(|endpoint| endpoint.next_failure(Duration::ZERO).is_none()));
    }
}

fn a_death_is_noticed_after_a_rest(_: LinkKind) {
    let network = Network::new(1, Faults::default()).with_descriptors(2);
    let (world, doomed) = (World::<2>::simulated(&network), Endpoint::simulated(&network).unwrap());
    let [a, b] = &world.endpoints;
    let (to_doomed, address) = (peer(a, &doomed), doomed.address().clone());
    let receive = a.start_recv(Selector::tagged(7).from(to_doomed), vec![]);
    for other in [to_doomed, peer(a, b)] {
        let mut call = a.start_connect_all(&[other], Duration::MAX);
        world.until(|| {
            while doomed.progress() {}
            call.test()
        });
    }
    assert_eq!(a.peer_info(to_doomed).unwrap().state, PeerState::Idle);
    drop(doomed);
    assert_eq!(failure_of(to_doomed, &address, world.wait(receive)).kind, FailureKind::Unreachable);
}

/// The peer is not inserted at the initiator, which could therefore never reach it again after a rest.
fn one_sided_traffic_keeps_a_connection_in_use(_: LinkKind) {
    let network = Network::new(1, Faults::default()).with_descriptors(4);
    let world = World::<RANKS>::simulated(&network);
    let [initiator, target, others @ ..] = &world.endpoints;
    world.post(target, initiator, 7, &[]);
    let to = world.recv(initiator, 7, 0).0.source;
    let region = target.register(vec![0; 8], RegionOptions::default()).unwrap();
    for other in others {
        world.wait(initiator.start_put(to, region.start(), vec![1; 8], None)).unwrap();
        world.round_trip(initiator, other);
    }
    assert_eq!(region.wait_for_writes(0, Duration::ZERO), others.len() as u64);
}

fn the_soft_limit_is_raised_and_then_connections_are_recycled(link: LinkKind) {
    const PEERS: usize = 16;
    let endpoint = open(link);
    let echoes = [(); PEERS].map(|()| Remote::spawn(&endpoint, link, Role::Echo, SHORT));
    let held = Footprint::now().descriptors as u64;
    let hard = held + PEERS as u64;
    setrlimit(Resource::Nofile, Rlimit { current: Some(held + 1), maximum: Some(hard) }).unwrap();

    for round in 0..4 {
        let send = |echo: &Remote, n| endpoint.start_send(echo.peer, tags::DATA, vec![round, n], Completion::Buffered);
        (0..3).for_each(|n| echoes.iter().for_each(|echo| drop(send(echo, n))));
        for (echo, n) in echoes.iter().flat_map(|echo| (0..3).map(move |n| (echo, n))) {
            let mut bytes = [0; 2];
            endpoint.recv(Selector::tagged(tags::DATA).from(echo.peer), &mut bytes).unwrap();
            assert_eq!(bytes, [round, n]);
        }
        fs::File::open("/dev/null").expect("the program is left some descriptors");
    }
    assert_eq!(getrlimit(Resource::Nofile).current, Some(hard));
    let lines = log::lines();
    assert!(matches!(&lines[..], [line] if line.contains("ulimit")), "{lines:?}");
}

/// An MPI process has several: the library's own, and that of the preloaded collectives.
fn an_idle_endpoint_gives_descriptors_up_for_another(link: LinkKind) {
    let mut settings = settings().with_links(&[link]);
    // On tcp, an idle endpoint looks around six times within this.
    settings.host_timeout = Duration::from_secs(6);
    let (idle, needy) = (Endpoint::with_settings(&settings).unwrap(), open(link));
    let echo = Remote::spawn(&needy, link, Role::Echo, SHORT);
    let others = [(); 8].map(|()| Remote::spawn(&idle, link, Role::Echo, SHORT));
    idle.connect_all(&others.each_ref().map(|other| other.peer), Duration::MAX).unwrap();
    let limit = Some(Footprint::now().descriptors as u64 + 2);
    setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();

    needy.send(echo.peer, tags::DATA, &[1]).unwrap();
    needy.recv(tags::DATA, &mut [0]).unwrap();
    assert!(idle.next_failure(Duration::ZERO).is_none());
}

/// Has the kernel reset this process's one TCP connection.
fn reset_the_connection() {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    let mut streams = descriptors.filter_map(|name| {
        // SAFETY: it is only duplicated, which fails if it has been closed.
        let file = unsafe { BorrowedFd::borrow_raw(name.to_str()?.parse().ok()?) }.try_clone_to_owned().ok()?;
        Some(TcpStream::from(file)).filter(|stream| stream.peer_addr().is_ok())
    });
    rustix::net::connect_unspec(streams.next().unwrap()).unwrap();
}

fn a_reset_is_only_a_pause(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for round in 0..3 {
        let offered = a.start_send(peer(a, b), 7, payload(round, LONG), Completion::Buffered);
        let named = b.start_recv(Selector::tagged(8).from(peer(b, a)), vec![0]);
        world.round_trip(a, b);
        reset_the_connection();
        world.post(a, b, 8, &[round as u8]);

        assert_eq!(world.message(named).1, [round as u8]);
        assert!(world.recv(b, 7, LONG).1 == payload(round, LONG));
        world.wait(offered).unwrap();
        assert_eq!(a.peer_info(peer(a, b)).unwrap().breaks, round as u32 + 1);
    }
    assert_eq!(log::lines(), [""; 0]);
}
