//! Whole programs that know nothing of these tests.

use std::fs;

use test_support::succeed;

use crate::job::{Cluster, compile};
use crate::library::Mpi;
use crate::report::Report;

fn hpc_challenge(link: &str) {
    let Some(cluster) = Cluster::one_host() else { return };
    let directory = cluster.tree.scratch();
    fs::write(directory.join("hpccinf.txt"), include_str!("hpccinf.txt")).unwrap();
    let (report, _) = Report::of_job(cluster.run(Mpi::OpenMpi4, 4).env("HAWSER_LINKS", link).arg("hpcc"));
    assert!(report.messages > 0 && report.links == [link], "{report:?}");
    assert!(["Allreduce", "Alltoall", "Bcast"].iter().all(|&name| report.rows[name][1] > 0), "{report:?}");

    let results = fs::read_to_string(directory.join("hpccoutf.txt")).expect("hpcc writes its results");
    for line in ["Success=1", "HPL_N=600", "MPIRandomAccess_Errors=0", "MPIRandomAccess_LCG_Errors=0"] {
        assert!(results.lines().any(|found| found == line), "no {line} in:\n{results}");
    }
    assert!(results.contains("End of HPC Challenge tests.") && !results.contains("FAILED"), "{results}");
}

#[test]
fn hpc_challenge_succeeds_on_shm() {
    hpc_challenge("shm");
}

#[test]
fn hpc_challenge_succeeds_on_tcp() {
    hpc_challenge("tcp");
}

#[test]
fn by_default_the_demo_runs_on_shared_memory() {
    let Some(cluster) = Cluster::one_host() else { return };
    let mut job = cluster.run(Mpi::OpenMpi4, 3);
    let (report, outcome) = Report::of_job(job.arg(compile("examples/halo.c")).args(["50", "500"]));
    assert!(outcome.stdout.contains("the answer is correct"), "{outcome:?}");
    assert!(report.messages == 3 * 2 * 500 && report.links == ["shm"], "{report:?}");
}

#[test]
fn a_healthy_job_prints_nothing_of_hawsers() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        let outcome = succeed(cluster.run(mpi, 2).arg(mpi.compile("examples/halo.c", &[])).args(["8", "9"]));
        assert_eq!(outcome.stderr, "", "{mpi:?}");
    }
}
