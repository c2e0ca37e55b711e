//! Messages, puts, gets, atomics and collectives on a simulated network with resets, flaps, partitions and deaths, against
//! a model in which each happens once and in order.
//!
//! `TEST_SEED` is the first seed, and `TEST_SEEDS` how many to run.

use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use hawser_transport::sim::{Faults, Network};
use hawser_transport::{
    Atomic, AtomicOp, Collective, Completion, Datatype, Endpoint, Error, FailureKind, Group, GroupRequest, Label,
    LinkKind, Operator, Peer, Place, Reduction, Region, RegionOptions, Request, Selector, Status,
};
use test_support::variable;

use crate::harness::{payload, peer};

test_on!([sim]: faults_lose_and_repeat_nothing, a_death_among_faults_fails_only_what_needs_the_dead);

const RANKS: usize = 3;
const TAG: u64 = 7;
/// Each region begins with the counter that the atomics change.
const COUNTER: usize = 8;
/// All of a seed's cuts together stay within the host timeout.
const MOST_CUT: Duration = Duration::from_secs(20);
/// In these, cuts overlap during a handshake, and a connection breaks twice in one pass while a body is being pulled.
const RARE_SEEDS: [usize; 2] = [3857, 15461];

struct Cluster {
    network: Network,
    endpoints: [Endpoint; RANKS],
    dead: Cell<Option<usize>>,
    /// One step in so many resets a connection.
    calm: u32,
    networks: u8,
    cut_time_left: Cell<Duration>,
    /// Whether puts and gets go by RDMA, for which no request may be unanswered.
    uses_rdma: bool,
    /// Most seeds keep to short transfers, which are quick. The others pass every limit of the channel.
    longest: usize,
}

impl Cluster {
    fn new(random: &mut Rng) -> Self {
        let faults = Faults {
            max_delay: Duration::from_micros(random.u64(..2000)),
            short_writes: random.bool(),
            connect_failure_rate: random.choice([0.0, 0.2]).unwrap(),
        };
        let networks = random.u8(1..=3);
        let network = Network::new(random.u64(..), faults).with_hosts(1, networks);
        Self {
            endpoints: [(); RANKS].map(|()| Endpoint::simulated(&network).unwrap()),
            network,
            dead: Cell::new(None),
            calm: random.u32(8..60),
            networks,
            cut_time_left: Cell::new(if random.bool() { MOST_CUT } else { Duration::ZERO }),
            uses_rdma: random.u32(..3) == 0,
            longest: match random.u32(..64) {
                0 => 3 << 20,
                1..8 => 400 << 10,
                _ => 80 << 10,
            },
        }
    }

    fn is_alive(&self, rank: usize) -> bool {
        self.dead.get() != Some(rank)
    }

    fn kill(&self, rank: usize) {
        self.network.kill_node(rank);
        self.dead.set(Some(rank));
    }

    /// False once the network has come to rest.
    fn step(&self) -> bool {
        let living = (0..RANKS).filter(|rank| self.is_alive(*rank));
        living.fold(false, |busy, rank| self.endpoints[rank].progress() | busy) || self.network.advance()
    }

    fn rough_step(&self, random: &mut Rng) -> bool {
        if random.u32(..self.calm) == 0 {
            self.network.reset_random_connection();
        }
        if random.u32(..8 * self.calm) == 0 {
            self.cut(random);
        }
        self.step()
    }

    /// One of a host's ports flaps, or all do, which partitions the job.
    fn cut(&self, random: &mut Rng) {
        let time = self.cut_time_left.get().mul_f64(random.f64().powi(2));
        self.cut_time_left.set(self.cut_time_left.get() - time);
        let (rank, port) = (random.usize(..RANKS), random.u8(..self.networks));
        for network in if random.u32(..4) == 0 { 0..self.networks } else { port..port + 1 } {
            self.network.cut(rank, network, time);
        }
    }

    fn settle(&self, random: &mut Rng) {
        for _ in 0..200 {
            self.rough_step(random);
        }
        let deadline = self.network.now() + Duration::from_secs(3600);
        while self.step() {
            assert!(self.network.now() < deadline, "it never comes to rest");
        }
    }

    fn len(&self, random: &mut Rng) -> usize {
        let shifts: &[u32] = if self.longest > 1 << 20 { &[0, 16] } else { &[0, 4, 8, 12, 16] };
        random.usize(..self.longest) >> random.choice(shifts).unwrap()
    }
}

/// A region that is written by RDMA, and whose owner clears each put that it sees. So it would see a repeated one.
struct Flags<'e> {
    region: Region<'e>,
    slots: Vec<Slot>,
}

struct Slot {
    bytes: Range<usize>,
    was_seen: bool,
}

impl<'e> Flags<'e> {
    const LEN: usize = 32 << 10;
    /// So many bytes at the start never change.
    const CONSTANT: usize = 2000;

    fn new(owner: &'e Endpoint) -> Self {
        let mut memory = payload(0, Self::CONSTANT);
        memory.resize(Self::LEN, 0);
        Self { region: owner.register(memory, RegionOptions::default().uncounted()).unwrap(), slots: Vec::new() }
    }

    fn constant(&self) -> (Place, Vec<u8>) {
        (self.region.start(), payload(0, Self::CONSTANT))
    }

    fn next_put(&mut self, random: &mut Rng) -> Option<(Place, Vec<u8>)> {
        let start = self.slots.last().map_or(Self::CONSTANT, |slot| slot.bytes.end);
        let len = random.choice([1, 8, 100, 5000]).filter(|len| start + len <= Self::LEN)?;
        self.slots.push(Slot { bytes: start..start + len, was_seen: false });
        Some((self.region.start().offset(start), vec![1; len]))
    }

    fn consume(&mut self) {
        let mut has_gap = false;
        for slot in &mut self.slots {
            let mut bytes = vec![0; slot.bytes.len()];
            self.region.read(slot.bytes.start, &mut bytes).unwrap();
            assert!(!(slot.was_seen && bytes.contains(&1)), "a put landed twice");
            if bytes.last() == Some(&1) {
                assert!(!has_gap && !bytes.contains(&0), "a put overtook another");
                self.region.write(slot.bytes.start, &vec![0; bytes.len()]).unwrap();
                slot.was_seen = true;
            }
            has_gap |= !slot.was_seen;
        }
    }
}

/// All that one rank does to another.
struct Pair<'e> {
    ranks: [usize; 2],
    from: &'e Endpoint,
    to: &'e Endpoint,
    target: Peer,
    region: Region<'e>,
    /// What the region holds after all that has been posted.
    model: Vec<u8>,
    additions: u64,
    /// A message's immediate data is its place here.
    lengths: Vec<usize>,
    receives: Vec<Request<'e, Status>>,
    /// Each with the bytes that it must fetch, if it fetches.
    operations: Vec<(Request<'e, ()>, Option<Vec<u8>>)>,
    /// The immediate data of the puts, which is their place among the operations.
    puts: Vec<u64>,
    flags: Flags<'e>,
}

impl<'e> Pair<'e> {
    fn new(cluster: &'e Cluster, ranks: [usize; 2]) -> Self {
        let [from, to] = ranks.map(|rank| &cluster.endpoints[rank]);
        let model = vec![0; COUNTER + cluster.longest];
        let region = to.register(model.clone(), RegionOptions::default()).unwrap();
        let (lengths, receives, operations, puts) = Default::default();
        Self {
            ranks,
            from,
            to,
            target: peer(from, to),
            region,
            model,
            additions: 0,
            lengths,
            receives,
            operations,
            puts,
            flags: Flags::new(to),
        }
    }

    fn act(&mut self, cluster: &Cluster, random: &mut Rng) {
        let (len, number) = (cluster.len(random), self.operations.len() as u64);
        let offset = COUNTER + random.usize(..=cluster.longest - len);
        let at = self.region.start().offset(offset);
        match random.u32(..8) {
            0..3 => {
                let completion = random.choice([Completion::Buffered, Completion::Delivered, Completion::Matched]);
                let number = self.lengths.len() as u64;
                let label = Label::tagged(TAG).with_data(number);
                let send = self.from.start_send(self.target, label, payload(number, len), completion.unwrap());
                self.lengths.push(len);
                self.operations.push((send, None));
            }
            3 if self.receives.len() < self.lengths.len() + 2 && cluster.is_alive(self.ranks[1]) => {
                self.receive(cluster)
            }
            4 | 5 if cluster.uses_rdma => {
                if let Some((at, bytes)) = self.flags.next_put(random) {
                    self.operations.push((self.from.start_put(self.target, at, bytes, None), None));
                }
            }
            6 if cluster.uses_rdma => {
                let (at, expected) = self.flags.constant();
                self.operations.push((self.from.start_get(self.target, at, vec![0; expected.len()]), Some(expected)));
            }
            _ if cluster.uses_rdma => {}
            // A get may read its bytes after later puts, so those wait for it.
            4 if self.from.fence(self.target, Duration::ZERO).is_ok() => {
                let bytes = payload(number, len);
                self.model[offset..][..len].copy_from_slice(&bytes);
                self.puts.push(number);
                self.operations.push((self.from.start_put(self.target, at, bytes, Some(number)), None));
            }
            5 => {
                let expected = self.model[offset..][..len].to_vec();
                self.operations.push((self.from.start_get(self.target, at, vec![0; len]), Some(expected)));
            }
            _ => {
                let one = 1_u64.to_ne_bytes();
                let add = Atomic::new(AtomicOp::Sum, Datatype::U64, &one);
                let request = self.from.start_atomic(self.target, self.region.start(), add, vec![0; COUNTER]);
                self.operations.push((request, Some(self.additions.to_ne_bytes().into())));
                self.additions += 1;
                self.model[..COUNTER].copy_from_slice(&self.additions.to_ne_bytes());
            }
        }
    }

    fn receive(&mut self, cluster: &Cluster) {
        let selector = Selector::tagged(TAG).from(peer(self.to, self.from));
        self.receives.push(self.to.start_recv(selector, vec![0; cluster.longest]));
    }

    /// The target's program runs.
    fn look(&mut self) {
        self.to.progress();
        self.flags.consume();
    }

    fn check(mut self, cluster: &Cluster) {
        let [is_source_alive, is_target_alive] = self.ranks.map(|rank| cluster.is_alive(rank));
        let succeeded = |result: Result<(), Error>| match result {
            Err(Error::Peer(_)) if !(is_source_alive && is_target_alive) => false,
            other => other.map(|()| true).unwrap(),
        };
        for (number, mut receive) in self.receives.into_iter().enumerate().filter(|_| is_target_alive) {
            if number >= self.lengths.len() && receive.cancel() {
                continue;
            }
            assert!(receive.test(), "receive {number} never ended");
            let (result, buffer) = receive.wait();
            if succeeded(result.clone().map(drop)) {
                let status = result.unwrap();
                assert_eq!(status.label.data, Some(number as u64));
                assert!(buffer[..status.len] == payload(number as u64, self.lengths[number]));
            }
        }
        for (number, (mut request, expected)) in self.operations.into_iter().enumerate().filter(|_| is_source_alive) {
            assert!(request.test(), "operation {number} never ended");
            let (result, buffer) = request.wait();
            assert!(!succeeded(result) || expected.is_none_or(|bytes| bytes == buffer), "operation {number}");
        }
        if is_source_alive && is_target_alive {
            let notices = std::iter::from_fn(|| self.region.next_notice(Duration::ZERO));
            assert_eq!(notices.map(|notice| notice.data).collect::<Vec<_>>(), self.puts);
            assert!(self.region.close() == self.model);
            self.flags.consume();
            assert!(self.flags.slots.iter().all(|slot| slot.was_seen), "a put never landed");
        } else {
            // Closing it would wait for a rank that makes no more passes.
            std::mem::forget(self.region);
        }
        // Closing it would wait for its grant, which takes passes of the other rank.
        std::mem::forget(self.flags.region);
    }
}

/// Starts a sum at every rank, and gives what each element must come to.
fn start_sum<'e>(groups: &mut [Group<'e>], count: usize, term: u64) -> Vec<(GroupRequest<'e, Vec<u64>>, u64)> {
    let sum = Operator::new(Reduction::Sum).unwrap();
    let start =
        |group: &mut Group<'e>| (group.start(Collective::Allreduce(&sum), vec![term; count]), term * RANKS as u64);
    groups.iter_mut().map(start).collect()
}

/// Each rank's last send completes, and then all close at once while the faults go on. The message must still arrive.
fn close_among_faults(cluster: &Cluster, random: &mut Rng) {
    let [sender, receiver, _] = &cluster.endpoints;
    let mut receive = receiver.start_recv(TAG + 1, vec![0; 1]);
    drop(sender.start_send(peer(sender, receiver), TAG + 1, vec![1], Completion::Buffered));
    let mut has_closed = [false; RANKS];
    for step in 0.. {
        for (rank, endpoint) in cluster.endpoints.iter().enumerate() {
            let (domain, id) = endpoint.raw_parts();
            let may_close = rank != 1 || receive.test();
            if !has_closed[rank] && may_close && domain.with(|access| access.drain(id)) {
                // Its sockets close too, as if its process had ended.
                has_closed[rank] = true;
                cluster.network.kill_node(rank);
            }
        }
        if has_closed == [true; RANKS] {
            break;
        }
        cluster.rough_step(random);
        assert!(step < 100_000, "only {has_closed:?} closed");
    }
    assert_eq!(receive.wait().1, [1]);
}

/// Gives how many frames were sent again.
fn run(seed: u64, has_death: bool) -> u64 {
    eprintln!("seed {seed}");
    let random = &mut Rng::with_seed(seed);
    let cluster = Cluster::new(random);
    let all = &cluster.endpoints;
    let ranks = (0..RANKS).flat_map(|from| (0..RANKS).map(move |to| [from, to])).filter(|[from, to]| from != to);
    let mut pairs: Vec<_> = ranks.map(|ranks| Pair::new(&cluster, ranks)).collect();
    let group_at = |at| Endpoint::group(at, &all.each_ref().map(|other| peer(at, other)), 0).unwrap();
    let mut groups = all.each_ref().map(group_at);
    let mut sums = Vec::new();

    let death_at = has_death.then(|| random.usize(..400));
    for step in 0..400 {
        let pair = random.choice(&mut pairs).unwrap();
        match random.u32(..100) {
            _ if death_at == Some(step) => cluster.kill(RANKS - 1),
            0..15 if cluster.is_alive(pair.ranks[0]) => pair.act(&cluster, random),
            15 if !has_death => sums.extend(start_sum(&mut groups, cluster.len(random) / 8, step as u64)),
            16..30 if cluster.is_alive(pair.ranks[1]) => pair.look(),
            _ => drop(cluster.rough_step(random)),
        }
    }
    for pair in pairs.iter_mut().filter(|pair| cluster.is_alive(pair.ranks[1])) {
        while pair.receives.len() < pair.lengths.len() {
            pair.receive(&cluster);
        }
    }
    cluster.settle(random);

    let resent = pairs.iter().map(|pair| pair.from.peer_info(pair.target).unwrap().resent_frames).sum();
    pairs.into_iter().for_each(|pair| pair.check(&cluster));
    for (mut request, expected) in sums {
        assert!(request.test(), "a sum never ended");
        let (result, output) = request.wait();
        assert!(result.is_ok() && output.iter().all(|sum| *sum == expected), "{result:?}");
    }
    drop(groups);
    if !has_death {
        close_among_faults(&cluster, random);
        let failures = std::iter::from_fn(|| all[1].next_failure(Duration::ZERO));
        failures.for_each(|failure| assert_ne!(failure.kind, FailureKind::MessagesLost, "{failure}"));
    }
    resent
}

fn run_seeds(has_death: bool) {
    let first = variable("TEST_SEED", 0);
    let seeds = (first..first + variable("TEST_SEEDS", 150)).chain(RARE_SEEDS);
    let resent: u64 = seeds.map(|seed| run(seed as u64, has_death)).sum();
    assert!(resent > 0);
}

fn faults_lose_and_repeat_nothing(_: LinkKind) {
    run_seeds(false);
}

fn a_death_among_faults_fails_only_what_needs_the_dead(_: LinkKind) {
    run_seeds(true);
}
