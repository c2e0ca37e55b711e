//! Non-blocking calls in a host's segment, with a thread for each member.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use hawser_transport::{Collective, Endpoint, Error, Group, LinkKind, MemberFailureKind, Parts};
use rustix::time::{ClockId, clock_gettime};

use super::failure::assert_blames;
use super::model::{Case, Form, Kind, Part, Sample, forms};
use super::on_threads;
use super::real::run;
use crate::harness::{open, open_with};

test_on!([shm]:
    calls_under_way_at_once_equal_the_model,
    a_member_starts_more_calls_than_its_segment_holds,
    many_members_exchange_more_blocks_than_they_have_buffers,
    an_unfinished_call_holds_up_no_other,
    a_member_that_waits_long_sleeps,
    a_member_that_leaves_fails_the_call,
    a_deadline_ends_the_call_everywhere,
);

/// Starts a member's part, and returns what waits for it and checks it.
fn start<'e, 'c>(group: &mut Group<'e>, case: &'c Case<u64>) -> impl FnOnce() + use<'e, 'c> {
    let (rank, Part { input, output, expected, ranges, received }) = (group.rank(), case.part(group.rank()));
    let collective = case.collective(&ranges, &received);
    let request = match input {
        Some(input) => Ok(group.start(collective, (input, output))),
        None => Err(group.start(collective, output)),
    };
    move || {
        let (result, output) = match request.map(|apart| apart.wait()) {
            Ok((result, (_, output))) => (result, output),
            Err(in_place) => in_place.wait(),
        };
        result.unwrap_or_else(|error| panic!("{error}, at member {rank} in {:?}", case.form));
        case.check(rank, &output, &expected);
    }
}

/// Every form, with each count of a whole buffer.
fn cases(size: usize, counts: &[usize]) -> Vec<Case<u64>> {
    let forms_of = |(seed, &count): (usize, &usize)| {
        forms(size, &[size / 2], |kind| if kind.has_parts() { count.div_ceil(size) } else { count }, seed)
    };
    counts.iter().enumerate().flat_map(forms_of).map(Case::new).collect()
}

/// A member without shm is a host by itself.
fn calls_under_way_at_once_equal_the_model(_: LinkKind) {
    for (layout, longest) in [("ss", 40_001), ("sss", 40_001), ("sstst", 3001), (&"s".repeat(18), 301)] {
        let open = |link| if link == 's' { open_with(&[LinkKind::Shm, LinkKind::Tcp]) } else { open(LinkKind::Tcp) };
        let cases = cases(layout.len(), &[0, 1, 67, longest]);
        let shared = on_threads(&Vec::from_iter(layout.chars().map(open)), |group| {
            group.barrier().unwrap();
            let checks: Vec<_> = cases.iter().map(|case| start(group, case)).collect();
            checks.into_iter().rev().for_each(|check| check());
            group.shared_bytes()
        });
        assert!(layout.chars().zip(&shared).all(|(link, bytes)| (link == 's') == (*bytes > 0)), "{layout}: {shared:?}");
    }
}

/// On a crowded host each of these blocks takes a whole buffer.
fn many_members_exchange_more_blocks_than_they_have_buffers(link: LinkKind) {
    const MEMBERS: usize = 64;
    const BLOCK: usize = 3 << 10;
    let ranges: Vec<_> = (0..MEMBERS).map(|member| member * BLOCK..(member + 1) * BLOCK).collect();
    let exchange = || Collective::Alltoall { sent: Parts::Varied(&ranges), received: Parts::Varied(&ranges) };
    on_threads(&Vec::from_iter((0..MEMBERS).map(|_| open(link))), |group| {
        group.barrier().unwrap();
        let input = vec![group.rank() as u8; MEMBERS * BLOCK];
        let (result, (_, output)) = group.start(exchange(), (input, vec![u8::MAX; MEMBERS * BLOCK])).wait();
        result.unwrap();
        assert!(output.iter().enumerate().all(|(index, byte)| usize::from(*byte) == index / BLOCK));
    });
}

/// The first member's broadcasts take all its buffers, and their readers begin them only after some blocking calls.
fn a_member_starts_more_calls_than_its_segment_holds(link: LinkKind) {
    let form = |kind, count, seed| Case::new(Form { kind, size: 3, count, root: 0, varied: false, seed });
    let broadcasts: Vec<_> =
        (0..200).map(|seed| form(Kind::Broadcast, if seed < 40 { 1024 } else { 1 }, seed)).collect();
    let others = cases(3, &[20_001]);
    let endpoints = &[(); 3].map(|()| open(link));
    on_threads(endpoints, |group| {
        group.barrier().unwrap();
        let is_root = group.rank() == 0;
        let broadcast = |group: &mut Group<'_>| {
            let checks: Vec<_> = broadcasts.iter().map(|case| start(group, case)).collect();
            checks.into_iter().for_each(|check| check());
        };
        if is_root {
            broadcast(group);
        }
        others.iter().for_each(|case| run(group, case));
        if !is_root {
            broadcast(group);
        }
    });
}

fn an_unfinished_call_holds_up_no_other(link: LinkKind) {
    let sum = u64::operator();
    on_threads(&[open(link), open(link)], |group| {
        group.barrier().unwrap();
        let early = (group.rank() == 0).then(|| group.start(Collective::Allreduce(&sum), vec![1]));
        for round in 0..300 {
            let mut total = [round];
            group.run(Collective::Allreduce(&sum), &mut total[..]).unwrap();
            assert_eq!(total, [2 * round]);
        }
        let (result, total) = early.unwrap_or_else(|| group.start(Collective::Allreduce(&sum), vec![1])).wait();
        assert_eq!((result.unwrap(), total), ((), vec![2]));
    });
}

fn a_member_that_waits_long_sleeps(link: LinkKind) {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    on_threads(&[open(link), open(link)], |group| {
        group.barrier().unwrap();
        let (start, used) = (Instant::now(), cpu_time());
        if group.rank() == 1 {
            thread::sleep(Duration::from_millis(500));
        }
        group.start(Collective::Barrier, Vec::<u8>::new()).wait().0.unwrap();
        assert!((cpu_time() - used) * 10 < start.elapsed(), "{:?} of {:?}", cpu_time() - used, start.elapsed());
    });
}

fn a_member_that_leaves_fails_the_call(link: LinkKind) {
    for (kind, count) in [(Kind::Allreduce, 1), (Kind::Allreduce, 30_000), (Kind::Alltoall, 30_000)] {
        let case = Case::<u64>::new(Form { kind, size: 3, count, root: 0, varied: false, seed: 0 });
        let endpoints = [(); 3].map(|()| open(link));
        let addresses = endpoints.each_ref().map(|endpoint| endpoint.address().clone());
        let have_started = Barrier::new(3);
        let member = |endpoint: Endpoint| {
            let members = addresses.each_ref().map(|address| endpoint.insert(address).unwrap());
            let mut group = endpoint.group(&members, 0).unwrap();
            group.barrier().unwrap();
            let values = vec![1; 3 * count];
            let request = (group.rank() != 1).then(|| group.start(case.collective(&[], &[]), (values.clone(), values)));
            have_started.wait();
            if let Some(request) = request {
                assert_blames(&group, request.wait().0, 1, MemberFailureKind::Lost);
            }
        };
        thread::scope(|scope| endpoints.into_iter().for_each(|endpoint| _ = scope.spawn(|| member(endpoint))));
    }
}

fn a_deadline_ends_the_call_everywhere(link: LinkKind) {
    let (sum, have_ended) = (u64::operator(), Barrier::new(3));
    on_threads(&[(); 3].map(|()| open(link)), |group| {
        group.barrier().unwrap();
        group.set_timeout((group.rank() == 0).then_some(Duration::from_millis(50)));
        let result = (group.rank() < 2).then(|| group.start(Collective::Allreduce(&sum), vec![1]).wait().0);
        have_ended.wait();
        match result {
            Some(result) if group.rank() == 0 => assert!(matches!(result, Err(Error::TimedOut)), "{result:?}"),
            Some(result) => assert_blames(group, result, 0, MemberFailureKind::TimedOut),
            None => {}
        }
    });
}
