//! MPI windows and Fortran coarrays.

use std::path::Path;

use crate::job::{Cluster, DEADLINE_SECONDS, assert_carried_by, lines_of};
use test_support::{SOURCE, succeed, within};

/// Only Hawser's one-sided operations can pass the check in which the target makes no call.
fn windows(link: &str, ranks: usize) {
    let Some(cluster) = Cluster::one_host() else { return };
    let outcome = succeed(cluster.job(ranks).env("HAWSER_LINKS", link).arg(cluster.compile("tests/mpi/one_sided.c")));
    assert_eq!(lines_of(0, &outcome.stdout).last(), Some(&"all passed"), "{outcome:?}");
    assert_carried_by(link, ranks, &outcome);
}

#[test]
fn windows_work_on_shm() {
    windows("shm", 3);
}

#[test]
fn windows_work_on_tcp() {
    windows("tcp", 3);
}

/// Within one host, Open MPI would map the coarrays into both images.
#[test]
fn the_coarray_example_runs_between_hosts() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let (source, program) = (Path::new(SOURCE).join("examples/coarrays.f90"), cluster.tree.scratch().join("coarrays"));
    succeed(within(DEADLINE_SECONDS, "caf.openmpi").arg(source).arg("-o").arg(&program));
    let outcome = succeed(cluster.job(2).arg(program));
    assert_eq!(lines_of(0, &outcome.stdout), ["the answer is correct on 2 images"], "{outcome:?}");
    assert_carried_by("tcp", 2, &outcome);
}
