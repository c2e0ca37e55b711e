//! Leaving a silent path and returning to it, on simulated hosts with two networks.

use std::time::Duration;

use fastrand::Rng;
use hawser_transport::sim::{Faults, Network};
use hawser_transport::{Completion, Endpoint, Error, FailureKind, LinkKind, Request, Selector, Status};

use crate::harness::{isolate, log, payload, peer};

test_on!([sim]:
    a_silent_path_is_left_within_2_s_and_each_change_is_one_warning,
    a_flapping_path_is_trusted_later_each_time,
    a_host_that_no_path_reaches_fails_after_the_timeout_and_no_sooner,
    a_break_while_the_peer_is_stopped_waits_for_it,
    an_idle_pair_falls_silent,
    a_job_of_48_ranks_outlives_resets_flaps_partitions_and_deaths,
);

const TAG: u64 = 7;
const RANKS_PER_HOST: usize = 12;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

struct Cluster {
    network: Network,
    ranks: Vec<Endpoint>,
    /// Those that make no passes.
    halted: Vec<usize>,
}

impl Cluster {
    fn new(size: usize, per_host: usize) -> Self {
        let faults = Faults { max_delay: Duration::from_micros(200), ..Faults::default() };
        let network = Network::new(1, faults).with_hosts(per_host, 2);
        Self { ranks: (0..size).map(|_| Endpoint::simulated(&network).unwrap()).collect(), network, halted: Vec::new() }
    }

    /// False once the network has come to rest.
    fn step(&self, halted: &[usize]) -> bool {
        let running = self.ranks.iter().enumerate().filter(|(rank, _)| !halted.contains(rank));
        running.fold(false, |busy, (_, endpoint)| endpoint.progress() | busy)
            || self.network.advance_through(Duration::from_micros(200))
    }

    fn run_for(&self, time: Duration) {
        let end = self.network.now() + time;
        self.network.stop_clock_at(end);
        while self.network.now() < end {
            self.step(&self.halted);
        }
    }

    fn send(&self, from: usize, to: usize, bytes: Vec<u8>) -> Request<'_, ()> {
        let (from, to) = (&self.ranks[from], &self.ranks[to]);
        from.start_send(peer(from, to), TAG, bytes, Completion::Delivered)
    }

    fn receive(&self, from: usize, to: usize, len: usize) -> Request<'_, Status> {
        let (from, to) = (&self.ranks[from], &self.ranks[to]);
        to.start_recv(Selector::tagged(TAG).from(peer(to, from)), vec![0; len])
    }

    /// Each rank of the first host sends to its fellow on the second. Gives how long that took.
    fn exchange(&self) -> Duration {
        let (began, half) = (self.network.now(), self.ranks.len() / 2);
        let mut receives: Vec<_> = (0..half).map(|rank| self.receive(rank, half + rank, 1)).collect();
        let mut sends: Vec<_> = (0..half).map(|rank| self.send(rank, half + rank, vec![1])).collect();
        while !(receives.iter_mut().all(Request::test) && sends.iter_mut().all(Request::test)) {
            assert!(self.step(&[]));
        }
        assert!(sends.into_iter().all(|send| send.wait().0.is_ok()));
        self.network.now() - began
    }

    /// How often the connections of the first host's ranks have broken, each.
    fn breaks(&self) -> Vec<u32> {
        let (first, second) = self.ranks.split_at(self.ranks.len() / 2);
        first.iter().zip(second).map(|(from, to)| from.peer_info(peer(from, to)).unwrap().breaks).collect()
    }
}

fn a_silent_path_is_left_within_2_s_and_each_change_is_one_warning(_: LinkKind) {
    let cluster = Cluster::new(2 * RANKS_PER_HOST, RANKS_PER_HOST);
    cluster.exchange();
    cluster.network.cut(0, 0, seconds(60));
    assert!(cluster.exchange() <= seconds(2));
    let moved = cluster.breaks();
    assert_eq!(moved.iter().sum::<u32>(), RANKS_PER_HOST as u32 / 2, "the ranks spread over both networks");
    cluster.run_for(seconds(60));
    assert_eq!(cluster.breaks(), moved, "the path has yet to prove itself");
    cluster.run_for(seconds(30));
    assert_eq!(cluster.breaks(), moved.iter().map(|breaks| 2 * breaks).collect::<Vec<_>>());
    let [left, returned] = &log::lines()[..] else { panic!("{:?}", log::lines()) };
    assert!(left.contains("sim to 10.0.0.1 has failed, and sim to 10.1.0.1 takes") && returned.contains("works again"));
}

fn a_flapping_path_is_trusted_later_each_time(_: LinkKind) {
    let cluster = Cluster::new(2, 1);
    cluster.exchange();
    for _ in 0..30 {
        cluster.network.cut(1, 0, seconds(5));
        for _ in 0..15 {
            cluster.run_for(seconds(1).saturating_sub(cluster.exchange()));
        }
    }
    assert!((2..=5).contains(&cluster.breaks()[0]), "{:?}", cluster.breaks());
}

fn a_host_that_no_path_reaches_fails_after_the_timeout_and_no_sooner(_: LinkKind) {
    let cluster = Cluster::new(2, 1);
    let partition = |time| (0..2).for_each(|network| cluster.network.cut(1, network, time));
    cluster.exchange();
    partition(seconds(20));
    assert!(cluster.exchange() >= seconds(20));
    cluster.run_for(seconds(30));

    partition(seconds(100));
    let mut send = cluster.send(0, 1, vec![1]);
    cluster.run_for(seconds(32));
    assert!(send.test());
    assert!(matches!(send.wait().0, Err(Error::Peer(failure)) if failure.kind == FailureKind::Broken));
}

fn a_break_while_the_peer_is_stopped_waits_for_it(_: LinkKind) {
    let mut cluster = Cluster::new(2, 1);
    cluster.exchange();
    cluster.halted.push(1);
    cluster.network.cut(1, 0, seconds(1000));
    let mut send = cluster.send(0, 1, vec![1]);
    cluster.run_for(seconds(300));
    assert!(!send.test());
    while !send.test() {
        assert!(cluster.step(&[]) && cluster.network.now() < seconds(302));
    }
    send.wait().0.unwrap();
}

fn an_idle_pair_falls_silent(_: LinkKind) {
    let cluster = Cluster::new(2, 1);
    let _receives = [cluster.receive(0, 1, 4000), cluster.receive(1, 0, 4000)];
    let _sends = [cluster.send(0, 1, vec![0; 4000]), cluster.send(1, 0, vec![0; 4000])];
    while cluster.step(&[]) {
        assert!(cluster.network.now() < seconds(60), "it still trades receipts");
    }
}

/// Each rank sends a sequence of messages to the next, and to one on each of two other hosts.
fn endure(size: usize, rounds: u64) {
    let (cluster, random, mut dead) = (Cluster::new(size, RANKS_PER_HOST), &mut Rng::with_seed(2), Vec::new());
    let pairs = (0..size).flat_map(|from| [1, RANKS_PER_HOST, size / 2 + 1].map(|by| (from, (from + by) % size)));
    let mut messages = Vec::new();
    for round in 0..rounds {
        for (from, to) in pairs.clone().filter(|(from, to)| !dead.contains(from) && !dead.contains(to)) {
            let bytes = payload(round, random.usize(..100_000) >> random.u32(..16));
            let receive = cluster.receive(from, to, bytes.len());
            messages.push(((from, to), cluster.send(from, to, bytes.clone()), receive, bytes));
        }
        for _ in 0..size / 24 {
            cluster.network.cut(random.usize(..size), random.u8(..2), Duration::from_millis(random.u64(..3000)));
        }
        let cut_off = random.usize(..size);
        (0..2).for_each(|network| cluster.network.cut(cut_off, network, seconds(2)));
        let end = cluster.network.now() + seconds(4);
        cluster.network.stop_clock_at(end);
        for step in 0.. {
            if step < 12 && round > 0 {
                (0..size / 12).for_each(|_| _ = cluster.network.reset_random_connection());
            }
            if step == 2 && round % 2 == 1 {
                dead.push(random.usize(..size));
                cluster.network.kill_node(dead[dead.len() - 1]);
            }
            if !cluster.step(&dead) || cluster.network.now() >= end {
                break;
            }
        }
    }
    while cluster.step(&dead) {}

    let (count, mut failed) = (messages.len(), 0);
    for ((from, to), mut send, mut receive, bytes) in messages {
        if dead.contains(&from) || dead.contains(&to) {
            assert!(
                (dead.contains(&from) || send.test()) && (dead.contains(&to) || receive.test()),
                "{from} to {to} hangs"
            );
            failed += 1;
            // Dropping them would wait for a rank that makes no more passes.
            std::mem::forget((send, receive));
        } else {
            assert!(send.test() && receive.test(), "{from} to {to} hangs");
            let (status, received) = receive.wait();
            assert!(send.wait().0.is_ok() && status.unwrap().len == bytes.len() && received == bytes, "{from} to {to}");
        }
    }
    let infos =
        pairs.map(|(from, to)| cluster.ranks[from].peer_info(peer(&cluster.ranks[from], &cluster.ranks[to])).unwrap());
    let (breaks, failovers) = infos.fold((0, 0), |sums, info| (sums.0 + info.breaks, sums.1 + info.failovers));
    println!("{count} messages, {failed} with the {} dead; {breaks} breaks, {failovers} failovers", dead.len());
    assert!(breaks > 0 && failovers > 0);
}

fn a_job_of_48_ranks_outlives_resets_flaps_partitions_and_deaths(_: LinkKind) {
    endure(48, 4);
}

#[test]
#[ignore = "takes minutes: scripts/test-scale runs it"]
fn a_job_of_1538_ranks_outlives_resets_flaps_partitions_and_deaths() {
    isolate(|| endure(1538, 8));
}
