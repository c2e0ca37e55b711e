//! Where Hawser cannot be sure, the whole job runs on its MPI alone and says why, unless `HAWSER_LINKS` demands Hawser.

use std::process::Command;

use test_support::{SOURCE, finish, succeed, within};

use crate::cases::{PLAIN_MESSAGES, program};
use crate::job::{Cluster, DEADLINE_SECONDS};
use crate::library::Mpi;
use crate::report::Report;

/// A job of two ranks, of which `odd_rank` is started through `env` with `changes`.
fn job(cluster: &Cluster, mpi: Mpi, odd_rank: usize, changes: &[&str]) -> Command {
    let mut job = cluster.run(mpi, 1);
    for rank in 0..2 {
        if rank == 1 {
            job.args([":", "-n", "1"]);
        }
        if rank == odd_rank {
            job.arg("env").args(changes);
        }
        job.arg(program(mpi)).arg("plain");
    }
    job
}

#[track_caller]
fn assert_stands_aside(job: &mut Command, reason: &str) {
    let outcome = succeed(job.env("HAWSER_REPORT", "on"));
    // Open MPI's launcher sometimes warns that it has lost a race with its own child.
    let lines = outcome.stderr.lines().filter(|line| !line.contains("plm:rsh: Warning: setpgid"));
    let [notice] = lines.collect::<Vec<_>>()[..] else { panic!("{job:?}: {outcome:?}") };
    assert!(notice.starts_with("hawser: ") && notice.contains("without Hawser") && notice.contains(reason), "{notice}");
    assert!(outcome.stdout.contains("passed plain"), "{outcome:?}");
}

#[track_caller]
fn assert_demand_fails(job: &mut Command, links: &str, reason: &str) {
    let outcome = finish(job.env("HAWSER_LINKS", links));
    assert!(!outcome.status.success() && !outcome.stdout.contains("passed"), "{outcome:?}");
    assert!(outcome.stderr.contains("HAWSER_LINKS") && outcome.stderr.contains(reason), "{outcome:?}");
}

fn one_rank_lacks_the_library(rank: usize) {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        assert_stands_aside(&mut job(&cluster, mpi, rank, &["-u", "LD_PRELOAD"]), &format!("rank {rank}"));
    }
}

#[test]
fn the_first_rank_lacks_the_library() {
    one_rank_lacks_the_library(0);
}

#[test]
fn another_rank_lacks_the_library() {
    one_rank_lacks_the_library(1);
}

#[test]
fn a_rank_without_the_library_fails_a_job_that_demands_hawser() {
    let Some(cluster) = Cluster::one_host() else { return };
    assert_demand_fails(&mut job(&cluster, Mpi::OpenMpi4, 1, &["-u", "LD_PRELOAD"]), "shm", "rank 1");
}

#[test]
fn the_mpis_fortran_library_is_linked_statically() {
    let Some(cluster) = Cluster::one_host() else { return };
    let static_binding = "-Wl,-u,mpi_win_get_attr_,-Bstatic,-lmpichfort,-Bdynamic";
    // MPICH 4.0 itself gives Fortran the wrong base of an allocated window.
    let options = ["-DMPIF_H", "-DCREATED_ONLY", "-no-pie", static_binding];
    let program = Mpi::Mpich4.compile("tests/mpi/window_attributes.F90", &options);
    let outcome = succeed(cluster.run(Mpi::Mpich4, 2).arg(program));
    assert!(outcome.stderr.contains("without Hawser") && outcome.stderr.contains("Fortran library"), "{outcome:?}");
}

#[test]
fn one_ranks_mpi_takes_gpu_buffers() {
    let Some(cluster) = Cluster::one_host() else { return };
    let gpu = Mpi::OpenMpi4.compile("tests/mpi/profiler.c", &["-shared", "-fPIC", "-DGPU"]);
    let preload = format!("LD_PRELOAD={}:libhawser-mpi.so", gpu.display());
    let job = || job(&cluster, Mpi::OpenMpi4, 1, &[&preload]);
    assert_stands_aside(&mut job(), "GPU");
    assert_demand_fails(&mut job(), "shm", "GPU");

    let (report, _) = Report::of_job(job().env("HAWSER_COLLECTIVES", " Yes"));
    report.assert_all_collectives_carried(&["shm"]);
    assert_eq!(report.messages, PLAIN_MESSAGES);
}

#[test]
fn one_rank_has_a_bad_setting() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        assert_stands_aside(&mut job(&cluster, mpi, 1, &["HAWSER_CONNECT=pigeon"]), "pigeon");
        assert_demand_fails(&mut job(&cluster, mpi, 1, &["HAWSER_LINKS=pigeon"]), "shm", "pigeon");
    }
}

#[test]
fn hawser_cannot_reach_another_host() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let job = || {
        let mut job = cluster.run(Mpi::OpenMpi4, 2);
        job.arg(program(Mpi::OpenMpi4)).arg("plain");
        job
    };
    assert_stands_aside(job().env("HAWSER_INTERFACE", "lo"), "rank");
    assert_demand_fails(&mut job(), "shm", "rank");
}

#[test]
fn the_mpi_has_an_unknown_abi() {
    let Some(cluster) = Cluster::one_host() else { return };
    let [library, program] = ["libodd.so", "odd"].map(|name| cluster.tree.scratch().join(name));
    let source = format!("{SOURCE}/tests/mpi/unknown_abi.c");
    succeed(within(DEADLINE_SECONDS, "cc").args([&source, "-shared", "-fPIC", "-DLIBRARY", "-o"]).arg(&library));
    succeed(within(DEADLINE_SECONDS, "cc").arg(&source).arg(&library).arg("-o").arg(&program));
    let job = || {
        let mut job = cluster.run(Mpi::Mpich4, 2);
        job.arg(&program);
        job
    };
    assert_stands_aside(&mut job(), "ABI");
    assert_demand_fails(&mut job(), "shm", "ABI");
}

#[test]
fn tcp_would_replace_a_fabric_that_hawser_cannot_drive() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let with_fabric = r#"mount -t tmpfs classes /sys/class && mkdir -p /sys/class/cxi/cxi0 && exec "$@""#;
    let job = || {
        let mut job = cluster.run(Mpi::OpenMpi4, 2);
        job.args(["unshare", "--mount", "sh", "-c", with_fabric, "-"]).arg(program(Mpi::OpenMpi4)).arg("plain");
        job
    };
    assert_stands_aside(&mut job(), "cxi0");
    assert_eq!(Report::of_job(job().env("HAWSER_LINKS", "shm,tcp")).0.messages, PLAIN_MESSAGES);
}
