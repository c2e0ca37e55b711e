//! The random mix of MPI's point-to-point calls in `mix/`. `TEST_SEED` replays or varies it, and `TEST_SCALE`
//! multiplies its rounds.

use std::process::Command;

use test_support::{succeed, variable};

use crate::job::Cluster;
use crate::library::Mpi;
use crate::report::Report;

fn add_program(job: &mut Command, mpi: Mpi, rounds: usize, start: &str) {
    // Jobs that differ in anything get different seeds, so that a few short ones cover much.
    let description = format!("{mpi:?} {rounds} {start}");
    let seed =
        description.bytes().fold(variable("TEST_SEED", 0), |seed, byte| seed.wrapping_mul(31) ^ usize::from(byte));
    let rounds = rounds * variable("TEST_SCALE", 1);
    job.arg(mpi.compile("tests/mpi/mix", &[])).args([&seed.to_string(), &rounds.to_string(), start]);
}

/// Hawser must have carried every message that the program counted, over just these `links`.
#[track_caller]
pub fn assert_passes(mut job: Command, mpi: Mpi, rounds: usize, start: &str, links: &[&str]) {
    add_program(&mut job, mpi, rounds, start);
    let (report, outcome) = Report::of_job(&mut job);
    let sends = outcome.stdout.split_once("passed, with at least ").and_then(|(_, rest)| rest.split(' ').next());
    let sends: u64 = sends.and_then(|sends| sends.parse().ok()).unwrap_or_else(|| panic!("{job:?}: {outcome:?}"));
    assert!(sends > 0 && report.messages >= sends && report.links == links, "{job:?}: {sends} sends, {report:?}");
}

fn mix(link: &str, ranks: usize, rounds: usize, start: &str) {
    let Some(cluster) = Cluster::one_host() else { return };
    // Open MPI 4 has no sessions.
    for mpi in Mpi::chosen().into_iter().filter(|&mpi| start != "sessions" || mpi != Mpi::OpenMpi4) {
        let mut job = cluster.run(mpi, ranks);
        job.env("HAWSER_LINKS", link);
        assert_passes(job, mpi, rounds, start, &[link]);
    }
}

#[test]
fn two_ranks_on_shm() {
    mix("shm", 2, 100, "single");
}

#[test]
fn three_ranks_on_tcp() {
    mix("tcp", 3, 25, "single");
}

#[test]
fn threads_at_once_on_shm() {
    mix("shm", 3, 10, "multiple");
}

#[test]
fn threads_at_once_on_tcp() {
    mix("tcp", 2, 15, "multiple");
}

#[test]
fn threads_in_turn() {
    mix("shm", 2, 30, "serialized");
}

#[test]
fn only_sessions() {
    mix("shm", 2, 30, "sessions");
}

/// Otherwise a failure above might be the program's own fault.
#[test]
fn the_mpi_alone_passes() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        let mut job = cluster.run_without_hawser(mpi, 2);
        add_program(&mut job, mpi, 10, "single");
        assert!(succeed(&mut job).stdout.contains("passed"));
    }
}
