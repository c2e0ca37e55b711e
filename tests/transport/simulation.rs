//! All-to-all traffic on a hostile network, over many seeds.

use std::time::Duration;

use fastrand::Rng;
use hawser_transport::sim::{Faults, Network};
use hawser_transport::{Completion, Endpoint, Error, FailureKind, Label, LinkKind, Request, Selector, Status};

use crate::harness::{World, payload, peer};

test_on!([sim]: every_message_arrives_once_and_in_order, dto_errors_lose_nothing_silently_and_repeat_nothing);

const RANKS: usize = 4;
const SEEDS: u64 = 150;
const MAX_LEN: usize = 1 << 18;

/// The traffic from one rank to another. A message's immediate data is its place in `sends`.
struct Stream<'e> {
    from: &'e Endpoint,
    to: &'e Endpoint,
    sends: Vec<(usize, Completion, Request<'e, ()>)>,
    receives: Vec<Request<'e, Status>>,
}

impl Stream<'_> {
    fn send(&mut self, random: &mut Rng) {
        let (number, len) = (self.sends.len() as u64, random.usize(..MAX_LEN) >> random.u32(..18));
        let completion = random.choice([Completion::Buffered, Completion::Delivered, Completion::Matched]).unwrap();
        let label = Label::tagged(7).with_data(number);
        let request = self.from.start_send(peer(self.from, self.to), label, payload(number, len), completion);
        self.sends.push((len, completion, request));
    }

    fn receive(&mut self) {
        let selector = Selector::tagged(7).from(peer(self.to, self.from));
        self.receives.push(self.to.start_recv(selector, vec![0; MAX_LEN]));
    }

    /// Waits for everything, and returns how many operations failed.
    fn check(mut self, world: &World<RANKS>) -> usize {
        let mut failures = 0;
        let mut received = Vec::new();
        for (result, buffer) in self.receives.drain(..).map(finished_or_cancelled) {
            match result {
                Ok(status) => {
                    let number = status.label.data.unwrap();
                    assert!(buffer[..status.len] == payload(number, self.sends[number as usize].0));
                    received.push(number as usize);
                }
                Err(Error::Canceled) => {}
                Err(Error::Peer(_)) => failures += 1,
                Err(error) => panic!("{error}"),
            }
        }
        assert!(received.is_sorted_by(|earlier, later| earlier < later), "repeated or reordered: {received:?}");

        let mut lost = false;
        for (number, (_, completion, mut send)) in self.sends.drain(..).enumerate() {
            assert!(send.test(), "send {number} never ended");
            let (sent, arrived) = (send.wait().0.is_ok(), received.contains(&number));
            lost |= sent && !arrived;
            assert!(!sent || arrived || completion == Completion::Buffered, "message {number} was confirmed, yet lost");
            failures += usize::from(!sent);
        }
        if lost {
            let probe = self.from.start_send(peer(self.from, self.to), 8, vec![], Completion::Delivered);
            let result = world.wait(probe);
            let noticed = matches!(&result, Err(Error::Peer(failure)) if failure.kind == FailureKind::MessagesLost);
            assert!(noticed, "a message was lost, yet a later send gave {result:?}");
            failures += 1;
        }
        failures
    }
}

fn finished_or_cancelled(mut receive: Request<'_, Status>) -> (Result<Status, Error>, Vec<u8>) {
    assert!(receive.cancel() || receive.test(), "a matched receive never ended");
    receive.wait()
}

/// Returns how many operations failed, and how many streams are open at the end.
fn exchange(seed: u64, has_errors: bool) -> (usize, usize) {
    eprintln!("seed {seed}");
    let mut random = Rng::with_seed(seed);
    let faults = Faults {
        max_delay: Duration::from_micros(random.u64(..2000)),
        short_writes: random.bool(),
        connect_failure_rate: random.choice([0.0, 0.2]).unwrap(),
    };
    let network = Network::new(seed, faults);
    let world = World::<RANKS>::simulated(&network);
    let all = &world.endpoints;
    let pairs = all.iter().flat_map(|from| all.iter().map(move |to| (from, to)));
    let mut streams: Vec<_> = pairs.map(|(from, to)| Stream { from, to, sends: vec![], receives: vec![] }).collect();

    streams.iter_mut().for_each(|stream| stream.send(&mut random));
    for _ in 0..600 {
        let stream = random.choice(&mut streams).unwrap();
        match random.u32(..100) {
            0..20 => stream.send(&mut random),
            20..35 => stream.receive(),
            35..60 => drop(stream.to.progress()),
            60..62 if has_errors => drop(stream.from.provoke_dto_error(peer(stream.from, stream.to))),
            62 if has_errors => drop(network.reset_random_connection()),
            _ => drop(world.step()),
        }
    }
    while world.step() {}
    // Every message has now arrived or failed, so those that no receive has met are early.
    for stream in &mut streams {
        while stream
            .to
            .peek(Selector::tagged(7).from(peer(stream.to, stream.from)), Duration::ZERO)
            .is_ok_and(|m| m.is_some())
        {
            stream.receive();
        }
    }
    while world.step() {}
    (streams.into_iter().map(|stream| stream.check(&world)).sum(), network.open_streams())
}

fn every_message_arrives_once_and_in_order(_: LinkKind) {
    for seed in 0..SEEDS {
        assert_eq!(exchange(seed, false), (0, RANKS * (RANKS - 1)));
    }
}

fn dto_errors_lose_nothing_silently_and_repeat_nothing(_: LinkKind) {
    let failures: usize = (0..SEEDS).map(|seed| exchange(seed, true).0).sum();
    assert!(failures > 0);
}
