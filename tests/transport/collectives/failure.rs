//! Members that die, stop, come late or disagree.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use hawser_transport::{Collective, Endpoint, Error, Group, LinkKind, MemberFailureKind, Operator, Parts, Reduction};
use rustix::time::{ClockId, clock_gettime};

use super::model::Sample;
use super::on_threads;
use super::simulated::{Cluster, barrier};
use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, open, tags};

test_on!([sim]: every_survivor_learns_who_died, a_deadline_ends_the_call_everywhere);
test_on!([shm, tcp]:
    survivors_of_a_killed_member_name_it_and_form_a_new_group,
    a_deadline_holds_against_a_stopped_member,
    calls_that_differ_fail,
    a_member_that_waits_long_sleeps,
    a_member_may_leave_as_soon_as_its_part_is_done,
);

#[track_caller]
pub fn assert_blames(group: &Group<'_>, result: Result<(), Error>, member: usize, kind: MemberFailureKind) {
    let Err(Error::Member(failure)) = result else { panic!("member {} got {result:?}", group.rank()) };
    assert_eq!((failure.member, failure.peer, failure.kind), (member, group.members()[member], kind), "{failure}");
    assert!(failure.to_string().starts_with(&format!("member {member} of the group")), "{failure}");
}

fn every_survivor_learns_who_died(_: LinkKind) {
    let sum = u64::operator();
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..=33);
        let (victim, count) = (random.usize(..size), random.choice([1, 1, 1, 70_000 / size]).unwrap() * size);
        let cluster = Cluster::new(size, seed);
        let mut groups = cluster.groups(0);
        let collectives =
            [Collective::Allreduce(&sum), Collective::Broadcast { root: 0 }, Collective::Allgather(Parts::Equal)];
        let collective = collectives[seed as usize % 3];
        let first: Vec<_> = groups.iter_mut().map(|group| group.start(collective, vec![1; count])).collect();
        (0..random.usize(..60)).for_each(|_| _ = cluster.step());
        cluster.kill(victim);

        let mut survivors: Vec<_> = groups.into_iter().zip(first).filter(|(group, _)| group.rank() != victim).collect();
        let second: Vec<_> = survivors.iter_mut().map(|(group, _)| barrier(group)).collect();
        let mut regrouped = Vec::new();
        for ((group, first), second) in survivors.into_iter().zip(second) {
            match cluster.wait(first) {
                (Ok(()), values) => assert!(values == vec![if seed % 3 == 0 { size as u64 } else { 1 }; count]),
                (result, _) => assert_blames(&group, result, victim, MemberFailureKind::Lost),
            }
            assert_blames(&group, cluster.wait(second).0, victim, MemberFailureKind::Lost);
            regrouped.push(group.without(victim).unwrap().start(Collective::Allreduce(&sum), vec![1]));
        }
        for (result, total) in regrouped.into_iter().map(|request| cluster.wait(request)) {
            assert_eq!((result.unwrap(), total[0]), ((), size as u64 - 1), "seed {seed}");
        }
    }
}

fn a_deadline_ends_the_call_everywhere(_: LinkKind) {
    const TIMEOUT: Duration = Duration::from_millis(300);
    let (cluster, sum) = (Cluster::new(9, 0), u64::operator());
    let mut groups = cluster.groups(0);
    let mut late = groups.pop().unwrap();
    groups[0].set_timeout(Some(TIMEOUT));
    // Long enough to be offered, so that the late member's endpoint must turn an offer down.
    let requests: Vec<_> =
        groups.iter_mut().map(|group| group.start(Collective::Allreduce(&sum), vec![1; 700_000])).collect();
    for (group, request) in groups.iter().zip(requests) {
        match cluster.wait(request).0 {
            result if group.rank() == 0 => assert!(matches!(result, Err(Error::TimedOut)), "{result:?}"),
            result => assert_blames(group, result, 0, MemberFailureKind::TimedOut),
        }
    }
    assert!((TIMEOUT..2 * TIMEOUT).contains(&cluster.network.now()));
    let result = cluster.wait(barrier(&mut late)).0;
    assert_blames(&late, result, 0, MemberFailureKind::TimedOut);
}

/// Sums `len` bytes among some threads and a remote member in the middle, until `upset` makes that fail.
fn upset_a_member(
    link: LinkKind,
    len: usize,
    timeout: Option<Duration>,
    upset: fn(&mut Remote),
    then: impl Fn(Group<'_>, Error) + Sync,
) {
    let endpoints = [(); 4].map(|()| open(link));
    let mut remote = Remote::spawn(&endpoints[0], link, Role::Member, len);
    let mut addresses: Vec<_> = endpoints.iter().map(|endpoint| endpoint.address().clone()).collect();
    addresses.insert(REMOTE, remote.address.clone());
    endpoints[0]
        .send(remote.peer, tags::DATA, &Vec::from_iter(addresses.iter().flat_map(|address| address.to_bytes())))
        .unwrap();

    let (sum, under_way) = (Operator::new(Reduction::Sum).unwrap(), Barrier::new(addresses.len()));
    let member = |endpoint: &Endpoint| {
        let members: Vec<_> = addresses.iter().map(|address| endpoint.insert(address).unwrap()).collect();
        let mut group = endpoint.group(&members, 0).unwrap();
        let add_up = |group: &mut Group<'_>| {
            let mut bytes = vec![1u8; len];
            group.run(Collective::Allreduce(&sum), &mut bytes[..]).map(|()| assert!(bytes == vec![5; len]))
        };
        add_up(&mut group).unwrap();
        under_way.wait();
        group.set_timeout(timeout);
        let error = std::iter::repeat_with(|| add_up(&mut group)).find_map(Result::err).unwrap();
        assert!(group.barrier().is_err());
        then(group, error);
    };
    thread::scope(|scope| {
        endpoints.iter().for_each(|endpoint| _ = scope.spawn(|| member(endpoint)));
        under_way.wait();
        upset(&mut remote);
    });
    remote.kill();
}

/// The remote member's rank.
const REMOTE: usize = 2;

fn survivors_of_a_killed_member_name_it_and_form_a_new_group(link: LinkKind) {
    for len in [8, 3 * LONG] {
        upset_a_member(link, len, None, Remote::kill, |group, error| {
            assert_blames(&group, Err(error), REMOTE, MemberFailureKind::Lost);
            let mut total = [1];
            group.without(REMOTE).unwrap().run(Collective::Allreduce(&u64::operator()), &mut total[..]).unwrap();
            assert_eq!(total, [4]);
        });
    }
}

fn a_deadline_holds_against_a_stopped_member(link: LinkKind) {
    let gave_up =
        |error: &Error| matches!(error, Error::Member(failure) if failure.kind == MemberFailureKind::TimedOut);
    let check = |_: Group<'_>, error| assert!(matches!(error, Error::TimedOut) || gave_up(&error), "{error}");
    upset_a_member(link, 3 * LONG, Some(Duration::from_millis(300)), |remote| remote.stop(), check);
}

fn calls_that_differ_fail(link: LinkKind) {
    on_threads(&[open(link), open(link)], |group| {
        let result = group.run(Collective::Allreduce(&u64::operator()), &mut vec![0; 1 + group.rank()][..]);
        assert!(
            matches!(&result, Err(Error::Member(failure)) if failure.kind == MemberFailureKind::Mismatch),
            "{result:?}"
        );
    });
}

fn a_member_that_waits_long_sleeps(link: LinkKind) {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    on_threads(&[(); 5].map(|()| open(link)), |group| {
        group.barrier().unwrap();
        let (start, used) = (Instant::now(), cpu_time());
        if group.rank() == 3 {
            thread::sleep(Duration::from_millis(500));
        }
        group.barrier().unwrap();
        assert!((cpu_time() - used) * 20 < start.elapsed(), "{:?} of {:?}", cpu_time() - used, start.elapsed());
    });
}

fn a_member_may_leave_as_soon_as_its_part_is_done(link: LinkKind) {
    let endpoints = [(); 3].map(|()| open(link));
    let addresses = endpoints.each_ref().map(|endpoint| endpoint.address().clone());
    let root_has_left = Barrier::new(3);
    let member = |endpoint: Endpoint| {
        let mut group =
            endpoint.group(&addresses.each_ref().map(|address| endpoint.insert(address).unwrap()), 0).unwrap();
        group.barrier().unwrap();
        let (is_root, mut value) = (group.rank() == 0, [group.rank() + 7]);
        if !is_root {
            root_has_left.wait();
        }
        group.run(Collective::Broadcast { root: 0 }, &mut value[..]).unwrap();
        assert_eq!(value, [7]);
        if is_root {
            drop(group);
            endpoint.close().unwrap();
            root_has_left.wait();
        }
    };
    thread::scope(|scope| endpoints.into_iter().for_each(|endpoint| _ = scope.spawn(|| member(endpoint))));
}
