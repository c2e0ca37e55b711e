//! Processes that are killed at random moments. `TEST_KILLS` gives their number, and `TEST_SEED` the first's seed.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use hawser_transport::limits::CLOSE_TIMEOUT;
use hawser_transport::{
    Atomic, AtomicOp, Collective, Completion, Datatype, Endpoint, Error, LinkKind, Operator, Parts, Peer, Place,
    Reduction, Region, RegionOptions, Selector,
};

use crate::harness::job::{self, Job, Rank};
use crate::harness::{Footprint, LONG, SHORT, allocator, is_verbs, log, open, payload, peer, scaled, variable};

test_on!([shm, tcp, verbs_scm]: survivors_see_no_hang_wrong_byte_or_leftover);

/// An endpoint remembers each peer that it has known, and why that failed. This allows for tables that double.
const RECORD: usize = 2 << 10;
/// For the buffers that grow with the longest burst so far.
const SLACK: usize = 768 << 10;
/// What the two survivors may hold for resending, on the links that can break.
const SPARE_COPIES: usize = 2 * (2 << 20);
const SHIFTS: usize = 251;
const TAG: u64 = 7;
/// The regions of each member: bytes to read and to write again, and a counter for each peer.
const BYTES: Place = Place { key: 1, address: 0 };
const COUNTERS: Place = Place { key: 2, address: 0 };

static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| payload(0, 4099).repeat((LONG + SHIFTS).div_ceil(4099)));

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Connecting,
    Eager,
    Rendezvous,
    OneSided,
    Collective,
    Closing,
}

/// What one victim and its two survivors do.
#[derive(Clone, Copy, Debug)]
struct Plan {
    seed: u64,
    phase: Phase,
    len: usize,
    /// The steps that the victim takes before its time begins to run.
    grace: usize,
    delay: Duration,
    /// For a collective, whether it blocks. For closing, whether a survivor closes too.
    variant: bool,
}

impl Plan {
    const PHASES: [Phase; 6] =
        [Phase::Connecting, Phase::Eager, Phase::Rendezvous, Phase::OneSided, Phase::Collective, Phase::Closing];

    fn new(link: LinkKind, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let phase = Self::PHASES[seed as usize % Self::PHASES.len()];
        let lens = match phase {
            Phase::Eager => &[SHORT, 4000, 16_000][..],
            Phase::Rendezvous => &[LONG],
            _ => &[SHORT, 4000, 100_000, LONG],
        };
        let longest = Duration::from_millis(if is_verbs(link) { 500 } else { 10 });
        let grace = match phase {
            Phase::Connecting => 0,
            Phase::Collective => random.usize(..4),
            _ => random.usize(1..4),
        };
        let (len, delay) = (*random.choice(lens).unwrap(), job::random_delay(&mut random, longest));
        Self { seed, phase, len, grace, delay, variant: (seed / 6).is_multiple_of(2) }
    }
}

/// The bytes of message `n`.
fn bytes(n: usize, len: usize) -> &'static [u8] {
    &PATTERN[n % SHIFTS..][..len]
}

fn expose(endpoint: &Endpoint) -> [Region<'_>; 2] {
    let register = |memory, at: Place| endpoint.register(memory, RegionOptions::default().with_key(at.key)).unwrap();
    [register(PATTERN.clone(), BYTES), register(vec![0; 16], COUNTERS)]
}

/// Sends a few messages to `peer`, and takes as many from it.
fn exchange(endpoint: &Endpoint, peer: Peer, step: usize, len: usize) -> Result<(), Error> {
    let completions = [Completion::Buffered, Completion::Delivered, Completion::Buffered];
    let sends = [0, 1, 2].map(|n| endpoint.start_send(peer, TAG, bytes(3 * step + n, len), completions[n]));
    let mut buffer = vec![0; len];
    let received = (0..3).try_for_each(|n| {
        let status = endpoint.recv(Selector::tagged(TAG).from(peer), &mut buffer)?;
        assert!(buffer[..status.len] == *bytes(3 * step + n, len), "message {n} of step {step}");
        Ok(())
    });
    sends.map(|send| send.wait().0).into_iter().fold(received, Result::and)
}

fn reach(endpoint: &Endpoint, peer: Peer, counter: usize, step: usize, len: usize) -> Result<(), Error> {
    let (at, one) = (BYTES.offset(step % SHIFTS), 1u64.to_ne_bytes());
    let put = endpoint.start_put(peer, at, bytes(step, len), None);
    let get = endpoint.start_get(peer, at, vec![0; len]);
    let add = Atomic::new(AtomicOp::Sum, Datatype::U64, &one);
    let add = endpoint.start_atomic(peer, COUNTERS.offset(8 * counter), add, vec![0; 8]);
    let ((put, _), (get, got), (add, before)) = (put.wait(), get.wait(), add.wait());
    assert!(get.is_err() || got == bytes(step, len), "the get of step {step}");
    assert!(add.is_err() || before == (step as u64).to_ne_bytes(), "the atomic of step {step}");
    put.and(get).and(add)
}

/// Runs collectives until one fails.
fn collaborate(endpoint: &Endpoint, members: &[Peer], plan: Plan, mut each: impl FnMut(usize)) -> Error {
    let mut group = endpoint.group(members, plan.seed).unwrap();
    let (me, xor, len) = (group.rank(), Operator::new(Reduction::BitXor).unwrap(), plan.len.min(LONG / 4));
    let run = |step: usize| {
        each(step);
        let (own, zeros, root) = (bytes(step, len), vec![0; len], step / 3 % 3);
        let (collective, mut buffer, expected) = match step % 3 {
            0 => (Collective::Allreduce(&xor), own.to_vec(), own.to_vec()),
            1 => (Collective::Broadcast { root }, if me == root { own.to_vec() } else { zeros }, own.to_vec()),
            _ => {
                let parts = [0, 1, 2].map(|member| bytes(step + member, len));
                let mine = [0, 1, 2].map(|member| if member == me { parts[me] } else { &zeros });
                (Collective::Allgather(Parts::Equal), mine.concat(), parts.concat())
            }
        };
        let result;
        if plan.variant {
            result = group.run(collective, &mut buffer[..]);
        } else {
            (result, buffer) = group.start(collective, buffer).wait();
        }
        assert!(result.is_err() || buffer == expected, "the collective of step {step}");
        result.err()
    };
    (0..).find_map(run).unwrap()
}

fn be_killed(link: LinkKind, rank: &mut Rank) {
    let (plan, endpoint) = (Plan::new(link, rank.seed), open(link));
    let regions = expose(&endpoint);
    let members = rank.join(&endpoint);
    let doom = |step| {
        if step == plan.grace {
            job::die_after(plan.delay);
        }
    };
    if plan.phase == Phase::Collective {
        panic!("{}", collaborate(&endpoint, &members, plan, doom));
    }
    for step in (0..).take_while(|step| plan.phase != Phase::Closing || *step < plan.grace) {
        doom(step);
        for &peer in &members[1..] {
            match plan.phase {
                Phase::OneSided => reach(&endpoint, peer, 0, step, plan.len).unwrap(),
                _ => exchange(&endpoint, peer, step, plan.len).unwrap(),
            }
        }
    }
    for &peer in &members[1..] {
        drop(endpoint.start_send(peer, TAG, bytes(3 * plan.grace, plan.len.min(4000)), Completion::Buffered));
    }
    drop(regions);
    doom(plan.grace);
    endpoint.close().unwrap();
    job::await_death();
}

/// Plays survivor `me`, 0 or 1, until the victim's death ends that. The victim is the first of `members`.
fn survive(endpoint: &Endpoint, me: usize, members: &[Peer], plan: Plan) {
    let victim = members[0];
    let error = match plan.phase {
        Phase::Collective => collaborate(endpoint, members, plan, drop),
        Phase::OneSided => (0..).find_map(|step| reach(endpoint, victim, me, step, plan.len).err()).unwrap(),
        Phase::Closing => {
            // The victim has taken all, but may die before it has said so.
            let _ = (0..plan.grace).try_for_each(|step| exchange(endpoint, victim, step, plan.len));
            if plan.variant && me == 1 {
                return;
            }
            let mut buffer = vec![0; plan.len];
            let mut receive =
                || endpoint.recv(Selector::tagged(TAG).from(victim), &mut buffer).map(|status| status.len);
            match receive() {
                Ok(len) => {
                    let error = receive().unwrap_err();
                    assert!(buffer[..len] == *bytes(3 * plan.grace, plan.len.min(4000)), "the last message");
                    error
                }
                Err(error) => error,
            }
        }
        _ => (0..).find_map(|step| exchange(endpoint, victim, step, plan.len).err()).unwrap(),
    };
    match &error {
        Error::Peer(failure) if failure.peer == victim => {}
        Error::Member(failure) if failure.peer == victim => {}
        _ => panic!("the victim is not blamed: {error}"),
    }
}

/// What has come whole from a dead peer stays until it is received.
fn clear_out(endpoint: &Endpoint, buffer: &mut [u8]) {
    while endpoint.peek(TAG, Duration::ZERO).unwrap().is_some() {
        if let Ok(status) = endpoint.recv(TAG, buffer) {
            assert!((0..SHIFTS).any(|n| buffer[..status.len] == *bytes(n, status.len)), "a message that was left");
        }
    }
    assert_eq!(endpoint.early_bytes(), 0);
}

fn kill_one(link: LinkKind, [first, second]: &[Endpoint; 2], plan: Plan) {
    let passing = (plan.phase == Phase::Closing && plan.variant).then(|| open(link));
    let survivors = [first, passing.as_ref().unwrap_or(second)];
    let regions = [first, second].map(expose);
    let mut job = Job::start(1, plan.seed, &[]);
    let addresses = survivors.map(|endpoint| endpoint.address().clone());
    let all = [&job.meet(&addresses)[..], &addresses].concat();
    let members = survivors.map(|at| all.iter().map(|address| at.insert(address).unwrap()).collect::<Vec<_>>());
    let members = &members;
    thread::scope(|scope| {
        scope.spawn(|| survive(first, 0, &members[0], plan));
        survive(passing.as_ref().unwrap_or(second), 1, &members[1], plan);
        passing.into_iter().for_each(|endpoint| endpoint.close().unwrap());
    });

    let started = Instant::now();
    for [bytes, _] in regions {
        assert!(bytes.close() == *PATTERN, "a region's bytes");
    }
    assert!(started.elapsed() < CLOSE_TIMEOUT, "closing a region waited for a dead peer");
    assert_eq!(job.wait(), [0]);
}

fn survivors_see_no_hang_wrong_byte_or_leftover(link: LinkKind) {
    job::define(|rank| be_killed(link, rank));
    let mut buffer = PATTERN.clone();
    let survivors @ [a, b] = &[open(link), open(link)];
    let converse = |step| {
        thread::scope(|scope| {
            scope.spawn(|| exchange(a, peer(a, b), step, LONG).unwrap());
            exchange(b, peer(b, a), step, LONG).unwrap();
        })
    };
    converse(0);
    let (connected, memory) = (Footprint::now(), allocator::bytes());

    let (first, count) = (variable("TEST_SEED", 0), variable("TEST_KILLS", scaled(link, 48)));
    let slack = if link == LinkKind::Shm { SLACK } else { SLACK + SPARE_COPIES };
    let mut grown = 0;
    for kill in 1..=count {
        let plan = Plan::new(link, (first + kill - 1) as u64);
        eprintln!("{plan:?}");
        kill_one(link, survivors, plan);
        connected.await_return(survivors.len());
        survivors.iter().for_each(|endpoint| clear_out(endpoint, &mut buffer));
        converse(kill);
        log::clear();
        grown = allocator::bytes().saturating_sub(memory);
        assert!(grown <= slack + 2 * RECORD * kill, "the survivors have grown by {grown} bytes in {kill} kills");
    }
    println!("{count} kills on {link}: the two survivors grew by {grown} bytes, and hold {connected:?}");
}
