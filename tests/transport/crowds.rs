//! Jobs of many real processes, on hosts that are short of something. `TEST_RANKS` gives their size.

use std::process::{self, Command};
use std::time::Duration;
use std::{fs, thread};

use hawser_transport::limits::CONNECT_TIMEOUT;
use hawser_transport::{Collective, Completion, Endpoint, Error, LinkKind, Operator, Peer, Reduction, Selector};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use crate::harness::job::{self, Job, Rank};
use crate::harness::{Footprint, LONG, SHORT, open, open_with, payload, variable};

test_on!([shm, tcp]:
    all_pairs_connect_talk_and_part_at_once_though_some_ranks_die,
    all_pairs_talk_in_order_with_too_few_descriptors,
    ranks_that_share_a_core_do_not_spin_their_turns_away,
);
test_in_private_network!(
    all_pairs_talk_within_a_narrow_range_of_ports,
    a_backlog_of_8_turns_none_of_128_peers_away,
    a_tiny_dev_shm_is_no_obstacle,
    killed_jobs_leave_nothing_behind,
    ranks_in_their_own_user_and_pid_namespaces_share_memory,
);

/// The messages that each rank sends to each: their lengths, in order.
type Lens<'a> = &'a [usize];

fn message(from: usize, to: usize, n: usize, len: usize) -> Vec<u8> {
    let mut bytes = payload(((from << 20 | to) << 8 | n) as u64, len.min(251)).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// Exchanges messages with every one of `peers`, among whom this is number `me`, and returns those that failed.
fn talk(endpoint: &Endpoint, me: usize, peers: &[Peer], lens: Lens<'_>) -> Vec<(usize, Error)> {
    let others = || (1..peers.len()).map(|distance| (me + distance) % peers.len());
    let each = || lens.iter().enumerate().flat_map(|(n, &len)| others().map(move |other| (other, n, len)));
    let send = |(to, n, len): (usize, _, _)| {
        (to, endpoint.start_send(peers[to], 7, message(me, to, n, len), Completion::Delivered))
    };
    let sends: Vec<_> = each().map(send).collect();
    let receive = |(from, n, len): (usize, usize, _)| {
        (from, n, endpoint.start_recv(Selector::tagged(7).from(peers[from]), vec![0; len]))
    };
    let mut failures = Vec::new();
    for (from, n, receive) in each().map(receive).collect::<Vec<_>>() {
        match receive.wait() {
            (Ok(_), buffer) => assert!(buffer == message(from, me, n, lens[n]), "message {n} from rank {from}"),
            (Err(error), _) => failures.push((from, error)),
        }
    }
    failures.extend(sends.into_iter().filter_map(|(to, send)| Some((to, send.wait().0.err()?))));
    failures
}

/// A rank of a job in which all pairs talk, and nothing fails.
fn talk_to_all(rank: &mut Rank, endpoint: Endpoint, link: LinkKind, lens: Lens<'_>) {
    let peers = rank.join(&endpoint);
    let failures = talk(&endpoint, rank.number, &peers, lens);
    assert!(failures.is_empty(), "{failures:?}");
    let links = peers.iter().filter(|&&peer| endpoint.peer_info(peer).unwrap().link == Some(link));
    assert_eq!(links.count(), rank.size - 1);
    rank.meet(&[]);
    endpoint.close().unwrap();
}

/// Runs a job whose ranks meet twice, and returns those that were killed.
fn run(size: usize, seed: u64, wrapper: &[&str]) -> Vec<usize> {
    let mut job = Job::start(size, seed, wrapper);
    assert_eq!(job.meet(&[]).len(), size);
    job.meet(&[]);
    job.wait()
}

/// One rank in a hundred, and at least one for each of connecting, talking and closing.
fn doomed(size: usize, seed: u64) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut doomed = random.choose_multiple(0..size, size.div_ceil(100).max(3));
    doomed.sort();
    doomed
}

fn all_pairs_connect_talk_and_part_at_once_though_some_ranks_die(link: LinkKind) {
    job::define(|rank| {
        let (before, endpoint, doomed) = (Footprint::now(), open(link), doomed(rank.size, rank.seed));
        let peers = rank.join(&endpoint);
        let fate = doomed.iter().position(|number| *number == rank.number);
        let delay = job::random_delay(&mut fastrand::Rng::with_seed(rank.number as u64), Duration::from_millis(20));
        let enter = |stage| fate.filter(|fate| fate % 3 == stage).into_iter().for_each(|_| job::die_after(delay));

        enter(0);
        match endpoint.connect_all(&peers, CONNECT_TIMEOUT) {
            Err(Error::Unconnected(failures)) => {
                for failure in failures.iter() {
                    assert!(doomed.iter().any(|&number| peers[number] == failure.peer), "{failure}");
                }
            }
            result => result.unwrap(),
        }
        enter(1);
        for (other, error) in talk(&endpoint, rank.number, &peers, &[SHORT]) {
            assert!(doomed.contains(&other), "{error}");
        }
        rank.meet(&[]);
        enter(2);
        endpoint.close().unwrap();
        assert_eq!(Footprint::now(), before);
        fate.inspect(|_| job::await_death());
    });
    let (size, seed) = (variable("TEST_RANKS", 16), variable("TEST_SEED", 0) as u64);
    assert_eq!(run(size, seed, &[]), doomed(size, seed));
}

/// With 100 ranks, the limit is 64.
fn all_pairs_talk_in_order_with_too_few_descriptors(link: LinkKind) {
    job::define(|rank| {
        let limit = Some(14 + rank.size as u64 / 2);
        setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
        talk_to_all(rank, open(link), link, &[SHORT, 4000]);
    });
    assert_eq!(run(variable("TEST_RANKS", 32), 0, &[]), [0; 0]);
}

/// It counts processor time, which other programs cannot add to.
fn ranks_that_share_a_core_do_not_spin_their_turns_away(link: LinkKind) {
    const ROUNDS: u32 = 25;
    /// A rank that waited by spinning would use a whole one for each call, at the least.
    const SHORTEST_TIME_SLICE: Duration = Duration::from_micros(700);
    job::define(|rank| {
        let (endpoint, sum) = (open(link), Operator::new(Reduction::Sum).unwrap());
        let mut group = endpoint.group(&rank.join(&endpoint), 0).unwrap();
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        // The first rounds connect.
        let [_, each] = [1, ROUNDS].map(|rounds| {
            let before = cpu_time();
            for _ in 0..rounds {
                group.barrier().unwrap();
                group.run(Collective::Allreduce(&sum), &mut [1u64][..]).unwrap();
            }
            (cpu_time() - before) / (2 * rounds)
        });
        assert!(each < SHORTEST_TIME_SLICE, "{each:?} a call, with {} ranks", rank.size);
        rank.meet(&[]);
    });
    let mut one_core = CpuSet::new();
    one_core.set(sched_getcpu());
    sched_setaffinity(None, &one_core).unwrap();
    for size in [2, 5, 16] {
        assert_eq!(run(size, 0, &[]), [0; 0]);
    }
}

/// With 100 ranks, there are 200 ports for 4,950 connections.
fn all_pairs_talk_within_a_narrow_range_of_ports() {
    job::define(|rank| talk_to_all(rank, open(LinkKind::Tcp), LinkKind::Tcp, &[SHORT, SHORT]));
    let size = variable("TEST_RANKS", 24);
    fs::write("/proc/sys/net/ipv4/ip_local_port_range", format!("40000 {}", 39_999 + 2 * size)).unwrap();
    assert_eq!(run(size, 0, &[]), [0; 0]);
}

fn a_backlog_of_8_turns_none_of_128_peers_away() {
    const PEERS: usize = 128;
    let links = [LinkKind::Shm, LinkKind::Tcp];
    job::define(|rank| {
        let hub = open(links[rank.seed as usize]);
        let (listening, peers) = (Footprint::now().sockets, rank.join(&hub).split_off(1));
        rank.meet(&[]);
        let greet = |&peer: &Peer| (0..3).for_each(|n| hub.inject(peer, 7, &[n]).unwrap());
        peers.iter().for_each(greet);
        peers.iter().for_each(|&peer| expect_three(&hub, peer));
        rank.meet(&[]);
        while Footprint::now().sockets != listening + PEERS {
            thread::yield_now();
        }
        rank.meet(&[]);
    });
    fs::write("/proc/sys/net/core/somaxconn", "8").unwrap();
    for (seed, link) in links.into_iter().enumerate() {
        let (spokes, mut job) = ([(); PEERS].map(|()| open(link)), Job::start(1, seed as u64, &[]));
        let hub = &job.meet(&spokes.each_ref().map(|spoke| spoke.address().clone()))[0];
        let spokes = spokes.each_ref().map(|spoke| (spoke, spoke.insert(hub).unwrap()));
        // A hub that stands still is sure to be overrun.
        let greet = |&(spoke, hub): &(&Endpoint, Peer)| (0..3).for_each(|n| spoke.inject(hub, 7, &[n]).unwrap());
        job.while_stopped(0, || spokes.iter().for_each(greet));
        job.meet(&[]);
        spokes.iter().for_each(|&(spoke, hub)| expect_three(spoke, hub));
        (0..2).for_each(|_| drop(job.meet(&[])));
        assert_eq!(job.wait(), [0; 0]);
    }
}

fn expect_three(endpoint: &Endpoint, from: Peer) {
    for n in 0..3 {
        let mut byte = [0];
        endpoint.recv(Selector::tagged(7).from(from), &mut byte).unwrap();
        assert_eq!(byte, [n]);
    }
}

fn a_tiny_dev_shm_is_no_obstacle() {
    job::define(|rank| talk_to_all(rank, open(LinkKind::Shm), LinkKind::Shm, &[100_000]));
    for size in ["size=64m", "size=1m"] {
        assert!(Command::new("mount").args(["-t", "tmpfs", "-o", size, "shm", "/dev/shm"]).status().unwrap().success());
        assert_eq!(run(variable("TEST_RANKS", 32), 0, &[]), [0; 0]);
    }
}

fn killed_jobs_leave_nothing_behind() {
    job::define(|rank| {
        let mut random = fastrand::Rng::with_seed(rank.seed << 8 | rank.number as u64);
        let delay = job::random_delay(&mut random, Duration::from_millis(30));
        // The first job in four dies as it starts, and so the others show that a job still starts.
        if rank.seed % 4 == 0 {
            job::die_after(delay / 10);
            let _endpoint = open(LinkKind::Shm);
            job::await_death();
        }
        let endpoint = open(LinkKind::Shm);
        let peers = rank.join(&endpoint);
        job::die_after(delay);
        while talk(&endpoint, rank.number, &peers, &[SHORT, LONG]).is_empty() {}
        job::await_death();
    });
    // So that no other program's segments are counted.
    // SAFETY: this flag leaves the descriptors shared.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWIPC) }.unwrap();
    let traces = || {
        let [segments, sockets] = ["sysvipc/shm", "net/unix"].map(|table| fs::read_to_string(format!("/proc/{table}")));
        (fs::read_dir("/dev/shm").unwrap().count(), segments.unwrap(), sockets.unwrap().contains("hawser"))
    };
    let before = traces();
    for seed in 0..100 {
        let mut job = Job::start(3, seed, &[]);
        assert_eq!(job.meet(&[]).len(), if seed % 4 == 0 { 0 } else { 3 });
        assert_eq!(job.wait(), [0, 1, 2]);
        assert_eq!(traces(), before);
    }
}

fn ranks_in_their_own_user_and_pid_namespaces_share_memory() {
    job::define(|rank| {
        assert_eq!(process::id(), 1);
        talk_to_all(rank, open_with(&[LinkKind::Shm, LinkKind::Tcp]), LinkKind::Shm, &[SHORT, 4000, LONG]);
    });
    assert_eq!(run(3, 0, &["unshare", "--map-root-user", "--pid", "--kill-child"]), [0; 0]);
}
