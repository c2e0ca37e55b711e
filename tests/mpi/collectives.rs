//! MPI's collectives. The job's own report tells who carried each call.

use std::path::PathBuf;
use std::process::Command;

use test_support::succeed;

use crate::job::{Cluster, lines_of};
use crate::library::Mpi;
use crate::report::Report;

const COLLECTIVES: usize = 17;

#[track_caller]
pub fn passed(job: &mut Command) -> Report {
    let (report, outcome) = Report::of_job(job);
    assert!(outcome.stdout.contains("all passed"), "{outcome:?}");
    report
}

pub fn program(mpi: Mpi) -> PathBuf {
    mpi.compile("tests/mpi/collectives.c", &[])
}

fn conformance(cluster: Option<Cluster>, mpis: &[Mpi], ranks: usize, allowed: &str) {
    let Some(cluster) = cluster else { return };
    for &mpi in mpis {
        let report = passed(cluster.run(mpi, ranks).env("HAWSER_LINKS", allowed).arg(program(mpi)));
        assert_eq!(report.rows.len(), COLLECTIVES, "{report:?}");
        report.assert_all_collectives_carried(&allowed.split(',').collect::<Vec<_>>());
    }
}

#[test]
fn three_ranks_conform_on_shm() {
    conformance(Cluster::one_host(), &Mpi::chosen(), 3, "shm");
}

#[test]
fn two_ranks_conform_on_tcp() {
    conformance(Cluster::one_host(), &[Mpi::OpenMpi4], 2, "tcp");
}

#[test]
fn three_hosts_of_two_ranks_conform() {
    conformance(Cluster::three_hosts(), &[Mpi::OpenMpi4], 6, "shm,tcp");
}

#[test]
fn what_hawser_cannot_carry_goes_to_mpi() {
    let Some(cluster) = Cluster::one_host() else { return };
    passed(cluster.job(3).arg(program(Mpi::OpenMpi4)).arg("declined")).assert_no_collective_carried();
}

#[test]
fn a_collective_in_a_callback_of_a_freed_communicator_harms_no_later_one() {
    let Some(cluster) = Cluster::one_host() else { return };
    passed(cluster.job(3).arg(program(Mpi::OpenMpi4)).arg("callbacks"));
}

#[test]
fn a_dead_member_is_named_to_every_survivors_handler() {
    let Some(cluster) = Cluster::one_host() else { return };
    let mut job = cluster.job(3);
    let outcome =
        succeed(job.args(["--mca", "orte_allowed_exit_without_sync", "1"]).arg(program(Mpi::OpenMpi4)).arg("dying"));
    for rank in 0..2 {
        let said = lines_of(rank, &outcome.stdout).concat();
        assert!(said.starts_with("MPI_Allreduce failed in Hawser: member 2 "), "{outcome:?}");
    }
}

#[test]
fn without_its_collectives_hawser_still_carries_the_messages() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        let mut job = cluster.run_with(&["--no-collectives"], mpi, 2);
        let (report, _) = Report::of_job(job.arg(crate::cases::program(mpi)).arg("plain"));
        report.assert_no_collective_carried();
        assert_eq!(report.messages, crate::cases::PLAIN_MESSAGES);
    }
}
