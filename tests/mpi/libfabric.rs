//! `hawser run --libfabric`: Open MPI over the provider, with its own collectives and windows.

use std::path::Path;

use test_support::{Outcome, SOURCE, finish, succeed, within};

use crate::job::{Cluster, DEADLINE_SECONDS, assert_carried_by, compile, lines_of};

const CONFORMANCE: &str = "tests/mpi/conformance.c";
/// Only Hawser's one-sided operations can pass its check in which the target makes no call.
const WINDOWS: &str = "tests/mpi/one_sided.c";

#[track_caller]
fn assert_all_passed(link: &str, ranks: usize, outcome: &Outcome) {
    assert_eq!(lines_of(0, &outcome.stdout).last(), Some(&"all passed"), "{outcome:?}");
    assert_carried_by(link, ranks, outcome);
}

fn passes(link: &str, ranks: usize, source: &str, checks: &[&str]) {
    let Some(cluster) = Cluster::one_host() else { return };
    let outcome = succeed(cluster.libfabric_job(ranks).env("HAWSER_LINKS", link).arg(compile(source)).args(checks));
    assert_all_passed(link, ranks, &outcome);
}

#[test]
fn four_ranks_conform_on_shm() {
    passes("shm", 4, CONFORMANCE, &[]);
}

#[test]
fn two_hosts_conform_on_tcp() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    assert_all_passed("tcp", 2, &succeed(cluster.libfabric_job(2).arg(compile(CONFORMANCE))));
}

#[test]
fn threads_converse_at_once() {
    passes("shm", 2, CONFORMANCE, &["threads"]);
    passes("tcp", 2, CONFORMANCE, &["threads"]);
}

#[test]
fn windows_work_on_shm() {
    passes("shm", 3, WINDOWS, &[]);
}

#[test]
fn windows_work_on_tcp() {
    passes("tcp", 3, WINDOWS, &[]);
}

/// Within one host, Open MPI would map the coarrays into both images.
#[test]
fn the_coarray_example_runs_between_hosts() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let (source, program) = (Path::new(SOURCE).join("examples/coarrays.f90"), cluster.tree.scratch().join("coarrays"));
    succeed(within(DEADLINE_SECONDS, "caf.openmpi").arg(source).arg("-o").arg(&program));
    let outcome = succeed(cluster.libfabric_job(2).arg(program));
    assert_eq!(lines_of(0, &outcome.stdout), ["the answer is correct on 2 images"], "{outcome:?}");
    assert_carried_by("tcp", 2, &outcome);
}

#[test]
fn a_job_whose_ranks_cannot_find_the_provider_fails() {
    let Some(cluster) = Cluster::one_host() else { return };
    let outcome = finish(cluster.libfabric_job(2).args(["-x", "FI_PROVIDER_PATH=/"]).arg(compile("examples/halo.c")));
    assert!(!outcome.status.success() && !outcome.stdout.contains("answer"), "{outcome:?}");
    assert!(outcome.stderr.contains("PML cm cannot be selected"), "{outcome:?}");
}

/// Open MPI is left to choose among libfabric's providers, and says which it takes.
#[test]
fn without_the_flag_an_mpi_picks_the_provider_that_it_would_without_hawser() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let mpi = crate::library::Mpi::OpenMpi4;
    let choices = [cluster.run_without_hawser(mpi, 2), cluster.run(mpi, 2)].map(|mut job| {
        job.args(["--mca", "pml", "cm", "--mca", "mtl", "ofi", "--mca", "opal_common_ofi_verbose", "1"]);
        job.args(["--mca", "mtl_ofi_provider_exclude", "shm"]);
        let outcome = succeed(job.arg(crate::cases::program(mpi)).arg("plain"));
        let choice = outcome.stderr.lines().find_map(|line| Some(line.split_once("mtl:ofi:prov: ")?.1.to_owned()));
        choice.unwrap_or_else(|| panic!("{outcome:?}"))
    });
    assert_eq!(choices[0], choices[1]);
}
