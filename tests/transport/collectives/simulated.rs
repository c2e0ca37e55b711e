//! The algorithms over messages against the model, on a simulated network.

use std::cell::Cell;
use std::time::Duration;

use dapl_core::IaAddress;
use hawser_transport::sim::{Faults, Network};
use hawser_transport::{Collective, Endpoint, Error, Group, GroupRequest, LinkKind, Parts, Selector};

use super::group_of;
use super::model::{Case, Form, Kind, Matrix, Part, Sample, forms};

test_on!([sim]:
    short_calls_equal_the_model_for_1_to_33_members_and_every_root,
    long_calls_equal_the_model,
    nobody_leaves_a_barrier_before_all_have_come,
    calls_and_groups_overlap_and_leave_receives_alone,
    a_root_cannot_run_far_ahead,
);

pub struct Cluster {
    pub network: Network,
    pub endpoints: Vec<Endpoint>,
    dead: Cell<Option<usize>>,
}

impl Cluster {
    pub fn new(size: usize, seed: u64) -> Self {
        let network = Network::new(
            seed,
            Faults { max_delay: Duration::from_micros(50), short_writes: seed % 4 == 3, ..Faults::default() },
        );
        Self {
            endpoints: (0..size).map(|_| Endpoint::simulated(&network).unwrap()).collect(),
            network,
            dead: Cell::new(None),
        }
    }

    pub fn kill(&self, member: usize) {
        let address = self.endpoints[member].address().to_bytes();
        self.network.kill(&IaAddress::from_bytes(&address[address.len() - IaAddress::LEN..]).unwrap());
        self.dead.set(Some(member));
    }

    pub fn groups(&self, id: u64) -> Vec<Group<'_>> {
        self.endpoints.iter().map(|endpoint| group_of(endpoint, &self.endpoints, id)).collect()
    }

    /// False once the network has come to rest.
    pub fn step(&self) -> bool {
        let living = self.endpoints.iter().enumerate().filter(|(member, _)| Some(*member) != self.dead.get());
        living.fold(false, |busy, (_, endpoint)| endpoint.progress() | busy)
            || self.network.advance_through(Duration::from_micros(50))
    }

    #[track_caller]
    pub fn wait<B: Send>(&self, mut request: GroupRequest<'_, B>) -> (Result<(), Error>, B) {
        while !request.test() {
            assert!(self.step() || request.test(), "the network came to rest first");
        }
        request.wait()
    }

    /// Starts a form at every member, and returns what checks the results.
    fn start<'c, T: Sample>(&'c self, groups: &mut [Group<'c>], form: Form) -> impl FnOnce() + use<'c, T> {
        let case = Case::<T>::new(form);
        let start = |group: &mut Group<'c>| {
            let Part { input, output, expected, ranges, received } = case.part(group.rank());
            let collective = case.collective(&ranges, &received);
            let request = match input {
                Some(input) => Ok(group.start(collective, (input, output))),
                None => Err(group.start(collective, output)),
            };
            (request, expected)
        };
        let requests: Vec<_> = groups.iter_mut().map(start).collect();
        move || {
            for (rank, (request, expected)) in requests.into_iter().enumerate() {
                let apart = |request| {
                    let (result, (_, output)) = self.wait(request);
                    (result, output)
                };
                let (result, output) = request.map_or_else(|in_place| self.wait(in_place), apart);
                result.unwrap_or_else(|error| panic!("{error}, at member {rank} in {form:?}"));
                case.check(rank, &output, &expected);
            }
        }
    }

    fn check<'c>(&'c self, groups: &mut [Group<'c>], forms: Vec<Form>) {
        for form in forms {
            self.start::<u64>(groups, form)();
            if form.kind.reduces() {
                self.start::<Matrix>(groups, form)();
            }
        }
    }
}

fn short_calls_equal_the_model_for_1_to_33_members_and_every_root(_: LinkKind) {
    for size in 1..=33 {
        let cluster = Cluster::new(size, size as u64);
        let (groups, roots) = (&mut cluster.groups(0), Vec::from_iter(0..size));
        for (seed, count) in [0, 3].into_iter().enumerate() {
            cluster.check(groups, forms(size, &roots, |_| count, size + seed));
        }
    }
}

/// Counts on both sides of each change of algorithm.
fn check_long_calls(size: usize, roots: &[usize]) {
    let cluster = Cluster::new(size, 0);
    let groups = &mut cluster.groups(0);
    for (seed, (part, whole)) in [(67, 2051), (4099, 4099 * size)].into_iter().enumerate() {
        cluster.check(groups, forms(size, roots, |kind| if kind.has_parts() { part } else { whole }, seed));
    }
}

fn long_calls_equal_the_model(_: LinkKind) {
    for size in [1, 2, 3, 4, 7, 10] {
        check_long_calls(size, &[size / 2]);
    }
    // Longer than any link sends eagerly.
    let cluster = Cluster::new(3, 0);
    cluster.check(&mut cluster.groups(0), forms(3, &[1], |_| 70_001, 0));
}

#[test]
#[ignore = "takes minutes"]
fn long_calls_equal_the_model_for_1_to_33_members_and_every_root() {
    (1..=33).for_each(|size| check_long_calls(size, &Vec::from_iter(0..size)));
}

#[test]
#[ignore = "takes a minute"]
fn short_calls_equal_the_model_for_1538_members() {
    const SIZE: usize = 1538;
    let cluster = Cluster::new(SIZE, 0);
    let groups = &mut cluster.groups(0);
    let barriers: Vec<_> = groups.iter_mut().map(barrier).collect();
    barriers.into_iter().for_each(|request| cluster.wait(request).0.unwrap());
    // A varied all-to-all would connect every pair, so it has a sparse form of its own.
    let mut forms = forms(SIZE, &[0, 1000, SIZE - 1], |kind| if kind.has_parts() { 1 } else { 3 }, 0);
    forms.retain(|form| !(form.kind == Kind::Alltoall && form.varied));
    cluster.check(groups, forms);

    let only = |member: usize| Vec::from_iter((0..SIZE).map(|other| 0..usize::from(other == member % SIZE)));
    let mut requests = Vec::new();
    for (rank, group) in groups.iter_mut().enumerate() {
        let (sent, received) = (Parts::Varied(&only(rank + 5)), Parts::Varied(&only(rank + SIZE - 5)));
        requests.push(group.start(Collective::Alltoall { sent, received }, (vec![rank], vec![0])));
    }
    for (rank, request) in requests.into_iter().enumerate() {
        let (result, (_, output)) = cluster.wait(request);
        assert_eq!((result.unwrap(), output[0]), ((), (rank + SIZE - 5) % SIZE));
    }
}

pub fn barrier<'e>(group: &mut Group<'e>) -> GroupRequest<'e, Vec<u8>> {
    group.start(Collective::Barrier, Vec::new())
}

fn nobody_leaves_a_barrier_before_all_have_come(_: LinkKind) {
    for size in 1..=33 {
        let cluster = Cluster::new(size, 0);
        let mut groups = cluster.groups(0);
        let mut late = groups.remove(size * 5 / 7);
        let mut requests: Vec<_> = groups.iter_mut().map(barrier).collect();
        while cluster.step() {}
        assert!(!requests.iter_mut().any(GroupRequest::test), "{size} members");
        requests.push(barrier(&mut late));
        requests.into_iter().for_each(|request| cluster.wait(request).0.unwrap());
    }
}

fn calls_and_groups_overlap_and_leave_receives_alone(_: LinkKind) {
    let cluster = Cluster::new(6, 3);
    let all = &cluster.endpoints;
    let selectors = [Selector::untagged(), Selector::tagged(0).ignoring(u64::MAX)];
    let mut receives: Vec<_> =
        all.iter().flat_map(|at| selectors.map(|selector| at.start_recv(selector, vec![0; 64]))).collect();

    let subset = [4, 0, 3].map(|rank| &all[rank]);
    let of_subset = |at: &'_ Endpoint| subset.map(|other| at.insert(other.address()).unwrap());
    let mut groups =
        [cluster.groups(0), cluster.groups(1), subset.map(|at| at.group(&of_subset(at), 0).unwrap()).into()];
    assert!(matches!(all[0].group(groups[0][0].members(), 1), Err(Error::InvalidArgument(_))), "the id is in use");
    assert!(matches!(all[1].group(&of_subset(&all[1]), 2), Err(Error::InvalidArgument(_))), "it is no member");

    let mut checks = Vec::new();
    for (seed, group) in groups.iter_mut().enumerate() {
        for form in forms(group.len(), &[2], |_| 9000, seed) {
            checks.push(cluster.start::<u64>(group, form));
        }
    }
    drop(groups);
    checks.into_iter().rev().for_each(|check| check());
    assert!(!receives.iter_mut().any(|receive| receive.test()));
}

fn a_root_cannot_run_far_ahead(_: LinkKind) {
    const CALLS: usize = 200;
    let cluster = Cluster::new(2, 0);
    let [root, late] = &mut cluster.groups(0)[..] else { unreachable!() };
    let mut started = 0;
    let stuck = loop {
        let mut request = root.start(Collective::Broadcast { root: 0 }, vec![started as u8; 1 << 15]);
        started += 1;
        while cluster.step() {}
        assert!(started < CALLS, "megabytes wait at a member that has not begun");
        if !request.test() {
            break request;
        }
    };
    for call in 0..started {
        let (result, bytes) = cluster.wait(late.start(Collective::Broadcast { root: 0 }, vec![0; 1 << 15]));
        assert!(result.is_ok() && bytes == [call as u8; 1 << 15]);
    }
    cluster.wait(stuck).0.unwrap();
}
