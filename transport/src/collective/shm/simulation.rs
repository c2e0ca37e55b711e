//! The real algorithms on a host of 128 cores, all polled by one thread. The segment's own counters tell who read what.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use dapl_core::engine::SharedSegment;

use super::awaited::Watch;
use super::driver::{Driver, Pending};
use super::exchange::Counts;
use super::name::{Name, Series};
use super::segment::CELLS;
use super::stage::Stage;
use super::{Attachment, Geometry, Host, Segment};
use crate::collective::caller::Runner;
use crate::collective::membership::{Agreement, Fault, Hosts, Membership};
use crate::collective::memory::Scratch;
use crate::collective::topology::Domains;
use crate::collective::{Blocks, Collective, Operands, Schedule};
use crate::reduce::{Operator, Reduction};
use crate::types::{Datatype, EndpointId, Error, Peer, PeerIndex};

const CORES: usize = 128;

/// No post is spilled here, and no member fails.
struct NoMessages;

impl Runner for NoMessages {
    fn start(&self, _: &Arc<Membership>, _: u64, _: Schedule) -> Result<usize, Error> {
        panic!("a post was spilled")
    }

    fn take_result(&self, _: usize) -> Option<Result<(), Error>> {
        None
    }

    fn probe(&self, _: &Membership, _: u32, _: u64) -> Option<usize> {
        None
    }

    fn check_member(&self, _: &Membership, _: u32) -> Result<(), String> {
        Ok(())
    }

    fn fail_group(&self, _: &Membership, _: Fault, cause: Option<&str>) {
        panic!("the group failed: {cause:?}")
    }
}

/// Two NUMA nodes, whose caches each serve so many cores. Ranks fill one node first, or alternate between the two.
fn placement(cores_per_cache: usize, alternates: bool) -> Vec<Domains> {
    let core_of = |rank: usize| if alternates { rank % 2 * CORES / 2 + rank / 2 } else { rank };
    let domains = |core: usize| Domains { node: (2 * core / CORES) as u32, cache: (core / cores_per_cache) as u32 };
    (0..CORES).map(core_of).map(domains).collect()
}

/// A host on which one call has been made.
struct Simulation {
    members: Vec<Attachment>,
    name: Name,
}

impl Simulation {
    /// `call` gives each member's collective, whose buffers are valid.
    fn run<'c>(domains: &[Domains], is_crowded: bool, call: impl FnMut(usize) -> Collective<'c>) -> Self {
        let size = domains.len();
        let geometry = Geometry::new(size, is_crowded);
        let mapping = Arc::new(SharedSegment::create(geometry.len()).unwrap().0);
        let peers: Arc<[Peer]> = (0..size as u32).map(|index| Peer { index: PeerIndex(index), serial: 1 }).collect();
        // SAFETY: the mapping was made with that length.
        let segment = |me| unsafe { Segment::new(Arc::clone(&mapping), geometry, me) };
        let members: Vec<_> =
            (0..size).map(|me| Attachment::new(Host::new(segment(me), &peers, domains[me]))).collect();
        let (endpoint, hosts) = (EndpointId { index: 0, serial: 1 }, Arc::new(Hosts::new(&vec![Some(0); size], 0)));
        let membership = &Arc::new(Membership::from_parts(endpoint, peers, 0, hosts, 0, 0, Agreement::Strict));

        let name = Name::new(membership.name, Series::Blocking(0), 1);
        let mut unfinished = Vec::new();
        for (member, collective) in members.iter().zip((0..size).map(call)) {
            // SAFETY: the test's buffers outlive this function.
            let stage = unsafe { Stage::new(&member.site, name, collective.signature()) };
            let future: Pin<Box<dyn Future<Output = ()>>> =
                Box::pin(async move { stage.run(&collective, Counts::ByCall, &mut Scratch::default()).await });
            unfinished.push((&*member.site, future, Pending::default()));
        }
        while !unfinished.is_empty() {
            let mut has_moved = false;
            unfinished.retain_mut(|(site, future, pending)| {
                let watch = Watch { runner: &NoMessages, membership, site };
                if pending.awaited.as_mut().is_some_and(|awaited| !watch.has_come(awaited)) {
                    return true;
                }
                has_moved = true;
                Driver { watch, pending, has_deadline: false }.poll(future.as_mut()).is_pending()
            });
            assert!(has_moved, "{} members wait for each other", unfinished.len());
        }
        drop(unfinished);
        Self { members, name }
    }

    /// The writer and the index of each post that `reader` has read.
    fn reads_of(&self, reader: usize) -> Vec<(usize, usize)> {
        let segment = &self.members[0].site.host.segment;
        let posts = (0..self.members.len()).flat_map(|writer| [(writer, 0), (writer, 1)]);
        let count = |writer, index| &segment.read_counts(reader, writer)[self.name.label(index).cell % CELLS];
        posts.filter(|&(writer, index)| count(writer, index).load(Relaxed) > 0).collect()
    }

    /// The steps in the longest chain of posts, the posts read in all, the most by one member, and those across nodes.
    fn costs(&self, domains: &[Domains]) -> [usize; 4] {
        // A post on its way up follows those that came up to its writer, and one on its way down all that that read.
        fn steps_before(reads: &[Vec<(usize, usize)>], member: usize, index: usize) -> usize {
            let earlier = reads[member].iter().filter(|read| read.1 <= index);
            earlier.map(|&(writer, index)| 1 + steps_before(reads, writer, index)).max().unwrap_or(0)
        }
        let reads: Vec<_> = (0..domains.len()).map(|reader| self.reads_of(reader)).collect();
        let from_afar = |reader: usize| {
            reads[reader].iter().filter(|(writer, _)| domains[*writer].node != domains[reader].node).count()
        };
        [
            (0..domains.len()).map(|member| steps_before(&reads, member, 1)).max().unwrap(),
            reads.iter().map(Vec::len).sum(),
            reads.iter().map(Vec::len).max().unwrap(),
            (0..domains.len()).map(from_afar).sum(),
        ]
    }
}

/// Sums `inputs` at `root`, or with none at every member. Gives the host, and each member's output.
fn sum<T: Copy + Default>(
    (domains, is_crowded): (&[Domains], bool),
    datatype: Datatype,
    inputs: &[Vec<T>],
    root: Option<usize>,
) -> (Simulation, Vec<Vec<T>>) {
    let mut outputs = vec![vec![T::default(); inputs[0].len()]; domains.len()];
    let simulation = Simulation::run(domains, is_crowded, |me| {
        let operands = Operands {
            input: inputs[me].as_ptr().cast(),
            output: outputs[me].as_mut_ptr().cast(),
            len: size_of_val(&inputs[me][..]),
            operator: Operator::new(Reduction::Sum, datatype).unwrap(),
        };
        root.map_or(Collective::Allreduce(operands), |root| Collective::Reduce { root, operands })
    });
    (simulation, outputs)
}

/// Reading every member's post would take one step, and 16,256 lines of which 8,192 cross between the nodes.
#[test]
fn short_calls_take_few_steps_and_share_few_lines() {
    const EDGES: usize = CORES - 1;
    let ranks = Vec::from_iter((0..CORES as u64).map(|rank| vec![rank]));
    for (cores_per_cache, alternates) in [(8, false), (8, true), (64, false), (64, true)] {
        let domains = &placement(cores_per_cache, alternates);
        assert_eq!(Simulation::run(domains, false, |_| Collective::Barrier).costs(domains), [6, 2 * EDGES, 15, 2]);

        let (simulation, sums) = sum((domains, false), Datatype::U64, &ranks, None);
        assert_eq!(sums, [[(CORES * EDGES / 2) as u64]; CORES]);
        assert_eq!(simulation.costs(domains), [6, 2 * EDGES, 15, 2]);
        assert_eq!(sum((domains, false), Datatype::U64, &ranks, Some(77)).1[77], sums[0]);

        // These go up by rank, so half of the lowest edges cross if the ranks alternate.
        let by_rank = [6, 2 * EDGES, 15, if alternates { 65 } else { 2 }];
        assert_eq!(sum((domains, false), Datatype::F64, &ranks, None).0.costs(domains), by_rank);
        let mut outputs = vec![[0u64; CORES]; CORES];
        let simulation = Simulation::run(domains, false, |me| Collective::Allgather {
            input: ranks[me].as_ptr().cast::<u8>().into(),
            output: outputs[me].as_mut_ptr().cast::<u8>().into(),
            blocks: Blocks::Equal(size_of::<u64>()),
        });
        assert!(outputs.iter().all(|output| output[..] == ranks.concat()));
        assert_eq!(simulation.costs(domains), by_rank);
    }
}

#[test]
fn a_float_sum_has_the_same_bits_wherever_its_members_run() {
    // The counts take each algorithm: direct or a tree, shares, and the ring.
    for (size, counts) in [(CORES, &[3][..]), (19, &[3, 5001]), (5, &[3, 1001, 25_001])] {
        for &count in counts {
            // Magnitudes differ so widely that any other order of sums would show.
            let value = |seed: usize| (seed as f32).sin() * (1 << (seed * 7 % 24)) as f32;
            let inputs = Vec::from_iter((0..size).map(|me| Vec::from_iter((0..count).map(|at| value(me + at * size)))));
            let bits = |domains: Vec<Domains>, is_crowded| {
                let outputs = sum((&domains[..size], is_crowded), Datatype::F32, &inputs, None).1;
                assert!(outputs.iter().all(|output| *output == outputs[0]));
                outputs[0].clone()
            };
            let first = bits(placement(8, false), false);
            let exact: f64 = inputs.iter().map(|input| f64::from(input[count - 1])).sum();
            assert!((f64::from(first[count - 1]) - exact).abs() < 100.0, "{size} members, {count} elements");
            assert!(first == bits(placement(4, true), false), "{size} members, {count} elements");
            assert!(first == bits(vec![Domains::ANYWHERE; size], true), "{size} members, {count} elements");
        }
    }
}
