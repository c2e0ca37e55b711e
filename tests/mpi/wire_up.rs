//! Jobs in which every pair of ranks connects.

use std::fs;
use std::process::Command;

use crate::job::{Cluster, compile};
use crate::library::Mpi;
use test_support::succeed;

/// Runs `mesh.c` in `job`. Every rank must finish, warn of nothing, and make one connection to each peer, over `links`.
#[track_caller]
pub fn assert_meshes(cluster: &Cluster, job: &mut Command, arguments: &[&str], links: &[&str]) {
    // Collectives would make connections too.
    job.env("HAWSER_COLLECTIVES", "off");
    // With this much output, Open MPI would cut lines and mix the pieces.
    job.args(["sh", "-c", r#"exec "$0" "$@" >"$OMPI_COMM_WORLD_RANK.log" 2>&1"#]);
    succeed(job.arg(compile("tests/mpi/mesh.c")).args(arguments));
    for rank in 0..=links.len() {
        let log = fs::read_to_string(cluster.tree.scratch().join(format!("{rank}.log"))).expect("the rank has a log");
        let mut used: Vec<_> = log.split("is carried by ").skip(1).filter_map(|rest| rest.split(':').next()).collect();
        used.sort_unstable();
        assert!(used == links && log.contains("done") && !log.contains("WARN"), "rank {rank}:\n{log}");
    }
}

#[test]
fn the_setting_connects_all_pairs_before_any_message() {
    let Some(cluster) = Cluster::one_host() else { return };
    assert_meshes(&cluster, cluster.job(6).env("HAWSER_CONNECT", "all"), &["silent"], &["shm"; 5]);
}

#[test]
fn the_ranks_of_a_host_connect_with_no_descriptor() {
    const RANKS: usize = 6;
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        let mut job = cluster.run(mpi, RANKS);
        let outcome = succeed(job.env("HAWSER_LINKS", "shm").arg(mpi.compile("tests/mpi/mesh.c", &[])));
        assert_eq!(outcome.stdout.matches("with 0 more descriptors").count(), RANKS, "{outcome:?}");
    }
}

fn eight_hosts_of_four(connect: &str, loss: &str) {
    let Some(cluster) = Cluster::eight_hosts() else { return };
    let links = [&["shm"; 3][..], &["tcp"; 28]].concat();
    assert_meshes(&cluster, cluster.job(32).env("HAWSER_CONNECT", connect).env("LOSS", loss), &[], &links);
}

#[test]
fn eight_hosts_connect_on_first_use() {
    eight_hosts_of_four("lazy", "0");
}

#[test]
fn eight_hosts_connect_at_once_though_packets_are_lost() {
    eight_hosts_of_four("all", "1");
}
