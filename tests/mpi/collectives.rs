//! MPI's collectives. The job's own report tells who carried each call.

use std::path::PathBuf;
use std::process::Command;

use test_support::{SOURCE, succeed};

use crate::job::{Cluster, lines_of};
use crate::library::Mpi;
use crate::report::Report;

const COLLECTIVES: usize = 22;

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

fn conformance_with_requests(mpi: Mpi, options: &[&str]) {
    let Some(cluster) = Cluster::one_host() else { return };
    let header = format!("-include{SOURCE}/tests/mpi/collective_forms.h");
    let program = mpi.compile("tests/mpi/collectives.c", &[&[header.as_str()], options].concat());
    let report = passed(cluster.run(mpi, 3).arg(program));
    assert_eq!(report.rows.len(), COLLECTIVES, "{report:?}");
    report.assert_all_collectives_carried(&["shm"]);
}

#[test]
fn immediate_calls_conform() {
    conformance_with_requests(Mpi::OpenMpi4, &[]);
}

#[test]
fn persistent_calls_conform() {
    conformance_with_requests(Mpi::Mpich4, &["-DPERSISTENT"]);
}

fn cases(cluster: Option<Cluster>, mpi: Mpi, ranks: usize, allowed: &str) {
    let Some(cluster) = cluster else { return };
    let program = mpi.compile("tests/mpi/collective_cases.c", &[]);
    let report = passed(cluster.run(mpi, ranks).env("HAWSER_LINKS", allowed).arg(program).arg("all"));
    for name in ["Exscan", "Iallreduce", "Neighbor_alltoallw", "Scatterv"] {
        let [calls, carried, _] = report.rows[name];
        assert_eq!(carried, calls, "{name}");
    }
}

#[test]
fn what_real_programs_do_works_on_shm() {
    for mpi in Mpi::chosen() {
        // MPICH never yields its core, so it takes long to make communicators with more ranks than cores.
        cases(Cluster::one_host(), mpi, if mpi.is_open_mpi() { 3 } else { 2 }, "shm");
    }
}

#[test]
fn what_real_programs_do_works_across_hosts() {
    cases(Cluster::three_hosts(), Mpi::OpenMpi4, 5, "shm,tcp");
}

#[test]
fn many_communicators_fit_in_a_limited_address_space() {
    let Some(cluster) = Cluster::one_host() else { return };
    let program = Mpi::OpenMpi4.compile("tests/mpi/collective_cases.c", &[]);
    let mut job = cluster.job(2);
    job.env("COMMUNICATORS", "10000")
        .args(["prlimit", "--as=2048000000"])
        .arg(program)
        .arg("communicators_cost_nothing");
    passed(&mut job).assert_all_collectives_carried(&["shm"]);
}

#[test]
fn datatypes_move_the_bytes_that_the_mpi_packs() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        let report = passed(cluster.run(mpi, 2).arg(mpi.compile("tests/mpi/datatypes.c", &[])).arg("300"));
        report.assert_all_collectives_carried(&["shm"]);
        assert_eq!(report.messages, 2 * report.rows["Bcast"][0]);
    }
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
