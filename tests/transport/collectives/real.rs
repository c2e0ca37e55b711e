//! Blocking calls against the model, with a thread for each member.

use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use hawser_transport::{Collective, Endpoint, Error, Group, LinkKind, Operator, Parts, Reduction};

use super::model::{Case, Matrix, Part, Sample, forms};
use super::{group_of, on_threads};
use crate::harness::{Footprint, allocator, open, open_with};

test_on!([shm, tcp, verbs_scm]: blocking_calls_equal_the_model);
test_on!([shm]:
    two_levels_equal_the_model,
    members_that_cannot_pass_a_segment_use_messages,
    long_blocks_arrive_where_the_kernel_will_not_copy_them,
    a_root_runs_further_ahead_than_its_segment_holds,
    a_short_call_allocates_nothing_and_a_dropped_group_frees_everything,
    a_bad_argument_is_refused_and_leaves_the_group_usable,
);

pub fn run<T: Sample>(group: &mut Group<'_>, case: &Case<T>) {
    let Part { input, mut output, expected, ranges, received } = case.part(group.rank());
    let collective = case.collective(&ranges, &received);
    let result = match input {
        Some(input) => group.run(collective, (&input[..], &mut output[..])),
        None => group.run(collective, &mut output[..]),
    };
    result.unwrap_or_else(|error| panic!("{error}, in {:?}", case.form));
    case.check(group.rank(), &output, &expected);
}

/// Checks every form with each count of a whole buffer, and returns the bytes that each member wrote to a segment.
fn check(endpoints: &[Endpoint], roots: &[usize], counts: &[usize]) -> Vec<u64> {
    let size = endpoints.len();
    let forms_of = |(seed, &count): (usize, &usize)| {
        forms(size, roots, |kind| if kind.has_parts() { count.div_ceil(size) } else { count }, seed)
    };
    let cases: Vec<_> = counts
        .iter()
        .enumerate()
        .flat_map(forms_of)
        .map(|form| (Case::<u64>::new(form), Case::<Matrix>::new(form)))
        .collect();
    let arrivals = AtomicUsize::new(0);
    on_threads(endpoints, |group| {
        for (numbers, matrices) in &cases {
            run(group, numbers);
            if matrices.form.kind.reduces() {
                run(group, matrices);
            }
        }
        for barriers in 1..=100 {
            arrivals.fetch_add(1, SeqCst);
            group.barrier().unwrap();
            assert!(arrivals.load(SeqCst) >= barriers * size);
        }
        group.shared_bytes()
    })
}

fn blocking_calls_equal_the_model(link: LinkKind) {
    let endpoints = |size| Vec::from_iter((0..size).map(|_| open(link)));
    if link != LinkKind::Shm {
        return assert_eq!(check(&endpoints(3), &[1], &[3, 30_001]), [0; 3]);
    }
    // The longest count goes round a segment's slots.
    for (size, longest) in [(1, 5000), (2, 300_007), (3, 150_001), (4, 20_001), (7, 20_001), (16, 9001), (33, 1001)] {
        let roots = if size < 8 { Vec::from_iter(0..size) } else { vec![0, size - 1] };
        let endpoints = endpoints(size);
        let shared = check(&endpoints, &roots, &[0, 1, 7, 8, 67]);
        assert!(size == 1 || !shared.contains(&0), "{shared:?}");
        check(&endpoints, &[size / 2], &[longest]);
    }
}

#[test]
#[ignore = "takes minutes"]
fn blocking_calls_equal_the_model_for_1_to_33_members_and_every_root() {
    for size in 1..=33 {
        let endpoints = Vec::from_iter((0..size).map(|_| open(LinkKind::Shm)));
        check(&endpoints, &Vec::from_iter(0..size), &[0, 1, 7, 67, 2051]);
        check(&endpoints, &[size / 2], &[300_007]);
    }
}

/// A member without shm is a host by itself.
fn two_levels_equal_the_model(_: LinkKind) {
    for layout in ["ssst", "tsst", "stss", "tstst"] {
        let open = |link| if link == 's' { open_with(&[LinkKind::Shm, LinkKind::Tcp]) } else { open(LinkKind::Tcp) };
        let endpoints = Vec::from_iter(layout.chars().map(open));
        let shared = check(&endpoints, &Vec::from_iter(0..layout.len()), &[0, 5, 9001]);
        assert!(layout.chars().zip(&shared).all(|(link, bytes)| (link == 's') == (*bytes > 0)), "{layout}: {shared:?}");

        let sums =
            on_threads(&endpoints.iter().map(|_| open('s')).take(3).chain([open('t')]).collect::<Vec<_>>(), |group| {
                let sum = u64::operator();
                let requests = [Collective::Reduce { root: 2, operator: &sum }, Collective::Allreduce(&sum)]
                    .map(|collective| group.start(collective, (vec![group.rank() as u64], vec![0])));
                requests.map(|request| request.wait().1.1[0])
            });
        assert_eq!(sums, [[0, 6], [0, 6], [6, 6], [0, 6]]);
    }
}

fn members_that_cannot_pass_a_segment_use_messages(_: LinkKind) {
    let endpoints = [(); 3].map(|()| open_with(&[LinkKind::Tcp, LinkKind::Shm]));
    assert_eq!(check(&endpoints, &[1], &[5]), [0; 3]);
}

fn long_blocks_arrive_where_the_kernel_will_not_copy_them(link: LinkKind) {
    for call in [libc::SYS_process_vm_writev, libc::SYS_process_vm_readv] {
        test_support::forbid(&[call]);
        for size in [2, 3] {
            let endpoints = Vec::from_iter((0..size).map(|_| open(link)));
            let forms = forms(size, &[1], |_| 10_001, 1).into_iter().filter(|form| !form.kind.reduces());
            // Each has a segment of its own, since one refusal ends the offers in a segment.
            for case in forms.map(Case::<u64>::new) {
                on_threads(&endpoints, |group| run(group, &case));
            }
        }
    }
}

fn a_root_runs_further_ahead_than_its_segment_holds(link: LinkKind) {
    let root_is_done = Barrier::new(3);
    on_threads(&[(); 3].map(|()| open(link)), |group| {
        let is_root = group.rank() == 0;
        group.barrier().unwrap();
        if !is_root {
            root_is_done.wait();
        }
        for call in 0..400u64 {
            let mut values = vec![if is_root { call } else { 0 }; [1, 40][call as usize % 2]];
            group.run(Collective::Broadcast { root: 0 }, &mut values[..]).unwrap();
            assert!(values.iter().all(|value| *value == call), "{call}: {values:?}");
        }
        if is_root {
            root_is_done.wait();
        }
        group.barrier().unwrap();
    });
}

fn a_short_call_allocates_nothing_and_a_dropped_group_frees_everything(link: LinkKind) {
    let endpoints = [open(link), open(link)];
    let sum = Operator::<f64>::new(Reduction::Sum).unwrap();
    let use_a_group = || {
        on_threads(&endpoints, |group| {
            [(); 10].map(|()| {
                let before = allocator::calls();
                for _ in 0..200 {
                    group.barrier().unwrap();
                    group.run(Collective::Allreduce(&sum), &mut [1.0; 3][..]).unwrap();
                    group.run(Collective::Broadcast { root: 1 }, &mut [1u8; 1000][..]).unwrap();
                }
                allocator::calls() - before
            })
        })
    };
    let allocations = use_a_group()[0];
    // The first call sets the segment up, and a helper thread may allocate at any time.
    assert!(allocations.iter().filter(|&&count| count == 0).count() >= 5, "{allocations:?}");

    let before = Footprint::now();
    let unused = group_of(&endpoints[0], &endpoints, 1);
    assert_eq!(Footprint::now(), before);
    drop((unused, use_a_group()));
    assert_eq!(Footprint::now(), before);
}

fn a_bad_argument_is_refused_and_leaves_the_group_usable(link: LinkKind) {
    assert!(Operator::<f64>::new(Reduction::BitAnd).is_err());
    on_threads(&[open(link), open(link)], |group| {
        let (sum, input, mut output) = (u64::operator(), [0; 4], [0; 3]);
        let (outside, short) = (Parts::Varied(&[0..1, 2..4]), Parts::Varied(&[0..1, 1..2]));
        let wrong = [
            Collective::Allreduce(&sum),
            Collective::Broadcast { root: 0 },
            Collective::Reduce { root: 2, operator: &sum },
            Collective::Allgather(Parts::Equal),
            Collective::Allgather(outside),
            Collective::Allgather(short),
            Collective::Alltoall { sent: Parts::Equal, received: short },
        ];
        for collective in wrong.into_iter().skip(group.rank()) {
            let result = group.run(collective, (&input[..], &mut output[..]));
            assert!(matches!(result, Err(Error::InvalidArgument(_))), "{collective:?} gave {result:?}");
        }
        group.barrier().unwrap();
    });
}
