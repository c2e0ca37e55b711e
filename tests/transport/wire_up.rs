//! A whole simulated job connects all-to-all, exchanges a message for each pair, and disconnects at once.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use dapl_core::IaAddress;
use fastrand::Rng;
use hawser_transport::limits::CONNECT_TIMEOUT;
use hawser_transport::raw::{Access, Buffer, Domain, EndpointId, Sink};
use hawser_transport::sim::{Datagrams, Faults, Network};
use hawser_transport::{Address, Error, FailureKind, Label, LinkKind, Manager, Peer, PeerFailure, Selector, Status};

use crate::harness::allocator;

test_on!([sim]: small_jobs_survive_losses_and_deaths);

const LOSS: f64 = 0.05;
/// The ranks look at the network this often, so that many packets share a round of passes.
const TICK: Duration = Duration::from_millis(2);
/// Virtual time after which a run counts as hung.
const LIMIT: Duration = Duration::from_secs(1000);

#[derive(Default)]
struct Record {
    connected: Option<Result<(), Error>>,
    /// How many messages have come from each rank.
    heard: Vec<u8>,
    /// The peers that failed, other than by closing.
    failed: Vec<Peer>,
}

impl Sink for Record {
    type Context = ();

    fn cancel_key((): &()) -> u64 {
        0
    }

    fn sent(&mut self, (): (), result: Result<(), Error>) {
        assert!(self.connected.replace(result).is_none());
    }

    fn received(&mut self, (): (), status: Option<&Status>, _: Result<(), Error>, _: bool) {
        status.inspect(|status| self.heard[status.label.data.unwrap() as usize] += 1);
    }

    fn peer_failed(&mut self, _: EndpointId, failure: &Arc<PeerFailure>) {
        self.failed.extend((failure.kind != FailureKind::Closed).then_some(failure.peer));
    }
}

struct Rank {
    number: usize,
    domain: Domain<Record>,
    endpoint: EndpointId,
    address: Address,
    peers: Vec<Peer>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Connecting,
    Exchanging,
    Closing,
}

struct Job {
    network: Network,
    /// The living.
    ranks: Vec<Rank>,
    /// Who dies, in which phase, and in which of its rounds.
    fates: Vec<(usize, Phase, usize)>,
}

impl Job {
    fn new(size: usize, manager: Manager, seed: u64) -> Self {
        let max_delay = Duration::from_millis(1);
        let network = Network::new(seed, Faults { max_delay, connect_failure_rate: LOSS, ..Faults::default() });
        let datagrams = Datagrams { loss_rate: LOSS, max_delay, retries: 15, ..Datagrams::default() };
        let network = if manager == Manager::Ucm { network.with_ucm(datagrams) } else { network };
        let open = |number| {
            let domain = Domain::simulated(&network, Record { heard: vec![0; size], ..Record::default() });
            let endpoint = domain.with(|access| access.open_endpoint()).unwrap();
            let address = domain.with(|access| access.address(endpoint)).unwrap();
            Rank { number, domain, endpoint, address, peers: Vec::new() }
        };
        let mut ranks: Vec<_> = (0..size).map(open).collect();
        let addresses: Vec<_> = ranks.iter().map(|rank| rank.address.clone()).collect();
        for Rank { domain, endpoint, peers, .. } in &mut ranks {
            domain.with(|access| {
                peers.extend(addresses.iter().map(|address| access.insert(*endpoint, address).unwrap()))
            });
        }

        let mut random = Rng::with_seed(seed);
        let doomed = random.choose_multiple(0..size, size.div_ceil(100));
        let fate = |(turn, rank)| match (turn as u64 + seed) % 3 {
            0 => (rank, Phase::Connecting, random.usize(..size / 8)),
            1 => (rank, Phase::Exchanging, random.usize(..2)),
            _ => (rank, Phase::Closing, random.usize(..2)),
        };
        Self { network, ranks, fates: doomed.into_iter().enumerate().map(fate).collect() }
    }

    /// Has every rank `begin`, and runs the network until it comes to rest.
    fn run(&mut self, phase: Phase, begin: impl Fn(&Rank, &mut Access<'_, Record>)) {
        self.ranks.iter().for_each(|rank| rank.domain.with(|access| begin(rank, access)));
        for round in 0.. {
            for rank in self.ranks.extract_if(.., |rank| self.fates.contains(&(rank.number, phase, round))) {
                self.network.kill(&IaAddress::from_bytes(&rank.address.to_bytes()[19..]).unwrap());
            }
            for Rank { domain, endpoint, .. } in &self.ranks {
                while domain.progress() {
                    // Once it is closed, closing it again is refused.
                    if phase == Phase::Closing && domain.with(|access| access.drain(*endpoint)) {
                        assert!(matches!(domain.close_endpoint(*endpoint), Ok(()) | Err(Error::Closed)));
                    }
                }
            }
            assert!(self.network.now() < LIMIT, "it never comes to rest");
            let deaths_are_due = self.fates.iter().any(|&(_, when, at)| when == phase && at > round);
            if !self.network.advance_through(TICK) && !deaths_are_due {
                return;
            }
        }
    }
}

/// Returns how many datagrams were sent for each pair.
fn wire_up(size: usize, manager: Manager, seed: u64) -> f64 {
    let mut job = Job::new(size, manager, seed);
    job.run(Phase::Connecting, |rank, access| {
        access.connect_all(rank.endpoint, &rank.peers, CONNECT_TIMEOUT, ()).unwrap()
    });
    let streams = job.network.open_streams();
    assert_eq!(streams, job.ranks.len() * (job.ranks.len() - 1), "seed {seed}: every living pair has one connection");
    job.run(Phase::Exchanging, |rank, access| {
        for &peer in &rank.peers {
            access.receive(rank.endpoint, Selector::tagged(7), Buffer::empty(), ()).unwrap();
            let sent = access.inject(peer, Label::tagged(7).with_data(rank.number as u64), &Buffer::empty());
            assert!(sent.is_ok() || access.sink().failed.contains(&peer));
        }
    });
    job.run(Phase::Closing, |rank, access| _ = access.drain(rank.endpoint));

    assert_eq!((job.ranks.len(), job.network.open_streams()), (size - job.fates.len(), 0), "seed {seed}");
    for rank in &job.ranks {
        let is_dead = |peer: &Peer| job.fates.iter().any(|(dead, ..)| rank.peers[*dead] == *peer);
        rank.domain.with(|access| {
            assert!(matches!(access.address(rank.endpoint), Err(Error::Closed)), "seed {seed}: a close never ended");
            assert_eq!(access.ucm_entries(), 0);
            let Record { connected, heard, failed } = access.sink();
            match connected.take().unwrap() {
                Ok(()) => {}
                Err(Error::Unconnected(failures)) if failures.iter().all(|failure| is_dead(&failure.peer)) => {}
                Err(error) => panic!("seed {seed}: {error}"),
            }
            assert!(failed.iter().all(is_dead), "seed {seed}: a living peer failed");
            assert!(job.ranks.iter().all(|other| heard[other.number] == 1), "seed {seed}");
        });
    }
    job.network.datagrams_sent() as f64 / (size * (size - 1) / 2) as f64
}

fn small_jobs_survive_losses_and_deaths(_: LinkKind) {
    for seed in 0..30 {
        // Some have more peers than are dialled at a time.
        let size = if seed < 3 { 48 } else { 12 };
        wire_up(size, Manager::Scm, seed);
        // Five to connect and up to four to disconnect, the repeats, and a last dial to the dead.
        let datagrams = wire_up(size, Manager::Ucm, seed);
        assert!(datagrams < if size > 12 { 13.0 } else { 23.0 }, "seed {seed}: {datagrams}");
    }
}

#[test]
#[ignore = "takes minutes and gigabytes: run it alone, with --release"]
fn a_job_of_1538_ranks_needs_no_more_datagrams_for_a_pair_than_one_of_154() {
    let before = allocator::bytes();
    let [small, large] = [154, 1538].map(|size| wire_up(size, Manager::Ucm, 0));
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    let peak = peak.trim().parse::<f64>().unwrap() / f64::from(1 << 20);
    println!("datagrams for a pair: {small:.2} with 154 ranks, {large:.2} with 1,538; peak memory {peak:.2} GiB");
    assert!(large <= small * 1.02 && peak < 8.0);
    assert!(allocator::bytes() < before + (64 << 10), "memory has leaked");
}
