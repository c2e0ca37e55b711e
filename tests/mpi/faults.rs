//! Jobs whose network fails. `TEST_SCALE=20` gives the full size: 1,000 resets, and 20 s with no network.

use std::path::Path;
use std::process::Command;

use test_support::{SOURCE, succeed, variable};

use crate::job::Cluster;
use crate::library::Mpi;

const PROGRAM: &str = "tests/mpi/endure.c";

/// A job of `endure.c`, which the script `fault` starts and troubles.
fn endure(cluster: &Cluster, mpi: Mpi, ranks: usize, fault: &[&str]) -> Command {
    let mut job = cluster.isolated();
    job.arg(Path::new(SOURCE).join("tests/mpi").join(fault[0])).args(&fault[1..]);
    job.arg(cluster.tree.hawser()).args(["run", "--"]);
    cluster.add_launcher(&mut job, mpi, ranks);
    job
}

#[track_caller]
fn assert_passes(job: &mut Command) -> String {
    let outcome = succeed(job);
    assert!(outcome.stdout.contains("passed"), "{outcome:?}");
    print!("{}", outcome.stdout);
    outcome.stderr
}

#[test]
fn a_job_survives_resets_at_random_moments() {
    let Some(cluster) = Cluster::one_host() else { return };
    let resets = 50 * variable("TEST_SCALE", 1);
    for mpi in Mpi::chosen() {
        let mut job = endure(&cluster, mpi, 3, &["resets", &resets.to_string()]);
        job.arg(mpi.compile(PROGRAM, &[])).env("HAWSER_LINKS", "tcp").env("HAWSER_LOG", "info");
        let log = assert_passes(&mut job);
        // Both sides log a break, but a reset may also hit a handshake.
        assert!(log.matches("reconnecting to").count() >= resets, "{log}");
    }
}

#[test]
fn a_job_survives_the_loss_of_either_of_two_networks() {
    let (Some(cluster), mpi) = (Cluster::two_hosts(), Mpi::OpenMpi4) else { return };
    let mut job = endure(&cluster, mpi, 4, &["outages", "either"]);
    job.arg(mpi.compile(PROGRAM, &[])).envs([("HAWSER_INTERFACE", "A, b"), ("HAWSER_LOG", "info")]);
    let log = assert_passes(&mut job);
    assert!(log.contains("its path has gone silent"), "{log}");
    // At most: a fails, a returns, b fails.
    assert!(log.matches("on the way to the host of rank").count() <= 3, "{log}");
}

#[test]
fn a_job_survives_the_loss_of_its_only_network() {
    let (Some(cluster), mpi) = (Cluster::two_hosts(), Mpi::OpenMpi4) else { return };
    let seconds = variable("TEST_SCALE", 2).to_string();
    let mut job = endure(&cluster, mpi, 4, &["outages", &seconds]);
    assert_eq!(assert_passes(job.arg(mpi.compile(PROGRAM, &[])).env("HAWSER_INTERFACE", "a")), "");
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn on_verbs_a_job_survives_the_loss_of_one_wire_and_of_both_and_goes_back() {
    crate::verbs::alone(|cluster| {
        let mut job = endure(cluster, Mpi::OpenMpi4, 2, &["wires"]);
        job.args(["sh", "-c", r#"HAWSER_DEVICE=a$OMPI_COMM_WORLD_RANK,b$OMPI_COMM_WORLD_RANK exec "$0" "$@""#]);
        job.arg(Mpi::OpenMpi4.compile(PROGRAM, &["-DLONGEST=(1 << 18)"]));
        job.envs([("HAWSER_LINKS", "verbs,tcp"), ("HAWSER_LOG", "info")]);
        let log = assert_passes(&mut job);
        let mut links: Vec<_> =
            log.lines().filter_map(|line| line.split_once("is carried by ")?.1.split(':').next()).collect();
        links.dedup();
        print!("{log}");
        assert!(!log.contains("retry counter exceeded"), "it waited for the card to give up");
        assert_eq!(links, ["verbs", "tcp", "verbs"], "{log}");
    });
}
