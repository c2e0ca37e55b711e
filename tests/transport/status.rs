//! Asking a simulated job what its ranks are doing.

use std::sync::Arc;
use std::time::Duration;

use dapl_core::IaAddress;
use hawser_diagnosis::{Detail, Diagnosis, Snapshot, State};
use hawser_transport::raw::{Buffer, Domain, EndpointId, Envelope, Sink, TagSpace};
use hawser_transport::sim::{Faults, Network};
use hawser_transport::{Address, Error, Peer, PeerFailure, PeerState, Selector, Status};

/// Nothing may complete or fail because the job is asked.
struct Undisturbed;

impl Sink for Undisturbed {
    type Context = ();

    fn cancel_key((): &()) -> u64 {
        0
    }

    fn sent(&mut self, (): (), result: Result<(), Error>) {
        panic!("a send ended: {result:?}");
    }

    fn received(&mut self, (): (), _: Option<&Status>, result: Result<(), Error>, _: bool) {
        assert!(matches!(result, Err(Error::Closed)), "a receive ended: {result:?}");
    }

    fn peer_failed(&mut self, _: EndpointId, failure: &Arc<PeerFailure>) {
        panic!("{failure}");
    }
}

struct Rank {
    domain: Domain<Undisturbed>,
    address: Address,
    peers: Vec<Peer>,
    is_running: bool,
}

struct Job {
    network: Network,
    ranks: Vec<Rank>,
    /// The most connections that surveys have held at one rank.
    most_connections: usize,
}

impl Job {
    /// Each rank has a host of its own, and a receive from anyone with its rank as the tag.
    fn new(size: usize) -> Self {
        let faults = Faults { max_delay: Duration::from_millis(1), short_writes: true, ..Faults::default() };
        let network = Network::new(1, faults);
        let open = |_| {
            let domain = Domain::simulated(&network, Undisturbed);
            let endpoint = domain.with(|access| access.open_endpoint()).unwrap();
            let address = domain.with(|access| access.address(endpoint)).unwrap();
            (domain, endpoint, address)
        };
        let opened: Vec<_> = (0..size).map(open).collect();
        let addresses: Vec<_> = opened.iter().map(|(.., address)| address.clone()).collect();
        let join = |(tag, (domain, endpoint, address)): (u64, (Domain<_>, _, _))| {
            let peers = domain.with(|access| {
                let peers: Vec<_> = addresses.iter().map(|address| access.insert(endpoint, address).unwrap()).collect();
                access.set_job(endpoint, &peers, &[]).unwrap();
                access.receive(endpoint, Selector::tagged(tag), Buffer::empty(), ()).unwrap();
                peers
            });
            Rank { domain, address, peers, is_running: true }
        };
        let ranks = (0..).zip(opened).map(join).collect();
        Self { network, ranks, most_connections: 0 }
    }

    fn host(&self, rank: usize) -> IaAddress {
        IaAddress::from_bytes(&self.ranks[rank].address.to_bytes()[19..]).unwrap()
    }

    /// False once the job has come to rest.
    fn step(&mut self) -> bool {
        for Rank { domain, .. } in self.ranks.iter().filter(|rank| rank.is_running) {
            while domain.progress() {
                self.most_connections = self.most_connections.max(domain.with(|access| access.survey_connections()));
            }
        }
        self.network.advance_through(Duration::from_millis(2))
    }

    /// Calls `meanwhile` before each step. The answer must come within 2 s.
    fn ask(&mut self, asker: usize, mut meanwhile: impl FnMut(&mut Self)) -> Snapshot {
        let (began, survey) =
            (self.network.now(), self.ranks[asker].domain.with(|access| access.survey(Detail::WithoutStacks)));
        loop {
            meanwhile(self);
            self.step();
            if let Some(snapshot) = survey.test() {
                return snapshot;
            }
            assert!(self.network.now() - began < Duration::from_secs(2));
        }
    }

    /// Asking must leave no connection behind, and the pool must have seen none.
    fn assert_nothing_is_left(&mut self) {
        while self.step() {}
        for Rank { domain, peers, .. } in self.ranks.iter().filter(|rank| rank.is_running) {
            domain.with(|access| {
                assert_eq!(access.survey_connections(), 0);
                let used =
                    peers.iter().take(40).filter(|&&peer| access.peer_info(peer).unwrap().state != PeerState::Idle);
                assert!(used.count() <= 1, "only the rank itself counts as connected");
            });
        }
    }
}

/// The ranks that did not answer for themselves.
fn absent(snapshot: &Snapshot) -> Vec<(usize, State)> {
    for rank in snapshot.ranks.iter().filter(|rank| !rank.state.is_absent()) {
        assert_eq!(rank.receives[0].tag, Some(rank.rank.into()));
    }
    let states = snapshot.ranks.iter().map(|rank| rank.state).enumerate();
    states.filter(|(_, state)| state.is_absent()).collect()
}

fn ask_a_job_with_absent_ranks(size: usize) {
    let mut job = Job::new(size);
    assert_eq!(absent(&job.ask(size / 2, |_| ())), []);
    assert!(job.most_connections <= 17, "{}", job.most_connections);
    job.assert_nothing_is_left();
    assert_eq!(job.network.open_streams(), 0);

    // Ranks 1 to 3 each lead a branch once the one before is passed over, and the others lie in different branches.
    let mut expected: Vec<_> =
        [1, 2, 3].into_iter().chain((20..size).step_by(37)).map(|rank| (rank, State::Silent)).collect();
    let first_of_second_branch = 1 + (size - 1).div_ceil(16);
    expected.extend([(first_of_second_branch, State::Dead), (size - 2, State::Unreachable)]);
    expected.sort();
    job.network.kill(&job.host(first_of_second_branch));
    job.network.silence(&job.host(size - 2));
    expected.iter().for_each(|&(rank, _)| job.ranks[rank].is_running = false);

    let snapshot = job.ask(0, |_| ());
    assert_eq!(absent(&snapshot), expected);
    assert!(job.most_connections <= 64, "{}", job.most_connections);
    let text = Diagnosis::of(&snapshot).to_string();
    assert!(text.lines().count() <= 20 && text.lines().all(|line| line.len() <= 160), "{text}");
    job.assert_nothing_is_left();
}

#[test]
fn absent_ranks_hide_no_others_and_disturb_none() {
    ask_a_job_with_absent_ranks(160);
}

#[test]
#[ignore = "takes gigabytes: run it alone, with --release"]
fn no_rank_of_1538_is_connected_to_many() {
    ask_a_job_with_absent_ranks(1538);
}

#[test]
fn a_rank_that_stops_after_it_has_answered_hides_none_of_its_branch() {
    let mut job = Job::new(80);
    let snapshot = job.ask(0, |job| {
        let inner = &mut job.ranks[1];
        inner.is_running &= inner.domain.with(|access| access.survey_connections()) <= 1;
    });
    assert!(!job.ranks[1].is_running);
    assert!(absent(&snapshot).iter().all(|&(rank, _)| rank == 1));
    job.ranks[1].is_running = true;
    job.assert_nothing_is_left();
}

#[test]
fn a_rank_says_whom_it_is_connecting_to_again() {
    let mut job = Job::new(2);
    let Rank { domain, peers, .. } = &job.ranks[0];
    domain.with(|access| access.inject(peers[1], Envelope::in_space(TagSpace::new(1), 0), &Buffer::empty())).unwrap();
    while job.step() {}
    assert!(job.ask(0, |_| ()).ranks[0].cut_off_peers.is_empty());
    while job.step() {}

    job.ranks[1].is_running = false;
    assert!(job.network.reset_random_connection());
    for _ in 0..10 {
        job.step();
    }
    assert_eq!(job.ask(0, |_| ()).ranks[0].cut_off_peers.only(), Some(1));
}
